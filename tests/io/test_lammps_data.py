"""LAMMPS's data files."""

import pytest

import packlab_jax as pj
from packlab_jax import ureg
from tests.io.samples import (
    DATA_DIRECTORY,
    LENGTHS,
    POSITIONS,
    RADII,
    SPECIES,
    assert_is_six_spheres,
    assert_is_three_spheres,
    format_rows,
    make_data_file,
)

HEADER = make_data_file().partition("Atoms")[0]


def test_read_data_opens_sample_files():
    assert_is_six_spheres(pj.read(DATA_DIRECTORY / "spheres.data"))
    packing = pj.read(DATA_DIRECTORY / "sphere.data")
    assert (packing.positions.shape, packing.unit) == ((64, 3), ureg.um)
    assert (packing.box.lengths.m.tolist(), packing.box.periodic) == ([8] * 3, (True,) * 3)
    assert packing.positions.m[:2].tolist() == [[1, 1, 1], [3, 1, 1]]


@pytest.mark.parametrize(
    "text",
    [
        make_data_file(suffix="0 -1 2"),
        make_data_file(suffix="# a comment") + "\nVelocities\n\n1 0 0 0\n",
        make_data_file(sections="Masses\n\n1 1.0\n2 2.0 # Kr\n\nPair Coeffs # lj/cut\n\n1 1 1\n\n"),
        make_data_file(types="ZAZ", sections="Atom Type Labels\n\n1 Z\n2 A\n\n"),
        make_data_file().replace("A title", "").replace("3 atoms", "3\tatoms # all"),
        make_data_file().replace("zhi\n", "zhi\n0 0 0 xy xz yz\n"),
        make_data_file().replace(
            "0 8 xlo xhi\n0 6 ylo yhi\n0 5 zlo zhi", "8 0 0 avec\n0 6 0 bvec\n0 0 5 cvec"
        ),
        HEADER + "Atoms # sphere\n\n" + "".join(make_data_file().splitlines(True)[:-4:-1]),
    ],
    ids=["images", "comments", "sections", "labels", "no title", "no tilt", "vectors", "unsorted"],
)
def test_read_data_accepts_variants(read_text, text):
    assert_is_three_spheres(read_text("a.lmp", text))


@pytest.mark.parametrize("name", ["data.melt", "a.txt", "a"])
def test_read_infers_data_format_from_header(read_text, name):
    assert_is_three_spheres(read_text(name, make_data_file()))


def test_read_data_requires_unambiguous_atom_style(read_text):
    with pytest.raises(ValueError, match=r"no style.*columns="):
        read_text("a.data", make_data_file(style=""))
    assert_is_three_spheres(
        read_text("a.data", make_data_file(style=""), columns="id type d _ x y z")
    )
    full = (
        HEADER
        + "Atoms # full\n\n"
        + format_rows([1, 2, 3], [9] * 3, SPECIES + 1, [1] * 3, *POSITIONS.T)
    )
    atomic = HEADER + "Atoms\n\n" + format_rows([0] * 3, SPECIES + 1, *POSITIONS.T)
    for text in full, atomic:
        with pytest.raises(ValueError, match=r"no sizes.*radius="):
            read_text("a.data", text)
        assert_is_three_spheres(read_text("a.data", text, radius=[0.5, 0.75]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_data_file().replace("zhi\n", "zhi\n1 0 0 xy xz yz\n"), "tilted"),
        (make_data_file().replace("3 atoms", "4 atoms"), "3 of 4 particles"),
        (make_data_file().replace("3 atoms", "2 atoms"), "more rows than the 2"),
        (make_data_file().replace("3 atoms", ""), "such as '64 atoms'"),
        (make_data_file().replace("0 8 xlo xhi", ""), "no box.*box="),
        (make_data_file(style=" # ellipsoid"), "unsupported style 'ellipsoid'"),
        (make_data_file(style=" # atomic"), "7 columns, which the style atomic does not have"),
        ("x y z r\n1 1 1 0.5\n", 'for a table, pass format="txt"'),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_read_data_rejects_malformed_file(read_text, text, message):
    with pytest.raises(ValueError, match=message):
        read_text("a.data", text)


def test_write_data_uses_sphere_style(tmp_path):
    path = tmp_path / "a.data"
    pj.write(path, pj.Packing(POSITIONS, RADII, pj.Box(LENGTHS)))
    assert path.read_text().partition("\n")[2] == (
        "\n3 atoms\n2 atom types\n\n0.0 8.0 xlo xhi\n0.0 6.0 ylo yhi\n0.0 5.0 zlo zhi\n"
        "\nAtoms # sphere\n\n"
        "1 1 1.0 1.0 1.0 1.5 1.25 0 0 0\n"
        "2 2 1.5 1.0 7.5 0.75 2.5 0 0 0\n"
        "3 1 1.0 1.0 4.0 4.5 0.625 0 0 0\n"
    )
