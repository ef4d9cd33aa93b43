"""Identity functions that raise where autodiff would give a wrong derivative."""

import functools
from typing import Any

import jax

from packlab_jax.xla.arrays import Tree
from packlab_jax.xla.tracing import is_traced


def forbid_derivative(values: Tree, reason: str) -> Tree:
    """Return `values`, or raise `TypeError(reason)` if they are being differentiated."""
    return _guard_values(values, reason) if is_traced(values) else values


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _guard_values(values: Any, reason: str) -> Any:
    return values


@_guard_values.defjvp
def _raise_derivative_error(reason: str, primals: Any, tangents: Any) -> Any:
    raise TypeError(reason)


@jax.custom_jvp
def forbid_second_derivative(values: Any) -> Any:
    """Return `values`, or raise `TypeError` if they are being differentiated twice."""
    return values


@forbid_second_derivative.defjvp
def _forward_first_derivative(primals: Any, tangents: Any) -> Any:
    reason = (
        "expectation has only first derivatives; for a second, take finite differences of them."
    )
    [values] = primals
    [tangent] = tangents
    return _guard_values(values, reason), tangent
