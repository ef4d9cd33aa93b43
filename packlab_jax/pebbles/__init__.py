"""The pebble games that introduce Monte Carlo, and exact analysis of small Markov chains.

Each kernel is a function `(key, state) -> (state, info)` that `run_chains` accepts.
"""

from packlab_jax.pebbles.boards import INHOMOGENEOUS, Board, grid_board, lattice_gas
from packlab_jax.pebbles.direct_sampling import direct_spheres
from packlab_jax.pebbles.metropolis_kernel import metropolis
from packlab_jax.pebbles.pi import beach, direct_pi, heliport, markov_pi
from packlab_jax.pebbles.transfer_matrices import (
    obeys_detailed_balance,
    obeys_global_balance,
    relaxation_time,
    stationary_distribution,
)

__all__ = [
    "INHOMOGENEOUS",
    "Board",
    "beach",
    "direct_pi",
    "direct_spheres",
    "grid_board",
    "heliport",
    "lattice_gas",
    "markov_pi",
    "metropolis",
    "obeys_detailed_balance",
    "obeys_global_balance",
    "relaxation_time",
    "stationary_distribution",
]
