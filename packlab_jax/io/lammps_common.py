"""Conventions shared by LAMMPS dumps and data files: unit styles, boxes, atom ids and types."""

import contextlib

import numpy as np
from jaxtyping import Float, Shaped

from packlab_jax.io.columns import has_column
from packlab_jax.io.row_parser import Records

_UNITS_BY_STYLE = {
    "lj": None,
    "real": "angstrom",
    "metal": "angstrom",
    "si": "meter",
    "cgs": "centimeter",
    "micro": "micrometer",
    "nano": "nanometer",
    "electron": "bohr",
}
_STYLES_BY_UNIT = {unit: style for style, unit in _UNITS_BY_STYLE.items()}


def get_unit(style: str) -> str | None:
    """Return the length unit of a LAMMPS unit style. Any other `style` is itself a unit name."""
    return _UNITS_BY_STYLE.get(style, style)


def get_style(unit: str | None) -> str:
    """Return the LAMMPS unit style for `unit`, or the unit's name if no style uses it."""
    return _STYLES_BY_UNIT.get(unit) or str(unit)


def make_edges(
    lengths: Float[np.ndarray, " 3"], tilts: Float[np.ndarray, " 3"]
) -> Float[np.ndarray, "3 3"]:
    """Return the edge vectors, one per row, of a restricted triclinic box."""
    xy, xz, yz = tilts
    return np.diag(lengths) + np.array([[0, 0, 0], [xy, 0, 0], [xz, yz, 0]])


def format_bounds(lengths: Float[np.ndarray, " d"]) -> list[str]:
    """Return "low high" for three axes. An absent axis straddles 0, as LAMMPS requires in 2D."""
    return [f"0.0 {length!r}" for length in lengths.tolist()] + ["-0.5 0.5"] * (3 - len(lengths))


def convert_types(types: Shaped[np.ndarray, " n"]) -> Shaped[np.ndarray, " n"]:
    """Convert numeric types, which start at 1, to integers from 0. Names are unchanged."""
    with contextlib.suppress(ValueError, OverflowError):
        numbers = types.astype(int)
        if numbers.min() >= 0:
            return numbers - 1 if numbers.min() > 0 else numbers
    return types


def sort_by_id(records: Records) -> Records:
    """Sort atoms by id. The order is kept without ids, or if all are 0, which LAMMPS allows."""
    if not has_column(records, "id"):
        return records
    if (np.diff(records["id"]) > 0).all() or not records["id"].any():
        return records
    records = records[np.argsort(records["id"])]
    repeated_ids = records["id"][1:][np.diff(records["id"]) == 0]
    if repeated_ids.size:
        raise ValueError(f"two atoms have the id {repeated_ids[0]:.0f}")
    return records
