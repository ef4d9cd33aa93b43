"""Running groups of chains, chunk by chunk, on all cores, devices and hosts."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int, UInt32

from packlab_jax.runtime.memory import release_freed_memory
from packlab_jax.runtime.progress import ProgressCallback
from packlab_jax.runtime.thread_pool import ChunkSizer, Job, run_jobs
from packlab_jax.simulation.execution.buffer_writer import BufferWriter
from packlab_jax.simulation.execution.chunk_planner import Chunk, PhaseSchedule, plan_chunk
from packlab_jax.simulation.execution.compiled_sampler import (
    ChunkOutputs,
    ChunkSchedule,
    CompiledSampler,
    Frames,
    FrameTable,
)
from packlab_jax.simulation.moves.run_kernel import ChainCarry, RunKernel
from packlab_jax.simulation.moves.user_kernel import UserKernel, make_invalid_state_error
from packlab_jax.simulation.sample_buffer import SampleBuffer
from packlab_jax.states.state import State

_MIN_MOVES_PER_GROUP = 100_000  # less work does not repay the overhead of a separate job
_FIRST_CHUNK_MOVES = 2**20
_MAX_CHUNK_MOVES = 2**30  # of one chain, so that its int32 counts cannot overflow


class Snapshot(NamedTuple):
    """All chains of all hosts, part way through a phase."""

    states: State
    buffer: SampleBuffer


class ChainScheduler:
    """Holds this host's chains as NumPy arrays, and advances them one phase at a time.

    Chains are on a device only while they run, so there may be more than its memory holds. The
    scheduler is mutable, and private to one call of `sample`.
    """

    _writer: BufferWriter  # of the current phase

    def __init__(
        self,
        sampler: CompiledSampler,
        states: State,
        keys: UInt32[np.ndarray, "chains 2"],
        *,
        completed_sweeps: int = 0,
        unfinished: SampleBuffer | None = None,
        on_check_in: Callable[[], None] | None = None,
    ) -> None:
        """The first phase with any sweeps continues `unfinished`, if it is given.

        All hosts call `on_check_in` together, between chunks. Only it may call `take_snapshot`.
        """
        self.chain_count = len(keys)
        self.completed_sweeps = completed_sweeps  # of finished phases
        self._sampler = sampler
        self._hosts = sampler.program.hardware.hosts
        self._local_chains = self._hosts.get_local_slice(self.chain_count)
        self._states: Any = jax.tree.map(np.array, states.chains(self._local_chains))
        self._keys = keys[self._local_chains]
        self._unfinished = unfinished
        self._on_check_in = on_check_in
        self._write_lock = threading.Lock()  # guards `_states` and the writer's buffer

    def gather_states(self) -> State:
        """Return the chains of all hosts, with NumPy leaves."""
        return self._hosts.gather_arrays(self._states)

    def reset_displacements(self) -> None:
        """Count displacements from the present positions."""
        self._states = jax.tree.map(np.array, self._states.reset_displacements())

    @contextlib.contextmanager
    def take_snapshot(self) -> Iterator[Snapshot]:
        """Yield a consistent view of the current phase. No chunk is recorded until the exit."""
        phase = self._writer.phase
        buffer = self._writer.buffer
        with self._write_lock:
            max_sweeps = int(self._hosts.gather_arrays(buffer.sweep_counts).max())
            started_draw_count = phase.count_draws(max_sweeps) + 1
            buffer = buffer.truncate_tables(started_draw_count, phase.count_frames(max_sweeps))
            yield self._hosts.gather_arrays(Snapshot(self._states, buffer))

    def run_phase(
        self,
        kernel: RunKernel,
        phase: PhaseSchedule,
        report: ProgressCallback,
        previous: SampleBuffer | None = None,
    ) -> SampleBuffer:
        """Advance every chain through `phase`, which extends `previous` if that is given."""
        self._writer = self._create_writer(kernel, phase, previous)
        if phase.sweeps and self._unfinished is not None:
            self._writer.restore_snapshot(self._unfinished)
            report(int(self._unfinished.sweep_counts.sum()))
            self._unfinished = None
        local_chain_count, particle_count = self._states.radii.shape
        release_freed_memory(local_chain_count * particle_count)
        # Sizes are in sweeps of one chain. A measurement may be slow, so start with at most one.
        sizer = ChunkSizer(min(_FIRST_CHUNK_MOVES // particle_count, phase.spacing))

        with self._hosts.synchronize_work(self._on_check_in if phase.sweeps else None) as check_in:

            def finish_chunk(chain_sweeps: int) -> None:
                report(chain_sweeps * self.chain_count / local_chain_count)
                check_in()

            jobs = (self._run_group(kernel, rows, sizer) for rows in self._plan_groups(phase))
            run_jobs(jobs, self._sampler.program.hardware.worker_count, finish_chunk)
        self.completed_sweeps += phase.sweeps
        buffer = self._writer.buffer
        del self._writer  # a later phase should not hold this one's memory
        buffer = buffer.truncate_tables(phase.count_draws(phase.sweeps), len(phase.frame_sweeps))
        return self._hosts.gather_arrays(buffer)

    def _create_writer(
        self, kernel: RunKernel, phase: PhaseSchedule, previous: SampleBuffer | None
    ) -> BufferWriter:
        state_type = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), self._states
        )
        carry_type = kernel.get_carry_type(state_type)
        writer = BufferWriter(
            phase, self._sampler, carry_type, self._local_chains, self.chain_count
        )
        if previous is not None:
            writer.copy_running_sums(previous, kernel.method)
        return writer

    def _plan_groups(self, phase: PhaseSchedule) -> list[slice]:
        """Divide this host's chains into groups that each run as one batch."""
        program = self._sampler.program
        chain_count, particle_count = self._states.radii.shape
        # Observables may be slow, so a phase that measures them always uses every worker.
        min_group_count = program.hardware.worker_count if phase.measurement_interval else 1
        move_count = chain_count * phase.sweeps * particle_count
        useful_group_count = max(move_count / _MIN_MOVES_PER_GROUP, min_group_count)
        groups = program.plan_groups(chain_count if phase.sweeps else 0, useful_group_count)
        return _split_by_progress(groups, self._writer.buffer.sweep_counts)

    def _run_group(self, kernel: RunKernel, rows: slice, sizer: ChunkSizer) -> Job:
        """Run the chains at `rows` to the end of the phase, yielding each chunk's chain-sweeps."""
        program = self._sampler.program
        writer = self._writer
        chain_count = rows.stop - rows.start
        max_chunk_sweeps = _MAX_CHUNK_MOVES // self._states.radii.shape[-1]
        max_segments = self._sampler.max_segments
        max_frames = max(self._sampler.frame_capacity // program.count_rows(chain_count), 1)
        has_user_kernel = bool(kernel.select_moves(UserKernel))
        phase_sweeps = int(writer.buffer.sweep_counts[rows.start])
        user_sums = {key: sums[rows] for key, sums in writer.buffer.user_sums.items()}
        carry = ChainCarry(self._states.chains(rows), writer.buffer.collision_sums[rows], user_sums)
        batch = program.load_batch((carry, self._keys[rows]))
        while phase_sweeps < writer.phase.sweeps:
            max_sweeps = max(min(sizer.chunk_size // chain_count, max_chunk_sweeps), 1)
            chunk = plan_chunk(writer.phase, phase_sweeps, max_sweeps, max_segments, max_frames)
            frame_sweeps = writer.phase.frame_sweeps[
                chunk.frame_indices.start : chunk.frame_indices.stop
            ]
            schedule = ChunkSchedule.from_chunk(
                chunk,
                self.completed_sweeps + phase_sweeps,
                np.subtract(frame_sweeps, phase_sweeps),
                self._sampler.frame_capacity,
            )
            start_time = time.perf_counter()
            batch, outputs, frame_table = program(batch, chain_count, (kernel, schedule))
            outputs = ChunkOutputs(
                program.unload_batch(outputs.segments, chain_count, slice(chunk.segment_count)),
                program.unload_batch(outputs.move_counts, chain_count),
            )
            sizer.record_chunk(chain_count * chunk.sweeps, start_time)

            phase_sweeps += chunk.sweeps
            carry, _ = batch
            if has_user_kernel and not program.unload_batch(carry.state.valid, chain_count).all():
                sweep = self.completed_sweeps + phase_sweeps
                raise make_invalid_state_error(f"within the first {sweep:,} sweeps")
            with self._write_lock:
                writer.write_chunk(rows, chunk, outputs)
                if chunk.frame_indices:
                    frames = self._unload_frames(frame_table, carry, chain_count, chunk)
                    writer.write_frames(rows, chunk.frame_indices, frames)
                if phase_sweeps == writer.phase.sweeps or self._on_check_in:
                    self._store_carry(writer, rows, carry)
            yield chain_count * chunk.sweeps

    def _unload_frames(
        self, table: FrameTable | None, carry: ChainCarry, chain_count: int, chunk: Chunk
    ) -> Frames:
        """Return the frames of `chunk`. Without a `table` there is one, at the chunk's end."""
        program = self._sampler.program
        if table is not None:
            return program.unload_table(table.frames, chain_count, len(chunk.frame_indices))
        return program.unload_batch(Frames.from_state(carry.state), chain_count, np.newaxis)

    def _store_carry(self, writer: BufferWriter, rows: slice, carry: ChainCarry) -> None:
        """Copy `carry` from the device, which only a snapshot or the end of the phase needs."""
        carry = self._sampler.program.unload_batch(carry, rows.stop - rows.start)
        writer.write_running_sums(rows, carry)
        new_leaves = jax.tree.leaves(carry.state)
        for leaf, new_leaf in zip(jax.tree.leaves(self._states), new_leaves, strict=True):
            leaf[rows] = new_leaf


def _split_by_progress(
    groups: list[slice], sweep_counts: Int[np.ndarray, " chains"]
) -> list[slice]:
    """Split `groups` wherever adjacent chains differ in `sweep_counts`.

    That happens when a phase resumes on hardware that groups the chains differently.
    """
    if not groups or not sweep_counts.any():
        return groups
    changes = np.flatnonzero(np.diff(sweep_counts)) + 1
    edges = sorted({0, *(group.stop for group in groups), *changes.tolist()})
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]
