"""The table of formats, and the selection of one by `format=`, file name or first lines."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from packlab_jax.core.arguments import check_choice
from packlab_jax.io import (
    extxyz,
    gsd_reader,
    gsd_writer,
    lammps_data,
    lammps_dump,
    packlab_npz,
    sph,
    table_lines,
    table_reader,
    table_writer,
    text_streams,
    xyzd,
)
from packlab_jax.io.columns import ColumnNames
from packlab_jax.io.configuration import Configuration
from packlab_jax.io.frame import FrameHandle

Reader = Callable[[Path], Iterator[FrameHandle]]
Writer = Callable[[Path, Iterable[Configuration]], None]


class _Format(NamedTuple):
    """The functions and properties of a file format.

    Attributes:
        read: A `Reader`. If `has_columns`, it also takes the keyword `column_names`.
        write: A `Writer`, or None for a read-only format. If `is_text`, it takes an open text
            file instead of a path.
        is_text: Whether the format is text, which may be gzipped.
        has_columns: Whether `columns=` applies.
    """

    read: Callable[..., Iterator[FrameHandle]]
    write: Callable[[Any, Iterable[Configuration]], None] | None = None
    is_text: bool = True
    has_columns: bool = True


def _make_table_format(delimiter: str) -> _Format:
    write = functools.partial(table_writer.write_delimited, delimiter=delimiter)
    return _Format(table_reader.iter_text_frames, write)


_EXTXYZ = _Format(extxyz.iter_frames, extxyz.write_frames)
_LAMMPS_DUMP = _Format(lammps_dump.iter_frames, lammps_dump.write_frames)
_LAMMPS_DATA = _Format(lammps_data.iter_frames, lammps_data.write_frames)
_FORMATS = {  # by suffix
    "gsd": _Format(
        gsd_reader.iter_frames, gsd_writer.write_frames, is_text=False, has_columns=False
    ),
    "xyz": _EXTXYZ,
    "extxyz": _EXTXYZ,
    "dump": _LAMMPS_DUMP,
    "lammpstrj": _LAMMPS_DUMP,
    "atom": _LAMMPS_DUMP,
    "liggghts": _LAMMPS_DUMP,
    "data": _LAMMPS_DATA,
    "lmp": _LAMMPS_DATA,
    "csv": _make_table_format(","),
    "tsv": _make_table_format("\t"),
    "txt": _make_table_format(" "),
    "dat": _make_table_format(" "),
    "pos": _Format(table_reader.iter_text_frames, table_writer.write_pos),
    "npy": _Format(table_reader.iter_npy_frames, table_writer.write_npy, is_text=False),
    "npz": _Format(
        packlab_npz.iter_frames, packlab_npz.write_frames, is_text=False, has_columns=False
    ),
    "sph": _Format(functools.partial(sph.iter_frames, dim=3), has_columns=False),
    "dsk": _Format(functools.partial(sph.iter_frames, dim=2), has_columns=False),
    "xyzd": _Format(xyzd.iter_frames, is_text=False, has_columns=False),
}
_GENERIC_SUFFIXES = ("txt", "dat")  # a LAMMPS prefix, as in dump.melt.txt, takes precedence
_MAX_SIGNATURE_LINES = 64
_MAX_SIGNATURE_LINE_LENGTH = 4096


def select_reader(path: Path, format_name: str | None, column_names: ColumnNames | None) -> Reader:
    """Return the reader of `format_name`, which is inferred from the file if it is None."""
    if format_name is None:
        format_name = _infer_from_name(path)
        if format_name is None or _FORMATS[format_name].is_text:
            format_name = _infer_from_content(path, default=format_name)
    format_name = _check_format(path, format_name, _FORMATS)
    file_format = _FORMATS[format_name]
    if column_names is None:
        return file_format.read
    if not file_format.has_columns:
        raise ValueError(
            f"columns is given, but the format {format_name} has a fixed layout; omit columns."
        )
    return functools.partial(file_format.read, column_names=column_names)


def select_writer(path: Path, format_name: str | None) -> Writer:
    """Return the writer of `format_name`, which is inferred from `path` if it is None."""
    writers = {name: entry.write for name, entry in _FORMATS.items() if entry.write}
    if format_name is None and (inferred_name := _infer_from_name(path)) in writers:
        format_name = inferred_name
    format_name = _check_format(path, format_name, writers)
    write_frames = writers[format_name]

    def write_text(temporary_path: Path, configurations: Iterable[Configuration]) -> None:
        with text_streams.create_text_file(temporary_path, text_streams.is_gzipped(path)) as file:
            write_frames(file, configurations)

    return write_text if _FORMATS[format_name].is_text else write_frames


def _check_format(path: Path, format_name: Any, choices: Collection[str]) -> str:
    """Return `format_name` in lower case and without a dot. Raise unless it is in `choices`."""
    if format_name is None:
        suffixes = ", ".join(f".{suffix}" for suffix in choices)
        raise ValueError(
            f"path is {str(path)!r}; it must end in one of {suffixes}, or format= (--format) must"
            " name one of them."
        )
    if isinstance(format_name, str):
        format_name = format_name.lower().removeprefix(".")
    check_choice("format", format_name, choices)
    if text_streams.is_gzipped(path) and not _FORMATS[format_name].is_text:
        raise ValueError(
            f"path is {str(path)!r}, but only text formats are gzipped, not {format_name}."
        )
    return format_name


def _infer_from_name(path: Path) -> str | None:
    """Return the format of the suffix, or of a prefix in LAMMPS's convention, as in dump.melt."""
    file_name = path.name.lower().removesuffix(".gz")
    suffix = Path(file_name).suffix.removeprefix(".")
    if suffix in _FORMATS and suffix not in _GENERIC_SUFFIXES:
        return suffix
    if re.match(r"dump\d*(\.|$)", file_name) and suffix != "bin":
        return "dump"
    return suffix if suffix in _FORMATS else None


def _infer_from_content(path: Path, default: str | None) -> str | None:
    """Return the format whose signature is in the first lines, or else `default`."""
    lines: list[str] = []
    # The reader reports these errors later, with the index of the frame.
    with (
        contextlib.suppress(ValueError, *text_streams.GZIP_ERRORS),
        text_streams.open_text_file(path) as file,
    ):
        all_lines = iter(functools.partial(file.readline, _MAX_SIGNATURE_LINE_LENGTH), "")
        lines += filter(str.strip, itertools.islice(all_lines, _MAX_SIGNATURE_LINES))
    if not lines:
        return default
    if re.match(r"\s*ITEM:\s+(TIME|UNITS|NUMBER)", lines[0]):
        return "dump"
    if any(re.match(r"[^#]*\d\s+xlo\s+xhi\s*(#|$)", line) for line in lines):
        return "data"
    if default in ("xyz", "data") and table_lines.is_numeric_row(lines[0]):
        return "txt"  # these formats would start with a particle count or a title
    return default
