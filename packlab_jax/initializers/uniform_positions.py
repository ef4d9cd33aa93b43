"""Uniform random positions in fixed-point coordinates."""

import jax.numpy as jnp
from jaxtyping import Array, Float32, PRNGKeyArray, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric
from packlab_jax.xla.arithmetic import multiply_high
from packlab_jax.xla.random import draw_bits

HALF_SIDE = 2**30  # grid spacings from a wall to the middle of the box


def compute_wall_margins(radii: Float32[Array, " n"], metric: Metric) -> UInt32[Array, "d n"]:
    """Return the minimum distance from each center to a wall, in grid spacings of each axis.

    `radii` are in grid units. The margins are rounded up, and are at most half the side.
    """
    margins = metric.to_axis_units(radii) * (1 + 2.0**-20) + 1
    return jnp.minimum(margins, HALF_SIDE).astype(jnp.uint32)


def draw_uniform_positions(
    key: PRNGKeyArray, radii: Float32[Array, " n"], metric: Metric, boundary: Boundary
) -> UInt32[Array, "d n"]:
    """Draw independent centers, each at least its radius, in grid units, from every wall."""
    bits = draw_bits(key, (boundary.dim, len(radii)))
    margins = compute_wall_margins(radii, metric)
    between_walls = margins + multiply_high(bits, 2 * (HALF_SIDE - margins))
    return jnp.where(jnp.array(boundary.periodic)[:, None], bits, between_walls)
