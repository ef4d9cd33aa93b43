"""Equations of state and Percus–Yevick structure, against reference values."""

import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest

from packlab_jax import theory, ureg
from tests.helpers import compute_rods_z

pytestmark = pytest.mark.usefixtures("quick_compiles")

BINARY_MIXTURE = 0.4, [0.5, 0.25]
UPPER_TRIANGLE = np.triu_indices(2)


def test_fluid_z_of_spheres_and_derived_quantities_match_references():
    eta = np.array([0.1, 0.3, 0.49])
    z = theory.fluid_z(eta)
    np.testing.assert_allclose(z, [1.521647, 3.983985, 12.170334], atol=1e-6)
    np.testing.assert_allclose(z - theory.fluid_z(eta, n=1), [0.386, 1.188, 2.361], atol=1e-3)
    potential = theory.excess_chemical_potential(eta)
    np.testing.assert_allclose(potential, [0.9786, 4.8854, 15.9482], atol=1e-4)
    at_zero = theory.structure_factor_at_zero(eta)
    np.testing.assert_allclose(at_zero, [0.45654, 0.09724, 0.01928], atol=1e-5)
    assert theory.carnahan_starling_z(0.5) == pytest.approx(13)


def test_fluid_z_of_disks_and_rods_matches_references():
    np.testing.assert_allclose(theory.fluid_z([0.3, 0.6], 2), [2.063261, 6.455346], atol=1e-6)
    assert theory.fluid_z(0.67, 2, n=224) == pytest.approx(9.362, abs=1e-3)
    assert theory.fluid_z(0.7, 1, n=10) == pytest.approx(compute_rods_z(10, 0.7))
    assert theory.excess_chemical_potential(0.7, 1) == pytest.approx(0.7 / 0.3 - np.log(0.3))


def test_crystal_z_matches_references():
    np.testing.assert_allclose(theory.crystal_z([0.55, 0.6]), [11.514, 15.522], atol=1e-3)


def test_percus_yevick_and_bmcsl_match_references_for_a_binary_mixture():
    mixture = theory.percus_yevick(*BINARY_MIXTURE)
    for actual, expected in [
        (mixture.contact_values(), [3.51851852, 2.90123457, 2.59259259]),
        (theory.bmcsl_contact_values(*BINARY_MIXTURE), [3.97576589, 3.10445562, 2.70690444]),
        (mixture.structure_factor(7, by_species=True), [1.66657492, 0.06424633, 0.72707094]),
        (mixture.structure_factor(0, by_species=True), [0.09468814, -0.24608308, 1.06197971]),
    ]:
        np.testing.assert_allclose(actual[UPPER_TRIANGLE], expected, atol=1e-8)
    assert theory.bmcsl_z(*BINARY_MIXTURE) == pytest.approx(5.93049840, abs=1e-8)


def test_percus_yevick_of_per_particle_radii_equals_weighted_partials():
    x = np.linspace(0, 9, 30)
    fractions = np.array([0.25, 0.75])
    mixture = theory.percus_yevick(*BINARY_MIXTURE, weights=[1, 3])
    per_particle = theory.percus_yevick(0.4, np.resize([0.25, 0.5, 0.25, 0.25], 4000))
    for curve, weights in [("structure_factor", fractions**0.5), ("pair_correlation", fractions)]:
        total = np.einsum(
            "i,j,ijx->x", weights, weights, getattr(mixture, curve)(x, by_species=True)
        )
        np.testing.assert_allclose(getattr(per_particle, curve)(x), total, atol=1e-9)


@pytest.mark.parametrize("eta", [0.1, 0.45])
def test_pair_correlation_matches_wertheims_first_shell_without_ringing(eta):
    cubic = np.polynomial.Polynomial(
        [-12 * eta * (1 + 2 * eta), 18 * eta**2, 6 * eta * (1 - eta), (1 - eta) ** 2]
    )
    r = np.linspace(1, 2, 401)[:, None]
    t = cubic.roots()
    residues = t * ((1 + eta / 2) * t + 1 + 2 * eta) / cubic.deriv()(t)
    exact = (residues * np.exp(t * (r - 1)) / r).sum(1).real
    g = theory.percus_yevick(eta).pair_correlation
    np.testing.assert_allclose(g(r[:, 0]), exact, atol=1e-4)
    np.testing.assert_allclose(g([0, 0.999, 25, 62.5, 1e4]), [0, 0, 1, 1, 1], atol=1e-6)


def test_pair_correlation_matches_contact_values_at_size_ratio_20():
    mixture = theory.percus_yevick(0.45, [10, 0.5], [1, 4000])
    g = mixture.pair_correlation([20, 10.5, 1], by_species=True)
    np.testing.assert_allclose(
        g[*UPPER_TRIANGLE, [0, 1, 2]], mixture.contact_values()[UPPER_TRIANGLE], rtol=2e-3
    )


def test_theory_derivatives_match_finite_differences():
    def compute_outputs(parameters):
        eta, radius, weight = parameters
        mixture = theory.percus_yevick(eta, [0.5, radius], [1.0, weight])
        return [
            mixture.structure_factor(0.0),
            mixture.structure_factor(7.0, by_species=True)[0, 1],
            mixture.pair_correlation(1.1),
            mixture.contact_values()[0, 1],
            theory.bmcsl_z(eta, [0.5, radius]),
            theory.fluid_z(eta, n=50),
            theory.excess_chemical_potential(eta, 2),
            theory.crystal_z(eta + 0.2),
        ]

    point = np.array([0.4, 0.25, 2.0])
    differences = [
        np.subtract(compute_outputs(point + step), compute_outputs(point - step)) / 2e-5
        for step in 1e-5 * np.eye(3)
    ]
    jacobian = jax.jit(jax.jacrev(compute_outputs))(jnp.asarray(point))
    np.testing.assert_allclose(np.transpose(jacobian), differences, rtol=2e-3, atol=2e-3)


def test_fluid_z_is_nan_for_a_traced_value_out_of_range():
    assert np.isnan(jax.jit(theory.fluid_z)(0.6))


def test_percus_yevick_accepts_quantities_of_any_registry():
    mixture = theory.percus_yevick(0.3, [50 * ureg.nm, 0.05 * ureg.um])
    other_registry = pint.UnitRegistry()
    assert mixture.structure_factor(70 / other_registry.um) == pytest.approx(1.33402211, abs=1e-8)
    assert mixture.pair_correlation(0.1 * other_registry.um) == pytest.approx(1.15 / 0.49, abs=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.fluid_z([0.3, 0.6]), r"packing_fraction\[1\] is 0.6.*from 0 to 0.54"),
        (lambda: theory.fluid_z(1, dim=1), "to under 1"),
        (lambda: theory.crystal_z(0.4), "from 0.52"),
        (lambda: theory.fluid_z(0.3, dim=4), "dim is 4"),
        (lambda: theory.bmcsl_z(0.3, [1, 2], [1]), "as many weights"),
        (lambda: theory.bmcsl_z(0.3, [1, 2], [0, 0]), "sum of weights"),
        (lambda: theory.percus_yevick(0.3, -1), "radius is -1"),
        (lambda: theory.percus_yevick([0.3, 0.4]), "vmap"),
        (lambda: theory.percus_yevick(0.3, np.arange(1, 99)).pair_correlation(2), "at most 32"),
    ],
)
def test_theory_rejects_invalid_values(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.percus_yevick(0.3).structure_factor(1 / ureg.nm), "k has units"),
        (lambda: theory.percus_yevick(0.3, ureg("1 nm")).pair_correlation(2), "r has none"),
        (
            lambda: theory.percus_yevick(0.3, ureg("1 nm")).structure_factor(ureg("1 nm")),
            "one over",
        ),
    ],
)
def test_percus_yevick_rejects_inconsistent_units(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_fluid_z_accepts_its_upper_limit():
    assert theory.fluid_z(0.54) == pytest.approx(theory.fluid_z(0.54 - 1e-9))
    assert 0 < theory.structure_factor_at_zero(0.54) < theory.structure_factor_at_zero(0.53)


@pytest.mark.parametrize("by_species", [False, True])
def test_percus_yevick_uses_highest_precision_in_every_matrix_product(by_species):
    def compute_all(radii):
        mixture = theory.percus_yevick(0.4, radii)
        x = jnp.arange(1.0, 4)
        curves = mixture.structure_factor(x, by_species), mixture.pair_correlation(x, by_species)
        return sum(curve.sum() for curve in curves) + theory.bmcsl_z(0.4, radii)

    program = jax.jit(jax.grad(compute_all)).lower(jnp.array([0.5, 0.25])).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert all("[HIGHEST, HIGHEST]" in line for line in products)
