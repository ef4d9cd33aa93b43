"""How the two 3×3 games forget their corner, against the exact second eigenvalue."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib import pyplot

import packlab_jax as pj
from packlab_jax import pebbles

PEBBLES = 200_000
MOVES = 50
CORNER = 8

figure, ax = pyplot.subplots(figsize=(8.5, 4.3), layout="constrained")
times = np.arange(1, MOVES + 1)
boards = {"even": pebbles.grid_board(), "uneven": pebbles.grid_board(pebbles.INHOMOGENEOUS)}
for color, (name, board) in zip(["C0", "C1"], boards.items(), strict=True):
    matrix = board.transfer_matrix()
    final = pebbles.stationary_distribution(matrix)
    tau = pebbles.relaxation_time(matrix)
    exact = np.array([np.linalg.matrix_power(matrix, t)[CORNER] for t in times])

    keys = jax.random.split(jax.random.key(0), PEBBLES)
    start = jnp.full(PEBBLES, CORNER)
    _, path, _ = pj.run_chains(keys, board.kernel(), start, MOVES, lambda site: site, interval=1)
    frequencies = (
        np.array([np.bincount(sites, minlength=9) for sites in np.asarray(path).T]) / PEBBLES
    )

    measured, expected = (
        abs(distribution - final).sum(1) / 2 for distribution in (frequencies, exact)
    )
    ax.semilogy(times, measured, "o", color=color, markersize=3, label=f"{name} board")
    ax.semilogy(times, expected, color=color, linewidth=1, label="its transfer matrix")
    ax.semilogy(times, np.exp(-times / tau), "--", color=color, label=f"λ₂ᵗ, τ = {tau:.2f}")
    print(f"{name}: λ₂ = {np.exp(-1 / tau):.6f}, τ = {tau:.6f}")
ax.axhspan(0, 1.5 / np.sqrt(PEBBLES), color="0.9", label=f"noise of {PEBBLES:,} pebbles")
ax.set(xlabel="moves from the corner", ylabel="distance to equilibrium", ylim=(3e-4, 1))
figure.legend(fontsize="small", loc="outside right upper")
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "pebble_convergence.png", dpi=80)
