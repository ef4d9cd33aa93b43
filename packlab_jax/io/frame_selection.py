"""Loading the frames that `frame=` selects, in any format."""

import contextlib
import itertools
import sys
from collections.abc import Generator
from pathlib import Path

import numpy as np

from packlab_jax.io.formats import Reader
from packlab_jax.io.frame import Frame
from packlab_jax.io.size_limits import MAX_BYTES_PER_PARTICLE
from packlab_jax.io.text_streams import GZIP_ERRORS
from packlab_jax.runtime.memory import check_memory_fits

# The memory check counts the frames, which adds 25% to the time for text, so small reads skip it.
_MAX_UNCHECKED_PARTICLES = 2**20
_MIN_PARTICLES_PER_FRAME = 16  # a `Frame` itself takes the memory of this many particles


def load_frames(path: Path, reader: Reader, frame: int | slice) -> list[Frame]:
    """Return the selected frames, in the order of the selection.

    Reading stops after the last selected frame, so frames before a corrupt one remain readable.
    """
    indices = _resolve_indices(path, reader, frame)
    stop = max(indices[0], indices[-1]) + 1 if indices else 0
    frames: list[Frame] = []
    with contextlib.closing(_scan_frames(path, reader, indices)) as scan:
        for loaded in filter(None, itertools.islice(scan, stop)):
            frames.append(loaded)
            particle_count = max(len(frames[0].positions), _MIN_PARTICLES_PER_FRAME)
            has_reached_limit = len(frames) == _MAX_UNCHECKED_PARTICLES // particle_count + 1
            if has_reached_limit and len(frames) < len(indices):
                existing_indices = range(count_frames(path, reader, stop))
                selected_count = sum(index in indices for index in existing_indices)
                _check_frames_fit(path, selected_count, particle_count)
    if not frames:
        frame_count = count_frames(path, reader)
        if not frame_count:
            raise ValueError(f"{path} is empty.")
        raise ValueError(f"{path} has frames 0 to {frame_count - 1}, but frame is {frame}.")
    return frames if indices.step > 0 else frames[::-1]


def count_frames(path: Path, reader: Reader, max_count: int | None = None) -> int:
    """Count the frames by skipping them, and stop at `max_count`."""
    return sum(1 for _ in itertools.islice(_scan_frames(path, reader, range(0)), max_count))


def _resolve_indices(path: Path, reader: Reader, frame: int | slice) -> range:
    """Return the selected indices, which may extend past the last frame.

    Only a selection relative to the end of the file requires counting the frames.
    """
    selection = frame if isinstance(frame, slice) else slice(frame, frame + 1 or None)
    is_from_end = min(selection.start or 0, selection.stop or 0, selection.step or 0) < 0
    frame_count = count_frames(path, reader) if is_from_end else sys.maxsize
    return range(frame_count)[selection]


def _check_frames_fit(path: Path, frame_count: int, particle_count: int) -> None:
    hint = f"read fewer than {frame_count:,} frames of {path} at a time, with a slice"
    check_memory_fits({hint: MAX_BYTES_PER_PARTICLE * particle_count * frame_count})


def _scan_frames(path: Path, reader: Reader, indices: range) -> Generator[Frame | None, None, None]:
    """Yield each frame in `indices`, and None for each other. Errors gain the path and frame."""
    index = 0
    try:
        for handle in reader(path):
            with np.errstate(all="ignore"):  # Packing rejects non-finite values
                frame = handle.load() if index in indices else handle.skip()
            yield frame
            index += 1
    except UnicodeDecodeError:
        raise ValueError(f"{path}: the text is not UTF-8; save it in that encoding.") from None
    except GZIP_ERRORS as error:
        raise _make_frame_error(path, index, f"the gzip data is corrupt ({error})") from None
    except ValueError as error:
        raise _make_frame_error(path, index, str(error)) from None


def _make_frame_error(path: Path, index: int, cause: str) -> ValueError:
    message = f"{path}, frame {index}: {cause.rstrip('.')}."
    if index > 0:
        message += f" To read the frames before it, pass frame={index - 1} or a slice."
    return ValueError(message)
