"""A histogram of the distances between particles, in a time proportional to its counts.

Lengths are in grid units. A particle's *entry* is its grid coordinates, followed by its species if
there are several. A pair's *label* is its index in the flattened histogram.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float32, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, Spheres, compute_grid_separation, compute_separation
from packlab_jax.neighbors.candidates import Candidates
from packlab_jax.neighbors.cell_grid import CellGrid, list_column_offsets
from packlab_jax.neighbors.cell_lists import CandidateBlock, CellList
from packlab_jax.neighbors.gpu.histogram import can_count_in_kernel, count_in_kernel
from packlab_jax.neighbors.presets import (
    CANDIDATE_BLOCK_SIZES,
    HISTOGRAM_BINS,
    HISTOGRAM_RUN_WIDTHS,
)
from packlab_jax.xla.arithmetic import ceil_divide, compute_approximate_sqrt
from packlab_jax.xla.arrays import take_elements
from packlab_jax.xla.gpu.selection import dispatch_kernel
from packlab_jax.xla.scalar_loops import (
    Index,
    get_element,
    read_window,
    run_scalar_loop,
    set_element,
)


def count_distances(
    grid: UInt32[Array, "d n"],
    species: UInt32[Array, " n"],
    metric: Metric,
    cutoff: Float32[Array, ""],
    species_count: int,
    bin_count: int,
    is_cpu_program: bool,
) -> Float32[Array, "species_count species_count bin_count"]:
    """Count the ordered pairs of each two species in equal bins up to `cutoff`, in a periodic box.

    `cutoff` must be at most half of each box length, and every value of `species` must be under
    the number of species.
    """
    label_count = species_count * species_count * bin_count
    entries = [*grid, species] if species_count > 1 else list(grid)
    label_pairs = Partial(
        functools.partial(_label_pairs, species_count, bin_count), metric, bin_count / cutoff
    )
    arguments = (entries, metric, cutoff, label_pairs, label_count)
    spheres = Spheres(grid, cutoff / 2)
    if is_cpu_program:
        counts = _count_in_scalar_loops(*arguments)
    elif can_count_in_kernel(spheres, species, label_count):
        counts = dispatch_kernel(
            lambda: count_in_kernel(spheres, species, metric, label_pairs, label_count),
            lambda: _count_in_arrays(*arguments),
        )
    else:
        counts = _count_in_arrays(*arguments)
    # Each pair has been counted in only one of its two orders.
    counts = counts.reshape(species_count, species_count, bin_count)
    return counts + counts.swapaxes(0, 1)


def _label_pairs(
    species_count: int,
    bin_count: int,
    metric: Metric,
    bins_per_grid_unit: Float32[Array, ""],
    center: Any,
    neighbor: Any,
    is_counted: Bool[Array, "..."],
) -> UInt32[Array, "..."]:
    """The label of each pair of entries, or the number of labels if it is not to be counted."""
    dim = len(metric.axis_scales)
    first_square, *other_squares = (x * x for x in compute_separation(center, neighbor, metric))
    distance_in_bins = compute_approximate_sqrt(sum(other_squares, first_square))
    distance_in_bins *= bins_per_grid_unit
    labels = distance_in_bins.astype(jnp.int32).astype(jnp.uint32)
    if species_count > 1:
        labels += (center[dim] * species_count + neighbor[dim]) * bin_count
    label_count = species_count * species_count * bin_count
    return jnp.where(is_counted & (distance_in_bins < bin_count), labels, label_count)


def _count_in_scalar_loops(
    entries: Sequence[Array], metric: Metric, cutoff: Array, label_pairs: Partial, label_count: int
) -> Float32[Array, " labels"]:
    """The CPU's program. Each particle searches only upward, and one column at a time."""
    dim = len(metric.axis_scales)
    n = len(entries[0])
    width = HISTOGRAM_RUN_WIDTHS[dim]
    bin_count = HISTOGRAM_BINS.count_bins(n)
    cell_grid = CellGrid.from_cutoff(
        metric, Boundary((True,) * dim), cutoff, columns_per_search=3, bin_count=bin_count
    )
    cell_list = CellList.from_bins(*cell_grid.compute_bin_indices(entries[:dim]), bin_count)
    indexed_entries = jnp.stack([*entries, jnp.arange(n, dtype=jnp.uint32)])
    table = cell_list.build_table(indexed_entries, width)
    first_bins, span = _find_upward_runs(cell_grid, entries[:dim])
    runs_per_particle = len(first_bins) // n
    lanes = jnp.arange(width, dtype=jnp.int32)

    def count_block(block: CandidateBlock, counts: Array) -> Array:
        particle = block.particle // runs_per_particle  # the scan takes each run for a particle
        center = get_element(indexed_entries, particle)
        window = read_window(table, block.starts[0], width)
        height_difference = compute_grid_separation(window[dim - 1], center[dim - 1])
        is_in_run = lanes < block.remaining_counts[0]
        # At equal heights, the particle with the lower index counts the pair.
        is_above = height_difference >= (window[-1] <= particle).astype(jnp.int32)
        labels = label_pairs(center, window, is_in_run & is_above)
        # Each lane discards into its own counter, so that no increment waits for the previous one.
        labels = jnp.where(labels == label_count, label_count + lanes.view(jnp.uint32), labels)
        return _increment_counts(counts, labels)

    runs_per_chunk = min(n, 2**32 // n) * runs_per_particle  # so that no uint32 count overflows

    def add_chunk(chunk_index: Index, totals: Array) -> Array:
        first = chunk_index * runs_per_chunk
        zeros = jnp.zeros_like(table, shape=label_count + width)
        end = jnp.minimum(first + runs_per_chunk, len(first_bins))
        counts = cell_list.scan_candidates(
            [first_bins], [span], width, count_block, zeros, first, end
        )
        return totals + counts[:label_count].astype(jnp.float32)

    totals = jnp.zeros_like(table, jnp.float32, shape=label_count)
    return run_scalar_loop(ceil_divide(len(first_bins), runs_per_chunk), add_chunk, totals)


def _find_upward_runs(
    cell_grid: CellGrid, points: Sequence[Array]
) -> tuple[UInt32[Array, " runs"], UInt32[Array, ""]]:
    """The first bins of the runs that extend one cutoff above each point, and their common span.

    The runs of one point, one for each adjacent column, are consecutive.
    """
    cell = [cell_grid.compute_cell_index(points, axis) for axis in range(len(points))]
    span = jnp.minimum(cell_grid.span // 2 + 2, cell_grid.span)
    first_bins = []
    for offset in list_column_offsets(len(points)):
        is_distinct = cell_grid.is_distinct_offset(offset)
        bins = cell_grid.compute_bin_index(cell, offset)
        first_bins.append(cell_grid.mask_bins(is_distinct, bins))
    return jnp.stack(first_bins, axis=1).ravel(), span


def _increment_counts(
    counts: UInt32[Array, " counts"], labels: UInt32[Array, " width"]
) -> UInt32[Array, " counts"]:
    """`counts.at[labels].add(1)`, as a scalar loop."""

    def increment_count(lane: Index, counts: Array) -> Array:
        return set_element(
            counts, get_element(labels, lane), get_element(counts, get_element(labels, lane)) + 1
        )

    return run_scalar_loop(len(labels), increment_count, counts)


def _count_in_arrays(
    entries: Sequence[Array], metric: Metric, cutoff: Array, label_pairs: Partial, label_count: int
) -> Float32[Array, " labels"]:
    """The accelerator's program. The particle of lower rank counts each pair."""
    dim = len(metric.axis_scales)
    grid = jnp.stack(entries[:dim])
    candidates = Candidates.from_grid(grid, metric, Boundary((True,) * dim), cutoff)
    entries = candidates.to_rank_order(entries)
    zeros = jnp.zeros_like(candidates.order, jnp.float32, shape=label_count)

    def count_block(ranks: UInt32[Array, "width n"], totals: Array) -> Array:
        is_later = ranks > lax.broadcasted_iota(jnp.uint32, ranks.shape, 1)
        centers = [row[None] for row in entries]
        labels = label_pairs(centers, take_elements(entries, ranks), is_later)
        counts = jnp.zeros_like(zeros, jnp.uint32).at[labels].add(1, mode="drop")
        return totals + counts.astype(jnp.float32)

    return candidates.fold_candidates(
        entries[:dim],
        cutoff,
        max_displacement=jnp.float32(0),
        width=CANDIDATE_BLOCK_SIZES[dim],
        visit=count_block,
        carry=zeros,
    )
