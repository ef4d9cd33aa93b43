"""From the measured values of a `BoundObservable` to the estimate that the caller sees."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float

from packlab_jax.analysis.bound_observable import BoundObservable
from packlab_jax.analysis.curve import Curve
from packlab_jax.observables.base import CurveObservable, Observable
from packlab_jax.observables.contact import MAX_DEFAULT_WIDTH, estimate_relative_biases
from packlab_jax.observables.pressure import ContactObservable
from packlab_jax.packing import Packing, is_single_system, make_unchecked_state, select_rows
from packlab_jax.provenance import Assessment
from packlab_jax.stats.block_accumulator import BlockAccumulator, estimate_from_accumulator
from packlab_jax.stats.convergence import MIN_CHAINS
from packlab_jax.stats.estimate import Estimate, compute_standard_error, estimate_after_burn_in
from packlab_jax.stats.status import Status
from packlab_jax.units import attach_unit

_BIAS_FALSE_ALARM = 0.001
_MIN_RELAXATION_TIMES = 3  # that fewer than `MIN_CHAINS` chains must span together
# The statuses that a poor step size can cause.
_SLOW_MIXING_STATUSES = (
    Status.TOO_SHORT,
    Status.DRIFTING,
    Status.CHAINS_DISAGREE,
    Status.CONSTANT,
    Status.FROZEN,
)
# The indices of the two values of a `ContactObservable`.
_FULL_WIDTH = 0
_HALF_WIDTH = 1


def estimate_run_values(
    observable: BoundObservable,
    burn_in: Any,
    production: Any,
    packings: Packing,
    assessment: Assessment,
) -> tuple[Estimate, int]:
    """Estimate an observable from a run's values, and from the second half of its burn-in.

    Both are `BlockAccumulator`s if the observable `is_averaged`, and otherwise traces.

    Returns:
        The estimate, and the index for `BoundObservable.extract_trace` of the value that it used.
    """
    if observable.is_averaged:
        return estimate_accumulated_values(observable, production, burn_in, packings), 0
    if observable.is_log_of_ratio:
        return estimate_log_ratio(estimate_after_burn_in, burn_in, production), 0
    is_wave = not observable.is_user_defined and observable.function.depends_on_long_waves

    def estimate_value(index: int) -> Estimate:
        return estimate_after_burn_in(
            observable.extract_trace(burn_in, index),
            observable.extract_trace(production, index),
            is_equilibrated=is_wave and assessment.has_relaxed_waves,
        )

    if not isinstance(observable.function, ContactObservable):
        return estimate_value(0), 0
    differences = production[..., _FULL_WIDTH].astype(float) - production[..., _HALF_WIDTH]
    return _estimate_contacts(observable.function, estimate_value, differences[None], packings)


def estimate_accumulated_values(
    observable: BoundObservable,
    production: BlockAccumulator,
    burn_in: BlockAccumulator | None,
    packings: Packing,
) -> Estimate:
    """Estimate an observable from block sums, which are as for `estimate_from_accumulator`."""
    if not isinstance(observable.function, Observable):
        return estimate_from_accumulator(production, burn_in)

    def estimate_value(index: int) -> Estimate:
        burn_in_value = None if burn_in is None else burn_in.select_value(index)
        return estimate_from_accumulator(production.select_value(index), burn_in_value)

    if not isinstance(observable.function, ContactObservable):
        return estimate_value(0)
    differences = production.select_value(_FULL_WIDTH).compute_block_means()
    differences -= production.select_value(_HALF_WIDTH).compute_block_means()
    result, _ = _estimate_contacts(observable.function, estimate_value, differences, packings)
    return result


def estimate_log_ratio(estimator: Callable[..., Estimate], *phases: np.ndarray) -> Estimate:
    """Estimate -ln(⟨a⟩/⟨b⟩) by the delta method.

    Each of `phases` holds (a, b) on its last axis, and the means are those of the last phase.
    `estimator` gets one array for each phase, of values that are linear in a and b, and that have
    the mean and the error of the result.
    """
    mean_a, mean_b = phases[-1].reshape(-1, 2).mean(0, dtype=float)

    def compute_linearization(values: np.ndarray) -> np.ndarray:
        return -np.log(mean_a / mean_b) - values[..., 0] / mean_a + values[..., 1] / mean_b

    with np.errstate(divide="ignore", invalid="ignore"):
        result = estimator(*map(compute_linearization, phases))
    if mean_a != 0:
        return result
    return dataclasses.replace(result, mean=np.inf).with_verdict(
        "too short: no test particle was inserted without overlap; increase sweeps or insertions"
    )


def _estimate_contacts(
    observable: ContactObservable,
    estimate_value: Callable[[int], Estimate],
    differences: Float[np.ndarray, "points chains draws"],
    packings: Packing,
) -> tuple[Estimate, int]:
    """The estimate at the larger width whose bias is small beside its error, and its index.

    The `differences` between the two widths are too noisy to show a bias as small as the error,
    so a bound from the gap distribution selects the width, and they only check that bound.
    """
    index = _FULL_WIDTH
    result = estimate_value(index)
    if result.standard_error is None:
        return result, index
    difference_errors, degrees_of_freedom = compute_standard_error(differences)
    critical_value = -scipy.special.stdtrit(
        degrees_of_freedom, _BIAS_FALSE_ALARM / 2 / len(differences)
    )
    if np.any(result.mean + critical_value * result.standard_error < observable.min_value):
        verdict = (
            "impossible: the configurations have too few contacts to be in equilibrium; pass them"
            " to sample first"
        )
        return result.with_verdict(verdict), index
    if not np.nan_to_num(differences).any():  # from collisions, which have no width
        return result, index

    state = make_unchecked_state(select_rows(packings, 0))
    z = observable.estimate_z(result.mean, state)
    excess = abs(np.ravel(result.mean - observable.min_value))
    bounds = [excess * bias for bias in estimate_relative_biases(state, observable.width, z)]
    expected_difference = np.zeros(())
    if observable.width is None and np.any(bounds[index] > np.ravel(result.standard_error) / 4):
        index = _HALF_WIDTH
        result = estimate_value(index)
        expected_difference = 2 * bounds[_FULL_WIDTH]  # that bias no longer enters the estimate
    if result.standard_error is None:
        return result, index

    error = np.ravel(result.standard_error)
    difference = abs(differences.mean((1, 2)))
    max_difference = np.maximum(critical_value * difference_errors, error) + expected_difference
    is_biased = (difference > max_difference) | (bounds[index] > error / 2)
    if is_biased.any():
        bias = np.maximum(difference, bounds[index])[is_biased].max()
        result = result.with_verdict(_describe_bias(bias, z, observable.width))
    return result, index


def _describe_bias(bias: float, z: float, width: float | None) -> str:
    suggested_width = min(0.5 / abs(z), (width or MAX_DEFAULT_WIDTH) / 2)
    return (
        f"biased: the fit to the gaps may have a bias of {bias:.2g}; pass"
        f" width={suggested_width:.2g} or, for an unequilibrated start, call sample first"
    )


def apply_assessment(
    observable: BoundObservable,
    result: Estimate,
    assessment: Assessment,
    chain_count: int,
    sweeps: int,
) -> Estimate:
    """`result`, with the run's phase and any verdict on the whole run. A chain spans `sweeps`."""
    result = dataclasses.replace(result, phase=assessment.phase)
    status = result.status
    if status is Status.NOT_FINITE:
        return result
    if assessment.verdict:
        return result.with_verdict(assessment.verdict)
    if assessment.species_verdict and (observable.is_user_defined or observable.function.species):
        return result.with_verdict(assessment.species_verdict)
    if assessment.step_hint and status in _SLOW_MIXING_STATUSES:
        return result.with_verdict(f"{status}: {assessment.step_hint}")
    # Blocks of one chain cannot show a slow mode, so they must span the structure's relaxation.
    min_total_sweeps = _MIN_RELAXATION_TIMES * assessment.relaxation_sweeps
    is_too_short = chain_count < MIN_CHAINS and chain_count * sweeps < min_total_sweeps
    if is_too_short and status in (Status.OK, Status.BIASED):
        return result.with_verdict(
            f"too short: with chains={chain_count}, each needs about"
            f" {min_total_sweeps / chain_count:,.0f} sweeps, not {sweeps:,}; use {MIN_CHAINS}"
            " chains or more"
        )
    return result


def attach_units(
    observable: BoundObservable,
    result: Estimate,
    packings: Packing,
    has_variable_volume: bool = False,
) -> Estimate:
    """`result` in the unit of `packings`, as a `Curve` if the observable is one.

    It loses its error bar if `packings` holds different systems.
    """
    if not is_single_system(packings, has_variable_volume):
        result = result.with_verdict(
            "chains differ: their boxes or densities are not equal; estimate each system"
            " separately or, at constant pressure, measure (chains, frames)"
        )
    if isinstance(observable.function, CurveObservable):
        result = _make_curve(observable.function, result, packings)
    power = observable.get_length_power(packings.box.boundary.dim)
    unit = packings.unit
    return result.with_unit(unit**power) if power and unit is not None else result


def _make_curve(observable: CurveObservable, result: Estimate, packings: Packing) -> Curve:
    state = make_unchecked_state(select_rows(packings, 0))
    x = np.asarray(observable.x(state), float)
    return Curve(
        **vars(result.mask_unobserved(observable.is_excluded(state, x))),
        x=attach_unit(x, packings.unit, observable.x_length_power),
        names=observable.get_axis_labels(state.boundary.dim),
    )
