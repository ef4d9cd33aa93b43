"""Diagnostics for a run with a user-defined kernel, whose dynamics are unknown."""

import numpy as np

from packlab_jax.packing import Packing, is_single_system
from packlab_jax.simulation.diagnostics.scales import compute_fractions
from packlab_jax.simulation.run_config import RunConfig, RunProgress

# By dimension, where equal particles begin to freeze. A less dense fluid is assumed not to arrest.
_FREEZING_FRACTIONS = {2: 0.7, 3: 0.494}


def check_user_kernel(
    config: RunConfig, progress: RunProgress, final: Packing, can_be_glass: bool
) -> str | None:
    """Return a verdict if a kernel could have invalidated the other tests, and otherwise None."""
    buffer = progress.production
    assert buffer is not None
    if config.kernel is None:
        return None
    states = progress.states
    # Swaps only permute the coordinates, so compare them as sets.
    is_unchanged = np.sort(states.grid, axis=-1) == np.sort(config.start_grid, axis=-1)
    is_static = (np.asarray(states.grid) == config.start_grid).all(0)  # by axis and particle
    if config.options.method is None and (is_static.any() or is_unchanged.all((0, 2)).any()):
        return (
            "frozen: kernel never changed some coordinates, so it is not ergodic; compose it with"
            " metropolis"
        )
    if not buffer.has_user_kernel:
        return None
    if config.has_variable_volume(states) and not is_single_system(final, True):
        return "chains differ: kernel changed the shape of the box, whose relaxation is not tested"
    max_fraction = _FREEZING_FRACTIONS.get(config.scales.dim, 1.0)
    fraction = compute_fractions(states).max().round(4)  # so that float32 errors do not decide
    if buffer.has_jumps and can_be_glass and fraction > max_fraction:
        return (
            "caged: kernel moves particles by over half a diameter at once, so above a packing"
            f" fraction of {max_fraction} displacements cannot show that the structure relaxed;"
            " compare runs from different starts"
        )
    return None
