"""The attributes of a `Run`. Given a `RunAnalysis`, they need only NumPy."""

from typing import Any

import jax
import numpy as np

from packlab_jax import units
from packlab_jax.packing import Packing
from packlab_jax.packing_updates import attach_provenance, extract_displacements, move_to_grid
from packlab_jax.provenance import Assessment, Provenance
from packlab_jax.simulation import monitor
from packlab_jax.simulation.diagnostics import caging
from packlab_jax.simulation.results.analysis import RunAnalysis, analyze_run, make_final_provenance
from packlab_jax.simulation.results.estimates import cast_to_float64
from packlab_jax.simulation.run_config import RunConfig, RunProgress
from packlab_jax.simulation.sample_buffer import SampleBuffer
from packlab_jax.units import Length, attach_unit, make_read_only


def compute_attributes(
    config: RunConfig, progress: RunProgress, analysis: RunAnalysis | None
) -> dict[str, Any]:
    """Return the fields of the finished run by name. `analysis` is computed if it is None."""
    start = config.start
    options = config.options
    states = progress.states
    production = progress.production
    assert production is not None
    final = move_to_grid(
        start, np.asarray(states.grid), config.start_grid, np.asarray(states.lengths)
    )
    displacements = extract_displacements(final, states)
    if analysis is None:
        analysis = analyze_run(config, progress, final, displacements)
    distances = caging.compute_distances(final, displacements)
    msd = cast_to_float64(production.values[0][..., monitor.MSD])
    return {
        "final": attach_provenance(final, make_final_provenance(config, analysis.assessments)),
        "frames": _build_frames(config, production, analysis.assessments),
        "traces": analysis.traces,
        "estimates": analysis.estimates,
        "msd": attach_unit(msd, start.unit, 2),
        "displacements": displacements,
        "diameters_travelled": float(np.sqrt(np.mean(distances**2))) / config.scales.diameter,
        "acceptance_rate": _compute_local_acceptance(options.method, production),
        "acceptance_by_species": _compute_species_acceptance(config, production),
        "collisions_per_particle": _compute_collision_rate(options.method, production),
        "swap_acceptance": production.compute_acceptance_rate("swap"),
        "volume_acceptance": production.compute_acceptance_rate("volume_move"),
        "kernel_info": jax.tree.map(make_read_only, production.collect_kernel_info()),
        "step_size": _get_step_size(config, progress),
        "burn_in": progress.completed_sweeps - options.sweeps,
        "sweeps": options.sweeps,
        "interval": options.interval,
        "seed": options.seed,
        "config": config,
        "progress": progress,
        "analysis": analysis,
    }


def _build_frames(
    config: RunConfig, production: SampleBuffer, assessments: tuple[Assessment, ...]
) -> Packing | None:
    if not config.options.initial_frames:
        return None
    frames = move_to_grid(
        config.start, production.frame_grids, config.start_grid, production.frame_lengths
    )
    frame_sweeps = np.array(config.options.list_frame_sweeps(), int)
    chain_indices, sweeps = np.meshgrid(
        np.arange(len(config.start)), frame_sweeps, indexing="ij", copy=False
    )
    return attach_provenance(frames, Provenance(chain_indices, sweeps, assessments))


def _is_rejection_free(method: str, production: SampleBuffer) -> bool:
    """Whether the local move counts collisions, and not accepted moves."""
    return production.compute_acceptance_rate(method) is None


def _compute_local_acceptance(method: str | None, production: SampleBuffer) -> float | None:
    if method is None:
        return None
    if _is_rejection_free(method, production):
        return production.compute_completion_rate()
    return production.compute_acceptance_rate(method)


def _compute_collision_rate(method: str | None, production: SampleBuffer) -> float | None:
    if method is None or not _is_rejection_free(method, production):
        return None
    counts = production.sum_local_counts(method)
    return float(counts.events.sum() / counts.trials.sum())


def _compute_species_acceptance(config: RunConfig, production: SampleBuffer) -> np.ndarray | None:
    method = config.options.method
    if method is None or _is_rejection_free(method, production):
        return None
    counts = production.sum_local_counts(method)
    accepted = np.atleast_1d(counts.events)
    attempted = np.atleast_1d(counts.trials)
    if config.start.species.max() >= len(accepted):  # the species were not counted separately
        return None
    return make_read_only(accepted / np.where(attempted > 0, attempted, np.nan))


def _get_step_size(config: RunConfig, progress: RunProgress) -> Length | None:
    """Return the step as the caller gave it, or else as the local move has it."""
    if config.options.method is None:
        return None
    steps = np.asarray(progress.steps, float)
    unit = config.start.unit
    if config.step_size is not None:
        steps, unit = units.split_unit("step_size", config.step_size)
    return attach_unit(make_read_only(steps) if steps.ndim else float(steps), unit)
