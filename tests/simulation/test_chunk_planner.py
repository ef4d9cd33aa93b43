"""Chunks measure and store at the same sweeps, whatever their size."""

import pytest

from packlab_jax.simulation.execution.chunk_planner import PhaseSchedule, plan_chunk


@pytest.mark.parametrize("max_sweeps", [1, 3, 7, 20, 1000])
@pytest.mark.parametrize("max_frames", [1, 2, 5])
def test_plan_chunk_keeps_the_schedule(max_sweeps, max_frames):
    phase = PhaseSchedule(
        100, measurement_interval=7, thinning=3, frame_sweeps=[10, 53, 100], previous_sweeps=30
    )
    completed_sweeps = 0
    measurements = {}
    frames = {}
    while completed_sweeps < phase.sweeps:
        chunk = plan_chunk(
            phase, completed_sweeps, max_sweeps, max_segments=4, max_frames=max_frames
        )
        assert 0 < chunk.sweeps <= max_sweeps and chunk.segment_count <= 4
        assert len(chunk.frame_indices) <= max_frames
        for index in chunk.frame_indices:
            assert index not in frames
            frames[index] = phase.frame_sweeps[index]
            assert completed_sweeps < frames[index] <= completed_sweeps + chunk.sweeps
        for segment in range(chunk.segment_count):
            completed_sweeps += chunk.segment_sweeps
            if chunk.is_measured:
                measurements[chunk.first_measurement + segment] = completed_sweeps
        if len(chunk.frame_indices) == max_frames:
            assert frames[chunk.frame_indices[-1]] == completed_sweeps
    assert completed_sweeps == 100
    assert list(measurements) == list(phase.measurement_indices)
    assert list(measurements.values()) == list(range(5, 101, 7))
    assert frames == {0: 10, 1: 53, 2: 100}
