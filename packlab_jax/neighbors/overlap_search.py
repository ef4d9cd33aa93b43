"""The CPU's loop over trial spheres, each tested for overlap with a table that the loop updates.

Sweeps, swaps and RSA differ only in what they store in the table after each trial. A trial costs
about the same for any distribution of sizes, or in proportion to its volume if it is large.
Lengths are in grid units.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, Spheres, compute_contact_distance, is_overlapping
from packlab_jax.neighbors import presets
from packlab_jax.neighbors.cell_grid import CellGrid, CellRange, to_length_fractions
from packlab_jax.neighbors.cell_lists import CellList
from packlab_jax.neighbors.hierarchy import (
    Block,
    Hierarchy,
    exceeds_one_block,
    fold_blocks,
    fold_windows,
    locate_block,
)
from packlab_jax.neighbors.size_levels import group_by_size
from packlab_jax.xla.arithmetic import ceil_divide, find_min_max
from packlab_jax.xla.scalar_loops import (
    Carry,
    Index,
    get_element,
    materialize_tree,
    read_window,
    read_windows_sequentially,
    run_scalar_loop,
)

# `test(table, radius, tag)` is 1 if a sphere at the trial's center overlaps no entry of the table,
# and otherwise 0. Its radius is the trial's, unless one is given. With a `tag`, it ignores the
# entries that have it in the last row.
FreeTest = Callable[[UInt32[Array, "rows slots"], Float32[Array, ""] | None, Index | None], Index]


class _TileBlocks(NamedTuple):
    """The first block in each level, for each trial of a tile."""

    rows: UInt32[Array, "rows columns"]  # the starts and the length; the levels are side by side
    needs_more_blocks: UInt32[Array, " tile"]  # 1 or 0


class OverlapSearch(NamedTuple):
    """The cells of some listed particles, and the trials to test against them.

    The caller builds the table from `cell_list`. Its rows are the coordinates, the bits of the
    radius unless all radii are equal, and optionally a tag.
    """

    hierarchy: Hierarchy
    cell_list: CellList
    trials: Spheres  # each radius is the largest with which that trial is tested
    metric: Metric
    width: int  # of a window

    @classmethod
    def from_extents(
        cls,
        listed: Spheres,
        trials: Spheres,
        metric: Metric,
        boundary: Boundary,
        has_equal_radii: bool = False,
        width: int | None = None,
    ) -> "OverlapSearch":
        """Sort the particles. Whatever is stored for one must lie within its `listed` sphere."""
        if has_equal_radii:
            _, max_extent = find_min_max(listed.radii)
            cutoff = max_extent + trials.radii[0]
            hierarchy = Hierarchy.from_cutoff(metric, boundary, cutoff, len(listed.radii))
            particle_levels = None
        else:
            levels = group_by_size(listed.radii, trials.radii, metric.compute_box_lengths(boundary))
            hierarchy = Hierarchy.from_levels(metric, boundary, levels)
            particle_levels = levels.particle_levels
        if width is None:
            uniform_width = presets.UNIFORM_WINDOW_WIDTHS[boundary.dim]
            width = uniform_width if has_equal_radii else presets.WINDOW_WIDTH
        cell_list = hierarchy.sort_particles(listed.grid, particle_levels)
        return cls(hierarchy, cell_list, trials, metric, width)

    @property
    def _is_uniform(self) -> bool:
        return self.hierarchy.level_count is None

    def fold_trials(
        self,
        visit: Callable[[Index, FreeTest, Carry], Carry],
        carry: Carry,
        is_needed: Bool[Array, " trials"] | None = None,
    ) -> Carry:
        """Fold `visit` over the trials in order. It gets a trial's index and its `FreeTest`.

        Where `is_needed` is false, the test reads nothing and gives 1.
        """
        trial_count = len(self.trials.radii)
        tile_count = ceil_divide(trial_count, presets.TRIAL_TILE_SIZE)
        tile_size = ceil_divide(trial_count, tile_count)
        trial_arrays = [self.trials.grid, self.trials.radii.view(jnp.uint32)]
        if is_needed is not None:
            trial_arrays.append(is_needed.astype(jnp.uint32))

        def visit_tile(tile_index: Index, carry: Carry) -> Carry:
            start = jnp.minimum(tile_index * tile_size, trial_count - tile_size)
            reads = [(array, start, tile_size) for array in trial_arrays]
            grid, radius_bits, *flags = read_windows_sequentially(reads)
            tile = Spheres(grid, radius_bits.view(jnp.float32))
            mask = flags[0] > 0 if flags else None
            blocks = self._locate_first_blocks(tile, mask)

            def visit_trial(offset: Index, carry: Carry) -> Carry:
                test = functools.partial(self._test_trial, tile, blocks, offset)
                return visit(start + offset, test, carry)

            # The last tile starts early, among trials that the one before has visited.
            first_offset = tile_index * tile_size - start
            return lax.fori_loop(first_offset, jnp.uint32(tile_size), visit_trial, carry)

        return run_scalar_loop(tile_count, visit_tile, carry)

    def _find_cells(self, grid: CellGrid, trials: Spheres) -> CellRange:
        if self._is_uniform:
            return grid.find_cells(trials.grid)
        reaches = to_length_fractions(trials.radii, self.metric, grid.boundary)
        return grid.find_cells(trials.grid, reaches)

    def _locate_first_blocks(self, tile: Spheres, is_needed: Array | None) -> _TileBlocks:
        """Vector instructions do this several times faster than the loop over trials could."""
        dim, tile_size = tile.grid.shape

        def read_starts(bins: Array) -> Array:
            elements = self.cell_list.starts.at[lax.optimization_barrier(bins)]
            return elements.get(mode="promise_in_bounds", wrap_negative_indices=False)

        def locate_level(level: Index, blocks: _TileBlocks) -> _TileBlocks:
            grid = self.hierarchy.get_grid(level)
            cells = self._find_cells(grid, tile)
            if self._is_uniform:  # two columns always suffice, and are seldom too many
                cells = cells._replace(further=[*[jnp.uint32(1)] * (dim - 1), cells.further[-1]])
            cells = materialize_tree(cells)
            block = locate_block(grid, cells, read_starts)
            needs_more_blocks = exceeds_one_block(grid, cells)
            if is_needed is not None:
                block = block._replace(length=jnp.where(is_needed, block.length, 0))
                needs_more_blocks &= is_needed
            rows = blocks.rows
            for index, row in enumerate([*block.starts, block.length]):
                corner = (np.uint32(index), level * tile_size)
                rows = lax.dynamic_update_slice(rows, row[None], corner)
            return _TileBlocks(
                rows, blocks.needs_more_blocks | needs_more_blocks.astype(jnp.uint32)
            )

        shape = (2 ** (dim - 1) + 1, self.hierarchy.parameters.shape[1] * tile_size)
        empty = _TileBlocks(jnp.zeros_like(tile.grid, shape=shape), jnp.zeros_like(tile.grid[0]))
        return self.hierarchy.fold_levels(locate_level, empty)

    def _test_trial(
        self,
        tile: Spheres,
        blocks: _TileBlocks,
        offset: Index,
        table: UInt32[Array, "rows slots"],
        given_radius: Float32[Array, ""] | None,
        tag: Index | None,
    ) -> Index:
        """The `FreeTest` of the trial at `offset` in `tile`."""
        dim, tile_size = tile.grid.shape
        center = get_element(tile.grid, offset)
        radius = get_element(tile.radii, offset) if given_radius is None else given_radius
        opaque_zero = self.cell_list.opaque_zero.view(jnp.float32)

        def find_overlaps(first_slot: Index) -> Array:
            others = read_window(table, first_slot, self.width)
            other_radii = radius if self._is_uniform else others[dim].view(jnp.float32)
            contact = compute_contact_distance(other_radii, radius)
            # In this order, one instruction loads and subtracts.
            overlaps = is_overlapping(center, others, contact, self.metric, opaque_zero)
            return overlaps if tag is None else overlaps & (others[-1] != tag)

        def test_windows(first_slots: list[Index], is_free: Index) -> Index:
            overlaps = functools.reduce(jnp.logical_or, map(find_overlaps, first_slots))
            return is_free & (~overlaps.any()).astype(jnp.uint32)

        def test_block(block: Block, is_free: Index) -> Index:
            return fold_windows(block, self.width, test_windows, is_free)

        def test_first_block(level: Index, is_free: Index) -> Index:
            *starts, length = get_element(blocks.rows, level * tile_size + offset)
            return test_block(Block(starts, length), is_free)

        def test_further_blocks(level: Index, is_free: Index) -> Index:
            grid = self.hierarchy.get_grid(level)
            cells = self._find_cells(grid, Spheres(center, get_element(tile.radii, offset)))
            return fold_blocks(grid, cells, self.cell_list, test_block, is_free, skips_first=True)

        is_free = self.hierarchy.fold_levels(test_first_block, jnp.ones_like(center[0]))
        if self._is_uniform:
            return is_free
        # A branch, or XLA would hoist the search for further blocks out of its empty loop.
        return lax.cond(
            (get_element(blocks.needs_more_blocks, offset) & is_free) > 0,
            functools.partial(self.hierarchy.fold_levels, test_further_blocks),
            lambda is_free: is_free,
            is_free,
        )
