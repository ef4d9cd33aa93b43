"""Pair sums in boxes that are small beside the largest particles."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.fixed_point import to_grid
from packlab_jax.core.geometry import Metric, Spheres
from packlab_jax.neighbors.images import compute_overlap_indicator
from packlab_jax.neighbors.pair_sums import count_overlaps, sum_over_neighbors

pytestmark = pytest.mark.usefixtures("quick_compiles")

BOUNDARY = Boundary((True, True))
BOX_LENGTHS = np.array([10.0, 13.0])


@jax.jit(static_argnames="is_cpu_program")
def count_all_overlaps(grid, radii, is_cpu_program):
    metric = Metric.from_lengths(jnp.asarray(BOX_LENGTHS), BOUNDARY)
    spheres = Spheres(grid, metric.to_grid_units(radii))
    term = compute_overlap_indicator
    [counts] = sum_over_neighbors(
        spheres, metric, BOUNDARY, spheres.radii, term, is_cpu_program=is_cpu_program
    )
    return counts


@pytest.mark.parametrize("is_cpu_program", [True, False])
@pytest.mark.parametrize("largest_radii", [(4, 0.5), (4.9, 0.5), (4, 3.9), (4, 4)])
@pytest.mark.parametrize("n", [200, 1100])  # summed in one pass, and by size
def test_sum_over_neighbors_includes_every_image_within_the_cutoff(
    is_cpu_program, largest_radii, n
):
    positions = np.random.default_rng(0).uniform(0, BOX_LENGTHS, (n, 2))
    positions[:2] = [[1, 1], [6, 7.5]]
    radii = np.concatenate([largest_radii, np.full(n - 2, 0.5)])
    separations = positions[:, None] - positions
    expected = -np.ones(n)  # the loop counts each particle as overlapping itself
    for image in itertools.product((-1, 0, 1), repeat=2):
        distances = np.linalg.norm(separations + image * BOX_LENGTHS, axis=-1)
        expected += (distances < radii[:, None] + radii).sum(1)
    grid = to_grid(positions, BOX_LENGTHS, BOUNDARY)
    actual = count_all_overlaps(grid, radii.astype(np.float32), is_cpu_program)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("is_cpu_program", [True, False])
def test_count_overlaps_by_size_stops_only_at_an_overlap_that_it_reports(is_cpu_program):
    sites = np.stack(np.mgrid[0:10:0.25, 0:13:0.25], -1).reshape(-1, 2)
    large_positions = np.array([[2.0, 2.0], [6.0, 6.0]])
    is_free = np.linalg.norm(sites[:, None] - large_positions, axis=-1).min(1) > 1.7
    positions = np.vstack([large_positions, sites[is_free]])
    radii = np.where(np.arange(len(positions)) < 2, 1.5, 0.1)

    @jax.jit
    def count_grid_overlaps(grid):
        metric = Metric.from_lengths(jnp.asarray(BOX_LENGTHS), BOUNDARY)
        spheres = Spheres(grid, metric.to_grid_units(jnp.asarray(radii)))
        return count_overlaps(spheres, metric, BOUNDARY, is_cpu_program)

    def find_overlapping(positions):
        return set(np.flatnonzero(count_grid_overlaps(to_grid(positions, BOX_LENGTHS, BOUNDARY))))

    assert not find_overlapping(positions)
    for moved, target in (900, 1700), (900, 1), (0, 1):
        overlapping_positions = positions.copy()
        overlapping_positions[moved] = positions[target] + 0.01
        assert set() < find_overlapping(overlapping_positions) <= {moved, target}
