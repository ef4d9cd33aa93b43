"""Combine several kernels into one that runs them in order."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
from jaxtyping import PRNGKeyArray

from packlab_jax.kernels.base import Move
from packlab_jax.states.state import State
from packlab_jax.xla.tracing import wrap_as_pytree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Composed(Move):
    """The kernel that `compose` returns."""

    kernels: tuple[Any, ...]

    def run_sweep(self, key: PRNGKeyArray, state: State) -> tuple[State, tuple[Any, ...]]:
        infos = []
        for index, kernel in enumerate(self.kernels):
            state, info = kernel(jax.random.fold_in(key, index), state)
            infos.append(info)
        return state, tuple(infos)

    def check_states(self, states: State) -> None:
        for kernel in self.kernels:
            if isinstance(kernel, Move):
                kernel.check_states(states)

    def specialize_for_states(self, states: State) -> Self:
        if not all(isinstance(kernel, Move) for kernel in self.kernels):
            return super().specialize_for_states(states)  # a user's kernel may change the radii
        kernels = tuple(kernel.specialize_for_states(states) for kernel in self.kernels)
        return dataclasses.replace(self, kernels=kernels)

    def compute_max_interval(self, n: int) -> int:
        moves = [kernel for kernel in self.kernels if isinstance(kernel, Move)]
        limits = [move.compute_max_interval(n) for move in moves]
        return min(limits, default=super().compute_max_interval(n))


def compose(*kernels: Callable[[PRNGKeyArray, State], tuple[State, Any]]) -> Composed:
    """Make a kernel that runs one sweep of each of `kernels`, in order.

    Kernel k gets the key `fold_in(key, k)`. If each kernel leaves a distribution invariant, so
    does their composition.

    Args:
        *kernels: Functions `(key, state) -> (state, info)`, built-in or your own. A kernel may
            appear more than once.

    Returns:
        A kernel whose info is the tuple of their infos.

    Raises:
        TypeError: If there is no argument, or one is not callable.

    Example:
        >>> state = pj.make_state([[1.0], [3.0]], 0.5, [6.0])
        >>> kernel = pj.compose(pj.metropolis(0.1), pj.metropolis(0.2))
        >>> state, infos = kernel(jax.random.key(0), state)
        >>> [int(info.accepted) for info in infos]
        [2, 2]
    """
    if not kernels or not all(map(callable, kernels)):
        raise TypeError(
            f"compose was given {kernels!r:.60}; pass one or more kernels as separate arguments,"
            " as in compose(metropolis(0.1), swap())."
        )
    return Composed(tuple(map(wrap_as_pytree, kernels)))
