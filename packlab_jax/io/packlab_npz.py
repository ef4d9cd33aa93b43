"""PackLab's .npz archive, version 1: one configuration of spheres, with lengths in meters."""

import functools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from packlab_jax.core.arguments import check_choice, check_count, raise_if_invalid
from packlab_jax.core.boundary import Boundary
from packlab_jax.core.fixed_point import wrap_positions
from packlab_jax.io.atomic import PathLike, replace_atomically
from packlab_jax.io.configuration import Configuration, get_single_configuration
from packlab_jax.io.file_units import parse_unit_name
from packlab_jax.io.frame import FileBox, Frame, FrameHandle
from packlab_jax.overlaps import compute_overlap_depths, raise_if_overlapping
from packlab_jax.states.validation import list_value_requirements, read_arrays
from packlab_jax.units import compute_meters_per_unit

_ARRAY_NAMES = ("positions_m", "radii_m", "box_lengths_m", "classes_index")
_REQUIRED_METADATA = {
    "schema": "packlab.monte_carlo.packing",
    "version": 1,
    "units": dict.fromkeys(("positions_m", "radii_m", "box_lengths_m"), "meter"),
}
_SOURCES = ("rsa", "metropolis", "unknown")
# PackLab ignores these additional keys in the metadata.
_UNIT_KEY = "packlab_jax_length_unit"
_SHRINKAGE_KEY = "packlab_jax_radius_ulps"  # how far below its true value each radius is stored
_MAX_SHRINKAGE_ULPS = 2**26
_CONTACT_TOLERANCE = 1e-9  # the relative gap below which spheres count as touching


class PackLabArchive(NamedTuple):
    """The file's arrays under their stored names. `metadata` is stored as `metadata_json`."""

    positions_m: Float[np.ndarray, "n 3"]
    radii_m: Float[np.ndarray, " n"]
    box_lengths_m: Float[np.ndarray, " 3"]
    classes_index: Int[np.ndarray, " n"]
    periodic: bool
    metadata: dict[str, Any]  # has the keys source, run_metadata and user_metadata

    @property
    def boundary(self) -> Boundary:
        return Boundary((self.periodic,) * 3)


def save_archive(path: PathLike, archive: PackLabArchive) -> None:
    """Validate `archive` and write it to `path`, replacing an existing file atomically."""
    if Path(path).suffix.lower() != ".npz":
        raise ValueError(f"path is {str(path)!r}; it must end in .npz.")
    with replace_atomically(path) as temporary_path:
        _write_archive(temporary_path, archive)


def load_archive(path: PathLike, description: str | None = None) -> PackLabArchive:
    """Read and validate an archive.

    Any failure, including a missing file, raises a `ValueError` that refers to the file by
    `description`, or by default by its path.
    """
    try:
        return _read_archive(Path(path))
    except Exception as error:  # zipfile, zlib, NumPy and json each raise their own types
        raise ValueError(
            f"{description or path} is not a readable PackLab archive: {error}"
        ) from error


def iter_frames(path: Path) -> Iterator[FrameHandle]:
    yield FrameHandle(functools.partial(_read_frame, path))


def write_frames(path: Path, configurations: Iterable[Configuration]) -> None:
    """Write one configuration. Plain numbers are stored as meters, and read back as plain."""
    configuration = get_single_configuration(configurations, "PackLab's .npz")
    boundary = configuration.boundary
    if boundary.is_open or boundary.dim != 3 or len(set(boundary.periodic)) > 1:
        raise ValueError(
            "PackLab's .npz holds a box of spheres, with walls on all axes or none, and not an"
            " open one; write a .gsd."
        )
    scale = _compute_scale_to_meters(configuration.unit)
    metadata: dict[str, Any] = {"source": "unknown", "run_metadata": {}, "user_metadata": {}}
    archive = PackLabArchive(
        positions_m=configuration.positions * scale,
        radii_m=configuration.radii * scale,
        box_lengths_m=configuration.lengths * scale,
        classes_index=configuration.species.astype(np.int64),
        periodic=boundary.is_fully_periodic,
        metadata=metadata | {_UNIT_KEY: configuration.unit},
    )
    _write_archive(path, archive)


def _read_frame(path: Path) -> Frame:
    archive = load_archive(path, description="the file")
    unit = archive.metadata.get(_UNIT_KEY, "meter")
    scale = _compute_scale_to_meters(unit)
    return Frame(
        archive.positions_m / scale,
        archive.radii_m / scale,
        FileBox(np.diag(archive.box_lengths_m / scale), boundary=archive.boundary),
        labels=archive.classes_index,
        dim=3,
        unit=unit,
        is_native=True,
    )


def _compute_scale_to_meters(unit: Any) -> float:
    return 1.0 if unit is None else compute_meters_per_unit(parse_unit_name(str(unit)))


def _read_archive(path: Path) -> PackLabArchive:
    expected_names = sorted([*_ARRAY_NAMES, "periodic", "metadata_json"])
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as npz_file:
        if sorted(npz_file) != expected_names:
            raise ValueError(f"it holds {sorted(npz_file)}, and not {expected_names}.")
        arrays = dict(npz_file)
    metadata = json.loads(arrays.pop("metadata_json").item())
    for key, expected in _REQUIRED_METADATA.items():
        if metadata.get(key) != expected:
            raise ValueError(f"its {key} is {metadata.get(key)!r}, and not {expected!r}.")
    periodic = arrays.pop("periodic")
    if periodic.dtype != bool:
        raise ValueError(f"periodic is {periodic!r}, and not True or False.")
    ulps = check_count(_SHRINKAGE_KEY, metadata.pop(_SHRINKAGE_KEY, 0), maximum=_MAX_SHRINKAGE_ULPS)
    if ulps:
        arrays["radii_m"] = _add_ulps(arrays["radii_m"], ulps)
    archive = PackLabArchive(**arrays, periodic=periodic.item(), metadata=metadata)
    _validate_archive(archive)
    return archive


def _write_archive(path: Path, archive: PackLabArchive) -> None:
    positions = wrap_positions(archive.positions_m, archive.box_lengths_m, archive.boundary)
    archive = archive._replace(positions_m=positions)
    _validate_archive(archive)
    if ulps := _compute_shrinkage(archive):
        archive = archive._replace(
            radii_m=_add_ulps(archive.radii_m, -ulps),
            metadata=archive.metadata | {_SHRINKAGE_KEY: ulps},
        )
    arrays: dict[str, Any] = archive._asdict()
    metadata = arrays.pop("metadata") | _REQUIRED_METADATA
    try:
        arrays["metadata_json"] = json.dumps(metadata, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"metadata must be plain JSON values: {error}.") from None
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


def _compute_shrinkage(archive: PackLabArchive) -> int:
    """Return how many ulps to subtract from each radius so that touching spheres have a gap.

    PackLab rejects any overlap, even the rounding error of an exact contact.
    """
    radii = archive.radii_m
    lengths = archive.box_lengths_m
    if not radii.size:
        return 0
    inflated_radii = radii * (1 + _CONTACT_TOLERANCE)
    depths = compute_overlap_depths(archive.positions_m, inflated_radii, lengths, archive.boundary)
    if not depths.size:
        return 0
    eps = np.finfo(float).eps
    rounding_error = 4 * eps * lengths.max() / radii.min()  # of a distance, relative to a radius
    fraction = depths.max() - _CONTACT_TOLERANCE + rounding_error
    return int(np.clip(np.ceil(2 * fraction / eps), 0, _MAX_SHRINKAGE_ULPS))


def _add_ulps(radii: Float[np.ndarray, " n"], ulps: int) -> Float[np.ndarray, " n"]:
    """Add `ulps` units in the last place. Unlike multiplication, this is exactly reversible."""
    return (radii.astype(float).view(np.int64) + ulps).view(float)


def _validate_archive(archive: PackLabArchive) -> None:
    check_choice("source", archive.metadata.get("source"), _SOURCES)
    arrays = [getattr(archive, name) for name in _ARRAY_NAMES]
    shapes = [array.shape for array in arrays]
    count = archive.radii_m.size
    if shapes != [(count, 3), (count,), (3,), (count,)]:
        raise ValueError(f"the arrays have shapes {shapes}, and not (N, 3), (N,), (3,) and (N,).")
    if count:
        read_arrays(*arrays)  # checks the dtypes
    for requirement in list_value_requirements(*arrays):
        raise_if_invalid(*requirement)
    positions = archive.positions_m
    lengths = archive.box_lengths_m
    is_outside = (positions < 0) | (positions >= lengths)
    raise_if_invalid("positions", positions, is_outside, "within [0, L)")
    raise_if_overlapping(positions, archive.radii_m, lengths, archive.boundary)
