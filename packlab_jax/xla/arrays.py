"""Whole-array operations with batching rules that keep them fast on a GPU under `vmap`."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Shaped, UInt32

Tree = TypeVar("Tree")


def take_elements(tables: Tree, index: UInt32[Array, "..."]) -> Tree:
    """`leaf[index]` for each one-dimensional leaf. An index out of range gives any value."""
    return jax.tree.map(lambda table: _gather_jitted(table, index), tables)


@custom_vmap
def _gather_elements(
    table: Shaped[Array, " n"], index: UInt32[Array, "*shape"]
) -> Shaped[Array, "*shape"]:
    dimensions = lax.GatherDimensionNumbers(
        offset_dims=(), collapsed_slice_dims=(0,), start_index_map=(0,)
    )
    return lax.gather(table, index[..., None], dimensions, slice_sizes=(1,), mode="clip")


@_gather_elements.def_vmap
def _gather_batched(
    chain_count: int, is_batched: Sequence[bool], table: Array, index: Array
) -> tuple[Array, bool]:
    """Gather from the concatenated tables of all chains.

    XLA stores the indices and the result of a batched gather, but fuses a flat one.
    """
    is_table_batched, is_index_batched = is_batched
    if not is_index_batched:
        index = lax.broadcast(index, (chain_count,))
    if is_table_batched:
        index += table.shape[1] * lax.broadcasted_iota(jnp.uint32, index.shape, 0)
    return _gather_jitted(table.ravel(), index), True


_gather_jitted = jax.jit(_gather_elements)  # so that its many uses are traced once


def sort_keys(
    keys: UInt32[Array, " n"], key_count: int
) -> tuple[UInt32[Array, " n"], UInt32[Array, " n"]]:
    """A stable sort of `keys`, clipped to below `key_count`, and the original index of each."""

    @custom_vmap
    def sort_chain(keys: Array) -> tuple[Array, Array]:
        indices = lax.iota(jnp.int32, len(keys))  # signed, as XLA's own tie-break is
        sorted_keys, order = lax.sort((keys, indices))
        return sorted_keys, order.view(jnp.uint32)

    @sort_chain.def_vmap
    def sort_batched(chain_count: int, _: Any, keys: Array) -> tuple[Any, tuple[bool, bool]]:
        """Sort all chains as one array: a batched sort gives each only one block of a GPU."""
        chain = lax.broadcasted_iota(jnp.uint32, keys.shape, 0)
        key_offsets = chain * np.uint32(key_count)
        flat_keys, flat_order = sort_keys((keys + key_offsets).ravel(), chain_count * key_count)
        order = flat_order.reshape(keys.shape) - chain * keys.shape[1]
        sorted_keys = flat_keys.reshape(keys.shape) - key_offsets
        return (sorted_keys, order), (True, True)

    # The keys of an invalid state are arbitrary, and must not enter another chain's range.
    return sort_chain(jnp.minimum(keys, np.uint32(key_count - 1)))


def permute_elements(
    values: Shaped[Array, "*rows n"], index: UInt32[Array, " n"]
) -> Shaped[Array, "*rows n"]:
    """The array whose `[..., index[k]]` is `values[..., k]`, for a permutation `index`."""
    targets = jnp.zeros_like(values).at[..., index]
    return targets.set(values, unique_indices=True, mode="promise_in_bounds")


@custom_vmap
def is_true_in_any_chain(flags: Bool[Array, "..."]) -> Bool[Array, ""]:
    """`flags.any()`, and under `vmap` over all chains too.

    Use it as the condition of a loop whose extra iterations change nothing. With a batched
    condition, `vmap` copies the whole carry on each iteration to preserve the finished chains.
    """
    return flags.any()


@is_true_in_any_chain.def_vmap
def _reduce_over_chains(
    chain_count: int, is_batched: Sequence[bool], flags: Array
) -> tuple[Array, bool]:
    return is_true_in_any_chain(flags), False
