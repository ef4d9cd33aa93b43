"""What both forms of the "parallel" engine share: sets of outcomes, and the iteration."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, UInt32

from packlab_jax.core.geometry import Metric, Spheres, compute_contact_distance, is_overlapping
from packlab_jax.xla.arrays import is_true_in_any_chain

# A set of outcomes of one move is a mask of two bits.
REJECTED = np.uint32(1)
ACCEPTED = np.uint32(2)
BOTH_OUTCOMES = REJECTED | ACCEPTED

_ROUNDS_PER_CHECK = 4  # on a GPU, a loop condition costs more than a round


class SphereArrays(NamedTuple):
    """`Spheres` with a separate array for each axis, so that all leaves are indexed alike."""

    centers: list[UInt32[Array, "..."]]
    radii: Float32[Array, "..."]

    @classmethod
    def from_spheres(cls, spheres: Spheres) -> "SphereArrays":
        return cls(list(spheres.grid), spheres.radii)


class _Iterates(NamedTuple):
    previous: Array
    latest: Array


def find_blocking_outcomes(
    trial: SphereArrays, old: SphereArrays, new: SphereArrays, metric: Metric
) -> UInt32[Array, "..."]:
    """The set of outcomes of a move from `old` to `new` that overlap `trial`. All broadcast."""

    def compute_overlap_flags(other: SphereArrays) -> Array:
        contact = compute_contact_distance(other.radii, trial.radii)
        return is_overlapping(other.centers, trial.centers, contact, metric).astype(jnp.uint32)

    overlaps_old = compute_overlap_flags(old)
    overlaps_new = compute_overlap_flags(new)
    return overlaps_old * REJECTED | overlaps_new * ACCEPTED


def iterate_to_fixed_point(
    update_decisions: Callable[[Array], Array],
    initial: Array,
    is_undecided: Callable[[Array], Array] | None = None,
) -> Array:
    """Apply `update_decisions` until, in all chains, it changes nothing or none `is_undecided`."""

    def run_rounds(iterates: _Iterates) -> _Iterates:
        for _ in range(_ROUNDS_PER_CHECK):
            iterates = _Iterates(iterates.latest, update_decisions(iterates.latest))
        return iterates

    def should_continue(iterates: _Iterates) -> Array:
        has_changed = is_true_in_any_chain(iterates.previous != iterates.latest)
        if is_undecided is None:
            return has_changed
        return has_changed & is_true_in_any_chain(is_undecided(iterates.latest))

    return lax.while_loop(should_continue, run_rounds, _Iterates(~initial, initial)).latest
