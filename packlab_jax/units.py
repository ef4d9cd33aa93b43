"""Lengths with and without pint units. Lower layers take only plain numbers."""

import functools
from typing import Any

import jax
import numpy as np

from packlab_jax.core.arguments import has_units, to_plain_array

Length = Any  # numbers, a pint quantity of any registry, or a sequence of either
Unit = Any  # a pint unit, or None for plain numbers


def split_unit(name: str, value: Length) -> tuple[np.ndarray, Unit]:
    """The magnitude of a length as a new float64 array, and its unit.

    A sequence of quantities is converted to the unit of the first.
    """
    leaves = jax.tree.leaves(value)
    unit = next((leaf.units for leaf in leaves if has_units(leaf)), None)
    if unit is not None:
        if not all(map(has_units, leaves)):
            raise TypeError(
                f"{name} mixes quantities with plain numbers; give units to all or none."
            )
        meters_per_unit = compute_meters_per_unit(unit, name)

        def convert_leaf(leaf: Any) -> Any:
            return leaf.magnitude * (compute_meters_per_unit(leaf.units, name) / meters_per_unit)

        value = jax.tree.map(convert_leaf, value)
    return np.array(to_plain_array(name, value), float), unit


def compute_conversion_factor(unit: Unit, target: Unit) -> float:
    """The factor that converts a number in `unit` to `target`, even across registries."""
    if unit is target:
        return 1.0
    return compute_meters_per_unit(unit) / compute_meters_per_unit(target)


def compute_meters_per_unit(unit: Unit, name: str = "A length") -> float:
    """The size of `unit` in meters. If it is not a length, the error names the argument `name`."""
    # Comparing units of two registries raises, so the cache key starts with the registry.
    return _convert_to_meters(id(type(unit)), name, unit)


@functools.lru_cache  # a conversion in pint takes longer than a sweep of a small system
def _convert_to_meters(registry_id: int, name: str, unit: Unit) -> float:
    quantity = 1.0 * unit
    if not quantity.check("[length]"):
        from pint import DimensionalityError  # slow to import, and plain numbers never need it

        cause = f": {name} is in {unit}, which is not a unit of length."
        raise DimensionalityError(unit, "meter", extra_msg=cause)  # a subclass of TypeError
    return float(quantity.m_as("meter"))


def check_consistent_units(**units: Unit) -> None:
    """Raise unless the named lengths all have units, or all have none."""
    plain_names = [name for name, unit in units.items() if unit is None]
    quantity_names = [name for name, unit in units.items() if unit is not None]
    if plain_names and quantity_names:
        raise TypeError(
            f"{quantity_names[0]} has units but {plain_names[0]} has none; give all lengths as"
            " quantities, or all as plain numbers."
        )


def attach_unit(numbers: Any, unit: Unit, power: int = 1) -> Length:
    """`numbers` as a quantity in `unit` to this `power`, with no copy; plain without a unit."""
    if unit is None or power == 0:
        return numbers
    quantity_type = type(1.0 * unit)  # each registry has its own
    return quantity_type(numbers, unit**power)


def make_read_only(array: np.ndarray) -> np.ndarray:
    """Clear the writeable flag of `array` in place, and return it."""
    array.flags.writeable = False
    return array
