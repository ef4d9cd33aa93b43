"""The meaning of each column, from a header or `columns=`, and the frame that the columns hold."""

import re
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from packlab_jax.io.frame import FileBox, Frame
from packlab_jax.io.row_parser import Column, Records

ColumnNames = tuple[str, ...]  # one per column, in order; a column with an unknown name is skipped

AXES = ("x", "y", "z")
RADIUS_FACTORS = {"radius": 1.0, "diameter": 0.5}
LENGTH_NAMES = (*AXES, *RADIUS_FACTORS)
COLUMNS_HINT = 'name the columns with columns= (--columns), as in "radius x y z"'
SIZE_ALIASES = {
    "radius": "radius",
    "radii": "radius",
    "diameter": "diameter",
    "diameters": "diameter",
}

_ALIASES = {
    **SIZE_ALIASES,
    **dict.fromkeys(("r", "rad"), "radius"),
    **dict.fromkeys(("d", "diam"), "diameter"),
    **dict.fromkeys(("element", "species", "type"), "type"),
    **{axis: axis for axis in AXES},
    **{f"points:{index}": axis for index, axis in enumerate(AXES)},  # ParaView
}
_QUALIFIER = r"(?:pos(?:itions?)?|coord(?:inate)?s?|cent(?:er|re|roid)|location|particle|sphere)"
_QUALIFIED_NAME = re.compile(rf"(?:{_QUALIFIER}[\W_]*)*(?P<name>.+?)(?:[\W_]*{_QUALIFIER})*")
_BRACKETED_UNIT = r"\s*[(\[](?P<bracketed>[^()\[\]]*)[)\]]"  # as in "x (nm)" or "x[nm]"
_SUFFIX_UNIT = r"(?: in |[ _/]+)(?P<suffix>[cmnuµμ]?m|px)"  # as in "x_nm" or "x in nm"
_TITLE_WITH_UNIT = re.compile(rf"(?P<name>.+?)(?:{_BRACKETED_UNIT}|{_SUFFIX_UNIT})", re.IGNORECASE)
_MAX_TITLE_LENGTH = 80


class ColumnTitle(NamedTuple):
    name: str
    unit: str | None


def parse_title(title: str) -> ColumnTitle:
    """Return a column's standard name and its unit: "Position X (nm)" gives "x" and "nm"."""
    name = title.strip()[:_MAX_TITLE_LENGTH]
    unit = None
    if match := _TITLE_WITH_UNIT.fullmatch(name):
        name = match["name"]
        unit = (match["bracketed"] or match["suffix"] or "").strip() or None
    name = name.lower()
    if match := _QUALIFIED_NAME.fullmatch(name):
        name = _ALIASES.get(match["name"], name)
    return ColumnTitle(name, unit)


def parse_titles(titles: Sequence[str]) -> ColumnNames:
    """Return the standard name of each title. Alongside g and b, r is a color and not a radius."""
    has_color = {"r", "g", "b"} <= {title.lower() for title in titles}
    return tuple(
        "red" if has_color and title.lower() == "r" else parse_title(title).name for title in titles
    )


def parse_columns_argument(columns: Any) -> ColumnNames | None:
    """Validate `columns=`, a sequence of names or one string of them."""
    if columns is None:
        return None
    titles = columns.replace(",", " ").split() if isinstance(columns, str) else columns
    if not isinstance(titles, Sequence) or not all(isinstance(title, str) for title in titles):
        raise TypeError(f'columns is {columns!r:.60}; give names in order, as in "radius x y z".')
    names = parse_titles(titles)
    if not {"x", "xs", "xu", "xsu"} & set(names):
        raise ValueError(f'columns is {columns!r:.60}, which lacks x; give names as in "r x y z".')
    return names


def check_name_count(names: ColumnNames, width: int) -> None:
    if len(names) > width:
        raise ValueError(f"columns has {len(names)} names, but the rows have {width} columns")


def select_columns(
    names: ColumnNames, width: int, extra_dtypes: dict[str, type] | None = None
) -> dict[str, Column]:
    """Return the columns to parse among `names`: lengths, types and those in `extra_dtypes`."""
    check_name_count(names, width)
    axes = tuple(axis for axis in AXES if axis in names)
    if not axes or axes != AXES[: len(axes)]:
        missing_axis = next(axis for axis in AXES if axis not in names)
        raise ValueError(
            f"no column is named {missing_axis} among {' '.join(names)!r:.80}; {COLUMNS_HINT}"
        )
    dtypes: dict[str, type] = dict.fromkeys(LENGTH_NAMES, float)
    dtypes |= extra_dtypes or {}
    for name in dtypes:
        if names.count(name) > 1:
            raise ValueError(f"{names.count(name)} columns are named {name}; {COLUMNS_HINT}")
    return locate_columns(names, dtypes | {"type": object})


def locate_columns(names: ColumnNames, dtypes: dict[str, type]) -> dict[str, Column]:
    """Return the first column of each name in `dtypes` that occurs in `names`."""
    return {name: Column(names.index(name), dtypes[name]) for name in dtypes if name in names}


def find_first_name(candidates: Iterable[str], names: Container[str]) -> str | None:
    """Return the first of `candidates` that occurs in `names`, if any does."""
    return next((name for name in candidates if name in names), None)


def has_column(records: Records, name: str) -> bool:
    return name in (records.dtype.names or ())


def get_positions(records: Records) -> Float[np.ndarray, "n axes"]:
    return np.column_stack([records[axis] for axis in AXES if has_column(records, axis)])


def get_radii(records: Records) -> Float[np.ndarray, " n"] | None:
    """Return the radii from the radius or diameter column, or None if there is neither."""
    candidates = [
        records[name] * factor
        for name, factor in RADIUS_FACTORS.items()
        if has_column(records, name)
    ]
    if len(candidates) > 1 and not np.allclose(candidates[0], candidates[1], rtol=1e-3, atol=0):
        raise ValueError(f"the radius and diameter columns disagree; {COLUMNS_HINT}")
    return candidates[0] if candidates else None


def make_frame(records: Records, box: FileBox, dim: int | None) -> Frame:
    """Return a frame with the positions, radii and unconverted type labels in `records`.

    `dim` is the dimension that the file states. Fewer than three coordinate columns override it.
    """
    positions = get_positions(records)
    axis_count = positions.shape[1]
    if box.corner is not None:
        positions -= box.corner[:axis_count]
    return Frame(
        positions,
        get_radii(records),
        box,
        labels=records["type"] if has_column(records, "type") else None,
        dim=axis_count if axis_count < 3 else dim,
    )
