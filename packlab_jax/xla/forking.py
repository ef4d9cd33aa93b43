"""Detecting a forked child process, where JAX would wait for threads that were not copied."""

import os

from packlab_jax.xla.compat import is_backend_initialized

_has_inherited_backend = False


def check_not_forked() -> None:
    """Raise `RuntimeError` if this process was forked after JAX had started."""
    if _has_inherited_backend:
        raise RuntimeError(
            "This process was forked after JAX had started its threads, so it would deadlock. Start"
            ' workers with multiprocessing.get_context("spawn"), or use one process: pack, sample'
            " and measure already use all cores."
        )


def _record_fork() -> None:
    # If JAX removes its private query, nothing breaks: Python ignores errors in a fork handler.
    global _has_inherited_backend
    _has_inherited_backend = is_backend_initialized()


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_record_fork)
