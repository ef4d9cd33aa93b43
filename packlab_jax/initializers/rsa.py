"""Random sequential addition (RSA).

Each attempt draws a uniform position, and inserts a sphere there permanently unless it would
overlap. A round decides a batch of attempts, with the same result as deciding them in order.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32, PRNGKeyArray, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, Spheres, compute_wall_clearance
from packlab_jax.initializers.uniform_positions import draw_uniform_positions
from packlab_jax.kernels.engines.insertion import compute_insertions
from packlab_jax.xla.arithmetic import find_min_max
from packlab_jax.xla.platforms import dispatch_by_platform

# Spheres within this ratio of the largest remaining radius share the attempts at that radius.
_MIN_RADIUS_RATIO = 0.95
_MIN_ATTEMPTS_PER_ROUND = 64
_MAX_TOTAL_ATTEMPTS = 10**8
_MIN_ROUND_LIMIT = 100
_MAX_ROUND_LIMIT = 20_000


class DepositionState(NamedTuple):
    """The state of RSA for one chain.

    Attributes:
        grid: The fixed-point coordinates of the centers. Only the first `placed` are in the box.
        placed: The number of spheres inserted.
        rounds: The number of rounds completed.
    """

    grid: UInt32[Array, "d n"]
    placed: Int32[Array, ""]
    rounds: Int32[Array, ""]

    @property
    def is_finished(self) -> Bool[Array, "*stack"]:
        """Whether every sphere is inserted."""
        return self.placed == self.grid.shape[-1]

    @property
    def is_stalled(self) -> Bool[Array, "*stack"]:
        """Whether the attempts are exhausted: about 10⁸ in all, but 100 to 20,000 per sphere."""
        round_limit = _MAX_TOTAL_ATTEMPTS // self.grid.shape[-1]
        return self.rounds >= min(max(round_limit, _MIN_ROUND_LIMIT), _MAX_ROUND_LIMIT)


class _DepositionCarry(NamedTuple):
    state: DepositionState
    radii: Float32[Array, " n"]  # in grid units
    attempt_indices: Int32[Array, " n"]  # of the attempt that inserted each sphere


def init_deposition(grid: UInt32[Array, "d n"]) -> DepositionState:
    """Return an empty box.

    `grid` holds placeholder coordinates for the spheres not yet inserted. They should be spread
    over the box, because the neighbor search bins them too.
    """
    return DepositionState(grid, placed=jnp.int32(0), rounds=jnp.int32(0))


def run_deposition_round(
    key: PRNGKeyArray,
    state: DepositionState,
    radii: Float[Array, " n"],
    lengths: Float[Array, " d"],
    boundary: Boundary,
) -> DepositionState:
    """Make N or more attempts, largest spheres first. `radii` must be in descending order."""
    metric = Metric.from_lengths(lengths, boundary)
    padded_radii = metric.pad_radii(radii)
    trial_radius = padded_radii[state.placed]
    max_count = (padded_radii >= _MIN_RADIUS_RATIO * trial_radius).sum(dtype=jnp.int32)
    trial_radii = jnp.full(max(len(radii), _MIN_ATTEMPTS_PER_ROUND), trial_radius)
    state, _ = _try_insertions(key, state, padded_radii, trial_radii, max_count, metric, boundary)
    return state


def deposit_in_draw_order(
    key: PRNGKeyArray,
    state: DepositionState,
    radii: Float[Array, " n"],
    drawn_radii: Float[Array, "rounds n"] | None,
    target_count: Int32[Array, ""],
    max_rounds: Int32[Array, ""],
    lengths: Float[Array, " d"],
    wall_gap: Float[Array, ""],
    boundary: Boundary,
) -> tuple[DepositionState, Int32[Array, " n"]]:
    """Run up to `max_rounds` rounds of N attempts, until `target_count` spheres are in the box.

    `radii` begins with the spheres already inserted. Each attempt takes its own radius from
    `drawn_radii`. If that is None, the next of `radii` is retried until it fits. A NaN radius never
    fits. New spheres keep a clearance of `wall_gap` from the walls.

    Returns:
        The new state and, for each new sphere, the index of the attempt that inserted it.
    """
    n = len(radii)
    metric = Metric.from_lengths(lengths, boundary)
    grid_wall_gap = metric.to_grid_units(wall_gap)
    should_retry = drawn_radii is None

    def should_continue(carry: _DepositionCarry) -> Array:
        return (carry.state.placed < target_count) & (carry.state.rounds < max_rounds)

    def run_round(carry: _DepositionCarry) -> _DepositionCarry:
        if drawn_radii is None:
            trial_radii = jnp.roll(carry.radii, -carry.state.placed)
        else:
            trial_radii = metric.pad_radii(drawn_radii[carry.state.rounds])
        new_state, slots = _try_insertions(
            key,
            carry.state,
            carry.radii,
            trial_radii,
            target_count,
            metric,
            boundary,
            should_retry,
            grid_wall_gap,
        )
        round_indices = carry.state.rounds * n + jnp.arange(n, dtype=jnp.int32)
        new_radii = carry.radii
        if not should_retry:
            new_radii = new_radii.at[slots].set(trial_radii, mode="drop")
        attempt_indices = carry.attempt_indices.at[slots].set(round_indices, mode="drop")
        return _DepositionCarry(new_state, new_radii, attempt_indices)

    initial = _DepositionCarry(state, metric.pad_radii(radii), jnp.zeros(n, jnp.int32))
    final = lax.while_loop(should_continue, run_round, initial)
    return final.state, final.attempt_indices


def _try_insertions(
    key: PRNGKeyArray,
    state: DepositionState,
    radii: Float32[Array, " n"],
    trial_radii: Float32[Array, " attempts"],
    max_count: Int32[Array, ""],
    metric: Metric,
    boundary: Boundary,
    should_retry: bool = False,
    wall_gap: Float32[Array, ""] | float = 0.0,
) -> tuple[DepositionState, Int32[Array, " attempts"]]:
    """Run one round, which stops inserting at `max_count` spheres. Lengths are in grid units.

    With `should_retry`, each of `trial_radii` is tried until it fits, instead of once.

    Returns:
        The new state and, for each attempt, the index of the sphere that it inserted, or N if none.
    """
    n = len(radii)
    if should_retry:  # an attempt's radius is not known in advance, so allow for the smallest
        min_radius, _ = find_min_max(trial_radii)
        margins = jnp.full_like(trial_radii, min_radius)
    else:
        margins = trial_radii
    round_key = jax.random.fold_in(key, state.rounds)
    trial_grid = draw_uniform_positions(round_key, margins + wall_gap, metric, boundary)
    present_radii = jnp.where(jnp.arange(n, dtype=jnp.int32) < state.placed, radii, jnp.nan)
    compute_acceptance = dispatch_by_platform(
        functools.partial(compute_insertions, boundary=boundary, retry=should_retry),
        is_cpu_program=True if should_retry else None,  # only the scalar loop can retry
    )
    is_accepted = compute_acceptance(
        Spheres(state.grid, present_radii),
        Spheres(trial_grid, trial_radii),
        compute_wall_clearance(trial_grid, metric, boundary) - wall_gap,
        metric,
    )
    counts = state.placed + lax.cumsum(is_accepted.astype(jnp.int32))
    slots = jnp.where(is_accepted & (counts <= max_count), counts - 1, n)
    new_state = DepositionState(
        grid=state.grid.at[:, slots].set(trial_grid, mode="drop"),
        placed=jnp.minimum(counts[-1], max_count),
        rounds=state.rounds + 1,
    )
    return new_state, slots
