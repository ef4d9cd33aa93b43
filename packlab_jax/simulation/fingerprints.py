"""Recognizing a function of the caller, which a checkpoint cannot store."""

import functools
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float

import packlab_jax
from packlab_jax.runtime.seeds import compute_digest
from packlab_jax.xla.platforms import get_default_device

_OBSERVABLE_TOLERANCE = 1e-4  # relative to the largest stored value


class Fingerprint(NamedTuple):
    """A function's values on known inputs, and a digest of the operations that it traces to."""

    values: Float[np.ndarray, "..."]
    software_digest: str  # two code digests are comparable only if this is the same
    code_digest: str

    @classmethod
    def from_values(cls, values: Float[np.ndarray, "..."], code_digest: str) -> Self:
        """Return the fingerprint of a function that this process has traced."""
        return cls(values, _compute_software_digest(get_default_device().platform), code_digest)

    def is_same_as(self, stored: "Fingerprint", tolerance: Any) -> bool:
        """Return whether both are of one function, within this absolute `tolerance` of `values`."""
        is_comparable = self.software_digest == stored.software_digest
        if is_comparable and self.code_digest != stored.code_digest:
            return False
        tolerance = np.nan_to_num(tolerance, posinf=0)
        return bool(np.allclose(self.values, stored.values, 0, tolerance, equal_nan=True))


def compute_observable_tolerance(stored_values: Float[np.ndarray, "..."]) -> float:
    """Return the absolute tolerance within which an observable must repeat `stored_values`."""
    finite_values = stored_values[np.isfinite(stored_values)]
    return _OBSERVABLE_TOLERANCE * float(abs(finite_values).max(initial=0))


@functools.cache
def _compute_software_digest(platform: str) -> str:
    """Digest everything besides the function itself that its traced operations depend on."""
    paths = sorted(Path(packlab_jax.__file__).parent.rglob("*.py"))
    sources = (np.fromfile(path, np.uint8) for path in paths)
    return compute_digest([jax.__version__, platform], *sources)
