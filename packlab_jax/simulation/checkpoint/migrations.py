"""Upgrading the archive of any released format to the current one.

Each step works on stored keys alone, so no change to the rest of the package can break it.
"""

import json
from typing import Any, NoReturn

import numpy as np

from packlab_jax.simulation.checkpoint.archive import (
    VERSION,
    Archive,
    Arrays,
    CorruptCheckpointError,
    Header,
    check_version,
)


class _StrictDict(dict[str, Any]):
    """Part of an archive, in which a missing key is an error that the user can understand."""

    def __missing__(self, key: str) -> NoReturn:
        raise CorruptCheckpointError(
            f"The checkpoint lacks the key {key!r}, so it was modified or written by an unreleased"
            " version of packlab_jax."
        )


def migrate_archive(archive: Archive) -> Archive:
    """Return `archive` in the current format, as dicts that raise `CorruptCheckpointError`."""
    header: Header = json.loads(json.dumps(archive[0]), object_hook=_StrictDict)
    arrays: Arrays = _StrictDict(archive[1])
    check_version(header["version"], "The stored run")
    for version in range(header["version"], VERSION):
        _UPGRADES[version](header, arrays)
    header["version"] = VERSION
    return header, arrays


def _list_buffers(arrays: Arrays) -> list[str]:
    return [part for part in ("kept", "unfinished") if _has_part(arrays, part)]


def _has_part(arrays: Arrays, part: str) -> bool:
    return any(key.startswith(f"{part}/") for key in arrays)


def _upgrade_version_1(header: Header, arrays: Arrays) -> None:
    """Version 1 had only Metropolis moves at a fixed volume."""
    header["run"].update(swaps=False, pressure=None)
    lengths = arrays["state/lengths"]
    for part in _list_buffers(arrays):
        frame_count = arrays[f"{part}/frames"].shape[1]
        arrays[f"{part}/frame_lengths"] = lengths[:, None].repeat(frame_count, 1)
        arrays[f"{part}/others"] = np.zeros((len(lengths), 3, 2), np.int64)
        arrays[f"{part}/collision_sums"] = lengths[:, :0]


def _upgrade_version_2(header: Header, arrays: Arrays) -> None:
    """Version 2 had no thinning, `kernel` or start history, and three fixed kinds of move."""
    header["run"].update(measurement_interval=None, kernel=None)
    header["unit_sizes"] = {}  # it stored only the names of units
    header["start_history"] = {"correlated": False, "disordered": False, "equilibrated": False}
    header["kernel_fingerprints"] = 0
    header["is_burn_in_unfinished"] = False
    header["count_keys"] = []
    header["info_keys"] = []
    header["parts"] = _list_buffers(arrays)
    for part in _list_buffers(arrays):
        counts = _pop_move_counts(header["run"], arrays, part)
        arrays.update({f"{part}/counts/{key}": value for key, value in counts.items()})
        header["count_keys"] = list(counts)
        _add_monitor_columns(arrays, f"{part}/readings/0")
        chain_count, draw_count, _ = arrays[f"{part}/readings/0"].shape
        arrays[f"{part}/reading_totals"] = np.zeros((chain_count, 0))
        arrays[f"{part}/running_sums"] = np.zeros((chain_count, draw_count, 0))
    if _has_part(arrays, "evidence"):
        header["parts"].append("evidence")
        _add_monitor_columns(arrays, "evidence/0")
    if "state/velocities" in arrays:
        header["parts"].append("velocities")
    for observable in header["run"]["observables"].values():
        if observable.get("kind") == "StructureFactor" and observable["settings"]["k_max"] is None:
            _store_reduced_k_max(observable["settings"], arrays)


def _store_reduced_k_max(settings: Header, arrays: Arrays) -> None:
    """Version 2 reduced the default `k_max` to keep particles × wavevectors under 10¹¹."""
    lengths = arrays["state/lengths"][0].astype(float)
    particle_count = arrays["state/radii"].shape[-1]
    sides = lengths[settings["axes"] or slice(None)]
    frequency = 2.5 * (particle_count / lengths.prod()) ** (1 / len(lengths))
    ball_volume = {1: 2, 2: np.pi, 3: 4 * np.pi / 3}[len(sides)]
    term_count = particle_count * ball_volume * (frequency * sides).prod()
    if term_count > 1e11:
        settings["k_max"] = float(2 * np.pi * frequency * (1e11 / term_count) ** (1 / len(sides)))


def _pop_move_counts(run: Header, arrays: Arrays, part: str) -> Arrays:
    """Remove version 2's counts of the buffer `part`, and return them by name."""
    accepted = arrays[f"{part}/accepted"]
    attempted = arrays[f"{part}/attempted"]
    # Each row of "others" is (accepted, attempted); a chain is accepted unless it was cut short.
    event_chains, swaps, volume_moves = arrays[f"{part}/others"].transpose(1, 2, 0)
    for name in "accepted", "attempted", "others":
        del arrays[f"{part}/{name}"]
    if run["method"] == "metropolis":
        counts = {"metropolis/accepted": accepted, "metropolis/attempted": attempted}
    else:
        counts = {
            "event_chain/collisions": accepted,
            "event_chain/particles": attempted,
            "event_chain/chains": event_chains[1],
            "event_chain/cut_short": event_chains[1] - event_chains[0],
        }
    if run["swaps"]:
        counts |= {"swap/accepted": swaps[0], "swap/attempted": swaps[1]}
    if run["pressure"] is not None:
        counts["volume_move/accepted"] = volume_moves[0]
        counts["volume_move/attempted"] = volume_moves[1]
    return counts


def _add_monitor_columns(arrays: Arrays, key: str) -> None:
    """The stored MSD stands in for the relative one; the packing fraction is unknown."""
    msd = arrays[key]
    arrays[key] = np.concatenate([msd, msd, np.full_like(msd, np.nan)], -1)


# Each function changes an archive of this version, in place, into one of the next.
_UPGRADES = {1: _upgrade_version_1, 2: _upgrade_version_2}
