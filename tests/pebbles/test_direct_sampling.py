import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import packlab_jax as pj
from packlab_jax import pebbles
from tests.helpers import compute_mean_z_score, compute_min_clearance

KEY = jax.random.key(0)
SAMPLES = 20_000


def compute_acceptance_z_score(direct, expected):
    return (direct.acceptance / expected - 1) / np.sqrt((1 - expected) / SAMPLES)


@pytest.mark.newest_jax
def test_direct_spheres_matches_exact_acceptance_and_gaps_of_rods():
    direct = pebbles.direct_spheres(KEY, [0.5] * 5, [10], SAMPLES)
    assert abs(compute_acceptance_z_score(direct, 0.5**4)) < 4
    x = np.asarray(direct.states.positions, float)[..., 0]
    gaps = ((x[:, 1:] - x[:, :1]) % 10).min(1) - 1
    assert stats.kstest(gaps, lambda gap: 1 - (1 - gap / 5) ** 4).pvalue > 1e-4


@pytest.mark.newest_jax
def test_direct_spheres_matches_exact_acceptance_of_two_spheres():
    direct = pebbles.direct_spheres(KEY, [0.4, 0.6], [2.5] * 3, SAMPLES)
    assert abs(compute_acceptance_z_score(direct, 1 - 4 / 3 * np.pi / 2.5**3)) < 4


@pytest.mark.newest_jax
def test_direct_spheres_agrees_with_markov_chain_between_walls():
    radii = [0.7, 0.5, 0.5, 0.3]
    lengths = [3.2, 3.0]
    periodic = (True, False)

    def measure_distances(state):
        """Three distances from disk 0, and then each disk's distance from the midline."""
        pair_distances = jnp.linalg.norm(pj.separations(state, 0, jnp.arange(1, 4)), axis=-1)
        return jnp.hstack([pair_distances, abs(state.positions[:, 1] - 1.5)])

    states = pebbles.direct_spheres(KEY, radii, lengths, SAMPLES, periodic).states
    for positions in np.asarray(states.positions)[:300]:
        assert compute_min_clearance(positions, radii, lengths, periodic) > -1e-6
    direct_values = np.asarray(jax.vmap(measure_distances)(states))
    keys = jax.random.split(KEY, 64)
    starts = states.chains(np.zeros(64, int))
    _, trace, _ = pj.run_chains(keys, pj.metropolis(1.0), starts, 5000, measure_distances)
    chain_means = np.asarray(trace)[:, 100:].mean(1)
    assert abs(stats.ttest_ind(chain_means, direct_values, equal_var=False).statistic).max() < 4
    # Negative control: an isolated large disk would have a mean distance of 0.4.
    assert compute_mean_z_score(direct_values[:, 3], 0.4) > 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.5] * 5, [5.01], 1), "Only 0 of .* exceed the time limit"),
        (([0.5] * 65, [99], 1), "at most 64"),
        (([0.5, -1], [9], 1), r"radii\[1\] is -1"),
        (([0.5], [np.nan], 1), r"lengths\[0\] is nan"),
        (([2.0], [3, 9], 1), "wider than the box"),
        ((0.5, [9], 1), "one radius for each"),
        (([0.5], [9], 0), "samples is 0"),
    ],
)
def test_direct_spheres_rejects_invalid_or_infeasible_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        pebbles.direct_spheres(KEY, *arguments)
