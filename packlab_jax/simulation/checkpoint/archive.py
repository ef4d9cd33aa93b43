"""The files of a checkpoint: the latest archive and the previous one.

An archive is an .npz file of named arrays and a JSON header.
"""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from packlab_jax.io.atomic import remove_temporary_files, replace_atomically

FORMAT = "packlab_jax checkpoint"
VERSION = 3
LATEST_FILE_NAME = "checkpoint.npz"
PREVIOUS_FILE_NAME = "checkpoint.previous.npz"

Header = dict[str, Any]
Arrays = dict[str, np.ndarray]
Archive = tuple[Header, Arrays]


class CorruptCheckpointError(ValueError):
    """An archive was truncated or modified after it was written."""


def has_archive(directory: Path) -> bool:
    """Return whether `directory` holds a checkpoint file, intact or not."""
    return (directory / LATEST_FILE_NAME).exists() or (directory / PREVIOUS_FILE_NAME).exists()


def save_archive(directory: Path, header: Header, arrays: Arrays) -> None:
    """Write the latest archive. If `directory` held an intact one, it does so at every instant."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / LATEST_FILE_NAME
    backup_path = None  # a corrupt latest archive must not replace the previous one
    with (
        contextlib.suppress(CorruptCheckpointError, FileNotFoundError),
        _open_archive(path) as (stored_header, _),
    ):
        if stored_header["id"] != header["id"]:
            raise ValueError(f"Another run is saving to {directory}; give each its own directory.")
        backup_path = directory / PREVIOUS_FILE_NAME
    remove_temporary_files(path)
    header_text = json.dumps({"format": FORMAT, "version": VERSION} | header)
    entries: dict[str, Any] = arrays | {"header": np.array(header_text)}
    with replace_atomically(path, backup_path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **entries)


def load_archive(directory: Path) -> Archive:
    """Read the latest intact archive, in whichever format version it has."""
    error_messages: list[str] = []
    for path in filter(Path.exists, (directory / LATEST_FILE_NAME, directory / PREVIOUS_FILE_NAME)):
        try:
            with _open_archive(path) as (header, npz_file):
                arrays = _read_arrays(path, npz_file)
        except CorruptCheckpointError as error:
            error_messages.append(str(error))
            continue
        for message in error_messages:
            logging.getLogger(__name__).warning("%s Continuing from %s.", message, path.name)
        return header, arrays
    if error_messages:
        raise ValueError(
            f"{' '.join(error_messages)} Restore a copy, or start again in another directory."
        )
    raise FileNotFoundError(f"There is no {LATEST_FILE_NAME} in {directory}.")


def check_version(version: Any, source: Any) -> None:
    """Raise unless this release can read format `version`, which was found in `source`."""
    if version not in range(1, VERSION + 1):
        raise ValueError(
            f"{source} has format version {version}, but this release reads up to {VERSION};"
            " upgrade packlab_jax."
        )


@contextlib.contextmanager
def _open_archive(path: Path) -> Iterator[tuple[Header, np.lib.npyio.NpzFile]]:
    """Yield the header, and the file from which no array has been read yet."""
    with path.open("rb") as file:
        with _report_corruption(path):
            npz_file = np.lib.npyio.NpzFile(file, allow_pickle=False)
            header = json.loads(npz_file["header"].item())
            format_name = header["format"]
            version = header["version"]
        if format_name != FORMAT:
            raise ValueError(f"{path} has the format {format_name!r}, and not {FORMAT!r}.")
        check_version(version, path)
        with npz_file:
            yield header, npz_file


def _read_arrays(path: Path, npz_file: Any) -> Arrays:
    with _report_corruption(path):
        if name := npz_file.zip.testzip():
            raise ValueError(f"{name} fails its checksum")
        return {name: npz_file[name] for name in npz_file if name != "header"}


@contextlib.contextmanager
def _report_corruption(path: Path) -> Iterator[None]:
    """Turn any error from reading `path` into a `CorruptCheckpointError`."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # zip, NumPy and JSON each raise their own types
        raise CorruptCheckpointError(
            f"{path} is truncated, damaged or not a checkpoint ({error})."
        ) from error
