"""LAMMPS data files. The format has no boundaries or dimension, so ours put them in the title."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from jaxtyping import Float

from packlab_jax.core.boundary import Boundary
from packlab_jax.io import columns, comment_line, lammps_common, row_writer
from packlab_jax.io.columns import COLUMNS_HINT, ColumnNames
from packlab_jax.io.configuration import Configuration, get_single_configuration
from packlab_jax.io.frame import FileBox, Frame, FrameHandle
from packlab_jax.io.line_reader import LineReader, open_line_reader
from packlab_jax.io.row_parser import RowParser

_COLUMNS_BY_ATOM_STYLE = {
    "atomic": "id type x y z",
    "bpm/sphere": "id molecule type diameter density x y z",
    "charge": "id type q x y z",
    "dipole": "id type q x y z mux muy muz",
    "full": "id molecule type q x y z",
    **dict.fromkeys(("angle", "bond", "molecular"), "id molecule type x y z"),
    **dict.fromkeys(("granular", "sphere"), "id type diameter density x y z"),
}
_IMAGE_FLAG_COUNT = 3  # optional columns at the end of each row
_BOUND_KEYWORDS = ("xlo xhi", "ylo yhi", "zlo zhi")
_VALUE_COUNTS_BY_KEYWORD = {
    **dict.fromkeys(_BOUND_KEYWORDS, 2),
    **dict.fromkeys(("xy xz yz", "avec", "bvec", "cvec", "abc origin"), 3),
}
_DEFAULT_BOX_VALUES = {
    "zlo zhi": (-0.5, 0.5),
    "xy xz yz": (0, 0, 0),
    "cvec": (0, 0, 1),
    "abc origin": (0, 0, 0),
}

_BoxValues = dict[str, Float[np.ndarray, " values"]]  # by header keyword


class _Header(NamedTuple):
    """The contents of a data file between its title and its first atom."""

    box_values: _BoxValues
    type_numbers: dict[str, str]  # by type label
    atom_style: str  # empty if the file does not state it


def iter_frames(path: Path, column_names: ColumnNames | None = None) -> Iterator[FrameHandle]:
    if path.stat().st_size:
        yield FrameHandle(functools.partial(_read_frame, path, column_names))


def _read_frame(path: Path, column_names: ColumnNames | None) -> Frame:
    with open_line_reader(path) as reader:
        metadata = comment_line.parse_metadata(reader.require_line("the title", allow_blank=True))
        with reader.locate_errors():
            boundary = comment_line.parse_boundary(metadata)
        header = _read_header(reader)
        width = len(reader.peek_cells(comment_mark="#"))
        if column_names is None:
            with reader.locate_errors():
                column_names = _get_style_columns(header.atom_style, width)
        selected = columns.select_columns(column_names, width, {"id": float})
        records = reader.read_records(RowParser(width, selected, comment_mark="#"))
    stated_dim = metadata.get(comment_line.DIMENSION_KEY, "")
    is_native = stated_dim.isdecimal()
    frame = columns.make_frame(
        lammps_common.sort_by_id(records),
        _make_box(header.box_values, boundary),
        dim=int(stated_dim) if is_native else None,
    )
    if frame.labels is not None:
        types = np.array([header.type_numbers.get(label, label) for label in frame.labels], object)
        frame = frame._replace(labels=lammps_common.convert_types(types))
    return frame._replace(
        unit=lammps_common.get_unit(metadata.get("units", "lj")),
        is_native=is_native,
        missing_box_message="the file has no box (no xlo xhi and ylo yhi in its header)",
        missing_radii_message="the file has no sizes (its atom style has no diameter)",
    )


def _read_header(reader: LineReader) -> _Header:
    """Read from after the title through the line `Atoms # style`, and set the row count."""
    box_values: _BoxValues = {}
    type_numbers = {}
    section = None
    has_row_count = False
    while section != "Atoms":
        content, _, comment = reader.require_line("the Atoms section").partition("#")
        words = content.split()
        if words[0][0].isupper() and not any(word[0].isdigit() for word in words):
            section = " ".join(words)
        elif section == "Atom Type Labels":
            type_numbers[words[-1]] = words[0]
        elif section is not None:
            continue
        elif words[1:] == ["atoms"]:
            reader.set_row_count(words[0])
            has_row_count = True
        elif has_row_count or any(word.isalpha() for word in words):
            box_values |= _parse_box_line(reader, " ".join(words))
        else:
            raise reader.make_error(
                f"expected the header of a LAMMPS data file, but found {content!r:.80}; for a"
                ' table, pass format="txt" (--format txt)'
            )
    if not has_row_count:
        raise reader.make_error("expected a line such as '64 atoms' in the header, after the title")
    atom_style = comment.split()[0] if comment.strip() else ""
    return _Header(box_values, type_numbers, atom_style.removesuffix("/kk"))  # the Kokkos variant


def _parse_box_line(reader: LineReader, line: str) -> _BoxValues:
    """Return the values of a header line such as "0 8 xlo xhi", or {} for any other keyword."""
    return {
        keyword: reader.parse_numbers(line.removesuffix(keyword), f"{count} numbers", count)
        for keyword, count in _VALUE_COUNTS_BY_KEYWORD.items()
        if line.endswith(keyword)
    }


def _get_style_columns(atom_style: str, width: int) -> ColumnNames:
    """Return the column names of `atom_style`, and check them against the rows' `width`."""
    if not atom_style and width == 5:  # the only unambiguous width: 7 may be sphere or full
        atom_style = "atomic"
    if atom_style not in _COLUMNS_BY_ATOM_STYLE:
        cause = "no style, as in 'Atoms # sphere'"
        if atom_style:
            cause = f"the unsupported style {atom_style!r:.40}"
        raise ValueError(
            f"the Atoms section has {cause}; name the columns with columns= (--columns), as in"
            f' "{_COLUMNS_BY_ATOM_STYLE["sphere"]}"'
        )
    names = tuple(_COLUMNS_BY_ATOM_STYLE[atom_style].split())
    if width not in (len(names), len(names) + _IMAGE_FLAG_COUNT):
        raise ValueError(
            f"the atoms have {width} columns, which the style {atom_style} does not have, so the"
            f" file is truncated or mislabeled; {COLUMNS_HINT}"
        )
    return names


def _make_box(box_values: _BoxValues, boundary: Boundary) -> FileBox:
    values = {keyword: np.array(value, float) for keyword, value in _DEFAULT_BOX_VALUES.items()}
    values |= box_values
    if "avec" in values and "bvec" in values:
        edges = np.array([values["avec"], values["bvec"], values["cvec"]])
        return FileBox(edges, values["abc origin"], boundary)
    if not all(keyword in values for keyword in _BOUND_KEYWORDS):
        return FileBox(boundary=boundary)
    low, high = np.array([values[keyword] for keyword in _BOUND_KEYWORDS]).T
    return FileBox(lammps_common.make_edges(high - low, values["xy xz yz"]), low, boundary)


def write_frames(file: IO[str], configurations: Iterable[Configuration]) -> None:
    """Write one configuration for `atom_style sphere`, with density 1.

    Each row ends in three image flags of 0, so any truncation of a row is detected.
    """
    configuration = get_single_configuration(configurations, "a LAMMPS data file")
    particle_count, dim = configuration.positions.shape
    types = configuration.species + np.int64(1)
    boundary_metadata = comment_line.format_boundary(configuration.boundary)
    file.write(
        f"LAMMPS data file, units = {lammps_common.get_style(configuration.unit)},"
        f" {comment_line.DIMENSION_KEY}={dim} {boundary_metadata}\n\n"
        f"{particle_count} atoms\n{types.max()} atom types\n\n"
    )
    all_bounds = lammps_common.format_bounds(configuration.lengths)
    for bounds, keyword in zip(all_bounds, _BOUND_KEYWORDS, strict=True):
        file.write(f"{bounds} {keyword}\n")
    file.write("\nAtoms # sphere\n\n")
    ids = np.arange(1, particle_count + 1)
    diameters = row_writer.format_sizes(2 * configuration.radii)
    template = f"%d %d %s 1.0 {row_writer.make_coordinates_template(dim)} 0 0 0\n"
    row_writer.write_rows(file, template, [ids, types, diameters, *configuration.positions.T])
