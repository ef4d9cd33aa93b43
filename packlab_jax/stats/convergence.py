"""Tests of whether traces can support an error bar. docs/error-bars.md gives the reasons.

Traces here are float64 of order 1, shaped (chains, draws), or (points, chains, draws) for a curve.
`production` holds the draws that enter the mean, and `burn_in` the second half of the burn-in.

Each test uses differences within chains or sets a far threshold, since a test that favored chains
whose means happen to agree would pass error bars that are too small.
"""

from typing import Any

import numpy as np
import scipy
from jaxtyping import Float, Real

from packlab_jax.stats.reducers import compute_autocovariance, integrate_autocovariance
from packlab_jax.stats.status import Status

Traces = Float[np.ndarray, "*points chains draws"]
BurnInTraces = Float[np.ndarray, "*points chains burn_in_draws"]
Spectrum = Float[np.ndarray, "*points draws"]  # the power in each cosine mode

MIN_CHAINS = 4  # fewer cannot estimate the variance between chains
FALSE_ALARM = 0.005  # the probability that a test rejects a stationary trace
RUN_FALSE_ALARM = 0.001  # the same, for a test that rejects every estimate of a run

OK_VERDICT: str = Status.OK.value
RARE_VALUES_VERDICT = "too short: a few rare values dominate the mean; increase sweeps"
_DRIFTING_VERDICT = "drifting: the trace is not stationary; increase burn_in"
_TOO_SHORT_VERDICT = (
    "too short: increase sweeps to about 200 autocorrelation times, or increase burn_in"
)

_SLOW_MODES = slice(1, 4)
_MIDDLE_MODES = slice(4, 20)
_MIDDLE_MODE_COUNT = _MIDDLE_MODES.stop - _MIDDLE_MODES.start
_MIN_TREND_POWER_RATIO = 25  # of cosine mode 1 to the middle modes
_MIN_BURN_IN_TAUS = 6  # in the recorded half of the burn-in of each chain
_MAX_CORRELATION_Z_SCORE = 4.5  # the statistic's tail is heavier than a normal one
_MAX_AUTOCOVARIANCE_VALUES = 2**20  # more chains would only cost memory


def compute_pooled_autocovariance(traces: Traces) -> Float[np.ndarray, "*points draws"]:
    """The autocovariance about the mean of all chains, so that an offset counts as correlation."""
    max_chains = max(1, _MAX_AUTOCOVARIANCE_VALUES // traces.shape[-1])
    centered = traces[..., :max_chains, :] - traces.mean((-2, -1), keepdims=True)
    return compute_autocovariance(centered).mean(-2)


def compute_pooled_time(traces: Traces) -> Any:
    """The autocorrelation time of all chains together at each point, in draws."""
    return integrate_autocovariance(compute_pooled_autocovariance(traces))


def compute_robust_time(traces: Traces) -> float:
    """`compute_pooled_time` with 2% of the values clipped on each side, since outliers lower τ."""
    low, high = np.quantile(traces, [0.02, 0.98])
    return float(compute_pooled_time(np.clip(traces, low, high)))


def are_chains_correlated(traces: Traces, is_stationary: bool, test_count: int = 1) -> bool:
    """Whether neighboring rows covary, as they do in a transposed array or with a shared key.

    Unless `is_stationary`, the mean over chains at each draw is removed, since a drift that
    independent chains share would look like a correlation. `test_count` is the number of calls
    that share one false-alarm probability.
    """
    chain_count, draw_count = traces.shape
    if chain_count > 1 and (traces == traces[0]).all():
        return True
    if chain_count < (2 if is_stationary else MIN_CHAINS):
        return False
    mean_axis = None if is_stationary else 0
    residuals = traces - traces.mean(mean_axis)
    # Signs, so that a few rare values cannot coincide by chance.
    signs = np.sign(residuals - np.median(residuals))
    signs -= signs.mean(mean_axis)
    autocovariance = compute_pooled_autocovariance(signs)
    # Bartlett's variance of the mean product of two independent series.
    terms = (1 - np.arange(draw_count) / draw_count) * autocovariance**2
    is_in_window = np.cumsum(autocovariance <= 0) == 0
    variance = 2 * np.sum(terms, where=is_in_window) - autocovariance[0] ** 2
    error = np.sqrt(max(variance, 0) / ((chain_count - 1) * draw_count))
    # Bonferroni's correction for a tail as heavy as exp(-2z).
    max_z_score = _MAX_CORRELATION_Z_SCORE + np.log(test_count) / 2
    return bool(np.mean(signs[1:] * signs[:-1]) > max_z_score * error > 0)


def _compute_spectrum(traces: Traces) -> Spectrum:
    """The mean square amplitude over chains of each orthonormal cosine cos(πj(t + ½)/M)."""
    amplitudes = scipy.fft.dct(traces, norm="ortho")
    amplitudes[..., 0] -= amplitudes[..., 0].mean(-1, keepdims=True)
    return np.einsum("...cj,...cj->...j", amplitudes, amplitudes) / traces.shape[-2]


def is_drifting(
    traces: Traces, false_alarm: float = FALSE_ALARM, spectrum: Spectrum | None = None
) -> bool:
    """Whether any point has a dominant trend or an initial transient.

    `false_alarm` is for all points together. Pass the `spectrum` of `traces` if it is known.
    """
    false_alarm /= np.prod(traces.shape[:-2])
    if spectrum is None:
        spectrum = _compute_spectrum(traces)
    has_trend = _has_dominant_trend(traces, spectrum, false_alarm)
    return has_trend or _has_initial_transient(traces, spectrum, false_alarm)


def _has_dominant_trend(traces: Traces, spectrum: Spectrum, false_alarm: float) -> bool:
    """Whether the slowest cosine mode has far more power than the middle ones."""
    *point_shape, chain_count, draw_count = traces.shape
    # A curve's chains may be short, so each has a trend. Only a shared one is a drift.
    if draw_count < _MIDDLE_MODES.stop or (point_shape and chain_count >= MIN_CHAINS):
        return False
    critical_ratio = scipy.special.fdtri(
        chain_count, _MIDDLE_MODE_COUNT * chain_count, 1 - false_alarm
    )
    max_ratio = max(_MIN_TREND_POWER_RATIO, critical_ratio)
    return bool(np.any(spectrum[..., 1] > max_ratio * spectrum[..., _MIDDLE_MODES].mean(-1)))


def _has_initial_transient(traces: Traces, spectrum: Spectrum, false_alarm: float) -> bool:
    """Whether the mean of the first 1/4, 1/16 or 1/64 differs from the rest, by Student's test."""
    *point_shape, chain_count, draw_count = traces.shape
    if chain_count < MIN_CHAINS and draw_count < _MIDDLE_MODES.stop:
        return False  # neither the chains nor the spectrum give a variance
    early_counts = {max(draw_count // divisor, 1) for divisor in (4, 16, 64)} - {draw_count}
    for early_count in early_counts:
        differences = traces[..., :early_count].mean(-1) - traces[..., early_count:].mean(-1)
        variance_per_power = draw_count / (early_count * (draw_count - early_count))
        if chain_count >= MIN_CHAINS:
            variance = differences.var(-1, ddof=1)
            degrees_of_freedom = chain_count - 1
            if point_shape:  # among many sparse counts, some are all zero early on by chance
                variance = np.maximum(variance, spectrum[..., 1:].mean(-1) * variance_per_power)
        else:
            variance = spectrum[..., _MIDDLE_MODES].mean(-1) * variance_per_power
            degrees_of_freedom = _MIDDLE_MODE_COUNT * chain_count
        critical_value = -scipy.special.stdtrit(degrees_of_freedom, false_alarm / 2)
        if np.any(abs(differences.mean(-1)) > critical_value * np.sqrt(variance / chain_count)):
            return True
    return False


def has_shared_drift(traces: Real[np.ndarray, "chains draws"]) -> bool:
    """Whether the chains drift together. With enough chains, each may have a trend of its own."""
    if traces.shape[1] < 2 or not np.ptp(traces):
        return False
    return is_drifting(traces[None] - traces.mean(dtype=float), RUN_FALSE_ALARM)


def assess_block_convergence(production: Traces, burn_in: BurnInTraces | None) -> str:
    """One verdict for block means at many points.

    If `burn_in` is None, the chains are taken to start in equilibrium, so `MIN_CHAINS` or more
    may have any length.
    """
    chain_count, block_count = production.shape[-2:]
    has_enough_chains = chain_count >= MIN_CHAINS
    if is_drifting(production):
        return _DRIFTING_VERDICT
    if has_enough_chains and burn_in is None:
        return OK_VERDICT
    if block_count >= 24 * compute_pooled_time(production).max():
        return OK_VERDICT
    # Shorter chains pass if the recorded half of the burn-in is long and stationary.
    if not has_enough_chains or burn_in is None or burn_in.shape[-1] < 3:
        return _TOO_SHORT_VERDICT
    tau = np.nanmax(compute_pooled_time(burn_in), initial=0.5)
    length = burn_in.shape[-1]
    if length < _MIN_BURN_IN_TAUS * tau or chain_count * length < 100 * tau:
        return _TOO_SHORT_VERDICT
    return _DRIFTING_VERDICT if is_drifting(burn_in, FALSE_ALARM / 5) else OK_VERDICT


def assess_convergence(
    production: Traces,
    burn_in: BurnInTraces,
    false_alarm: float = FALSE_ALARM,
    is_equilibrated: bool = False,
) -> str:
    """The verdict for the traces of one scalar.

    If another test has shown that the system `is_equilibrated`, `MIN_CHAINS` or more chains may
    have any length.
    """
    combined = np.hstack([burn_in, production]) if burn_in.size else production
    has_enough_chains = len(production) >= MIN_CHAINS
    if production.size < MIN_CHAINS:
        return f"too short: an error bar needs at least four draws, but there are {production.size}"
    if np.ptp(production) == 0:
        return "constant: the trace has zero variance, so its convergence cannot be tested"
    if _is_frozen(combined):
        return "frozen: the value of at least one chain never changes"
    if is_equilibrated and has_enough_chains:
        return _DRIFTING_VERDICT if is_drifting(combined[None], false_alarm / 5) else OK_VERDICT

    tau = compute_pooled_time(combined)
    spectrum = _compute_spectrum(production)
    # Chains of over about 85τ have most of their variance beyond the middle modes.
    is_long = 3 * spectrum[_MIDDLE_MODES].sum() < spectrum[_MIDDLE_MODES.stop :].sum()
    # Many chains determine τ well, so short ones may pass after a burn-in of 12τ.
    has_long_burn_in = (
        has_enough_chains
        and burn_in.shape[1] >= _MIN_BURN_IN_TAUS * tau
        and combined.size >= 400 * tau
    )
    # After such a burn-in, a slight sign of drift is far more likely to be chance.
    is_stationary = has_long_burn_in and not is_drifting(combined, false_alarm / 5)
    if not is_stationary and is_long:
        is_stationary = not is_drifting(production, false_alarm, spectrum)
    if not is_stationary:
        has_drift = is_long or has_long_burn_in
        has_drift = has_drift or (has_enough_chains and is_drifting(combined, false_alarm))
        return _DRIFTING_VERDICT if has_drift else _TOO_SHORT_VERDICT
    if not is_long:
        spectrum = _compute_spectrum(combined)
    if _are_chain_means_inconsistent(spectrum, len(production), false_alarm):
        return "chains disagree: their means differ by more than their errors; increase sweeps"
    effective_size = production.size / (2 * min(tau, production.shape[1] / 2))
    if effective_size < 16 * _compute_squared_skewness(combined):
        return RARE_VALUES_VERDICT
    return OK_VERDICT


def _is_frozen(traces: Traces) -> bool:
    """Whether no chain changes, or one never does while most change often."""
    change_counts = (traces[:, 1:] != traces[:, :-1]).sum(1)
    if traces.shape[1] < 2 or change_counts.min() > 0:
        return False
    return bool(change_counts.max() == 0 or np.median(change_counts) >= 30)


def _are_chain_means_inconsistent(spectrum: Spectrum, chain_count: int, false_alarm: float) -> bool:
    """Whether the variance between chains far exceeds that of the slow modes, by an F test."""
    if chain_count < 2 or len(spectrum) < _MIDDLE_MODES.stop:
        return False
    ratio = spectrum[0] * chain_count / (chain_count - 1) / spectrum[_SLOW_MODES].mean()
    critical_ratio = scipy.special.fdtri(chain_count - 1, 3 * chain_count, 1 - false_alarm / 5)
    return bool(ratio > max(3, critical_ratio))


def _compute_squared_skewness(traces: Traces) -> float:
    centered = traces - traces.mean()
    squares = centered * centered
    return float(np.vdot(squares, centered) ** 2 * traces.size / squares.sum() ** 3)
