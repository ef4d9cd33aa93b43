"""Copies of a `Packing` that hold the results of `pack` and `sample`.

A `Packing` is immutable to its users. This module and `packing.py` alone set its private slots.
"""

import copy

import numpy as np
from jaxtyping import Float, Int, UInt32

from packlab_jax.core.fixed_point import from_grid
from packlab_jax.packing import Packing, convert_box_lengths
from packlab_jax.provenance import Provenance
from packlab_jax.states.state import State, compute_displacements
from packlab_jax.units import Length, attach_unit, make_read_only


def get_idle_run_counts(packing: Packing) -> Int[np.ndarray, "*stack"]:
    """The number of consecutive calls of `sample` that have left each configuration unchanged."""
    return packing._idle_runs


def attach_idle_run_counts(packing: Packing, counts: Int[np.ndarray, "*stack"]) -> Packing:
    """A copy of `packing` for which `get_idle_run_counts` returns `counts`."""
    updated = copy.copy(packing)
    updated._idle_runs = counts
    return updated


def get_provenance(packing: Packing) -> Provenance | None:
    """The record of the `pack` or `sample` call that made `packing`; None if neither did."""
    return packing._provenance


def attach_provenance(packing: Packing, provenance: Provenance | None) -> Packing:
    """A copy of `packing` for which `get_provenance` returns `provenance`."""
    updated = copy.copy(packing)
    updated._provenance = provenance
    return updated


def move_to_grid(
    packing: Packing,
    grid: UInt32[np.ndarray, "chains *frames d n"],
    start_grid: UInt32[np.ndarray, "chains d n"],
    lengths: Float[np.ndarray, "chains *frames d"],
) -> Packing:
    """A copy of the starts of a run, with the coordinates and boxes that the chains have reached.

    A side or a particle that has not changed keeps its float64 value, because rounding both
    particles of a touching pair to the grid could make them overlap.

    Args:
        packing: The start of each chain.
        grid: The new fixed-point coordinates, with or without a frames axis.
        start_grid: The fixed-point coordinates of `packing`.
        lengths: The new side lengths, in the unit and dtype of the states.
    """
    if grid.ndim == 4:
        starts = _repeat_for_frames(packing, frame_count=grid.shape[1])
        start_grid = start_grid[:, None]
    else:
        starts = packing[...]
    moved = _resize_boxes(starts, lengths)
    box_lengths = convert_box_lengths(moved, packing._position_unit)
    positions = np.ascontiguousarray(from_grid(grid, box_lengths, packing.box.boundary))

    is_unmoved = (grid == start_grid).all(-2)
    periods = np.broadcast_to(box_lengths[..., None, :], positions.shape)[is_unmoved]
    # Wrapped twice, because a tiny negative coordinate first rounds to L.
    positions[is_unmoved] = moved._positions[is_unmoved] % periods % periods

    moved._positions = make_read_only(positions)
    moved._idle_runs = np.where(is_unmoved.all(-1), moved._idle_runs + 1, 0)
    return moved


def _repeat_for_frames(packing: Packing, frame_count: int) -> Packing:
    """A (chains, frames) stack in which every frame is the configuration of its chain."""
    chain_indices = np.arange(len(packing))[:, None]
    return packing[chain_indices.repeat(frame_count, axis=1)]


def _resize_boxes(packing: Packing, lengths: Float[np.ndarray, "*stack d"]) -> Packing:
    """Scale the boxes and positions to `lengths`, on the sides that differ in its dtype."""
    old_lengths = convert_box_lengths(packing, packing.unit)
    is_unchanged = old_lengths.astype(lengths.dtype) == lengths
    if is_unchanged.all():
        return packing
    scale_factors = np.where(is_unchanged, 1, lengths / old_lengths)
    box = packing.box
    resized = copy.copy(packing)
    resized._positions = packing._positions * scale_factors[..., None, :]
    resized._box = box.with_lengths(attach_unit(box._lengths * scale_factors, box._unit))
    return resized


def extract_displacements(packing: Packing, states: State) -> Length:
    """`states.displacements` in float64, for the box of `packing` and in its unit of position."""
    lengths = convert_box_lengths(packing, packing._position_unit)
    displacements = compute_displacements(states, lengths)
    return attach_unit(make_read_only(displacements), packing._position_unit)
