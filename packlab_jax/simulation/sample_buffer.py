"""The counts, values and frames that one phase of a run records.

A phase is a part of the burn-in, the production sweeps, or an extension of them.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt32

from packlab_jax.simulation.moves import exact_sums
from packlab_jax.simulation.moves.registry import METHODS
from packlab_jax.simulation.moves.run_kernel import JUMPS_PREFIX
from packlab_jax.stats.block_accumulator import BlockAccumulator

# Per particle and phase. Fewer jumps hardly affect the displacement of a typical particle.
_MIN_JUMP_RATE = 0.1


class LocalCounts(NamedTuple):
    """Totals over all chains for a run's local move, each of the shape of its step."""

    events: Any  # accepted moves, or collisions
    trials: Any  # attempted moves, or N for each sweep of event chains


class SampleBuffer(NamedTuple):
    """During a phase the chains differ in `sweep_counts`, and entries not yet written are 0."""

    sweep_counts: Int[np.ndarray, " chains"]
    move_counts: dict[str, np.ndarray]  # int64 totals of `MoveCounts`, each (chains, ...)
    events_by_draw: Int[np.ndarray, "chains draws"]  # of the local move, since the previous draw
    # Of the monitor and then each observable: a `BlockAccumulator` or a (chains, draws, ...) trace.
    values: list[Any]
    frame_grids: UInt32[np.ndarray, "chains frames d n"]
    frame_lengths: Float[np.ndarray, "chains frames d"]
    collision_sums: Float[np.ndarray, "chains sums"]  # as in `ChainCarry`
    user_sums: dict[str, np.ndarray]  # as in `ChainCarry`
    # With thinning: the sum of all traced measurements so far, and that sum at each draw.
    value_totals: Float[np.ndarray, "chains values"]
    value_totals_by_draw: Float[np.ndarray, "chains draws values"]

    @property
    def has_user_kernel(self) -> bool:
        """Whether a move of the run is the caller's own code."""
        return any(key.startswith(JUMPS_PREFIX) for key in self.move_counts)

    @property
    def has_jumps(self) -> bool:
        """Whether a user kernel often moved particles further than a cage allows in one sweep.

        It may then have permuted or reflected them, so displacements need not show relaxation.
        """
        chain_count, *_, particle_count = self.frame_grids.shape
        jump_count = sum(
            counts.sum() for key, counts in self.move_counts.items() if key.startswith(JUMPS_PREFIX)
        )
        return bool(jump_count > _MIN_JUMP_RATE * chain_count * particle_count)

    def sum_local_counts(self, method: str) -> LocalCounts:
        """Sum the counts of the local move named `method` over the chains."""
        keys = METHODS[method].rate_keys
        return LocalCounts(*(self.move_counts[f"{method}/{key}"].sum(0) for key in keys))

    def compute_acceptance_rate(self, move_name: str) -> float | None:
        """Return the accepted fraction of this move's attempts, or None if it made none."""
        attempted = np.sum(self.move_counts.get(f"{move_name}/attempted", 0))
        if not attempted:
            return None
        return float(self.move_counts[f"{move_name}/accepted"].sum() / attempted)

    def compute_completion_rate(self) -> float | None:
        """Return the fraction of event chains that did not jam, or None if there were none."""

        def sum_counts(count_name: str) -> int:
            suffix = f"/{count_name}"
            return sum(each.sum() for key, each in self.move_counts.items() if key.endswith(suffix))

        total = sum_counts("chains")
        return float((total - sum_counts("cut_short")) / total) if total else None

    def collect_kernel_info(self) -> dict[str, Any]:
        """Return each chain's summed info by move name: a dict of arrays, or one array."""
        totals = {key: exact_sums.compute_totals(sums) for key, sums in self.user_sums.items()}
        for key, counts in self.move_counts.items():
            if not key.startswith(JUMPS_PREFIX):
                totals[key] = counts.copy()
        info: dict[str, Any] = {}
        for key in sorted(totals):
            move_name, _, path = key.partition("/")
            if path:
                info.setdefault(move_name, {})[path] = totals[key]
            else:
                info[move_name] = totals[key]
        return info

    def compute_mean_values(self, thinning: int) -> list[Any]:
        """Return `values`, with each draw replaced by the mean of its `thinning` measurements."""
        if thinning == 1:
            return self.values
        with np.errstate(invalid="ignore"):
            unread_columns = np.diff(self.value_totals_by_draw, axis=1, prepend=0) / thinning
        means = []
        for table in self.values:
            if isinstance(table, BlockAccumulator):
                means.append(table)
                continue
            columns, unread_columns = np.split(unread_columns, [math.prod(table.shape[2:])], -1)
            means.append(columns.reshape(table.shape))
        return means

    def truncate_tables(self, draw_count: int, frame_count: int) -> "SampleBuffer":
        """Return a view of the first `draw_count` draws and `frame_count` frames."""
        return self._replace(
            events_by_draw=self.events_by_draw[:, :draw_count],
            values=[
                table if isinstance(table, BlockAccumulator) else table[:, :draw_count]
                for table in self.values
            ],
            value_totals_by_draw=self.value_totals_by_draw[:, :draw_count],
            frame_grids=self.frame_grids[:, :frame_count],
            frame_lengths=self.frame_lengths[:, :frame_count],
        )

    def concatenate_with(self, later: "SampleBuffer") -> "SampleBuffer":
        """Return one buffer for this phase and the `later` one, whose running sums continue it."""
        return later._replace(
            sweep_counts=self.sweep_counts + later.sweep_counts,
            move_counts={
                key: counts + later.move_counts[key] for key, counts in self.move_counts.items()
            },
            events_by_draw=_concatenate_tables(self.events_by_draw, later.events_by_draw),
            values=list(map(_concatenate_tables, self.values, later.values)),
            frame_grids=_concatenate_tables(self.frame_grids, later.frame_grids),
            frame_lengths=_concatenate_tables(self.frame_lengths, later.frame_lengths),
            value_totals_by_draw=_concatenate_tables(
                self.value_totals_by_draw, later.value_totals_by_draw
            ),
        )


def _concatenate_tables(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, BlockAccumulator):
        return earlier.concatenate_with(later)
    return np.concatenate([earlier, later], axis=1)
