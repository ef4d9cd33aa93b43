"""The Percus–Yevick S(k) and g(r) of any mixture of hard spheres."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Real

from packlab_jax.core.arguments import has_units
from packlab_jax.core.geometry import compute_contact_distance
from packlab_jax.core.quantities import convert_to_unit, stack_quantities
from packlab_jax.theory.array_arguments import (
    AnyArray,
    unify_arrays,
    use_highest_precision,
    validate_values,
)
from packlab_jax.theory.baxter import BaxterFactors
from packlab_jax.theory.mixtures import Mixture
from packlab_jax.xla.tracing import is_traced

MAX_SIZE_CLASSES = 32  # for g(r), which needs every pair of sizes at every k

# The midpoint rule of the sine transform. The step is in inverse largest diameters.
_K_STEP = 0.1
_K_COUNT = 2**13
_K_BLOCK_SIZE = 128
_MAX_CHUNK_VALUES = 2**15  # species pairs × distances transformed at once, to limit memory


def percus_yevick(
    packing_fraction: Real[ArrayLike, ""],
    radius: Any = 0.5,
    weights: Real[ArrayLike, "*species"] | None = None,
) -> "PercusYevick":
    """Solve the Percus–Yevick approximation for a fluid of hard spheres, of one size or several.

    It closes the Ornstein–Zernike equation with g(r) = 0 below contact and c(r) = 0 beyond it.
    It describes only a fluid: for one size, g(r) turns negative above about η = 0.61.

    Args:
        packing_fraction: η of all species together: one number, from 0 to under 1.
        radius: One radius, or one per species, in that order [length]. If these are quantities,
            k and r must be quantities too. Default 0.5.
        weights: The relative number of particles of each species; equal by default.

    Returns:
        A `PercusYevick`, whose methods evaluate S(k), g(r) and the contact values.

    Raises:
        ValueError: A shape is wrong, or a value is out of range. A traced value gives NaN instead.

    Example:
        >>> mixture = pj.theory.percus_yevick(0.4, radius=[0.5, 0.25], weights=[1, 3])
        >>> mixture.structure_factor(np.linspace(0, 20, 50), by_species=True).shape
        (2, 2, 50)
    """
    radius = stack_quantities(radius)
    unit = radius.units if has_units(radius) else None
    return PercusYevick(Mixture.from_arguments(packing_fraction, radius, weights), unit)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PercusYevick:
    """The Percus–Yevick structure of one mixture, as a pytree. `percus_yevick` creates it.

    Its curves are normalized as the observables of the same names.

    Attributes:
        mixture: The packing fraction and composition.
        unit: The unit of the radii, or None if they are plain numbers.

    Example:
        >>> fluid = pj.theory.percus_yevick(0.3)
        >>> isinstance(fluid, pj.theory.PercusYevick)
        True
    """

    mixture: Mixture
    unit: Any = dataclasses.field(metadata={"static": True})

    def contact_values(self) -> Float[AnyArray, "species species"]:
        """Compute gᵢⱼ at contact; for one size, (1 + η/2) / (1 - η)².

        Returns:
            A symmetric, dimensionless array of shape (species, species).

        Example:
            >>> print(pj.theory.percus_yevick(0.5).contact_values())
            [[5.]]
        """
        return self.mixture.compute_contact_values(quadratic_coefficient=0)

    @use_highest_precision
    def structure_factor(self, k: Any, by_species: bool = False) -> Float[AnyArray, "..."]:
        """Compute S(k) = 1 + ρ ĥ(k) of the centers, in closed form.

        Args:
            k: Non-negative wavenumbers, of any shape [1/length].
            by_species: Whether to return Ashcroft and Langreth's partial structure factors,
                Sᵢⱼ(k) = δᵢⱼ + √(ρᵢρⱼ) ĥᵢⱼ(k). Default False.

        Returns:
            A dimensionless array with the shape of `k`, after two species axes if `by_species`.

        Raises:
            ValueError: `k` is negative or not finite. A traced value gives NaN instead.
            TypeError: Only one of `k` and the radii has a unit, or `k` has the wrong dimension.

        Example:
            >>> print(pj.theory.percus_yevick(0.25).structure_factor(0).round(4))
            0.1406
        """
        mixture, k = self._read_coordinates("k", k, length_power=-1)
        xp = k.__array_namespace__()
        factors = BaxterFactors.from_mixture(mixture, k.ravel())
        if not by_species:
            return factors.compute_structure_factor().reshape(k.shape)
        roots = xp.sqrt(mixture.number_fractions)
        densities = mixture.number_density * roots[:, None] * roots[None]
        identity = xp.eye(len(roots))
        partials = identity[..., None] + densities[..., None] * factors.compute_total_correlation()
        return partials.reshape(*densities.shape, *k.shape)

    @use_highest_precision
    def pair_correlation(self, r: Any, by_species: bool = False) -> Float[AnyArray, "..."]:
        """Compute g(r), which is 0 below contact and 1 + h(r) - c(r) from contact on.

        Unlike h, h - c is continuous, so its numerical sine transform does not ring.

        Args:
            r: Non-negative distances between centers, of any shape [length].
            by_species: Whether to return each gᵢⱼ(r), instead of their mean over all pairs of
                particles. Default False.

        Returns:
            A dimensionless array with the shape of `r`, after two species axes if `by_species`.

        Raises:
            ValueError: There are more than 32 sizes, or `r` is negative or not finite. A traced `r`
                gives NaN instead. Without `by_species`, equal radii count as one size.
            TypeError: Only one of `r` and the radii has a unit, or `r` has the wrong dimension.

        Example:
            >>> print(pj.theory.percus_yevick(0.5).pair_correlation([0.9, 1.0]).round(2))
            [0. 5.]
        """
        mixture, r = self._read_coordinates("r", r, length_power=1)
        if not by_species:
            mixture = _merge_equal_sizes(mixture)
        if len(mixture.diameters) > MAX_SIZE_CLASSES:
            raise ValueError(
                f"radius lists {len(mixture.diameters):,} sizes, but g(r) takes at most"
                f" {MAX_SIZE_CLASSES}; list each once, with weights, or pass the to_bins() of a"
                f" sampler made with bins={MAX_SIZE_CLASSES}."
            )
        g = _compute_partial_correlations(mixture, r.ravel())
        if by_species:
            return g.reshape(*g.shape[:2], *r.shape)
        xp = r.__array_namespace__()
        fractions = mixture.number_fractions
        return xp.einsum("i,j,ijr->r", fractions, fractions, g).reshape(r.shape)

    def _read_coordinates(
        self, name: str, values: Any, length_power: int
    ) -> tuple[Mixture, AnyArray]:
        """Validate `values`, a length to `length_power`, and express them in largest diameters.

        Also returns the mixture, converted to the same array library.
        """
        values = convert_to_unit(name, values, self.unit, length_power)
        values, *fields = unify_arrays(values, *self.mixture)
        is_valid = (values >= 0) & (values < np.inf)
        values = validate_values(name, values, is_valid, "finite and 0 or more")
        mixture = Mixture(*fields)
        return mixture, values / mixture.max_diameter**length_power


def _compute_partial_correlations(
    mixture: Mixture, r: Float[AnyArray, " r"]
) -> Float[AnyArray, "species species r"]:
    """Return gᵢⱼ(r), by the inverse Fourier transform of ĥ - ĉ."""
    xp = r.__array_namespace__()
    k = _K_STEP * (xp.arange(_K_COUNT, dtype=r.dtype) + 0.5)
    factors = BaxterFactors.from_mixture(mixture, k)
    spectrum = factors.compute_total_correlation() - factors.compute_direct_correlation()
    radii = mixture.diameters / 2
    contact = compute_contact_distance(radii[:, None, None], radii[None, :, None])
    nonzero_r = xp.maximum(r, contact.min() / 2)  # changes only values where g is 0
    quadrature_weights = k * (_K_STEP / (2 * np.pi**2))
    sums = _sum_sines(spectrum * quadrature_weights[None, None], nonzero_r)
    indirect_correlation = sums / nonzero_r[None, None]
    # The discrete transform aliases beyond π / Δk, where h has long since decayed to zero.
    is_resolved = r < np.pi / _K_STEP
    g = 1 + indirect_correlation * is_resolved.astype(r.dtype)[None, None]
    is_overlap = r[None, None] < contact * (1 - 4 * np.finfo(r.dtype).eps)
    return xp.where(is_overlap, 0, g)


def _sum_sines(
    weights: Float[AnyArray, "i j k"], r: Float[AnyArray, " r"]
) -> Float[AnyArray, "i j r"]:
    """Return Σₖ weights × sin kr.

    Each k is the start of its block plus an offset, so the addition formula needs few sines.
    """
    xp = r.__array_namespace__()
    block_starts = _K_STEP * xp.arange(0, _K_COUNT, _K_BLOCK_SIZE, dtype=r.dtype)[:, None]
    offsets = _K_STEP * (xp.arange(_K_BLOCK_SIZE, dtype=r.dtype)[:, None] + 0.5)
    blocks = weights.reshape(-1, _K_BLOCK_SIZE)
    species_count = len(weights)
    chunk_size = _MAX_CHUNK_VALUES // species_count**2
    sums = []
    for start in range(0, max(len(r), 1), chunk_size):
        chunk = r[None, start : start + chunk_size]
        shape = (species_count, species_count, len(block_starts), chunk.size)
        cosine_sums = (blocks @ xp.cos(offsets * chunk)).reshape(shape)
        sine_sums = (blocks @ xp.sin(offsets * chunk)).reshape(shape)
        angles = (block_starts * chunk)[None, None]
        sums.append((cosine_sums * xp.sin(angles) + sine_sums * xp.cos(angles)).sum(2))
    return xp.concatenate(sums, axis=-1)


def _merge_equal_sizes(mixture: Mixture) -> Mixture:
    """Combine species of equal size, so that the caller can pass the radii of a whole packing."""
    if is_traced(mixture.diameters):
        return mixture
    diameters, size_indices = np.unique(mixture.diameters, return_inverse=True)
    if len(diameters) > MAX_SIZE_CLASSES:  # the caller raises, and reports this count
        return mixture._replace(diameters=diameters)
    membership = np.arange(len(diameters))[:, None] == size_indices
    diameters, membership, fractions = unify_arrays(diameters, membership, mixture.number_fractions)
    return mixture._replace(diameters=diameters, number_fractions=membership @ fractions)
