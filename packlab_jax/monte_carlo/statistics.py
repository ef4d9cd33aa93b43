"""The counters and summaries of runs, as plain numbers in meters and seconds."""

import dataclasses

from packlab_jax.rendering.text_tables import format_properties


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackingStatistics:
    """The summary of a `PackingResult`.

    Radii are in meters, and `radius_std` is the population standard deviation. The two packing
    fractions are equal. The insertion counters and the runtime are totals since the RSA simulator's
    last `reset`, and are 0 for a Metropolis result.

    Example:
        >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
        >>> sampler = pj.samplers.ConstantRadiusSampler(50 * pj.ureg.nm)
        >>> options = pj.monte_carlo.RSAOptions(maximum_spheres=20, random_seed=1)
        >>> result = pj.monte_carlo.RSASimulator(domain, sampler, options).run()
        >>> result.statistics.sphere_count
        20
    """

    sphere_count: int
    packing_fraction_geometry: float
    packing_fraction_simulator: float
    attempted_insertions: int = 0
    accepted_insertions: int = 0
    rejected_insertions: int = 0
    consecutive_rejections: int = 0
    radius_min: float
    radius_max: float
    radius_mean: float
    radius_median: float
    radius_std: float
    total_runtime_seconds: float = 0.0

    def print(self) -> None:
        """Print every field as a table."""
        print(format_properties(dataclasses.asdict(self)))


@dataclasses.dataclass
class MetropolisStatistics:
    """A `MetropolisSimulator`'s totals since construction or `reset`, which it updates in place.

    Example:
        >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
        >>> positions = [[0, 0, 0], [200, 0, 0]] * pj.ureg.nm
        >>> radii = [50, 30] * pj.ureg.nm
        >>> spheres = pj.monte_carlo.PackingConfiguration.from_arrays(positions, radii, [0, 1])
        >>> options = pj.monte_carlo.MetropolisOptions(maximum_displacement=30 * pj.ureg.nm)
        >>> simulator = pj.monte_carlo.MetropolisSimulator(domain, spheres, options)
        >>> result = simulator.run_sweeps(10)
        >>> simulator.statistics.attempted_moves
        20
    """

    attempted_moves: int = 0
    accepted_moves: int = 0
    completed_sweeps: int = 0
    total_runtime_seconds: float = 0.0

    @property
    def rejected_moves(self) -> int:
        """The number of attempted moves that were not accepted."""
        return self.attempted_moves - self.accepted_moves

    @property
    def acceptance_rate(self) -> float:
        """The fraction of moves that were accepted, or 0 before any move."""
        return self.accepted_moves / max(self.attempted_moves, 1)


@dataclasses.dataclass(frozen=True)
class EstimatorStatistics:
    """The totals and means over the packings of one call of `PackingEstimator.estimate`."""

    requested_samples: int = 0
    completed_samples: int = 0
    attempted_insertions: int = 0
    accepted_insertions: int = 0
    rejected_insertions: int = 0
    acceptance_rate: float = 0.0
    total_spheres: int = 0
    mean_sphere_count: float = 0.0
    mean_packing_fraction: float = 0.0
    total_runtime_seconds: float = 0.0
    mean_runtime_seconds: float = 0.0
