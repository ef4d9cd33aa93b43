"""The contact weights, the pressures and `density_mode` against their definitions."""

import itertools

import numpy as np
import pytest
from numpy.polynomial import Polynomial

import packlab_jax as pj
from packlab_jax.observables.contact import compute_contact_weights
from tests.helpers import place_spheres

pytestmark = pytest.mark.usefixtures("quick_compiles")

# The weight of degree 5 that vanishes at 1 and evaluates a quartic at 0, from its definition.
_MOMENTS = np.vstack([1 / (np.arange(5)[:, None] + np.arange(6) + 1), np.ones(6)])
WEIGHT = Polynomial(np.linalg.solve(_MOMENTS, np.eye(6)[0]))


@pytest.mark.parametrize("power", range(5))
def test_contact_weights_evaluate_a_quartic_at_zero(power):
    nodes, quadrature = np.polynomial.legendre.leggauss(8)
    for index, width in enumerate([2, 1]):
        gaps = width * (nodes + 1) / 2
        weights = np.asarray(compute_contact_weights(np.float32(gaps), np.float32(2))[index])
        assert width / 2 * quadrature @ (weights * gaps**power) == pytest.approx(
            float(power == 0), abs=1e-3
        )


@pytest.mark.parametrize(
    ("sides", "radii"),
    [
        ([4.3, 4.3, 4.3], [0.5] * 40),
        ([1.1, 8, 9], [0.5] * 40),
        ([9, 2.3, 3.9], [0.5] * 40),
        ([7, 9, 1.2], np.linspace(0.6, 0.3, 40)),
        ([1.3, 1.1, 70], [0.5] * 40),
        ([8, 9], np.linspace(0.6, 0.3, 40)),
        ([60], [0.5] * 40),
        (
            [11, 14, 7],
            [3, 2.6, 2.2] + [0.4] * 397,
        ),  # enough for the large to be searched separately
    ],
)
def test_compressibility_factor_is_the_sum_over_all_pairs_and_images(sides, radii):
    dim = len(sides)
    radii = np.array(radii)
    width = 0.3
    positions = place_spheres(radii, sides, [True] * dim)
    squared_contact = (radii[:, None] + radii) ** 2
    gap_width = 2 * width * (2 * radii.min()) ** 2
    total = 0
    for shift in itertools.product(range(-2, 3) if len(radii) < 99 else range(-1, 2), repeat=dim):
        gap = ((positions[:, None] - positions + np.multiply(shift, sides)) ** 2).sum(
            -1
        ) - squared_contact
        total += np.triu(
            2 * squared_contact * WEIGHT(gap / gap_width) / gap_width * (gap < gap_width), 1
        ).sum()
    z = pj.observables.compressibility_factor(width)(pj.make_state(positions, radii, sides))
    assert z == pytest.approx(1 + total / (dim * len(radii)), abs=3e-3)
    assert abs(z - 1) > 0.03


def test_density_mode_is_the_longest_wave_that_fits():
    positions = np.array([[1.0, 1.0], [2.5, 2.2]])
    for periodic, phases in [
        (True, 2 * np.pi * positions[:, 0] / 5),
        ((True, False), np.pi * positions[:, 1] / 3),
    ]:
        state = pj.make_state(positions, 0.5, [5, 3], periodic)
        assert pj.observables.density_mode()(state) == pytest.approx(
            np.cos(phases).mean(), abs=1e-6
        )
    third = pj.observables.density_mode(3, axis=0)(state.chains(None))
    np.testing.assert_allclose(third, [np.cos(6 * np.pi * positions[:, 0] / 5).mean()], atol=1e-6)


def test_pressures_reject_the_wrong_boundary_and_width():
    with pytest.raises(ValueError, match="wall_pressure"):
        pj.observables.compressibility_factor()(pj.make_state([[1.0]], 0.5, [3], False))
    with pytest.raises(ValueError, match="needs walls"):
        pj.observables.wall_pressure()(pj.make_state([[1.0]], 0.5, [3]))
    with pytest.raises(ValueError, match="width is 2"):
        pj.observables.compressibility_factor(2)
