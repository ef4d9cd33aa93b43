"""The built-in moves that `sample` knows. A new one needs one line here."""

from typing import Any

from packlab_jax.kernels.base import LocalMove, Move
from packlab_jax.kernels.event_chain import EventChain
from packlab_jax.kernels.metropolis import Metropolis
from packlab_jax.kernels.swap import Swap
from packlab_jax.kernels.volume import VolumeMove

# These names are stored in checkpoints and shown in `Run.kernel_info`, so they must not change.
MOVE_TYPES: dict[str, type[Move]] = {
    "metropolis": Metropolis,
    "event_chain": EventChain,
    "swap": Swap,
    "volume_move": VolumeMove,
}

# The choices for the argument `method` of `sample`.
METHODS: dict[str, type[LocalMove]] = {
    name: move_type for name, move_type in MOVE_TYPES.items() if issubclass(move_type, LocalMove)
}


def find_move_name(kernel: Any) -> str | None:
    """Return the registered name of `kernel`, or None if it is not a built-in move."""
    return next((name for name, move_type in MOVE_TYPES.items() if type(kernel) is move_type), None)
