"""The accelerator's neighbor search, which lists the candidates of all particles at once.

Particles are sorted into the bins of a `CellGrid` and processed in that order, so that adjacent
threads read adjacent memory. A particle's *rank* is its index in that order, and its *candidates*
are the particles in the runs of bins around it. They are listed a fixed number at a time until the
longest list ends, so nothing can overflow. Lengths are in grid units.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Shaped, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.fixed_point import GRID_POINT_COUNT
from packlab_jax.core.geometry import Axes, Metric
from packlab_jax.neighbors.cell_grid import ROUNDING_FACTOR, CellGrid, list_column_offsets
from packlab_jax.neighbors.presets import ACCELERATOR_BINS
from packlab_jax.xla.arithmetic import compute_approximate_sqrt, multiply_high
from packlab_jax.xla.arrays import (
    Tree,
    is_true_in_any_chain,
    permute_elements,
    sort_keys,
    take_elements,
)
from packlab_jax.xla.scalar_loops import Carry, Index

# `read(table, index)` is `table[index]`, for an array or, inside a GPU kernel, a ref.
ReadElements = Callable[[Any, UInt32[Array, "..."]], UInt32[Array, "..."]]


class CandidateRanges(NamedTuple):
    """The runs of `Candidates.ranks` around each center, with candidates numbered in order."""

    ends: list[UInt32[Array, "..."]]  # the number of candidates up to the end of each run
    shifts: list[UInt32[Array, "..."]]  # from a candidate's number to its slot, in each run

    def get_slot(self, number: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
        """The index in `Candidates.ranks` of the candidate with this `number`."""
        shift = self.shifts[0]
        for end, next_shift in zip(self.ends, self.shifts[1:], strict=False):
            shift = jnp.where(number < end, shift, next_shift)
        return number + shift


class FoldState(NamedTuple):
    """The state of a loop over candidates."""

    number: Index  # of the next candidate
    carry: Any


class Candidates(NamedTuple):
    """The particles of one configuration, sorted by bin."""

    cell_grid: CellGrid
    box_lengths: Float32[Array, " d"]
    order: UInt32[Array, " n"]  # the particle of each rank
    starts: UInt32[Array, " bins"]  # the first rank in each bin
    ranks: UInt32[Array, " 2*n"]  # those of each column twice in a row, so that no run wraps

    @classmethod
    def from_grid(
        cls,
        grid: UInt32[Array, "d n"],
        metric: Metric,
        boundary: Boundary,
        cutoff: Float32[Array, ""],
        is_listed: Bool[Array, " n"] | None = None,
    ) -> "Candidates":
        """Sort particles for searches up to `cutoff`.

        Where `is_listed` is false, a particle ranks after all others and is never a candidate.
        """
        dim, n = grid.shape
        bin_count = ACCELERATOR_BINS.count_bins(n)
        cell_grid = CellGrid.from_cutoff(
            metric, boundary, cutoff, columns_per_search=3, bin_count=bin_count
        )
        rank = lax.iota(jnp.uint32, n)
        cell = [cell_grid.compute_cell_index(grid, axis) for axis in range(dim)]
        bins = cell_grid.compute_bin_index(cell)
        if is_listed is not None:
            bins = cell_grid.mask_bins(is_listed, bins)
        bins, order = sort_keys(bins, bin_count)
        zeros = jnp.zeros_like(bins, shape=bin_count)
        starts = lax.cumsum(zeros.at[bins + 1].add(1, mode="drop"))

        # A column with ranks [a, b) has slots [2a, 2b), so rank r is at slots r + a and r + b.
        first_bins = bins - take_elements(cell_grid.compute_cell_index(grid, dim - 1), order)
        end_bins = first_bins + cell_grid.shape[-1]
        column_bounds = take_elements(starts, jnp.stack([first_bins, end_bins]))
        if is_listed is not None:
            unlisted_bounds = jnp.stack([starts[-1:], jnp.full(1, n, jnp.uint32)])
            column_bounds = jnp.where(rank[None] < starts[-1], column_bounds, unlisted_bounds)
        ranks = permute_elements(jnp.tile(rank, 2), (rank[None] + column_bounds).ravel())
        return cls(cell_grid, metric.compute_box_lengths(boundary), order, starts, ranks)

    def to_rank_order(self, values: Tree) -> Tree:
        """Reorder each one-dimensional leaf of `values` from particle order to rank order."""
        return take_elements(values, self.order)

    def to_particle_order(self, values: Shaped[Array, "*rows n"]) -> Shaped[Array, "*rows n"]:
        """Reorder the last axis of `values` from rank order to particle order."""
        return permute_elements(values, self.order)

    def fold_candidates(
        self,
        centers: Axes,
        cutoffs: Float32[Array, "..."],
        max_displacement: Float32[Array, ""],
        width: int,
        visit: Callable[[UInt32[Array, "width n"], Carry], Carry],
        carry: Carry,
        should_stop: Callable[[Carry], Bool[Array, ""]] | None = None,
        first_rank: Index | int = 0,
    ) -> Carry:
        """Fold `visit` over the ranks of all particles that may be within `cutoffs` of `centers`.

        Args:
            centers: One point for each of the consecutive ranks from `first_rank` on.
            cutoffs: One distance for all centers, or one for each.
            max_displacement: How far a particle may have moved on each axis since it was sorted.
                This plus `cutoffs` must not exceed the cutoff of `from_grid`.
            width: The number of ranks for each center in one call of `visit`.
            visit: Takes the ranks and the carry. A short list is padded with the center's own rank.
            carry: The initial value of the fold.
            should_stop: Given the carry, whether the fold may end early.
            first_rank: The rank of the first center.
        """
        ranges = self.find_ranges(centers, cutoffs, max_displacement, take_elements)
        ranges = lax.optimization_barrier(ranges)
        counts = ranges.ends[-1]
        shape = (width, len(counts))
        max_count = jnp.minimum(counts.max(), len(self.order))  # an invalid state gives any count

        def process_block(state: FoldState) -> FoldState:
            numbers = lax.broadcasted_iota(jnp.uint32, shape, 0)
            center_indices = lax.broadcasted_iota(jnp.uint32, shape, 1)
            numbers += state.number
            slots = jax.tree.map(lambda row: row[None], ranges).get_slot(numbers)
            is_candidate = numbers < counts[None]
            ranks = take_elements(self.ranks, slots)
            ranks = jnp.where(is_candidate, ranks, center_indices + first_rank)
            return FoldState(state.number + width, visit(ranks, state.carry))

        def should_continue(state: FoldState) -> Array:
            is_unfinished = state.number < max_count
            if should_stop is not None:
                is_unfinished &= ~should_stop(state.carry)
            return is_true_in_any_chain(is_unfinished)

        return lax.while_loop(should_continue, process_block, FoldState(jnp.uint32(0), carry)).carry

    def find_ranges(
        self,
        centers: Axes,
        cutoffs: Float32[Array, "..."],
        max_displacement: Float32[Array, ""],
        read: ReadElements,
    ) -> CandidateRanges:
        """The candidates that `fold_candidates` lists. In a GPU kernel there is one center."""
        runs = self._find_runs(centers, cutoffs, max_displacement, read)
        first_slots, lengths = zip(*runs, strict=True)
        ends = list(itertools.accumulate(lengths))
        first_numbers = [0, *ends[:-1]]
        shifts = [slot - number for slot, number in zip(first_slots, first_numbers, strict=True)]
        return CandidateRanges(ends, shifts)

    def _find_runs(
        self, centers: Axes, cutoffs: Array, max_displacement: Array, read: ReadElements
    ) -> Iterator[tuple[Array, Array]]:
        """For each nearby column, the first slot and length of the run that the cutoff reaches."""
        cell_grid = self.cell_grid
        last_axis = len(centers) - 1
        cutoffs = ROUNDING_FACTOR * cutoffs
        cutoffs += 4 * functools.reduce(jnp.maximum, self.box_lengths) / GRID_POINT_COUNT
        max_displacement = ROUNDING_FACTOR * max_displacement
        column = [cell_grid.compute_cell_index(centers, axis) for axis in range(last_axis)]
        squared_gaps = [
            self._compute_squared_gaps(centers, max_displacement, axis) for axis in range(last_axis)
        ]
        height = cell_grid.get_coordinate(centers, last_axis)
        bins_per_column = cell_grid.shape[last_axis]

        for offset in list_column_offsets(len(centers)):
            # The sphere of the cutoff intersects this column in a chord.
            offset_gaps = (gaps[step] for gaps, step in zip(squared_gaps, offset, strict=True))
            squared_half_chord = cutoffs**2 - sum(offset_gaps)
            half_length = compute_approximate_sqrt(squared_half_chord) + max_displacement
            half_length = self._to_height_fraction(half_length)
            low = height - half_length
            high = height + half_length

            first_bin = cell_grid.compute_bin_index([*column, jnp.zeros_like(height)], offset)
            bin_offsets = (
                0,
                multiply_high(low, bins_per_column),
                multiply_high(high, bins_per_column) + 1,
                bins_per_column,
            )
            column_start, start, end, column_end = (
                read(self.starts, first_bin + bin_offset) for bin_offset in bin_offsets
            )
            # A run that wraps ends in the column's second copy, at the latest where it started.
            end = jnp.where(high < low, jnp.minimum(end, start) + column_end - column_start, end)
            length = end - start
            first_slot = column_start + start
            is_reached = cell_grid.is_distinct_offset(offset) & (squared_half_chord > 0)
            yield first_slot, jnp.where(is_reached, length, 0)

    def _compute_squared_gaps(
        self, centers: Axes, max_displacement: Array, axis: int
    ) -> dict[int, Any]:
        """By column offset, the least squared distance along `axis` to that column's particles."""
        cell_offset = self.cell_grid.compute_cell_offset(centers, axis)
        scale = self.box_lengths[axis] / GRID_POINT_COUNT
        scale /= self.cell_grid.shape[axis].astype(jnp.float32)

        def compute_squared_gap(fraction_to_edge: Array) -> Array:
            gap = fraction_to_edge.astype(jnp.float32) * scale - max_displacement
            return jnp.maximum(gap, 0) ** 2

        return {0: 0, 1: compute_squared_gap(~cell_offset), -1: compute_squared_gap(cell_offset)}

    def _to_height_fraction(self, length: Array) -> Array:
        """`length` as a fraction of the last box length, rounded up and kept below one half."""
        fraction = length * (GRID_POINT_COUNT / self.box_lengths[len(self.box_lengths) - 1])
        fraction = jnp.fmin(fraction, GRID_POINT_COUNT / 2)  # also replaces NaN
        return jnp.minimum(fraction.astype(jnp.uint32) + 1, 2**31 - 1)
