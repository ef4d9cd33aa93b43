"""The "shared_memory" engine in serial form. `test_engines.py` has the forward thread order."""

import chex
import jax
import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax.kernels.engines.shared_memory.fused_sweeps import can_fit_in_block
from packlab_jax.xla.gpu.selection import H100_SHARED_BYTES, KernelOptions, assuming_kernels
from packlab_jax.xla.gpu.sizing import can_fit_shared_memory
from tests.kernels.engine_cases import (
    CASES,
    P,
    W,
    assert_matches_reference,
    make_random_systems,
    run_one_sweep,
)

SHARED_REVERSED = KernelOptions(is_reversed=True)
GLOBAL_REVERSED = KernelOptions(shared_bytes=0, is_reversed=True)


@pytest.mark.parametrize("case", CASES)
def test_shared_memory_matches_reference_with_reversed_threads(case, quick_compiles):
    with assuming_kernels(SHARED_REVERSED):
        assert_matches_reference(case, engine="shared_memory")


@pytest.mark.parametrize("case", ["spheres", "long steps at walls", "one particle"])
def test_shared_memory_matches_reference_in_global_memory(case, quick_compiles):
    with assuming_kernels(GLOBAL_REVERSED):
        assert_matches_reference(case, engine="shared_memory")


@pytest.mark.parametrize(
    ("options", "system_count", "particle_count", "periodic"),
    [
        (SHARED_REVERSED, 300, 100, (P, W, P)),
        (SHARED_REVERSED, 12, 1100, (P, P)),  # more than one group of words
        (GLOBAL_REVERSED, 100, 300, (W, P, P)),  # more than one block
        (GLOBAL_REVERSED, 100, 100, (P,)),
    ],
)
def test_broad_phase_misses_no_neighbor(options, system_count, particle_count, periodic):
    states, step_sizes = make_random_systems(system_count, particle_count, periodic)
    expected = run_one_sweep(states, step_sizes, "all_pairs")
    assert 0.2 < np.mean(expected != states.grid) < 0.95
    with assuming_kernels(options):
        np.testing.assert_array_equal(run_one_sweep(states, step_sizes, "shared_memory"), expected)


def test_fused_sweeps_continue_across_launches_and_draws(quick_compiles):
    radii = np.resize([0.5, 0.4], 12)
    states = pj.pack(12, 0.4, radius=radii, dim=2, chains=3).to_state()
    keys = jax.random.split(jax.random.key(0), 3)

    def run_engine(engine):
        kernel = pj.metropolis([0.5, 0.3], engine)
        final, _, info = pj.run_chains(keys, kernel, states, 150, interval=70, first_sweep=5)
        return final, info

    expected_final, expected_info = run_engine("all_pairs")
    assert np.any(expected_final.windings)
    chex.assert_trees_all_equal(run_engine("shared_memory"), (expected_final, expected_info))


@pytest.mark.parametrize("has_equal_radii", [True, False])
def test_can_fit_in_block_depends_on_device_limit(has_equal_radii):
    assert can_fit_in_block(3, 4096, has_equal_radii)
    with assuming_kernels(KernelOptions(shared_bytes=99 * 1024)):
        assert can_fit_in_block(3, 1700, has_equal_radii)
        assert not can_fit_in_block(3, 2100, has_equal_radii)


def test_can_fit_shared_memory_reserves_static_memory():
    for size, is_expected in (H100_SHARED_BYTES - 1024, True), (H100_SHARED_BYTES, False):
        assert can_fit_shared_memory(jax.ShapeDtypeStruct((size,), np.int8), 1000) == is_expected
