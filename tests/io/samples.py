"""Two reference configurations, of three and six spheres, and their text in several formats."""

from pathlib import Path

import chex
import numpy as np

import packlab_jax as pj
from packlab_jax.packing import strip_units
from packlab_jax.states.validation import PackingArrays

DATA_DIRECTORY = Path(__file__).parent / "data"
LENGTHS = np.array([8.0, 6.0, 5.0])
POSITIONS = np.array([[1.0, 1.5, 1.25], [7.5, 0.75, 2.5], [4.0, 4.5, 0.625]])
RADII = np.array([0.5, 0.75, 0.5])
SPECIES = np.array([0, 1, 0])
IMAGES = np.array([[0, 0, 0], [-3, 1, 0], [2, 0, -7]])


def format_rows(*columns):
    return "".join(" ".join(map(str, row)) + "\n" for row in zip(*columns, strict=True))


def make_dump(
    names="x y z", values=POSITIONS, low=(0, 0, 0), lengths=LENGTHS, flags="pp pp pp", step=0
):
    order = [2, 0, 1]
    table = format_rows(2 * RADII[order], *values[order].T, SPECIES[order] + 1, [90, 4, 17])
    return (
        f"ITEM: TIMESTEP\n{step}\nITEM: NUMBER OF ATOMS\n3\nITEM: BOX BOUNDS {flags}\n"
        f"{format_rows(low, low + lengths)}ITEM: ATOMS diameter {names} type id\n{table}"
    )


def make_xyz(keys='Lattice="8 0 0 0 6 0 0 0 5"', values=POSITIONS):
    table = format_rows(["Ar", "Kr", "Ar"], *values.T, ['"a b"'] * 3, RADII)
    return f"3\n{keys} Properties=species:S:1:pos:R:3:note:S:1:radius:R:1 Flag\n{table}"


def make_sph(values=POSITIONS + IMAGES * LENGTHS):
    return f"& 3\n# a comment\n8 6 5\n{format_rows('aba', *values.T, RADII)}"


def make_data_file(style=" # sphere", types=SPECIES + 1, suffix="", sections=""):
    table = format_rows([1, 2, 3], types, 2 * RADII, [1] * 3, *POSITIONS.T, [suffix] * 3)
    return (
        "A title\n\n3 atoms\n2 atom types\n0 8 xlo xhi\n0 6 ylo yhi\n0 5 zlo zhi\n\n"
        f"{sections}Atoms{style}\n\n{table}"
    )


TEXTS_BY_SUFFIX = {".dump": make_dump(), ".xyz": make_xyz(), ".sph": make_sph()}

SIX_POSITIONS = np.array([[-2, 0, 0], [2, 0, 0], [0, -2, 0], [0, 2, 0], [0, 0, -2], [0, 0, 2.0]])
SIX_RADII = np.repeat([0.5, 0.75, 1], 2)
CENTERED_BOX = {"box": pj.Box([8, 8, 8]), "origin": -4}


def assert_is_six_spheres(packing):
    """Assert that `packing` is the six spheres, in a box from -4 to 4."""
    arrays = strip_units(packing)
    np.testing.assert_allclose(arrays.positions, SIX_POSITIONS + 4, atol=1e-12)
    np.testing.assert_allclose(arrays.radii, SIX_RADII)
    np.testing.assert_allclose(arrays.lengths, 8)
    np.testing.assert_allclose(packing.packing_fraction, 0.0253107, atol=1e-7)


def assert_is_three_spheres(packing, dim=3, periodic=True, atol=1e-12):
    expected = PackingArrays(POSITIONS[:, :dim], RADII, LENGTHS[:dim], SPECIES)
    chex.assert_trees_all_close(strip_units(packing), expected, rtol=0, atol=atol)
    assert packing.box.periodic == tuple(np.broadcast_to(periodic, dim))
