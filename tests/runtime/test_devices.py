"""`pack` and `sample` on four simulated devices, and batched as on an accelerator."""

import contextlib
import gc
import tracemalloc
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax.runtime import batching
from packlab_jax.runtime.devices import Hardware
from packlab_jax.xla import platforms
from tests.helpers import compute_packing_clearance, record_compilations

pytestmark = pytest.mark.usefixtures("quick_compiles")

FIXED_STEP = {"step_size": 0.1, "burn_in": 5}


class ProgramCall(NamedTuple):
    rows_per_device: int
    chain_count: int
    device_count: int


@contextlib.contextmanager
def use_devices(device_count, is_accelerator=False):
    """Use one simulated device or all four. With `is_accelerator`, they run its programs."""
    default_device = None if device_count == 4 else "cpu"
    with pytest.MonkeyPatch.context() as patch, jax.default_device(default_device):
        if is_accelerator:
            patch.setattr(platforms, "CPU_PLATFORM", "none")
        yield patch


@pytest.fixture
def program_calls(monkeypatch):
    """A list that gains a `ProgramCall` for each call of a batched program."""
    calls = []
    original = batching.BatchedProgram.__call__

    def record_call(program, batch, count, shared):
        outputs = original(program, batch, count, shared)
        device_count = len(jax.tree.leaves(outputs)[0].devices())
        calls.append(ProgramCall(program.per_device, count, device_count))
        return outputs

    monkeypatch.setattr(batching.BatchedProgram, "__call__", record_call)
    return calls


def pack_mixture():
    return pj.pack(180, 0.4, radius=np.resize([0.5, 0.4], 180), dim=2, chains=11)


@pytest.fixture(scope="module")
def start():
    return pack_mixture()


def assert_same_chains(actual, expected):
    def extract_outputs(run):
        settings = run.burn_in, run.step_size
        return settings, run.acceptance_rate, run.frames.positions, run.displacements

    chex.assert_trees_all_equal(extract_outputs(actual), extract_outputs(expected))
    np.testing.assert_allclose(actual.traces["Z"], expected.traces["Z"], rtol=0, atol=1e-4)


@pytest.mark.usefixtures("optimized_compiles")
@pytest.mark.parametrize("chains", [1, 3, 11])
def test_sample_on_four_devices_equals_one_device(start, program_calls, chains):
    expected = pj.sample(start[:chains], 45, frames=2)
    assert {call.device_count for call in program_calls} == {1}
    with use_devices(4):
        run = pj.sample(start[:chains], 45, frames=2)
    assert program_calls[-1].device_count == 4
    assert_same_chains(run, expected)
    np.testing.assert_array_equal(run.traces["Z"], expected.traces["Z"])


@pytest.mark.usefixtures("optimized_compiles")
def test_sample_on_accelerators_equals_cpu(start, program_calls):
    with use_devices(4, is_accelerator=True):
        run = pj.sample(start, 45, frames=2)
    assert program_calls[-1] == ProgramCall(rows_per_device=3, chain_count=11, device_count=4)
    assert_same_chains(run, pj.sample(start, 45, frames=2))


@pytest.mark.parametrize("is_accelerator", [False, True])
@pytest.mark.long
def test_pack_runs_on_four_devices(start, is_accelerator):
    options = {"dim": 2, "periodic": (True, False), "chains": 9}
    with use_devices(4, is_accelerator):
        deposited = pack_mixture()
        compressed = pj.pack(30, 0.74, **options)
        with pytest.raises(ValueError, match=r"out of reach.*reached 0\.[5-8]"):
            pj.pack(30, 0.9, **options)
    np.testing.assert_array_equal(deposited.positions, start.positions)
    assert compute_packing_clearance(compressed) >= 0
    assert len(np.unique(compressed.positions[:, 0, 0])) == 9
    if not is_accelerator:
        np.testing.assert_array_equal(compressed.positions, pj.pack(30, 0.74, **options).positions)


def test_sample_on_accelerator_rejects_overlaps_without_searching_all_pairs():
    coincident = pj.Packing(np.zeros((300_000, 1)), 0.5, pj.Box([1e6]))
    with use_devices(1, is_accelerator=True), pytest.raises(ValueError, match="overlap by 1"):
        pj.sample(coincident, 1)


def observe_with_one_megabyte(state):
    return jnp.sort(jnp.sin(jnp.arange(250_000.0) * state.positions[0, 0]))[7]


def test_fit_batch_to_memory_shrinks_batches_until_they_fit(program_calls):
    rods = pj.pack(10, 0.5, dim=1, chains=40)
    options = {"observables": {"x": observe_with_one_megabyte}, **FIXED_STEP}
    with use_devices(1, is_accelerator=True) as patch:
        patch.setattr(Hardware, "get_free_memory", lambda _: 1e7)
        run = pj.sample(rods, 10, **options)
        assert 1 < program_calls[-1].rows_per_device <= 8
        patch.setattr(Hardware, "get_free_memory", lambda _: 5e5)
        with pytest.raises(ValueError, match=r"device's memory.*for one chain"):
            pj.sample(rods, 10, **options)
    expected = pj.sample(rods, 10, observables={}, **FIXED_STEP)
    np.testing.assert_array_equal(run.final.positions, expected.final.positions)


def test_sample_on_accelerator_passes_one_chain_to_each_callback():
    def find_max_on_host(state):
        result_type = jax.ShapeDtypeStruct((), np.float32)
        return jax.pure_callback(lambda x: np.asarray(x).max(), result_type, state.positions)

    rods = pj.pack(10, 0.5, dim=1, chains=3)
    with use_devices(1, is_accelerator=True):
        run = pj.sample(rods, 10, observables={"max": find_max_on_host}, **FIXED_STEP)
    np.testing.assert_allclose(run.traces["max"][:, 0], run.final.positions.max((1, 2)), rtol=1e-6)


def test_pack_and_sample_ignore_the_callers_mesh():
    with use_devices(4), jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"))):
        run = pj.sample(pj.pack(10, 0.5, dim=1, method="rsa"), 10, observables={}, **FIXED_STEP)
    assert compute_packing_clearance(run.final) >= 0
    assert run.acceptance_rate > 0


@pytest.mark.parametrize(("device_count", "is_accelerator"), [(1, False), (4, True)])
@pytest.mark.long
def test_sample_neither_recompiles_nor_leaks_in_200_calls(start, device_count, is_accelerator):
    keys = jax.random.split(jax.random.key(0), len(start))
    states = start.to_state()
    live_array_counts = []
    traced_bytes = []

    def run_short_calls(indices):
        for index in indices:
            step_size = np.full(2, 0.1 + index / 1000)  # per species, as tuning gives above
            pj.sample(start, 1 + index % 3, seed=index, step_size=step_size, burn_in=0)
            observable = pj.observables.density_mode()
            pj.run_chains(keys, pj.metropolis(step_size), states, 1, observable, first_sweep=index)

    with use_devices(device_count, is_accelerator):
        run_short_calls(range(3))
        tracemalloc.start()
        try:
            with record_compilations() as compiled:
                for indices in np.split(np.arange(200), [0, 100]):  # the first is the baseline
                    run_short_calls(indices)
                    gc.collect()
                    live_array_counts.append(len(jax.live_arrays()))
                    current_bytes, _ = tracemalloc.get_traced_memory()
                    traced_bytes.append(current_bytes)
        finally:
            tracemalloc.stop()
    assert not compiled
    assert max(live_array_counts) == live_array_counts[0]
    # A leak shows in both halves, whereas Python's own tables grow only occasionally.
    assert np.diff(traced_bytes).min() < 100 * 1000  # one call's positions take 32,000 bytes
