"""Converting a `Run` that release 5fe3b2b pickled into an archive of format 1 or 2.

That pickle holds named tuples, by position. `released_names` directs it to the stand-ins below,
whose fields are those of the release, and which were also its stored keys.
"""

import collections
from typing import Any

import numpy as np

from packlab_jax import units
from packlab_jax.core.arguments import has_units
from packlab_jax.packing_updates import get_idle_run_counts
from packlab_jax.provenance import Assessment
from packlab_jax.simulation.checkpoint.archive import Archive, Arrays
from packlab_jax.simulation.checkpoint.schema import STATE_KEYS
from packlab_jax.simulation.results.analysis import RunAnalysis

_UNASSESSED_NOTE = (
    "Not assessed: an earlier release computed these estimates, and a forked process cannot test"
    " the chains for equilibrium. Load that pickle in a process that was not forked."
)

Plan = collections.namedtuple(
    "Plan", "start grid scales keys settings step_size engine measurements origin"
)
Position = collections.namedtuple(
    "Position", "states steps is_tuned sweeps evidence kept unfinished"
)
Scales = collections.namedtuple("Scales", "diameter packing_fraction longest_wave n dim")
Tally = collections.namedtuple("Tally", "sums squares counts")
# The fields with defaults are missing from pickles of the time of format 1.
Settings = collections.namedtuple(
    "Settings",
    "seed sweeps burn_in interval frames first_sweeps method x64 swaps pressure",
    defaults=[False, None],
)
Record = collections.namedtuple(
    "Record",
    "sweeps accepted attempted accepted_by_draw readings frames"
    " frame_lengths others collision_sums",
    defaults=[None, None, None],
)


class Measurement:
    """An observable was pickled as `Measurement.restored(stored_form)`; keep that stored form."""

    restored = dict


def convert_to_archive(attributes: dict[str, Any]) -> Archive:
    """Return the archive of the finished run that had these `attributes`."""
    plan = attributes["plan"]
    position = attributes["position"]
    start = plan.start
    lengths = {"positions": start.positions, "radii": start.radii, "box": start.box.lengths}
    arrays = {f"start/{key}": units.split_unit(key, length)[0] for key, length in lengths.items()}
    arrays["start/species"] = start.species
    arrays["start/idle_runs"] = np.asarray(get_idle_run_counts(start), np.int64)
    arrays["keys"] = plan.keys
    arrays["steps"] = position.steps
    for key, attribute in STATE_KEYS.items():
        arrays[f"state/{key}"] = getattr(position.states, attribute)
    arrays["state/velocities"] = position.states.velocities
    arrays |= _flatten_arrays(position.evidence, "evidence")
    arrays |= _flatten_arrays(position.kept, "kept")

    step_size = None
    if plan.step_size is not None:
        lengths["step_size"] = plan.step_size
        step_size = units.split_unit("step_size", plan.step_size)[0].tolist()
    unit_names = {key: f"{length.units:D}" for key, length in lengths.items() if has_units(length)}
    run = {"units": unit_names, "step_size": step_size, "observables": plan.measurements}
    header = {
        "version": 2 if "kept/others" in arrays else 1,
        "run": run | plan.settings._asdict(),
        "periodic": start.box.periodic,
        "engine": plan.engine,
        "origin": plan.origin,
        "is_tuned": position.is_tuned,
        "sweeps_done": position.sweeps,
    }
    return header, arrays


def extract_analysis(attributes: dict[str, Any]) -> RunAnalysis:
    """Return the traces and estimates that the release computed. It did not assess the chains."""
    return RunAnalysis(
        crystallinity=attributes.get("crystallinity"),  # present if it was read before pickling
        assessments=(Assessment(notes=(_UNASSESSED_NOTE,)),) * len(attributes["final"]),
        traces=attributes["traces"],
        estimates=attributes["estimates"],
    )


def _flatten_arrays(node: Any, key: str) -> Arrays:
    """Return the arrays in nested lists and named tuples, under keys like "kept/readings/0"."""
    if not isinstance(node, list | tuple):
        return {} if node is None else {key: node}
    names = getattr(node, "_fields", range(len(node)))
    arrays: Arrays = {}
    for name, child in zip(names, node, strict=True):
        arrays |= _flatten_arrays(child, f"{key}/{name}")
    return arrays
