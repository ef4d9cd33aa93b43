"""Grouping particles into levels by size, so that each level can have cells of its own width.

A *query* is a sphere whose radius is its *reach*. It must find every particle whose center is
within its reach plus that particle's *extent*. Any grouping finds the same particles.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, UInt32

from packlab_jax.neighbors import presets
from packlab_jax.xla.arithmetic import ceil_divide, compute_reciprocal, find_min_max
from packlab_jax.xla.scalar_loops import Index, get_element, run_scalar_loop, set_element

NO_LEVEL = presets.MAX_LEVELS

# The bits of a positive float are nearly its logarithm, with 2²³ in each octave.
_CLASS_SHIFT = 21  # four size classes in an octave
_CLASS_COUNT = 32
_MEAN_SHIFT = 20
_MAX_MEAN_TERMS = 2**20  # so that a sum of shifted bits cannot overflow


class SizeLevels(NamedTuple):
    """The levels, from the largest particles down. Those from `level_count` on are empty."""

    particle_levels: UInt32[Array, " n"]  # `NO_LEVEL` for a particle that is not listed
    level_count: Index
    particle_counts: UInt32[Array, " levels"]
    max_extents: Float32[Array, " levels"]
    typical_reach: Float32[Array, ""]


class _Grouping(NamedTuple):
    """The state of the pass over the size classes."""

    level: Index
    level_particles: Float32[Array, ""]  # in that level so far
    remaining_particles: Float32[Array, ""]  # in the classes that are still to come
    run_fraction: Float32[Array, ""]  # of the particles of that level that one run holds
    first_classes: UInt32[Array, " levels"]


def group_by_size(
    extents: Float32[Array, " n"],
    reaches: Float32[Array, " queries"],
    box_lengths: Float32[Array, " d"],
) -> SizeLevels:
    """The levels with which a typical query reads few slots. A NaN extent is in no level."""
    typical_reach = _find_typical_length(reaches)
    is_listed = extents > 0
    _, max_extent = find_min_max(extents)
    max_bits = max_extent.view(jnp.uint32)
    classes = jnp.minimum((max_bits - extents.view(jnp.uint32)) >> _CLASS_SHIFT, _CLASS_COUNT - 1)
    classes = lax.optimization_barrier(jnp.where(is_listed, classes, _CLASS_COUNT))

    def count_particle(i: Index, counts: Array) -> Array:
        size_class = get_element(classes, i)
        return set_element(counts, size_class, get_element(counts, size_class) + 1)

    zeros = jnp.zeros_like(classes, shape=_CLASS_COUNT + 1)
    class_counts = run_scalar_loop(len(classes), count_particle, zeros)[:-1]
    class_bits = max_bits - (lax.iota(jnp.uint32, _CLASS_COUNT) << _CLASS_SHIFT)
    run_fractions = _compute_run_fractions(
        typical_reach + class_bits.view(jnp.float32), box_lengths
    )
    grouping = _group_classes(class_counts, run_fractions)

    first_classes = [*grouping.first_classes[1:], _CLASS_COUNT]
    is_in_or_below = [(classes >= first).astype(jnp.uint32) for first in first_classes]
    particle_levels = lax.optimization_barrier(functools.reduce(jnp.add, is_in_or_below))
    levels = lax.iota(jnp.uint32, presets.MAX_LEVELS)
    is_member = particle_levels[None] == levels[:, None]
    max_extents = [find_min_max(jnp.where(row, extents, 0))[1] for row in is_member]
    particle_counts = is_member.sum(1, dtype=jnp.uint32)
    return SizeLevels(
        particle_levels, grouping.level + 1, particle_counts, jnp.stack(max_extents), typical_reach
    )


def select_by_level(
    values: UInt32[Array, " levels"], particle_levels: UInt32[Array, " n"] | None
) -> UInt32[Array, "..."]:
    """Each particle's element of `values`, or the only one. A gather would be slower."""
    selected = values[0]
    for level in range(1, len(values)):
        selected = jnp.where(particle_levels == level, values[level], selected)
    return selected


def _find_typical_length(lengths: Float32[Array, " n"]) -> Float32[Array, ""]:
    """About 5% more than the geometric mean of positive `lengths`, but at most their maximum."""
    sample = lengths[:: ceil_divide(len(lengths), _MAX_MEAN_TERMS)]
    mean = (sample.view(jnp.uint32) >> _MEAN_SHIFT).sum(dtype=jnp.uint32) // len(sample)
    _, max_length = find_min_max(sample)
    return jnp.minimum(((mean + 1) << _MEAN_SHIFT).view(jnp.float32), max_length)


def _compute_run_fractions(
    cutoffs: Float32[Array, " classes"], box_lengths: Float32[Array, " d"]
) -> Float32[Array, " classes"]:
    """The fraction of the box that one run covers, if the columns are two `cutoffs` wide."""
    *widths, length = (2 * cutoffs * inverse for inverse in compute_reciprocal(box_lengths))
    # There are at least two columns on each axis.
    widths = [jnp.minimum(width, 0.5) for width in widths]
    return functools.reduce(jnp.multiply, widths, jnp.minimum(length, 1))


def _group_classes(
    class_counts: UInt32[Array, " classes"], run_fractions: Float32[Array, " classes"]
) -> _Grouping:
    """Add classes to a level until its runs are long, and a new level would shorten them enough."""

    def add_class(size_class: Index, state: _Grouping) -> _Grouping:
        count = get_element(class_counts, size_class).astype(jnp.float32)
        run_fraction = get_element(run_fractions, size_class)
        run_length = (state.level_particles + count) * state.run_fraction
        saved_slots = state.remaining_particles * (state.run_fraction - run_fraction)
        starts_level = (
            (count > 0)
            & (run_length > presets.TARGET_RUN_LENGTH)
            & (saved_slots > presets.LEVEL_OVERHEAD_SLOTS)
            & (state.level < presets.MAX_LEVELS - 1)
        )
        level = state.level + starts_level.astype(jnp.uint32)
        first_class = jnp.minimum(get_element(state.first_classes, level), size_class)
        return _Grouping(
            level=level,
            level_particles=jnp.where(starts_level, 0, state.level_particles) + count,
            remaining_particles=state.remaining_particles - count,
            run_fraction=jnp.where(starts_level, run_fraction, state.run_fraction),
            first_classes=set_element(state.first_classes, level, first_class),
        )

    zero = jnp.zeros_like(run_fractions[0])
    initial = _Grouping(
        level=zero.view(jnp.uint32),
        level_particles=zero,
        remaining_particles=class_counts.sum(dtype=jnp.uint32).astype(jnp.float32),
        run_fraction=run_fractions[0],
        first_classes=jnp.full_like(class_counts, _CLASS_COUNT, shape=presets.MAX_LEVELS),
    )
    return run_scalar_loop(_CLASS_COUNT, add_class, initial)
