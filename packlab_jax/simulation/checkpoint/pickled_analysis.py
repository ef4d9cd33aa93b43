"""A `RunAnalysis` as built-in types and NumPy arrays, which a pickle stores beside the archive.

As in `schema.py`, each table maps a stored key to an attribute.
"""

from typing import Any

import jax
import numpy as np

from packlab_jax.analysis.bound_observable import BoundObservable
from packlab_jax.analysis.curve import Curve
from packlab_jax.core.arguments import has_units
from packlab_jax.observables.base import AxisLabels
from packlab_jax.provenance import Assessment
from packlab_jax.simulation.checkpoint.schema import restore_attributes, store_attributes
from packlab_jax.simulation.results.analysis import RunAnalysis
from packlab_jax.simulation.run_config import RunConfig
from packlab_jax.stats.estimate import Estimate
from packlab_jax.units import attach_unit, make_read_only

ASSESSMENT_KEYS = {
    "phase": "phase",
    "verdict": "verdict",
    "species_verdict": "species_verdict",
    "is_disordered": "is_disordered",
    "shares_long_waves": "shares_long_waves",
    "has_relaxed_waves": "has_relaxed_waves",
    "relaxation_sweeps": "relaxation_sweeps",
    "step_hint": "step_hint",
    "notes": "notes",
}
ESTIMATE_KEYS = {
    "mean": "mean",
    "standard_error": "standard_error",
    "interval": "interval",
    "tau": "tau",
    "ess": "ess",
    "rhat": "rhat",
    "verdict": "verdict",
    "phase": "phase",
}


def serialize_analysis(analysis: RunAnalysis) -> dict[str, Any]:
    """Return `analysis` without units, which follow from those of the run's start."""
    # Chains of one system share an assessment, which is stored once.
    indices = {each: index for index, each in enumerate(dict.fromkeys(analysis.assessments))}
    return {
        "crystallinity": analysis.crystallinity,
        "assessments": [store_attributes(each, ASSESSMENT_KEYS) for each in indices],
        "assessment_indices": [indices[each] for each in analysis.assessments],
        "traces": {name: _strip_unit(trace) for name, trace in analysis.traces.items()},
        "estimates": {name: _serialize_estimate(each) for name, each in analysis.estimates.items()},
    }


def restore_analysis(stored: dict[str, Any], config: RunConfig) -> RunAnalysis:
    """Invert `serialize_analysis` for the run with this `config`."""
    assessments = [
        Assessment(**restore_attributes(each, ASSESSMENT_KEYS)) for each in stored["assessments"]
    ]
    traces = {}
    for name, trace in stored["traces"].items():
        length_power = config.observables[name].get_length_power(config.scales.dim)
        traces[name] = attach_unit(make_read_only(trace), config.start.unit, length_power)
    crystallinity: np.ndarray | None = stored["crystallinity"]
    return RunAnalysis(
        crystallinity=None if crystallinity is None else make_read_only(crystallinity),
        assessments=tuple(assessments[index] for index in stored["assessment_indices"]),
        traces=traces,
        estimates={
            name: _restore_estimate(each, config.observables[name], config)
            for name, each in stored["estimates"].items()
        },
    )


def _serialize_estimate(estimate: Estimate) -> dict[str, Any]:
    stored = store_attributes(estimate, ESTIMATE_KEYS)
    if isinstance(estimate, Curve):
        stored |= {"x": estimate.x, "x_label": estimate.names.x, "y_label": estimate.names.y}
    return jax.tree.map(_strip_unit, stored)


def _restore_estimate(
    stored: dict[str, Any], observable: BoundObservable, config: RunConfig
) -> Estimate:
    unit = config.start.unit
    attributes = restore_attributes(stored, ESTIMATE_KEYS)
    estimate = Estimate(**attributes)
    if "x" in stored:
        x = attach_unit(stored["x"], unit, observable.function.x_length_power)
        estimate = Curve(**attributes, x=x, names=AxisLabels(stored["x_label"], stored["y_label"]))
    length_power = observable.get_length_power(config.scales.dim)
    return estimate.with_unit(unit**length_power) if length_power and unit is not None else estimate


def _strip_unit(value: Any) -> Any:
    return value.magnitude if has_units(value) else value
