"""Converting and validating arguments that may be NumPy or JAX arrays."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from packlab_jax.core.arguments import raise_if_invalid, to_plain_array
from packlab_jax.xla.tracing import is_traced

AnyArray = Any  # a NumPy or JAX array
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def use_highest_precision(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Run `function` with full-precision matrix products.

    By default, accelerators round their operands to TF32 or bfloat16.
    """

    @functools.wraps(function)
    def call_function(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        with jax.default_matmul_precision("highest"):
            return function(*arguments, **options)

    return call_function


def unify_arrays(*arrays: AnyArray) -> list[AnyArray]:
    """Convert all `arrays` to JAX's default float if any is a JAX array, else to NumPy float64."""
    xp = jnp if any(isinstance(array, jax.Array) for array in arrays) else np
    return [xp.asarray(array, float) for array in arrays]


def validate_values(name: str, values: AnyArray, is_valid: AnyArray, requirement: str) -> AnyArray:
    """Return `values`, or raise unless all are valid. Invalid traced values become NaN instead."""
    if is_traced((values, is_valid)):
        return jnp.where(is_valid, values, jnp.nan)
    raise_if_invalid(name, np.asarray(values), ~np.asarray(is_valid), requirement)
    return values


def read_packing_fraction(
    value: Any, minimum: float = 0.0, maximum: float = 1.0, includes_maximum: bool = False
) -> AnyArray:
    """Validate a packing fraction. By default `maximum` is excluded, as pressure diverges there."""
    [eta] = unify_arrays(to_plain_array("packing_fraction", value))
    is_valid = (minimum <= eta) & (eta <= maximum if includes_maximum else eta < maximum)
    upper_bound = f"{maximum:.4g}" if includes_maximum else f"under {maximum:.4g}"
    requirement = f"from {minimum:g} to {upper_bound} for this function"
    return validate_values("packing_fraction", eta, is_valid, requirement)
