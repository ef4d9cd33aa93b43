"""Mixtures of hard spheres: their moments, contact values and pressure."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float, Real

from packlab_jax.core.arguments import has_units, to_plain_array
from packlab_jax.core.quantities import convert_to_unit, stack_quantities
from packlab_jax.theory.array_arguments import (
    AnyArray,
    read_packing_fraction,
    unify_arrays,
    validate_values,
)


class Mixture(NamedTuple):
    """A validated composition. Lengths are relative to `max_diameter`, so that cubes fit float32.

    Attributes:
        packing_fraction: η of all species together.
        diameters: σ of each species, divided by `max_diameter`.
        number_fractions: The fraction of the particles in each species.
        max_diameter: The largest diameter, in the unit of the caller's radii.
    """

    packing_fraction: Float[AnyArray, ""]
    diameters: Float[AnyArray, " species"]
    number_fractions: Float[AnyArray, " species"]
    max_diameter: Float[AnyArray, ""]

    @classmethod
    def from_arguments(cls, packing_fraction: Any, radius: Any, weights: Any) -> "Mixture":
        """Validate and normalize the arguments of a public function."""
        radius = stack_quantities(radius)
        radii = convert_to_unit("radius", radius, radius.units if has_units(radius) else None)
        weights = np.ones(radii.shape) if weights is None else to_plain_array("weights", weights)
        eta, radii, weights = unify_arrays(read_packing_fraction(packing_fraction), radii, weights)
        if eta.ndim:
            raise ValueError(
                f"packing_fraction has shape {eta.shape}; pass one number, or use jax.vmap."
            )
        if radii.ndim > 1 or not radii.size or weights.shape != radii.shape:
            raise ValueError(
                f"radius has shape {radii.shape} and weights {weights.shape}; pass one radius, or a"
                " list of radii and as many weights."
            )
        is_valid = (radii > 0) & (radii < np.inf)
        radii = validate_values("radius", radii, is_valid, "finite and above zero")
        is_valid = (weights >= 0) & (weights < np.inf)
        weights = validate_values("weights", weights, is_valid, "finite and 0 or more")
        total = weights.sum()
        total = validate_values("The sum of weights", total, total > 0, "above zero")
        return cls(
            packing_fraction=eta,
            diameters=radii.ravel() / radii.max(),
            number_fractions=weights.ravel() / total,
            max_diameter=2 * radii.max(),
        )

    def compute_moment(self, power: int) -> Float[AnyArray, ""]:
        """Return the mean of σ to this `power`."""
        return (self.number_fractions * self.diameters**power).sum()

    @property
    def number_density(self) -> Float[AnyArray, ""]:
        """ρ of all species together."""
        return 6 / np.pi * self.packing_fraction / self.compute_moment(3)

    @property
    def surface_density(self) -> Float[AnyArray, ""]:
        """ξ₂ / (1 - η), where ξₙ = (π/6) Σ ρᵢ σᵢⁿ: a sixth of the area per unit of void volume."""
        eta = self.packing_fraction
        return eta * self.compute_moment(2) / self.compute_moment(3) / (1 - eta)

    def compute_contact_values(
        self, quadratic_coefficient: float
    ) -> Float[AnyArray, "species species"]:
        """Return gᵢⱼ at contact: (1 + 3u + `quadratic_coefficient` u²) / (1 - η).

        Here u = `surface_density` σᵢσⱼ / (σᵢ + σⱼ). The coefficient is 0 for Percus–Yevick theory,
        and 2 for BMCSL.
        """
        u = self.surface_density / (1 / self.diameters[:, None] + 1 / self.diameters[None])
        return (1 + 3 * u + quadratic_coefficient * u**2) / (1 - self.packing_fraction)


def bmcsl_z(
    packing_fraction: Real[ArrayLike, ""],
    radius: Any,
    weights: Real[ArrayLike, "*species"] | None = None,
) -> Float[AnyArray, ""]:
    """Compute Z = βP/ρ of a mixture of spheres, in the BMCSL approximation.

    Z = (1 + 3s⟨σ⟩ + (3 - η) s²⟨σ²⟩) / (1 - η), where s = η⟨σ²⟩ / ((1 - η)⟨σ³⟩) and ⟨σᵏ⟩ is a mean
    over the diameters. It is due to Boublík, and to Mansoori, Carnahan, Starling and Leland. For
    one size it equals `carnahan_starling_z`.

    Args:
        packing_fraction: η of all species together: one number, from 0 to under 1.
        radius: One radius, or one per species [length]. Only their ratios matter.
        weights: The relative number of particles of each species; equal by default.

    Returns:
        Z, dimensionless.

    Raises:
        ValueError: A shape is wrong, or a value is out of range. A traced value gives NaN instead.

    Example:
        >>> print(pj.theory.bmcsl_z(0.4, radius=[0.5, 0.25]).round(3))
        5.93
    """
    mixture = Mixture.from_arguments(packing_fraction, radius, weights)
    eta = mixture.packing_fraction
    s = mixture.surface_density
    quadratic_term = (3 - eta) * s**2 * mixture.compute_moment(2)
    return (1 + 3 * s * mixture.compute_moment(1) + quadratic_term) / (1 - eta)


def bmcsl_contact_values(
    packing_fraction: Real[ArrayLike, ""],
    radius: Any,
    weights: Real[ArrayLike, "*species"] | None = None,
) -> Float[AnyArray, "rows rows"]:
    """Compute the contact values gᵢⱼ(σᵢⱼ) whose virial pressure is `bmcsl_z`.

    gᵢⱼ = (1 + 3u + 2u²) / (1 - η), where u = s σᵢσⱼ / (σᵢ + σⱼ) and s is as in `bmcsl_z`.

    Args:
        packing_fraction: η of all species together: one number, from 0 to under 1.
        radius: One radius, or one per species [length]. Only their ratios matter.
        weights: The relative number of particles of each species; equal by default.

    Returns:
        A symmetric, dimensionless array of shape (species, species).

    Raises:
        ValueError: A shape is wrong, or a value is out of range. A traced value gives NaN instead.

    Example:
        >>> print(pj.theory.bmcsl_contact_values(0.4, radius=[0.5, 0.25]).round(2))
        [[3.98 3.1 ]
         [3.1  2.71]]
    """
    mixture = Mixture.from_arguments(packing_fraction, radius, weights)
    return mixture.compute_contact_values(quadratic_coefficient=2)
