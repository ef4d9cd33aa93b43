"""Atomic, durable replacement of a file."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]

_MAX_STEM_LENGTH = 40  # keeps a temporary file's name within the file system's limit
_TEMPORARY_MARKER = "draft"
_UNSUPPORTED_SYNC_ERRORS = (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP)


@contextlib.contextmanager
def replace_atomically(path: PathLike, backup: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` if the block succeeds.

    An existing file passes on its permissions, and is moved to `backup` if that is given. Any
    `OSError` names `path` and not the temporary file.
    """
    target = Path(path).resolve()  # follow a symbolic link instead of replacing it
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no directory {str(Path(path).parent)!r} to save in.")
    temporary_path = target.with_name(_format_temporary_name(target, uuid.uuid4().hex))
    try:
        if target.is_file():  # a rename would ignore that the file is read-only
            os.close(os.open(target, os.O_WRONLY))
        temporary_path.touch()  # with default permissions; gsd would create it more restrictively
        yield temporary_path
        _sync_path(temporary_path, os.O_RDWR)  # or a power failure could leave an empty file
        if target.is_file():
            temporary_path.chmod(target.stat().st_mode)
            if backup is not None:
                target.replace(backup)
        temporary_path.replace(target)
        _sync_directory(target.parent)
    except FileNotFoundError as error:
        cause = "Another process removed the file during the write; give each its own directory"
        raise FileNotFoundError(error.errno, cause, str(path)) from error
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(path: Path) -> None:
    """Remove the temporary files that a killed process left while replacing `path`."""
    for temporary_path in path.parent.glob(_format_temporary_name(path, "*")):
        temporary_path.unlink(missing_ok=True)


def _format_temporary_name(path: Path, identifier: str) -> str:
    return f".{path.stem[:_MAX_STEM_LENGTH]}.{identifier}.{_TEMPORARY_MARKER}{path.suffix.lower()}"


def _sync_path(path: Path, open_flags: int) -> None:
    descriptor = os.open(path, open_flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_directory(directory: Path) -> None:
    """Make a rename durable, except where a directory cannot be opened or synced."""
    try:
        _sync_path(directory, os.O_RDONLY)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_SYNC_ERRORS:
            raise
