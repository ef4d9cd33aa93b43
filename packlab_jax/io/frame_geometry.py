"""Geometry of a single frame: its origin, orientation, dimension and box lengths."""

import numpy as np
from jaxtyping import Float

from packlab_jax.core.arguments import check_positive
from packlab_jax.io.frame import Frame

_MAX_TILT = 1e-7  # relative to a box length; a smaller tilt is a rounding error


def has_box(frame: Frame) -> bool:
    return frame.box.edges is not None and bool(frame.box.edges.any())


def move_origin(frame: Frame, origin: Float[np.ndarray, " *axes"]) -> Frame:
    """Make positions relative to `origin`, which is in the file's coordinates."""
    if origin.ndim > 1 or not 1 <= origin.size <= 3:
        raise ValueError(f"origin has shape {origin.shape}; give one length, or one for each axis")
    corner = np.pad(origin, (0, 3 - origin.size)) if origin.ndim else np.full(3, origin)
    shift = -corner if frame.box.corner is None else frame.box.corner - corner
    positions = frame.positions + shift[: frame.positions.shape[1]]
    return frame._replace(positions=positions, box=frame.box._replace(corner=corner))


def align_edges(frame: Frame) -> Frame:
    """Rotate a rectangular box, with its particles, so that its edges lie along the axes."""
    edges = frame.box.edges
    if edges is None or frame.positions.shape[1] != len(edges) or not _is_off_axis(edges):
        return frame
    lengths = np.linalg.norm(edges, axis=1)
    if not lengths.all():
        return frame
    directions = edges / lengths[:, None]
    is_rectangular = abs(directions @ directions.T - np.eye(len(edges))).max() <= _MAX_TILT
    if not is_rectangular:
        return frame
    box = frame.box._replace(edges=np.diag(lengths))
    return frame._replace(positions=frame.positions @ directions.T, box=box)


def expand_shrink_wrapped_faces(frame: Frame) -> Frame:
    """Move each shrink-wrapped face outward until, as a wall, it cuts no particle."""
    box = frame.box
    if box.boundary.is_open or box.edges is None or frame.radii is None:
        return frame
    if not any(map(any, box.shrink_wrapped)):
        return frame
    positions = frame.positions.copy()
    edges = box.edges.copy()
    for axis, (is_low_wrapped, is_high_wrapped) in enumerate(box.shrink_wrapped):
        if is_low_wrapped:
            shift = max((frame.radii - positions[:, axis]).max(), 0)
            positions[:, axis] += shift
            edges[axis, axis] += shift
        if is_high_wrapped:
            edges[axis, axis] = max(edges[axis, axis], (positions[:, axis] + frame.radii).max())
    return frame._replace(positions=positions, box=box._replace(edges=edges))


def infer_dimension(frame: Frame) -> int:
    """Return the dimension of a frame that has a box.

    Unless the file states it, the frame is 2D if all centers have the same z and the box is too
    thin for spheres.
    """
    if frame.dim is not None:
        return frame.dim
    assert frame.box.edges is not None
    width, height, depth = np.diag(frame.box.edges)
    if depth == 0:
        return 2 if height else 1
    if np.ptp(frame.positions[:, 2]):
        return 3
    if depth == 1:  # the conventional depth of a 2D box
        return 2
    if frame.box.boundary.periodic[2]:
        is_thin = 2 * depth < min(width, height)
    else:
        is_thin = frame.radii is not None and depth < 2 * frame.radii.max()
    return 2 if is_thin else 3


def get_box_lengths(frame: Frame, dim: int) -> Float[np.ndarray, " d"]:
    """Return the first `dim` lengths of a frame's box. Raise if the box is tilted."""
    assert frame.box.edges is not None
    edges = frame.box.edges[:dim, :dim]
    if _is_off_axis(edges):
        raise ValueError(
            f"the box is tilted, with edges {', '.join(map(_format_vector, edges))}, and only"
            " rectangular boxes are supported; save it as a rectangular cell or supercell, or put"
            " the particles in another box with box= (--box)"
        )
    lengths = np.diag(edges).copy()
    check_positive("The box's side", lengths)
    return lengths


def drop_flat_axes(positions: Float[np.ndarray, "n axes"], dim: int) -> Float[np.ndarray, "n d"]:
    """Return the first `dim` coordinates. Raise if the centers differ in any other."""
    axis_count = positions.shape[1]
    if dim > axis_count:
        raise ValueError(f"the particles have {axis_count} axes, but the box has {dim}")
    for axis in range(dim, axis_count):
        if np.ptp(positions[:, axis]):
            raise ValueError(f"the box has {dim} axes, but the particles differ in {'xyz'[axis]}")
    return positions[:, :dim]


def _is_off_axis(edges: Float[np.ndarray, "d d"]) -> bool:
    diagonal = np.diag(edges)
    return bool(np.any(abs(edges - np.diag(diagonal)) > _MAX_TILT * abs(diagonal).min()))


def _format_vector(vector: Float[np.ndarray, " d"]) -> str:
    return "(" + ", ".join(f"{component:.7g}" for component in vector) + ")"
