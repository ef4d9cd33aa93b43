"""One pass of a pair sum over one neighbor table, in scalar loops or in whole arrays.

A pass builds its table once. Its `sum_image` then sums a term over the neighbors of each center,
for one periodic image. Lengths are in grid units.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric
from packlab_jax.neighbors.candidates import Candidates
from packlab_jax.neighbors.cell_grid import CellGrid, list_column_offsets
from packlab_jax.neighbors.cell_lists import CandidateBlock, CellList
from packlab_jax.neighbors.images import ImageTerm
from packlab_jax.neighbors.presets import CANDIDATE_BLOCK_SIZES, PAIR_SUM_BINS, PAIR_SUM_RUN_WIDTH
from packlab_jax.xla.arithmetic import ceil_divide
from packlab_jax.xla.arrays import take_elements
from packlab_jax.xla.scalar_loops import (
    Index,
    get_element,
    read_window,
    read_windows_sequentially,
    run_scalar_loop,
    set_element,
)

_MAX_FUSED_VALUES = 2  # with up to this many sums, XLA fuses the reads of the table into them


class PairSearch(NamedTuple):
    """The particles and options of a pass. `sum_over_neighbors` describes the options."""

    entries: UInt32[Array, "rows n"]  # the grid, then the bits of the radii and carried values
    extents: Float32[Array, " n"]
    metric: Metric
    boundary: Boundary
    cutoff: Float32[Array, ""]
    value_count: int
    counts_pairs_once: bool
    should_stop_at_first: bool


class SizeGroups(NamedTuple):
    """Restricts a pass to the listed particles around the centers.

    The two groups are either equal or complementary.
    """

    is_listed: Bool[Array, " n"]
    is_center: Bool[Array, " n"]
    max_listed_extent: Float32[Array, ""]


class _RunningSums(NamedTuple):
    current: Float32[Array, " values"]  # of the earlier blocks of the current center
    by_particle: Float32[Array, "n values"]


class ScalarPass(NamedTuple):
    """The CPU's pass: a loop over centers, which reads one run from each adjacent column."""

    search: PairSearch
    cell_list: CellList
    entries: UInt32[Array, "rows n"]  # those of `search`, with the particle index as a last row
    table: UInt32[Array, "rows slots"]
    first_bins: list[UInt32[Array, " n"]]  # of each run
    spans: list[UInt32[Array, ""]]
    weights: list[float]
    lanes: Int32[Array, " width"]  # the index of each slot within a read
    strides: UInt32[Array, " n"] | None  # from each particle to the next center

    @classmethod
    def from_search(cls, search: PairSearch, groups: SizeGroups | None) -> "ScalarPass":
        """Without `groups`, every particle is both listed and a center."""
        is_listed = True if groups is None else groups.is_listed
        is_center = True if groups is None else groups.is_center
        dim = search.boundary.dim
        n = len(search.extents)
        grid = search.entries[:dim]
        bin_count = PAIR_SUM_BINS.count_bins(n)
        cell_grid = CellGrid.from_cutoff(
            search.metric, search.boundary, search.cutoff, columns_per_search=3, bin_count=bin_count
        )
        bins, ghost_bins = cell_grid.compute_bin_indices(grid)
        bins = cell_grid.mask_bins(is_listed, bins)
        ghost_bins = cell_grid.mask_bins(is_listed, ghost_bins)
        cell_list = CellList.from_bins(bins, ghost_bins, bin_count)
        entries = jnp.vstack([search.entries, jnp.arange(n, dtype=jnp.uint32)])
        table = cell_list.build_table(entries, PAIR_SUM_RUN_WIDTH)

        offsets = list_column_offsets(dim)
        weights = [1.0] * len(offsets)
        if search.counts_pairs_once:
            # Keep one of each two opposite columns. A pair within a column is still found twice.
            offsets = offsets[len(offsets) // 2 :]
            weights = [1.0 if any(offset) else 0.5 for offset in offsets]
        first_cell = [
            cell_grid.compute_cell_index(grid, axis, subtract_cutoff=axis == dim - 1)
            for axis in range(dim)
        ]
        first_bins = [
            cell_grid.mask_bins(is_center, cell_grid.compute_bin_index(first_cell, offset))
            for offset in offsets
        ]
        spans = [
            jnp.where(cell_grid.is_distinct_offset(offset), cell_grid.span, 0) for offset in offsets
        ]
        lanes = jnp.arange(PAIR_SUM_RUN_WIDTH, dtype=jnp.int32)
        strides = None if groups is None else _compute_strides(groups.is_center)
        return cls(search, cell_list, entries, table, first_bins, spans, weights, lanes, strides)

    def sum_image(self, term: ImageTerm) -> Float32[Array, "n values"]:
        """For each center, the sum of `term` over its candidates."""

        def add_block(block: CandidateBlock, sums: _RunningSums) -> _RunningSums:
            lane_sums = self._sum_runs(block, term)
            current = sums.current + jnp.stack([lane_sum.sum() for lane_sum in lane_sums])
            current = lax.optimization_barrier(current)
            start_indices = (block.particle, np.uint32(0))
            by_particle = lax.dynamic_update_slice(sums.by_particle, current[None], start_indices)
            return _RunningSums(current * (1 - block.is_last).astype(jnp.float32), by_particle)

        def has_nonzero_sum(particle: Index, sums: _RunningSums) -> Array:
            return sums.by_particle[particle].any()

        shape = (len(self.search.extents), self.search.value_count)
        zeros = jnp.zeros_like(self.table, jnp.float32, shape=shape)
        sums = self.cell_list.scan_candidates(
            self.first_bins,
            self.spans,
            PAIR_SUM_RUN_WIDTH,
            add_block,
            _RunningSums(zeros[0], zeros),
            strides=self.strides,
            should_stop=has_nonzero_sum if self.search.should_stop_at_first else None,
        )
        return sums.by_particle

    def _sum_runs(self, block: CandidateBlock, term: ImageTerm) -> list[Array]:
        """For each value of `term`, its sum over the runs of `block`, lane by lane."""
        reads = [(self.table, start, PAIR_SUM_RUN_WIDTH) for start in block.starts]
        is_joined = self.search.value_count > _MAX_FUSED_VALUES
        if is_joined:
            center, *windows = read_windows_sequentially(
                [(self.entries, block.particle, 1), *reads]
            )
        else:
            center = get_element(self.entries, block.particle)
            windows = [read_window(*read) for read in reads]
        masks = [
            (self.lanes < count) & (window[-1] != block.particle)
            for window, count in zip(windows, block.remaining_counts, strict=True)
        ]
        values_by_run: Iterable[Sequence[Array]]
        if is_joined:
            # One loop over copies of all windows shares the work between values, and is less code.
            rows = zip(*(window[:-1] for window in windows), strict=True)
            joined = lax.optimization_barrier([jnp.hstack(row) for row in rows])
            values = lax.optimization_barrier(list(term(center, joined)))
            values_by_run = zip(*(jnp.split(value, len(windows)) for value in values), strict=True)
        else:
            values_by_run = (term(center, window[:-1]) for window in windows)
        lane_sums = [jnp.float32(0)] * self.search.value_count
        for run_values, mask, weight in zip(values_by_run, masks, self.weights, strict=True):
            for k, value in enumerate(run_values):
                lane_sums[k] += jnp.where(mask, weight * value, 0)
        return lane_sums


def _compute_strides(mask: Bool[Array, " n"]) -> UInt32[Array, " n"]:
    """The distance from each index to the next at which `mask` is true, or else to the end."""
    n = len(mask)
    is_skipped = (~mask).astype(jnp.uint32)

    def set_previous_stride(step: Index, strides: Array) -> Array:
        i = n - 1 - step
        return set_element(strides, i - 1, 1 + get_element(is_skipped, i) * get_element(strides, i))

    return run_scalar_loop(n - 1, set_previous_stride, jnp.ones_like(is_skipped))


class ArrayPass(NamedTuple):
    """The accelerator's pass, over the candidates of many centers at once.

    A CPU may run it too. That gives it `groups`, and it then takes one tile of centers at a time.
    """

    search: PairSearch
    groups: SizeGroups | None
    tile_size: int
    candidates: Candidates
    entries: list[UInt32[Array, " n"]]  # in rank order
    cutoffs: Float32[Array, " n"]  # in rank order; 0 for a particle that is not a center

    @classmethod
    def from_search(
        cls, search: PairSearch, groups: SizeGroups | None, tile_size: int
    ) -> "ArrayPass":
        """Without `groups`, every particle is both listed and a center."""
        is_listed = None if groups is None else groups.is_listed
        max_extent = search.cutoff / 2 if groups is None else groups.max_listed_extent
        grid = search.entries[: search.boundary.dim]
        candidates = Candidates.from_grid(
            grid, search.metric, search.boundary, search.cutoff, is_listed
        )
        cutoffs = search.extents + max_extent
        if groups is not None:
            cutoffs = jnp.where(groups.is_center, cutoffs, 0)
        entries, cutoffs = candidates.to_rank_order((list(search.entries), cutoffs))
        return cls(search, groups, tile_size, candidates, entries, cutoffs)

    def sum_image(self, term: ImageTerm) -> Float32[Array, "n values"]:
        """For each center, the sum of `term` over its candidates."""
        if self.groups is None:
            sums = self._sum_tile(term, jnp.uint32(0), len(self.cutoffs))
        else:
            sums = self._sum_tiles(term, self.groups.is_center)
        if self.search.counts_pairs_once:
            sums = sums / 2
        return self.candidates.to_particle_order(sums).T

    def _sum_tiles(self, term: ImageTerm, is_center: Array) -> Float32[Array, "values n"]:
        """`_sum_tile` for each tile that contains a center."""
        n = len(self.cutoffs)
        size = self.tile_size

        def store_tile(tile_index: Int32[Array, ""], sums: Array) -> Array:
            # The last tile overlaps the one before it, so that it has the full size.
            first_rank = jnp.minimum(tile_index * size, n - size).astype(jnp.uint32)
            tile_sums = self._sum_tile(term, first_rank, size)
            return lax.dynamic_update_slice(sums, tile_sums, (np.uint32(0), first_rank))

        # The centers have consecutive ranks, since they are either the listed or all the others.
        first_rank = lax.argmax(self.candidates.to_rank_order(is_center), 0, jnp.int32)
        end_rank = first_rank + is_center.sum(dtype=jnp.int32)
        zeros = jnp.zeros_like(self.cutoffs, shape=(self.search.value_count, n))
        return lax.fori_loop(first_rank // size, ceil_divide(end_rank, size), store_tile, zeros)

    def _sum_tile(
        self, term: ImageTerm, first_rank: Index, size: int
    ) -> Float32[Array, "values size"]:
        """The sums for `size` consecutive ranks, from `first_rank` on."""
        dim = self.search.boundary.dim
        centers = [read_window(row, first_rank, size) for row in self.entries]
        cutoffs = read_window(self.cutoffs, first_rank, size)

        def add_block(ranks: UInt32[Array, "width size"], sums: list[Array]) -> list[Array]:
            values = term([row[None] for row in centers], take_elements(self.entries, ranks))
            is_neighbor = ranks != first_rank + lax.broadcasted_iota(jnp.uint32, ranks.shape, 1)
            if self.groups is not None:
                is_neighbor &= cutoffs[None] > 0
            return [
                total + jnp.where(is_neighbor, value, 0).sum(0)
                for total, value in zip(sums, values, strict=True)
            ]

        def has_nonzero_sum(sums: list[Array]) -> Array:
            return jnp.stack(sums).any()

        zeros = [jnp.zeros_like(cutoffs)] * self.search.value_count
        sums = self.candidates.fold_candidates(
            centers[:dim],
            cutoffs,
            max_displacement=jnp.float32(0),
            width=CANDIDATE_BLOCK_SIZES[dim],
            visit=add_block,
            carry=zeros,
            should_stop=has_nonzero_sum if self.search.should_stop_at_first else None,
            first_rank=first_rank,
        )
        return jnp.stack(sums)
