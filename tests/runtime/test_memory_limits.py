"""Under a real limit on the address space, oversized jobs raise, and later jobs still run."""

import json
import os
import re
import subprocess
import sys

import jax
import pytest

import packlab_jax as pj
from packlab_jax.runtime import memory

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="the test relies on Linux's RLIMIT_AS"
)

# Each expression, and a pattern that its error message must contain.
OVERSIZED_JOBS = {
    "pj.pack(100_000_000, 0.3, chains=1)": "particles",
    "pj.pack(2**27 + 1, 0.3)": "134,217,728",
    "pj.sample(rods, 10, chains=20_000_000)": "chains",
    "pj.sample(rods, 10**8, interval=1)": "interval",
    "pj.sample(rods, 10**7, frames=10**7)": "frames",
    "pj.sample(rods, 2**30)": "1,073,741,823",
    "pj.measure(rods[None][[0] * 10**4], pj.observables.pair_correlation(2**16))": "bins",
    "pj.Packing(np.zeros((10**5, 3)), 0.5, pj.Box([9, 9, 9])).overlaps()": "unit of the radii",
    "pj.read('frames.gsd', frame=slice(None))": "300 frames of .*frames.gsd at a time",
    "pj.read('particles.xyz')": "50,000,000 particles",
}
SCRIPT = """
import json, resource, sys
import gsd.hoomd, numpy as np, psutil
import packlab_jax as pj

with gsd.hoomd.open("frames.gsd", "w") as file:  # GSD stores a repeated frame only once
    frame = gsd.hoomd.Frame()
    frame.configuration.box, frame.particles.N = [9, 9, 9, 0, 0, 0], 10**5
    frame.particles.position = np.random.default_rng(0).uniform(-4, 4, (10**5, 3))
    file.extend([frame] * 300)
with open("particles.xyz", "w") as file:
    file.write('50000000\\nLattice="9 0 0 0 9 0 0 0 9"\\n')
    file.truncate(2 * 10**9)
rods = pj.Packing([[1], [3]], 0.5, pj.Box([4]))
pj.sample(rods, 10, step_size=0.5, burn_in=0)

resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9,) * 2)
results = {}
for job in sys.argv[1:]:
    try:
        eval(job)
    except ValueError as error:
        results[job] = str(error)
results["later sweeps"] = pj.sample(rods, 10, step_size=0.5, burn_in=0).sweeps
results["slice shape"] = pj.read("frames.gsd", frame=slice(0, None, 20), radius=0.5).shape
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory, quick_compiles):
    command = [sys.executable, "-c", SCRIPT, *OVERSIZED_JOBS]
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    directory = tmp_path_factory.mktemp("memory_limit")
    return json.loads(subprocess.check_output(command, cwd=directory, env=environment))


@pytest.mark.parametrize(("job", "cause"), OVERSIZED_JOBS.items())
def test_memory_error_names_the_cause(results, job, cause):
    assert re.search(cause, results[job])


def test_memory_error_leaves_smaller_jobs_runnable(results):
    assert results["later sweeps"] == 10
    assert results["slice shape"] == [1, 15]


def test_memory_check_counts_the_mesh_of_the_structure_factor(monkeypatch):
    start = pj.pack(32_000, 0.3, method="fcc", chains=1)
    monkeypatch.setattr(memory, "get_available_memory", lambda: 700 * 32_000)
    structure_factor = pj.observables.structure_factor()
    with pytest.raises(ValueError, match=r"needs about 24\.6 MB"):
        pj.measure(start, structure_factor)
    with pytest.raises(ValueError, match="32,000 particles"):
        pj.sample(start, 10, burn_in=0, observables={"S": structure_factor})


def test_check_memory_fits_does_not_count_freed_memory(monkeypatch):
    available = [10**8]
    monkeypatch.setattr(memory, "get_available_memory", lambda: available[-1])
    monkeypatch.setattr(memory, "_trim_heap", lambda: available.append(10**9))
    memory.check_memory_fits({"use fewer": 5 * 10**8})
    with pytest.raises(ValueError, match=r"2\.0 GB of memory, but 1\.0 GB is available"):
        memory.check_memory_fits({"use fewer": 2 * 10**9})
