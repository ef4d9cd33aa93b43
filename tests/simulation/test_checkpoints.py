"""Stopping, resuming and extending. tests/test_cli.py kills real processes."""

import itertools
import os
import pickle
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax import observables, unit_registry, ureg
from packlab_jax.runtime import devices, thread_pool
from packlab_jax.simulation import burn_in, fingerprints
from packlab_jax.simulation.checkpoint import archive, manager
from packlab_jax.simulation.execution import chain_scheduler
from packlab_jax.xla import platforms
from tests.helpers import assert_same_run

pytestmark = pytest.mark.usefixtures("quick_compiles")

STORED_DIRECTORY = Path(__file__).parent / "checkpoints"
OBSERVABLES = {"P": observables.wall_pressure(), "profile": observables.density_profile(bins=8)}
AUTOMATIC_OPTIONS = {"frames": 3, "interval": 7, "observables": OBSERVABLES}
FIXED_OPTIONS = {"step_size": 9 * ureg.nm, "burn_in": 20, **AUTOMATIC_OPTIONS}
ALL_MOVES = FIXED_OPTIONS | {"method": "event_chain", "swaps": True, "pressure": 0.03 / ureg.nm}
ALL_MOVES["observables"] = {
    "P": OBSERVABLES["P"],
    "mu": observables.chemical_potential(9 * ureg.nm),
}


@pytest.fixture(scope="module")
def start():
    radii = np.resize([50, 30], 12) * ureg.nm
    return pj.pack(12, 0.7, radius=radii, dim=1, periodic=False, chains=5)


@pytest.fixture
def recorder(monkeypatch, tmp_path):
    """Saves after every chunk until `stop()`, and lists `copies` of what was saved."""
    copies = []
    save = archive.save_archive

    def save_and_copy(directory, header, arrays):
        save(directory, header, arrays)
        copies.append(tmp_path / f"snapshot {len(copies)}")
        copies[-1].mkdir()
        shutil.copy(directory / archive.LATEST_FILE_NAME, copies[-1])

    with monkeypatch.context() as patch:
        patch.setattr(archive, "save_archive", save_and_copy)
        patch.setattr(manager, "SAVE_INTERVAL_SECONDS", 0)
        patch.setattr(manager, "_MIN_RUN_TO_SAVE_RATIO", 0)
        patch.setattr(
            thread_pool.ChunkSizer,
            "record_chunk",
            lambda sizer, *_: setattr(sizer, "chunk_size", 300),
        )
        patch.setattr(devices, "count_workers", lambda: 2)
        yield SimpleNamespace(copies=copies, stop=patch.undo)


def test_resume_equals_uninterrupted_run_at_any_point_on_other_cores(
    start, recorder, tmp_path, monkeypatch
):
    copies = recorder.copies
    monkeypatch.setattr(burn_in, "_MIN_SWEEPS", 160)
    checkpointed = pj.sample(start, 1000, checkpoint=tmp_path / "a", **AUTOMATIC_OPTIONS)
    recorder.stop()
    expected = pj.sample(start, 1000, **AUTOMATIC_OPTIONS)
    assert_same_run(checkpointed, expected)
    assert expected.burn_in > 160  # so it has doubled

    phases = set()
    for number, directory in enumerate(copies[:: len(copies) // 25] + copies[-2:]):
        header, arrays = archive.load_archive(directory)
        is_ragged = np.ptp(arrays.get("unfinished/sweeps", 0)) > 0
        phases.add((header["is_tuned"], "evidence/0" in arrays, "kept/sweeps" in arrays, is_ragged))
        monkeypatch.setattr(devices, "count_workers", lambda threads=1 + number % 3: threads)
        assert_same_run(pj.resume(directory), expected)
    # Tuning, burn-in, production and the end.
    assert phases >= {(0, 0, 0, 0), (1, 0, 0, 1), (1, 1, 0, 1), (1, 1, 1, 0)}

    monkeypatch.setattr(platforms, "CPU_PLATFORM", "none")
    with jax.default_device(None):  # four devices, each with an accelerator's program
        on_accelerators = pj.resume(copies[len(copies) // 25 * 12 + 1])
    np.testing.assert_array_equal(on_accelerators.frames.positions.m, expected.frames.positions.m)
    np.testing.assert_allclose(on_accelerators.traces["P"].m, expected.traces["P"].m, atol=1e-6)


def test_extend_equals_the_longer_run(start, recorder, tmp_path):
    copies = recorder.copies
    first = pj.sample(start, 600, checkpoint=tmp_path / "a", **FIXED_OPTIONS)
    copy_count = len(copies)
    extended = first.extend(1200, checkpoint=tmp_path / "a")
    recorder.stop()
    longer = pj.sample(start, 1800, **FIXED_OPTIONS | {"frames": 9})
    assert_same_run(extended, longer, curves_to=1e-12)
    partly_extended = first.extend(1, checkpoint=tmp_path / "b").extend(3)
    assert_same_run(
        partly_extended.extend(1196, checkpoint=tmp_path / "b"), longer, curves_to=1e-12
    )
    assert_same_run(pickle.loads(pickle.dumps(first)).extend(1200), extended)
    assert_same_run(pj.resume(copies[copy_count + 3]), extended)
    assert_same_run(pj.resume(tmp_path / "a"), extended)
    assert_same_run(first, pj.sample(start, 600, **FIXED_OPTIONS))
    assert first.extend(199).frames.shape == (5, 3)
    with pytest.raises(ValueError, match="this run with 1,800 sweeps, and not 610"):
        first.extend(10, checkpoint=tmp_path / "a")


def test_resume_and_extend_are_exact_with_thinning(start, recorder, tmp_path):
    copies = recorder.copies
    settings = FIXED_OPTIONS | {"interval": 21, "measurement_interval": 7}
    expected = pj.sample(start, 3000, checkpoint=tmp_path / "a", **settings)
    recorder.stop()
    assert expected.estimates["P"].verdict == "ok"
    for path in copies[:: len(copies) // 6]:
        assert_same_run(pj.resume(path), expected)
    extended = pj.sample(start, 1000, **settings | {"frames": 1}).extend(2000)
    assert_same_run(extended, expected, curves_to=1e-12)
    counts = (run.progress.production.events_by_draw for run in (extended, expected))
    np.testing.assert_array_equal(*counts, strict=True)


def run_jobs_serially(jobs, _, on_chunk):
    """`run_jobs` without threads, so that what each checkpoint holds is deterministic."""
    list(itertools.zip_longest(*(map(on_chunk, job) for job in jobs)))


def test_resume_and_extend_are_exact_with_all_moves(start, recorder, tmp_path, monkeypatch):
    copies = recorder.copies
    with monkeypatch.context() as patch:
        patch.setattr(chain_scheduler, "run_jobs", run_jobs_serially)
        expected = pj.sample(start, 150, checkpoint=tmp_path / "a", **ALL_MOVES)
    recorder.stop()
    assert_same_run(pj.sample(start, 150, **ALL_MOVES), expected)
    assert_same_run(pj.sample(start, 50, **ALL_MOVES | {"frames": 1}).extend(100), expected)
    between_draws = [
        path
        for path in copies
        if np.any(archive.load_archive(path)[1].get("unfinished/collision_sums"))
    ]
    assert len(between_draws) > 2
    for path in {*between_draws, *copies[::3]}:
        assert_same_run(pj.resume(path), expected)
    with pytest.raises(ValueError, match=r"its pressure is 0\.03, and not 0\.04"):
        pj.sample(start, 150, checkpoint=tmp_path / "a", **ALL_MOVES | {"pressure": 0.04 / ureg.nm})


def test_resume_continues_a_released_run_with_all_moves_from_its_stored_state(tmp_path):
    """Its first two chains stopped at sweep 100 of 150, between two draws 7 sweeps apart."""
    stored = np.load(STORED_DIRECTORY / "2-all-moves" / archive.LATEST_FILE_NAME)
    run = pj.resume(shutil.copytree(STORED_DIRECTORY / "2-all-moves", tmp_path / "run"))
    np.testing.assert_array_equal(
        run.traces["P"].m[:, :14], stored["unfinished/readings/1"][:, :14, 0]
    )
    frame_fractions = run.frames.positions.m[:, 0] / run.frames.box.lengths.m[:, :1]
    np.testing.assert_allclose(frame_fractions, stored["unfinished/frames"][:, 0].mT / 2**31)

    fields = {name.removeprefix("state/"): stored[name][:2] for name in stored if "state/" in name}
    states = pj.State(**fields, sweep_count=np.full(2, 20 + 100, np.int32), periodic=(False,))
    kernel = pj.compose(pj.event_chain(9.0), pj.swap(), pj.volume_move(0.03))
    final, _, (events, *_) = pj.run_chains(stored["keys"][:2], kernel, states, 50, interval=5)
    np.testing.assert_array_equal(run.progress.states.grid[:2], final.grid)
    sums = stored["unfinished/collision_sums"][:2] + np.asarray(events.sums)[:, 0]
    np.testing.assert_allclose(run.traces["P"].m[:2, 14], sums[:, 2] / sums[:, 0], rtol=1e-5)


def test_sample_reopens_its_checkpoint_and_rejects_another_run(start, tmp_path, monkeypatch):
    run = pj.sample(start, 30, checkpoint=tmp_path, **FIXED_OPTIONS)
    saved = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(
        chain_scheduler.ChainScheduler, "run_phase", lambda *_: pytest.fail("a sweep ran")
    )
    assert_same_run(pj.sample(start, 30, checkpoint=tmp_path, **FIXED_OPTIONS), run)
    assert_same_run(pj.resume(tmp_path / archive.LATEST_FILE_NAME), run)
    finer = OBSERVABLES | {"P": observables.wall_pressure(width=0.01)}
    for name, value in [
        ("start", start[::-1]),
        ("sweeps", 31),
        ("seed", 1),
        ("step_size", 8 * ureg.nm),
        ("burn_in", None),
        ("interval", 5),
        ("frames", 2),
        ("observables", finer),
        ("observables", dict(reversed(OBSERVABLES.items()))),
    ]:
        with pytest.raises(ValueError, match=f"different run: its {name}"):
            pj.sample(
                **{"start": start, "sweeps": 30, **FIXED_OPTIONS, name: value}, checkpoint=tmp_path
            )
    with pytest.raises(ValueError, match="is a file"):
        pj.sample(start, 30, checkpoint=tmp_path / archive.PREVIOUS_FILE_NAME)
    with pytest.raises(FileNotFoundError, match=r"no checkpoint\.npz"):
        pj.resume(tmp_path / "other")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == saved


def test_resume_requires_and_checks_user_observables(start, recorder, tmp_path, monkeypatch):
    def make_observables(factor, limit=1e6):
        return {"x": lambda state: (factor * state.positions[:2, 0]).clip(max=limit)}

    with jax.enable_x64(True):
        expected = pj.sample(
            start,
            900,
            checkpoint=tmp_path / "a",
            **FIXED_OPTIONS | {"observables": make_observables(1)},
        )
    copies = recorder.copies
    recorder.stop()
    interrupted = copies[len(copies) // 2]
    for passed_observables, message in [
        (None, "measures 'x'.*observables="),
        (make_observables(1, limit=1e5), "'x' computed something else"),
        ({"y": make_observables(1)["x"]}, "'y' is not one that the run measured"),
    ]:
        with pytest.raises(ValueError, match=message):
            pj.resume(interrupted, observables=passed_observables)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="something else"):
        patch.setattr(
            fingerprints, "_compute_software_digest", lambda _: "another JAX"
        )  # only values can then tell
        pj.resume(interrupted, observables=make_observables(1.01))
    assert_same_run(pj.resume(interrupted, observables=make_observables(1)), expected)
    assert_same_run(opened := pj.resume(tmp_path / "a"), expected)
    assert_same_run(opened.extend(9, observables=make_observables(1)), expected.extend(9))


def test_extend_rejects_another_user_observable_of_the_same_shape(start, tmp_path):
    def make_observables(index):
        return {"x": lambda state: state.positions[index, 0] + state.displacements[index, 0]}

    options = FIXED_OPTIONS | {"observables": make_observables(0), "measurement_interval": 1}
    run = pj.sample(start, 70, checkpoint=tmp_path, **options)
    for source in run, pj.resume(tmp_path), pickle.loads(pickle.dumps(run)):
        with pytest.raises(ValueError, match="'x' does not repeat the last draw"):
            source.extend(7, observables=make_observables(1))
        assert_same_run(source.extend(7, observables=make_observables(0)), run.extend(7))
    with pytest.raises(ValueError, match="'x' does not repeat the last draw"):
        pj.resume(tmp_path, observables=make_observables(1))


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_sample_saves_and_stops_on_a_signal(start, tmp_path, monkeypatch, number, error):
    chunks = []

    def signal_at_chunk_30(sizer, *_):
        sizer.chunk_size = 50
        chunks.append(1)
        if len(chunks) == 30:
            os.kill(os.getpid(), number)

    handler = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    original_handler = signal.signal(number, handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(thread_pool.ChunkSizer, "record_chunk", signal_at_chunk_30)
            pj.sample(start, 20_000, checkpoint=tmp_path, **FIXED_OPTIONS)
        assert signal.getsignal(number) == handler
    finally:
        signal.signal(number, original_handler)
    assert 0 < archive.load_archive(tmp_path)[1]["unfinished/sweeps"].sum() < 5 * 20_000
    assert_same_run(pj.resume(tmp_path), pj.sample(start, 20_000, **FIXED_OPTIONS))


@pytest.mark.parametrize("name", ["micron", "pixel"])
def test_resume_keeps_the_stored_size_of_a_redefined_unit(name, tmp_path):
    def sample_rods(meters):
        unit = unit_registry.restore_unit(name, meters)
        start = pj.Packing([[1], [3]] * unit, 0.5 * unit, pj.Box([4] * unit))
        settings = {"step_size": 0.5 * unit, "burn_in": 0, "observables": {}}
        return pj.sample(start, 10, checkpoint=tmp_path, **settings)

    sample_rods(1e-7)
    np.testing.assert_allclose(pj.resume(tmp_path).final.radii.m_as("nm"), 50)
    with pytest.raises(ValueError, match=f"its {name} is 1e-07 m, and not 2e-07 m"):
        sample_rods(2e-7)


def test_resume_continues_after_a_full_disk(start, recorder, tmp_path, full_disk):
    directory = tmp_path / "a"
    with full_disk(30_000), pytest.raises(OSError, match=r"Cannot save.*the last one is intact"):
        pj.sample(start, 5000, checkpoint=directory, **FIXED_OPTIONS)
    recorder.stop()
    assert sorted(os.listdir(directory)) == [archive.LATEST_FILE_NAME, archive.PREVIOUS_FILE_NAME]
    assert archive.load_archive(directory)[1]["unfinished/sweeps"].any()
    assert_same_run(pj.resume(directory), pj.sample(start, 5000, **FIXED_OPTIONS))


def test_resume_falls_back_from_a_truncated_archive(start, tmp_path, caplog):
    run = pj.sample(start, 30, checkpoint=tmp_path, **FIXED_OPTIONS)
    os.truncate(tmp_path / archive.LATEST_FILE_NAME, 5000)
    assert_same_run(pj.resume(tmp_path), run)
    assert "truncated" in caplog.text


@pytest.mark.parametrize(
    ("name", "sweeps", "burn_in", "displacements", "pressure"),
    [
        (
            "1-burn-in",
            100,
            1280,
            [
                -1.8487476876803806,
                39.64281742061887,
                98.74071542705808,
                41.20292620999472,
                10.01683154276439,
            ],
            0.03899161,
        ),
        (
            "1-extension",
            900,
            20,
            [
                -27.975390212876455,
                81.01778307131357,
                13.392619575772965,
                -14.674632464136396,
                13.202643820217677,
            ],
            0.01787298,
        ),
    ],
)
def test_resume_finishes_checkpoints_of_format_1(
    tmp_path, name, sweeps, burn_in, displacements, pressure
):
    """The values are those of uninterrupted runs. Never write these files again."""
    run = pj.resume(shutil.copytree(STORED_DIRECTORY / name, tmp_path / name))
    assert (run.sweeps, run.burn_in, run.final.shape) == (sweeps, burn_in, (5,))
    assert run.displacements.m_as("nm")[:, 0, 0].tolist() == displacements
    assert run.traces["P"].m_as("1/nm").mean() == pytest.approx(pressure, rel=1e-5)
    assert run.frames.shape == (5, 3 if sweeps == 100 else 9)
    assert run.estimates["profile"].mean.m.mean() == pytest.approx(12 / run.final.box.lengths.m[0])
