"""Conversion of a `Packing` to the plain arrays that a format's writer takes."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.fixed_point import wrap_positions
from packlab_jax.io.file_units import parse_unit_name
from packlab_jax.packing import Packing, strip_units
from packlab_jax.units import Unit, compute_conversion_factor, compute_meters_per_unit


class Configuration(NamedTuple):
    """One configuration to write. Positions are wrapped, and all lengths are in `unit`."""

    positions: Float[np.ndarray, "n d"]
    radii: Float[np.ndarray, " n"]
    lengths: Float[np.ndarray, " d"]
    species: Int[np.ndarray, " n"]
    boundary: Boundary
    unit: str | None


def iter_configurations(packing: Packing) -> Iterator[Configuration]:
    """Yield each configuration of `packing`, chain after chain."""
    unit_name, scale = _choose_stored_unit(packing.unit)
    arrays = strip_units(packing)
    boundary = packing.box.boundary

    def select_row(array: np.ndarray, index: tuple[int, ...]) -> np.ndarray:
        return np.broadcast_to(array, (*packing.shape, array.shape[-1]))[index]

    def convert_lengths(array: np.ndarray) -> np.ndarray:
        return array if scale == 1 else array * scale

    for index in np.ndindex(packing.shape):
        lengths = convert_lengths(select_row(arrays.lengths, index))
        yield Configuration(
            positions=wrap_positions(convert_lengths(arrays.positions[index]), lengths, boundary),
            radii=convert_lengths(select_row(arrays.radii, index)),
            lengths=lengths,
            species=select_row(arrays.species, index),
            boundary=boundary,
            unit=unit_name,
        )


def get_single_configuration(
    configurations: Iterable[Configuration], format_description: str
) -> Configuration:
    """Return the only configuration, for a format that cannot store several frames."""
    first, *others = itertools.islice(configurations, 2)
    if others:
        raise ValueError(
            f"packing is a stack, but {format_description} holds one configuration; select one, as"
            " in run.final[0], or write a .gsd."
        )
    return first


def _choose_stored_unit(unit: Unit) -> tuple[str | None, float]:
    """Return the name of the unit to store, and the factor that converts lengths to it.

    A unit that only the caller's registry defines could not be read back, so it becomes meters.
    """
    if unit is None:
        return None, 1.0
    name = f"{unit:D}"
    with contextlib.suppress(ValueError):
        if math.isclose(compute_conversion_factor(unit, parse_unit_name(name)), 1):
            return name, 1.0
    return "meter", compute_meters_per_unit(unit)
