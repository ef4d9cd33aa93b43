"""The equilibrium variance of long waves of density and of composition, for any radii."""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

_DIFFERENCE_STEP = 1e-4
_RANK_TOLERANCE = 1e-4  # relative to the largest singular value


class SizeModes(NamedTuple):
    """Fields Σ wᵢ exp(ik·rᵢ) / √N that fluctuate independently as k → 0.

    The weights are orthonormal, so each variance is 1 in an ideal gas. The first field has the
    smallest variance, and is the one that changes the pressure; for equal radii it has S(0).
    """

    weights: Float[np.ndarray, "fields n"]
    variances: Float[np.ndarray, " fields"]


def compute_size_modes(radii: Float[np.ndarray, " n"], fraction: float, dim: int) -> SizeModes:
    """Diagonalize the free energy of a bulk fluid at the packing fraction `fraction`.

    The excess free energy depends only on the d + 1 moments ρ⟨σᵏ⟩ of the diameters σ. So only the
    fields whose weights are combinations of those powers of σ differ from an ideal gas.
    """
    diameters = np.asarray(radii, float) / np.mean(radii, dtype=float)
    powers = diameters ** np.arange(dim + 1)[:, None]
    _, singular_values, basis = np.linalg.svd(powers / powers.mean(1)[:, None], full_matrices=False)
    basis = basis[singular_values > _RANK_TOLERANCE * singular_values[0]] * np.sqrt(len(radii))

    # The Hessian of the excess free energy per particle in that basis, by central differences.
    scale = fraction / powers[-1].sum()
    moments = scale * powers.sum(1)
    moment_steps = _DIFFERENCE_STEP * scale * basis @ powers.T
    hessian = np.zeros((len(basis), len(basis)))
    for row_sign, column_sign in itertools.product((1, -1), repeat=2):
        steps = row_sign * moment_steps[:, None] + column_sign * moment_steps
        shifted_moments = np.moveaxis(moments + (1 - fraction) * steps, -1, 0)
        energies = _compute_excess_free_energy(shifted_moments) / moments[0]
        hessian += row_sign * column_sign * energies
    hessian /= (2 * (1 - fraction) * _DIFFERENCE_STEP) ** 2

    stiffnesses, eigenvectors = np.linalg.eigh(np.eye(len(basis)) + hessian)
    weights = eigenvectors.T[::-1] @ basis
    # The sign of an eigenvector is arbitrary, but a seeded start must not depend on it.
    weights *= np.where(weights[:, diameters.argmax()] < 0, -1, 1)[:, None]
    return SizeModes(weights, variances=1 / stiffnesses[::-1])


def _compute_excess_free_energy(
    moments: Float[np.ndarray, "powers *stack"],
) -> Float[np.ndarray, "*stack"]:
    """Return v βF_ex / V, where `moments[k]` is v ρ⟨σᵏ⟩ and a ball of unit diameter has volume v.

    It is exact for rods, Henderson's for disks, and Boublík and Mansoori's for spheres.
    """
    dim = len(moments) - 1
    eta = moments[-1]
    log_porosity = np.log1p(-eta)
    x = eta / (1 - eta)
    energy = -moments[0] * log_porosity
    if dim == 2:
        energy += moments[1] ** 2 / eta * (9 * x + log_porosity) / 8
    if dim == 3:
        energy += 3 * moments[1] * moments[2] / (1 - eta)
        energy += moments[2] ** 3 / eta**2 * (log_porosity + x / (1 - eta))
    return energy
