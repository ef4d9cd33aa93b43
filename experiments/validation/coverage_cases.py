"""The cases of the coverage study, by family. Each run has the default step and burn-in."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import packlab_jax as pj
from packlab_jax import observables, theory
from tests.helpers import compute_rods_z, compute_two_particle_z

REFERENCE_SEED = 10**6
Z = {"Z": observables.compressibility_factor()}
SPREAD = np.linspace(0.38, 0.62, 64)


class Case(NamedTuple):
    name: str
    repeats: int
    run: Callable  # from a seed to a list of dicts of estimates
    reference: Any  # the values by name, or a function that starts a run which measures them


def run_reference(make_start, named=Z, burn_in=2000, **options):
    """Event chains are another algorithm, and their Z needs no extrapolation to contact."""
    start = make_start(seed=REFERENCE_SEED)
    swaps = bool(np.ptp(start.radii))
    settings = {"method": "event_chain", "swaps": swaps, "burn_in": burn_in} | options
    return pj.sample(start, burn_in, observables=named, **settings)


def make_case(name, repeats, make_start, sweeps, reference=None, named=Z, **options):
    def run(seed):
        run = pj.sample(make_start(seed=seed), sweeps, seed=seed, observables=named, **options)
        return [run.estimates]

    return Case(name, repeats, run, reference or functools.partial(run_reference, make_start))


def make_packer(n, fraction, **options):
    return functools.partial(pj.pack, n, fraction, **options)


def make_ordinary_case(n, fraction, repeats):
    """With the default observables. A run that prints a note counts as refused."""
    make_start = make_packer(n, fraction)

    def run(seed):
        run = pj.sample(make_start(seed=seed), 5000, seed=seed)
        return [
            {k: e.with_verdict(run.notes[0]) if run.notes else e for k, e in run.estimates.items()}
        ]

    z = {"Z": theory.fluid_z(fraction, n=n)}
    has_small_error = n >= 1000 or fraction <= 0.3
    reference = z if has_small_error else functools.partial(run_reference, make_start)
    return Case(f"{n} spheres at {fraction}", repeats, run, reference)


def make_pair_case(dim, fraction):
    """The side is just over two diameters, which puts a kink in the density of gaps."""
    side = (np.pi / dim / fraction) ** (1 / dim)
    make_start = make_packer(2, fraction, dim=dim)
    exact = {"Z": compute_two_particle_z(dim, side)}
    return make_case(f"2 in {dim}D at {fraction}", 100, make_start, 20_000, exact)


def make_long_wave_case(n, fraction, aspect, repeats, sweeps, k_max):
    """Z, and S(k) from the frames in shells so low that it is S(0) times Percus-Yevick's shape."""
    make_start = make_packer(n, fraction, aspect=aspect, chains=4)
    structure = observables.structure_factor(k_max, bins=5)

    def run(seed):
        run = pj.sample(make_start(seed=seed), sweeps, seed=seed, observables=Z, frames=5)
        s = pj.measure(run.frames, structure)
        shape = theory.percus_yevick(fraction, 0.5).structure_factor
        expected = theory.structure_factor_at_zero(fraction) * shape(s.x) / shape(0.0)
        return [{**run.estimates, "S": s.with_unit(1 / expected)}]

    reference = {"Z": theory.fluid_z(fraction, n=n), "S": 1}
    return Case(f"{n} spheres at {fraction} in {aspect}", repeats, run, reference)


def make_halves(n, fraction, length, radius, seed):
    """One half of the box has label 1 and the given `radius`."""
    start = pj.pack(n, fraction, aspect=(1, 1, length), chains=8, seed=seed)
    order = np.argsort(start.positions[..., 2])
    positions = np.take_along_axis(start.positions, order[..., None], 1)
    labels = np.arange(n) * 2 // n
    return pj.Packing(positions, np.where(labels, radius, 0.5), start.box, labels)


def make_mixing_case(n, fraction, length, radius, repeats):
    make_start = functools.partial(make_halves, n, fraction, length, radius)
    named = {"g": observables.contact_value(by_species=True)}
    reference = functools.partial(run_reference, make_start, named, swaps=True)
    name = f"{n} at {fraction}, length {length}, radii 0.5 and {radius}"
    return make_case(name, repeats, make_start, 5000, reference, named)


def make_pressure_case(n, dim, fraction, pressure, repeats):
    make_start = make_packer(n, fraction, dim=dim, chains=8)
    named = Z | {"fraction": observables.packing_fraction()}
    reference = functools.partial(run_reference, make_start, named, 200 * n, pressure=pressure)
    name = f"{n} in {dim}D from {fraction} to βP = {pressure}"
    return make_case(name, repeats, make_start, 10_000, reference, named, pressure=pressure)


def make_glass_case(fraction, swaps, is_shared, repeats):
    make_independent = make_packer(64, fraction, radius=SPREAD, chains=8)

    def make_start(seed):
        return make_independent(seed=seed)[[0] * 8 if is_shared else ...]

    name = f"{fraction}, swaps={swaps}, {'one start' if is_shared else 'independent starts'}"
    reference = functools.partial(run_reference, make_independent, burn_in=20_000)
    return make_case(name, repeats, make_start, 10_000, reference, swaps=swaps)


def make_measure_case(fraction, radius, sweeps, chain_count, repeats):
    """`measure` on each group of `chain_count` among 16 chains; one chain is a stack of frames."""
    make_start = make_packer(64, fraction, radius=radius)
    named = {"q6": observables.bond_order(6)}

    def run(seed):
        frames = sample_frames(fraction, tuple(np.ravel(radius)), sweeps, seed)
        groups = np.arange(16).reshape(-1, chain_count).squeeze()
        return [{"q6": pj.measure(frames[group], named["q6"])} for group in groups]

    name = f"{fraction}, {sweeps} sweeps"
    return Case(name, repeats, run, functools.partial(run_reference, make_start, named, 5000))


@functools.cache
def sample_frames(fraction, radii, sweeps, seed):
    start = pj.pack(64, fraction, radius=np.broadcast_to(radii, 64), seed=seed)
    return pj.sample(
        start, sweeps, seed=seed, swaps=len(radii) > 1, frames=20, observables={}
    ).frames


MEASURED = [
    (0.3, 0.5, 2000, 10),
    (0.45, 0.5, 10_000, 10),
    (0.5, SPREAD, 30_000, 8),
    (0.6, SPREAD, 10_000, 2),
]
FAMILIES = {
    "Ordinary fluids": [
        make_ordinary_case(n, fraction, repeats)
        for n, repeats in ((100, 12), (256, 8), (1000, 2), (4000, 1))
        for fraction in (0.1, 0.3, 0.4, 0.45, 0.48)
    ],
    "Long boxes": [
        make_long_wave_case(4000, 0.35, (1, 1, 30), 16, 3000, 0.5),
        make_long_wave_case(4000, 0.2, (1, 1, 10), 16, 1000, 0.5),
    ],
    "40,000 particles": [make_long_wave_case(40_000, 0.35, (1, 1, 1), 10, 500, 0.6)],
    "Species that mix slowly": [
        make_mixing_case(64, 0.3, 3, 0.5, 20),
        make_mixing_case(64, 0.42, 2, 0.5, 20),
        make_mixing_case(64, 0.45, 2, 0.42, 20),
        make_mixing_case(256, 0.45, 4, 0.5, 2),
    ],
    "Two to ten particles": [
        *(make_pair_case(dim, fraction) for dim, fraction in ((2, 0.385), (2, 0.3), (3, 0.12))),
        make_case(
            "10 rods", 100, make_packer(10, 0.9, dim=1), 5000, {"Z": compute_rods_z(10, 0.9)}
        ),
        *(
            make_case(f"{n} in {dim}D at {fraction}", 30, make_packer(n, fraction, dim=dim), 10_000)
            for n, dim, fraction in (
                (3, 2, 0.45),
                (4, 2, 0.55),
                (4, 3, 0.3),
                (7, 2, 0.6),
                (10, 3, 0.4),
            )
        ),
    ],
    "Crystals": [
        make_case(f"{lattice} of {n} at {fraction}", repeats, start, 2000)
        for lattice, n, fraction, repeats in (
            ("fcc", 32, 0.73, 100),
            ("fcc", 256, 0.55, 25),
            ("fcc", 256, 0.735, 25),
            ("hcp", 180, 0.6, 25),
            ("hexagonal", 56, 0.88, 50),
        )
        for start in [make_packer(n, fraction, method=lattice, dim=3 - (lattice == "hexagonal"))]
    ],
    "Glasses": [
        make_glass_case(*case)
        for case in (
            (0.52, False, False, 50),
            (0.52, False, True, 50),
            (0.54, False, False, 15),
            (0.54, False, True, 15),
            (0.56, False, False, 4),
            (0.56, False, True, 4),
            (0.55, True, False, 30),
            (0.57, True, False, 10),
            (0.6, True, False, 3),
            (0.6, False, False, 3),
            (0.6, False, True, 3),
        )
    ],
    "Constant pressure from far away": [
        make_pressure_case(10, 1, 0.05, 5.0, 40),
        make_pressure_case(32, 2, 0.05, 4.0, 25),
        make_pressure_case(32, 3, 0.01, 4.0, 25),
        make_pressure_case(32, 3, 0.55, 0.5, 25),
        make_pressure_case(108, 3, 0.3, 1e4, 1),
    ],
    "`measure` on one chain": [make_measure_case(*case[:3], 1, case[3]) for case in MEASURED],
    "`measure` on four chains": [make_measure_case(*case[:3], 4, case[3]) for case in MEASURED],
}
