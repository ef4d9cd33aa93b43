"""The volume move has the same bits in optimized code, where XLA fuses and regroups arithmetic.

No test in this module may use `quick_compiles`, which lasts until the module ends.
"""

import json
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax.xla.platforms import assume_cpu_program
from tests.helpers import place_spheres
from tests.kernels.fresh_traces import isolate_traces
from tests.released import chain_digests

CHAIN_COUNT = 256
SWEEP_COUNT = 40
UNOPTIMIZED = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
RELEASED_DIGESTS = Path(chain_digests.__file__).parent / "5fe3b2b" / "chain_digests.json"


@pytest.fixture(autouse=True)
def optimized_compiles():
    """Reuse no program that another module has compiled without optimization."""
    assert not jax.config.read("jax_disable_most_optimizations")
    with isolate_traces():
        yield


def test_volume_move_reproduces_released_chain():
    system = "sphere mixture in a slit"
    expected = json.loads(RELEASED_DIGESTS.read_text())[f"{system}: volume_move"]
    assert chain_digests.compute_chain_digest(system, "volume_move") == expected


@pytest.mark.parametrize("periodic", [(True,), (True, False), (True, True, True)])
def test_volume_move_does_not_depend_on_optimization_or_platform(periodic):
    """Every accepted move leaves its rounding in the box lengths, at pressures over 3 decades."""
    radii = np.linspace(0.5, 0.35, 5)
    lengths = np.array([9.1, 5.3, 4.7])[: len(periodic)]
    state = pj.make_state(place_spheres(radii, lengths, periodic), radii, lengths, periodic)
    keys = jax.random.split(jax.random.key(0), CHAIN_COUNT)
    kernels = jax.vmap(pj.volume_move)(np.geomspace(0.003, 3, CHAIN_COUNT, dtype=np.float32))

    def record_lengths(key, kernel, state):
        def run_sweep(state, key):
            state, _ = kernel(key, state)
            return state, state.lengths

        return jax.lax.scan(run_sweep, state, jax.random.split(key, SWEEP_COUNT))[1]

    def lower_program(is_cpu_program):
        with assume_cpu_program(is_cpu_program):
            return jax.jit(jax.vmap(record_lengths, (0, 0, None))).lower(keys, kernels, state)

    cpu_program = lower_program(is_cpu_program=True)
    expected = cpu_program.compile(UNOPTIMIZED)(keys, kernels, state)
    assert np.mean(np.diff(np.asarray(expected)[..., 0]) != 0) > 0.1
    for program in cpu_program, lower_program(is_cpu_program=False):
        chex.assert_trees_all_equal(program.compile()(keys, kernels, state), expected)
