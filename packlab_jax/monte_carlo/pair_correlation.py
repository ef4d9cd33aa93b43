"""g(r) of one configuration up to half the shortest box length, in NumPy and float64."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import compute_ball_volume
from packlab_jax.runtime.memory import check_memory_fits
from packlab_jax.theory import ideal_gas
from packlab_jax.xla.arithmetic import ceil_divide

_PAIRS_PER_BLOCK = 2**14  # so that the temporary arrays stay in the CPU cache
# Peak memory per entry of g. The wall correction needs more temporary arrays.
_PERIODIC_BYTES_PER_BIN = 40
_WALLED_BYTES_PER_BIN = 160


class PairCorrelation(NamedTuple):
    """g(r) for each pair of classes, on equal bins that start at r = 0."""

    bin_centers: Float[np.ndarray, " bins"]
    g: Float[np.ndarray, "classes classes bins"]


def compute_pair_correlation(
    positions: Float[np.ndarray, "n d"],
    classes: Int[np.ndarray, " n"],
    lengths: Float[np.ndarray, " d"],
    boundary: Boundary,
    *,
    class_count: int,
    bin_count: int,
    max_pairs: int | None,
    seed: int,
) -> PairCorrelation:
    """Compute g = V × (ordered pairs in a shell) / (all ordered pairs × shell volume).

    It is 1 for a periodic ideal gas at any N, and 0 for classes that have no pairs. There is no
    wall correction. If there are more than `max_pairs` pairs, that many are sampled without
    replacement.
    """
    entry_bytes = _PERIODIC_BYTES_PER_BIN if boundary.is_fully_periodic else _WALLED_BYTES_PER_BIN
    hint = f"use fewer than {class_count:,} classes or {bin_count:,} bins"
    check_memory_fits({hint: entry_bytes * class_count**2 * bin_count})
    if max_pairs is not None and max_pairs < _count_pairs(len(classes)):
        indices = _subsample_particles(classes, max_pairs, seed)
        positions = positions[indices]
        classes = classes[indices]
    total_pairs = _count_pairs(len(classes))
    sampled_pairs = total_pairs if max_pairs is None else min(max_pairs, total_pairs)

    bin_width = lengths.min() / 2 / bin_count
    counts = _compute_distance_histogram(
        positions / bin_width,
        classes,
        lengths / bin_width,
        boundary,
        class_count=class_count,
        bin_count=bin_count,
        pair_count=sampled_pairs,
    )
    ordered_counts = counts + counts.swapaxes(0, 1)

    edges = np.arange(bin_count + 1) * bin_width
    shell_volumes = compute_ball_volume(boundary.dim) * np.diff(edges**boundary.dim)
    shell_fractions = shell_volumes / boundary.compute_volume(lengths)
    ordered_pairs = count_ordered_pairs(classes, class_count) * (sampled_pairs / total_pairs)
    ideal_counts = ordered_pairs[..., None] * shell_fractions
    g = np.zeros(ideal_counts.shape)
    np.divide(ordered_counts, ideal_counts, out=g, where=ideal_counts > 0)
    return PairCorrelation((edges[1:] + edges[:-1]) / 2, g)


def apply_wall_correction(
    correlation: PairCorrelation,
    radii: Float[np.ndarray, " n"],
    classes: Int[np.ndarray, " n"],
    lengths: Float[np.ndarray, " d"],
) -> PairCorrelation:
    """Divide g by that of an ideal gas whose centers each stay one radius from every wall."""
    class_count, _, bin_count = correlation.g.shape
    r_max = 2 * correlation.bin_centers[0] * bin_count
    class_weights = (np.arange(class_count)[:, None] == classes).astype(float)
    ideal_g = ideal_gas.compute_pooled_pair_correlation(
        bin_count, lengths / r_max, radii / r_max, class_weights
    )
    return correlation._replace(g=correlation.g / ideal_g)


def count_ordered_pairs(
    classes: Int[np.ndarray, " n"], class_count: int
) -> Int[np.ndarray, "classes classes"]:
    """Count Nᵢ(Nᵢ - 1) pairs within each class, and NᵢNⱼ between two classes."""
    class_sizes = np.bincount(classes, minlength=class_count)
    return np.outer(class_sizes, class_sizes) - np.diag(class_sizes)


def _count_pairs(particle_count: int) -> int:
    return particle_count * (particle_count - 1) // 2


def _subsample_particles(
    classes: Int[np.ndarray, " n"], pair_count: int, seed: int
) -> Int[np.ndarray, " selected"]:
    """Select, in random order, the indices of enough particles to form `pair_count` pairs.

    All classes share one size limit, so only the common ones are subsampled. A uniform sample
    would leave a rare class with no pairs.
    """
    class_sizes = np.bincount(classes)
    candidate_limits = np.unique(class_sizes[class_sizes > 0])
    totals_by_limit = np.minimum(class_sizes, candidate_limits[:, None]).sum(1)
    required_particles = (2 * pair_count) ** 0.5 + 1
    size_limit = np.ceil(np.interp(required_particles, totals_by_limit, candidate_limits))
    rng = np.random.default_rng(seed)
    shuffled_by_class = np.lexsort((rng.random(len(classes)), classes))
    class_starts = class_sizes.cumsum() - class_sizes
    ranks_in_class = np.arange(len(classes)) - np.repeat(class_starts, class_sizes)
    return rng.permutation(shuffled_by_class[ranks_in_class < max(size_limit, 2)])


def _compute_distance_histogram(
    positions: Float[np.ndarray, "n d"],
    classes: Int[np.ndarray, " n"],
    lengths: Float[np.ndarray, " d"],
    boundary: Boundary,
    *,
    class_count: int,
    bin_count: int,
    pair_count: int,
) -> Int[np.ndarray, "classes classes bins"]:
    """Count the distances of the first `pair_count` pairs. Lengths are in units of the bin width.

    Pairs are ordered by index shift: every (i, i + 1), then every (i, i + 2) and so on, modulo N.
    Each shift is then a contiguous view, so no gather is needed.
    """
    particle_count = len(classes)
    class_stride = bin_count + 1  # the extra bin collects the distances that are out of range
    histogram_size = class_count**2 * class_stride
    first_class_offsets = classes * (class_count * class_stride)
    columns = np.vstack([positions.T, classes * class_stride])
    # shifted[k, s, i] is columns[k, (i + s) % N].
    shifted = sliding_window_view(np.hstack([columns, columns]), particle_count, axis=1)
    *shifted_axes, second_class_offsets = shifted

    counts = np.zeros(histogram_size, int)
    shift_count = ceil_divide(pair_count, particle_count)
    shifts_per_block = ceil_divide(max(_PAIRS_PER_BLOCK, histogram_size), particle_count)
    for start in range(0, shift_count, shifts_per_block):
        shifts = slice(1 + start, 1 + min(start + shifts_per_block, shift_count))
        squares = np.zeros((shifts.stop - shifts.start, particle_count))
        # One axis at a time and in place, to keep the working set small.
        for axis, coordinates in enumerate(shifted_axes):
            separations = coordinates[shifts] - coordinates[0]
            if boundary.periodic[axis]:
                separations -= lengths[axis] * np.rint(separations * (1 / lengths[axis]))
            squares += np.square(separations, out=separations)
        bin_indices = np.minimum(np.sqrt(squares, out=squares), bin_count).astype(int)
        if class_count > 1:
            bin_indices += first_class_offsets + second_class_offsets[shifts].astype(int)
        remaining_pairs = pair_count - start * particle_count
        counts += np.bincount(bin_indices.ravel()[:remaining_pairs], minlength=histogram_size)
    return counts.reshape(class_count, class_count, class_stride)[..., :-1]
