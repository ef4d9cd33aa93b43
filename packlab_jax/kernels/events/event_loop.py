"""Run the Newtonian event chains of a sweep, one flight after another.

In each iteration the moving particle flies until it hits another one, reaches its `CellBounds`, has
flown as far as the search covers, or has used up its chain's time. As in `collision_search`, times
are compared by their bits.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from packlab_jax.core.geometry import (
    compute_contact_distance,
    compute_dot_product,
)
from packlab_jax.kernels.events.cell_geometry import EventSweepInputs, ParticleConstants
from packlab_jax.kernels.events.collision_search import (
    LANE_MASK,
    EventProgram,
    Particle,
    Vector,
    compute_flight_limits,
    find_earliest_candidate,
)
from packlab_jax.kernels.events.dynamics import (
    Collision,
    Flight,
    advance_particle,
    collide_particles,
    compute_end_separation,
    measure_impulses,
)
from packlab_jax.neighbors.cell_lists import ABSENT_RADIUS_BITS
from packlab_jax.neighbors.presets import WINDOW_WIDTH
from packlab_jax.xla.arithmetic import find_min_max
from packlab_jax.xla.arrays import is_true_in_any_chain
from packlab_jax.xla.reproducible_math import compute_inverse
from packlab_jax.xla.scalar_loops import (
    Index,
    add_data_dependency,
    get_element,
    read_window,
    set_element,
)

_MAX_FLIGHTS = 2**16  # of one event chain; only a jam or an absurd step size needs more
_STALLED_FLIGHT_WEIGHT = 64  # a flight of zero duration counts as this many


class EventTotals(NamedTuple):
    """Sums over the event chains of a sweep."""

    # Σ r·v/v² over collisions of particles, and then Σ |vₖ|/v² over each pair of walls
    impulses: list[Float32[Array, ""]]
    collisions: Int32[Array, ""]  # including those with walls
    cut_short: Int32[Array, ""]  # event chains that reached `_MAX_FLIGHTS`


class EventSweepResult(NamedTuple):
    grid: UInt32[Array, "d n"]
    velocities: Float32[Array, "d n"]
    totals: EventTotals


class _ChainProgress(NamedTuple):
    """The event chain that is running."""

    chain_index: Index
    particle_index: Index
    remaining_time: Float32[Array, ""]
    flight_count: UInt32[Array, ""]
    impulses: list[Float32[Array, ""]]  # summed separately, or the sweep's sum would round them off


class _Carry(NamedTuple):
    chain: _ChainProgress
    table: UInt32[Array, "rows slots"]  # coordinates, radius (not on the fast path) and index
    particles: UInt32[Array, "2*d n"]  # coordinates, and then the bits of the velocity
    totals: EventTotals


def run_event_chains(
    inputs: EventSweepInputs,
    grid: UInt32[Array, "d n"],
    velocities: Float32[Array, "d n"],
    is_valid: Bool[Array, ""],
    is_cpu_program: bool,
) -> EventSweepResult:
    """Run all event chains of one sweep. A state for which `is_valid` is false does not move."""
    if grid.shape[1] < WINDOW_WIDTH:  # the fast path needs a whole window of particles
        return _run_loop(inputs, EventProgram(False, is_cpu_program), grid, velocities, is_valid)
    min_radius, max_radius = find_min_max(inputs.geometry.radii)
    can_use_fast_path = jnp.equal(min_radius, max_radius) & (
        inputs.geometry.images.shift_count == 1
    )

    def run_branch(is_fast_path: bool) -> EventSweepResult:
        # Under `vmap` both branches run, so the one that is not selected is given no work.
        is_active = is_valid & (can_use_fast_path == is_fast_path)
        program = EventProgram(is_fast_path, is_cpu_program)
        return _run_loop(inputs, program, grid, velocities, is_active)

    return lax.cond(can_use_fast_path, lambda: run_branch(True), lambda: run_branch(False))


def _run_loop(
    inputs: EventSweepInputs,
    program: EventProgram,
    grid: UInt32[Array, "d n"],
    velocities: Float32[Array, "d n"],
    is_active: Bool[Array, ""],
) -> EventSweepResult:
    """Build the table, and repeat `_process_event` until the last event chain has ended."""
    dim, n = grid.shape
    chain_count = len(inputs.first_particles)
    zero = jnp.zeros_like(grid[0, 0])
    radius_rows = [] if program.is_fast_path else [inputs.geometry.radii.view(jnp.uint32)]
    entries = jnp.vstack([grid, *radius_rows, jnp.arange(n, dtype=jnp.uint32)])
    table = inputs.cells.build_table(entries, WINDOW_WIDTH, ABSENT_RADIUS_BITS)
    impulse_count = 1 + len(inputs.geometry.hierarchy.boundary.bounded_axes)
    zero_impulses = [zero.view(jnp.float32)] * impulse_count
    chain = _ChainProgress(
        chain_index=jnp.where(is_active, zero, chain_count),
        particle_index=inputs.first_particles[0],
        remaining_time=inputs.duration,
        flight_count=zero,
        impulses=zero_impulses,
    )
    totals = EventTotals(zero_impulses, zero.view(jnp.int32), zero.view(jnp.int32))
    particles = jnp.vstack([grid, velocities.view(jnp.uint32)])

    def should_continue(carry: _Carry) -> Array:
        is_unfinished = carry.chain.chain_index < chain_count
        return is_unfinished if program.is_cpu_program else is_true_in_any_chain(is_unfinished)

    process_event = functools.partial(_process_event, inputs, program)
    initial = _Carry(chain, table, particles, totals)
    final = lax.while_loop(should_continue, process_event, initial)
    final_grid = final.particles[:dim]
    return EventSweepResult(final_grid, final.particles[dim:].view(jnp.float32), final.totals)


def _process_event(inputs: EventSweepInputs, program: EventProgram, carry: _Carry) -> _Carry:
    """One iteration: search, fly and collide."""
    particle = _load_particle(inputs, program, carry.particles, carry.chain.particle_index)
    limits = compute_flight_limits(inputs, particle)
    candidate = find_earliest_candidate(inputs, program, carry.table, particle, limits)
    # Under `vmap`, a finished sweep keeps iterating until the slowest one ends.
    should_fly = carry.chain.chain_index < len(inputs.first_particles)
    squared_speed = compute_dot_product(particle.velocity, particle.velocity)
    inverse_squared_speed = compute_inverse(squared_speed, program.is_cpu_program)
    scaled_time = (candidate.time & ~LANE_MASK).view(jnp.float32)
    collision_time = (scaled_time * inverse_squared_speed).view(jnp.uint32)
    max_time = jnp.minimum(collision_time, carry.chain.remaining_time.view(jnp.uint32))
    max_time = program.materialize_value(max_time)
    flight = advance_particle(inputs, program, particle, limits, max_time, should_fly)

    other, contact = _load_candidate(inputs, program, carry, particle, candidate.slot)
    # A long flight has stopped slightly early, and the next one will finish it exactly.
    is_short = flight.time * flight.time < contact * contact * inverse_squared_speed
    has_collided = should_fly & (flight.time.view(jnp.uint32) == collision_time) & is_short
    has_collided = program.materialize_value(has_collided)
    separation = compute_end_separation(inputs, program, particle, other, flight, candidate)
    collision = collide_particles(program, particle, other, separation, contact, has_collided)
    particles, table = _store_particles(inputs, carry, particle, flight, collision)

    impulses, count = measure_impulses(inputs, particle, flight, collision, inverse_squared_speed)
    totals = carry.totals._replace(collisions=carry.totals.collisions + count)
    chain = carry.chain._replace(particle_index=jnp.where(has_collided, other.id, particle.id))
    next_index = add_data_dependency(get_element(table, particle.id)[0], chain.chain_index + 1)
    next_first_particle = program.materialize_value(get_element(inputs.first_particles, next_index))
    chain, totals = _record_flight(
        inputs, chain, totals, flight.time, impulses, should_fly, next_first_particle
    )
    return _Carry(chain, table, particles, totals)


def _load_particle(
    inputs: EventSweepInputs, program: EventProgram, particles: Array, index: Index
) -> Particle:
    """Here and below, each access to a large array depends on the one before."""
    dim = len(particles) // 2
    constants = program.materialize_value(get_element(inputs.constants, index))
    entry = get_element(particles, add_data_dependency(constants[0], index))
    entry = program.materialize_value(entry)
    velocity = [bits.view(jnp.float32) for bits in entry[dim:]]
    return Particle(index, list(entry[:dim]), velocity, ParticleConstants.from_column(constants))


def _load_candidate(
    inputs: EventSweepInputs, program: EventProgram, carry: _Carry, particle: Particle, slot: Index
) -> tuple[Particle, Float32[Array, ""]]:
    """The particle in `slot` of the table, and its contact distance with `particle`."""
    index = program.materialize_value(read_window(carry.table, slot, 1)[-1, 0])
    index = jnp.minimum(index, carry.particles.shape[1] - 1)  # the slot may be padding
    other = _load_particle(inputs, program, carry.particles, index)
    other_radius = (particle if program.is_fast_path else other).constants.radius
    return other, compute_contact_distance(particle.constants.radius, other_radius)


def _store_particles(
    inputs: EventSweepInputs,
    carry: _Carry,
    particle: Particle,
    flight: Flight,
    collision: Collision,
) -> tuple[Array, Array]:
    """Return `carry.particles` and `carry.table` after the flight and the collision."""
    dim = len(particle.center)
    other = collision.other
    change = collision.velocity_change
    other_velocity = [(other.velocity[k] + change[k]).view(jnp.uint32) for k in range(dim)]
    velocity = [  # a reflection flips the sign bit
        (particle.velocity[k] - change[k]).view(jnp.uint32) ^ flight.reflections[k] << 31
        for k in range(dim)
    ]
    # The other particle is stored first: without a collision, it may be the moving one.
    particles = set_element(carry.particles, other.id, jnp.stack(other_velocity), first_row=dim)
    particles = set_element(particles, particle.id, jnp.stack([*flight.end_center, *velocity]))
    index = add_data_dependency(get_element(particles, other.id)[0], particle.id)
    return particles, inputs.cells.store_entry(carry.table, index, jnp.stack(flight.end_center))


def _record_flight(
    inputs: EventSweepInputs,
    chain: _ChainProgress,
    totals: EventTotals,
    time: Float32[Array, ""],
    impulses: Vector,
    has_flown: Bool[Array, ""],
    next_first_particle: Index,
) -> tuple[_ChainProgress, EventTotals]:
    """Add a flight to its event chain, and start the next chain if that flight ends it."""
    remaining_time = chain.remaining_time - time
    new_flights = has_flown.astype(jnp.uint32)
    weight = jnp.where(remaining_time < chain.remaining_time, 1, _STALLED_FLIGHT_WEIGHT)
    flight_count = chain.flight_count + new_flights * weight.astype(jnp.uint32)
    has_ended = (remaining_time <= 0) | (flight_count >= _MAX_FLIGHTS)
    chain_impulses = [old + new for old, new in zip(chain.impulses, impulses, strict=True)]
    total_impulses = [
        total + jnp.where(has_ended, impulse, 0)
        for total, impulse in zip(totals.impulses, chain_impulses, strict=True)
    ]
    cut_short = totals.cut_short + (has_ended & (remaining_time > 0)).astype(jnp.int32)
    chain_index = chain.chain_index + has_ended.astype(jnp.uint32)
    next_chain = _ChainProgress(
        chain_index=chain_index,
        particle_index=jnp.where(has_ended, next_first_particle, chain.particle_index),
        remaining_time=jnp.where(has_ended, inputs.duration, remaining_time),
        flight_count=jnp.where(has_ended, 0, flight_count),
        impulses=[jnp.where(has_ended, 0, impulse) for impulse in chain_impulses],
    )
    return next_chain, totals._replace(impulses=total_impulses, cut_short=cut_short)
