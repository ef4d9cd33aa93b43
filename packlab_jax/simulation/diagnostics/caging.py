"""Particle displacements, and whether the particles have left their initial positions."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, UInt32

from packlab_jax import units
from packlab_jax.core.fixed_point import GRID_POINT_COUNT, compute_drift
from packlab_jax.observables.base import MAX_SPECIES
from packlab_jax.packing import Packing
from packlab_jax.states.state import State

ESCAPE_DISTANCE = 0.6  # in a particle's own diameters; the cages of a glass are under half as wide
MAX_AGING_COUNT = 2  # the multiple of `compute_relaxation_msd` beyond which no fluid is aging
_SLOW_RELAXATION_SWEEPS = 8000  # equal spheres take half as long at a packing fraction of 0.48
_MIN_MAJOR_VOLUME_FRACTION = 0.2  # of all particles; a group with less hardly changes the totals
_MAX_PARTICLES = 2**18  # in all tested chains


class Caging(NamedTuple):
    """Descriptions of groups of particles that have not left their initial positions.

    Attributes:
        major_group: A group large enough to invalidate every estimate, or None.
        minor_group: A group of any size, which invalidates the estimates by species, or None.
    """

    major_group: str | None = None
    minor_group: str | None = None


def find_caged_groups(
    start_grid: UInt32[np.ndarray, "chains d n"], states: State, relative_msd: float | None
) -> Caging:
    """Find the groups in which most particles are still near their positions in `start_grid`.

    Swaps make a particle jump, so with them the `relative_msd` of all sites decides instead.
    """
    tested_chains = slice(max(_MAX_PARTICLES // start_grid.shape[-1], 1))
    states = states.chains(tested_chains)
    start_grid = start_grid[tested_chains]
    radii = np.asarray(states.radii, float)
    lengths = np.asarray(states.lengths, float)
    # In a small box, a third of the distance between independent positions is far enough.
    free_lengths = lengths - 2 * radii.max() * np.logical_not(states.periodic)
    small_box_distance = np.linalg.norm(free_lengths, axis=-1).min() / 10
    escape_distances = np.minimum(ESCAPE_DISTANCE * 2 * radii, small_box_distance)
    if relative_msd is not None:
        return Caging("particles" if relative_msd < escape_distances.mean() ** 2 else None)

    has_escaped = _compute_squared_distances(start_grid, states) > escape_distances**2
    groups = _make_group_masks(radii, np.asarray(states.species))
    caged = [name for name, mask in groups.items() if 2 * has_escaped[mask].sum() < mask.sum()]
    if not caged:
        return Caging()
    if len(caged) == len(groups):
        return Caging("particles")
    volumes = radii**states.boundary.dim
    min_volume = _MIN_MAJOR_VOLUME_FRACTION * volumes.sum()
    major = [name for name in caged if volumes[groups[name]].sum() > min_volume]
    return Caging(major[0] if major else None, caged[0])


def _make_group_masks(radii: np.ndarray, species: np.ndarray) -> dict[str, Bool[np.ndarray, "..."]]:
    """Return masks of each species, of the largest particles and of all, keyed by description."""
    groups = {}
    labels = np.unique(species)
    if 1 < len(labels) <= MAX_SPECIES:
        groups = {f"particles of species {label}": species == label for label in labels}
    groups["of the largest particles"] = radii > np.quantile(radii, 0.75)
    groups["particles"] = np.ones(radii.shape, bool)
    # A group of at most one particle per chain has no structure to relax.
    return {name: mask for name, mask in groups.items() if mask.sum() > len(mask)}


def _compute_squared_distances(
    start_grid: UInt32[np.ndarray, "chains d n"], states: State
) -> Float[np.ndarray, "chains n"]:
    """Minimum-image distances from `start_grid`, less the drift of the whole system.

    It takes one axis at a time, so that its memory is less than that of the sweeps.
    """
    axis_periods = states.boundary.compute_periods(np.asarray(states.lengths, float))
    squared_distances = np.zeros(states.radii.shape)
    for axis, is_periodic in enumerate(states.periodic):
        grid_offsets = (np.asarray(states.grid[:, axis]) - start_grid[:, axis]).view(np.int32)
        offsets = grid_offsets / GRID_POINT_COUNT  # in periods
        if is_periodic and offsets.shape[-1] > 1:
            # The circular mean is the drift of a caged system.
            mean_sine = np.sin(2 * np.pi * offsets).mean(-1)
            mean_cosine = np.cos(2 * np.pi * offsets).mean(-1)
            offsets -= np.arctan2(mean_sine, mean_cosine)[:, None] / (2 * np.pi)
            offsets -= np.rint(offsets)
        squared_distances += (offsets * axis_periods[:, axis, None]) ** 2
    return squared_distances


def compute_relaxation_msd(states: State, diameter: float) -> float:
    """The mean squared displacement at which a fluid has lost its initial structure [length²].

    It is the squared mean `diameter`, unless a closed box is too small for several of those.
    """
    free_lengths = np.mean(states.lengths, 0, dtype=float) - diameter
    max_msd = np.inf if any(states.periodic) else np.sum(free_lengths**2) / 36
    return float(np.clip(max_msd, 1e-6 * diameter**2, diameter**2))


def is_aging(relaxation_count: float, sweeps: int) -> bool:
    """Whether `sweeps` that reach this multiple of `compute_relaxation_msd` are too few.

    Near the glass transition, the structure goes on changing long after the particles have moved.
    """
    return bool(relaxation_count < min(sweeps / _SLOW_RELAXATION_SWEEPS, MAX_AGING_COUNT))


def compute_distances(final: Packing, displacements: units.Length) -> Float[np.ndarray, "chains n"]:
    """Return the norms of `displacements`, in the unit of the radii."""
    values, unit = units.split_unit("displacements", displacements)
    norms = np.sqrt(np.einsum("...k,...k", values, values))
    return norms * units.compute_conversion_factor(unit, final.unit)


def compute_species_displacements(
    final: Packing, displacements: units.Length
) -> Float[np.ndarray, " species"]:
    """Return each species' median displacement in its own diameters; NaN for an absent species."""
    radii, _ = units.split_unit("radii", final.radii)
    if final.box.boundary.dim > 1:  # rods cannot pass each other, so they move only by drift
        values, unit = units.split_unit("displacements", displacements)
        displacements = units.attach_unit(values - compute_drift(values, final.box.boundary), unit)
    distances = compute_distances(final, displacements) / (2 * radii)
    species = np.broadcast_to(final.species, distances.shape).ravel()
    counts = np.bincount(species)
    order = np.lexsort((distances.ravel(), species))
    median_indices = order[counts.cumsum() - counts // 2 - 1]
    return np.where(counts > 0, distances.ravel()[median_indices], np.nan)
