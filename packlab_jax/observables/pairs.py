"""The pair correlation function."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, compute_ball_volume, compute_contact_distance
from packlab_jax.neighbors.distance_histogram import count_distances
from packlab_jax.observables import settings
from packlab_jax.observables.base import AxisLabels, BoundaryError, CurveObservable, SystemMetadata
from packlab_jax.states.state import State
from packlab_jax.theory import ideal_gas
from packlab_jax.xla.platforms import dispatch_by_platform

_DEFAULT_RANGE_IN_SPACINGS = {1: 20, 2: 12, 3: 6}  # by dimension
_MAX_WALL_OVERLAP = 0.1  # in radii, which allows for soft walls


def pair_correlation(
    bins: int = 100,
    r_max: Any = None,
    *,
    by_species: bool | int = False,
    axes: Sequence[int] | None = None,
) -> CurveObservable:
    """g(r) = V × (pairs in a shell) / (all pairs × the shell's volume), in equal bins from 0.

    There are N(N - 1)/2 pairs, so an ideal gas gives 1 at any N. On axes that are not periodic, the
    count is divided by that of an ideal gas in the same box, whose centers fill an open box, or
    each keep their own radius from the walls.

    Args:
        bins: The number of bins, at most 65,536. The default is 100.
        r_max: The end of the last bin [length]. It is at most half of each periodic side, each
            side of an open box, and each distance between walls less the largest diameter. The
            default is also at most 6 mean spacings (12 in 2D, 20 in 1D) or, if that is more, two
            largest diameters, so that the cost is O(N).
        by_species: True, or under `jit` the number of species, for the partial gᵢⱼ. Species are the
            labels of the packing, which by default rank its radii from the smallest. The default
            is False.
        axes: The axes on which r and V are projected. The default is all, but a slit or channel
            has no default: pass its periodic axes, or all for true distances.

    Returns:
        A dimensionless curve observable, shaped (bins,) or (species, species, bins). It is NaN
        for two species that have no pair.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is out of range. The limits that depend on the box are checked
            when the observable is used.

    Example:
        >>> rods = pj.Packing([[1.0], [2.5]], 0.5, pj.Box([4]))
        >>> g = pj.measure(rods, pj.observables.pair_correlation(bins=2))
        >>> g.x.tolist(), g.mean.round(3).tolist()
        ([0.5, 1.5], [0.0, 2.0])
    """
    return _PairCorrelation(
        bins=settings.read_bins(bins),
        r_max=settings.read_length("r_max", r_max),
        axes=settings.read_axes(axes),
        species=settings.read_by_species(by_species),
    )


@dataclasses.dataclass(frozen=True)
class _PairCorrelation(CurveObservable):
    bins: int
    r_max: Any
    axes: tuple[int, ...] | None

    axis_labels = AxisLabels("r", "g(r)")
    length_settings: ClassVar = {"r_max": 1}
    supports_open_box = True

    def check_system(self, system: SystemMetadata) -> None:
        axes = self._resolve_axes(system.boundary)
        is_periodic = np.array(system.periodic)[axes]
        settings.check_within_half_side("r_max", self.r_max, system.lengths[..., axes[is_periodic]])
        if is_periodic.all() or system.radii is None:
            return
        if system.positions is not None and not system.is_open:
            _check_wall_overlaps(system, axes)
        if self.r_max is None:
            return
        limit = self._compute_max_range(system).min()
        if not settings.is_within_half_side(self.r_max, 2 * limit):
            bound = "side of the open box" if system.is_open else "side less the largest diameter"
            raise ValueError(
                f"r_max is {self.r_max:g}; it must be at most {limit:g}, which the shortest"
                f" {bound} sets. To project out a thin axis, pass axes."
            )

    def get_axis_labels(self, dim: int) -> AxisLabels:
        if self.axes is None or len(self.axes) == dim:
            return self.axis_labels
        return AxisLabels(f"r along {settings.format_axes(self.axes)}", "projected g(r)")

    @property
    def supports_variable_volume(self) -> bool:
        return self.r_max is not None

    def compute_x(self, state: State) -> Float[Array, " bins"]:
        return settings.compute_bin_centers(self.bins, self._resolve_r_max(state))

    def is_excluded(self, state: State, x: Float[np.ndarray, " bins"]) -> Any:
        if len(self._resolve_axes(state.boundary)) < state.boundary.dim:
            return False  # projections can overlap
        smallest, second_smallest = self.find_smallest_radii(state)
        partner_radii = np.where(np.eye(len(smallest)), second_smallest, smallest)
        contact_distances = compute_contact_distance(smallest[:, None], partner_radii)
        upper_edges = (x + x[0]) * (1 - 1e-6)
        return self.drop_species_axes(upper_edges <= contact_distances[..., None], 2)

    def compute_values(self, state: State) -> Float[Array, "*species bins 1"]:
        axes = self._resolve_axes(state.boundary)
        r_max = self._resolve_r_max(state)
        weights = self.compute_species_weights(state)
        sides = state.lengths[axes]
        counts = self._count_pairs(state, axes, r_max).astype(sides.dtype)

        dim = len(axes)
        unit_shells = compute_ball_volume(dim) * np.diff(np.linspace(0, 1, self.bins + 1) ** dim)
        volume_fractions = unit_shells.astype(sides.dtype) * (r_max / sides).prod()
        particle_counts = weights.sum(-1)
        pair_counts = particle_counts[:, None] * (
            particle_counts[None] - jnp.eye(len(weights), dtype=sides.dtype)
        )
        g = counts / (pair_counts[..., None] * volume_fractions[None, None])

        is_periodic = np.array(state.boundary.periodic)[axes]
        if not is_periodic.all():
            lengths = jnp.where(is_periodic, np.inf, sides / r_max)
            is_open = state.boundary.is_open
            wall_distances = jnp.zeros_like(state.radii) if is_open else state.radii / r_max
            g /= _compute_boundary_correction(self.bins, lengths, wall_distances, weights)
        # What `check_system` rejects is NaN where the state is traced.
        is_in_range = settings.is_within_half_side(r_max, 2 * self._compute_max_range(state))
        return self.drop_species_axes(jnp.where(is_in_range, g, np.nan), 2)[..., None]

    def _count_pairs(
        self, state: State, axes: np.ndarray, r_max: Float[Array, ""]
    ) -> Float[Array, "species species bins"]:
        """The number of ordered pairs in each bin of their distance along `axes`."""
        # A bounded axis has period 2L, so none of its images is within range.
        periods = state.boundary.compute_periods(state.lengths)[axes]
        metric = Metric.from_lengths(periods, Boundary((True,) * len(axes)))
        count = functools.partial(
            count_distances, species_count=self.species or 1, bin_count=self.bins
        )
        return dispatch_by_platform(count)(
            state.grid[axes], state.species.view(jnp.uint32), metric, metric.to_grid_units(r_max)
        )

    def _resolve_axes(self, boundary: Boundary) -> np.ndarray:
        if self.axes is None and boundary.periodic_axes and boundary.bounded_axes:
            raise ValueError(
                f"pair_correlation needs axes where periodic is {boundary.periodic}; pass"
                f" axes={tuple(boundary.periodic_axes)} for the projection along the walls, or"
                f" axes={tuple(range(boundary.dim))} for true distances."
            )
        return settings.resolve_axes(self.axes, boundary)

    def _resolve_r_max(self, state: State) -> Float[Array, ""]:
        if self.r_max is not None:
            return jnp.asarray(self.r_max, state.lengths.dtype)
        spacing_count = _DEFAULT_RANGE_IN_SPACINGS[state.boundary.dim]
        default = spacing_count * settings.compute_mean_spacing(state)
        default = jnp.maximum(default, 4 * state.radii.max())
        return jnp.minimum(default, self._compute_max_range(state))

    def _compute_max_range(self, system: State | SystemMetadata) -> Float[Any, "*stack"]:
        """The largest r_max for which the normalization is exact."""
        xp = system.lengths.__array_namespace__()
        boundary = system.boundary
        limits = []
        for axis in self._resolve_axes(boundary):
            length = system.lengths[..., axis]
            if boundary.is_open:
                limits.append(length)
            elif boundary.periodic[axis]:
                limits.append(length / 2)
            else:
                hard_core = xp.minimum(length / 2, 2 * system.radii.min(-1))  # within it, g is 0
                limits.append(xp.maximum(length - 2 * system.radii.max(-1), hard_core))
        return functools.reduce(xp.minimum, limits)


def _compute_boundary_correction(
    bins: int,
    lengths: Float[Array, " d"],
    wall_distances: Float[Array, " n"],
    weights: Float[Array, "species n"],
) -> Float[Array, "species species bins"]:
    """The uncorrected g(r) of an ideal gas whose centers keep `wall_distances` from the faces.

    Lengths are in units of r_max. The result is 1 where no pair is expected, so it can divide.
    """

    def compute_for_equal_radii() -> Array:
        g = ideal_gas.compute_pair_correlation(bins, lengths, wall_distances[:1])
        return jnp.broadcast_to(jnp.where(g > 0, g, 1), (len(weights), len(weights), bins))

    def compute_for_any_radii() -> Array:
        return ideal_gas.compute_pooled_pair_correlation(bins, lengths, wall_distances, weights)

    # Equal radii need one pair of sizes, where the general case evaluates 256.
    are_equal = wall_distances.min() == wall_distances.max()
    return lax.cond(are_equal, compute_for_equal_radii, compute_for_any_radii)


def _check_wall_overlaps(system: SystemMetadata, axes: np.ndarray) -> None:
    """Reject a field of view that was given walls, since the correction would be wrong for it."""
    distances = system.boundary.compute_wall_distances(system.positions, system.lengths)
    overlap = (1 - distances[..., axes].min(-1) / system.radii).max()
    if overlap > _MAX_WALL_OVERLAP:
        raise BoundaryError(
            f"pair_correlation corrects for hard walls, but a particle crosses one by {overlap:.2g}"
            " of its radius. Check the radii or, for a field of view or a cluster, use an open box:"
            ' Box.open(lengths), or box="open" for a file.'
        )
