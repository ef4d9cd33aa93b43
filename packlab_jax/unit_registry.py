"""pint's application registry, which other libraries share and in which quantities unpickle."""

import contextlib
import functools
import math
from pathlib import Path
from typing import Any

import pint

ureg = pint.get_application_registry()


def restore_unit(name: str, meters_per_unit: float | None) -> Any:
    """The unit of length that a file stores as `name` and, if not None, its size in meters.

    It belongs to `ureg` if `ureg` defines it with that size, and otherwise to a new registry.
    """
    if meters_per_unit is None:
        return ureg.Unit(name)
    with contextlib.suppress(pint.PintError):  # undefined, or not a length
        if math.isclose(ureg.Quantity(1.0, name).m_as("meter"), meters_per_unit):
            return ureg.Unit(name)
    return _define_in_new_registry(name, meters_per_unit)


@functools.cache
def _define_in_new_registry(name: str, meters_per_unit: float) -> Any:
    # A registry that loads the defaults itself caches them, and ignores a redefinition of one.
    registry: Any = pint.UnitRegistry(None, on_redefinition="ignore")
    registry.load_definitions(Path(pint.__file__).with_name("default_en.txt"))
    registry.define(f"{name} = {meters_per_unit!r} * meter")
    return registry.Unit(name)
