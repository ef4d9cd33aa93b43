"""Deciding when a run is saved, and whether it may continue from a stored checkpoint."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import jax
import numpy as np

from packlab_jax.io.atomic import PathLike
from packlab_jax.packing import make_unchecked_state
from packlab_jax.runtime.distributed import Hosts
from packlab_jax.simulation.checkpoint import archive, migrations, schema
from packlab_jax.simulation.checkpoint.signals import SignalDeferrer
from packlab_jax.simulation.fingerprints import Fingerprint, compute_observable_tolerance
from packlab_jax.simulation.run_config import RunConfig, RunProgress

SAVE_INTERVAL_SECONDS = 7.5  # between saves; with a chunk and the save itself, under 10
_MIN_RUN_TO_SAVE_RATIO = 20  # of that interval to the duration of a save, which so costs under 5%


def resolve_checkpoint_directory(location: PathLike) -> Path:
    """Return the absolute directory for the argument `checkpoint`, which may name its archive."""
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise TypeError(f"checkpoint is {location!r:.60}; give the path of a directory.")
    path = Path(location).expanduser().absolute()
    if path.name == archive.LATEST_FILE_NAME and not path.is_dir():
        return path.parent
    if path.exists() and not path.is_dir():
        raise ValueError(f"checkpoint is {str(location)!r}, which is a file; give a directory.")
    return path


def load_checkpoint(directory: Path) -> archive.Archive:
    """Read the latest intact archive in `directory`, upgraded to the current format."""
    return migrations.migrate_archive(archive.load_archive(directory))


class CheckpointManager:
    """Saves one run to `directory`. All hosts make the same calls, and the first one writes."""

    def __init__(self, directory: Path, config: RunConfig, hosts: Hosts) -> None:
        self._directory = directory
        self._config = config
        self._hosts = hosts
        self._header, self._arrays = schema.serialize_config(config)
        self._next_save_time = time.monotonic() + SAVE_INTERVAL_SECONDS
        self._signals = SignalDeferrer()

    def restore_or_save(
        self, progress: RunProgress, loaded_archive: archive.Archive | None
    ) -> RunProgress:
        """Return the stored progress of this run, or else save and return `progress`.

        `loaded_archive` is the content of the directory, if the caller has already read it.
        """
        if loaded_archive is None and archive.has_archive(self._directory):
            loaded_archive = load_checkpoint(self._directory)
        stored = None
        if loaded_archive is not None:
            stored = self._restore_progress(progress, loaded_archive)
        self._hosts.check_same_arguments(checkpoint=None if stored is None else stored.states.grid)
        if stored is not None:
            return stored
        self._save_progress(progress)
        return progress

    def defer_signals(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that defers Ctrl-C and SIGTERM until `save_if_due` has saved."""
        return self._signals.defer_signals()

    def save_if_due(
        self,
        capture_progress: Callable[[], contextlib.AbstractContextManager[RunProgress]],
        is_final: bool = False,
    ) -> None:
        """Save if a save is due or a signal is pending on any host, and then deliver the signal."""
        is_due = is_final or time.monotonic() >= self._next_save_time
        requests = np.array([[is_due, self._signals.pending_signal]])
        should_save, signal_number = self._hosts.gather_arrays(requests).max(0).tolist()
        if should_save or signal_number:
            with capture_progress() as progress:
                self._save_progress(progress)
        if signal_number:
            self._hosts.gather_arrays(requests)  # a barrier: no host exits before the save ends
            self._signals.deliver_signal(signal_number)

    def _restore_progress(
        self, current: RunProgress, stored_archive: archive.Archive
    ) -> RunProgress | None:
        """Return the stored progress, or None if `current` extends it. Raise for another run."""
        header, _ = stored_archive
        self._check_same_settings(header)
        stored_sweeps = header["run"]["sweeps"]
        sweeps = self._config.options.sweeps
        is_extension = stored_sweeps <= current.production_sweeps
        if stored_sweeps != sweeps and not is_extension:
            raise ValueError(
                f"{self._directory} holds this run with {stored_sweeps:,} sweeps, and not"
                f" {sweeps:,}. Open it with resume, or give each extension its own directory."
            )
        stored = schema.restore_progress(stored_archive)
        self._check_same_user_code(stored, stored_archive)
        self._header["id"] = header["id"]
        return None if is_extension else stored

    def _check_same_settings(self, header: archive.Header) -> None:
        """Compare all but the total number of sweeps, which an extension changes."""
        for key, value in self._header["run"].items():
            stored_value = header["run"][key]
            has_same_order = key != "observables" or list(stored_value) == list(value)
            if key == "sweeps" or (stored_value == value and has_same_order):
                continue
            argument = "sweeps" if key == "first_sweeps" else key
            comparison = f"is {stored_value}, and not {value}"
            self._raise_mismatch(f"{argument} {comparison if len(comparison) < 60 else 'differs'}")
        for unit, stored_meters in header["unit_sizes"].items():
            meters = self._header["unit_sizes"][unit]
            if not math.isclose(stored_meters, meters):
                self._raise_mismatch(f"{unit} is {stored_meters:g} m, and not {meters:g} m")

    def _check_same_user_code(self, stored: RunProgress, stored_archive: archive.Archive) -> None:
        kernel = self._config.kernel
        stored_kernel = schema.restore_kernel(stored_archive)
        if kernel and stored_kernel and not kernel.is_same_as(stored_kernel):
            self._raise_mismatch("kernel computed something else")
        _, arrays = stored_archive
        names = list(self._config.observables)
        for index, fingerprint in self._fingerprint_user_observables(stored).items():
            stored_fingerprint = schema.restore_fingerprint(arrays, index)
            tolerance = compute_observable_tolerance(stored_fingerprint.values)
            if not fingerprint.is_same_as(stored_fingerprint, tolerance):
                self._raise_mismatch(f"observable {names[index]!r} computed something else")

    def _raise_mismatch(self, difference: str) -> NoReturn:
        raise ValueError(
            f"{self._directory} holds the checkpoint of a different run: its {difference}. Resume"
            " that one, or choose another directory."
        )

    def _fingerprint_user_observables(self, progress: RunProgress) -> dict[int, Fingerprint]:
        """Evaluate each on the start and the current state of chain 0. The keys are indices."""
        fingerprints = {}
        for index, observable in enumerate(self._config.observables.values()):
            if observable.is_user_defined:
                states = make_unchecked_state(self._config.start[0]), progress.states.chains(0)
                with jax.set_mesh(None):
                    values = np.array([observable.compiled_function(x) for x in states], float)
                fingerprints[index] = Fingerprint.from_values(values, observable.code)
        return fingerprints

    def _save_progress(self, progress: RunProgress) -> None:
        start_time = time.monotonic()
        if self._hosts.host_index == 0:
            header, arrays = schema.serialize_progress(progress)
            for index, fingerprint in self._fingerprint_user_observables(progress).items():
                arrays |= schema.serialize_fingerprint(fingerprint, index)
            try:
                archive.save_archive(self._directory, self._header | header, self._arrays | arrays)
            except OSError as error:
                message = f"Cannot save a checkpoint in {self._directory}: {error.strerror}"
                if archive.has_archive(self._directory):
                    message += "; the last one is intact, and can be resumed"
                raise OSError(error.errno, message) from error
        end_time = time.monotonic()
        delay = max(SAVE_INTERVAL_SECONDS, _MIN_RUN_TO_SAVE_RATIO * (end_time - start_time))
        self._next_save_time = end_time + delay
