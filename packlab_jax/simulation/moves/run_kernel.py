"""Any kernel, in the form that the compiled sampler runs: a carry, and counts by name."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32, PRNGKeyArray

from packlab_jax.chains.run import Fusable
from packlab_jax.kernels.base import KeyStack, LocalMove, Move
from packlab_jax.kernels.compose import Composed
from packlab_jax.kernels.event_chain import EventChain
from packlab_jax.kernels.swap import swap
from packlab_jax.kernels.volume import volume_move
from packlab_jax.simulation.moves import exact_sums
from packlab_jax.simulation.moves.registry import METHODS, find_move_name
from packlab_jax.simulation.moves.user_kernel import UserKernel
from packlab_jax.states.state import State

# Keys are "<move name>/<count name>", or `JUMPS_PREFIX` and the name of a user kernel.
MoveCounts = dict[str, Int32[Array, "..."]]
JUMPS_PREFIX = "jumps:"


class ChainCarry(NamedTuple):
    """What passes from sweep to sweep. The sums are here so that chunking cannot change them."""

    state: State
    collision_sums: Any  # `EventInfo.sums` since the last measurement; empty without event chains
    user_sums: dict[str, Any]  # `exact_sums` of the user kernels' info, by "<name>/<path>"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RunKernel:
    """A kernel `(key, ChainCarry) -> (ChainCarry, MoveCounts)` around `kernel`."""

    kernel: Any  # a registered move, a `UserKernel`, or a `Composed` of these

    @classmethod
    def from_shorthand(
        cls,
        method: str,
        steps: Float[np.ndarray, "*species"],
        engine: str,
        swaps: bool,
        pressure: float | None,
    ) -> Self:
        """Build the kernel that these arguments of `sample` stand for."""
        moves: list[Move] = [METHODS[method].from_steps(steps, engine)]
        if swaps:
            moves.append(swap())
        if pressure is not None:
            moves.append(volume_move(pressure))
        # `Composed` derives a key for each move, whereas a single move takes the sweep's key.
        return cls(Composed(tuple(moves)) if len(moves) > 1 else moves[0])

    @property
    def moves(self) -> dict[str, Any]:
        """The moves in order of application, by name. A repeated name gets a suffix, as "_2"."""
        moves: dict[str, Any] = {}
        for move, _ in _pair_moves_with_info(self.kernel, None):
            name = base_name = find_move_name(move) or move.name
            repeat_count = 1
            while name in moves:
                repeat_count += 1
                name = f"{base_name}_{repeat_count}"
            moves[name] = move
        return moves

    @property
    def method(self) -> str | None:
        """The name of the first local move, whose step and rate a `Run` reports."""
        return next(iter(self.select_moves(LocalMove)), None)

    def select_moves(self, move_type: type) -> dict[str, Any]:
        """Return those `moves` that are instances of `move_type`."""
        return {name: move for name, move in self.moves.items() if isinstance(move, move_type)}

    def get_steps(self) -> Float[np.ndarray, "*species"]:
        """Return the step of the first local move, or NaN if there is none."""
        steps = np.nan if self.method is None else self.moves[self.method].steps
        return np.asarray(steps, np.float32)

    def with_steps(self, steps: Float[np.ndarray, "*species"]) -> Self:
        """Return this kernel with new `steps` for its local move, of which it must have one."""

        def replace_steps(move: Any) -> Any:
            if not isinstance(move, LocalMove):
                return move
            return dataclasses.replace(move, steps=np.asarray(steps, np.float32))  # type: ignore[type-var]

        return type(self)(map_moves(replace_steps, self.kernel))

    def specialize_for_states(self, states: State) -> Self:
        """Check and specialize each built-in move. No move of a run may change the radii."""

        def specialize_move(move: Any) -> Any:
            return move.specialize_for_states(states) if isinstance(move, Move) else move

        return type(self)(map_moves(specialize_move, self.kernel))

    def get_carry_type(self, state_type: State) -> ChainCarry:
        """Return the shapes and dtypes of the carry of one chain."""
        sum_count = 2 + state_type.boundary.dim if self.select_moves(EventChain) else 0
        collision_sums = jax.ShapeDtypeStruct((sum_count,), state_type.lengths.dtype)
        user_sums = {
            f"{name}/{path}": exact_sums.get_sum_type(leaf_type)
            for name, move in self.select_moves(UserKernel).items()
            for path, leaf_type in move.info_types.items()
        }
        return ChainCarry(state_type, collision_sums, user_sums)

    def __call__(self, key: PRNGKeyArray, carry: ChainCarry) -> tuple[ChainCarry, MoveCounts]:
        state, info = self.kernel(key, carry.state)
        return self._collect_info(carry._replace(state=state), info, 1)

    def can_fuse_sweeps(self, carry: ChainCarry) -> bool:
        """Implement `Fusable`."""
        return isinstance(self.kernel, Fusable) and self.kernel.can_fuse_sweeps(carry.state)

    def run_fused_sweeps(
        self, keys: KeyStack, sweep_count: Array, carry: ChainCarry
    ) -> tuple[ChainCarry, MoveCounts]:
        """Implement `Fusable`."""
        state, info = self.kernel.run_fused_sweeps(keys, sweep_count, carry.state)
        return self._collect_info(carry._replace(state=state), info, sweep_count)

    def count_events(self, counts: MoveCounts) -> Int32[Array, ""]:
        """Return the accepted moves or collisions of the first local move; 0 if there is none."""
        if self.method is None:
            return jnp.int32(0)
        event_key, _ = METHODS[self.method].rate_keys
        return counts[f"{self.method}/{event_key}"].sum(dtype=jnp.int32)

    def _collect_info(
        self, carry: ChainCarry, info: Any, sweep_count: Array | int
    ) -> tuple[ChainCarry, MoveCounts]:
        """Split the `info` of `sweep_count` sweeps into additions to the carry, and counts."""
        particle_count = sweep_count * len(carry.state.radii)
        collision_sums = carry.collision_sums
        user_sums = dict(carry.user_sums)
        counts: MoveCounts = {}
        pairs = _pair_moves_with_info(self.kernel, info)
        for name, (move, move_info) in zip(self.moves, pairs, strict=True):
            if isinstance(move, UserKernel):
                counts[JUMPS_PREFIX + name] = move_info.jump_count
                for path, term in move_info.leaves.items():
                    key = f"{name}/{path}"
                    user_sums[key] = exact_sums.add_term(user_sums[key], term)
                continue
            for count_name, count in move.extract_counts(move_info, particle_count).items():
                counts[f"{name}/{count_name}"] = count
            if isinstance(move, EventChain):
                collision_sums = collision_sums + move_info.sums
        return ChainCarry(carry.state, collision_sums, user_sums), counts


def map_moves(function: Any, kernel: Any) -> Any:
    """Apply `function` to each move in `kernel`, keeping the nesting of compositions."""
    if isinstance(kernel, Composed):
        return Composed(tuple(map_moves(function, part) for part in kernel.kernels))
    return function(kernel)


def _pair_moves_with_info(kernel: Any, info: Any) -> list[tuple[Any, Any]]:
    """Flatten nested compositions into (move, its info) pairs. `info` may be None."""
    if not isinstance(kernel, Composed):
        return [(kernel, info)]
    infos = [None] * len(kernel.kernels) if info is None else info
    return [
        pair
        for part, part_info in zip(kernel.kernels, infos, strict=True)
        for pair in _pair_moves_with_info(part, part_info)
    ]
