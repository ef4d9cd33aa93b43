"""The setup that PackLab scripts share. Plain lengths are in nanometers.

The tests use few particle counts, since each one compiles a program.
"""

import numpy as np

from packlab_jax import monte_carlo, samplers, ureg
from tests.helpers import compute_min_clearance, place_spheres

NM = ureg.nanometer
CONSTANT_SAMPLER = samplers.ConstantRadiusSampler(50 * NM)


def make_cube(side=400, periodic=True):
    return monte_carlo.PackingDomain(side * NM, side * NM, side * NM, periodic)


def make_spheres(positions, radii=50, classes=0):
    positions = np.reshape(np.asarray(positions, float), (-1, 3))
    radii = np.broadcast_to(radii, len(positions))
    classes = np.broadcast_to(classes, len(positions))
    return monte_carlo.PackingConfiguration.from_arrays(positions * NM, radii * NM, classes)


def make_twenty_spheres(periodic=True):
    return make_spheres(place_spheres([50] * 20, [400] * 3, [periodic] * 3))


def make_rsa(domain=None, sampler=CONSTANT_SAMPLER, **settings):
    """Return a simulator, and the options that it reads."""
    options = monte_carlo.RSAOptions()
    for name, value in ({"random_seed": 1} | settings).items():
        setattr(options, name, value)
    return monte_carlo.RSASimulator(domain or make_cube(), sampler, options), options


def run_rsa(*arguments, **settings):
    simulator, _ = make_rsa(*arguments, **settings)
    return simulator.run()


def generate_packings(simulator, count):
    for _ in range(count):
        simulator.reset()
        yield simulator.run()


def make_metropolis(domain=None, start=None, step=30, seed=1):
    """Return a simulator, and the options that it reads."""
    domain = domain or make_cube()
    start = start or make_twenty_spheres(domain.use_periodic_boundaries)
    options = monte_carlo.MetropolisOptions()
    options.maximum_displacement = step * NM
    options.random_seed = seed
    return monte_carlo.MetropolisSimulator(domain, start, options), options


def run_metropolis(sweep_count, **settings):
    simulator, _ = make_metropolis(**settings)
    return simulator.run_sweeps(sweep_count)


def compute_density_mode(configuration):
    return np.cos(2 * np.pi / 400e-9 * configuration.positions.magnitude[:, 0]).sum() / 20


def compute_result_clearance(result):
    domain = result.domain
    lengths = [side.m_as("nm") for side in (domain.length_x, domain.length_y, domain.length_z)]
    periodic = [domain.use_periodic_boundaries] * 3
    return compute_min_clearance(
        result.positions.m_as("nm"), result.radii.m_as("nm"), lengths, periodic
    )


def assert_same_positions(actual, expected):
    np.testing.assert_array_equal(actual.positions.m, expected.positions.m)
