"""Pressure, from the density of gaps at contact."""

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, Spheres, compute_ball_volume, compute_wall_gaps
from packlab_jax.neighbors.pair_sums import sum_over_neighbors
from packlab_jax.observables import settings
from packlab_jax.observables.base import BoundaryError, Observable, SystemMetadata
from packlab_jax.observables.contact import (
    compute_contact_weights,
    compute_wall_width,
    read_width,
    resolve_width,
)
from packlab_jax.observables.contact_gradients import attach_gradients, compute_virial_gradients
from packlab_jax.states.state import State
from packlab_jax.theory import ideal_gas
from packlab_jax.xla.arithmetic import find_min_max, multiply_rounded
from packlab_jax.xla.platforms import dispatch_by_platform


def compressibility_factor(width: float | None = None) -> Observable:
    """Z = βPV/N = 1 + Σ σᵢⱼ δ(rᵢⱼ - σᵢⱼ) / (dN), over pairs and images, in a periodic box.

    σᵢⱼ is the contact distance, and δ is a polynomial weight of the gap rᵢⱼ - σᵢⱼ.

    Args:
        width: The range of δ [smallest diameters], in (0, 0.5]. A narrower one has less bias and
            more noise. The default is about 1.6 / Z, and at most 0.25. Where `sample` runs event
            chains, the default is to take Z from their collisions instead.

    Returns:
        A dimensionless scalar observable, which raises `ValueError` unless all axes are periodic.

    Raises:
        ValueError: If `width` is not a number in that range.

    Example:
        >>> state = pj.make_state([[1.0], [3.0]], 0.5, [4])  # no gap is within the width
        >>> float(pj.observables.compressibility_factor()(state))
        1.0
    """
    return _CompressibilityFactor(read_width(width))


def contact_value(width: float | None = None, *, by_species: bool | int = False) -> Observable:
    """g(r) at contact, normalized as `pair_correlation` and extrapolated as Z is.

    Where sizes differ within a species, each pair is weighted by σᵢⱼᵈ, as it is in the pressure.
    In an open box it is corrected as g(r) is.

    Args:
        width: As for `compressibility_factor` [smallest diameters].
        by_species: True, or under `jit` the number of species, for the matrix gᵢⱼ(σᵢⱼ). The
            default is False.

    Returns:
        A dimensionless observable: a scalar, or shaped (species, species) with NaN where there is
        no such pair. It raises `ValueError` between walls.

    Raises:
        TypeError: If `by_species` is neither a flag nor an integer.
        ValueError: If `width` or `by_species` is out of range.

    Example:
        >>> state = pj.make_state([[1.0], [3.0]], [0.5, 0.4], [4])
        >>> pj.observables.contact_value(by_species=True)(state).shape
        (2, 2)
    """
    return _ContactValue(read_width(width), species=settings.read_by_species(by_species))


def wall_pressure(
    axis: int | None = None, width: float | None = None, *, by_species: bool | int = False
) -> Observable:
    """βP on the walls: by the contact theorem, the density of centers one radius from a wall.

    It equals the bulk pressure only in a wide slit.

    Args:
        axis: The axis whose two walls are measured. The default is all walls, weighted by area.
        width: As for `compressibility_factor` [smallest diameters].
        by_species: True, or under `jit` the number of species, for the partial pressure of each.
            The default is False.

    Returns:
        An observable [length⁻ᵈ]: a scalar, or shaped (species,). It raises `ValueError` if there
        are no such walls.

    Raises:
        TypeError: If `axis` or `by_species` is not an integer.
        ValueError: If an argument is out of range.

    Example:
        >>> state = pj.make_state([[1.0], [3.0]], 0.5, [4], periodic=False)
        >>> float(pj.observables.wall_pressure()(state))  # no gap is within the width
        0.0
    """
    return _WallPressure(
        axis=settings.read_axis(axis),
        width=read_width(width),
        species=settings.read_by_species(by_species),
    )


class ContactObservable(Observable):
    """A density of gaps at contact. Its two values are for `width` and for half of that."""

    width: float | None
    min_value: ClassVar[float] = 0  # in equilibrium

    @abc.abstractmethod
    def estimate_z(self, mean: np.ndarray, state: State) -> float:
        """The approximate Z that this `mean` implies, which sets the scale of the gaps."""

    def _check_periodic(self, boundary: Boundary) -> None:
        if not boundary.is_fully_periodic:
            raise ValueError(
                f"{self.factory_name} needs a periodic box, but periodic is {boundary.periodic};"
                " with walls use wall_pressure."
            )


@dataclasses.dataclass(frozen=True)
class _CompressibilityFactor(ContactObservable):
    width: float | None

    differentiable_fields = ("radii", "lengths")
    min_value = 1

    def estimate_z(self, mean: np.ndarray, state: State) -> float:
        return float(mean)

    def compute_values(self, state: State) -> Float[Array, " 2"]:
        self._check_periodic(state.boundary)
        virials = _sum_virials(state, resolve_width(state, self.width))
        z = (1 + virials.mean(-1) / state.boundary.dim).astype(state.lengths.dtype)
        if state.contacts is None:  # only `expectation` sets it, and differentiates
            return z
        return z + attach_gradients(functools.partial(compute_virial_gradients, self.width), state)

    def compute_from_collisions(
        self, state: State, z: Array, wall_pressures: Array
    ) -> Float[Array, " 2"]:
        return jnp.stack([z, z]) if self.width is None else self.compute_values(state)


@dataclasses.dataclass(frozen=True)
class _ContactValue(ContactObservable):
    width: float | None

    supports_open_box = True

    def check_system(self, system: SystemMetadata) -> None:
        if system.is_open and (diameter := 2 * system.radii.max()) > system.lengths.min():
            raise BoundaryError(
                f"contact_value needs an open box at least the largest diameter, {diameter:g},"
                f" wide, but the shortest side is {system.lengths.min():g}."
            )

    def estimate_z(self, mean: np.ndarray, state: State) -> float:
        fraction = np.asarray(state.packing_fraction)
        return float(1 + 2 ** (state.boundary.dim - 1) * fraction * np.nanmin(mean))

    def compute_values(self, state: State) -> Float[Array, "*species 2"]:
        if not state.boundary.is_open:
            self._check_periodic(state.boundary)
        weights = self.compute_species_weights(state)
        width = resolve_width(state, self.width)

        def sum_species_virials(partner_weights: Array) -> Array:
            virials = _sum_virials(state, width, partner_weights.astype(jnp.float32))
            return (weights[:, None] * virials.astype(weights.dtype)[None]).sum(-1)

        virials = lax.map(sum_species_virials, weights)
        ideal_virials = _compute_ideal_virials(state, weights)
        # Each pair was counted in one of its two orders.
        contact_values = (virials + virials.swapaxes(0, 1)) / ideal_virials[..., None]
        return self.drop_species_axes(contact_values, 2)


@dataclasses.dataclass(frozen=True)
class _WallPressure(ContactObservable):
    axis: int | None
    width: float | None

    def estimate_z(self, mean: np.ndarray, state: State) -> float:
        volume = state.boundary.compute_volume(np.asarray(state.lengths, float))
        return float(np.nansum(mean) * volume / len(state.radii))

    def get_length_power(self, dim: int) -> int:
        return -dim

    def compute_values(self, state: State) -> Float[Array, "*species 2"]:
        axes = self._resolve_axes(state.boundary)
        metric = Metric.from_lengths(state.lengths, state.boundary)
        spheres = Spheres(state.grid, metric.pad_radii(state.radii))
        sides = metric.compute_box_lengths(state.boundary)
        width = resolve_width(state, self.width)
        forces = jnp.zeros((2, len(state.radii)), jnp.float32)
        area_per_volume = jnp.float32(0)
        for axis in axes:
            wall_width = compute_wall_width(width, spheres, sides[axis])
            gaps = compute_wall_gaps(spheres, metric, axis)
            forces += jnp.stack(compute_contact_weights(gaps, wall_width)).sum(1)
            area_per_volume += 2 / sides[axis]
        pressures = (forces / area_per_volume).astype(state.lengths.dtype)
        pressures *= (1 / state.lengths).prod()
        weights = self.compute_species_weights(state)
        return self.drop_species_axes((weights[:, None] * pressures[None]).sum(-1), 1)

    def compute_from_collisions(
        self, state: State, z: Array, wall_pressures: Array
    ) -> Float[Array, "*species 2"]:
        if self.width is not None or self.species:
            return self.compute_values(state)
        axes = np.array(self._resolve_axes(state.boundary))
        relative_areas = state.lengths.min() / state.lengths[axes]
        return jnp.full(2, (wall_pressures[axes] * relative_areas).sum() / relative_areas.sum())

    def _resolve_axes(self, boundary: Boundary) -> list[int]:
        settings.check_axis(self.axis, boundary)
        axes = [axis for axis in boundary.bounded_axes if self.axis in (None, axis)]
        if not axes:
            subject = "the box" if self.axis is None else f"axis {self.axis}"
            raise ValueError(f"wall_pressure needs walls, but {subject} is periodic.")
        return axes


@dispatch_by_platform
def _sum_virials(
    state: State,
    relative_width: Float[Array, ""],
    *partner_weights: Float[Array, " n"],
    is_cpu_program: bool,
) -> Float[Array, "2 n"]:
    """Σⱼ σᵢⱼ δ(rᵢⱼ - σᵢⱼ) for each particle i, at both widths. Each pair enters only one sum.

    If `partner_weights` is given, each term is multiplied by the weight of j.
    """
    metric = Metric.from_lengths(state.lengths, state.boundary)
    spheres = Spheres(state.grid, metric.pad_radii(state.radii))
    min_radius, _ = find_min_max(spheres.radii)
    # σ δ(r - σ) = 2σ² δ(r² - σ²), which needs no square root. Larger pairs then get a
    # narrower range of r, as they should: depletion makes their density of gaps steeper.
    width = 2 * relative_width * (2 * min_radius) ** 2

    def compute_pair_virials(
        width: Array, separation: Sequence[Array], contact: Array, *partner_weight: Array
    ) -> list[Array]:
        gap = sum(x * x for x in separation) - multiply_rounded(contact, contact)
        scale = math.prod(partner_weight, start=2 * contact * contact)
        return [scale * weight for weight in compute_contact_weights(gap, width)]

    extents = jnp.sqrt(spheres.radii**2 + width / 4)
    return sum_over_neighbors(
        spheres,
        metric,
        state.boundary,
        extents,
        Partial(compute_pair_virials, width),
        is_cpu_program=is_cpu_program,
        carried=partner_weights,
        counts_pairs_once=True,
    )


def _compute_ideal_virials(
    state: State, weights: Float[Array, "species n"]
) -> Float[Array, "species species"]:
    """Σ σᵢⱼ δ(rᵢⱼ - σᵢⱼ) over ordered pairs if g were 1; NaN for a species of one particle."""
    dim = state.boundary.dim
    unit_length = (state.lengths ** (1 / dim)).prod()  # in which the volume is 1
    radii = state.radii / unit_length
    if state.boundary.is_open:  # only a fraction of the pairs at each distance is observed
        coefficients = ideal_gas.compute_open_box_coefficients(state.lengths / unit_length)
        total = sum(
            coefficient * _sum_contact_powers(radii, weights, dim + power)
            for power, coefficient in enumerate(coefficients)
        )
    else:
        total = _sum_contact_powers(radii, weights, dim)
    has_no_pair = jnp.diag(weights.sum(-1) == 1)
    return jnp.where(has_no_pair, jnp.nan, dim * compute_ball_volume(dim) * total)


def _sum_contact_powers(
    radii: Float[Array, " n"], weights: Float[Array, "species n"], power: int
) -> Float[Array, "species species"]:
    """The sum of σᵢⱼ to this `power` over ordered pairs, in O(N) by the binomial theorem."""
    moments = [(weights * radii[None] ** k).sum(-1) for k in range(power + 1)]
    total = sum(
        math.comb(power, k) * jnp.outer(moments[k], moments[power - k]) for k in range(power + 1)
    )
    self_pairs = jnp.diag(2**power * moments[power])
    return total - self_pairs
