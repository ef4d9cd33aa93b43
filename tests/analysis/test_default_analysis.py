"""What a report says about boundaries, peaks and theory."""

import threading
from pathlib import Path

import jax
import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax.analysis import default_analysis
from packlab_jax.reporting.summary import AnalysisSummary
from packlab_jax.xla.platforms import get_pinned_device, is_x64_enabled

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_summary_of_a_thin_field_of_view_has_the_g_of_the_bulk_fluid():
    path = Path(__file__).with_name("thin_window.xyz")
    positions = np.loadtxt(path, skiprows=2, usecols=(1, 2, 3))
    lengths = [30, 30, 2.5]
    summary = AnalysisSummary(pj.Packing(positions, 0.5, pj.Box.open(lengths)))
    [g] = summary.curves.values()
    # Three ranges of 0.15 from r = 1.05, each with 100 pairs: to half a standard error.
    means = g.mean[42:60].reshape(3, 6).mean(1)
    np.testing.assert_allclose(means, [1.10, 1.15, 1.01], atol=0.05)
    assert (summary.facts["open_box"], summary.estimates) == (True, {})
    assert "all its neighbours were observed" in summary.notes[0]

    between_walls = AnalysisSummary(pj.Packing(positions, 0.5, pj.Box(lengths, periodic=False)))
    assert "pair_correlation" not in default_analysis.list_curve_names(between_walls.packings)
    assert 'box="open"' in between_walls.notes[0]


def test_describe_peak_labels_a_projection_and_skips_the_core():
    columns = [[x + z / 200, z] for x in (1, 3, 5) for z in (1, 3, 5, 7)]
    slit = pj.Packing(columns, 0.5, pj.Box([6.1, 8], (True, False)))
    g = default_analysis.measure_curve(slit, "pair_correlation")
    peak = default_analysis.describe_peak(g, slit, "pair_correlation")
    assert peak.startswith("projected g(r) peaks")
    assert float(peak.partition("r along x = ")[2][:-1]) == pytest.approx(2, abs=0.03)
    assert pj.observables.structure_factor(axes=[0]).get_axis_labels(2).x == "k along x"


def test_describe_peak_is_at_contact_for_touching_particles():
    rods = pj.Packing([[1], [2], [3]], 0.5, pj.Box([7]))
    g = default_analysis.measure_curve(rods, "pair_correlation")
    assert g.x[g.mean.argmax()] < 1
    assert default_analysis.describe_peak(g, rods, "pair_correlation").endswith("at r = 1.")


@pytest.mark.parametrize(("fraction", "has_theory"), [(0.5, True), (0.56, False), (0.645, False)])
def test_theory_curve_exists_only_for_a_fluid(fraction, has_theory):
    crystal = pj.pack(32, fraction, method="fcc", chains=1)
    for name in default_analysis.CURVE_NAMES[:2]:
        assert (default_analysis.make_theory_curve(crystal, name) is not None) == has_theory


@pytest.mark.parametrize("max_particles", [1, 2])
def test_run_measurements_keeps_the_order_and_the_callers_settings(max_particles, monkeypatch):
    monkeypatch.setattr(default_analysis, "_MAX_CONCURRENT_PARTICLES", max_particles)
    rods = pj.Packing([[1.0], [3.0]], 0.5, pj.Box([5.0]))
    device = jax.devices()[-1]
    caller_id = threading.get_ident()
    measurements = {
        "is_caller": lambda _: threading.get_ident() == caller_id,
        "device": lambda _: get_pinned_device(),
        "is_x64": lambda _: is_x64_enabled(),
    }
    with jax.default_device(device), jax.enable_x64(True):
        results = default_analysis.run_measurements(rods, measurements)
    assert list(results.values()) == [max_particles == 1, device, True]


def test_measure_bond_orders_equals_separate_measurements():
    positions = np.random.default_rng(0).uniform(0, 4, (6, 40, 3))
    gas = pj.Packing(positions, 0.01, pj.Box([4, 4, 4]))
    estimates = default_analysis.measure_bond_orders(gas, 1.3)
    for name, degree, kind in ("q4", 4, "local"), ("q6_global", 6, "global"):
        expected = pj.measure(gas, pj.observables.bond_order(degree, 1.3, kind=kind))
        assert estimates[name].mean == pytest.approx(expected.mean, rel=1e-5)
        assert estimates[name].standard_error == pytest.approx(expected.standard_error, rel=1e-3)
        assert estimates[name].verdict == expected.verdict
