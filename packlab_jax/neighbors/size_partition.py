"""Separating large from small particles, so that the small can have cells of their own size."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32

from packlab_jax.core.boundary import Boundary
from packlab_jax.xla.arithmetic import find_min_max
from packlab_jax.xla.scalar_loops import get_element

# The thresholds to try, as fractions of the largest extent. Each is just above a round ratio.
_THRESHOLD_RATIOS = (2.0 ** (-np.arange(1, 11) / 2) * 1.02).astype(np.float32)

# A model of the cost for each particle, in reads of a table.
_READS_PER_NEIGHBOR = 0.6
_PARTITION_OVERHEAD_READS = 2.5


def select_large_particles(
    extents: Float32[Array, " n"], box_lengths: Float32[Array, " d"], boundary: Boundary
) -> Bool[Array, " n"]:
    """The partition that needs the fewest reads; all false if a single table is best.

    Two particles interact within the sum of their `extents`. Every partition finds the same pairs.
    """
    n = len(extents)
    _, max_extent = find_min_max(extents)

    def estimate_reads(extent: Array) -> Array:
        fractions = [2 * extent / length for length in box_lengths]
        neighbor_count = n * math.prod(jnp.minimum(fraction, 0.5) for fraction in fractions)
        image_count = math.prod(
            jnp.where(fractions[axis] > 0.5, jnp.float32(3), 1) for axis in boundary.periodic_axes
        )
        return image_count * jnp.maximum(_READS_PER_NEIGHBOR * neighbor_count, 1)

    thresholds = max_extent * _THRESHOLD_RATIOS
    large_counts = (extents[None] > thresholds[:, None]).sum(1, dtype=jnp.int32)
    large_fractions = large_counts.astype(jnp.float32) / n
    # Large particles read all others from wide cells, all particles read the large, and the large
    # read each other.
    mixed_reads = 2 * estimate_reads((thresholds + max_extent) / 2)
    reads = large_fractions * (mixed_reads + large_fractions * estimate_reads(max_extent))
    reads += estimate_reads(thresholds) + _PARTITION_OVERHEAD_READS
    best_index = lax.argmin(reads, 0, jnp.uint32)
    is_worthwhile = get_element(reads, best_index) < estimate_reads(max_extent)
    return is_worthwhile & (extents > get_element(thresholds, best_index))


def find_masked_max(lengths: Float32[Array, " n"], mask: Bool[Array, " n"]) -> Float32[Array, ""]:
    """The maximum of `lengths` where `mask` is true, or 0 if it is true nowhere."""
    _, maximum = find_min_max(jnp.where(mask, lengths, 0))
    return maximum
