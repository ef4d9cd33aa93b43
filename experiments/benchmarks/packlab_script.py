"""One PackLab script, which `packlab_names.py` runs in each library's environment.

Its arguments are the library, a job, N, and "periodic" or "walled". It prints one JSON object.
"""

import importlib
import json
import sys
import time

import numpy as np

library = sys.argv[1]
job_name = sys.argv[2]
n = int(sys.argv[3])
boundary = sys.argv[4]
monte_carlo, samplers = (
    importlib.import_module(f"{library}.{m}") for m in ("monte_carlo", "samplers")
)
NM = importlib.import_module(library).ureg.nanometer
FRACTION = 0.25
PACKING_COUNT = 1000
MIN_SECONDS = 1


def run_rsa(seed, fraction=FRACTION):
    side = (n * 4 / 3 * np.pi / fraction) ** (1 / 3) * 50 * NM
    domain = monte_carlo.PackingDomain(side, side, side, boundary == "periodic")
    options = monte_carlo.RSAOptions()
    options.random_seed = seed
    options.maximum_spheres = n
    return monte_carlo.RSASimulator(domain, samplers.ConstantRadiusSampler(50 * NM), options).run()


def make_simulator(start, seed=1):
    options = monte_carlo.MetropolisOptions()
    options.random_seed = seed
    options.maximum_displacement = 25 * NM
    return monte_carlo.MetropolisSimulator(start.domain, start.sphere_configuration, options)


def time_calls(call):
    """Of the first call, and the mean of later ones, which get other seeds."""
    times = []
    later = 0.0
    while later < MIN_SECONDS:
        start_time = time.perf_counter()
        call(1 + len(times))
        times.append(time.perf_counter() - start_time)
        later += times[-1] if len(times) > 1 else 0
    return times[0], np.mean(times[1:])


def compute_density_mode(configuration):
    return float(np.cos(configuration.positions.to("meter").magnitude[:, 0] * 1e7).mean())


def time_jobs():
    timings = {"RSA": time_calls(run_rsa)}
    start = run_rsa(1)
    sweeps = 3 if n > 1000 else 200
    timings[f"New simulator and {sweeps} sweeps"] = time_calls(
        lambda seed: make_simulator(start, seed).run_sweeps(sweeps)
    )
    simulator = make_simulator(start)
    timings[f"{sweeps} more sweeps"] = time_calls(lambda _: simulator.run_sweeps(sweeps))
    if n == 100:
        timings["One more sweep, in a loop"] = time_calls(lambda _: simulator.run_sweeps(1))
        timings["Diagnostics of 2,000 sweeps"] = time_calls(
            lambda _: monte_carlo.run_metropolis_diagnostics(
                simulator, 2000, observable=compute_density_mode, block_size=100
            )
        )
        timings["New simulator alone"] = time_calls(lambda seed: make_simulator(start, seed))
        timings["RSA to 0.1"] = time_calls(lambda seed: run_rsa(seed, 0.1))
    timings["g(r)"] = time_calls(
        lambda _: start.compute_partial_pair_correlation_function(n_bins=80)
    )
    return timings


def sample_physics():
    """One row for each independent packing, before and after 300 sweeps."""

    def compute_pair_correlation(result):
        settings = {"n_bins": 30} | ({} if library == "PackLab" else {"edge_correction": False})
        return result.compute_partial_pair_correlation_function(**settings)[1][0, 0].tolist()

    rows = []
    for seed in range(1, 1 + PACKING_COUNT):
        start = run_rsa(seed)
        simulator = make_simulator(start, seed)
        end = simulator.run_sweeps(300)
        rows.append(
            {
                "RSA's attempts, logarithm": [np.log(start.statistics.attempted_insertions)],
                "RSA's g(r)": compute_pair_correlation(start),
                "Acceptance rate": [simulator.statistics.acceptance_rate],
                "g(r) after Metropolis": compute_pair_correlation(end),
            }
        )
    return {name: [row[name] for row in rows] for name in rows[0]}


print(json.dumps({"timings": time_jobs, "physics": sample_physics}[job_name]()))
