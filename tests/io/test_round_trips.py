"""Files from `write`, read back by `read`, by gsd and by ASE."""

import gzip
import os

import ase.io
import chex
import gsd.hoomd
import numpy as np
import pint
import pytest

import packlab_jax as pj
from packlab_jax import monte_carlo, ureg
from packlab_jax.packing import strip_units
from tests.helpers import place_spheres
from tests.io.samples import DATA_DIRECTORY

SUFFIXES = [".gsd", ".xyz", ".lammpstrj"]
SPECIES = np.array([0, 3, 3, 0, 12, 0])
RADII = np.array([0.5, 0.3, 0.3, 0.5, 0.1, 1 / 3])


def make_mixture(periodic=(True, False, True), scale=1, seed=0):
    lengths = np.array([19.1, 7.3, 5.7])[: len(periodic)]
    positions = place_spheres(RADII, lengths, periodic, seed)
    return pj.Packing(positions * scale, RADII * scale, pj.Box(lengths * scale, periodic), SPECIES)


def assert_same_packing(actual, expected, rtol=0):
    assert (actual.unit, actual.box.boundary) == (expected.unit, expected.box.boundary)
    chex.assert_trees_all_equal_shapes_and_dtypes(strip_units(actual), strip_units(expected))
    chex.assert_trees_all_close(strip_units(actual), strip_units(expected), rtol=rtol, atol=0)


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".data", ".txt"])
@pytest.mark.parametrize("periodic", [(False,), (True,), (True, False), (False, True, True)])
@pytest.mark.parametrize("scale", [1, 1e-7 * ureg.m, 100 * ureg.nm, 1 * ureg.mm])
def test_write_round_trips_bit_for_bit(tmp_path, suffix, periodic, scale):
    path = tmp_path / f"a{suffix}"
    packing = make_mixture(periodic, scale)
    pj.write(path, packing)
    assert_same_packing(pj.read(path), packing)


@pytest.mark.parametrize("periodic", [True, False])
@pytest.mark.parametrize("scale", [1, 1e-7 * ureg.m, 100 * ureg.nm])
def test_write_npz_round_trips_through_load_packing(tmp_path, periodic, scale):
    path = tmp_path / "a.NPZ"
    packing = make_mixture((periodic,) * 3, scale)
    pj.write(path, packing)
    assert_same_packing(pj.read(path), packing, 1e-15)
    loaded = monte_carlo.load_packing(path)
    np.testing.assert_allclose(loaded.radii.m_as("m"), RADII * (1 if scale == 1 else 1e-7))
    loaded.save(path)
    assert_same_packing(pj.read(path), loaded.to_packing())


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".npz"])
def test_write_adds_no_overlap_to_touching_spheres_in_meters(tmp_path, suffix):
    """So far from the origin, float32 would move them by 1e-4 of a diameter."""
    row = (2.9e-4 + 1.0000001e-7 * np.arange(30))[:, None] * [1, 0, 0] + [0, 1e-5, 1e-5]
    packing = pj.Packing(row * ureg.m, 50e-9 * ureg.m, pj.Box(np.full(3, 3e-4) * ureg.m))
    path = tmp_path / f"a{suffix}"
    pj.write(path, packing)
    assert pj.read(path).overlaps().count == 0
    pj.read(path).to_state()


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".data", ".txt"])
def test_write_preserves_dimension_and_single_species_of_monolayer(tmp_path, suffix):
    monolayer = pj.Packing([[1, 1, 0], [3, 3, 0]], [0.5, 0.4], pj.Box([8, 8, 1]), [0, 0])
    path = tmp_path / f"a{suffix}"
    pj.write(path, monolayer)
    assert_same_packing(pj.read(path), monolayer)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_write_round_trips_frames_with_varying_box_radii_and_species(tmp_path, suffix):
    scales = np.array([1, 1.5, 1, 2])[:, None]
    base = make_mixture()
    box = pj.Box(base.box.lengths * scales, base.box.periodic)
    species = np.array([SPECIES, SPECIES[::-1], SPECIES, 0 * SPECIES])
    stack = pj.Packing(base.positions * scales[..., None], RADII * scales, box, species)
    path = tmp_path / f"a{suffix}"
    pj.write(path, stack)
    assert_same_packing(pj.read(path, frame=slice(None)), stack[None])
    assert_same_packing(pj.read(path), stack[-1])
    for frame in 0, 2, -3, slice(1, 3), slice(None, None, -1), slice(-2, 99), slice(0, 99, 3):
        expected = stack[frame][None] if isinstance(frame, slice) else stack[frame]
        np.testing.assert_array_equal(pj.read(path, frame=frame).positions, expected.positions)
    for frame in 4, -5, slice(4, None):
        with pytest.raises(ValueError, match="has frames 0 to 3"):
            pj.read(path, frame=frame)


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".data", ".txt"])
@pytest.mark.parametrize("dim", [2, 3])
def test_write_round_trips_open_box(tmp_path, suffix, dim):
    lengths = np.array([4.0, 3, 2])[:dim]
    packing = pj.Packing([0 * lengths, lengths], [0.5, 0.75], pj.Box.open(lengths))
    path = tmp_path / f"a{suffix}"
    pj.write(path, packing)
    assert_same_packing(pj.read(path), packing)


@pytest.mark.parametrize("suffix", [".xyz", ".dump", ".data", ".txt", ".csv", ".pos"])
def test_write_gzip_compresses_plain_text(tmp_path, suffix):
    packing = make_mixture()
    plain = tmp_path / f"a{suffix}"
    compressed = tmp_path / f"a{suffix}.GZ"
    pj.write(plain, packing)
    pj.write(compressed, packing)
    assert gzip.decompress(compressed.read_bytes()) == plain.read_bytes()
    assert_same_packing(pj.read(compressed, box=packing.box), pj.read(plain, box=packing.box))


@pytest.mark.parametrize("name", ["gsd", "XYZ", ".dump", "data", "txt"])
def test_write_and_read_format_overrides_file_name(tmp_path, name):
    path = tmp_path / "a.npz"
    pj.write(path, make_mixture(), format=name)
    assert_same_packing(pj.read(path, format=name), make_mixture())


@pytest.mark.parametrize("name", sorted(os.listdir(DATA_DIRECTORY / "previous_writer")))
def test_read_opens_files_of_previous_writer(name):
    """The first centre lies beyond a wall, and the diameter is GSD's default."""
    is_periodic = name == "periodic.npz"
    positions = np.array([[1, 1, 4.75 if is_periodic else -0.25], [3, 2, 1.5], [5, 4, 2.5]])
    box = pj.Box(np.array([8.0, 6, 5]) * ureg.nm, [True, True, is_periodic])
    expected = pj.Packing(positions * ureg.nm, 0.5 * ureg.nm, box, [0, 3, 0])
    assert_same_packing(pj.read(DATA_DIRECTORY / "previous_writer" / name), expected, 1e-15)


@pytest.mark.parametrize("periodic", [True, False])
@pytest.mark.parametrize("scale", [0.1, 50 * ureg.nm])
def test_write_npz_shrinks_touching_spheres_for_exact_overlap_test(tmp_path, periodic, scale):
    centers = np.indices((4, 4, 4)).reshape(3, -1).T + 0.5
    packing = pj.Packing(centers * scale, 0.5 * scale, pj.Box(np.full(3, 4.0) * scale, periodic))
    path = tmp_path / "a.npz"
    pj.write(path, packing)
    with np.load(path) as stored:
        positions = stored["positions_m"]
        radii = stored["radii_m"]
        lengths = stored["box_lengths_m"]
    first, second = np.triu_indices(64, 1)
    gaps = positions[first] - positions[second]
    gaps -= periodic * lengths[0] * np.round(gaps / lengths[0])
    assert ((gaps**2).sum(1) >= (radii[first] + radii[second]) ** 2).all()
    assert radii[0] <= positions.min() and positions.max() <= lengths[0] - radii[0]
    np.testing.assert_allclose(radii, lengths[0] / 8, 1e-13)
    assert_same_packing(pj.read(path), packing, 1e-15)


def test_write_xyz_assigns_one_element_per_species(tmp_path):
    path = tmp_path / "a.xyz"
    pj.write(path, make_mixture())
    np.testing.assert_array_equal(ase.io.read(path).numbers, SPECIES + 1)
    positions = np.arange(120.0)[:, None]
    packing = pj.Packing(positions, 0.5, pj.Box([120]), np.arange(120))
    pj.write(path, packing)
    np.testing.assert_array_equal(ase.io.read(path).numbers, [*range(1, 101), *[0] * 20])
    assert_same_packing(pj.read(path), packing)


def test_write_gsd_logs_no_warning_for_shared_radius(tmp_path, caplog):
    pj.write(tmp_path / "a.gsd", pj.Packing([[1], [3]], 0.5, pj.Box([7])))
    assert not caplog.records


def test_write_concatenates_chains_and_wraps_positions(tmp_path):
    positions = np.arange(6.0).reshape(2, 3, 1, 1) * 3 - 4
    path = tmp_path / "a.xyz"
    pj.write(path, pj.Packing(positions, 0.5, pj.Box([7])))
    packing = pj.read(path, frame=slice(None))
    np.testing.assert_array_equal(packing.positions, positions.reshape(1, 6, 1, 1) % 7)
    assert packing.radii.shape == (1,)


def test_write_converts_units_of_other_registries(tmp_path):
    other = pint.UnitRegistry()
    other.formatter.default_format = "~P"
    other.define("bead = 70 nm")
    for unit, stored in (other.um, ureg.um), (other.bead, ureg.m):
        path = tmp_path / "a.xyz"
        packing = make_mixture(scale=1 * unit)
        pj.write(path, packing)
        assert pj.read(path).unit == stored
        np.testing.assert_allclose(pj.read(path).radii.m_as("m"), packing.radii.m_as("m"), 1e-14)


@pytest.mark.parametrize("periodic", [(True, False), (True, False, True)])
def test_write_gsd_is_readable_by_gsd(tmp_path, periodic):
    packing = make_mixture(periodic)
    dim = len(periodic)
    moved = [packing.positions, make_mixture(periodic, seed=1).positions.copy()]
    moved[1][0, 0] = np.nextafter(19.1, 0)
    path = tmp_path / "a.gsd"
    pj.write(path, pj.Packing(moved, RADII, packing.box, SPECIES))
    with gsd.hoomd.open(path) as file:
        for frame, positions in zip(file, moved, strict=True):
            box = frame.configuration.box
            particles = frame.particles
            assert frame.configuration.dimensions == dim
            np.testing.assert_allclose(box, np.pad(packing.box.lengths, (0, 6 - dim)), 1e-7)
            np.testing.assert_allclose(
                particles.position[:, :dim] + box[:dim] / 2, positions, 0, 3e-6
            )
            assert particles.position[:, 0].max() < box[0] / 2
            np.testing.assert_allclose(particles.diameter, 2 * RADII, 1e-7)
            assert [particles.types[k] for k in particles.typeid] == list("ADDAMA")


def test_read_gsd_ignores_stale_float64_log(tmp_path):
    path = tmp_path / "a.gsd"
    packing = make_mixture(scale=1 * ureg.nm)
    pj.write(path, packing)
    with gsd.hoomd.open(path, "r+") as file:
        frame = file[0]
        frame.particles.position = frame.particles.position / 2
        file.append(frame)
    edited = pj.read(path)
    middle = packing.box.lengths.m / 2
    assert (edited.unit, edited.box.periodic) == (ureg.nm, packing.box.periodic)
    np.testing.assert_allclose(edited.positions.m, (packing.positions.m + middle) / 2, 1e-6)


@pytest.mark.parametrize(
    ("suffix", "ase_format"), [(".xyz", "extxyz"), (".dump", "lammps-dump-text")]
)
@pytest.mark.parametrize("periodic", [(True, False), (True, False, True)])
def test_write_is_readable_by_ase(tmp_path, suffix, ase_format, periodic):
    packing = make_mixture(periodic, 1 * ureg.angstrom)
    dim = len(periodic)
    path = tmp_path / f"a{suffix}"
    pj.write(path, packing[None][[0, 0]])
    _, atoms = ase.io.read(path, ":", ase_format)
    np.testing.assert_allclose(atoms.positions[:, :dim], packing.positions.m, 1e-12)
    np.testing.assert_allclose(atoms.cell[:dim, :dim], np.diag(packing.box.lengths.m), 1e-12)
    assert tuple(atoms.pbc[:dim]) == periodic
    np.testing.assert_array_equal(atoms.arrays["type"], SPECIES + (suffix == ".dump"))
    if suffix == ".xyz":
        np.testing.assert_array_equal(atoms.arrays["radius"], RADII)
        ase.io.write(path, atoms)
        assert_same_packing(pj.read(path), packing, 1e-6)


@pytest.mark.parametrize(
    ("name", "packing", "message"),
    [
        ("a.npz", make_mixture((True, True)), "of spheres.*.gsd"),
        ("a.npz", make_mixture(), "walls on all axes or none"),
        ("a.npz", make_mixture((True,) * 3)[None][[0, 0]], "one configuration"),
        ("a.npz", pj.Packing([[1, 1, 1]], 1, pj.Box.open([3, 3, 3])), "not an open one"),
        ("a.data", make_mixture()[None][[0, 0]], "one configuration"),
        ("a.pos", make_mixture()[None][[0, 0]], "one configuration"),
        ("a.txt", pj.Packing([[[1]], [[1]]], 1, pj.Box([[3], [4]])), "box that changes"),
        ("a.sph", make_mixture(), "must end in one of .gsd"),
        ("a.gsd", make_mixture()[None][:0], "no configuration to write"),
        ("a.gsd", pj.Packing([[1]], 1, pj.Box([3]), [2**30]), "species go up to"),
        ("a.gsd", [[1.0]], "give a Packing"),
    ],
)
def test_write_keeps_old_file_on_invalid_packing(tmp_path, name, packing, message):
    path = tmp_path / name
    path.write_text("old")
    error_type = ValueError if isinstance(packing, pj.Packing) else TypeError
    with pytest.raises(error_type, match=message):
        pj.write(path, packing)
    assert (os.listdir(tmp_path), path.read_text()) == ([name], "old")


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".npz"])
def test_write_keeps_old_file_on_full_disk(tmp_path, full_disk, suffix):
    path = tmp_path / f"a{suffix}"
    path.write_text("old")
    with pytest.raises(OSError, match=path.name), full_disk(200):
        pj.write(path, make_mixture((True,) * 3))
    assert (os.listdir(tmp_path), path.read_text()) == ([path.name], "old")
