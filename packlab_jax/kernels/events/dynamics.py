"""The mechanics of one event: a free flight, and the elastic collision that may end it."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from packlab_jax.core.geometry import (
    compute_dot_product,
    compute_separation,
)
from packlab_jax.kernels.events.cell_geometry import EventSweepInputs
from packlab_jax.kernels.events.collision_search import (
    Candidate,
    EventProgram,
    FlightLimits,
    Particle,
    Vector,
    compute_image_separation,
)
from packlab_jax.xla.arithmetic import compute_reciprocal, prevent_fma
from packlab_jax.xla.reproducible_math import compute_inverse


class Flight(NamedTuple):
    """The straight motion of one particle between two events."""

    time: Float32[Array, ""]
    end_center: Vector
    reflections: Vector  # for each axis, 1 if the flight ended at the particle's bounds


class Collision(NamedTuple):
    """The earliest candidate at the end of a flight, whether or not the flight reached it."""

    other: Particle
    has_occurred: Bool[Array, ""]
    separation: Vector  # from the moving particle to the other
    velocity_change: Vector  # of the other particle; zero unless the collision has occurred


def advance_particle(
    inputs: EventSweepInputs,
    program: EventProgram,
    particle: Particle,
    flight_limits: FlightLimits,
    max_time: UInt32[Array, ""],
    should_fly: Bool[Array, ""],
) -> Flight:
    """Fly until `max_time` or to one of `flight_limits`, whichever comes first.

    `max_time` is the bits of a float. Unless `should_fly`, the flight has a time of zero.
    """
    geometry = inputs.geometry
    center = particle.center
    velocity = particle.velocity
    axes = range(len(center))
    # Distances and speeds are in the grid spacings of each axis.
    clearances = flight_limits.clearances
    limits = flight_limits.distances
    inverse_scales = compute_reciprocal(geometry.metric.axis_scales)
    speeds = [jnp.maximum(abs(velocity[k]) * inverse_scales[k], 1e-15) for k in axes]

    def compute_limit_time(k: int) -> Array:
        limit = limits[k].view(jnp.int32).astype(jnp.float32)
        return (limit * compute_inverse(speeds[k], program.is_cpu_program)).view(jnp.uint32)

    limit_times = [compute_limit_time(k) for k in axes]
    limit_times = [program.materialize_value(each) for each in limit_times]
    time = jnp.where(should_fly, functools.reduce(jnp.minimum, limit_times, max_time), 0)
    time = program.materialize_value(time)
    end_center = []
    reflections = []
    for k in axes:
        is_at_limit = should_fly & (limit_times[k] < max_time) & (limit_times[k] == time)
        distance = (speeds[k] * time.view(jnp.float32)).astype(jnp.int32).view(jnp.uint32)
        distance = jnp.where(is_at_limit, limits[k], jnp.minimum(distance, limits[k]))
        coordinate = jnp.where(velocity[k] > 0, center[k] + distance, center[k] - distance)
        end_center.append(program.materialize_value(coordinate))
        is_at_bound = is_at_limit & (clearances[k] == limits[k])
        reflections.append(program.materialize_value(is_at_bound.astype(jnp.uint32)))
    return Flight(time.view(jnp.float32), end_center, reflections)


def compute_end_separation(
    inputs: EventSweepInputs,
    program: EventProgram,
    particle: Particle,
    other: Particle,
    flight: Flight,
    candidate: Candidate,
) -> Vector:
    """The vector from the end of `flight` to the image of `other` that the search found."""
    geometry = inputs.geometry
    start = compute_image_separation(other.center, particle.center, inputs, candidate.image)
    displacement = compute_separation(flight.end_center, particle.center, geometry.metric)
    return [
        program.materialize_value(prevent_fma(start[k]) - prevent_fma(displacement[k]))
        for k in range(len(start))
    ]


def collide_particles(
    program: EventProgram,
    particle: Particle,
    other: Particle,
    separation: Vector,
    contact: Float32[Array, ""],
    has_collided: Bool[Array, ""],
) -> Collision:
    """An elastic collision of equal masses exchanges the velocity components along `separation`."""
    relative_velocity = [v - w for v, w in zip(particle.velocity, other.velocity, strict=True)]
    approach = compute_dot_product(relative_velocity, separation)
    factor = approach * compute_inverse(contact * contact, program.is_cpu_program)
    factor = program.materialize_value(jnp.where(has_collided, factor, 0))
    velocity_change = [prevent_fma(factor * part) for part in separation]
    return Collision(other, has_collided, separation, velocity_change)


def measure_impulses(
    inputs: EventSweepInputs,
    particle: Particle,
    flight: Flight,
    collision: Collision,
    inverse_squared_speed: Float32[Array, ""],
) -> tuple[Vector, Int32[Array, ""]]:
    """What one flight adds to `EventTotals.impulses` and to `EventTotals.collisions`."""
    velocity = particle.velocity
    virial = compute_dot_product(collision.separation, velocity) * inverse_squared_speed
    impulses = [jnp.where(collision.has_occurred, virial, 0)]
    count = collision.has_occurred.astype(jnp.uint32)
    for axis in inputs.geometry.hierarchy.boundary.bounded_axes:
        side = (velocity[axis] > 0).astype(jnp.uint32)
        wall_flags = particle.constants.bounds.wall_flags[axis]
        wall_hit = flight.reflections[axis] & wall_flags >> side
        impulses.append(jnp.where(wall_hit > 0, abs(velocity[axis]) * inverse_squared_speed, 0))
        count += wall_hit
    # The instantaneous collisions of a jam would mislead the tuning of the step size.
    return impulses, jnp.where(flight.time > 0, count, 0).view(jnp.int32)
