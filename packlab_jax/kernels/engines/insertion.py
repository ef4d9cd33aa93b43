"""Random sequential insertion: test each new sphere against those present or inserted before it."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, Spheres
from packlab_jax.kernels.engines.selection import Engine
from packlab_jax.neighbors.cell_lists import ABSENT_RADIUS_BITS, CellList
from packlab_jax.neighbors.overlap_search import FreeTest, OverlapSearch
from packlab_jax.xla.arithmetic import find_min_max
from packlab_jax.xla.scalar_loops import (
    Index,
    get_element,
    materialize_tree,
    set_element,
)


class _Carry(NamedTuple):
    table: UInt32[Array, "rows slots"]  # the coordinates and the radius of each sphere
    inserted: UInt32[Array, " attempts"]  # 1 for an attempt that succeeded, and otherwise 0
    inserted_count: Index


def compute_insertions(
    present: Spheres,
    attempts: Spheres,
    wall_clearances: Float32[Array, " attempts"],
    metric: Metric,
    boundary: Boundary,
    retry: bool,
    is_cpu_program: bool,
) -> Bool[Array, " attempts"]:
    """Whether each of `attempts`, in order, overlaps no sphere and fits its wall clearance.

    With `retry`, which requires `is_cpu_program`, a radius is tried until it fits: an attempt then
    has the k-th radius, where k is the number of earlier attempts that succeeded.
    """
    # Every attempt is listed from the start, with a NaN radius that marks it as absent.
    grid = jnp.hstack([present.grid, attempts.grid])
    initial = Spheres(grid, jnp.hstack([present.radii, jnp.full_like(attempts.radii, jnp.nan)]))
    if is_cpu_program:
        return _insert_serially(
            present, attempts, initial, wall_clearances, metric, boundary, retry
        )
    # For an engine, an attempt is a move from absent to present.
    is_inside = attempts.radii <= wall_clearances
    trial_radii = jnp.hstack([present.radii, jnp.where(is_inside, attempts.radii, jnp.nan)])
    is_accepted = Engine().compute_acceptance(
        initial, Spheres(grid, trial_radii), metric, jnp.float32(0), boundary, is_cpu_program
    )
    return is_accepted[len(present.radii) :] & is_inside


def _insert_serially(
    present: Spheres,
    attempts: Spheres,
    initial: Spheres,
    wall_clearances: Float32[Array, " attempts"],
    metric: Metric,
    boundary: Boundary,
    retry: bool,
) -> Bool[Array, " attempts"]:
    """The scalar loop over the attempts alone. `initial` is `present`, then absent `attempts`."""
    dim, n = present.grid.shape
    _, max_radius = find_min_max(attempts.radii)
    # With `retry`, an attempt may get any of the radii.
    max_radii = jnp.where(retry | jnp.isnan(attempts.radii), max_radius, attempts.radii)
    listed = Spheres(initial.grid, jnp.hstack([present.radii, max_radii]))
    search = OverlapSearch.from_extents(listed, Spheres(attempts.grid, max_radii), metric, boundary)
    cells = search.cell_list
    attempt_cells = CellList(cells.starts, cells.slots[n:], cells.ghost_slots[n:])
    radius_bits = jnp.append(attempts.radii, jnp.float32(jnp.nan)).view(jnp.uint32)
    absent_index = len(attempts.radii)

    def try_insertion(i: Index, test_free: FreeTest, carry: _Carry) -> _Carry:
        radius_index = carry.inserted_count if retry else i
        radius = get_element(radius_bits, radius_index).view(jnp.float32)
        is_inside = (radius <= get_element(wall_clearances, i)).astype(jnp.uint32)
        inserted = set_element(carry.inserted, i, is_inside & test_free(carry.table, radius, None))
        is_inserted = materialize_tree(get_element(inserted, i))
        new_radius = get_element(
            radius_bits, jnp.where(is_inserted > 0, radius_index, absent_index)
        )
        table = attempt_cells.store_entry(carry.table, i, new_radius[None], first_row=dim)
        return _Carry(table, inserted, carry.inserted_count + is_inserted)

    entries = jnp.vstack([initial.grid, initial.radii.view(jnp.uint32)])
    table = cells.build_table(entries, search.width, ABSENT_RADIUS_BITS)
    zeros = jnp.zeros_like(attempt_cells.slots)
    return search.fold_trials(try_insertion, _Carry(table, zeros, zeros[0])).inserted > 0
