"""The traces and estimates of a finished run."""

import dataclasses
from typing import Any

import numpy as np

from packlab_jax.analysis import estimation
from packlab_jax.analysis.bound_observable import BoundObservable
from packlab_jax.observables.base import CurveObservable
from packlab_jax.packing import Packing
from packlab_jax.provenance import Assessment
from packlab_jax.simulation.run_config import RunConfig, RunProgress
from packlab_jax.stats.estimate import Estimate
from packlab_jax.stats.status import Status
from packlab_jax.units import attach_unit, make_read_only


def estimate_run(
    config: RunConfig, progress: RunProgress, final: Packing, assessment: Assessment
) -> tuple[dict[str, Any], dict[str, Estimate]]:
    """Return the traces and the estimates, each by the name of the observable."""
    start = config.start
    options = config.options
    production = progress.production
    assert production is not None and progress.burn_in_samples is not None
    has_variable_volume = config.has_variable_volume(progress.states)
    mean_values = production.compute_mean_values(options.thinning)
    traces = {}
    estimates = {}
    # Index 0 of the values is the monitor.
    for index, (name, observable) in enumerate(config.observables.items(), start=1):
        estimate, column = estimation.estimate_run_values(
            observable, progress.burn_in_samples[index], mean_values[index], final, assessment
        )
        if estimate.status is Status.NOT_FINITE:
            estimate = estimate.with_verdict(f"{estimate.verdict} for observable {name!r}")
        if observable.has_trace:
            trace = cast_to_float64(observable.extract_trace(production.values[index], column))
            length_power = observable.get_length_power(config.scales.dim)
            traces[name] = attach_unit(trace, start.unit, length_power)
            if options.thinning > 1:
                means = observable.extract_trace(mean_values[index], column)
                estimate = _rescale_tau(estimate, means, trace)
        estimate = estimation.apply_assessment(
            observable, estimate, assessment, len(start), options.sweeps
        )
        # Known volume moves refuse such a curve before any sweep, but a user kernel's cannot.
        if has_variable_volume and _needs_fixed_volume(observable):
            estimate = estimate.with_verdict(
                f"biased: kernel changed the box, so the points of {name!r} moved; measure it at a"
                " fixed volume"
            )
        estimates[name] = estimation.attach_units(observable, estimate, start, has_variable_volume)
    return traces, estimates


def cast_to_float64(trace: np.ndarray) -> np.ndarray:
    """Return `trace` read-only, and in float64 if it holds floats."""
    return make_read_only(trace.astype(float) if trace.dtype.kind == "f" else trace)


def _needs_fixed_volume(observable: BoundObservable) -> bool:
    function = observable.function
    return isinstance(function, CurveObservable) and not function.supports_variable_volume


def _rescale_tau(estimate: Estimate, means: np.ndarray, draws: np.ndarray) -> Estimate:
    """Convert the τ and effective size of block `means` to those of the measurements in them."""
    with np.errstate(invalid="ignore", divide="ignore"):
        ratio = means.var((0, 1)) / draws.var((0, 1))
        return dataclasses.replace(estimate, tau=estimate.tau * ratio, ess=estimate.ess / ratio)
