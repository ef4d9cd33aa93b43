"""Running jobs on threads, in chunks short enough for Ctrl-C to interrupt them promptly."""

import collections
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any

import jax

from packlab_jax.xla.platforms import is_x64_enabled

Job = Iterator[Any]  # each `next` runs one chunk of the work

CHUNK_SECONDS = 1.2  # not much shorter, because each call has to map its scratch memory
JOBS_PER_WORKER = 4

_WAIT_TIMEOUT_SECONDS = 0.25  # Windows delivers Ctrl-C only between waits
_MAX_CHUNK_GROWTH = 16
_JOB_FINISHED = object()


def run_jobs(jobs: Iterable[Job], workers: int, on_chunk: Callable[[Any], None]) -> None:
    """Run all `jobs` to completion, and call `on_chunk` on this thread with each chunk's result.

    XLA runs a sweep on one core and releases the GIL, so threads suffice. Several jobs per thread
    are scheduled round-robin, which keeps all cores busy to the end. On an error or Ctrl-C this
    raises immediately: running chunks finish in the background, and no others start.
    """
    is_x64 = is_x64_enabled()
    unstarted = iter(jobs)
    ready = collections.deque(itertools.islice(unstarted, JOBS_PER_WORKER * workers))
    running: dict[futures.Future[Any], Job] = {}

    def run_chunk(job: Job) -> Any:
        with jax.enable_x64(is_x64):  # the setting is thread-local
            return next(job, _JOB_FINISHED)

    pool = futures.ThreadPoolExecutor(workers)
    try:
        while ready or running:
            while ready and len(running) < 2 * workers:
                job = ready.popleft()
                running[pool.submit(run_chunk, job)] = job
            completed, _ = futures.wait(running, _WAIT_TIMEOUT_SECONDS, futures.FIRST_COMPLETED)
            for future in completed:
                job = running.pop(future)
                if future.result() is _JOB_FINISHED:
                    ready.extend(itertools.islice(unstarted, 1))
                else:
                    on_chunk(future.result())
                    ready.append(job)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class Compilation:
    """A program that compiles on a thread of its own, while the caller traces or runs another."""

    def __init__(self, lowered: jax.stages.Lowered, options: Any) -> None:
        self._compile_program = functools.partial(lowered.compile, options)
        self._future = self._start_thread()
        self._has_raised = False

    def wait_for_executable(self) -> jax.stages.Compiled:
        """Return the compiled program. Ctrl-C interrupts the wait, though not the compiler."""
        if self._has_raised:  # programs are cached, but an error such as a full memory must not be
            self._future = self._start_thread()
        while not self._future.done():
            futures.wait([self._future], _WAIT_TIMEOUT_SECONDS)
        self._has_raised = self._future.exception() is not None
        return self._future.result()

    def _start_thread(self) -> futures.Future[jax.stages.Compiled]:
        is_x64 = is_x64_enabled()

        def compile_program() -> jax.stages.Compiled:
            with jax.enable_x64(is_x64):
                executable = self._compile_program()
            del self._compile_program  # frees the lowered module
            return executable

        pool = futures.ThreadPoolExecutor(1)
        future = pool.submit(compile_program)
        pool.shutdown(wait=False)
        return future


class ChunkSizer:
    """Adapts the size of a chunk so that it takes `CHUNK_SECONDS`. No result depends on the size.

    Attributes:
        chunk_size: The units of work, such as sweeps or rounds, for the next chunk.
    """

    def __init__(self, initial_size: int) -> None:
        self.chunk_size = max(initial_size, 1)

    def record_chunk(self, units: int, start_time: float) -> None:
        """Update the size after a chunk of `units`. `start_time` is from `time.perf_counter`."""
        elapsed_seconds = time.perf_counter() - start_time + 1e-6
        target_size = units * CHUNK_SECONDS / elapsed_seconds
        # A quick chunk below `chunk_size` is mostly overhead, and so is no reason to shrink.
        if target_size < units or target_size > self.chunk_size:
            self.chunk_size = max(1, int(min(target_size, _MAX_CHUNK_GROWTH * self.chunk_size)))
