"""One measurement of packlab_jax per process, so that cores and peak memory are its own."""

import json
import resource
import sys
import time
import timeit

import jax
import numpy as np

import packlab_jax as pj

FRACTION = 0.45
STEP = 0.07


def make_five_to_one_radii(n):
    """Equal volumes of two sizes."""
    return np.where(np.arange(n) % 126 == 0, 2.5, 0.5)


def make_log_normal_radii(n, spread=1.105, clip=1):
    return pj.samplers.LogNormalRadiusSampler(0.5, spread, clip).draw(n)[0]


def make_glass_former_radii(n):
    """P(σ) ∝ σ⁻³ over a ratio of 2.219, which has a spread of 23%, in random order."""
    sizes = (1 - (np.arange(n) + 0.5) / n * (1 - 2.219**-2)) ** -0.5
    return np.random.default_rng(0).permutation(sizes / sizes.mean() / 2)


SYSTEMS = {
    "Disks at 0.6": {"packing_fraction": 0.6, "dim": 2},
    "10% polydisperse at 0.45": {"packing_fraction": 0.45, "radius": make_log_normal_radii},
    "Slit at 0.4": {"packing_fraction": 0.4, "periodic": (True, True, False), "aspect": (2, 2, 1)},
    "Spheres at 0.1": {"packing_fraction": 0.1},
    "Spheres at 0.55": {"packing_fraction": 0.55},
    "5:1 mixture at 0.45": {"packing_fraction": 0.45, "radius": make_five_to_one_radii},
}


def get_version():
    """Do no work: `serve_job` adds JAX's version to every result."""
    return {}


def store_run(path, run):
    """Save the first chain's last configuration, and each particle's step."""
    final = run.final[0]
    box = run.final.box
    steps = np.atleast_1d(run.step_size)[final.species]
    arrays = {"positions": final.positions, "radii": final.radii, "steps": steps}
    np.savez(path, **arrays, species=final.species, lengths=box.lengths, periodic=box.periodic)
    return {}


def store_fluid(n, path):
    start = pj.pack(n, FRACTION, chains=1)
    return store_run(path, pj.sample(start, 1, step_size=STEP, burn_in=1500, observables={}))


def store_named_system(system, n, path):
    settings = {
        name: value(n) if callable(value) else value for name, value in SYSTEMS[system].items()
    }
    return store_run(
        path, pj.sample(pj.pack(n, chains=1, **settings), 1, burn_in=500, observables={})
    )


def store_frames(frames, n, path):
    start = pj.pack(n, FRACTION, chains=1)
    run = pj.sample(start, 20 * frames, step_size=STEP, burn_in=500, observables={}, frames=frames)
    np.savez(path, frames=run.frames.positions[0], lengths=start.box.lengths)
    return {}


def make_equilibrium_fluid(n, chains):
    """A stack in equilibrium, made quickly: 16 chains repeated, or millions from copies of 25³."""
    copies = round(n ** (1 / 3) / 25) if n >= 1_000_000 else 1
    start = pj.pack(n // copies**3, FRACTION, chains=min(chains, 16))
    final = pj.sample(start, 1, step_size=STEP, burn_in=1500, observables={}, progress=False).final
    corners = np.indices([copies] * 3).reshape(3, -1, 1).transpose(1, 2, 0) * final.box.lengths
    positions = (final.positions[:, None] + corners).reshape(-1, n, 3)
    return pj.Packing(np.resize(positions, (chains, n, 3)), 0.5, pj.Box(copies * final.box.lengths))


def measure_rate(start, moves, chains=None, observed=False, repeats=2, step=STEP):
    """Trial moves per second of whole calls of `sample`: the best of some, once compiled."""
    chains = chains or len(start)
    sweeps = max(10, round(moves / chains / start.positions.shape[-2], -1))
    settings = {"chains": chains, "step_size": step, "burn_in": 0}
    settings["observables"] = None if observed else {}
    pj.sample(start, 1, **settings)
    times = []
    for seed in range(repeats):
        start_time = time.perf_counter()
        acceptance = pj.sample(start, int(sweeps), seed=seed, **settings).acceptance_rate
        times.append(time.perf_counter() - start_time)
    move_count = sweeps * chains * start.positions.shape[-2]
    return {"rate": move_count / min(times), "acceptance": acceptance}


def load_start(path, shuffled=False):
    """The packing that `store_run` saved, and the step of each species."""
    arrays = np.load(path)
    n = len(arrays["radii"])
    order = np.random.default_rng(0).permutation(n) if shuffled else np.arange(n)
    positions, radii, species = (arrays[name][order] for name in ("positions", "radii", "species"))
    start = pj.Packing(positions, radii, pj.Box(arrays["lengths"], arrays["periodic"]), species)
    steps = arrays["steps"][np.unique(arrays["species"], return_index=True)[1]]
    return start, steps.squeeze()


def measure_stored_rate(path, moves, chains, observed=False, shuffled=False, repeats=2):
    start, step = load_start(path, shuffled)
    return measure_rate(start, moves, chains, observed, repeats, step)


def time_compiled_call(call):
    """The seconds of the faster of two calls after the first, and the result."""
    result = call()
    return min(timeit.repeat(call, number=1, repeat=2)), result


def time_compression(n, fraction):
    chains = max(4, 8192 // n)
    return {"seconds": time_compiled_call(lambda: pj.pack(n, fraction, chains=chains))[0] / chains}


def time_observable(path, kind, max_range):
    arrays = np.load(path)
    frames = pj.Packing(arrays["frames"][None], 0.5, pj.Box(arrays["lengths"]))
    observable = {
        "g(r)": pj.observables.pair_correlation(100, max_range),
        "S(k)": pj.observables.structure_factor(max_range, bins=100),
        "q6": pj.observables.bond_order(6, max_range),
    }[kind]
    seconds, estimate = time_compiled_call(lambda: pj.measure(frames, observable))
    return {"seconds": seconds, "mean": np.asarray(estimate.mean).tolist()}


def time_default_run(n, chains, sweeps):
    """`pack` and `sample` with every default, from a cold start."""
    compile_times = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compile_times.append(seconds) if "compile" in event else None
    )
    start_time = time.perf_counter()
    start = pj.pack(n, FRACTION, chains=chains)
    pack_end_time = time.perf_counter()
    pack_compile_seconds = sum(compile_times)
    run = pj.sample(start, sweeps)
    return {
        "pack": pack_end_time - start_time,
        "sample": time.perf_counter() - pack_end_time,
        "pack_compile": pack_compile_seconds,
        "sample_compile": sum(compile_times) - pack_compile_seconds,
        "burn_in": run.burn_in,
        "Z": [run.estimates["Z"].mean, run.estimates["Z"].standard_error],
    }


def serve_job(functions):
    """Call the function that the command line names, and print its result."""
    result = functions[sys.argv[1]](**json.loads(sys.argv[2]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({**result, "gigabytes": peak / 1e9, "version": jax.__version__}))


if __name__ == "__main__":
    serve_job(globals())
