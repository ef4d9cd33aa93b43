"""Dividing a phase into chunks, each of which is one call of the compiled sampler."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple


@dataclasses.dataclass(frozen=True)
class PhaseSchedule:
    """When a phase of `sweeps` measures and stores. Sweeps are counted from its beginning."""

    sweeps: int
    _: dataclasses.KW_ONLY
    measurement_interval: int | None = None  # None for no measurements
    thinning: int = 1  # measurements for each stored draw
    frame_sweeps: Sequence[int] = ()  # ascending
    previous_sweeps: int = 0  # of the phases that this one extends, whose spacing it keeps

    @property
    def spacing(self) -> int:
        """`measurement_interval` or, if that is None, an interval longer than the phase."""
        return self.measurement_interval or self.sweeps + 1

    @property
    def offset(self) -> int:
        """The sweeps between the last stored draw and the beginning of this phase."""
        return self.previous_sweeps % (self.spacing * self.thinning)

    @property
    def measurement_indices(self) -> range:
        """This phase's measurements, numbered from the last stored draw before it."""
        return range(self.offset // self.spacing, (self.offset + self.sweeps) // self.spacing)

    def count_draws(self, sweeps: int) -> int:
        """Return the number of draws that the first `sweeps` of this phase store."""
        return (self.offset + sweeps) // (self.spacing * self.thinning)

    def count_frames(self, sweeps: int) -> int:
        """Return the number of frames that the first `sweeps` of this phase store."""
        return bisect.bisect_right(self.frame_sweeps, sweeps)


class Chunk(NamedTuple):
    """Equal segments of sweeps. If there are several, each ends in a measurement."""

    segment_count: int
    segment_sweeps: int
    is_measured: bool
    first_measurement: int  # the index of the measurement that the first segment leads up to
    frame_indices: range  # of the frames to store

    @property
    def sweeps(self) -> int:
        return self.segment_count * self.segment_sweeps


def plan_chunk(
    phase: PhaseSchedule, completed_sweeps: int, max_sweeps: int, max_segments: int, max_frames: int
) -> Chunk:
    """Return the chunk after `completed_sweeps`.

    It ends no later than `phase`, or than the last of the next `max_frames` frames.
    """
    first_frame = phase.count_frames(completed_sweeps)
    last_frame = first_frame + max_frames - 1
    has_last_frame = last_frame < len(phase.frame_sweeps)
    stop_sweep = phase.frame_sweeps[last_frame] if has_last_frame else phase.sweeps
    max_sweeps = min(max_sweeps, stop_sweep - completed_sweeps)

    measurement, sweeps_into_segment = divmod(phase.offset + completed_sweeps, phase.spacing)
    segment_sweeps = min(phase.spacing - sweeps_into_segment, max_sweeps)
    segment_count = 1
    if segment_sweeps == phase.spacing:
        segment_count = min(max_sweeps // phase.spacing, max_segments)
    end_sweep = completed_sweeps + segment_count * segment_sweeps
    return Chunk(
        segment_count=segment_count,
        segment_sweeps=segment_sweeps,
        is_measured=sweeps_into_segment + segment_sweeps == phase.spacing,
        first_measurement=measurement,
        frame_indices=range(first_frame, phase.count_frames(end_sweep)),
    )
