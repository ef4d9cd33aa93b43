"""Reading plain tables with one row per particle: delimited text, and NumPy's .npy."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from jaxtyping import Shaped

from packlab_jax.io import (
    columns,
    comment_line,
    default_columns,
    row_parser,
    table_layout,
    table_lines,
)
from packlab_jax.io.columns import COLUMNS_HINT, LENGTH_NAMES, ColumnNames, has_column
from packlab_jax.io.file_units import parse_unit_name
from packlab_jax.io.frame import FileBox, Frame, FrameHandle
from packlab_jax.io.row_parser import CHUNK_ROWS, Chunk, Column, Records, RowParser
from packlab_jax.io.size_limits import check_particle_count
from packlab_jax.io.table_layout import TableLayout
from packlab_jax.io.text_streams import open_text_file
from packlab_jax.units import Unit, compute_conversion_factor

# Such a column may number the frames, or give each particle a time stamp.
_TIME_NAMES = ("t", "time", "timestep", "step")
_NON_LENGTH_UNITS = ("px", "au")  # pint would read them as CSS pixels and astronomical units
_LEADING_DIGIT = re.compile(r"\s*-?\d")
_CHUNKS_PER_MEMORY_CHECK = 16


class _Table(NamedTuple):
    """The rows of a table, and what its header and comments state about all of them."""

    records: Records
    has_names: bool  # False if the default column order was assumed
    box: FileBox = FileBox()
    unit: str | None = None
    is_native: bool = False


def iter_text_frames(path: Path, column_names: ColumnNames | None = None) -> Iterator[FrameHandle]:
    with open_text_file(path) as file:
        head = list(itertools.islice(file, CHUNK_ROWS))
        if not any(map(str.strip, head)):
            return
        layout = table_layout.detect_layout(head, column_names)
        names = layout.names or table_layout.infer_default_names(layout)
        selected = _select_columns(names, layout.width, time_dtype=object)  # times may be dates
        load_table = functools.partial(_load_text_table, head, file, layout, selected)
        yield from _split_frames(load_table, has_frame_column="frame" in selected)


def iter_npy_frames(path: Path, column_names: ColumnNames | None = None) -> Iterator[FrameHandle]:
    """Read an array of shape (N, columns), (frames, N, columns), or (N,) with named fields."""
    try:
        array = np.lib.format.open_memmap(path, "r")  # never unpickles
    except (ValueError, EOFError, OverflowError) as error:
        raise ValueError(f"the file is truncated, or is not a .npy of numbers ({error})") from None
    fields = array.dtype.names
    if not array.size or array.ndim not in ((1,) if fields else (2, 3)):
        raise ValueError(f"the array has shape {array.shape}, and not (N, columns)")
    width = len(fields) if fields else array.shape[-1]
    stated_names = column_names or columns.parse_titles(fields or ())
    names = stated_names or default_columns.get_default_names(width)
    selected = _select_columns(names, width, time_dtype=float)
    for rows in array if array.ndim == 3 else [array]:
        load_table = functools.partial(_load_npy_table, rows, selected, bool(stated_names))
        yield from _split_frames(load_table, has_frame_column="frame" in selected)


def _select_columns(names: ColumnNames, width: int, time_dtype: type) -> dict[str, Column]:
    extra_dtypes = {"frame": float, **dict.fromkeys(_TIME_NAMES, time_dtype)}
    return columns.select_columns(names, width, extra_dtypes)


def _load_npy_table(
    rows: Shaped[np.ndarray, "n *columns"], selected: dict[str, Column], has_names: bool
) -> _Table:
    check_particle_count(len(rows))
    fields = rows.dtype.names
    records = np.empty(len(rows), row_parser.make_record_dtype(selected))
    for name, column in selected.items():
        values = rows[fields[column.position]] if fields else rows[:, column.position]
        if values.ndim > 1 or (column.dtype is float and values.dtype.kind not in "fiu"):
            raise ValueError(f"the column {name} holds {values.dtype}, and not real numbers")
        records[name] = values
    return _Table(records, has_names)


def _load_text_table(
    head: list[str], file: IO[str], layout: TableLayout, selected: dict[str, Column]
) -> _Table:
    """Parse the lines in `head`, which have been read, and the rest of `file`."""
    preamble = head[: layout.first_row_index]
    records = _read_records(head[layout.first_row_index :], file, layout, selected)
    _check_stated_count(preamble, len(records))
    unit = _convert_to_common_unit(records, layout.units)
    table = _Table(records, has_names=layout.names is not None, unit=unit)
    # A comment in the style of extended XYZ may state the box, as in our whitespace tables.
    for line_number, line in enumerate(preamble, 1):
        metadata = comment_line.parse_metadata(line.lstrip("# "))
        if "lattice" in metadata:
            with row_parser.locate_errors(line_number):
                return table._replace(
                    box=comment_line.parse_box(metadata),
                    unit=unit or metadata.get(comment_line.UNIT_KEY),
                    is_native=comment_line.DIMENSION_KEY in metadata,
                )
    return table


def _read_records(
    lines: list[str], file: IO[str], layout: TableLayout, selected: dict[str, Column]
) -> Records:
    """Parse `lines`, which start at the first row, and then the rest of `file` in chunks."""
    numeric_indices = [column.position for column in selected.values() if column.dtype is float]
    parser = RowParser(
        layout.width,
        selected,
        delimiter=layout.delimiter,
        comment_mark=table_lines.get_comment_mark(layout.delimiter),
        decimal_mark=table_layout.detect_decimal_mark(layout, numeric_indices),
    )
    has_leading_digit = _LEADING_DIGIT.match  # a faster test than `is_row`, which it implies
    parts = []
    line_number = layout.first_row_index + 1
    while lines:
        rows = [line for line in lines if has_leading_digit(line) or table_lines.is_row(line)]
        if rows:
            parts.append(parser.parse_chunk(Chunk(rows, lines, line_number)))
            row_parser.check_last_row(rows, line_number + len(lines) - 1, layout.delimiter)
            if len(parts) % _CHUNKS_PER_MEMORY_CHECK == 0:
                check_particle_count(sum(map(len, parts)))
        line_number += len(lines)
        lines = list(itertools.islice(file, CHUNK_ROWS))
    if not parts:
        raise ValueError("there are no particles")
    return np.concatenate(parts)


def _check_stated_count(preamble: list[str], row_count: int) -> None:
    """Raise if a line above the rows is a single whole number other than `row_count`."""
    for line_number, line in enumerate(preamble, 1):
        if line.strip().isdecimal() and int(line) != row_count:
            raise row_parser.make_line_error(
                line_number,
                f"the file claims {int(line):,} particles, but has {row_count:,} rows; start that"
                " line with # if it is not a count, or pass format= (--format)",
            )


def _convert_to_common_unit(records: Records, unit_names: dict[str, str | None]) -> str | None:
    """Convert all length columns in place to the unit of x, and return that unit's name.

    Return None if the columns have no unit, or share one that is not a length, such as pixels.
    """
    unit_names = {name: unit_names.get(name) for name in LENGTH_NAMES if has_column(records, name)}
    units = {name: _try_parse_unit(unit_name) for name, unit_name in unit_names.items()}
    if any(unit is None for unit in units.values()):
        if len(set(unit_names.values())) > 1:
            listing = ", ".join(f"{key} in {text or 'no unit'}" for key, text in unit_names.items())
            raise ValueError(
                f"the header has {listing}; give each a unit of length, or all the same unit"
            )
        return None
    for name, unit in units.items():
        records[name] *= compute_conversion_factor(unit, units["x"])
    return f"{units['x']:D}"


def _try_parse_unit(unit_name: str | None) -> Unit:
    if unit_name is not None and unit_name not in _NON_LENGTH_UNITS:
        with contextlib.suppress(ValueError):
            return parse_unit_name(unit_name)
    return None


def _split_frames(
    load_table: Callable[[], _Table], has_frame_column: bool
) -> Iterator[FrameHandle]:
    """Yield one frame per value of the column `frame`, or else the whole table, loaded lazily."""
    if not has_frame_column:
        yield FrameHandle(lambda: _make_frame(load_table()))
        return
    table = load_table()
    table = table._replace(records=table.records[np.argsort(table.records["frame"], kind="stable")])
    frame_starts = np.flatnonzero(np.diff(table.records["frame"])) + 1
    for records in np.split(table.records, frame_starts):
        yield FrameHandle(functools.partial(_make_frame, table._replace(records=records)))


def _make_frame(table: _Table) -> Frame:
    records = table.records
    if not has_column(records, "frame"):
        _check_single_time(records)
    # Our tables have a z column only in 3D.
    frame = columns.make_frame(records, table.box, dim=3 if table.is_native else None)
    if not table.has_names:
        default_columns.check_default_order(frame.positions, frame.radii)
    return frame._replace(
        labels=None if frame.labels is None else _parse_labels(frame.labels),
        unit=table.unit,
        is_native=table.is_native,
        has_arbitrary_labels=True,
        missing_box_message="a table has no box",
        missing_radii_message=(
            "the table has no sizes (no radius or diameter column; columns= can name one)"
        ),
    )


def _check_single_time(records: Records) -> None:
    for name in _TIME_NAMES:
        if has_column(records, name) and (records[name] != records[name][0]).any():
            raise ValueError(
                f"the column {name} varies, so the table may hold several frames; {COLUMNS_HINT},"
                " with frame for that column to split them, or _ to ignore it"
            )


def _parse_labels(cells: Shaped[np.ndarray, " n"]) -> Shaped[np.ndarray, " n"]:
    """Return integers if all cells are whole numbers, in any notation, and otherwise names."""
    names = {cell: str(cell).strip(' \t"') for cell in set(cells)}
    with contextlib.suppress(ValueError):
        numbers = {cell: float(name.replace(",", ".")) for cell, name in names.items()}
        if all(number.is_integer() and 0 <= number < 2**31 for number in numbers.values()):
            return np.fromiter(map(numbers.__getitem__, cells), np.int32, len(cells))
    if "" in names.values() and any(names.values()):
        raise ValueError(f"some particles have no type; fill the column, or {COLUMNS_HINT}")
    return np.array(list(map(names.__getitem__, cells)), object)
