"""Control groups, forks, signal handlers and JAX's settings."""

import ctypes
import multiprocessing
import os
import signal
import sys
import types
from unittest import mock

import jax
import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax.core import cgroups, cpu_count
from packlab_jax.runtime import batching, memory, thread_pool
from packlab_jax.runtime.devices import Hardware
from packlab_jax.xla.random import draw_bits

pytestmark = pytest.mark.usefixtures("quick_compiles")

RODS = pj.Packing([[1], [3]], 0.5, pj.Box([4]))
CGROUP_V2_FILES = {
    "cgroup": "0::/slurm/job/step\n",
    "slurm/memory.max": "max",
    "slurm/cpu.max": "max 100000",
    "slurm/job/memory.max": "1000",
    "slurm/job/cpu.max": "50000 100000",
    "slurm/job/step/memory.max": "2000",
    "slurm/other_job/memory.max": "1",
}
CGROUP_V1_FILES = {
    "cgroup": "4:memory:/slurm/job\n3:cpu,cpuacct:/unit\n2:pids:/other\n",
    "memory/memory.limit_in_bytes": "9223372036854771712",
    "memory/slurm/memory.limit_in_bytes": "1000",
    "memory/other/memory.limit_in_bytes": "1",
    "cpu/cpu.cfs_quota_us": "-1",
    "cpu/cpu.cfs_period_us": "100000",
    "cpu/unit/cpu.cfs_quota_us": "50000",
    "cpu/unit/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("files", [CGROUP_V1_FILES, CGROUP_V2_FILES])
def test_cgroup_limits_are_the_tightest_among_ancestors(files, tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_MOUNT_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "read_cpu_limit", cgroups.read_cpu_limit.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert cgroups.read_memory_limit() == np.inf
    assert cpu_count.count_workers() == 64
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroups.read_memory_limit() == 1000
    assert cgroups.read_cpu_limit() == 0.5
    assert memory.get_available_memory() == 0
    assert cpu_count.count_workers() == 1


def report_errors(connection):
    for call in lambda: pj.sample(RODS, 10), lambda: pj.pack(8, 0.3), Hardware.from_single_cpu:
        try:
            call()
        except RuntimeError as error:
            connection.send(str(error))


@pytest.mark.skipif(sys.platform != "linux", reason="fork is Linux's default")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_check_not_forked_raises_in_a_child_instead_of_deadlocking():
    jax.devices()
    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=report_errors, args=[writer])
    child.start()
    try:
        for _ in range(3):
            assert reader.poll(timeout=30)
            assert 'get_context("spawn")' in reader.recv()
    finally:
        child.kill()
        child.join()


@pytest.mark.skipif(os.name != "posix", reason="the handler is set through libc")
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_sample_with_checkpoint_restores_a_native_signal_handler(signal_number, tmp_path):
    set_handler = ctypes.CDLL(None).signal
    set_handler.argtypes = [ctypes.c_int, ctypes.c_void_p]
    set_handler.restype = ctypes.c_void_p
    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: None)
    address = ctypes.cast(handler, ctypes.c_void_p).value
    original = signal.signal(signal_number, signal.SIG_DFL)
    try:
        set_handler(signal_number, address)
        pj.sample(RODS, 10, step_size=0.5, burn_in=0, observables={}, checkpoint=tmp_path)
        assert set_handler(signal_number, None) == address
    finally:
        signal.signal(signal_number, original)


def test_fit_batch_to_memory_accepts_a_program_without_memory_analysis():
    hardware = Hardware.from_single_cpu()._replace(is_cpu_program=False)
    compiled = types.SimpleNamespace(memory_analysis=lambda: None)
    compilation = types.SimpleNamespace(wait_for_executable=lambda: compiled)
    program = batching.fit_batch_to_memory(
        lambda rows: batching.BatchedProgram(compilation, rows, hardware), hardware, 8, 10, 1
    )
    assert program.per_device == 8


def test_draw_bits_ignores_threefry_partitionable():
    key = jax.random.key(3)
    with jax.threefry_partitionable(True):
        expected = jax.random.bits(key, (3, 5), np.uint32)
    with jax.threefry_partitionable(False):
        np.testing.assert_array_equal(jax.jit(draw_bits, static_argnums=1)(key, (3, 5)), expected)


def test_compilation_starts_again_after_an_error():
    outcomes = [MemoryError(), "executable"]
    lowered = types.SimpleNamespace(compile=mock.Mock(side_effect=outcomes))
    compilation = thread_pool.Compilation(lowered, None)
    with pytest.raises(MemoryError):
        compilation.wait_for_executable()
    assert [compilation.wait_for_executable() for _ in range(2)] == ["executable"] * 2
