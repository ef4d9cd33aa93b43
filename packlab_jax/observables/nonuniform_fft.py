"""Sums of plane waves over particles at every mode up to a limit, by a non-uniform FFT.

The size of the mesh depends only on the number of particles, since the limit may be traced. To
reach it, each mode is written as stride × m + residue on each axis. The modes of one residue class
are then the modes m of the particles at stride × x, with weights exp(-2πi residue · x). Unlike a
block of adjacent modes, each class keeps small k in the middle of the FFT, where errors are least.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Float, Int32, UInt32

from packlab_jax.observables import spreading
from packlab_jax.observables.wave_sums import compute_cosine_and_sine
from packlab_jax.xla.arithmetic import ceil_divide
from packlab_jax.xla.compat import compute_high_word
from packlab_jax.xla.scalar_loops import Carry

# By dimension, in a cubic box at the typical limit. A larger stride saves memory, but spreads more.
_TYPICAL_STRIDES = {1: 5, 2: 3, 3: 3}
# With fewer, LLVM unrolls a window's rows instead of vectorizing them, which is 5 times slower.
_CLASSES_PER_PASS = 3
_MAX_BLOCK_SIZE = 2**13  # modes, unless one plane of the mesh has more
_MIN_MEMORY_BUDGET = 2**18  # the meshes may always be as large as that of this many particles
_SORT_CELL_WIDTH = 4  # nodes


class ModeBlock(NamedTuple):
    """The sums Σ exp(-ik·r) over each species, up to a phase that all species share."""

    modes: list[Float[Array, " _"]]  # on each axis
    multiplicity: Float[Array, ""]  # 2 if the block also stands for the modes at -k, or else 1
    sums: Complex[Array, "*block species"]


class FourierMesh(NamedTuple):
    """The static shape of the transform."""

    size: int  # nodes on each axis
    dim: int
    species_count: int

    @classmethod
    def from_system(
        cls, particle_count: int, dim: int, species_count: int, waves_per_spacing: float
    ) -> Self:
        """The mesh for a typical limit of `waves_per_spacing` periods in one mean spacing."""
        # Each species has a mesh, so in a large system each is smaller.
        budget = min(particle_count, max(particle_count, _MIN_MEMORY_BUDGET) / species_count)
        typical_limit = 1.001 * waves_per_spacing * budget ** (1 / dim)  # with a rounding margin
        max_mode = int(typical_limit / _TYPICAL_STRIDES[dim]) + 1
        min_size = max(2 * spreading.OVERSAMPLING * max_mode, spreading.WINDOW_WIDTH)
        even_sizes = itertools.count(2 * math.ceil(min_size / 2), 2)
        return cls(next(filter(_has_only_small_factors, even_sizes)), dim, species_count)

    @property
    def max_mode(self) -> int:
        """The modes of the FFT are accurate from -`max_mode` to `max_mode`."""
        return int(self.size / 2 / spreading.OVERSAMPLING)


def reduce_mode_blocks(
    add_block: Callable[[Carry, ModeBlock], Carry],
    carry: Carry,
    mesh: FourierMesh,
    grid: UInt32[Array, "d n"],
    species: Int32[Array, " n"],
    max_modes: Float[Array, " d"],
) -> Carry:
    """Fold `add_block` over blocks that hold each mode up to `max_modes` once, with multiplicity.

    The blocks also hold modes beyond `max_modes`, whose sums are inaccurate.
    """
    strides = max_modes.astype(jnp.int32) // mesh.max_mode + 1
    class_count = strides.prod(dtype=jnp.int32)
    grid, species = _sort_by_cell(mesh, grid, species, strides)
    window_transform = spreading.compute_window_transform(mesh.size, max_modes.dtype)

    def add_pass(loop_state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        first_class, carry = loop_state
        next_class, classes = lax.scan(
            lambda index, _: (_find_next_class(index, strides), index),
            first_class,
            length=_CLASSES_PER_PASS,
        )
        residues = jnp.stack(jnp.unravel_index(classes, tuple(strides)), -1)
        phases = (residues.astype(jnp.uint32)[:, :, None] * grid[None]).sum(1, dtype=jnp.uint32)
        weights = compute_cosine_and_sine(-phases, max_modes.dtype).swapaxes(0, 1)
        fields = spreading.spread_particles(
            grid * strides.astype(jnp.uint32)[:, None],
            species,
            weights.reshape(2 * _CLASSES_PER_PASS, -1),
            mesh.size,
            mesh.species_count,
        )

        def add_class(slot: Array, carry: Carry) -> Carry:
            spectrum = _transform_field(mesh, fields, slot)
            is_own_conjugate = _find_conjugate_class(classes[slot], strides) == classes[slot]
            multiplicity = 2 - is_own_conjugate.astype(max_modes.dtype)

            def add_rows(index: Array, carry: Carry) -> Carry:
                sums, fft_modes = _read_block(mesh, spectrum, window_transform, index)
                modes = [
                    (fft_modes[axis] * strides[axis] + residues[slot, axis]).astype(max_modes.dtype)
                    for axis in range(mesh.dim)
                ]
                return add_block(carry, ModeBlock(modes, multiplicity, sums))

            return lax.fori_loop(*_compute_block_range(mesh), add_rows, carry)

        slot_count = (classes < class_count).sum(dtype=jnp.int32)
        return next_class, lax.fori_loop(jnp.int32(0), slot_count, add_class, carry)

    loop_state = (jnp.zeros_like(class_count), carry)
    return lax.while_loop(lambda state: state[0] < class_count, add_pass, loop_state)[1]


def _has_only_small_factors(size: int) -> bool:
    return pow(2 * 3 * 5 * 7, size.bit_length(), size) == 0


def _find_conjugate_class(index: Int32[Array, ""], strides: Int32[Array, " d"]) -> Array:
    """The index of the class that holds -k for each k of the class `index`."""
    conjugate = jnp.zeros_like(index)
    for residue, stride in zip(jnp.unravel_index(index, tuple(strides)), strides, strict=True):
        conjugate = conjugate * stride + (stride - residue) % stride
    return conjugate


def _find_next_class(index: Int32[Array, ""], strides: Int32[Array, " d"]) -> Array:
    """The first class after `index` whose conjugate does not come earlier."""

    def is_redundant(index: Array) -> Array:
        is_in_range = index < strides.prod(dtype=jnp.int32)
        return is_in_range & (_find_conjugate_class(index, strides) < index)

    return lax.while_loop(is_redundant, lambda index: index + 1, index + 1)


def _sort_by_cell(
    mesh: FourierMesh,
    grid: UInt32[Array, "d n"],
    species: Int32[Array, " n"],
    strides: Int32[Array, " d"],
) -> tuple[UInt32[Array, "d n"], Int32[Array, " n"]]:
    """Order the particles so that successive windows share cache lines. 1D gains nothing."""
    if mesh.dim == 1:
        return grid, species
    cell_count = jnp.uint32(ceil_divide(mesh.size, _SORT_CELL_WIDTH))
    cells = compute_high_word(grid * strides.astype(jnp.uint32)[:, None], cell_count)
    order = jnp.argsort(functools.reduce(lambda key, cell: key * cell_count + cell, cells))
    return grid[:, order], species[order]


def _transform_field(
    mesh: FourierMesh, fields: Float[Array, "species *padded fields"], slot: Array
) -> Complex[Array, "species *mesh"]:
    """The FFT of the field whose real and imaginary parts are the pair `slot` of `fields`."""
    unpadded = fields[:, *[slice(mesh.size)] * mesh.dim]
    parts = [lax.dynamic_index_in_dim(unpadded, 2 * slot + k, -1, keepdims=False) for k in (0, 1)]
    return lax.fft(lax.complex(*parts), lax.FftType.FFT, (mesh.size,) * mesh.dim)


def _count_block_rows(mesh: FourierMesh) -> int:
    """The extent of a block on the first axis. It divides the size of the mesh."""
    row_size = (2 * mesh.max_mode) ** (mesh.dim - 1)
    max_rows = max(_MAX_BLOCK_SIZE // row_size, 1)
    return next(rows for rows in range(max_rows, 0, -1) if mesh.size % rows == 0)


def _compute_block_range(mesh: FourierMesh) -> tuple[int, int]:
    """The start and stop of the indices of the blocks that hold accurate modes."""
    row_count = _count_block_rows(mesh)
    start = (mesh.size // 2 - mesh.max_mode) // row_count
    return start, ceil_divide(mesh.size // 2 + mesh.max_mode, row_count)


def _read_block(
    mesh: FourierMesh,
    spectrum: Complex[Array, "species *mesh"],
    window_transform: Float[Array, " modes"],
    index: Array,
) -> tuple[Complex[Array, "*block species"], list[Int32[Array, " _"]]]:
    """The block `index` of `spectrum` with the window divided out, and its modes on each axis."""
    row_count = _count_block_rows(mesh)
    starts: list[Any] = [index.astype(jnp.int32) * row_count]
    starts += [np.int32(mesh.size // 2 - mesh.max_mode)] * (mesh.dim - 1)
    sizes = [row_count] + [2 * mesh.max_mode] * (mesh.dim - 1)
    block = lax.dynamic_slice(spectrum, [np.int32(0), *starts], [mesh.species_count, *sizes])
    modes = []
    corrections = []
    for start, size in zip(starts, sizes, strict=True):
        modes.append(lax.iota(jnp.int32, size) + (start - mesh.size // 2))
        corrections.append(1 / lax.dynamic_slice_in_dim(window_transform, start, size))
    correction = functools.reduce(jnp.multiply, jnp.meshgrid(*corrections, indexing="ij"))
    return jnp.moveaxis(block, 0, -1) * correction[..., None].astype(block.dtype), modes
