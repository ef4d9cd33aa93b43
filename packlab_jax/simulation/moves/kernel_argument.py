"""The argument `kernel` of `sample`, as a run holds it and compares it with a stored one.

It is any composition of built-in moves and of the caller's functions, which `user_kernel.py` wraps.
"""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from packlab_jax.kernels.compose import Composed
from packlab_jax.simulation.fingerprints import Fingerprint
from packlab_jax.simulation.moves.registry import find_move_name
from packlab_jax.simulation.moves.run_kernel import RunKernel, map_moves
from packlab_jax.simulation.moves.user_kernel import UserKernel, bind_user_kernel
from packlab_jax.states.state import State

# Of the statistics in a fingerprint. It allows for float32 positions on another kind of device.
_RELATIVE_TOLERANCE = 0.01


class KernelArgument(NamedTuple):
    """A checkpoint holds the `description` and the `fingerprints`, but not the `run_kernel`."""

    run_kernel: RunKernel | None  # None for a restored run, until the caller passes it again
    description: Any  # JSON: the moves, their nesting, and the settings of built-in ones
    fingerprints: list[Fingerprint]  # of each user kernel, in order

    @classmethod
    def from_argument(cls, kernel: Any, state: State) -> Self:
        """Check `kernel` on one chain's `state`. Call it within `Hardware.configure_tracing`."""
        if not callable(kernel):
            raise TypeError(
                f"kernel is {kernel!r:.60}; it must be a function (key, state) -> (state, info)."
            )
        fingerprints = []

        def bind_move(move: Any) -> Any:
            if find_move_name(move):
                return jax.tree.map(np.asarray, move)  # off the device that holds its settings
            user_kernel, fingerprint = bind_user_kernel(move, state)
            fingerprints.append(fingerprint)
            return user_kernel

        bound_kernel = map_moves(bind_move, kernel)
        return cls(RunKernel(bound_kernel), _describe_kernel(bound_kernel), fingerprints)

    def is_same_as(self, stored: "KernelArgument") -> bool:
        """Return whether this is the kernel of the run that `stored` came from."""
        return self.description == stored.description and all(
            current.is_same_as(previous, _RELATIVE_TOLERANCE * abs(previous.values))
            for current, previous in zip(self.fingerprints, stored.fingerprints, strict=True)
        )


def _describe_kernel(kernel: Any) -> Any:
    """Return JSON values for `kernel`. They omit the engine, which changes only the speed."""
    if isinstance(kernel, Composed):
        return [_describe_kernel(part) for part in kernel.kernels]
    if isinstance(kernel, UserKernel):
        info = {
            path: [list(leaf.shape), leaf.dtype.name] for path, leaf in kernel.info_types.items()
        }
        return {"function": kernel.name, "info": info}
    settings = [leaf.tolist() for leaf in jax.tree.leaves(kernel)]
    return {"move": find_move_name(kernel), "settings": settings}
