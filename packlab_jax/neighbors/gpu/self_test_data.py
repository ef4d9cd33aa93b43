"""The system on which each kernel is verified, and a reference result for it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, Spheres, compute_contact_distance, is_overlapping

_CHAIN_COUNT = 135  # enough to share CUDA blocks, with the last one partly empty
_PARTICLE_COUNT = 150


def make_crowded_system() -> tuple[Spheres, Metric, Boundary]:
    """A stack of unequal spheres, with many overlaps, in a slit. The leaves are NumPy arrays."""
    generator = np.random.default_rng(0)
    shape = (_CHAIN_COUNT, 3, _PARTICLE_COUNT)
    grid: Any = generator.integers([[2**32], [2**32], [2**31]], size=shape, dtype=np.uint32)
    spacing = 2**32 / _PARTICLE_COUNT ** (1 / 3)
    radii: Any = spacing * generator.uniform(0.2, 0.35, (_CHAIN_COUNT, _PARTICLE_COUNT))
    axis_scales: Any = np.array([1, 1.25, 1.75], np.float32)
    metric = Metric(axis_scales, axis_scales[0])
    return Spheres(grid, radii.astype(np.float32)), metric, Boundary((True, True, False))


def count_overlaps_directly(spheres: Spheres, metric: Metric) -> Float32[Array, " n"]:
    """How many others each sphere overlaps, in O(N²)."""
    contact_distances = compute_contact_distance(spheres.radii[:, None], spheres.radii[None])
    overlaps = is_overlapping(
        spheres.grid[:, :, None], spheres.grid[:, None], contact_distances, metric
    )
    return overlaps.sum(1, dtype=jnp.float32) - 1  # each overlaps itself
