"""Pytrees whose leaves have a leading axis of rows, which a loop fills one at a time."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree


def make_zeros(like: PyTree, *rows: int) -> PyTree:
    """Return zeros for each leaf of `like`, with leading axes of the sizes `rows`."""
    return jax.tree.map(lambda leaf: jnp.zeros((*rows, *leaf.shape), leaf.dtype), like)


def set_row(tables: PyTree, row: Array, values: PyTree) -> PyTree:
    """Return `tables` with index `row` of each leaf replaced by the matching leaf of `values`."""
    return jax.tree.map(
        lambda table, value: lax.dynamic_update_index_in_dim(table, value, row, 0), tables, values
    )
