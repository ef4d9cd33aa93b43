import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import packlab_jax as pj
from packlab_jax import pebbles
from packlab_jax.pebbles import batched_runs, pi
from tests.helpers import compute_mean_z_score

KEY = jax.random.key(0)
RUNS = 1000
TRIALS = 40_500


def compute_spread_z_score(estimates, expected_error):
    return (np.std(estimates, ddof=1) / expected_error - 1) * np.sqrt(2 * len(estimates))


@pytest.fixture(scope="module")
def direct_estimates():
    return np.asarray(pebbles.direct_pi(KEY, TRIALS, RUNS), float)


@pytest.mark.newest_jax
def test_direct_pi_is_unbiased_with_binomial_error(direct_estimates):
    assert direct_estimates.shape == (RUNS,)
    assert abs(compute_mean_z_score(direct_estimates, np.pi)) < 4
    expected_error = np.sqrt(np.pi * (4 - np.pi) / TRIALS)
    assert abs(compute_spread_z_score(direct_estimates, expected_error)) < 4


def test_direct_pi_is_independent_of_draw_and_batch_sizes(direct_estimates, monkeypatch):
    monkeypatch.setattr(batched_runs, "_MAX_MOVES_PER_DRAW", 6400)
    np.testing.assert_array_equal(pebbles.direct_pi(KEY, TRIALS, 33), direct_estimates[:33])


def test_direct_pi_memory_does_not_grow_with_trials():
    def measure_temporary_bytes(trials):
        estimate_pi = jax.jit(lambda key: pebbles.direct_pi(key, trials, 4))
        return estimate_pi.lower(KEY).compile().memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(2**36) < 2 * measure_temporary_bytes(2**12)


@pytest.mark.newest_jax
@pytest.mark.parametrize(("step_size", "error_scale"), [(0.3, 5.20), (0.86, 3.33), (2, 4.34)])
def test_markov_pi_is_unbiased_with_step_dependent_error(step_size, error_scale):
    estimates = np.asarray(pebbles.markov_pi(KEY, TRIALS, RUNS, step_size), float)
    assert abs(compute_mean_z_score(estimates, np.pi)) < 4
    assert abs(compute_spread_z_score(estimates, error_scale / np.sqrt(TRIALS))) < 4


@pytest.mark.newest_jax
def test_markov_pi_starts_at_corner():
    """One move of up to 1 from (1, 1) proposes in an area of 4 that holds a quarter circle."""
    is_hit = np.asarray(pebbles.markov_pi(jax.random.PRNGKey(0), 1, 4000, 1.0)) / 4
    assert abs(compute_mean_z_score(is_hit, np.pi / 16)) < 4


@pytest.mark.newest_jax
def test_markov_pi_is_unbiased_with_serial_runs():
    estimates = np.asarray(pebbles.markov_pi(KEY, 400_000, 31), float)
    assert abs(compute_mean_z_score(estimates, np.pi)) < 4


def test_markov_pi_returns_nan_for_invalid_traced_step():
    estimates = jax.vmap(lambda step: pebbles.markov_pi(KEY, 9, 1, step))(jnp.array([0.5, -1]))
    assert np.isnan(estimates[:, 0]).tolist() == [False, True]


@pytest.mark.newest_jax
def test_heliport_is_uniform_only_if_rejected_moves_count():
    keys = jax.random.split(KEY, 2000)
    corners = jnp.ones((2000, 2))
    _, path, info = pj.run_chains(keys, pebbles.heliport(0.5), corners, 400, lambda x: x, 1)
    path = np.asarray(path)
    is_accepted = np.asarray(info.accepted)[:, 1:] > 0
    np.testing.assert_array_equal((path[:, 1:] != path[:, :-1]).any(-1), is_accepted)
    np.testing.assert_array_equal((path**2).sum(-1) < 1, info.tally)
    assert is_accepted[abs(path[:, :-1]).max(-1) < 0.5].all()

    is_accepted = is_accepted[:, 200:]  # after the burn-in
    assert abs(compute_mean_z_score(is_accepted.mean(1), (1 - 0.5 / 4) ** 2)) < 4
    counts, _, _ = np.histogram2d(*path[:, -1].T, bins=5, range=[(-1, 1)] * 2)
    assert stats.chisquare(counts.ravel()).pvalue > 1e-4
    hits = np.asarray(info.tally)[:, 201:]
    assert abs(compute_mean_z_score(hits.mean(1), np.pi / 4)) < 4
    accepted_hit_fractions = (hits * is_accepted).sum(1) / is_accepted.sum(1)
    assert compute_mean_z_score(accepted_hit_fractions, np.pi / 4) > 8


def test_heliport_start_is_checked_by_run_chains():
    with pytest.raises(ValueError, match=r"start\[0, 1\] is 1.5"):
        pj.run_chains(KEY[None], pebbles.heliport(1), np.array([[0, 1.5]]), 1)


@pytest.mark.newest_jax
def test_beach_draws_independent_uniform_points():
    _, path, _ = pj.run_chains(KEY[None], pebbles.beach(), jnp.zeros((1, 2)), 5000, lambda x: x, 1)
    assert stats.kstest(np.ravel(path), stats.uniform(-1, 2).cdf).pvalue > 1e-4
    assert abs(pj.stats.autocorrelation(path[0].T)[:, 1]).max() < 4 / np.sqrt(5000)


def test_uniform_points_are_exactly_symmetric():
    bits = jax.random.bits(KEY, (1000,))
    opposite_points = np.array(pi._to_uniform_points(~bits))
    np.testing.assert_array_equal(pi._to_uniform_points(bits), -opposite_points)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pebbles.direct_pi(KEY, 0, 1), ValueError, "trials is 0"),
        (lambda: pebbles.direct_pi(KEY, 1e6, 1), TypeError, "integer"),
        (lambda: pebbles.direct_pi(KEY, 10**13, 1), ValueError, "at most"),
        (lambda: pebbles.direct_pi(KEY, 1, -2), ValueError, "runs is -2"),
        (lambda: pebbles.direct_pi(0, 1, 1), TypeError, "jax.random.key"),
        (lambda: pebbles.direct_pi(jax.random.split(KEY), 1, 1), ValueError, "one key"),
        (lambda: pebbles.markov_pi(KEY, 1, 1, 0), ValueError, "step_size is 0"),
        (lambda: pebbles.markov_pi(KEY, 1, 1, np.nan), ValueError, "step_size is nan"),
        (lambda: pebbles.markov_pi(KEY, 1, 1, [1, 1]), ValueError, "one number"),
        (lambda: pebbles.heliport(1, moves=0), ValueError, "moves is 0"),
        (lambda: pebbles.heliport(1)(KEY, np.array([1.5, 0])), ValueError, "in the square"),
        (lambda: pebbles.heliport(1)(KEY, np.array([1, 1])), TypeError, "two floats"),
    ],
)
def test_pi_games_reject_invalid_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
