"""Run a kernel for many sweeps on many chains: a `scan` over draws inside a map over chains."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar, cast, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from packlab_jax.chains.cpu_threads import can_map_on_threads, map_on_threads
from packlab_jax.core.arguments import check_count, to_typed_keys
from packlab_jax.kernels.base import KeyStack, Move
from packlab_jax.observables.base import Observable
from packlab_jax.states.state import State
from packlab_jax.xla.platforms import assume_cpu_program
from packlab_jax.xla.sharding import get_chain_sharding, map_over_shards, unify_placement
from packlab_jax.xla.tracing import is_traced, wrap_as_pytree

AnyState = TypeVar("AnyState")
Carry = TypeVar("Carry")
Kernel = Callable[[PRNGKeyArray, AnyState], tuple[AnyState, Any]]

DEFAULT_INTERVAL = 10  # sweeps between draws
MAX_SWEEPS = 2**31 - 1
_MAX_SWEEPS_PER_LAUNCH = 32  # of a fused GPU kernel


@runtime_checkable
class Fusable(Protocol):
    """A kernel that can run several sweeps in one launch on a GPU."""

    def can_fuse_sweeps(self, state: Any) -> bool:
        """Whether `run_fused_sweeps` is available for this chain."""

    def run_fused_sweeps(self, keys: KeyStack, sweep_count: Array, state: Any) -> Any:
        """The state after a sweep for each of the first `sweep_count` keys, and the summed info."""


class _SweepTotals(NamedTuple):
    state: Any
    info: PyTree  # summed over the sweeps so far


def run_chains(
    keys: KeyStack,
    kernel: Kernel[AnyState],
    states: AnyState,
    sweeps: int,
    observe: Callable[[AnyState], PyTree] | None = None,
    interval: int | None = None,
    first_sweep: int | Int[Array, ""] | None = None,
) -> tuple[AnyState, PyTree, PyTree]:
    """Advance a stack of chains, each with its own key, by `sweeps` calls of `kernel`.

    Sweep s of a chain uses the key `fold_in(key, s)`, so a chain does not depend on how its sweeps
    are divided among calls. A stack that is sharded along its chains runs on its devices, and stays
    there. The function can be called under `jit`, `vmap`, `scan` and `shard_map`. Outside them,
    a built-in or composed kernel runs on all cores of a CPU.

    Args:
        keys: One random key for each chain, typed or legacy.
        kernel: A function `(key, state) -> (state, info)` of one chain.
        states: A `State`, or any pytree, with one leading axis of chains.
        sweeps: The number of calls of `kernel` for each chain.
        observe: A function of one chain's state, which is recorded at each draw. By default
            nothing is recorded.
        interval: The number of sweeps between draws. The default is 10, or `sweeps` if that is
            fewer. Sweeps after the last whole interval are run, but not recorded.
        first_sweep: The index s of the first sweep. The default is a `State`'s `sweep_count`, so
            calls with the same keys continue one chain. Other states have no counter and start
            from 0: pass new keys or the number of completed sweeps, or the proposals repeat.

    Returns:
        The final states; the traces of `observe`, or None without it; and the kernel's info, summed
        over each interval. The last two have the shape (chains, draws, ...).

    Raises:
        TypeError: If `keys` are not random keys, or a count is not an integer.
        ValueError: If a count is out of range, `keys` does not have one key for each chain,
            `states` is not a stack, or the kernel's settings do not suit `states`.

    Example:
        >>> states = pj.pack(32, 0.3, chains=4).to_state()
        >>> keys = jax.random.split(jax.random.key(0), 4)
        >>> final, traces, info = pj.run_chains(keys, pj.metropolis(0.2), states, 30)
        >>> final.positions.shape, info.accepted.shape
        ((4, 32, 3), (4, 3))
    """
    sweeps = check_count("sweeps", sweeps, maximum=MAX_SWEEPS)
    if interval is None:
        interval = max(1, min(DEFAULT_INTERVAL, sweeps))
    interval = check_count("interval", interval, minimum=1, maximum=max(sweeps, 1))
    if first_sweep is not None and not isinstance(first_sweep, jax.Array):
        first_sweep = check_count("first_sweep", first_sweep, maximum=MAX_SWEEPS - sweeps)
    keys = _validate_keys(keys, states)
    check_interval(interval, kernel, states)
    if isinstance(kernel, Move) and isinstance(states, State):
        kernel = cast(Any, kernel.specialize_for_states(states))
    elif hasattr(kernel, "check_states") and not is_traced(states):
        kernel.check_states(states)
    if isinstance(observe, Observable) and isinstance(states, State):
        observe = cast(Any, observe.resolve_settings(states))
    shared = wrap_as_pytree(kernel), wrap_as_pytree(observe), first_sweep
    is_particle_move = isinstance(kernel, Move) and isinstance(states, State)
    if is_particle_move and len(keys) and can_map_on_threads((keys, states, shared)):
        move_count = cast(State, states).radii.size * sweeps
        return map_on_threads(_run_chain, (keys, states), shared, (sweeps, interval), move_count)
    sharding = get_chain_sharding((states, keys))
    return _run_stack((keys, states), shared, sweeps, interval, sharding)


def check_interval(interval: int, kernel: Any, states: Any) -> None:
    """Raise if the kernel's info, summed over `interval` sweeps, could overflow 32 bits."""
    is_particle_state = isinstance(states, State)
    moves_per_sweep = states.radii.shape[-1] if is_particle_state else getattr(kernel, "moves", 1)
    if isinstance(kernel, Move):
        max_interval = kernel.compute_max_interval(moves_per_sweep)
    else:
        max_interval = MAX_SWEEPS // moves_per_sweep
    if interval > max_interval:
        raise ValueError(
            f"interval is {interval}, so sums of the kernel's info would overflow 32 bits;"
            f" use at most {max_interval}."
        )


def advance_chain(
    key: PRNGKeyArray,
    kernel: Kernel[AnyState],
    state: AnyState,
    first_sweep: Int[Array, ""],
    sweep_count: int | Int[Array, ""],
) -> tuple[AnyState, PyTree]:
    """Run `sweep_count` sweeps of one chain, numbered from `first_sweep`.

    Returns the final state and the sum of the kernel's info, in which flags become counts.
    """

    def derive_key(offset: Array) -> PRNGKeyArray:
        return jax.random.fold_in(key, first_sweep + offset.astype(first_sweep.dtype))

    def run_sweep(offset: Array, totals: _SweepTotals) -> _SweepTotals:
        new_state, info = kernel(derive_key(offset), totals.state)
        return _SweepTotals(new_state, _add_info(totals.info, info))

    initial = _SweepTotals(state, _make_zero_info(key, kernel, state))
    if not (isinstance(kernel, Fusable) and kernel.can_fuse_sweeps(state)):
        final = _run_blocked_loop(sweep_count, run_sweep, initial)
        return final.state, final.info

    launch_size = _MAX_SWEEPS_PER_LAUNCH
    if isinstance(sweep_count, int):
        launch_size = min(sweep_count, launch_size)

    def run_launch(launch_index: Array, totals: _SweepTotals) -> _SweepTotals:
        offset = launch_index.astype(jnp.int32) * launch_size
        keys = jax.vmap(derive_key)(offset + jnp.arange(launch_size, dtype=jnp.int32))
        used_count = jnp.minimum(sweep_count - offset, launch_size)
        new_state, info = kernel.run_fused_sweeps(keys, used_count, totals.state)
        return _SweepTotals(new_state, _add_info(totals.info, info))

    launch_count = (sweep_count - 1) // launch_size + 1
    final = lax.fori_loop(0, launch_count, run_launch, initial)
    return final.state, final.info


def _make_zero_info(key: PRNGKeyArray, kernel: Kernel, state: Any) -> PyTree:
    """Zeros with the structure of the kernel's info, and int32 in place of bool."""

    def make_zeros(leaf_type: jax.ShapeDtypeStruct) -> Array:
        # Made from the key, so that under `shard_map` they vary over devices as the key does.
        dtype = jnp.int32 if leaf_type.dtype == bool else leaf_type.dtype
        return jnp.zeros_like(jax.random.key_data(key), dtype, shape=leaf_type.shape)

    info_types = jax.eval_shape(lambda: kernel(key, state)[1])
    return jax.tree.map(make_zeros, info_types)


def _add_info(totals: PyTree, info: PyTree) -> PyTree:
    return jax.tree.map(lambda total, term: total + jnp.asarray(term, total.dtype), totals, info)


def _run_blocked_loop(
    count: int | Int[Array, ""], body: Callable[[Array, Carry], Carry], carry: Carry
) -> Carry:
    """`lax.fori_loop` from 0 to `count`, in blocks of fixed length where that is faster.

    With a traced bound, an accelerator waits for the host in every iteration.
    """
    if isinstance(count, int) or assume_cpu_program.value is not False:
        return lax.fori_loop(0, count, body, carry)

    def run_block(block_index: Array, carry: Carry) -> Carry:
        def run_step(offset: Array, carry: Carry) -> Carry:
            return body(block_index * DEFAULT_INTERVAL + offset, carry)

        return lax.fori_loop(np.int32(0), np.int32(DEFAULT_INTERVAL), run_step, carry)

    block_count = count // DEFAULT_INTERVAL
    carry = lax.fori_loop(np.int32(0), block_count, run_block, carry)
    return lax.fori_loop(block_count * DEFAULT_INTERVAL, count, body, carry)


def _validate_keys(keys: Any, states: Any) -> KeyStack:
    """Return `keys` as typed keys, after checking that there is one for each chain."""
    keys = to_typed_keys("keys", keys, "make them with jax.random.split(key, chains)")
    if isinstance(states, State):
        stack_shape = states.valid.shape
    else:
        stack_shape = jnp.shape(jax.tree.leaves(states)[0])[:1]
    if len(stack_shape) != 1:
        raise ValueError(
            f"states must be a stack with one leading axis, not of shape {stack_shape}."
        )
    if keys.shape != stack_shape:
        raise ValueError(
            f"keys has shape {keys.shape}, but {stack_shape[0]} chains need one key each;"
            f" use jax.random.split(key, {stack_shape[0]})."
        )
    return keys


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _run_stack(
    chains: PyTree, shared: PyTree, sweeps: int, interval: int, sharding: NamedSharding | None
) -> tuple[PyTree, PyTree, PyTree]:
    """The compiled part of `run_chains`: map `_run_chain` over chains and devices."""
    run_chain = functools.partial(_run_chain, sweeps, interval)
    return map_over_shards(jax.vmap(run_chain, (0, None)), sharding)(chains, shared)


def _run_chain(
    sweeps: int, interval: int, chain: PyTree, shared: PyTree
) -> tuple[PyTree, PyTree, PyTree]:
    """`run_chains` for one `chain` of (key, state). `shared` is (kernel, observe, first_sweep)."""
    chain, shared = unify_placement((chain, shared))
    key, state = chain
    kernel, observe, first_sweep = shared
    if first_sweep is None:
        first_sweep = state.sweep_count if isinstance(state, State) else 0
    first_sweep = jnp.asarray(first_sweep, jnp.int32)

    def run_sweeps(state: Any, start: Array, count: int) -> tuple[Any, Any]:
        state, info = advance_chain(key, kernel, state, start, count)
        if isinstance(state, State):
            state = state.replace_unchecked(sweep_count=start + count)
        return state, info

    def record_draw(state: Any, start: Array) -> tuple[Any, Any]:
        state, info = run_sweeps(state, start, interval)
        values = None if observe is None else observe(state)
        if isinstance(state, State):
            values = state.mask_invalid(values)
        return state, (values, info)

    draw_count, unrecorded_count = divmod(sweeps, interval)
    starts = first_sweep + interval * jnp.arange(draw_count, dtype=jnp.int32)
    state, (traces, info) = lax.scan(record_draw, state, starts)
    if unrecorded_count:
        state, _ = run_sweeps(state, first_sweep + draw_count * interval, unrecorded_count)
    return state, traces, info
