"""The limits that Linux control groups set: those of a container, a Slurm job or a systemd unit."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_MOUNT_ROOT = Path("/sys/fs/cgroup")


def read_memory_limit() -> float:
    """Return the tightest memory limit in bytes, or infinity if there is none."""
    limits = [math.inf]
    for directory in _list_directories("memory"):
        limits += _read_integers(directory, "memory.max")  # version 2
        limits += _read_integers(directory, "memory.limit_in_bytes")  # version 1
    return min(limits)


@functools.cache  # batches are planned for a fixed number of threads
def read_cpu_limit() -> float:
    """Return the tightest CPU quota in cores, possibly fractional, or infinity if there is none."""
    limits = [math.inf]
    for directory in _list_directories("cpu"):
        for file_names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            match _read_integers(directory, *file_names):
                case [quota, period] if quota > 0:  # version 1 writes -1 for no limit
                    limits.append(quota / period)
    return min(limits)


def _list_directories(controller: str) -> Iterator[Path]:
    """Yield this process's group and its ancestors, whose limits all apply, in versions 1 and 2."""
    with contextlib.suppress(OSError):  # only Linux has the file
        for line in _MEMBERSHIP_FILE.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = _MOUNT_ROOT / controller if controllers else _MOUNT_ROOT
                group = PurePosixPath(path).relative_to("/")
                yield from (mount / ancestor for ancestor in (group, *group.parents))


def _read_integers(directory: Path, *file_names: str) -> list[int]:
    """Return the integers in these files, or an empty list if one is absent or contains "max"."""
    try:
        text = " ".join((directory / name).read_text() for name in file_names)
        return [int(word) for word in text.split()]
    except (OSError, ValueError):
        return []
