"""Selecting the configurations of a run that a default analysis measures."""

from packlab_jax.packing import Packing
from packlab_jax.simulation.run import Run
from packlab_jax.stats.convergence import MIN_CHAINS
from packlab_jax.xla.arithmetic import ceil_divide

_MAX_PAIRS = 5e9  # in all selected configurations; the cost of S(k) is proportional


def select_frames(source: Run | Packing) -> Packing:
    """Return a packing as it is, or a run's frames, or else its final configurations.

    A large run is thinned to as many as are quick to measure, always including the last frame.
    """
    if isinstance(source, Packing):
        return source
    if not isinstance(source, Run):
        raise TypeError(f"source is {source!r:.60}; give a Run or a Packing.")
    stack = source.final[:, None] if source.frames is None else source.frames
    chain_count, frame_count, particle_count, _ = stack.positions.shape
    max_count = max(int(_MAX_PAIRS / particle_count**2), MIN_CHAINS)
    if chain_count * frame_count <= max_count:
        return stack
    stride = ceil_divide(frame_count, max(max_count // chain_count, 1))
    return stack[:max_count, (frame_count - 1) % stride :: stride]
