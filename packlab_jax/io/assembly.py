"""Assembly of a `Packing` from a file's frames and the arguments of `read`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from packlab_jax.box import Box
from packlab_jax.core.arguments import check_positive
from packlab_jax.io.boxes import Geometry, resolve_geometry
from packlab_jax.io.default_radius import confirm_default_radius
from packlab_jax.io.file_units import convert_to_file_unit, resolve_unit
from packlab_jax.io.frame import Frame, ReadOptions
from packlab_jax.packing import Packing
from packlab_jax.units import Length, Unit, attach_unit

_RadiiByFrame = list[Float[np.ndarray, " n"]]
_SpeciesByFrame = list[Int[np.ndarray, " n"]]


def assemble_packing(frames: Sequence[Frame], is_stack: bool, options: ReadOptions) -> Packing:
    """Return the only frame as one configuration or, if `is_stack`, all frames as one chain."""
    _check_frames_match(frames)
    unit = resolve_unit(frames[0].unit, options.unit)
    geometry = resolve_geometry(frames, options, unit)
    species = _assign_species(frames)
    if options.radius is None:
        radii = _resolve_file_radii(frames, geometry)
    else:
        radii = _expand_radius_argument(options.radius, unit, species, len(frames[0].positions))
    if species is not None and not frames[0].is_native and _is_single_species(species):
        species = None  # Packing then assigns species by radius
    positions = np.stack(geometry.positions)[None] if is_stack else geometry.positions[0]
    lengths = attach_unit(_stack_if_different(geometry.lengths), unit)
    boundary = geometry.boundary
    return Packing(
        attach_unit(positions, unit),
        attach_unit(_stack_if_different(radii), unit),
        Box.open(lengths) if boundary.is_open else Box(lengths, boundary.periodic),
        None if species is None else _stack_if_different(species),
    )


def _check_frames_match(frames: Sequence[Frame]) -> None:
    """Raise unless all frames have the same unit and the same nonzero particle count."""
    counts = {len(frame.positions) for frame in frames}
    if len(counts) > 1:
        raise ValueError(
            f"the frames have from {min(counts):,} to {max(counts):,} particles; read one at a time"
        )
    if counts == {0}:
        raise ValueError("there are no particles")
    if len({frame.unit for frame in frames}) > 1:
        raise ValueError("the frames differ in their unit; read one at a time")


def _stack_if_different(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return the array that all frames share, or else a stack of shape (1, frames, ...)."""
    first = arrays[0]
    is_shared = all(array is first or np.array_equal(array, first) for array in arrays)
    return first if is_shared else np.stack(arrays)[None]


def _assign_species(frames: Sequence[Frame]) -> _SpeciesByFrame | None:
    """Keep integer labels, and rank names over all frames. Return None if labels are missing."""
    labels_by_frame = [frame.labels for frame in frames if frame.labels is not None]
    if len(labels_by_frame) < len(frames):
        return None
    if all(labels.dtype != object for labels in labels_by_frame):
        is_arbitrary = frames[0].has_arbitrary_labels and not frames[0].is_native
        if not is_arbitrary or min(labels.min() for labels in labels_by_frame) == 0:
            return labels_by_frame
    distinct_labels = sorted(set().union(*labels_by_frame), key=_make_sort_key)
    ranks = {label: rank for rank, label in enumerate(distinct_labels)}
    return [
        np.fromiter(map(ranks.__getitem__, labels), np.int32, len(labels))
        for labels in labels_by_frame
    ]


def _make_sort_key(label: Any) -> tuple[int, str]:
    """Order names alphabetically, and integers numerically after them."""
    text = str(label)
    return len(text) if text.isdecimal() else 0, text


def _is_single_species(species_by_frame: _SpeciesByFrame) -> bool:
    first_species = species_by_frame[0][0]
    return all((species == first_species).all() for species in species_by_frame)


def _resolve_file_radii(frames: Sequence[Frame], geometry: Geometry) -> _RadiiByFrame:
    """Return each frame's radii, with the format's default radius where the frame has none."""
    unsized_indices = [index for index, frame in enumerate(frames) if frame.radii is None]
    if not unsized_indices:
        return [frame.radii for frame in frames if frame.radii is not None]
    default_radius = confirm_default_radius(frames, geometry, unsized_indices)
    default_radii = np.full(len(frames[0].positions), default_radius)
    return [default_radii if frame.radii is None else frame.radii for frame in frames]


def _expand_radius_argument(
    radius: Length, unit: Unit, species_by_frame: _SpeciesByFrame | None, particle_count: int
) -> _RadiiByFrame:
    """Return one radius per particle, from one value, one per species or one per particle."""
    radii = convert_to_file_unit("radius", radius, unit)
    check_positive("radius", radii)
    if radii.shape in ((), (1,), (particle_count,)):
        return [np.broadcast_to(radii, particle_count)]
    used_species = np.unique(0 if species_by_frame is None else np.concatenate(species_by_frame))
    if species_by_frame is None or radii.shape != used_species.shape:
        raise ValueError(
            f"radius has shape {radii.shape}; give one length, one for each of the"
            f" {len(used_species)} species or one for each of the {particle_count:,} particles"
        )
    return [radii[np.searchsorted(used_species, species)] for species in species_by_frame]
