"""The one separation function and the one overlap predicate, which every engine uses.

Code that decides a move uses only float32 additions and multiplications, each rounded separately.
IEEE 754 specifies those exactly, so NumPy and every XLA backend agree bit for bit.

Distances here are in *grid units*: the spacing of the fixed-point grid along the first axis. That
removes the caller's unit, and saves one multiplication for every pair.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int32, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.fixed_point import GRID_POINT_COUNT
from packlab_jax.xla.arithmetic import (
    compute_reciprocal,
    multiply_rounded,
    prevent_constant_folding,
    prevent_fma,
)

# The relative padding of radii. It exceeds the worst rounding error of the overlap predicate,
# 12 / 2²⁴, so an accepted move has no overlap in float64 either.
CONTACT_MARGIN = 2.0**-20

# A vector or a block of vectors, whose first index is the axis.
Axes = Sequence[Array] | Array


class Spheres(NamedTuple):
    """Fixed-point centers, and radii in grid units.

    A NaN radius marks an absent sphere, which overlaps nothing.
    """

    grid: UInt32[Array, "d n"]
    radii: Float32[Array, " n"]


class Metric(NamedTuple):
    """The factors that convert lengths to grid units.

    Attributes:
        axis_scales: The grid spacing of each axis, in grid units. The first is 1.
        length_scale: The caller's unit of length, in grid units.
    """

    axis_scales: Float32[Array, " d"]
    length_scale: Float32[Array, ""]

    @property
    def is_split_into_scalars(self) -> bool:
        """Tells `launch_kernel` to pass each number separately, so that it stays in a register."""
        return True

    @classmethod
    def from_lengths(cls, lengths: Float[Array, " d"], boundary: Boundary) -> "Metric":
        """The metric of a box whose side `lengths` are in the caller's unit."""
        periods = boundary.compute_periods(prevent_constant_folding(lengths))
        inverse_period = compute_reciprocal(periods[0])
        return cls(
            axis_scales=(periods * inverse_period).at[0].set(1.0),
            length_scale=inverse_period * GRID_POINT_COUNT,
        )

    def to_grid_units(self, length: Float[Array, "*shape"]) -> Float32[Array, "*shape"]:
        """Convert from the caller's unit."""
        return prevent_fma(prevent_constant_folding(length) * self.length_scale)

    def pad_radii(self, radii: Float[Array, "*shape"]) -> Float32[Array, "*shape"]:
        """`radii` in grid units, enlarged to cover float32 error and rounding to the grid."""
        grid_radii = self.to_grid_units(radii)
        return grid_radii + (grid_radii * CONTACT_MARGIN + self.axis_scales.max() / 2)

    def compute_box_lengths(self, boundary: Boundary) -> Float32[Array, " d"]:
        """The side lengths in grid units. A walled side spans half of its period."""
        point_counts = np.where(boundary.periodic, GRID_POINT_COUNT, GRID_POINT_COUNT / 2)
        return self.axis_scales * point_counts.astype(np.float32)

    def to_axis_units(self, lengths: Float32[Array, " n"]) -> Float32[Array, "d n"]:
        """Convert `lengths` from grid units to the grid spacing of each axis."""
        return compute_reciprocal(self.axis_scales)[:, None] * lengths[None]


def compute_grid_separation(
    a: UInt32[Array, "..."], b: UInt32[ArrayLike, "..."]
) -> Int32[Array, "..."]:
    """a - b by the minimum image, in grid spacings."""
    # The conversion wraps. Pallas would keep a bitcast unsigned.
    return lax.convert_element_type(a - b, jnp.int32)


def compute_separation(a: Axes, b: Axes, metric: Metric) -> list[Float32[Array, "..."]]:
    """a - b by the minimum image, in grid units. The axes after the first broadcast."""
    scales = metric.axis_scales
    steps = [
        compute_grid_separation(a[axis], b[axis]).astype(jnp.float32) for axis in range(len(scales))
    ]
    # The scale of the first axis is 1.
    return [step if axis == 0 else step * scales[axis] for axis, step in enumerate(steps)]


def compute_image_shift(
    image_index: Int32[Array, "..."], image_counts: Sequence[Int32[Array, ""]], box_lengths: Axes
) -> list[Float32[Array, "..."]]:
    """The vector from the nearest periodic image to the image of this index.

    Each axis has 1 or 3 images. `image_index` is a mixed-radix number with one digit for each axis,
    and the digits 0, 1 and 2 stand for shifts of 0, +L and -L.
    """
    shift = []
    for image_count, length in zip(image_counts, box_lengths, strict=True):
        image_index, digit = jnp.divmod(image_index, image_count)
        shift.append(jnp.where(digit == 2, -1, digit).astype(jnp.float32) * length)
    return shift


def compute_dot_product(
    a: Axes, b: Axes, opaque_zero: Float32[Array, ""] | None = None
) -> Float32[Array, "..."]:
    """a · b, with each product rounded and the terms added in axis order.

    An `opaque_zero` makes this faster on a CPU; see `multiply_rounded`.
    """
    products = [multiply_rounded(x, y, opaque_zero) for x, y in zip(a, b, strict=True)]
    return sum(products[1:], start=products[0])


def compute_squared_norm(vector: Axes) -> Float32[Array, "..."]:
    """|vector|², rounded as in `compute_dot_product`."""
    return compute_dot_product(vector, vector)


def is_overlapping(
    a: Axes,
    b: Axes,
    contact_distance: Float32[Array, "..."],
    metric: Metric,
    opaque_zero: Float32[Array, ""] | None = None,
) -> Bool[Array, "..."]:
    """Whether the centers are closer than `contact_distance`. Touching is not overlap."""
    separation = compute_separation(a, b, metric)
    squared_distance = compute_dot_product(separation, separation, opaque_zero)
    return squared_distance < contact_distance * contact_distance


def _compute_wall_distances(grid: Axes, metric: Metric, axis: int) -> list[Float32[Array, "..."]]:
    """The distance from each point to the low and to the high wall of `axis`, in grid units."""
    half_side = 2**30  # in grid spacings
    offset_from_middle = compute_grid_separation(grid[axis], np.uint32(half_side))
    # A point beyond a wall is clipped to it, so that the sums below cannot overflow.
    offset_from_middle = jnp.clip(offset_from_middle, 1 - half_side, half_side - 1)
    return [
        prevent_fma(steps.astype(jnp.float32) * metric.axis_scales[axis])
        for steps in (half_side + offset_from_middle, half_side - offset_from_middle)
    ]


def compute_wall_gaps(spheres: Spheres, metric: Metric, axis: int) -> Float32[Array, "2 n"]:
    """The gap from each sphere to the low and the high wall, in grid units; negative on overlap."""
    return jnp.stack(_compute_wall_distances(spheres.grid, metric, axis)) - spheres.radii[None]


def compute_wall_clearance(grid: Axes, metric: Metric, boundary: Boundary) -> Float32[Array, "..."]:
    """The largest radius that the walls allow at each point, in grid units."""
    clearance = jnp.full_like(grid[0], jnp.inf, jnp.float32)
    for axis in boundary.bounded_axes:
        low_distance, high_distance = _compute_wall_distances(grid, metric, axis)
        clearance = jnp.minimum(clearance, jnp.minimum(low_distance, high_distance))
    return clearance


def is_inside_walls(spheres: Spheres, metric: Metric, boundary: Boundary) -> Bool[Array, "..."]:
    """Whether each sphere overlaps no wall."""
    if boundary.is_fully_periodic:
        return jnp.ones_like(spheres.radii, bool)
    return spheres.radii <= compute_wall_clearance(spheres.grid, metric, boundary)


def compute_ball_volume(dim: int) -> float:
    """The volume of a rod, disk or sphere of radius 1."""
    return math.pi ** (dim / 2) / math.gamma(dim / 2 + 1)


def compute_contact_distance(radius: Any, other_radius: Any) -> Any:
    """The distance between two centers at which the particles touch, in the unit of the radii."""
    return radius + other_radius
