"""Decide one given set of moves in two launches: for RSA, swaps, and chains in global memory."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, Spheres
from packlab_jax.kernels.engines.parallel import bits
from packlab_jax.kernels.engines.shared_memory.decisions import (
    ACCEPTED,
    Decisions,
    get_decision_types,
)
from packlab_jax.neighbors.gpu.search import Neighbors, Particles, Search, is_in_shared_memory
from packlab_jax.neighbors.gpu.self_test_data import make_crowded_system
from packlab_jax.xla.gpu.selection import can_use_kernels
from packlab_jax.xla.gpu.threads import ThreadIndex, run_if


def can_compute_acceptance(old: Spheres, new: Spheres) -> bool:
    """Whether the kernels that these spheres need pass their self-test on every GPU."""
    return can_use_kernels(check_single_pass, is_in_shared_memory(Particles([old, new])))


def compute_acceptance(
    old: Spheres,
    new: Spheres,
    metric: Metric,
    max_displacement: Float32[Array, ""] | float,
    boundary: Boundary,
    group_size: int = 1,
) -> Bool[Array, " moves"]:
    """Whether each move, as `Decisions` defines it, is accepted. Equal radii may be one scalar."""
    search = Search.from_particles(Particles([old, new]), metric, boundary, max_displacement)
    move_count = old.grid.shape[1] // group_size

    def list_dependencies(neighbors: Neighbors, inputs: Any, outputs: Any, _: Any) -> None:
        decisions = Decisions(neighbors, group_size, *inputs, *outputs)

        def list_for_slot(slot: ThreadIndex) -> None:
            particle = neighbors.get_particle_index(slot)
            move = lax.div(particle, group_size)
            run_if(particle == move * group_size, lambda: decisions.list_dependencies(move))

        neighbors.run_parallel(list_for_slot)

    def resolve_dependencies(neighbors: Neighbors, inputs: Any, outputs: Any, _: Any) -> None:
        decisions = Decisions(neighbors, group_size, *inputs, *outputs)

        def resolve_move(move: ThreadIndex) -> None:
            run_if(move < move_count, lambda: decisions.resolve_move(move))

        neighbors.run_parallel(resolve_move)

    buffer_types = get_decision_types(move_count)
    buffers = [jnp.zeros_like(old.grid, each.dtype, each.shape) for each in buffer_types]
    has_equal_radii = old.radii.ndim == 0  # with radii, 64 registers would spill
    buffers = search.run_kernel(list_dependencies, (new, metric), buffers, has_equal_radii)
    statuses, _ = search.run_kernel(resolve_dependencies, (new, metric), buffers)
    return statuses == ACCEPTED


def check_single_pass() -> bool:
    """The self-test of these kernels: their decisions equal those of the "parallel" engine."""
    old, metric, boundary = make_crowded_system()
    max_displacement = 2**28  # in grid spacings
    rng = np.random.default_rng(1)
    steps = rng.integers(max_displacement, size=old.grid.shape, dtype=np.uint32)
    new = Spheres(old.grid + steps, old.radii)

    def is_correct(old: Spheres, new: Spheres, metric: Metric) -> Array:
        max_distance = max_displacement * metric.axis_scales.max()
        actual = compute_acceptance(old, new, metric, max_distance, boundary)
        return actual == bits.compute_acceptance(old, new, metric)

    return bool(np.all(jax.jit(jax.vmap(is_correct, (0, 0, None)))(old, new, metric)))
