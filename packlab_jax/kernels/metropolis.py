"""The Metropolis kernel: one local trial move of each particle in a sweep."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int32, PRNGKeyArray, UInt32

from packlab_jax.core.arguments import check_positive, to_plain_array
from packlab_jax.core.fixed_point import GRID_POINT_COUNT
from packlab_jax.core.geometry import Metric, Spheres
from packlab_jax.kernels.base import (
    Info,
    KeyStack,
    LocalMove,
    Move,
    are_steps_valid,
    check_step_sizes,
    round_steps,
)
from packlab_jax.kernels.engines.selection import PARALLEL_ENGINES, Engine
from packlab_jax.kernels.engines.shared_memory import fused_sweeps
from packlab_jax.kernels.proposal import is_within_walls, propose_moves
from packlab_jax.neighbors.gpu.self_test_data import make_crowded_system
from packlab_jax.states.state import State
from packlab_jax.xla.gpu.selection import can_use_kernels
from packlab_jax.xla.platforms import dispatch_by_platform
from packlab_jax.xla.random import get_key_words
from packlab_jax.xla.sharding import unify_placement
from packlab_jax.xla.tracing import is_traced

MAX_STEP_SPECIES = 256
TARGET_ACCEPTANCE = 0.35  # measured by experiments/examples/one_half_rule.py


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Metropolis(Move, LocalMove):
    """The kernel that `metropolis` returns."""

    steps: Float[ArrayLike, "*species"]
    engine: Engine = dataclasses.field(metadata={"static": True})

    supports_species_steps = True
    rate_keys = "accepted", "attempted"

    @staticmethod
    def from_steps(steps: Float[np.ndarray, "*species"], engine: str) -> "Metropolis":
        return metropolis(steps, engine)

    @staticmethod
    def tune_steps(
        steps: Float[np.ndarray, "*species"], event_count: Any, trial_count: Any, max_step: float
    ) -> Any:
        """The steps that would give `TARGET_ACCEPTANCE` if acceptance fell as exp(-step)."""
        rate = (event_count + TARGET_ACCEPTANCE) / (trial_count + 1)
        factor = np.clip(np.log(TARGET_ACCEPTANCE) / np.log(rate), 1 / 8, 4)
        return round_steps(np.minimum(steps * factor, max_step))

    def run_sweep(self, key: PRNGKeyArray, state: State) -> tuple[State, Info]:
        return _update_state(state, _run_sweep(key, state, self))

    def can_fuse_sweeps(self, state: State) -> bool:
        """Whether to trace the GPU kernel that keeps this chain in shared memory."""
        dim, n = state.grid.shape
        has_equal_radii = bool(self.engine.has_equal_radii)
        if not fused_sweeps.can_fit_in_block(dim, n, has_equal_radii):
            return False
        return self.engine.should_use_kernels(lambda: can_use_kernels(check_fused_sweeps, True))

    def run_fused_sweeps(
        self, keys: KeyStack, sweep_count: Int32[Array, ""], state: State
    ) -> tuple[State, Info]:
        """Run a sweep for each of the first `sweep_count` keys, in one launch on a GPU."""
        return _update_state(state, _run_fused_sweeps(keys, sweep_count, state, self))

    def specialize_for_states(self, states: State) -> "Metropolis":
        self.check_states(states)
        if is_traced(states):
            return self
        engine = self.engine.specialize_for_radii(np.asarray(states.radii), states.boundary.dim)
        return dataclasses.replace(self, engine=engine)

    def check_states(self, states: State) -> None:
        if is_traced((self, states)):
            return
        steps = np.asarray(self.steps)
        if steps.ndim and (max_label := np.max(np.asarray(states.species))) >= len(steps):
            raise ValueError(
                f"step_size has {len(steps)} entries, but species labels go up to {max_label};"
                " pass one length, or one for each species."
            )
        check_step_sizes(steps, states)


def metropolis(
    step_size: Float[ArrayLike, "*species"], engine: str = "auto", capacity: int | None = None
) -> Metropolis:
    """Make a kernel whose sweep is one trial move of each particle, in index order.

    Each component of a move is uniform on [-δ, δ], where δ is `step_size`. The move is accepted
    unless the particle would overlap another or a wall; a rejected particle stays, and counts
    again. Each move obeys detailed balance for the uniform density on allowed configurations, so
    the sweep leaves that density invariant.

    Args:
        step_size: δ [length], as plain numbers: one, or one for each species. An invalid step that
            is traced cannot raise, and instead makes the state invalid.
        engine: The algorithm, which changes only the speed: "cells" or "all_pairs" for a CPU,
            "shared_memory" for an NVIDIA GPU, or "parallel" for any accelerator. The default,
            "auto", selects the fastest.
        capacity: The number of neighbors to read from cells at a time, from 1 to 1,024. It changes
            only the speed. With a capacity, "parallel" uses cells at any N. The default depends on
            the engine and the dimension.

    Returns:
        A kernel `(key, state) -> (state, info)`. Its info counts the `accepted` and `attempted`
        moves, for each species if `step_size` has several entries.

    Raises:
        TypeError: If `step_size` has units, or `capacity` is not an integer.
        ValueError: If `step_size` is not positive and finite or has the wrong shape, `engine` is
            unknown, or `capacity` is out of range.

    Example:
        >>> state = pj.make_state([[1.0], [3.0]], 0.5, [6.0])
        >>> state, info = pj.metropolis(0.1)(jax.random.key(0), state)
        >>> int(info.accepted), int(info.attempted)
        (2, 2)
    """
    steps = to_plain_array("step_size", step_size)
    if steps.ndim > 1 or not 0 < steps.size <= MAX_STEP_SPECIES:
        raise ValueError(
            f"step_size has shape {steps.shape}; pass one length, or one for each of at most"
            f" {MAX_STEP_SPECIES} species."
        )
    if not is_traced(steps):
        check_positive("step_size", steps)
    return Metropolis(steps.astype(np.float32), Engine(engine, capacity))


class _SweepResult(NamedTuple):
    """The fields of a `State` that sweeps change, and their info."""

    grid: UInt32[Array, "d n"]
    windings: Int32[Array, "d n"]
    valid: Bool[Array, ""]
    info: Info


def _update_state(state: State, result: _SweepResult) -> tuple[State, Info]:
    state = state.replace_unchecked(grid=result.grid, windings=result.windings, valid=result.valid)
    return state, result.info


@jax.jit
def _run_sweep(key: PRNGKeyArray, state: State, kernel: Metropolis) -> _SweepResult:
    if kernel.can_fuse_sweeps(state):
        return _run_fused_sweeps(key[None], jnp.int32(1), state, kernel)
    return _run_unfused_sweep(key, state, kernel)


def _run_unfused_sweep(key: PRNGKeyArray, state: State, kernel: Metropolis) -> _SweepResult:
    # None selects the program by platform; a parallel engine has no CPU program.
    is_cpu_program = False if kernel.engine.name in PARALLEL_ENGINES else None
    return dispatch_by_platform(_move_particles, is_cpu_program)(key, state, kernel)


def _move_particles(
    key: PRNGKeyArray, state: State, kernel: Metropolis, is_cpu_program: bool
) -> _SweepResult:
    """One sweep: propose all moves, let the engine decide them, and apply the accepted ones."""
    metric = Metric.from_lengths(state.lengths, state.boundary)
    trial = propose_moves(key, state.grid, _compute_step_bounds(state, kernel, metric))
    old = Spheres(state.grid, metric.pad_radii(state.radii))
    is_allowed = is_within_walls(trial, old.radii, metric, state.boundary)
    # The engine does not see walls, so a move that they forbid is given to it as no move.
    new = old._replace(grid=jnp.where(is_allowed[None], trial.grid, old.grid))
    max_displacement = metric.to_grid_units(jnp.asarray(kernel.steps)).max()
    is_accepted = is_allowed & kernel.engine.compute_acceptance(
        old, new, metric, max_displacement, state.boundary, is_cpu_program
    )

    grid = jnp.where(is_accepted[None], new.grid, old.grid)
    windings = state.windings + jnp.where(is_accepted[None], trial.windings, 0)
    valid, info = _count_moves(state, kernel, is_accepted.astype(jnp.int32), sweep_count=1)
    return _SweepResult(grid, windings, valid, info)


@jax.jit
def _run_fused_sweeps(*arguments: Any) -> _SweepResult:
    """Several sweeps in one GPU kernel, or in a loop where this is lowered for another platform."""
    keys, sweep_count, state, kernel = unify_placement(lax.stop_gradient(arguments))

    def run_gpu_kernel() -> _SweepResult:
        metric = Metric.from_lengths(state.lengths, state.boundary)
        step_bounds = _compute_step_bounds(state, kernel, metric)
        inputs = fused_sweeps.SweepInputs(
            key_words=jax.vmap(get_key_words)(keys),
            sweep_count=sweep_count,
            radii=kernel.engine.compact_radii(metric.pad_radii(state.radii)),
            step_bounds=step_bounds if jnp.ndim(kernel.steps) else list(step_bounds[:, 0]),
            metric=metric,
        )
        outputs = fused_sweeps.run_fused_sweeps(inputs, state.grid, state.windings, state.boundary)
        valid, info = _count_moves(state, kernel, outputs.accepted_counts, sweep_count)
        return _SweepResult(outputs.grid, outputs.windings, valid, info)

    def run_loop() -> _SweepResult:
        def add_sweep(index: Array, total: _SweepResult) -> _SweepResult:
            current_state, _ = _update_state(state, total)
            result = _run_unfused_sweep(keys[index], current_state, kernel)
            return result._replace(info=jax.tree.map(jnp.add, total.info, result.info))

        zeros = jnp.zeros_like(kernel.steps, jnp.int32)
        initial = _SweepResult(state.grid, state.windings, state.valid, Info(zeros, zeros))
        return lax.fori_loop(jnp.int32(0), sweep_count, add_sweep, initial)

    return kernel.engine.dispatch_kernel(run_gpu_kernel, run_loop)


def _compute_step_bounds(
    state: State, kernel: Metropolis, metric: Metric
) -> Float32[Array, "d #n"]:
    """The step size of each particle, or of all, in the grid spacings of each axis."""
    steps = metric.to_grid_units(jnp.asarray(kernel.steps))
    particle_steps = steps.at[state.species].get(mode="clip") if steps.ndim else steps[None]
    return metric.to_axis_units(particle_steps)


def _count_moves(
    state: State, kernel: Metropolis, accepted_counts: Int32[Array, " n"], sweep_count: Array | int
) -> tuple[Array, Info]:
    """Whether the state stays valid, and the info, from each particle's accepted moves."""
    steps = jnp.asarray(kernel.steps)
    if steps.ndim:
        is_member = state.species[None] == jnp.arange(len(steps), dtype=jnp.int32)[:, None]
        accepted_counts = jnp.where(is_member, accepted_counts[None], 0)
    else:
        is_member = jnp.ones_like(accepted_counts, bool)
    member_counts = is_member.sum(-1, dtype=jnp.int32)
    # A particle whose species has no step is not a member of any.
    is_valid = are_steps_valid(steps, state) & (member_counts.sum() == len(state.radii))
    info = Info(accepted_counts.sum(-1, dtype=jnp.int32), sweep_count * member_counts)
    return state.valid & is_valid, info


def check_fused_sweeps() -> bool:
    """The self-test of the fused kernel: three sweeps equal those of the "parallel" engine."""
    spheres, metric, boundary = make_crowded_system()
    lengths = metric.axis_scales * np.where(boundary.periodic, 1, 0.5).astype(np.float32)

    def is_correct(spheres: Spheres) -> Array:
        zeros = jnp.zeros_like(spheres.grid, jnp.int32)
        state = State(
            grid=spheres.grid,
            origin=spheres.grid,
            windings=zeros,
            velocities=zeros.view(jnp.float32),
            radii=spheres.radii / GRID_POINT_COUNT,
            species=zeros[0],
            lengths=jnp.asarray(lengths),
            valid=jnp.bool(True),
            sweep_count=zeros[0, 0],
            periodic=boundary.periodic,
        )
        keys = jax.random.split(jax.random.key(0), 3)
        actual, _ = metropolis(0.05, "shared_memory").run_fused_sweeps(keys, jnp.int32(3), state)
        reference_kernel = metropolis(0.05, "parallel")
        expected, _ = lax.scan(lambda state, key: reference_kernel(key, state), state, keys)
        return (actual.grid == expected.grid) & (actual.windings == expected.windings)

    return bool(np.all(jax.jit(jax.vmap(is_correct))(spheres)))
