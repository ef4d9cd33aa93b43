"""Filling the `SampleBuffer` of one phase with the outputs of its chunks."""

from typing import Any

import jax
import numpy as np

from packlab_jax.analysis.bound_observable import BoundObservable
from packlab_jax.simulation.execution.chunk_planner import Chunk, PhaseSchedule
from packlab_jax.simulation.execution.compiled_sampler import ChunkOutputs, CompiledSampler, Frames
from packlab_jax.simulation.moves.registry import METHODS
from packlab_jax.simulation.moves.run_kernel import ChainCarry
from packlab_jax.simulation.sample_buffer import SampleBuffer
from packlab_jax.stats.block_accumulator import BlockAccumulator, choose_block_count


class BufferWriter:
    """Owns the buffer of this host's chains. It does no locking."""

    def __init__(
        self,
        phase: PhaseSchedule,
        sampler: CompiledSampler,
        carry_type: ChainCarry,
        local_chains: slice,
        total_chain_count: int,
    ) -> None:
        """Allocate zeros for `local_chains`, out of the `total_chain_count` of all hosts."""
        self.phase = phase
        self._local_chains = local_chains
        chain_count = local_chains.stop - local_chains.start
        draw_count = phase.count_draws(phase.sweeps)
        frame_count = len(phase.frame_sweeps)
        traced_size = sum(
            each.value_type.size for each in sampler.observables if not each.is_averaged
        )
        total_size = traced_size if phase.thinning > 1 else 0

        def allocate_table(like: Any, *leading_shape: int, dtype: Any = None) -> np.ndarray:
            return np.zeros((chain_count, *leading_shape, *like.shape), dtype or like.dtype)

        def allocate_values(observable: BoundObservable) -> Any:
            if not observable.is_averaged:
                return allocate_table(observable.value_type, draw_count)
            shape = observable.value_type.shape
            measurement_count = len(phase.measurement_indices)
            block_count = choose_block_count(total_chain_count, measurement_count, shape)
            return BlockAccumulator.from_shape(chain_count, block_count, shape)

        self.buffer = SampleBuffer(
            sweep_counts=np.zeros(chain_count, np.int64),
            move_counts={
                key: allocate_table(like, dtype=np.int64)
                for key, like in sampler.count_types.items()
            },
            # The last column takes the sweeps after the last draw.
            events_by_draw=np.zeros((chain_count, draw_count + 1), np.int64),
            values=list(map(allocate_values, sampler.observables)),
            frame_grids=allocate_table(carry_type.state.grid, frame_count),
            frame_lengths=allocate_table(carry_type.state.lengths, frame_count),
            collision_sums=allocate_table(carry_type.collision_sums),
            user_sums={key: allocate_table(like) for key, like in carry_type.user_sums.items()},
            value_totals=np.zeros((chain_count, total_size)),
            value_totals_by_draw=np.zeros((chain_count, draw_count, total_size)),
        )

    def copy_running_sums(self, previous: SampleBuffer, method: str | None) -> None:
        """Copy the running sums of `previous`, whose local move is named `method`."""
        rows = self._local_chains
        self.buffer.collision_sums[:] = previous.collision_sums[rows]
        self.buffer.value_totals[:] = previous.value_totals[rows]
        for key, sums in self.buffer.user_sums.items():
            sums[:] = previous.user_sums[key][rows]
        if method is not None:
            # The events after the last draw of `previous` belong to the first draw of this phase.
            event_key, _ = METHODS[method].rate_keys
            counts = previous.move_counts[f"{method}/{event_key}"]
            totals = counts.reshape(len(counts), -1).sum(1)
            self.buffer.events_by_draw[:, 0] = (totals - previous.events_by_draw.sum(1))[rows]

    def restore_snapshot(self, snapshot: SampleBuffer) -> None:
        """Copy in what an interrupted attempt at this phase recorded for all hosts."""

        def copy_rows(target: np.ndarray, source: np.ndarray) -> None:
            target[:, *map(slice, source.shape[1:])] = source[self._local_chains]

        jax.tree.map(copy_rows, self.buffer, snapshot)

    def write_chunk(self, rows: slice, chunk: Chunk, outputs: ChunkOutputs) -> None:
        """Record the `outputs` of the chains at `rows`, shaped (chains, segments, ...)."""
        self.buffer.sweep_counts[rows] += chunk.sweeps
        for key, counts in outputs.move_counts.items():
            self.buffer.move_counts[key][rows] += counts

        measurements = chunk.first_measurement + np.arange(chunk.segment_count)
        draws = measurements // self.phase.thinning
        first_segments = np.flatnonzero(np.diff(draws, prepend=-1))  # of each draw
        event_counts = np.add.reduceat(
            outputs.segments.event_count, first_segments, axis=1, dtype=np.int64
        )
        self.buffer.events_by_draw[rows, draws[0] : draws[-1] + 1] += event_counts
        if chunk.is_measured:
            self._write_values(rows, measurements, outputs.segments.values)

    def write_frames(self, rows: slice, indices: range, frames: Frames) -> None:
        """Record the frames numbered `indices` of the chains at `rows`."""
        self.buffer.frame_grids[rows, indices.start : indices.stop] = frames.grids
        self.buffer.frame_lengths[rows, indices.start : indices.stop] = frames.lengths

    def write_running_sums(self, rows: slice, carry: ChainCarry) -> None:
        """Record the sums in the `carry` of the chains at `rows`."""
        self.buffer.collision_sums[rows] = carry.collision_sums
        for key, sums in carry.user_sums.items():
            self.buffer.user_sums[key][rows] = sums

    def _write_values(self, rows: slice, measurements: np.ndarray, values: list[Any]) -> None:
        """Record each observable's `values` at these indices of `measurements`."""
        thinning = self.phase.thinning
        indices = self.phase.measurement_indices
        is_stored = measurements % thinning == thinning - 1
        draws = measurements[is_stored] // thinning
        traced_values = []
        for table, new_values in zip(self.buffer.values, values, strict=True):
            if isinstance(table, BlockAccumulator):
                for segment, measurement in enumerate(measurements.tolist()):
                    index = measurement - indices.start
                    table.add_draw(rows, index, len(indices), new_values[:, segment])
            else:
                table[rows, draws] = new_values[:, is_stored]
                traced_values.append(new_values.reshape(*new_values.shape[:2], -1))
        if thinning == 1:
            return
        # One addition at a time, so that the totals do not depend on the chunking.
        terms = np.concatenate(traced_values, -1, dtype=float)
        with np.errstate(invalid="ignore"):
            totals = np.hstack([self.buffer.value_totals[rows, None], terms]).cumsum(1)[:, 1:]
        self.buffer.value_totals[rows] = totals[:, -1]
        self.buffer.value_totals_by_draw[rows, draws] = totals[:, is_stored]
