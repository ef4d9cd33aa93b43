"""Digests of each kernel's chain. Run as a script, it prints those of the importable package."""

import hashlib
import json

import jax
import numpy as np

import packlab_jax as pj
from tests.helpers import place_spheres

SWEEP_COUNT = 30
CHAIN_COUNT = 2
MIXTURE = np.repeat([0.5, 0.45, 0.35], 30)

# name: (radii, box lengths, periodic)
SYSTEMS = {
    "equal disks": (np.full(90, 0.5), [12.5, 13.0], (True, True)),
    "disk mixture in a channel": (MIXTURE, [12.0, 10.0], (True, False)),
    "equal spheres": (np.full(90, 0.5), [5.4, 5.5, 5.6], (True, True, True)),
    "sphere mixture in a slit": (MIXTURE, [5.2, 5.3, 5.0], (True, True, False)),
}
KERNELS = {
    "metropolis": pj.metropolis(0.2),
    "event_chain": pj.event_chain(0.2),
    "swap": pj.swap(),
    "volume_move": pj.volume_move(2.0),
    "compose": pj.compose(pj.metropolis(0.2), pj.swap(), pj.volume_move(2.0)),
}
CASES = [
    (system, kernel)
    for system in SYSTEMS
    for kernel in KERNELS
    if kernel != "swap" or "mixture" in system
]


def compute_digest(*arrays):
    return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()


def compute_chain_digest(system, kernel):
    radii, lengths, periodic = SYSTEMS[system]
    state = pj.make_state(place_spheres(radii, lengths, periodic), radii, lengths, periodic)
    states = state.chains(None).chains(np.zeros(CHAIN_COUNT, int))
    keys = jax.random.split(jax.random.key(0), CHAIN_COUNT)
    final = pj.run_chains(keys, KERNELS[kernel], states, SWEEP_COUNT)[0]
    assert np.any(final.grid != states.grid) or np.any(final.lengths != states.lengths)
    return compute_digest(final.grid, final.windings, final.velocities, final.lengths)


if __name__ == "__main__":
    digests = {": ".join(case): compute_chain_digest(*case) for case in CASES}
    print(json.dumps(digests, indent=1))
