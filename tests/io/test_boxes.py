"""`box=` and `origin=`, and boxes that are open, rotated or tilted."""

import numpy as np
import pytest

import packlab_jax as pj
from tests.io.samples import (
    DATA_DIRECTORY,
    LENGTHS,
    POSITIONS,
    SIX_POSITIONS,
    SIX_RADII,
    assert_is_six_spheres,
    assert_is_three_spheres,
    make_dump,
    make_xyz,
)

CLOSED_BOX = pj.Box([8, 8, 8], periodic=False)


@pytest.mark.parametrize("name", ["cluster_open.xyz", "cluster_centred.xyz", "spheres.csv"])
def test_read_requires_origin_or_open_box_for_centered_cluster(name):
    path = DATA_DIRECTORY / name
    radius = SIX_RADII
    with pytest.raises(ValueError, match=r'x runs from -2 to 2.*origin=.*box="open"'):
        pj.read(path, radius=radius, box=CLOSED_BOX)
    with pytest.raises(ValueError, match="x runs from -6 to -2"):
        pj.read(path, radius=radius, box=CLOSED_BOX, origin=4)
    assert_is_six_spheres(pj.read(path, radius=radius, box=CLOSED_BOX, origin=[-4, -4, -4]))
    region = pj.read(path, radius=radius, box=pj.Box.open([8] * 3), origin=-4)
    assert_is_six_spheres(region)

    cluster = pj.read(path, radius=radius, box="open")
    np.testing.assert_array_equal(cluster.positions, SIX_POSITIONS + 2)
    assert (cluster.box.lengths.tolist(), cluster.overlaps().count) == ([4, 4, 4], 0)
    assert cluster.box.is_open and region.box.is_open
    assert pj.read(path, radius=radius, box="open", origin=-3).box.lengths.tolist() == [5, 5, 5]


def test_read_requires_origin_for_centered_slit():
    path = DATA_DIRECTORY / "slit_ext.xyz"
    with pytest.raises(ValueError, match=r"z runs from -3 to 3.*origin="):
        pj.read(path, radius=0.5)
    slit = pj.read(path, radius=0.5, origin=-4)
    assert (slit.positions[0].tolist(), slit.box.periodic) == ([1, 1, 1], (True, True, False))
    assert slit.overlaps().count == 0
    assert pj.read(path, radius=0.5, box="open").box.lengths.tolist() == [6, 6, 6]


def test_read_open_box_uses_file_box_that_contains_all_centers(read_text):
    for name, text in [
        ("a.xyz", make_xyz('Lattice="8 6 5" pbc="F F F"')),
        ("a.dump", make_dump("xu yu zu", POSITIONS + LENGTHS)),
        ("a.dump", make_dump(flags="ss ss ss")),
    ]:
        packing = read_text(name, text, box="open")
        assert_is_three_spheres(packing, periodic=False)
        assert packing.box.is_open


def test_read_open_box_bounds_all_frames(read_text):
    both = read_text(
        "a.xyz", make_xyz("") + make_xyz("", POSITIONS + 1), frame=slice(None), box="open"
    )
    np.testing.assert_array_equal(both.box.lengths, np.ptp(POSITIONS, axis=0) + 1)


def test_read_open_box_handles_flat_bounding_box(read_text):
    disks = read_text("a.txt", "0 0 0 0.5\n3 2 0 0.5\n", box="open")
    assert disks.box.lengths.tolist() == [3, 2]
    with pytest.raises(ValueError, match=r"the same x.*Box.open"):
        read_text("a.txt", "0 0 0 0.5\n0 0 2 0.5\n", box="open")


def test_read_origin_overrides_file_corner(read_text, tmp_path):
    assert_is_three_spheres(read_text("a.dump", make_dump(low=(5, 5, 5)), origin=0))
    path = tmp_path / "a.gsd"
    pj.write(path, pj.Packing([[1, 2]], 0.5, pj.Box([8, 6])))
    assert pj.read(path, origin=[-5, -3]).positions.tolist() == [[2, 2]]
    for origin, message in ([0, 0], "has 3 axes"), (np.nan, "finite"), ([0] * 4, r"shape \(4,\)"):
        with pytest.raises(ValueError, match=f"origin.*{message}"):
            read_text("a.dump", make_dump(), origin=origin)


def test_read_keeps_escaped_particle_if_file_states_corner(read_text):
    escaped = read_text("a.dump", make_dump(low=(0, 0, 1), flags="pp pp ff"))
    assert (escaped.positions[2, 2], escaped.overlaps().count) == (-0.375, 2)


@pytest.mark.parametrize("box", [None, pj.Box([4, 4, 4]), pj.Box([9, 9, 9])])
@pytest.mark.parametrize("name", ["general_rotated.lammpstrj", "general_scaled.lammpstrj"])
def test_read_aligns_rotated_box_with_axes(name, box):
    lattice = np.indices((4, 4, 4)).reshape(3, -1).T[:, ::-1] + 0.25
    packing = pj.read(DATA_DIRECTORY / name, box=box)
    np.testing.assert_allclose(packing.positions, lattice, atol=1e-12)
    np.testing.assert_allclose(packing.box.lengths, 4 if box is None else box.lengths)


def test_read_dump_converts_scaled_columns_in_general_triclinic_box(read_text):
    edges = np.array([[8, 1, 0.5], [-1, 6, 2], [0.25, 1, 5]])
    header = "".join(f"{a} {b} {c} 0\n" for a, b, c in edges)
    fractions = POSITIONS @ np.linalg.inv(edges)
    for names, is_scaled in ("xs ys zs", [1, 1, 1]), ("x ys z", [0, 1, 0]):
        text = make_dump(
            names, np.where(is_scaled, fractions, POSITIONS), flags="abc origin pp pp pp"
        )
        assert_is_three_spheres(
            read_text("a.dump", text.replace("0 8.0\n0 6.0\n0 5.0\n", header), box=pj.Box(LENGTHS))
        )


@pytest.mark.parametrize("name", ["tilted.gsd", "tilted_slightly.gsd"])
@pytest.mark.parametrize("options", [{}, {"radius": 0.5}, {"radius": 0.5, "box": "open"}])
def test_read_rejects_tilted_box(name, options):
    with pytest.raises(ValueError, match=r"tilted, with edges \(4.4, 0, 0\)"):
        pj.read(DATA_DIRECTORY / name, **options)
