"""PackingGeneration's .xyzd: float64 rows of `x y z diameter`, with the box in sidecar files."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Float

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import compute_ball_volume
from packlab_jax.io.frame import FileBox, Frame, FrameHandle
from packlab_jax.io.size_limits import check_particle_count
from packlab_jax.states.overlap_checks import OVERLAP_TOLERANCE

_ROW_BYTES = 32
_REPORT_ROUNDING_ERROR = 5.001e-7  # a .nfo has six decimals


class _SidecarFiles:
    """The generator's report (.nfo) and input (generation.conf), with lines of `key: numbers`."""

    def __init__(self, path: Path) -> None:
        siblings = {sibling.name.lower(): sibling for sibling in path.parent.iterdir()}
        names = (f"{path.stem.lower()}.nfo", "packing.nfo", "generation.conf")  # by precedence
        self._texts = {
            name: siblings[name].read_text(encoding="utf-8-sig")
            for name in names
            if name in siblings
        }

    def find_numbers(self, key_pattern: str, count: int = 1) -> Float[np.ndarray, " count"] | None:
        """Return `count` numbers from the first line whose key matches, or None if none does."""
        line_pattern = re.compile(rf"^[ \t]*(?:{key_pattern})[ \t]*:(.*)", re.M | re.I)
        for name, text in self._texts.items():
            if match := line_pattern.search(text):
                try:
                    return np.array(match[1].split()[:count], float).reshape(count)
                except ValueError:
                    raise ValueError(
                        f"expected {count} numbers in {name}, but found {match[0].strip()!r:.80}"
                    ) from None
        return None


def iter_frames(path: Path) -> Iterator[FrameHandle]:
    yield FrameHandle(functools.partial(_read_frame, path))


def _read_frame(path: Path) -> Frame:
    file_bytes = path.stat().st_size
    if file_bytes % _ROW_BYTES or not file_bytes:
        raise ValueError(
            f"the file has {file_bytes:,} bytes, and not {_ROW_BYTES} for each sphere, so it is"
            " truncated"
        )
    check_particle_count(file_bytes // _ROW_BYTES)
    rows = np.fromfile(path, "<f8").reshape(-1, 4)
    positions = rows[:, :3]
    radii = rows[:, 3] / 2
    sidecars = _SidecarFiles(path)
    lengths = _find_box_lengths(sidecars)
    if lengths is None:
        message = (
            "the file has no box, and no packing.nfo or generation.conf beside it gives one to five"
            " digits"
        )
        return Frame(positions, radii, FileBox(), dim=3, missing_box_message=message)
    if mismatch := _describe_mismatch(sidecars, len(rows)):
        return Frame(positions, radii, FileBox(), dim=3, missing_box_message=mismatch)
    if "init" not in path.stem.lower():
        radii = _scale_to_final_porosity(radii, lengths, sidecars)
    return Frame(positions, radii, FileBox(np.diag(lengths)), dim=3)


def _find_box_lengths(sidecars: _SidecarFiles) -> Float[np.ndarray, " 3"] | None:
    """Return the box lengths, or None if no sidecar file gives them precisely enough.

    The generator's input is exact but may have been edited since the run. Its report is rounded.
    """
    configured = sidecars.find_numbers("Packing size", 3)
    reported = sidecars.find_numbers("Dimensions", 3)
    if reported is None:
        return configured
    if configured is not None and (abs(configured - reported) <= _REPORT_ROUNDING_ERROR).all():
        return configured
    is_rounded = np.array_equal(reported, reported.round(6))
    is_too_coarse = is_rounded and reported.min() * OVERLAP_TOLERANCE < _REPORT_ROUNDING_ERROR
    return None if is_too_coarse else reported


def _describe_mismatch(sidecars: _SidecarFiles, particle_count: int) -> str | None:
    """Explain why the box in the sidecar files does not apply, or return None if it does."""
    stated_count = sidecars.find_numbers("N|Particles count")
    if stated_count is not None and stated_count[0] != particle_count:
        return (
            f"the file has {particle_count:,} spheres, but the files beside it are for"
            f" {stated_count[0]:,.0f}: it is truncated, or they describe another packing"
        )
    mode = sidecars.find_numbers("Boundaries mode")
    if mode is not None and mode[0] != 1:
        return f"the boundaries mode is {mode[0]:g}, and not 1 (periodic)"
    return None


def _scale_to_final_porosity(
    radii: Float[np.ndarray, " n"], lengths: Float[np.ndarray, " 3"], sidecars: _SidecarFiles
) -> Float[np.ndarray, " n"]:
    """Scale radii that still give the theoretical porosity to the porosity that was reached.

    The generator can leave the theoretical diameters in the file, and a user may have scaled them.
    """
    theoretical = sidecars.find_numbers("Theoretical Porosity")
    final = sidecars.find_numbers("Final Porosity")
    if theoretical is None or final is None:
        return radii
    box_volume = Boundary((True,) * 3).compute_volume(lengths)
    porosity = 1 - compute_ball_volume(3) * (radii**3).sum() / box_volume
    if abs(porosity - theoretical) < abs(porosity - final):
        return radii * np.cbrt((1 - final) / (1 - theoretical))
    return radii
