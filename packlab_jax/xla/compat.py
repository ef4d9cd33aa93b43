"""Everything that depends on JAX's version, or that JAX marks as experimental or private.

Each such import is inside a function, so that its removal from JAX breaks only what needs it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, UInt32

Result = TypeVar("Result")

IS_JAX_0_12_OR_LATER = jax.__version_info__ >= (0, 12)


def compile_as_cpu_routine(function: Callable[..., Result]) -> Callable[..., Result]:
    """Make XLA compile `function`, with its loops, to one CPU routine.

    Without these attributes, JAX 0.10 dispatches each operation of a loop separately. On several
    cores, JAX 0.12 ignores them in the case that `add_data_dependency` describes.
    """

    def use_every_argument(*arguments: Any) -> tuple[Result, Any]:
        # XLA aborts on a tagged call that leaves an argument unused.
        return function(*arguments), jax.tree.map(lambda leaf: leaf.ravel()[:1], arguments)

    def call_with_tag(*arguments: Any) -> Result:
        if IS_JAX_0_12_OR_LATER:
            from jax.experimental.xla_metadata import xla_metadata_call
        else:
            from jax.experimental.scheduling_groups import xla_metadata_call

        call = xla_metadata_call(use_every_argument, xla_cpu_small_call="true", inlineable="false")
        result, _ = call(*arguments)
        return result

    return call_with_tag


def prevent_cpu_fusion(value: Array) -> Array:
    """The identity on booleans and 32-bit values, across which XLA's CPU backend does not fuse."""
    if IS_JAX_0_12_OR_LATER:
        return lax.optimization_barrier(value)
    # JAX 0.10 drops barriers before it fuses, but never duplicates a reduction. This one computes
    # `0 | bits`, which LLVM then removes.
    is_boolean = value.dtype == bool
    bits = value.astype(jnp.uint32) if is_boolean else value.view(jnp.uint32)
    zero_and_bits = bits[None] * lax.broadcasted_iota(jnp.uint32, (2, *bits.shape), 0)
    bits = lax.reduce(zero_and_bits, np.uint32(0), lax.bitwise_or, (0,))
    return bits.astype(bool) if is_boolean else bits.view(value.dtype)


def compute_high_word(a: UInt32[Array, "..."], b: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """The upper 32 bits of the 64-bit product of `a` and `b`."""
    if IS_JAX_0_12_OR_LATER:
        return lax.mulhi(*jnp.broadcast_arrays(a, b))
    # JAX 0.10 cannot compile `mulhi` for several devices, so multiply 16-bit halves.
    a_high = a >> 16
    a_low = a & 0xFFFF
    b_high = b >> 16
    b_low = b & 0xFFFF
    middle = a_high * b_low + ((a_low * b_low) >> 16)
    return a_high * b_high + (middle >> 16) + ((a_low * b_high + (middle & 0xFFFF)) >> 16)


def gather_from_processes(array: np.ndarray) -> Any:
    """The `array` of every process of a `jax.distributed` job, stacked along a new first axis."""
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(array)


def is_backend_initialized() -> bool:
    """Whether JAX has started its runtime and threads. JAX has no public query for this."""
    from jax._src.xla_bridge import backends_are_initialized

    return backends_are_initialized()


class PallasModules(NamedTuple):
    """The modules with which `gpu/cuda.py` lowers a kernel."""

    pallas: Any
    pallas_gpu: Any
    mosaic_gpu: Any
    mlir_ir: Any
    llvm_dialect: Any


def import_pallas() -> PallasModules:
    """Import Pallas and Mosaic GPU, which only a program that is lowered for CUDA needs."""
    from jax.experimental import pallas
    from jax.experimental.mosaic import gpu as mosaic_gpu
    from jax.experimental.pallas import mosaic_gpu as pallas_gpu
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import llvm

    return PallasModules(pallas, pallas_gpu, mosaic_gpu, ir, llvm)
