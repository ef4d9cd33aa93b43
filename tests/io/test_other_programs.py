"""Files as other programs, and people, save them."""

import gsd.fl
import gsd.hoomd
import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax import ureg
from tests.io.samples import (
    IMAGES,
    LENGTHS,
    POSITIONS,
    RADII,
    SPECIES,
    TEXTS_BY_SUFFIX,
    assert_is_three_spheres,
    make_dump,
    make_sph,
    make_xyz,
)

LOW = np.array([-3.5, 100.0, -2.5])
FLAT = POSITIONS * [1, 1, 0]


@pytest.mark.parametrize(
    ("names", "values"),
    [
        ("x y z", POSITIONS + LOW),
        ("xs ys zs", POSITIONS / LENGTHS),
        ("xu yu zu", POSITIONS + LOW + IMAGES * LENGTHS),
        ("xu yu z", POSITIONS + LOW + IMAGES * LENGTHS * [1, 1, 0]),
        ("x ys zu", np.where([0, 1, 0], POSITIONS / LENGTHS, POSITIONS + LOW)),
        ("zsu ysu xsu", (POSITIONS / LENGTHS + IMAGES)[:, ::-1]),
    ],
)
def test_read_dump_accepts_all_coordinate_styles(read_text, names, values):
    assert_is_three_spheres(read_text("dump.melt", make_dump(names, values, LOW)))


def test_read_dump_accepts_optional_header_items(read_text):
    timed = (
        "ITEM: UNITS\nmicro\nITEM: TIME\n0.5\n"
        + make_dump()
        + "ITEM: TIME\n1\n"
        + make_dump(step=9)
    )
    assert read_text("a.dump", timed).unit == ureg.um
    assert_is_three_spheres(
        read_text("a.dump", make_dump(flags="pp fs ff")), periodic=(True, False, False)
    )
    untilted = make_dump(flags="xy xz yz pp pp pp")
    general = make_dump(flags="abc origin pp pp pp")
    for k, side in enumerate(LENGTHS):
        untilted = untilted.replace(f"\n0 {side}\n", f"\n0 {side} 0\n")
        general = general.replace(f"\n0 {side}\n", f"\n{'0 ' * k}{side}{' 0' * (3 - k)}\n")
    assert_is_three_spheres(read_text("a.dump", untilted))
    assert_is_three_spheres(read_text("a.dump", general))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.dump", make_dump(values=FLAT, low=(0, 0, -0.5), lengths=np.array([8, 6, 1]))),
        ("a.dump", make_dump(values=FLAT, low=(0, 0, -0.119), lengths=np.array([8, 6, 0.238]))),
        (
            "a.dump",
            make_dump("xs ys zs", FLAT / LENGTHS + [0, 0, 0.5], (1, 2, -1), np.array([8, 6, 2])),
        ),
        ("a.dump", make_dump(values=FLAT, low=(0, 0, -5), lengths=np.array([8, 6, 10]))),
        ("a.dump", make_dump("xu yu", FLAT[:, :2], (0, 0, -0.5), np.array([8, 6, 1]))),
        ("a.xyz", make_xyz('Lattice="8 0 0 0 6 0 0 0 0" pbc="T T F"', FLAT)),
        ("a.xyz", make_xyz("Lattice=[[8, 0, 0], [0, 6, 0], [0, 0, 1]] pbc = [T, T, F]", FLAT)),
        ("a.dsk", make_sph()),
    ],
)
def test_read_infers_two_dimensions(read_text, name, text):
    assert_is_three_spheres(read_text(name, text), dim=2)


def test_read_dump_expands_shrink_wrapped_faces(read_text):
    tight = make_dump(low=(0, 0, 0.625), lengths=np.array([8, 6, 1.875]), flags="pp pp ss")
    packing = read_text("a.dump", tight)
    assert (packing.box.lengths[2], packing.overlaps().count) == (0.5 + 1.875 + 0.75, 0)


def test_read_dump_assigns_radii_to_present_types(read_text):
    group = make_dump().replace(" 2 17", " 5 17").replace(" 1 90", " 3 90").replace(" 1 4", " 3 4")
    assert read_text("a.dump", group, radius=[0.1, 0.2]).radii.tolist() == [0.1, 0.2, 0.1]


def test_read_infers_three_dimensions_for_monolayer_in_deep_box(read_text):
    assert read_text("a.dump", make_dump(values=FLAT)).positions.shape == (3, 3)
    slit = make_xyz('Lattice="8 0 0 0 6 0 0 0 2" pbc="T T F"', FLAT + np.array([0, 0, 1]))
    assert read_text("a.xyz", slit).box.periodic == (True, True, False)


def test_read_xyz_applies_origin_key(read_text):
    keys = 'lattice="8 0 0 0 6 0 0 0 5" Origin="-3.5 100 -2.5" pbc="F true F" note="pbc=T"'
    assert_is_three_spheres(
        read_text("a.xyz", make_xyz(keys, POSITIONS + LOW)), periodic=(False, True, False)
    )


@pytest.mark.parametrize("suffix", TEXTS_BY_SUFFIX)
@pytest.mark.parametrize(
    "convert_text",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace("\n", "  \n  "),
        lambda text: text + "\n \n\n",
        lambda text: text.rstrip(),
    ],
    ids=["CRLF", "CR", "BOM", "tabs", "padded", "blank lines", "no last newline"],
)
def test_read_accepts_whitespace_and_line_ending_variants(read_text, suffix, convert_text):
    assert_is_three_spheres(
        read_text(
            f"A{suffix.upper()}",
            convert_text(TEXTS_BY_SUFFIX[suffix] + "\n" + TEXTS_BY_SUFFIX[suffix]),
        )
    )


def test_read_numbers_species_consistently_across_frames(read_text):
    both = read_text("a.sph", make_sph() + make_sph().replace("\na ", "\nc "), frame=slice(None))
    np.testing.assert_array_equal(both.species, [[[0, 1, 0], [2, 1, 2]]])
    assert_is_three_spheres(
        read_text("a.xyz", make_xyz().replace("Kr", "Ar"))
    )  # now by their radii


def test_read_takes_missing_box_and_radii_from_arguments(read_text):
    bare = "3\nIt's a comment\n" + "".join(
        f"{label} {x} {y} {z}\n" for label, (x, y, z) in zip("ABA", POSITIONS, strict=True)
    )
    box = pj.Box(LENGTHS, False)
    for radius in RADII, [0.5, 0.75]:
        assert_is_three_spheres(read_text("a.xyz", bare, radius=radius, box=box), periodic=False)
    in_nm = read_text(
        "a.xyz", bare, radius=5 * ureg.angstrom, box=pj.Box(LENGTHS * ureg.nm), unit="nm"
    )
    np.testing.assert_allclose(in_nm.radii.m, 0.5)
    for options, error_type, message in [
        ({"radius": 1}, ValueError, "no box.*box="),
        ({"box": box}, ValueError, "no sizes.*radius="),
        ({"box": LENGTHS}, TypeError, "must be one Box"),
        ({"box": pj.Box([8, 6]), "radius": 1}, ValueError, "particles differ in z"),
        ({"box": box, "radius": [1] * 4}, ValueError, "each of the 2 species"),
        ({"box": box, "radius": 0}, ValueError, "above zero"),
        ({"box": box, "radius": 1 * ureg.nm}, TypeError, "the file has none.*unit="),
        ({"box": box, "radius": 1, "unit": ureg.nm}, TypeError, "box is plain numbers"),
        ({"unit": 100 * ureg.nm}, TypeError, "with no number"),
        ({"unit": "s"}, ValueError, "'s' is not a unit of length"),
    ]:
        with pytest.raises(error_type, match=message):
            read_text("a.xyz", bare, **options)


def write_hoomd_file(path, box, positions, dimensions=None, **particles):
    frame = gsd.hoomd.Frame()
    frame.configuration.dimensions = dimensions
    frame.configuration.box = box
    given = {"N": 3, "position": positions, "typeid": SPECIES, "types": ["A", "B"]} | particles
    vars(frame.particles).update(given)
    with gsd.hoomd.open(path, "w") as file:
        file.extend([frame, frame])
    return path


@pytest.mark.parametrize(("depth", "dimensions"), [(0, None), (1, 2), (1, None)])
def test_read_gsd_returns_disks_for_flat_box(tmp_path, depth, dimensions):
    box = [8, 6, depth, 0, 0, 0]
    centered = FLAT - [4, 3, 0]
    path = write_hoomd_file(tmp_path / "a.gsd", box, centered, dimensions, diameter=2 * RADII)
    assert_is_three_spheres(pj.read(path), dim=2)


def test_read_gsd_takes_sizes_from_shapes(tmp_path):
    path = tmp_path / "a.gsd"
    arguments = path, [*LENGTHS, 0, 0, 0], POSITIONS - LENGTHS / 2
    spheres = [{"type": "Sphere", "diameter": size} for size in (1, 1.5)]
    assert_is_three_spheres(pj.read(write_hoomd_file(*arguments, diameter=2 * RADII)))
    assert_is_three_spheres(pj.read(write_hoomd_file(*arguments, type_shapes=spheres)))
    with pytest.raises(ValueError, match=r"not spheres.*radius="):
        pj.read(write_hoomd_file(*arguments, type_shapes=[{"type": "Cylinder", "diameter": 1}] * 2))
    with pytest.raises(ValueError, match=r"no sizes.*do not confirm.*radius="):
        pj.read(write_hoomd_file(*arguments))
    with gsd.fl.open(path, "r+") as file:
        file.write_chunk("state/hpmc/sphere/radius", np.float32([0.5, 0.75]))
        file.end_frame()
    assert_is_three_spheres(pj.read(path))


def test_read_xyzd_takes_box_and_scale_from_sidecar_files(tmp_path):
    path = tmp_path / "packing.xyzd"
    nfo = tmp_path / "packing.nfo"
    conf = tmp_path / "generation.conf"
    np.column_stack([POSITIONS, 2 * RADII]).tofile(path)
    with pytest.raises(ValueError, match=r"no box.*generation.conf.*box="):
        pj.read(path)
    conf.write_bytes(b"\xef\xbb\xbfParticles count: 3\r\nPacking size:\t8 6 5\r\n")
    sample = pj.read(path)
    assert_is_three_spheres(sample)

    eta = sample.packing_fraction
    nfo.write_text(
        f" Theoretical Porosity: {1 - 8 * eta}\nFinal Porosity: {1 - eta} (Tolerance: 1)"
    )
    assert_is_three_spheres(pj.read(path))  # already rescaled
    np.column_stack([POSITIONS, 4 * RADII]).tofile(path)
    assert_is_three_spheres(pj.read(path))

    conf.write_text("Packing size: 8 6 5\nBoundaries mode: 2\n")
    with pytest.raises(ValueError, match="boundaries mode is 2"):
        pj.read(path)
    conf.write_text("Particles count: 4\nPacking size: 8 6 5\n")
    with pytest.raises(ValueError, match=r"3 spheres.*for 4: it is truncated"):
        pj.read(path)
