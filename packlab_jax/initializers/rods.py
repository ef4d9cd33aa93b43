"""Exact sampling of the equilibrium of hard rods, which therefore need no compression."""

import numpy as np
from jaxtyping import Float


def draw_rods(
    rng: np.random.Generator, radii: Float[np.ndarray, " n"], length: float, is_periodic: bool
) -> Float[np.ndarray, "n 1"]:
    """Draw the centers of rods in random order, with the free length split uniformly into gaps."""
    n = len(radii)
    order = rng.permutation(n)
    # Normalized exponential variates are uniform on the simplex.
    gaps = rng.exponential(size=n if is_periodic else n + 1)
    gaps *= (length - 2 * radii.sum()) / gaps.sum()
    centers = np.empty(n)
    centers[order] = np.cumsum(gaps[:n] + 2 * radii[order]) - radii[order]
    if is_periodic:
        centers = (centers + rng.uniform(0, length)) % length
    return centers[:, None]
