"""The latest intact archive always opens."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

from packlab_jax.simulation.checkpoint import archive

SAVE_LOOP_SCRIPT = """
import itertools, pathlib, sys
import numpy as np
from packlab_jax.simulation.checkpoint import archive
for count in itertools.count():
    arrays = {"a": np.full(50_000, count)}
    archive.save_archive(pathlib.Path(sys.argv[1]), {"id": 1, "count": count}, arrays)
    print(count, flush=True)
"""


def save_count(directory, count, run=1):
    archive.save_archive(directory, {"id": run, "count": count}, {"a": np.full(99, count)})


def load_count(directory):
    header, arrays = archive.load_archive(directory)
    assert set(arrays["a"]) == {header["count"]}
    return header["count"]


def test_save_archive_survives_a_kill_at_any_point(tmp_path):
    for delay in np.random.default_rng(0).uniform(0, 0.02, 12):
        command = [sys.executable, "-c", SAVE_LOOP_SCRIPT, tmp_path]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
            printed = child.stdout.readline()
            time.sleep(delay)
            child.kill()
            last = int((printed + child.stdout.read()).split()[-1])
        assert load_count(tmp_path) in (last, last + 1)
    save_count(tmp_path, 0)
    assert sorted(os.listdir(tmp_path)) == [archive.LATEST_FILE_NAME, archive.PREVIOUS_FILE_NAME]


def test_load_archive_detects_truncation_and_changed_bytes(tmp_path):
    save_count(tmp_path, 1)
    save_count(tmp_path, 2)
    content = (latest := tmp_path / archive.LATEST_FILE_NAME).read_bytes()
    for offset in range(0, len(content), 7):
        latest.write_bytes(content[:offset])
        assert load_count(tmp_path) == 1
        latest.write_bytes(content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :])
        assert load_count(tmp_path) in (1, 2)  # some of a zip's bytes mean nothing

    latest.write_bytes(b"")
    save_count(tmp_path, 3)
    latest.write_bytes(b"")
    assert load_count(tmp_path) == 1  # a damaged one never replaces it
    (tmp_path / archive.PREVIOUS_FILE_NAME).write_bytes(content[:-9])
    with pytest.raises(ValueError, match=r"truncated.*Restore a copy"):
        archive.load_archive(tmp_path)


def test_save_archive_keeps_another_run_or_a_later_format(tmp_path, monkeypatch):
    save_count(tmp_path, 1)
    with pytest.raises(ValueError, match="Another run is saving"):
        save_count(tmp_path, 2, run=2)
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", 99)
        save_count(later := tmp_path / "later", 1)
    for operation in archive.load_archive, lambda directory: save_count(directory, 2):
        with pytest.raises(ValueError, match=r"version 99.*upgrade"):
            operation(later)


def test_load_archive_never_unpickles(tmp_path):
    archive.save_archive(tmp_path, {"id": 1}, {"a": np.array([{}])})
    with pytest.raises(ValueError, match="allow_pickle"):
        archive.load_archive(tmp_path)
