"""The text that describes a `Run`."""

from typing import TYPE_CHECKING

import numpy as np

from packlab_jax.core.arguments import has_units
from packlab_jax.packing import describe_packing
from packlab_jax.units import Length

if TYPE_CHECKING:
    from packlab_jax.simulation.run import Run

_MAX_LISTED_SPECIES = 16


def describe_run(run: "Run") -> list[str]:
    """Return the lines of `Run.description`."""
    system = describe_packing(run.final).replace("configuration", "chain")
    clauses = [f"{run.sweeps:,} sweeps after {run.burn_in:,} of burn-in"]
    if run.step_size is not None:
        clauses.append(f"step {_format_step(run.step_size)}")
    if run.collisions_per_particle is not None:
        clauses.append(f"{run.collisions_per_particle:.3g} collisions per particle and sweep")
    elif run.acceptance_rate is not None:
        clauses.append(f"{run.acceptance_rate:.1%} accepted")
    clauses.append(f"{run.diameters_travelled:.3g} diameters travelled")
    lines = [f"{system}, {run.phase}" if run.phase else system, "; ".join(clauses)]
    if run.swap_acceptance is not None:
        lines.append(f"Swaps: {run.swap_acceptance:.1%} accepted")
    if run.volume_acceptance is not None:
        lines.append(f"Volume moves: {run.volume_acceptance:.1%} accepted")
    species_rates = run.acceptance_by_species
    if species_rates is not None and 1 < len(species_rates) <= _MAX_LISTED_SPECIES:
        rates = ", ".join(f"{rate:.1%}" for rate in species_rates)
        distances = ", ".join(f"{distance:.3g}" for distance in run.travel_by_species)
        lines.append(f"By species: {rates} accepted; {distances} own diameters travelled")
    return lines


def list_notes(run: "Run") -> list[str]:
    """Return the lines of `Run.notes`."""
    notes = []
    if run.progress.is_burn_in_unfinished:
        notes.append(f"Burn-in stopped at its limit of {run.burn_in:,} sweeps, unsettled.")
    notes += dict.fromkeys(note for each in run.analysis.assessments for note in each.notes)
    if _has_correlated_frames(run):
        notes.append(
            "Frames are not independent. `measure` allows for that; to use them one by one,"
            " ask for fewer or run longer."
        )
    return notes


def _has_correlated_frames(run: "Run") -> bool:
    if run.frames is None or run.frames.shape[1] <= 1:
        return False
    frame_spacing = run.sweeps / run.frames.shape[1]
    correlation_sweeps = [2 * each.max_tau * run.interval for each in run.estimates.values()]
    correlation_sweeps += [each.relaxation_sweeps for each in run.analysis.assessments]
    return any(sweeps > frame_spacing for sweeps in correlation_sweeps)


def _format_step(step_size: Length) -> str:
    with np.printoptions(precision=4):
        return (
            f"{step_size:.4g~P}" if has_units(step_size) else np.array2string(np.array(step_size))
        )
