"""Sums of plane waves over particles, for a whole tile of wavevectors at once.

A wave is a product of one cosine or sine per axis, so the sums for a tile are one matrix product.
A *mode* is the integer number of periods in the box along one axis.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Shaped, UInt32

from packlab_jax.xla.arithmetic import ceil_divide

_MAX_CHUNK_SIZE = 512  # particles

Modes = list[UInt32[Array, " tile"]]  # for each axis


def sum_waves(
    grid: UInt32[Array, "d n"], weights: Float[Array, "species n"], modes: Modes
) -> Float[Array, "... species"]:
    """The sum of each wave over the particles of each species.

    For each axis of `grid`, the result has an axis for (cosine, sine) and then one for the modes.
    In 1D, `modes` must be consecutive, and their number a square.
    """
    if len(modes) > 1:
        return _sum_wave_products(grid, weights, modes)
    # One axis gives no matrix product, so write each mode as a coarse plus a fine one.
    stride = math.isqrt(len(modes[0]))
    coarse_and_fine = [modes[0][::stride], lax.iota(jnp.uint32, stride)]
    sums = _sum_wave_products(jnp.tile(grid, (2, 1)), weights, coarse_and_fine).swapaxes(1, 2)
    cosines = sums[0, 0] - sums[1, 1]
    sines = sums[1, 0] + sums[0, 1]
    return jnp.stack([cosines, sines]).reshape(2, stride**2, -1)


def _sum_wave_products(
    grid: UInt32[Array, "d n"], weights: Float[Array, "species n"], modes: Modes
) -> Float[Array, "... species"]:
    """`sum_waves` for two or more axes, accumulated over chunks of particles."""
    grid_chunks = split_into_chunks(grid)
    weight_chunks = split_into_chunks(weights)
    chunk_size = grid_chunks.shape[-1]

    def multiply_all_rows(first: Array, second: Array) -> Array:
        return (first[:, None] * second[None]).reshape(-1, chunk_size)

    def add_chunk(sums: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        chunk_grid, chunk_weights = chunk
        waves = []
        for axis_modes, coordinates in zip(modes, chunk_grid, strict=True):
            phases = axis_modes[:, None] * coordinates[None]
            waves.append(compute_cosine_and_sine(phases, sums.dtype).reshape(-1, chunk_size))
        *leading_waves, last_wave = lax.optimization_barrier(waves)
        left = functools.reduce(multiply_all_rows, leading_waves)
        right = multiply_all_rows(last_wave, chunk_weights)
        return sums + jnp.matmul(left, right.T, precision="highest").reshape(sums.shape), None

    shape = (2, len(modes[0])) * len(modes) + (len(weights),)
    zeros = jnp.zeros_like(grid_chunks, weights.dtype, shape=shape)
    sums, _ = lax.scan(add_chunk, zeros, (grid_chunks, weight_chunks))
    return sums


def split_into_chunks(rows: Shaped[Array, "rows n"]) -> Shaped[Array, "chunks rows size"]:
    """Split the particles into equal chunks that fit the cache, and pad the last with zeros."""
    particle_count = rows.shape[1]
    chunk_count = ceil_divide(particle_count, _MAX_CHUNK_SIZE)
    chunk_size = ceil_divide(particle_count, chunk_count)
    padded = jnp.pad(rows, ((0, 0), (0, chunk_count * chunk_size - particle_count)))
    return padded.reshape(len(rows), chunk_count, chunk_size).swapaxes(0, 1)


def compute_cosine_and_sine(
    phases: UInt32[Array, "rows n"], dtype: Any
) -> Float[Array, "2 rows n"]:
    """cos and sin of 2π × `phases` / 2³², to 10⁻⁹. Unlike XLA's, they vectorize on a CPU."""
    # The sine is the cosine a quarter of a period later.
    phases = phases[None] - (lax.broadcasted_iota(jnp.uint32, (2, 1, 1), 0) << 30)
    # cos φ = sin(π/2 - |φ|), by its Taylor series.
    angle = (2**30 - jnp.abs(phases.view(jnp.int32))).astype(dtype) * (np.pi / 2**31)
    series = jnp.ones_like(angle)
    for k in range(12, 0, -2):
        series = 1 - series * (angle * angle) * (1 / (k * (k + 1)))
    return angle * series
