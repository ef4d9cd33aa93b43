"""The mean squared displacement of the particles."""

import dataclasses

from jaxtyping import Array, Float

from packlab_jax.observables.base import Observable
from packlab_jax.states.state import State


def mean_squared_displacement() -> Observable:
    """The mean over particles of the squared unwrapped displacement.

    It measures mobility per sweep, not physical diffusion, and grows with time, so it has
    no equilibrium mean.

    Returns:
        A scalar observable [length²]. In a run, displacements count from the end of the burn-in.

    Example:
        >>> state = pj.make_state([[1.0, 1.0], [2.5, 1.0]], 0.5, [4, 4])
        >>> float(pj.observables.mean_squared_displacement()(state))
        0.0
    """
    return _MeanSquaredDisplacement()


@dataclasses.dataclass(frozen=True)
class _MeanSquaredDisplacement(Observable):
    def get_length_power(self, dim: int) -> int:
        return 2

    def compute_values(self, state: State) -> Float[Array, " 1"]:
        return (state.displacements.T**2).sum(0).mean()[None]
