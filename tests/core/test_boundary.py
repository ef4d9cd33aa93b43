import jax
import numpy as np

from packlab_jax.core.boundary import Boundary

SLIT = Boundary((True, False))
LENGTHS = np.array([4.0, 3.0])


def test_boundary_lists_its_axes_and_computes_volume_and_periods():
    assert (SLIT.dim, SLIT.periodic_axes, SLIT.bounded_axes) == (2, [0], [1])
    assert SLIT.compute_volume(LENGTHS) == 12
    np.testing.assert_array_equal(SLIT.compute_periods(LENGTHS), [4, 6])


def test_apply_minimum_image_wraps_only_periodic_axes():
    separations = np.array([[3.0, 2.5], [-9.0, -2.5]])
    actual = SLIT.apply_minimum_image(separations, LENGTHS)
    np.testing.assert_array_equal(actual, [[-1, 2.5], [-1, -2.5]])


def test_compute_wall_distances_is_the_same_for_numpy_and_traced_arrays():
    positions = np.array([[0.25, 0.5], [1.0, 3.25]])
    for compute_distances in SLIT.compute_wall_distances, jax.jit(SLIT.compute_wall_distances):
        actual = compute_distances(positions, LENGTHS)
        np.testing.assert_array_equal(actual, [[np.inf, 0.5], [np.inf, -0.25]])
