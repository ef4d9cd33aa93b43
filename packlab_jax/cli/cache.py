"""Configuration of JAX's persistent compilation cache, which later commands reuse."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

_MAX_CACHE_BYTES = 2**28


@contextlib.contextmanager
def enable_compilation_cache() -> Iterator[None]:
    """Enable the cache, and hide its warnings: a read-only, full or corrupt cache costs only time.

    Enter this before importing JAX, which reads the environment variables at import. Variables
    that the user has set are kept.
    """
    default_directory = None
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        default_directory = platformdirs.user_cache_path("packlab-jax")
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(default_directory)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MAX_CACHE_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    show_warning = warnings.showwarning

    def handle_warning(message: Any, *details: Any) -> None:
        if "persistent compilation cache" not in str(message):
            show_warning(message, *details)
        elif default_directory and str(message).startswith("Error reading"):
            # JAX never replaces an entry that a killed process left truncated.
            _clear_cache(default_directory)

    with warnings.catch_warnings():
        warnings.showwarning = handle_warning  # type: ignore[assignment]
        yield


def _clear_cache(directory: Path) -> None:
    with contextlib.suppress(OSError):
        for entry in [*directory.glob("*-cache"), *directory.glob("*-atime")]:
            entry.unlink()
