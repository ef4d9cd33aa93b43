"""How many threads a chain gets, and how many chains share a CUDA block."""

import jax
from jaxtyping import PyTree

from packlab_jax.xla.arithmetic import ceil_divide
from packlab_jax.xla.gpu.selection import get_options
from packlab_jax.xla.gpu.threads import WARP_SIZE, WARPGROUP_SIZE, GpuKernel

GLOBAL_BLOCK_SIZE = 256  # threads, where a chain spans many blocks

_MAX_THREADS = 1024  # in a CUDA block
_MAX_WARP_PARTICLES = 64  # up to here a chain gets one warp
_MULTIPROCESSOR_COUNT = 132  # of an H100; on other cards this only shifts a threshold
_SHARED_ALIGNMENT = 1024  # bytes, of each Pallas allocation


def count_shared_bytes(scratch: PyTree, group_count: int) -> int:
    """The shared memory that `group_count` copies of `scratch` take, with alignment."""
    sizes = (group_count * leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(scratch))
    return _SHARED_ALIGNMENT * sum(ceil_divide(size, _SHARED_ALIGNMENT) for size in sizes)


def can_fit_shared_memory(scratch: PyTree, particle_count: int) -> bool:
    """Whether the smallest CUDA block for chains with this `scratch` fits in shared memory."""
    group_count = _get_min_group_count(choose_thread_count(scratch, particle_count))
    return _is_within_limit(scratch, group_count, get_options().shared_bytes)


def choose_thread_count(scratch: PyTree, particle_count: int) -> int:
    """The number of threads for a chain in shared memory.

    If two chains fit in a CUDA block, each gets at most half of its threads. One chain can then
    work while the other waits at a barrier.
    """
    if particle_count <= _MAX_WARP_PARTICLES:
        return WARP_SIZE
    fits_twice = _is_within_limit(scratch, 2, get_options().shared_bytes)
    max_threads = _MAX_THREADS // 2 if fits_twice else _MAX_THREADS
    particles_per_thread = ceil_divide(particle_count, max_threads)
    return WARPGROUP_SIZE * ceil_divide(particle_count, particles_per_thread * WARPGROUP_SIZE)


def choose_group_count(kernel: GpuKernel, total_count: int, shared_bytes: int) -> int:
    """How many of `total_count` blocks of `kernel` run as independent groups in one CUDA block.

    The assembler takes as many registers as the CUDA block's size allows, and Pallas has no option
    to limit them. Only a full block therefore keeps 1,024 threads on a multiprocessor.
    """
    step = _get_min_group_count(kernel.thread_count)
    count = step
    while (
        kernel.is_register_limited
        and count * _MULTIPROCESSOR_COUNT < total_count
        and (count + step) * kernel.thread_count <= _MAX_THREADS
        and _is_within_limit(kernel.scratch, count + step, shared_bytes)
    ):
        count += step
    return count


def _is_within_limit(scratch: PyTree, group_count: int, shared_bytes: int) -> bool:
    # Strictly less: Mosaic also declares one byte of static shared memory.
    return count_shared_bytes(scratch, group_count) < shared_bytes


def _get_min_group_count(thread_count: int) -> int:
    """The fewest groups of `thread_count` threads that fill whole warpgroups."""
    return max(WARPGROUP_SIZE // thread_count, 1)
