"""The "cells" engine: test each move against its neighbors in a cell list, in O(N).

It is the fastest engine on a CPU. An entry of its table holds, as uint32 rows, a particle's
coordinates and then its radius or, if all radii are equal, its index.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, Spheres, compute_grid_separation
from packlab_jax.neighbors.cell_lists import ABSENT_RADIUS_BITS
from packlab_jax.neighbors.overlap_search import FreeTest, OverlapSearch
from packlab_jax.xla.arithmetic import find_min_max
from packlab_jax.xla.scalar_loops import Index, get_element, set_element


class TrialCarry(NamedTuple):
    """What a serial loop over trials updates."""

    table: UInt32[Array, "rows slots"]
    accepted: UInt32[Array, " trials"]  # 1 for an accepted trial, and otherwise 0


def compute_acceptance(
    old: Spheres,
    new: Spheres,
    metric: Metric,
    boundary: Boundary,
    capacity: int | None,
    has_equal_radii: bool | None,
) -> Bool[Array, " n"]:
    """The result of `all_pairs.compute_acceptance`, for moves that change no radius.

    It reads `capacity` slots of each run at a time. If `has_equal_radii` is None, it compiles the
    programs for equal and for any radii, and selects one at run time.
    """
    run_sweep = functools.partial(_run_sweep, old, new, metric, boundary, capacity)
    if has_equal_radii is not None:
        return run_sweep(has_equal_radii)
    min_radius, max_radius = find_min_max(old.radii)
    return lax.cond(min_radius == max_radius, lambda: run_sweep(True), lambda: run_sweep(False))


def _run_sweep(
    old: Spheres,
    new: Spheres,
    metric: Metric,
    boundary: Boundary,
    capacity: int | None,
    has_equal_radii: bool,
) -> Bool[Array, " n"]:
    dim, n = old.grid.shape
    listed = _enclose_moves(old, new, metric)
    search = OverlapSearch.from_extents(listed, new, metric, boundary, has_equal_radii, capacity)
    cell_list = search.cell_list
    shared_radius = old.radii[0]
    opaque_one = cell_list.opaque_zero + 1

    def try_move(i: Index, test_free: FreeTest, carry: TrialCarry) -> TrialCarry:
        table = carry.table
        if has_equal_radii:
            is_free = test_free(table, shared_radius, i)
        else:
            # Marking the particle absent is faster than reading a fifth row to skip its entry.
            table = cell_list.store_entry(table, i, jnp.full(1, ABSENT_RADIUS_BITS), first_row=dim)
            is_free = test_free(table, None, None)
        accepted = set_element(carry.accepted, i, is_free)
        # Choose the entry with a bit mask, because a select would become an unpredictable branch.
        undo_mask = get_element(accepted, i) - opaque_one
        trial = get_element(new.grid, i)
        entry = trial ^ ((trial ^ get_element(old.grid, i)) & undo_mask)
        if not has_equal_radii:
            entry = jnp.append(entry, get_element(old.radii, i).view(jnp.uint32))
        return TrialCarry(cell_list.store_entry(table, i, entry), accepted)

    last_row = lax.iota(jnp.uint32, n) if has_equal_radii else old.radii.view(jnp.uint32)
    padding = None if has_equal_radii else ABSENT_RADIUS_BITS
    table = cell_list.build_table(jnp.vstack([old.grid, last_row]), search.width, padding)
    initial = TrialCarry(table, jnp.zeros_like(old.grid[0]))
    return search.fold_trials(try_move, initial).accepted > 0


def _enclose_moves(old: Spheres, new: Spheres, metric: Metric) -> Spheres:
    """Midway along each move, the smallest extent that covers both outcomes on every axis."""
    half_steps = compute_grid_separation(new.grid, old.grid) >> 1
    half_step_lengths = jnp.abs(half_steps).astype(jnp.float32) * metric.axis_scales[:, None]
    extents = old.radii + functools.reduce(jnp.maximum, half_step_lengths)
    return Spheres(old.grid + half_steps.view(jnp.uint32), extents)
