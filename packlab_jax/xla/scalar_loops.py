"""Loops over scalars and short windows that XLA compiles to plain machine loops on a CPU.

A loop that is written differently still gives the right result, but may be 20 times slower.
`tests/xla/test_compiled_programs.py` checks the compiled programs.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Shaped, UInt32

from packlab_jax.xla.compat import compile_as_cpu_routine, prevent_cpu_fusion

Carry = TypeVar("Carry")
Result = TypeVar("Result")
Index = UInt32[Array, ""]  # unsigned, so that a bounds check is one comparison


def map_chains_sequentially(function: Callable[..., Result]) -> Callable[..., Result]:
    """Compile `function` as one CPU routine, which `vmap` calls for one chain at a time.

    A plain `vmap` turns every slice into a gather and is about ten times slower.
    `function` must take every traced value as an argument, and is not differentiated.
    """
    routine = compile_as_cpu_routine(function)
    return lambda *arguments: sequential_vmap(routine)(*lax.stop_gradient(arguments))


@jax.named_scope("scalar_loop")  # by which tests recognize these loops in a program
def run_scalar_loop(count: int, body: Callable[[Index, Carry], Carry], carry: Carry) -> Carry:
    """`lax.fori_loop` over `range(count)`, with an unsigned index."""
    return lax.fori_loop(0, count, lambda i, carry: body(i.astype(jnp.uint32), carry), carry)


def add_data_dependency(
    dependency: UInt32[Array, ""], index: UInt32[Array, "*shape"]
) -> UInt32[Array, "*shape"]:
    """`index`, plus a zero that XLA must compute from `dependency` and that LLVM then removes.

    On several cores, if two operations on large arrays in a loop are independent, JAX 0.12 runs the
    loop on its thread pool, which is up to 100 times slower. And XLA copies a table unless its
    update depends on every earlier read. This makes the user of `index` follow the other operation.
    """
    return index + ((dependency & 1) >> 1)


def materialize_tree(tree: Result) -> Result:
    """`materialize_value` for each leaf of `tree`. It is harmless on any other platform."""
    return jax.tree.map(prevent_cpu_fusion, tree)


def materialize_value(value: Array, is_cpu_program: bool) -> Array:
    """`value`, computed once. XLA would repeat the work, and any read of a table, at each use."""
    return prevent_cpu_fusion(value) if is_cpu_program else value


def read_window(
    array: Shaped[Array, "*rows n"], start: Index, width: int
) -> Shaped[Array, "*rows width"]:
    """`array[..., start : start + width]`, with `start` clipped so that the window fits."""
    start_indices: list[Any] = [np.uint32(0)] * (array.ndim - 1)
    shape = (*array.shape[:-1], width)
    return lax.dynamic_slice(array, [*start_indices, start], shape, allow_negative_indices=False)


def read_windows_sequentially(
    reads: Iterable[tuple[UInt32[Array, "..."], Index, int]],
) -> list[Array]:
    """A copy of `read_window(array, start, width)` for each read, with no two independent.

    `add_data_dependency` explains why each read must depend on the one before.
    """
    copies: list[Array] = []
    for array, start, width in reads:
        if copies:
            start = add_data_dependency(copies[-1].ravel()[0], start)
        copies.append(lax.optimization_barrier(read_window(array, start, width)))
    return copies


def get_element(array: Shaped[Array, "*rows n"], index: Index) -> Shaped[Array, "*rows"]:
    """`array[..., index]`, as a slice rather than a gather."""
    return read_window(array, index, 1)[..., 0]


def set_element(
    array: Shaped[Array, "*rows n"], index: Index, value: Shaped[Array, "..."], first_row: int = 0
) -> Shaped[Array, "*rows n"]:
    """`array.at[..., index].set(value)`, for as many rows from `first_row` as `value` has."""
    # One update for each row, because JAX 0.10 would not unroll the loop over rows.
    for row in np.ndindex(value.shape):
        start_indices: list[Any] = [*(np.uint32(first_row + k) for k in row), index]
        update = value[row].reshape((1,) * array.ndim)
        array = lax.dynamic_update_slice(array, update, start_indices, allow_negative_indices=False)
    return array
