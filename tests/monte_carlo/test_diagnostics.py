import dataclasses
import itertools

import numpy as np
import pint
import pytest
from scipy import stats

from packlab_jax.monte_carlo import run_metropolis_diagnostics
from packlab_jax.stats.blocks import estimate_from_blocks
from tests.helpers import draw_autoregressive
from tests.monte_carlo.scripts import (
    NM,
    assert_same_positions,
    compute_density_mode,
    make_metropolis,
)

STATISTIC_NAMES = [
    "autocorrelation_time",
    "effective_sample_size",
    "standard_error",
    "confidence_interval",
]


@pytest.fixture
def simulator():
    simulator, _ = make_metropolis()
    return simulator


def make_replay_observable(values):
    iterator = iter(values)
    return lambda configuration: next(iterator)


def test_diagnostics_traces_match_manual_stepping():
    simulator, _ = make_metropolis(step=300)
    reference, _ = make_metropolis(step=300)
    simulator.run_sweeps(7)
    reference.run_sweeps(7)
    observed_modes = []

    def record_mode(configuration):
        observed_modes.append(compute_density_mode(configuration))
        return len(observed_modes) % 2  # uncorrelated, so that short blocks give no warning

    report = run_metropolis_diagnostics(simulator, 55, observable=record_mode)
    assert report.sample_sweeps.tolist() == [10, 20, 30, 40, 50, 55]
    origin = reference.cumulative_displacements
    for index, sweeps in enumerate([10] * 5 + [5]):
        previously_accepted = reference.statistics.accepted_moves
        result = reference.run_sweeps(sweeps)
        accepted = reference.statistics.accepted_moves - previously_accepted
        assert report.accepted_move_deltas[index] == accepted
        assert report.rejected_move_deltas[index] == 20 * sweeps - accepted
        assert report.acceptance_rates[index] == accepted / (20 * sweeps)
        assert observed_modes[index] == compute_density_mode(result.sphere_configuration)
        expected_msd = ((reference.cumulative_displacements - origin) ** 2).sum(1).mean()
        msd = report.mean_squared_displacements[index]
        assert msd.m_as("nm**2") == pytest.approx(expected_msd.m_as("nm**2"))
    assert_same_positions(report.final_result, result)
    assert simulator.statistics.completed_sweeps == 62
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.burn_in_sweeps = 0


def test_diagnostics_have_no_statistics_without_observable(simulator):
    report = run_metropolis_diagnostics(simulator, 3)
    assert report.sample_sweeps.tolist() == [3]
    fields = ["observable", "observable_name", "block_means", *STATISTIC_NAMES]
    assert [getattr(report, name) for name in fields] == [None] * 7


def test_diagnostics_give_no_uncertainty_for_constant_trace(simulator):
    values = [5, *[0.1] * 9]
    observable = make_replay_observable(values)
    report = run_metropolis_diagnostics(simulator, 100, observable=observable, burn_in_sweeps=10)
    assert report.observable.tolist() == values
    assert [getattr(report, name) for name in STATISTIC_NAMES] == [None] * 4
    assert "constant" in report.notes[0]


@pytest.mark.parametrize(("burn_in", "first_sample"), [(0, 0), (3, 1), (4, 2), (5, 2)])
def test_diagnostics_statistics_use_regular_samples_after_burn_in(simulator, burn_in, first_sample):
    trace = 3 + draw_autoregressive(np.random.default_rng(0), 3, 1, 410)[0]
    report = run_metropolis_diagnostics(
        simulator,
        821,
        sample_interval=2,
        burn_in_sweeps=burn_in,
        observable=make_replay_observable([*trace, 1e6]),
        observable_name="x",
        block_size=50,
        confidence_level=0.9,
    )
    production = trace[first_sample:]
    count = len(production)
    centered = production - production.mean()
    correlations = (
        centered[lag:] @ centered[:-lag] / (count - lag) / centered.var() for lag in range(1, count)
    )
    tau = 0.5 + sum(itertools.takewhile(lambda value: value > 0, correlations))
    means = production[:400].reshape(8, 50).mean(1)
    interval = stats.t.interval(0.9, 7, means.mean(), stats.sem(means))
    assert report.autocorrelation_time == pytest.approx(tau)
    assert report.effective_sample_size == pytest.approx(count / (2 * tau))
    assert report.standard_error == pytest.approx(stats.sem(means))
    assert report.confidence_interval == pytest.approx(interval)
    np.testing.assert_allclose(report.block_means, means)
    assert report.observable[-1] == 1e6
    assert report.observable_name == "x"
    assert report.notes == ()


def test_diagnostics_warn_of_short_blocks(simulator):
    observable = make_replay_observable(
        draw_autoregressive(np.random.default_rng(0), 20, 1, 1000)[0]
    )
    with pytest.warns(RuntimeWarning, match="Blocks of 5 samples are too short"):
        report = run_metropolis_diagnostics(
            simulator, 1000, sample_interval=1, observable=observable, block_size=5
        )
    assert "too narrow" in report.notes[0]


def test_diagnostics_warn_of_short_run_and_note_drift(simulator):
    observable = make_replay_observable(range(100))
    with pytest.warns(RuntimeWarning, match="Run longer"):
        report = run_metropolis_diagnostics(simulator, 1000, observable=observable)
    assert report.confidence_interval is None
    assert len(report.observable) == 100
    assert "drifts" in report.notes[-1]


@pytest.mark.long
@pytest.mark.newest_jax
def test_diagnostics_intervals_cover_density_mode():
    covered_count = 0
    for seed in range(1, 401):
        simulator, _ = make_metropolis(seed=seed)
        report = run_metropolis_diagnostics(
            simulator, 3200, burn_in_sweeps=200, observable=compute_density_mode
        )
        lower, upper = report.confidence_interval
        covered_count += lower <= 0 <= upper
    assert 0.93 <= covered_count / 400 < 0.99


@pytest.mark.newest_jax
@pytest.mark.parametrize(
    ("tau", "draws"), [(0.5, 10), (0.5, 2000), (3, 300), (20, 300), (20, 3000)]
)
def test_default_blocks_cover_mean_of_short_and_long_traces(tau, draws):
    traces = draw_autoregressive(np.random.default_rng(0), tau, 3000, draws)
    intervals = [estimate_from_blocks(trace, None, 0.95).interval for trace in traces]
    is_covered = [lower <= 0 <= upper for lower, upper in filter(None, intervals)]
    assert len(is_covered) > 2400
    assert 0.93 <= np.mean(is_covered) < 0.965


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"number_of_sweeps": 0}, ValueError, "number_of_sweeps is 0"),
        ({"number_of_sweeps": 100.0}, ValueError, "integer"),
        ({"sample_interval": True}, ValueError, "sample_interval is True"),
        ({"block_size": 0}, ValueError, "block_size is 0"),
        ({"block_size": 6}, ValueError, "Only 10 .* two blocks need 12"),
        ({"burn_in_sweeps": 90}, ValueError, "Only 1 .* two blocks need 2"),
        ({"burn_in_sweeps": -1}, ValueError, "burn_in_sweeps is -1"),
        ({"burn_in_sweeps": 100}, ValueError, "burn_in_sweeps is 100"),
        ({"confidence_level": 1}, ValueError, "between 0 and 1"),
        ({"observable": "x"}, TypeError, "must be a function"),
        ({"number_of_sweeps": 2 * 10**9, "sample_interval": 1}, ValueError, "GB of memory"),
    ],
)
def test_diagnostics_reject_invalid_arguments_before_running(simulator, changes, error, message):
    arguments = {"number_of_sweeps": 100, "observable": compute_density_mode} | changes
    with pytest.raises(error, match=message):
        run_metropolis_diagnostics(simulator, **arguments)
    assert simulator.statistics.completed_sweeps == 0


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (np.nan, ValueError),
        (np.ones(2), TypeError),
        (None, TypeError),
        ("1", TypeError),
        (1 * NM, pint.DimensionalityError),
        (KeyboardInterrupt, KeyboardInterrupt),
    ],
)
def test_diagnostics_attach_partial_report_to_observable_error(simulator, value, error):
    values = iter([1, np.float32(2), np.array(4), 3 * NM / NM, value])

    def get_next_value(configuration):
        next_value = next(values)
        if next_value is KeyboardInterrupt:
            raise KeyboardInterrupt
        return next_value

    with pytest.raises(error) as raised:
        run_metropolis_diagnostics(simulator, 100, observable=get_next_value)
    assert raised.value.report.observable.tolist() == [1, 2, 4, 3]
