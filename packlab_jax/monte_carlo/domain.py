"""PackLab's rectangular box."""

import numpy as np

from packlab_jax.core.arguments import check_number, check_positive
from packlab_jax.core.boundary import Boundary, Periodic
from packlab_jax.monte_carlo.arguments import attach_meters, read_flag, read_scalar_meters
from packlab_jax.units import Length, make_read_only


class PackingDomain:
    """A box that spans [0, L) on each axis, and is either periodic or has six hard walls.

    Args:
        length_x: The length along x, as a quantity.
        length_y: The length along y, as a quantity.
        length_z: The length along z, as a quantity.
        use_periodic_boundaries: True for a periodic box, or False for walls.

    Raises:
        TypeError: If a length has no unit of length, or the flag is not a boolean.
        ValueError: If a length is not finite and positive.

    Example:
        >>> pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, use_periodic_boundaries=True)
        <PackingDomain lengths=(4e-07, 4e-07, 4e-07) m, periodic=True>
    """

    # The box lengths in meters, and one periodic flag per axis. Pickles store these names.
    __slots__ = ("_sides", "_wraps")

    def __init__(
        self, length_x: Length, length_y: Length, length_z: Length, use_periodic_boundaries: bool
    ) -> None:
        arguments = {"length_x": length_x, "length_y": length_y, "length_z": length_z}
        lengths = {name: read_scalar_meters(name, length) for name, length in arguments.items()}
        for name, length in lengths.items():
            check_positive(name, length)
        is_periodic = read_flag("use_periodic_boundaries", use_periodic_boundaries)
        self._sides = make_read_only(np.array(list(lengths.values())))
        self._wraps: Periodic = (is_periodic,) * 3

    @property
    def length_x(self) -> Length:
        """The length along x, as a quantity in meters."""
        return attach_meters(self._sides[0])

    @property
    def length_y(self) -> Length:
        """The length along y, as a quantity in meters."""
        return attach_meters(self._sides[1])

    @property
    def length_z(self) -> Length:
        """The length along z, as a quantity in meters."""
        return attach_meters(self._sides[2])

    @property
    def use_periodic_boundaries(self) -> bool:
        """Whether the box is periodic."""
        return self._wraps[0]

    @property
    def volume(self) -> float:
        """The volume, as a plain number in m³."""
        return float(self._boundary.compute_volume(self._sides))

    @property
    def _boundary(self) -> Boundary:
        return Boundary(self._wraps)

    def scale(self, scale_factor: float) -> None:
        """Multiply every length in place. Existing simulators and results keep their own box.

        Args:
            scale_factor: A dimensionless factor.

        Raises:
            ValueError: If `scale_factor` is not finite and positive.

        Example:
            >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
            >>> domain.scale(2)
            >>> round(domain.length_x.m_as("nm"))
            800
        """
        factor = check_number("scale_factor", scale_factor)
        check_positive("scale_factor", factor)
        self._sides = make_read_only(self._sides * factor)

    def __copy__(self) -> "PackingDomain":
        # Faster than the default protocol, which matters because every result copies its domain.
        duplicate = object.__new__(PackingDomain)
        duplicate._sides = self._sides
        duplicate._wraps = self._wraps
        return duplicate

    def __repr__(self) -> str:
        lengths = ", ".join(f"{length:g}" for length in self._sides)
        return f"<PackingDomain lengths=({lengths}) m, periodic={self.use_periodic_boundaries}>"
