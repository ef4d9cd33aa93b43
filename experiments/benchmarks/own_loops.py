"""Times a caller's own loops over the Metropolis kernel beside `run_chains`. Prints Markdown."""

import functools
import timeit

import jax
import numpy as np
from harness import print_header, print_row
from jobs import STEP, make_equilibrium_fluid

import packlab_jax as pj

SWEEP_COUNT = 300  # in a timed call
ROUND_COUNT = 5


@jax.jit(static_argnums=3)
def run_scan_inside_vmap(keys, kernel, states, sweeps):
    def run_chain(key, state):
        return jax.lax.scan(lambda s, k: kernel(k, s), state, jax.random.split(key, sweeps))

    return jax.vmap(run_chain)(keys, states)


@jax.jit(static_argnums=3)
def run_vmap_inside_scan(keys, kernel, states, sweeps):
    by_sweep = jax.vmap(lambda key: jax.random.split(key, sweeps), out_axes=1)(keys)
    return jax.lax.scan(lambda s, k: jax.vmap(kernel)(k, s), states, by_sweep)


@jax.jit(static_argnums=3)
def run_scan_inside_map(keys, kernel, states, sweeps):
    def run_chain(chain):
        key, state = chain
        return jax.lax.scan(lambda s, k: kernel(k, s), state, jax.random.split(key, sweeps))

    return jax.lax.map(run_chain, (keys, states))


def measure_rates(states, *loops):
    """Moves per second of each loop: the median of calls made in turn, once compiled."""
    keys = jax.random.split(jax.random.key(0), len(states.valid))

    def run_loop(loop):
        jax.block_until_ready(loop(keys, pj.metropolis(STEP), states, SWEEP_COUNT))

    timers = [timeit.Timer(functools.partial(run_loop, loop)) for loop in loops]
    times = [[timer.timeit(1) for timer in timers] for _ in range(1 + ROUND_COUNT)]
    return states.radii.size * SWEEP_COUNT / np.median(times[1:], axis=0)


if __name__ == "__main__":
    print_header(
        "JAX",
        "Chains × N",
        "`run_chains`, moves per second",
        "`lax.map` of `scan`",
        "`vmap` of `scan`",
        "`scan` of `vmap`",
    )
    for particle_count in 32, 256, 4000:
        states = make_equilibrium_fluid(particle_count, 2**14 // particle_count).to_state()
        base, *rates = measure_rates(
            states, pj.run_chains, run_scan_inside_map, run_scan_inside_vmap, run_vmap_inside_scan
        )
        size = f"{len(states.valid):,} × {particle_count:,}"
        print_row(jax.__version__, size, f"{base:.3g}", *(f"{rate / base:.0%}" for rate in rates))
