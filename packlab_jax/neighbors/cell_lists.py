"""The CPU's neighbor table, which has no capacity to overflow.

A *table* has one *slot* for each particle and each ghost, sorted by the bins of a `CellGrid` with
no gaps. A run of bins is therefore a contiguous range of slots, which vector instructions read a
fixed number at a time. A crowded region only makes runs longer.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32, UInt32

from packlab_jax.xla.scalar_loops import (
    Carry,
    Index,
    add_data_dependency,
    get_element,
    materialize_tree,
    run_scalar_loop,
    set_element,
)

ABSENT_RADIUS_BITS = np.float32(np.nan).view(np.uint32)  # a NaN radius overlaps nothing


class CandidateBlock(NamedTuple):
    """One read of each run around a particle."""

    particle: Index
    starts: Sequence[Index]  # the first slot to read, in each run
    remaining_counts: Sequence[Int32[Array, ""]]  # slots from there to the run's end; may be < 0
    is_last: UInt32[Array, ""]  # 1 if this read reaches the end of every run, and otherwise 0


class _ScanState(NamedTuple):
    particle: Index
    run_offset: Index  # the slots of each run that have been read
    carry: Any


class CellList(NamedTuple):
    """The slots of the bins and of the particles in a table."""

    starts: UInt32[Array, " bins"]  # the first slot of each bin
    slots: UInt32[Array, " n"]
    ghost_slots: UInt32[Array, " n"]  # the particle's own slot if it has no ghost

    @classmethod
    def from_bins(
        cls, bins: UInt32[Array, " n"], ghost_bins: UInt32[Array, " n"], bin_count: int
    ) -> "CellList":
        """A counting sort in scalar loops, which a CPU runs far faster than a sort or a scatter."""
        bins, ghost_bins = materialize_tree((bins, ghost_bins))
        zeros = jnp.zeros_like(bins, shape=bin_count)

        def count_particle(i: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            # Each update reads what the previous one wrote, so that XLA updates in place.
            counts, ranks = carry
            counts = set_element(
                counts, get_element(bins, i), get_element(counts, get_element(bins, i)) + 1
            )
            ranks = set_element(ranks, i, get_element(counts, get_element(bins, i)))
            counts = set_element(counts, get_element(ghost_bins, i), get_element(ranks, i))
            return counts, ranks

        # A particle's rank is its position within its bin, counted from 1.
        counts, ranks = run_scalar_loop(len(bins), count_particle, (zeros, jnp.zeros_like(bins)))

        def accumulate_count(bin_index: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            starts, total = carry
            return set_element(starts, bin_index, total), total + get_element(counts, bin_index)

        starts, _ = run_scalar_loop(bin_count, accumulate_count, (zeros, zeros[0]))

        def compute_slots(bins: Array) -> Array:
            bin_starts = starts.at[bins].get(mode="promise_in_bounds", wrap_negative_indices=False)
            return bin_starts + ranks - 1

        return cls(starts, compute_slots(bins), compute_slots(ghost_bins))

    @property
    def opaque_zero(self) -> UInt32[Array, ""]:
        """A zero that neither XLA nor LLVM can deduce: the top bit of the number of slots."""
        return self.starts[-1] >> 31

    def store_entry(
        self,
        table: UInt32[Array, "rows slots"],
        particle: Index,
        entry: UInt32[Array, " some_rows"],
        first_row: int = 0,
    ) -> UInt32[Array, "rows slots"]:
        """Write `entry` to the slots of `particle` and of its ghost, from `first_row` on."""
        for slots in self.slots, self.ghost_slots:
            table = set_element(table, get_element(slots, particle), entry, first_row)
        return table

    def build_table(
        self, entries: UInt32[Array, "rows n"], width: int, fill_value: np.uint32 | None = None
    ) -> UInt32[Array, "rows slots"]:
        """Sort the columns of `entries` into a table, padded for a read of `width` slots.

        Unused slots hold `fill_value` or, by default, the last particle. A sweep may read those
        unmasked, because that particle does not move until the last move, which ignores it.
        """
        row_count, n = entries.shape
        table = jnp.full_like(self.slots, fill_value or 0, shape=(row_count, 2 * n + width))
        if fill_value is None:
            table = table | entries[:, -1:]

        def store_particle(particle: Index, table: Array) -> Array:
            return self.store_entry(table, particle, get_element(entries, particle))

        return run_scalar_loop(n, store_particle, table)

    def scan_candidates(
        self,
        first_bins: Sequence[UInt32[Array, " n"]],
        spans: Sequence[UInt32[Array, "*n"]],
        width: int,
        visit: Callable[[CandidateBlock, Carry], Carry],
        carry: Carry,
        first: Index | int = 0,
        end: Index | None = None,
        strides: UInt32[Array, " n"] | None = None,
        should_stop: Callable[[Index, Carry], Bool[Array, ""]] | None = None,
    ) -> Carry:
        """Fold `visit` over the runs of each particle in order, `width` slots of each at a time.

        This is one flat loop, which JAX 0.10 runs faster than two nested ones.

        Args:
            first_bins: For each run of a particle, the first bin.
            spans: For each run, the number of bins: one for all particles, or one for each.
            width: The number of slots that `visit` reads from each run.
            visit: Called at least once for each particle, and until its longest run ends.
            carry: The initial value of the fold.
            first: The first particle.
            end: The particle before which the scan ends; by default, N.
            strides: The distance from each particle to the next one to visit; by default, 1.
            should_stop: Given the particle and the carry, whether to end after this block.
        """
        end_particle = len(first_bins[0]) if end is None else end

        def process_block(state: _ScanState) -> _ScanState:
            _, counts = self._locate_runs(first_bins, spans, state.particle, state.run_offset)
            max_count = functools.reduce(jnp.maximum, counts)
            is_last = lax.optimization_barrier((max_count <= width).astype(jnp.uint32))
            step = is_last
            if strides is not None:
                step = lax.optimization_barrier(is_last * get_element(strides, state.particle))
            # The runs are located again, so that the reads of `visit` depend on those above.
            particle = add_data_dependency(step, state.particle)
            starts, counts = self._locate_runs(first_bins, spans, particle, state.run_offset)
            carry = visit(CandidateBlock(particle, starts, counts, is_last), state.carry)
            next_particle = particle + step
            if should_stop is not None:
                next_particle = jnp.where(should_stop(particle, carry), end_particle, next_particle)
            return _ScanState(next_particle, (state.run_offset + width) * (1 - is_last), carry)

        zero = jnp.zeros_like(self.slots[0])
        initial = _ScanState(zero + first, zero, carry)
        final = lax.while_loop(lambda state: state.particle < end_particle, process_block, initial)
        return final.carry

    def _locate_runs(
        self, first_bins: Sequence[Array], spans: Sequence[Array], particle: Index, offset: Index
    ) -> tuple[list[Index], list[Int32[Array, ""]]]:
        """For each run of `particle`, its slot at `offset`, and the number of slots from there."""
        bins = [get_element(run_bins, particle) for run_bins in first_bins]
        starts = [get_element(self.starts, first_bin) + offset for first_bin in bins]
        ends = []
        for first_bin, span in zip(bins, spans, strict=True):
            end_bin = first_bin + (get_element(span, particle) if span.ndim else span)
            ends.append(get_element(self.starts, end_bin))
        counts = [(end - start).view(jnp.int32) for start, end in zip(starts, ends, strict=True)]
        return starts, counts
