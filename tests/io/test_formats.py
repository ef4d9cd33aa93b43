"""The choice of a format, and the dialects of XYZ."""

import numpy as np
import pytest

import packlab_jax as pj
from tests.io.samples import (
    CENTERED_BOX,
    DATA_DIRECTORY,
    SIX_POSITIONS,
    SIX_RADII,
    assert_is_six_spheres,
    assert_is_three_spheres,
    format_rows,
    make_dump,
    make_xyz,
)


@pytest.mark.parametrize(
    "name", ["dump1000.liggghts", "spheres.atom", "dump.spheres.gz", "pour.dump"]
)
def test_read_infers_dump_format_from_name(name):
    assert_is_six_spheres(pj.read(DATA_DIRECTORY / name))


def test_read_selects_format_by_name_content_or_argument(read_text):
    assert pj.read(DATA_DIRECTORY / "dump.melt.0.txt").positions[[0, -1]].tolist() == [
        [1] * 3,
        [7] * 3,
    ]
    copper = pj.read(DATA_DIRECTORY / "ase_bulk.xyz.gz")
    assert copper.packing_fraction == pytest.approx(32 * 4 / 3 * np.pi * (1.2 / 7.22) ** 3)
    for name in "a.txt", "a.csv", "trajectory":
        assert_is_three_spheres(read_text(name, make_dump()))
    assert_is_three_spheres(read_text("a.out", make_xyz(), format="xyz"))
    with pytest.raises(ValueError, match=r"a.out.*must end in.*format="):
        read_text("a.out", make_xyz())
    with pytest.raises(ValueError, match="format is 'pdb'; choose from 'gsd'"):
        read_text("a.xyz", make_xyz(), format="pdb")


@pytest.mark.parametrize("path", [None, 3, b"a.xyz"])
def test_read_and_write_reject_invalid_path_type(path):
    for call in pj.read, lambda path: pj.write(path, pj.Packing([[1]], 1, pj.Box([3]))):
        with pytest.raises(TypeError, match=f"path is {path!r}; give"):
            call(path)


def test_read_dump_requires_single_frame_if_particle_count_varies():
    assert pj.read(DATA_DIRECTORY / "pour.dump", frame=1).radii.tolist() == [0.5, 0.5, 0.75, 0.75]
    for frame in 0, slice(None):
        with pytest.raises(ValueError, match=r"frame 0.*no particles.*frame="):
            pj.read(DATA_DIRECTORY / "pour.dump", frame=frame)
    with pytest.raises(ValueError, match="from 4 to 6 particles; read one at a time"):
        pj.read(DATA_DIRECTORY / "pour.dump", frame=slice(1, None))


def test_read_dump_takes_computed_size_from_columns(read_text):
    text = make_dump().replace("diameter", "v_size")
    assert_is_three_spheres(read_text("a.dump", text, columns="d x y z type id"))


@pytest.mark.parametrize(
    ("name", "periodic"),
    [
        ("cell_origin.xyz", (True, True, False)),
        ("spec_quoted_pbc_key.xyz", (False,) * 3),
        ("spec_hyphen_key.xyz", (True,) * 3),
        ("spec_lattice3.xyz", (True,) * 3),
        ("spec_dexp.xyz", (True,) * 3),
    ],
)
def test_read_xyz_follows_extended_specification(name, periodic):
    packing = pj.read(DATA_DIRECTORY / name)
    assert (packing.positions[0].tolist(), packing.box.periodic) == ([1, 1, 1], periodic)
    assert (packing.box.lengths.tolist(), packing.radii.tolist()) == ([8] * 3, [0.5] * 2)


@pytest.mark.parametrize(
    "keys",
    [
        '"Lattice" = {8d0 6D0 0.5D+1}',
        'Lattice=[8, 6, 5] old-pbc=F a.origin="1 1 1"',
        r'Lattice="8 6 5" "a pbc=F b" "my key"="say \" pbc=F"',
    ],
)
def test_read_xyz_matches_only_whole_keys(read_text, keys):
    assert_is_three_spheres(read_text("a.xyz", make_xyz(keys)))


def test_read_xyz_returns_disks_for_two_coordinates():
    packing = pj.read(DATA_DIRECTORY / "ovito_xy_only.xyz", radius=[0.3, 0.4])
    np.testing.assert_allclose(packing.positions[0], [1.0654549599, 0.3150742054])
    assert (packing.box.lengths.tolist(), packing.radii[:2].tolist()) == ([8, 8], [0.3, 0.4])


def test_read_xyz_accepts_rows_without_species(read_text):
    table = format_rows(*SIX_POSITIONS.T, SIX_RADII)
    assert_is_six_spheres(read_text("a.xyz", f"6\n\n{table}", **CENTERED_BOX))
    assert_is_six_spheres(read_text("a.xyz", table, **CENTERED_BOX))
    centers = f"6\n\n{format_rows(*SIX_POSITIONS.T)}"
    assert_is_six_spheres(read_text("a.xyz", centers, radius=SIX_RADII, **CENTERED_BOX))
    labeled = f"6\n\n{format_rows('AABBCC', *SIX_POSITIONS.T, SIX_RADII)}"
    assert_is_six_spheres(read_text("a.xyz", labeled, columns="type x y z r", **CENTERED_BOX))


def test_read_xyz_rejects_ambiguous_integer_first_column(read_text):
    box = CENTERED_BOX["box"]
    text = f"6\n\n{format_rows(*SIX_POSITIONS.T.astype(int) + 4, SIX_RADII)}"
    with pytest.raises(ValueError, match=r'"type x y z" or "x y z radius".*columns='):
        read_text("a.xyz", text, box=box, radius=0.5)
    assert_is_six_spheres(read_text("a.xyz", text, box=box, columns="x y z r"))
    typed = f"6\n\n{format_rows([1, 1, 2, 2, 3, 3], *SIX_POSITIONS.T)}"
    assert_is_six_spheres(read_text("a.xyz", typed, radius=[0.5, 0.75, 1], **CENTERED_BOX))
