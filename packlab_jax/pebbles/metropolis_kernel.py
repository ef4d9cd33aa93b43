"""The Metropolis kernel for an arbitrary weight and an arbitrary symmetric proposal."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Float32, Int32, Key, PRNGKeyArray, PyTree, UInt32

from packlab_jax.core.arguments import check_count, raise_if_invalid
from packlab_jax.kernels.base import require_detailed_balance
from packlab_jax.states.state import State
from packlab_jax.xla.arithmetic import ceil_divide
from packlab_jax.xla.random import draw_random_words, wrap_key_data
from packlab_jax.xla.tracing import is_traced

MAX_MOVES = 2**20  # per kernel call, which holds its whole path in memory


class MoveInfo(NamedTuple):
    """The totals of one kernel call.

    Attributes:
        accepted: The number of accepted moves.
        attempted: The number of moves.
        tally: A sum over the states after each move, rejected moves included, or None.
    """

    accepted: Int32[Array, ""]
    attempted: Int32[Array, ""]
    tally: PyTree = None


class MoveRandomness(NamedTuple):
    """The random numbers of all moves of one call, with one entry per move on the leading axis."""

    proposal_noise: PyTree
    acceptance_bits: UInt32[Array, " moves"] | None  # not needed if the weights are boolean


class _WeightedState(NamedTuple):
    state: PyTree
    log_weight: Float[Array, ""] | None  # None if the weights are boolean


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MetropolisKernel:
    """The kernel that `metropolis` returns.

    The functions are pytrees, so the arrays that they hold can change without a recompilation.

    Attributes:
        log_weight: `state -> ln w`, or `state -> is_allowed` for equal weights.
        draw_randomness: `(key, moves) -> MoveRandomness`. Drawing for all moves at once leaves
            little work in the serial loop.
        propose_state: `(noise, state) -> state`, given one move's `proposal_noise`.
        tally_path: `path -> tally`, given the stack of states after each move, or None.
        moves: The number of moves per call.
    """

    log_weight: Partial
    draw_randomness: Partial
    propose_state: Partial
    tally_path: Partial | None
    moves: int = dataclasses.field(metadata={"static": True})

    def __post_init__(self) -> None:
        check_move_count(self.moves)

    def __call__(self, key: PRNGKeyArray, state: PyTree) -> tuple[PyTree, MoveInfo]:
        state = jax.tree.map(jnp.asarray, state)
        if not is_traced(state):
            _check_start_weights(self._compute_log_weight(state))
        start_weight = self._compute_log_weight(state)
        has_boolean_weights = start_weight.dtype == bool
        randomness = self.draw_randomness(key, self.moves)
        thresholds = None
        if not has_boolean_weights:
            thresholds = _to_log_uniform(randomness.acceptance_bits).astype(start_weight.dtype)
        opaque_zero = lax.optimization_barrier(
            jnp.zeros_like(jax.random.key_data(key), jnp.int32, shape=())
        )

        def attempt_move(current: _WeightedState, inputs: Any) -> tuple[_WeightedState, Any]:
            noise, threshold = inputs
            with require_detailed_balance(True):
                proposal = self.propose_state(noise, current.state)
            _check_proposal_type(current.state, proposal)
            weight = self._compute_log_weight(proposal)
            if current.log_weight is None:
                is_accepted = weight
            else:
                is_accepted = (weight - current.log_weight >= threshold) & jnp.isfinite(weight)
            if isinstance(proposal, State):
                is_accepted &= proposal.valid
            selected = jax.tree.map(
                lambda new, old: _select_without_branch(is_accepted, new, old, opaque_zero),
                _WeightedState(proposal, None if has_boolean_weights else weight),
                current,
            )
            return selected, (is_accepted, None if self.tally_path is None else selected.state)

        start = _WeightedState(state, None if has_boolean_weights else start_weight)
        final, outputs = lax.scan(attempt_move, start, (randomness.proposal_noise, thresholds))
        decisions, path = outputs
        accepted = decisions.sum(dtype=jnp.int32)
        tally = None if self.tally_path is None else self.tally_path(path)
        return final.state, MoveInfo(accepted, jnp.full_like(accepted, self.moves), tally)

    def check_states(self, states: PyTree) -> None:
        """Raise if any start of an untraced stack is forbidden. `run_chains` calls this."""
        if not is_traced(states):
            _check_start_weights(jax.vmap(self._compute_log_weight)(states))

    def _compute_log_weight(self, state: PyTree) -> Float[Array, ""] | Bool[Array, ""]:
        weight = jnp.asarray(self.log_weight(state))
        if weight.ndim or weight.dtype.kind == "c":
            raise TypeError(
                f"log_weight returned {weight.dtype} of shape {weight.shape}; it must return one"
                " real number or one boolean per state."
            )
        return weight if weight.dtype in (bool, np.float32) else weight.astype(float)


def metropolis(
    log_weight: Callable[[PyTree], Any],
    propose: Callable[[PRNGKeyArray, PyTree], PyTree],
    moves: int = 1,
    tally: Callable[[PyTree], PyTree] | None = None,
) -> MetropolisKernel:
    """Make a Metropolis kernel for any state: a number, an array or a pytree.

    From x, the proposal y = `propose(key, x)` is accepted with probability min(1, w(y)/w(x));
    otherwise x counts again. If y is as likely to be proposed from x as x is from y, each move
    obeys detailed balance for w. A proposed `State` with an overlap is rejected.

    Args:
        log_weight: Returns ln w up to a constant; a non-finite value forbids the state. For equal
            weights it may instead return a boolean that says whether the state is allowed.
        propose: A symmetric proposal that preserves the state's structure, shapes and dtypes.
        moves: The number of moves per call, from 1 (the default) to 2²⁰.
        tally: A function of the state that is summed after every move. Booleans sum to a count,
            and other values to a float. By default there is none.

    Returns:
        A kernel `(key, state) -> (state, info)`. `info` has `accepted`, `attempted` and `tally`.

    Raises:
        TypeError: If a function is not callable, or `moves` is not an integer. The kernel raises
            it if `log_weight` or `propose` returns the wrong type.
        ValueError: If `moves` is out of range. The kernel raises it if an untraced start is
            forbidden, or if `propose` runs a built-in sweep, which is not symmetric.

    Example:
        >>> kernel = pj.pebbles.metropolis(
        ...     lambda x: -(x**2) / 2, lambda key, x: x + jax.random.normal(key), moves=10
        ... )
        >>> x, info = kernel(jax.random.key(0), 0.0)
        >>> int(info.attempted)
        10
    """
    _check_callable("log_weight", log_weight)
    _check_callable("propose", propose)
    tally_path = None
    if tally is not None:
        _check_callable("tally", tally)
        tally_path = Partial(_sum_along_path, Partial(tally))
    return MetropolisKernel(
        log_weight=Partial(log_weight),
        draw_randomness=Partial(_draw_move_keys),
        propose_state=Partial(propose),
        tally_path=tally_path,
        moves=moves,
    )


def check_move_count(moves: Any) -> int:
    """Validate the `moves` argument of a kernel, and return it as an `int`."""
    return check_count("moves", moves, minimum=1, maximum=MAX_MOVES)


def draw_random_bits(key: PRNGKeyArray, word_count: int) -> UInt32[Array, " words"]:
    """Draw `word_count` uniform 32-bit words, using both outputs of each Threefry block."""
    return jnp.concatenate(draw_random_words(key, ceil_divide(word_count, 2)))[:word_count]


def _draw_move_keys(key: PRNGKeyArray, moves: int) -> MoveRandomness:
    """Draw three words per move: two for the key of a user's proposal, and one for acceptance."""
    words = draw_random_bits(key, 3 * moves).reshape(3, moves)
    proposal_keys: Key[Array, " moves"] = wrap_key_data(words[:2].T)
    return MoveRandomness(proposal_keys, acceptance_bits=words[2])


def _to_log_uniform(bits: UInt32[Array, " moves"]) -> Float32[Array, " moves"]:
    """Convert random words to ln u, with u uniform on (0, 1]."""
    return jnp.log((bits.astype(jnp.float32) + 0.5) * 2.0**-32)


def _sum_along_path(tally: Callable[[PyTree], PyTree], path: PyTree) -> PyTree:
    def sum_values(values: Array) -> Array:
        if values.dtype == bool:
            return values.sum(0, dtype=jnp.int32)
        # Sums of integers or of half-precision floats would overflow silently.
        return values.astype(complex if values.dtype.kind == "c" else float).sum(0)

    return jax.tree.map(sum_values, jax.vmap(tally)(path))


def _select_without_branch(
    is_accepted: Bool[Array, ""], new: Array, old: Array, opaque_zero: Int32[Array, ""]
) -> Array:
    """Compute `where(is_accepted, new, old)` with a bit mask, for 32-bit values.

    If LLVM knew the value of `opaque_zero`, it would emit an unpredictable branch on a CPU.
    """
    if old.dtype.itemsize != 4:
        return jnp.where(is_accepted, new, old)
    mask = opaque_zero - is_accepted.astype(jnp.int32)
    new_bits = new.view(jnp.int32)
    old_bits = old.view(jnp.int32)
    return (old_bits ^ ((new_bits ^ old_bits) & mask)).view(old.dtype)


def _check_callable(name: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(f"{name} is {function!r:.60}; it must be a function.")


def _check_start_weights(log_weights: Array) -> None:
    """Raise if a weight forbids its start. Traced weights cannot be checked."""
    if is_traced(log_weights):
        return
    values = np.asarray(log_weights)
    is_allowed = values if values.dtype == bool else np.isfinite(values)
    raise_if_invalid("log_weight of the start", values, ~is_allowed, "finite or True")


def _check_proposal_type(state: PyTree, proposal: PyTree) -> None:
    """Raise unless `proposal` has the type of `state`. A cast could break its symmetry."""

    def describe_leaf(leaf: Any) -> str:
        return f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}"

    expected = jax.tree.map(describe_leaf, state)
    actual = jax.tree.map(describe_leaf, proposal)
    # The trees are flattened because `State` compares by identity.
    if jax.tree.flatten(expected) != jax.tree.flatten(actual):
        raise TypeError(f"propose returned {actual} for a state of {expected}; they must match.")
