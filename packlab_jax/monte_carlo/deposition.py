"""The host loop of random sequential addition (RSA), which enforces PackLab's stopping limits.

Each chunk of work is one call of a compiled program, which may run past a limit. No sphere depends
on a later attempt, so truncating the chunk at the first limit is equivalent to stopping there.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.fixed_point import from_grid, to_grid
from packlab_jax.core.geometry import compute_ball_volume
from packlab_jax.monte_carlo.compiled_deposition import compile_deposition, compute_min_rounds
from packlab_jax.states.validation import MAX_PARTICLES

_MIN_SLOTS = 128
_MAX_ATTEMPTS_PER_CHUNK = 2**22  # keeps Ctrl-C responsive
_SATURATION_FRACTION = 0.39  # of equal spheres; it only affects the size of the table


class StopReason(enum.Enum):
    """The limit that ends a run. Each value is the name of the option in `RSAOptions`."""

    TARGET_FRACTION = "target_packing_fraction"
    MAX_SPHERES = "maximum_spheres"
    MAX_REJECTIONS = "maximum_consecutive_rejections"
    MAX_DRAWS = "maximum_attempts"


class DepositionOptions(NamedTuple):
    """The limits of a run, which may be infinite, and its extra gaps, which are non-negative."""

    should_retry_radius: bool  # retry a radius until it fits, or else draw one per attempt
    max_draws: float  # of radii, in one run
    max_spheres: float
    max_rejections: float  # consecutive
    target_fraction: float
    pair_gap: float
    wall_gap: float


class RadiusBatch(NamedTuple):
    """Independent draws from the size distribution."""

    radii: Float[np.ndarray, " n"]
    classes: Int[np.ndarray, " n"]

    def select_draws(self, index: slice | Int[np.ndarray, " selected"]) -> "RadiusBatch":
        return RadiusBatch(self.radii[index], self.classes[index])


class DepositionProgress(NamedTuple):
    """The spheres deposited so far, and the counters that the limits apply to."""

    positions: Float[np.ndarray, "n d"]
    radii: Float[np.ndarray, " n"]
    classes: Int[np.ndarray, " n"]
    # Drawn but not yet inserted. Dropping a radius that is hard to insert would favor small ones.
    pending: RadiusBatch
    attempt_count: int = 0
    consecutive_rejections: int = 0
    packing_fraction: float = 0.0

    @classmethod
    def make_empty(cls, dim: int) -> Self:
        no_draws = RadiusBatch(np.empty(0), np.empty(0, int))
        return cls(np.empty((0, dim)), no_draws.radii, no_draws.classes, pending=no_draws)

    @property
    def sphere_count(self) -> int:
        return len(self.radii)

    def find_reached_limit(self, options: DepositionOptions) -> StopReason | None:
        """Find a limit that forbids another attempt. `max_draws` is per run, so it is excluded."""
        if self.packing_fraction >= options.target_fraction:
            return StopReason.TARGET_FRACTION
        if self.sphere_count >= options.max_spheres:
            return StopReason.MAX_SPHERES
        if self.consecutive_rejections >= options.max_rejections:
            return StopReason.MAX_REJECTIONS
        return None


class _ChunkPlan(NamedTuple):
    slot_count: int  # the table's capacity, and the number of attempts per round
    target_count: int  # the total number of spheres at which the chunk stops
    max_rounds: int
    draws: RadiusBatch  # one per sphere with retries, and otherwise one per attempt
    eligible_radii: Float[np.ndarray, " eligible"]  # the leading draws that the limits allow


class _ChunkResult(NamedTuple):
    new_grid: UInt32[np.ndarray, "d new"]
    accepted_attempts: Int[np.ndarray, " new"]  # the index of the attempt that added each sphere
    attempt_count: int


class _Truncation(NamedTuple):
    """The counters of a chunk at the first limit, or at its end."""

    accepted_count: int
    attempt_count: int
    consecutive_rejections: int


@dataclasses.dataclass(frozen=True)
class Depositor:
    """One run of RSA in a given box. `draw_radii(count)` returns that many independent draws."""

    rng: np.random.Generator
    draw_radii: Callable[[int], RadiusBatch]
    options: DepositionOptions
    lengths: Float[np.ndarray, " d"]
    boundary: Boundary

    def deposit_spheres(self, progress: DepositionProgress) -> Iterator[DepositionProgress]:
        """Continue from `progress` until a limit is reached, and yield after each chunk."""
        # Only the first pending radius can have been tried, and `draw_radii` may have changed.
        progress = progress._replace(pending=progress.pending.select_draws(slice(1)))
        remaining_draws = self.options.max_draws
        while remaining_draws > 0 and progress.find_reached_limit(self.options) is None:
            previous = progress
            plan = self._plan_chunk(previous, remaining_draws)
            progress = self._merge_chunk(previous, plan, self._run_chunk(previous, plan))
            yield progress

            if self.options.should_retry_radius:
                consumed_draws = progress.sphere_count - previous.sphere_count
                tried_draws = consumed_draws + (progress.consecutive_rejections > 0)
            else:
                consumed_draws = progress.attempt_count - previous.attempt_count
                tried_draws = consumed_draws
            remaining_draws -= consumed_draws
            self._check_radii_fit_walls(plan.eligible_radii[:tried_draws])

    @property
    def _wall_gap(self) -> float:
        return 0 if self.boundary.is_fully_periodic else self.options.wall_gap

    @property
    def _max_radius(self) -> float:
        return self.lengths.min() / 2 - self._wall_gap

    @property
    def _unit_sphere_fraction(self) -> float:
        """The fraction of the box that a sphere of radius 1 fills."""
        volume = float(self.boundary.compute_volume(self.lengths))
        return compute_ball_volume(self.boundary.dim) / volume

    def _plan_chunk(self, progress: DepositionProgress, remaining_draws: float) -> _ChunkPlan:
        """Choose the table size and the limits of the next chunk, and draw its radii."""
        options = self.options
        sphere_count = progress.sphere_count
        draws = self._extend_draws(progress.pending, _MIN_SLOTS)
        max_count = min(options.max_spheres, sphere_count + remaining_draws)
        slot_count = _choose_slot_count(min(max_count, self._estimate_final_count(progress, draws)))
        target_count = int(min(slot_count, max_count))
        max_rounds = compute_min_rounds(slot_count)
        if options.should_retry_radius:
            draws = self._extend_draws(draws, slot_count - sphere_count)
            fractions = self._accumulate_fractions(progress, draws.radii)
            target_count = min(target_count, sphere_count + self._count_to_target(fractions))
            remaining_rejections = options.max_rejections - progress.consecutive_rejections
            max_attempts = min(remaining_rejections, _MAX_ATTEMPTS_PER_CHUNK)
            max_rounds = max(max_rounds, math.ceil(max_attempts / slot_count))
            eligible_count = target_count - sphere_count
        else:
            draws = self.draw_radii(max_rounds * slot_count)
            eligible_count = int(min(len(draws.radii), remaining_draws))
        return _ChunkPlan(slot_count, target_count, max_rounds, draws, draws.radii[:eligible_count])

    def _run_chunk(self, progress: DepositionProgress, plan: _ChunkPlan) -> _ChunkResult:
        """Pack the arguments as `compile_deposition` describes, call it, and unpack the result."""
        options = self.options
        sphere_count = progress.sphere_count
        slot_count = plan.slot_count
        words = self.rng.integers(2**32, size=2 + self.boundary.dim * slot_count, dtype=np.uint32)
        control = np.array(
            [*words[:2], sphere_count, plan.target_count, plan.max_rounds], np.uint32
        )
        grid = words[2:].reshape(-1, slot_count)  # empty slots keep random positions
        grid[:, :sphere_count] = to_grid(progress.positions, self.lengths, self.boundary)

        # Inflating each radius by half the pair gap enforces that gap, and part of the wall gap.
        inflation = options.pair_gap / 2
        geometry = np.array([*self.lengths, self._wall_gap - inflation], np.float32)
        new_radii = np.where(plan.eligible_radii > self._max_radius, np.nan, plan.eligible_radii)
        radii = np.full(max(sphere_count + len(plan.draws.radii), slot_count), np.nan, np.float32)
        radii[:sphere_count] = progress.radii + inflation
        radii[sphere_count : sphere_count + len(new_radii)] = new_radii + inflation
        attempt_radii = None
        if not options.should_retry_radius:
            attempt_radii = radii[sphere_count:].reshape(plan.max_rounds, slot_count)

        program = compile_deposition(slot_count, self.boundary, options.should_retry_radius)
        table, counters = program(control, grid, radii[:slot_count], attempt_radii, geometry)
        final_count, round_count = np.asarray(counters).tolist()
        new_columns = np.asarray(table)[:, sphere_count:final_count]
        attempt_count = round_count * slot_count if options.should_retry_radius else len(new_radii)
        return _ChunkResult(new_columns[:-1], new_columns[-1].astype(int), attempt_count)

    def _merge_chunk(
        self, progress: DepositionProgress, plan: _ChunkPlan, result: _ChunkResult
    ) -> DepositionProgress:
        """Truncate `result` at the first limit, and append its spheres to `progress`."""
        should_retry_radius = self.options.should_retry_radius
        accepted = plan.draws.select_draws(
            slice(len(result.accepted_attempts))
            if should_retry_radius
            else result.accepted_attempts
        )
        fractions = self._accumulate_fractions(progress, accepted.radii)
        remaining_count = plan.target_count - progress.sphere_count
        truncation = _truncate_at_limits(
            result.accepted_attempts,
            result.attempt_count,
            max_accepted=min(remaining_count, self._count_to_target(fractions)),
            prior_rejections=progress.consecutive_rejections,
            max_rejections=self.options.max_rejections,
        )
        new_count = truncation.accepted_count
        new_positions = from_grid(result.new_grid[:, :new_count], self.lengths, self.boundary)
        pending = progress.pending
        if should_retry_radius:
            pending = plan.draws.select_draws(slice(new_count, None))
        packing_fraction = fractions[new_count - 1] if new_count else progress.packing_fraction
        return DepositionProgress(
            positions=np.concatenate([progress.positions, new_positions]),
            radii=np.concatenate([progress.radii, accepted.radii[:new_count]]),
            classes=np.concatenate([progress.classes, accepted.classes[:new_count]]),
            pending=pending,
            attempt_count=progress.attempt_count + truncation.attempt_count,
            consecutive_rejections=truncation.consecutive_rejections,
            packing_fraction=float(packing_fraction),
        )

    def _extend_draws(self, draws: RadiusBatch, min_count: int) -> RadiusBatch:
        if len(draws.radii) >= min_count:
            return draws
        extra = self.draw_radii(min_count - len(draws.radii))
        return RadiusBatch(
            np.concatenate([draws.radii, extra.radii]),
            np.concatenate([draws.classes, extra.classes]),
        )

    def _estimate_final_count(self, progress: DepositionProgress, draws: RadiusBatch) -> float:
        """Estimate the sphere count at the target or at saturation, from the sizes of `draws`."""
        final_fraction = min(self.options.target_fraction, _SATURATION_FRACTION)
        missing_fraction = max(final_fraction - progress.packing_fraction, 0)
        mean_radius_power = np.mean(draws.radii**self.boundary.dim)
        missing_count = missing_fraction / self._unit_sphere_fraction / mean_radius_power
        return progress.sphere_count + 1 + missing_count

    def _accumulate_fractions(
        self, progress: DepositionProgress, radii: Float[np.ndarray, " new"]
    ) -> Float[np.ndarray, " new"]:
        """Compute the packing fraction after each of `radii` is added, in order."""
        added_fractions = self._unit_sphere_fraction * np.cumsum(radii**self.boundary.dim)
        return progress.packing_fraction + added_fractions

    def _count_to_target(self, fractions: Float[np.ndarray, " new"]) -> int:
        """Count spheres through the one that reaches the target; `new` + 1 if none does."""
        return 1 + int(np.searchsorted(fractions, self.options.target_fraction))

    def _check_radii_fit_walls(self, radii: Float[np.ndarray, " tried"]) -> None:
        if not self.boundary.is_fully_periodic and radii.max(initial=0) > max(self._max_radius, 0):
            raise ValueError(
                f"A sphere of radius {radii.max():g} m, with containment_padding="
                f"{self._wall_gap:g} m, is wider than the box."
            )


def _choose_slot_count(sphere_count: float) -> int:
    """Round up to a power of two, so that similar runs share a compiled program."""
    if sphere_count > MAX_PARTICLES:
        raise ValueError(
            f"The domain and options imply about {sphere_count:,.0f} spheres, but the limit is"
            f" {MAX_PARTICLES:,}; set maximum_spheres, or use a smaller domain."
        )
    return max(_MIN_SLOTS, 1 << (math.ceil(sphere_count) - 1).bit_length())


def _truncate_at_limits(
    accepted_attempts: Int[np.ndarray, " new"],
    attempt_count: int,
    *,
    max_accepted: int,
    prior_rejections: int,
    max_rejections: float,
) -> _Truncation:
    """Find where a serial loop over a chunk's attempts would have stopped.

    Args:
        accepted_attempts: The indices of the accepted attempts, in ascending order.
        attempt_count: The number of attempts in the chunk.
        max_accepted: The loop stops at this many acceptances.
        prior_rejections: The consecutive rejections just before the chunk.
        max_rejections: The loop also stops at this many consecutive rejections.
    """
    # The first entry stands for the last acceptance before this chunk.
    acceptances = np.concatenate([[-1 - prior_rejections], accepted_attempts[:max_accepted]])
    preceding_rejections = acceptances[1:] - acceptances[:-1] - 1
    past_limit = np.flatnonzero(preceding_rejections >= max_rejections)
    accepted_count = int(past_limit[0]) if len(past_limit) else len(preceding_rejections)
    first_rejection = int(acceptances[accepted_count]) + 1
    if accepted_count == max_accepted:
        stop_index = first_rejection
    else:
        stop_index = int(min(attempt_count, first_rejection + max_rejections))
    return _Truncation(accepted_count, stop_index, stop_index - first_rejection)
