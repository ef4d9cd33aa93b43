"""Sums over the periodic images of a pair, for boxes narrower than twice the cutoff.

Lengths are in grid units. A particle's *entry* is a sequence of uint32 rows: its grid coordinates,
then the bits of its radius and of any further float32 values that it carries.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import (
    Metric,
    compute_contact_distance,
    compute_image_shift,
    compute_separation,
    compute_squared_norm,
)
from packlab_jax.xla.scalar_loops import Carry

# `term(separation, contact_distance, *carried)` gives the values to sum. `separation` points from
# the neighbor to the center, and `carried` are the neighbor's values.
PairTerm = Callable[..., Sequence[Float32[Array, "..."]]]
# `term(center_entry, neighbor_entry)` gives those values for one image.
ImageTerm = Callable[[Any, Any], Sequence[Float32[Array, "..."]]]


class Images(NamedTuple):
    """The images of a neighbor that may be within a cutoff."""

    counts: list[Int32[Array, ""]]  # on each axis: 1 for the nearest image, or 3
    box_lengths: list[Float32[Array, ""]]

    @classmethod
    def from_cutoff(
        cls, box_lengths: Float32[Array, " d"], boundary: Boundary, cutoff: Float32[Array, ""]
    ) -> "Images":
        """`cutoff` must be under 1.5 times each periodic box length."""
        counts = [
            jnp.where(is_periodic & (length < 2 * cutoff), jnp.int32(3), 1)
            for is_periodic, length in zip(boundary.periodic, box_lengths, strict=True)
        ]
        return cls(counts, list(box_lengths))

    def list_shifts(self) -> tuple[Float32[Array, "d shifts"], UInt32[Array, ""]]:
        """The shifts from the nearest image, starting with zero, and the number in use."""
        image_indices = jnp.arange(3 ** len(self.counts), dtype=jnp.int32)
        shifts = compute_image_shift(image_indices, self.counts, self.box_lengths)
        return jnp.stack(shifts), functools.reduce(jnp.multiply, self.counts).view(jnp.uint32)

    def add_terms(
        self, sums: Carry, sum_image: Callable[[ImageTerm], Carry], term: PairTerm, metric: Metric
    ) -> Carry:
        """Add to `sums`, for each image, `sum_image` of `term` evaluated at that image."""
        dim = len(self.box_lengths)

        def add_image(image_index: Int32[Array, ""], sums: Carry) -> Carry:
            shift = compute_image_shift(image_index, self.counts, self.box_lengths)

            def compute_term(center: Any, neighbor: Any) -> Sequence[Array]:
                nearest = compute_separation(center, neighbor, metric)
                separation = [a + b for a, b in zip(nearest, shift, strict=True)]
                radius, *carried = (
                    neighbor[row].view(jnp.float32) for row in range(dim, len(neighbor))
                )
                contact_distance = compute_contact_distance(radius, center[dim].view(jnp.float32))
                return term(separation, contact_distance, *carried)

            return jax.tree.map(operator.add, sums, sum_image(compute_term))

        image_count = functools.reduce(jnp.multiply, self.counts)
        return lax.fori_loop(jnp.int32(0), image_count, add_image, sums)


def compute_overlap_indicator(separation: Sequence[Array], contact_distance: Array) -> list[Array]:
    """The `PairTerm` that is 1 for an overlapping pair, and otherwise 0."""
    is_overlap = compute_squared_norm(separation) < contact_distance * contact_distance
    return [is_overlap.astype(jnp.float32)]
