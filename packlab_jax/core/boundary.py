"""The boundary conditions of a box."""

import dataclasses
from typing import TypeVar

import numpy as np
from jaxtyping import Array, Float

Periodic = tuple[bool, ...]
AnyArray = TypeVar("AnyArray", np.ndarray, Array)


@dataclasses.dataclass(frozen=True)
class Boundary:
    """Which axes of the box [0, L) are periodic, and what bounds the others.

    It is hashable, so it can be a static argument of a compiled program. Its methods take floats;
    the exact forms that decide a move are in `geometry.py`, and take a `Boundary`.

    Attributes:
        periodic: One flag for each axis. Any other axis has a hard wall at 0 and at L.
        is_open: Whether the other axes are instead the edges of a field of view.
    """

    periodic: Periodic
    is_open: bool = False

    @property
    def dim(self) -> int:
        """The number of axes."""
        return len(self.periodic)

    @property
    def is_fully_periodic(self) -> bool:
        """Whether there is no wall or edge."""
        return all(self.periodic)

    @property
    def periodic_axes(self) -> list[int]:
        """The indices of the periodic axes."""
        return [axis for axis, is_periodic in enumerate(self.periodic) if is_periodic]

    @property
    def bounded_axes(self) -> list[int]:
        """The indices of the axes that end in walls or, in an open box, in edges."""
        return [axis for axis, is_periodic in enumerate(self.periodic) if not is_periodic]

    def compute_volume(self, lengths: Float[AnyArray, "*stack d"]) -> Float[AnyArray, "*stack"]:
        """The volume of boxes with sides of these `lengths`."""
        return lengths.prod(-1)

    def compute_periods(self, lengths: Float[AnyArray, "*stack d"]) -> Float[AnyArray, "*stack d"]:
        """The length that fixed-point coordinates span: L on a periodic axis, and otherwise 2L."""
        factors = [1 if is_periodic else 2 for is_periodic in self.periodic]
        return lengths * np.array(factors, lengths.dtype, ndmin=lengths.ndim)

    def apply_minimum_image(
        self, separations: Float[np.ndarray, "*pairs d"], lengths: Float[np.ndarray, " d"]
    ) -> Float[np.ndarray, "*pairs d"]:
        """The shortest periodic image of each vector in `separations`."""
        return separations - lengths * self.periodic * np.rint(separations / lengths)

    def compute_wall_distances(
        self, positions: Float[AnyArray, "*stack n d"], lengths: Float[AnyArray, "*#stack d"]
    ) -> Float[AnyArray, "*stack n d"]:
        """The distance to the nearer wall or edge on each axis; infinite on a periodic one."""
        xp = positions.__array_namespace__()
        distances = xp.minimum(positions, lengths[..., None, :] - positions)
        return xp.where(np.array(self.periodic, ndmin=distances.ndim), np.inf, distances)
