"""The pebble games beside plain Python loops."""

import random
import resource
import timeit

import jax
from harness import print_header, print_row

from packlab_jax import pebbles

BOARD = pebbles.grid_board(pebbles.INHOMOGENEOUS)
SHAPES = (10_000_000, 1), (500_000, 20), (100_000, 100), (4000, 2500)  # trials and runs


def run_python_beach(trials):
    hits = 0
    for _ in range(trials):
        x = random.uniform(-1, 1)
        y = random.uniform(-1, 1)
        hits += x * x + y * y < 1
    return hits


def run_python_heliport(trials):
    x = 1.0
    y = 1.0
    hits = 0
    for _ in range(trials):
        u = x + random.uniform(-1, 1)
        v = y + random.uniform(-1, 1)
        if abs(u) < 1 and abs(v) < 1:
            x = u
            y = v
        hits += x * x + y * y < 1
    return hits


def run_python_board(trials):
    weights = [*BOARD.weights.tolist(), 0]
    neighbors = BOARD.neighbours.tolist()
    site = 8
    visits = [0] * 9
    for _ in range(trials):
        target = neighbors[site][random.randint(0, 3)]
        if random.random() < weights[target] / weights[site]:
            site = target
        visits[site] += 1
    return visits


def time_per_trial(call, trials):
    """In nanoseconds, from the fastest of six calls."""
    return (
        min(timeit.repeat(lambda: jax.block_until_ready(call()), number=1, repeat=6)) / trials * 1e9
    )


key = jax.random.key(0)
games = {
    "`direct_pi`": (run_python_beach, pebbles.direct_pi),
    "`markov_pi`": (run_python_heliport, pebbles.markov_pi),
    "`visits`, uneven 3×3": (run_python_board, BOARD.visits),
}
print_header(
    "JAX", "Game", "Python, ns per trial", *(f"{runs:,} × {trials:,}" for trials, runs in SHAPES)
)
for name, (python_loop, game) in games.items():
    python_time = time_per_trial(lambda: python_loop(200_000), 200_000)  # noqa: B023
    jax_times = (time_per_trial(lambda: game(key, t, r), t * r) for t, r in SHAPES)  # noqa: B023
    print_row(
        jax.__version__,
        name,
        f"{python_time:.0f}",
        *(f"{python_time / jax_time:.0f}" for jax_time in jax_times),
    )

for trials in 10**4, 10**8:
    pebbles.markov_pi(key, trials, 20).block_until_ready()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"\nPeak memory after 20 runs of {trials:,} trials: {peak:.3f} GB")
