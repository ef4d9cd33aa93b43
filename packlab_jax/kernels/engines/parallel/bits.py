"""The "parallel" engine for few particles: two bits for every pair, and no gathers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, UInt32

from packlab_jax.core.geometry import Metric, Spheres
from packlab_jax.kernels.engines.parallel.conflicts import (
    ACCEPTED,
    BOTH_OUTCOMES,
    REJECTED,
    SphereArrays,
    find_blocking_outcomes,
    iterate_to_fixed_point,
)
from packlab_jax.xla.arithmetic import ceil_divide

_PAIRS_PER_WORD = 16


def compute_acceptance(old: Spheres, new: Spheres, metric: Metric) -> Bool[Array, " n"]:
    """The result of `all_pairs.compute_acceptance`, in O(N²) time and N²/4 bytes."""
    n = len(old.radii)
    word_count = ceil_divide(n, _PAIRS_PER_WORD)
    padded_count = word_count * _PAIRS_PER_WORD

    def group_by_word(values: Array) -> Array:
        return jnp.pad(values, (0, padded_count - n)).reshape(word_count, _PAIRS_PER_WORD, 1)

    # The first two axes run over the other sphere j, and the last over the move i.
    trials = jax.tree.map(lambda leaf: leaf[None, None], SphereArrays.from_spheres(new))
    others = SphereArrays.from_spheres(old), SphereArrays.from_spheres(new)
    others_old, others_new = jax.tree.map(group_by_word, others)
    blocking = find_blocking_outcomes(trials, others_old, others_new, metric)
    i = lax.broadcasted_iota(jnp.uint32, blocking.shape, 2)
    j = lax.iota(jnp.uint32, padded_count).reshape(word_count, _PAIRS_PER_WORD, 1)
    # A later sphere is still at its old position, whatever the outcome of its move.
    blocking = jnp.where(j < i, blocking, (blocking & REJECTED) * BOTH_OUTCOMES)
    conflicts = _pack_outcomes(jnp.where((j == i) | (j >= n), np.uint32(0), blocking))

    def update_decisions(is_accepted: Bool[Array, " n"]) -> Bool[Array, " n"]:
        outcomes = _pack_outcomes(group_by_word(jnp.where(is_accepted, ACCEPTED, REJECTED)))
        return ~(conflicts & outcomes).any(0)

    return iterate_to_fixed_point(update_decisions, jnp.zeros_like(conflicts[0], bool))


def _pack_outcomes(outcomes: UInt32[Array, "words 16 m"]) -> UInt32[Array, "words m"]:
    """Pack 16 sets of outcomes into each word."""
    index_in_word = lax.broadcasted_iota(jnp.uint32, outcomes.shape, 1)
    return (outcomes << 2 * index_in_word).sum(1, dtype=jnp.uint32)
