"""The error of a mean, from the means of consecutive blocks of draws."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

from packlab_jax.stats import reducers
from packlab_jax.stats.estimate import compute_error_of_means, compute_student_interval

# Means of b draws understate the variance by a fraction of about τ/b. With few blocks, Student's
# interval is so wide that this hardly matters, so the default prefers long blocks to many.
_DEFAULT_BLOCK_TAUS = 50
_MIN_TAUS_FOR_FOUR_BLOCKS = 60  # in the whole trace
_MAX_BLOCKS = 32
_MIN_BLOCK_TAUS = 10
_MIN_BLOCK_TAUS_FOR_TWO_BLOCKS = 3


class BlockEstimate(NamedTuple):
    """A block estimate. What the trace cannot support is None, and `problem` says why."""

    tau: float | None = None  # in draws
    size: int | None = None  # draws in a block
    means: Float[np.ndarray, " blocks"] | None = None
    standard_error: float | None = None
    interval: tuple[float, float] | None = None
    problem: str | None = None


def estimate_from_blocks(
    trace: Float[np.ndarray, " draws"], size: int | None, level: float
) -> BlockEstimate:
    """Student's interval of confidence `level`, from two or more complete blocks of `size` draws.

    Blocks that are too short give no interval if `size` is None, and otherwise only a `problem`.
    """
    if len(trace) < 2 * (size or 1):
        return BlockEstimate(problem="The samples after the burn-in do not fill two blocks.")
    if np.ptp(trace) == 0:
        return BlockEstimate(problem="The trace is constant, so its convergence cannot be tested.")
    tau = max(float(reducers.integrated_time(trace)), 0.5)
    block_size = size or _choose_block_size(len(trace), tau)
    means = reducers.block_averages(trace, block_size)
    min_taus = _MIN_BLOCK_TAUS if len(means) > 2 else _MIN_BLOCK_TAUS_FOR_TWO_BLOCKS
    min_size = math.ceil(tau * min_taus)
    problem = None
    if block_size < min_size:
        problem = (
            f"Blocks of {block_size} samples are too short for an autocorrelation time of"
            f" {tau:.3g}: they need {min_size} or more. "
        )
        if size is None:
            problem += "Run longer to get an error bar."
            return BlockEstimate(tau, block_size, means, problem=problem)
        problem += "The interval is too narrow; omit block_size, or run longer."
    error, degrees_of_freedom = compute_error_of_means(means)
    interval = compute_student_interval(float(means.mean()), error, degrees_of_freedom, level)
    return BlockEstimate(tau, block_size, means, error, interval, problem)


def _choose_block_size(draw_count: int, tau: float) -> int:
    """Two blocks or, from 60τ in all, from 4 to 32: as many as are 50τ long."""
    if draw_count < _MIN_TAUS_FOR_FOUR_BLOCKS * tau:
        return draw_count // 2
    block_count = np.clip(draw_count // (_DEFAULT_BLOCK_TAUS * tau), 4, _MAX_BLOCKS)
    return draw_count // int(block_count)


def compute_errors_by_block_size(
    traces: Shaped[np.ndarray, "chains draws"],
) -> Float[np.ndarray, "3 sizes"]:
    """Three rows: block sizes, the error if such blocks were independent, its degrees of freedom.

    The sizes are a whole chain, half of it and so on, wherever that gives two blocks or more.
    """
    chain_count, draw_count = traces.shape
    halvings = range(0 if chain_count > 1 else 1, draw_count.bit_length())
    rows = []
    for size in sorted({draw_count >> halving for halving in halvings}):
        with np.errstate(invalid="ignore"):
            means = reducers.block_averages(traces, size)
            rows.append((size, *compute_error_of_means(means.ravel())))
    return np.reshape(rows, (-1, 3)).T
