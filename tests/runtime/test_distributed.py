"""A job of two real processes with two devices each, on the loopback interface."""

import contextlib
import pickle
import socket
import subprocess
import sys

import chex
import pytest

from tests.helpers import assert_same_run
from tests.runtime import distributed_worker

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def host_results(tmp_path_factory, quick_compiles):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        _, port = probe.getsockname()
    directory = tmp_path_factory.mktemp("hosts")
    with contextlib.ExitStack() as stack:
        processes = []
        for index in range(2):
            command = [
                sys.executable,
                distributed_worker.__file__,
                str(port),
                str(index),
                directory,
            ]
            process = stack.enter_context(subprocess.Popen(command))
            stack.callback(process.kill)
            processes.append(process)
        assert [process.wait(timeout=400) for process in processes] == [0, 0]
    return [pickle.loads((directory / f"{index}.pickle").read_bytes()) for index in range(2)]


def extract_outputs(run):
    return {
        "step_size": run.step_size,
        "burn_in": run.burn_in,
        "acceptance_rate": run.acceptance_rate,
        "frames": run.frames.positions,
        "displacements": run.displacements,
        "Z": run.traces["Z"],
    }


@pytest.mark.parametrize("chains", [5, 1])
def test_sample_on_two_hosts_equals_one_device(host_results, chains):
    expected = distributed_worker.sample_disks(chains)
    for results in host_results:
        run = results[f"{chains} chains"]
        chex.assert_trees_all_equal(extract_outputs(run), extract_outputs(expected))
        assert str(run) == str(expected)


def test_resume_continues_on_both_hosts_after_a_signal_to_one(host_results):
    for results in host_results:
        assert results["stopped"] == "SystemExit: 143"
        assert_same_run(results["resumed"], results["5 chains"])


def test_sample_splits_chains_between_hosts(host_results):
    assert [results["local chain count"] for results in host_results] == [2, 3]


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("different seeds", "ValueError: seed differs between processes 0 and 1"),
        ("different sweeps", "ValueError: sweeps differs"),
        ("invalid argument", "ValueError: frames is 20"),
        ("different observables", "observables differs"),
        ("different boxes", "box differs"),
        ("jammed", "out of reach"),
        ("device error", "OSError: the device was disconnected"),
        ("out of memory", "MB of memory"),
    ],
)
def test_share_errors_raises_on_both_hosts(host_results, scenario, message):
    for results in host_results:
        assert message in results[scenario]


def test_pack_under_default_device_runs_on_one_host(host_results):
    assert host_results[1]["default device"] == (2,)
