"""Limits are 4 standard errors: with 64 chains, a false alarm on one seed in 6,000."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import packlab_jax as pj
from experiments.validation.checks import CHECKS
from packlab_jax.xla.scalar_loops import map_chains_sequentially
from tests.helpers import compute_rods_z, compute_two_particle_z, compute_z_score

pytestmark = pytest.mark.newest_jax


class Reference(NamedTuple):
    make_start: Callable[[], pj.Packing]
    sweeps: int
    z: float
    z_error: float = 0


SYSTEMS = {
    "two disks": Reference(
        lambda: make_two_particles(2, 2.5), 40_000, compute_two_particle_z(2, 2.5)
    ),
    "two spheres": Reference(
        lambda: make_two_particles(3, 2.5), 40_000, compute_two_particle_z(3, 2.5)
    ),
    "rods": Reference(lambda: pj.pack(10, 0.7, dim=1, chains=64), 40_000, compute_rods_z(10, 0.7)),
    # Kolafa, Labík and Malijevský (2004), less the leading finite-size term
    "spheres at 0.3": Reference(
        lambda: pj.pack(256, 0.3, chains=64), 4000, 3.983985 - 1.188 / 256, 3e-4
    ),
    # HOOMD-blue 7.2's event chains at this N
    "spheres at 0.45": Reference(lambda: pj.pack(256, 0.45, chains=64), 6000, 9.3826, 0.0012),
    # Li et al. (2022), for this N in a square
    "disks at 0.65": Reference(lambda: pj.pack(72, 0.65, dim=2, chains=64), 30_000, 8.33860, 9e-5),
}


def make_two_particles(dim, side, periodic=True):
    positions = np.broadcast_to([[0.6] * dim, [1.8] * dim], (64, 2, dim))
    return pj.Packing(positions, 0.5, pj.Box([side] * dim, periodic))


@pytest.mark.parametrize("system", SYSTEMS)
def test_compressibility_factor_matches_the_reference_value(system):
    reference = SYSTEMS[system]
    estimate = pj.sample(reference.make_start(), reference.sweeps).estimates["Z"]
    assert abs(compute_z_score(estimate, reference.z, reference.z_error)) < 4
    assert estimate.standard_error < 0.006 * reference.z


@pytest.mark.parametrize(
    ("section", "name", "effort"),
    [
        ("The size of the system", "dynamics", 0.05),
        ("The size of the system", "two spheres", 0.05),
        ("Disks and rods", "mixed rods", 0.03),
        ("Random sequential addition", "RSA of rods", 0.01),
    ],
)
@pytest.mark.long
def test_validation_table_passes_in_a_short_run(section, name, effort):
    row = CHECKS[section][name](effort)
    assert abs(row.z) < 4
    assert row.error < 0.006 * row.known


class RetryCarry(NamedTuple):
    attempt_count: int
    state: pj.State


def make_retrying_kernel(step):
    """Wrong on purpose: a rejected state is never counted again."""
    correct_kernel = pj.metropolis(step)

    def run_sweep(key, state):
        def should_retry(carry):
            is_unmoved = jnp.all(carry.state.grid == state.grid, axis=0)
            return jnp.any(is_unmoved) & (carry.attempt_count < 50)

        def retry_sweep(carry):
            moved, _ = correct_kernel(jax.random.fold_in(key, carry.attempt_count), state)
            return RetryCarry(carry.attempt_count + 1, moved)

        return jax.lax.while_loop(should_retry, retry_sweep, RetryCarry(0, state)).state, None

    return map_chains_sequentially(run_sweep)  # under `vmap`, each would wait for the slowest


@pytest.mark.parametrize(
    ("system", "step"), [("two disks", 0.4), ("two spheres", 0.4), ("rods", 0.15)]
)
@pytest.mark.long
def test_z_score_detects_retry_after_rejection(system, step):
    reference = SYSTEMS[system]
    keys = jax.random.split(jax.random.key(0), 64)
    states = reference.make_start().to_state()

    def compute_kernel_z_score(kernel):
        _, z, _ = pj.run_chains(
            keys, kernel, states, 12_000, pj.observables.compressibility_factor(), 3
        )
        return compute_z_score(pj.estimate(z, burn_in=1000), reference.z)

    assert abs(compute_kernel_z_score(pj.metropolis(step))) < 4
    assert abs(compute_kernel_z_score(make_retrying_kernel(step))) > 8


def test_wall_pressure_of_two_disks_is_exact():
    estimate = pj.sample(make_two_particles(2, 3.0, (True, False)), 40_000).estimates[
        "wall_pressure"
    ]
    assert abs(compute_z_score(estimate, (12 - np.pi) / (3 * (12 - 2 * np.pi + 4 / 3)))) < 4


def test_wall_pressure_of_a_mixture_of_rods_is_exact():
    start = pj.pack(10, 0.6, radius=np.resize([0.5, 0.3], 10), dim=1, periodic=False, chains=64)
    free_length = 0.4 * start.box.lengths[0]
    assert (
        abs(compute_z_score(pj.sample(start, 40_000).estimates["wall_pressure"], 10 / free_length))
        < 4
    )


def test_compressibility_factor_has_no_error_bar_at_a_biased_width():
    # The gaps of dense rods decay over a nineteenth of a diameter.
    wide = {"Z": pj.observables.compressibility_factor(0.5)}
    start = pj.pack(10, 0.95, dim=1, chains=64)
    estimate = pj.sample(start, 20_000, observables=wide).estimates["Z"]
    assert estimate.mean < 0.98 * compute_rods_z(10, 0.95)
    assert estimate.status is pj.stats.Status.BIASED
    assert estimate.interval is None


@pytest.mark.long
def test_sample_is_unbiased_in_a_loop_on_its_own_output():
    packing = pj.pack(256, 0.3, chains=16)
    z = pj.observables.compressibility_factor()
    traces = []
    for _ in range(400):
        run = pj.sample(packing, 10, step_size=0.25, burn_in=0, observables={"Z": z})
        packing = run.final
        traces.append(run.traces["Z"])
    reference = SYSTEMS["spheres at 0.3"]
    assert (
        abs(compute_z_score(pj.estimate(np.hstack(traces), 100), reference.z, reference.z_error))
        < 4
    )


def test_sample_draws_new_moves_after_a_sweep_of_rejections():
    packing = make_two_particles(2, 2.5)
    is_close = []
    for _ in range(300):
        packing = pj.sample(packing, 1, step_size=1.25, burn_in=0, observables={}).final
        separations = (packing.positions[:, 0] - packing.positions[:, 1] + 1.25) % 2.5 - 1.25
        is_close.append(np.linalg.norm(separations, axis=-1) < 1.2)
    exact = np.pi * (1.2**2 - 1) / (2.5**2 - np.pi)
    assert abs(compute_z_score(pj.estimate(np.transpose(is_close), 20), exact)) < 4
