import itertools

import numpy as np
import pytest

from packlab_jax import monte_carlo
from tests.helpers import compute_mean_z_score
from tests.monte_carlo.scripts import NM, make_cube, make_spheres

LENGTHS = np.array([400.0, 500, 600])


def make_domain(periodic):
    return monte_carlo.PackingDomain(*(length * NM for length in LENGTHS), periodic)


def assert_mean_is_one(curves):
    assert abs(compute_mean_z_score(np.reshape(curves, (len(curves), -1)), 1)).max() < 4


@pytest.mark.parametrize("sphere_count", [2, 31, 200])
@pytest.mark.parametrize("periodic", [True, False])
def test_pair_correlation_equals_brute_force_count(sphere_count, periodic):
    rng = np.random.default_rng(sphere_count)
    extent = LENGTHS / 3 if sphere_count == 2 else LENGTHS  # keeps a single pair in range
    positions = rng.uniform(0, extent, (sphere_count, 3))
    classes = np.arange(sphere_count) % 2 * 2  # class 1 is empty
    edges = np.linspace(0, 200, 8)
    first, second = np.transpose(list(itertools.permutations(range(sphere_count), 2)))
    separations = positions[first] - positions[second]
    separations -= periodic * LENGTHS * np.round(separations / LENGTHS)
    distances = np.linalg.norm(separations, axis=1, keepdims=True)
    is_in_bin = (edges[:-1] <= distances) & (distances < edges[1:])
    counts = np.zeros((3, 3, 7))
    pair_counts = np.zeros((3, 3, 1))
    np.add.at(counts, (classes[first], classes[second]), is_in_bin)
    np.add.at(pair_counts, (classes[first], classes[second]), 1)
    shell_volumes = np.diff(4 / 3 * np.pi * edges**3)
    expected = counts * LENGTHS.prod() / np.maximum(pair_counts, 1) / shell_volumes

    centers, g = make_spheres(positions, 1, classes).compute_partial_pair_correlation_function(
        make_domain(periodic), 7, 0, edge_correction=periodic
    )
    np.testing.assert_allclose(centers, 1e-9 * (edges[1:] + edges[:-1]) / 2)
    np.testing.assert_allclose(g, expected)
    assert expected.any()


@pytest.mark.newest_jax
@pytest.mark.parametrize("class_radii", [[1, 1], [40, 40], [10, 40]])
def test_pair_correlation_of_ideal_gas_between_walls_is_one(class_radii):
    rng = np.random.default_rng(0)
    classes = np.arange(100) % 2
    radii = np.take(class_radii, classes)
    domain = make_domain(periodic=False)
    partial_curves = []
    total_curves = []
    for _ in range(400):
        gas = make_spheres(rng.uniform(radii[:, None], LENGTHS - radii[:, None]), radii, classes)
        result = monte_carlo.PackingResult(gas, domain, "rsa", {})
        _, partial_g = result.compute_partial_pair_correlation_function(n_bins=4)
        _, total_g = result.compute_pair_correlation_function(n_bins=4)
        partial_curves.append(partial_g)
        total_curves.append(total_g)
    assert_mean_is_one(partial_curves)
    assert_mean_is_one(total_curves)


@pytest.mark.newest_jax
def test_pair_sampling_is_unbiased_for_sorted_spheres():
    positions = np.sort(np.random.default_rng(0).uniform(0, 400, (100, 3)), axis=0)
    spheres = make_spheres(positions, 1, np.arange(100) // 70)
    domain = make_cube()

    def compute_g(maximum_pairs, **options):
        _, g = spheres.compute_partial_pair_correlation_function(
            domain, 3, maximum_pairs, **options
        )
        return g

    sampled = np.array([compute_g(730, random_seed=seed) for seed in range(300)])
    np.testing.assert_array_equal(compute_g(730), sampled[0])
    expected = compute_g(0)
    assert abs(compute_mean_z_score(sampled[:, expected > 0], expected[expected > 0])).max() < 4


@pytest.mark.newest_jax
def test_pair_sampling_includes_rare_class():
    rng = np.random.default_rng(0)
    classes = (np.arange(4_000) < 20).astype(int)
    curves = []
    for _ in range(50):
        gas = make_spheres(rng.uniform(0, 400, (4_000, 3)), 1, classes)
        _, g = gas.compute_partial_pair_correlation_function(make_cube(), 2, 20_000)
        curves.append(g)
    assert np.all(curves)
    assert_mean_is_one(curves)
