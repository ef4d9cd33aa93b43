"""Crystalline starts: choosing the box, and assigning each chain's particles to lattice sites."""

import numpy as np
from jaxtyping import Float, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.generation.errors import PackingFractionError
from packlab_jax.initializers.lattices import (
    build_lattice,
    compute_perfect_aspect,
    find_cell_counts,
    find_nearest_sizes,
)

_MAX_STRAIN = 0.03  # changes the Z of a crystal by about 0.1%
_SCALE_TOLERANCE = 1e-5


def choose_lattice_aspect(name: str, n: int, boundary: Boundary) -> list[float]:
    """Return the relative sides of the most compact box that a perfect crystal of `n` fills."""
    cell_counts = find_cell_counts(name, n)
    if cell_counts is None:
        sizes = " or ".join(map(str, find_nearest_sizes(name, n)))
        raise ValueError(
            f"n is {n}, which does not fill a compact box with whole {name} cells; use n={sizes},"
            " or pass defects=True for vacancies."
        )
    return compute_perfect_aspect(name, np.array(cell_counts), boundary).tolist()


def generate_lattice_starts(
    name: str,
    keys: UInt32[np.ndarray, "chains 2"],
    radii: Float[np.ndarray, " n"],
    lengths: Float[np.ndarray, " d"],
    boundary: Boundary,
    allows_defects: bool,
) -> Float[np.ndarray, "chains n d"]:
    """Return positions on the lattice `name`, for one chain per key.

    Each chain draws its own vacancies and, if the radii differ, its own assignment to sites.

    Raises:
        PackingFractionError: The largest particles would overlap on the lattice.
        ValueError: The lattice has vacancies or strain, and `allows_defects` is False.
    """
    n = len(radii)
    diameter = 2 * radii.max()
    max_strain = np.inf if allows_defects else _MAX_STRAIN
    lattice = build_lattice(name, n, lengths, boundary, diameter, max_strain)
    if lattice is None:
        scale = _find_max_scale(name, n, lengths, boundary, diameter)
        raise PackingFractionError(name, scale**boundary.dim)
    site_count = len(lattice.sites)
    if not allows_defects and (site_count > n or lattice.strain > max_strain):
        raise ValueError(
            f"n = {n} and sides of {lengths.round(3).tolist()} give the {name} lattice"
            f" {site_count - n} vacancies and {lattice.strain:.1%} strain; leave aspect out for a"
            " perfect one, or pass defects=True."
        )
    occupied = np.stack([np.random.default_rng(key).permutation(site_count)[:n] for key in keys])
    if np.ptp(radii) == 0:  # equal particles are numbered by position, for memory locality
        occupied.sort()
    return lattice.sites[occupied]


def _find_max_scale(
    name: str, n: int, lengths: Float[np.ndarray, " d"], boundary: Boundary, diameter: float
) -> float:
    """Bisect for the largest factor on `diameter` at which the lattice has no overlaps."""
    lower = 0.0
    upper = 1.0
    while upper - lower > _SCALE_TOLERANCE:
        scale = (lower + upper) / 2
        if build_lattice(name, n, lengths, boundary, scale * diameter) is None:
            upper = scale
        else:
            lower = scale
    return lower
