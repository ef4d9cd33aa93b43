"""Combining the diagnostics into one assessment per chain. docs/error-bars.md lists the tests."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from packlab_jax import units
from packlab_jax.core.fixed_point import compute_drift
from packlab_jax.packing import Packing, extract_metadata, is_single_system, strip_units
from packlab_jax.provenance import Assessment, History
from packlab_jax.simulation import monitor
from packlab_jax.simulation.diagnostics import caging, phases
from packlab_jax.simulation.diagnostics.scales import Scales, has_unlike_particles
from packlab_jax.simulation.diagnostics.slow_waves import Mobility, Wave, find_unrelaxed_waves
from packlab_jax.simulation.diagnostics.user_kernel_check import check_user_kernel
from packlab_jax.simulation.diagnostics.volume_check import check_volume
from packlab_jax.simulation.run_config import RunConfig, RunProgress
from packlab_jax.simulation.sample_buffer import SampleBuffer
from packlab_jax.states.state import State
from packlab_jax.stats.convergence import has_shared_drift

_TRANSIENT_FRACTION = 1 / 8  # of the production; the drift tests detect a transient this short
_LONG_RUN_FACTOR = 4  # a run this many times longer than an unfinished burn-in is tested by itself
_MAX_JAM_RATE = 1e-6  # of event chains; not zero, since a cell can leave a sliver beside a wall
_MIN_ACCEPTANCE = 0.02
_MAX_ACCEPTANCE = 0.9
_MAX_SYSTEMS = 256


class _System(NamedTuple):
    """The finished chains that share one box and one packing fraction."""

    config: RunConfig
    progress: RunProgress
    final: Packing
    crystallinity: Float[np.ndarray, " chains"]
    production_msds: Float[np.ndarray, " chains"]  # about the center of mass [length²]

    @property
    def burn_in(self) -> int:
        return self.progress.completed_sweeps - self.config.options.sweeps

    @property
    def buffer(self) -> SampleBuffer:
        assert self.progress.production is not None
        return self.progress.production


class _SlowModes(NamedTuple):
    """The results of the tests on one system."""

    mobility: Mobility
    unrelaxed_waves: set[Wave]
    caged: caging.Caging
    phase: phases.Phase
    can_form_glass: bool
    relaxation_count: float  # the MSD in units of `caging.compute_relaxation_msd`
    is_aging: bool


def assess_chains(
    config: RunConfig,
    progress: RunProgress,
    final: Packing,
    crystallinity: Float[np.ndarray, " chains"],
    displacements: units.Length,
) -> tuple[Assessment, ...]:
    """Return, for each chain, the joint assessment of all chains that sample the same system.

    `displacements` is the result of `extract_displacements` for `final`.
    """
    msds = _compute_production_msds(final, displacements)
    all_chains = _System(config, progress, final, crystallinity, msds)
    if is_single_system(config.start, config.has_variable_volume(progress.states)):
        return (_assess_system(all_chains),) * len(final)
    system_indices = _compute_system_indices(config.start)
    system_count = system_indices.max() + 1
    if system_count > _MAX_SYSTEMS:
        verdict = f"chains differ: over {_MAX_SYSTEMS} systems are not assessed, so sample fewer"
        return (Assessment(verdict=verdict),) * len(final)
    assessments = [
        _assess_system(_select_chains(all_chains, np.flatnonzero(system_indices == index)))
        for index in range(system_count)
    ]
    return tuple(assessments[index] for index in system_indices)


def _compute_production_msds(
    final: Packing, displacements: units.Length
) -> Float[np.ndarray, " chains"]:
    """Return each chain's MSD about its center of mass, in the squared unit of the radii."""
    values, unit = units.split_unit("displacements", displacements)
    drift = compute_drift(values, final.box.boundary)
    msds = np.zeros(len(values))
    for axis in range(values.shape[-1]):  # one axis at a time, to limit the memory
        msds += np.square(values[..., axis] - drift[..., axis]).mean(-1)
    return msds * units.compute_conversion_factor(unit, final.unit) ** 2


def _compute_system_indices(start: Packing) -> Int[np.ndarray, " chains"]:
    """Number the distinct pairs of box and packing fraction, and return each chain's number."""
    lengths = extract_metadata(start).lengths
    lengths = np.broadcast_to(lengths, (len(start), lengths.shape[-1]))
    fractions = np.broadcast_to(start.packing_fraction, len(start))
    _, indices = np.unique(np.column_stack([lengths, fractions]), axis=0, return_inverse=True)
    return indices.ravel()


def _select_chains(system: _System, indices: Int[np.ndarray, " selected"]) -> _System:
    config = system.config
    progress = system.progress
    states, burn_in_samples, production = jax.tree.map(
        lambda leaf: leaf[indices], (progress.states, progress.burn_in_samples, progress.production)
    )
    return _System(
        config._replace(start=config.start[indices], start_grid=config.start_grid[indices]),
        progress._replace(states=states, burn_in_samples=burn_in_samples, production=production),
        system.final[indices],
        system.crystallinity[indices],
        system.production_msds[indices],
    )


def _assess_system(system: _System) -> Assessment:
    history = _get_history(system.config, system.progress.states)
    step_hint = _describe_poor_step(system.config, system.buffer)
    modes = _analyze_slow_modes(system, history, has_poor_step=step_hint is not None)
    hint = step_hint or _make_burn_in_hint(system, modes.phase)

    species_verdict = _describe_caging(modes.caged.minor_group, system.config, step_hint)
    if Wave.LABEL in modes.unrelaxed_waves:
        species_verdict = f"unmixed: the species have not mixed; pass swaps=True, or {hint}"
    notes = [modes.phase.note] if modes.phase.note else []
    if group := modes.caged.major_group or modes.caged.minor_group:
        notes.append(f"Caged: most {group} moved less than a diameter from the start.")
    assessment = Assessment(
        phase=modes.phase.name,
        verdict=_choose_verdict(system, modes, step_hint, hint),
        species_verdict=species_verdict,
        is_disordered=not modes.phase.is_requested_crystal,
        relaxation_sweeps=system.progress.completed_sweeps / max(modes.relaxation_count, 1e-6),
        step_hint=step_hint,
        notes=tuple(notes),
    )
    return _add_wave_relaxation(assessment, system, modes.mobility, history)


def _analyze_slow_modes(system: _System, history: History, has_poor_step: bool) -> _SlowModes:
    """Test the long waves, the caging and the aging, and identify the phase."""
    config = system.config
    progress = system.progress
    states = progress.states
    sweeps = progress.completed_sweeps
    total_msd, recent_msd = _compute_relative_msds(system)
    scales = Scales.from_states(states)
    mobility = Mobility.from_buffer(
        scales, config.options, progress.steps, system.buffer, total_msd, sweeps
    )
    can_form_glass = phases.can_form_glass(states, history)
    msd_unit = caging.compute_relaxation_msd(states, scales.diameter)

    # These test for decorrelation from the start, which a start in equilibrium does not need.
    caged = caging.Caging()
    waves = set()
    if not history.is_equilibrated:
        waves = _find_waves(config, progress, mobility)
        if can_form_glass or has_poor_step:
            site_msd = total_msd if config.options.swaps else None
            caged = caging.find_caged_groups(config.start_grid, states, site_msd)

    phase = phases.identify_phase(
        config.start,
        system.final,
        system.crystallinity,
        history,
        is_caged=bool(caged.major_group),
        recent_msd=recent_msd / msd_unit if can_form_glass else np.inf,
    )
    if phase.is_requested_crystal and not has_poor_step:
        caged = caging.Caging()
    must_diffuse = can_form_glass and phase.name != "crystal"
    relaxation_count = total_msd / msd_unit if must_diffuse else np.inf
    can_age = phase.name == "fluid" and not history.is_equilibrated
    is_aging = can_age and caging.is_aging(relaxation_count, sweeps)
    return _SlowModes(mobility, waves, caged, phase, can_form_glass, relaxation_count, is_aging)


def _choose_verdict(
    system: _System, modes: _SlowModes, step_hint: str | None, hint: str
) -> str | None:
    """Return the verdict of the first failed test, trying the more specific causes first."""
    config = system.config
    progress = system.progress
    can_be_glass = modes.can_form_glass and not modes.phase.is_requested_crystal
    verdict = (
        _check_event_chains(system.buffer)
        or check_volume(config, progress)
        or check_user_kernel(config, progress, system.final, can_be_glass)
        or modes.phase.verdict
        or _describe_caging(modes.caged.major_group, config, step_hint)
    )
    if verdict:
        return verdict
    if Wave.DENSITY in modes.unrelaxed_waves:
        return f"drifting: the longest density waves have not relaxed; {hint}"
    if Wave.SIZE in modes.unrelaxed_waves:
        return f"unmixed: the sizes have not mixed; pass swaps=True, or {hint}"
    if progress.is_burn_in_unfinished and config.options.sweeps < _LONG_RUN_FACTOR * system.burn_in:
        return f"drifting: the automatic burn-in stopped at its limit; {hint}"
    if modes.is_aging:
        sweeps = progress.completed_sweeps
        return f"drifting: so slow a fluid is still ageing after {sweeps:,} sweeps; {hint}"
    if has_shared_drift(system.buffer.events_by_draw):
        return f"drifting: the rate of accepted moves or collisions is not stationary; {hint}"
    return None


def _make_burn_in_hint(system: _System, phase: phases.Phase) -> str:
    if phase.is_requested_crystal and system.config.options.burn_in is None:
        return "a crystal with vacancies or strain anneals slowly, so start from a perfect one"
    return f"pass a burn_in well above {system.burn_in:,}"


def _get_history(config: RunConfig, states: State) -> History:
    """Return the history of the starts, allowing for duplicate starts and a variable volume."""
    history = config.start_history
    has_copies = len({grid.tobytes() for grid in config.start_grid}) < len(config.start_grid)
    is_correlated = history.is_correlated or has_copies
    is_continued = not is_correlated and not config.has_variable_volume(states)
    return History(is_correlated, history.is_disordered, history.is_equilibrated and is_continued)


def _compute_relative_msds(system: _System) -> tuple[float, float]:
    """Return the MSD about the center of mass since the start, and since mid burn-in."""
    assert system.progress.burn_in_samples is not None
    production_msd = float(system.production_msds.mean())
    trace = system.progress.burn_in_samples[0][..., monitor.RELATIVE_MSD].mean(0, dtype=float)
    if not trace.size:
        return production_msd, production_msd
    total_msd = production_msd + trace[-1]
    return float(total_msd), float(total_msd - trace[0])


def _find_waves(config: RunConfig, progress: RunProgress, mobility: Mobility) -> set[Wave]:
    """Return the kinds of wave that were out of equilibrium when the production began."""
    states = progress.states
    if not config.options.swaps:  # with swaps, `origin` is that of a site, and not of a particle
        states = states.replace_unchecked(grid=states.origin)
    elapsed_sweeps = progress.completed_sweeps - (1 - _TRANSIENT_FRACTION) * config.options.sweeps
    return find_unrelaxed_waves(config.start_grid, states, mobility, elapsed_sweeps)


def _add_wave_relaxation(
    assessment: Assessment, system: _System, mobility: Mobility, history: History
) -> Assessment:
    """Record whether the burn-in spanned enough relaxation times of the longest waves."""
    states = system.progress.states
    # More chains resolve a smaller remainder of the start.
    required_count = 2 + np.log(len(states.grid)) / 2
    density_count = mobility.count_density_relaxations(system.burn_in)
    slowest_count = density_count
    is_mixture = has_unlike_particles(np.asarray(states.radii), np.asarray(states.species))
    if is_mixture and not (mobility.has_swaps or mobility.is_solid) and density_count:
        slowest_count *= mobility.self_diffusion / mobility.collective_diffusion
    is_shared = bool(history.is_correlated and slowest_count < required_count)
    is_relaxed = bool(density_count >= required_count) and not is_shared and mobility.is_reliable
    return dataclasses.replace(
        assessment, shares_long_waves=is_shared, has_relaxed_waves=is_relaxed
    )


def _describe_poor_step(config: RunConfig, buffer: SampleBuffer) -> str | None:
    """Return a hint if the caller chose a Metropolis step at which some species hardly moves."""
    is_tuned = config.step_size is None and config.kernel is None
    if is_tuned or config.options.method != "metropolis":
        return None
    counts = buffer.sum_local_counts("metropolis")
    accepted = np.ravel(counts.events)
    attempted = np.ravel(counts.trials)
    rates = accepted[attempted > 0] / attempted[attempted > 0]
    poor_rates = rates[(rates < _MIN_ACCEPTANCE) | (rates > _MAX_ACCEPTANCE)]
    if not poor_rates.size:
        return None
    if config.kernel is not None:
        return f"the step_size in kernel has {poor_rates[0]:.2%} of moves accepted, so aim for 35%"
    return f"step_size={config.step_size} has {poor_rates[0]:.2%} of moves accepted, so omit it"


def _describe_caging(group: str | None, config: RunConfig, step_hint: str | None) -> str | None:
    if group is None:
        return None
    is_mixture = np.ptp(strip_units(config.start).radii) > 0
    swap_hint = "pass swaps=True, " if is_mixture and not config.options.swaps else ""
    hint = step_hint or f"{swap_hint}increase burn_in, or lower packing_fraction"
    return f"caged: most {group} have not left their positions in the start; {hint}"


def _check_event_chains(buffer: SampleBuffer) -> str | None:
    completion_rate = buffer.compute_completion_rate()
    if completion_rate is None or completion_rate >= 1 - _MAX_JAM_RATE:
        return None
    return "jammed: event chains could not finish, so lower packing_fraction or step_size"
