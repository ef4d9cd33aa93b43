"""The kernel behind g(r): each block counts its pairs in shared memory, with integer atomics."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float32, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, Spheres, compute_contact_distance, is_overlapping
from packlab_jax.neighbors.gpu.search import (
    Neighbors,
    Particles,
    Search,
    is_in_shared_memory,
    load_entry,
)
from packlab_jax.neighbors.gpu.self_test_data import count_overlaps_directly, make_crowded_system
from packlab_jax.xla.gpu.selection import can_use_kernels
from packlab_jax.xla.gpu.threads import Ref, ThreadIndex, run_if, store_element

_MAX_BINS = 8192  # 32 KB of shared memory; with more, atomics on global memory seldom collide


def can_count_in_kernel(spheres: Spheres, species: UInt32[Array, " n"], bin_count: int) -> bool:
    """Whether the histogram fits shared memory, and the kernel is verified on every GPU."""
    particles = Particles([spheres], species)
    in_shared_memory = is_in_shared_memory(particles, _get_scratch_type(bin_count))
    return bin_count <= _MAX_BINS and can_use_kernels(check_histogram, in_shared_memory)


def count_in_kernel(
    spheres: Spheres,
    species: UInt32[Array, " n"],
    metric: Metric,
    label_pair: Partial,
    bin_count: int,
) -> Float32[Array, " bins"]:
    """A histogram of `label_pair(entry, other_entry, is_counted)` over the pairs of a periodic box.

    An entry is the grid coordinates and the species. The label must be at least `bin_count`
    unless `is_counted` is true and the two `spheres` overlap.
    """
    boundary = Boundary((True,) * len(spheres.grid))
    particles = Particles([spheres], species)
    scratch = _get_scratch_type(bin_count)
    search = Search.from_particles(particles, metric, boundary, scratch=scratch)
    zeros = jnp.zeros_like(spheres.grid, shape=(search.block_count, bin_count))
    return search.run_kernel(count_pair_labels, label_pair, zeros).sum(0, dtype=jnp.float32)


def count_pair_labels(neighbors: Neighbors, label_pair: Any, counts_ref: Ref, counts: Ref) -> None:
    """The kernel body. It counts in the scratch `counts`, and copies that to its output row."""
    threads = neighbors.threads
    bin_count = counts.shape[0]

    def count_particle(slot: ThreadIndex) -> None:
        sphere, entry = load_entry(neighbors, slot)

        def count_candidate(other: ThreadIndex, carry: None) -> None:
            _, other_entry = load_entry(neighbors, other)
            label = label_pair(entry, other_entry, other < slot)
            run_if(
                label < bin_count, lambda: threads.increment_count(counts, label.astype(jnp.int32))
            )

        neighbors.fold_candidates(sphere, count_candidate, None)

    block_counts = counts_ref.at[threads.block_index]
    threads.run_parallel(bin_count, lambda index: store_element(counts, index, jnp.uint32(0)))
    neighbors.run_parallel(count_particle)
    threads.run_parallel(bin_count, lambda index: store_element(block_counts, index, counts[index]))


def _get_scratch_type(bin_count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((bin_count,), jnp.uint32)


def check_histogram() -> bool:
    """The self-test: whether the kernel counts as many overlaps as a test of all pairs does."""
    spheres, metric, _ = make_crowded_system()

    def label_overlap(metric: Metric, entry: Any, other: Any, is_counted: Array) -> Array:
        """Label 0 for an overlap, and otherwise 1. The species holds the bits of the radius."""
        contact = compute_contact_distance(entry[-1].view(jnp.float32), other[-1].view(jnp.float32))
        return (~(is_counted & is_overlapping(entry, other, contact, metric))).astype(jnp.uint32)

    def is_correct(spheres: Spheres, metric: Metric) -> Array:
        radius_bits = spheres.radii.view(jnp.uint32)
        [count] = count_in_kernel(spheres, radius_bits, metric, Partial(label_overlap, metric), 1)
        return 2 * count == count_overlaps_directly(spheres, metric).sum()

    return bool(np.all(jax.jit(jax.vmap(is_correct, (0, None)))(spheres, metric)))
