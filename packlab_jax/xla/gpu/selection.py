"""Whether the kernels are used, and how much shared memory they may allocate."""

import functools
import logging
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

import jax
from jax import lax

from packlab_jax.xla.platforms import assume_cpu_program, get_pinned_device
from packlab_jax.xla.scalar_loops import Result

_logger = logging.getLogger(__name__)

H100_SHARED_BYTES = 227 * 1024  # for one block
_MIN_SHARED_BYTES = 48 * 1024  # of any CUDA device


class KernelOptions(NamedTuple):
    """How kernels are traced and lowered."""

    is_enabled: bool = True
    shared_bytes: int = H100_SHARED_BYTES  # for one block; 0 forces global memory
    is_reversed: bool = False  # the order of threads, where they run serially


# `with assuming_kernels(options)` applies them on every platform, without verification.
assuming_kernels = jax.make_user_context(None)

# Whether a family of kernels gives its reference result on the default device.
SelfTest = Callable[[], bool]


def get_options() -> KernelOptions:
    """The assumed options, or else those that suit every local NVIDIA GPU."""
    if assuming_kernels.value is not None:
        return assuming_kernels.value
    limits = [
        getattr(device, "shared_memory_per_block_optin", _MIN_SHARED_BYTES)
        for device in _get_accelerators()
        if is_cuda(device)
    ]
    return KernelOptions(shared_bytes=min(limits, default=H100_SHARED_BYTES))


def can_use_kernels(self_test: SelfTest, in_shared_memory: bool) -> bool:
    """Whether to trace kernels at all: they are assumed, or every GPU passes `self_test`."""
    if assume_cpu_program.value:
        return False
    if assuming_kernels.value is not None:
        return assuming_kernels.value.is_enabled
    devices = _get_accelerators()
    if not devices:
        return False
    verify_device = functools.partial(_verify_device, self_test, in_shared_memory)
    # New threads are outside the caller's trace.
    with futures.ThreadPoolExecutor(len(devices)) as pool:
        return all(pool.map(verify_device, devices))


def dispatch_kernel(with_kernel: Callable[[], Result], fallback: Callable[[], Result]) -> Result:
    """Call `with_kernel` where the program is lowered for CUDA, and `fallback` elsewhere.

    Use it once `can_use_kernels` is true: the same trace may still be lowered for a CPU or a TPU.
    """
    if assuming_kernels.value is not None:
        return with_kernel()

    def run_without_kernels() -> Result:
        with assuming_kernels(KernelOptions(is_enabled=False)):
            return fallback()

    return lax.platform_dependent(cuda=with_kernel, default=run_without_kernels)


def _get_accelerators() -> list[Any]:
    pinned = get_pinned_device()
    devices = jax.local_devices() if pinned is None else [pinned]
    return [device for device in devices if device.platform != "cpu"]


def is_cuda(device: Any) -> bool:
    """Whether `device` is an NVIDIA GPU. Its `platform` would not tell that from an AMD GPU."""
    return "cuda" in device.client.platform_version.lower()


def _find_failure(self_test: SelfTest, in_shared_memory: bool, device: Any) -> str | None:
    """The reason why `self_test` fails on `device`, or None if it passes."""
    if not is_cuda(device):
        return "it is not an NVIDIA GPU"
    try:
        with jax.default_device(device), jax.set_mesh(None), jax.disable_jit(False):
            options = get_options() if in_shared_memory else KernelOptions(shared_bytes=0)
            with assuming_kernels(options):
                return None if self_test() else f"{self_test.__name__} found a wrong result"
    except Exception as error:  # any failure to import, lower, compile or launch
        return f"{self_test.__name__} raised {type(error).__name__}: {error!s:.500}"


@functools.cache
def _verify_device(self_test: SelfTest, in_shared_memory: bool, device: Any) -> bool:
    """Whether `self_test` passes on `device`. It runs, and a failure is logged, only once."""
    failure = _find_failure(self_test, in_shared_memory, device)
    if failure:
        _logger.warning(
            'Using the slower array programs (engine="parallel") on %s with JAX %s, because %s.',
            device.device_kind,
            jax.__version__,
            failure,
        )
    return failure is None
