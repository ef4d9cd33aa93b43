"""The interface between a kernel body and the threads that run it."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Int32, PyTree, UInt32

WARP_SIZE = 32
WARPGROUP_SIZE = 128  # Pallas launches blocks of whole warpgroups

Ref = Any  # a mutable array in shared or global memory
ThreadIndex = Int32[Array, ""]


class Threads(abc.ABC):
    """One block of threads, with its own scratch memory, that works on one chain."""

    block_index: ThreadIndex  # among the blocks of this chain
    thread_count: int

    @abc.abstractmethod
    def run_parallel(self, count: int, body: Callable[[ThreadIndex], None]) -> None:
        """Call `body(index)` for each index below `count` in any order, then synchronize."""

    @abc.abstractmethod
    def store_transposed(self, table: Ref, index: ThreadIndex, bits: UInt32[Array, ""]) -> None:
        """Store bit k of `bits` as bit `index % 32` of `table[index // 32 * 32 + k]`.

        Call it unconditionally, in a `run_parallel` whose count is a multiple of 32.
        """

    @abc.abstractmethod
    def increment_count(self, counts: Ref, index: ThreadIndex) -> None:
        """Add 1 to `counts[index]` atomically."""

    def run_partitioned(self, count: int, body: Callable[[ThreadIndex], None]) -> None:
        """Call `body` for this block's part of `range(count)`: one index for each thread."""

        def run_if_in_range(offset: ThreadIndex) -> None:
            index = self.block_index * self.thread_count + offset
            run_if(index < count, lambda: body(index))

        self.run_parallel(self.thread_count, run_if_in_range)


@dataclasses.dataclass(frozen=True, eq=False)
class GpuKernel:
    """`body(threads, inputs, outputs, scratch)` runs once in each block of each chain."""

    name: str  # in profiles
    body: Callable[[Threads, PyTree, PyTree, PyTree], None]
    thread_count: int  # in a block: one warp, or a multiple of the warpgroup size
    scratch: PyTree = ()  # `jax.ShapeDtypeStruct`s of uninitialized shared memory
    block_count: int = 1  # for each chain
    is_register_limited: bool = False  # to 64 for each thread, if that spills none


def run_if(condition: Array, body: Callable[[], None]) -> None:
    """Call `body`, which writes to refs, if the traced `condition` is true."""
    jax.lax.cond(condition, body, lambda: None)


def store_element(ref: Ref, index: ThreadIndex, value: Any) -> None:
    """The inverse of `load_element` for one ref, with a conversion to its type."""
    if len(ref.shape) == 1:
        ref[index] = value.astype(ref.dtype)
        return
    for row, element in zip(get_rows(ref), value, strict=True):
        store_element(row, index, element)


def is_ref(value: Any) -> bool:
    """Whether a kernel holds `value` in memory, as it does every array that is not a scalar."""
    return hasattr(value, "shape") and value.shape != ()


def load_element(refs: PyTree, index: ThreadIndex) -> PyTree:
    """`ref[..., index]` for each leaf, as a list if it has rows. A scalar serves all indices."""

    def load_leaf(leaf: Any) -> Any:
        if not is_ref(leaf):
            return leaf
        return leaf[index] if len(leaf.shape) == 1 else [row[index] for row in get_rows(leaf)]

    return jax.tree.map(load_leaf, refs)


def get_rows(ref: Ref) -> list[Ref]:
    """A view of each row of `ref`."""
    return [ref.at[row] for row in range(ref.shape[0])]


def split_into_scalars(tree: PyTree) -> PyTree:
    """Replace each short vector by a list of scalars, which a kernel keeps in registers."""
    return jax.tree.map(lambda leaf: list(leaf) if is_ref(leaf) else leaf, tree)
