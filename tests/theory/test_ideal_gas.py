"""The ideal gas's g(r) between walls, against a histogram of uniform points."""

import numpy as np
import pytest

from packlab_jax.core.geometry import compute_ball_volume
from packlab_jax.theory import ideal_gas


@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize("radii", [(0.5, 0.5), (0.1, 0.9), (0.1, 1.6)])
def test_compute_pair_correlation_predicts_distances_of_uniform_points(dim, radii):
    lengths = np.array([4.0, 5, 6])[:dim]
    edges = np.linspace(0, 2, 9)
    pair_count = 10**6
    rng = np.random.default_rng(0)
    first, second = (rng.uniform(radius, lengths - radius, (pair_count, dim)) for radius in radii)
    observed, _ = np.histogram(np.linalg.norm(first - second, axis=1), edges)
    g = ideal_gas.compute_pair_correlation(8, lengths / 2, np.array(radii) / 2)[0, 1]
    expected = pair_count * g * compute_ball_volume(dim) * np.diff(edges**dim) / lengths.prod()
    assert abs((observed - expected) / expected**0.5).max() < 4
