"""Division, square roots and random variates that give the same bits on every platform.

A CPU rounds division and square roots as IEEE 754 specifies. An accelerator may be a few units in
the last place (ulps) off, which integer arithmetic corrects. Logarithms differ everywhere, so
variates are interpolated from tables. `is_cpu_program` is the flag of `dispatch_by_platform`.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from packlab_jax.xla.arithmetic import prevent_fma
from packlab_jax.xla.arrays import take_elements

_MAX_ERROR_ULPS = 4  # of an accelerator's division and square root

# A float32 is significand × 2^(exponent - 150), where the significand is a 24-bit integer.
_EXPONENT_OFFSET = 150

# Quantiles are tabulated at the floats from 2⁻²⁴ to 1 whose lower 16 bits are zero. There are 128
# in each octave, and 127 is the exponent of 1.
_NODE_UPPER_BITS = np.arange((127 - 24) * 128, 127 * 128 + 1, dtype=np.uint32)
_NODES = (_NODE_UPPER_BITS << 16).view(np.float32).astype(float)
_UPPER_BITS_OF_HALF = 126 * 128


def compute_inverse(x: Float32[Array, "..."], is_cpu_program: bool) -> Float32[Array, "..."]:
    """The correctly rounded 1/x, for x > 0."""
    return prevent_fma(1 / x) if is_cpu_program else round_inverse(x, 1 / x)


def compute_square_root(x: Float32[Array, "..."], is_cpu_program: bool) -> Float32[Array, "..."]:
    """The correctly rounded √x."""
    root = jnp.sqrt(x)
    return root if is_cpu_program else jnp.where(x > 0, round_square_root(x, root), root)


def round_inverse(x: Float32[Array, "..."], estimate: Array) -> Float32[Array, "..."]:
    """The float nearest to 1/x, from an `estimate` within `_MAX_ERROR_ULPS` of it."""
    x_significand, _ = _split_float(x.view(jnp.int32))

    def is_too_small(significand: Array, exponent: Array) -> Array:
        # The product is near a power of two above 2³², so overflow leaves its distance from that.
        return -2 * significand * x_significand > x_significand

    return _correct_rounding(estimate, is_too_small)


def round_square_root(x: Float32[Array, "..."], estimate: Array) -> Float32[Array, "..."]:
    """The float nearest to √x, from an `estimate` within `_MAX_ERROR_ULPS` of it."""
    x_significand, x_exponent = _split_float(x.view(jnp.int32))

    def is_too_small(significand: Array, exponent: Array) -> Array:
        scaled_x = x_significand << (x_exponent - 2 * exponent + _EXPONENT_OFFSET)
        # Both terms overflow, but their difference is exact.
        return scaled_x - significand * significand > significand

    return _correct_rounding(estimate, is_too_small)


def _split_float(bits: Int32[Array, "..."]) -> tuple[Int32[Array, "..."], Int32[Array, "..."]]:
    """The significand, with its implicit leading bit, and the biased exponent."""
    return (bits & 0x7FFFFF) | 0x800000, bits >> 23


def _correct_rounding(
    estimate: Array, is_too_small: Callable[[Array, Array], Bool[Array, "..."]]
) -> Array:
    """The first float near `estimate` that is at most half an ulp below the exact result.

    `is_too_small(significand, exponent)` tells whether a float is more than that below.
    """
    lowest_bits = estimate.view(jnp.int32) - _MAX_ERROR_ULPS
    bits = lowest_bits
    for step in range(2 * _MAX_ERROR_ULPS):
        bits = bits + is_too_small(*_split_float(lowest_bits + step)).astype(jnp.int32)
    return bits.view(jnp.float32)


def transform_to_exponential(words: UInt32[Array, "..."]) -> Float32[Array, "..."]:
    """Exponential variates of mean 1, from random words."""
    return _interpolate_quantiles(-np.log(_NODES), words)


def transform_to_normal(words: UInt32[Array, "..."]) -> Float32[Array, "..."]:
    """Standard normal variates, from random words. None is zero."""
    magnitude = _interpolate_quantiles(-scipy.special.ndtri(_NODES / 2), words)
    return jnp.where((words & 1) == 1, magnitude, -magnitude)


def _interpolate_quantiles(
    quantiles: np.ndarray, words: UInt32[Array, "..."]
) -> Float32[Array, "..."]:
    """Interpolate `quantiles`, given at `_NODES`, linearly. The error is under 10⁻⁵.

    The upper 23 bits of a word give a uniform variate in (0, 1). As a float, its upper 16 bits
    select a node, and its lower 16 bits are the distance from that node.
    """
    scaled_uniform = (words >> 9).view(jnp.int32).astype(jnp.float32) + 0.5  # times 2²³
    bits = scaled_uniform.view(jnp.uint32)
    slopes = np.diff(quantiles) / 2**16
    tables = [jnp.asarray(table, jnp.float32) for table in (quantiles, slopes)]
    quantile, slope = take_elements(tables, (bits >> 16) - _UPPER_BITS_OF_HALF)
    distance = (bits & 0xFFFF).view(jnp.int32).astype(jnp.float32)
    return quantile + prevent_fma(slope * distance)
