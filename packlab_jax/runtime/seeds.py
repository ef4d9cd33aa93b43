"""Hashes: independent random keys from a seed, and digests that identify a job."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, UInt32

KEY_DATA = jax.ShapeDtypeStruct((2,), np.uint32)  # the raw data of one chain's key


def fingerprint_start(grid: UInt32[ArrayLike, "d n"], idle_runs: int = 0) -> bytes:
    """Return the bytes that distinguish a start from the starts of the runs that led to it.

    `idle_runs` counts the preceding runs that rejected every move. They leave `grid` unchanged, so
    a key derived from `grid` alone would repeat the same rejected moves indefinitely.
    """
    return np.asarray(grid).astype("<u4").tobytes() + int(idle_runs).to_bytes(8, "little")


def derive_chain_keys(
    seed: int, purpose: str, starts: Iterable[bytes]
) -> UInt32[np.ndarray, "chains 2"]:
    """Return key data for each chain: a hash of `seed`, `purpose`, its index and its start.

    Args:
        seed: An integer of any size, all of whose bits are used.
        purpose: A label, such as "pack" or "sample". Changing one changes every chain.
        starts: The `fingerprint_start` of each chain, or empty bytes where there is no start.
    """
    digests = (
        hashlib.blake2b(f"{seed} {purpose} {index} ".encode() + start, digest_size=8).digest()
        for index, start in enumerate(starts)
    )
    return np.frombuffer(b"".join(digests), "<u4").astype(np.uint32).reshape(-1, 2)


def compute_digest(settings: Any, *arrays: np.ndarray) -> str:
    """Hash JSON `settings` and `arrays`. Checkpoints store the result, so it must not change."""
    header = json.dumps([settings, [array.shape for array in arrays]], default=float)
    hasher = hashlib.sha256(header.encode())
    for array in arrays:
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.hexdigest()[:32]
