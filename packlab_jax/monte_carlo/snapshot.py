"""The base class of results and loaded archives: a fixed copy of some spheres and their box."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from packlab_jax.box import Box
from packlab_jax.io import packlab_npz
from packlab_jax.monte_carlo.arguments import attach_meters, check_type
from packlab_jax.monte_carlo.configuration import DEFAULT_MAX_PAIRS, PackingConfiguration
from packlab_jax.monte_carlo.domain import PackingDomain
from packlab_jax.packing import Packing
from packlab_jax.units import Length


class Snapshot:
    """Spheres in a box, which later calls of a simulator do not change.

    Attributes:
        sphere_configuration: The spheres.
        source: What produced them: "rsa", "metropolis" or "unknown".
        run_metadata: The seed that was used, and the run's limits.
    """

    def __init__(
        self,
        configuration: PackingConfiguration,
        domain: PackingDomain,
        source: str,
        run_metadata: dict[str, Any],
        min_class_count: int = 0,
    ) -> None:
        self.sphere_configuration = PackingConfiguration(
            configuration._positions, configuration._radii, configuration._classes
        )
        self.source = source
        self.run_metadata = run_metadata
        self._domain = copy.copy(domain)
        # A sampler's last classes may hold no sphere, so the labels alone can undercount them.
        self._classes = min_class_count
        self._user_metadata: dict[str, Any] = {}

    @property
    def domain(self) -> PackingDomain:
        """A copy of the box, so scaling it does not affect this object."""
        return copy.copy(self._domain)

    @property
    def positions(self) -> Length:
        """A copy of the centers, as a quantity of shape (N, 3) in meters."""
        return self.sphere_configuration.positions

    @property
    def radii(self) -> Length:
        """A copy of the radii, as a quantity of shape (N,) in meters."""
        return self.sphere_configuration.radii

    @property
    def _class_count(self) -> int:
        return max(self._classes, self.sphere_configuration.number_of_classes)

    def compute_partial_pair_correlation_function(
        self,
        *,
        n_bins: int,
        maximum_pairs: int = DEFAULT_MAX_PAIRS,
        random_seed: int = 0,
        edge_correction: bool = True,
    ) -> tuple[Length, Float[np.ndarray, "classes classes bins"]]:
        """Compute g(r) for each pair of classes, as `PackingConfiguration` does, in this box.

        Args:
            n_bins: The number of equal bins up to half the shortest box length.
            maximum_pairs: The most pairs to sample, 10⁶ by default. 0 uses all pairs.
            random_seed: The seed for sampling pairs. Here the default, 0, is reproducible too.
            edge_correction: Whether to divide out the effect of walls. The default is True.

        Returns:
            The bin centers, as a quantity in meters, and g of shape (classes, classes, bins).

        Raises:
            TypeError: If an argument has the wrong type, or a count or seed is negative.
            RuntimeError: If `n_bins` is 0, as in PackLab.
            ValueError: If there are fewer than two spheres, or g would not fit in memory.

        Example:
            >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
            >>> sampler = pj.samplers.ConstantRadiusSampler(50 * pj.ureg.nm)
            >>> options = pj.monte_carlo.RSAOptions(maximum_spheres=20, random_seed=1)
            >>> result = pj.monte_carlo.RSASimulator(domain, sampler, options).run()
            >>> centers, g = result.compute_partial_pair_correlation_function(n_bins=5)
            >>> g.shape
            (1, 1, 5)
        """
        correlation = self.sphere_configuration._compute_pair_correlation(
            self._domain, self._class_count, n_bins, maximum_pairs, random_seed, edge_correction
        )
        return attach_meters(correlation.bin_centers), correlation.g

    def to_packing(self) -> Packing:
        """Convert the spheres for `sample` or `measure`.

        Returns:
            A `Packing` in meters, whose species are the classes.

        Raises:
            ValueError: If there are no spheres.

        Example:
            >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
            >>> sampler = pj.samplers.ConstantRadiusSampler(50 * pj.ureg.nm)
            >>> options = pj.monte_carlo.RSAOptions(maximum_spheres=20, random_seed=1)
            >>> result = pj.monte_carlo.RSASimulator(domain, sampler, options).run()
            >>> result.to_packing().positions.shape
            (20, 3)
        """
        box = Box(attach_meters(self._domain._sides), self._domain._wraps)
        return Packing(self.positions, self.radii, box, self.sphere_configuration._classes)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        domain: PackingDomain | None = None,
        source: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the spheres in PackLab's .npz format.

        Args:
            path: A file name that ends in ".npz". An existing file is replaced atomically.
            domain: The box to store. The default is this object's.
            source: "rsa", "metropolis" or "unknown". The default is this object's.
            metadata: User metadata, as JSON values. It defaults to that of a loaded packing.

        Raises:
            TypeError: If an argument has the wrong type, or `metadata` is not JSON-serializable.
            ValueError: If `path` or `source` is invalid, or spheres overlap in `domain`.
            OSError: If the file cannot be written.

        Example:
            >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
            >>> sampler = pj.samplers.ConstantRadiusSampler(50 * pj.ureg.nm)
            >>> options = pj.monte_carlo.RSAOptions(maximum_spheres=20, random_seed=1)
            >>> result = pj.monte_carlo.RSASimulator(domain, sampler, options).run()
            >>> result.save("packing.npz", metadata={"sample": "A"})
        """
        domain = self._domain if domain is None else domain
        metadata = self._user_metadata if metadata is None else metadata
        check_type("domain", domain, PackingDomain)
        check_type("metadata", metadata, Mapping)
        archive = packlab_npz.PackLabArchive(
            positions_m=self.sphere_configuration._positions,
            radii_m=self.sphere_configuration._radii,
            box_lengths_m=domain._sides,
            classes_index=self.sphere_configuration._classes,
            periodic=domain.use_periodic_boundaries,
            metadata={
                "source": self.source if source is None else source,
                "run_metadata": self.run_metadata,
                "user_metadata": dict(metadata),
            },
        )
        packlab_npz.save_archive(path, archive)

    def __repr__(self) -> str:
        sphere_count = self.sphere_configuration.count
        return f"<{type(self).__name__} source={self.source!r}, spheres={sphere_count}>"
