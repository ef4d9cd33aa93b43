import pickle

import numpy as np
import pint
import pytest

from packlab_jax import monte_carlo, ureg
from tests.monte_carlo.scripts import NM, make_cube, make_spheres

Domain = monte_carlo.PackingDomain
from_arrays = monte_carlo.PackingConfiguration.from_arrays
POSITIONS = np.ones((1, 3)) * NM
RADII = [1] * NM


def test_domain_converts_any_length_unit_to_meters():
    other_registry = pint.UnitRegistry()
    domain = Domain(
        400 * NM, 0.5 * ureg.um, 6000 * other_registry.angstrom, use_periodic_boundaries=False
    )
    sides = domain.length_x, domain.length_y, domain.length_z
    assert [side.units for side in sides] == [ureg.meter] * 3
    np.testing.assert_allclose([side.magnitude for side in sides], [4e-7, 5e-7, 6e-7])
    assert domain.use_periodic_boundaries is False
    assert domain.scale(2) is None
    assert pickle.loads(pickle.dumps(domain)).volume == pytest.approx(8 * 1.2e-19, rel=1e-12, abs=0)
    with pytest.raises(AttributeError):
        domain.length_x = 1 * NM


def test_configuration_shares_no_array_with_caller():
    positions = np.array([[1.0, 2, 3], [4, 5, 6]]) * ureg.meter
    configuration = from_arrays(positions, [0.1 * ureg.m, 20 * ureg.cm], [0, 5])
    positions.magnitude[:] = 0
    configuration.positions.magnitude[:] = 0
    assert configuration.positions.magnitude.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert configuration.classes_index == [0, 5]
    assert configuration.count == 2
    assert configuration.number_of_classes == 6
    assert configuration.total_sphere_volume().m_as("m**3") == pytest.approx(4 / 3 * np.pi * 0.009)
    empty = from_arrays(np.empty((0, 3)) * NM, np.empty(0) * NM, [])
    assert (empty.count, empty.number_of_classes) == (0, 0)


def test_options_have_packlab_defaults():
    rsa = monte_carlo.RSAOptions()
    assert (rsa.random_seed, rsa.maximum_spheres, rsa.target_packing_fraction) == (0, 0, 0)
    assert (rsa.maximum_attempts, rsa.maximum_consecutive_rejections) == (2_000_000, 200_000)
    assert rsa.enforce_radii_distribution is True
    metropolis = monte_carlo.MetropolisOptions()
    assert metropolis.number_of_sweeps == 1000
    assert metropolis.random_seed == 0
    assert metropolis.maximum_displacement.m == 0
    metropolis.maximum_displacement = 5 * NM
    assert metropolis.maximum_displacement.magnitude == pytest.approx(5e-9, rel=1e-12, abs=0)


def make_setter(simulator_name, name, value):
    options_type = getattr(monte_carlo, f"{simulator_name}Options")
    return lambda: setattr(options_type(), name, value)


def make_g_call(*arguments, sphere_count=2):
    configuration = make_spheres(np.ones((sphere_count, 3)))
    return lambda: configuration.compute_partial_pair_correlation_function(*arguments)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Domain(1, NM * 1, NM * 1, True), TypeError, "length_x has no unit"),
        (lambda: Domain(NM * 1, 1 * ureg.s, NM * 1, True), pint.DimensionalityError, "length_y"),
        (lambda: Domain(NM * 1, NM * 1, NM * 0, True), ValueError, "length_z is 0"),
        (lambda: make_cube(np.nan), ValueError, "length_x is nan"),
        (lambda: make_cube(np.inf), ValueError, "length_x is inf"),
        (lambda: make_cube(1, "no"), TypeError, "True or False"),
        (lambda: make_cube().scale(0), ValueError, "scale_factor is 0"),
        (lambda: from_arrays(np.ones((1, 3)), RADII, [0]), TypeError, "positions has no unit"),
        (lambda: from_arrays(POSITIONS[:, :2], RADII, [0]), ValueError, r"\(N, 3\)"),
        (lambda: from_arrays(POSITIONS, RADII, [0, 1]), ValueError, r"\(N, 3\)"),
        (
            lambda: from_arrays(POSITIONS * np.nan, RADII, [0]),
            ValueError,
            r"positions\[0, 0\] is nan",
        ),
        (lambda: from_arrays(POSITIONS, 0 * RADII, [0]), ValueError, r"radii\[0\] is 0"),
        (lambda: from_arrays(POSITIONS, RADII, [-1]), ValueError, r"classes_index\[0\] is -1"),
        (lambda: from_arrays(POSITIONS, RADII, [0.0]), TypeError, "integers"),
        (make_setter("RSA", "maximum_sphere", 3), AttributeError, "maximum_sphere"),
        (make_setter("RSA", "random_seed", -1), TypeError, "random_seed is -1"),
        (make_setter("RSA", "maximum_attempts", 1e6), TypeError, "integer"),
        (make_setter("RSA", "containment_padding", 1 * NM), TypeError, "plain numbers"),
        (make_setter("RSA", "target_packing_fraction", np.nan), ValueError, "finite"),
        (make_setter("Metropolis", "number_of_sweeps", -1), TypeError, "at least 0"),
        (make_setter("Metropolis", "maximum_displacement", 1e-9), TypeError, "no unit"),
        (make_g_call(make_cube(), 0), RuntimeError, "n_bins is 0"),
        (make_g_call(make_cube(), 10**12), ValueError, "GB of memory"),
        (make_g_call(make_cube(), 5, sphere_count=1), ValueError, "two spheres"),
        (make_g_call(None, 5), TypeError, "PackingDomain"),
    ],
)
def test_domain_configuration_and_options_reject_invalid_values(call, error, message):
    with pytest.raises(error, match=message):
        call()
