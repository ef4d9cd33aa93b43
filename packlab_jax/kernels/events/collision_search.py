"""Find the earliest collision of the moving particle, among those that its flight can reach.

Times are compared as the uint32 bits of their floats, which have the same order and put NaN last.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, UInt32

from packlab_jax.core.geometry import (
    compute_contact_distance,
    compute_dot_product,
    compute_separation,
)
from packlab_jax.kernels.events.cell_geometry import EventSweepInputs, ParticleConstants
from packlab_jax.neighbors.cell_grid import MAX_FRACTION, to_box_fraction
from packlab_jax.neighbors.hierarchy import Block, fold_blocks, fold_windows
from packlab_jax.neighbors.presets import WINDOW_WIDTH
from packlab_jax.xla.arithmetic import multiply_rounded, prevent_fma
from packlab_jax.xla.reproducible_math import compute_square_root
from packlab_jax.xla.scalar_loops import (
    Index,
    get_element,
    materialize_tree,
    materialize_value,
    read_window,
)

NO_COLLISION = np.uint32(0x7F000000)  # the bits of a time later than any flight
LANE_MASK = np.uint32(
    4 * WINDOW_WIDTH - 1
)  # the last bits of a time hold its candidate's index in the windows

# Makes a collision slightly early, which outweighs the rounding of a distant one.
_EARLY_FACTOR = np.float32(1 + 2**-21)

Vector = Sequence[Array]  # one array or scalar for each axis


class EventProgram(NamedTuple):
    """The static choices that select one compiled form of the event loop."""

    is_fast_path: bool  # for equal radii in a box that needs no images but the nearest
    is_cpu_program: bool

    def materialize_value(self, value: Array) -> Array:
        """On a CPU, keep XLA from computing `value` again at each use."""
        return materialize_value(value, self.is_cpu_program)


class Particle(NamedTuple):
    """One particle, as scalars."""

    id: Index  # its index in the state
    center: Vector  # fixed-point coordinates
    velocity: Vector
    constants: ParticleConstants


class FlightLimits(NamedTuple):
    """How far the moving particle may fly along each axis, in its grid spacings."""

    clearances: Vector  # to its bounds
    distances: Vector  # the same, but at most `max_flights`


class Candidate(NamedTuple):
    """The earliest collision that a search has found."""

    time: UInt32[Array, ""]  # the bits of time × v², tagged with a lane
    slot: Index
    image: Index | None  # into `FlightImages.shifts`; None on the fast path


def compute_flight_limits(inputs: EventSweepInputs, particle: Particle) -> FlightLimits:
    """The limits in the direction in which `particle` moves."""
    low = particle.constants.bounds.low
    high = particle.constants.bounds.high
    clearances = [
        jnp.where(velocity > 0, high[axis] - center, center - low[axis])
        for axis, (center, velocity) in enumerate(
            zip(particle.center, particle.velocity, strict=True)
        )
    ]
    distances = list(map(jnp.minimum, clearances, inputs.geometry.max_flights))
    return FlightLimits(clearances, distances)


def find_earliest_candidate(
    inputs: EventSweepInputs,
    program: EventProgram,
    table: UInt32[Array, "rows slots"],
    particle: Particle,
    limits: FlightLimits,
) -> Candidate:
    """Search each level, and each image, around the box that holds a flight within `limits`."""
    geometry = inputs.geometry
    hierarchy = geometry.hierarchy
    midpoint, reaches = _enclose_flight(inputs, particle, limits)
    zero = jnp.zeros_like(particle.id)

    def search_image(level: Index, image: Index | None, earliest: Candidate) -> Candidate:
        grid = hierarchy.get_grid(level)
        search = functools.partial(_search_windows, inputs, program, table, particle, image)

        def search_block(block: Block, earliest: Candidate) -> Candidate:
            return fold_windows(block, WINDOW_WIDTH, search, earliest)

        cells = grid.find_cells(midpoint, reaches)
        return fold_blocks(grid, cells, inputs.cells, search_block, earliest)

    if program.is_fast_path:
        return search_image(zero, None, Candidate(zero + NO_COLLISION, zero, None))

    def search_level(level: Index, earliest: Candidate) -> Candidate:
        max_contact = compute_contact_distance(
            particle.constants.radius,
            get_element(geometry.levels.max_extents, level),
        )
        needs_images = max_contact > geometry.images.max_nearest_contact
        image_count = jnp.where(needs_images, geometry.images.shift_count, 1)
        return lax.fori_loop(zero, image_count, functools.partial(search_image, level), earliest)

    return hierarchy.fold_levels(search_level, Candidate(zero + NO_COLLISION, zero, zero))


def compute_image_separation(
    other: Vector | Array, center: Vector, inputs: EventSweepInputs, image: Index | None
) -> Vector:
    """The vector from `center` to that `image` of `other`; None means the nearest image."""
    geometry = inputs.geometry
    nearest = compute_separation(other, center, geometry.metric)
    if image is None:
        return nearest
    shifts = get_element(geometry.images.shifts, image)
    return [prevent_fma(part) + shift for part, shift in zip(nearest, shifts, strict=True)]


def _enclose_flight(
    inputs: EventSweepInputs, particle: Particle, limits: FlightLimits
) -> tuple[Vector, Vector]:
    """The center of a box that holds the particle throughout, and its half sides as fractions."""
    boundary = inputs.geometry.hierarchy.boundary
    radius_fractions = particle.constants.radius_fractions
    # Across the columns the bounds are seldom near, and loading them would delay the search.
    distances = [*inputs.geometry.max_flights[:-1], limits.distances[-1]]
    halves = [distance >> 1 for distance in distances]
    midpoint = [
        jnp.where(velocity > 0, center + half, center - half)
        for center, velocity, half in zip(particle.center, particle.velocity, halves, strict=True)
    ]
    reaches = [
        jnp.minimum(radius + to_box_fraction(halves, boundary, axis), MAX_FRACTION)
        for axis, radius in enumerate(radius_fractions)
    ]
    return materialize_tree((midpoint, reaches))


def _search_windows(
    inputs: EventSweepInputs,
    program: EventProgram,
    table: UInt32[Array, "rows slots"],
    particle: Particle,
    image: Index | None,
    first_slots: list[Index],
    earliest: Candidate,
) -> Candidate:
    """The earliest of `earliest` and the candidates in one window of each run."""
    width = WINDOW_WIDTH
    if program.is_fast_path:  # its table has no radii to mark padding as absent, so avoid that
        first_slots = [jnp.minimum(slot, inputs.cells.starts[-1] - width) for slot in first_slots]
    tagged_times = []
    for run_index, first_slot in enumerate(first_slots):
        others = read_window(table, first_slot, width)
        time_bits = _compute_time_bits(inputs, program, particle, others, image)
        tagged_times.append(
            time_bits & ~LANE_MASK | run_index * width + lax.iota(jnp.uint32, width)
        )
    time = functools.reduce(jnp.minimum, tagged_times).min()
    earliest_run = (time & LANE_MASK) // width
    first_slot = first_slots[0]
    for k in range(1, len(first_slots)):
        first_slot = jnp.where(earliest_run == k, first_slots[k], first_slot)
    is_earlier = time < earliest.time
    return Candidate(
        time=jnp.minimum(time, earliest.time),
        slot=jnp.where(is_earlier, first_slot + time % width, earliest.slot),
        image=jax.tree.map(functools.partial(jnp.where, is_earlier), image, earliest.image),
    )


def _compute_time_bits(
    inputs: EventSweepInputs,
    program: EventProgram,
    particle: Particle,
    others: UInt32[Array, "rows width"],
    image: Index | None,
) -> UInt32[Array, " width"]:
    """The bits of time × v² until `particle` hits each of `others`."""
    radius = particle.constants.radius
    if program.is_fast_path:
        contact = 2 * radius
    else:
        other_radii = others[len(particle.center)].view(jnp.float32)
        contact = compute_contact_distance(other_radii, radius)
    separation = compute_image_separation(others, particle.center, inputs, image)
    zero = inputs.cells.opaque_zero.view(jnp.float32)
    time = _solve_collision_time(separation, particle.velocity, contact, zero, program)
    if program.is_fast_path:
        return time.view(jnp.uint32)
    # The particle's own images move with it.
    return jnp.where(others[-1] == particle.id, NO_COLLISION, time.view(jnp.uint32))


def _solve_collision_time(
    separation: Vector,
    velocity: Vector,
    contact: Float32[Array, "..."],
    zero: Float32[Array, ""],
    program: EventProgram,
) -> Float32[Array, " width"]:
    """The smaller root t of |r - vt| = `contact`, times v²: r·v - √((r·v)² - (r² - contact²) v²).

    A candidate that is ahead and already within `contact` is hit at once. The result is NaN for
    one that is missed, that is behind, or that is the particle itself.
    """
    squared_speed = compute_dot_product(velocity, velocity, zero)
    early_velocity = [part * _EARLY_FACTOR for part in velocity]
    approach = compute_dot_product(separation, early_velocity, zero)
    squared_distance = compute_dot_product(separation, separation, zero)
    squared_gap = squared_distance - multiply_rounded(contact, contact, zero)
    scaled_gap = jnp.maximum(squared_gap * squared_speed, 2.0**-60)
    discriminant = multiply_rounded(approach, abs(approach), zero) - scaled_gap
    return approach - compute_square_root(discriminant, program.is_cpu_program)
