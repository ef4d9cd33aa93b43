"""Fixed-point coordinates: uint32 fractions of a period, called the grid.

The period of a periodic axis is its side L, so wrapping and the minimum image are integer
overflow. A walled axis has period 2L, so no image of a particle is nearer than the particle itself.

These functions take NumPy or JAX arrays, and compute in the precision that they are given.
"""

import numpy as np
from jaxtyping import Float, Int32, UInt32

from packlab_jax.core.boundary import AnyArray, Boundary

GRID_POINT_COUNT = 2.0**32


def to_grid(
    positions: Float[AnyArray, "*stack n d"],
    lengths: Float[AnyArray, "*#stack d"],
    boundary: Boundary,
) -> UInt32[AnyArray, "*stack d n"]:
    """The grid point nearest to each position, wrapped into the period. The axis comes first."""
    xp = positions.__array_namespace__()
    fractions = positions.mT / boundary.compute_periods(lengths)[..., None]
    points = xp.round((fractions - xp.floor(fractions)) * GRID_POINT_COUNT)
    return xp.where(points < GRID_POINT_COUNT, points, 0).astype(np.uint32)


def from_grid(
    grid: UInt32[AnyArray, "*stack d n"], lengths: Float[AnyArray, "*#stack d"], boundary: Boundary
) -> Float[AnyArray, "*stack n d"]:
    """Positions in [0, L), in the unit and precision of `lengths`."""
    xp = lengths.__array_namespace__()
    max_fraction = 1 - np.finfo(lengths.dtype).eps  # float32 would round the last points up to L
    fractions = xp.minimum(grid.astype(lengths.dtype) / GRID_POINT_COUNT, max_fraction)
    return (fractions * boundary.compute_periods(lengths)[..., None]).mT


def unwrap_displacements(
    grid: UInt32[AnyArray, "*stack d n"],
    origin: UInt32[AnyArray, "*#stack d n"],
    windings: Int32[AnyArray, "*stack d n"],
    lengths: Float[AnyArray, "*#stack d"],
    boundary: Boundary,
) -> Float[AnyArray, "*stack n d"]:
    """The vector from `origin` to `grid` plus `windings` periods, without cancellation."""
    # Split it into the minimum image, in grid steps, and a whole number of periods.
    steps = (grid - origin).view(np.int32)
    whole_periods = windings + (steps < 0).astype(np.int32) - (grid < origin).astype(np.int32)
    periods = whole_periods.astype(lengths.dtype) + steps.astype(lengths.dtype) / GRID_POINT_COUNT
    return (periods * boundary.compute_periods(lengths)[..., None]).mT


def compute_drift(
    displacements: Float[AnyArray, "*stack n d"], boundary: Boundary
) -> Float[AnyArray, "*stack 1 d"]:
    """The mean displacement along the periodic axes; zero for a single particle."""
    particle_count = displacements.shape[-2]
    mask = np.array(boundary.periodic, ndmin=displacements.ndim) & (particle_count > 1)
    return displacements.mean(-2, keepdims=True) * mask.astype(displacements.dtype)


def wrap_positions(
    positions: Float[np.ndarray, "n d"], lengths: Float[np.ndarray, " d"], boundary: Boundary
) -> Float[np.ndarray, "n d"]:
    """`positions` in [0, L) on each periodic axis.

    Coordinates that are already in range keep their bits, and if all are, nothing is copied.
    """
    has_negative = positions.min(initial=0) < 0
    wrapped = positions
    for axis in boundary.periodic_axes:
        length = lengths[axis]
        if not has_negative and positions[:, axis].max(initial=0) < length:
            continue
        if wrapped is positions:
            wrapped = positions.copy()
        column = wrapped[:, axis]
        outside = np.flatnonzero((column < 0) | (column >= length))
        # Wrapped twice, because a tiny negative coordinate first rounds to L.
        with np.errstate(invalid="ignore"):
            column[outside] = column[outside] % length % length
    return wrapped
