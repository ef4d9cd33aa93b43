"""A lock that admits one command at a time to an output directory."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

_LOCK_NAME = ".packlab-jax.lock"


@contextlib.contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold its lock. Raise `FileExistsError` if another command holds it.

    The lock is released if its process dies. Directories that were created for the lock are
    removed again if they stay empty.
    """
    import filelock

    if directory.is_file():
        raise NotADirectoryError(f"{directory} is a file; give a directory.")
    missing_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    lock_path = directory / _LOCK_NAME
    with contextlib.ExitStack() as cleanup:
        for path in reversed(missing_directories):  # callbacks run in reverse: innermost first
            cleanup.callback(_remove_if_empty, path)
        try:
            with contextlib.suppress(NotImplementedError):  # the file system has no locks
                cleanup.enter_context(filelock.FileLock(lock_path, blocking=False))
            cleanup.callback(_remove_lock_file, lock_path)
        except filelock.Timeout:
            raise FileExistsError(
                f"Another command is writing to {directory}; wait for it, or choose another --out."
            ) from None
        except OSError as error:  # `resume` can show a finished run in a read-only directory
            if error.errno not in (errno.EACCES, errno.EROFS):
                raise
        yield


def _remove_lock_file(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows cannot delete an open file; filelock does so later
        path.unlink()


def _remove_if_empty(directory: Path) -> None:
    with contextlib.suppress(OSError):
        directory.rmdir()
