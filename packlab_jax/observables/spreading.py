"""Adding a smooth window around each particle to a periodic mesh, as a non-uniform FFT begins.

The window is exp(β(√(1 - z²) - 1)) on each axis, where z runs from -1 to 1 over `WINDOW_WIDTH`
nodes. It alternates in sign from node to node, which moves k = 0 to the middle of the mesh's FFT.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32, UInt32

from packlab_jax.observables.wave_sums import split_into_chunks
from packlab_jax.xla.compat import compute_high_word
from packlab_jax.xla.platforms import dispatch_by_platform
from packlab_jax.xla.scalar_loops import run_scalar_loop

WINDOW_WIDTH = 8  # nodes
OVERSAMPLING = 1.25  # the minimum number of nodes for each usable mode

# The factor 0.97 minimizes the largest alias of a usable mode, to 1.1 × 10⁻⁴ in amplitude.
_BETA = 0.97 * np.pi * WINDOW_WIDTH * (1 - 0.5 / OVERSAMPLING)


def spread_particles(
    grid: UInt32[Array, "d n"],
    species: Int32[Array, " n"],
    weights: Float[Array, "fields n"],
    mesh_size: int,
    species_count: int,
) -> Float[Array, "species *mesh fields"]:
    """The sum of each particle's window times its `weights`, which must lie in [-1, 1].

    `mesh_size` must be even. Nodes from that index on are padding, to be ignored. The windows are
    all translated by the same distance, which changes no intensity.
    """
    shape = (species_count, *[mesh_size + WINDOW_WIDTH - 1] * len(grid), len(weights))
    program = functools.partial(_spread_without_wrapping, shape=shape, mesh_size=mesh_size)
    mesh = dispatch_by_platform(program)(grid, species, weights)
    for axis in range(1, 1 + len(grid)):
        start = lax.slice_in_dim(mesh, 0, WINDOW_WIDTH - 1, axis=axis)
        padding = lax.slice_in_dim(mesh, mesh_size, None, axis=axis)
        wrapped = lax.optimization_barrier(start + padding)  # so that the update is in place
        mesh = lax.dynamic_update_slice_in_dim(mesh, wrapped, 0, axis)
    return mesh


def compute_window_transform(mesh_size: int, dtype: Any) -> Float[Array, " modes"]:
    """The factor by which the window on one axis multiplies each mode of the mesh's FFT."""
    modes = lax.iota(jnp.int32, mesh_size) - mesh_size // 2
    squares = (modes.astype(dtype) * float(np.pi * WINDOW_WIDTH / mesh_size)) ** 2
    # This is exact for a sinh in place of the exp, which differs by exp(-β) = 4 × 10⁻⁷.
    roots = jnp.sqrt(_BETA**2 - squares)
    decay = jnp.exp(-squares / (_BETA + roots))
    return np.pi * _BETA * WINDOW_WIDTH * lax.bessel_i1e(roots) * decay / roots


def _spread_without_wrapping(
    grid: UInt32[Array, "d n"],
    species: Int32[Array, " n"],
    weights: Float[Array, "fields n"],
    shape: tuple[int, ...],
    mesh_size: int,
    is_cpu_program: bool,
) -> Float[Array, "species *mesh fields"]:
    """Windows extend into the padding. The last two axes are joined, for long contiguous rows."""
    row_shape = (*shape[:-2], shape[-2] * shape[-1])
    chunks = [split_into_chunks(rows) for rows in (grid, species[None], weights)]

    def add_all_chunks(add_windows: Callable[..., Any], mesh: Any) -> Any:
        def add_chunk(mesh: Any, chunk: list[Array]) -> tuple[Any, None]:
            chunk_grid, chunk_species, chunk_weights = chunk
            windows = _compute_windows(chunk_grid, chunk_species, chunk_weights, mesh_size)
            return add_windows(mesh, *windows), None

        return lax.scan(add_chunk, mesh, chunks)[0]

    if is_cpu_program:
        zeros = jnp.zeros_like(grid, weights.dtype, shape=row_shape)
        return add_all_chunks(_add_windows_sequentially, zeros).reshape(shape)
    # A GPU adds in an arbitrary order, which is reproducible only for integers.
    scale = 2.0 ** (30 - grid.shape[1].bit_length())
    zeros = jnp.zeros_like(grid, jnp.int32, shape=row_shape)
    add_windows = functools.partial(_scatter_fixed_point_windows, scale=scale)
    high, low = add_all_chunks(add_windows, (zeros, zeros))
    return ((high.astype(weights.dtype) + low.astype(weights.dtype) / scale) / scale).reshape(shape)


def _compute_windows(
    grid: UInt32[Array, "d n"],
    species: Int32[Array, "1 n"],
    weights: Float[Array, "fields n"],
    mesh_size: int,
) -> tuple[UInt32[Array, "n axes"], list[Float[Array, "n _"]]]:
    """The index at which each window starts, and its factor on each axis; the last has weights."""
    nodes = compute_high_word(grid, jnp.uint32(mesh_size))
    fractions = (grid * np.uint32(mesh_size)).astype(weights.dtype) * 2.0**-32
    offsets = lax.broadcasted_iota(jnp.uint32, (1, WINDOW_WIDTH, 1), 1)
    squares = (
        ((offsets + 1).astype(weights.dtype) - fractions[:, None]) / (WINDOW_WIDTH / 2) - 1
    ) ** 2
    values = jnp.exp(-_BETA * squares / (1 + jnp.sqrt(jnp.maximum(1 - squares, 0))))
    values = jnp.where((nodes[:, None] + offsets) & 1, -values, values)
    *factors, last_factor = lax.optimization_barrier(values).swapaxes(1, 2)
    row = (last_factor[:, :, None] * weights.T[:, None]).reshape(len(last_factor), -1)
    starts = jnp.concatenate([species.astype(jnp.uint32), nodes[:-1], nodes[-1:] * len(weights)])
    return starts.T, [*factors, row]


def _multiply_factors(factors: list[Float[Array, "..."]]) -> Float[Array, "..."]:
    """The outer product of one particle's factors, with a leading axis for its species."""
    return functools.reduce(jnp.multiply, jnp.meshgrid(*factors, indexing="ij"))[None]


def _add_windows_sequentially(
    mesh: Float[Array, "*mesh"], starts: UInt32[Array, "n axes"], factors: list[Array]
) -> Float[Array, "*mesh"]:
    def add_window(particle: Array, mesh: Array) -> Array:
        start, *rows = (
            lax.dynamic_index_in_dim(array, particle, keepdims=False, allow_negative_indices=False)
            for array in (starts, *factors)
        )
        window = _multiply_factors(rows)
        sums = window + lax.dynamic_slice(mesh, start, window.shape, allow_negative_indices=False)
        return lax.dynamic_update_slice(mesh, sums, start, allow_negative_indices=False)

    return run_scalar_loop(len(starts), add_window, mesh)


def _scatter_fixed_point_windows(
    words: tuple[Array, Array], starts: UInt32[Array, "n axes"], factors: list[Array], scale: float
) -> tuple[Array, Array]:
    """Add the windows to a high and a low word, in units of 1 / `scale` and 1 / `scale`²."""
    windows = jax.vmap(_multiply_factors)(factors) * scale
    high = jnp.round(windows)
    low = jnp.round((windows - high) * scale)
    mesh_axes = tuple(range(starts.shape[1]))
    dimensions = lax.ScatterDimensionNumbers(tuple(range(1, windows.ndim)), (), mesh_axes)
    return (
        lax.scatter_add(words[0], starts, high.astype(jnp.int32), dimensions),
        lax.scatter_add(words[1], starts, low.astype(jnp.int32), dimensions),
    )
