"""The number of CPU cores that this process may use."""

import math
import os

from packlab_jax.core import cgroups


def count_workers() -> int:
    """Return the cores that this process may use, by its affinity and its control group's quota."""
    if hasattr(os, "sched_getaffinity"):
        core_count = len(os.sched_getaffinity(0))
    else:
        core_count = os.cpu_count() or 1
    return math.ceil(min(core_count, cgroups.read_cpu_limit()))
