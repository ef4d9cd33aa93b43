"""Running a kernel on an NVIDIA GPU, through Pallas Mosaic GPU.

Under lane semantics Pallas keeps each scalar in a per-thread register, so scalar code that starts
from the thread index is SIMT code. JAX does not promise this, which is why `selection` verifies it.
Importing this module imports Pallas, so `launch` does that only to lower a program for CUDA.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, UInt32

from packlab_jax.xla.arithmetic import ceil_divide, ptx_emitter
from packlab_jax.xla.compat import import_pallas
from packlab_jax.xla.gpu.sizing import choose_group_count
from packlab_jax.xla.gpu.threads import (
    WARP_SIZE,
    WARPGROUP_SIZE,
    GpuKernel,
    Ref,
    ThreadIndex,
    Threads,
    run_if,
)

pl, plgpu, mgpu, ir, llvm = import_pallas()

_SCALAR_LAYOUT = plgpu.Layout.WG_SPLAT(())


class CudaThreads(Threads):
    """One thread's view of its block. Several blocks may share a CUDA block, as *groups*."""

    def __init__(
        self, block_index: ThreadIndex, thread_count: int, index: ThreadIndex, group: ThreadIndex
    ) -> None:
        self.block_index = block_index
        self.thread_count = thread_count
        self._index = index
        self._group = group

    def run_parallel(self, count: int, body: Callable[[ThreadIndex], None]) -> None:
        def run_step(index: ThreadIndex) -> ThreadIndex:
            # Hide the index, or LLVM keeps a pointer into each array, and registers spill.
            body(_emit_ptx("mov.u32 $0, $1;", index, is_volatile=True))
            return index + self.thread_count

        if count == self.thread_count:
            body(self._index)
        elif count < self.thread_count:
            run_if(self._index < count, lambda: body(self._index))
        else:
            lax.while_loop(lambda index: index < count, run_step, self._index)
        # Each group has its own barrier, after Mosaic's barrier 0.
        barrier = f"barrier.sync $1, {self.thread_count};"
        if self.thread_count == WARP_SIZE:
            barrier = "bar.warp.sync 0xffffffff;"
        _emit_ptx(f"{barrier} mov.u32 $0, $1;", self._group + 1, is_volatile=True)

    def store_transposed(self, table: Ref, index: ThreadIndex, bits: UInt32[Array, ""]) -> None:
        def exchange_lanes(value: Array, distance: int) -> Array:
            shuffle = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, 0xffffffff;"
            return _emit_ptx(shuffle, value, is_volatile=True)

        def rotate_left(value: Array, shift: Array) -> Array:
            return _emit_ptx("shf.l.wrap.b32 $0, $1, $1, $2;", value, shift)

        table[index] = transpose_bits(bits, index, exchange_lanes, rotate_left)

    def increment_count(self, counts: Ref, index: ThreadIndex) -> None:
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
        def emit_atomic_add(_: Any, element: Any) -> None:
            one = mgpu.c(1, ir.IntegerType.get_signless(32))
            pointer = mgpu.utils.memref_ptr(element)
            relaxed = llvm.AtomicOrdering.monotonic  # the default ordering would add fences
            llvm.atomicrmw(llvm.AtomicBinOp.add, pointer, one, relaxed, syncscope="block")

        emit_atomic_add(counts.at[index])


def transpose_bits(
    bits: Array,
    lane: Array,
    exchange_lanes: Callable[[Array, int], Array],
    rotate_left: Callable[[Array, Array], Array],
) -> Array:
    """Transpose the 32 × 32 bit matrix that has one row in each lane of a warp.

    `exchange_lanes(value, distance)` gives the value of lane `lane ^ distance`. Each stage swaps
    the off-diagonal blocks of that size.
    """
    for distance in 16, 8, 4, 2, 1:
        low_columns = np.uint32(0xFFFFFFFF // (2**distance + 1))
        is_upper = (lane & distance) == 0
        keep_mask = jnp.where(is_upper, low_columns, ~low_columns)
        shift = jnp.where(is_upper, np.uint32(distance), np.uint32(WARP_SIZE - distance))
        bits = (bits & keep_mask) | (
            rotate_left(exchange_lanes(bits, distance), shift) & ~keep_mask
        )
    return bits


def run_on_cuda(
    kernel: GpuKernel, inputs: Sequence[Array], outputs: Sequence[Array], shared_bytes: int
) -> list[Array]:
    """The updated `outputs`. The first axis of every array runs over chains."""
    total_count = len(outputs[0]) * kernel.block_count
    group_count = choose_group_count(kernel, total_count, shared_bytes)
    scratch_types, scratch_structure = jax.tree.flatten(kernel.scratch)
    input_refs = [jax.new_ref(array) for array in inputs]
    output_refs = [jax.new_ref(array) for array in outputs]

    def run_block(*scratch_refs: Ref) -> None:
        index = _emit_ptx("mov.u32 $0, %tid.x;", jnp.int32(0))
        group = lax.div(index, kernel.thread_count) if group_count > 1 else jnp.int32(0)
        flat_index = lax.axis_index("block") * group_count + group

        def run_group() -> None:
            chain = lax.div(flat_index, kernel.block_count)
            block_index = lax.rem(flat_index, kernel.block_count)
            local_index = index - group * kernel.thread_count
            kernel.body(
                CudaThreads(block_index, kernel.thread_count, local_index, group),
                [ref.at[chain] for ref in input_refs],
                [ref.at[chain] for ref in output_refs],
                jax.tree.unflatten(scratch_structure, [ref.at[group] for ref in scratch_refs]),
            )

        with ptx_emitter(_emit_ptx):
            if total_count % group_count:
                run_if(flat_index < total_count, run_group)
            else:
                run_group()

    def allocate_and_run() -> None:
        shared = [plgpu.SMEM((group_count, *each.shape), each.dtype) for each in scratch_types]
        pl.run_scoped(run_block, *shared, collective_axes="warpgroup")

    cuda_block_count = ceil_divide(total_count, group_count)
    _launch_blocks(
        allocate_and_run, cuda_block_count, kernel.thread_count * group_count, kernel.name
    )
    return [jax.freeze(ref) for ref in output_refs]


def _launch_blocks(body: Callable[[], None], block_count: int, block_size: int, name: str) -> None:
    """Run `body` in `block_count` CUDA blocks of `block_size` threads."""
    mesh = plgpu.Mesh(
        grid=(block_count,),
        grid_names=("block",),
        num_threads=block_size // WARPGROUP_SIZE,
        thread_name="warpgroup",
    )
    options = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        unsafe_no_auto_barriers=True,  # they would deadlock in divergent code
        reduction_scratch_bytes=0,
    )
    pl.kernel(body, out_type=(), mesh=mesh, compiler_params=options, name=name)()


def _emit_ptx(assembly: str, *operands: Array, is_volatile: bool = False) -> Array:
    """Inline PTX on 32-bit scalars, whose result `$0` has the type of the first operand."""
    dtype = operands[0].dtype
    registers = ["f" if value.dtype == np.float32 else "r" for value in (operands[0], *operands)]
    constraints = "=" + ",".join(registers) + (",~{memory}" if is_volatile else "")

    @plgpu.inline_mgpu(
        arg_types=(_SCALAR_LAYOUT,) * len(operands),
        return_type=plgpu.ShapeDtypeStruct((), dtype, _SCALAR_LAYOUT),
    )
    def emit_assembly(_: Any, *fragments: Any) -> Any:
        values = [fragment.registers.item() for fragment in fragments]
        result: Any = llvm.inline_asm(
            values[0].type, values, assembly, constraints, has_side_effects=is_volatile
        )
        return mgpu.FragmentedArray.splat(result, (), is_signed=fragments[0].is_signed)

    return emit_assembly(*operands)
