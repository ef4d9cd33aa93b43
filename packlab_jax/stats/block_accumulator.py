"""Estimates from running sums over blocks of draws, for arrays whose traces are not stored."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from packlab_jax.stats import reducers
from packlab_jax.stats.convergence import (
    MIN_CHAINS,
    RARE_VALUES_VERDICT,
    assess_block_convergence,
    compute_pooled_time,
)
from packlab_jax.stats.estimate import Estimate, compute_standard_error
from packlab_jax.stats.status import Status

_MIN_BLOCKS = 16  # in each chain
_MAX_BLOCKS = 64
_TARGET_SUM_COUNT = 2**24  # over all chains, blocks and points
_MIN_EXCURSIONS = 10  # blocks in which a point must exceed its minimum to get an error bar


def choose_block_count(chain_count: int, draw_count: int, shape: tuple[int, ...]) -> int:
    """The blocks per chain for values of this `shape`: fewer where they would take much memory."""
    affordable_count = _TARGET_SUM_COUNT // (chain_count * math.prod(shape))
    return min(max(affordable_count, _MIN_BLOCKS), _MAX_BLOCKS, draw_count)


class BlockAccumulator(NamedTuple):
    """Running sums of an array-valued observable. Each element of the array is called a point.

    Attributes:
        sums: The sum of the values in each block of consecutive draws.
        squares: The sum of their squares over all draws of each chain.
        counts: The number of draws in each block.
    """

    sums: Float[np.ndarray, "chains blocks *shape"]
    squares: Float[np.ndarray, "chains *shape"]
    counts: Int[np.ndarray, "chains blocks"]

    @classmethod
    def from_shape(
        cls, chain_count: int, block_count: int, shape: tuple[int, ...]
    ) -> "BlockAccumulator":
        """An empty accumulator for values of this `shape`."""
        return cls(
            sums=np.zeros((chain_count, block_count, *shape)),
            squares=np.zeros((chain_count, *shape)),
            counts=np.zeros((chain_count, block_count), int),
        )

    def add_draw(self, chains: Any, draw_index: int, draw_count: int, values: np.ndarray) -> None:
        """Add one of `draw_count` draws in place, to the chains that the index `chains` selects."""
        block = draw_index * self.counts.shape[1] // draw_count
        self.sums[chains, block] += values
        self.squares[chains] += np.square(values, dtype=float)
        self.counts[chains, block] += 1

    def concatenate_with(self, later: "BlockAccumulator") -> "BlockAccumulator":
        """Append `later`, and merge the shortest adjacent blocks down to `choose_block_count`."""
        sums = np.hstack([self.sums, later.sums])
        counts = np.hstack([self.counts, later.counts])
        sizes = counts[0].tolist()
        starts = list(range(len(sizes)))
        block_count = choose_block_count(len(sums), sum(sizes), sums.shape[2:])
        while len(sizes) > block_count:
            first = int(np.argmin(np.add(sizes[:-1], sizes[1:])))
            sizes[first] += sizes[first + 1]
            del sizes[first + 1]
            del starts[first + 1]
        return BlockAccumulator(
            sums=np.add.reduceat(sums, starts, 1),
            squares=self.squares + later.squares,
            counts=np.add.reduceat(counts, starts, 1),
        )

    def select_value(self, index: int) -> "BlockAccumulator":
        """The accumulator of one `index` on the last axis of the values."""
        return BlockAccumulator(self.sums[..., index], self.squares[..., index], self.counts)

    def compute_block_means(self) -> Float[np.ndarray, "points chains blocks"]:
        """The mean of each block, with the points flattened into the first axis."""
        point_count = math.prod(self.squares.shape[1:])
        sums = self.sums.reshape(*self.counts.shape, point_count)
        return np.moveaxis(sums, -1, 0) / self.counts


class _Diagnostics(NamedTuple):
    """The verdict for all points, and the τ [draws] and R-hat of those that were tested."""

    verdict: str
    tau: Any = np.nan
    rhat: Any = np.nan


def estimate_from_accumulator(
    production: BlockAccumulator, burn_in: BlockAccumulator | None
) -> Estimate:
    """Estimate every point, with one verdict for all.

    If `burn_in` is None, the chains are taken to start in equilibrium. A point that is always NaN
    stays so. One that never changes has error 0, and one that seldom does has error NaN.
    """
    block_means = production.compute_block_means()
    shape = production.squares.shape[1:]
    draw_count = production.counts.sum()
    mean = production.sums.sum((0, 1)).ravel() / draw_count
    thresholds = block_means.min((1, 2)) + 1e-12 * abs(mean)  # allows for rounding
    excursion_counts = (block_means > thresholds[:, None, None]).sum((1, 2))
    min_excursions = max(min(_MIN_EXCURSIONS, production.counts.size // 2), 1)
    is_testable = excursion_counts >= min_excursions

    if verdict := _find_degenerate_verdict(block_means, mean, excursion_counts, is_testable):
        diagnostics = _Diagnostics(verdict)
    else:
        diagnostics = _assess_points(production, burn_in, block_means, mean, is_testable)
    tau = np.full_like(mean, np.nan)
    tau[is_testable] = diagnostics.tau
    rhat = np.full_like(mean, np.nan)
    rhat[is_testable] = diagnostics.rhat

    def restore_shape(values: np.ndarray) -> Any:
        return values.reshape(shape) if shape else float(values[0])

    result = Estimate(
        mean=restore_shape(mean),
        standard_error=None,
        interval=None,
        tau=restore_shape(tau),
        ess=restore_shape(draw_count / (2 * tau)),
        rhat=restore_shape(rhat),
        verdict=diagnostics.verdict,
    )
    if result.status is not Status.OK:
        return result
    weights = production.counts / production.counts.mean()  # blocks differ in length
    errors, degrees_of_freedom = compute_standard_error(
        (block_means - mean[:, None, None]) * weights
    )
    untested_errors = np.where(excursion_counts == 0, 0 * mean, np.nan)  # NaN if the mean is
    errors = np.where(is_testable, errors, untested_errors)
    return result.with_error(restore_shape(errors), degrees_of_freedom)


def _find_degenerate_verdict(
    block_means: Float[np.ndarray, "points chains blocks"],
    mean: Float[np.ndarray, " points"],
    excursion_counts: Int[np.ndarray, " points"],
    is_testable: Bool[np.ndarray, " points"],
) -> str | None:
    """The verdict if the values allow no test of convergence, and otherwise None."""
    is_undefined = np.isnan(block_means).all((1, 2))
    if is_undefined.all() or not np.isfinite(mean[~is_undefined]).all():
        return "not finite: some values are NaN or infinite"
    if block_means[0].size < MIN_CHAINS:
        return "too short: an error bar needs at least four configurations"
    if not excursion_counts.any():
        return "constant: the values have zero variance, so their convergence cannot be tested"
    return None if is_testable.any() else RARE_VALUES_VERDICT


def _assess_points(
    production: BlockAccumulator,
    burn_in: BlockAccumulator | None,
    block_means: Float[np.ndarray, "points chains blocks"],
    mean: Float[np.ndarray, " points"],
    is_testable: Bool[np.ndarray, " points"],
) -> _Diagnostics:
    """Test the points that `is_testable` selects. `block_means` and `mean` are of `production`."""
    variance = production.squares.sum(0).ravel() / production.counts.sum() - mean**2
    block_spread = block_means[is_testable].std((1, 2))

    def normalize_blocks(values: np.ndarray) -> np.ndarray:
        return (values[is_testable] - mean[is_testable, None, None]) / block_spread[:, None, None]

    normalized = normalize_blocks(block_means)
    burn_in_blocks = None if burn_in is None else normalize_blocks(burn_in.compute_block_means())
    with np.errstate(invalid="ignore", divide="ignore"):
        verdict = assess_block_convergence(normalized, burn_in_blocks)
        has_rhat = normalized.shape[-1] >= reducers.MIN_RHAT_DRAWS
        rhat = reducers.rhat(normalized) if has_rhat else np.nan
        if Status.from_verdict(verdict) is Status.DRIFTING:
            return _Diagnostics(verdict, rhat=rhat)  # a transient dominates the variance, and so τ
        # Block means lose the fast part of the variance, but keep its product with τ.
        block_tau = compute_pooled_time(normalized) * production.counts.mean()
        return _Diagnostics(verdict, block_tau * block_spread**2 / variance[is_testable], rhat)
