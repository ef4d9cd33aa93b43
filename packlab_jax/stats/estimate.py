"""A mean with an error bar, or the reason why there is none."""

import dataclasses
import math
from typing import Any, Self

import numpy as np
import scipy
from jaxtyping import Float, Shaped

from packlab_jax.core.arguments import check_count, has_units
from packlab_jax.stats import reducers
from packlab_jax.stats.convergence import (
    FALSE_ALARM,
    MIN_CHAINS,
    OK_VERDICT,
    Traces,
    are_chains_correlated,
    assess_convergence,
    compute_pooled_time,
    compute_robust_time,
)
from packlab_jax.stats.status import Status
from packlab_jax.xla.arithmetic import ceil_divide


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A mean with its error bar, or with the reason why it has none.

    For an array-valued observable, each numeric attribute is an array of that shape. `tau`, `ess`
    and `rhat` describe the traces; the error bar does not depend on them.

    Attributes:
        mean: The mean over chains and draws, in the unit of the observable.
        standard_error: The standard error of `mean`. It is None unless `status` is `Status.OK`.
        interval: The lower and upper limits of Student's 95% interval, or None likewise.
        tau: The autocorrelation time ½ + Σρ [draws].
        ess: The effective sample size: the draws of all chains over 2τ.
        rhat: Split R-hat.
        verdict: "ok", or a message with the cause and the parameter to change.
        phase: What `sample` sampled: "fluid", "crystal", "arrested", or "mixed" if its chains
            differ. It is None if unknown.

    Example:
        >>> result = pj.estimate([1.0, 2.0, 3.0])
        >>> result.mean, result.standard_error, result.status.name
        (2.0, None, 'TOO_SHORT')
    """

    mean: Any
    standard_error: Any | None
    interval: tuple[Any, Any] | None
    tau: Any
    ess: Any
    rhat: Any
    verdict: str
    phase: str | None = dataclasses.field(default=None, kw_only=True)

    @property
    def status(self) -> Status:
        """The cause that `verdict` names, as a member of `stats.Status`."""
        return Status.from_verdict(self.verdict)

    @property
    def max_tau(self) -> float:
        """The longest `tau` of any element, or NaN if none has one."""
        return float(np.fmax.reduce(np.ravel(self.tau)))

    def with_verdict(self, verdict: str) -> Self:
        """A copy without an error bar, for the reason in `verdict`."""
        return dataclasses.replace(self, standard_error=None, interval=None, verdict=verdict)

    def with_error(self, error: Any, degrees_of_freedom: int) -> Self:
        """A copy with this standard error and its 95% interval."""
        interval = compute_student_interval(self.mean, error, degrees_of_freedom, 0.95)
        return dataclasses.replace(self, standard_error=error, interval=interval)

    def mask_unobserved(self, is_excluded: Any) -> Self:
        """A copy with a NaN error wherever every count was zero.

        The error stays 0 where `is_excluded` says that a count is impossible.
        """
        if self.interval is None or self.standard_error is None:
            return self
        is_unobserved = (self.mean == 0) & (self.standard_error == 0) & np.logical_not(is_excluded)
        error = np.where(is_unobserved, np.nan, self.standard_error)
        low, high = np.where(is_unobserved, np.nan, self.interval)
        return dataclasses.replace(self, standard_error=error, interval=(low, high))

    def with_unit(self, unit: Any) -> Self:
        """A copy whose mean, error and interval are multiplied by `unit`."""
        scaled = dataclasses.replace(self, mean=self.mean * unit)
        if self.interval is None:
            return scaled
        low, high = self.interval
        return dataclasses.replace(
            scaled, standard_error=self.standard_error * unit, interval=(low * unit, high * unit)
        )


def estimate(traces: Any, burn_in: int = 0) -> Estimate:
    """Estimate the mean of independent chains, with a Student-t error from their spread.

    The standard error is the standard deviation of the chain means over √chains. Fewer than four
    chains are cut into at least four blocks, whose means are used instead.

    Args:
        traces: Real or boolean values, with or without a unit, shaped (draws,), (chains, draws),
            or (chains, draws, ...) for an array-valued observable.
        burn_in: The number of initial draws of each chain to exclude from the mean. Their second
            half is used to test for stationarity. The default is 0.

    Returns:
        An `Estimate` in the unit of `traces`, whose numeric attributes have the shape of one draw.
        An array has one verdict, which is "ok" only if that of every element is. The false-alarm
        probability of each test is divided among the elements.

    Raises:
        TypeError: If `traces` does not hold real numbers, or `burn_in` is not an integer.
        ValueError: If `traces` is empty or ragged, or `burn_in` is negative or leaves no draw.

    Example:
        >>> traces = np.random.default_rng(0).normal(size=(8, 1000, 3))
        >>> result = pj.estimate(traces, burn_in=100)
        >>> result.verdict, result.mean.shape, result.standard_error.shape
        ('ok', (3,), (3,))
    """
    if has_units(traces):
        return estimate(traces.magnitude, burn_in).with_unit(traces.units)
    values = _read_traces(traces)
    burn_in = check_count("burn_in", burn_in, maximum=values.shape[1] - 1)
    production = values[:, burn_in:]
    result = estimate_after_burn_in(values[:, burn_in // 2 : burn_in], production)
    if _has_correlated_chains(production, result):
        return result.with_verdict(
            f"chains correlated: neighboring rows of traces, of shape {values.shape}, are not"
            " independent; put the chains on axis 0 and the draws on axis 1, and use a separate"
            " key for each chain"
        )
    return result


def _read_traces(traces: Any) -> Shaped[np.ndarray, "chains draws *shape"]:
    """Validate `traces`, and add the axis of chains if it is missing."""
    try:
        values = np.asarray(traces)
    except ValueError:
        shapes = sorted({np.shape(trace) for trace in traces})
        raise ValueError(
            f"traces has chains of shapes {shapes}; all must have the same number of draws."
        ) from None
    if values.dtype.kind not in "fiub":
        raise TypeError(f"traces has dtype {values.dtype}; it must hold real numbers.")
    if values.ndim == 0 or values.size == 0:
        raise ValueError(
            f"traces has shape {values.shape}; expected a non-empty array of shape (draws,) or"
            " (chains, draws, ...)."
        )
    return np.atleast_2d(values)


def _has_correlated_chains(
    production: Shaped[np.ndarray, "chains draws *shape"], result: Estimate
) -> bool:
    """Whether the chains covary in any element that has a finite τ in `result`."""
    has_tau = np.isfinite(result.tau)
    is_stationary = result.status is Status.OK
    return any(
        are_chains_correlated(production[:, :, *index].astype(float), is_stationary, has_tau.size)
        for index in np.argwhere(has_tau)
    )


def estimate_after_burn_in(
    burn_in: Shaped[np.ndarray, "chains burn_in_draws *shape"],
    production: Shaped[np.ndarray, "chains draws *shape"],
    false_alarm: float = FALSE_ALARM,
    is_equilibrated: bool = False,
) -> Estimate:
    """Estimate the mean of `production`. The arguments are those of `assess_convergence`."""
    if production.ndim > 2:
        return _estimate_elements(burn_in, production, false_alarm, is_equilibrated)
    combined = np.hstack([burn_in, production], dtype=float)
    is_finite = np.isfinite(combined)
    if not is_finite.all():
        chain, draw = np.unravel_index(is_finite.argmin(), is_finite.shape)
        verdict = f"not finite: chain {chain} has the value {combined[chain, draw]}"
        return Estimate(np.nan, None, None, np.nan, np.nan, np.nan, verdict)

    # Values of order 1 keep their powers in range, whatever the offset and the unit.
    offset = combined[0, -1]
    combined -= offset
    scale = max(combined.max(), -combined.min()) or 1.0
    combined /= scale
    scaled_burn_in, scaled = np.hsplit(combined, [burn_in.shape[1]])
    with np.errstate(invalid="ignore", divide="ignore"):
        verdict = assess_convergence(scaled, scaled_burn_in, false_alarm, is_equilibrated)
        tau = float(compute_pooled_time(scaled))
        if verdict != OK_VERDICT and np.isfinite(tau):
            tau = float(np.fmax(tau, compute_robust_time(scaled)))
        has_rhat = scaled.shape[1] >= reducers.MIN_RHAT_DRAWS
        rhat = float(reducers.rhat(scaled)) if has_rhat else np.nan
    mean = float(offset + scale * scaled.mean())
    result = Estimate(mean, None, None, tau, scaled.size / (2 * tau), rhat, verdict)
    if result.status is not Status.OK:
        return result
    error, degrees_of_freedom = compute_standard_error(scaled)
    return result.with_error(float(error * scale), degrees_of_freedom)


def _estimate_elements(
    burn_in: np.ndarray, production: np.ndarray, false_alarm: float, is_equilibrated: bool
) -> Estimate:
    """One estimate of arrays, with the verdict of the first element that is not "ok"."""
    shape = production.shape[2:]
    false_alarm /= math.prod(shape)  # Bonferroni's correction
    elements = {
        index: estimate_after_burn_in(
            burn_in[:, :, *index], production[:, :, *index], false_alarm, is_equilibrated
        )
        for index in np.ndindex(shape)
    }

    def stack_attribute(name: str) -> np.ndarray:
        values = np.array([getattr(element, name) for element in elements.values()])
        return values.reshape(*shape, *values.shape[1:])

    result = Estimate(
        mean=stack_attribute("mean"),
        standard_error=None,
        interval=None,
        tau=stack_attribute("tau"),
        ess=stack_attribute("ess"),
        rhat=stack_attribute("rhat"),
        verdict=OK_VERDICT,
    )
    for index, element in elements.items():
        if element.status is not Status.OK:
            return result.with_verdict(f"{element.verdict} (element {list(index)})")
    low, high = np.moveaxis(stack_attribute("interval"), -1, 0)
    errors = stack_attribute("standard_error")
    return dataclasses.replace(result, standard_error=errors, interval=(low, high))


def compute_standard_error(traces: Traces) -> tuple[Any, int]:
    """The error of the mean from the spread of chain or block means, and its degrees of freedom."""
    *point_shape, chain_count, draw_count = traces.shape
    blocks_per_chain = ceil_divide(MIN_CHAINS, chain_count)
    means = reducers.block_averages(traces, draw_count // blocks_per_chain)
    return compute_error_of_means(means.reshape(*point_shape, -1))


def compute_error_of_means(means: Float[np.ndarray, "*points means"]) -> tuple[Any, int]:
    """The error of the mean of independent `means`, and its degrees of freedom."""
    count = means.shape[-1]
    error = means.std(-1, ddof=1) / np.sqrt(count)
    return (error if error.ndim else float(error)), count - 1


def compute_student_interval(
    mean: Any, error: Any, degrees_of_freedom: int, level: float
) -> tuple[Any, Any]:
    """The limits of the two-sided interval whose confidence is `level`, such as 0.95."""
    half_width = float(scipy.special.stdtrit(degrees_of_freedom, (1 + level) / 2)) * error
    return mean - half_width, mean + half_width
