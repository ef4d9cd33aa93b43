"""Bond-orientational order."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Float32

from packlab_jax.core.arguments import check_choice, check_count
from packlab_jax.core.geometry import Metric, Spheres, compute_ball_volume
from packlab_jax.neighbors.pair_sums import sum_over_neighbors
from packlab_jax.observables import settings
from packlab_jax.observables.base import BoundaryError, Observable, SystemMetadata
from packlab_jax.states.state import State
from packlab_jax.theory.equations_of_state import CLOSE_PACKING
from packlab_jax.xla.platforms import map_sequentially_on_cpu

_MAX_DEGREE = 16
# By dimension, in spacings of the close-packed lattice of the same density.
_FIRST_SHELL_RADIUS = {2: 1.37, 3: 1.3}


def bond_order(
    l: int = 6,  # noqa: E741
    cutoff: Any = None,
    *,
    kind: str = "local",
    by_species: bool | int = False,
    per_particle: bool = False,
) -> Observable:
    """Steinhardt's q_l = √(4π/(2l + 1) Σₘ |⟨Y_lm⟩|²) or, for disks, |ψ_l| = |⟨exp(ilθ)⟩|.

    In an open box, only particles that are at least the longest bond from every face count (twice
    that for "averaged"), since the others may have unobserved neighbors.

    Args:
        l: The degree, from 1 to 16. The default is 6.
        cutoff: Centers closer than this are bonded [length]. It is at most half of each periodic
            side. The default is the end of the first shell: 1.3 times (in 2D, 1.37) the contact
            distance that each pair would have if swollen to close packing.
        kind: What ⟨⟩ averages over. "local", the default, is a particle's bonds. "averaged" then
            also averages over the particle and its neighbors (Lechner and Dellago). "global" is
            all bonds.
        by_species: True, or under `jit` the number of species, for the mean of each. The default
            is False.
        per_particle: Whether to give N values instead of their mean: 0 where there is no bond, and
            NaN near the faces of an open box. The default is False.

    Returns:
        A dimensionless observable: the mean over particles that have a bond, or 0 if none has. It
        is a scalar, or shaped (species,) or (N,). It raises `ValueError` for rods.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is out of range, or `per_particle` is combined with `by_species`
            or `kind="global"`.

    Example:
        >>> state = pj.make_state([[1.0, 1.0], [2.5, 1.0]], 0.5, [4, 4])  # one bond has |ψ| = 1
        >>> round(float(pj.observables.bond_order(6, cutoff=1.8)(state)), 3)
        1.0
    """
    check_choice("kind", kind, ["local", "averaged", "global"])
    species = settings.read_by_species(by_species)
    if per_particle and (species != 0 or kind == "global"):
        raise ValueError(
            "per_particle=True requires by_species=False and a kind other than 'global', but"
            f" by_species is {by_species} and kind is {kind!r}."
        )
    return _BondOrder(
        degree=check_count("l", l, minimum=1, maximum=_MAX_DEGREE),
        cutoff=settings.read_length("cutoff", cutoff),
        kind=kind,
        per_particle=bool(per_particle),
        species=species,
    )


@dataclasses.dataclass(frozen=True)
class _BondOrder(Observable):
    degree: int
    cutoff: Any
    kind: str
    per_particle: bool

    length_settings: ClassVar = {"cutoff": 1}
    supports_open_box = True

    def check_system(self, system: SystemMetadata) -> None:
        periodic_sides = system.lengths[..., system.boundary.periodic_axes]
        settings.check_within_half_side("cutoff", self.cutoff, periodic_sides)
        if not system.is_open or system.positions is None or system.boundary.dim == 1:
            return
        if not self._is_interior(system).any(-1).all():
            margin = np.max(self._compute_margin(system))
            raise BoundaryError(
                f"bond_order needs a particle at least {margin:.3g} from every face of the open"
                " box, so that all its neighbours were observed, but there is none; pass a shorter"
                " cutoff, or use a larger field of view."
            )

    def compute_values(self, state: State) -> Float[Array, "*shape 1"]:
        return self.reduce_sums(state, self.compute_sums(state, (self.degree,)))

    def compute_sums(self, state: State, degrees: tuple[int, ...]) -> Float[Array, "rows n"]:
        """`_sum_harmonics` over the bonds that the settings define."""
        if state.boundary.dim == 1:
            raise ValueError("bond_order needs disks or spheres, but dim is 1: these are rods.")
        min_period = jnp.where(np.array(state.boundary.periodic), state.lengths, np.inf).min()
        bond_radii = self._compute_bond_radii(state, min_period)
        sum_harmonics = functools.partial(self._sum_harmonics, degrees)
        sums = map_sequentially_on_cpu(sum_harmonics)(state, bond_radii)
        sums = sums.astype(state.radii.dtype)
        # What `check_system` rejects is NaN where the state is traced.
        return jnp.where(settings.is_within_half_side(self.cutoff or 0, min_period), sums, np.nan)

    def reduce_sums(self, state: State, sums: Float[Array, "rows n"]) -> Float[Array, "*shape 1"]:
        """The order, from the `compute_sums` of its own degree."""
        weights = self.compute_species_weights(state)
        if state.boundary.is_open:
            is_interior = self._is_interior(state)
            weights *= is_interior.astype(weights.dtype)[None]
            if self.per_particle:
                sums = jnp.where(is_interior[None], sums, np.nan)
        if self.per_particle:
            return _compute_order(sums)[:, None]
        weights /= weights.max(-1, keepdims=True)  # NaN for a species that is absent
        if self.kind == "global":
            order = _compute_order((sums[:, None] * weights[None]).sum(-1))
        else:
            bonded_weights = weights * jnp.sign(sums[:1])
            totals = (bonded_weights * _compute_order(sums)[None]).sum(-1)
            order = totals / jnp.maximum(bonded_weights.sum(-1), 1)
        return self.drop_species_axes(order, 1)[..., None]

    def _compute_bond_radii(self, state: State, min_period: Array) -> Float[Array, " n"]:
        """Two particles are bonded if they are closer than the sum of their bond radii."""
        if self.cutoff is not None:
            return jnp.full_like(state.radii, self.cutoff / 2)
        ratio = _compute_cutoff_ratio(state.packing_fraction, state.boundary.dim)
        # The shell of a very large particle stops at half the box, and none reaches its own image.
        max_radius = jnp.clip(ratio * state.radii.mean(), min_period / 4, 0.499 * min_period)
        return jnp.minimum(ratio * state.radii, max_radius)

    def _is_interior(self, system: State | SystemMetadata) -> Bool[Any, "*stack n"]:
        """Whether all that a particle's value depends on lies within the open box."""
        positions = system.positions
        xp = positions.__array_namespace__()  # `Boundary.compute_wall_distances` cannot be traced
        face_distances = xp.minimum(positions, system.lengths[..., None, :] - positions)
        return face_distances.min(-1) >= self._compute_margin(system)

    def _compute_margin(self, system: State | SystemMetadata) -> Any:
        """The distance from the faces at which particles start to count.

        It is the same for all sizes, or small particles would be over-represented.
        """
        shell_count = 2 if self.kind == "averaged" else 1
        if self.cutoff is not None:
            return shell_count * self.cutoff
        dim = system.boundary.dim
        relative_radii = system.radii[..., None] / system.lengths[..., None, :]
        volume_fractions = compute_ball_volume(dim) * relative_radii.prod(-1)
        ratio = _compute_cutoff_ratio(volume_fractions.sum(-1, keepdims=True), dim)
        return shell_count * 2 * ratio * system.radii.max(-1, keepdims=True)

    def _sum_harmonics(
        self, degrees: tuple[int, ...], state: State, bond_radii: Array
    ) -> Float32[Array, "rows n"]:
        """Row 0 is the number of terms in each particle's average; then their sums, by degree."""
        metric = Metric.from_lengths(state.lengths, state.boundary)
        spheres = Spheres(state.grid, metric.to_grid_units(bond_radii))

        def sum_over_bonds(term: Any, neighbor_values: Sequence[Array] = ()) -> Array:
            # With so many sums for each pair, the vectorized program is faster on a CPU too.
            return sum_over_neighbors(
                spheres,
                metric,
                state.boundary,
                spheres.radii,
                term,
                is_cpu_program=False,
                carried=neighbor_values,
            )

        def compute_bond_terms(separation: Sequence[Array], cutoff: Array) -> list[Array]:
            squared_distance = sum(x * x for x in separation)
            inverse_distance = lax.rsqrt(jnp.maximum(squared_distance, 1))
            # Without the barrier, XLA recomputes these for each harmonic.
            is_bond, *direction = lax.optimization_barrier(
                [_is_bond(squared_distance, cutoff), *(x * inverse_distance for x in separation)]
            )
            harmonics = (_compute_harmonics(direction, degree, is_bond) for degree in degrees)
            return [is_bond, *itertools.chain.from_iterable(harmonics)]

        def mask_neighbor_means(
            separation: Sequence[Array], cutoff: Array, *means: Array
        ) -> list[Array]:
            is_bond = lax.optimization_barrier(_is_bond(sum(x * x for x in separation), cutoff))
            return [is_bond * mean for mean in means]

        sums = sum_over_bonds(compute_bond_terms)
        if self.kind != "averaged":
            return sums
        means = sums / jnp.maximum(sums[:1], 1)
        return means + sum_over_bonds(mask_neighbor_means, list(means))


@dataclasses.dataclass(frozen=True)
class JointBondOrders(Observable):
    """Several bond orders from one neighbor search, for `measure_jointly`.

    The `orders` are scalars, and may differ only in `l` and between "local" and "global".
    """

    orders: tuple[Any, ...]  # from `bond_order`

    supports_open_box = True

    def resolve_settings(self, system: State | SystemMetadata, unit: Any = None) -> Self:
        orders = tuple(order.resolve_settings(system, unit) for order in self.orders)
        return dataclasses.replace(self, orders=orders)

    def compute_values(self, state: State) -> Float[Array, " orders"]:
        degrees = tuple(sorted({order.degree for order in self.orders}))
        sums = self.orders[0].compute_sums(state, degrees)
        row_counts = [2 * degree + 1 if state.boundary.dim == 3 else 2 for degree in degrees]
        harmonics = jnp.split(sums[1:], np.cumsum(row_counts)[:-1])
        values = []
        for order in self.orders:
            order_sums = jnp.concatenate([sums[:1], harmonics[degrees.index(order.degree)]])
            values.append(order.reduce_sums(state, order_sums))
        return jnp.concatenate(values)


def _compute_cutoff_ratio(packing_fraction: Any, dim: int) -> Any:
    """The default cutoff of a pair over its contact distance."""
    return _FIRST_SHELL_RADIUS[dim] * (CLOSE_PACKING[dim] / packing_fraction) ** (1 / dim)


def _is_bond(squared_distance: Any, cutoff: Array) -> Float32[Array, "..."]:
    """1 for a bond, and otherwise 0. Coincident centers have no direction, so no bond."""
    return ((squared_distance < cutoff * cutoff) & (squared_distance > 0)).astype(jnp.float32)


def _compute_order(sums: Float[Array, "rows *shape"]) -> Float[Array, "*shape"]:
    """The norm of the mean harmonics, from the rows of `_sum_harmonics`."""
    return jnp.sqrt((sums[1:] ** 2).sum(0)) / jnp.maximum(sums[0], 1)


def _compute_harmonics(direction: Sequence[Array], degree: int, weight: Array) -> list[Array]:
    """The real spherical or circular harmonics of a unit vector, times `weight`.

    Their dot product for two directions is P_l(cos angle) or, in 2D, cos(l × angle).
    """
    x, y = direction[:2]
    powers = [(weight, jnp.zeros_like(weight))]  # the real and imaginary parts of (x + iy)ᵐ
    for _ in range(degree):
        real, imaginary = powers[-1]
        powers.append((real * x - imaginary * y, real * y + imaginary * x))
    if len(direction) == 2:
        return list(powers[-1])
    harmonics = []
    for m, (real, imaginary) in enumerate(powers):
        legendre = _compute_legendre(degree, m, direction[2])
        harmonics.append(legendre * real)
        if m > 0:
            harmonics.append(legendre * imaginary)
    return harmonics


def _compute_legendre(degree: int, m: int, cos_theta: Array) -> Any:
    """Schmidt's associated Legendre function over sinᵐθ, by its recurrence in the degree."""
    previous: Any = 0.0
    current: Any = math.sqrt(min(m + 1, 2) * math.comb(2 * m, m) / 4**m)
    for k in range(m + 1, degree + 1):
        scale = 1 / math.sqrt(k * k - m * m)
        previous_scale = math.sqrt((k - 1) ** 2 - m * m) * scale
        following = (2 * k - 1) * scale * cos_theta * current - previous_scale * previous
        previous = current
        current = following
    return current
