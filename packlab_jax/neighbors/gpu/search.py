"""Kernels that visit each particle's neighbors, with one interface to both broad phases.

A chain that fits shared memory is copied there and uses slab bitsets. A larger one stays in global
memory, sorted into bins by `Candidates`. Lengths are in grid units.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, PyTree

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, Spheres
from packlab_jax.neighbors.candidates import Candidates, FoldState
from packlab_jax.neighbors.gpu.slabs import SlabTable, compute_slab_scales, get_slab_table_type
from packlab_jax.xla.arithmetic import ceil_divide, find_min_max
from packlab_jax.xla.gpu.launch import launch_kernel
from packlab_jax.xla.gpu.sizing import GLOBAL_BLOCK_SIZE, can_fit_shared_memory, choose_thread_count
from packlab_jax.xla.gpu.threads import (
    GpuKernel,
    ThreadIndex,
    Threads,
    is_ref,
    load_element,
    split_into_scalars,
    store_element,
)
from packlab_jax.xla.scalar_loops import Carry

Visit = Callable[[ThreadIndex, Carry], Carry]
ShouldStop = Callable[[Carry], Bool[Array, ""]] | None


class Particles(NamedTuple):
    """A particle is a candidate of each sphere that overlaps one of its `spheres`.

    Equal radii may be one scalar.
    """

    spheres: Sequence[Spheres]
    carried: PyTree = ()  # arrays whose last axis runs over particles

    @property
    def particle_count(self) -> int:
        return self.spheres[0].grid.shape[1]


class SlabNeighbors(NamedTuple):
    """Inside a kernel. A particle's *slot* is its index in the refs of `particles`."""

    threads: Threads
    particles: Particles
    table: SlabTable

    def run_parallel(self, body: Callable[[ThreadIndex], None]) -> None:
        """Call `body(slot)` for each of this block's slots."""
        self.threads.run_parallel(self.table.particle_count, body)

    def get_particle_index(self, slot: ThreadIndex) -> ThreadIndex:
        """The index of the particle in `slot`."""
        return slot

    def fold_candidates(
        self, sphere: Spheres, visit: Visit, carry: Carry, should_stop: ShouldStop = None
    ) -> Carry:
        """Fold `visit` over the slots of the candidates of `sphere`, in a fixed order."""
        return self.table.fold_candidates(sphere.grid, visit, carry, should_stop)


class CellNeighbors(NamedTuple):
    """`SlabNeighbors` for global memory, where a slot is a rank in the sorted order."""

    threads: Threads
    particles: Particles
    candidates: Candidates
    max_radius: Float32[Array, ""]
    max_displacement: Float32[Array, ""]

    def run_parallel(self, body: Callable[[ThreadIndex], None]) -> None:
        """Call `body(slot)` for each of this block's slots."""
        self.threads.run_partitioned(self.candidates.order.shape[0], body)

    def get_particle_index(self, slot: ThreadIndex) -> ThreadIndex:
        """The index of the particle in `slot`."""
        return self.candidates.order[slot].astype(jnp.int32)

    def fold_candidates(
        self, sphere: Spheres, visit: Visit, carry: Carry, should_stop: ShouldStop = None
    ) -> Carry:
        """Fold `visit` over the slots of the candidates of `sphere`, in a fixed order."""
        candidates = self.candidates

        def read_clipped(ref: Any, index: Array) -> Array:  # an invalid state gives any index
            return ref[jnp.minimum(index, ref.shape[0] - 1).astype(jnp.int32)]

        cutoff = sphere.radii + self.max_radius
        ranges = candidates.find_ranges(sphere.grid, cutoff, self.max_displacement, read_clipped)
        count = jnp.minimum(ranges.ends[-1], candidates.order.shape[0])

        def visit_next(state: FoldState) -> FoldState:
            slot = read_clipped(candidates.ranks, ranges.get_slot(state.number)).astype(jnp.int32)
            return FoldState(state.number + 1, visit(slot, state.carry))

        def should_continue(state: FoldState) -> Array:
            is_unfinished = state.number < count
            return is_unfinished & ~should_stop(state.carry) if should_stop else is_unfinished

        return lax.while_loop(should_continue, visit_next, FoldState(jnp.uint32(0), carry)).carry


Neighbors = SlabNeighbors | CellNeighbors
SearchBody = Callable[[Neighbors, PyTree, PyTree, PyTree], None]


class Search(NamedTuple):
    """The broad phase of one configuration, for any number of launches."""

    particles: Particles  # by slot
    boundary: Boundary
    max_radius: Float32[Array, ""]
    max_displacement: Float32[Array, ""]
    slab_scales: list[Float32[Array, ""]]
    candidates: Candidates | None  # None if it runs in shared memory
    scratch: PyTree

    @classmethod
    def from_particles(
        cls,
        particles: Particles,
        metric: Metric,
        boundary: Boundary,
        max_displacement: Float32[Array, ""] | float = 0.0,
        scratch: PyTree = (),
    ) -> "Search":
        """No sphere is over `max_displacement` from its particle's first sphere, on any axis.

        `scratch` is the shared memory that the bodies need for themselves.
        """
        _, max_radius = find_min_max(jnp.hstack([spheres.radii for spheres in particles.spheres]))
        displacement = jnp.asarray(max_displacement, jnp.float32)
        scales = compute_slab_scales(metric, boundary)
        if is_in_shared_memory(particles, scratch):
            return cls(particles, boundary, max_radius, displacement, scales, None, scratch)
        grid = particles.spheres[0].grid
        candidates = Candidates.from_grid(grid, metric, boundary, 2 * max_radius + displacement)

        def sort_leaf(leaf: Array) -> Array:
            if leaf.ndim == 2:
                return jnp.stack(candidates.to_rank_order(list(leaf)))
            return candidates.to_rank_order(leaf) if leaf.ndim else leaf

        particles = jax.tree.map(sort_leaf, particles)
        # As scalars, these stay in registers.
        candidates = candidates._replace(
            cell_grid=split_into_scalars(candidates.cell_grid),
            box_lengths=split_into_scalars(candidates.box_lengths),
        )
        return cls(particles, boundary, max_radius, displacement, [], candidates, scratch)

    @property
    def block_count(self) -> int:
        """The number of blocks of threads that work on one chain."""
        return (
            1
            if self.candidates is None
            else ceil_divide(len(self.candidates.order), GLOBAL_BLOCK_SIZE)
        )

    def run_kernel(
        self, body: SearchBody, inputs: PyTree, outputs: PyTree, is_register_limited: bool = False
    ) -> PyTree:
        """`launch_kernel` of `body(neighbors, inputs, outputs, scratch)`."""

        def run_block(threads: Threads, inputs: PyTree, outputs: PyTree, scratch: PyTree) -> None:
            search, body_inputs = inputs
            *search_scratch, body_scratch = scratch
            neighbors = search._build_neighbors(threads, *search_scratch)
            body(neighbors, body_inputs, outputs, body_scratch)

        scratch: PyTree
        if self.candidates is None:
            scratch = (*_get_scratch_types(self.particles), self.scratch)
            thread_count = choose_thread_count(scratch, self.particles.particle_count)
        else:
            scratch = (self.scratch,)
            thread_count = GLOBAL_BLOCK_SIZE
        kernel = GpuKernel(
            body.__name__, run_block, thread_count, scratch, self.block_count, is_register_limited
        )
        return launch_kernel(kernel, (self._replace(scratch=()), inputs), outputs)

    def _build_neighbors(
        self, threads: Threads, copies: Any = None, table_ref: Any = None
    ) -> Neighbors:
        """Inside a kernel. In shared memory, this first fills `copies` and the slab table."""
        if self.candidates is not None:
            return CellNeighbors(
                threads, self.particles, self.candidates, self.max_radius, self.max_displacement
            )
        leaves, structure = jax.tree.flatten(self.particles)

        def copy_particle(index: ThreadIndex) -> list[tuple[Any, Array]]:
            values = load_element(leaves, index)
            for copy, value in zip(copies, values, strict=True):
                if copy is not None:
                    store_element(copy, index, value)
            spheres = jax.tree.unflatten(structure, values).spheres
            return [(sphere.grid, sphere.radii + self.max_radius) for sphere in spheres]

        table = SlabTable(table_ref, self.slab_scales, self.boundary, self.particles.particle_count)
        table.list_particles(threads, copy_particle)
        shared = (leaf if copy is None else copy for leaf, copy in zip(leaves, copies, strict=True))
        return SlabNeighbors(threads, jax.tree.unflatten(structure, shared), table)


def load_entry(neighbors: Neighbors, slot: ThreadIndex) -> tuple[Spheres, list[Array]]:
    """The only sphere in `slot`, and a list of its grid coordinates and carried values."""
    [sphere], carried = load_element(neighbors.particles, slot)
    return sphere, [*sphere.grid, *jax.tree.leaves(carried)]


def is_in_shared_memory(particles: Particles, scratch: PyTree = ()) -> bool:
    """Whether `particles`, their slab table and `scratch` fit the shared memory of one block."""
    return can_fit_shared_memory((_get_scratch_types(particles), scratch), particles.particle_count)


def _get_scratch_types(particles: Particles) -> tuple[list[Any], jax.ShapeDtypeStruct]:
    """The shared memory for a copy of each leaf, None for a scalar, and for the slab table."""
    copies = [
        jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_ref(leaf) else None
        for leaf in jax.tree.leaves(particles)
    ]
    return copies, get_slab_table_type(*particles.spheres[0].grid.shape)
