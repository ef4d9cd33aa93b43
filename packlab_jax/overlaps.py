"""Overlaps of stored configurations, found in float64 with k-d trees."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.fixed_point import wrap_positions
from packlab_jax.core.geometry import compute_contact_distance
from packlab_jax.runtime.memory import check_memory_fits

if TYPE_CHECKING:
    from scipy.spatial import KDTree

# The depth of an overlap is 1 - distance / contact distance. These depths are only rounding:
_CONTACT_TOLERANCE = 1e-12  # that of an exact contact in float64
_CONVERSION_TOLERANCE = 1e-10  # the same, after a change of unit in a box of a million diameters

_MAX_UNCHECKED_PAIRS = 2**20
_BYTES_PER_PAIR = 100


class Overlaps(NamedTuple):
    """The result of `Packing.overlaps`.

    Attributes:
        count: The number of overlaps.
        worst: The largest value of 1 - distance / contact distance, or 0 if there is no overlap.
    """

    count: int  # type: ignore[assignment]
    worst: float


class _PairBatch(NamedTuple):
    """Pairs that may overlap. For a wall or a particle's own image, both indices are the same."""

    first: Int[np.ndarray, " pairs"]
    second: Int[np.ndarray, " pairs"]
    depths: Float[np.ndarray, " pairs"]  # negative where there is a gap


def raise_if_overlapping(
    positions: Float[np.ndarray, "n d"],
    radii: Float[np.ndarray, " n"],
    lengths: Float[np.ndarray, " d"],
    boundary: Boundary,
) -> None:
    """Raise `ValueError` for any overlap beyond float64's rounding. There may be no particles."""
    if len(radii) == 0:
        return
    for batch in _find_close_pairs(positions, radii, lengths, boundary):
        if batch.depths.max(initial=0) <= _CONVERSION_TOLERANCE:
            continue
        deepest = batch.depths.argmax()
        first, second = sorted((batch.first[deepest], batch.second[deepest]))
        if first != second:
            obstacle = f"sphere {second}"
        else:
            obstacle = "its own image" if boundary.is_fully_periodic else "a wall"
        raise ValueError(
            f"Sphere {first} overlaps {obstacle} by {batch.depths[deepest]:.3g} of their contact"
            " distance; move them apart, or check that the sizes are radii and fit the box."
        )


def compute_overlap_depths(
    positions: Float[np.ndarray, "n d"],
    radii: Float[np.ndarray, " n"],
    lengths: Float[np.ndarray, " d"],
    boundary: Boundary,
) -> Float[np.ndarray, " overlaps"]:
    """The depth of each overlap with another particle, a wall or a particle's own image."""
    batches = _find_close_pairs(positions, radii, lengths, boundary)
    depths = np.concatenate([batch.depths for batch in batches])
    return depths[depths > _CONTACT_TOLERANCE]


def find_closest_distance(
    positions: Float[np.ndarray, "n d"], lengths: Float[np.ndarray, " d"], boundary: Boundary
) -> float:
    """The smallest distance between two centers; infinite if there is only one particle."""
    tree = build_tree(positions, lengths, boundary)
    distances, _ = tree.query(
        tree.data, k=[2], workers=-1
    )  # the first neighbor is the point itself
    return float(distances.min())


def build_tree(
    positions: Float[np.ndarray, "n d"], lengths: Float[np.ndarray, " d"], boundary: Boundary
) -> "KDTree":
    """A k-d tree with minimum-image distances, whose `data` are the wrapped `positions`."""
    wrapped_positions = wrap_positions(positions, lengths, boundary)
    # SciPy takes a box size of zero for an axis that is not periodic.
    return scipy.spatial.KDTree(
        wrapped_positions, boxsize=lengths * boundary.periodic, balanced_tree=False
    )


def _find_close_pairs(
    positions: Float[np.ndarray, "n d"],
    radii: Float[np.ndarray, " n"],
    lengths: Float[np.ndarray, " d"],
    boundary: Boundary,
) -> Iterator[_PairBatch]:
    """Batches that include every overlap: first with the boundary, and then between particles."""
    if not boundary.is_open:
        # On a periodic axis, a particle touches its own image when its radius is half the side.
        wall_distances = boundary.compute_wall_distances(positions, lengths)
        clearances = np.where(boundary.periodic, lengths / 2, wall_distances).min(axis=1)
        indices = np.arange(len(radii))
        yield _PairBatch(indices, indices, 1 - clearances / radii)

    positions = wrap_positions(positions, lengths, boundary)
    # One tree for each octave of radius, so that small particles are searched with a small cutoff.
    octaves = np.log2(radii / radii.min()).astype(int)
    groups = [np.flatnonzero(octaves == octave) for octave in np.unique(octaves)]
    trees = [build_tree(positions[group], lengths, boundary) for group in groups]
    group_pairs = itertools.combinations_with_replacement(zip(groups, trees, strict=True), 2)
    for (group, tree), (other_group, other_tree) in group_pairs:
        cutoff = compute_contact_distance(radii[group].max(), radii[other_group].max())
        rows, other_rows = _find_tree_pairs(tree, other_tree, cutoff)
        first = group[rows]
        second = other_group[other_rows]
        separations = boundary.apply_minimum_image(positions[first] - positions[second], lengths)
        contact_distances = compute_contact_distance(radii[first], radii[second])
        yield _PairBatch(first, second, 1 - np.linalg.norm(separations, axis=1) / contact_distances)


def _find_tree_pairs(
    tree: "KDTree", other_tree: "KDTree", cutoff: float
) -> tuple[np.ndarray, np.ndarray]:
    """The index in each tree of every pair within `cutoff`. The two trees may be the same."""
    _check_pairs_fit_memory(tree, other_tree, cutoff)
    if tree is other_tree:
        pairs = tree.query_pairs(cutoff, output_type="ndarray")
        return pairs[:, 0], pairs[:, 1]
    pairs = tree.sparse_distance_matrix(other_tree, cutoff, output_type="ndarray")
    return pairs["i"], pairs["j"]


def _check_pairs_fit_memory(tree: "KDTree", other_tree: "KDTree", cutoff: float) -> None:
    """Estimate the pair count from a sample: radii in the wrong unit make all pairs overlap."""
    if tree.n * other_tree.n <= _MAX_UNCHECKED_PAIRS:
        return
    sample_points = tree.data[np.random.default_rng(0).integers(tree.n, size=256)]
    neighbor_counts = other_tree.query_ball_point(sample_points, cutoff, return_length=True)
    pair_count = int(tree.n * neighbor_counts.mean())
    hint = f"about {pair_count:,} pairs overlap or nearly do, so check the unit of the radii"
    check_memory_fits({hint: _BYTES_PER_PAIR * pair_count})
