"""The one compiled program behind `sample`.

Only the number of particles, the kinds of move, the engine, the observables and the size of a batch
are fixed in it. Seeds, steps, boxes, radii and the numbers of sweeps and chains are all arguments.
"""

import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from packlab_jax.analysis.bound_observable import BoundObservable
from packlab_jax.chains.run import MAX_SWEEPS, advance_chain
from packlab_jax.kernels.event_chain import compute_collision_pressures
from packlab_jax.runtime.batching import (
    BatchedProgram,
    compile_batched,
    fit_batch_to_memory,
)
from packlab_jax.runtime.devices import Hardware
from packlab_jax.runtime.program_cache import AbstractTree, cache_programs
from packlab_jax.runtime.seeds import KEY_DATA
from packlab_jax.simulation.execution.chunk_planner import Chunk
from packlab_jax.simulation.moves.run_kernel import ChainCarry, RunKernel
from packlab_jax.states.state import State
from packlab_jax.xla.random import wrap_key_data
from packlab_jax.xla.scalar_loops import get_element
from packlab_jax.xla.tables import make_zeros, set_row

_MAX_SEGMENTS = 512
# The number of array elements that one call may return from each device.
_MAX_CPU_OUTPUT_SIZE = 2**18
_MAX_ACCELERATOR_OUTPUT_SIZE = 2**21
_MAX_FRAMES = 2**12  # in one call


class ChunkSchedule(NamedTuple):
    """A `Chunk` as arguments of the compiled program."""

    first_sweep: Any  # counted from the start of the chain; it selects the random numbers
    segment_count: Any
    segment_sweeps: Any
    is_measured: Any
    frame_sweeps: Any  # counted from the start of the chunk, and padded with `MAX_SWEEPS`

    @classmethod
    def from_chunk(
        cls, chunk: Chunk, first_sweep: int, frame_sweeps: np.ndarray, frame_capacity: int
    ) -> Self:
        padded_frame_sweeps = np.full(frame_capacity + 1, MAX_SWEEPS, np.int32)
        padded_frame_sweeps[: len(frame_sweeps)] = frame_sweeps
        return cls(
            first_sweep=np.int32(first_sweep),
            segment_count=np.int32(chunk.segment_count),
            segment_sweeps=np.int32(chunk.segment_sweeps),
            is_measured=np.bool(chunk.is_measured),
            frame_sweeps=padded_frame_sweeps,
        )


class Frames(NamedTuple):
    """What a frame stores of a `State`, with any leading axes."""

    grids: Any
    lengths: Any

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(state.grid, state.lengths)


class FrameTable(NamedTuple):
    """The frames that one call records on one device, chain after chain."""

    frames: Frames  # with one spare row, which holds the latest state
    frame_count: Any  # of shape (1,), since the devices' tables are concatenated


class SegmentOutputs(NamedTuple):
    """What each segment yields. In a `ChunkOutputs`, each leaf has an axis of segments."""

    event_count: Any  # `RunKernel.count_events`
    values: list[Any]  # of each observable; zeros if the chunk is not measured


class ChunkOutputs(NamedTuple):
    """What one chunk yields for one chain."""

    segments: SegmentOutputs
    move_counts: dict[str, Any]  # totals of the chunk


class _SegmentProgress(NamedTuple):
    sweep: Any  # counted from the start of the chunk
    carry: ChainCarry
    counts: dict[str, Any]
    table: FrameTable


class CompiledSampler(NamedTuple):
    """`program` maps each chain's (`ChainCarry`, key data) to the next, and to `ChunkOutputs`.

    Its shared argument is (`RunKernel`, `ChunkSchedule`). It also returns a `FrameTable`, or None
    if `frame_capacity` is 0; a chunk must then end at each frame.
    """

    program: BatchedProgram
    max_segments: int
    frame_capacity: int
    observables: tuple[BoundObservable, ...]
    count_types: dict[str, jax.ShapeDtypeStruct]  # of one chain's `MoveCounts`


def compile_sampler(
    states: State, kernel: RunKernel, observables: tuple[BoundObservable, ...], hardware: Hardware
) -> CompiledSampler:
    """Return the sampler for stacks like `states`, in batches that fit the memory of `hardware`."""
    argument_types = AbstractTree.from_tree((states.chains(0), kernel))
    chain_count, particle_count = states.radii.shape
    compile_batch = functools.partial(_compile_program, argument_types, observables, hardware)
    cpu_batch_size = int(np.clip(4096 // particle_count, 1, 64))  # enough to hide a call's cost
    with hardware.configure_tracing():
        program = fit_batch_to_memory(
            compile_batch, hardware, chain_count, particle_count, cpu_batch_size
        )
        count_types = _infer_count_types(argument_types, hardware)
    max_segments = _compute_max_segments(observables, hardware, program.per_device)
    frame_capacity = _compute_frame_capacity(states.chains(0), hardware)
    return CompiledSampler(program, max_segments, frame_capacity, observables, count_types)


def _compute_frame_capacity(state: State, hardware: Hardware) -> int:
    """The frames in a `FrameTable`, which are at least one for each row of a batch, or none.

    A call costs little beside a sweep of a large chain, or of an accelerator's whole batch.
    """
    if not hardware.is_cpu_program:
        return 0
    capacity = min(_MAX_CPU_OUTPUT_SIZE // math.prod(state.grid.shape), _MAX_FRAMES)
    return capacity if capacity > 1 else 0


def _compute_max_segments(
    observables: tuple[BoundObservable, ...], hardware: Hardware, batch_size: int
) -> int:
    segment_size = 1 + sum(math.prod(each.value_type.shape) for each in observables)
    max_size = _MAX_CPU_OUTPUT_SIZE if hardware.is_cpu_program else _MAX_ACCELERATOR_OUTPUT_SIZE
    return int(np.clip(max_size // (batch_size * segment_size), 1, _MAX_SEGMENTS))


@cache_programs
def _infer_count_types(argument_types: AbstractTree, hardware: Hardware) -> PyTree:
    """Trace one sweep. `hardware` is part of the cache key, since it selects the engine."""
    state_type, kernel_type = argument_types.to_tree()

    def compute_counts(kernel: RunKernel, key_data: Array, carry: ChainCarry) -> PyTree:
        return kernel(wrap_key_data(key_data), carry)[1]

    carry_type = kernel_type.get_carry_type(state_type)
    return jax.eval_shape(compute_counts, kernel_type, KEY_DATA, carry_type)


@cache_programs
def _compile_program(
    argument_types: AbstractTree,
    observables: tuple[BoundObservable, ...],
    hardware: Hardware,
    batch_size: int,
) -> BatchedProgram:
    """Compile for `batch_size` chains on each device."""
    state_type, kernel_type = argument_types.to_tree()
    value_types = [each.value_type for each in observables]
    segment_type = SegmentOutputs(jax.ShapeDtypeStruct((), jnp.int32), value_types)
    max_segments = _compute_max_segments(observables, hardware, batch_size)
    count_types = _infer_count_types(argument_types, hardware)

    def measure_values(carry: ChainCarry) -> tuple[Array, list[Array]]:
        sums = carry.collision_sums
        pressures = compute_collision_pressures(sums) if len(sums) else None
        values = [each.compute_values(carry.state, pressures) for each in observables]
        return jnp.zeros_like(sums), values

    def skip_measurement(carry: ChainCarry) -> tuple[Array, list[Array]]:
        return carry.collision_sums, make_zeros(value_types)

    def run_chunk(chain: PyTree, shared: PyTree, initial_table: FrameTable | None) -> PyTree:
        initial_carry, key_data = chain
        kernel, schedule = shared
        key = wrap_key_data(key_data)

        def run_sweeps(carry: ChainCarry, start: Array, stop: Array) -> tuple[ChainCarry, PyTree]:
            return advance_chain(key, kernel, carry, schedule.first_sweep + start, stop - start)

        def run_to_next_frame(stop: Array, progress: _SegmentProgress) -> _SegmentProgress:
            """Run to the next frame or to sweep `stop`, whichever comes first."""
            # Only a program with a table records frames.
            assert progress.table is not None and initial_table is not None
            row = progress.table.frame_count[0]
            frame_sweep = get_element(schedule.frame_sweeps, row - initial_table.frame_count[0])
            sweep = jnp.minimum(frame_sweep, stop)
            carry, counts = run_sweeps(progress.carry, progress.sweep, sweep)
            # A conditional write would copy the table, so write always, and keep only a frame.
            table = FrameTable(
                frames=set_row(progress.table.frames, row, Frames.from_state(carry.state)),
                frame_count=progress.table.frame_count + (sweep == frame_sweep).astype(jnp.uint32),
            )
            return _SegmentProgress(sweep, carry, _add_counts(progress.counts, counts), table)

        def run_segment(index: Array, loop_state: PyTree) -> PyTree:
            carry, outputs, table = loop_state
            start = index * schedule.segment_sweeps
            stop = start + schedule.segment_sweeps
            if table is None:
                carry, counts = run_sweeps(carry, start, stop)
            else:
                _, carry, counts, table = lax.while_loop(
                    lambda progress: progress.sweep < stop,
                    functools.partial(run_to_next_frame, stop),
                    _SegmentProgress(start, carry, make_zeros(count_types), table),
                )
            sums, values = lax.cond(schedule.is_measured, measure_values, skip_measurement, carry)
            segment = SegmentOutputs(kernel.count_events(counts), values)
            outputs = ChunkOutputs(
                segments=set_row(outputs.segments, index, segment),
                move_counts=_add_counts(outputs.move_counts, counts),
            )
            return carry._replace(collision_sums=sums), outputs, table

        zeros = ChunkOutputs(make_zeros(segment_type, max_segments), make_zeros(count_types))
        carry, outputs, table = lax.fori_loop(
            jnp.int32(0), schedule.segment_count, run_segment, (initial_carry, zeros, initial_table)
        )
        return (carry, key_data), outputs, table

    chain_type = kernel_type.get_carry_type(state_type), KEY_DATA
    frame_capacity = _compute_frame_capacity(state_type, hardware)
    empty_chunk = Chunk(0, 0, False, 0, range(0))
    schedule_type = ChunkSchedule.from_chunk(empty_chunk, 0, np.zeros(0), frame_capacity)
    table_type = _make_table_type(state_type, frame_capacity) if frame_capacity else None
    return compile_batched(
        run_chunk, chain_type, (kernel_type, schedule_type), hardware, batch_size, table_type
    )


def _make_table_type(state_type: State, frame_capacity: int) -> FrameTable:
    frame_types = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((frame_capacity + 1, *leaf.shape), leaf.dtype),
        Frames.from_state(state_type),
    )
    return FrameTable(frame_types, jax.ShapeDtypeStruct((1,), jnp.uint32))


def _add_counts(totals: PyTree, counts: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, totals, counts)
