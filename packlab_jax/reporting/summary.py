"""The estimates, curves and properties that are reported for a run or a packing."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from packlab_jax import __version__, units
from packlab_jax.analysis import default_analysis
from packlab_jax.analysis.curve import Curve
from packlab_jax.core.arguments import has_units
from packlab_jax.packing import Packing, extract_metadata
from packlab_jax.rendering.text_tables import Rows, make_estimate_rows
from packlab_jax.simulation.checkpoint.schema import serialize_config
from packlab_jax.simulation.run import Run
from packlab_jax.simulation.run_config import get_library_versions
from packlab_jax.simulation.run_frames import select_frames
from packlab_jax.stats.convergence import MIN_CHAINS
from packlab_jax.stats.estimate import Estimate

_RESULT_ATTRIBUTES = (
    "acceptance_rate",
    "acceptance_by_species",
    "collisions_per_particle",
    "swap_acceptance",
    "volume_acceptance",
    "diameters_travelled",
    "crystallinity",
    "phase",
)


@dataclasses.dataclass(frozen=True)
class AnalysisSummary:
    """The default analysis of a run or a packing. It is measured once, on first access.

    Attributes:
        source: The run or the configurations to analyze.
        cutoff: The longest bond for the bond order of a packing [length]; None for the first shell.
        origin: Properties of the file that a packing was read from, which `facts` includes.
    """

    source: Run | Packing
    cutoff: units.Length | None = None
    origin: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def run(self) -> Run | None:
        return self.source if isinstance(self.source, Run) else None

    @functools.cached_property
    def packings(self) -> Packing:
        return select_frames(self.source)

    @functools.cached_property
    def _results(self) -> dict[str, Any]:
        """Each curve by name and, except for a run, the "bond_orders"."""
        measurements: dict[str, Callable[[Packing], Any]] = {}
        if self.run is None:  # first, since it takes longest to compile
            measurements["bond_orders"] = functools.partial(
                default_analysis.measure_bond_orders, cutoff=self.cutoff
            )
        for name in default_analysis.list_curve_names(self.packings):
            measurements[name] = functools.partial(default_analysis.measure_curve, name=name)
        return default_analysis.run_measurements(self.packings, measurements)

    @property
    def estimates(self) -> Mapping[str, Estimate]:
        return self.run.estimates if self.run else self._results["bond_orders"]

    @property
    def estimate_rows(self) -> Rows:
        """The table of estimates. Under `MIN_CHAINS` configurations give only values."""
        rows = make_estimate_rows(self.estimates, self.run.interval if self.run else None)
        if self.run or math.prod(self.packings.shape) >= MIN_CHAINS:
            return rows
        return [["observable", "value"], *(row[:2] for row in rows[1:])] if rows else []

    @property
    def tau_unit(self) -> tuple[str, int]:
        """The label of a reported autocorrelation time, and the factor from draws to its unit."""
        return ("tau_sweeps", self.run.interval) if self.run else ("tau_frames", 1)

    @property
    def curves(self) -> dict[str, Curve]:
        return {name: value for name, value in self._results.items() if isinstance(value, Curve)}

    @property
    def notes(self) -> list[str]:
        omissions = default_analysis.explain_omissions(self.packings, self.cutoff)
        return (self.run.notes if self.run else []) + omissions

    @property
    def peak_descriptions(self) -> list[str]:
        """One sentence on the maximum of each curve."""
        return [
            default_analysis.describe_peak(curve, self.packings, name)
            for name, curve in self.curves.items()
        ]

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        """The properties and settings, as JSON values. Lengths are in `length_unit`."""
        if self.run is None:
            facts = {
                **default_analysis.describe_system(self.packings),
                **self.origin,
                "configurations": math.prod(self.packings.shape),
                **default_analysis.describe_contacts(self.packings),
            }
        else:
            facts = default_analysis.describe_system(self.run.final) | _describe_run(self.run)
        return _to_json_values(
            {"version": __version__, **facts, "versions": get_library_versions()}
        )

    def to_json(self) -> str:
        """Return one JSON object with the facts, notes, estimates and, for a packing, curves."""
        results: dict[str, Any] = {
            "notes": self.notes,
            "estimates": self._serialize_estimates(self.estimates),
        }
        if self.run is None:
            results["curves"] = self._serialize_estimates(self.curves)
        return json.dumps(self.facts | _to_json_values(results), indent=2)

    def _serialize_estimates(self, estimates: Mapping[str, Estimate]) -> dict[str, Any]:
        """Return the fields of each estimate, with `tau` converted to `tau_unit`."""
        tau_label, tau_factor = self.tau_unit
        serialized = {}
        for name, estimate in estimates.items():
            fields = {
                key: value for key, value in vars(estimate).items() if key not in ("names", "tau")
            }
            serialized[name] = fields | {tau_label: estimate.tau * tau_factor}
        return serialized


def _describe_run(run: Run) -> dict[str, Any]:
    options = run.config.options
    mean_box = {}
    if run.config.has_variable_volume(run.progress.states):
        mean_box = {
            "packing_fraction": np.mean(run.final.packing_fraction),
            "lengths": np.atleast_2d(extract_metadata(run.final).lengths).mean(0),
        }
    step_size = None
    if run.step_size is not None:
        step_size, unit = units.split_unit("step_size", run.step_size)
        step_size = step_size * units.compute_conversion_factor(unit, run.final.unit)
    header, _ = serialize_config(run.config)
    return {
        **mean_box,
        "id": header["id"],
        **_describe_origin(run),
        "chains": len(run.final),
        "sweeps": run.sweeps,
        "burn_in": run.burn_in,
        "interval": run.interval,
        "seed": run.seed,
        "measurement_interval": run.measurement_interval,
        "step_size": step_size,
        "frames": options.frame_count,
        "method": options.method,
        "swaps": options.swaps,
        "pressure": options.pressure,
        "engine": run.config.engine,
        "x64": options.x64,
        **{name: getattr(run, name) for name in _RESULT_ATTRIBUTES},
    }


def _describe_origin(run: Run) -> dict[str, Any]:
    """Return the run's metadata, with its kernel and the complete command that repeats it."""
    options = run.config.options
    origin = dict(run.config.metadata)
    if run.config.kernel is not None:
        origin["kernel"] = json.dumps(run.config.kernel.description)
    initial_versions = origin.pop("versions")
    if initial_versions != get_library_versions():
        origin["begun_with_versions"] = initial_versions
    if "command" in origin:  # it is stored without the options that an extension changes
        origin["command"] += (
            f" --sweeps {run.sweeps} --interval {run.interval} --frames {options.frame_count}"
        )
        if options.measurement_interval:
            origin["command"] += f" --measurement-interval {options.measurement_interval}"
    return origin


def _to_json_values(values: dict[str, Any]) -> dict[str, Any]:
    """Drop units, and convert arrays to lists and non-finite numbers, which JSON lacks, to None."""
    text = json.dumps(values, default=lambda value: value.m if has_units(value) else value.tolist())
    json_values: dict[str, Any] = json.loads(text, parse_constant=lambda _: None)
    return json_values
