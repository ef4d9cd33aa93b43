"""`write_results`, `plots`, and the conversions of a run to HTML and to ArviZ."""

import base64
import csv
import json
import re
import warnings
from html.parser import HTMLParser
from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import packlab_jax as pj
from packlab_jax import observables, ureg
from packlab_jax.analysis import default_analysis
from packlab_jax.simulation import run_frames
from tests.helpers import enable_optimizations

pytestmark = pytest.mark.usefixtures("quick_compiles")

SPECIAL_NAME = '=1+1,"<script>alert(1)</script>" $\\frac{$ 圧力\n'


@pytest.fixture(scope="module")
def run():
    measured = {
        "Z": observables.compressibility_factor(),
        SPECIAL_NAME: lambda state: jnp.cos(state.positions[0, 0] / state.lengths[0] * 2 * np.pi),
        "pair": lambda state: state.positions[:2, 0],
    }
    start = pj.pack(27, 0.3, radius=50 * ureg.nm, chains=8, method="sc")
    with enable_optimizations():
        return pj.sample(start, 4000, interval=2, frames=10, observables=measured)


@pytest.fixture(scope="module")
def output_directory(run, tmp_path_factory):
    path = tmp_path_factory.mktemp("results") / "new"
    pj.write_results(path, run)
    return path


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.urls = []
        self.texts = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def extract_svg_text(data_url):
    svg = base64.b64decode(data_url.removeprefix("data:image/svg+xml;base64,"))
    return "".join(ElementTree.fromstring(svg).itertext())


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_report_is_self_contained_ordered_and_escaped(output_directory):
    page = ParsedHtml((output_directory / "report.html").read_text(encoding="utf-8"))
    assert not page.tags & {"script", "link", "iframe"}
    order = [
        page.texts.index(text) for text in ("Verdicts", SPECIAL_NAME, "Structure", "Displacement")
    ]
    assert order == sorted(order)
    figure_texts = [extract_svg_text(url) for url in page.urls]
    labels = "x (nm)", "r (nm)", "k (1/nm)", "Z", "lag (sweeps)", "error of Z", *["<script>"] * 3
    for figure_text, label in zip(figure_texts, [*labels, "displacement (nm²)"], strict=True):
        assert label in figure_text
    assert all("Percus–Yevick" in figure_text for figure_text in figure_texts[1:3])


def test_csv_files_hold_exact_values_and_escape_formulas(run, output_directory):
    z, special, *pair = read_csv(output_directory / "estimates.csv")
    assert (float(z["low_95"]), float(z["high_95"])) == run.estimates["Z"].interval
    assert special["observable"] == "'" + SPECIAL_NAME
    assert [float(row["mean"]) for row in pair] == run.estimates["pair"].mean.tolist()

    g = pj.measure(run.frames, observables.pair_correlation())
    rows = read_csv(output_directory / "pair_correlation.csv")
    assert [float(row["r (nm)"]) for row in rows] == list(g.x.m)
    assert [float(row["g(r)"]) for row in rows] == list(g.mean)
    theory = pj.theory.percus_yevick(0.3, 50 * ureg.nm).pair_correlation(g.x)
    np.testing.assert_allclose([float(row["percus_yevick"]) for row in rows], theory)
    assert (
        read_csv(output_directory / "structure_factor.csv")[0]["S(k)"] == ""
    )  # no wave is so long
    assert float(read_csv(output_directory / "displacement.csv")[-1]["sweeps"]) == 4000


def test_write_results_stores_frames_and_settings_of_run(run, output_directory):
    trajectory = pj.read(output_directory / "trajectory.gsd", frame=slice(None))
    final = pj.read(output_directory / "final.gsd", frame=slice(None))
    np.testing.assert_array_equal(trajectory.positions.m, run.frames.positions.m[:1])
    np.testing.assert_array_equal(final.positions.m[0], run.final.positions.m)
    summary = json.loads(
        (output_directory / "summary.json").read_bytes(), parse_constant=pytest.fail
    )
    assert (summary["step_size"], summary["burn_in"]) == (run.step_size.m, run.burn_in)
    assert summary["versions"]["numpy"] == np.__version__


def test_write_results_replaces_files_only_with_overwrite(run, output_directory, tmp_path):
    with pytest.raises(FileExistsError, match="overwrite=True"):
        pj.write_results(output_directory, run)
    (tmp_path / "summary.json").write_text("old")
    (tmp_path / "trajectory.gsd").write_text("what was analysed")
    pj.write_results(tmp_path, pj.Packing([[1], [3]], 0.5, pj.Box([5], False)), overwrite=True)
    assert json.loads((tmp_path / "summary.json").read_bytes())["smallest_distance"] == 2
    assert (tmp_path / "trajectory.gsd").read_text() == "what was analysed"
    assert len(read_csv(tmp_path / "density_profile.csv")) == 100

    (tmp_path / "displacement.csv").write_text("of another run")
    mixed = pj.Packing([[[1], [3]]] * 2, 0.5, pj.Box([[5], [6]]))  # has no curves
    pj.write_results(tmp_path, mixed, overwrite=True)
    assert [path.name for path in tmp_path.glob("*.csv")] == ["estimates.csv"]


def test_write_results_rejects_swapped_arguments(run):
    with pytest.raises(TypeError, match=r"folder is <Packing.*comes first"):
        pj.write_results(run.final, "out")


def test_write_results_gives_tau_in_sweeps(run, output_directory):
    expected = run.estimates["Z"].tau * 2
    stored = json.loads((output_directory / "summary.json").read_bytes())["estimates"]["Z"]
    assert "tau" not in stored
    assert stored["tau_sweeps"] == expected
    assert float(read_csv(output_directory / "estimates.csv")[0]["tau_sweeps"]) == expected


def test_plots_draw_estimates_on_given_axes(run):
    def draw_lines(plot, *arguments):
        ax = Figure().add_subplot()
        assert plot(*arguments, ax=ax) is ax
        return ax.lines

    def draw_points(label, plot):
        return {line.get_label(): line.get_xydata() for line in draw_lines(plot, run)}[label]

    z = run.estimates["Z"]
    means = draw_points("mean of 8", pj.plots.traces)
    assert means[0].tolist() == [2, run.traces["Z"][:, 0].mean()]

    correlation = draw_lines(pj.plots.autocorrelation, run, "Z")[1].get_ydata()
    assert correlation[0] == 1
    first_nonpositive_lag = np.argmax(np.append(correlation, 0) <= 0)
    assert 0.8 * z.tau < correlation[:first_nonpositive_lag].sum() - 0.5 <= z.tau * 1.001

    errors = draw_lines(pj.plots.block_errors, run)[0].get_xydata()
    expected_errors = [run.traces["Z"].std() / 16_000**0.5, z.standard_error]
    np.testing.assert_allclose(errors[[0, -1], 1], expected_errors, 1e-4)

    msds = draw_points("measured", pj.plots.displacement)
    assert msds[-1].tolist() == [4000, run.msd.m.mean(0)[-1]]

    [contact] = draw_points("equation of state", pj.plots.pair_correlation)
    np.testing.assert_allclose(contact, [100, 2.48], 3e-3)
    with pytest.raises(ValueError, match="name is 'pair'"):
        pj.plots.traces(run, "pair")


def test_packing_plot_shows_periodic_images_and_crops_large_systems():
    def draw_disk_centers(packing):
        return pj.plots.packing(packing, Figure().add_subplot()).collections[0].get_offsets()

    centers = draw_disk_centers(pj.Packing([[0.2, 2.0]], 0.5, pj.Box([4, 4], (True, False))))
    np.testing.assert_allclose(centers, [[0.2, 2], [4.2, 2]])
    assert len(draw_disk_centers(pj.pack(250_000, 0.5, dim=2, method="square", chains=1))) < 10_000


def test_measure_curve_is_one_for_ideal_gas_in_closed_box():
    lengths = np.array([4.0, 5, 7])
    centers = np.random.default_rng(0).uniform(0.01, lengths - 0.01, (600, 27, 3))
    gas = pj.Packing(centers * ureg.nm, 0.01 * ureg.nm, pj.Box(lengths * ureg.nm, False))
    for name in default_analysis.CURVE_NAMES[:2]:
        curve = default_analysis.measure_curve(gas, name)
        z = ((curve.mean - 1) / curve.standard_error)[10:]  # nearer shells are seldom reached
        assert np.nanmax(abs(z)) < 4.5
        assert np.nanmedian(curve.standard_error) < 0.03


def test_select_frames_thins_evenly_and_keeps_last_frame(run, monkeypatch):
    monkeypatch.setattr(run_frames, "_MAX_PAIRS", 27**2 * 25)
    np.testing.assert_array_equal(
        run_frames.select_frames(run).positions.m, run.frames.positions.m[:, [1, 5, 9]]
    )


def test_repr_html_is_an_escaped_table(run):
    page = ParsedHtml(run._repr_html_())
    assert page.tags == {"div", "table", "thead", "tbody", "tr", "th", "td", "p"}
    assert {SPECIAL_NAME, "ok", *run.notes} <= set(page.texts)
    assert re.search(r"\d ± 0\.\d", "".join(page.texts))


def test_to_arviz_agrees_on_rhat_and_effective_sample_size():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # version 0 announces version 1
        import arviz
    run = pj.sample(pj.pack(10, 0.6, radius=5 * ureg.nm, dim=1, periodic=False), 40_000, interval=4)
    data = run.to_arviz()
    assert data.posterior["wall_pressure"].attrs["units"] == "1 / nanometer"
    for name, estimate in run.estimates.items():
        assert data.posterior[name].dims == ("chain", "draw")
        assert estimate.rhat == pytest.approx(
            float(arviz.rhat(data, method="split")[name]), rel=1e-9
        )
        # The two stop summing the autocorrelation by different rules.
        assert estimate.ess == pytest.approx(float(arviz.ess(data, method="mean")[name]), rel=0.05)
