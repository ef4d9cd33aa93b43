"""Estimates of curves from block sums, on autoregressive traces of mean zero."""

import numpy as np
import pytest

from packlab_jax.stats import Status
from packlab_jax.stats.block_accumulator import (
    BlockAccumulator,
    choose_block_count,
    estimate_from_accumulator,
)
from tests.helpers import draw_autoregressive

POINT_COUNT = 20


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def draw_curves(rng, chain_count, draw_count, tau=3, start=None):
    traces = draw_autoregressive(rng, tau, chain_count * POINT_COUNT, draw_count, start)
    return traces.reshape(chain_count, POINT_COUNT, draw_count).swapaxes(1, 2)


def accumulate_traces(traces):
    chain_count, draw_count, *shape = traces.shape
    block_count = choose_block_count(chain_count, draw_count, shape)
    accumulator = BlockAccumulator.from_shape(chain_count, block_count, shape)
    for draw in range(draw_count):
        accumulator.add_draw(slice(None), draw, draw_count, traces[:, draw])
    return accumulator


def estimate_curve(production, burn_in=None):
    burn_in_sums = None if burn_in is None else accumulate_traces(burn_in)
    return estimate_from_accumulator(accumulate_traces(production), burn_in_sums)


@pytest.mark.parametrize("chain_count", [1, 16])
@pytest.mark.newest_jax
def test_accumulator_intervals_cover_each_point_and_tau_is_in_draws(rng, chain_count):
    estimates = [estimate_curve(draw_curves(rng, chain_count, 640)) for _ in range(100)]
    intervals = np.array([each.interval for each in estimates if each.status is Status.OK])
    assert len(intervals) > 85
    is_covered = (intervals[:, 0] < 0) & (intervals[:, 1] > 0)
    assert abs(is_covered.mean() - 0.95) < 4 * np.sqrt(0.95 * 0.05 / is_covered.size)
    assert np.mean([each.tau for each in estimates]) == pytest.approx(3, rel=0.2)


def test_accumulator_rejects_a_curve_with_one_drifting_point(rng):
    traces = draw_curves(rng, 64, 200)
    assert estimate_curve(traces).status is Status.OK
    traces[..., 7] = draw_curves(rng, 64, 200, start=2.0)[..., 0]
    assert estimate_curve(traces).status is Status.DRIFTING


@pytest.mark.newest_jax
def test_accumulator_accepts_short_chains_only_after_a_long_burn_in(rng):
    def compute_ok_fraction(burn_in):
        runs = (draw_curves(rng, 32, burn_in + 20, tau=8) for _ in range(100))
        estimates = (estimate_curve(traces[:, burn_in:], traces[:, :burn_in]) for traces in runs)
        return np.mean([estimate.status is Status.OK for estimate in estimates])

    assert compute_ok_fraction(200) > 0.9
    assert compute_ok_fraction(10) == 0


def test_accumulator_isolates_undefined_constant_and_rare_points(rng):
    traces = draw_curves(rng, 8, 300)
    traces[..., :3] = [np.nan, 2, 0]
    traces[3, 100, 2] = 1
    errors = estimate_curve(traces).standard_error
    np.testing.assert_array_equal(errors[:3], [np.nan, 0, np.nan])
    assert np.all(errors[3:] > 0)
    traces[0, 0, 5] = np.nan
    assert estimate_curve(traces).status is Status.NOT_FINITE
