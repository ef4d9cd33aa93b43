"""One process of the job that test_distributed.py starts.

It pickles a dictionary with the result of each scenario, or the text of its exception.
"""

import functools
import pickle
import signal
import sys
from pathlib import Path

import jax
import pytest

import packlab_jax as pj
from packlab_jax.runtime import batching, distributed, memory
from packlab_jax.simulation.checkpoint import manager


def pack_disks(chains):
    return pj.pack(20, 0.6, dim=2, chains=chains)


def sample_disks(chains, **options):
    return pj.sample(pack_disks(chains), 3000, frames=2, **options)


def sample_until_signal(host_index, directory):
    """Host 1 alone receives SIGTERM, at its fourth opportunity to save a checkpoint."""
    original = manager.CheckpointManager.save_if_due
    call_count = 0

    def send_signal_and_watch(*arguments, **options):
        nonlocal call_count
        call_count += 1
        if host_index == 1 and call_count == 4:
            signal.raise_signal(signal.SIGTERM)
        original(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manager.CheckpointManager, "save_if_due", send_signal_and_watch)
        return sample_disks(5, checkpoint=directory)


def count_local_chains(start):
    original = batching.BatchedProgram.__call__
    chain_counts = []

    def record_call(program, batch, count, shared):
        chain_counts.append(count)
        return original(program, batch, count, shared)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batching.BatchedProgram, "__call__", record_call)
        pj.sample(start, 1, step_size=0.1, burn_in=0)
    return sum(chain_counts)


def sample_with_device_error(host_index, start):
    def raise_device_error(*_):
        raise OSError("the device was disconnected")

    with pytest.MonkeyPatch.context() as patch:
        if host_index == 1:
            patch.setattr(batching.BatchedProgram, "__call__", raise_device_error)
        return pj.sample(start, 10**9, step_size=0.1, interval=10**9)


def pack_on_default_device(host_index):
    if host_index != 1:
        return None
    with jax.default_device(jax.local_devices()[0]):
        return pj.pack(5, 0.5, dim=1, chains=2).shape


def sample_without_memory(host_index, start):
    with pytest.MonkeyPatch.context() as patch:
        if host_index == 1:
            patch.setattr(memory, "get_available_memory", lambda: 1000)
            patch.setattr(memory, "_MAX_UNCHECKED_BYTES", 0)
        return pj.sample(start, 10)


def list_scenarios(host_index, checkpoint_directory):
    start = pack_disks(5)
    sample = functools.partial(pj.sample, start)
    observables = {"x": lambda state: state.radii[0] * host_index}
    return {
        "5 chains": lambda: sample_disks(5),
        "1 chains": lambda: sample_disks(1),
        "stopped": lambda: sample_until_signal(host_index, checkpoint_directory),
        "resumed": lambda: pj.resume(checkpoint_directory),
        "different seeds": lambda: sample(10, seed=host_index),
        "different sweeps": lambda: sample(10 + host_index, interval=5),
        "invalid argument": lambda: sample(10, frames=20 * host_index),
        "different observables": lambda: sample(10, observables=observables),
        "different boxes": lambda: pj.pack(4, 0.5 + host_index / 10, method="fcc"),
        "jammed": lambda: pj.pack(20, 0.9, dim=2, chains=1),
        "local chain count": lambda: count_local_chains(start),
        "device error": lambda: sample_with_device_error(host_index, start),
        "default device": lambda: pack_on_default_device(host_index),
        "out of memory": lambda: sample_without_memory(host_index, start),
    }


def main(port, host_index, directory):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=host_index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    distributed.POLL_INTERVAL_SECONDS = 0.0
    distributed._MAX_FRAGMENT_BYTES = 4096  # so that results need several fragments
    results = {}
    for name, run_scenario in list_scenarios(host_index, directory / "checkpoint").items():
        try:
            results[name] = run_scenario()
        except (Exception, SystemExit) as error:
            results[name] = f"{type(error).__name__}: {error}"
    (directory / f"{host_index}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
