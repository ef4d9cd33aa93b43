"""The first guess and the upper limit of a step size; each `LocalMove` tunes its own."""

import numpy as np
from jaxtyping import Float

from packlab_jax.theory import scaled_particle_z


def compute_max_step(lengths: Float[np.ndarray, "chains d"], n: int) -> float:
    """The upper limit for tuning: 3/4 of the mean spacing, and at most 64 shortest sides.

    A gas accepts any step, but long steps need large cells, which are slow.
    """
    spacing = np.exp(np.log(lengths).mean(-1)) / n ** (1 / lengths.shape[-1])
    return float(np.minimum(0.75 * spacing, 64 * lengths.min(-1)).min())


def estimate_initial_step(diameter: float, packing_fraction: float, dim: int) -> float:
    """A first step for tuning: roughly the mean gap between neighbors, which falls like 1/Z."""
    return 0.8 * diameter / scaled_particle_z(packing_fraction, dim)
