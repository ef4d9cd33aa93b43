"""Curves in a run and through `measure`, on two unequal disks, for which all is exact."""

import pickle

import jax
import numpy as np
import pytest
from matplotlib import figure

import packlab_jax as pj
from packlab_jax import observables, ureg
from packlab_jax.runtime import devices, thread_pool
from packlab_jax.stats import Status
from tests.helpers import compute_z_score

NM = ureg.nm
EXACT_G = 9 / (9 - np.pi)  # g beyond contact
G = observables.pair_correlation(6, 0.0015 * ureg.um)
OBSERVABLES = {"g": G, "contact": observables.contact_value(0.5, by_species=True)}
UNEQUAL_RADII = [[1] * 99, [80] + [19 / 98] * 98]
PAIR = pj.Packing([[0.7, 0.7], [2, 2]] * NM, [0.6, 0.4] * NM, pj.Box([3, 3] * NM), [0, 1])


@pytest.fixture(scope="module")
def run():
    return pj.sample(PAIR, 4000, chains=64, observables=OBSERVABLES, interval=4, frames=1000)


def test_sample_averages_a_curve_and_stores_no_trace(run):
    g = pickle.loads(pickle.dumps(run)).estimates["g"]
    assert not run.traces
    np.testing.assert_allclose(g.x.m_as("nm"), np.arange(0.125, 1.5, 0.25))
    np.testing.assert_array_equal([g.mean[:4], g.standard_error[:4]], 0)
    assert np.all(abs(g.mean[4:] - EXACT_G) < 4 * g.standard_error[4:])
    assert g.standard_error.max() < 0.015


def test_measure_of_the_frames_equals_the_estimate_of_the_run(run):
    measured = pj.measure(run.frames, G)
    sampled = run.estimates["g"]
    np.testing.assert_allclose(measured.mean, sampled.mean, rtol=1e-4)
    np.testing.assert_allclose(measured.standard_error, sampled.standard_error, rtol=1e-2)


def test_contact_value_is_nan_for_species_without_a_pair(run):
    contact = run.estimates["contact"]
    assert np.isnan(np.diag(contact.mean)).all()
    assert contact.mean[0, 1] == contact.mean[1, 0]
    assert abs(contact.mean[0, 1] - EXACT_G) < 4 * contact.standard_error[0, 1] < 0.3


def test_curve_is_independent_of_threads_chunks_and_x64(monkeypatch):
    def sample_curve():
        settings = {"chains": 5, "burn_in": 20, "step_size": 1 * NM, "interval": 4}
        return pj.sample(PAIR, 700, observables=OBSERVABLES, **settings).estimates["g"]

    expected = sample_curve()
    monkeypatch.setattr(devices, "count_workers", lambda: 3)
    monkeypatch.setattr(thread_pool, "CHUNK_SECONDS", 1e-9)
    np.testing.assert_array_equal(sample_curve().mean, expected.mean)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(pj.measure(PAIR, G).mean, np.zeros(6))


def test_measure_error_is_unchanged_by_repeated_frames(run):
    frames = run.frames[:, ::100]
    expected = pj.measure(frames, G)
    repeated = pj.measure(frames[:, np.arange(50) // 5], G)
    np.testing.assert_allclose(repeated.standard_error, expected.standard_error)
    assert pj.measure(frames[:1, np.arange(50) // 13], G).status is not Status.OK
    assert pj.measure(frames[0, 0], G).status is Status.TOO_SHORT


def test_measure_detects_that_a_stack_is_one_time_series():
    rng = np.random.default_rng(0)
    wave = observables.density_mode()

    def measure_errors(centers):
        stack = pj.Packing(centers % 50, 0.01, pj.Box([50]))
        return [pj.measure(packings, wave).standard_error for packings in (stack, stack[None])]

    start = rng.uniform(0, 50, (100, 1))
    for count in 6, 2000:
        flat, as_frames = measure_errors(start + rng.normal(0, 2, (count, 100, 1)).cumsum(0))
        assert flat == as_frames
    as_chains, as_frames = measure_errors(start + rng.normal(0, 2, (16, 100, 1)))
    assert as_chains != as_frames
    assert as_chains > 0


def test_measure_gives_nan_error_for_a_bin_without_counts():
    centers = np.tile([[0, 0], [1.4, 0]], (40, 1, 1)) * NM
    centers[::2, 1, 0] = 2.1 * NM
    g = pj.measure(pj.Packing(centers, [0.3, 0.2] * NM, PAIR.box), G)
    np.testing.assert_array_equal(np.sign(g.standard_error), [0, 0, np.nan, 1, np.nan, 1])


def test_measure_rejects_the_pressure_of_a_start_with_too_few_contacts():
    gaps = np.random.default_rng(0).uniform(0.03, 0.05, (16, 1, 1))
    start = pj.Packing(np.array([[0], [1]]) * (1 + gaps), 0.5, pj.Box([9]))
    assert pj.measure(start, observables.compressibility_factor()).status is Status.IMPOSSIBLE


def test_sample_does_not_report_a_closed_box_as_caged():
    boxed = pj.Packing([[0.5, 0.5], [1.8, 1.8]], 0.4, pj.Box([2.3, 2.3], False))
    assert not pj.sample(boxed, 20_000, frames=50).notes
    assert len(pj.sample(boxed, 50, frames=50, step_size=0.01, burn_in=0).notes) == 2


def test_measure_accepts_a_user_function_on_any_devices(run):
    def is_close(state):
        return (pj.separations(state)[0, 1] ** 2).sum() < 1.3**2

    estimate = pj.measure(run.frames[:, ::50], is_close)
    assert abs(compute_z_score(estimate, np.pi * (1.3**2 - 1) / (9 - np.pi))) < 4
    with jax.default_device(None):
        assert pj.measure(run.frames[:, ::50], is_close).mean == estimate.mean


def test_curve_plot_shows_intervals_theory_and_units(run):
    g = run.estimates["g"]
    ax = g.plot(figure.Figure().add_subplot(), theory=lambda r: EXACT_G * (r > 1 * NM))
    [bars] = ax.collections
    np.testing.assert_allclose(np.array(bars.get_segments())[..., 1].T, g.interval)
    np.testing.assert_allclose(ax.lines[-1].get_ydata(), [0] * 4 + [EXACT_G] * 2)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("r (nm)", "g(r)")
    ax_without_errors = pj.measure(PAIR, G).plot(figure.Figure().add_subplot())
    assert ax_without_errors.get_legend().get_title().get_text() == "no error bars: too short"


@pytest.mark.newest_jax
def test_wall_pressure_by_species_comes_from_the_outer_rods():
    rods = pj.Packing(
        [[0.6], [2], [3.2]] * NM, [0.5, 0.3, 0.5] * NM, pj.Box([4] * NM, False), [0, 1, 2]
    )
    rod_observables = {
        "P": observables.wall_pressure(by_species=True),
        "n": observables.density_profile(bins=8),
    }
    estimates = pj.sample(
        rods, 20_000, chains=32, step_size=0.25 * NM, observables=rod_observables
    ).estimates
    mean = estimates["P"].mean.m_as("1/nm")
    error = estimates["P"].standard_error.m_as("1/nm")
    assert np.all(abs(mean - np.array([0.5, 0, 0.5]) * 3 / 1.4) <= 4 * error)
    assert estimates["n"].mean.mean().m_as("1/nm") == pytest.approx(3 / 4)


@pytest.mark.parametrize(
    ("packings", "observable", "message"),
    [
        (np.zeros((2, 2)), G, "give a Packing"),
        (PAIR, "g", "function of a State"),
        (PAIR, observables.pair_correlation, "add parentheses"),
        (PAIR, observables.pair_correlation(r_max=1), "r_max"),
        (PAIR, observables.structure_factor(3 * NM), "k_max"),
    ],
)
def test_measure_rejects_arguments_of_the_wrong_type(packings, observable, message):
    with pytest.raises(TypeError, match=message):
        pj.measure(packings, observable)


@pytest.mark.parametrize(
    ("packings", "observable", "message"),
    [
        (PAIR[None][:0], G, "nothing to measure"),
        (
            pj.Packing(np.ones((2, 99, 1)), UNEQUAL_RADII, pj.Box([999])),
            observables.pair_correlation(),
            "range",
        ),
        (PAIR, observables.pair_correlation(r_max=2 * NM), "half the shortest"),
        (
            pj.Packing([[1], [1.2]], 0.5, pj.Box([4])),
            observables.compressibility_factor(),
            "overlap",
        ),
        (
            pj.Packing([[[1]]] * 2, 0.5, pj.Box([[4], [5]])),
            observables.density_profile(),
            "differ in box",
        ),
    ],
)
def test_measure_rejects_invalid_values(packings, observable, message):
    with pytest.raises(ValueError, match=message):
        pj.measure(packings, observable)
