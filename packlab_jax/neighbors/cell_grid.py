"""The division of a box into columns and bins, and the index of the bin that holds a point.

The box is divided into *columns* parallel to its last axis, and each column into thin *bins*. All
that a column holds near a point is then one *run* of consecutive bins. The first bins of each
column are repeated at its end as *ghosts*, so that no run wraps around the box.

An axis with walls is divided as if it were periodic; separations still keep its two ends apart.
Lengths are in grid units. A *fraction* is a uint32 in units of 2⁻³².
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.fixed_point import GRID_POINT_COUNT
from packlab_jax.core.geometry import Axes, Metric
from packlab_jax.xla.arithmetic import multiply_high

ROUNDING_FACTOR = 1.001  # enlarges a length by more than all its float32 rounding errors

# Just under half of the box, so that the two ends of a range cannot coincide.
MAX_FRACTION = np.uint32(2**31 - 1)

_MIN_BINS_PER_CUBE = 5  # in a length of a column equal to its width, ghosts included


class CellRange(NamedTuple):
    """On each axis, consecutive cells that may wrap around the box, for each of some points."""

    first: list[UInt32[Array, "*points"]]
    further: list[UInt32[Array, "..."]]  # the number of cells after the first


class CellGrid(NamedTuple):
    """The columns and bins of one box. Only `bin_count` is static, so a new box compiles nothing.

    A *cell* is an interval along one axis: the width of a column or, on the last axis, a bin.
    """

    shape: Axes  # the number of cells on each axis, without ghosts
    span: UInt32[Array, "..."]  # the number of bins in a run, and of ghost bins in a column
    cutoff_fractions: Axes  # the cutoff, as a fraction of each box length
    boundary: Boundary
    bin_count: Any  # allocated; the last bin is never part of a column
    first_bin: UInt32[Array, "..."] | int = 0  # if other grids share the table

    @classmethod
    def from_cutoff(
        cls,
        metric: Metric,
        boundary: Boundary,
        cutoff: Float32[Array, ""],
        columns_per_search: int,
        bin_count: int | UInt32[Array, ""],
        run_cutoff: Float32[Array, ""] | None = None,
        max_bins_per_column: UInt32[Array, ""] | None = None,
    ) -> "CellGrid":
        """Divide the box so that `columns_per_search` columns per axis cover a point ± `cutoff`.

        A run covers a point ± `run_cutoff`, which by default is `cutoff`.
        """
        box_lengths = metric.compute_box_lengths(boundary)
        cutoff = _pad_cutoff(cutoff, metric)
        column_width = jnp.maximum(
            2 * cutoff / (columns_per_search - 1),
            _compute_min_cube_width(box_lengths, bin_count // _MIN_BINS_PER_CUBE),
        )
        column_counts = (box_lengths / column_width).astype(jnp.uint32)
        # A search reads two columns even if they are narrower, since they are then the whole axis.
        # A search of three would read one twice, so fewer than three are merged.
        min_count = 2 if columns_per_search == 2 else 1
        column_counts = jnp.where(column_counts < columns_per_search, min_count, column_counts)

        column_budget = jnp.uint32(bin_count - 1)
        for axis in range(boundary.dim - 1):
            column_budget //= column_counts[axis]
        # A column of b bins has up to b × run_fraction + 2 ghosts. One more bin covers rounding.
        run_cutoff = cutoff if run_cutoff is None else _pad_cutoff(run_cutoff, metric)
        run_fraction = jnp.minimum(2 * run_cutoff / box_lengths[-1], 1)
        max_bins = (column_budget.astype(jnp.float32) - 3) / (1 + run_fraction)
        bins_per_column = jnp.clip(max_bins.astype(jnp.uint32), None, max_bins_per_column)
        bins_per_column = jnp.maximum(bins_per_column, 1)
        bins_per_run = run_fraction * bins_per_column.astype(jnp.float32)
        span = jnp.minimum(bins_per_run.astype(jnp.uint32) + 2, bins_per_column)

        is_last_axis = np.arange(boundary.dim) == boundary.dim - 1
        shape = jnp.where(is_last_axis, bins_per_column, column_counts)
        diameter_fractions = jnp.minimum(2 * cutoff / box_lengths, 1)
        cutoff_fractions = (diameter_fractions * (GRID_POINT_COUNT / 2)).astype(jnp.uint32)
        return cls(shape, span, cutoff_fractions, boundary, bin_count)

    def get_coordinate(self, points: Axes, axis: int) -> UInt32[Array, "*points"]:
        """Each point's coordinate, as a fraction of the box length."""
        return to_box_fraction(points, self.boundary, axis)

    def compute_cell_offset(self, points: Axes, axis: int) -> UInt32[Array, "*points"]:
        """Each point's distance from the lower edge of its cell, as a fraction of the cell."""
        return self.get_coordinate(points, axis) * self.shape[axis]

    def compute_cell_index(
        self, points: Axes, axis: int, subtract_cutoff: bool = False
    ) -> UInt32[Array, "*points"]:
        """The cell that holds each point or, if `subtract_cutoff`, the lowest within its cutoff."""
        coordinate = self.get_coordinate(points, axis)
        if subtract_cutoff:
            coordinate = coordinate - self.cutoff_fractions[axis]
        return multiply_high(coordinate, self.shape[axis])

    def find_cells(self, points: Axes, reach_fractions: Axes | None = None) -> CellRange:
        """The cells within the cutoff of each point, plus its reach from `to_length_fractions`."""
        cells = CellRange([], [])
        for axis, cell_count in enumerate(self.shape):
            fraction = self.cutoff_fractions[axis]
            if reach_fractions is not None:
                fraction = fraction + reach_fractions[axis]
            fraction = jnp.minimum(fraction, MAX_FRACTION)
            coordinate = self.get_coordinate(points, axis)
            low = coordinate - fraction
            high = coordinate + fraction
            first = multiply_high(low, cell_count)
            last = multiply_high(high, cell_count) + jnp.where(high < low, cell_count, 0)
            cells.first.append(first)
            cells.further.append(jnp.minimum(last - first, cell_count - 1))
        return cells

    def skip_cells(self, cells: CellRange, counts: Axes) -> CellRange:
        """`cells` without the first `counts` on each axis."""
        axes = range(self.boundary.dim)
        first = [self._wrap_cell(cells.first[axis] + counts[axis], axis) for axis in axes]
        return CellRange(first, [cells.further[axis] - counts[axis] for axis in axes])

    def list_block_bins(self, cells: CellRange) -> list[UInt32[Array, "*points"]]:
        """The first bin of `cells` in each column that is its first or second on every axis."""
        column_pairs = [
            (first, self._wrap_cell(first + jnp.minimum(cells.further[axis], 1), axis))
            for axis, first in enumerate(cells.first[:-1])
        ]
        columns = itertools.product(*column_pairs)
        return [self.compute_bin_index([*column, cells.first[-1]]) for column in columns]

    def _wrap_cell(self, index: UInt32[Array, "*points"], axis: int) -> UInt32[Array, "*points"]:
        """`index` modulo the number of cells, if it is below twice that."""
        return jnp.minimum(index, index - self.shape[axis])

    def compute_bin_index(
        self, cell: Sequence[UInt32[Array, "*points"]], offset: Sequence[int] = ()
    ) -> UInt32[Array, "*points"]:
        """The flat index of the bin that is `offset` columns (each -1, 0 or 1) from `cell`."""
        column = jnp.zeros_like(cell[0])
        for axis, (index, step) in enumerate(itertools.zip_longest(cell[:-1], offset, fillvalue=0)):
            last = self.shape[axis] - 1
            if step > 0:
                shifted = index + 1
                index = jnp.where(index == last, 0, shifted)
            elif step < 0:
                shifted = index - 1
                index = jnp.where(index == 0, last, shifted)
            column = column * self.shape[axis] + index
        return column * (self.shape[-1] + self.span) + cell[-1] + self.first_bin

    def compute_bin_indices(self, points: Axes) -> tuple[UInt32[Array, " n"], UInt32[Array, " n"]]:
        """The bin of each point, and that of its ghost, which is the same if it has none."""
        cell = [self.compute_cell_index(points, axis) for axis in range(self.boundary.dim)]
        bins = self.compute_bin_index(cell)
        ghost_bins = jnp.where(cell[-1] < self.span, bins + self.shape[-1], bins)
        return bins, ghost_bins

    def mask_bins(
        self, mask: Bool[Array, "..."] | bool, bins: UInt32[Array, " n"]
    ) -> UInt32[Array, " n"]:
        """`bins` where `mask` is true, and otherwise the last bin.

        No run includes the last bin, and a run that starts there is empty.
        """
        return jnp.where(mask, bins, self.bin_count - 1)

    def is_distinct_offset(self, offset: Sequence[int]) -> Bool[Array, ""]:
        """False if `offset` steps along an axis with one column, and so repeats another offset."""
        is_divided = (self.shape[axis] > 1 for axis, step in enumerate(offset) if step)
        return functools.reduce(jnp.logical_and, is_divided, jnp.bool(True))


def to_box_fraction(points: Axes, boundary: Boundary, axis: int) -> UInt32[Array, "*points"]:
    """A grid coordinate as a fraction of the box length L. With walls, the grid spans 2L."""
    return points[axis] if boundary.periodic[axis] else points[axis] << 1


def to_length_fractions(
    lengths: Float32[Array, "*points"], metric: Metric, boundary: Boundary
) -> list[UInt32[Array, "*points"]]:
    """`lengths` as fractions of each box length: rounded up, and limited to about a half."""
    scales = GRID_POINT_COUNT / metric.compute_box_lengths(boundary)
    padded = _pad_cutoff(lengths, metric)
    # The conversion saturates, and is one instruction if its result is signed.
    return [(padded * scale).astype(jnp.int32).view(jnp.uint32) for scale in scales]


def list_column_offsets(dim: int) -> list[tuple[int, ...]]:
    """The offsets from a column to itself and all adjacent ones. The middle entry is zero."""
    return list(itertools.product((-1, 0, 1), repeat=dim - 1))


def _pad_cutoff(cutoff: Float32[Array, "*points"], metric: Metric) -> Float32[Array, "*points"]:
    """`cutoff`, enlarged by more than the rounding errors of float32 and of the grid."""
    return ROUNDING_FACTOR * cutoff + 4 * metric.axis_scales.max()


def _compute_min_cube_width(
    box_lengths: Float32[Array, " d"], max_cube_count: int | UInt32[Array, ""]
) -> Float32[Array, ""]:
    """The width at which at most `max_cube_count` cubes fill the box.

    An axis that is shorter than a cube still holds one, so the limit must hold for every subset of
    the axes.
    """
    dim = len(box_lengths)
    log_lengths = jnp.log(box_lengths)
    log_cube_count = jnp.log(jnp.float32(max_cube_count))
    log_width = jnp.float32(0)
    for axis_count in range(1, dim + 1):
        for axes in itertools.combinations(range(dim), axis_count):
            log_cube_volume = sum(log_lengths[k] for k in axes) - log_cube_count
            log_width = jnp.maximum(log_width, log_cube_volume / axis_count)
    return ROUNDING_FACTOR * jnp.exp(log_width)
