"""PackLab's argument conventions: lengths in meters, its exception types, and seed 0."""

import secrets
from typing import Any

import numpy as np

from packlab_jax import units
from packlab_jax.core.arguments import check_count, check_number, has_units
from packlab_jax.unit_registry import ureg
from packlab_jax.units import Length, Unit

_METER = ureg.meter
_MAX_GENERATED_SEED = 2**53 - 1  # any JSON reader represents it exactly


def read_meters(name: str, length: Length) -> np.ndarray:
    """Convert the argument `name`, a quantity or a list of them, to a new array in meters."""
    if has_units(length):
        return np.array(length.magnitude, float) * get_meters_per_unit(name, length.units)
    magnitudes, unit = units.split_unit(name, length)
    return magnitudes * get_meters_per_unit(name, unit)


def read_scalar_meters(name: str, length: Length) -> float:
    """Convert the argument `name`, one finite length, to meters."""
    return check_number(name, read_meters(name, length))


def get_meters_per_unit(name: str, unit: Unit) -> float:
    """Return the size of `unit` in meters. Raise if the argument `name` has no unit."""
    if unit is None:
        raise TypeError(f"{name} has no unit; pass a quantity, such as 50 * ureg.nanometer.")
    return units.compute_meters_per_unit(unit, name)


def attach_meters(magnitudes: Any, power: int = 1) -> Length:
    """Make a quantity in meters to this `power`, from a copy of `magnitudes`."""
    copied = magnitudes.copy() if np.ndim(magnitudes) else float(magnitudes)
    return ureg.Quantity(copied, _METER if power == 1 else _METER**power)


def read_count(
    name: str, value: Any, error_type: type[Exception], minimum: int = 0, maximum: int | None = None
) -> int:
    """Apply `check_count`, but raise the `error_type` that PackLab raises for this argument."""
    try:
        return check_count(name, value, minimum, maximum)
    except (TypeError, ValueError) as error:
        raise error_type(*error.args) from None


def read_flag(name: str, value: Any) -> bool:
    """Convert a boolean, 0 or 1 to `bool`."""
    if not isinstance(value, int | np.integer | np.bool) or value not in (0, 1):
        raise TypeError(f"{name} is {value!r}; it must be True or False.")
    return bool(value)


def check_type(name: str, value: Any, expected_type: type, hint: str = "") -> None:
    """Raise unless `value` is an `expected_type`. `hint` follows that type in the message."""
    if not isinstance(value, expected_type):
        raise TypeError(
            f"{name} is a {type(value).__name__}; it must be a {expected_type.__name__}{hint}."
        )


def resolve_seed(random_seed: int) -> int:
    """Return `random_seed`, or a new nonzero seed from the operating system if it is 0."""
    return random_seed or 1 + secrets.randbelow(_MAX_GENERATED_SEED)
