"""Compiling a function of one chain for a batch of chains on all local devices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from packlab_jax.runtime.devices import Hardware
from packlab_jax.runtime.memory import make_memory_error
from packlab_jax.runtime.thread_pool import JOBS_PER_WORKER, Compilation
from packlab_jax.xla.arithmetic import ceil_divide
from packlab_jax.xla.sharding import map_over_shards
from packlab_jax.xla.tables import make_zeros, set_row

# (one chain's values, the values that all chains share) -> (its new values, its results)
ChainFunction = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]
# The same, with a table that each chain appends to as a third argument and a third result.
AppendingFunction = Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree, PyTree]]

_MAX_PARTICLES_PER_DEVICE = 2**22  # enough to amortize an accelerator's cost per operation
_BYTES_PER_PARTICLE = 600  # a first estimate for an accelerator, before XLA reports the true use
_MAX_MEMORY_FRACTION = 0.8  # of a device's free memory
_BATCH_SIZE_BITS = 4  # significant bits of a batch size, so that similar sizes share a program


class _SharedArguments(NamedTuple):
    """The arguments of a batched program that are replicated on every device."""

    row_count: Any  # the number of rows in use on each device
    values: PyTree


class BatchedProgram(NamedTuple):
    """A compiled `ChainFunction` over a batch, which is a pytree with a leading axis of rows.

    Chains are assigned to the devices round-robin.

    Attributes:
        compilation: The executable, which may still be compiling.
        per_device: The number of rows on each device.
        hardware: The devices that it was compiled for.
    """

    compilation: Compilation
    per_device: int
    hardware: Hardware

    def plan_groups(self, chains: int, max_groups: float = np.inf) -> list[slice]:
        """Split `chains` into groups of nearly equal size that each fit one batch.

        On a CPU, groups are split further to occupy every thread, up to `max_groups` in all.
        """
        row_count = self.count_rows(chains)
        min_groups = ceil_divide(row_count, self.per_device)
        job_count = 1
        if self.hardware.is_cpu_program:
            job_count = JOBS_PER_WORKER * self.hardware.worker_count
        group_count = min(row_count, max(min_groups, int(min(job_count, max_groups))))
        return [
            slice(chains * index // group_count, chains * (index + 1) // group_count)
            for index in range(group_count)
        ]

    def load_batch(self, chains: PyTree) -> PyTree:
        """Arrange the NumPy leaves of `chains` as a batch. Unused rows repeat chains."""
        device_count = len(self.hardware.devices)
        chain_count = len(jax.tree.leaves(chains)[0])
        round_robin = np.arange(device_count * self.per_device).reshape(-1, device_count).T.ravel()
        chain_indices = round_robin % chain_count
        return jax.tree.map(lambda leaf: leaf[chain_indices], chains)

    def unload_batch(self, batch: PyTree, count: int, *index: Any) -> PyTree:
        """Return the `count` chains of a batch, or of its results, as NumPy leaves.

        `index` applies to the remaining axes of each leaf.
        """
        local_rows, device_indices = np.divmod(np.arange(count), len(self.hardware.devices))
        rows = device_indices * self.per_device + local_rows
        batch = jax.block_until_ready(batch)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[rows, *index], batch)

    def unload_table(self, table: PyTree, count: int, entry_count: int) -> PyTree:
        """Return the `entry_count` entries that each of `count` chains appended to `table`."""
        device_count = len(self.hardware.devices)
        local_rows, device_indices = np.divmod(np.arange(count), device_count)

        def select_entries(leaf: Array) -> np.ndarray:
            first_entries = device_indices * (len(leaf) // device_count) + local_rows * entry_count
            return np.asarray(leaf)[first_entries[:, None] + np.arange(entry_count)]

        return jax.tree.map(select_entries, table)

    def count_rows(self, count: int) -> int:
        """Return the rows that `count` chains occupy on each device."""
        return ceil_divide(count, len(self.hardware.devices))

    def __call__(self, batch: PyTree, count: int, shared: PyTree) -> tuple[PyTree, ...]:
        """Return the next batch, the results of its `count` chains, and any table.

        `batch` is donated.
        """
        row_count = np.int32(self.count_rows(count))
        return self.compilation.wait_for_executable()(batch, _SharedArguments(row_count, shared))

    @property
    def bytes_per_device(self) -> int:
        """The memory of one running batch and of those queued behind it; 0 if XLA reports none."""
        usage = self.compilation.wait_for_executable().memory_analysis()
        if usage is None:
            return 0
        queued_bytes = JOBS_PER_WORKER * usage.argument_size_in_bytes
        return usage.temp_size_in_bytes + usage.output_size_in_bytes + queued_bytes


def fit_batch_to_memory(
    build: Callable[[int], BatchedProgram],
    hardware: Hardware,
    chains: int,
    n: int,
    cpu_batch_size: int,
) -> BatchedProgram:
    """Compile a program whose batches fit the memory of each device. A CPU does not wait for it.

    Args:
        build: Compiles the program for a given number of rows per device.
        hardware: The devices and hosts.
        chains: The number of chains on all hosts together.
        n: The number of particles per chain.
        cpu_batch_size: The rows per device on a CPU, whose memory `check_memory_fits` covers.

    Raises:
        ValueError: Even one chain does not fit.
    """
    if hardware.is_cpu_program:
        return build(cpu_batch_size)
    chains_per_device = ceil_divide(chains, hardware.hosts.count * len(hardware.devices))
    available_bytes = _MAX_MEMORY_FRACTION * hardware.get_free_memory()
    max_rows = int(min(_MAX_PARTICLES_PER_DEVICE, available_bytes / _BYTES_PER_PARTICLE) // n)
    while True:
        program = build(_choose_batch_size(chains_per_device, max(max_rows, 1)))
        required_bytes = program.bytes_per_device
        if required_bytes <= available_bytes:
            return program
        if program.per_device == 1:
            hint = (
                f"for one chain, use fewer than {n:,} particles, smaller observables, or the CPU"
                " with jax.default_device('cpu')"
            )
            raise make_memory_error(
                required_bytes, available_bytes, hint, memory_name="the device's memory"
            )
        max_rows = int(program.per_device * min(0.9 * available_bytes / required_bytes, 0.5))


def _choose_batch_size(chain_count: int, max_rows: int) -> int:
    """Return the rows that split `chain_count` evenly into the fewest batches, rounded up."""
    batch_count = ceil_divide(chain_count, max_rows)
    row_count = ceil_divide(chain_count, batch_count)
    granularity = 1 << max(row_count.bit_length() - _BATCH_SIZE_BITS, 0)
    return min(ceil_divide(row_count, granularity) * granularity, max_rows)


def compile_batched(
    function: ChainFunction | AppendingFunction,
    chain: PyTree,
    shared: PyTree,
    hardware: Hardware,
    per_device: int,
    *table: PyTree,
) -> BatchedProgram:
    """Start compiling `function` for batches of values with the types of `chain` and `shared`.

    A CPU loops over the rows in use, and an accelerator vectorizes over all rows. Call this inside
    `hardware.configure_tracing()`.

    An `AppendingFunction` also needs the types of its `table`. On each device the table starts as
    zeros and passes from row to row, so that few chains can use all of it. An accelerator's rows
    run at the same time, so there it must have no leaves.
    """
    jitted = jax.jit(function)

    def map_sequentially(batch: PyTree, arguments: _SharedArguments) -> tuple[PyTree, ...]:
        def process_row(row: Array, outputs: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
            current_batch, results, *current_table = outputs
            values = jax.tree.map(lambda leaf: leaf[row], current_batch)
            values, row_results, *new_table = jitted(values, arguments.values, *current_table)
            return *set_row((current_batch, results), row, (values, row_results)), *new_table

        result_types = jitted.eval_shape(chain, arguments.values, *table)[1]
        initial = batch, make_zeros(result_types, per_device), *make_zeros(table)
        return lax.fori_loop(jnp.int32(0), arguments.row_count, process_row, initial)

    def map_vectorized(batch: PyTree, arguments: _SharedArguments) -> tuple[PyTree, ...]:
        return jax.vmap(lambda values: jitted(values, arguments.values, *table))(batch)

    map_rows = map_sequentially if hardware.is_cpu_program else map_vectorized
    mesh = Mesh(hardware.devices, "chains")
    chain_sharding = NamedSharding(mesh, PartitionSpec("chains"))
    replicated = NamedSharding(mesh, PartitionSpec())
    program = jax.jit(
        map_over_shards(map_rows, chain_sharding) if mesh.size > 1 else map_rows,
        in_shardings=(chain_sharding, replicated),
        out_shardings=chain_sharding,
        donate_argnums=0,
    )
    batch_type = jax.eval_shape(lambda: make_zeros(chain, mesh.size * per_device))
    lowered = program.lower(batch_type, _SharedArguments(np.int32(0), shared))
    return BatchedProgram(hardware.start_compilation(lowered), per_device, hardware)
