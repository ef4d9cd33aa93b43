"""Choosing between a function's two programs: scalar loops for a CPU, whole arrays elsewhere."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap

from packlab_jax.xla.forking import check_not_forked
from packlab_jax.xla.scalar_loops import Result, map_chains_sequentially
from packlab_jax.xla.sharding import unify_placement

CPU_PLATFORM = "cpu"  # tests change it, to run the accelerator's program on a CPU

# `with assume_cpu_program(flag)` traces only that one program, which halves the time to trace.
assume_cpu_program = jax.make_user_context(None)


def dispatch_by_platform(
    function: Callable[..., Result], is_cpu_program: bool | None = None
) -> Callable[..., Result]:
    """Wrap `function(*arguments, is_cpu_program=...)`, so that the flag is true on a CPU.

    Unless given, the flag is chosen at lowering, so it follows the data's device and `jax.export`.
    `function` must take every traced value as an argument, and is not differentiated.
    """
    cpu_program = map_chains_sequentially(functools.partial(function, is_cpu_program=True))
    accelerator_program = functools.partial(function, is_cpu_program=False)
    return select_by_platform(cpu_program, accelerator_program, is_cpu_program)


def map_sequentially_on_cpu(function: Callable[..., Result]) -> Callable[..., Result]:
    """Wrap a function of whole arrays, so that `vmap` maps it over one chain at a time on a CPU.

    The arrays of all chains together would not fit the CPU's cache.
    """
    return select_by_platform(sequential_vmap(function), function)


def select_by_platform(
    cpu_program: Callable[..., Result],
    accelerator_program: Callable[..., Result],
    is_cpu_program: bool | None = None,
) -> Callable[..., Result]:
    """`dispatch_by_platform` for two separate functions, which keep their own batching rules."""

    def call_program(*arguments: Any) -> Result:
        arguments = unify_placement(lax.stop_gradient(arguments))
        is_cpu = assume_cpu_program.value if is_cpu_program is None else is_cpu_program
        if is_cpu is None:
            return lax.platform_dependent(*arguments, cpu=cpu_program, default=accelerator_program)
        return cpu_program(*arguments) if is_cpu else accelerator_program(*arguments)

    return call_program


def uses_cpu_program(device: Any) -> bool:
    """Whether `device` runs the scalar loops rather than the accelerator's program."""
    return device.platform == CPU_PLATFORM


def get_default_device() -> Any:
    """The device on which JAX puts a NumPy array, also during a trace."""
    check_not_forked()
    with jax.core.eval_context():
        return jax.device_put(np.zeros(0, np.int32)).device


def get_pinned_device() -> Any:
    """The device of `jax.default_device`, or None outside that context."""
    config: Any = jax.config  # JAX 0.10 does not declare its settings to type checkers
    return None if config.jax_default_device is None else get_default_device()


def is_x64_enabled() -> bool:
    """Whether JAX's default types have 64 bits on this thread."""
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64
