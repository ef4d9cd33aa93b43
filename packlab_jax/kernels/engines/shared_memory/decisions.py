"""Compute the decisions of a serial sweep with GPU threads that run in any order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from packlab_jax.core.geometry import Metric, Spheres, compute_contact_distance, is_overlapping
from packlab_jax.neighbors.gpu.search import Neighbors
from packlab_jax.xla.gpu.threads import Ref, ThreadIndex, load_element, run_if, store_element

MAX_DEPENDENCIES = 4  # that are stored; a move with more searches its neighbors again

# The status of a move. Above these it is undecided, and has `status - ACCEPTED` dependencies.
REJECTED = 0
ACCEPTED = 1

_NO_MOVE = -1


class _Evaluation(NamedTuple):
    """What the dependencies of a move show so far."""

    is_blocked: Bool[Array, ""]  # by a decided move
    undecided_move: ThreadIndex  # one undecided dependency, or `_NO_MOVE`


class _StoredScan(NamedTuple):
    """The progress through the stored dependencies of a move."""

    entry_number: Array
    evaluation: _Evaluation


class _DependencyFold(NamedTuple):
    """The progress through the candidate neighbors of a move."""

    is_always_blocked: Bool[Array, ""]  # whatever the outcomes of other moves
    value: Any


def get_decision_types(move_count: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    """The shapes and dtypes of `Decisions.statuses` and `Decisions.dependencies`."""
    entry_type = jnp.int16 if 2 * move_count <= 2**15 else jnp.int32
    return (
        jax.ShapeDtypeStruct((move_count,), jnp.int8),
        jax.ShapeDtypeStruct((MAX_DEPENDENCIES * move_count,), entry_type),
    )


class Decisions(NamedTuple):
    """The statuses of all moves, inside a GPU kernel.

    Call `list_dependencies` for all moves, synchronize, and then call `resolve_move` for all.
    Move k changes the `group_size` particles from k × `group_size` on from their old spheres to
    their new ones, unless the first one's new sphere overlaps a particle of another move.
    """

    neighbors: Neighbors  # whose spheres are the old and the new
    group_size: int
    new: Spheres  # refs, by particle index
    metric: Metric
    statuses: Ref
    dependencies: Ref  # 2 × an earlier move + the status with which that move blocks this one

    def list_dependencies(self, move: ThreadIndex) -> None:
        """Decide `move` if no earlier decision matters, or else list those that do."""

        def add_dependency(count: Array, entry: Array) -> Array:
            # Entries beyond the last overwrite it, and are never read.
            entry_number = jnp.minimum(count, MAX_DEPENDENCIES - 1)
            store_element(self.dependencies, self._get_entry_index(move, entry_number), entry)
            return count + 1

        is_blocked, count = self._fold_dependencies(move, add_dependency, jnp.int32(0))
        status = ACCEPTED + jnp.minimum(count, MAX_DEPENDENCIES + 1)
        store_element(self.statuses, move, jnp.where(is_blocked, REJECTED, status))

    def resolve_move(self, move: ThreadIndex) -> None:
        """Decide `move`, after deciding any undecided move that it depends on.

        No thread waits for another. Threads may decide the same move, but then store the same
        status, and a stale read only repeats work.
        """

        def visit_move(current: ThreadIndex) -> ThreadIndex:
            """Decide `current` if possible, and return the move to visit next."""
            dependency_count = self._load_status(current) - ACCEPTED
            is_blocked, undecided_move = self._evaluate_dependencies(current, dependency_count)
            is_decided = is_blocked | (undecided_move == _NO_MOVE)
            status = jnp.where(is_blocked, REJECTED, ACCEPTED)
            should_store = is_decided & (dependency_count > 0)
            run_if(should_store, lambda: store_element(self.statuses, current, status))
            restart_move = jnp.where(current == move, _NO_MOVE, move)
            return jnp.where(is_decided, restart_move, undecided_move)

        first_move = jnp.where(self._load_status(move) > ACCEPTED, move, _NO_MOVE)
        lax.while_loop(lambda current: current != _NO_MOVE, visit_move, first_move)

    def _evaluate_dependencies(self, move: ThreadIndex, dependency_count: Array) -> _Evaluation:
        """Read the statuses of the moves that `move` depends on."""
        initial = _Evaluation(jnp.bool(False), jnp.int32(_NO_MOVE))

        def evaluate_entry(evaluation: _Evaluation, entry: Array) -> _Evaluation:
            status = self._load_status(entry >> 1)
            undecided_move = jnp.where(status > ACCEPTED, entry >> 1, evaluation.undecided_move)
            return _Evaluation(evaluation.is_blocked | (status == entry & 1), undecided_move)

        def evaluate_next(scan: _StoredScan) -> _StoredScan:
            entry_index = self._get_entry_index(move, scan.entry_number)
            entry = self.dependencies[entry_index].astype(jnp.int32)
            return _StoredScan(scan.entry_number + 1, evaluate_entry(scan.evaluation, entry))

        def should_continue(scan: _StoredScan) -> Array:
            return (scan.entry_number < dependency_count) & ~scan.evaluation.is_blocked

        def read_stored_entries() -> _Evaluation:
            scan = _StoredScan(jnp.int32(0), initial)
            return lax.while_loop(should_continue, evaluate_next, scan).evaluation

        def search_neighbors() -> _Evaluation:
            return self._fold_dependencies(move, evaluate_entry, initial).value

        return lax.cond(dependency_count <= MAX_DEPENDENCIES, read_stored_entries, search_neighbors)

    def _fold_dependencies(
        self, move: ThreadIndex, visit_entry: Callable[[Any, Array], Any], initial: Any
    ) -> _DependencyFold:
        """Fold `visit_entry` over the dependencies of `move`. Stop if it is always blocked."""
        trial = load_element(self.new, move * self.group_size)
        old, new = self.neighbors.particles.spheres

        def test_overlap(spheres: Spheres, slot: ThreadIndex) -> Array:
            other = load_element(spheres, slot)
            contact = compute_contact_distance(other.radii, trial.radii)
            return is_overlapping(other.grid, trial.grid, contact, self.metric)

        def visit_candidate(slot: ThreadIndex, fold: _DependencyFold) -> _DependencyFold:
            other_move = lax.div(self.neighbors.get_particle_index(slot), self.group_size)
            overlaps_old = test_overlap(old, slot)
            # A later move has not happened yet.
            overlaps_new = lax.cond(
                other_move < move, lambda: test_overlap(new, slot), lambda: overlaps_old
            )
            value = lax.cond(
                overlaps_old ^ overlaps_new,
                lambda: visit_entry(fold.value, 2 * other_move + overlaps_new.astype(jnp.int32)),
                lambda: fold.value,
            )
            return _DependencyFold(overlaps_old & overlaps_new & (other_move != move), value)

        fold = _DependencyFold(jnp.bool(False), initial)
        return self.neighbors.fold_candidates(
            trial, visit_candidate, fold, lambda fold: fold.is_always_blocked
        )

    def _load_status(self, move: ThreadIndex) -> Array:
        return self.statuses[move].astype(jnp.int32)

    def _get_entry_index(self, move: ThreadIndex, entry_number: Array) -> ThreadIndex:
        return entry_number * self.statuses.shape[0] + move
