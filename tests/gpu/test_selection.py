"""How engine="auto" verifies and selects the GPU kernels, with the CPU as a simulated GPU."""

import functools

import chex
import jax
import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax.kernels.engines.shared_memory import single_pass
from packlab_jax.kernels.metropolis import check_fused_sweeps
from packlab_jax.neighbors.gpu import histogram, pair_sums
from packlab_jax.xla import platforms
from packlab_jax.xla.gpu import selection, serial
from tests.helpers import assert_same_run

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture
def simulated_gpu(monkeypatch):
    """Present the first CPU device as an NVIDIA GPU that has not been verified yet."""
    monkeypatch.setattr(selection, "_get_accelerators", lambda: jax.local_devices()[:1])
    monkeypatch.setattr(selection, "is_cuda", lambda device: True)
    uncached = selection._verify_device.__wrapped__
    monkeypatch.setattr(selection, "_verify_device", functools.cache(uncached))


def test_can_use_kernels_is_false_without_an_accelerator(caplog):
    assert not selection.can_use_kernels(pytest.fail, True)
    assert not caplog.records


def test_can_use_kernels_runs_the_self_test_once_and_outside_the_trace(simulated_gpu):
    calls = []

    def check_addition():
        calls.append(selection.get_options().shared_bytes)
        return bool(jax.numpy.ones(()) + 1 == 2)

    @jax.jit
    def trace_twice():
        return [selection.can_use_kernels(check_addition, shared) for shared in (True, True, False)]

    assert all(trace_twice())
    assert calls == [48 * 1024, 0]


def check_wrong_result():
    return False


def check_broken_compiler():
    raise RuntimeError("unsupported target sm_70")


@pytest.mark.parametrize(
    ("self_test", "is_nvidia", "reason"),
    [
        (check_wrong_result, True, "check_wrong_result found a wrong result"),
        (check_broken_compiler, True, "RuntimeError: unsupported target sm_70"),
        (check_broken_compiler, False, "not an NVIDIA GPU"),
    ],
)
def test_can_use_kernels_logs_the_reason_for_a_failure_once(
    simulated_gpu, monkeypatch, caplog, self_test, is_nvidia, reason
):
    monkeypatch.setattr(selection, "is_cuda", lambda device: is_nvidia)
    assert not any(selection.can_use_kernels(self_test, True) for _ in range(2))
    [message] = caplog.messages
    assert reason in message
    assert 'engine="parallel"' in message


@pytest.mark.parametrize(
    "self_test",
    [
        pair_sums.check_pair_sums,
        histogram.check_histogram,
        single_pass.check_single_pass,
        check_fused_sweeps,
    ],
)
def test_self_test_passes_and_detects_a_faulty_gpu(simulated_gpu, monkeypatch, caplog, self_test):
    assert selection.can_use_kernels(self_test, True)
    assert not caplog.records
    store = serial.SerialThreads.store_transposed

    def drop_last_slab(threads, table, index, bits):
        store(threads, table, index, bits & 0x7FFFFFFF)

    monkeypatch.setattr(serial.SerialThreads, "store_transposed", drop_last_slab)
    with selection.assuming_kernels(selection.KernelOptions(is_reversed=True)):  # a new trace
        assert not self_test()


def test_auto_engine_uses_the_kernel_only_where_it_is_lowered_for_cuda(simulated_gpu):
    states = pj.pack(23, 0.5, dim=1, chains=2).to_state()
    keys = jax.random.split(jax.random.key(0), 2)

    def run_sweeps(engine, states):
        return pj.run_chains(keys, pj.metropolis(0.7, engine), states, 45, interval=40)

    traced = jax.jit(functools.partial(run_sweeps, "auto")).trace(states)
    for platform in "cpu", "cuda", "tpu":
        module = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("mosaic_gpu" in module) == (platform == "cuda")
    actual = traced.lower().compile()(states)
    chex.assert_trees_all_equal(actual, run_sweeps("all_pairs", states))


def test_sample_gives_the_same_run_with_fused_sweeps():
    start = pj.pack(21, 0.4, radius=np.resize([0.5, 0.4], 21), dim=2, chains=3)
    options = {"burn_in": 45, "frames": 3, "observables": {}}
    actual = pj.sample(start, 100, engine="shared_memory", **options)
    assert_same_run(actual, pj.sample(start, 100, **options))


def test_sample_recommends_the_cpu_for_event_chains(monkeypatch, caplog):
    start = pj.pack(5, 0.5, dim=1, chains=2)
    monkeypatch.setattr(platforms, "CPU_PLATFORM", "none")
    pj.sample(start, 1, method="event_chain", step_size=0.1, burn_in=0, observables={})
    assert 'jax.default_device("cpu")' in caplog.text
