"""The density: its mean, its longest waves, and its profile along an axis."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from packlab_jax.core.arguments import check_count
from packlab_jax.core.boundary import Boundary
from packlab_jax.core.fixed_point import GRID_POINT_COUNT
from packlab_jax.observables import settings
from packlab_jax.observables.base import AxisLabels, CurveObservable, Observable
from packlab_jax.states.state import State
from packlab_jax.xla.arithmetic import multiply_high


def packing_fraction() -> Observable:
    """The volume of the particles over that of the box, which varies at constant pressure.

    Returns:
        A dimensionless scalar observable.

    Example:
        >>> state = pj.make_state([[1.0], [3.0]], 0.5, [4])
        >>> round(float(pj.observables.packing_fraction()(state)), 3)
        0.5
    """
    return _PackingFraction()


def density_mode(mode: int = 1, axis: int | None = None) -> Observable:
    """The mean of cos(2π m x / L) over particles; between walls, of cos(π m x / L).

    By default it is the longest wave that fits the box, which is the slowest to relax. Its
    equilibrium mean is zero on a periodic axis, and for odd m between walls.

    Args:
        mode: The positive integer m. The default is 1.
        axis: The axis of x and L. The default is the one with the longest wave.

    Returns:
        A dimensionless scalar observable.

    Raises:
        TypeError: If `mode` or `axis` is not an integer.
        ValueError: If `mode` or `axis` is out of range.

    Example:
        >>> state = pj.make_state([[1.0], [3.0]], 0.5, [4])
        >>> round(float(pj.observables.density_mode(2)(state)), 3)
        -1.0
    """
    mode = check_count("mode", mode, minimum=1, maximum=2**31 - 1)
    return _DensityMode(mode, settings.read_axis(axis))


def density_profile(
    axis: int | None = None, bins: int = 100, *, by_species: bool | int = False
) -> CurveObservable:
    """The number of centers per volume in equal slabs from 0 to L. Its mean is N/V.

    Args:
        axis: The axis normal to the slabs. The default is the first with walls, or else the last.
        bins: The number of slabs, at most 65,536. The default is 100.
        by_species: True, or under `jit` the number of species, for a profile of each. They add up
            to the total. The default is False.

    Returns:
        A curve observable [length⁻ᵈ], shaped (bins,) or (species, bins).

    Raises:
        TypeError: If an argument is not an integer.
        ValueError: If an argument is out of range.

    Example:
        >>> state = pj.make_state([[1.0], [3.0]], 0.5, [4])
        >>> pj.observables.density_profile(bins=2)(state).tolist()
        [0.5, 0.5]
    """
    return _DensityProfile(
        axis=settings.read_axis(axis),
        bins=settings.read_bins(bins),
        species=settings.read_by_species(by_species),
    )


@dataclasses.dataclass(frozen=True)
class _PackingFraction(Observable):
    differentiable_fields = ("radii", "lengths")
    supports_open_box = True

    def compute_values(self, state: State) -> Float[Array, " 1"]:
        return state.packing_fraction[None]


@dataclasses.dataclass(frozen=True)
class _DensityMode(Observable):
    mode: int
    axis: int | None

    depends_on_long_waves = True
    differentiable_fields = ("radii", "lengths")
    supports_open_box = True

    def compute_values(self, state: State) -> Float[Array, " 1"]:
        settings.check_axis(self.axis, state.boundary)
        axis: Any = self.axis
        if axis is None:
            axis = state.boundary.compute_periods(state.lengths).argmax()
        # The uint32 product wraps, which reduces the phase modulo one period exactly.
        phases = (state.grid[axis] * self.mode).view(jnp.int32).astype(state.lengths.dtype)
        return jnp.cos(phases * (2 * np.pi / GRID_POINT_COUNT)).mean()[None]


@dataclasses.dataclass(frozen=True)
class _DensityProfile(CurveObservable):
    axis: int | None
    bins: int

    axis_labels = AxisLabels("position", "number density")
    depends_on_long_waves = True
    supports_open_box = True

    def get_length_power(self, dim: int) -> int:
        return -dim

    def compute_x(self, state: State) -> Float[Array, " bins"]:
        axis = self._resolve_axis(state.boundary)
        return settings.compute_bin_centers(self.bins, state.lengths[axis])

    def is_excluded(self, state: State, x: Float[np.ndarray, " bins"]) -> Any:
        boundary = state.boundary
        if boundary.is_open or boundary.periodic[self._resolve_axis(boundary)]:
            return False
        half_bin_width = x[0]
        max_wall_distances = (np.minimum(x, x[::-1]) + half_bin_width) * (1 - 1e-6)
        smallest_radii, _ = self.find_smallest_radii(state)
        return self.drop_species_axes(max_wall_distances <= smallest_radii[:, None], 1)

    def compute_values(self, state: State) -> Float[Array, "*species bins 1"]:
        axis = self._resolve_axis(state.boundary)
        weights = self.compute_species_weights(state)
        # Fixed-point coordinates span 2L on a bounded axis.
        bins_per_period = np.uint32(self.bins * (1 if state.boundary.periodic[axis] else 2))
        bin_indices = multiply_high(state.grid[axis], jnp.asarray(bins_per_period))
        bin_indices = jnp.minimum(bin_indices, self.bins - 1)
        labels = state.species if self.species else jnp.zeros_like(state.species)
        counts = jnp.zeros_like(state.species, shape=(len(weights), self.bins))
        counts = counts.at[labels, bin_indices.view(jnp.int32)].add(1).astype(weights.dtype)
        inverse_slab_volume = self.bins * (1 / state.lengths).prod()
        inverse_slab_volume *= weights[:, 0].sum()  # 1, or NaN if a label is out of range
        return self.drop_species_axes(counts * inverse_slab_volume, 1)[..., None]

    def _resolve_axis(self, boundary: Boundary) -> int:
        settings.check_axis(self.axis, boundary)
        if self.axis is not None:
            return self.axis
        return boundary.dim - 1 if boundary.is_fully_periodic else boundary.bounded_axes[0]
