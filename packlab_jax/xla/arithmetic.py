"""Arithmetic whose rounding or machine instruction the compiler must not change."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, UInt32

from packlab_jax.xla.compat import compute_high_word

Integer = TypeVar("Integer", int, Array)

# Its value is None, except while a CUDA kernel is traced. It is then a function
# `(assembly, *operands)` that emits one PTX instruction.
ptx_emitter = jax.make_user_context(None)

# This minus the bits of a positive float32 x are the bits of 1/x, to within 5%.
_RECIPROCAL_OFFSET = np.int32(0x7EF311C7)
_NEWTON_STEP_COUNT = 3


def prevent_constant_folding(value: Float[Array, "..."]) -> Float32[Array, "..."]:
    """`value` as float32, which XLA cannot treat as a compile-time constant.

    XLA regroups products of constants, which would change their rounding.
    """
    return lax.optimization_barrier(value.astype(jnp.float32))


def prevent_fma(product: Float32[Array, "..."]) -> Float32[Array, "..."]:
    """The identity on a finite `product`, which keeps it out of a fused multiply-add."""
    return jnp.minimum(product, np.finfo(np.float32).max)


def multiply_rounded(
    a: Float32[Array, "..."],
    b: Float32[Array, "..."],
    opaque_zero: Float32[Array, ""] | None = None,
) -> Float32[Array, "..."]:
    """`prevent_fma(a * b)`, which is a single instruction in a CUDA kernel.

    It is one on a CPU too, given a zero that the compiler cannot deduce: a fused multiply-add of
    that rounds the product, and leaves nothing for the next addition to fuse with.
    """
    if opaque_zero is not None:
        return a * b + opaque_zero
    if ptx_emitter.value:
        return ptx_emitter.value("mul.rn.f32 $0, $1, $2;", a, b)
    return prevent_fma(a * b)


def multiply_high(a: UInt32[Array, "..."], b: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """⌊a b / 2³²⌋. For a fixed-point fraction `a`, this is its index among `b` equal intervals."""
    if ptx_emitter.value:
        return ptx_emitter.value("mul.hi.u32 $0, $1, $2;", a, b)
    return compute_high_word(a, b)


def compute_approximate_sqrt(x: Float32[Array, "..."]) -> Float32[Array, "..."]:
    """√x to within a few units in the last place. Pallas in JAX 0.10 cannot lower `sqrt`."""
    if ptx_emitter.value:
        return ptx_emitter.value("sqrt.approx.f32 $0, $1;", x)
    return jnp.sqrt(x)


def compute_reciprocal(x: Float32[Array, "..."]) -> Float32[Array, "..."]:
    """1/x by Newton's method, since accelerators do not round a division as CPUs do."""
    estimate = (_RECIPROCAL_OFFSET - x.view(jnp.int32)).view(jnp.float32)
    for _ in range(_NEWTON_STEP_COUNT):
        estimate = estimate * (2 - prevent_fma(x * estimate))
    return estimate


def find_min_max(lengths: Float32[Array, "..."]) -> tuple[Float32[Array, ""], Float32[Array, ""]]:
    """The minimum and maximum of non-negative `lengths`. The maximum ignores NaN.

    Such floats are ordered as their bits are. The bits are reduced, since JAX 0.10 cannot compile
    a large float reduction inside `map_chains_sequentially`.
    """
    bits = lengths.view(jnp.int32)
    minimum = bits.min().view(jnp.float32)
    maximum = jnp.where(lengths > 0, bits, 0).max().view(jnp.float32)
    return minimum, maximum


def ceil_divide(numerator: Integer, denominator: int) -> Integer:
    """⌈numerator / denominator⌉ in exact integer arithmetic, for a signed `numerator`."""
    return -(-numerator // denominator)
