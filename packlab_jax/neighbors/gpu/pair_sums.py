"""The kernel behind `sum_over_neighbors`: one thread sums over one particle's candidates."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float32, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, Spheres
from packlab_jax.neighbors.gpu.search import (
    Neighbors,
    Particles,
    Search,
    is_in_shared_memory,
    load_entry,
)
from packlab_jax.neighbors.gpu.self_test_data import count_overlaps_directly, make_crowded_system
from packlab_jax.neighbors.images import Images, ImageTerm, PairTerm, compute_overlap_indicator
from packlab_jax.xla.gpu.selection import can_use_kernels
from packlab_jax.xla.gpu.threads import Ref, ThreadIndex, store_element


class _SumInputs(NamedTuple):
    metric: Metric
    images: Images
    term: PairTerm
    should_stop_at_first: bool


def can_sum_in_kernel(spheres: Spheres, carried: UInt32[Array, "rows n"]) -> bool:
    """Whether the kernel, in the memory that these particles need, is verified on every GPU."""
    return can_use_kernels(check_pair_sums, is_in_shared_memory(Particles([spheres], carried)))


def sum_in_kernel(
    spheres: Spheres,
    carried: UInt32[Array, "rows n"],
    metric: Metric,
    boundary: Boundary,
    images: Images,
    term: PairTerm,
    value_count: int,
    should_stop_at_first: bool = False,
) -> Float32[Array, "values n"]:
    """For each particle, the sum of `term`, which must vanish unless the two `spheres` overlap.

    `carried` holds the bits of the true radii, and of any further values for `term`. The order of
    summation is fixed. If `should_stop_at_first`, a sum may end once it is nonzero.
    """
    search = Search.from_particles(Particles([spheres], carried), metric, boundary)
    term = term if isinstance(term, Partial) else Partial(term)
    inputs = _SumInputs(metric, images, term, should_stop_at_first)
    zeros = jnp.zeros_like(spheres.grid, jnp.float32, shape=(value_count, carried.shape[1]))
    return search.run_kernel(sum_pair_terms, inputs, zeros)


def sum_pair_terms(neighbors: Neighbors, inputs: _SumInputs, sums_ref: Ref, _: Any) -> None:
    """The kernel body, which stores each particle's sums in `sums_ref`."""
    zeros = [jnp.float32(0)] * sums_ref.shape[0]

    def has_nonzero_sum(sums: list[Array]) -> Array:
        return functools.reduce(operator.or_, (total != 0 for total in sums))

    should_stop = has_nonzero_sum if inputs.should_stop_at_first else None

    def sum_particle(slot: ThreadIndex) -> None:
        sphere, entry = load_entry(neighbors, slot)

        def sum_image(image_term: ImageTerm) -> list[Array]:
            def add_candidate(other: ThreadIndex, sums: list[Array]) -> list[Array]:
                _, other_entry = load_entry(neighbors, other)
                values = image_term(entry, other_entry)
                pairs = zip(sums, values, strict=True)
                return [jnp.where(other == slot, total, total + value) for total, value in pairs]

            return neighbors.fold_candidates(sphere, add_candidate, zeros, should_stop)

        sums = inputs.images.add_terms(zeros, sum_image, inputs.term, inputs.metric)
        store_element(sums_ref, neighbors.get_particle_index(slot), sums)

    neighbors.run_parallel(sum_particle)


def check_pair_sums() -> bool:
    """The self-test: whether the kernel counts the same overlaps as a test of all pairs."""
    spheres, metric, boundary = make_crowded_system()

    def is_correct(spheres: Spheres, metric: Metric) -> Array:
        images = Images.from_cutoff(metric.compute_box_lengths(boundary), boundary, jnp.float32(0))
        carried = spheres.radii.view(jnp.uint32)[None]
        [counts] = sum_in_kernel(
            spheres, carried, metric, boundary, images, compute_overlap_indicator, value_count=1
        )
        return counts == count_overlaps_directly(spheres, metric)

    return bool(np.all(jax.jit(jax.vmap(is_correct, (0, None)))(spheres, metric)))
