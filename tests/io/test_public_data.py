"""Files from public repositories, read in place from ../shared/data if that is there."""

from pathlib import Path

import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax import ureg
from packlab_jax.analysis import default_analysis
from packlab_jax.io import extxyz, files, gsd_reader, lammps_dump

DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA_DIRECTORY.is_dir(), reason="the public data are not here")

LAVES = 1, 4800, [13.0639, 14.1421, 13.3333], [0.7756712, 0.95], 0.6090216, 0.7756832
JAMMED = 1, 10_000, [20.0823593086113] * 3
# Frames, N, lengths, smallest and largest diameter, packing fraction, smallest distance.
REFERENCE_PROPERTIES = {
    "cvt/fcc.sph": (1, 4000, [15.66783120191] * 3, 1, 0.5445427, 1.0000072),
    "cvt/mgzn2.sph": LAVES,
    "ase/mgzn2.xyz": LAVES,
    "cvt/crystallizing.sph": (4, 2000, [11.813803] * 3, [0.78, 1], 0.4126974, 0.8541899),
    "cvt/disks.dsk": (1, 10_000, [106.471808599572, 92.207291034104], 1, 0.8, 1.0000022),
    "cvt/sample.lammpstrj": (2, 4, [10, 8, 6], [1, 1.4], 0.0070599, 2.1213203),
    "packing-generation/packing.xyzd": (*JAMMED, 0.9991914, 0.644912, 1),
    "packing-generation/packing_initial.xyzd": (*JAMMED, 1, 0.646479, 0.9779199),
    "freud/Test_Configuration.gsd": (1, 3288, [14.718353] * 3, 1, 0.539949, 1.0000024),
    "freud/fcc.gsd": (1, 1372, [9.899495] * 3, 1, 0.7404804, 0.9999997),
    "freud/sc.gsd": (1, 1000, [10] * 3, 1, 0.5235988, 1),
    "pyscal3/conf.dump": (1, 500, [18.85618, 18.86225, 19.01117], None, None, 1.9338845),
    "pyscal3/conf.bcc.scaled.dump": (1, 2, [2] * 3, None, None, 1.7320508),
    "matscipy/aSi_N64.xyz": (1, 64, [10.627868696752156] * 3, None, None, 2.3012019),
}


@pytest.mark.parametrize("name", REFERENCE_PROPERTIES)
def test_read_matches_reference_properties(name):
    frames, n, lengths, diameters, fraction, closest = REFERENCE_PROPERTIES[name]
    if diameters is None:
        with pytest.raises(ValueError, match=r"no sizes.*radius="):
            pj.read(DATA_DIRECTORY / name)
    packing = pj.read(DATA_DIRECTORY / name, frame=0, radius=None if diameters else 0.8)
    properties = default_analysis.describe_system(packing) | default_analysis.describe_contacts(
        packing
    )
    assert (files.count_frames(DATA_DIRECTORY / name), properties["n"]) == (frames, n)
    assert properties["periodic"] == (True,) * len(lengths)
    np.testing.assert_allclose(properties["lengths"], lengths, 1e-7)
    np.testing.assert_allclose(2 * properties["radius_range"], diameters or 1.6, 1e-7)
    assert properties["smallest_distance"] == pytest.approx(closest, abs=1e-7)
    assert fraction is None or properties["packing_fraction"] == pytest.approx(fraction, abs=1e-7)
    if "initial" in name:
        assert packing.overlaps() == (2412, pytest.approx(0.0220801, abs=1e-7))
    else:
        assert properties["worst_overlap"] <= (1e-5 if name == "freud/fcc.gsd" else 0)


@pytest.mark.parametrize("name", ["cvt/sample.lammpstrj", "freud/fcc.gsd"])
def test_read_returns_valid_start_for_sample(quick_compiles, name):
    """experiments/validation/public_files.py samples them all."""
    start = pj.read(DATA_DIRECTORY / name)
    run = pj.sample(start, 2, chains=1, step_size=0.01, burn_in=0, observables={})
    assert run.final.overlaps().worst <= start.overlaps().worst


def test_read_sorts_and_shifts_rows_and_keeps_varying_box():
    first = pj.read(DATA_DIRECTORY / "pyscal3/conf.dump", radius=0.5).positions[0]
    np.testing.assert_allclose(first, [0.2259, 0.3359, 1.05605], atol=1e-9)
    stack = pj.read(DATA_DIRECTORY / "cvt/crystallizing.sph", frame=slice(None))
    np.testing.assert_array_equal(stack.box.lengths[0, [0, -1], 0], [11.813803, 11.849731])


@pytest.mark.parametrize(
    ("name", "reader", "counts", "volume"),
    [
        ("cvt/sample_triclinic.lammpstrj", lammps_dump, [4, 4], 4 * 4.15 * 4),
        ("freud/hcp.gsd", gsd_reader, [1024], 8 * 6.928203 * 13.063946),
        ("chemfiles/extended.xyz", extxyz, [192, 62, 8], 1823.3093),
    ],
)
def test_read_parses_and_rejects_tilted_box(name, reader, counts, volume):
    frames = [handle.load() for handle in reader.iter_frames(DATA_DIRECTORY / name)]
    assert [len(frame.positions) for frame in frames] == counts
    assert np.linalg.det(frames[0].box.edges) == pytest.approx(volume)
    if reader is lammps_dump:
        np.testing.assert_allclose(frames[0].positions[0], [0.55, 0.44, 0.4])
    with pytest.raises(ValueError, match=r"tilted.*rectangular cell.*box="):
        pj.read(DATA_DIRECTORY / name, frame=0)


def test_read_xyz_requires_single_frame_if_particle_count_varies():
    path = DATA_DIRECTORY / "chemfiles/extended.xyz"
    assert pj.read(path, radius=0.1).positions.shape == (8, 3)
    with pytest.raises(ValueError, match="from 8 to 192 particles"):
        pj.read(path, frame=slice(None))


@pytest.mark.parametrize(("name", "fraction"), [("periodic", 0.29154), ("walled", 0.158666)])
def test_read_npz_opens_packlab_archives(name, fraction):
    packing = pj.read(DATA_DIRECTORY / f"packlab/{name}.npz")
    assert (packing.unit, packing.box.periodic) == (ureg.m, (name == "periodic",) * 3)
    assert packing.packing_fraction == pytest.approx(fraction, abs=1e-6)
