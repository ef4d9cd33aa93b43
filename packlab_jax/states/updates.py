"""Validated changes to the radii, box or positions of a state or a stack."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from packlab_jax.core.arguments import to_plain_array
from packlab_jax.core.fixed_point import from_grid, to_grid
from packlab_jax.states.state import State, record_position_dependence
from packlab_jax.states.validation import PackingArrays, make_checked_states, make_traced_state
from packlab_jax.xla.sharding import get_chain_sharding, map_over_shards
from packlab_jax.xla.tracing import is_traced


def revalidate_fields(state: State) -> dict[str, Any]:
    """The fields `radii`, `lengths` and `valid` of a state whose geometry has been replaced."""
    *stack_shape, dim, particle_count = state.grid.shape
    radii = _broadcast_argument("radii", state.radii, (*stack_shape, particle_count))
    lengths = _broadcast_argument("lengths", state.lengths, (*stack_shape, dim))
    positions = from_grid(jnp.asarray(state.grid), lax.stop_gradient(lengths), state.boundary)
    valid = _validate_geometry(state.replace_unchecked(radii=radii, lengths=lengths), positions)
    return {"radii": radii, "lengths": lengths, "valid": valid}


def move_to_positions(state: State, positions: Any) -> dict[str, Any]:
    """The fields that change when the particles of `state` move to `positions`."""
    old_grid = jnp.asarray(state.grid)
    lengths = lax.stop_gradient(jnp.asarray(state.lengths))
    positions = _broadcast_argument("positions", positions, old_grid.mT.shape)
    # `state.positions` is rounded, so a coordinate that equals it keeps its exact grid point.
    is_unchanged = (positions == from_grid(old_grid, lengths, state.boundary)).mT
    new_grid = jnp.where(is_unchanged, old_grid, to_grid(positions, lengths, state.boundary))
    # A coordinate has wrapped if it changed against the direction of its minimum-image move.
    is_backward = (new_grid - old_grid).view(jnp.int32) < 0
    crossings = (new_grid < old_grid).astype(jnp.int32) - is_backward.astype(jnp.int32)
    valid = _validate_geometry(state, positions)
    fields = {"grid": new_grid, "windings": state.windings + crossings, "valid": valid}
    if is_traced(positions):
        fields["velocities"] = record_position_dependence(state.velocities, positions)
    return fields


def _broadcast_argument(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    array = jnp.asarray(to_plain_array(name, value), jnp.result_type(float))
    try:
        return jnp.broadcast_to(array, shape)
    except ValueError:
        raise ValueError(f"{name} has shape {array.shape}, but the state needs {shape}.") from None


def _validate_geometry(
    state: State, positions: Float[Array, "*stack n d"]
) -> Bool[Array, "*stack"]:
    """Which chains of `state` are still valid with their particles at `positions`.

    If all values are concrete and every chain was valid, an invalid chain raises instead.
    """
    arrays = PackingArrays(positions, state.radii, state.lengths, state.species)
    if not is_traced((arrays, state.valid)) and np.all(state.valid):
        make_checked_states(*arrays, boundary=state.boundary)
        return state.valid

    def compute_validity(arrays: PackingArrays, _shared: None) -> Array:
        make_states: Any = functools.partial(make_traced_state, boundary=state.boundary)
        for _axis in state.valid.shape:
            make_states = jax.vmap(make_states)
        return make_states(*arrays).valid

    compute_on_shards = map_over_shards(compute_validity, get_chain_sharding(state.valid))
    return state.valid & compute_on_shards(lax.stop_gradient(arrays), None)
