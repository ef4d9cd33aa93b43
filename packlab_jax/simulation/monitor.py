"""The values that every run measures for its diagnostics, besides the caller's observables."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from packlab_jax.analysis.bound_observable import BoundObservable
from packlab_jax.analysis.observable_binding import bind_observables
from packlab_jax.core.fixed_point import compute_drift
from packlab_jax.observables.base import Observable
from packlab_jax.packing import Packing
from packlab_jax.states.state import State

# Indices on the last axis of the monitor's values.
MSD = 0
RELATIVE_MSD = 1
PACKING_FRACTION = 2


@dataclasses.dataclass(frozen=True)
class Monitor(Observable):
    """The mean squared displacement, that about the center of mass, and the packing fraction."""

    def compute_values(self, state: State) -> Float[Array, " 3"]:
        displacements = state.displacements
        msd = (displacements.T**2).sum(0).mean()
        relative_displacements = displacements - compute_drift(displacements, state.boundary)
        relative_msd = (relative_displacements.T**2).sum(0).mean()
        return jnp.stack([msd, relative_msd, state.packing_fraction])


def bind_monitor(packings: Packing) -> BoundObservable:
    """Return the observable that comes first in `SampleBuffer.values`."""
    return bind_observables({"monitor": Monitor()}, packings)["monitor"]
