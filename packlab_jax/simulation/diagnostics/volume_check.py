"""Whether the volume of a run at constant pressure is stationary."""

import numpy as np
import scipy
from jaxtyping import Float

from packlab_jax.observables import compressibility_factor
from packlab_jax.simulation import monitor
from packlab_jax.simulation.diagnostics.scales import compute_fractions
from packlab_jax.simulation.run_config import RunConfig, RunProgress
from packlab_jax.stats.convergence import (
    MIN_CHAINS,
    RUN_FALSE_ALARM,
    compute_pooled_time,
    has_shared_drift,
)
from packlab_jax.stats.estimate import compute_standard_error

_MIN_RELAXATION_TIMES = 5  # of the volume, that the recorded trace must span
_MIN_PRESSURE_TOLERANCE = 0.002  # relative; it allows for the bias of Z itself


def check_volume(config: RunConfig, progress: RunProgress) -> str | None:
    """Return a verdict, or None if the volume is fixed or in equilibrium."""
    if not config.has_variable_volume(progress.states):
        return None
    assert progress.production is not None and progress.burn_in_samples is not None
    burn_in_fractions = progress.burn_in_samples[0][..., monitor.PACKING_FRACTION]
    fractions = progress.production.values[0][..., monitor.PACKING_FRACTION].astype(float)
    mismatch = _describe_pressure_mismatch(config, progress, fractions)
    if _is_stationary(np.hstack([burn_in_fractions, fractions])) and not mismatch:
        return None
    cause = "under kernel;"
    if config.options.pressure is not None:
        cause = f"at pressure={config.options.pressure:g}{mismatch}; check its unit,"
    final_fraction = compute_fractions(progress.states).mean()
    burn_in = progress.completed_sweeps - config.options.sweeps
    return (
        f"drifting: the volume has not settled {cause} start nearer its density than"
        f" {final_fraction:.3f}, or pass a burn_in well above {burn_in:,}"
    )


def _is_stationary(fractions: Float[np.ndarray, "chains draws"]) -> bool:
    """Whether the packing fractions fluctuate without drift for enough relaxation times."""
    fractions = fractions[:, np.isfinite(fractions[0])]  # older checkpoints did not store them
    if not fractions.size:
        return True
    with np.errstate(invalid="ignore", divide="ignore"):
        return bool(
            fractions.shape[1] >= _MIN_RELAXATION_TIMES * compute_pooled_time(fractions)
            and np.ptp(fractions, 1).all()
            and not has_shared_drift(fractions)
        )


def _describe_pressure_mismatch(
    config: RunConfig, progress: RunProgress, fractions: Float[np.ndarray, "chains draws"]
) -> str:
    """Return the result of `_compare_pressures`, or "" if the run has no Z to compare."""
    assert progress.production is not None
    pressure = config.options.pressure
    states = progress.states
    # Z omits the contact of a particle with its own image, which a very short side allows.
    can_touch_image = np.min(states.lengths) <= 4 * np.max(states.radii)
    if not pressure or can_touch_image or not np.isfinite(fractions).all():
        return ""
    box_volumes = states.boundary.compute_volume(np.asarray(states.lengths, float))
    particle_volumes = box_volumes * compute_fractions(states)
    densities = fractions * config.scales.n / particle_volumes[:, None]
    mismatch = ""
    traces = progress.production.values[1:]
    for observable, values in zip(config.observables.values(), traces, strict=True):
        if observable.function == compressibility_factor():
            mismatch = _compare_pressures(values[..., 0], densities, pressure)
    return mismatch


def _compare_pressures(z: np.ndarray, densities: np.ndarray, pressure: float) -> str:
    """Test the identity ⟨Zρ⟩ = βP. Return "" if it holds, and otherwise a clause for a verdict."""
    ratios = z * densities / pressure
    if ratios.size < MIN_CHAINS:
        return ""
    error, degrees_of_freedom = compute_standard_error(ratios)
    quantile = -scipy.special.stdtrit(degrees_of_freedom, RUN_FALSE_ALARM / 2)
    if abs(ratios.mean() - 1) <= max(quantile * error, _MIN_PRESSURE_TOLERANCE):
        return ""
    return f", as Z is {z.mean():.4g} but βP/ρ is {pressure / densities.mean():.4g}"
