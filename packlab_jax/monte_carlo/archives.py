"""Saving and loading packings in PackLab's .npz format."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Int

from packlab_jax.io import packlab_npz
from packlab_jax.monte_carlo.arguments import attach_meters, check_type
from packlab_jax.monte_carlo.configuration import PackingConfiguration
from packlab_jax.monte_carlo.domain import PackingDomain
from packlab_jax.monte_carlo.snapshot import Snapshot


class LoadedPackingConfiguration(Snapshot):
    """The spheres and the box that `load_packing` returns. `save` keeps their user metadata.

    Attributes:
        metadata: The file's whole JSON object. The other attributes are those of `Snapshot`.

    Example:
        >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
        >>> sampler = pj.samplers.ConstantRadiusSampler(50 * pj.ureg.nm)
        >>> options = pj.monte_carlo.RSAOptions(maximum_spheres=20, random_seed=1)
        >>> result = pj.monte_carlo.RSASimulator(domain, sampler, options).run()
        >>> result.save("packing.npz", metadata={"sample": "A"})
        >>> pj.monte_carlo.load_packing("packing.npz").metadata["user_metadata"]
        {'sample': 'A'}
    """

    def __init__(self, archive: packlab_npz.PackLabArchive) -> None:
        self.metadata = archive.metadata
        configuration = PackingConfiguration.from_arrays(
            attach_meters(archive.positions_m),
            attach_meters(archive.radii_m),
            archive.classes_index,
        )
        length_x, length_y, length_z = map(attach_meters, archive.box_lengths_m)
        domain = PackingDomain(length_x, length_y, length_z, archive.periodic)
        run_metadata = self.metadata.get("run_metadata", {})
        super().__init__(configuration, domain, self.metadata["source"], run_metadata)
        self._user_metadata = self.metadata.get("user_metadata", {})

    @property
    def classes_index(self) -> Int[np.ndarray, " n"]:
        """A copy of each sphere's class label."""
        return self.sphere_configuration._classes.copy()


def save_packing(
    packing: Snapshot | PackingConfiguration,
    path: str | os.PathLike[str],
    *,
    domain: PackingDomain | None = None,
    source: str | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write a result, a loaded packing or a configuration in PackLab's .npz format.

    Args:
        packing: The spheres to save.
        path: A file name that ends in ".npz". An existing file is replaced atomically.
        domain: The box. It defaults to the packing's own; a configuration requires it.
        source: "rsa", "metropolis" or "unknown". It defaults to the packing's own, if it has one.
        metadata: User metadata, as JSON values. It defaults to that of a loaded packing.

    Raises:
        TypeError: If an argument has the wrong type, or `metadata` is not JSON-serializable.
        ValueError: If `domain` is missing, `path` or `source` is invalid, or spheres overlap.
        OSError: If the file cannot be written.

    Example:
        >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
        >>> positions = [[0, 0, 0], [200, 0, 0]] * pj.ureg.nm
        >>> radii = [50, 30] * pj.ureg.nm
        >>> spheres = pj.monte_carlo.PackingConfiguration.from_arrays(positions, radii, [0, 1])
        >>> pj.monte_carlo.save_packing(spheres, "packing.npz", domain=domain)
    """
    if not isinstance(packing, Snapshot):
        check_type("packing", packing, PackingConfiguration, " or a result")
        if domain is None:
            raise ValueError("domain is None, but a configuration has no box; pass its domain.")
        check_type("domain", domain, PackingDomain)
        packing = Snapshot(packing, domain, source="unknown", run_metadata={})
    packing.save(path, domain=domain, source=source, metadata=metadata)


def load_packing(path: str | os.PathLike[str]) -> LoadedPackingConfiguration:
    """Read a .npz archive that this package or PackLab wrote.

    Args:
        path: The file to read.

    Returns:
        The spheres, the box and the metadata, with lengths in meters.

    Raises:
        ValueError: If the file is missing, unreadable or invalid, or its spheres overlap.

    Example:
        >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
        >>> sampler = pj.samplers.ConstantRadiusSampler(50 * pj.ureg.nm)
        >>> options = pj.monte_carlo.RSAOptions(maximum_spheres=20, random_seed=1)
        >>> result = pj.monte_carlo.RSASimulator(domain, sampler, options).run()
        >>> result.save("packing.npz")
        >>> pj.monte_carlo.load_packing("packing.npz")
        <LoadedPackingConfiguration source='rsa', spheres=20>
    """
    return LoadedPackingConfiguration(packlab_npz.load_archive(path))
