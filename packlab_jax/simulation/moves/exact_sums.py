"""Running sums of a user kernel's info, which may have any range and any real dtype.

A sum is two arrays stacked on a leading axis. Integers and booleans use the low and the high
32 bits of a 64-bit total, so they do not overflow without x64. Floats use a Kahan total and its
compensation. One term is added per sweep, so a sum does not depend on where a run was interrupted.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped


def get_sum_type(term_type: Any) -> jax.ShapeDtypeStruct:
    """Return the shape and dtype of a sum of terms like `term_type`."""
    dtype: Any = np.uint32
    if jnp.issubdtype(term_type.dtype, jnp.floating):
        dtype = np.float64 if term_type.dtype == np.float64 else np.float32
    return jax.ShapeDtypeStruct((2, *term_type.shape), dtype)


def add_term(
    running_sum: Shaped[Array, "2 *shape"], term: Shaped[Array, "*shape"]
) -> Shaped[Array, "2 *shape"]:
    """Return `running_sum` with `term` added."""
    if jnp.issubdtype(running_sum.dtype, jnp.floating):
        total, compensation = running_sum
        corrected_term = term.astype(total.dtype) - compensation
        new_total = total + corrected_term
        rounding_error = (new_total - total) - corrected_term
        # An infinite total has a NaN rounding error, which would turn it into NaN.
        return jnp.stack([new_total, jnp.where(jnp.isfinite(new_total), rounding_error, 0)])
    low, high = running_sum
    if term.dtype.itemsize < 4:
        term = term.astype(jnp.int32)
    new_low = low + term.astype(jnp.uint32)
    term_high = (term >> 16 >> 16).astype(jnp.uint32)  # the sign extension, for a 32-bit term
    return jnp.stack([new_low, high + term_high + (new_low < low).astype(jnp.uint32)])


def compute_totals(
    running_sums: Shaped[np.ndarray, "chains 2 *shape"],
) -> Shaped[np.ndarray, "chains *shape"]:
    """Return each chain's sum as int64 or float64."""
    first, second = running_sums.swapaxes(0, 1)
    if running_sums.dtype.kind == "f":
        return first.astype(float) - second
    return second.astype(np.int64) << 32 | first
