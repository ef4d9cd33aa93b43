"""The systems on which every engine must give the same chain."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

import packlab_jax as pj
from tests.helpers import place_spheres
from tests.kernels.reference_chain import run_reference_chain

P = True  # a periodic axis
W = False  # an axis between walls
SEED = 5
SWEEP_COUNT = 12
EQUAL = [0.5] * 40
THREE_SIZES = [0.9] * 4 + [0.5] * 12 + [0.2] * 24
POLYDISPERSE = list(np.linspace(0.6, 0.3, 40))


class Case(NamedTuple):
    radii: list
    lengths: list
    periodic: list
    step_size: Any
    start_region: list | None = None  # the corner of the box that holds the initial positions


CASES = {
    "spheres": Case(EQUAL, [4.3, 4.3, 4.3], [P, P, P], 0.2),
    "many columns": Case(EQUAL, [9, 7.5, 1.9], [P, P, P], 0.1),
    "any radii": Case(POLYDISPERSE, [4.5, 5, 3.6], [P, P, P], 0.2),
    "barely a diameter wide": Case(EQUAL, [1.001, 1.02, 90], [P, P, P], 0.6),
    "thin periodic slab": Case(EQUAL, [10, 10, 1.05], [P, P, P], 0.4),
    "very long": Case(EQUAL, [2e5, 2, 2], [P, P, P], 0.5, [24, 2, 2]),
    "very long last axis": Case(EQUAL, [2, 2, 2e5], [P, P, P], 0.5, [2, 2, 24]),
    "crowded cell": Case(EQUAL, [300, 300, 300], [P, P, P], 0.2, [4, 4, 4]),
    "one large sphere": Case([6] + [0.1] * 39, [13, 13, 13], [P, P, P], 0.3),
    "steps longer than the box": Case(EQUAL, [7, 8, 9], [P, P, P], 31.7),
    "meters": Case([5e-10] * 40, [4.3e-9] * 3, [P, P, P], 2e-10),
    "mixture in a slit": Case(THREE_SIZES, [4.5, 5, 4], [P, P, W], [0.6, 0.3, 0.1]),
    "thin slit": Case(THREE_SIZES, [9, 9, 1.9], [P, P, W], [0.1, 0.3, 0.1]),
    "long steps at walls": Case(THREE_SIZES, [6, 6, 3], [P, P, W], [9.0, 7.0, 0.5]),
    "all walls": Case(EQUAL, [5, 5, 6], [W, W, W], 0.3),
    "disks": Case(POLYDISPERSE, [8, 9], [P, P], 0.3),
    "disks in a channel": Case(THREE_SIZES, [2.1, 30], [W, P], 0.3),
    "rods": Case(POLYDISPERSE, [60], [P], 1.7),
    "rods between walls": Case(EQUAL, [70], [W], 0.5),
    "one particle": Case([0.5], [1.5, 1, 3], [W, P, P], 0.6),
    "two particles": Case([0.5, 0.5], [1.7, 2.1], [P, P], 0.4),
}


def prepare_case(name):
    """The initial state of a case, in NumPy and at the current precision, and its reference."""
    return _prepare_case(name, jax.config.jax_enable_x64)


@functools.cache
def _prepare_case(name, is_x64):
    case = CASES[name]
    positions = place_spheres(case.radii, case.lengths, case.periodic, within=case.start_region)
    state = jax.device_get(pj.make_state(positions, case.radii, case.lengths, case.periodic))
    return state, run_reference_chain(jax.random.key(SEED), state, case.step_size, SWEEP_COUNT)


def run_one_chain(kernel, state, sweep_count):
    """The final state, and the info of shape (1, 1, ...)."""
    keys = jax.random.key(SEED)[None]
    final, _, info = pj.run_chains(
        keys, kernel, state.chains(None), sweep_count, interval=sweep_count
    )
    return final.chains(0), info


def assert_matches_reference(name, **settings):
    """Check the chain of `pj.metropolis(step_size, **settings)` on one case."""
    case = CASES[name]
    state, expected = prepare_case(name)
    assert 0 < expected.accepted_counts.sum() < SWEEP_COUNT * len(case.radii)

    final, info = run_one_chain(pj.metropolis(case.step_size, **settings), state, SWEEP_COUNT)
    np.testing.assert_array_equal(final.grid, expected.grid)
    displacements = np.asarray(final.grid, np.int64) - np.asarray(final.origin, np.int64)
    displacements += np.asarray(final.windings, np.int64) * 2**32
    np.testing.assert_array_equal(displacements, expected.displacements)
    by_species = np.bincount(state.species, expected.accepted_counts)
    expected_accepted = by_species if np.ndim(case.step_size) else by_species.sum()
    np.testing.assert_array_equal(np.asarray(info.accepted)[0, 0], expected_accepted)
    spacings = np.where(case.periodic, 1, 2) * np.array(case.lengths) / 2**32
    np.testing.assert_allclose(final.displacements, displacements.T * spacings, rtol=1e-6)


def make_random_systems(count, n, periodic):
    """A stack of random positions, radii and boxes, and a step size for each.

    Engines agree even on a state with overlaps, so none are removed.
    """
    rng = np.random.default_rng(0)
    dim = len(periodic)
    radii = 0.5 * rng.uniform(size=(count, n)) ** rng.choice([0, 0.3], (count, 1))
    aspects = np.exp(rng.normal(size=(count, dim)) * rng.choice([0.1, 1.5], (count, 1)))
    volumes = n * 10 ** rng.uniform(0.3, 1.5, (count, 1))
    lengths = np.maximum(aspects * (volumes / aspects.prod(1, keepdims=True)) ** (1 / dim), 1.01)
    is_large = rng.uniform(size=(count, n)) < rng.choice([0, 0.01, 0.03], (count, 1))
    max_radii = np.minimum((volumes / n * rng.uniform(1, 20, (count, 1))) ** (1 / dim), lengths / 2)
    large_radii = max_radii.min(1, keepdims=True) * rng.uniform(0.7, 1, (count, n))
    grid_limits = np.where(periodic, 2**32, 2**31)[:, None]
    grid = rng.integers(grid_limits, size=(count, dim, n), dtype=np.uint32)
    states = pj.State(
        grid=grid,
        origin=grid,
        windings=np.zeros_like(grid, np.int32),
        velocities=np.zeros_like(grid, np.float32),
        radii=np.where(is_large, large_radii, radii).astype(np.float32),
        species=np.zeros((count, n), np.int32),
        lengths=lengths.astype(np.float32),
        valid=np.ones(count, bool),
        sweep_count=np.zeros(count, np.int32),
        periodic=periodic,
    )
    return states, 10 ** rng.uniform(-2, 0.5, count)


def run_one_sweep(states, step_sizes, engine, capacity=None):
    """The grid of each system after one sweep."""

    def run_sweep(key, state, step_size):
        final, _ = pj.metropolis(step_size, engine, capacity)(key, state)
        return final.grid

    keys = jax.random.split(jax.random.key(0), len(step_sizes))
    return np.asarray(jax.jit(jax.vmap(run_sweep))(keys, states, step_sizes))
