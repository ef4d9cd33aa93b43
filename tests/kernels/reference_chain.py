"""The Metropolis chain in NumPy and integers, one move at a time: the reference for all engines.

It shares no code with the package. Only the random bits come from JAX, from its own Threefry.
"""

from typing import NamedTuple

import jax
import numpy as np
from jax.extend.random import threefry_2x32

PERIOD = 2**32
f32 = np.float32


class ReferenceChain(NamedTuple):
    grid: np.ndarray  # (d, N), at the end
    displacements: np.ndarray  # (d, N), unwrapped, in grid spacings
    accepted_counts: np.ndarray  # (N,)


def compute_reciprocal(x):
    estimate = (np.int32(0x7EF311C7) - x.view(np.int32)).view(f32)
    for _ in range(3):
        estimate = estimate * (f32(2) - x * estimate)
    return estimate


def draw_moves(key, step_bounds):
    """The displacements (d, N) of one sweep, in grid spacings."""
    dim, n = step_bounds.shape
    counters = np.concatenate([np.zeros(n), np.arange(n)]).astype(np.uint32)
    words = threefry_2x32(jax.random.key_data(key), counters)
    first, second = np.asarray(words, np.int64).reshape(2, n)
    bits = np.array([first >> 11, second >> 11, first % 2048 * 1024 + second % 1024])[:dim]
    magnitudes = ((bits // 2 + 0.5).astype(f32) * (step_bounds / f32(2**20))).astype(np.int64)
    return np.where(bits % 2, magnitudes, -magnitudes)


def has_overlap(grid, radii, axis_scales, index, trial):
    """Whether particle `index`, centered at `trial`, overlaps any other."""
    offsets = (grid - trial[:, None] + PERIOD // 2) % PERIOD - PERIOD // 2
    squared_distances = np.zeros(len(radii), f32)
    for separations in offsets.astype(f32) * axis_scales[:, None]:
        squared_distances = squared_distances + separations * separations
    overlaps = squared_distances < (radii + radii[index]) ** 2
    overlaps[index] = False
    return overlaps.any()


def run_reference_chain(key, state, steps, sweep_count):
    grid = np.array(state.grid, np.int64)
    n = grid.shape[1]
    has_walls = np.logical_not(state.periodic)
    periods = np.asarray(state.lengths, f32) * np.where(has_walls, f32(2), f32(1))
    inverse_period = compute_reciprocal(periods[:1])
    axis_scales = np.concatenate([[f32(1)], periods[1:] * inverse_period])
    length_scale = inverse_period * f32(PERIOD)
    radii = np.asarray(state.radii, f32) * length_scale
    radii = radii + (radii * f32(2**-20) + axis_scales.max() / f32(2))
    steps = np.asarray(steps, f32)
    particle_steps = steps[np.asarray(state.species)] if steps.ndim else np.full(n, steps)
    step_bounds = compute_reciprocal(axis_scales)[:, None] * (particle_steps * length_scale)
    displacements = np.zeros_like(grid)
    accepted_counts = np.zeros(n, int)

    for sweep in range(sweep_count):
        moves = draw_moves(jax.random.fold_in(key, sweep), step_bounds)
        for i in range(n):
            trial = grid[:, i] + moves[:, i]
            wall_distances = np.minimum(trial, PERIOD // 2 - trial).astype(f32) * axis_scales
            if np.any(has_walls & (wall_distances < radii[i])):
                continue
            if not has_overlap(grid, radii, axis_scales, i, trial):
                grid[:, i] = trial % PERIOD
                displacements[:, i] += moves[:, i]
                accepted_counts[i] += 1
    return ReferenceChain(grid, displacements, accepted_counts)
