"""The devices that a job runs on, and compilation for them."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from packlab_jax.core.cpu_count import count_workers
from packlab_jax.runtime.distributed import Hosts
from packlab_jax.runtime.thread_pool import Compilation
from packlab_jax.xla import platforms
from packlab_jax.xla.forking import check_not_forked

_COMPILER_OPTIONS = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},
    # Autotuning selects kernels by timing, so two processes could round a sum differently.
    "gpu": {"xla_gpu_autotune_level": 0},
}
_SINGLE_HOST = Hosts(count=1, host_index=0)


class Hardware(NamedTuple):
    """The devices and processes of a job. It is hashable, and so can key a cache of programs.

    Attributes:
        devices: The devices of this process.
        hosts: The processes that share the job.
        is_cpu_program: Whether programs use the CPU's scalar loops instead of whole arrays.
    """

    devices: tuple[Any, ...]
    hosts: Hosts
    is_cpu_program: bool

    @classmethod
    def from_environment(cls) -> "Hardware":
        """Use every device of every process or, under `jax.default_device`, only that device."""
        check_not_forked()
        pinned_device = platforms.get_pinned_device()
        if pinned_device is not None:
            return cls._from_devices([pinned_device], _SINGLE_HOST)
        return cls._from_devices(jax.local_devices(), Hosts.from_job())

    @classmethod
    def from_single_cpu(cls) -> "Hardware":
        """Use one CPU, for serial work. If `JAX_PLATFORMS` excludes it, use the first device."""
        check_not_forked()
        try:
            devices = jax.local_devices(backend="cpu")
        except RuntimeError:
            devices = jax.local_devices()
        return cls._from_devices(devices[:1], _SINGLE_HOST)

    @classmethod
    def _from_devices(cls, devices: list[Any], hosts: Hosts) -> "Hardware":
        return cls(tuple(devices), hosts, platforms.uses_cpu_program(devices[0]))

    def to_single_host(self) -> "Hardware":
        """Return the same devices, without the other processes."""
        return self._replace(hosts=_SINGLE_HOST)

    @property
    def worker_count(self) -> int:
        """The threads that call programs. One saturates an accelerator, but only one CPU core."""
        return count_workers() if self.is_cpu_program else 1

    @contextlib.contextmanager
    def configure_tracing(self) -> Iterator[None]:
        """Trace for these devices only, ignoring any mesh that the caller has set."""
        with jax.set_mesh(None), platforms.assume_cpu_program(self.is_cpu_program):
            yield

    def start_compilation(self, lowered: jax.stages.Lowered) -> Compilation:
        """Compile in the background, with the options for this platform."""
        return Compilation(lowered, _COMPILER_OPTIONS.get(self.devices[0].platform))

    def get_free_memory(self) -> float:
        """Return the free bytes of the fullest device; infinity for a CPU, which reports none."""
        all_stats = (device.memory_stats() or {} for device in self.devices)
        return min(
            stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0) for stats in all_stats
        )


def compile_for_cpu(function: Callable[..., Any], *like: Any) -> jax.stages.Compiled:
    """Compile `function` for `Hardware.from_single_cpu()`, in 32 bits even if x64 is enabled.

    `like` gives the shapes and dtypes of its arguments.
    """
    hardware = Hardware.from_single_cpu()
    with hardware.configure_tracing(), jax.enable_x64(False):
        with jax.default_device(hardware.devices[0]):
            lowered = jax.jit(function).lower(*like)
        return hardware.start_compilation(lowered).wait_for_executable()


@contextlib.contextmanager
def share_errors_across_hosts() -> Iterator[None]:
    """Decorate a function that every process calls, so that an error on one raises on all."""
    with Hardware.from_environment().hosts.share_errors():
        yield
