"""Choosing the step and the length of the burn-in.

Both pool counts over chains on a fixed schedule of sweeps, so neither depends on the hardware.
"""

import enum
from typing import Any, NamedTuple

import numpy as np

from packlab_jax.chains.run import DEFAULT_INTERVAL
from packlab_jax.chains.tuning import compute_max_step
from packlab_jax.released_names import forward_released_names
from packlab_jax.runtime.progress import StageFactory
from packlab_jax.simulation import monitor
from packlab_jax.simulation.diagnostics import caging, scales
from packlab_jax.simulation.diagnostics.slow_waves import (
    Mobility,
    Wave,
    find_unrelaxed_waves,
    is_single_file,
)
from packlab_jax.simulation.execution.chain_scheduler import ChainScheduler
from packlab_jax.simulation.execution.chunk_planner import PhaseSchedule
from packlab_jax.simulation.execution.compiled_sampler import CompiledSampler
from packlab_jax.simulation.moves.registry import METHODS
from packlab_jax.simulation.moves.run_kernel import RunKernel
from packlab_jax.simulation.run_config import MAX_BURN_IN_DRAWS, RunConfig
from packlab_jax.simulation.sample_buffer import SampleBuffer
from packlab_jax.states.state import State
from packlab_jax.stats.block_accumulator import BlockAccumulator
from packlab_jax.stats.convergence import is_drifting
from packlab_jax.xla.arithmetic import ceil_divide

forward_released_names(__name__)

# The sweeps of each round of tuning. They grow, since acceptance changes while a start relaxes.
_TUNING_ROUNDS = (4, 4, 4, 8, 8, 16, 32, 64, 128, 256, 512, 1024)
_MAX_TUNING_ROUND_MOVES = 2**22  # for the rounds of over 32 sweeps
_TUNING_PARTICLES = 2**12  # in all pilot chains, of which there are at least two
_VOLUME_TUNING_ROUNDS = (2048,) * 8  # follow only while the volume still changes

# Limits of the automatic burn-in.
_MIN_SWEEPS = 640
_MAX_SWEEPS = 40_960
_MAX_MOVES = 2e8  # of each chain, so that a large system does not burn in for hours
_EXTENSION_FACTOR = 4  # of `_MAX_SWEEPS`, for a small and slow fluid
_MAX_EXTENDED_MOVES = 2e7
_VOLUME_SWEEPS_PER_PARTICLE = 64  # about a dozen relaxation times of the volume
_MIN_MSD = 0.5  # in squared diameters; about four structural relaxation times


def tune_step_size(
    sampler: CompiledSampler,
    kernel: RunKernel,
    states: State,
    config: RunConfig,
    start_stage: StageFactory,
) -> RunKernel:
    """Tune the step of the local move on pilot copies of some chains, which are then discarded.

    The run itself therefore has one step throughout, and passing that step reproduces it. On an
    accelerator the pilot is padded to a whole batch, which avoids compiling a second program.
    """
    method = config.options.method
    assert method is not None
    chain_count, n = states.radii.shape
    rows = slice(None, None, ceil_divide(chain_count, max(_TUNING_PARTICLES // n, 2)))
    pilot = ChainScheduler(sampler, states.chains(rows), config.keys[rows])
    max_step = compute_max_step(np.asarray(states.lengths, float), n)
    steps = np.minimum(np.asarray(kernel.get_steps(), float), max_step)
    rounds = [
        sweeps
        for sweeps in _TUNING_ROUNDS
        if sweeps <= 32 or sweeps * n * pilot.chain_count <= _MAX_TUNING_ROUND_MOVES
    ]
    report = start_stage("Tuning the step", sum(rounds) * pilot.chain_count)
    has_variable_volume = config.options.pressure is not None
    if has_variable_volume:
        rounds += _VOLUME_TUNING_ROUNDS
    volumes = []  # before each round
    for sweeps in rounds:
        if has_variable_volume:
            volumes.append(np.prod(pilot.gather_states().lengths, -1, dtype=float).mean())
        if sweeps in _VOLUME_TUNING_ROUNDS:
            if abs(np.log(volumes[-1] / volumes[-2])) < 0.05:
                break
            report = start_stage("Tuning the step", sweeps * pilot.chain_count)
        trial_kernel = kernel.with_steps(steps)
        buffer = pilot.run_phase(trial_kernel, PhaseSchedule(sweeps), report)
        counts = buffer.sum_local_counts(method)
        steps = METHODS[method].tune_steps(np.asarray(steps), *counts, max_step)
        has_converged = np.allclose(steps, trial_kernel.get_steps(), rtol=0.02, atol=0)
        if sweeps >= 128 and has_converged and not has_variable_volume:
            break
    return kernel.with_steps(np.asarray(steps))


class BurnInResult(NamedTuple):
    samples: list[Any]  # `SampleBuffer.values` of the second half, spaced like the draws
    is_unfinished: bool  # a limit stopped an automatic burn-in before equilibration


class _Equilibration(enum.Enum):
    """How far an automatic burn-in has progressed."""

    INSUFFICIENT = enum.auto()
    NEARLY_SUFFICIENT = enum.auto()  # particles diffuse, and `_EXTENSION_FACTOR` would be enough
    SUFFICIENT = enum.auto()  # for an error bar, though more sweeps would add a margin
    COMPLETE = enum.auto()


def run_burn_in(
    scheduler: ChainScheduler, kernel: RunKernel, config: RunConfig, start_stage: StageFactory
) -> BurnInResult:
    """Run the requested burn-in, or double its length until the chains are equilibrated."""
    interval = config.options.interval

    def run_until(total_sweeps: int, spacing: int) -> SampleBuffer:
        """Advance to `total_sweeps`, measuring every `spacing` sweeps of their second half."""
        remaining_sweeps = total_sweeps - scheduler.completed_sweeps
        title = f"Burn-in, to sweep {total_sweeps:,}"
        report = start_stage(title, remaining_sweeps * scheduler.chain_count)
        measured_sweeps = ceil_divide(total_sweeps, 2) // spacing * spacing
        scheduler.run_phase(kernel, PhaseSchedule(remaining_sweeps - measured_sweeps), report)
        phase = PhaseSchedule(measured_sweeps, measurement_interval=spacing)
        return scheduler.run_phase(kernel, phase, report)

    if config.options.burn_in is not None:
        buffer = run_until(config.options.burn_in, interval)
        return BurnInResult(_thin_samples(buffer, interval, interval), is_unfinished=False)

    total_sweeps = _MIN_SWEEPS
    while total_sweeps <= scheduler.completed_sweeps:  # a resumed run has passed these lengths
        total_sweeps *= 2
    while True:
        min_spacing = ceil_divide(total_sweeps, 2 * MAX_BURN_IN_DRAWS)
        spacing = max(min(interval, DEFAULT_INTERVAL), min_spacing)
        buffer = run_until(total_sweeps, spacing)
        states = scheduler.gather_states()
        status = _assess_equilibration(config, kernel, states, buffer, total_sweeps)
        if status is _Equilibration.COMPLETE or _is_at_limit(config, states, status, total_sweeps):
            is_sufficient = status in (_Equilibration.SUFFICIENT, _Equilibration.COMPLETE)
            return BurnInResult(_thin_samples(buffer, spacing, interval), not is_sufficient)
        total_sweeps *= 2


def _thin_samples(buffer: SampleBuffer, spacing: int, interval: int) -> list[Any]:
    """Thin values taken every `spacing` sweeps to about one per `interval`, keeping the last."""
    stride = ceil_divide(interval, spacing)
    max_count = max(int(buffer.sweep_counts[0]) // interval, 1)

    def thin_trace(trace: np.ndarray) -> np.ndarray:
        return trace[:, (trace.shape[1] - 1) % stride :: stride][:, -max_count:]

    return [
        table if isinstance(table, BlockAccumulator) else thin_trace(table)
        for table in buffer.values
    ]


def _assess_equilibration(
    config: RunConfig, kernel: RunKernel, states: State, buffer: SampleBuffer, sweeps: int
) -> _Equilibration:
    """Assess `sweeps` of burn-in, of which `buffer` holds the second half.

    The caller's observables play no part, so they never change the chain.
    """
    has_variable_volume = config.has_variable_volume(states)
    current_scales = scales.Scales.from_states(states)
    monitor_values = buffer.values[0]
    msd_unit = caging.compute_relaxation_msd(states, current_scales.diameter)
    msds = monitor_values[..., monitor.RELATIVE_MSD].mean(0, dtype=float) / msd_unit
    is_confined = is_single_file(states) or msds[-1] <= 1.2 * msds[0]

    # Acceptance falls as the pressure rises, and is an exact count.
    traces = [buffer.events_by_draw]
    if has_variable_volume:
        traces.append(monitor_values[..., monitor.PACKING_FRACTION])
    has_drift = any(
        is_drifting(np.nan_to_num(trace - trace[0, -1].astype(float))) for trace in traces
    )
    has_diffused = msds[-1] >= _MIN_MSD and not caging.is_aging(msds[-1], sweeps)
    if has_drift or not (has_diffused or is_confined):
        remaining_halves = 2 * (_EXTENSION_FACTOR * _MAX_SWEEPS / sweeps - 1)
        extrapolated_msd = msds[-1] + (msds[-1] - msds[0]) * remaining_halves
        is_near = extrapolated_msd > caging.MAX_AGING_COUNT and not has_variable_volume
        return _Equilibration.NEARLY_SUFFICIENT if is_near else _Equilibration.INSUFFICIENT

    final_msd = msds[-1] * msd_unit
    mobility = Mobility.from_buffer(
        current_scales, config.options, kernel.get_steps(), buffer, final_msd, sweeps
    )
    if not mobility.collective_diffusion:  # nothing moves, so more sweeps cannot help
        return _Equilibration.COMPLETE
    waves = find_unrelaxed_waves(config.start_grid, states, mobility, sweeps)
    if waves - {Wave.LABEL}:
        return _Equilibration.INSUFFICIENT

    n = current_scales.n
    is_long_enough = mobility.count_density_relaxations(sweeps) >= 12 or sweeps * n > 1e7
    if has_variable_volume and sweeps < _VOLUME_SWEEPS_PER_PARTICLE * n:
        is_long_enough = False
    site_msd = final_msd if config.options.swaps else None
    has_escaped = (
        msds[-1] >= 1
        and not caging.find_caged_groups(config.start_grid, states, site_msd).major_group
    )
    is_complete = is_long_enough and not waves and (is_confined or has_escaped)
    return _Equilibration.COMPLETE if is_complete else _Equilibration.SUFFICIENT


def _is_at_limit(config: RunConfig, states: State, status: _Equilibration, sweeps: int) -> bool:
    """Return whether an automatic burn-in must stop at `sweeps`, though it is not complete."""
    move_count = sweeps * config.scales.n
    if sweeps >= _MAX_SWEEPS:
        can_extend = sweeps < _EXTENSION_FACTOR * _MAX_SWEEPS and move_count < _MAX_EXTENDED_MOVES
        return not (can_extend and status is _Equilibration.NEARLY_SUFFICIENT)
    is_too_costly = sweeps > _MIN_SWEEPS and move_count > _MAX_MOVES
    return is_too_costly and not config.has_variable_volume(states)
