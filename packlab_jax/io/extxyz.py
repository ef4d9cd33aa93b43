"""Extended XYZ: for each frame, a particle count, a `key=value` line and one row per particle.

Our files add the key `length_unit` and the columns `type` and `dimension`. `dimension` is last
and has one digit, so any truncation of a row is detected.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from packlab_jax.io import columns, comment_line, default_columns, row_writer
from packlab_jax.io.columns import AXES, COLUMNS_HINT, ColumnNames
from packlab_jax.io.configuration import Configuration
from packlab_jax.io.frame import Frame, FrameHandle
from packlab_jax.io.line_reader import LineReader, open_line_reader
from packlab_jax.io.row_parser import Column, Records, RowParser, parse_float

_MAX_COLUMNS = 10_000
_WRITTEN_PROPERTIES = "species:S:1:pos:R:3:radius:R:1:type:I:1:dimension:I:1"
# Viewers color species by element, and ASE accepts no other label. X is the dummy element.
_ELEMENT_SYMBOLS = """
H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br Kr
Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm Yb
Lu Hf Ta W Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm X
"""
_ELEMENTS = np.array(_ELEMENT_SYMBOLS.split(), object)


def iter_frames(path: Path, column_names: ColumnNames | None = None) -> Iterator[FrameHandle]:
    with open_line_reader(path) as reader:
        while count_line := reader.read_line():
            reader.set_row_count(count_line)
            comment = reader.require_line("the comment line", allow_blank=True)
            load = functools.partial(_read_frame, reader, comment, column_names)
            yield FrameHandle(load, reader.skip_rows)


def _read_frame(reader: LineReader, comment: str, column_names: ColumnNames | None) -> Frame:
    metadata = comment_line.parse_metadata(comment)
    with reader.locate_errors():
        box = comment_line.parse_box(metadata)
    if column_names is not None:
        width = len(reader.peek_cells())
        records = reader.read_records(RowParser(width, columns.select_columns(column_names, width)))
    elif "properties" in metadata:
        with reader.locate_errors():
            parser = _parse_properties(metadata["properties"])
        records = reader.read_records(parser)
    else:
        records = _read_plain_records(reader)
    is_native = columns.has_column(records, "dimension")
    dim = int(records["dimension"][0]) if is_native else None
    return columns.make_frame(records, box, dim)._replace(
        unit=metadata.get(comment_line.UNIT_KEY),
        is_native=is_native,
        missing_box_message="the file has no box (no Lattice in its comment line)",
        missing_radii_message="the file has no sizes (no radius or diameter among its Properties)",
    )


def _parse_properties(properties: str) -> RowParser:
    """Return a parser for the rows that `Properties=name:type:count:...` describes."""
    if not re.fullmatch(r"([^:]+:[srilSRIL]:[1-9]\d{0,8}:)+", properties + ":"):
        raise ValueError(f"Properties is {properties!r:.80}, and not name:type:count repeated")
    parts = properties.lower().split(":")
    selected: dict[str, Column] = {}
    scalar_offsets: dict[str, int] = {}
    width = 0
    for name, count in zip(parts[::3], map(int, parts[2::3]), strict=True):
        if name in ("pos", "position", "positions") and count in (2, 3):
            selected = {axis: Column(width + k, float) for k, axis in enumerate(AXES[:count])}
        elif count == 1:
            scalar_offsets[name] = width
        width += count
    if not selected:
        raise ValueError(f"Properties is {properties!r:.80}, which lacks pos:R:3")
    if width > _MAX_COLUMNS:
        raise ValueError(f"Properties has {width:,} columns; the limit is {_MAX_COLUMNS:,}")
    if size_name := columns.find_first_name(columns.SIZE_ALIASES, scalar_offsets):
        selected[columns.SIZE_ALIASES[size_name]] = Column(scalar_offsets[size_name], float)
    is_native = "dimension" in scalar_offsets and "type" in scalar_offsets
    if is_native:
        selected["dimension"] = Column(scalar_offsets["dimension"], int)
    # Here "z" is the atomic number.
    if label_name := columns.find_first_name(("type", "species", "z"), scalar_offsets):
        selected["type"] = Column(scalar_offsets[label_name], int if is_native else object)
    return RowParser(width, selected)


def _read_plain_records(reader: LineReader) -> Records:
    """Read rows without `Properties`: `type x y z` by the specification, or `x y z [radius]`."""
    first_cells = reader.peek_cells()
    has_only_coordinates = len(first_cells) == 3 and not first_cells[0][:1].isalpha()
    names = AXES if has_only_coordinates else ("type", *AXES)
    hint = f"; add Properties= to the comment line, or {COLUMNS_HINT}"
    parser = RowParser(len(names), columns.select_columns(names, len(names)), extra_cells_hint=hint)
    records = reader.read_records(parser)
    return records if has_only_coordinates else _resolve_first_column(records)


def _resolve_first_column(records: Records) -> Records:
    """Reinterpret `type x y z` as `x y z radius` if the first column cannot hold types."""
    try:
        first_column = np.array(list(map(parse_float, records["type"])))
    except ValueError:  # the types are names
        return records
    positions = np.column_stack([first_column, records["x"], records["y"]])
    radii = records["z"]
    can_be_types = ((first_column >= 0) & (first_column % 1 == 0)).all()
    if not can_be_types:
        default_columns.check_default_order(positions, radii)
        dtype = [(name, float) for name in default_columns.DEFAULT_NAMES]
        return np.rec.fromarrays([*positions.T, radii], dtype)
    if default_columns.can_be_spheres(positions, radii):
        raise ValueError(f'the rows may be "type x y z" or "x y z radius"; {COLUMNS_HINT}')
    return records


def write_frames(file: IO[str], configurations: Iterable[Configuration]) -> None:
    for configuration in configurations:
        particle_count, dim = configuration.positions.shape
        box_metadata = comment_line.format_box(configuration)
        file.write(f"{particle_count}\n{box_metadata} Properties={_WRITTEN_PROPERTIES}\n")
        elements = _ELEMENTS.take(configuration.species, mode="clip")
        radii = row_writer.format_sizes(configuration.radii)
        template = f"%s {row_writer.make_coordinates_template(dim)} %s %d {dim}\n"
        values = [elements, *configuration.positions.T, radii, configuration.species]
        row_writer.write_rows(file, template, values)
