"""Measurements beside exact and published values. All seeds are the defaults.

A check takes an `effort`, the fraction of its full length, and returns a `Comparison`.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import packlab_jax as pj
from packlab_jax import observables, theory
from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, compute_ball_volume
from packlab_jax.initializers import rsa
from packlab_jax.initializers.uniform_positions import draw_uniform_positions
from packlab_jax.stats.estimate import compute_error_of_means

CHAIN_COUNT = 32
SMALL_SYSTEM_CHAIN_COUNT = 256
FIT_ERROR = 1e-4  # of the fluids' equations of state


class Comparison(NamedTuple):
    name: str
    value: float
    error: float
    known: float
    known_error: float
    source: str

    @property
    def z(self):
        return (self.value - self.known) / math.hypot(self.error, self.known_error)


def compare_estimate(name, estimate, *reference_fields):
    """`reference_fields` are the known value, its error and its source."""
    if estimate.verdict != "ok":
        raise RuntimeError(f"{name}: {estimate.verdict}")
    return Comparison(name, estimate.mean, estimate.standard_error, *reference_fields)


def sample_estimates(start, moves, named_observables=None, interval=5, **settings):
    """The estimates of a run with this many trial `moves` over all its chains."""
    sweeps = int(moves / start.positions[..., 0].size)
    return pj.sample(
        start, sweeps, observables=named_observables, interval=interval, **settings
    ).estimates


def make_pressure_check(name, start, moves, *reference_fields, **settings):
    def run_check(effort):
        result = sample_estimates(start(), effort * moves, **settings)
        return compare_estimate(name, result.get("Z") or result["wall_pressure"], *reference_fields)

    return run_check


def make_fluid_check(n, fraction, moves, *reference_fields, dim=3, **settings):
    """By default, against the fit to the equation of state with its term in 1/N."""
    source = {1: "Exact", 2: "Kolafa and Rottner", 3: "Kolafa et al."}[dim]
    fitted_reference = float(theory.fluid_z(fraction, dim, n)), FIT_ERROR * (dim > 1), source
    name = f"Z, {n:,} {('rods', 'disks', 'spheres')[dim - 1]} at {fraction:.3g}"
    start = functools.partial(
        pj.pack, n, fraction, dim=dim, chains=CHAIN_COUNT if n > 10 else SMALL_SYSTEM_CHAIN_COUNT
    )
    name += ", event chains" * ("method" in settings)
    return make_pressure_check(
        name, start, moves, *(reference_fields or fitted_reference), **settings
    )


def make_crystal_check(fraction):
    start = functools.partial(pj.pack, 4000, fraction, method="fcc", chains=CHAIN_COUNT)
    reference = float(theory.crystal_z(fraction)), 0.01, "Speedy"
    return make_pressure_check(f"Z, FCC crystal of 4,000 at {fraction}", start, 5e8, *reference)


def make_pair_start(radii, side, periodic):
    positions = np.broadcast_to([[0.8], [2.1]], (SMALL_SYSTEM_CHAIN_COUNT, 2, len(periodic)))
    return lambda: pj.Packing(positions, radii, pj.Box([side] * len(periodic), periodic))


def make_mixed_rod_start(periodic):
    radii = np.resize([0.5, 0.3], 10)
    return lambda: pj.pack(
        10, 0.6, radius=radii, dim=1, periodic=periodic, chains=SMALL_SYSTEM_CHAIN_COUNT
    )


def make_long_wave_check(fraction, n=2048):
    """S(k) up to k = 1.3, fitted by a + bk². The intercept is linear in S, so is an observable."""

    def run_check(effort):
        start = pj.pack(n, fraction, chains=CHAIN_COUNT)
        shells = observables.structure_factor(1.3)
        curve = pj.measure(start[0], shells)
        filled = np.flatnonzero(np.isfinite(curve.mean))
        weights = np.linalg.pinv(np.vander(curve.x[filled] ** 2, 2))[1].astype(np.float32)
        named_observables = {"S": lambda state: shells(state)[filled] @ weights}
        result = sample_estimates(
            start, effort * 6e8, named_observables, interval=20, burn_in=4000
        )["S"]
        reference = float(theory.structure_factor_at_zero(fraction))
        return compare_estimate(
            f"S(k → 0), {n:,} spheres at {fraction}", result, reference, 0, "Kolafa et al."
        )

    return run_check


def check_wide_slit(effort):
    """The walls feel the pressure of a bulk fluid as dense as the middle third."""
    start = pj.pack(2048, 0.3, periodic=(True, True, False), aspect=(1, 1, 1.5), chains=CHAIN_COUNT)
    thirds = observables.density_profile(bins=3)
    named_observables = {"P": observables.wall_pressure(), "middle": lambda state: thirds(state)[1]}
    result = sample_estimates(start, effort * 1.5e9, named_observables, burn_in=12_000)
    middle = compare_estimate("density", result["middle"], None, None, None)
    fraction = middle.value * np.pi / 6
    bulk = middle.value * float(theory.fluid_z(fraction))
    known_error = middle.error / float(theory.structure_factor_at_zero(fraction))
    source = "Kolafa et al., at the middle's density"
    return compare_estimate(
        "βP on walls, 2,048 spheres at 0.3", result["P"], bulk, known_error, source
    )


def make_saturation_check(dim, reference, known_error, source, n=500, rounds=2**15):
    """The fraction after t attempts tends to its limit as a series in t^(-1/d)."""
    boundary = Boundary((True,) * dim)
    radii = jnp.full(n, 0.5)
    ball = compute_ball_volume(dim) / 2**dim
    lengths = jnp.full(dim, (0.9 * n * ball / reference) ** (1 / dim))

    @functools.partial(jax.jit, static_argnums=1)
    def count_deposited(key, rounds):
        def run_round(deposit, _):
            deposit = rsa.run_deposition_round(deposition_key, deposit, radii, lengths, boundary)
            return deposit, deposit.placed

        initial_key, deposition_key = jax.random.split(key)
        metric = Metric.from_lengths(lengths, boundary)
        initial_state = rsa.init_deposition(
            draw_uniform_positions(initial_key, metric.pad_radii(radii), metric, boundary)
        )
        return jax.lax.scan(run_round, initial_state, length=rounds)[1]

    def run_check(effort):
        total = int(effort * rounds)
        times = np.geomspace(total / 64, total, 25).astype(int)
        keys = jax.random.split(jax.random.key(0), 4 * CHAIN_COUNT)
        counts = np.array([count_deposited(key, total) for key in keys])[:, times - 1]
        limits = np.polyfit(times ** (-1 / dim), counts.T, 2)[-1] * ball / float(lengths.prod())
        value = limits.mean(), compute_error_of_means(limits)[0]
        return Comparison(f"RSA saturation in {dim}D", *value, reference, known_error, source)

    return run_check


def make_insertion_check(n=256, fraction=0.3):
    """The fit, with the term in 1/N that follows from βF = Nβf + ½ ln(2πN S(0))."""
    etas = fraction + np.array([-1e-3, 0, 1e-3])
    pressures = etas * np.asarray(theory.fluid_z(etas), float)
    slope = (pressures[2] - pressures[0]) / 2e-3
    curvature = np.diff(pressures, 2)[0] / 1e-6
    excess = float(theory.excess_chemical_potential(fraction))
    reference = excess + (slope - 1 - fraction * curvature / slope) / (2 * n), 1e-3, "Kolafa et al."

    def run_check(effort):
        start = pj.pack(n, fraction, chains=CHAIN_COUNT)
        named_observables = {"mu": observables.chemical_potential()}
        result = sample_estimates(start, effort * 2e8, named_observables, interval=2)["mu"]
        return compare_estimate(f"βμ_ex, {n} spheres at {fraction}", result, *reference)

    return run_check


def check_density_at_pressure(effort, n=108, fraction=0.3):
    """With the weight Vᴺ dV, ⟨V⟩/(N + S(0)) is the bulk's volume per particle."""
    start = pj.pack(n, fraction, chains=CHAIN_COUNT)
    pressure = float(theory.fluid_z(fraction)) * fraction * 6 / np.pi
    count = n + float(theory.structure_factor_at_zero(fraction))
    named_observables = {"v": lambda state: state.lengths.prod() / count}
    result = sample_estimates(start, effort * 5e8, named_observables, pressure=pressure)["v"]
    name = f"⟨V⟩/(N + S(0)), {n} spheres at βP = {pressure:.4f}"
    return compare_estimate(name, result, np.pi / 6 / fraction, 2e-5, "Kolafa et al.")


def make_z_slope_check(n, fraction, repeats):
    """By the logarithm of the radius, at fixed volume."""
    start = functools.cache(lambda: pj.pack(n, fraction, chains=8).to_state())
    width = None if n == 2 else 0.35

    @jax.jit
    @jax.grad
    def compute_slope(growth, states, key):
        states = states.with_radii(states.radii * growth)
        keys = jax.random.split(key, 8)
        kernel = pj.metropolis(1.5 if n == 2 else 0.25)
        states = pj.run_chains(keys, kernel, states, 10_000, lambda state: state, 1 + (n > 2) * 4)[
            1
        ]
        z = observables.compressibility_factor(width)
        return pj.expectation(z, states.chains(np.s_[:, 80:]), width)

    def run_check(effort):
        keys = jax.random.split(jax.random.key(0), int(effort * repeats))
        result = np.array([compute_slope(1.0, start(), key) for key in keys])
        if n == 2:
            reference = 6 * fraction / (1 - 4 * fraction) ** 2, 0, "Exact"
        else:
            low, high = (float(theory.fluid_z(fraction * k, 3, n)) for k in (0.999, 1.001))
            reference = 3 * (high - low) / 2e-3, 0.01, "Kolafa et al."
        name = f"dZ/d ln σ by `expectation`, {n} spheres at {fraction}"
        return Comparison(name, result.mean(), compute_error_of_means(result)[0], *reference)

    return run_check


_EVENTS = {"method": "event_chain"}
_EXCLUDED = 4 * np.pi / 3 * 1.1**3  # by spheres of radii 0.7 and 0.4
_DYNAMICS = "Allen and Tildesley's dynamics"

CHECKS = {
    "Fluid spheres": {
        **{
            f"spheres at {fraction}": make_fluid_check(864, fraction, 4e8)
            for fraction in (0.1, 0.2, 0.3, 0.35, 0.4)
        },
        "spheres at 0.45": make_fluid_check(
            864, 0.45, 8e8, 9.4021, 0.001, "HOOMD-blue's event chains"
        ),
        "spheres at 0.49": make_fluid_check(4000, 0.49, 1e9),
    },
    "The size of the system": {
        **{f"{n} spheres": make_fluid_check(n, 0.3, 6e8) for n in (108, 256, 4000)},
        "dense spheres": make_fluid_check(
            256, 0.45, 8e8, 9.3826, 0.0012, "HOOMD-blue's event chains"
        ),
        "dynamics": make_fluid_check(
            256, 0.7 * np.pi / 6, 6e8, 4.005 / 0.7, 0.003 / 0.7, _DYNAMICS
        ),
        "two spheres": make_pressure_check(
            "Z, two unequal spheres",
            make_pair_start([0.7, 0.4], 2.6, [True] * 3),
            1e8,
            *(1 + _EXCLUDED / (2 * (2.6**3 - _EXCLUDED)), 0, "Exact"),
        ),
    },
    "Crystals": {
        f"crystal at {fraction}": make_crystal_check(fraction) for fraction in (0.55, 0.6)
    },
    "Disks and rods": {
        "disks at 0.5": make_fluid_check(224, 0.5, 8e8, dim=2),
        "72 disks": make_fluid_check(72, 0.65, 2e9, 8.33860, 9e-5, "Li et al.", dim=2),
        "224 disks": make_fluid_check(224, 0.67, 2e9, 9.35383, 7e-5, "Li et al.", dim=2),
        "rods": make_fluid_check(10, 0.7, 4e8, dim=1),
        "mixed rods": make_pressure_check(
            "Z, 10 rods of two sizes at 0.6", make_mixed_rod_start(True), 5e8, 2.35, 0, "Exact"
        ),
    },
    "Structure and walls": {
        **{f"long waves at {fraction}": make_long_wave_check(fraction) for fraction in (0.2, 0.35)},
        "disks at walls": make_pressure_check(
            "βP on walls, two disks",
            make_pair_start(0.5, 3.0, [True, False]),
            1e8,
            *((12 - np.pi) / (3 * (12 - 2 * np.pi + 4 / 3)), 0, "Exact"),
        ),
        "rods at walls": make_pressure_check(
            "βP on walls, 10 rods of two sizes at 0.6",
            make_mixed_rod_start(False),
            4e8,
            1.875,
            0,
            "Exact",
        ),
        "wide slit": check_wide_slit,
    },
    "Other moves, and gradients": {
        "events at 0.3": make_fluid_check(864, 0.3, 2e8, **_EVENTS),
        "events at 0.45": make_fluid_check(
            256, 0.45, 3e8, 9.3826, 0.0012, "HOOMD-blue's event chains", **_EVENTS
        ),
        "events of disks": make_fluid_check(
            72, 0.65, 4e8, 8.33860, 9e-5, "Li et al.", dim=2, **_EVENTS
        ),
        "swapped rods": make_pressure_check(
            "βP on walls, 10 rods of two sizes at 0.6, event chains and swaps",
            *(make_mixed_rod_start(False), 5e7, 1.875, 0, "Exact"),
            swaps=True,
            **_EVENTS,
        ),
        "density at a pressure": check_density_at_pressure,
        "insertion": make_insertion_check(),
        "slope of two": make_z_slope_check(2, 0.065, 128),
        "slope of many": make_z_slope_check(64, 0.3, 32),
    },
    "Random sequential addition": {
        "RSA of rods": make_saturation_check(1, 0.7475979, 0, "Exact"),
        "RSA of disks": make_saturation_check(2, 0.5470735, 2.8e-6, "Zhang and Torquato"),
        "RSA of spheres": make_saturation_check(3, 0.3841307, 0, "Simulation; error unknown"),
    },
}
