"""Confirmation of a format's default radius by contact distances, for files that store no sizes."""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Integer

from packlab_jax.core.boundary import Boundary
from packlab_jax.io.boxes import Geometry
from packlab_jax.io.frame import Frame
from packlab_jax.overlaps import build_tree

# The distances, in diameters, that count as contact. float32 can round a contact to below 1.
_MIN_CONTACT_DISTANCE = 1 - 1e-4
_MAX_CONTACT_DISTANCE = 1.005
_MAX_TYPES = 16
_MAX_QUOTED_PAIRS = 10

_DistancesByTypePair = dict[tuple[int, int], float]


def confirm_default_radius(
    frames: Sequence[Frame], geometry: Geometry, unsized_indices: Sequence[int]
) -> float:
    """Return the default radius of the frames at `unsized_indices`, which have no radii.

    Raise unless the format has a default, and every pair of types is in contact at that radius in
    at least one of those frames.
    """
    for index in unsized_indices:
        radius = frames[index].default_radius
        if radius is None:
            message = frames[index].missing_radii_message
            raise ValueError(f"{message}; give them with radius= (--radius)")
    assert radius is not None
    diameter = 2 * radius
    closest: _DistancesByTypePair = {}
    for index in unsized_indices:
        types = frames[index].labels
        assert types is not None
        distances = _compute_closest_distances(
            geometry.positions[index], types, geometry.lengths[index], geometry.boundary
        )
        for pair, distance in distances.items():
            closest[pair] = min(distance, closest.get(pair, np.inf))
        if any(distance < _MIN_CONTACT_DISTANCE * diameter for distance in closest.values()):
            break
        # Contacts between unlike types alone determine only the sum of their radii.
        has_like_pair = any(first == second for first, second in closest)
        if has_like_pair and max(closest.values()) <= _MAX_CONTACT_DISTANCE * diameter:
            return radius
    raise ValueError(
        "the file has no sizes, and its distances do not confirm the default diameter of"
        f" {diameter:g}{_format_distances(closest)}; give one radius for each type with radius="
        " (--radius)"
    )


def _compute_closest_distances(
    positions: Float[np.ndarray, "n d"],
    types: Integer[np.ndarray, " n"],
    lengths: Float[np.ndarray, " d"],
    boundary: Boundary,
) -> _DistancesByTypePair:
    """Return the smallest center distance for each pair of types that has two particles."""
    used_types = np.unique(types).tolist()
    if len(used_types) > _MAX_TYPES:
        return {}
    trees = {each: build_tree(positions[types == each], lengths, boundary) for each in used_types}
    closest = {}
    for first, second in itertools.combinations_with_replacement(used_types, 2):
        neighbor_rank = 2 if first == second else 1  # a particle is its own nearest neighbor
        if trees[first].n >= neighbor_rank:
            distances, _ = trees[first].query(trees[second].data, [neighbor_rank], workers=-1)
            closest[first, second] = float(distances.min())
    return closest


def _format_distances(closest: _DistancesByTypePair) -> str:
    descriptions = [
        f"{distance:.5g} between types {first} and {second}"
        for (first, second), distance in closest.items()
    ]
    return f" (the closest are {', '.join(descriptions[:_MAX_QUOTED_PAIRS])})" if closest else ""
