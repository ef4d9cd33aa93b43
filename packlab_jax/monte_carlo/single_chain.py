"""One Metropolis chain that can be continued many times, with little overhead per call.

A compiled call costs as much as thousands of moves. So when a caller repeatedly asks for the same
short segment of sweeps, one call computes a batch of consecutive segments in advance.
"""

import dataclasses
import functools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int32, UInt32

from packlab_jax.chains.run import advance_chain
from packlab_jax.core.arguments import raise_if_invalid
from packlab_jax.core.boundary import Boundary
from packlab_jax.core.fixed_point import from_grid, unwrap_displacements
from packlab_jax.kernels.engines.selection import Engine
from packlab_jax.kernels.metropolis import Metropolis, metropolis
from packlab_jax.runtime.devices import compile_for_cpu
from packlab_jax.runtime.memory import SCRATCH_BYTES_PER_PARTICLE, check_memory_fits
from packlab_jax.runtime.program_cache import cache_programs
from packlab_jax.runtime.seeds import derive_chain_keys, fingerprint_start
from packlab_jax.runtime.thread_pool import ChunkSizer
from packlab_jax.states.state import State
from packlab_jax.states.validation import assemble_state, list_size_requirements
from packlab_jax.xla.random import wrap_key_data
from packlab_jax.xla.tables import make_zeros, set_row

_INITIAL_CHUNK_MOVES = 2**20
_MAX_SEGMENT_MOVES = 2**30  # so that the count of accepted moves fits in int32
_BATCH_GROWTH_FACTOR = 4
_MAX_BATCH_SEGMENTS = 64
_MAX_BATCH_POSITIONS = 2**12  # segments × particles


class _ChainStart(NamedTuple):
    state: Any  # a `State` with NumPy leaves
    positions: Float[np.ndarray, "n d"]  # these two keep the caller's float64 values
    lengths: Float[np.ndarray, " d"]


class _SegmentOutput(NamedTuple):
    """What the compiled program records at the end of each segment."""

    grid: UInt32[Array, "*segments d n"]
    windings: Int32[Array, "*segments d n"]
    accepted_count: Int32[Array, "*segments"]


@dataclasses.dataclass
class _SegmentBatch:
    """The chain at the end of each of some consecutive, equal segments."""

    start: _ChainStart
    grids: UInt32[np.ndarray, "segments d n"]
    windings: Int32[np.ndarray, "segments d n"]
    accepted_counts: list[int]
    sweeps_per_segment: int = 0  # 0 for the batch that holds only the start
    step_size: float = 0.0
    seconds_per_segment: float = 0.0

    @functools.cached_property
    def positions(self) -> Float[np.ndarray, "segments n d"]:
        """The centers. A particle that has not moved keeps its exact float64 position."""
        start = self.start
        is_unmoved = (self.grids == start.state.grid).all(-2)
        grid_positions = from_grid(self.grids, start.lengths, start.state.boundary)
        return np.where(is_unmoved[..., None], start.positions, grid_positions)

    @functools.cached_property
    def displacements(self) -> Float[np.ndarray, "segments n d"]:
        """The unwrapped displacements from the start."""
        start = self.start
        return unwrap_displacements(
            self.grids, start.state.grid, self.windings, start.lengths, start.state.boundary
        )


class ChainProgress(NamedTuple):
    """The current state and totals. It is replaced atomically, so Ctrl-C leaves it consistent."""

    batch: _SegmentBatch
    segment_index: int = 0
    sweep_count: int = 0
    accepted_count: int = 0
    elapsed_seconds: float = 0.0

    def get_positions(self) -> Float[np.ndarray, "n d"]:
        return self.batch.positions[self.segment_index].copy()

    def get_displacements(self) -> Float[np.ndarray, "n d"]:
        return self.batch.displacements[self.segment_index].copy()


class SingleChain:
    """The first chain that `sample` would run from this start and seed, with no burn-in.

    It runs on the CPU, and may have no particles. The caller must reject overlaps, including those
    with walls, and must call `reset_to_start` before `run_sweeps`.
    """

    def __init__(
        self,
        positions: Float[np.ndarray, "n d"],
        radii: Float[np.ndarray, " n"],
        lengths: Float[np.ndarray, " d"],
        boundary: Boundary,
    ) -> None:
        self._particle_count = len(radii)
        if self._particle_count:
            # Only the largest radius is checked. The tail of a size distribution may hold radii
            # below the grid's resolution, which are harmless.
            for requirement in list_size_requirements(radii.max(keepdims=True), lengths):
                raise_if_invalid(*requirement)
        with jax.enable_x64(False):
            state = assemble_state(positions, radii, lengths, np.zeros(len(radii), int), boundary)
        self._start = _ChainStart(state, positions, lengths)
        self._checked_step_size: float | None = None
        self._engine = Engine().specialize_for_radii(radii, boundary.dim)
        self._chunk_sizer = ChunkSizer(_INITIAL_CHUNK_MOVES // (self._particle_count + 1))

    def reset_to_start(self, seed: int) -> None:
        """Return to the initial state, with the random stream of `seed`."""
        state = self._start.state
        keys = derive_chain_keys(seed, "sample", [fingerprint_start(state.grid)])
        [self._key_words] = keys.tolist()
        batch = _SegmentBatch(self._start, state.grid[None], state.windings[None], [0])
        self.progress = ChainProgress(batch)

    def check_step_size(self, step_size: float) -> None:
        """Raise if the kernel rejects `step_size`. Repeating the last valid value costs nothing."""
        if step_size != self._checked_step_size:
            metropolis(step_size).check_states(self._start.state)
            self._checked_step_size = step_size

    def run_sweeps(self, sweep_count: int, step_size: float) -> None:
        """Advance `progress`. The caller checks `step_size`, and the total against `MAX_SWEEPS`."""
        final_sweep = self.progress.sweep_count + sweep_count
        if not self._particle_count:
            self.progress = self.progress._replace(sweep_count=final_sweep)
        while self.progress.sweep_count < final_sweep:
            segment_sweeps = min(
                final_sweep - self.progress.sweep_count,
                self._chunk_sizer.chunk_size,
                max(_MAX_SEGMENT_MOVES // self._particle_count, 1),
            )
            self._advance_segment(segment_sweeps, step_size)

    def _advance_segment(self, sweep_count: int, step_size: float) -> None:
        """Move to the next precomputed segment, or compute a new batch if none matches."""
        progress = self.progress
        batch = progress.batch
        index = progress.segment_index + 1
        if batch.sweeps_per_segment != sweep_count or batch.step_size != step_size:
            batch = self._compute_batch(1, sweep_count, step_size)
            index = 0
        elif index == len(batch.accepted_counts):
            segment_count = min(
                _BATCH_GROWTH_FACTOR * len(batch.accepted_counts),
                _compute_max_segments(self._particle_count),
                self._chunk_sizer.chunk_size // sweep_count,
            )
            batch = self._compute_batch(segment_count, sweep_count, step_size)
            index = 0
        self.progress = ChainProgress(
            batch,
            segment_index=index,
            sweep_count=progress.sweep_count + sweep_count,
            accepted_count=progress.accepted_count + batch.accepted_counts[index],
            elapsed_seconds=progress.elapsed_seconds + batch.seconds_per_segment,
        )

    def _compute_batch(
        self, segment_count: int, sweeps_per_segment: int, step_size: float
    ) -> _SegmentBatch:
        """Compute the segments that follow `progress`, in one compiled call."""
        state = self._start.state
        progress = self.progress
        program = _compile_segments(self._particle_count, state.boundary, self._engine)
        control = [*self._key_words, progress.sweep_count, sweeps_per_segment, segment_count]
        start_time = time.perf_counter()
        padded_output = program(
            progress.batch.grids[progress.segment_index],
            progress.batch.windings[progress.segment_index],
            state.radii,
            state.lengths,
            np.float32(step_size),
            np.array(control, np.uint32),
        )
        batch = _SegmentBatch(
            self._start,
            grids=np.asarray(padded_output.grid)[:segment_count],
            windings=np.asarray(padded_output.windings)[:segment_count],
            accepted_counts=np.asarray(padded_output.accepted_count)[:segment_count].tolist(),
            sweeps_per_segment=sweeps_per_segment,
            step_size=step_size,
        )
        batch.seconds_per_segment = (time.perf_counter() - start_time) / segment_count
        self._chunk_sizer.record_chunk(segment_count * sweeps_per_segment, start_time)
        return batch


def _compute_max_segments(particle_count: int) -> int:
    return min(max(_MAX_BATCH_POSITIONS // particle_count, 1), _MAX_BATCH_SEGMENTS)


@cache_programs
def _compile_segments(
    particle_count: int, boundary: Boundary, engine: Engine
) -> jax.stages.Compiled:
    """Compile `run_segments` below, for the CPU."""

    def run_segments(
        grid: UInt32[Array, "d n"],
        windings: Int32[Array, "d n"],
        radii: Float32[Array, " n"],
        lengths: Float32[Array, " d"],
        step_size: Float32[Array, ""],
        control: UInt32[Array, " 5"],
    ) -> _SegmentOutput:
        """Record one row per segment. `control` packs the integers, to reduce the call overhead."""
        key = wrap_key_data(control[:2])
        first_sweep, sweeps_per_segment, segment_count = control[2:].astype(jnp.int32)
        kernel = Metropolis(step_size, engine)

        def run_segment(
            index: Array, carry: tuple[State, _SegmentOutput]
        ) -> tuple[State, _SegmentOutput]:
            state, outputs = carry
            segment_start = first_sweep + index * sweeps_per_segment
            state, info = advance_chain(key, kernel, state, segment_start, sweeps_per_segment)
            output = _SegmentOutput(state.grid, state.windings, info.accepted)
            return state, set_row(outputs, index, output)

        state = State(
            grid=grid,
            origin=grid,
            windings=windings,
            species=jnp.zeros(particle_count, jnp.int32),
            velocities=jnp.zeros_like(grid, jnp.float32),
            radii=radii,
            lengths=lengths,
            valid=jnp.bool(True),
            sweep_count=first_sweep,
            periodic=boundary.periodic,
        )
        row_template = _SegmentOutput(grid, windings, accepted_count=segment_count)
        outputs = make_zeros(row_template, _compute_max_segments(particle_count))
        _, outputs = lax.fori_loop(jnp.int32(0), segment_count, run_segment, (state, outputs))
        return outputs

    hint = f"use fewer than {particle_count:,} particles"
    check_memory_fits({hint: 2 * SCRATCH_BYTES_PER_PARTICLE * particle_count})
    return compile_for_cpu(
        run_segments,
        jax.ShapeDtypeStruct((boundary.dim, particle_count), np.uint32),
        jax.ShapeDtypeStruct((boundary.dim, particle_count), np.int32),
        jax.ShapeDtypeStruct((particle_count,), np.float32),
        jax.ShapeDtypeStruct((boundary.dim,), np.float32),
        jax.ShapeDtypeStruct((), np.float32),
        jax.ShapeDtypeStruct((5,), np.uint32),
    )
