"""Reading HOOMD-blue's GSD, including the float64 copies that `gsd_writer` logs.

This module reads chunks through `gsd.fl`, because `gsd.hoomd` would allocate every absent field
for as many particles as a header claims.
"""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gsd import fl
from jaxtyping import Float, Shaped

from packlab_jax.core.boundary import Boundary, Periodic
from packlab_jax.io import gsd_writer
from packlab_jax.io.frame import FileBox, Frame, FrameHandle
from packlab_jax.io.gsd_writer import StandardChunks
from packlab_jax.io.size_limits import check_claimed_count

_POSITION_BYTES = 12
_DEFAULT_RADIUS = 0.5


class _ChunkReader:
    """Reads the chunks of an open file. A chunk that a frame lacks is taken from frame 0."""

    def __init__(self, file: Any, file_bytes: int) -> None:
        self.file = file
        self.file_bytes = file_bytes
        self._first_frame_cache: dict[str, np.ndarray | None] = {}

    def read_chunk(
        self, index: int, name: str, shape: tuple[int, ...] | None = None, default: Any = None
    ) -> Any:
        """Return the chunk `name` of frame `index`, which must have `shape` if that is given."""
        own_chunk = self._read_own_chunk(index, name) if index else self._read_first_chunk(name)
        chunk = self._read_first_chunk(name) if own_chunk is None else own_chunk
        if chunk is not None and shape in (None, chunk.shape):
            return chunk
        if own_chunk is not None:  # frame 0 may have another shape, since N can change
            raise ValueError(f"{name} has shape {own_chunk.shape}, and not {shape}")
        return default

    def _read_first_chunk(self, name: str) -> np.ndarray | None:
        if name not in self._first_frame_cache:
            self._first_frame_cache[name] = self._read_own_chunk(0, name)
        return self._first_frame_cache[name]

    def _read_own_chunk(self, index: int, name: str) -> np.ndarray | None:
        try:
            if not self.file.chunk_exists(index, name):
                return None
            return np.asarray(self.file.read_chunk(index, name))
        except (RuntimeError, MemoryError, OSError) as error:
            raise ValueError(f"{name} is truncated or corrupt ({error})") from None


class _Sizes(NamedTuple):
    radii: Float[np.ndarray, " n"] | None  # None if the frame does not store them
    can_be_spheres: bool = True


_NOT_SPHERES = _Sizes(None, can_be_spheres=False)


def iter_frames(path: Path) -> Iterator[FrameHandle]:
    file_bytes = path.stat().st_size
    try:
        file = fl.open(str(path), "r")
    except (RuntimeError, MemoryError) as error:
        raise ValueError(f"the file is truncated, or is not GSD ({error})") from None
    with file:
        if file.schema != "hoomd" or file.schema_version >= (3, 0):
            raise ValueError(
                f"the schema is {file.schema} {file.schema_version}, and not HOOMD's 1 or 2"
            )
        if file.nframes > file_bytes:
            raise ValueError(
                f"the file claims {file.nframes:,} frames, which {file_bytes:,} bytes cannot hold"
            )
        reader = _ChunkReader(file, file_bytes)
        for index in range(file.nframes):
            yield FrameHandle(functools.partial(_read_frame, reader, index))


def _read_frame(reader: _ChunkReader, index: int) -> Frame:
    read_chunk = functools.partial(reader.read_chunk, index)
    count = int(read_chunk("particles/N", (1,), default=[0])[0])
    check_claimed_count(count, _POSITION_BYTES, reader.file_bytes)
    # gsd omits any chunk that equals the schema's default.
    box = read_chunk("configuration/box", (6,), default=np.array([1.0, 1, 1, 0, 0, 0]))
    positions = read_chunk("particles/position", (count, 3), np.zeros((count, 3), np.float32))
    types = read_chunk("particles/typeid", (count,), default=np.zeros(count, np.uint32))
    diameters = read_chunk("particles/diameter", (count,))
    logged_flags = read_chunk(gsd_writer.LOGGED_PERIODIC, default=np.zeros(0))
    logged_periodic = tuple(logged_flags.astype(bool).ravel().tolist())  # empty in others' files

    frame = None
    if count and 1 <= len(logged_periodic) <= 3:
        stored_diameters = np.ones(count, np.float32) if diameters is None else diameters
        standard = StandardChunks(box, positions, stored_diameters)
        frame = _read_logged_frame(reader, index, standard, len(logged_periodic))
    if frame is None:
        is_2d = bool(read_chunk("configuration/dimensions", (1,)) == 2)
        sizes = _read_sizes(reader, index, types, diameters)
        frame = _make_standard_frame(box, positions, is_2d, sizes)

    periodic: Periodic = (*logged_periodic, True, True, True)[:3]
    open_flag = read_chunk(gsd_writer.LOGGED_IS_OPEN)
    boundary = Boundary(periodic, is_open=open_flag is not None and bool(open_flag.any()))
    unit_bytes = read_chunk(gsd_writer.LOGGED_UNIT)
    return frame._replace(
        box=frame.box._replace(boundary=boundary),
        labels=types,
        dim=len(logged_periodic) or frame.dim,
        unit=None if unit_bytes is None else unit_bytes.tobytes().decode(),
    )


def _read_logged_frame(
    reader: _ChunkReader, index: int, standard: StandardChunks, dim: int
) -> Frame | None:
    """Return the float64 copy, or None if it is absent or does not round to `standard`.

    The two differ if another program has changed the frame and kept the log.
    """
    count = len(standard.positions)
    lengths = reader.read_chunk(index, gsd_writer.LOGGED_LENGTHS, (dim,))
    radii = reader.read_chunk(index, gsd_writer.LOGGED_RADII)
    positions = reader.read_chunk(index, gsd_writer.LOGGED_POSITIONS)
    if lengths is None or np.shape(radii) != (count,):
        return None
    if positions is None or positions.size != count * dim:
        return None
    positions = positions.reshape(count, dim)
    expected = gsd_writer.make_standard_chunks(positions, radii, lengths)
    if not all(map(np.array_equal, standard, expected)):
        return None
    box = FileBox(np.diag(lengths), corner=np.pad(-lengths / 2, (0, 3 - dim)))
    return Frame(positions, radii, box, is_native=True)


def _make_standard_frame(
    box: Shaped[np.ndarray, " 6"],
    centered_positions: Shaped[np.ndarray, "n 3"],
    is_2d: bool,
    sizes: _Sizes,
) -> Frame:
    """Convert HOOMD-blue's box, with its tilt factors, and positions relative to its center."""
    lx, ly, lz, xy, xz, yz = box.astype(float)
    edges = np.array([[lx, 0, 0], [xy * ly, ly, 0], [xz * lz, yz * lz, lz]])
    dim = None if lz in (0, 1) else 3  # at these depths, a 2D system may be labeled as 3D
    if is_2d:
        edges[2] = 0
        dim = 2
    center = edges.sum(0) / 2
    positions = centered_positions.astype(float)
    for axis in range(3):  # faster than broadcasting over an axis of length 3
        positions[:, axis] += center[axis]
    return Frame(
        positions,
        sizes.radii,
        FileBox(edges, corner=-center),
        dim=dim,
        default_radius=_DEFAULT_RADIUS if sizes.can_be_spheres else None,
        missing_radii_message="the file has no sizes (its shapes are not spheres)",
    )


def _read_sizes(
    reader: _ChunkReader,
    index: int,
    types: Shaped[np.ndarray, " n"],
    diameters: Shaped[np.ndarray, " n"] | None,
) -> _Sizes:
    """Return the radii from the shapes of the types, or else from `diameters`.

    Shapes take precedence because a hard-particle simulation uses them and ignores the diameters.
    """
    radii_from_diameters = None if diameters is None else diameters / np.float64(2)
    shape_radii = _read_shape_radii(reader, index, types)
    if shape_radii is not None:
        has_no_shape = np.isnan(shape_radii)
        if np.isinf(shape_radii).any():
            return _NOT_SPHERES
        if radii_from_diameters is not None:
            return _Sizes(np.where(has_no_shape, radii_from_diameters, shape_radii))
        if not has_no_shape.all():
            return _NOT_SPHERES if has_no_shape.any() else _Sizes(shape_radii)
    hpmc_names = reader.file.find_matching_chunk_names("state/hpmc/")
    if not all(name.startswith("state/hpmc/integrate") for name in hpmc_names):
        return _NOT_SPHERES  # the parameters of another shape are stored
    if radii_from_diameters is not None:
        return _Sizes(radii_from_diameters)
    # When gsd saves one of our frames again, it omits diameters that are all 1 but keeps the log.
    logged_radii = reader.read_chunk(index, gsd_writer.LOGGED_RADII)
    has_default_radii = np.array_equal(logged_radii, np.full(len(types), _DEFAULT_RADIUS))
    return _Sizes(logged_radii if has_default_radii else None)


def _read_shape_radii(
    reader: _ChunkReader, index: int, types: Shaped[np.ndarray, " n"]
) -> Float[np.ndarray, " n"] | None:
    """Return `_get_sphere_radius` of each particle's shape, or None if no type has a shape."""
    radii_by_type = reader.read_chunk(index, "state/hpmc/sphere/radius")
    if radii_by_type is None:
        encoded_shapes = reader.read_chunk(index, "particles/type_shapes", default=[])
        shapes = [json.loads(row.tobytes().rstrip(b"\0") or b"{}") for row in encoded_shapes]
        if not any(shapes):
            return None
        radii_by_type = list(map(_get_sphere_radius, shapes))
    if types.max(initial=0) >= len(radii_by_type):
        raise ValueError(f"the frame has type {types.max()}, but only {len(radii_by_type)} shapes")
    return np.array(radii_by_type, float)[types]


def _get_sphere_radius(shape: Any) -> float:
    """Return the radius of a sphere or disk, NaN for an empty shape, and infinity for any other."""
    with contextlib.suppress(KeyError, TypeError):
        if shape["type"] in ("Sphere", "Disk"):
            return float(shape["diameter"]) / 2
    return np.inf if shape else np.nan
