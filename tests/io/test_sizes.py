"""Sizes come from the file, from the caller, or from contacts that confirm a default."""

import gsd.hoomd
import numpy as np
import pytest

import packlab_jax as pj
from tests.io.samples import DATA_DIRECTORY

SPHERE = {"type": "Sphere", "diameter": 1.5}
CUBE = {"type": "ConvexPolyhedron"}


def write_gsd(path, *x_by_frame, **particles):
    """Write particles along x, the first two of type 0 and any others of type 1."""
    with gsd.hoomd.open(path, "w") as file:
        for x in x_by_frame:
            frame = gsd.hoomd.Frame()
            frame.configuration.box = [20, 20, 20, 0, 0, 0]
            types = {"types": ["A", "B"], "typeid": (np.arange(len(x)) > 1).astype(int)}
            vars(frame.particles).update(N=len(x), position=np.outer(x, [1, 0, 0]), **types)
            vars(frame.particles).update(particles)
            file.append(frame)
    return path


@pytest.mark.parametrize(
    ("name", "distances"),
    [
        (
            "hoomd_default.gsd",
            "1.8001 between types 0 and 0, 1.502 .* 1.2049 between types 1 and 1",
        ),
        ("hoomd_cubes.gsd", "1.597 between types 0 and 0"),
    ],
)
def test_read_gsd_requires_radius_without_sizes(name, distances):
    with pytest.raises(ValueError, match=f"no sizes.*{distances}.*radius="):
        pj.read(DATA_DIRECTORY / name)


def test_read_gsd_takes_hard_cores_from_radius_or_shapes():
    for name, radius in ("hoomd_default.gsd", [0.9, 0.6]), ("hoomd_stale_diameter.gsd", None):
        packing = pj.read(DATA_DIRECTORY / name, radius=radius)
        assert packing.packing_fraction == pytest.approx(0.2474, abs=5e-5)
        assert packing.overlaps().count == 0


@pytest.mark.parametrize(
    ("x_by_frame", "is_confirmed"),
    [
        ([[0, 1.001, 2.002, 3.003]], True),
        ([[-9.5, 9.5]], True),  # across the boundary
        ([[0, 1, 5, 8], [0, 3, 4, 5]], True),  # each pair of types touches in some frame
        ([[0, 1, 2, 4]], False),  # type 1 may be larger
        ([[0, 1, 5, 6]], False),  # unlike types may not be additive
        ([[0, 0.8, 1.8, 2.8]], False),
        ([[1]], False),
    ],
)
def test_read_gsd_default_diameter_requires_contact_of_all_type_pairs(
    tmp_path, x_by_frame, is_confirmed
):
    path = write_gsd(tmp_path / "a.gsd", *x_by_frame)
    if is_confirmed:
        np.testing.assert_array_equal(pj.read(path, frame=slice(None)).radii, 0.5)
    else:
        with pytest.raises(ValueError, match=r"do not confirm.*radius="):
            pj.read(path)


def test_read_gsd_ignores_shapes_of_unused_types(tmp_path):
    path = tmp_path / "a.gsd"
    assert pj.read(DATA_DIRECTORY / "gsd_unused_empty_shape.gsd").radii.tolist() == [0.75] * 2
    assert pj.read(write_gsd(path, [0, 2], type_shapes=[SPHERE, CUBE])).radii.tolist() == [0.75] * 2
    write_gsd(path, [0, 2, 4], type_shapes=[SPHERE, {}], diameter=[9, 9, 2])
    assert pj.read(path).radii.tolist() == [0.75, 0.75, 1]
    write_gsd(path, [0, 2, 4], type_shapes=[SPHERE, CUBE], diameter=[2, 2, 2])
    for invalid_path in path, DATA_DIRECTORY / "gsd_ellipsoid_with_diameter.gsd":
        with pytest.raises(ValueError, match="shapes are not spheres"):
            pj.read(invalid_path)


def test_read_gsd_recovers_unit_diameter_from_log_after_edit(tmp_path):
    path = tmp_path / "a.gsd"
    pj.write(path, pj.Packing([[1, 1, 1], [4, 4, 4]], 0.5, pj.Box([8] * 3)))
    with gsd.hoomd.open(path) as source, gsd.hoomd.open(tmp_path / "b.gsd", "w") as target:
        frame = source[0]
        frame.particles.position = frame.particles.position / 2
        target.append(frame)
    assert pj.read(tmp_path / "b.gsd").radii.tolist() == [0.5] * 2


@pytest.mark.parametrize(("name", "side"), [("xyzd_si", 6.4e-6), ("xyzd_jammed", 4.0000004)])
def test_read_xyzd_keeps_exact_box_lengths(name, side):
    packing = pj.read(DATA_DIRECTORY / name / "packing.xyzd")
    assert (packing.box.lengths.tolist(), packing.overlaps().count) == ([side] * 3, 0)
    assert name != "xyzd_si" or packing.packing_fraction == pytest.approx(0.476029, abs=1e-6)


def test_read_xyzd_ignores_edited_configuration_and_coarse_report(tmp_path):
    for name, expected in ("xyzd_jammed", 4), ("xyzd_si", None):
        for file in "packing.xyzd", "packing.nfo":
            (tmp_path / file).write_bytes((DATA_DIRECTORY / name / file).read_bytes())
        (tmp_path / "generation.conf").write_text("Packing size: 9 9 9\n")
        if expected:
            assert pj.read(tmp_path / "packing.xyzd").box.lengths.tolist() == [expected] * 3
        else:
            with pytest.raises(ValueError, match=r"five digits.*box="):
                pj.read(tmp_path / "packing.xyzd")
