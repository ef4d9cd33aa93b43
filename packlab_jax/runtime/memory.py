"""Checking that a job fits the host's memory before it starts."""

import contextlib
import ctypes

import psutil

from packlab_jax.core import cgroups

SCRATCH_BYTES_PER_PARTICLE = 250  # bytes, for each running worker

_MAX_UNCHECKED_BYTES = 2**22  # querying the system would take longer than so small a job
_MIN_TRIM_PARTICLES = 2**18


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate.

    This is the tightest of the system's available memory, the control group's limit, and the limit
    on the address space.
    """
    process = psutil.Process()
    usage = process.memory_info()
    limits = [psutil.virtual_memory().available, cgroups.read_memory_limit() - usage.rss]
    with contextlib.suppress(AttributeError):  # only some systems have `rlimit`
        address_space_limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space_limit > 0:
            limits.append(address_space_limit - usage.vms)
    return max(min(limits), 0)


def check_memory_fits(bytes_by_hint: dict[str, int]) -> None:
    """Raise `ValueError` if the parts of a job together exceed the available memory.

    Args:
        bytes_by_hint: The bytes of each part, keyed by a hint on how to reduce it. The error quotes
            the hint of the largest.
    """
    required_bytes = sum(bytes_by_hint.values())
    if required_bytes <= _MAX_UNCHECKED_BYTES or required_bytes <= get_available_memory():
        return
    _trim_heap()  # freed arrays may still count as used
    available_bytes = get_available_memory()
    if required_bytes > available_bytes:
        hint = max(bytes_by_hint, key=bytes_by_hint.__getitem__)
        raise make_memory_error(required_bytes, available_bytes, hint)


def make_memory_error(
    required_bytes: float, available_bytes: float, hint: str, memory_name: str = "memory"
) -> ValueError:
    """Return the error for a job that needs `required_bytes` but has only `available_bytes`."""
    unit = "GB" if required_bytes >= 1e9 else "MB"
    unit_bytes = 1e9 if unit == "GB" else 1e6
    return ValueError(
        f"This needs about {required_bytes / unit_bytes:,.1f} {unit} of {memory_name}, but"
        f" {available_bytes / unit_bytes:,.1f} {unit} is available; {hint}."
    )


def release_freed_memory(particles: int) -> None:
    """Before a large job, return to the system the freed arrays that glibc retains.

    They amount to about 0.5 GB per million `particles`.
    """
    if particles >= _MIN_TRIM_PARTICLES:
        _trim_heap()


def _trim_heap() -> None:
    with contextlib.suppress(AttributeError, OSError, TypeError):  # only glibc has `malloc_trim`
        ctypes.CDLL(None).malloc_trim(0)
