"""The characteristic lengths and densities of a stack of chains, computed on the host."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from packlab_jax.core.geometry import compute_ball_volume
from packlab_jax.states.state import State


class Scales(NamedTuple):
    """Means over the chains, which set the sizes of steps and of relaxation times."""

    diameter: float
    packing_fraction: float
    longest_wavelength: float
    n: int
    dim: int

    @classmethod
    def from_states(cls, states: State) -> Self:
        periods = states.boundary.compute_periods(np.asarray(states.lengths, float))
        dim, n = states.grid.shape[1:]
        diameter = 2 * np.mean(np.asarray(states.radii), dtype=float)
        fraction = min(float(compute_fractions(states).mean()), 0.999)  # rods can fill their box
        return cls(float(diameter), fraction, float(periods.max(-1).mean()), n, dim)


def has_unlike_particles(
    radii: Float[np.ndarray, "*stack n"], species: Int[np.ndarray, "*stack n"]
) -> bool:
    """Whether any configuration has two distinct radii or species."""
    return bool(np.ptp(radii, -1).any() or np.ptp(species, -1).any())


def compute_fractions(states: State) -> Float[np.ndarray, " chains"]:
    """`states.packing_fraction` in float64."""
    radii = np.asarray(states.radii, float)
    lengths = np.asarray(states.lengths, float)
    dim = lengths.shape[-1]
    return compute_ball_volume(dim) * (radii**dim).sum(-1) / states.boundary.compute_volume(lengths)
