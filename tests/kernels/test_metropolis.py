import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import packlab_jax as pj

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def pair():
    return pj.make_state([[1.0, 1.0], [3.0, 1.0]], [0.5, 0.6], [4.0, 5.0])


@pytest.mark.newest_jax
def test_metropolis_proposes_uniformly_on_a_cube():
    single_particle = pj.make_state([[1.0, 1.0, 1.0]], 0.5, [2.0, 3.0, 5.0])
    keys = jax.random.split(KEY, 20_000)
    moved, info = jax.vmap(pj.metropolis(11.0), (0, None))(keys, single_particle)
    moves = np.asarray(moved.displacements[:, 0]) / 11
    assert np.all(info.accepted == 1)
    assert np.abs(moves).max() <= 1 + 1e-6
    counts = np.histogramdd(moves, 6, [(-1, 1)] * 3)[0]
    assert stats.chisquare(counts.ravel()).pvalue > 1e-4


def test_metropolis_displacements_match_wrapped_positions(pair):
    final, _, _ = pj.run_chains(KEY[None], pj.metropolis(50.0), pair.chains(None), 100)
    period_counts = np.asarray(pair.positions[None] + final.displacements - final.positions) / [
        4,
        5,
    ]
    assert np.abs(period_counts).max() > 10
    np.testing.assert_allclose(period_counts, np.round(period_counts), atol=1e-4)


def test_metropolis_is_unchanged_by_a_compile_time_step(pair):
    run_with_constant_step = jax.jit(lambda key: pj.metropolis(0.7)(key, pair)[0].grid)
    for key in jax.random.split(KEY, 20):
        np.testing.assert_array_equal(
            run_with_constant_step(key), pj.metropolis(0.7)(key, pair)[0].grid
        )


@pytest.mark.parametrize("step", [0, -1, np.nan, np.inf, [0.1, 0.0], [[0.1]], []])
def test_metropolis_rejects_invalid_step(step):
    with pytest.raises(ValueError, match="step_size"):
        pj.metropolis(step)


@pytest.mark.parametrize(
    ("step", "message"), [([0.1], "species labels go up to 1"), (1e5, "shortest side")]
)
def test_metropolis_rejects_step_unsuited_to_state(pair, step, message):
    with pytest.raises(ValueError, match=message):
        pj.metropolis(step)(KEY, pair)
    with pytest.raises(ValueError, match=message):
        pj.run_chains(KEY[None], pj.metropolis(step), pair.chains(None), 1)


@pytest.mark.parametrize("step", [-1.0, np.nan, 1e5, [0.1]])
def test_metropolis_gives_nan_for_invalid_traced_step(pair, step):
    run_sweep = jax.jit(lambda step: pj.metropolis(step, "cells")(KEY, pair)[0].positions)
    assert np.isnan(run_sweep(jnp.array(step))).all()


def test_metropolis_rejects_units_unknown_engine_and_stack(pair):
    with pytest.raises(TypeError, match="step_size has units"):
        pj.metropolis(1 * pj.ureg.nm)
    with pytest.raises(ValueError, match="engine is 'fast'"):
        pj.metropolis(0.1, "fast")
    with pytest.raises(ValueError, match="one chain"):
        pj.metropolis(0.1)(KEY, pair.chains(None))
