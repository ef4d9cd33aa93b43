import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot

from packlab_jax import monte_carlo
from tests.helpers import place_spheres
from tests.monte_carlo.scripts import (
    assert_same_positions,
    make_cube,
    make_metropolis,
    make_spheres,
)

PACKLAB_ARCHIVE = Path(__file__).parents[3] / "shared" / "data" / "packlab" / "periodic.npz"
RADII = np.resize([50, 30], 20)


@pytest.fixture
def result():
    start = make_spheres(place_spheres(RADII, [400] * 3, [True] * 3), RADII, np.arange(20) % 2)
    simulator, _ = make_metropolis(start=start)
    result = simulator.run_sweeps(5)
    simulator.run_sweeps(5)  # must not change the earlier result
    return result


def test_total_pair_correlation_pools_classes(result):
    assert result.pair_correlation_values.shape == result.pair_correlation_centers.shape == (80,)
    result.compute_pair_correlation_function(n_bins=6)
    centers, g = result.compute_partial_pair_correlation_function(n_bins=6)
    pooled = np.einsum("ij,ijb", [[90, 100], [100, 90]], g) / 380
    np.testing.assert_allclose(result.pair_correlation_values, pooled)
    np.testing.assert_array_equal(result.pair_correlation_centers.m_as("nm"), centers.m_as("nm"))


def test_result_pickles_and_converts_to_packing(result):
    packing = pickle.loads(pickle.dumps(result)).to_packing()
    assert packing.packing_fraction == pytest.approx(result.statistics.packing_fraction_geometry)
    assert packing.species.tolist() == result.sphere_configuration.classes_index


def test_result_keeps_pickled_attribute_names(result):
    """Renaming one of these, or moving its class, would break existing pickles."""
    assert type(result).__module__ == "packlab_jax.monte_carlo.result"
    assert set(vars(result)) == {
        *("sphere_configuration", "source", "run_metadata"),
        *("_domain", "_classes", "_user_metadata", "_counters", "_total"),
    }
    assert type(result.domain).__module__ == "packlab_jax.monte_carlo.domain"
    assert result.domain.__slots__ == ("_sides", "_wraps")
    assert type(result.sphere_configuration).__module__ == "packlab_jax.monte_carlo.configuration"
    assert result.sphere_configuration.__slots__ == ("_classes", "_positions", "_radii")


def test_archive_preserves_result_and_metadata_when_saved_again(result, tmp_path):
    result.save(tmp_path / "a.npz", metadata={"note": "é"})
    monte_carlo.load_packing(tmp_path / "a.npz").save(tmp_path / "a.npz")
    loaded = monte_carlo.load_packing(str(tmp_path / "a.npz"))
    assert_same_positions(loaded, result)
    np.testing.assert_array_equal(loaded.radii.m, result.radii.m)
    assert loaded.classes_index.tolist() == result.sphere_configuration.classes_index
    assert loaded.domain.volume == make_cube().volume
    assert loaded.domain.use_periodic_boundaries is True
    assert loaded.metadata == {
        "schema": "packlab.monte_carlo.packing",
        "version": 1,
        "source": "metropolis",
        "units": {"positions_m": "meter", "radii_m": "meter", "box_lengths_m": "meter"},
        "run_metadata": result.run_metadata,
        "user_metadata": {"note": "é"},
    }
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]


@pytest.mark.parametrize("positions", [[], [-10, 0, 410]])
def test_save_packing_wraps_positions_of_configuration(positions, tmp_path):
    monte_carlo.save_packing(make_spheres(positions), tmp_path / "a.npz", domain=make_cube())
    loaded = monte_carlo.load_packing(tmp_path / "a.npz")
    np.testing.assert_allclose(loaded.positions.m_as("nm").ravel(), np.mod(positions, 400))
    assert loaded.metadata["source"] == "unknown"


@pytest.mark.skipif(not PACKLAB_ARCHIVE.exists(), reason="needs a file written by PackLab")
def test_archive_written_by_packlab_round_trips(tmp_path):
    monte_carlo.load_packing(PACKLAB_ARCHIVE).save(tmp_path / "a.npz")
    with np.load(PACKLAB_ARCHIVE) as expected, np.load(tmp_path / "a.npz") as actual:
        assert sorted(expected) == sorted(actual)
        for name in set(expected) - {"metadata_json"}:
            np.testing.assert_array_equal(actual[name], expected[name], strict=True)
        assert json.loads(actual["metadata_json"].item()) == json.loads(
            expected["metadata_json"].item()
        )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"path": "a.txt"}, ValueError, "end in .npz"),
        ({"path": "no/a.npz"}, FileNotFoundError, "no directory"),
        ({"source": "md"}, ValueError, "source is 'md'"),
        ({"metadata": {"x": np.ones(2)}}, TypeError, "JSON"),
        ({"packing": make_spheres([1, 1, 1])}, ValueError, "pass its domain"),
        ({"domain": make_cube(200)}, ValueError, "overlaps"),
    ],
)
def test_save_packing_keeps_old_file_on_error(
    result, tmp_path, monkeypatch, changes, error, message
):
    monkeypatch.chdir(tmp_path)
    Path("a.npz").write_text("old")
    with pytest.raises(error, match=message):
        monte_carlo.save_packing(**{"packing": result, "path": "a.npz"} | changes)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("extra", lambda _: 1, "it holds"),
        (
            "metadata_json",
            lambda text: text.item().replace('"version": 1', '"version": 2'),
            "version is 2",
        ),
        ("classes_index", lambda classes: 1.0 * classes, "dtype float64"),
        ("radii_m", lambda radii: -radii, "above zero"),
        ("radii_m", lambda radii: 2 * radii, "overlaps"),
        ("radii_m", lambda radii: radii[1:], "shapes"),
        ("positions_m", lambda positions: positions + 4e-7, r"within \[0, L\)"),
    ],
)
def test_load_packing_rejects_invalid_archive(result, tmp_path, name, change, message):
    path = tmp_path / "a.npz"
    result.save(path)
    with np.load(path) as stored:
        arrays = dict(stored)
    np.savez(path, **arrays | {name: change(arrays.get(name))})
    with pytest.raises(ValueError, match=f"a.npz is not a readable.*{message}"):
        monte_carlo.load_packing(path)


def test_load_packing_rejects_truncated_or_missing_file(result, tmp_path):
    path = tmp_path / "a.npz"
    result.save(path)
    path.write_bytes(path.read_bytes()[:-30])
    for invalid_path in path, tmp_path / "b.npz":
        with pytest.raises(ValueError, match="not a readable"):
            monte_carlo.load_packing(invalid_path)


def test_plots_show_spheres_with_units(result, monkeypatch):
    pyplot.switch_backend("agg")
    show_calls = []
    monkeypatch.setattr(pyplot, "show", lambda: show_calls.append(True))
    [center_axes] = result.plot_centers_3d(maximum_points_3d=7).axes
    assert len(center_axes.collections[0].get_offsets()) == 7
    assert center_axes.get_zlabel() == "z (m)"
    [slice_axes] = result.plot_slice_2d("x", 0, 0.5, show=False).axes
    is_in_slab = abs(result.positions.m_as("nm")[:, 0] - 200) >= 100
    assert len(slice_axes.collections[0].get_paths()) == is_in_slab.sum()
    assert slice_axes.get_xlabel() == "y (m)"
    assert "within 1e-07 m" in slice_axes.get_title()
    [radius_axes] = result.plot_radius_distribution(bins=2, density=False, show=False).axes
    assert [bar.get_height() for bar in radius_axes.patches] == [10, 10]
    [correlation_axes] = result.plot_pair_correlation(n_bins=9, show=False).axes
    _, g = result.compute_partial_pair_correlation_function(n_bins=9)
    np.testing.assert_array_equal(
        [line.get_ydata() for line in correlation_axes.lines], g.reshape(4, 9)
    )
    for axes in center_axes, slice_axes, radius_axes, correlation_axes:
        axes.figure.canvas.draw()
    assert show_calls == [True]
    pyplot.close("all")


def test_plot_slice_rejects_invalid_arguments(result):
    with pytest.raises(ValueError, match="from 0 to 1"):
        result.plot_slice_2d(slice_center_fraction=1.5)
    with pytest.raises(ValueError, match="slice_axis is 'w'"):
        result.plot_slice_2d("w")
