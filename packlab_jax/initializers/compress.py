"""Compression: removing the overlaps of a dense random configuration by gradient descent."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Float32, Int32, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, Spheres, compute_squared_norm, is_inside_walls
from packlab_jax.initializers.uniform_positions import HALF_SIDE, compute_wall_margins
from packlab_jax.neighbors.pair_sums import sum_over_neighbors
from packlab_jax.xla.arithmetic import compute_approximate_sqrt
from packlab_jax.xla.platforms import dispatch_by_platform

_MOMENTUM = 0.9
_STEP_GAIN = 1.8
_MAX_STEP = 2**29  # grid spacings per round, which keeps the conversion to int32 in range
_INITIAL_INFLATION = 0.06  # relative to the radii
_INFLATION_DECAY_ROUNDS = 15  # the inflation has halved after this many rounds
_PROGRESS_CHECK_INTERVAL = 250  # rounds
_MAX_OVERLAP_RATIO = 0.9  # between consecutive progress checks; at or above it, descent has stalled
_MAX_ROUNDS = 10_000


class CompressionState(NamedTuple):
    """The state of the descent for one chain.

    Attributes:
        grid: The fixed-point coordinates of the centers.
        velocity: In grid units per round.
        reference_overlap: The total overlap at the last progress check.
        rounds: The number of rounds completed.
        is_finished: Whether `grid` is free of overlaps.
        is_stalled: Whether the overlap has stopped decreasing, or the round limit is reached.
    """

    grid: UInt32[Array, "d n"]
    velocity: Float32[Array, "d n"]
    reference_overlap: Float32[Array, ""]
    rounds: Int32[Array, ""]
    is_finished: Bool[Array, ""]
    is_stalled: Bool[Array, ""]


def init_compression(grid: UInt32[Any, "*stack d n"], first_round: int = 0) -> CompressionState:
    """Start a descent from `grid`, for one chain or a stack, in NumPy or JAX.

    A later `first_round` inflates the spheres less, and so displaces them less.
    """
    xp = grid.__array_namespace__()
    stack_shape = grid.shape[:-2]
    all_false = xp.zeros(stack_shape, bool)
    return CompressionState(
        reference_overlap=xp.full(stack_shape, jnp.inf, jnp.float32),
        rounds=xp.full(stack_shape, first_round, jnp.int32),
        grid=grid,
        velocity=xp.zeros(grid.shape, jnp.float32),
        is_finished=all_false,
        is_stalled=all_false,
    )


def run_compression_round(
    state: CompressionState,
    radii: Float[Array, " n"],
    lengths: Float[Array, " d"],
    boundary: Boundary,
    has_large_particles: bool = False,
) -> CompressionState:
    """Take one step of descent with momentum on the harmonic overlap of inflated spheres.

    Inflation makes the true overlaps vanish in finitely many rounds. It decays, so that it does
    not jam a packing that the true spheres could reach.
    """
    metric = Metric.from_lengths(lengths, boundary)
    spheres = Spheres(state.grid, metric.pad_radii(radii))
    inflation = 1 + _INITIAL_INFLATION / (
        1 + state.rounds.astype(jnp.float32) / _INFLATION_DECAY_ROUNDS
    )

    @dispatch_by_platform
    def sum_pair_terms(
        spheres: Spheres, metric: Metric, inflation: Array, is_cpu_program: bool
    ) -> Array:
        return sum_over_neighbors(
            spheres,
            metric,
            boundary,
            inflation * spheres.radii,
            Partial(_compute_pair_terms, inflation),
            is_cpu_program=is_cpu_program,
            carried=[spheres.radii],
            has_large_particles=has_large_particles,
        )

    sums = sum_pair_terms(spheres, metric, inflation)  # in the order of `_compute_pair_terms`
    force = sums[:-2]
    total_stiffness = sums[-2]
    overlap = sums[-1].sum()
    is_finished = (overlap == 0) & is_inside_walls(spheres, metric, boundary).all()

    # The momentum is reset whenever it points uphill.
    is_downhill = (force * state.velocity).sum() > 0
    acceleration = _STEP_GAIN * force / (total_stiffness[None] + 1.5)
    velocity = jnp.where(is_downhill, _MOMENTUM * state.velocity, 0) + acceleration
    step = jnp.clip(velocity / metric.axis_scales[:, None], -_MAX_STEP, _MAX_STEP)
    unconfined_grid = state.grid + step.astype(jnp.int32).view(jnp.uint32)
    grid = _clip_to_walls(unconfined_grid, spheres.radii, metric, boundary)

    is_check_due = state.rounds % _PROGRESS_CHECK_INTERVAL == 0
    lacks_progress = is_check_due & ~(overlap < _MAX_OVERLAP_RATIO * state.reference_overlap)
    return CompressionState(
        grid=jnp.where(is_finished, state.grid, grid),
        velocity=jnp.where(grid == unconfined_grid, velocity, 0),  # a wall stops a particle
        reference_overlap=jnp.where(is_check_due, overlap, state.reference_overlap),
        rounds=state.rounds + 1,
        is_finished=is_finished,
        is_stalled=lacks_progress | (state.rounds >= _MAX_ROUNDS),
    )


def _compute_pair_terms(
    inflation: Array, separation: Sequence[Array], contact_distance: Array, other_radius: Array
) -> list[Array]:
    """Return one pair's force on each axis, its stiffness if it interacts, and its true overlap."""
    squared_distance = compute_squared_norm(separation)
    # A CPU does not vectorize `rsqrt`, into which XLA would turn a division by the root alone.
    distance = compute_approximate_sqrt(squared_distance) + 1
    relative_depth = jnp.maximum(inflation * contact_distance / distance - 1, 0)
    overlap = jnp.maximum(contact_distance * contact_distance - squared_distance, 0)
    # The stiffness scales with the cross section of the smaller particle. Otherwise many small
    # neighbors would immobilize a large one.
    radius_ratio = jnp.minimum(other_radius / (contact_distance - other_radius), 1)
    stiffness = math.prod([radius_ratio] * (len(separation) - 1))  # Pallas has no powers below 2
    force_factor = stiffness * relative_depth
    force = [force_factor * component for component in separation]
    return [*force, stiffness * jnp.sign(relative_depth), overlap]


def _clip_to_walls(
    grid: UInt32[Array, "d n"], radii: Float32[Array, " n"], metric: Metric, boundary: Boundary
) -> UInt32[Array, "d n"]:
    """Move each center to at least its radius, in grid units, from every wall."""
    max_offset = HALF_SIDE - compute_wall_margins(radii, metric).view(jnp.int32)
    offset_from_middle = (grid - HALF_SIDE).view(jnp.int32)
    clipped = (jnp.clip(offset_from_middle, -max_offset, max_offset) + HALF_SIDE).view(jnp.uint32)
    return jnp.where(jnp.array(boundary.periodic)[:, None], grid, clipped)
