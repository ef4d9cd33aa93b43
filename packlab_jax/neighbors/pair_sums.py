"""Sums of a function of a pair over the neighbors of each particle, in O(N).

This module chooses the program and the passes. `pair_passes.py` and `gpu/pair_sums.py` do the sums.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, Spheres
from packlab_jax.neighbors.gpu.pair_sums import can_sum_in_kernel, sum_in_kernel
from packlab_jax.neighbors.images import Images, PairTerm, compute_overlap_indicator
from packlab_jax.neighbors.pair_passes import ArrayPass, PairSearch, ScalarPass, SizeGroups
from packlab_jax.neighbors.presets import MIN_PARTITION_PARTICLES, PAIR_SUM_TILE_SIZE
from packlab_jax.neighbors.size_partition import find_masked_max, select_large_particles
from packlab_jax.xla.arithmetic import find_min_max
from packlab_jax.xla.gpu.selection import dispatch_kernel
from packlab_jax.xla.platforms import select_by_platform


def sum_over_neighbors(
    spheres: Spheres,
    metric: Metric,
    boundary: Boundary,
    extents: Float32[Array, " n"],
    term: PairTerm,
    *,
    is_cpu_program: bool,
    carried: Sequence[Float32[Array, " n"]] = (),
    counts_pairs_once: bool = False,
    should_stop_at_first: bool = False,
    has_large_particles: bool = False,
) -> Float32[Array, "values n"]:
    """For each particle, the sum of `term` over all images of the other particles.

    Args:
        spheres: The particles. All lengths are in grid units.
        metric: The grid spacings of the box.
        boundary: The boundary conditions.
        extents: `term` must vanish beyond the sum of a pair's extents. That sum must be under 1.5
            times each periodic box length.
        term: `term(separation, contact_distance, *carried)` gives a list of values. If it needs
            traced values, it must be a `jax.tree_util.Partial` of 32-bit scalars, because a GPU
            kernel cannot close over them.
        is_cpu_program: The flag of `dispatch_by_platform`. It changes only the rounding.
        carried: Values for each particle. `term` receives those of the neighbor.
        counts_pairs_once: Add each pair to only one of its particles, or half of it to both.
        should_stop_at_first: Allow the search to end once any sum is nonzero.
        has_large_particles: Set large particles apart even in a small system. It changes only the
            speed and the rounding.
    """
    dim, n = spheres.grid.shape
    value_count = len(term([spheres.radii] * dim, spheres.radii, *carried))
    float_rows = (row.view(jnp.uint32) for row in (spheres.radii, *carried))
    entries = jnp.vstack([spheres.grid, *float_rows])
    _, max_extent = find_min_max(extents)
    cutoff = 2 * max_extent
    box_lengths = metric.compute_box_lengths(boundary)
    max_pair_distance = _compute_max_pair_distance(extents, cutoff)
    zeros = jnp.zeros_like(spheres.grid, jnp.float32, shape=(n, value_count))
    search = PairSearch(
        entries=entries,
        extents=extents,
        metric=metric,
        boundary=boundary,
        cutoff=cutoff,
        value_count=value_count,
        counts_pairs_once=counts_pairs_once,
        should_stop_at_first=should_stop_at_first,
    )
    pair_sum = _PairSum(search, term, box_lengths, max_pair_distance, zeros, is_cpu_program)
    if not is_cpu_program:
        return pair_sum.sum_on_accelerator(spheres)
    if n < MIN_PARTITION_PARTICLES and not has_large_particles:
        return pair_sum.sum_in_one_pass()
    return pair_sum.sum_by_size()


def count_overlaps(
    spheres: Spheres, metric: Metric, boundary: Boundary, is_cpu_program: bool
) -> Float32[Array, " n"]:
    """All zero if no two spheres overlap. Otherwise, above zero for some of those that do."""
    counts = sum_over_neighbors(
        spheres,
        metric,
        boundary,
        spheres.radii,
        compute_overlap_indicator,
        is_cpu_program=is_cpu_program,
        counts_pairs_once=True,
        should_stop_at_first=True,
    )
    return counts[0]


def _compute_max_pair_distance(
    extents: Float32[Array, " n"], cutoff: Float32[Array, ""]
) -> Float32[Array, ""]:
    """The sum of the two largest `extents`, where `cutoff` is twice the largest.

    With a single very large particle, this needs fewer images than `cutoff` would.
    """
    is_largest_unique = (extents == cutoff / 2).sum(dtype=jnp.int32) == 1
    sum_with_second = cutoff / 2 + find_masked_max(extents, extents < cutoff / 2)
    return jnp.where(is_largest_unique, sum_with_second, cutoff)


class _PairSum(NamedTuple):
    """One call of `sum_over_neighbors`. Each `sum_` method is a way to compute its result."""

    search: PairSearch
    term: PairTerm
    box_lengths: Float32[Array, " d"]
    max_pair_distance: Float32[Array, ""]
    zeros: Float32[Array, "n values"]
    is_cpu_program: bool

    def sum_in_one_pass(self) -> Float32[Array, "values n"]:
        """Search one table, whose cells suit the largest particle."""
        return self._add_pass(self.zeros, self.search, None).T

    def sum_by_size(self) -> Float32[Array, "values n"]:
        """Search for small and large neighbors of small and large centers, in four passes.

        Each pass uses only the cutoff that its two groups need.
        """
        search = self.search
        is_large = select_large_particles(search.extents, self.box_lengths, search.boundary)
        max_small_extent = find_masked_max(search.extents, ~is_large)

        def add_groups(pass_index: Int32[Array, ""], sums: Array) -> Array:
            # Both arrays have an element for the listed group, and then one for the centers.
            is_large_group = jnp.stack([pass_index % 2 == 1, pass_index > 1])
            max_extents = jnp.where(is_large_group, search.cutoff / 2, max_small_extent)
            groups = SizeGroups(
                is_listed=is_large == is_large_group[0],
                is_center=is_large == is_large_group[1],
                max_listed_extent=max_extents[0],
            )
            return self._add_pass(sums, search._replace(cutoff=max_extents.sum()), groups)

        pass_count = jnp.where(is_large.any(), jnp.int32(4), 1)
        return lax.fori_loop(jnp.int32(0), pass_count, add_groups, self.zeros).T

    def sum_on_accelerator(self, spheres: Spheres) -> Float32[Array, "values n"]:
        """Use a GPU kernel where one is available, and otherwise whole arrays."""
        search = self.search
        dim, n = spheres.grid.shape

        def sum_in_arrays() -> Array:
            if n <= PAIR_SUM_TILE_SIZE:
                return self.sum_in_one_pass()
            # An accelerator takes as long as the longest list, which no partition would shorten.
            return select_by_platform(self.sum_by_size, self.sum_in_one_pass)()

        extended = Spheres(spheres.grid, search.extents)
        if not can_sum_in_kernel(extended, search.entries[dim:]):
            return sum_in_arrays()

        def run_kernel() -> Array:
            images = self._find_images(search.cutoff)
            sums = sum_in_kernel(
                extended,
                search.entries[dim:],
                search.metric,
                search.boundary,
                images,
                self.term,
                search.value_count,
                search.should_stop_at_first,
            )
            return sums / 2 if search.counts_pairs_once else sums

        return dispatch_kernel(run_kernel, sum_in_arrays)

    def _add_pass(self, sums: Array, search: PairSearch, groups: SizeGroups | None) -> Array:
        """Build a table for `groups`, and add its sums over each image to `sums`."""
        pair_pass: ScalarPass | ArrayPass
        if self.is_cpu_program:
            pair_pass = ScalarPass.from_search(search, groups)
        else:
            pair_pass = ArrayPass.from_search(search, groups, PAIR_SUM_TILE_SIZE)
        images = self._find_images(search.cutoff)
        return images.add_terms(sums, pair_pass.sum_image, self.term, search.metric)

    def _find_images(self, cutoff: Array) -> Images:
        cutoff = jnp.minimum(cutoff, self.max_pair_distance)
        return Images.from_cutoff(self.box_lengths, self.search.boundary, cutoff)
