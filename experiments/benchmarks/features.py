"""Every public feature as a call to time. `breadth.py` runs each function here in a new process.

A feature takes a stack of starts and its tuned step. It returns a call, and how many times over
that call handles each particle of the stack.
"""

import functools
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import jax
import numpy as np
from jobs import load_start, make_glass_former_radii, make_log_normal_radii, serve_job, store_run

import packlab_jax as pj
from packlab_jax import observables

SLAB = (True, True, False)
CHANNEL = (False, False, True)


def describe_slab(n):
    """Arguments of `pack` for a slit with 1.3 diameters between its walls."""
    side = (n * np.pi / 6 / 0.3 / 1.3) ** 0.5
    return {"packing_fraction": 0.3, "periodic": SLAB, "aspect": (side, side, 1.3)}


def describe_channel(n):
    """Arguments of `pack` for a channel 2.4 diameters wide."""
    length = n * np.pi / 6 / 0.25 / 2.4**2
    return {"packing_fraction": 0.25, "periodic": CHANNEL, "aspect": (2.4, 2.4, length)}


SYSTEMS = {
    "Fluid at 0.37": lambda n: {"packing_fraction": 0.37},
    "Gas at 0.003": lambda n: {"packing_fraction": 0.003},
    "Thin slab": describe_slab,
    "Thread": describe_channel,
    "Sizes spread by 10%": lambda n: {"packing_fraction": 0.4, "radius": make_log_normal_radii(n)},
    "Sizes spread by 25%": lambda n: {
        "packing_fraction": 0.4,
        "radius": make_log_normal_radii(n, 1.28, 2),
    },
    "Sizes as σ⁻³": lambda n: {"packing_fraction": 0.5, "radius": make_glass_former_radii(n)},
    "Sizes of 3:1": lambda n: {
        "packing_fraction": 0.4,
        "radius": np.where(np.arange(n) % 28 == 0, 1.5, 0.5),
    },
    "Sizes of 12:1": lambda n: {
        "packing_fraction": 0.25,
        "radius": np.where(np.arange(n) % 500 == 0, 6, 0.5),
    },
    "Disks at 0.63": lambda n: {"packing_fraction": 0.63, "dim": 2},
    "Rods at 0.8": lambda n: {"packing_fraction": 0.8, "dim": 1},
}


def store_system(system, n, path):
    start = pj.pack(n, chains=1, **SYSTEMS[system](n))
    return store_run(path, pj.sample(start, 1, burn_in=100, observables={}))


def count_sweeps(start, moves):
    """The sweeps of `start` that make about this many `moves`."""
    return max(10, int(round(moves / start.positions[..., 0].size, -1)))


def make_sample_feature(**settings):
    """`sample` with these settings, for enough sweeps to hide the fixed cost of a call."""

    def prepare_call(start, step):
        options = {"burn_in": 0, "observables": {}, **settings}
        if "method" in settings:  # for N collisions in a sweep
            step = pj.sample(start, 1, **options).step_size
        options["step_size"] = step
        run = functools.partial(pj.sample, start, **options)
        sweeps = 1
        durations = [np.inf]
        run(sweeps)
        # Until the fixed cost of a call is under a fifth.
        while True:
            durations.append(timeit.timeit(functools.partial(run, sweeps), number=1))
            if durations[-1] > max(0.1, 2.5 * durations[-2]):
                break
            sweeps *= 4
        return functools.partial(run, sweeps), sweeps

    return prepare_call


def make_run_chains_feature(kernel, moves=3e6):
    def prepare_call(start, step):
        states = start.to_state()
        sweeps = count_sweeps(start, moves)
        keys = jax.random.split(jax.random.key(0), len(start))
        return lambda: pj.run_chains(keys, kernel(step), states, sweeps), sweeps

    return prepare_call


def prepare_user_loop(start, step):
    states = start.to_state()
    sweeps = count_sweeps(start, 3e6)
    keys = jax.random.split(jax.random.key(0), (len(start), sweeps))

    @jax.jit
    @jax.vmap
    def run_chain(state, keys):
        return jax.lax.scan(lambda state, key: pj.metropolis(step)(key, state), state, keys)

    return lambda: run_chain(states, keys), sweeps


def repeat_start(start, particles):
    """A stack of about this many `particles`, and the number of copies of `start` in it."""
    count = max(1, int(particles / start.positions[..., 0].size))
    return start[np.arange(len(start)).repeat(count)], count


def make_measure_feature(observable, particles=1e5):
    def prepare_call(start, _):
        copies, count = repeat_start(start, particles)
        return lambda: pj.measure(copies, observable(start.box.periodic)), count

    return prepare_call


def make_observable_feature(observable):
    def prepare_call(start, _):
        copies, count = repeat_start(start, 1e5)
        states = copies.to_state()
        return lambda: observable(states), count

    return prepare_call


def choose_pressure_observable(periodic):
    return Z if all(periodic) else observables.wall_pressure()


def make_curve_feature(curve):
    return make_measure_feature(lambda periodic: curve(axes=np.flatnonzero(periodic)), 3e4)


def compute_z_gradient(states):
    def compute_mean_z(scale):
        scaled = states.replace_unchecked(radii=scale * states.radii)
        return pj.expectation(Z, scaled)

    return jax.grad(compute_mean_z)(1.0)


def make_pack_feature(**settings):
    def prepare_call(start, _):
        n, dim = start.positions.shape[1:]
        box = start.box
        count = max(1, 30_000 // (n * len(start)))
        system = {"radius": start.radii, "dim": dim, "periodic": box.periodic} | settings
        fraction = system.pop("packing_fraction", start.packing_fraction)
        chains = count * len(start)
        return lambda: pj.pack(n, fraction, aspect=box.lengths, chains=chains, **system), count

    return prepare_call


def make_packlab_domain(start):
    return pj.monte_carlo.PackingDomain(*(start.box.lengths * pj.ureg.um), True)


def prepare_packlab_sweeps(start, step):
    spheres = pj.monte_carlo.PackingConfiguration.from_arrays(
        start.positions[0] * pj.ureg.um, start.radii * pj.ureg.um, start.species
    )
    options = pj.monte_carlo.MetropolisOptions(maximum_displacement=step * pj.ureg.um)
    domain = make_packlab_domain(start)
    sweeps = count_sweeps(start, 3e6)
    simulator = pj.monte_carlo.MetropolisSimulator
    return lambda: simulator(domain, spheres, options).run_sweeps(sweeps), sweeps


def prepare_packlab_rsa(start, _):
    domain = make_packlab_domain(start)
    domain.scale((start.packing_fraction / 0.2) ** (1 / 3))
    sampler = pj.samplers.ConstantRadiusSampler(0.5 * pj.ureg.um)
    options = pj.monte_carlo.RSAOptions(maximum_spheres=len(start.radii))
    return lambda: pj.monte_carlo.RSASimulator(domain, sampler, options).run(), 1


def make_shell_feature(command_line, moves=None):
    """Each call is a new process, with a cache of compiled code that starts empty."""

    def prepare_call(start, step):
        pj.write(file := SCRATCH_DIRECTORY / "start.gsd", start)
        sweeps = count_sweeps(start, moves) if moves else 1
        line = command_line.format(file=file, sweeps=sweeps, step=step, chains=len(start)).split()
        command = [Path(sys.executable).with_name("packlab-jax"), *line]
        cache = {"JAX_COMPILATION_CACHE_DIR": SCRATCH_DIRECTORY / f"cache{len(start.radii)}"}
        return lambda: subprocess.run(command, env=cache, check=True, capture_output=True), sweeps

    return prepare_call


def make_file_feature(suffix):
    def prepare_call(start, _):
        path = SCRATCH_DIRECTORY / f"packing{suffix}"
        return lambda: (pj.write(path, start), pj.read(path)), 1

    return prepare_call


def prepare_report(start, step):
    run = pj.sample(start, 100, step_size=step, burn_in=0)
    return lambda: pj.write_results(SCRATCH_DIRECTORY / "results", run, overwrite=True), 1


def prepare_extension(start, step):
    run = pj.sample(start, 10, step_size=step, burn_in=0)
    sweeps = count_sweeps(start, 3e6)
    return lambda: run.extend(sweeps, checkpoint=tempfile.mkdtemp(dir=SCRATCH_DIRECTORY)), sweeps


def prepare_default_run(start, _):
    burn_in = pj.sample(start, 1).burn_in
    return lambda: str(pj.sample(start, 200)), burn_in + 200


def make_reducer_feature(reducer):
    """A trace of ten draws for each particle."""

    def prepare_call(start, _):
        traces = np.random.default_rng(0).normal(size=(4, len(start.radii) * 10 // 4))
        return lambda: reducer(traces), 1

    return prepare_call


def prepare_theory_curves(start, _):
    """At as many points as there are particles."""
    points = np.linspace(0, 10, len(start.radii))
    fluid = pj.theory.percus_yevick(0.37)
    return lambda: (fluid.structure_factor(points), fluid.pair_correlation(points)), 1


Z = observables.compressibility_factor()
Q6 = observables.bond_order()
RUN_COMMAND = (
    "run --start {file} --chains {chains} --sweeps {sweeps} --step-size {step} --burn-in 0"
)

SYSTEM_FEATURES = {
    "Sweep": make_sample_feature(),
    "Event chains": make_sample_feature(method="event_chain"),
    "`pack`": make_pack_feature(),
    "Pressure": make_measure_feature(choose_pressure_observable),
    "g(r)": make_curve_feature(observables.pair_correlation),
    "S(k)": make_curve_feature(observables.structure_factor),
    "Bond order": make_measure_feature(lambda _: Q6, 3e4),
}
INTERFACE_FEATURES = {
    "Sweep | `sample`": make_sample_feature(),
    "Sweep | `run_chains`": make_run_chains_feature(pj.metropolis),
    "Sweep | Own `scan`": prepare_user_loop,
    "Sweep | PackLab's names": prepare_packlab_sweeps,
    "Sweep and Z | `sample`": make_sample_feature(observables=None),
    "Sweep and Z | `extend`, saving": prepare_extension,
    "Sweep and Z | Shell": make_shell_feature(RUN_COMMAND, 3e7),
    "Sweep and Z, tuned and printed | `sample`": prepare_default_run,
    "Event chains | `sample`": make_sample_feature(method="event_chain"),
    "Event chains | `run_chains`": make_run_chains_feature(lambda _: pj.event_chain(0.09), 1e6),
    "Sweep and swaps | `sample`": make_sample_feature(swaps=True),
    "Swaps | `run_chains`": make_run_chains_feature(lambda _: pj.swap()),
    "Sweep and volume move | `sample`": make_sample_feature(pressure=4.1),
    "Volume move | `run_chains`": make_run_chains_feature(lambda _: pj.volume_move(4.1)),
    "All of those moves | Shell": make_shell_feature(
        f"{RUN_COMMAND} --method event_chain --swaps --pressure 4", 1e7
    ),
    "Compression | `pack`": make_pack_feature(),
    "RSA to 0.2 | `pack`": make_pack_feature(packing_fraction=0.2, method="rsa"),
    "RSA to 0.2 | PackLab's names": prepare_packlab_rsa,
    "Lattice | `pack`": make_pack_feature(method="fcc", defects=True),
    "Checks of a start | `to_state`": lambda start, _: (start.to_state, 1),
    "Checks of a start | `overlaps`": lambda start, _: (start.overlaps, 1),
    "Z | `measure`": make_measure_feature(choose_pressure_observable),
    "Z | JAX": make_observable_feature(Z),
    "Z's gradient | JAX": make_observable_feature(jax.jit(compute_z_gradient)),
    "g(r) | `measure`": SYSTEM_FEATURES["g(r)"],
    "g(r) | JAX": make_observable_feature(observables.pair_correlation()),
    "S(k) | `measure`": SYSTEM_FEATURES["S(k)"],
    "S(k) | JAX": make_observable_feature(observables.structure_factor()),
    "q₆ | `measure`": SYSTEM_FEATURES["Bond order"],
    "q₆ | JAX": make_observable_feature(Q6),
    "Profile | `measure`": make_measure_feature(lambda _: observables.density_profile()),
    "Contact values | `measure`": make_measure_feature(
        lambda _: observables.contact_value(by_species=True)
    ),
    "Chemical potential | `measure`": make_measure_feature(
        lambda _: observables.chemical_potential()
    ),
    "Curves and order | Shell": make_shell_feature("analyze {file}"),
    "Report | `write_results`": prepare_report,
    "GSD | `write`, `read`": make_file_feature(".gsd"),
    "XYZ | `write`, `read`": make_file_feature(".xyz"),
    "Ten draws | `estimate`": make_reducer_feature(pj.estimate),
    "Ten draws | `stats`": make_reducer_feature(pj.stats.effective_sample_size),
    "Percus–Yevick, one point | `theory`": prepare_theory_curves,
}


def time_feature(feature, path, chains=1):
    """Seconds of the first call, and then nanoseconds per particle of the best of two."""
    start, step = load_start(path)
    start = start[None][np.zeros(chains, int)]
    # Two species of one size, for swaps to have work.
    mixed = pj.Packing(start.positions, start.radii, start.box, np.arange(len(start.radii)) % 2)
    times = [time.perf_counter()]
    call, pass_count = feature(mixed if feature in SWAP_FEATURES else start, step)
    while len(times) < 3 or (len(times) < 4 and times[-1] - times[-2] < 1):
        jax.block_until_ready(call())
        times.append(time.perf_counter())
    first, *later = np.diff(times)
    return {
        "first_seconds": first,
        "nanoseconds": min(later) / pass_count / start.positions[..., 0].size * 1e9,
    }


SWAP_FEATURES = [
    prepare_call
    for name, prepare_call in INTERFACE_FEATURES.items()
    if "waps" in name or "All of" in name
]


def time_on_system(path):
    is_line = load_start(path)[0].positions.shape[-1] == 1
    applicable = (name for name in SYSTEM_FEATURES if not (is_line and name == "Bond order"))
    return {name: time_feature(SYSTEM_FEATURES[name], path)["nanoseconds"] for name in applicable}


def time_on_systems(paths):
    """In one process, so that like systems share their compiled code."""
    return {"rows": list(map(time_on_system, paths))}


def time_interface(name, path, chains=1):
    return time_feature(INTERFACE_FEATURES[name], path, chains)


def list_names():
    return {
        "systems": list(SYSTEMS),
        "features": list(SYSTEM_FEATURES),
        "interfaces": list(INTERFACE_FEATURES),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        SCRATCH_DIRECTORY = Path(directory)
        serve_job(globals())
