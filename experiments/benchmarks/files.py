"""Time and memory of `read` and `write`, beside gsd's, ASE's or NumPy's for the same file.

Memory is the most that Python and NumPy hold during one call.
"""

import tempfile
import time
import tracemalloc
from pathlib import Path

import ase.io
import gsd.hoomd
import numpy as np
from harness import print_header, print_row

import packlab_jax as pj

SIZES = (1, 100_000), (1, 1_000_000), (1000, 1000)  # frames, particles
TABLE_SIZES = (1, 100), (1, 1_000_000)
TABLE_SUFFIXES = ".csv", ".csv.gz", ".npy", ".data"
ASE_FORMATS = {".xyz": "extxyz", ".lammpstrj": "lammps-dump-text"}


def time_call(call):
    """The best of three or, of a quick call, of ten."""
    times = []
    while len(times) < 3 or (len(times) < 10 and min(times) < 0.5):
        start_time = time.perf_counter()
        call()
        times.append(time.perf_counter() - start_time)
    return min(times)


def measure_peak_megabytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def make_numpy_peer(path, copy):
    """NumPy's reader of the rows, and its writer of what it has read."""
    if path.suffix == ".npy":
        table = np.load(path)
        return lambda: np.load(path), lambda: np.save(copy, table)
    delimiter, header_lines = (" ", 11) if path.suffix == ".data" else (",", 1)

    def read_with_peer():
        return np.loadtxt(path, delimiter=delimiter, skiprows=header_lines)

    table = read_with_peer()
    return read_with_peer, lambda: np.savetxt(copy, table, "%.17g", delimiter)


def make_peer(path, copy):
    """Its reader, and its writer of what it has read; ASE writes no dumps."""
    if path.name.endswith(TABLE_SUFFIXES):
        return make_numpy_peer(path, copy)
    if path.suffix != ".gsd":
        kind = ASE_FORMATS[path.suffix]
        images = ase.io.read(path, ":", kind)
        write_with_peer = (lambda: ase.io.write(copy, images)) if kind == "extxyz" else None
        return lambda: ase.io.read(path, ":", kind), write_with_peer

    def read_with_peer():
        with gsd.hoomd.open(path) as file:
            return list(file)

    def write_with_peer():
        with gsd.hoomd.open(copy, "w") as file:
            file.extend(frames)

    frames = read_with_peer()
    for k, original in enumerate(frames):  # without the defaults that reading filled in
        frames[k] = frame = gsd.hoomd.Frame()
        frame.configuration = original.configuration
        frame.log = {name: v for name, v in original.log.items() if k == 0 or "position" in name}
        for name in "N", "types", "typeid", "diameter", "position":
            setattr(frame.particles, name, getattr(original.particles, name))
    return read_with_peer, write_with_peer


def measure_row(directory, suffix, frames, n):
    rng = np.random.default_rng(0)
    sides = n ** (1 / 3) * np.array([1, 1.2, 0.9])
    radii = rng.choice([0.3, 0.5], n)
    packing = pj.Packing(rng.random((1, frames, n, 3)) * sides, radii, pj.Box(sides))
    path = directory / f"ours{suffix}"
    copy = directory / f"theirs{suffix}"
    pj.write(path, packing)
    frame = slice(None) if frames > 1 else -1
    box = packing.box if suffix in TABLE_SUFFIXES else None
    our_calls = lambda: pj.read(path, frame=frame, box=box), lambda: pj.write(path, packing)
    cells = [suffix, f"{frames:,} × {n:,}", f"{path.stat().st_size / 1e6:.0f}"]
    for call, peer_call in zip(our_calls, make_peer(path, copy), strict=True):
        seconds = time_call(call)
        ratio = f" (**{seconds / time_call(peer_call):.2f}**)" if peer_call else ""
        cells += [f"{seconds:.3g}{ratio}", f"{measure_peak_megabytes(call):.0f}"]
    return cells


print_header("Format", "Frames × N", "File, MB", "`read`, s", "MB", "`write`, s", "MB")
with tempfile.TemporaryDirectory() as directory:
    for suffix in ".gsd", *ASE_FORMATS:
        for size in SIZES:
            print_row(*measure_row(Path(directory), suffix, *size))
    for suffix in TABLE_SUFFIXES:
        for size in TABLE_SIZES:
            print_row(*measure_row(Path(directory), suffix, *size))
