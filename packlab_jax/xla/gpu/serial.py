"""Running a kernel one thread after another, on any platform."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, UInt32

from packlab_jax.xla.gpu.threads import WARP_SIZE, GpuKernel, Ref, ThreadIndex, Threads

# Scratch memory starts nonzero, as on a GPU, so that tests detect a read before a write.
_UNINITIALIZED = 85


class SerialThreads(Threads):
    """Threads as iterations of a loop. Tests reverse their order to detect races."""

    def __init__(self, block_index: ThreadIndex, thread_count: int, is_reversed: bool) -> None:
        self.block_index = block_index
        self.thread_count = thread_count
        self._is_reversed = is_reversed

    def run_parallel(self, count: int, body: Callable[[ThreadIndex], None]) -> None:
        _run_loop(count, body, self._is_reversed)

    def store_transposed(self, table: Ref, index: ThreadIndex, bits: UInt32[Array, ""]) -> None:
        lane = index % WARP_SIZE
        words = jax.ds(index - lane, WARP_SIZE)
        lane_mask = jnp.uint32(1) << lane.astype(jnp.uint32)
        is_set = ((bits >> lax.iota(jnp.uint32, WARP_SIZE)) & 1) == 1
        table[words] = jnp.where(is_set, table[words] | lane_mask, table[words] & ~lane_mask)

    def increment_count(self, counts: Ref, index: ThreadIndex) -> None:
        counts[index] += 1


def run_serially(
    kernel: GpuKernel, inputs: Sequence[Array], outputs: Sequence[Array], is_reversed: bool
) -> list[Array]:
    """The updated `outputs`. The first axis of every array runs over chains."""

    def run_chain(arrays: tuple[Sequence[Array], Sequence[Array]]) -> list[Array]:
        input_refs, output_refs = jax.tree.map(jax.new_ref, arrays)

        def run_block(block_index: ThreadIndex) -> None:
            scratch = jax.tree.map(_allocate_scratch, kernel.scratch)
            threads = SerialThreads(block_index, kernel.thread_count, is_reversed)
            kernel.body(threads, input_refs, output_refs, scratch)

        _run_loop(kernel.block_count, run_block, is_reversed)
        return [ref[...] for ref in output_refs]

    return lax.map(run_chain, (inputs, outputs))


def _allocate_scratch(scratch_type: jax.ShapeDtypeStruct) -> Ref:
    return jax.new_ref(jnp.full(scratch_type.shape, _UNINITIALIZED, scratch_type.dtype))


def _run_loop(count: int, body: Callable[[ThreadIndex], None], is_reversed: bool) -> None:
    def run_step(step: ThreadIndex, _: None) -> None:
        body(count - 1 - step if is_reversed else step)

    lax.fori_loop(np.int32(0), np.int32(count), run_step, None)
