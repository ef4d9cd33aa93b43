"""The records that pass from a format's reader, and from the caller of `read`, to `assembly`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

from packlab_jax.box import Box
from packlab_jax.core.boundary import Boundary
from packlab_jax.units import Length


class FileBox(NamedTuple):
    """The box as a file states it. It may be tilted, or have more axes than the system.

    Attributes:
        edges: One edge vector per row, or None if the file has no box.
        corner: The low corner in the file's coordinates, or None if the file does not state it.
        boundary: The boundary conditions.
        shrink_wrapped: For each axis, whether its low and high face pass through the outermost
            centers, as with LAMMPS's boundaries `s` and `m`.
    """

    edges: Float[np.ndarray, "axes axes"] | None = None
    corner: Float[np.ndarray, " 3"] | None = None
    boundary: Boundary = Boundary((True, True, True))
    shrink_wrapped: tuple[tuple[bool, bool], ...] = ()


class Frame(NamedTuple):
    """One configuration as a file states it. A field is None if the file omits it.

    Attributes:
        positions: Centers, relative to the box's low corner.
        radii: One radius per particle.
        box: The box.
        labels: The type of each particle: a name (dtype object) or an integer from 0.
        dim: The dimension of the system.
        unit: The name of the length unit.
        is_native: Whether `write` produced the file. Its labels are then the species exactly.
        default_radius: The format's default, which applies only if contact distances confirm it.
        has_arbitrary_labels: Whether integer labels that exclude 0 are ranked, as names are.
        missing_box_message: The error to report if the box is required and absent.
        missing_radii_message: The error to report if the radii are required and absent.
    """

    positions: Float[np.ndarray, "n axes"]
    radii: Float[np.ndarray, " n"] | None
    box: FileBox
    labels: Shaped[np.ndarray, " n"] | None = None
    dim: int | None = None
    unit: str | None = None
    is_native: bool = False
    default_radius: float | None = None
    has_arbitrary_labels: bool = False
    missing_box_message: str = "the file has no box"
    missing_radii_message: str = "the file has no sizes"


class FrameHandle(NamedTuple):
    """A frame that a reader has reached but not parsed.

    Call exactly one of `load` and `skip` before advancing the reader to the next frame.
    """

    load: Callable[[], Frame]
    skip: Callable[[], None] = lambda: None


class ReadOptions(NamedTuple):
    """The keyword arguments of `read`, and the command line's `--walls`.

    `walls` lists the axes that are not periodic. It replaces the file's boundary conditions but,
    unlike `box`, keeps the file's box lengths.
    """

    format: str | None = None
    columns: str | Sequence[str] | None = None
    radius: Length | None = None
    box: Box | str | None = None
    origin: Length | None = None
    unit: Any = None
    walls: str | None = None
