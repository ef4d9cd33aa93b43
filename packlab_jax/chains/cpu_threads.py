"""Mapping a function over a stack of chains on all cores of a CPU, outside any transformation.

Each thread takes its chains one at a time from start to end. That is also faster on one core than
`vmap`, which goes through all chains in every sweep.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jaxtyping import Array, PyTree

from packlab_jax.core.cpu_count import count_workers
from packlab_jax.xla import platforms
from packlab_jax.xla.arithmetic import ceil_divide
from packlab_jax.xla.tables import make_zeros, set_row
from packlab_jax.xla.tracing import is_inside_transformation

_MIN_MOVES_PER_GROUP = 50_000  # less work does not repay a call from another thread
_GROUPS_PER_WORKER = 8  # so that a faster core takes more of them


def can_map_on_threads(arguments: PyTree) -> bool:
    """Whether a call with `arguments` would run now, as the CPU's program on the default device."""
    if is_inside_transformation() or jax.config.values["jax_disable_jit"]:
        return False
    if platforms.assume_cpu_program.value is False or not jax.sharding.get_abstract_mesh().empty:
        return False
    device = platforms.get_pinned_device() or jax.local_devices()[0]
    arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array)]
    shardings = {array.sharding for array in arrays}
    return platforms.uses_cpu_program(device) and all(
        each.device_set == {device} and not isinstance(each, NamedSharding) for each in shardings
    )


def map_on_threads(
    function: Callable[..., PyTree],
    chains: PyTree,
    shared: PyTree,
    settings: tuple[int, ...],
    move_count: int,
) -> PyTree:
    """Return `function(*settings, chain, shared)` for each of `chains`, stacked.

    `function` and `settings` select the compiled program. `move_count` is the work of all chains.
    """
    chain_count = len(jax.tree.leaves(chains)[0])
    worker_count = count_workers()
    max_groups = _GROUPS_PER_WORKER * worker_count if worker_count > 1 else 1
    group_count = int(np.clip(move_count // _MIN_MOVES_PER_GROUP, 1, max_groups))
    group_size = ceil_divide(chain_count, group_count)
    edges = np.array([*range(0, chain_count, group_size), chain_count], np.int32)
    arguments = function, settings, group_size, chains, shared, *edges[:2]
    with platforms.assume_cpu_program(True):
        if group_size == chain_count:
            return _map_group(*arguments)
        traced = _map_group.trace(*arguments)  # on this thread, since JAX's settings are local
        program = _compile_program(_TracedProgram(traced.jaxpr, traced))
    is_x64 = platforms.is_x64_enabled()

    def run_group(bounds: tuple[np.int32, np.int32]) -> PyTree:
        # Calls from one thread run in turn, so each thread must stay occupied until its call ends.
        with jax.enable_x64(is_x64):
            return jax.block_until_ready(program(chains, shared, *bounds))

    pool = futures.ThreadPoolExecutor(worker_count)
    try:
        groups = list(pool.map(run_group, itertools.pairwise(edges)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # so that Ctrl-C raises immediately
    return jax.device_put(jax.tree.map(functools.partial(_concatenate_rows, chain_count), *groups))


@dataclasses.dataclass(frozen=True)
class _TracedProgram:
    """A cache key. `jit` returns the same jaxpr for the same argument types and settings."""

    jaxpr: Any
    traced: jax.stages.Traced = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=32)  # the first call of each `Compiled` object is slow
def _compile_program(program: _TracedProgram) -> jax.stages.Compiled:
    return program.traced.lower().compile()


@jax.jit(static_argnums=(0, 1, 2))
def _map_group(
    function: Callable[..., PyTree],
    settings: tuple[int, ...],
    group_size: int,
    chains: PyTree,
    shared: PyTree,
    start: Array,
    stop: Array,
) -> PyTree:
    """The results of the chains from `start` to `stop`, padded with zeros to `group_size`."""

    @jax.jit
    def compute_result(index: Array) -> PyTree:
        return function(*settings, jax.tree.map(lambda leaf: leaf[index], chains), shared)

    def store_result(index: Array, results: PyTree) -> PyTree:
        return set_row(results, index - start, compute_result(index))

    zeros = make_zeros(compute_result.eval_shape(start), group_size)
    return lax.fori_loop(start, stop, store_result, zeros)


def _concatenate_rows(row_count: int, *arrays: Array) -> Any:
    """The first `row_count` rows of `arrays`. NumPy compiles nothing, but has no random keys."""
    is_key = jnp.issubdtype(arrays[0].dtype, jax.dtypes.prng_key)
    return (jnp if is_key else np).concatenate(arrays)[:row_count]
