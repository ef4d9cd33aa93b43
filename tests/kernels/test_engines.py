"""Every engine gives the reference chain bit for bit, in optimized code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, Spheres
from packlab_jax.kernels.engines.parallel import lists
from packlab_jax.kernels.engines.selection import ENGINES, Engine
from packlab_jax.neighbors import presets
from packlab_jax.neighbors.size_levels import group_by_size
from packlab_jax.xla.gpu.selection import KernelOptions, assuming_kernels
from tests.kernels.engine_cases import (
    CASES,
    SWEEP_COUNT,
    P,
    W,
    assert_matches_reference,
    make_random_systems,
    prepare_case,
    run_one_chain,
    run_one_sweep,
)
from tests.kernels.fresh_traces import isolate_traces


# A capacity makes the parallel engine use lists from cells, as it does for many particles.
@pytest.mark.parametrize(
    ("engine", "capacity"), [*((name, None) for name in ENGINES), ("parallel", 7)]
)
@pytest.mark.parametrize("case", CASES)
def test_engine_matches_reference(case, engine, capacity):
    assert_matches_reference(case, engine=engine, capacity=capacity)


@pytest.mark.parametrize(
    ("engine", "capacity"),
    [("cells", None), ("parallel", None), ("parallel", 7), ("shared_memory", None)],
)
def test_engine_matches_reference_with_x64(engine, capacity):
    with jax.enable_x64(True):
        assert_matches_reference("mixture in a slit", engine=engine, capacity=capacity)


@pytest.mark.parametrize(
    ("name", "capacity"), [("parallel", None), ("parallel", 4), ("shared_memory", None)]
)
def test_engine_resolves_a_row_of_dependent_moves(name, capacity):
    """Each rod moves into its neighbor's old position. In the second row, the first is blocked."""
    n = 60
    boundary = Boundary((True,))
    metric = Metric.from_lengths(np.array([2.0**32]), boundary)
    centers = np.uint32(1000) * np.arange(n + 2, 2, -1, dtype=np.uint32)
    radii = jnp.full(n, 490, np.float32)

    def compute_acceptance(trial_centers):
        old = Spheres(jnp.asarray(centers)[None], radii)
        new = Spheres(trial_centers[None], radii)
        return Engine(name, capacity).compute_acceptance(
            old, new, metric, jnp.float32(500), boundary, is_cpu_program=False
        )

    forward = centers + np.uint32(500)
    blocked = np.concatenate([centers[:1] - np.uint32(500), forward[1:]])
    with assuming_kernels(KernelOptions(is_reversed=True)):
        is_accepted = jax.jit(jax.vmap(compute_acceptance))(np.stack([forward, blocked]))
    np.testing.assert_array_equal(is_accepted, [[True] * n, [False] * n])


@pytest.mark.parametrize(
    ("engine", "shared_bytes"), [("parallel", 0), ("shared_memory", 0), ("shared_memory", 2**17)]
)
def test_engine_isolates_unlike_and_invalid_chains_in_a_batch(engine, shared_bytes):
    names = ["spheres", "many columns", "crowded cell", "one large sphere", "thin periodic slab"]
    states, references = zip(*map(prepare_case, names), strict=True)
    # The first chain has a negative step, and the last two a NaN step and a NaN box.
    nan_box = states[0].replace_unchecked(lengths=states[0].lengths * np.nan)
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), states[0], *states, states[0], nan_box)
    step_sizes = jnp.array([-2.0, *(CASES[name].step_size for name in names), np.nan, 0.2])

    def run_chain(state, step_size):
        final, _ = run_one_chain(pj.metropolis(step_size, engine, capacity=7), state, SWEEP_COUNT)
        return final

    with assuming_kernels(KernelOptions(shared_bytes=shared_bytes)):
        finals = jax.device_get(jax.jit(jax.vmap(run_chain))(stack, step_sizes))
    np.testing.assert_array_equal(finals.grid[1:-2], [each.grid for each in references])
    assert list(finals.valid) == [False] + [True] * 5 + [False] * 2


@pytest.mark.long
@pytest.mark.parametrize(("dim", "packing_fraction"), [(3, 0.5), (2, 0.7)])
def test_engines_agree_in_a_large_dense_fluid(dim, packing_fraction):
    radii = np.resize([0.5, 0.45], 1500)
    periodic = [P, W, P][:dim]
    packings = pj.pack(1500, packing_fraction, radius=radii, dim=dim, periodic=periodic, chains=1)
    state = packings[0].to_state()
    expected, *others = (
        run_one_chain(pj.metropolis(0.08, engine), state, 100)[0] for engine in ENGINES
    )
    assert np.mean(np.asarray(expected.grid != state.grid)) > 0.9
    for actual in others:
        np.testing.assert_array_equal(actual.grid, expected.grid)


def test_lists_match_reference_when_they_overflow(monkeypatch):
    resolve_conflicts = lists._resolve_conflicts
    list_lengths = set()
    overflow_counts = []

    def record_overflows(conflict_lists, possible):
        list_lengths.add(len(conflict_lists))
        last_entries = conflict_lists[-1]
        overflow_count = (last_entries != lists._EMPTY_ENTRY).sum()
        jax.debug.callback(lambda count: overflow_counts.append(int(count)), overflow_count)
        return resolve_conflicts(conflict_lists, possible)

    monkeypatch.setattr(lists, "_LIST_LENGTH", 2)
    monkeypatch.setattr(lists, "_resolve_conflicts", record_overflows)
    with isolate_traces():
        for case in "spheres", "steps longer than the box":
            overflow_counts.clear()
            assert_matches_reference(case, engine="parallel", capacity=5)
            jax.effects_barrier()
            assert sum(overflow_counts) > 0
            assert len(overflow_counts) > SWEEP_COUNT  # some sweep needed a second pass
    assert list_lengths == {2}


@pytest.mark.parametrize("periodic", [(P, P, P), (W, P, W), (P, W), (P,)])
def test_lists_miss_no_neighbor_in_random_systems(periodic):
    states, step_sizes = make_random_systems(1000, 100, periodic)
    expected = run_one_sweep(states, step_sizes, "all_pairs")
    assert 0.3 < np.mean(expected != states.grid) < 0.9
    np.testing.assert_array_equal(run_one_sweep(states, step_sizes, "parallel", 16), expected)


@pytest.mark.parametrize("periodic", [(P, W, P), (P, W), (P,)])
def test_cells_miss_no_neighbor_for_any_size_distribution(periodic):
    n = presets.TRIAL_TILE_SIZE + 17  # two tiles, which overlap
    states, step_sizes = make_random_systems(1000, n, periodic)
    levels = jax.jit(jax.vmap(group_by_size))(states.radii, states.radii, states.lengths)
    assert np.bincount(levels.level_count, minlength=3)[1:3].min() > 20
    assert np.all(states.radii == states.radii[:, :1], axis=1).sum() > 20
    expected = run_one_sweep(states, step_sizes, "all_pairs")
    np.testing.assert_array_equal(run_one_sweep(states, step_sizes, "cells"), expected)


def test_cells_miss_no_neighbor_with_many_levels():
    """Three very different sizes, each of which covers a similar area."""
    radii = np.repeat([64, 12, 1], [2, 60, 5000]).astype(np.float32)
    states, _ = make_random_systems(8, len(radii), (P, W))
    states = states.replace_unchecked(
        radii=np.random.default_rng(0).permuted(np.tile(radii, (8, 1)), axis=1),
        lengths=np.full((8, 2), 400, np.float32),
    )
    assert jax.jit(group_by_size)(radii, radii, states.lengths[0]).level_count == 3
    step_sizes = np.geomspace(0.1, 20, 8)
    expected = run_one_sweep(states, step_sizes, "all_pairs")
    assert 0.2 < np.mean(expected != states.grid) < 0.9
    np.testing.assert_array_equal(run_one_sweep(states, step_sizes, "cells"), expected)


def test_cells_match_reference_with_a_small_capacity():
    assert_matches_reference("mixture in a slit", engine="cells", capacity=3)
