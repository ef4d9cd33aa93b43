"""A validated, immutable box whose lengths may carry a unit."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from packlab_jax import units
from packlab_jax.core.arguments import check_periodic, check_positive
from packlab_jax.core.boundary import Boundary, Periodic
from packlab_jax.units import Length, attach_unit, make_read_only


class Box:
    """A rectangular box that spans [0, L) on each of 1, 2 or 3 axes. It is immutable.

    An axis that is not periodic has two hard walls. `Box.open` makes a box with neither walls nor
    periodic axes.

    Args:
        lengths: The side lengths [length], as plain numbers or pint quantities. For a stack of
            configurations they may have its leading axes.
        periodic: One flag, or one for each axis. By default all axes are periodic.

    Raises:
        ValueError: If a length is not finite and above zero, or the number of sides or flags is
            wrong.
        TypeError: If `lengths` has a unit that is not a length, or `periodic` is not boolean.

    Example:
        >>> pj.Box([10, 4], periodic=(True, False))
        Box([10.  4.], periodic=(True, False))
    """

    # Pickles store these names.
    __slots__ = ("_is_open", "_lengths", "_periodic", "_unit")

    def __init__(self, lengths: Length, periodic: bool | Sequence[bool] = True) -> None:
        plain_lengths, self._unit = units.split_unit("lengths", lengths)
        self._lengths = make_read_only(np.atleast_1d(plain_lengths))
        if not 1 <= self._lengths.shape[-1] <= 3:
            raise ValueError(f"lengths has shape {plain_lengths.shape}; a box has 1, 2 or 3 sides.")
        check_positive("lengths", self._lengths)
        self._periodic = check_periodic(periodic, self._lengths.shape[-1])
        self._is_open = False

    @classmethod
    def open(cls, lengths: Length) -> "Box":
        """Make the region [0, L] in which centers were observed, such as a field of view.

        Its faces are neither walls nor periodic, so particles may protrude from them. `measure`
        corrects for the neighbors that lie outside; `sample` and `to_state` raise.

        Args:
            lengths: The side lengths [length], as for `Box`.

        Returns:
            A box whose `is_open` is true.

        Raises:
            ValueError: If `lengths` is not 1, 2 or 3 finite lengths above zero.

        Example:
            >>> pj.Box.open([10, 4]).periodic
            (False, False)
        """
        box = cls(lengths, periodic=False)
        box._is_open = True
        return box

    @property
    def lengths(self) -> Length:
        """The side lengths in float64, in the unit that they were given in."""
        return attach_unit(self._lengths, self._unit)

    @property
    def periodic(self) -> Periodic:
        """One flag for each axis."""
        return self._periodic

    @property
    def is_open(self) -> bool:
        """Whether the box was made by `Box.open`. No axis is then periodic."""
        return self._is_open

    @property
    def boundary(self) -> Boundary:
        """`periodic` and `is_open` as one value."""
        return Boundary(self._periodic, self._is_open)

    def with_lengths(self, lengths: Length) -> "Box":
        """A box with the same boundary conditions and these side `lengths`."""
        return Box.open(lengths) if self._is_open else Box(lengths, self._periodic)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        _, slots = state
        self._is_open = False  # older pickles lack it
        for name, value in slots.items():
            setattr(self, name, value)

    def __repr__(self) -> str:
        if self._is_open:
            return f"Box.open({self.lengths})"
        return f"Box({self.lengths}, periodic={self.periodic})"
