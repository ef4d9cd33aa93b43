"""Many sweeps in one launch: proposal, decisions and update, with the chain in shared memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, Spheres
from packlab_jax.kernels.engines.shared_memory.decisions import (
    ACCEPTED,
    Decisions,
    get_decision_types,
)
from packlab_jax.kernels.proposal import Trial, displace_coordinates, is_within_walls, split_bits
from packlab_jax.neighbors.gpu.search import Particles, SlabNeighbors
from packlab_jax.neighbors.gpu.slabs import SlabTable, compute_slab_scales, get_slab_table_type
from packlab_jax.xla.arithmetic import find_min_max
from packlab_jax.xla.gpu.launch import launch_kernel
from packlab_jax.xla.gpu.sizing import can_fit_shared_memory, choose_thread_count
from packlab_jax.xla.gpu.threads import (
    GpuKernel,
    Ref,
    ThreadIndex,
    Threads,
    get_rows,
    is_ref,
    load_element,
    run_if,
    store_element,
)
from packlab_jax.xla.random import hash_counter

# The kind of each proposed move
_THROUGH_WALL = 0
_WITHIN_PERIOD = 1
_ACROSS_PERIOD = 2


class SweepInputs(NamedTuple):
    """What the kernel only reads."""

    key_words: UInt32[Array, "max_sweeps 2"]
    sweep_count: Int32[Array, ""]
    radii: Float32[Array, "*n"]  # in grid units; a scalar if all are equal
    step_bounds: Any  # in grid spacings: an array (d, n), or d scalars for all particles
    metric: Metric


class SweepOutputs(NamedTuple):
    """What the kernel updates in global memory."""

    grid: UInt32[Array, "d n"]
    windings: Int32[Array, "d n"]
    accepted_counts: Int32[Array, " n"]


class _KernelInputs(NamedTuple):
    sweeps: SweepInputs
    slab_scales: list[Float32[Array, ""]]
    max_radius: Float32[Array, ""]


class _Scratch(NamedTuple):
    """The arrays of one chain in shared memory."""

    old_grid: Ref
    new_grid: Ref
    radii: Ref  # None if they are equal
    accepted_counts: Ref
    move_kinds: Ref
    table: Ref
    statuses: Ref
    dependencies: Ref

    @classmethod
    def get_types(cls, dim: int, n: int, has_equal_radii: bool) -> "_Scratch":
        grid = jax.ShapeDtypeStruct((dim, n), jnp.uint32)
        return cls(
            grid,
            grid,
            None if has_equal_radii else jax.ShapeDtypeStruct((n,), jnp.float32),
            jax.ShapeDtypeStruct((n,), jnp.int32),
            jax.ShapeDtypeStruct((n,), jnp.int8),
            get_slab_table_type(dim, n),
            *get_decision_types(n),
        )


def can_fit_in_block(dim: int, n: int, has_equal_radii: bool) -> bool:
    """Whether a chain of `n` particles fits the shared memory of one thread block."""
    return can_fit_shared_memory(_Scratch.get_types(dim, n, has_equal_radii), n)


def run_fused_sweeps(
    inputs: SweepInputs,
    grid: UInt32[Array, "d n"],
    windings: Int32[Array, "d n"],
    boundary: Boundary,
) -> SweepOutputs:
    """Run a sweep for each of the first `sweep_count` keys. The chain must fit in a block."""
    dim, n = grid.shape
    scratch = _Scratch.get_types(dim, n, inputs.radii.ndim == 0)
    body = functools.partial(_run_block, boundary)
    thread_count = choose_thread_count(scratch, n)
    kernel = GpuKernel("metropolis_sweeps", body, thread_count, scratch, is_register_limited=True)
    slab_scales = compute_slab_scales(inputs.metric, boundary)
    _, max_radius = find_min_max(inputs.radii)
    outputs = SweepOutputs(grid, windings, accepted_counts=windings[0] * 0)
    return launch_kernel(kernel, _KernelInputs(inputs, slab_scales, max_radius), outputs)


def _run_block(
    boundary: Boundary,
    threads: Threads,
    inputs: _KernelInputs,
    outputs: SweepOutputs,
    scratch: _Scratch,
) -> None:
    """The kernel's body: load the chain into shared memory, run the sweeps, and store it."""
    n = outputs.grid.shape[1]

    def load_particle(i: ThreadIndex) -> None:
        store_element(scratch.old_grid, i, load_element(outputs.grid, i))
        store_element(scratch.accepted_counts, i, jnp.int32(0))
        if is_ref(scratch.radii):
            store_element(scratch.radii, i, inputs.sweeps.radii[i])

    def run_sweep(sweep: ThreadIndex, _: None) -> None:
        _run_sweep(sweep, boundary, threads, inputs, outputs, scratch)

    def store_particle(i: ThreadIndex) -> None:
        store_element(outputs.grid, i, load_element(scratch.old_grid, i))
        store_element(outputs.accepted_counts, i, scratch.accepted_counts[i])

    threads.run_parallel(n, load_particle)
    lax.fori_loop(0, inputs.sweeps.sweep_count, run_sweep, None)
    threads.run_parallel(n, store_particle)


def _run_sweep(
    sweep: ThreadIndex,
    boundary: Boundary,
    threads: Threads,
    inputs: _KernelInputs,
    outputs: SweepOutputs,
    scratch: _Scratch,
) -> None:
    """Propose, decide and apply all moves of one sweep, with a barrier between the phases."""
    n = outputs.grid.shape[1]
    metric = inputs.sweeps.metric
    radii = scratch.radii if is_ref(scratch.radii) else inputs.sweeps.radii
    old = Spheres(scratch.old_grid, radii)
    new = Spheres(scratch.new_grid, radii)
    table = SlabTable(scratch.table, inputs.slab_scales, boundary, n)
    neighbors = SlabNeighbors(threads, Particles([old, new]), table)
    decisions = Decisions(neighbors, 1, new, metric, scratch.statuses, scratch.dependencies)
    key_words = [inputs.sweeps.key_words[sweep, word] for word in range(2)]
    propose_move = functools.partial(_propose_move, key_words, inputs.sweeps.step_bounds)

    def store_trial(i: ThreadIndex) -> list[tuple[Any, Array]]:
        """Store the move of particle i, and return the two spheres to list it under."""
        current = load_element(old, i)
        trial = propose_move(i, current.grid)
        is_allowed = is_within_walls(trial, current.radii, metric, boundary)
        center = [
            jnp.where(is_allowed, moved, unmoved)
            for moved, unmoved in zip(trial.grid, current.grid, strict=True)
        ]
        crosses_period = functools.reduce(lax.bitwise_or, trial.windings) != 0
        kind = jnp.where(crosses_period, _ACROSS_PERIOD, _WITHIN_PERIOD)
        store_element(new.grid, i, center)
        store_element(scratch.move_kinds, i, jnp.where(is_allowed, kind, _THROUGH_WALL))
        cutoff = current.radii + inputs.max_radius
        return [(current.grid, cutoff), (center, cutoff)]

    table.list_particles(threads, store_trial)
    threads.run_parallel(n, decisions.list_dependencies)
    threads.run_parallel(n, decisions.resolve_move)
    threads.run_parallel(n, functools.partial(_apply_move, propose_move, outputs, scratch))


def _apply_move(
    propose_move: Callable[..., Trial], outputs: SweepOutputs, scratch: _Scratch, i: ThreadIndex
) -> None:
    """If the move of particle i is accepted, update its position, windings and count."""
    kind = scratch.move_kinds[i].astype(jnp.int32)

    def add_windings() -> None:
        # Few moves cross a period, so their proposals are repeated instead of stored.
        windings = propose_move(i, load_element(scratch.old_grid, i)).windings
        for row, change in zip(get_rows(outputs.windings), windings, strict=True):
            row[i] += change

    def accept_move() -> None:
        run_if(kind == _ACROSS_PERIOD, add_windings)
        store_element(scratch.old_grid, i, load_element(scratch.new_grid, i))
        scratch.accepted_counts[i] += 1

    is_accepted = scratch.statuses[i].astype(jnp.int32) == ACCEPTED
    run_if(is_accepted & (kind != _THROUGH_WALL), accept_move)


def _propose_move(
    key_words: list[Array], step_bounds: Any, i: ThreadIndex, center: list[Array]
) -> Trial:
    """`propose_moves` for particle i alone. Each field is a list of scalars, one for each axis."""
    bits = split_bits(*hash_counter(key_words, i.astype(jnp.uint32)))
    axis_trials = list(map(displace_coordinates, bits, center, load_element(step_bounds, i)))
    grid: Any = [trial.grid for trial in axis_trials]
    windings: Any = [trial.windings for trial in axis_trials]
    return Trial(grid, windings)
