"""Calling a kernel from traced code, under `jit`, `vmap` and `shard_map`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, use_abstract_mesh
from jaxtyping import Array, PyTree

from packlab_jax.xla.gpu.selection import KernelOptions, get_options
from packlab_jax.xla.gpu.serial import run_serially
from packlab_jax.xla.gpu.threads import GpuKernel, Ref, Threads, is_ref, split_into_scalars
from packlab_jax.xla.sharding import unify_placement


def launch_kernel(kernel: GpuKernel, inputs: PyTree, outputs: PyTree) -> PyTree:
    """Run `kernel` for one chain, and return `outputs` as it has updated them in place.

    The body gets a ref for each array. Scalar inputs, which must have 32 bits, arrive as values,
    a node whose `is_split_into_scalars` is true as scalars, and any leaf without a dtype
    unchanged. The body must not close over a tracer.
    """

    def should_split(node: Any) -> bool:
        return getattr(node, "is_split_into_scalars", False)

    inputs = jax.tree.map(
        lambda node: split_into_scalars(node) if should_split(node) else node,
        inputs,
        is_leaf=should_split,
    )
    leaves, input_structure = jax.tree.flatten(inputs)
    # These three dictionaries partition the leaves, by their indices.
    arrays = {k: leaf for k, leaf in enumerate(leaves) if is_ref(leaf)}
    constants = {k: leaf for k, leaf in enumerate(leaves) if not hasattr(leaf, "dtype")}
    scalars = {k: leaf for k, leaf in enumerate(leaves) if k not in arrays | constants}
    array_keys = list(arrays)  # `run_flat` outlives this trace, so it must hold no tracer
    scalar_types = {k: value.dtype for k, value in scalars.items()}
    output_arrays, output_structure = jax.tree.flatten(outputs)

    def run_flat(threads: Threads, refs: list[Ref], output_refs: list[Ref], scratch: Any) -> None:
        scalar_ref, *array_refs = refs
        values = constants | dict(zip(array_keys, array_refs, strict=True))
        for slot, (k, dtype) in enumerate(scalar_types.items()):
            values[k] = _reinterpret_bits(scalar_ref[slot], dtype)
        arguments = jax.tree.unflatten(input_structure, [values[k] for k in sorted(values)])
        kernel.body(threads, arguments, jax.tree.unflatten(output_structure, output_refs), scratch)

    # One operand for all scalars, because XLA would launch a kernel for each.
    packed = jnp.stack([lax.bitcast_convert_type(value, jnp.uint32) for value in scalars.values()])
    call = _make_batched_call(dataclasses.replace(kernel, body=run_flat))
    operands = unify_placement(lax.stop_gradient(([packed, *arrays.values()], output_arrays)))
    return jax.tree.unflatten(output_structure, call(*operands))


def _reinterpret_bits(bits: Array, dtype: Any) -> Array:
    """The value of `dtype` that has these uint32 `bits`."""
    # Pallas ignores a bitcast that only changes the sign.
    return bits.view(dtype) if dtype == jnp.float32 else bits.astype(dtype)


def _make_batched_call(kernel: GpuKernel) -> Callable[[list[Array], list[Array]], list[Array]]:
    """Each `vmap` adds a leading axis to all operands, and the lowering merges those axes."""
    options = get_options()

    @custom_vmap
    def call_kernel(inputs: list[Array], outputs: list[Array]) -> list[Array]:
        return _launch_p.bind(
            *inputs, *outputs, kernel=kernel, input_count=len(inputs), options=options
        )

    @call_kernel.def_vmap
    def call_batched(size: int, is_batched: Any, *operands: Any) -> tuple[list[Array], list[bool]]:
        def add_axis(has_axis: bool, array: Array) -> Array:
            return array if has_axis else lax.broadcast(array, (size,))

        results = call_kernel(*unify_placement(jax.tree.map(add_axis, tuple(is_batched), operands)))
        return results, [True] * len(results)

    return call_kernel


def _lower_launch(
    context: Any,
    *operands: Any,
    is_cuda: bool,
    kernel: GpuKernel,
    input_count: int,
    options: KernelOptions,
) -> Sequence[Any]:
    """The lowering rule. All batch axes of the operands become one axis of chains."""

    def run_merged(*arrays: Array) -> list[Array]:
        batch_rank = arrays[0].ndim - 1  # the first operand is the vector of scalars
        merged = [array.reshape(-1, *array.shape[batch_rank:]) for array in arrays]
        inputs = merged[:input_count]
        outputs = merged[input_count:]
        if is_cuda:
            from packlab_jax.xla.gpu.cuda import run_on_cuda

            results = run_on_cuda(kernel, inputs, outputs, options.shared_bytes)
        else:
            results = run_serially(kernel, inputs, outputs, options.is_reversed)
        shapes = [array.shape for array in arrays[input_count:]]
        return [result.reshape(shape) for result, shape in zip(results, shapes, strict=True)]

    def strip_placement(avals: Sequence[Any]) -> list[Any]:
        return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]

    if not math.prod(context.avals_in[0].shape):  # an empty batch
        return operands[input_count:]
    context = context.replace(
        avals_in=strip_placement(context.avals_in), avals_out=strip_placement(context.avals_out)
    )
    with jax.enable_x64(False), use_abstract_mesh(AbstractMesh((), ())):
        return mlir.lower_fun(run_merged, multiple_results=True)(context, *operands)


def _launch_eagerly(*arrays: Array, **parameters: Any) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_launch_p.bind, **parameters))(*arrays)


# A primitive, so that the body is traced only at lowering, for one platform and free of any mesh.
_launch_p = Primitive("packlab_launch")
_launch_p.multiple_results = True
_launch_p.def_abstract_eval(lambda *avals, input_count, **_: avals[input_count:])
_launch_p.def_impl(_launch_eagerly)
mlir.register_lowering(_launch_p, functools.partial(_lower_launch, is_cuda=False))
mlir.register_lowering(_launch_p, functools.partial(_lower_launch, is_cuda=True), platform="cuda")
