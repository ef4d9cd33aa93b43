"""LAMMPS text dumps. Our files add the column `i_dimension`, since the format has no dimension."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from jaxtyping import Float

from packlab_jax.core.boundary import Boundary
from packlab_jax.io import columns, lammps_common, row_writer
from packlab_jax.io.columns import ColumnNames
from packlab_jax.io.configuration import Configuration
from packlab_jax.io.frame import FileBox, Frame, FrameHandle
from packlab_jax.io.line_reader import LineReader, open_line_reader
from packlab_jax.io.row_parser import Records, RowParser

_OPEN_FLAG = "ss"  # shrink-wrapped, which is how LAMMPS bounds an isolated cluster
_COORDINATE_SUFFIXES = ("", "s", "u", "su")  # s is scaled, and u is unwrapped
_PLANE_TOLERANCE = 1e-5  # relative to the box depth; scaled coordinates have six digits


class _DumpBox(NamedTuple):
    edges: Float[np.ndarray, "3 3"]
    corner: Float[np.ndarray, " 3"]
    flags: list[str]  # for each axis, one boundary letter per face, as in "pp" or "fs"


class _Header(NamedTuple):
    box: _DumpBox
    titles: list[str]  # of the columns
    unit: str | None


def iter_frames(path: Path, column_names: ColumnNames | None = None) -> Iterator[FrameHandle]:
    unit = None  # LAMMPS states it only before the first frame
    with open_line_reader(path) as reader:
        while first_line := reader.read_line():
            header = _read_header(reader, first_line, unit)
            unit = header.unit
            load = functools.partial(_read_frame, reader, header, column_names)
            yield FrameHandle(load, reader.skip_rows)


def _read_header(reader: LineReader, line: str, unit: str | None) -> _Header:
    """Read the items from `line` to ITEM: ATOMS. `unit` applies unless they state another."""
    box = None
    has_row_count = False
    while True:
        match line.split():
            case ["ITEM:", "UNITS"]:
                unit = lammps_common.get_unit(reader.require_line("the units"))
            case ["ITEM:", "NUMBER", "OF", "ATOMS"]:
                reader.set_row_count(reader.require_line("the number of atoms"))
                has_row_count = True
            case ["ITEM:", "BOX", "BOUNDS", *keywords]:
                box = _read_box(reader, keywords)
            case ["ITEM:", "TIME" | "TIMESTEP", *_]:
                reader.parse_numbers(reader.require_line("the time"), "the time", 1, 2, 3)
            case ["ITEM:", "ATOMS", *titles] if box is not None and has_row_count:
                return _Header(box, titles, unit)
            case ["ITEM:", "ATOMS", *_]:
                raise reader.make_error("NUMBER OF ATOMS and BOX BOUNDS must come before the atoms")
            case _:
                raise reader.make_error(
                    f"expected an ITEM of a dump of atoms, but found {line!r:.80}"
                )
        line = reader.require_line("ITEM: ATOMS")


def _read_box(reader: LineReader, keywords: list[str]) -> _DumpBox:
    """Read the three lines after ITEM: BOX BOUNDS, whose `keywords` determine their layout."""
    flags = [word for word in keywords if word not in ("abc", "origin", "xy", "xz", "yz")]
    flags = flags or ["pp"] * 3
    if len(flags) != 3 or not set("".join(flags)) <= set("pfsm"):
        raise reader.make_error(
            f"the boundaries are {' '.join(flags)!r:.40}, and not like 'pp pp ff'"
        )

    def read_matrix(width: int) -> np.ndarray:
        lines = (reader.require_line("the box") for _ in range(3))
        return np.array([reader.parse_numbers(line, f"{width} numbers", width) for line in lines])

    if "abc" in keywords:  # general triclinic: each line is an edge and a coordinate of the corner
        matrix = read_matrix(4)
        return _DumpBox(matrix[:, :3], matrix[:, 3], flags)
    has_tilts = "xy" in keywords  # each line is two bounds and, if so, a tilt
    matrix = read_matrix(3 if has_tilts else 2)
    tilts = matrix[:, 2] if has_tilts else np.zeros(3)
    xy, xz, yz = tilts
    # The bounds enclose all corners of a tilted box, which these offsets displace.
    offsets = np.array([[0, xy, xz, xy + xz], [0, 0, 0, yz], [0, 0, 0, 0]])
    low = matrix[:, 0] - offsets.min(1)
    high = matrix[:, 1] - offsets.max(1)
    return _DumpBox(lammps_common.make_edges(high - low, tilts), low, flags)


def _read_frame(reader: LineReader, header: _Header, column_names: ColumnNames | None) -> Frame:
    names = column_names or tuple(columns.SIZE_ALIASES.get(title, title) for title in header.titles)
    columns.check_name_count(names, len(header.titles))
    coordinate_names = _find_coordinate_names(names)
    if len(coordinate_names) < 2:
        raise reader.make_error("expected columns x y z, xs ys zs or xu yu zu")
    dtypes: dict[str, type] = dict.fromkeys(coordinate_names, float)
    dtypes |= {"id": int, "i_dimension": int}
    if size_name := columns.find_first_name(columns.RADIUS_FACTORS, names):
        dtypes[size_name] = float
    if label_name := columns.find_first_name(("type", "typelabel", "element"), names):
        dtypes[label_name] = object
    parser = RowParser(len(header.titles), columns.locate_columns(names, dtypes))
    records = lammps_common.sort_by_id(reader.read_records(parser))

    positions = _compute_positions(records, coordinate_names, header.box)
    is_native = "i_dimension" in names
    dim = None
    if is_native:
        dim = int(records["i_dimension"][0])
    elif len(coordinate_names) == 2 or _is_2d_run(positions, header.box):
        dim = 2
    return Frame(
        positions,
        columns.get_radii(records),
        _convert_box(header.box, is_native),
        labels=lammps_common.convert_types(records[label_name]) if label_name else None,
        dim=dim,
        unit=header.unit,
        is_native=is_native,
        missing_radii_message="the file has no sizes (no radius or diameter column)",
    )


def _find_coordinate_names(names: ColumnNames) -> list[str]:
    """Return the name of the column for x, y and z, up to the first axis that has none."""
    coordinate_names = []
    for axis in columns.AXES:
        name = columns.find_first_name((axis + suffix for suffix in _COORDINATE_SUFFIXES), names)
        if name is None:
            break
        coordinate_names.append(name)
    return coordinate_names


def _compute_positions(
    records: Records, coordinate_names: list[str], box: _DumpBox
) -> Float[np.ndarray, "n 3"]:
    """Return positions relative to the corner. Any column may be scaled: a fraction of its edge."""
    values = np.zeros((len(records), 3))
    is_scaled = np.zeros(3, bool)
    for axis, name in enumerate(coordinate_names):
        is_scaled[axis] = "s" in name
        values[:, axis] = records[name] if is_scaled[axis] else records[name] - box.corner[axis]
    if not is_scaled.any():
        return values
    # values = fractions @ mixing, and positions = fractions @ edges.
    mixing = np.where(is_scaled, np.eye(3), box.edges)
    positions = values @ (np.linalg.pinv(mixing, rtol=0) @ box.edges)
    return np.where(is_scaled, positions, values)


def _is_2d_run(positions: Float[np.ndarray, "n 3"], box: _DumpBox) -> bool:
    """Whether all z are 0 on a periodic axis that straddles 0, as in a 2D simulation."""
    if "p" not in box.flags[2] or box.corner[2] >= 0:
        return False
    z = positions[:, 2] + box.corner[2]
    return bool(np.ptp(z) == 0 and abs(z[0]) <= _PLANE_TOLERANCE * box.edges[2, 2])


def _convert_box(box: _DumpBox, is_native: bool) -> FileBox:
    periodic = tuple("p" in flag for flag in box.flags)
    boundary = Boundary(periodic, is_open=is_native and box.flags[0] == _OPEN_FLAG)
    shrink_wrapped = tuple((flag[0] in "sm", flag[-1] in "sm") for flag in box.flags)
    return FileBox(box.edges, box.corner, boundary, shrink_wrapped)


def write_frames(file: IO[str], configurations: Iterable[Configuration]) -> None:
    for step, configuration in enumerate(configurations):
        particle_count, dim = configuration.positions.shape
        if configuration.unit and step == 0:
            file.write(f"ITEM: UNITS\n{lammps_common.get_style(configuration.unit)}\n")
        bounds = "\n".join(lammps_common.format_bounds(configuration.lengths))
        file.write(
            f"ITEM: TIMESTEP\n{step}\n"
            f"ITEM: NUMBER OF ATOMS\n{particle_count}\n"
            f"ITEM: BOX BOUNDS {_format_flags(configuration.boundary)}\n{bounds}\n"
            "ITEM: ATOMS id type x y z radius i_dimension\n"
        )
        ids = np.arange(1, particle_count + 1)
        types = configuration.species + np.int64(1)
        radii = row_writer.format_sizes(configuration.radii)
        template = f"%d %d {row_writer.make_coordinates_template(dim)} %s {dim}\n"
        row_writer.write_rows(file, template, [ids, types, *configuration.positions.T, radii])


def _format_flags(boundary: Boundary) -> str:
    bounded_flag = _OPEN_FLAG if boundary.is_open else "ff"
    flags = ["pp" if is_periodic else bounded_flag for is_periodic in boundary.periodic]
    return " ".join(flags + ["pp"] * (3 - boundary.dim))
