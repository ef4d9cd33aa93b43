"""Uniform trial displacements, as exact integers."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, PRNGKeyArray, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.fixed_point import GRID_POINT_COUNT
from packlab_jax.core.geometry import Metric, Spheres, is_inside_walls
from packlab_jax.xla.arithmetic import multiply_rounded
from packlab_jax.xla.random import draw_random_words

_MAGNITUDE_COUNT = 2**20  # evenly spaced magnitudes of a displacement along one axis


class Trial(NamedTuple):
    """The proposed fixed-point coordinates of each particle."""

    grid: UInt32[Array, "d n"]
    windings: Int32[Array, "d n"]  # the signed number of periods that the move crosses


def propose_moves(
    key: PRNGKeyArray, grid: UInt32[Array, "d n"], step_bounds: Float32[Array, "d #n"]
) -> Trial:
    """Displace every coordinate uniformly by up to `step_bounds` grid spacings either way.

    A particle's 64 random bits give 21 to each axis: 20 for the magnitude and one for the sign,
    so the proposal is exactly symmetric.
    """
    first_words, second_words = draw_random_words(key, grid.shape[1])
    x_bits, y_bits, z_bits = split_bits(first_words[None], second_words[None])
    axis = lax.broadcasted_iota(jnp.uint32, grid.shape, 0)
    bits = jnp.where(axis == 0, x_bits, jnp.where(axis == 1, y_bits, z_bits))
    return displace_coordinates(bits, grid, step_bounds)


def split_bits(first: UInt32[Array, "..."], second: UInt32[Array, "..."]) -> list[Array]:
    """Split two random words into 21 bits for each of three axes."""
    return [first >> 11, second >> 11, (first & 0x7FF) << 10 | second & 0x3FF]


def displace_coordinates(
    bits: UInt32[Array, "..."], grid: UInt32[Array, "..."], step_bounds: Float32[Array, "..."]
) -> Trial:
    """The elementwise part of `propose_moves`, which GPU kernels call with scalars.

    The conversions to integers do the rounding down, since Pallas cannot lower `floor`.
    """
    odd_multiple = (bits | 1).astype(jnp.int32).astype(jnp.float32)
    magnitude = multiply_rounded(odd_multiple, step_bounds * (0.5 / _MAGNITUDE_COUNT))
    whole_periods = (magnitude * (1 / GRID_POINT_COUNT)).astype(jnp.int32)
    remainder = magnitude - whole_periods.astype(jnp.float32) * GRID_POINT_COUNT
    offset = remainder.astype(jnp.uint32)
    is_forward = bits & 1 == 1
    moved = jnp.where(is_forward, grid + offset, grid - offset)
    has_wrapped = jnp.where(is_forward, moved < grid, moved > grid)
    crossing_count = whole_periods + has_wrapped.astype(jnp.int32)
    return Trial(moved, jnp.where(is_forward, crossing_count, -crossing_count))


def is_within_walls(
    trial: Trial, radii: Float32[Array, "..."], metric: Metric, boundary: Boundary
) -> Bool[Array, "..."]:
    """Whether each move neither ends in a wall nor passes through one."""
    is_allowed = is_inside_walls(Spheres(trial.grid, radii), metric, boundary)
    for axis in boundary.bounded_axes:
        is_allowed &= trial.windings[axis] == 0
    return is_allowed
