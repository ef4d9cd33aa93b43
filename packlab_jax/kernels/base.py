"""The base classes of the built-in kernels, and their checks of a step size."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int32, PRNGKeyArray, Shaped

from packlab_jax.states.state import State

KeyStack = Shaped[Array, "keys ..."]  # typed random keys, or legacy ones with an axis of words

# In shortest sides. Beyond it, the 2²⁰ magnitudes of a proposal would cover the box too coarsely.
MAX_RELATIVE_STEP = 1024

# True while `pebbles.metropolis` traces a proposal. It is part of the cache key of `jit`, so a
# cached trace cannot bypass the check in `Move.__call__`.
require_detailed_balance = jax.make_user_context(False)


class Info(NamedTuple):
    """The counts of moves in a sweep: totals or, for several step sizes, one for each species.

    Attributes:
        accepted: The number of accepted moves.
        attempted: The number of trial moves.
    """

    accepted: Int32[Array, "*shape"]
    attempted: Int32[Array, "*shape"]


class Move(abc.ABC):
    """A built-in kernel: a function `(key, state) -> (state, info)` of one chain.

    Subclasses are frozen dataclasses and pytrees, so that new settings need no compilation.
    `sample` needs only this interface, and a line in `simulation/moves/registry.py`.
    """

    # Whether particles change sites while the displacements stay with the sites.
    exchanges_particles: ClassVar[bool] = False

    def __call__(self, key: PRNGKeyArray, state: State) -> tuple[State, Any]:
        """Check the arguments, and run one sweep."""
        if require_detailed_balance.value:
            raise ValueError(
                f"propose calls the kernel {type(self).__name__}, but a sweep obeys only global"
                " balance, so it is not a symmetric proposal and the result would be biased. Move"
                " particles with state.with_positions instead."
            )
        if state.valid.ndim:
            raise ValueError(
                f"A kernel moves one chain, but the state is a stack of shape {state.valid.shape};"
                " use run_chains or jax.vmap."
            )
        self.check_states(state)
        return self.run_sweep(key, state)

    @abc.abstractmethod
    def run_sweep(self, key: PRNGKeyArray, state: State) -> tuple[State, Any]:
        """Return the state of one chain after a sweep, and the info of that sweep."""

    def check_states(self, states: State) -> None:  # noqa: B027
        """Raise if the settings do not suit a state or a stack. Traced values are not checked."""

    def specialize_for_states(self, states: State) -> Self:
        """Check `states`, and return a kernel for them alone: it must not be given other radii."""
        self.check_states(states)
        return self

    def compute_max_interval(self, n: int) -> int:
        """The maximum number of sweeps of `n` particles whose info can be summed in 32 bits."""
        return (2**31 - 1) // n

    def extract_counts(self, info: Any, particle_count: Any) -> dict[str, Array]:
        """The int32 counts in `info` that a run sums. Checkpoints store them under these keys.

        `particle_count` is N times the number of sweeps that `info` covers.
        """
        return {"accepted": info.accepted, "attempted": info.attempted}

    def get_pressure(self) -> float | None:
        """The βP [length⁻ᵈ] at which this move changes the volume; None if it keeps the box."""
        return None


class LocalMove(abc.ABC):
    """A mixin for a `Move` that displaces particles by a tunable step: a `method` of `sample`."""

    steps: Any  # a dataclass field: one length, or one per species
    supports_species_steps: ClassVar[bool]
    # The keys in `extract_counts` of the numerator and denominator of the rate that is tuned.
    rate_keys: ClassVar[tuple[str, str]]

    @staticmethod
    @abc.abstractmethod
    def from_steps(steps: Float[np.ndarray, "*species"], engine: str) -> Move:
        """The move with these validated `steps`."""

    @staticmethod
    @abc.abstractmethod
    def tune_steps(
        steps: Float[np.ndarray, "*species"], event_count: Any, trial_count: Any, max_step: float
    ) -> Any:
        """Better steps, from the totals of `rate_keys` that `steps` gave."""


def round_steps(steps: Any) -> Any:
    """Round to 8 significant bits, which hides how a platform rounds logarithms."""
    mantissa, exponent = np.frexp(steps)
    return np.ldexp(np.round(mantissa * 256) / 256, exponent)


def check_step_sizes(steps: Float[np.ndarray, "*species"], states: State) -> None:
    """Raise if a step exceeds `MAX_RELATIVE_STEP` times the shortest side of any box."""
    min_length = np.min(np.asarray(states.lengths))
    if steps.max() > MAX_RELATIVE_STEP * min_length:
        raise ValueError(
            f"step_size {steps.max():g} is over {MAX_RELATIVE_STEP} times the shortest side,"
            f" {min_length:g}; check its unit. A step of half a side already covers the box."
        )


def are_steps_valid(steps: Float32[Array, "*species"], state: State) -> Bool[Array, ""]:
    """Whether traced `steps` are positive and would pass `check_step_sizes`."""
    max_step = MAX_RELATIVE_STEP * state.lengths.min().astype(jnp.float32)
    return ((steps > 0) & (steps <= max_step)).all()
