"""Statistics of traces, for NumPy or JAX arrays whose last axis is the M draws.

`packlab_jax.stats` jits them. `estimate` calls them on NumPy arrays, so that it has
float64 and a new length compiles nothing.
"""

from typing import Any

import numpy as np
import scipy
from jaxtyping import Float, Real

from packlab_jax.core.boundary import AnyArray

MIN_RHAT_DRAWS = 4  # two in each half of a chain


def normalize_traces(
    traces: Real[AnyArray, "*batch draws"], axis: Any = -1
) -> Float[AnyArray, "*batch draws"]:
    """Center `traces` and scale their range to 1 over `axis`, so that squares stay precise.

    A constant trace becomes NaN.
    """
    xp = traces.__array_namespace__()
    if traces.ndim == 0 or traces.shape[-1] == 0:
        raise ValueError(f"traces has shape {traces.shape}; its last axis must hold the draws.")
    shifted = traces - traces.min(axis, keepdims=True)
    extent = shifted.max(axis, keepdims=True)
    scaled = shifted / xp.where(extent > 0, extent, np.nan)
    return scaled - scaled.mean(axis, keepdims=True)


def compute_autocovariance(
    centered: Float[AnyArray, "*batch draws"],
) -> Float[AnyArray, "*batch draws"]:
    """The mean of x[t] x[t + l] over the M - l pairs at each lag l, for x of mean zero."""
    xp = centered.__array_namespace__()
    draw_count = centered.shape[-1]
    padded_length = scipy.fft.next_fast_len(2 * draw_count, real=True)
    spectrum = abs(xp.fft.rfft(centered, padded_length)) ** 2
    sums = xp.fft.irfft(spectrum, padded_length)[..., :draw_count]
    pair_counts = xp.arange(draw_count, 0, -1, dtype=sums.dtype)
    return sums / xp.broadcast_to(pair_counts, sums.shape)


def integrate_autocovariance(
    autocovariance: Float[AnyArray, "*batch lags"],
) -> Float[AnyArray, "*batch"]:
    """τ = ½ + Σ ρ(l), summed from l = 1 to the last lag before ρ ≤ 0."""
    xp = autocovariance.__array_namespace__()
    is_in_window = xp.cumsum(autocovariance <= 0, axis=-1) == 0
    return xp.where(is_in_window, autocovariance, 0).sum(-1) / autocovariance[..., 0] - 0.5


def autocorrelation(traces: Real[AnyArray, "*batch draws"]) -> Float[AnyArray, "*batch draws"]:
    """The autocorrelation ρ(l) of each trace: its covariance over M - l pairs, over its variance.

    Args:
        traces: Real values in any unit, with the M draws on the last axis.

    Returns:
        ρ at lags 0 to M - 1, shaped like `traces`. It is NaN for a constant trace.

    Raises:
        ValueError: If `traces` has no draws.

    Example:
        >>> np.round(pj.stats.autocorrelation(np.array([1.0, -1, 1, -1])), 3).tolist()
        [1.0, -1.0, 1.0, -1.0]
    """
    autocovariance = compute_autocovariance(normalize_traces(traces))
    return autocovariance / autocovariance[..., :1]


def integrated_time(traces: Real[AnyArray, "*batch draws"]) -> Float[AnyArray, "*batch"]:
    """The autocorrelation time τ = ½ + Σ ρ(l), summed from l = 1 while ρ stays positive.

    Args:
        traces: Real values in any unit, with the draws on the last axis.

    Returns:
        τ of each trace [draws]. It is ½ for independent draws, and NaN for a constant trace.

    Raises:
        ValueError: If `traces` has no draws.

    Example:
        >>> float(pj.stats.integrated_time(np.array([1.0, -1, 1, -1])))
        0.5
    """
    return integrate_autocovariance(autocorrelation(traces))


def effective_sample_size(traces: Real[AnyArray, "*batch draws"]) -> Float[AnyArray, "*batch"]:
    """M / 2τ, the number of independent draws that would give the same error of the mean.

    Args:
        traces: Real values in any unit, with the M draws on the last axis.

    Returns:
        The effective size of each trace. It is NaN for a constant trace.

    Raises:
        ValueError: If `traces` has no draws.

    Example:
        >>> float(pj.stats.effective_sample_size(np.array([1.0, -1, 1, -1])))
        4.0
    """
    return 0.5 / integrated_time(traces) * traces.shape[-1]


def block_averages(
    traces: Real[AnyArray, "*batch draws"], block_size: int
) -> Float[AnyArray, "*batch blocks"]:
    """The means of consecutive blocks of draws. An incomplete last block is dropped.

    Args:
        traces: Real values in any unit, with the M draws on the last axis.
        block_size: The number of draws in a block.

    Returns:
        M // `block_size` means of each trace, in the unit of `traces`.

    Raises:
        ValueError: If `block_size` is not from 1 to M.

    Example:
        >>> pj.stats.block_averages(np.arange(5.0), 2).tolist()
        [0.5, 2.5]
    """
    *batch_shape, draw_count = traces.shape
    if not 1 <= block_size <= draw_count:
        raise ValueError(f"block_size is {block_size}; it must be from 1 to {draw_count}.")
    block_count = draw_count // block_size
    blocks = traces[..., : block_count * block_size].reshape(*batch_shape, block_count, block_size)
    return blocks.mean(-1)


def rhat(traces: Real[AnyArray, "... draws"]) -> Float[AnyArray, "..."]:
    """Split R-hat: √(total variance / variance within half chains), near 1 if they agree.

    Args:
        traces: Real values in any unit, shaped (..., chains, draws) or (draws,).

    Returns:
        R-hat, with the axes of chains and draws removed. It is NaN for constant traces.

    Raises:
        ValueError: If there are fewer than four draws.

    Example:
        >>> traces = np.random.default_rng(0).normal(size=(4, 1000))
        >>> round(float(pj.stats.rhat(traces)), 1)
        1.0
    """
    xp = traces.__array_namespace__()
    normalized = normalize_traces(xp.atleast_2d(traces), (-2, -1))
    draw_count = normalized.shape[-1]
    if draw_count < MIN_RHAT_DRAWS:
        raise ValueError(f"traces has {draw_count} draws; R-hat needs at least {MIN_RHAT_DRAWS}.")
    half = draw_count // 2
    halves = xp.concatenate([normalized[..., :half], normalized[..., -half:]], axis=-2)
    within_variance = halves.var(-1, ddof=1).mean(-1)
    between_variance = halves.mean(-1).var(-1, ddof=1)
    return xp.sqrt((half - 1) / half + between_variance / within_variance)
