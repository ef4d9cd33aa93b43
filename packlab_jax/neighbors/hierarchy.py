"""A cell grid for each size level, and the runs that a query reads from one.

The bins of all levels are numbered consecutively, so one `CellList` sorts every particle, once.
A *block* is one run from each of 2^(d-1) adjacent columns. A query of typical reach needs one block
in each level, and a larger query needs as many as cover it. Lengths are in grid units.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Axes, Metric
from packlab_jax.neighbors import presets
from packlab_jax.neighbors.cell_grid import CellGrid, CellRange, to_length_fractions
from packlab_jax.neighbors.cell_lists import CellList
from packlab_jax.neighbors.size_levels import NO_LEVEL, SizeLevels, select_by_level
from packlab_jax.xla.scalar_loops import (
    Carry,
    Index,
    add_data_dependency,
    get_element,
    materialize_tree,
)


class Block(NamedTuple):
    """The slots of a block, for one query or for each of several."""

    starts: Sequence[UInt32[Array, "*queries"]]  # the first slot of each run
    length: UInt32[Array, "*queries"]  # of the longest run


class Hierarchy(NamedTuple):
    """The cell grids of all levels.

    The `cutoff_fractions` of each grid are those of the largest extent in its level. A hierarchy
    is *uniform* if it has one level and all queries have one reach, which its cutoff includes.
    """

    parameters: UInt32[Array, "rows levels"]  # of each `CellGrid`, as `_pack_grid` lists them
    level_count: Index | None  # None if uniform
    boundary: Boundary
    bin_count: int

    @classmethod
    def from_cutoff(
        cls, metric: Metric, boundary: Boundary, cutoff: Float32[Array, ""], particle_count: int
    ) -> "Hierarchy":
        """A uniform hierarchy, in which every query finds the centers within `cutoff`."""
        bin_count = presets.LEVEL_BINS.count_bins(particle_count)
        grid = CellGrid.from_cutoff(metric, boundary, cutoff, 2, bin_count)
        return cls(_pack_grid(grid)[:, None], None, boundary, bin_count)

    @classmethod
    def from_levels(
        cls,
        metric: Metric,
        boundary: Boundary,
        levels: SizeLevels,
        max_bins_per_column: UInt32[Array, " levels"] | None = None,
    ) -> "Hierarchy":
        """Size the columns of each level so that a query of typical reach needs one block."""
        budget = presets.LEVEL_BINS
        bin_counts = budget.minimum + budget.count_further_bins(levels.particle_counts)
        first_bins = jnp.stack(
            [bin_counts[:k].sum(dtype=jnp.uint32) for k in range(len(bin_counts))]
        )
        # Ghosts are cheap, so runs may be longer than a typical query needs.
        max_run_reach = presets.RUN_REACH_RATIO * levels.typical_reach

        def make_grid(
            extent: Array, bin_count: Array, first_bin: Array, max_bins: Array | None
        ) -> Array:
            cutoff = levels.typical_reach + extent
            grid = CellGrid.from_cutoff(
                metric, boundary, cutoff, 2, bin_count, max_run_reach + extent, max_bins
            )
            fractions = jnp.stack(to_length_fractions(extent, metric, boundary))
            return _pack_grid(grid._replace(cutoff_fractions=fractions, first_bin=first_bin))

        parameters = jax.vmap(make_grid, out_axes=1)(
            levels.max_extents, bin_counts, first_bins, max_bins_per_column
        )
        bin_count = budget.count_bins(len(levels.particle_levels), len(bin_counts))
        return cls(lax.optimization_barrier(parameters), levels.level_count, boundary, bin_count)

    def get_grid(self, level: Index) -> CellGrid:
        """The grid of one level."""
        return self._unpack_grid(get_element(self.parameters, level))

    def get_particle_grids(self, particle_levels: UInt32[Array, " n"] | None) -> CellGrid:
        """A grid whose parameters are arrays, with an element for each particle's level."""
        return self._unpack_grid([select_by_level(row, particle_levels) for row in self.parameters])

    def get_cell_counts(self, axis: int) -> UInt32[Array, " levels"]:
        """The number of cells of each level on `axis`."""
        return self.parameters[axis]

    def sort_particles(self, points: Axes, particle_levels: UInt32[Array, " n"] | None) -> CellList:
        """List each particle in the bin of its own level that holds its point."""
        grid = self.get_particle_grids(particle_levels)
        is_listed = particle_levels is None or particle_levels != NO_LEVEL
        bins, ghost_bins = (grid.mask_bins(is_listed, b) for b in grid.compute_bin_indices(points))
        return CellList.from_bins(bins, ghost_bins, self.bin_count)

    def fold_levels(self, visit: Callable[[Index, Carry], Carry], carry: Carry) -> Carry:
        """Fold `visit` over the index of each level that is in use."""
        if self.level_count is None:
            return visit(jnp.uint32(0), carry)
        return lax.fori_loop(jnp.uint32(0), self.level_count, visit, carry)

    def _unpack_grid(self, rows: Axes) -> CellGrid:
        dim = self.boundary.dim
        *by_axis, span, first_bin = rows
        shape = by_axis[:dim]
        return CellGrid(shape, span, by_axis[dim:], self.boundary, self.bin_count, first_bin)


def _pack_grid(grid: CellGrid) -> UInt32[Array, " rows"]:
    return jnp.stack([*grid.shape, *grid.cutoff_fractions, grid.span, jnp.uint32(grid.first_bin)])


def locate_block(grid: CellGrid, cells: CellRange, read_start: Callable[[Array], Array]) -> Block:
    """The first block of `cells`. `read_start` gives the first slot of a bin.

    On an axis where `cells` has one column, the block reads it twice.
    """
    first_bins = materialize_tree(grid.list_block_bins(cells))
    span = materialize_tree(jnp.minimum(cells.further[-1] + 1, grid.span))
    slots: list[Array] = []
    for bins in [*first_bins, *(first_bin + span for first_bin in first_bins)]:
        if slots:  # no two reads may be independent
            bins = add_data_dependency(slots[-1].ravel()[0], bins)
        slots.append(materialize_tree(read_start(bins)))
    starts = slots[: len(first_bins)]
    ends = slots[len(first_bins) :]
    lengths = (end - start for start, end in zip(starts, ends, strict=True))
    return Block(starts, functools.reduce(jnp.maximum, lengths))


def exceeds_one_block(grid: CellGrid, cells: CellRange) -> Bool[Array, "*queries"]:
    """Whether `cells` reach beyond their first block."""
    strides = _get_block_shape(grid)
    is_exceeded = (further >= size for further, size in zip(cells.further, strides, strict=True))
    return functools.reduce(jnp.logical_or, is_exceeded)


class _BlockCursor(NamedTuple):
    offsets: list[Index]  # in cells, from the first of the range
    is_past_end: Bool[Array, ""]


def fold_blocks(
    grid: CellGrid,
    cells: CellRange,
    cell_list: CellList,
    visit: Callable[[Block, Carry], Carry],
    carry: Carry,
    skips_first: bool = False,
) -> Carry:
    """Fold `visit` over the blocks that cover the `cells` of one query."""
    read_start = functools.partial(get_element, cell_list.starts)
    cells = materialize_tree(cells)

    def advance_cursor(cursor: _BlockCursor) -> _BlockCursor:
        offsets = []
        has_wrapped = jnp.bool(True)
        for offset, size, further in zip(
            cursor.offsets, _get_block_shape(grid), cells.further, strict=True
        ):
            offset = jnp.where(has_wrapped, offset + size, offset)
            has_wrapped = offset > further
            offsets.append(jnp.where(has_wrapped, 0, offset))
        return _BlockCursor(offsets, has_wrapped)

    def visit_block(state: tuple[_BlockCursor, Carry]) -> tuple[_BlockCursor, Carry]:
        cursor, carry = state
        block = locate_block(grid, grid.skip_cells(cells, cursor.offsets), read_start)
        block = materialize_tree(block)
        return advance_cursor(cursor), visit(block, carry)

    zero = jnp.zeros_like(cells.first[0])
    cursor = _BlockCursor([zero] * len(cells.first), zero > 0)
    if skips_first:
        cursor = advance_cursor(cursor)
    _, carry = lax.while_loop(lambda state: ~state[0].is_past_end, visit_block, (cursor, carry))
    return carry


def fold_windows(
    block: Block, width: int, visit: Callable[[list[Index], Carry], Carry], carry: Carry
) -> Carry:
    """Fold `visit` over the first slots of *windows*: `width` slots of each run at a time.

    A window may extend past its run, over other particles or the padding of the table.
    """

    def visit_windows(state: tuple[Index, Carry]) -> tuple[Index, Carry]:
        offset, carry = state
        return offset + width, visit([start + offset for start in block.starts], carry)

    initial = (jnp.zeros_like(block.length), carry)
    _, carry = lax.while_loop(lambda state: state[0] < block.length, visit_windows, initial)
    return carry


def _get_block_shape(grid: CellGrid) -> list[Array | int]:
    """The number of cells of a block on each axis."""
    return [*[2] * (grid.boundary.dim - 1), grid.span]
