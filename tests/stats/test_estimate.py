"""With 1,500 results, true coverage of 95% falls below 93% on one seed in 3,000."""

import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax.stats import Status
from tests.helpers import compute_coverage, draw_autoregressive, draw_two_scale_series

TRACE_GENERATORS = {
    "tau 5": lambda rng, chain_count: draw_autoregressive(rng, 5, chain_count, 1000),
    "tau 50": lambda rng, chain_count: draw_autoregressive(rng, 50, chain_count, 10_000),
    "two scales, short": lambda rng, chain_count: draw_two_scale_series(rng, chain_count, 1000),
    "two scales, long": lambda rng, chain_count: draw_two_scale_series(rng, chain_count, 10_000),
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def draw_array_traces(rng, tau, chain_count, draw_count, shape):
    """Independent stationary elements, shaped (chains, draws, *shape)."""
    traces = draw_autoregressive(rng, tau, chain_count * np.prod(shape), draw_count)
    return np.moveaxis(traces.reshape(chain_count, *shape, draw_count), -1, 1)


@pytest.mark.parametrize(
    ("name", "chain_count"),
    [
        *((name, 4) for name in TRACE_GENERATORS),
        ("tau 5", 64),
        ("two scales, short", 64),
        ("tau 5", 1),
    ],
)
@pytest.mark.long
@pytest.mark.newest_jax
def test_estimate_accepts_and_covers_stationary_traces(rng, name, chain_count):
    estimates = (pj.estimate(TRACE_GENERATORS[name](rng, chain_count)) for _ in range(1500))
    ok_fraction, covered_fraction = compute_coverage(estimates)
    assert covered_fraction >= 0.93
    assert ok_fraction >= (0.95 if name.startswith("tau") and chain_count > 1 else 0.9)


@pytest.mark.newest_jax
def test_estimate_rejects_thousands_of_chains_that_share_a_bias(rng):
    for _ in range(5):
        assert (
            pj.estimate(draw_autoregressive(rng, 2, 4096, 400, start=2.0)).status is Status.DRIFTING
        )
    assert pj.estimate(draw_autoregressive(rng, 50, 64, 200, start=2.0)).status is not Status.OK


@pytest.mark.newest_jax
def test_estimate_covers_for_any_shared_bias_and_burn_in(rng):
    estimates = []
    for _ in range(2500):
        burn_in = rng.integers(0, 60)
        start = 10 ** rng.uniform(-2, 1)
        estimates.append(
            pj.estimate(draw_autoregressive(rng, 1.5, 1024, burn_in + 4, start), burn_in)
        )
    ok_fraction, covered_fraction = compute_coverage(estimates)
    assert ok_fraction > 0.5
    assert covered_fraction >= 0.93


@pytest.mark.newest_jax
def test_estimate_accepts_short_chains_after_a_long_burn_in(rng):
    runs = [draw_autoregressive(rng, 5, 4096, 105, start=2.0) for _ in range(60)]
    ok_fraction, _ = compute_coverage(pj.estimate(traces, burn_in=100) for traces in runs)
    assert ok_fraction >= 0.9
    assert pj.estimate(runs[0][:, 100:]).status is Status.TOO_SHORT


@pytest.mark.parametrize("chain_count", [1, 2, 4, 64])
def test_estimate_names_the_defect_of_bad_traces(rng, chain_count):
    noise = rng.normal(size=(chain_count, 1000))
    cases = [
        ("constant", np.full((chain_count, 1000), 0.1)),
        ("frozen", rng.normal(size=(chain_count + 1, 1)) * np.ones(1000)),
        ("frozen", np.vstack([noise, np.zeros(1000)])),
        ("drifting", noise + np.linspace(0, 1, 1000)),
        ("drifting", noise + 8 * np.exp(-np.arange(1000) / 10)),
        ("chains disagree", np.vstack([noise, noise[0, ::-1] + 3])),
        ("not finite", np.where(np.arange(1000) == 7, np.inf, noise)),
        ("too short: a few rare", np.exp(3 * noise)),
        ("", noise.cumsum(1)),
    ]
    for prefix, traces in cases:
        estimate = pj.estimate(traces)
        assert estimate.verdict.startswith(prefix), prefix
        assert estimate.status is not Status.OK
        assert estimate.standard_error is None
        assert estimate.interval is None


def test_estimate_is_invariant_under_scale_and_offset(rng):
    statuses = set()
    for draw_count in [3, 30, 300, 3000] * 10:
        traces = draw_autoregressive(rng, 5, 8, draw_count, start=rng.choice([0.0, 20.0]))
        expected = pj.estimate(traces)
        scaled = pj.estimate(traces * 1e-27)
        shifted = pj.estimate(traces + 1e6)
        assert expected.verdict == scaled.verdict == shifted.verdict
        statuses.add(expected.status)
        if expected.status is Status.OK:
            assert scaled.standard_error * 1e27 == pytest.approx(expected.standard_error)
            assert shifted.standard_error == pytest.approx(expected.standard_error)
    assert statuses == {Status.OK, Status.DRIFTING, Status.TOO_SHORT}


def test_estimate_uses_only_the_draws_after_burn_in(rng):
    traces = draw_autoregressive(rng, 5, 16, 5000)
    estimate = pj.estimate(traces * pj.ureg.nm, burn_in=1000)
    chain_means = traces[:, 1000:].mean(1)
    assert estimate.mean.m_as("nm") == pytest.approx(chain_means.mean())
    assert estimate.standard_error.m_as("nm") == pytest.approx(chain_means.std(ddof=1) / 4)
    half_width = estimate.interval[1] - estimate.mean
    assert half_width / estimate.standard_error == pytest.approx(2.13145)
    assert estimate.tau == pytest.approx(5, rel=0.2)
    assert estimate.ess == pytest.approx(64_000 / (2 * estimate.tau))
    assert 0.999 < estimate.rhat < 1.01


def test_estimate_of_an_array_equals_that_of_each_element(rng):
    traces = draw_array_traces(rng, 2, 8, 600, (2, 3)) * pj.ureg.nm
    estimate = pj.estimate(traces, burn_in=100)
    assert estimate.status is Status.OK
    for index in np.ndindex(2, 3):
        expected = pj.estimate(traces[:, :, *index], burn_in=100)
        for name in "mean", "standard_error", "tau", "ess", "rhat":
            assert getattr(estimate, name)[index] == getattr(expected, name)
        assert tuple(limit[index] for limit in estimate.interval) == expected.interval


@pytest.mark.newest_jax
def test_estimate_of_an_array_divides_the_false_alarm_rate_among_elements(rng):
    """A stationary scalar is rejected about once in 100, and these arrays have 30 elements."""
    estimates = [pj.estimate(draw_array_traces(rng, 1, 4, 300, (30,))) for _ in range(50)]
    intervals = np.array([each.interval for each in estimates if each.status is Status.OK])
    assert len(intervals) >= 45
    is_covered = (intervals[:, 0] < 0) & (intervals[:, 1] > 0)
    assert abs(is_covered.mean() - 0.95) < 4 * np.sqrt(0.95 * 0.05 / is_covered.size)


@pytest.mark.parametrize(
    ("defect", "status"), [(np.linspace(0, 2, 600), Status.DRIFTING), (np.nan, Status.NOT_FINITE)]
)
def test_estimate_of_an_array_names_the_element_that_fails(rng, defect, status):
    traces = draw_array_traces(rng, 2, 8, 600, (2, 3))
    traces[:, :, 1, 2] += defect
    estimate = pj.estimate(traces)
    assert estimate.status is status
    assert estimate.verdict.endswith("(element [1, 2])")
    assert estimate.mean.shape == (2, 3)
    assert estimate.standard_error is None


@pytest.mark.parametrize(
    ("traces", "burn_in", "error_type", "message"),
    [
        ([], 0, ValueError, "traces has shape"),
        (1.0, 0, ValueError, "traces has shape"),
        (np.ones((2, 2, 0)), 0, ValueError, "traces has shape"),
        ([[1, 2, 3], [1, 2]], 0, ValueError, r"traces has chains of shapes \[\(2,\), \(3,\)\]"),
        (["a"], 0, TypeError, "traces has dtype"),
        ([1, 2], 2, ValueError, "burn_in"),
        ([1, 2], -1, ValueError, "burn_in"),
        ([1, 2], 0.5, TypeError, "burn_in"),
    ],
)
def test_estimate_rejects_invalid_arguments(traces, burn_in, error_type, message):
    with pytest.raises(error_type, match=message):
        pj.estimate(traces, burn_in)


@pytest.mark.parametrize(
    ("tau", "shape"), [(5, (16, 1000)), (1, (64, 200)), (3, (4096, 8)), (5, (16, 1000, 3))]
)
def test_estimate_detects_transposed_traces(rng, tau, shape):
    traces = draw_array_traces(rng, tau, *shape[:2], shape[2:] or (1,)).reshape(shape)
    assert pj.estimate(traces).status is not Status.CHAINS_CORRELATED
    assert pj.estimate(traces.swapaxes(0, 1)).status is Status.CHAINS_CORRELATED


def test_estimate_detects_chains_with_one_key(rng):
    trace = draw_autoregressive(rng, 2, 1, 1000)
    assert pj.estimate(trace.repeat(8, 0)).status is Status.CHAINS_CORRELATED


@pytest.mark.parametrize("index", [0, 2000])
def test_estimate_ess_is_robust_to_one_outlier(rng, index):
    trace = 10 * np.exp(-np.arange(4000) / 200) + rng.normal(size=4000)
    expected = pj.estimate(trace).ess
    trace[index] = 1e6
    assert pj.estimate(trace).ess == pytest.approx(expected, rel=0.3)
