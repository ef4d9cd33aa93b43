"""Building a validated `State` from the caller's arrays.

Functions that start with `xp = array.__array_namespace__()` work on NumPy and on JAX arrays, so
concrete and traced input share one set of requirements.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Integer, Real

from packlab_jax.core.arguments import check_periodic, raise_if_invalid, to_plain_array
from packlab_jax.core.boundary import Boundary
from packlab_jax.core.fixed_point import to_grid
from packlab_jax.states.overlap_checks import (
    OVERLAP_TOLERANCE,
    check_pair_overlaps,
    find_overlapping_particle,
)
from packlab_jax.states.state import State, record_position_dependence
from packlab_jax.xla.tracing import is_traced

MAX_SIDE_IN_DIAMETERS = 2**20  # smallest diameters; the grid then resolves 1/4096 of one
MAX_PARTICLES = 2**27
LENGTH_RANGE = (1e-15, 1e15)  # squares must fit float32
MAX_DEFAULT_SPECIES = 16


class PackingArrays(NamedTuple):
    """One configuration or a stack, as plain numbers in one unit of length."""

    positions: Float[Any, "*stack n d"]
    radii: Float[Any, "*#stack n"]
    lengths: Float[Any, "*#stack d"]
    species: Integer[Any, "*#stack n"]


class Requirement(NamedTuple):
    """An elementwise condition on an argument. The fields are `raise_if_invalid`'s parameters."""

    name: str
    values: Any
    is_violated: Any
    description: str  # completes the sentence "it must be ..."


def make_state(
    positions: Real[ArrayLike, "n d"],
    radii: Real[ArrayLike, " n"] | Real[ArrayLike, ""],
    lengths: Real[ArrayLike, " d"],
    periodic: bool | Sequence[bool] = True,
    species: Integer[ArrayLike, " n"] | None = None,
) -> State:
    """Build the state of one chain from plain numbers, all in the same unit of length.

    Particles i and j overlap if |rᵢ - rⱼ| < Rᵢ + Rⱼ, so touching is allowed. An overlap of up to
    10⁻⁵ of the contact distance is accepted as rounding.

    Args:
        positions: The centers, with shape (N, d) for d = 1, 2 or 3. They are wrapped on periodic
            axes.
        radii: One radius, or one for each particle.
        lengths: The d side lengths of the box, which spans [0, L) on each axis.
        periodic: One flag, or one for each axis. An axis that is not periodic has two hard walls.
            By default all axes are periodic.
        species: The species of each particle, numbered from 0. By default it is the rank of the
            particle's radius if there are at most 16 distinct radii, and otherwise 0.

    Returns:
        The `State`. Traced values cannot raise, so if they are invalid its `valid` is false and
        every float measured on it is NaN.

    Raises:
        ValueError: If the shapes do not match, or concrete values are out of range or overlap.
        TypeError: If an argument has units or the wrong dtype.

    Example:
        >>> state = pj.make_state([[1.0, 1.0], [3.0, 1.0]], [0.5, 0.25], [4.0, 2.0])
        >>> state.species.tolist(), bool(state.valid)
        ([1, 0], True)
    """
    arrays = read_arrays(positions, radii, lengths, species)
    if arrays.positions.ndim != 2:
        raise ValueError(
            f"positions has shape {arrays.positions.shape}, but make_state takes one chain, (N, d);"
            " for a stack use jax.vmap or Packing.to_state."
        )
    boundary = Boundary(check_periodic(periodic, arrays.positions.shape[-1]))
    if is_traced(arrays):
        return make_traced_state(*map(jnp.asarray, arrays), boundary=boundary)
    return jax.tree.map(jnp.asarray, make_checked_states(*arrays, boundary=boundary))


def read_arrays(positions: Any, radii: Any, lengths: Any, species: Any) -> PackingArrays:
    """Convert the arguments to arrays and check their shapes and dtypes, but not their values.

    One radius is broadcast to all particles, and `species=None` gives the default species.
    """
    positions = to_plain_array("positions", positions)
    radii = to_plain_array("radii", radii)
    lengths = to_plain_array("lengths", lengths)
    _check_positions_shape(positions.shape)
    particle_count, dim = positions.shape[-2:]
    if radii.ndim == 0:
        radii = radii.__array_namespace__().broadcast_to(radii, (particle_count,))
    if species is None:
        species = assign_species_by_radius(radii)
    elif not isinstance(species, jax.Array):
        species = np.asarray(species)
    if species.dtype.kind not in "iu":
        raise TypeError(f"species has dtype {species.dtype}; number the species 0, 1, 2, ...")
    _check_row_shape("radii", radii.shape, particle_count, positions.shape)
    _check_row_shape("lengths", lengths.shape, dim, positions.shape)
    _check_row_shape("species", species.shape, particle_count, positions.shape)
    return PackingArrays(positions, radii, lengths, species)


def _check_positions_shape(shape: tuple[int, ...]) -> None:
    if 0 in shape:
        raise ValueError(f"positions has shape {shape}: there are no particles.")
    if len(shape) < 2 or shape[-1] > 3:
        raise ValueError(f"positions has shape {shape}; it must be (N, d), with d = 1, 2 or 3.")
    if shape[-2] > MAX_PARTICLES:
        raise ValueError(f"positions has {shape[-2]:,} particles; the limit is {MAX_PARTICLES:,}.")


def _check_row_shape(
    name: str, shape: tuple[int, ...], row_size: int, positions_shape: tuple[int, ...]
) -> None:
    """Raise unless `shape` is one row that the stack shares, or one row for each configuration."""
    stack_shape = positions_shape[:-2]
    shared_shape = (row_size,)
    stacked_shape = (*stack_shape, row_size)
    if shape not in (shared_shape, stacked_shape):
        expected = f"{shared_shape} or {stacked_shape}" if stack_shape else f"{shared_shape}"
        raise ValueError(
            f"{name} has shape {shape}, but positions of shape {positions_shape} need {expected}."
        )


def assign_species_by_radius(radii: Float[Any, "*stack n"]) -> Integer[Any, "*stack n"]:
    """The rank of each radius among the distinct radii; all 0 if there are too many of those."""
    xp = radii.__array_namespace__()
    ranks = xp.zeros(radii.shape, np.int32)
    current_radius = radii.min(-1, keepdims=True)
    # A loop of fixed length, since `unique` cannot be traced.
    for _ in range(MAX_DEFAULT_SPECIES):
        is_larger = radii > current_radius
        if xp is np and not is_larger.any():
            break
        ranks += is_larger.astype(np.int32)
        current_radius = xp.where(is_larger, radii, np.inf).min(-1, keepdims=True)
    return xp.where(ranks.max(-1, keepdims=True) < MAX_DEFAULT_SPECIES, ranks, 0)


def list_value_requirements(
    positions: Any, radii: Any, lengths: Any, species: Any
) -> Iterator[Requirement]:
    """The requirements on any packing, even one that cannot be sampled."""
    xp = positions.__array_namespace__()
    yield Requirement("positions", positions, ~xp.isfinite(positions), "finite")
    for name, values in (("radii", radii), ("lengths", lengths)):
        is_positive = xp.isfinite(values) & (values > 0)
        yield Requirement(name, values, ~is_positive, "finite and above zero")
    is_negative = (species < 0) | (species.astype(np.int32) < 0)  # the cast can overflow
    yield Requirement("species", species, is_negative, "0 or more")


def _list_range_requirements(radii: Any, lengths: Any) -> Iterator[Requirement]:
    """The requirements for float32 arithmetic on these lengths."""
    minimum, maximum = LENGTH_RANGE
    description = f"between {minimum:g} and {maximum:g}, so use another unit"
    for name, values in (("radii", radii), ("lengths", lengths)):
        yield Requirement(name, values, (values < minimum) | (values > maximum), description)


def list_size_requirements(radii: Any, lengths: Any) -> Iterator[Requirement]:
    """The requirements for sampling particles of these `radii` in a box of these `lengths`."""
    yield from _list_range_requirements(radii, lengths)
    is_too_wide = 2 * (1 - OVERLAP_TOLERANCE) * radii > lengths.min(-1, keepdims=True)
    yield Requirement(
        "radii", radii, is_too_wide, "at most half the shortest side, or it is wider than the box"
    )
    is_too_long = lengths > 2 * MAX_SIDE_IN_DIAMETERS * radii.min(-1, keepdims=True)
    description = f"at most {MAX_SIDE_IN_DIAMETERS:,} times the smallest diameter"
    yield Requirement("lengths", lengths, is_too_long, description)


def _list_sampling_requirements(arrays: PackingArrays, boundary: Boundary) -> Iterator[Requirement]:
    """Every requirement for sampling, except that particles do not overlap each other."""
    yield from list_value_requirements(*arrays)
    yield from list_size_requirements(arrays.radii, arrays.lengths)
    if not boundary.is_fully_periodic:
        position_error = _compute_position_error(arrays.positions, arrays.lengths)
        min_distances = (1 - 2 * OVERLAP_TOLERANCE) * arrays.radii - position_error[..., None]
        wall_distances = boundary.compute_wall_distances(arrays.positions, arrays.lengths)
        crosses_wall = wall_distances < min_distances[..., None]
        description = "a radius or more inside each wall of [0, L]"
        yield Requirement("positions", arrays.positions, crosses_wall, description)


def check_requirements(requirements: Iterable[Requirement]) -> None:
    """Raise `ValueError` for the first requirement that concrete values violate."""
    for requirement in requirements:
        raise_if_invalid(*requirement)


def _compute_position_error(positions: Any, lengths: Any) -> Any:
    """The distance by which rounding to the dtype of `positions` and to the grid moves a center."""
    return (float(np.finfo(positions.dtype).eps) + 2.0**-31) * lengths.max(-1)


def assemble_state(
    positions: Any, radii: Any, lengths: Any, species: Any, boundary: Boundary
) -> State:
    """A state or stack in the array library of `positions`, with no validation."""
    xp = positions.__array_namespace__()
    stack_shape = positions.shape[:-2]
    grid = to_grid(positions, lengths.astype(positions.dtype), boundary)

    def broadcast_to_stack(array: Any, dtype: Any) -> Any:
        return xp.broadcast_to(array.astype(dtype), (*stack_shape, array.shape[-1]))

    float_dtype = jnp.result_type(float)
    return State(
        grid=grid,
        origin=grid,
        windings=xp.zeros_like(grid, np.int32),
        velocities=xp.zeros_like(grid, np.float32),
        radii=broadcast_to_stack(radii, float_dtype),
        species=broadcast_to_stack(species, np.int32),
        lengths=broadcast_to_stack(lengths, float_dtype),
        valid=xp.ones(stack_shape, bool),
        sweep_count=xp.zeros(stack_shape, np.int32),
        periodic=boundary.periodic,
        is_open=boundary.is_open,
    )


@jax.jit(static_argnames="boundary")
def make_traced_state(
    positions: Array, radii: Array, lengths: Array, species: Array, boundary: Boundary
) -> State:
    """The state of one chain, with `valid` false where `make_checked_states` would raise."""
    float_dtype = jnp.result_type(float)
    arrays = PackingArrays(
        positions=positions.astype(float_dtype),
        radii=radii.astype(float_dtype),
        lengths=lengths.astype(float_dtype),
        species=species,
    )
    # The barrier keeps XLA from folding constant lengths, which would change the rounding.
    opaque_lengths = jax.lax.optimization_barrier(arrays.lengths)
    state = assemble_state(*arrays._replace(lengths=opaque_lengths), boundary)
    position_error = _compute_position_error(positions, arrays.lengths)
    # JAX 0.10 aborts on compiling the search with this unused constant among its arguments.
    search_state = state.replace_unchecked(sweep_count=None)
    is_invalid = find_overlapping_particle(search_state, position_error) >= 0
    for requirement in _list_sampling_requirements(arrays, boundary):
        is_invalid |= requirement.is_violated.any()
    velocities = record_position_dependence(state.velocities, positions)
    return dataclasses.replace(state, valid=~is_invalid, velocities=velocities)


def make_host_states(
    positions: Any, radii: Any, lengths: Any, species: Any, boundary: Boundary
) -> State:
    """A state or stack with NumPy leaves. It checks everything except overlaps of pairs."""
    arrays = PackingArrays(*map(np.asarray, (positions, radii, lengths, species)))
    check_requirements(_list_sampling_requirements(arrays, boundary))
    return assemble_state(*arrays, boundary)


def make_checked_states(
    positions: Any, radii: Any, lengths: Any, species: Any, boundary: Boundary
) -> State:
    """A state or stack with NumPy leaves, which meets every requirement for sampling."""
    states = make_host_states(positions, radii, lengths, species, boundary)
    check_pair_overlaps(states, _compute_position_error(positions, np.asarray(lengths)))
    return states


def make_measurable_states(
    positions: Any, radii: Any, lengths: Any, species: Any, boundary: Boundary
) -> State:
    """A state or stack for measuring only: particles may overlap each other or a wall."""
    check_requirements(_list_range_requirements(radii, lengths))
    if not boundary.is_fully_periodic:
        is_outside = boundary.compute_wall_distances(positions, lengths) < 0
        raise_if_invalid(
            "positions", positions, is_outside, "within [0, L] on an axis that is not periodic"
        )
    return assemble_state(positions, radii, lengths, species, boundary)
