"""One time to an answer per process. `methods.py` runs this, also in HOOMD-blue's environment."""

import json
import sys
import time

import numpy as np
from peers import make_hoomd_simulation, time_call

PEAK_WAVENUMBER = 7.0
WAVEVECTOR_COUNT = 16  # k of the peak of S(k), in inverse diameters; wavevectors that sample it
COLLISION_COUNT = 1.2e8


def compute_integrated_time(traces):
    """½ + Σρ of (series, draws), pooled, and summed to twice the lag at which ρ falls to 0.02."""
    centered = traces - traces.mean(-1, keepdims=True)
    draws = centered.shape[-1]
    products = np.fft.irfft(abs(np.fft.rfft(centered, 2 * draws)) ** 2)[..., :draws].mean(0)
    correlation = products / products[0]
    return correlation[: 2 * np.argmax(correlation < 0.02) + 1].sum() - 0.5


def count_required_draws(z, intensities):
    """Until Z has a standard error of 0.1%, and until |ρ(k)|² has decorrelated."""
    return {
        "z_precision": 2 * compute_integrated_time(z) * z.var(-1).mean() / (1e-3 * z.mean()) ** 2,
        "relaxation": compute_integrated_time(intensities),
    }


def list_peak_wavevectors(side):
    max_order = int(PEAK_WAVENUMBER * side / 6) + 1
    modes = np.indices([max_order, 2 * max_order, 2 * max_order]).reshape(3, -1).T - [
        -1,
        max_order,
        max_order,
    ]
    k = 2 * np.pi / side * modes
    return k[
        np.argsort(abs(np.linalg.norm(k, axis=1) - PEAK_WAVENUMBER), kind="stable")[
            :WAVEVECTOR_COUNT
        ]
    ]


def time_hoomd_event_chains(path, chain_time, seconds):
    """The search distance is the fastest of four. Only its own loop is timed."""
    import hoomd

    arrays = np.load(path)
    n = len(arrays["radii"])
    side = arrays["lengths"][0]
    simulation, _ = make_hoomd_simulation(
        arrays["positions"], arrays["radii"], arrays["lengths"], [True] * 3
    )
    velocities = np.random.default_rng(0).normal(size=(n, 3))
    with simulation.state.cpu_local_snapshot as snapshot:
        snapshot.particles.velocity[:] = velocities - velocities.mean(0)
    fraction = round(0.125 / chain_time * n) / n  # of N chains; about 2.5 N collisions in a step
    chains = hoomd.hpmc.nec.integrate.Sphere(chain_time=chain_time, update_fraction=fraction)
    chains.shape["0"] = {"diameter": 1}
    simulation.operations.integrator = chains
    simulation.run(100)

    def time_step(distance):
        chains.d["0"] = distance
        steps = 100_000 // n
        return min(time_call(lambda: simulation.run(steps)) for _ in range(3)) / steps, distance

    per_step, chains.d["0"] = min(map(time_step, (0.1, 0.2, 0.3, 0.5)))
    k = list_peak_wavevectors(side).astype(np.float32)
    z = []
    intensities = []
    collisions = 0
    for _ in range(int(seconds / per_step)):
        simulation.run(1)
        collisions += chains.nec_counters.chain_at_collision_count
        z.append(chains.virial_pressure * side**3 / n)
        with simulation.state.cpu_local_snapshot as snapshot:
            phases = k @ np.asarray(snapshot.particles.position, np.float32).T
        intensities.append(np.cos(phases).sum(1) ** 2 + np.sin(phases).sum(1) ** 2)
    needed = count_required_draws(np.array(z)[None], np.array(intensities, float).T)
    result = {"Z": np.mean(z), "rate": collisions / len(z) / per_step, "d": chains.d["0"]}
    times = {name: draws * per_step for name, draws in needed.items()}
    return times | result | {"version": hoomd.version.version}


def time_our_method(path, method):
    """Whole calls of `sample` are timed, once compiled: with the default observables, for Z."""
    import jax
    import jax.numpy as jnp

    import packlab_jax as pj

    arrays = np.load(path)
    start = pj.Packing(arrays["positions"], 0.5, pj.Box(arrays["lengths"]))
    n = len(arrays["radii"])
    k = list_peak_wavevectors(arrays["lengths"][0])
    tuned = pj.sample(start, 1, chains=2, method=method)
    moves = COLLISION_COUNT * (1 if method == "event_chain" else 3)
    sweeps = int(moves / 2 / n)

    def run_timed(sweeps, **settings):
        options = {"method": method, "step_size": tuned.step_size, "burn_in": 0}
        start_time = time.perf_counter()
        result = pj.sample(tuned.final, sweeps, **options, **settings)
        return result, (time.perf_counter() - start_time) / 2 / sweeps

    def compute_intensities(state):
        phases = k.astype(np.float32) @ state.positions.T
        return jnp.cos(phases).sum(1) ** 2 + jnp.sin(phases).sum(1) ** 2

    pressures, per_sweep = run_timed(sweeps, interval=10)
    run_timed(1, observables={})
    seconds_without_observables = run_timed(sweeps // 8, observables={})[1]
    interval = 2 if method == "event_chain" else 10
    traces = run_timed(sweeps // 4, interval=interval, observables={"waves": compute_intensities})[
        0
    ].traces["waves"]
    needed = count_required_draws(pressures.traces["Z"], np.vstack(traces.swapaxes(1, 2)))
    return {
        "z_precision": needed["z_precision"] * 10 * per_sweep,
        "relaxation": needed["relaxation"] * interval * seconds_without_observables,
        "rate": (pressures.collisions_per_particle or 1) * n / seconds_without_observables,
        "Z": pressures.estimates["Z"].mean,
        "version": jax.__version__,
    }


def time_relaxation(n=1000, chains=4):
    """Sweeps and seconds until the self-intermediate scattering function at the peak is 1/e."""
    import jax.numpy as jnp
    from jobs import make_glass_former_radii

    import packlab_jax as pj

    start = pj.pack(n, 0.58, radius=make_glass_former_radii(n), chains=chains)
    start = pj.sample(start, 1, swaps=True, burn_in=30_000, observables={}).final

    def compute_self_scattering(state):
        return jnp.cos(
            PEAK_WAVENUMBER * (state.displacements - state.displacements.mean(0)[None])
        ).mean()

    def time_decay(sweeps, **moves):
        options = {"burn_in": 0, "observables": {"F": compute_self_scattering}, **moves}
        options["step_size"] = pj.sample(start, 1, **options).step_size
        while True:
            start_time = time.perf_counter()
            run = pj.sample(start, sweeps, interval=sweeps // 100, **options)
            per_sweep = (time.perf_counter() - start_time) / chains / sweeps
            if (decay := run.traces["F"].mean(0))[-1] < 1 / np.e:
                needed = run.draw_sweeps[np.argmax(decay < 1 / np.e)]
                return float(needed), needed * per_sweep
            sweeps *= 3

    return {
        "Local": time_decay(30_000),
        "Local and swaps": time_decay(1_000, swaps=True),
        "Event chains": time_decay(3_000, method="event_chain"),
        "Event chains and swaps": time_decay(300, method="event_chain", swaps=True),
    }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2])), default=float))
