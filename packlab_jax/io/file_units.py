"""The unit of a file's numbers, and conversion of the caller's lengths to that unit.

pint is slow to import, so only a unit that is given loads it.
"""

import contextlib
from typing import Any

import numpy as np

from packlab_jax import units
from packlab_jax.units import Length, Unit


def parse_unit_name(name: str) -> Unit:
    """Return the length unit called `name`, or raise `ValueError`."""
    import pint

    from packlab_jax.unit_registry import ureg

    if name.isidentifier():  # pint would evaluate an expression, such as m**9**9**9
        with contextlib.suppress(pint.PintError, ValueError):
            unit = ureg.Unit(name)
            units.compute_meters_per_unit(unit)  # raises for any other dimension
            return unit
    raise ValueError(f"{name!r:.40} is not a unit of length that pint defines")


def resolve_unit(stored_name: str | None, requested_unit: Any) -> Unit:
    """Return the unit from the file or from `unit=`. If both give one, they must agree."""
    if stored_name is None and requested_unit is None:
        return None
    import pint

    if isinstance(requested_unit, str):
        requested_unit = parse_unit_name(requested_unit)
    elif requested_unit is not None and not isinstance(requested_unit, pint.Unit):
        raise TypeError(
            f"unit is {requested_unit!r:.60}; give one such as 'nm' or ureg.nm, with no number."
        )
    if stored_name is None:
        return requested_unit
    stored_unit = parse_unit_name(stored_name)
    if requested_unit is None:
        return stored_unit
    if not np.isclose(units.compute_conversion_factor(stored_unit, requested_unit), 1, atol=0):
        raise ValueError(f"the file is in {stored_unit}, but unit is {requested_unit}; omit unit")
    return requested_unit


def convert_to_file_unit(name: str, value: Length, file_unit: Unit) -> np.ndarray:
    """Return the argument `name` as plain numbers in `file_unit`."""
    magnitudes, value_unit = units.split_unit(name, value)
    if file_unit is None and value_unit is not None:
        raise TypeError(
            f"{name} has units, but the file has none; give plain numbers, or state the file's"
            " unit with unit= (--unit)."
        )
    if file_unit is not None and value_unit is None:
        raise TypeError(f"The file is in {file_unit}, but {name} is plain numbers; give it a unit.")
    return magnitudes * units.compute_conversion_factor(value_unit, file_unit)
