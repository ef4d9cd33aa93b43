"""Averaging g(r) over many independent RSA packings."""

import copy
import dataclasses
import time

import numpy as np
from jaxtyping import Bool, Float

from packlab_jax.monte_carlo.arguments import read_count, resolve_seed
from packlab_jax.monte_carlo.domain import PackingDomain
from packlab_jax.monte_carlo.options import RSAOptions
from packlab_jax.monte_carlo.pair_correlation import count_ordered_pairs
from packlab_jax.monte_carlo.rsa import RSASimulator
from packlab_jax.monte_carlo.statistics import EstimatorStatistics, PackingStatistics
from packlab_jax.rendering.text_tables import format_properties
from packlab_jax.samplers import RadiusSampler
from packlab_jax.units import Length


@dataclasses.dataclass(frozen=True, eq=False)
class PackingEstimate:
    """The result of `PackingEstimator.estimate`, which has an example.

    Attributes:
        centers: The bin centers, as a quantity in meters.
        mean_g: The mean of g(r) over the packings, for each pair of classes.
        std_g: The sample standard deviation between packings. It is not a standard error.
        number_of_species: The number of classes.
        number_of_bins: The number of bins.
        random_seed: The seed that reproduces the packings.
    """

    centers: Length
    mean_g: Float[np.ndarray, "classes classes bins"]
    std_g: Float[np.ndarray, "classes classes bins"]
    number_of_species: int
    number_of_bins: int
    random_seed: int


class PackingEstimator:
    """Estimates the partial pair correlation functions of random sequential addition.

    Args:
        domain: The box, which is copied.
        radius_sampler: The size distribution, with a unit of length.
        options: The limits of each packing, which are read at each call of `estimate`.
        number_of_bins: The number of equal bins up to half the shortest box length.

    Attributes:
        statistics: The counters of the latest estimate.

    Raises:
        TypeError: If one of the first three arguments is invalid.
        RuntimeError: If `number_of_bins` is not a positive integer, as in PackLab.

    Example:
        >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
        >>> sampler = pj.samplers.ConstantRadiusSampler(50 * pj.ureg.nm)
        >>> options = pj.monte_carlo.RSAOptions(maximum_spheres=20, random_seed=1)
        >>> estimator = pj.monte_carlo.PackingEstimator(domain, sampler, options, 5)
        >>> estimator.statistics.completed_samples
        0
    """

    def __init__(
        self,
        domain: PackingDomain,
        radius_sampler: RadiusSampler,
        options: RSAOptions,
        number_of_bins: int,
    ) -> None:
        RSASimulator(domain, radius_sampler, options)  # validates these arguments
        self._domain = copy.copy(domain)
        self._sampler = radius_sampler
        self._options = options
        self._bin_count = read_count("number_of_bins", number_of_bins, RuntimeError, minimum=1)
        self.statistics = EstimatorStatistics()

    def estimate(
        self,
        number_of_samples: int,
        maximum_pairs: int = 0,
        progress: bool = False,
        progress_interval: int = 1,
        *,
        edge_correction: bool = True,
    ) -> PackingEstimate:
        """Generate packings and average their g(r).

        The first packing equals that of an `RSASimulator` with the same options. Each pair of
        classes is averaged over the packings that contain such a pair, and is 0 if none does.

        Args:
            number_of_samples: The number of packings.
            maximum_pairs: The most pairs to sample per packing. The default, 0, uses all pairs.
            progress: Whether to print progress lines. The default is False.
            progress_interval: The number of packings between those lines; 1 by default.
            edge_correction: Whether to divide out the effect of walls. The default is True.

        Returns:
            The mean and the standard deviation of g(r).

        Raises:
            TypeError: If `maximum_pairs` is not a non-negative integer.
            ValueError: If `number_of_samples` or `progress_interval` is not a positive integer, or
                a packing has fewer than two spheres.

        Example:
            >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
            >>> sampler = pj.samplers.ConstantRadiusSampler(50 * pj.ureg.nm)
            >>> options = pj.monte_carlo.RSAOptions(maximum_spheres=20, random_seed=1)
            >>> estimator = pj.monte_carlo.PackingEstimator(domain, sampler, options, 5)
            >>> estimator.estimate(number_of_samples=3).mean_g.shape
            (1, 1, 5)
        """
        sample_count = read_count("number_of_samples", number_of_samples, ValueError, minimum=1)
        interval = read_count("progress_interval", progress_interval, ValueError, minimum=1)
        max_pairs = read_count("maximum_pairs", maximum_pairs, TypeError)
        seed = resolve_seed(self._options.random_seed)
        options = dataclasses.replace(self._options, random_seed=seed)
        simulator = RSASimulator(self._domain, self._sampler, options)
        moments = _RunningMoments()
        totals = _RunningTotals(sample_count)
        for sample_number in range(1, sample_count + 1):
            simulator.reset()
            result = simulator.run()
            bin_centers, g = result.compute_partial_pair_correlation_function(
                n_bins=self._bin_count,
                maximum_pairs=max_pairs,
                random_seed=sample_number,
                edge_correction=edge_correction,
            )
            has_pairs = count_ordered_pairs(result.sphere_configuration._classes, len(g)) > 0
            moments.add_sample(g, has_pairs[..., None])
            totals.add_packing(result.statistics)
            self.statistics = totals.to_statistics()
            if progress and (sample_number % interval == 0 or sample_number == sample_count):
                print(f"{sample_number}/{sample_count}: {_describe_packing(result.statistics)}")
        return PackingEstimate(
            centers=bin_centers,
            mean_g=moments.mean,
            std_g=moments.compute_standard_deviation(),
            number_of_species=len(moments.mean),
            number_of_bins=self._bin_count,
            random_seed=seed,
        )

    def print_statistics(self) -> None:
        """Print `statistics` as a table."""
        print(format_properties(dataclasses.asdict(self.statistics)))


class _RunningMoments:
    """Welford's running mean and variance, with a separate sample count for each entry."""

    def __init__(self) -> None:
        self.counts = np.zeros(())
        self.mean = np.zeros(())
        self.squared_deviations = np.zeros(())

    def add_sample(
        self, values: Float[np.ndarray, "*shape"], mask: Bool[np.ndarray, "*#shape"]
    ) -> None:
        deviations = (values - self.mean) * mask
        self.counts = self.counts + mask
        self.mean = self.mean + deviations / np.maximum(self.counts, 1)
        self.squared_deviations = self.squared_deviations + deviations * (values - self.mean)

    def compute_standard_deviation(self) -> Float[np.ndarray, "*shape"]:
        return np.sqrt(self.squared_deviations / np.maximum(self.counts - 1, 1))


@dataclasses.dataclass
class _RunningTotals:
    """Sums over the packings generated so far."""

    requested_samples: int
    completed_samples: int = 0
    attempt_count: int = 0
    sphere_count: int = 0
    packing_fraction_sum: float = 0.0
    start_time: float = dataclasses.field(default_factory=time.perf_counter)

    def add_packing(self, statistics: PackingStatistics) -> None:
        self.completed_samples += 1
        self.attempt_count += statistics.attempted_insertions
        self.sphere_count += statistics.sphere_count
        self.packing_fraction_sum += statistics.packing_fraction_geometry

    def to_statistics(self) -> EstimatorStatistics:
        elapsed_seconds = time.perf_counter() - self.start_time
        return EstimatorStatistics(
            requested_samples=self.requested_samples,
            completed_samples=self.completed_samples,
            attempted_insertions=self.attempt_count,
            accepted_insertions=self.sphere_count,
            rejected_insertions=self.attempt_count - self.sphere_count,
            acceptance_rate=self.sphere_count / self.attempt_count,
            total_spheres=self.sphere_count,
            mean_sphere_count=self.sphere_count / self.completed_samples,
            mean_packing_fraction=self.packing_fraction_sum / self.completed_samples,
            total_runtime_seconds=elapsed_seconds,
            mean_runtime_seconds=elapsed_seconds / self.completed_samples,
        )


def _describe_packing(statistics: PackingStatistics) -> str:
    return (
        f"{statistics.sphere_count:,} spheres in {statistics.attempted_insertions:,} attempts,"
        f" at packing fraction {statistics.packing_fraction_geometry:.4f}"
    )
