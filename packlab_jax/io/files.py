"""The public functions `read` and `write`."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from packlab_jax.box import Box
from packlab_jax.core.arguments import check_count
from packlab_jax.io import formats, frame_selection
from packlab_jax.io.assembly import assemble_packing
from packlab_jax.io.atomic import PathLike, replace_atomically
from packlab_jax.io.columns import parse_columns_argument
from packlab_jax.io.configuration import iter_configurations
from packlab_jax.io.frame import ReadOptions
from packlab_jax.packing import Packing
from packlab_jax.units import Length

_MIN_FRAME_INDEX = -(2**62)


def read(
    path: PathLike,
    *,
    frame: int | slice = -1,
    format: str | None = None,
    columns: str | Sequence[str] | None = None,
    radius: Length | None = None,
    box: Box | Literal["open"] | None = None,
    origin: Length | None = None,
    unit: Any = None,
) -> Packing:
    """Read one configuration, or a range of frames, from a file.

    A center at x in the file is placed at x - origin, modulo the box length on a periodic axis.
    Particles may overlap. Lengths are quantities if the file or `unit` gives a unit, and plain
    numbers otherwise; `radius`, `box` and `origin` must be of the same kind.

    Args:
        path: The file. A text format may be gzipped, with a name that ends in `.gz`.
        frame: A frame index or a slice. Default: -1, the last frame.
        format: A suffix such as "csv", "dump" or "xyz". Default: inferred from the file's name
            and first lines.
        columns: The column names in order, as in "radius x y z". `_` skips a column, and any
            further columns are ignored. Default: the file's header.
        radius: [length] One value, one per species, or one per particle. Default: the file's.
        box: A `Box`, or "open" for a cluster or a field of view. Default: the file's.
        origin: [length] The box's low corner in the file's coordinates: one value, or one per
            axis. Default: the file's, or 0 if it has none.
        unit: The unit of the file's numbers, such as "nm". Default: the file's, if it has one.

    Returns:
        A `Packing` with positions of shape (N, d), or (1, frames, N, d) if `frame` is a slice.

    Raises:
        ValueError: If the file is malformed, with the frame and line; if its sizes, columns, box
            or origin are missing or ambiguous, with the argument to pass; or if `frame` is out of
            range.
        TypeError: If an argument has the wrong type, or if only some lengths have a unit.
        OSError: If the file cannot be opened.

    Example:
        >>> np.savetxt("disks.txt", [[1, 1, 0.5], [3, 2, 0.5]])
        >>> packing = pj.read("disks.txt", columns="x y radius", box=pj.Box([4, 4]))
        >>> packing.positions.tolist()
        [[1.0, 1.0], [3.0, 2.0]]
    """
    options = ReadOptions(
        format=format, columns=columns, radius=radius, box=box, origin=origin, unit=unit
    )
    return read_packing(path, frame, options)


def write(path: PathLike, packing: Packing, *, format: str | None = None) -> None:
    """Write `packing` to a file at full precision, in the unit of its radii.

    Positions are wrapped into the box. An existing file is replaced atomically.

    Args:
        path: The file. A text format is gzipped if the name ends in `.gz`.
        packing: One configuration, or a stack, which is stored as frames, chain after chain.
        format: A suffix such as "csv", "data" or "xyz". Default: the suffix of `path`.

    Returns:
        None.

    Raises:
        ValueError: If the format is unknown or cannot represent `packing`, or the stack is empty.
        TypeError: If `path` is not a path, or `packing` is not a `Packing`.
        OSError: If the file cannot be written; `PermissionError` if it is read-only.

    Example:
        >>> pj.write("rods.xyz", pj.Packing([[1], [3]], 0.5, pj.Box([4])))
        >>> pj.read("rods.xyz").radii.tolist()
        [0.5, 0.5]
    """
    path = _convert_path(path)
    if not isinstance(packing, Packing):
        raise TypeError(f"packing is {packing!r:.60}; give a Packing, such as run.final.")
    if not math.prod(packing.shape):
        raise ValueError(f"packing has shape {packing.shape}, so it has no configuration to write.")
    write_configurations = formats.select_writer(path, format)
    with replace_atomically(path) as temporary_path:
        write_configurations(temporary_path, iter_configurations(packing))


def read_packing(path: PathLike, frame: int | slice, options: ReadOptions) -> Packing:
    """Implement `read`. The command line calls this directly, to pass `options.walls`."""
    path = _convert_path(path)
    is_stack = isinstance(frame, slice)
    if not is_stack:
        frame = check_count("frame", frame, minimum=_MIN_FRAME_INDEX)
    frames = frame_selection.load_frames(path, _select_reader(path, options), frame)
    try:
        with np.errstate(over="ignore", invalid="ignore"):  # Packing rejects non-finite values
            return assemble_packing(frames, is_stack, options)
    except ValueError as error:
        raise ValueError(f"{path}: {str(error).rstrip('.')}.") from None


def count_frames(path: Path, options: ReadOptions | None = None) -> int:
    """Return the number of frames in a file. Only `options.format` and `columns` are used."""
    return frame_selection.count_frames(path, _select_reader(path, options or ReadOptions()))


def _convert_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is {path!r:.60}; give a file name, as a str or a Path.")
    return Path(path).expanduser()


def _select_reader(path: Path, options: ReadOptions) -> formats.Reader:
    path.open("rb").close()  # a missing file then raises the same error in every format
    return formats.select_reader(path, options.format, parse_columns_argument(options.columns))
