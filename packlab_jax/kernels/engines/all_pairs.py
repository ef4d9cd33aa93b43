"""The "all_pairs" engine, which defines a sweep: each move against every particle, in O(N²)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, UInt32

from packlab_jax.core.geometry import Metric, Spheres, compute_contact_distance, is_overlapping
from packlab_jax.xla.scalar_loops import Index, get_element, run_scalar_loop, set_element


class _Carry(NamedTuple):
    current: Spheres  # after the moves that are decided so far
    accepted: UInt32[Array, " n"]  # 1 for an accepted move, and otherwise 0


def compute_acceptance(old: Spheres, new: Spheres, metric: Metric) -> Bool[Array, " n"]:
    """In index order, replace `old[i]` by `new[i]` unless that overlaps another sphere.

    Returns whether each sphere was replaced.
    """
    n = len(old.radii)
    indices = jnp.arange(n, dtype=jnp.uint32)
    old_and_new = Spheres(jnp.hstack([old.grid, new.grid]), jnp.hstack([old.radii, new.radii]))

    def try_move(i: Index, carry: _Carry) -> _Carry:
        trial_center = get_element(new.grid, i)
        contact = compute_contact_distance(carry.current.radii, get_element(new.radii, i))
        overlaps = is_overlapping(carry.current.grid, trial_center, contact, metric)
        is_free = ~(overlaps & (indices != i)).any()
        accepted = set_element(carry.accepted, i, is_free.astype(jnp.uint32))
        # Choose by index, because a select would become an unpredictable branch.
        source_index = i + n * get_element(accepted, i)

        def copy_outcome(target: Array, source: Array) -> Array:
            return set_element(target, i, get_element(source, source_index))

        return _Carry(jax.tree.map(copy_outcome, carry.current, old_and_new), accepted)

    initial = _Carry(old, jnp.zeros_like(old.grid[0]))
    return run_scalar_loop(n, try_move, initial).accepted > 0
