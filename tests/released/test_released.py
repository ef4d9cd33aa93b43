"""Runs stored by commit 5fe3b2b open unchanged, and its kernels' chains are reproduced.

Event chains depend on the cells that confine them, which have changed since. Their digests are
those of the present cells, and must still agree on every JAX version.
"""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import packlab_jax as pj
from tests.helpers import compute_min_clearance
from tests.released.chain_digests import CASES, compute_chain_digest, compute_digest

pytestmark = pytest.mark.usefixtures("quick_compiles")

RELEASE_DIRECTORY = Path(__file__).parent / "5fe3b2b"
EXPECTED_RUNS = json.loads((RELEASE_DIRECTORY / "expected.json").read_text())
EXPECTED_CHAINS = json.loads((RELEASE_DIRECTORY / "chain_digests.json").read_text())
EVENT_CHAIN_DIGESTS = json.loads(Path(__file__).with_name("event_chain_digests.json").read_text())
EXPECTED_CHAINS |= EVENT_CHAIN_DIGESTS["chains"]


def get_magnitude(value):
    return getattr(value, "magnitude", value)


def open_run(name, tmp_path):
    path = RELEASE_DIRECTORY / name
    if path.suffix == ".pickle":
        return pickle.loads(path.read_bytes())
    return pj.resume(shutil.copytree(path, tmp_path / name))


@pytest.mark.parametrize("name", [*EXPECTED_RUNS, "spheres-metropolis.pickle"])
def test_released_run_opens_and_extends(name, tmp_path):
    expected = EXPECTED_RUNS[Path(name).stem]
    run = open_run(name, tmp_path)
    positions = get_magnitude(run.final.positions)
    assert compute_digest(positions) == expected["final_positions_sha256"]
    assert set(run.estimates) == set(expected["means"])
    for observable, mean in expected["means"].items():
        actual = np.nan_to_num(get_magnitude(run.estimates[observable].mean))
        np.testing.assert_allclose(actual, mean, rtol=1e-12)

    final = run.extend(100).final
    positions = get_magnitude(final.positions)
    released_digest = expected["final_positions_sha256_after_extend_100"]
    assert compute_digest(positions) == EVENT_CHAIN_DIGESTS["extensions"].get(name, released_digest)
    for chain in final:
        arrays = map(get_magnitude, (chain.positions, chain.radii, chain.box.lengths))
        assert compute_min_clearance(*arrays, chain.box.periodic) >= 0


@pytest.mark.parametrize(("system", "kernel"), CASES)
def test_kernel_reproduces_released_chain(system, kernel):
    assert compute_chain_digest(system, kernel) == EXPECTED_CHAINS[f"{system}: {kernel}"]
