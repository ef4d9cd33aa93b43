import _thread
import signal
import threading

import jax
import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax import monte_carlo
from packlab_jax.monte_carlo import deposition, single_chain
from packlab_jax.runtime import thread_pool
from packlab_jax.xla import platforms
from tests.helpers import compute_mean_z_score, place_spheres, record_compilations
from tests.monte_carlo.scripts import (
    NM,
    assert_same_positions,
    compute_result_clearance,
    make_cube,
    make_metropolis,
    make_spheres,
    make_twenty_spheres,
    run_metropolis,
    run_rsa,
)


def test_simulator_runs_same_chain_as_sample():
    simulator, _ = make_metropolis(seed=7)
    start = simulator.run_sweeps(0).to_packing()
    run = pj.sample(start, 50, chains=1, seed=7, step_size=30 * NM, burn_in=0, observables={})
    np.testing.assert_array_equal(simulator.run_sweeps(50).positions.m, run.final.positions.m[0])
    np.testing.assert_array_equal(simulator.cumulative_displacements.m, run.displacements.m[0])
    assert simulator.statistics.acceptance_rate == run.acceptance_rate


@pytest.mark.parametrize("periodic", [True, False])
def test_simulator_continues_split_runs_and_returns_snapshots(periodic):
    expected = run_metropolis(60, domain=make_cube(periodic=periodic))
    with record_compilations() as compiled_programs, jax.enable_x64(True):
        simulator, options = make_metropolis(make_cube(periodic=periodic))
        live_configuration = simulator.sphere_configuration
        statistics = simulator.statistics
        assert statistics.acceptance_rate == 0
        options.number_of_sweeps = 25
        options.random_seed = 99  # has no effect until a reset
        results = [simulator.run_sweeps(10), simulator.run(), simulator.run()]
    assert not compiled_programs
    assert_same_positions(results[-1], expected)
    assert_same_positions(live_configuration, expected)
    assert len({result.sphere_configuration.positions.m.tobytes() for result in results}) == 3
    assert min(map(compute_result_clearance, results)) >= 0
    assert statistics.completed_sweeps == 60
    assert statistics.attempted_moves == 1200
    assert 0 < statistics.accepted_moves < 1200
    assert statistics.rejected_moves == 1200 - statistics.accepted_moves
    assert statistics.total_runtime_seconds > 0
    assert expected.source == "metropolis"
    assert expected.statistics.attempted_insertions == 0
    assert results[1].run_metadata == {
        "random_seed": 1,
        "number_of_sweeps": 25,
        "maximum_displacement_m": pytest.approx(3e-8, rel=1e-12, abs=0),
    }


def test_simulator_precomputed_segments_match_one_long_run():
    simulator, options = make_metropolis()
    reference, reference_options = make_metropolis()
    for sweeps, step in [(3, 30), (3, 20), (2, 20)]:
        options.maximum_displacement = step * NM
        reference_options.maximum_displacement = step * NM
        for _ in range(100):
            result = simulator.run_sweeps(sweeps)
        assert_same_positions(result, reference.run_sweeps(100 * sweeps))
    assert simulator.statistics.accepted_moves == reference.statistics.accepted_moves


def test_simulator_reset_replays_nonzero_seed():
    simulator, _ = make_metropolis()
    first = simulator.run_sweeps(20)
    simulator.reset()
    assert_same_positions(simulator.sphere_configuration, make_twenty_spheres())
    assert simulator.statistics == monte_carlo.MetropolisStatistics()
    assert not simulator.cumulative_displacements.m.any()
    assert_same_positions(simulator.run_sweeps(20), first)


def test_simulator_generates_and_records_seed_for_seed_zero():
    simulator, _ = make_metropolis(seed=0)
    first = simulator.run_sweeps(20)
    simulator.reset()
    second = simulator.run_sweeps(20)
    assert not np.array_equal(first.positions.m, second.positions.m)
    assert_same_positions(run_metropolis(20, seed=second.run_metadata["random_seed"]), second)


def test_simulator_copies_start_and_domain_but_rereads_step():
    domain = make_cube()
    start = make_twenty_spheres()
    simulator, options = make_metropolis(domain, start)
    domain.scale(0.5)
    simulator.domain.scale(0.5)
    options.maximum_displacement = 0.01 * NM
    assert simulator.run_sweeps(1).domain.volume == make_cube().volume
    assert 0.009 < abs(simulator.cumulative_displacements.m_as("nm")).max() <= 0.01
    assert_same_positions(start, make_twenty_spheres())


@pytest.mark.newest_jax
def test_simulator_samples_two_spheres_uniformly_outside_contact():
    """A step of one box length proposes uniformly, and contact is at the sum of the radii."""
    start = make_spheres([[50, 50, 50], [150, 150, 150]], radii=[40, 60], classes=[0, 1])
    simulator, _ = make_metropolis(make_cube(250), start, step=250)
    free_fraction = 1 - 4 / 3 * np.pi * 0.4**3
    curves = []
    acceptance_rates = []
    for _ in range(2000):
        previously_accepted = simulator.statistics.accepted_moves
        _, g = simulator.run_sweeps(5).compute_pair_correlation_function(n_bins=5)
        curves.append(g)
        acceptance_rates.append((simulator.statistics.accepted_moves - previously_accepted) / 10)
    assert not np.any(np.array(curves)[:, :4])
    assert abs(compute_mean_z_score(np.array(curves)[:, 4], 1 / free_fraction)) < 4
    assert abs(compute_mean_z_score(acceptance_rates, free_fraction)) < 4


@pytest.mark.newest_jax
def test_simulator_bounds_move_components_and_unwraps_displacements():
    start = make_spheres(place_spheres([0.01] * 20, [400] * 3, [True] * 3), radii=0.01)
    simulator, _ = make_metropolis(start=start, step=2000)
    displacements = [simulator.cumulative_displacements.m_as("nm")]
    for _ in range(200):
        result = simulator.run_sweeps(1)
        displacements.append(simulator.cumulative_displacements.m_as("nm"))
    moves = np.diff(displacements, axis=0)
    assert abs(moves).max() <= 2000 < np.linalg.norm(moves, axis=-1).max() / 1.6
    assert abs(compute_mean_z_score(moves.ravel() ** 2, 2000**2 / 3)) < 4
    wrapped = (start.positions.m_as("nm") + displacements[-1]) % 400
    np.testing.assert_allclose(result.positions.m_as("nm"), wrapped, atol=1e-6)


def test_simulator_checks_grid_resolution_against_largest_radius():
    start = make_spheres([[0, 0, 0], [99, 99, 99]], radii=[50, 1e-5])
    assert compute_result_clearance(run_metropolis(1000, start=start)) >= 0
    with pytest.raises(ValueError, match="times the smallest diameter"):
        make_metropolis(start=make_spheres([0, 0, 0], radii=1e-5))


def test_simulator_accepts_contact_and_centers_outside_periodic_box():
    make_metropolis(make_cube(periodic=False), make_spheres([[50, 50, 50], [150, 50, 50]]))
    start = make_spheres([[-50, 50, 50], [450, 50, 50]])
    simulator, _ = make_metropolis(start=start)
    assert_same_positions(simulator.run_sweeps(0), start)
    assert abs(simulator.run_sweeps(20).positions.m_as("nm") - 200).max() < 200


def test_simulator_accepts_empty_configuration():
    simulator, _ = make_metropolis(start=make_spheres([]))
    assert simulator.run().positions.shape == (0, 3)
    assert simulator.cumulative_displacements.shape == (0, 3)
    assert simulator.statistics.completed_sweeps == 1000
    assert simulator.statistics.acceptance_rate == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: make_metropolis(start=make_spheres([[10, 0, 0], [310 + 1e-7, 0, 0]])),
            ValueError,
            "0 overlaps sphere 1",
        ),
        (
            lambda: make_metropolis(make_cube(400, False), make_spheres([49, 60, 60])),
            ValueError,
            "a wall",
        ),
        (
            lambda: make_metropolis(make_cube(99), make_spheres([1, 1, 1])),
            ValueError,
            "its own image",
        ),
        (lambda: make_metropolis(start=run_metropolis(0)), TypeError, "sphere_configuration"),
        (lambda: make_metropolis(step=0), ValueError, "maximum_displacement is 0"),
        (lambda: make_metropolis(step=-1), ValueError, "maximum_displacement is -1"),
        (lambda: make_metropolis(step=np.nan), ValueError, "maximum_displacement is nan"),
        (lambda: make_metropolis(step=1e9), ValueError, "check its unit"),
        (lambda: run_metropolis(-1), TypeError, "number_of_sweeps is -1"),
        (lambda: run_metropolis(10.0), TypeError, "integer"),
        (lambda: run_metropolis(2**31), ValueError, "at most"),
    ],
)
def test_simulator_rejects_invalid_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_simulator_continues_after_keyboard_interrupt(monkeypatch):
    monkeypatch.setattr(thread_pool, "CHUNK_SECONDS", 0.01)
    simulator, _ = make_metropolis()
    simulator.run_sweeps(1)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, _thread.interrupt_main).start()
        simulator.run_sweeps(2 * 10**9)
    signal.signal(signal.SIGINT, previous_handler)
    expected = run_metropolis(simulator.statistics.completed_sweeps + 5)
    assert_same_positions(simulator.run_sweeps(5), expected)


def test_simulators_run_without_cpu_backend(monkeypatch, quick_compiles):
    """This emulates JAX_PLATFORMS=cuda, with the CPU acting as the accelerator."""
    expected = run_metropolis(3)
    devices = jax.local_devices()

    def list_devices(backend=None):
        if backend is not None:
            raise RuntimeError(f"Unknown backend {backend}")
        return devices

    monkeypatch.setattr(jax, "local_devices", list_devices)
    monkeypatch.setattr(platforms, "CPU_PLATFORM", "none")
    for module, name in (single_chain, "_compile_segments"), (deposition, "compile_deposition"):
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)  # uncached
    assert_same_positions(run_metropolis(3), expected)
    assert run_rsa(maximum_spheres=5).sphere_configuration.count == 5
