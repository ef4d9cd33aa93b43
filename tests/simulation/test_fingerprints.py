"""Comparing the fingerprints of the caller's functions."""

import jax
import numpy as np
import pytest

import packlab_jax
from packlab_jax.simulation import fingerprints
from packlab_jax.simulation.fingerprints import Fingerprint

compute_uncached_digest = fingerprints._compute_software_digest.__wrapped__


@pytest.mark.parametrize("source", ["packing.py", "states/state.py", "kernels/engines/cells.py"])
def test_software_digest_covers_the_whole_package(source, tmp_path, monkeypatch):
    """A function traces through modules outside `simulation/`, such as that of `State`."""
    monkeypatch.setattr(packlab_jax, "__file__", str(tmp_path / "__init__.py"))
    path = tmp_path / source
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("limit = 1")
    digest = compute_uncached_digest("cpu")
    assert compute_uncached_digest("cpu") == digest
    path.write_text("limit = 2")
    assert compute_uncached_digest("cpu") != digest


def test_software_digest_covers_the_platform_and_the_jax_version(monkeypatch):
    digest = compute_uncached_digest("cpu")
    assert compute_uncached_digest("gpu") != digest
    monkeypatch.setattr(jax, "__version__", "0.0.0")
    assert compute_uncached_digest("cpu") != digest


def test_fingerprint_compares_code_only_under_the_same_software():
    stored = Fingerprint(np.array([1.0, np.nan]), "software", "code")
    other_code = stored._replace(code_digest="other")
    other_software = other_code._replace(software_digest="other")
    assert stored.is_same_as(stored, 0)
    assert not other_code.is_same_as(stored, 0.1)
    assert other_software.is_same_as(stored, 0)
    assert not other_software._replace(values=stored.values + 0.2).is_same_as(stored, 0.1)
