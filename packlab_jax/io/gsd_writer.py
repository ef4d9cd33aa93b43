"""Writing HOOMD-blue's GSD, in schema 1.4 as HOOMD-blue does.

GSD stores float32 diameters, and float32 positions in a box centered on the origin. That rounding
would make touching particles overlap, so our files also log float64 copies, with the boundary
conditions and the unit.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gsd import fl
from jaxtyping import Float

from packlab_jax import __version__
from packlab_jax.io.configuration import Configuration

LOGGED_POSITIONS = "log/particles/packlab_jax/position"
LOGGED_RADII = "log/particles/packlab_jax/radius"
LOGGED_LENGTHS = "log/packlab_jax/box"
LOGGED_PERIODIC = "log/packlab_jax/periodic"
LOGGED_IS_OPEN = "log/packlab_jax/is_open"
LOGGED_UNIT = "log/packlab_jax/unit"

# Any other chunk is omitted where it equals that of frame 0, to which readers fall back.
_CHUNKS_IN_EVERY_FRAME = ("configuration/step", "particles/position", LOGGED_POSITIONS)
_MAX_TYPES = 2**20
_BLOCK_ROWS = 4096


class StandardChunks(NamedTuple):
    """The float32 arrays that other programs read."""

    box: Float[np.ndarray, " 6"]  # three lengths and three tilt factors
    positions: Float[np.ndarray, "n 3"]  # relative to the center of the box
    diameters: Float[np.ndarray, " n"]


def write_frames(path: Path, configurations: Iterable[Configuration]) -> None:
    first_chunks: dict[str, np.ndarray] = {}
    try:
        with fl.open(str(path), "w", f"packlab_jax {__version__}", "hoomd", [1, 4]) as file:
            for step, configuration in enumerate(configurations):
                chunks = _make_chunks(step, configuration)
                for name, chunk in chunks.items():
                    is_required = step == 0 or name in _CHUNKS_IN_EVERY_FRAME
                    if is_required or not np.array_equal(chunk, first_chunks[name]):
                        file.write_chunk(name, np.ascontiguousarray(chunk))  # or gsd logs a warning
                file.end_frame()
                if step == 0:
                    first_chunks = chunks
    except RuntimeError as error:  # gsd's type for a failed write
        raise OSError(str(error)) from error


def make_standard_chunks(
    positions: Float[np.ndarray, "n d"],
    radii: Float[np.ndarray, " n"],
    lengths: Float[np.ndarray, " d"],
) -> StandardChunks:
    """Center and round a configuration. GSD has no 1D, so rods lie in a 2D strip."""
    particle_count, dim = positions.shape
    box = np.zeros(6, np.float32)
    box[:dim] = lengths
    if dim == 1:
        box[1] = 4 * radii.max()
    # Tile to whole blocks of rows, since NumPy broadcasts slowly over an axis of length 3.
    repetitions = (min(particle_count, _BLOCK_ROWS), 1)
    box_centers = np.tile(lengths / 2, repetitions)
    # HOOMD-blue rejects a center on the upper face.
    upper_limits = np.tile(np.nextafter(box[:dim] / 2, np.float32(0)), repetitions)
    centered = np.zeros((particle_count, 3), np.float32)
    for start in range(0, particle_count, _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        block = positions[rows]
        rounded = (block - box_centers[: len(block)]).astype(np.float32)
        np.minimum(rounded, upper_limits[: len(block)], out=centered[rows, :dim])
    return StandardChunks(box, centered, np.multiply(radii, 2, dtype=np.float32))


def _make_chunks(step: int, configuration: Configuration) -> dict[str, np.ndarray]:
    standard = make_standard_chunks(
        configuration.positions, configuration.radii, configuration.lengths
    )
    boundary = configuration.boundary
    chunks: dict[str, np.ndarray] = {
        "configuration/step": np.array([step], np.uint64),
        "configuration/dimensions": np.array([max(boundary.dim, 2)], np.uint8),
        "configuration/box": standard.box,
        "particles/N": np.array([len(configuration.radii)], np.uint32),
        "particles/types": _encode_type_names(int(configuration.species.max()) + 1),
        "particles/typeid": configuration.species.view(np.uint32),
        "particles/diameter": standard.diameters,
        "particles/position": standard.positions,
        LOGGED_POSITIONS: configuration.positions,
        LOGGED_RADII: configuration.radii,
        LOGGED_LENGTHS: configuration.lengths,
        LOGGED_PERIODIC: np.array(boundary.periodic, np.uint8),
    }
    if boundary.is_open:
        chunks[LOGGED_IS_OPEN] = np.ones(1, np.uint8)
    if configuration.unit:
        chunks[LOGGED_UNIT] = np.frombuffer(configuration.unit.encode(), np.uint8)
    return chunks


def _encode_type_names(type_count: int) -> np.ndarray:
    """Return the names A to Z and then T26, T27 and so on, as rows of null-padded bytes."""
    if type_count > _MAX_TYPES:
        raise ValueError(f"species go up to {type_count - 1:,}; GSD takes {_MAX_TYPES:,} types.")
    names = [chr(ord("A") + index) if index < 26 else f"T{index}" for index in range(type_count)]
    return np.array(names, "S9").view(np.int8).reshape(type_count, -1)
