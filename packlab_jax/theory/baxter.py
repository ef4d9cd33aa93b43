"""Baxter's factorization of the Percus–Yevick equation for a mixture of hard spheres.

Baxter's matrix is Q = I - √ρ u vᵀ √ρ, where u and v have two columns. Woodbury's identity
therefore inverts it in closed form, in a time proportional to the number of species.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float

from packlab_jax.theory.array_arguments import AnyArray
from packlab_jax.theory.mixtures import Mixture

Factor = Complex[AnyArray, "k species 2"]


class BaxterFactors(NamedTuple):
    """The low-rank factors of Q and of its inverse, at each wavenumber.

    Attributes:
        mixture: The mixture that they describe.
        u: The left factor of Q.
        v: The right factor of both.
        w: u (I - vᵀρu)⁻¹, the left factor of Q⁻¹ = I + √ρ w vᵀ √ρ.
    """

    mixture: Mixture
    u: Factor
    v: Factor
    w: Factor

    @classmethod
    def from_mixture(cls, mixture: Mixture, k: Float[AnyArray, " k"]) -> "BaxterFactors":
        """Evaluate the factors at wavenumbers `k`, in units of 1 / `mixture.max_diameter`."""
        xp = k.__array_namespace__()
        radii = mixture.diameters[None] / 2
        x = k[:, None] * radii
        j0 = xp.sinc(x / np.pi)
        j1_over_x = _compute_j1_over_x(x)
        phase = 2 * np.pi * xp.exp(1j * _to_complex(x)) / _to_complex(1 - mixture.packing_fraction)
        u_columns = [1 + 6 * mixture.surface_density * radii, radii]
        u = phase[..., None] * _to_complex(xp.stack(u_columns, -1))
        v_columns = [
            _to_complex(radii * j1_over_x),
            _to_complex(j0) - 1j * _to_complex(x * j1_over_x),
        ]
        v = _to_complex(-2 * radii[..., None] ** 2) * xp.stack(v_columns, -1)
        inner = xp.einsum("kim,kin->kmn", v * _compute_densities(mixture)[None, :, None], u)
        w = u @ xp.linalg.inv(xp.eye(2, dtype=inner.dtype)[None] - inner)
        return cls(mixture, u, v, w)

    def compute_structure_factor(self) -> Float[AnyArray, " k"]:
        """Return S(k) of all centers, |Q⁻ᴴ √x|², without forming a matrix of species pairs."""
        xp = self.v.__array_namespace__()
        weighted_sum = xp.einsum("i,kim->km", _compute_densities(self.mixture), self.w)
        amplitudes = 1 + xp.einsum("km,kjm->kj", weighted_sum, self.v)
        return (amplitudes.real**2 + amplitudes.imag**2) @ self.mixture.number_fractions

    def compute_total_correlation(self) -> Float[AnyArray, "species species k"]:
        """Return ĥᵢⱼ(k), from the inverse of Q."""
        return self._combine_factors(self.w, self.v, sign=1)

    def compute_direct_correlation(self) -> Float[AnyArray, "species species k"]:
        """Return ĉᵢⱼ(k), from the transpose of Q."""
        return self._combine_factors(self.v, self.u, sign=-1)

    def _combine_factors(
        self, a: Factor, b: Factor, sign: int
    ) -> Float[AnyArray, "species species k"]:
        """Return M + Mᴴ + `sign` M ρ Mᴴ for M = a bᵀ."""
        xp = a.__array_namespace__()
        gram = (b * _compute_densities(self.mixture)[None, :, None]).mT @ b.conj()
        half = (a @ (b + sign / 2 * a.conj() @ gram.mT).mT).real
        return xp.moveaxis(half + half.mT, 0, -1)


def _compute_densities(mixture: Mixture) -> Complex[AnyArray, " species"]:
    return _to_complex(mixture.number_density * mixture.number_fractions)


def _compute_j1_over_x(x: AnyArray) -> AnyArray:
    """Return (sin x - x cos x) / x³, by its Taylor series for x < 1, where the terms cancel."""
    xp = x.__array_namespace__()
    # Each branch gets a harmless argument where it is unused, which keeps gradients finite.
    small_x_squared = xp.where(x < 1, x, 0) ** 2
    large_x = xp.where(x < 1, 1, x)
    series = 1.0
    for term in range(8, 0, -1):
        series = 1 - series * small_x_squared / (2 * term * (2 * term + 3))
    return xp.where(x < 1, series / 3, (xp.sin(large_x) - large_x * xp.cos(large_x)) / large_x**3)


def _to_complex(real: AnyArray) -> AnyArray:
    """Cast explicitly, because JAX's strict dtype promotion does not mix real and complex."""
    return real.astype(complex)
