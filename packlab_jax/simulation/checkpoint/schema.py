"""A run as the header and arrays of an archive. docs/checkpoints.md describes the keys.

Every stored key is a string in this module, so renaming a Python attribute cannot change the
format. The `restore_*` functions take the result of `migrations.migrate_archive`.
"""

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from packlab_jax import units
from packlab_jax.analysis.bound_observable import BoundObservable
from packlab_jax.box import Box
from packlab_jax.core.arguments import has_units
from packlab_jax.packing import Packing, make_unchecked_state
from packlab_jax.packing_updates import attach_idle_run_counts, get_idle_run_counts
from packlab_jax.provenance import History
from packlab_jax.runtime.seeds import compute_digest
from packlab_jax.simulation.checkpoint.archive import VERSION, Archive, Arrays, Header
from packlab_jax.simulation.diagnostics.scales import Scales
from packlab_jax.simulation.fingerprints import Fingerprint
from packlab_jax.simulation.moves.kernel_argument import KernelArgument
from packlab_jax.simulation.run_config import RunConfig, RunProgress, SamplingOptions
from packlab_jax.simulation.sample_buffer import SampleBuffer
from packlab_jax.states.state import State
from packlab_jax.stats.block_accumulator import BlockAccumulator

# Each table maps a stored key to an attribute. The order of the first is part of a run's id.
OPTION_KEYS = {
    "seed": "seed",
    "sweeps": "sweeps",
    "burn_in": "burn_in",
    "interval": "interval",
    "frames": "initial_frames",
    "first_sweeps": "initial_sweeps",
    "method": "method",
    "x64": "x64",
    "swaps": "swaps",
    "pressure": "pressure",
    "measurement_interval": "measurement_interval",
}
HISTORY_KEYS = {
    "correlated": "is_correlated",
    "disordered": "is_disordered",
    "equilibrated": "is_equilibrated",
}
PROGRESS_KEYS = {
    "is_tuned": "is_tuned",
    "sweeps_done": "completed_sweeps",
    "is_burn_in_unfinished": "is_burn_in_unfinished",
}
# The velocities are an optional part, and `sweep_count` is unused: a run counts its own sweeps.
STATE_KEYS = {
    "grid": "grid",
    "origin": "origin",
    "windings": "windings",
    "radii": "radii",
    "species": "species",
    "lengths": "lengths",
    "valid": "valid",
}
# The other attributes are collections, stored under "counts/", "info/" and "readings/".
BUFFER_KEYS = {
    "sweeps": "sweep_counts",
    "accepted_by_draw": "events_by_draw",
    "frames": "frame_grids",
    "frame_lengths": "frame_lengths",
    "collision_sums": "collision_sums",
    "reading_totals": "value_totals",
    "running_sums": "value_totals_by_draw",
}
ACCUMULATOR_KEYS = {"sums": "sums", "squares": "squares", "counts": "counts"}
BUFFER_PARTS = {"kept": "production", "unfinished": "unfinished"}

# Settings that later formats added. At these values they are left out of a run's id.
_NEUTRAL_SETTINGS = {"swaps": False, "pressure": None, "measurement_interval": None, "kernel": None}


def serialize_run(config: RunConfig, progress: RunProgress) -> Archive:
    """Return the whole archive of a run."""
    config_header, config_arrays = serialize_config(config)
    progress_header, progress_arrays = serialize_progress(progress)
    return {"version": VERSION} | config_header | progress_header, config_arrays | progress_arrays


def serialize_config(config: RunConfig) -> Archive:
    """Return the fixed part of an archive. `header["run"]` is what tells runs apart."""
    start = config.start
    lengths = {"positions": start.positions, "radii": start.radii, "box": start.box.lengths}
    if config.step_size is not None:
        lengths["step_size"] = config.step_size
    magnitudes = {key: units.split_unit(key, length)[0] for key, length in lengths.items()}
    length_units = {key: length.units for key, length in lengths.items() if has_units(length)}
    step_size = magnitudes.pop("step_size", None)
    start_arrays = magnitudes | {
        "species": start.species,
        "idle_runs": np.asarray(get_idle_run_counts(start), np.int64),
    }
    run = {
        "chains": len(start),
        "start": compute_digest(start.box.periodic, *start_arrays.values()),
        "units": {key: f"{unit:D}" for key, unit in length_units.items()},
        "step_size": None if step_size is None else step_size.tolist(),
        "kernel": config.kernel and config.kernel.description,
        **store_attributes(config.options, OPTION_KEYS),
        "observables": {name: each.to_json() for name, each in config.observables.items()},
    }
    fingerprints = config.kernel.fingerprints if config.kernel else []
    history = store_attributes(config.start_history, HISTORY_KEYS)
    header = {
        "id": _compute_run_id(run),
        "run": run,
        "periodic": start.box.periodic,
        "unit_sizes": {
            f"{unit:D}": units.compute_meters_per_unit(unit) for unit in length_units.values()
        },
        "engine": config.engine,
        "origin": config.metadata,
        "start_history": {key: bool(value) for key, value in history.items()},
        "kernel_fingerprints": len(fingerprints),
    }
    arrays = {f"start/{key}": array for key, array in start_arrays.items()}
    arrays["keys"] = config.keys
    for index, fingerprint in enumerate(fingerprints):
        arrays |= serialize_fingerprint(fingerprint, index, "kernel/")
    return json.loads(json.dumps(header, default=float)), arrays


def restore_config(archive: Archive) -> RunConfig:
    """Invert `serialize_config`, without the caller's own observables and kernel."""
    header, arrays = archive
    run = header["run"]
    options = SamplingOptions(**restore_attributes(run, OPTION_KEYS))
    positions = _restore_length(header, "positions", arrays["start/positions"])
    radii = _restore_length(header, "radii", arrays["start/radii"])
    box = Box(_restore_length(header, "box", arrays["start/box"]), header["periodic"])
    start = Packing(positions, radii, box, arrays["start/species"])
    start = attach_idle_run_counts(start, arrays["start/idle_runs"])
    with jax.enable_x64(options.x64):
        start_states = make_unchecked_state(start)
    step_size = run["step_size"]
    return RunConfig(
        start=start,
        start_grid=np.asarray(start_states.grid),
        start_history=History(**restore_attributes(header["start_history"], HISTORY_KEYS)),
        scales=Scales.from_states(start_states),
        keys=arrays["keys"],
        options=options,
        step_size=None if step_size is None else _restore_length(header, "step_size", step_size),
        engine=header["engine"],
        kernel=restore_kernel(archive),
        observables={
            name: BoundObservable.from_json(stored) for name, stored in run["observables"].items()
        },
        metadata=json.loads(json.dumps(header["origin"])),  # as plain dicts
    )


def restore_kernel(archive: Archive) -> KernelArgument | None:
    """Return what identifies the run's `kernel` argument, or None if it had none."""
    header, arrays = archive
    if header["run"]["kernel"] is None:
        return None
    indices = range(header["kernel_fingerprints"])
    fingerprints = [restore_fingerprint(arrays, index, "kernel/") for index in indices]
    return KernelArgument(None, header["run"]["kernel"], fingerprints)


def serialize_progress(progress: RunProgress) -> Archive:
    """Return the changing part of an archive. `header["parts"]` lists its optional parts."""
    header = store_attributes(progress, PROGRESS_KEYS)
    header |= {"parts": [], "count_keys": [], "info_keys": []}
    arrays = store_attributes(progress.states, STATE_KEYS, "state/")
    arrays["steps"] = progress.steps
    if progress.states.velocities.any():
        header["parts"].append("velocities")
        arrays["state/velocities"] = progress.states.velocities
    if progress.burn_in_samples is not None:
        header["parts"].append("evidence")
        arrays |= _serialize_values(progress.burn_in_samples, "evidence/")
    for part, buffer in store_attributes(progress, BUFFER_PARTS).items():
        if buffer is None:
            continue
        header["parts"].append(part)
        header["count_keys"] = sorted(buffer.move_counts)
        header["info_keys"] = sorted(buffer.user_sums)
        arrays |= store_attributes(buffer, BUFFER_KEYS, f"{part}/")
        arrays |= _serialize_values(buffer.values, f"{part}/readings/")
        for key, counts in buffer.move_counts.items():
            arrays[f"{part}/counts/{key}"] = counts
        # By index, since the caller chose these keys, and they need not be valid file names.
        for index, key in enumerate(header["info_keys"]):
            arrays[f"{part}/info/{index}"] = buffer.user_sums[key]
    return header, arrays


def restore_progress(archive: Archive) -> RunProgress:
    """Invert `serialize_progress`."""
    header, arrays = archive
    parts = header["parts"]
    leaves = restore_attributes(arrays, STATE_KEYS, "state/")
    leaves["sweep_count"] = np.zeros(arrays["state/valid"].shape, np.int32)
    leaves["velocities"] = np.zeros(arrays["state/grid"].shape, np.float32)
    if "velocities" in parts:
        leaves["velocities"] = arrays["state/velocities"]
    buffers: dict[str, Any] = {
        attribute: _restore_buffer(archive, part)
        for part, attribute in BUFFER_PARTS.items()
        if part in parts
    }
    return RunProgress(
        states=State(**leaves, periodic=tuple(header["periodic"])),
        steps=arrays["steps"],
        burn_in_samples=_restore_values(archive, "evidence/") if "evidence" in parts else None,
        **buffers,
        **restore_attributes(header, PROGRESS_KEYS),
    )


def serialize_fingerprint(fingerprint: Fingerprint, index: int, prefix: str = "") -> Arrays:
    """Return the arrays for observable number `index` or, under "kernel/", that user kernel."""
    digests = np.array([fingerprint.software_digest, fingerprint.code_digest])
    return {f"{prefix}values/{index}": fingerprint.values, f"{prefix}code/{index}": digests}


def restore_fingerprint(arrays: Arrays, index: int, prefix: str = "") -> Fingerprint:
    """Invert `serialize_fingerprint`."""
    software_digest, code_digest = arrays[f"{prefix}code/{index}"].tolist()
    return Fingerprint(arrays[f"{prefix}values/{index}"], software_digest, code_digest)


def store_attributes(source: Any, table: dict[str, str], prefix: str = "") -> dict[str, Any]:
    """Return the attributes of `source` that `table` lists, by stored key."""
    return {prefix + key: getattr(source, attribute) for key, attribute in table.items()}


def restore_attributes(
    stored: Mapping[str, Any], table: dict[str, str], prefix: str = ""
) -> dict[str, Any]:
    """Return the values in `stored` that `table` lists, by attribute name."""
    return {attribute: stored[prefix + key] for key, attribute in table.items()}


def _compute_run_id(run: Header) -> str:
    """Digest the settings, so that a run keeps its id when extended and in later formats."""
    omitted_items = (_NEUTRAL_SETTINGS | {"sweeps": run["sweeps"]}).items()
    return compute_digest(dict(item for item in run.items() if item not in omitted_items))


def _restore_length(header: Header, key: str, magnitude: Any) -> units.Length:
    unit_name = header["run"]["units"].get(key)  # plain numbers have none
    if unit_name is None:
        return np.asarray(magnitude)
    from pint import PintError  # slow to import

    from packlab_jax.unit_registry import restore_unit

    try:
        unit = restore_unit(unit_name, header["unit_sizes"].get(unit_name))
    except PintError:
        raise ValueError(
            f"The checkpoint's unit is {unit_name!r}; define it in packlab_jax.ureg, and try again."
        ) from None
    return units.attach_unit(np.asarray(magnitude), unit)


def _serialize_values(values: list[Any], prefix: str) -> Arrays:
    arrays: Arrays = {}
    for index, table in enumerate(values):
        if isinstance(table, BlockAccumulator):
            arrays |= store_attributes(table, ACCUMULATOR_KEYS, f"{prefix}{index}/")
        else:
            arrays[f"{prefix}{index}"] = table
    return arrays


def _restore_values(archive: Archive, prefix: str) -> list[Any]:
    header, arrays = archive

    def restore_table(key: str) -> Any:
        if any(f"{key}/{name}" in arrays for name in ACCUMULATOR_KEYS):
            return BlockAccumulator(**restore_attributes(arrays, ACCUMULATOR_KEYS, f"{key}/"))
        return arrays[key]

    table_count = 1 + len(header["run"]["observables"])  # the first is the monitor
    return [restore_table(f"{prefix}{index}") for index in range(table_count)]


def _restore_buffer(archive: Archive, part: str) -> SampleBuffer:
    header, arrays = archive
    return SampleBuffer(
        move_counts={key: arrays[f"{part}/counts/{key}"] for key in header["count_keys"]},
        user_sums={
            key: arrays[f"{part}/info/{index}"] for index, key in enumerate(header["info_keys"])
        },
        values=_restore_values(archive, f"{part}/readings/"),
        **restore_attributes(arrays, BUFFER_KEYS, f"{part}/"),
    )
