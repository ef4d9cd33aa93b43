"""The result of a simulator's run."""

import functools
from typing import Any

import numpy as np
from jaxtyping import Float

from packlab_jax.monte_carlo.arguments import attach_meters
from packlab_jax.monte_carlo.configuration import DEFAULT_MAX_PAIRS, PackingConfiguration
from packlab_jax.monte_carlo.domain import PackingDomain
from packlab_jax.monte_carlo.plotting import PlottableSnapshot
from packlab_jax.monte_carlo.statistics import PackingStatistics
from packlab_jax.units import Length


class PackingResult(PlottableSnapshot):
    """The spheres after a run of either simulator. Later runs do not change it, and it pickles.

    Args:
        configuration: The spheres, which are copied to `sphere_configuration`.
        domain: The box, which is copied.
        source: "rsa" or "metropolis".
        run_metadata: The seed that was used, and the run's limits.
        min_class_count: The number of classes, if the last ones may be empty; 0 by default.
        **counters: The insertion counters and the runtime of `PackingStatistics`.

    Example:
        >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
        >>> sampler = pj.samplers.ConstantRadiusSampler(50 * pj.ureg.nm)
        >>> options = pj.monte_carlo.RSAOptions(maximum_spheres=20, random_seed=1)
        >>> result = pj.monte_carlo.RSASimulator(domain, sampler, options).run()
        >>> result
        <PackingResult source='rsa', spheres=20>
    """

    def __init__(
        self,
        configuration: PackingConfiguration,
        domain: PackingDomain,
        source: str,
        run_metadata: dict[str, Any],
        min_class_count: int = 0,
        **counters: Any,
    ) -> None:
        super().__init__(configuration, domain, source, run_metadata, min_class_count)
        self._counters = counters
        # The bin centers and values of the latest total g(r). Pickles store this plain tuple.
        self._total: tuple[np.ndarray, np.ndarray] | None = None

    @functools.cached_property
    def statistics(self) -> PackingStatistics:
        """The packing fraction, the distribution of radii and the run's counters."""
        spheres = self.sphere_configuration
        radii = spheres._radii if spheres.count else np.zeros(1)
        packing_fraction = float(self.partial_volume_fractions.sum())
        return PackingStatistics(
            sphere_count=spheres.count,
            packing_fraction_geometry=packing_fraction,
            packing_fraction_simulator=packing_fraction,
            radius_min=float(radii.min()),
            radius_max=float(radii.max()),
            radius_mean=float(radii.mean()),
            radius_median=float(np.median(radii)),
            radius_std=float((radii - radii[0]).std()),  # exactly 0 for equal radii
            **self._counters,
        )

    @property
    def partial_volumes(self) -> Float[np.ndarray, " classes"]:
        """The total sphere volume of each class, as plain numbers in m³."""
        spheres = self.sphere_configuration
        volumes = np.bincount(
            spheres._classes, weights=spheres._compute_volumes(), minlength=self._class_count
        )
        return volumes.astype(float)

    @property
    def partial_volume_fractions(self) -> Float[np.ndarray, " classes"]:
        """The fraction of the box that each class fills."""
        return self.partial_volumes / self._domain.volume

    def compute_pair_correlation_function(
        self,
        *,
        n_bins: int = 80,
        maximum_pairs: int = DEFAULT_MAX_PAIRS,
        random_seed: int = 0,
        edge_correction: bool = True,
    ) -> tuple[Length, Float[np.ndarray, " bins"]]:
        """Compute g(r) of all classes together. The `pair_correlation_` properties keep it.

        Args:
            n_bins: The number of equal bins up to half the shortest box length; 80 by default.
            maximum_pairs: The most pairs to sample, 10⁶ by default. 0 uses all pairs.
            random_seed: The seed for sampling pairs. Here the default, 0, is reproducible too.
            edge_correction: Whether to divide out the effect of walls. The default is True.

        Returns:
            The bin centers, as a quantity in meters, and g in each bin.

        Raises:
            TypeError: If an argument has the wrong type, or a count or seed is negative.
            RuntimeError: If `n_bins` is 0, as in PackLab.
            ValueError: If there are fewer than two spheres, or g would not fit in memory.

        Example:
            >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
            >>> sampler = pj.samplers.ConstantRadiusSampler(50 * pj.ureg.nm)
            >>> options = pj.monte_carlo.RSAOptions(maximum_spheres=20, random_seed=1)
            >>> result = pj.monte_carlo.RSASimulator(domain, sampler, options).run()
            >>> centers, g = result.compute_pair_correlation_function(n_bins=5)
            >>> g[:2].tolist()  # inside the hard core
            [0.0, 0.0]
        """
        correlation = self.sphere_configuration._compute_pair_correlation(
            self._domain,
            class_count=1,
            n_bins=n_bins,
            maximum_pairs=maximum_pairs,
            random_seed=random_seed,
            edge_correction=edge_correction,
        )
        self._total = (correlation.bin_centers, correlation.g[0, 0])
        return self._get_total_correlation()

    @property
    def pair_correlation_centers(self) -> Length:
        """The bin centers of the latest total g(r), as a quantity in meters."""
        bin_centers, _ = self._get_total_correlation()
        return bin_centers

    @property
    def pair_correlation_values(self) -> Float[np.ndarray, " bins"]:
        """The values of the latest total g(r)."""
        _, g = self._get_total_correlation()
        return g

    def _get_total_correlation(self) -> tuple[Length, Float[np.ndarray, " bins"]]:
        """Copy the cached total g(r), or compute it with the default arguments if there is none."""
        if self._total is None:
            return self.compute_pair_correlation_function()
        bin_centers, g = self._total
        return attach_meters(bin_centers), g.copy()
