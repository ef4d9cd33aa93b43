"""Files that are truncated, malformed or corrupt."""

import re
import tracemalloc

import gsd.fl
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packlab_jax as pj
from packlab_jax.packing import strip_units
from tests.io.samples import (
    LENGTHS,
    POSITIONS,
    RADII,
    TEXTS_BY_SUFFIX,
    make_dump,
    make_sph,
    make_xyz,
)

SAMPLE = pj.Packing(POSITIONS / 3, RADII / 3, pj.Box(LENGTHS), [0, 1, 13])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.xyz",
            make_xyz() + make_xyz().replace("0.75 2.5", "0,75 2.5"),
            "frame 1: line 9: y is '0,75'",
        ),
        ("a.xyz", make_xyz().replace("7.5", "nan"), "line 4: x is 'nan'"),
        ("a.xyz", make_xyz().replace("7.5 ", ""), "line 4: expected 6 columns, but found 5"),
        ("a.xyz", make_xyz().replace("3\n", "2\n", 1), "frame 0: line 5: .*more rows than the 2"),
        (
            "a.xyz",
            make_xyz() + make_xyz().rpartition("Ar")[0],
            "frame 1: line 9: .*2 of 3.*truncated",
        ),
        ("a.xyz", make_xyz('Lattice="8 6"'), "line 2: expected a Lattice of nine"),
        (
            "a.xyz",
            make_xyz('Lattice="8 0 0 1 6 0 0 0 5"'),
            r"tilted.*\(1, 6, 0\).*rectangular cell",
        ),
        ("a.xyz", make_xyz().replace("pos:R:3", "pos:R:4"), "lacks pos:R:3"),
        ("a.xyz", make_xyz().replace("note:S:1", "note:S:999999999"), "columns; the limit"),
        ("a.xyz", make_xyz("pbc=maybe"), "pbc is 'maybe'"),
        ("a.xyz", make_xyz("length_unit=m**9**9**9**9"), "not a unit of length"),
        ("a.xyz", make_xyz().replace(" 0.75\n", " -0.75\n"), r"radii\[1\] is -0.75"),
        ("a.xyz", "1\n\nA 0 0 0 0.5\n", "line 3: expected 4 columns.*Properties="),
        ("dump.a.gz", "text", "gzip data is corrupt"),
        ("a.gsd.gz", "text", "only text formats are gzipped"),
        ("a.xyz", "0\n\n", "no particles"),
        ("a.xyz", "\n", "is empty"),
        ("a.data", "", "is empty"),
        ("a.xyz", make_xyz().encode("utf-16"), "not UTF-8"),
        ("a.dump", make_dump().replace(" 17\n", " 4\n"), "two atoms have the id 4"),
        ("a.dump", make_dump().replace(" 17\n", " 1.5\n"), "line 12: id is '1.5'.*whole number"),
        ("a.dump", make_dump("vx vy vz"), "line 9: expected columns x y z"),
        ("a.dump", make_dump(flags="pp pp"), "line 5: the boundaries"),
        ("a.dump", make_dump().replace("OF ATOMS", "OF ENTRIES"), "line 3: expected an ITEM"),
        ("a.dump", make_dump() + "ITEM: TIMESTEP\n", "frame 1: line 13: .*truncated"),
        ("a.dump", make_dump(lengths=-LENGTHS), "side.* is -8.0"),
        ("a.sph", make_sph().replace("8 6 5", "ball 9"), "ball.*box="),
        ("a.sph", "2\n9 9 9\na 1 1 1 0.475000000\na 3 3 3 0.4", "line 4: the last number"),
        ("a.xyzd", bytes(33), "33 bytes.*truncated"),
        ("a.gsd", "text" * 99, "is not GSD"),
        ("a.npz", "text", "not a readable PackLab archive"),
        ("a.pdb", "text", "must end in one of"),
    ],
    ids=lambda value: value if len(value) < 45 else "",
)
def test_read_reports_cause_of_malformed_file(tmp_path, name, text, message):
    path = tmp_path / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        pj.read(path)


def test_read_returns_frames_before_truncation(tmp_path):
    path = tmp_path / "a.dump"
    path.write_text((make_dump() * 3)[:-30])
    assert pj.read(path, frame=slice(2)).shape == (1, 2)
    with pytest.raises(ValueError, match=r"frame 2.*truncated.*frames before it"):
        pj.read(path)


@pytest.mark.parametrize("suffix", [".gsd", ".xyz", ".dump", ".npz", ".data", ".npy", ".xyz.gz"])
def test_read_rejects_any_truncation_of_written_file(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    pj.write(path, SAMPLE)
    original = path.read_bytes()
    for size in range(len(original) - 2, -1, -1 - len(original) // 400):
        path.write_bytes(original[:size])
        with pytest.raises(ValueError, match=path.name):
            pj.read(path, box=SAMPLE.box)


@pytest.mark.parametrize("suffix", [*TEXTS_BY_SUFFIX, ".gsd"])
def test_read_rejects_excessive_particle_count_without_allocating(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    read_file = pj.read  # imported before allocations are traced
    if suffix == ".gsd":
        with gsd.fl.open(path, "w", "test", "hoomd", [1, 4]) as file:
            file.write_chunk("particles/N", np.uint32([10**9]))
            file.end_frame()
    else:
        path.write_text(re.sub(r"3\n", "1000000000\n", TEXTS_BY_SUFFIX[suffix], count=1))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="claims 1,000,000,000 particles"):
            read_file(path)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def sample_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fuzz")
    for suffix, text in TEXTS_BY_SUFFIX.items():
        (directory / f"a{suffix}").write_text(text * 2)
    for name in "a.gsd", "ours.xyz", "ours.dump":
        pj.write(directory / name, SAMPLE[None][[0, 0]])
    for name in "a.data", "a.txt", "a.csv":
        pj.write(directory / name, SAMPLE)
    np.column_stack([POSITIONS, 2 * RADII]).tofile(directory / "a.xyzd")
    (directory / "a.nfo").write_text(
        "N: 3\nDimensions: 8 6 5\nTheoretical Porosity: 0.98\nFinal Porosity: 0.99\n"
    )
    return directory


REPLACEMENTS = st.binary(max_size=3) | st.sampled_from(
    [
        b"\n",
        b" ",
        b"-",
        b"0",
        b"1",
        b'"',
        b"=",
        b":",
        b"#",
        b"nan",
        b"1e308",
        b"9" * 25,
        b"\xc2\xb2",
    ]
)


@pytest.mark.parametrize(
    "name",
    [
        "a.dump",
        "a.xyz",
        "a.sph",
        "ours.xyz",
        "ours.dump",
        "a.gsd",
        "a.xyzd",
        "a.nfo",
        "a.data",
        "a.txt",
        "a.csv",
    ],
)
@settings(max_examples=120)
@given(
    edits=st.lists(st.tuples(st.integers(0, 2**16), st.integers(0, 9), REPLACEMENTS), max_size=4)
)
def test_read_returns_packing_or_value_error_for_corrupt_file(sample_directory, name, edits):
    path = sample_directory / name
    original = path.read_bytes()
    corrupted = bytearray(original)
    for offset, length, replacement in edits:
        offset %= len(corrupted)
        corrupted[
            offset : offset + (len(replacement) if name in ("a.gsd", "a.xyzd") else length)
        ] = replacement
    path.write_bytes(corrupted)
    try:
        path = sample_directory / name.replace("nfo", "xyzd")
        packing = pj.read(path, frame=slice(None), box="open" if name == "a.csv" else None)
    except ValueError as error:
        assert str(error).startswith(str(path))
    else:
        assert all(np.isfinite(array).all() for array in strip_units(packing))
    finally:
        (sample_directory / name).write_bytes(original)
