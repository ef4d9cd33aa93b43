"""The "parallel" engine for many particles: a short list of each move's conflicts, in O(N).

Each move has a set of possible outcomes, which only shrinks. A *pass* lists the conflicts with
undecided moves, and then decides all moves that those lists can. A full list may have lost an
entry, so it can reject its move but not accept it. That takes another pass, and every pass decides
at least the first undecided move.

Arrays are in the order of *ranks*: the indices of the particles once they are sorted by cell.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, UInt8, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, Spheres
from packlab_jax.kernels.engines.parallel.conflicts import (
    ACCEPTED,
    BOTH_OUTCOMES,
    REJECTED,
    SphereArrays,
    find_blocking_outcomes,
    iterate_to_fixed_point,
)
from packlab_jax.neighbors.candidates import Candidates
from packlab_jax.xla.arithmetic import find_min_max
from packlab_jax.xla.arrays import is_true_in_any_chain, take_elements

_LIST_LENGTH = 7  # the last entry only detects an overflow

# An entry is `rank << 2 | blocking outcomes`. A list keeps its largest ones, in descending order.
ConflictLists = tuple[UInt32[Array, " n"], ...]
_EMPTY_ENTRY = np.uint32(0)
_BLOCKED_ENTRY = np.uint32(2**32 - 1)  # a conflict with every possible outcome; it is never lost


def compute_acceptance(
    old: Spheres,
    new: Spheres,
    metric: Metric,
    max_displacement: Float32[Array, ""],
    boundary: Boundary,
    capacity: int,
) -> Bool[Array, " n"]:
    """The result of `all_pairs.compute_acceptance`, from `capacity` candidates at a time."""
    _, max_radius = find_min_max(new.radii)
    cells = Candidates.from_grid(old.grid, metric, boundary, 2 * max_radius + max_displacement)
    unsorted = SphereArrays.from_spheres(old), SphereArrays.from_spheres(new)
    sorted_old, sorted_new = cells.to_rank_order(unsorted)
    trials = jax.tree.map(lambda leaf: leaf[None], sorted_new)

    def run_pass(possible: UInt8[Array, " n"]) -> UInt8[Array, " n"]:
        # One gather then reads both a particle's index and its possible outcomes.
        tags = cells.order << 2 | possible.astype(jnp.uint32)

        def add_conflicts(ranks: UInt32[Array, "width n"], lists: ConflictLists) -> ConflictLists:
            other_old, other_new, tag = take_elements((sorted_old, sorted_new, tags), ranks)
            blocking = find_blocking_outcomes(trials, other_old, other_new, metric)
            i = cells.order[None]
            j = tag >> 2
            # A later sphere is still at its old position.
            other_possible = jnp.where(j < i, tag & BOTH_OUTCOMES, REJECTED)
            always_blocks, never_blocks = _classify_conflict(blocking, other_possible)
            entries = jnp.where(always_blocks, _BLOCKED_ENTRY, ranks << 2 | blocking)
            entries = jnp.where(never_blocks | (j == i), _EMPTY_ENTRY, entries)
            return _merge_lists(lists, _select_largest_entries(entries))

        empty_lists = (jnp.zeros_like(tags),) * _LIST_LENGTH
        cutoffs = sorted_new.radii + max_radius
        lists = cells.fold_candidates(
            sorted_new.centers, cutoffs, max_displacement, capacity, add_conflicts, empty_lists
        )
        return _resolve_conflicts(lists, possible)

    def should_continue(possible: UInt8[Array, " n"]) -> Bool[Array, ""]:
        return is_true_in_any_chain(_is_undecided(possible))

    undecided = jnp.full_like(cells.order, BOTH_OUTCOMES, jnp.uint8)
    outcomes = lax.while_loop(should_continue, run_pass, undecided)
    return cells.to_particle_order(outcomes == np.uint8(ACCEPTED))


def _is_undecided(possible: UInt8[Array, " n"]) -> Bool[Array, " n"]:
    return possible == np.uint8(BOTH_OUTCOMES)


def _classify_conflict(
    blocking: UInt32[Array, "..."], possible: UInt32[Array, "..."]
) -> tuple[Array, Array]:
    """Whether every `possible` outcome is `blocking`, and whether none is."""
    return blocking & possible == possible, blocking & possible == 0


def _select_largest_entries(entries: UInt32[Array, "width n"]) -> ConflictLists:
    """Make each move's list, by merging lists of a single entry in one reduction."""
    single_entry_lists = (entries, *[jnp.zeros_like(entries)] * (_LIST_LENGTH - 1))
    return lax.reduce(single_entry_lists, (_EMPTY_ENTRY,) * _LIST_LENGTH, _merge_lists, [0])


def _merge_lists(a: ConflictLists, b: ConflictLists) -> ConflictLists:
    """The largest entries of two descending lists, without a sort.

    Entry k of the merged list is the largest of a[k], b[k] and min(a[m], b[k - 1 - m]) for m < k.
    """
    merged = []
    for k in range(len(a)):
        minima = list(map(lax.min, a[:k], reversed(b[:k])))
        merged.append(functools.reduce(lax.max, [a[k], b[k], *minima]))
    return tuple(merged)


def _resolve_conflicts(lists: ConflictLists, possible: UInt8[Array, " n"]) -> UInt8[Array, " n"]:
    """Narrow each move's `possible` outcomes until `lists` decide no further move."""
    *entries, overflow_entry = lists
    is_complete = overflow_entry == _EMPTY_ENTRY

    def update_decisions(possible: Array) -> Array:
        is_blocked = jnp.zeros_like(is_complete)
        is_free = is_complete
        for entry in entries:
            other_possible = take_elements(possible, entry >> 2)
            always_blocks, never_blocks = _classify_conflict(
                entry & BOTH_OUTCOMES, other_possible.astype(jnp.uint32)
            )
            is_blocked |= always_blocks
            is_free &= never_blocks
        outcomes_if_unblocked = jnp.where(is_free, ACCEPTED, BOTH_OUTCOMES)
        narrowed = jnp.where(is_blocked, REJECTED, outcomes_if_unblocked).astype(jnp.uint8)
        return lax.optimization_barrier(jnp.where(_is_undecided(possible), narrowed, possible))

    return iterate_to_fixed_point(update_decisions, possible, _is_undecided)
