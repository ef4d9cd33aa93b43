"""Whether configurations are crystals."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from packlab_jax.analysis.measure import measure_each
from packlab_jax.core.geometry import compute_ball_volume
from packlab_jax.observables import bond_order
from packlab_jax.observables.base import Observable
from packlab_jax.overlaps import build_tree
from packlab_jax.packing import Packing, strip_units
from packlab_jax.states.state import State

MIN_CRYSTAL_FRACTION = 1 / 3  # of a chain's particles

# By dimension, the packing fraction below which nothing freezes.
_MIN_BULK_FREEZING_FRACTION = {2: 0.68, 3: 0.47}
_MIN_CONFINED_FREEZING_FRACTION = {2: 0.6, 3: 0.35}  # in a small or walled box

# Sides, in mean diameters.
_MIN_BULK_SIDE = 5
_MIN_CRYSTAL_WIDTH = 3

_MIN_CRYSTAL_PSI6 = 0.8
# Thinner slabs have fewer bonds, which align by chance, so the threshold on q₆ is interpolated.
_SLAB_THICKNESSES = np.array([1.2, 2.2, 3.5])  # in mean diameters
_MIN_CRYSTAL_Q6 = np.array([0.62, 0.4, 0.32])

_MAX_TRANSLATIONS = 64
_TRANSLATED_CENTER_COUNT = 256
_CHANCE_MATCH_PROBABILITY = 0.12  # that a random point matches some center
_MIN_MATCH_COUNT = 12


def compute_crystallinity(stack: Packing) -> Float[np.ndarray, " chains"]:
    """The fraction of each chain's particles whose averaged bond order is that of a crystal.

    It is 0, without a measurement, for rods, in a narrow channel and below the freezing density.
    """
    dim = stack.box.boundary.dim
    if dim == 1:
        return np.zeros(len(stack))
    min_fractions = np.where(
        is_bulk(stack), _MIN_BULK_FREEZING_FRACTION[dim], _MIN_CONFINED_FREEZING_FRACTION[dim]
    )
    second_longest_sides = _sort_sides(stack)[:, -2]
    is_wide = second_longest_sides > _MIN_CRYSTAL_WIDTH
    can_freeze = is_wide & (stack.packing_fraction > min_fractions)
    if not can_freeze.any():
        return np.zeros(len(stack))
    return np.where(can_freeze, measure_each(stack, _CrystalFraction()), 0.0)


def is_bulk(stack: Packing) -> Bool[np.ndarray, " chains"]:
    """Whether each box is periodic, and too large to order the particles by itself."""
    return (_sort_sides(stack)[:, 0] > _MIN_BULK_SIDE) & stack.box.boundary.is_fully_periodic


def _sort_sides(stack: Packing) -> Float[np.ndarray, "chains d"]:
    """The sides of each box in mean diameters, from the shortest."""
    arrays = strip_units(stack)
    sides = np.sort(arrays.lengths / (2 * arrays.radii.mean(-1, keepdims=True)))
    return np.broadcast_to(sides, (len(stack), sides.shape[-1]))


def has_translational_order(packing: Packing) -> bool:
    """Whether a short translation maps most centers onto others, as in a crystal of any lattice.

    The candidates are the vectors from the most central particle to its nearest neighbors.
    """
    arrays = strip_units(packing)
    lengths = arrays.lengths
    boundary = packing.box.boundary
    tree = build_tree(arrays.positions, lengths, boundary)
    centers = tree.data
    particle_count, dim = centers.shape
    _, nearest = tree.query(lengths / 2, np.arange(1, min(particle_count, _MAX_TRANSLATIONS) + 1))
    translations = centers[nearest[1:]] - centers[nearest[0]]
    stride = max(particle_count // _TRANSLATED_CENTER_COUNT, 1)
    targets = centers[::stride] + translations[:, None]
    is_inside = (boundary.compute_wall_distances(targets, lengths) > 0).all(-1)
    match_volume = _CHANCE_MATCH_PROBABILITY * boundary.compute_volume(lengths) / particle_count
    match_radius = (match_volume / compute_ball_volume(dim)) ** (1 / dim)
    distances, _ = tree.query(targets)
    match_counts = (is_inside & (distances < match_radius)).sum(-1)
    return bool(np.any(match_counts > np.maximum(is_inside.sum(-1) / 2, _MIN_MATCH_COUNT)))


@dataclasses.dataclass(frozen=True)
class _CrystalFraction(Observable):
    """The fraction of particles whose averaged sixfold order exceeds a crystal's threshold."""

    def compute_values(self, state: State) -> Float[Array, " 1"]:
        order = bond_order(6, kind="averaged", per_particle=True).compute_values(state)
        threshold: Array | float = _MIN_CRYSTAL_PSI6
        if state.boundary.dim == 3:
            thickness = state.lengths.min() / (2 * state.radii.mean())
            dtype = thickness.dtype
            threshold = jnp.interp(
                thickness, _SLAB_THICKNESSES.astype(dtype), _MIN_CRYSTAL_Q6.astype(dtype)
            )
        return jnp.mean(order > threshold, 0, state.radii.dtype)
