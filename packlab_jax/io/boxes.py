"""The box of a file's frames, resolved from the file, `box=`, `origin=` and `--walls`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from packlab_jax.box import Box
from packlab_jax.core.arguments import check_finite
from packlab_jax.core.boundary import Boundary, Periodic
from packlab_jax.core.fixed_point import wrap_positions
from packlab_jax.io import frame_geometry
from packlab_jax.io.file_units import convert_to_file_unit
from packlab_jax.io.frame import Frame, ReadOptions
from packlab_jax.units import Unit

_FACE_TOLERANCE = 1e-6  # relative to a box length; float32 can round a center across a face


class Geometry(NamedTuple):
    """The wrapped positions and the box lengths of each frame, and their common boundary."""

    positions: list[Float[np.ndarray, "n d"]]
    lengths: list[Float[np.ndarray, " d"]]
    boundary: Boundary


def resolve_geometry(frames: Sequence[Frame], options: ReadOptions, unit: Unit) -> Geometry:
    """Place the frames in the box that `options` gives, or else in their own."""
    origin = None
    if options.origin is not None:
        origin = convert_to_file_unit("origin", options.origin, unit)
        check_finite("origin", origin)
        frames = [frame_geometry.move_origin(frame, origin) for frame in frames]
    frames = [frame_geometry.align_edges(frame) for frame in frames]

    is_open_requested = isinstance(options.box, str) and options.box == "open"
    if origin is None and not is_open_requested:
        frames = [frame_geometry.expand_shrink_wrapped_faces(frame) for frame in frames]
    if is_open_requested:
        geometry = _make_open_geometry(frames, has_origin=origin is not None)
    elif options.box is None:
        geometry = _make_file_geometry(frames, options.walls)
    else:
        geometry = _make_requested_geometry(frames, options.box, unit)

    dim = geometry.boundary.dim
    if origin is not None and origin.ndim and len(origin) < dim:
        raise ValueError(f"origin is {origin}, but the box has {dim} axes")
    # A file that states its box and corner is trusted, even if particles have escaped.
    has_stated_corner = frames[0].is_native or frames[0].box.corner is not None
    is_overridden = options.box is not None or origin is not None or options.walls is not None
    if (is_overridden or not has_stated_corner) and (error := _describe_outside_centers(geometry)):
        raise ValueError(
            f"{error}; give the box's low corner with origin= (--origin), or pass a larger box or"
            ' box="open" (--box open)'
        )
    return geometry


def parse_walls(walls: str | None, dim: int) -> Periodic:
    """Return a periodicity flag per axis, from the axes that `--walls` lists, such as "xy"."""
    axes = "xyz"[: max(dim, 1)]
    wall_axes = set(walls or "")
    if not wall_axes <= set(axes):
        raise ValueError(f"--walls is {walls!r}; name axes from {axes!r}.")
    return tuple(axis not in wall_axes for axis in axes)


def _make_geometry(
    frames: Sequence[Frame], lengths_by_frame: list[Float[np.ndarray, " d"]], boundary: Boundary
) -> Geometry:
    positions_by_frame = []
    for frame, lengths in zip(frames, lengths_by_frame, strict=True):
        positions = frame_geometry.drop_flat_axes(frame.positions, boundary.dim)
        positions_by_frame.append(wrap_positions(positions, lengths, boundary))
    return Geometry(positions_by_frame, lengths_by_frame, boundary)


def _make_open_boundary(dim: int) -> Boundary:
    return Boundary((False,) * dim, is_open=True)


def _make_requested_geometry(frames: Sequence[Frame], box: Any, unit: Unit) -> Geometry:
    if not isinstance(box, Box) or np.ndim(box.lengths) > 1:
        raise TypeError(
            f'box is {box!r:.60}; it must be one Box, as in Box([10, 10, 10]), or "open".'
        )
    lengths = convert_to_file_unit("box", box.lengths, unit)
    return _make_geometry(frames, [lengths] * len(frames), box.boundary)


def _make_file_geometry(frames: Sequence[Frame], walls: str | None) -> Geometry:
    """Use the file's box, with its boundary conditions replaced by `walls` if that is given."""
    for frame in frames:
        if not frame_geometry.has_box(frame):
            raise ValueError(
                f'{frame.missing_box_message}; give one with box= (--box), or pass box="open"'
                " (--box open) for a cluster or a field of view"
            )
    dim = max(map(frame_geometry.infer_dimension, frames))
    if not 1 <= dim <= 3:
        raise ValueError(f"the file's dimension is {dim}, and not 1, 2 or 3")
    file_boundaries = {frame.box.boundary for frame in frames}
    boundary, *other_boundaries = {
        Boundary(each.periodic[:dim], each.is_open) for each in file_boundaries
    }
    if other_boundaries:
        raise ValueError("the frames differ in their walls; read one at a time")
    lengths_by_frame = [frame_geometry.get_box_lengths(frame, dim) for frame in frames]
    if walls is not None:
        boundary = Boundary(parse_walls(walls, dim))
    elif boundary.is_open:
        boundary = _make_open_boundary(dim)
    return _make_geometry(frames, lengths_by_frame, boundary)


def _make_open_geometry(frames: Sequence[Frame], has_origin: bool) -> Geometry:
    """Use the file's box if it contains all centers, and otherwise their bounding box."""
    if not all(map(frame_geometry.has_box, frames)):
        dim = frames[0].dim or max(_count_spanned_axes(frame.positions) for frame in frames)
        positions = [frame_geometry.drop_flat_axes(frame.positions, dim) for frame in frames]
        return _fit_bounding_box(positions, has_origin)
    geometry = _make_file_geometry(frames, walls=None)
    boundary = _make_open_boundary(geometry.boundary.dim)
    if frames[0].box.corner is None:
        # Undo the wrapping, which could split a cluster when the corner is unknown.
        geometry = _make_geometry(frames, geometry.lengths, boundary)
    else:
        geometry = geometry._replace(boundary=boundary)
    if has_origin or not _describe_outside_centers(geometry):
        return geometry
    return _fit_bounding_box(geometry.positions, has_origin)


def _fit_bounding_box(
    positions_by_frame: list[Float[np.ndarray, "n d"]], has_origin: bool
) -> Geometry:
    """Return the smallest open box around all frames. `has_origin` fixes its low corner at 0."""
    high = np.max([positions.max(0) for positions in positions_by_frame], axis=0)
    low = 0 if has_origin else np.min([each.min(0) for each in positions_by_frame], axis=0)
    lengths = high - low
    flat_axes = np.flatnonzero(lengths == 0)
    if flat_axes.size:
        raise ValueError(
            f"all centers have the same {'xyz'[flat_axes[0]]}, so their bounding box has no volume;"
            " give the region with box=Box.open(lengths) (--box open:10,10,10) and origin="
        )
    return Geometry(
        positions=[positions - low for positions in positions_by_frame],
        lengths=[lengths] * len(positions_by_frame),
        boundary=_make_open_boundary(len(lengths)),
    )


def _count_spanned_axes(positions: Float[np.ndarray, "n axes"]) -> int:
    """Count the axes up to the last on which centers differ: at depth 0, particles are disks."""
    varying_axes = np.flatnonzero(np.ptp(positions, axis=0))
    return int(varying_axes.max(initial=0)) + 1


def _describe_outside_centers(geometry: Geometry) -> str | None:
    """Describe the first bounded axis on which a center lies outside the box, if there is one."""
    for axis in geometry.boundary.bounded_axes:
        for positions, lengths in zip(geometry.positions, geometry.lengths, strict=True):
            low = positions[:, axis].min()
            high = positions[:, axis].max()
            if max(-low, high - lengths[axis]) > _FACE_TOLERANCE * abs(lengths[axis]):
                return (
                    f"centers lie outside the box: from the low corner, {'xyz'[axis]} runs from"
                    f" {low:.7g} to {high:.7g}, but the box length is {lengths[axis]:.7g}"
                )
    return None
