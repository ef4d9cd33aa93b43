"""Time one peer on a stored system. It runs in the peer's own environment."""

import json
import os
import sys
import time

import numpy as np

MAX_SIZE_CLASSES = 32  # HOOMD-blue needs a type for each size


def time_call(call):
    start_time = time.perf_counter()
    call()
    return time.perf_counter() - start_time


def measure_best_rate(run_sweeps, n, seconds=3):
    """Trial moves per second: the best of three runs, after one that sizes them."""
    sweeps = max(1, int(seconds / 3 / time_call(lambda: run_sweeps(1))))
    return n * sweeps / min(time_call(lambda: run_sweeps(sweeps)) for _ in range(3))


def make_hoomd_simulation(positions, radii, lengths, periodic, seed=1):
    """A simulation, and the type of each particle. Many sizes are rounded down to classes."""
    import hoomd

    sizes = np.unique(radii)
    dim = len(lengths)
    if len(sizes) > MAX_SIZE_CLASSES:
        sizes = np.linspace(sizes[0], sizes[-1], MAX_SIZE_CLASSES, endpoint=False)
    snapshot = hoomd.Snapshot()
    sides = np.where(periodic, lengths, lengths + 2 * sizes[-1])  # walls stand inside its box
    snapshot.configuration.box = np.pad(sides, (0, 6 - dim))
    snapshot.particles.N = len(radii)
    snapshot.particles.types = list(map(str, range(len(sizes))))
    snapshot.particles.position[:, :dim] = positions - lengths / 2
    snapshot.particles.typeid[:] = types = np.searchsorted(sizes, radii, side="right") - 1
    simulation = hoomd.Simulation(hoomd.device.CPU(), seed=seed)
    simulation.create_state_from_snapshot(snapshot)
    integrator = simulation.operations.integrator = hoomd.hpmc.integrate.Sphere()
    for name, radius in zip(snapshot.particles.types, sizes, strict=True):
        integrator.shape[name] = {"diameter": 2 * radius}
    walls = [
        hoomd.wall.Plane(origin=sign * normal * lengths[axis] / 2, normal=-sign * normal)
        for axis, normal in enumerate(np.eye(3)[:dim])
        for sign in (1, -1)
        if not periodic[axis]
    ]
    if walls:
        integrator.external_potentials = [hoomd.hpmc.external.WallPotential(walls)]
    return simulation, types


def time_hoomd_sweeps(path, seconds=3):
    import hoomd

    arrays = np.load(path)
    radii = arrays["radii"]
    lengths = arrays["lengths"]
    simulation, types = make_hoomd_simulation(
        arrays["positions"], radii, lengths, arrays["periodic"]
    )
    integrator = simulation.operations.integrator
    # Its moves fill a ball, which must be wider than our cube to be accepted as often.
    step_ratio = {2: 1.15, 3: 9 / 7}[len(lengths)]
    for kind, step in dict(zip(types, arrays["steps"], strict=True)).items():
        integrator.d[str(kind)] = step_ratio * step
    simulation.run(1)
    # A step is `nselect` sweeps.
    rate = measure_best_rate(simulation.run, integrator.nselect * len(radii), seconds)
    acceptance = integrator.translate_moves[0] / sum(integrator.translate_moves)
    return {"rate": rate, "acceptance": acceptance, "version": hoomd.version.version}


def time_hoomd_compression(n, fraction):
    """Seconds of `QuickCompress` from a cubic lattice at 0.2, with the best of three steps."""
    import hoomd

    sites_per_side = int(np.ceil(n ** (1 / 3)))
    initial_side, target_side = (
        (n * np.pi / 6 / each_fraction) ** (1 / 3) for each_fraction in (0.2, fraction)
    )
    sites = (
        (np.indices([sites_per_side] * 3).reshape(3, -1).T[:n] + 0.5)
        * initial_side
        / sites_per_side
    )

    def time_compression(step, seed):
        simulation, _ = make_hoomd_simulation(
            sites, np.full(n, 0.5), np.full(3, initial_side), [True] * 3, seed
        )
        simulation.operations.integrator.d["0"] = step
        compressor = hoomd.hpmc.update.QuickCompress(
            trigger=1, target_box=hoomd.Box.cube(target_side)
        )
        simulation.operations.updaters.append(compressor)
        simulation.run(0)
        start_time = time.perf_counter()
        while not compressor.complete:
            simulation.run(10)
        return time.perf_counter() - start_time

    seeds = range(max(1, 1024 // n))
    best = min(
        np.mean([time_compression(step, seed) for seed in seeds]) for step in (0.06, 0.1, 0.16)
    )
    return {"seconds": best, "version": hoomd.version.version}


def time_freud_observable(path, kind, max_range):
    """Seconds to average over the stored frames, and the curve or number."""
    import freud

    freud.parallel.set_num_threads(len(os.sched_getaffinity(0)))
    arrays = np.load(path)
    box = freud.Box(*arrays["lengths"])
    frames = (arrays["frames"] - arrays["lengths"] / 2).astype(np.float32)
    means = []

    def compute_structure_factor():
        direct = freud.diffraction.StaticStructureFactorDirect(100, max_range)
        for points in frames:
            direct.compute((box, points), reset=False)
        means.append(direct.S_k)

    def compute_pair_correlation(search):
        rdf = freud.density.RDF(100, max_range, normalization_mode="finite_size")
        for points in frames:
            rdf.compute(search(points), reset=False)
        means.append(rdf.rdf)

    def compute_bond_order(search):
        q6 = freud.order.Steinhardt(6)
        query = {"r_max": max_range}
        means.append(np.mean([q6.compute(search(x), query).particle_order.mean() for x in frames]))

    if kind == "S(k)":
        best = time_call(compute_structure_factor)
    else:
        searches = (lambda x: (box, x), lambda x: freud.locality.LinkCell(box, x, max_range))
        measure = compute_pair_correlation if kind == "g(r)" else compute_bond_order
        best = min(time_call(lambda search=search: measure(search)) for search in searches)
    return {"seconds": best, "mean": means[0].tolist(), "version": freud.__version__}


def time_packlab_sweeps(path):
    from importlib.metadata import version

    from PackLab import monte_carlo, ureg

    arrays = np.load(path)
    n = len(arrays["radii"])
    unit = ureg.micrometer
    options = monte_carlo.MetropolisOptions()
    options.maximum_displacement = arrays["steps"][0] * unit
    options.random_seed = 1
    simulator = monte_carlo.MetropolisSimulator(
        monte_carlo.PackingDomain(*(side * unit for side in arrays["lengths"]), True),
        monte_carlo.PackingConfiguration.from_arrays(
            arrays["positions"] * unit, arrays["radii"] * unit, np.zeros(n, int)
        ),
        options,
    )
    rate = measure_best_rate(simulator.run_sweeps, n)
    acceptance = simulator.statistics.acceptance_rate
    return {"rate": rate, "acceptance": acceptance, "version": version("PackLab")}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
