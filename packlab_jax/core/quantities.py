"""Settings that may be pint quantities, read without importing pint."""

from typing import Any

from packlab_jax.core.arguments import has_units, to_plain_array


def stack_quantities(value: Any) -> Any:
    """Convert a list or tuple of quantities to one array quantity; return anything else as is."""
    if isinstance(value, list | tuple) and value and all(map(has_units, value)):
        quantity_type = type(value[0])
        return quantity_type.from_list(value)
    return value


def convert_to_unit(name: str, value: Any, unit: Any, power: int = 1) -> Any:
    """`value`, which is a length to this `power`, as plain numbers in `unit` to that power.

    `unit` is the unit of the radii. If it is None, `value` must be plain numbers too.
    """
    if has_units(value) != (unit is not None):
        if unit is None:
            mismatch = f"{name} has units but the radii have none"
        else:
            mismatch = f"each radius has units but {name} has none"
        raise TypeError(f"{mismatch}; give all lengths as quantities, or all as plain numbers.")
    if unit is None:
        return to_plain_array(name, value)
    if not value.check(f"[length] ** {power}"):
        descriptions = {1: "a length", -1: "one over a length"}
        expected = descriptions.get(power, f"a length to the power {power}")
        raise TypeError(f"{name} is in {value.units}; it must be {expected}.")
    # Convert through meters, because `value` and `unit` may belong to different registries.
    factor = (1.0 * unit).m_as("meter") ** -power
    return to_plain_array(name, value.m_as(f"meter ** {power}") * factor)
