"""Atomic replacement of a file."""

import contextlib
import errno
import os
import stat
import sys
import tempfile
from pathlib import Path

import pytest

import packlab_jax as pj
from packlab_jax.io import atomic

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX permissions")

PACKING = pj.Packing([[1]], 1, pj.Box([3]))
NOBODY = 65534


@contextlib.contextmanager
def drop_privileges():
    """Root may write to any file."""
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize("name", ["a.gsd", "a.csv.gz"])
def test_write_preserves_read_only_file(name):
    write = pj.write  # imported with full privileges
    with drop_privileges(), tempfile.TemporaryDirectory() as directory:
        path = Path(directory, name)
        path.write_text("old")
        path.chmod(0o444)
        with pytest.raises(PermissionError, match=name):
            write(path, PACKING)
        assert (os.listdir(directory), path.read_text()) == ([name], "old")
        path.chmod(0o640)
        write(path, PACKING)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        assert path.read_bytes() != b"old"


def test_write_syncs_file_before_rename_and_directory_after(tmp_path, monkeypatch):
    path = tmp_path / "a.xyz"
    synced = []

    def record_sync(descriptor):
        synced.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), path.exists()))

    monkeypatch.setattr(os, "fsync", record_sync)
    pj.write(path, PACKING)
    assert synced == [(False, False), (True, True)]


def test_write_ignores_only_unsupported_directory_sync(tmp_path, monkeypatch):
    def raise_for_directory(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", raise_for_directory)
    code = errno.EINVAL
    path = tmp_path / "a.xyz"
    pj.write(path, PACKING)
    assert pj.read(path).radii.tolist() == [1]
    code = errno.EIO
    with pytest.raises(OSError, match="Input/output error"):
        pj.write(path, PACKING)


def test_replace_atomically_reports_removed_temporary_file(tmp_path):
    path = tmp_path / "checkpoint.npz"
    with pytest.raises(FileNotFoundError, match="Another process"), atomic.replace_atomically(path):
        atomic.remove_temporary_files(path)
