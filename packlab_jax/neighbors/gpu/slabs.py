"""The broad phase for a chain in shared memory: bitsets of particles by slab.

Each axis is divided into 32 slabs. For each slab a bitset lists the particles that reach into it,
and the AND of a point's d bitsets is its set of candidates. There is no sort and no capacity.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.fixed_point import GRID_POINT_COUNT
from packlab_jax.core.geometry import Axes, Metric
from packlab_jax.neighbors.cell_grid import to_box_fraction
from packlab_jax.xla.arithmetic import ceil_divide, ptx_emitter
from packlab_jax.xla.gpu.threads import Ref, ThreadIndex, Threads, get_rows
from packlab_jax.xla.scalar_loops import Carry

_WORD_BITS = 32  # also the number of slabs, so that a warp transposes one square of bits
_SLAB_SHIFT = 27  # leaves the upper 5 bits of a coordinate, which index its slab
_MAX_HALF_WIDTH = 2**31 - 128  # the largest float32 below half of the box length
_ALL_BITS = np.uint32(2**32 - 1)


def get_slab_table_type(dim: int, particle_count: int) -> jax.ShapeDtypeStruct:
    """The shape and dtype of the shared memory that a `SlabTable` needs."""
    word_count = math.prod(_count_words(particle_count))
    return jax.ShapeDtypeStruct((dim, word_count * _WORD_BITS), jnp.uint32)


def compute_slab_scales(metric: Metric, boundary: Boundary) -> list[Float32[Array, ""]]:
    """Factors from grid units to 2⁻³² of each box length, enlarged to cover rounding errors."""
    return list(np.float32(1.0001 * GRID_POINT_COUNT) / metric.compute_box_lengths(boundary))


class _Cursor(NamedTuple):
    """The candidates that remain to be visited in a group of words."""

    marks: UInt32[Array, ""]  # one bit for each nonzero word that has not been loaded
    word_start: ThreadIndex  # the particle of bit 0 in the current word
    bits: UInt32[Array, ""]  # the remaining candidates in the current word


class SlabTable(NamedTuple):
    """Inside a kernel. A walled axis is divided as if periodic, which only adds candidates."""

    table: Ref  # [axis, word × 32 + slab]
    scales: list[Float32[Array, ""]]
    boundary: Boundary
    particle_count: int

    def list_particles(
        self,
        threads: Threads,
        get_balls: Callable[[ThreadIndex], Sequence[tuple[Axes, Float32[Array, ""]]]],
    ) -> None:
        """List each particle wherever one of its balls, (center, cutoff), reaches.

        A ball with a NaN cutoff is absent. `get_balls` is called once for each particle.
        """
        rows = get_rows(self.table)

        def compute_masks(index: ThreadIndex) -> list[Array]:
            balls = get_balls(index)
            return [
                functools.reduce(
                    lax.bitwise_or, (self._compute_mask(*ball, axis) for ball in balls)
                )
                for axis in range(len(rows))
            ]

        def list_particle(index: ThreadIndex) -> None:
            masks = lax.cond(
                index < self.particle_count,
                lambda: compute_masks(index),
                lambda: [jnp.uint32(0)] * len(rows),
            )
            for row, mask in zip(rows, masks, strict=True):
                threads.store_transposed(row, index, mask)

        threads.run_parallel(self.table.shape[1], list_particle)

    def fold_candidates(
        self,
        point: Axes,
        visit: Callable[[ThreadIndex, Carry], Carry],
        carry: Carry,
        should_stop: Callable[[Carry], Bool[Array, ""]] | None = None,
    ) -> Carry:
        """Fold `visit` over the particles that may reach `point`, in descending order of index."""
        rows = get_rows(self.table)
        slabs = [
            to_box_fraction(point, self.boundary, axis) >> _SLAB_SHIFT for axis in range(len(rows))
        ]
        group_count, group_size = _count_words(self.particle_count)

        def load_word(first_particle: ThreadIndex) -> UInt32[Array, ""]:
            indices = (first_particle + slab.astype(jnp.int32) for slab in slabs)
            words = (row[index] for row, index in zip(rows, indices, strict=True))
            return functools.reduce(lax.bitwise_and, words)

        def fold_group(step: ThreadIndex, carry: Carry) -> Carry:
            group_start = (group_count - 1 - step) * (group_size * _WORD_BITS)

            def mark_word(word: ThreadIndex, marks: Array) -> Array:
                is_occupied = load_word(group_start + word * _WORD_BITS) != 0
                mark = jnp.uint32(1) << word.astype(jnp.uint32)
                return jnp.where(is_occupied, marks | mark, marks)

            def load_next_word(marks: Array) -> _Cursor:
                word, marks = _pop_highest_bit(marks)
                word_start = group_start + word * _WORD_BITS
                return _Cursor(marks, word_start, load_word(word_start))

            # One flat loop over all candidates: a loop for each word would leave most lanes idle.
            def visit_next(state: tuple[_Cursor, Carry]) -> tuple[_Cursor, Carry]:
                previous, carry = state
                cursor = lax.cond(
                    previous.bits == 0, lambda: load_next_word(previous.marks), lambda: previous
                )
                bit, bits = _pop_highest_bit(cursor.bits)
                return cursor._replace(bits=bits), visit(cursor.word_start + bit, carry)

            def should_continue(state: tuple[_Cursor, Carry]) -> Array:
                cursor, carry = state
                has_candidates = (cursor.marks | cursor.bits) != 0
                return has_candidates & ~should_stop(carry) if should_stop else has_candidates

            marks = lax.fori_loop(0, group_size, mark_word, jnp.uint32(0), unroll=True)
            cursor = _Cursor(marks, word_start=jnp.int32(0), bits=jnp.uint32(0))
            _, carry = lax.while_loop(should_continue, visit_next, (cursor, carry))
            return carry

        return lax.fori_loop(0, group_count, fold_group, carry)

    def _compute_mask(self, center: Axes, cutoff: Array, axis: int) -> UInt32[Array, ""]:
        """One bit for each slab within `cutoff` of `center`."""
        half_width = cutoff * self.scales[axis] + 4
        is_present = half_width > 0  # false for NaN
        half_width = jnp.where(half_width < _MAX_HALF_WIDTH, half_width, _MAX_HALF_WIDTH)
        half_width = half_width.astype(jnp.uint32)
        coordinate = to_box_fraction(center, self.boundary, axis)
        low = coordinate - half_width
        high = coordinate + half_width
        from_low = _ALL_BITS << (low >> _SLAB_SHIFT)
        up_to_high = _ALL_BITS >> (~high >> _SLAB_SHIFT)
        mask = jnp.where(low <= high, from_low & up_to_high, from_low | up_to_high)
        return jnp.where(is_present, mask, np.uint32(0))


def _count_words(particle_count: int) -> tuple[int, int]:
    """The number and size of the groups of words; the bits of one word can mark a whole group."""
    word_count = ceil_divide(particle_count, _WORD_BITS)
    group_count = ceil_divide(word_count, _WORD_BITS)
    return group_count, ceil_divide(word_count, group_count)


def _pop_highest_bit(bits: UInt32[Array, ""]) -> tuple[ThreadIndex, UInt32[Array, ""]]:
    """The position of the highest set bit, and `bits` with that bit cleared."""
    emit_ptx = ptx_emitter.value
    position = emit_ptx("bfind.u32 $0, $1;", bits) if emit_ptx else 31 - lax.clz(bits)
    return position.astype(jnp.int32), bits ^ (jnp.uint32(1) << position)
