"""`sum_pairs`: the neighbor search, applied to a caller's function in the caller's unit."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr
from jax.sharding import NamedSharding
from jaxtyping import Array, ArrayLike, Float, Float32, PyTree, UInt32

from packlab_jax.core.arguments import read_positive_number
from packlab_jax.core.boundary import Boundary
from packlab_jax.core.fixed_point import GRID_POINT_COUNT
from packlab_jax.core.geometry import Metric, Spheres, compute_squared_norm
from packlab_jax.neighbors.pair_sums import sum_over_neighbors
from packlab_jax.states.state import State
from packlab_jax.xla.derivatives import forbid_derivative
from packlab_jax.xla.gpu.selection import KernelOptions, assuming_kernels
from packlab_jax.xla.platforms import dispatch_by_platform
from packlab_jax.xla.sharding import get_chain_sharding, map_over_shards
from packlab_jax.xla.tracing import is_traced

# The search extends this factor beyond the cutoff, so that rounding never drops a pair.
_SEARCH_MARGIN = 1 + 2.0**-16

_NO_DERIVATIVE_MESSAGE = (
    "sum_pairs has no derivative with respect to positions, radii, lengths, cutoff or a value that"
    " function closes over. Apply jax.lax.stop_gradient to these inputs or, to differentiate a"
    " parameter of function, sum over separations(state) instead."
)


def sum_pairs(
    function: Callable[[Float[Array, " d"], Float[Array, ""]], PyTree],
    state: State,
    cutoff: Float[ArrayLike, ""],
) -> PyTree:
    """Sum `function` over the pairs of particles whose centers are closer than `cutoff`, in O(N).

    The result is Σ f(rⱼ - rᵢ, Rᵢ + Rⱼ) over the pairs i < j, and over each periodic image of a
    pair with |rⱼ - rᵢ| < cutoff. A pair has no order, so its term is the mean of f(r) and f(-r).
    Terms are accumulated in float32, even with `jax_enable_x64`.

    Args:
        function: A pure JAX function `function(separation, contact_distance)` of one pair, where
            `separation` has shape (d,) and `contact_distance` is the sum of the two radii, both in
            the state's unit of length. It returns a number, an array or a pytree of them; booleans
            and integers are summed as floats. It may close over traced values. Compile time grows
            with the number of values returned, and each new function object compiles again.
        state: One chain, or a stack of chains.
        cutoff: The center distance from which pairs are omitted, in the state's unit of length.
            It is at most the shortest periodic side, so no particle pairs with its own image.

    Returns:
        The pytree that `function` returns, with the leading axes of the stack on each leaf. It is
        NaN for a chain that is not `valid`, or whose `cutoff` is out of range while traced.

    Raises:
        ValueError: If `cutoff` is not above zero, or exceeds the shortest periodic side.
        TypeError: If `state` is not a `State`, if `function` returns no real numbers, or if the
            sum is differentiated.

    Example:
        >>> state = pj.make_state([[0.5], [2.0], [9.0]], radii=0.5, lengths=[10.0])
        >>> def compute_gap(separation, contact_distance):
        ...     return jnp.linalg.norm(separation) - contact_distance
        >>> round(float(pj.sum_pairs(compute_gap, state, cutoff=2.0)), 4)
        1.0
    """
    if not callable(function):
        raise TypeError(f"function is {function!r:.60}; it must be callable.")
    if not isinstance(state, State):
        raise TypeError(f"state is {state!r:.60}; it must be a State, as from Packing.to_state.")
    cutoff = read_positive_number("cutoff", cutoff)
    if not is_traced((cutoff, state.lengths, state.valid)):
        _check_cutoff(float(cutoff), state)

    # The search takes every traced value as an argument. Tracing `function` here exposes the
    # values that it closes over, as the constants of its jaxpr.
    dtype = jnp.result_type(state.lengths)
    traced, result_types = jax.make_jaxpr(function, return_shape=True)(
        jax.ShapeDtypeStruct((state.boundary.dim,), dtype), jax.ShapeDtypeStruct((), dtype)
    )
    _check_result_types(result_types)
    constants = list(traced.consts)
    # `velocities` stands for the positions here; see `record_position_dependence`.
    inputs = state.velocities, state.radii, state.lengths, cutoff, constants
    forbid_derivative(inputs, _NO_DERIVATIVE_MESSAGE)
    sums = _sum_stack(traced.jaxpr, get_chain_sharding(state.valid), state, cutoff, constants)
    return _unflatten_sums(sums, result_types)


def _compute_max_cutoff(lengths: Float[Any, "*stack d"], boundary: Boundary) -> Any:
    """The shortest periodic side plus its float32 rounding; infinite if no axis is periodic."""
    periodic_lengths = lengths[..., np.array(boundary.periodic_axes, np.int32)]
    return periodic_lengths.min(-1, initial=np.inf) * (1 + 2.0**-22)


def _check_cutoff(cutoff: float, state: State) -> None:
    max_cutoffs = _compute_max_cutoff(np.asarray(state.lengths), state.boundary)
    max_cutoff = np.min(max_cutoffs, where=np.asarray(state.valid), initial=np.inf)
    if cutoff > max_cutoff:
        raise ValueError(
            f"cutoff is {cutoff:g}; it must be at most the shortest periodic side, {max_cutoff:g}."
        )


def _check_result_types(result_types: PyTree) -> None:
    leaves = jax.tree.leaves(result_types)
    has_values = any(leaf.size for leaf in leaves)
    if not has_values or any(jnp.issubdtype(leaf.dtype, jnp.complexfloating) for leaf in leaves):
        raise TypeError(f"function returns {result_types}; it must return real numbers.")


def _unflatten_sums(sums: Float[Array, "*stack values"], result_types: PyTree) -> PyTree:
    """Split the last axis of `sums` into the leaves of `result_types`."""
    leaves, structure = jax.tree.flatten(result_types)
    ends = list(itertools.accumulate(leaf.size for leaf in leaves))
    parts = jnp.split(sums, ends[:-1], axis=-1)
    stack_shape = sums.shape[:-1]
    sum_leaves = [
        part.reshape(stack_shape + leaf.shape) for part, leaf in zip(parts, leaves, strict=True)
    ]
    return jax.tree.unflatten(structure, sum_leaves)


@jax.jit(static_argnums=(0, 1))
def _sum_stack(
    jaxpr: Jaxpr,
    sharding: NamedSharding | None,
    states: State,
    cutoff: Float[ArrayLike, ""],
    constants: list[Any],
) -> Float[Array, "*stack values"]:
    """The flattened sums of each chain. Every device sums the chains that it holds."""
    search = dispatch_by_platform(functools.partial(_sum_chain, jaxpr, states.boundary))

    def sum_valid_chain(state: State, shared: tuple[Array, list[Any]]) -> Array:
        cutoff, constants = shared
        max_cutoff = _compute_max_cutoff(state.lengths, state.boundary)
        is_valid = state.valid & jnp.isfinite(cutoff) & (cutoff > 0) & (cutoff <= max_cutoff)
        # No pair between walls is this far apart, and the bound keeps squares within float32.
        search_cutoff = jnp.where(is_valid, jnp.minimum(cutoff, 2 * state.lengths.sum()), 0)
        sums = search(state.grid, state.radii, state.lengths, search_cutoff, constants)
        return jnp.where(is_valid, sums.astype(state.lengths.dtype), jnp.nan)

    sum_chains: Any = sum_valid_chain
    for _axis in states.valid.shape:
        sum_chains = jax.vmap(sum_chains, in_axes=(0, None))
    shared = jnp.asarray(cutoff, states.lengths.dtype), constants
    return map_over_shards(sum_chains, sharding)(states, shared)


def _sum_chain(
    jaxpr: Jaxpr,
    boundary: Boundary,
    grid: UInt32[Array, "d n"],
    radii: Float[Array, " n"],
    lengths: Float[Array, " d"],
    cutoff: Float[Array, ""],
    constants: list[Any],
    is_cpu_program: bool,
) -> Float32[Array, " values"]:
    """The flattened results of `jaxpr`, summed over the pairs of one chain."""
    metric = Metric.from_lengths(lengths, boundary)
    grid_unit = boundary.compute_periods(lengths)[0] / GRID_POINT_COUNT
    grid_cutoff = metric.to_grid_units(cutoff)

    def evaluate_pair(grid_separation: Array, contact_distance: Array) -> Array:
        separation = grid_separation.astype(lengths.dtype) * grid_unit
        results = jax.core.eval_jaxpr(
            jaxpr, constants, separation, contact_distance.astype(lengths.dtype)
        )
        return jnp.concatenate([jnp.ravel(result).astype(jnp.float32) for result in results])

    def compute_terms(components: Sequence[Array], contact_distances: Array) -> list[Array]:
        """One array for each value, over a block of candidate pairs."""
        contact_distances, *components = jnp.broadcast_arrays(contact_distances, *components)
        evaluate_block = jnp.vectorize(evaluate_pair, signature="(d),()->(values)")
        values = evaluate_block(jnp.stack(components, -1), contact_distances)
        is_within_cutoff = compute_squared_norm(components) < grid_cutoff * grid_cutoff
        return [jnp.where(is_within_cutoff, value, 0) for value in jnp.unstack(values, axis=-1)]

    # The search is sized by `extents` and only adds the radii, so they keep the caller's unit.
    spheres = Spheres(grid, radii.astype(jnp.float32))
    extents = jnp.full_like(spheres.radii, grid_cutoff * (_SEARCH_MARGIN / 2))
    # A GPU kernel lowers only a subset of JAX, so a caller's function takes the array program.
    with assuming_kernels(KernelOptions(is_enabled=False)):
        particle_sums = sum_over_neighbors(
            spheres, metric, boundary, extents, compute_terms, is_cpu_program=is_cpu_program
        )
    return particle_sums.sum(-1) / 2  # each pair is visited from both of its particles
