"""The .sph and .dsk snapshots of event-driven codes.

Each frame is the particle count, the box lengths, and then one row `type x y z radius` each.
"""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from packlab_jax.io import columns
from packlab_jax.io.frame import FileBox, Frame, FrameHandle
from packlab_jax.io.line_reader import LineReader, open_line_reader
from packlab_jax.io.row_parser import RowParser

_COLUMN_NAMES = ("type", "x", "y", "z", "radius")


def iter_frames(path: Path, dim: int) -> Iterator[FrameHandle]:
    with open_line_reader(path) as reader:
        while count_line := reader.read_line():
            reader.set_row_count(count_line.removeprefix("&").strip())
            box_line = reader.require_line("the box")
            box = FileBox()
            if not box_line.startswith("ball"):
                box = FileBox(np.diag(reader.parse_numbers(box_line, "the box lengths", dim, 3)))
            yield FrameHandle(functools.partial(_read_frame, reader, box, dim), reader.skip_rows)


def _read_frame(reader: LineReader, box: FileBox, dim: int) -> Frame:
    width = len(_COLUMN_NAMES)
    records = reader.read_records(RowParser(width, columns.select_columns(_COLUMN_NAMES, width)))
    frame = columns.make_frame(records, box, dim)
    return frame._replace(
        positions=frame.positions[:, :dim],  # the z of a disk is arbitrary
        missing_box_message="the container is a ball, and only rectangular boxes are supported",
    )
