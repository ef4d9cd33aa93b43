"""The stored keys, which no renaming in the package may change."""

import dataclasses
import json
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax import observables
from packlab_jax.analysis.bound_observable import BoundObservable
from packlab_jax.analysis.observable_registry import OBSERVABLE_REGISTRY, serialize_observable
from packlab_jax.packing import extract_metadata
from packlab_jax.provenance import Assessment, History
from packlab_jax.simulation.checkpoint import archive, manager, migrations, pickled_analysis, schema
from packlab_jax.simulation.run_config import SamplingOptions
from packlab_jax.stats.block_accumulator import BlockAccumulator
from packlab_jax.stats.estimate import Estimate
from tests.helpers import assert_same_run

pytestmark = pytest.mark.usefixtures("quick_compiles")

STORED_DIRECTORY = Path(__file__).parent / "checkpoints"
RELEASE_DIRECTORY = Path(__file__).parents[1] / "released/5fe3b2b"
BUILT_IN_OBSERVABLES = {
    "bond_order": observables.bond_order(4, 1.5, kind="averaged", by_species=True),
    "chemical_potential": observables.chemical_potential(0.4),
    "insertion_probability": observables.insertion_probability(0.3, 9),
    "packing_fraction": observables.packing_fraction(),
    "compressibility_factor": observables.compressibility_factor(0.1),
    "contact_value": observables.contact_value(),
    "density_mode": observables.density_mode(2, 1),
    "density_profile": observables.density_profile(0, 7),
    "mean_squared_displacement": observables.mean_squared_displacement(),
    "pair_correlation": observables.pair_correlation(9, 2, axes=[0, 1]),
    "structure_factor": observables.structure_factor(5, bins=3),
    "wall_pressure": observables.wall_pressure(1),
}
HEADER_KEYS = """
    count_keys engine id info_keys is_burn_in_unfinished is_tuned kernel_fingerprints origin parts
    periodic run start_history sweeps_done unit_sizes version
"""
RUN_KEYS = """
    chains start units step_size kernel seed sweeps burn_in interval frames first_sweeps method x64
    swaps pressure measurement_interval observables
"""
ARRAY_KEYS = """
    keys steps start/box start/idle_runs start/positions start/radii start/species state/grid
    state/lengths state/origin state/radii state/species state/valid state/velocities
    state/windings evidence/0 evidence/1/sums evidence/1/squares evidence/1/counts kept/readings/0
    kept/readings/1/sums kept/readings/1/squares kept/readings/1/counts kept/accepted_by_draw
    kept/collision_sums kept/frame_lengths kept/frames kept/reading_totals kept/running_sums
    kept/sweeps kept/counts/event_chain/chains kept/counts/event_chain/collisions
    kept/counts/event_chain/cut_short kept/counts/event_chain/particles kept/counts/swap/accepted
    kept/counts/swap/attempted kept/counts/volume_move/accepted kept/counts/volume_move/attempted
"""
UNPICKLING_SCRIPT = """
import pickle, sys
from pathlib import Path
from packlab_jax.xla import compat, forking

runs, released = (pickle.loads(Path(path).read_bytes()) for path in sys.argv[1:])
for run, expected_text in runs:
    assert repr(run) == expected_text
    assert run.crystallinity.shape == run.final.shape
assert not compat.is_backend_initialized()

forking._has_inherited_backend = True
for run in released, pickle.loads(pickle.dumps(released)):
    assert run.estimates["Z"].mean > 1 and run.estimates["g"].x.size and run.acceptance_rate > 0
    assert run.phase is None and "Not assessed" in repr(run)
assert not compat.is_backend_initialized()
"""


@pytest.fixture(scope="module")
def run():
    start = pj.pack(12, 0.6, radius=[0.5, 0.4] * 6, dim=1, chains=3)
    moves = {"method": "event_chain", "swaps": True, "pressure": 1.5, "step_size": 0.2}
    curves = {"g": observables.pair_correlation(4, 2.0)}
    return pj.sample(start, 20, burn_in=20, observables=curves, **moves)


def restore_archive(header, arrays):
    migrated = migrations.migrate_archive((header, arrays))
    return schema.restore_config(migrated), schema.restore_progress(migrated)


def test_schema_stores_these_keys(run):
    header, arrays = schema.serialize_run(run.config, run.progress)
    assert sorted(header) == HEADER_KEYS.split()
    assert list(header["run"]) == RUN_KEYS.split()
    assert list(header["start_history"]) == ["correlated", "disordered", "equilibrated"]
    assert sorted(arrays) == sorted(ARRAY_KEYS.split())


def test_schema_tables_cover_every_field():
    option_fields = {field.name for field in dataclasses.fields(SamplingOptions)}
    assert set(schema.OPTION_KEYS.values()) == option_fields
    assert set(schema.HISTORY_KEYS.values()) == set(History._fields)
    assert set(schema.ACCUMULATOR_KEYS.values()) == set(BlockAccumulator._fields)
    for table, record_type in [
        (pickled_analysis.ASSESSMENT_KEYS, Assessment),
        (pickled_analysis.ESTIMATE_KEYS, Estimate),
    ]:
        assert set(table.values()) == {field.name for field in dataclasses.fields(record_type)}


def test_schema_names_any_missing_key(run):
    header, arrays = schema.serialize_run(run.config, run.progress)
    for key in arrays:
        with pytest.raises(archive.CorruptCheckpointError, match=f"lacks the key '{key}'"):
            restore_archive(header, {name: arrays[name] for name in arrays if name != key})
    del header["run"]["swaps"]
    with pytest.raises(archive.CorruptCheckpointError, match="lacks the key 'swaps'"):
        restore_archive(header, arrays)


@pytest.mark.parametrize(
    ("particle_count", "axes", "expected"),
    [(39_000, None, None), (10**5, None, 6.1709232), (10**6, [0, 2], 14.123250)],
)
def test_migration_keeps_the_reduced_default_k_max(particle_count, axes, expected):
    """The expected values are those of 5fe3b2b."""
    header, arrays = archive.load_archive(RELEASE_DIRECTORY / "spheres-metropolis")
    settings = {"species": 0, "k_max": None, "bins": 200, "axes": axes}
    header["run"]["observables"]["S"] = {"kind": "StructureFactor", "settings": settings}
    arrays["state/lengths"] = np.float32([[90, 40, 70]])
    arrays["state/radii"] = np.ones((1, particle_count), np.float32)
    header, _ = migrations.migrate_archive((header, arrays))
    assert header["run"]["observables"]["S"]["settings"]["k_max"] == pytest.approx(expected)


def test_run_unpickles_without_starting_jax(run, tmp_path):
    options = {"step_size": 0.1, "burn_in": 0}
    runs = {
        "crystal": pj.sample(pj.pack(108, 0.55, method="fcc", chains=4), 200, **options),
        "dense fluid": pj.sample(pj.pack(108, 0.48, chains=4), 200, **options),
        "curve": run,
    }
    assert runs["crystal"].phase == "crystal"
    path = tmp_path / "runs.pickle"
    path.write_bytes(pickle.dumps([(each, repr(each)) for each in runs.values()]))
    released_path = RELEASE_DIRECTORY / "spheres-metropolis.pickle"
    subprocess.run([sys.executable, "-c", UNPICKLING_SCRIPT, path, released_path], check=True)


def test_run_pickle_keeps_the_analysis_and_its_units():
    start = pj.pack(12, 0.6, radius=50 * pj.ureg.nm, dim=1, periodic=False, chains=5)
    curves = {"P": observables.wall_pressure(), "profile": observables.density_profile(bins=8)}
    run = pj.sample(start, 3000, observables=curves)
    restored = pickle.loads(pickle.dumps(run))
    assert_same_run(restored, run)
    assert run.estimates["P"].verdict == "ok"
    assert restored.analysis.assessments == run.analysis.assessments
    for name, estimate in run.estimates.items():
        assert repr(restored.estimates[name]) == repr(estimate)
    assert restored.estimates["profile"].names == run.estimates["profile"].names
    assert not restored.traces["P"].magnitude.flags.writeable
    np.testing.assert_array_equal(restored.crystallinity, run.crystallinity, strict=True)


def test_run_pickle_names_only_one_function_of_the_package(run):
    data = pickle.dumps(run)
    strings = {value for _, value, _ in pickletools.genops(data) if isinstance(value, str)}
    assert [each for each in strings if each.startswith("packlab_jax.")] == [
        "packlab_jax.simulation.run"
    ]
    assert "restore_run" in strings
    np.testing.assert_array_equal(pickle.loads(data).final.positions, run.final.positions)


@pytest.mark.parametrize(
    "directory",
    [*sorted(STORED_DIRECTORY.glob("*/")), *sorted(RELEASE_DIRECTORY.glob("*/"))],
    ids=lambda path: path.name,
)
def test_released_checkpoint_keeps_its_id(directory):
    stored = manager.load_checkpoint(directory)
    header, _ = schema.serialize_config(schema.restore_config(stored))
    assert header["id"] == stored[0]["id"]


def test_released_pickle_equals_its_checkpoint():
    run = pickle.loads((RELEASE_DIRECTORY / "spheres-metropolis.pickle").read_bytes())
    header, arrays = schema.serialize_run(run.config, run.progress)
    expected_header, expected_arrays = schema.serialize_run(
        *restore_archive(*archive.load_archive(RELEASE_DIRECTORY / "spheres-metropolis"))
    )
    assert header == expected_header
    np.testing.assert_equal(arrays, expected_arrays)
    assert run.phase == "fluid"


def test_registry_stores_every_field_of_every_built_in_observable():
    assert sorted(BUILT_IN_OBSERVABLES) == sorted(observables.__all__)
    for observable in BUILT_IN_OBSERVABLES.values():
        entry = OBSERVABLE_REGISTRY[serialize_observable(observable)["kind"]]
        assert set(entry.fields.values()) == {each.name for each in dataclasses.fields(observable)}


def test_registry_reads_and_writes_released_observables():
    paths = STORED_DIRECTORY.glob("*-observables.json")
    forms = {name: form for path in paths for name, form in json.loads(path.read_text()).items()}
    assert sorted(forms) == sorted(observables.__all__)
    metadata = extract_metadata(pj.Packing([[1, 1], [3, 3]], [0.5, 0.6], pj.Box([9, 9])))
    for name, observable in BUILT_IN_OBSERVABLES.items():
        restored = BoundObservable.from_json(forms[name])
        assert restored.function == observable.resolve_settings(metadata)
        assert json.dumps(restored.to_json()) == json.dumps(forms[name])
