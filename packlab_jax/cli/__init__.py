"""The `packlab-jax` command."""

import gc
import os
import signal
import sys
from types import FrameType

from packlab_jax.cli import cache
from packlab_jax.cli.commands import app

__all__ = ["app", "main"]

# NumPy and JAX read these at import.
_ENVIRONMENT_DEFAULTS = {
    "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",  # source lines in programs serve only profilers
    "OPENBLAS_THREAD_TIMEOUT": "20",  # idle threads spin for 2²⁰ cycles, and not for 2²⁸
}
_GC_THRESHOLD = 100_000  # allocations; imports and tracing make many objects, and little garbage


def main() -> None:
    """Run `app` as the entry point of a process, with process-wide settings."""
    signal.signal(signal.SIGTERM, _handle_termination)
    for name, value in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    gc.set_threshold(_GC_THRESHOLD)
    try:
        with cache.enable_compilation_cache():
            app()
    finally:
        gc.freeze()  # or the interpreter's exit searches all of JAX's caches, several times


def _handle_termination(signal_number: int, frame: FrameType | None) -> None:
    """Raise `SystemExit`, so that cleanup runs, with the shell's exit status for a signal."""
    sys.exit(128 + signal_number)
