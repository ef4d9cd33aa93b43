"""The compressibility factor Z = βP/ρ of equal hard particles, and quantities derived from it."""

import math
from typing import NamedTuple, TypeVar

from jaxtyping import Array, ArrayLike, Float, Real

from packlab_jax.core.arguments import check_count
from packlab_jax.theory.array_arguments import AnyArray, read_packing_fraction

Fraction = TypeVar("Fraction", float, Array)

# Packing fractions, by dimension.
CLOSE_PACKING = {1: 1.0, 2: math.pi / 12**0.5, 3: math.pi / 18**0.5}
MAX_FLUID_FRACTION = {1: 1.0, 2: 0.6912, 3: 0.54}
_MIN_CRYSTAL_FRACTION = 0.52  # a superheated crystal melts below about this

# By dimension, the coefficient in Z of each power of x = η / (1 - η).
# fmt: off
_FLUID_COEFFICIENTS: dict[int, dict[int, float]] = {
    1: {0: 1, 1: 1},
    2: {
        0: 1, 1: 2, 2: 1.12801775, 3: 0.00181895291, 4: -0.0526134737, 5: 0.0504951668,
        6: -0.0325433846, 7: 0.0133946531, 8: 0.00174265604, 9: -0.00944632202,
        10: 0.00851111768, 11: -0.0035963525, 12: 0.000577345106, 19: -1.06399127e-7,
    },
    3: {
        0: 1, 1: 4, 2: 6, 3: 2.36476838, 4: -0.869855149, 5: 1.1062803, 6: -1.09504933,
        7: 0.637614043, 10: -0.227939731, 14: 0.109894767, 22: -0.00906797261,
    },
}
# fmt: on


class _FluidFit(NamedTuple):
    eta: AnyArray
    z: AnyArray
    slope: AnyArray  # dZ/dη
    curvature: AnyArray  # d²Z/dη²

    @property
    def bulk_modulus(self) -> AnyArray:
        """d(βP)/dρ = Z + η dZ/dη, the bulk modulus in units of ρkT."""
        return self.z + self.eta * self.slope


def fluid_z(
    packing_fraction: Real[ArrayLike, "..."], dim: int = 3, n: int | None = None
) -> Float[AnyArray, "..."]:
    """Compute Z = βP/ρ of the fluid: exactly for rods, and to about 10⁻⁴ for disks and spheres.

    Z is a polynomial in η / (1 - η), fitted by Kolafa and Rottner for disks, and by Kolafa, Labík
    and Malijevský for spheres.

    Args:
        packing_fraction: η, of any shape: under 1 in 1D, up to 0.6912 in 2D and up to 0.54 in 3D.
        dim: The dimension: 1, 2 or 3 (the default).
        n: The number of particles in a periodic box; by default, infinite. The correction is
            -η K′ / (2nK), where K = Z + ηZ′ and a prime is d/dη. This first order in 1/n is exact
            for rods, but insufficient for under about 500 spheres above η = 0.4.

    Returns:
        Z, dimensionless, with the shape of `packing_fraction`.

    Raises:
        ValueError: An argument is out of range. A traced `packing_fraction` gives NaN instead.
        TypeError: `dim` or `n` is not an integer.

    Example:
        >>> print(pj.theory.fluid_z([0.1, 0.3]).round(3))
        [1.522 3.984]
    """
    fit = _evaluate_fluid_fit(packing_fraction, dim)
    if n is None:
        return fit.z
    correction = fit.eta * (2 * fit.slope + fit.eta * fit.curvature) / (2 * fit.bulk_modulus)
    return fit.z - correction / check_count("n", n, minimum=1)


def structure_factor_at_zero(
    packing_fraction: Real[ArrayLike, "..."], dim: int = 3
) -> Float[AnyArray, "..."]:
    """Compute S(k → 0) = 1 / (Z + η dZ/dη) of the fluid, where Z is `fluid_z`.

    Args:
        packing_fraction: η, of any shape, in the range of `fluid_z`.
        dim: The dimension: 1, 2 or 3 (the default).

    Returns:
        S(0), dimensionless, with the shape of `packing_fraction`.

    Raises:
        ValueError: An argument is out of range. A traced `packing_fraction` gives NaN instead.
        TypeError: `dim` is not an integer.

    Example:
        >>> print(pj.theory.structure_factor_at_zero(0.5, dim=1))
        0.25
    """
    return 1 / _evaluate_fluid_fit(packing_fraction, dim).bulk_modulus


def excess_chemical_potential(
    packing_fraction: Real[ArrayLike, "..."], dim: int = 3
) -> Float[AnyArray, "..."]:
    """Compute βμ_ex = Z - 1 + ∫₀^η (Z - 1) dη / η of the fluid, where Z is `fluid_z`.

    Args:
        packing_fraction: η, of any shape, in the range of `fluid_z`.
        dim: The dimension: 1, 2 or 3 (the default).

    Returns:
        The excess chemical potential in units of kT, with the shape of `packing_fraction`.

    Raises:
        ValueError: An argument is out of range. A traced `packing_fraction` gives NaN instead.
        TypeError: `dim` is not an integer.

    Example:
        >>> print(pj.theory.excess_chemical_potential(0.3).round(3))
        4.885
    """
    fit = _evaluate_fluid_fit(packing_fraction, dim)
    coefficients = _FLUID_COEFFICIENTS[dim]
    xp = fit.eta.__array_namespace__()
    # As dη / η = dx / (x (1 + x)), the power p contributes Iₚ = ∫ xᵖ⁻¹ dx / (1 + x).
    # These obey I₁ = -ln(1 - η) and Iₚ₊₁ = xᵖ / p - Iₚ.
    x = fit.eta / (1 - fit.eta)
    integral = -xp.log1p(-fit.eta)
    total = fit.z - 1
    for power in range(1, max(coefficients) + 1):
        total = total + coefficients.get(power, 0) * integral
        integral = x**power / power - integral
    return total


def _evaluate_fluid_fit(packing_fraction: Real[ArrayLike, "..."], dim: int) -> _FluidFit:
    """Validate the arguments, and return Z with its first two derivatives."""
    dim = check_count("dim", dim, minimum=1, maximum=3)
    eta = read_packing_fraction(
        packing_fraction, maximum=MAX_FLUID_FRACTION[dim], includes_maximum=dim > 1
    )
    x = eta / (1 - eta)
    inverse_porosity = 1 / (1 - eta)  # dx/dη is its square

    def compute_x_derivative(order: int) -> AnyArray:
        return sum(
            math.perm(power, order) * coefficient * x ** max(power - order, 0)
            for power, coefficient in _FLUID_COEFFICIENTS[dim].items()
        )

    z = compute_x_derivative(0)
    dz_dx = compute_x_derivative(1)
    d2z_dx2 = compute_x_derivative(2)
    slope = dz_dx * inverse_porosity**2
    curvature = d2z_dx2 * inverse_porosity**4 + 2 * dz_dx * inverse_porosity**3
    return _FluidFit(eta, z, slope, curvature)


def crystal_z(packing_fraction: Real[ArrayLike, "..."]) -> Float[AnyArray, "..."]:
    """Compute Z = βP/ρ of the FCC crystal of spheres by Speedy's fit, to about 0.01.

    Z = 3 / (1 - y) - 0.5921 (y - 0.7072) / (y - 0.601), where y is η over that of close packing.

    Args:
        packing_fraction: η, of any shape, from 0.52 to under close packing at 0.7405.

    Returns:
        Z, dimensionless, with the shape of `packing_fraction`.

    Raises:
        ValueError: `packing_fraction` is out of range. A traced value gives NaN instead.

    Example:
        >>> print(pj.theory.crystal_z(0.6).round(2))
        15.52
    """
    eta = read_packing_fraction(packing_fraction, _MIN_CRYSTAL_FRACTION, CLOSE_PACKING[3])
    y = eta / CLOSE_PACKING[3]
    return 3 / (1 - y) - 0.5921 * (y - 0.7072) / (y - 0.601)


def carnahan_starling_z(packing_fraction: Real[ArrayLike, "..."]) -> Float[AnyArray, "..."]:
    """Compute Z = (1 + η + η² - η³) / (1 - η)³ for spheres, which is up to 0.3% below `fluid_z`.

    Args:
        packing_fraction: η, of any shape, from 0 to under 1.

    Returns:
        Z = βP/ρ, dimensionless, with the shape of `packing_fraction`.

    Raises:
        ValueError: `packing_fraction` is out of range. A traced value gives NaN instead.

    Example:
        >>> print(pj.theory.carnahan_starling_z(0.5))
        13.0
    """
    eta = read_packing_fraction(packing_fraction)
    return scaled_particle_z(eta, 3) - (eta / (1 - eta)) ** 3


def scaled_particle_z(packing_fraction: Fraction, dim: int) -> Fraction:
    """Compute Z by scaled-particle theory: exact for rods, and within 10% for other fluids.

    Z is 1 / (1 - η) for rods, 1 / (1 - η)² for disks, and (1 + η + η²) / (1 - η)³ for spheres.
    The arguments are not validated, and the result keeps their type, so kernels can call this.

    Args:
        packing_fraction: η, a number or an array, from 0 to under 1.
        dim: The dimension: 1, 2 or 3.

    Returns:
        Z = βP/ρ, dimensionless, with the shape of `packing_fraction`.

    Example:
        >>> pj.theory.scaled_particle_z(0.5, dim=3)
        14.0
    """
    eta = packing_fraction
    numerator = 1 + eta + eta**2 if dim == 3 else 1
    return numerator / (1 - eta) ** dim
