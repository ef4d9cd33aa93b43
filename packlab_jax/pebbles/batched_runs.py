"""Averaging a kernel's tally over many runs, in memory that is independent of their length."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, UInt32

from packlab_jax.chains.run import run_chains
from packlab_jax.core.arguments import check_count, check_key
from packlab_jax.xla.arithmetic import ceil_divide
from packlab_jax.xla.platforms import dispatch_by_platform, get_default_device, uses_cpu_program

MAX_TRIALS = 2**36
MAX_RUNS = 2**24

_MAX_MOVES_PER_DRAW = 2**30  # so that the counts of one draw fit in int32
# A CPU vectorizes over many runs, in sweeps that fit in its cache, and executes few runs serially.
_MIN_VECTORIZED_RUNS = 32
_VECTORIZED_SWEEP_MOVES = 64
_SERIAL_SWEEP_MOVES = 4096
_CPU_BATCH_SIZE = 248  # runs; a power of two would map their arrays to the same cache sets
_ACCELERATOR_BATCH_MOVES = 2**24  # in memory at once


class _BatchPlan(NamedTuple):
    """The static sizes of the compiled program. A sweep is one call of the kernel."""

    trials: int
    runs: int
    batch_count: int
    moves_per_sweep: int


class _Stage(NamedTuple):
    """The arguments of one call of `run_chains`."""

    moves_per_sweep: int
    sweep_count: int
    sweeps_per_draw: int


def compute_mean_tally(
    key: PRNGKeyArray,
    kernel: Any,
    start: PyTree,
    trials: int,
    runs: int,
    serial_tally_size: int = 0,
) -> Float[Array, "runs ..."]:
    """Compute each run's tally over `trials` moves from `start`, divided by `trials`.

    Args:
        key: One random key for all runs.
        kernel: A dataclass with a `moves` field, which is replaced, and a `tally` in its info.
        start: The initial state of every run.
        trials: The number of moves per run.
        runs: The number of independent runs.
        serial_tally_size: The size of a tally that is too large to vectorize over runs, or 0.
            A sweep has at least that many moves.
    """
    key = check_key(key)
    trials = check_count("trials", trials, minimum=1, maximum=MAX_TRIALS)
    runs = check_count("runs", runs, minimum=1, maximum=MAX_RUNS)
    if runs >= _MIN_VECTORIZED_RUNS and not serial_tally_size:
        moves_per_sweep = _VECTORIZED_SWEEP_MOVES
    else:
        moves_per_sweep = max(_SERIAL_SWEEP_MOVES, serial_tally_size)
    if uses_cpu_program(get_default_device()):
        max_batch_size = _CPU_BATCH_SIZE
    else:
        max_batch_size = _ACCELERATOR_BATCH_MOVES // moves_per_sweep
    plan = _BatchPlan(trials, runs, ceil_divide(runs, max_batch_size), moves_per_sweep)
    return _run_batches(key, kernel, start, plan)


@jax.jit(static_argnums=3)
def _run_batches(
    key: PRNGKeyArray, kernel: Any, start: PyTree, plan: _BatchPlan
) -> Float[Array, "runs ..."]:
    batch_size = ceil_divide(plan.runs, plan.batch_count)

    def run_batch(run_indices: UInt32[Array, " batch"]) -> Float[Array, "batch ..."]:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, run_indices)
        states = jax.tree.map(lambda leaf: lax.broadcast(leaf, (batch_size,)), start)
        total: Any = 0.0
        first_sweep = 0
        for stage in _plan_stages(plan):
            sweep = dataclasses.replace(kernel, moves=stage.moves_per_sweep)
            if plan.moves_per_sweep != _VECTORIZED_SWEEP_MOVES:
                sweep = Partial(_call_serially_on_cpu, sweep)
            states, _, info = run_chains(
                keys,
                sweep,
                states,
                stage.sweep_count,
                interval=stage.sweeps_per_draw,
                first_sweep=first_sweep,
            )
            total += info.tally.astype(float).sum(1)
            first_sweep += stage.sweep_count
        return total / float(plan.trials)

    # The last batch is padded with extra runs, which are then dropped.
    run_indices = jnp.arange(plan.batch_count * batch_size, dtype=jnp.uint32)
    means = lax.map(run_batch, run_indices.reshape(plan.batch_count, batch_size))
    return means.reshape(-1, *means.shape[2:])[: plan.runs]


def _plan_stages(plan: _BatchPlan) -> list[_Stage]:
    """Split the trials into full draws, then the remaining sweeps, then the remaining moves."""
    sweeps_per_draw = _MAX_MOVES_PER_DRAW // plan.moves_per_sweep
    sweep_count, remaining_moves = divmod(plan.trials, plan.moves_per_sweep)
    remaining_sweeps = sweep_count % sweeps_per_draw
    stages = [
        _Stage(plan.moves_per_sweep, sweep_count - remaining_sweeps, sweeps_per_draw),
        _Stage(plan.moves_per_sweep, remaining_sweeps, sweeps_per_draw=remaining_sweeps),
        _Stage(remaining_moves, sweep_count=1, sweeps_per_draw=1),
    ]
    return [stage for stage in stages if stage.moves_per_sweep and stage.sweep_count]


def _call_serially_on_cpu(kernel: Any, key: PRNGKeyArray, state: PyTree) -> Any:
    """Call `kernel` so that, under `vmap`, a CPU runs the chains one after another."""

    def call_kernel(kernel: Any, key: PRNGKeyArray, state: PyTree, is_cpu_program: bool) -> Any:
        return kernel(key, state)

    return dispatch_by_platform(call_kernel)(kernel, key, state)
