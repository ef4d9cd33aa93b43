"""Drawing the long waves of a start from equilibrium, because local moves relax them slowly."""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Float, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.fixed_point import from_grid, to_grid
from packlab_jax.core.geometry import compute_ball_volume
from packlab_jax.initializers.wave_mesh import WaveMesh
from packlab_jax.theory.fluctuations import SizeModes, compute_size_modes

_MAX_WAVENUMBER = 0.8  # per diameter; below it, S(k) is within a few percent of S(0)
_MIN_BOX_LENGTH = 16  # mean spacings; the density waves of a shorter box relax within the burn-in
_MIN_MIXTURE_BOX_LENGTH = 8  # composition waves relax more slowly
_IDEAL_GAS_TOLERANCE = 0.03  # uniform positions already have a variance this close to 1
_MAX_DENSITY_VARIANCE = 0.6  # above it, RSA already has the S(0) of the fluid


def compute_max_wavenumber(radii: Float[np.ndarray, " n"], volume: float, dim: int) -> float:
    """Return the largest wavenumber at which `compute_size_modes` describes the fluid."""
    volume_weighted_diameter = 2 * np.average(radii, weights=(radii / radii.max()) ** dim)
    spacing = _compute_mean_spacing(len(radii), volume, dim)
    return float(_MAX_WAVENUMBER / max(volume_weighted_diameter, spacing))


def _compute_mean_spacing(n: int, volume: float, dim: int) -> float:
    return (volume / n) ** (1 / dim)


@dataclasses.dataclass(frozen=True)
class LongWaves:
    """A collective move that gives each long wave an amplitude drawn from equilibrium.

    Attributes:
        mesh: The waves to set.
        modes: The fields of density and composition whose variance differs from an ideal gas's.
        radii: The particle radii.
    """

    mesh: WaveMesh
    modes: SizeModes
    radii: Float[np.ndarray, " n"]

    @classmethod
    def from_system(
        cls, radii: Float[np.ndarray, " n"], lengths: Float[np.ndarray, " d"], boundary: Boundary
    ) -> Self | None:
        """Return the move for this system, or None if all its waves relax within a burn-in."""
        dim = boundary.dim
        volume = float(boundary.compute_volume(lengths))
        packing_fraction = compute_ball_volume(dim) * (radii**dim).sum() / volume
        modes = compute_size_modes(radii, packing_fraction, dim)
        is_nonideal = abs(modes.variances - 1) > _IDEAL_GAS_TOLERANCE
        min_length = _MIN_BOX_LENGTH if is_nonideal.sum() == 1 else _MIN_MIXTURE_BOX_LENGTH
        is_long = lengths.max() >= min_length * _compute_mean_spacing(len(radii), volume, dim)
        if not is_long or not 0 < modes.variances.min() < _MAX_DENSITY_VARIANCE:
            return None
        mesh = WaveMesh(lengths, boundary, compute_max_wavenumber(radii, volume, dim))
        if not mesh.mask.any():
            return None
        return cls(mesh, SizeModes(modes.weights[is_nonideal], modes.variances[is_nonideal]), radii)

    def move_to_targets(
        self, key: UInt32[np.ndarray, " 2"], grid: UInt32[np.ndarray, "d n"]
    ) -> UInt32[np.ndarray, "d n"]:
        """Take one Newton step toward the amplitudes that `key` draws. It may create overlaps."""
        lengths = self.mesh.lengths
        boundary = self.mesh.boundary
        positions = from_grid(grid, lengths, boundary)
        amplitudes = self.mesh.compute_amplitudes(positions, self.modes.weights)
        normals = np.random.default_rng(key).normal(size=amplitudes.shape)
        targets = normals * np.sqrt(self.modes.variances)[:, None]
        positions += self.mesh.compute_displacements(
            positions, self.modes.weights, targets - amplitudes
        )
        confined = positions.clip(self.radii[:, None], lengths - self.radii[:, None])
        return to_grid(np.where(boundary.periodic, positions, confined), lengths, boundary)
