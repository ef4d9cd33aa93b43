"""The children's pebbles on the beach, and the adults' piles on the heliport."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib import pyplot

import packlab_jax as pj
from packlab_jax import pebbles

THROWS = 4000
STEP = 0.3

figure, axes = pyplot.subplots(1, 2, figsize=(9, 4.3), layout="constrained")
games = {"Beach": pebbles.beach(), f"Heliport, step {STEP}": pebbles.heliport(STEP)}
for ax, (name, kernel) in zip(axes, games.items(), strict=True):
    keys = jax.random.split(jax.random.key(0), 1)
    corner = jnp.ones((1, 2))
    _, path, info = pj.run_chains(keys, kernel, corner, THROWS, observe=lambda x: x, interval=1)
    positions, heights = np.unique(np.asarray(path[0]), axis=0, return_counts=True)
    draw_order = heights.argsort()
    piles = ax.scatter(
        *positions[draw_order].T,
        s=4 * heights[draw_order],
        c=heights[draw_order],
        vmin=1,
        vmax=6,
        linewidths=0,
    )
    ax.add_patch(pyplot.Circle((0, 0), 1, fill=False))
    title = f"{name}: π ≈ {4 * info.tally.sum() / THROWS:.3f}"
    ax.set(xlim=(-1, 1), ylim=(-1, 1), aspect="equal", title=title)
    print(f"{title}; the highest pile has {heights.max()} pebbles")
figure.colorbar(piles, label="pebbles in the pile", extend="max")
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "pebble_piles.png", dpi=80)
