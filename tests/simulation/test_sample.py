"""`sample` with its default moves."""

import os
import pickle
import signal
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packlab_jax as pj
from packlab_jax import ureg
from packlab_jax.runtime import devices, thread_pool
from packlab_jax.simulation.execution import chain_scheduler
from tests.helpers import (
    compute_coverage,
    compute_packing_clearance,
    compute_rods_z,
    compute_two_particle_z,
    record_compilations,
)

FIXED_OPTIONS = {"step_size": 0.1, "burn_in": 30}


@pytest.fixture(scope="module")
def start():
    return pj.pack(256, 0.45, chains=5)


@pytest.fixture(scope="module")
def rods():
    return pj.pack(10, 0.7, dim=1)


def assert_same_chains(actual, expected, chains=slice(None)):
    np.testing.assert_array_equal(actual.final.positions, expected.final.positions[chains])
    np.testing.assert_array_equal(actual.displacements, expected.displacements[chains])
    np.testing.assert_array_equal(actual.traces["Z"], expected.traces["Z"][chains])


def test_sample_chain_is_independent_of_other_chains_frames_and_engine(start):
    run = pj.sample(start, 95, **FIXED_OPTIONS)
    assert_same_chains(pj.sample(start[:2], 95, frames=7, **FIXED_OPTIONS), run, slice(2))
    assert_same_chains(pj.sample(start, 95, engine="all_pairs", **FIXED_OPTIONS), run)
    other_draws = pj.sample(start, 95, interval=7, **FIXED_OPTIONS)
    np.testing.assert_array_equal(other_draws.final.positions, run.final.positions)


@pytest.mark.parametrize(("threads", "seconds"), [(1, 1.0), (3, 1e-9)])
def test_sample_is_independent_of_threads_and_chunks(rods, monkeypatch, threads, seconds):
    run = pj.sample(rods[:5], 95)
    monkeypatch.setattr(devices, "count_workers", lambda: threads)
    monkeypatch.setattr(thread_pool, "CHUNK_SECONDS", seconds)
    repeated = pj.sample(rods[:5], 95)
    assert (repeated.step_size, repeated.burn_in, repeated.acceptance_rate) == (
        run.step_size,
        run.burn_in,
        run.acceptance_rate,
    )
    assert_same_chains(repeated, run)


def test_sample_keeps_many_frames_in_each_chunk(rods, monkeypatch):
    chunks = []

    def record_chunk(sizer, *_):
        sizer.chunk_size = 10**6
        chunks.append(1)

    monkeypatch.setattr(thread_pool.ChunkSizer, "record_chunk", record_chunk)
    monkeypatch.setattr(devices, "count_workers", lambda: 1)
    frames = pj.sample(rods[:15], 4500, frames=3000, interval=7, **FIXED_OPTIONS).frames
    assert len(chunks) < 100
    # A table holds 1,024 frames of each of four chains, or 1,365 of each of three.
    for frame_number in 1, 2, 5, 1024, 1025, 1365, 1366, 2999, 3000:
        expected = pj.sample(rods[:15], frame_number * 3 // 2, **FIXED_OPTIONS).final
        np.testing.assert_array_equal(frames.positions[:, frame_number - 1], expected.positions)


def test_sample_tunes_a_step_and_burn_in_that_repeat_the_run(start):
    run = pj.sample(start, 100)
    assert run.acceptance_rate == pytest.approx(0.35, abs=0.03)
    assert run.burn_in >= 1000
    assert_same_chains(pj.sample(start, 100, step_size=run.step_size, burn_in=run.burn_in), run)


def test_sample_has_a_step_for_each_species():
    mixture = pj.pack(40, 0.5, radius=np.resize([0.5, 0.2], 40), dim=2)
    steps = pj.sample(mixture, 10, burn_in=0).step_size
    assert steps[0] > 1.3 * steps[1]  # species 0 has the smaller radius
    frozen_small = pj.sample(mixture, 10, burn_in=0, step_size=[1e-6, 0.1])
    assert (
        np.abs(frozen_small.displacements[:, 1::2]).max()
        <= 1e-5
        < np.abs(frozen_small.displacements).mean()
    )


def test_run_reports_acceptance_and_caging_by_species():
    mixture = pj.pack(40, 0.5, radius=np.resize([0.5, 0.2], 40), dim=2)
    run = pj.sample(mixture, 3000, burn_in=0, step_size=[0.3, 1e-4])
    assert run.acceptance_by_species[0] < 0.8 < 0.99 < run.acceptance_by_species[1]
    assert run.acceptance_rate == pytest.approx(run.acceptance_by_species.mean())
    assert f"By species: {run.acceptance_by_species[0]:.1%}" in str(run)
    [note] = run.notes
    assert note.startswith("Caged: most particles of species 1 ")
    one_step = pj.sample(mixture, 3000, burn_in=0, step_size=0.3)
    assert one_step.acceptance_by_species[0] > one_step.acceptance_by_species[1]
    assert not one_step.notes


@pytest.mark.parametrize(
    ("fraction", "method", "phase", "notes"),
    [
        (0.48, "auto", "fluid", []),
        (0.6, "auto", "arrested", ["Caged"]),
        (0.54, "fcc", "crystal", []),
    ],
)
def test_run_phase_distinguishes_fluid_glass_and_crystal(fraction, method, phase, notes):
    run = pj.sample(pj.pack(256, fraction, method=method, chains=2), 10_000, burn_in=0)
    assert [note.partition(":")[0] for note in run.notes] == notes
    assert run.phase == run.estimates["Z"].phase == phase


def test_sample_differs_between_seeds_and_copies(start):
    one, wide = (
        pj.sample(start[0], 10, chains=2, seed=seed, **FIXED_OPTIONS).final.positions
        for seed in (1, 2**32 + 1)
    )
    assert not np.array_equal(one, wide)
    assert not np.array_equal(*one)


def test_run_frames_draws_and_msd_are_aligned(start):
    centers = {
        "centers": lambda state: state.positions[0],
        "left": lambda state: state.positions[0, 0] < 3,
    }
    run = pj.sample(start, 40, frames=2, observables=centers, **FIXED_OPTIONS)
    assert run.frames.shape == (5, 2)
    np.testing.assert_array_equal(run.frames[:, -1].positions, run.final.positions)
    np.testing.assert_allclose(
        run.traces["centers"][:, 1::2], run.frames.positions[:, :, 0], atol=1e-5
    )
    np.testing.assert_allclose(run.estimates["centers"].mean, run.traces["centers"].mean((0, 1)))
    assert run.estimates["left"].mean == pytest.approx(run.traces["left"].mean())
    np.testing.assert_allclose(run.msd[:, -1], (run.displacements**2).sum(-1).mean(-1), rtol=1e-5)
    assert "Frames are not independent" in str(run)
    assert "less than a diameter" in str(run)


def test_run_msd_counts_from_the_end_of_burn_in():
    lone = pj.Packing([[1.0]], 0.5, pj.Box([2]))
    run = pj.sample(lone, 30, chains=4000, step_size=5, burn_in=100, observables={})
    exact = 30 * 5**2 / 3
    assert abs(run.msd[:, -1].mean() - exact) < 4 * exact * np.sqrt(2 / 4000)
    assert run.acceptance_rate == 1


def test_run_keeps_its_units_through_pickling():
    slit = pj.pack(10, 0.6, radius=50 * ureg.nm, dim=1, periodic=False)
    start = pj.Packing(slit.positions.to("um"), slit.radii, slit.box)
    run = pickle.loads(pickle.dumps(pj.sample(start, 20_000, step_size=0.05 * ureg.um, frames=2)))
    assert (
        run.final.positions.units
        == run.frames.positions.units
        == run.displacements.units
        == ureg.um
    )
    assert run.msd.units == ureg.nm**2
    assert run.final.overlaps().count == 0
    pressure = run.estimates["wall_pressure"]
    assert abs(pressure.mean - 10 / (0.4 * slit.box.lengths[0])) < 4 * pressure.standard_error
    assert "1/nm" in str(run)


def test_sample_does_not_recompile_for_new_values(start):
    pj.sample(start, 10)
    with record_compilations() as compiled:
        pj.sample(
            pj.pack(256, 0.4, radius=3e-9, aspect=(1, 2, 3), chains=3, seed=9), 77, seed=4, frames=2
        )
        pj.sample(start, 1234, step_size=0.03, burn_in=5, interval=3)
    assert not compiled


def test_sample_retraces_an_observable_in_each_call(rods):
    value = 1.0

    def read_variable(state):
        return state.radii[0] * value

    first = pj.sample(rods, 10, observables={"x": read_variable}, **FIXED_OPTIONS)
    value = 3.0
    second = pj.sample(rods, 10, observables={"x": read_variable}, **FIXED_OPTIONS)
    assert (first.traces["x"][0, 0], second.traces["x"][0, 0]) == (0.5, 1.5)


def test_sample_uses_the_current_large_constant_of_an_observable(rods):
    def make_observables(table):
        return {"x": jax.jit(lambda state: jnp.asarray(table)[state.species[0]])}

    for value in 1, 2:
        run = pj.sample(
            rods,
            10,
            observables=make_observables(np.full(1000, value, np.float32)),
            **FIXED_OPTIONS,
        )
        assert run.traces["x"][0, 0] == value


def test_sample_does_not_recompile_for_an_equal_lambda(rods):
    pj.sample(rods, 10, observables={"x": lambda state: state.positions.max()}, **FIXED_OPTIONS)
    with record_compilations() as compiled:
        pj.sample(rods, 10, observables={"x": lambda state: state.positions.max()}, **FIXED_OPTIONS)
    assert not compiled


def test_run_names_a_nan_observable_and_keeps_the_others(rods):
    broken = {"[red]log[/]": lambda state: jnp.log(state.positions[0, 0] - 7)}
    run = pj.sample(
        rods, 20_000, observables=broken | {"Z": pj.observables.compressibility_factor()}
    )
    assert run.estimates["Z"].verdict == "ok"
    assert any("[red]log[/]" in line and "not finite" in line for line in str(run).splitlines())


def test_sample_does_not_pool_different_systems(rods):
    sides = np.linspace(1, 1.5, 16)[:, None]
    stack = pj.Packing(rods.positions * sides[..., None], 0.5, pj.Box(rods.box.lengths * sides))
    run = pj.sample(stack, 1000, **FIXED_OPTIONS)
    assert run.estimates["Z"].verdict.startswith("chains differ")
    assert run.final.overlaps().count == 0


def test_sample_gives_the_same_chain_under_x64(rods):
    with jax.enable_x64(True):
        wide = pj.sample(rods, 50, **FIXED_OPTIONS)
    np.testing.assert_array_equal(
        wide.final.positions, pj.sample(rods, 50, **FIXED_OPTIONS).final.positions
    )


def test_sample_leaves_a_jammed_start_unchanged():
    crystal = pj.pack(256, np.pi / 18**0.5, method="fcc", chains=2)
    run = pj.sample(crystal, 20)
    np.testing.assert_array_equal(run.final.positions, crystal.positions)
    assert run.estimates["Z"].verdict != "ok"


@pytest.mark.parametrize(
    "periodic",
    [
        (False, True, False),
        *(pytest.param(p, marks=pytest.mark.long) for p in [(True,), (True, False), (True,) * 3]),
    ],
)
@settings(max_examples=25)
@given(data=st.data())
def test_sample_never_returns_overlaps(periodic, data):
    dim = len(periodic)
    scale = 10.0 ** data.draw(st.integers(-10, 6))
    radii = np.resize(data.draw(st.lists(st.floats(0.3, 1), min_size=1, max_size=5)), 24) * scale
    aspect = data.draw(st.lists(st.floats(1, 1.4), min_size=dim, max_size=dim))
    fraction = data.draw(st.floats(1e-4, [0.999, 0.55, 0.3][dim - 1]))
    seed = data.draw(st.integers(0, 2**64))
    start = pj.pack(
        24, fraction, radius=radii, dim=dim, periodic=periodic, aspect=aspect, chains=2, seed=seed
    )
    step = scale * 10 ** data.draw(st.floats(-7, 1))  # tiny steps keep testing contact itself
    run = pj.sample(
        start, 200, seed=seed, step_size=step, burn_in=0, frames=10, observables={}, engine="cells"
    )
    assert min(compute_packing_clearance(start), compute_packing_clearance(run.frames)) >= 0
    assert np.all((run.frames.positions >= 0) & (run.frames.positions < start.box.lengths))


def test_sample_accepts_a_start_that_overlaps_by_rounding():
    crystal = pj.pack(256, np.pi / 18**0.5, method="fcc", chains=1)[0]
    stored = pj.Packing(crystal.positions.astype(np.float32), 0.5, crystal.box)
    assert stored.overlaps().count > 100
    assert pj.sample(stored, 20, chains=2).final.overlaps().worst <= stored.overlaps().worst


def test_sample_never_overlaps_touching_particles():
    touching = pj.Packing(np.arange(24.0)[:, None] * 0.7 + 1 / 3, 0.35, pj.Box([3000]))
    run = pj.sample(
        touching, 400, step_size=2e-6, burn_in=0, frames=20, observables={}, engine="cells"
    )
    assert run.acceptance_rate > 0
    assert compute_packing_clearance(run.frames) > -1e-14


@pytest.mark.parametrize(
    ("make_start", "sweeps", "exact"),
    [
        (lambda seed: pj.pack(10, 0.7, dim=1, chains=4, seed=seed), 2000, compute_rods_z(10, 0.7)),
        (
            lambda seed: pj.Packing([[0.6, 0.6], [1.8, 1.8]], 0.5, pj.Box([2.5, 2.5])),
            2000,
            compute_two_particle_z(2, 2.5),
        ),
    ],
    ids=["rods", "two disks"],
)
@pytest.mark.long
@pytest.mark.newest_jax
def test_sample_intervals_cover_the_exact_value(make_start, sweeps, exact):
    runs = (pj.sample(make_start(seed), sweeps, seed=seed) for seed in range(800))
    ok, covered = compute_coverage((run.estimates["Z"] for run in runs), exact)
    assert ok > 0.9
    assert covered >= 0.93


@pytest.mark.newest_jax
def test_sample_from_one_lattice_is_unbiased_or_has_no_error_bar():
    lattice = pj.pack(10, 0.7, dim=1, method="line", chains=1)[0]
    assert (
        pj.sample(lattice, 1000, chains=4096, step_size=0.1, burn_in=0).estimates["Z"].verdict
        != "ok"
    )
    estimate = pj.sample(lattice, 20, chains=4096).estimates["Z"]
    assert estimate.verdict == "ok"
    assert abs(estimate.mean - compute_rods_z(10, 0.7)) < 4 * estimate.standard_error


def test_sample_stops_on_ctrl_c():
    script = (
        "import jax, packlab_jax as pj, packlab_jax.runtime.thread_pool as w\n"
        "jax.config.update('jax_disable_most_optimizations', True)\n"
        "record = w.ChunkSizer.record_chunk\n"
        "start = pj.pack(10, 0.5, dim=1)\n"
        "w.ChunkSizer.record_chunk = lambda *a: (record(*a), print('running', flush=True))\n"
        "pj.sample(start, 10**9, interval=10**9, burn_in=10**9, step_size=0.1)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background jobs inherit SIGINT ignored.
    default = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    with subprocess.Popen([sys.executable, "-c", default + script], **pipes) as child:
        watchdog = threading.Timer(120, child.kill)
        watchdog.start()
        child.stdout.readline()
        os.kill(child.pid, signal.SIGINT)
        assert "KeyboardInterrupt" in child.communicate()[1]
        watchdog.cancel()
    assert child.returncode == -signal.SIGINT


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"start": np.zeros((3, 3))}, TypeError, "give a Packing"),
        (
            {"start": pj.Packing([[[0], [2]], [[0], [0.5]]], 0.5, pj.Box([4]))},
            ValueError,
            "0 and 1 of chain 1 overlap",
        ),
        ({"start": pj.Packing([[0.1]], 0.5, pj.Box([4], False))}, ValueError, "inside each wall"),
        ({"start": pj.Packing([[1, 1]], 0.6, pj.Box([4, 1]))}, ValueError, "wider than the box"),
        (
            {"start": pj.Packing(np.zeros((300_000, 1)), 0.5, pj.Box([1e6]))},
            ValueError,
            "overlap by 1",
        ),
        (
            {"start": pj.Packing(np.ones((2, 2, 1, 1)), 0.5, pj.Box([4]))},
            ValueError,
            "pick one frame",
        ),
        (
            {"start": pj.Packing([[1]], 0.5, pj.Box([4])), "chains": 10**12},
            ValueError,
            "GB of memory.*chains",
        ),
        ({"sweeps": 10**9, "interval": 1}, ValueError, "GB of memory.*interval"),
        ({"sweeps": 10**9, "frames": 10**9}, ValueError, "GB of memory.*frames"),
        ({"sweeps": 0}, ValueError, "sweeps is 0"),
        ({"sweeps": 1e3}, TypeError, "integer"),
        ({"chains": 3}, ValueError, "stack of 16"),
        ({"step_size": 0}, ValueError, "step_size is 0"),
        ({"step_size": np.inf}, ValueError, "step_size is inf"),
        ({"step_size": 1 * ureg.nm}, TypeError, "step_size has units but start has none"),
        ({"step_size": [0.1, 0.2]}, ValueError, "2 entries for 1 species"),
        ({"burn_in": -1}, ValueError, "burn_in is -1"),
        ({"interval": 11}, ValueError, "interval is 11"),
        (
            {"interval": 10, "measurement_interval": 3},
            ValueError,
            "is 3; it must divide interval=10",
        ),
        ({"frames": 11}, ValueError, "frames is 11"),
        ({"method": "md"}, ValueError, "method is 'md'"),
        ({"method": "event_chain", "step_size": [0.1]}, ValueError, "step_size has shape"),
        (
            {"method": "event_chain", "sweeps": 2**21, "interval": 2**21},
            ValueError,
            "at most 1048576",
        ),
        ({"swaps": True}, ValueError, "all particles are alike"),
        ({"swaps": 0.2}, TypeError, "True or False"),
        ({"pressure": 0}, ValueError, "pressure is 0"),
        ({"pressure": [1, 2]}, ValueError, "one number"),
        ({"pressure": 1 * ureg.bar}, TypeError, "divide it by kT"),
        ({"pressure": 1e-9}, ValueError, "outgrow"),
        ({"pressure": 1 / ureg.nm}, TypeError, "pressure has units"),
        (
            {"pressure": 1, "observables": {"g": pj.observables.pair_correlation()}},
            ValueError,
            "an r_max",
        ),
        (
            {"observables": {"mu": pj.observables.chemical_potential(50)}},
            ValueError,
            "radius is 50",
        ),
        ({"engine": "gpu"}, ValueError, "engine is 'gpu'"),
        ({"observables": [len]}, TypeError, "dict of names"),
        ({"observables": {"x": 3}}, TypeError, "maps 'x' to 3"),
        ({"observables": {"x": lambda state: np.cos(state.positions)}}, TypeError, "'x'.*only JAX"),
        ({"observables": {"x": lambda state: (1, 2)}}, TypeError, "'x'.*one array"),
        ({"observables": {"x": pj.observables.wall_pressure()}}, ValueError, "needs walls"),
    ],
)
def test_sample_rejects_bad_input_before_any_sweep(rods, monkeypatch, changes, error, message):
    monkeypatch.setattr(
        chain_scheduler.ChainScheduler, "run_phase", lambda *_: pytest.fail("a sweep ran")
    )
    with pytest.raises(error, match=message):
        pj.sample(**{"start": rods, "sweeps": 10} | changes)
