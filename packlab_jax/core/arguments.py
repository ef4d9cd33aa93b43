"""Argument checks whose messages name the argument, its value and the requirement."""

import functools
import numbers
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from packlab_jax.core.boundary import Periodic
from packlab_jax.xla.tracing import is_traced


def has_units(value: Any) -> bool:
    """Whether this is a pint quantity, of any registry, without importing pint."""
    return hasattr(value, "units") and hasattr(value, "magnitude")


def to_plain_array(name: str, value: Any) -> Any:
    """Real numbers as a float array: a JAX array if any came from JAX, else NumPy.

    A dimensionless quantity, such as a percentage, is converted; any other quantity raises.
    `name` is the name of the argument in error messages, here and in every function below.
    """
    if any(map(has_units, jax.tree.leaves(value))):
        value = jax.tree.map(functools.partial(_convert_dimensionless, name), value)
    leaves = jax.tree.leaves(value)
    xp = jnp if any(isinstance(leaf, jax.Array) for leaf in leaves) else np
    try:
        array = xp.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{name} must hold real numbers, not {value!r:.60}.")
    return array if array.dtype in (np.float32, np.float64) else array.astype(float)


def _convert_dimensionless(name: str, value: Any) -> Any:
    if not has_units(value):
        return value
    if not value.dimensionless:
        raise TypeError(
            f"{name} has units of {value.units}, but takes plain numbers; if it is a length,"
            " convert it to the unit of the other lengths with `.m_as(unit)`."
        )
    return value.m_as("dimensionless")


def raise_if_invalid(
    name: str, values: np.ndarray, is_invalid: np.ndarray, requirement: str
) -> None:
    """Raise `ValueError` for the first element of `values` where `is_invalid` is true.

    `requirement` completes the sentence "it must be ...".
    """
    if not is_invalid.any():
        return
    index = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
    subscript = f"[{', '.join(map(str, index))}]" if index else ""
    value = np.broadcast_to(values, is_invalid.shape)[index]
    raise ValueError(f"{name}{subscript} is {value}; it must be {requirement}.")


def check_finite(name: str, values: Any) -> None:
    """Raise unless all `values` are finite."""
    values = np.asarray(values)
    raise_if_invalid(name, values, ~np.isfinite(values), "finite")


def check_positive(name: str, values: Any) -> None:
    """Raise unless all `values` are finite and above zero."""
    values = np.asarray(values)
    raise_if_invalid(name, values, ~(np.isfinite(values) & (values > 0)), "finite and above zero")


def _read_scalar(name: str, value: Any) -> Any:
    number = to_plain_array(name, value)
    if number.ndim:
        raise ValueError(f"{name} has shape {number.shape}; it must be one number.")
    return number


def check_number(name: str, value: Any) -> float:
    """`value` as a float. It must be one finite, concrete number."""
    number = _read_scalar(name, value)
    check_finite(name, number)
    return float(number)


def read_positive_number(name: str, value: Any) -> Any:
    """`value` as a scalar array. Unless it is traced, it must be finite and above zero."""
    number = _read_scalar(name, value)
    if not is_traced(number):
        check_positive(name, number)
    return number


def check_weights(name: str, weights: Any) -> np.ndarray:
    """`weights` as a new float64 vector. None may be negative, and one must be above zero."""
    values = np.array(to_plain_array(name, weights), float)
    if values.ndim != 1:
        raise ValueError(f"{name} has shape {values.shape}; it must be a list of numbers.")
    raise_if_invalid(name, values, ~(np.isfinite(values) & (values >= 0)), "finite and 0 or more")
    if not values.any():
        raise ValueError(f"{name} is {values}; at least one must be above zero.")
    return values


def to_typed_keys(name: str, keys: Any, hint: str) -> Any:
    """Typed keys from typed keys or from `jax.random.PRNGKey` data. `hint` ends the error."""
    if jnp.issubdtype(getattr(keys, "dtype", object), jax.dtypes.prng_key):
        return keys
    try:
        return jax.random.wrap_key_data(keys)
    except (TypeError, AttributeError):
        raise TypeError(f"{name} is {keys!r:.60}; {hint}.") from None


def check_key(key: Any) -> Any:
    """`key` as one typed key."""
    key = to_typed_keys("key", key, "make one with jax.random.key(seed)")
    if key.ndim:
        raise ValueError(f"key has shape {key.shape}; give one key.")
    return key


def check_count(name: str, value: Any, minimum: int = 0, maximum: int | None = None) -> int:
    """`value` as an int. It must be an integer, not a bool, from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; it must be an integer.")
    if value < minimum:
        raise ValueError(f"{name} is {value}; it must be at least {minimum}.")
    if maximum is not None and int(value) > maximum:
        raise ValueError(f"{name} is {value}; it must be at most {maximum:,}.")
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Raise unless `value` is one of the strings in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; choose from {', '.join(map(repr, choices))}.")


def check_periodic(periodic: Any, dim: int) -> Periodic:
    """`periodic`, which is one flag or `dim` flags, as a tuple of `dim` flags."""
    flags = np.asarray(periodic)
    if flags.dtype != bool:
        raise TypeError(f"periodic is {periodic!r}; give True, False, or one of them per axis.")
    if flags.shape not in ((), (dim,)):
        raise ValueError(
            f"periodic is {periodic!r}, but the box has {dim} axes; give one flag each."
        )
    return tuple(np.broadcast_to(flags, dim).tolist())
