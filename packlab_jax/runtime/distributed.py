"""Distributing chains among the processes of a `jax.distributed` job.

Every process makes the same calls, works on its own slice of the chains, and receives all results.
"""

import collections
import contextlib
import io
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import UInt8

from packlab_jax.runtime.seeds import compute_digest
from packlab_jax.xla.arrays import Tree
from packlab_jax.xla.compat import gather_from_processes

POLL_INTERVAL_SECONDS = 4.0  # the minimum interval between status exchanges in `synchronize_work`

# Bytes from each process in one collective. A device holds the fragments of all processes.
_MIN_FRAGMENT_BYTES = 4096
_MAX_FRAGMENT_BYTES = 2**22

_BUSY = b"busy"
_DONE = b"done"


class HostError(RuntimeError):
    """Another process of the job failed."""


class Hosts(NamedTuple):
    """The processes of a job. Methods that communicate are collectives: all must call them.

    Attributes:
        count: The number of processes.
        host_index: The index of this process.
    """

    count: int  # type: ignore[assignment]
    host_index: int

    @classmethod
    def from_job(cls) -> "Hosts":
        """Describe the current job, whose processes must have equal numbers of devices."""
        device_counts = collections.Counter(device.process_index for device in jax.devices())
        if len(set(device_counts.values())) > 1:
            raise ValueError(
                f"The processes have {sorted(device_counts.values())} devices; give each the same"
                " number, with local_device_ids in jax.distributed.initialize."
            )
        return cls(jax.process_count(), jax.process_index())

    def get_local_slice(self, chains: int) -> slice:
        """Return the chains that this process works on, out of `chains` in all."""
        start = chains * self.host_index // self.count
        stop = chains * (self.host_index + 1) // self.count
        return slice(start, stop)

    def gather_arrays(self, arrays: Tree) -> Tree:
        """Concatenate each NumPy leaf of `arrays` over all processes, along its first axis."""
        if self.count == 1:
            return arrays
        leaves, structure = jax.tree.flatten(arrays)
        archive = io.BytesIO()
        np.savez(archive, *leaves)
        messages = self._exchange_messages(archive.getvalue())
        leaves_by_host = (np.load(io.BytesIO(message)).values() for message in messages)
        gathered_leaves = map(np.concatenate, zip(*leaves_by_host, strict=True))
        return jax.tree.unflatten(structure, gathered_leaves)

    def check_same_arguments(self, **settings: Any) -> None:
        """Raise on every process unless all pass equal `settings`, each a pytree of arrays."""
        if self.count == 1:
            return
        local_digests = [_compute_tree_digest(value) for value in settings.values()]
        digests = self.gather_arrays(np.array([local_digests]))
        mismatches = np.argwhere(digests != digests[0])
        if len(mismatches):
            host_index, setting_index = mismatches[0]
            raise ValueError(
                f"{list(settings)[setting_index]} differs between processes 0 and {host_index}."
                " Pass the same arguments on every process, or use jax.default_device to run a"
                " separate job on one."
            )

    @contextlib.contextmanager
    def share_errors(self) -> Iterator[None]:
        """Propagate an error in this block to the other processes.

        They raise `HostError` at their next exchange of messages.
        """
        try:
            yield
        except Exception as error:
            if not isinstance(error, HostError):
                description = f"{type(error).__name__}: {error}"
                with contextlib.suppress(HostError):
                    self._exchange_messages(description.encode(), is_error=True)
            raise
        self._exchange_messages(_DONE)

    @contextlib.contextmanager
    def synchronize_work(
        self, on_poll: Callable[[], None] | None = None
    ) -> Iterator[Callable[[], None]]:
        """Run a long block that exits only once every process has finished it.

        Call the yielded function often. It exchanges each process's status, which delivers errors,
        and keeps a finished process from waiting in one collective until its timeout. After each
        exchange in which some process is still busy, all processes call `on_poll` together.
        """
        last_poll_time = time.monotonic()

        def exchange_status(status: bytes) -> bool:
            is_any_busy = _BUSY in self._exchange_messages(status)
            if is_any_busy and on_poll:
                on_poll()
            return is_any_busy

        def poll_hosts() -> None:
            nonlocal last_poll_time
            if self.count == 1 or time.monotonic() - last_poll_time >= POLL_INTERVAL_SECONDS:
                exchange_status(_BUSY)
                last_poll_time = time.monotonic()

        yield poll_hosts
        while exchange_status(_DONE):
            pass

    def _exchange_messages(self, message: bytes, is_error: bool = False) -> list[bytes]:
        """Return the message of every process, or raise `HostError` if any is an error.

        Messages are bytes so that 64-bit numbers are preserved when x64 is disabled.
        """
        if self.count == 1:
            return [message]
        header = np.array([len(message), is_error], "<i8").tobytes()
        sizes, error_flags = _gather_bytes(header, len(header)).view("<i8").T.tolist()
        # A power of two, because each new size compiles a new collective.
        fragment_size = 1 << max(sizes).bit_length()
        fragment_size = min(max(fragment_size, _MIN_FRAGMENT_BYTES), _MAX_FRAGMENT_BYTES)
        fragments = [
            _gather_bytes(message[offset : offset + fragment_size], fragment_size)
            for offset in range(0, max(sizes), fragment_size)
        ]
        messages = [
            b"".join(fragment[host_index] for fragment in fragments)[:size]
            for host_index, size in enumerate(sizes)
        ]
        if any(error_flags):
            failed_host = error_flags.index(True)
            raise HostError(f"Process {failed_host} failed with {messages[failed_host].decode()}")
        return messages


def _compute_tree_digest(tree: Any) -> str:
    leaves, structure = jax.tree.flatten(tree)
    return compute_digest(str(structure), *map(np.asarray, leaves))


def _gather_bytes(data: bytes, size: int) -> UInt8[np.ndarray, "hosts size"]:
    """Gather `data` from every process, padded to `size` bytes."""
    return gather_from_processes(np.frombuffer(data.ljust(size), np.uint8))
