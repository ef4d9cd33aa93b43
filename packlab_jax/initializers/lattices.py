"""Crystal lattices: the box that a perfect crystal fills, and the sites that fill a given box."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from packlab_jax.core.boundary import Boundary

_MAX_ELONGATION = 2.05  # the longest side over the shortest, in a box chosen for a lattice


class UnitCell(NamedTuple):
    """An orthogonal unit cell.

    Attributes:
        sides: The relative lengths of its sides.
        basis: Its sites, as fractions of `sides`.
        separations: The minimum-image vector between each pair of sites, as fractions of `sides`.
    """

    sides: Float[np.ndarray, " d"]
    basis: Float[np.ndarray, "sites d"]
    separations: Float[np.ndarray, "pairs d"]

    @classmethod
    def from_basis(cls, sides: Sequence[float], basis: Sequence[Sequence[float]]) -> Self:
        """Build the cell, with the separations that `compute_spacing` needs."""
        sites = np.array(basis, float)
        separations = (sites[:, None] - sites)[np.triu_indices(len(sites), 1)]
        return cls(np.array(sides, float), sites, separations - np.round(separations))

    def compute_spacing(self, sides: Float[np.ndarray, "*stack d"]) -> Float[np.ndarray, "*stack"]:
        """Return the nearest-neighbor distance of the infinite lattice of cells with `sides`."""
        distances = np.linalg.norm(self.separations * sides[..., None, :], axis=-1)
        return np.minimum(distances.min(-1, initial=np.inf), sides.min(-1))

    def compute_site_extents(
        self, cell_counts: Int[np.ndarray, "*stack d"]
    ) -> Float[np.ndarray, "*stack d"]:
        """Return the distance from the first site to the last on each axis, in cells."""
        return cell_counts - 1 + self.basis.max(0)


UNIT_CELLS = {
    "line": UnitCell.from_basis((1,), [(0,)]),
    "square": UnitCell.from_basis((1, 1), [(0, 0)]),
    "hexagonal": UnitCell.from_basis((1, 3**0.5), [(0, 0), (0.5, 0.5)]),
    "sc": UnitCell.from_basis((1, 1, 1), [(0, 0, 0)]),
    "bcc": UnitCell.from_basis((1, 1, 1), [(0, 0, 0), (0.5, 0.5, 0.5)]),
    "fcc": UnitCell.from_basis((1, 1, 1), [(0, 0, 0), (0.5, 0.5, 0), (0.5, 0, 0.5), (0, 0.5, 0.5)]),
    "hcp": UnitCell.from_basis(
        (1, 3**0.5, (8 / 3) ** 0.5), [(0, 0, 0), (0.5, 0.5, 0), (0.5, 1 / 6, 0.5), (0, 2 / 3, 0.5)]
    ),
}


class Lattice(NamedTuple):
    """The sites of a lattice in a box."""

    sites: Float[np.ndarray, "sites d"]
    strain: float  # the largest scale factor of a side over the smallest, minus 1


def find_cell_counts(name: str, n: int) -> tuple[int, ...] | None:
    """Return the cells per axis of the most compact box with exactly `n` sites.

    The result is None if every such box is more elongated than `_MAX_ELONGATION`.
    """
    cell = UNIT_CELLS[name]
    total_cells, remainder = divmod(n, len(cell.basis))
    if remainder:
        return None

    def list_nearby_divisors(count: float) -> list[int]:
        nearby = range(max(int(count / _MAX_ELONGATION), 1), int(count * _MAX_ELONGATION) + 1)
        return [divisor for divisor in nearby if total_cells % divisor == 0]

    def compute_elongation(cell_counts: tuple[int, ...]) -> float:
        lengths = cell.sides * cell_counts
        return round(lengths.max() / lengths.min(), 9)  # so that rounding errors break no tie

    cube_counts = (total_cells * cell.sides.prod()) ** (1 / len(cell.sides)) / cell.sides
    candidates = [
        cell_counts
        for cell_counts in itertools.product(*map(list_nearby_divisors, cube_counts))
        if math.prod(cell_counts) == total_cells
        and compute_elongation(cell_counts) <= _MAX_ELONGATION
    ]
    return min(candidates, key=compute_elongation, default=None)


def find_nearest_sizes(name: str, n: int) -> list[int]:
    """Return the nearest particle counts below and above `n` that `find_cell_counts` accepts."""
    step = len(UNIT_CELLS[name].basis)
    smaller_sizes = range((n - 1) // step * step, 0, -step)
    larger_sizes = itertools.count((n // step + 1) * step, step)
    nearest = []
    for sizes in smaller_sizes, larger_sizes:
        for size in sizes:
            if find_cell_counts(name, size):
                nearest.append(size)
                break
    return nearest


def compute_perfect_aspect(
    name: str, cell_counts: Int[np.ndarray, "*stack d"], boundary: Boundary
) -> Float[np.ndarray, "*stack d"]:
    """Return the relative box lengths that leave the cells unstrained.

    A wall is half a nearest-neighbor distance from the outermost sites.
    """
    cell = UNIT_CELLS[name]
    site_extents = cell.compute_site_extents(cell_counts) * cell.sides
    between_walls = site_extents + cell.compute_spacing(cell.sides)
    return np.where(boundary.periodic, cell_counts * cell.sides, between_walls)


def build_lattice(
    name: str,
    n: int,
    lengths: Float[np.ndarray, " d"],
    boundary: Boundary,
    diameter: float,
    max_strain: float = np.inf,
) -> Lattice | None:
    """Return at least `n` sites for spheres of `diameter`, or None if the spheres would overlap.

    Among the cell counts that fit, this prefers the fewest vacancies, then a strain within
    `max_strain`, and then the widest spacing.
    """
    cell = UNIT_CELLS[name]
    cell_counts = _list_candidate_counts(cell, n, lengths)
    site_counts = cell_counts.prod(-1) * len(cell.basis)

    # Between walls, the cells shrink until the outermost sites are a radius from each wall.
    extents = np.where(boundary.periodic, 0, cell.compute_site_extents(cell_counts))
    max_sides = np.full(extents.shape, np.inf)
    np.divide(lengths - diameter, extents, out=max_sides, where=extents > 0)
    cell_sides = np.minimum(lengths / cell_counts, max_sides)
    spacings = cell.compute_spacing(cell_sides)

    scale_factors = lengths / compute_perfect_aspect(name, cell_counts, boundary)
    strains = scale_factors.max(-1) / scale_factors.min(-1) - 1
    feasible = np.flatnonzero((site_counts >= n) & (spacings >= diameter * (1 - 1e-12)))
    if not feasible.size:
        return None
    best = min(feasible, key=lambda i: (site_counts[i], strains[i] > max_strain, -spacings[i]))

    corners = np.indices(cell_counts[best]).reshape(boundary.dim, -1).T
    sites = (corners[:, None] + cell.basis).reshape(-1, boundary.dim) * cell_sides[best]
    centered_sites = sites + (lengths - sites.max(0)) / 2
    return Lattice(centered_sites, float(strains[best]))


def _list_candidate_counts(
    cell: UnitCell, n: int, lengths: Float[np.ndarray, " d"]
) -> Int[np.ndarray, "candidates d"]:
    """Return the cells per axis within 2 of those that would give `n` sites without strain."""
    dim = len(lengths)
    ideal_counts = lengths / cell.sides
    for _ in range(dim):  # an axis thinner than a cell still holds one, so rescale the others again
        scale = (n / len(cell.basis) / ideal_counts.prod()) ** (1 / dim)
        ideal_counts = np.maximum(ideal_counts * scale, 1)
    ranges = [range(max(1, round(count) - 2), round(count) + 3) for count in ideal_counts]
    return np.array(list(itertools.product(*ranges)))
