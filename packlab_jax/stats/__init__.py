"""Jitted reducers of batched traces, whose last axis is the draws, and the `Status` enum."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from packlab_jax.core.arguments import has_units, to_plain_array
from packlab_jax.stats import reducers
from packlab_jax.stats.status import Status

__all__ = [
    "Status",
    "autocorrelation",
    "block_averages",
    "effective_sample_size",
    "integrated_time",
    "rhat",
]


def _to_float_traces(traces: Any) -> Any:
    """`traces` as floats, without their unit."""
    values = traces.magnitude if has_units(traces) else traces
    is_boolean = getattr(values, "dtype", None) == np.bool
    return to_plain_array("traces", values.astype(float) if is_boolean else values)


def _jit_reducer(reducer: Callable[..., Array], pools_chains: bool = False) -> Callable[..., Array]:
    """Jit a reducer that is invariant under an offset and a scale of the traces.

    NumPy input is normalized on the host first, since float32 might not resolve its fluctuations.
    With `pools_chains`, all chains share one offset and scale.
    """
    jitted_reducer = jax.jit(reducer)

    @functools.wraps(reducer)
    def reduce_traces(traces: Any) -> Array:
        values = _to_float_traces(traces)
        if isinstance(values, np.ndarray) and values.ndim:
            axis = (-2, -1) if pools_chains and values.ndim > 1 else -1
            values = reducers.normalize_traces(values, axis)
        return jitted_reducer(values)

    return reduce_traces


autocorrelation = _jit_reducer(reducers.autocorrelation)
integrated_time = _jit_reducer(reducers.integrated_time)
effective_sample_size = _jit_reducer(reducers.effective_sample_size)
rhat = _jit_reducer(reducers.rhat, pools_chains=True)
_jitted_block_averages = jax.jit(reducers.block_averages, static_argnums=1)


@functools.wraps(reducers.block_averages)
def block_averages(traces: Any, block_size: int) -> Any:
    values = _to_float_traces(traces)
    # NumPy input stays on the host, where it keeps float64 precision.
    reducer = reducers.block_averages if isinstance(values, np.ndarray) else _jitted_block_averages
    means = reducer(values, block_size)
    return means * traces.units if has_units(traces) else means
