"""How soon each kind of move gives an answer, on one core."""

import sys

import numpy as np
from harness import print_header, print_row, run_job

HOOMD_SECONDS = {256: 40, 4_000: 150}
CHAIN_TIMES = 0.5, 2, 8


def run_answer_job(python, name, **settings):
    return run_job(1, python, name, "answers.py", **settings)


def find_hoomd_best(python, fluids):
    """The shortest times over its settings. The small system chooses them for the large."""

    def run_hoomd(n, chain_time):
        settings = {"path": fluids[n], "chain_time": chain_time, "seconds": HOOMD_SECONDS[n]}
        result = run_answer_job(python, "time_hoomd_event_chains", **settings)
        print(f"N = {n}, chain_time {chain_time}: {result}", file=sys.stderr)
        return result

    small = [run_hoomd(256, chain_time) for chain_time in CHAIN_TIMES]
    best = np.argmin([result["z_precision"] * result["relaxation"] for result in small])
    shortest = {
        name: min(result[name] for result in small) for name in ("z_precision", "relaxation")
    }
    return [small[best] | shortest, run_hoomd(4_000, CHAIN_TIMES[best])]


def print_fluid_row(label, results, peer=None):
    def format_cell(index, name, scale):
        value = results[index][name]
        return f"{value * scale:.3g}" + (f" (**{peer[index][name] / value:.1f}×**)" if peer else "")

    cells = (
        format_cell(k, *kind) for kind in (("z_precision", 1), ("relaxation", 1e3)) for k in (0, 1)
    )
    print_row(label, *cells, " / ".join(f"{result['rate'] / 1e6:.2f}" for result in results))


def print_answer_table(setup):
    fluids = {n: setup.get_system_path("store_fluid", n=n) for n in HOOMD_SECONDS}
    print_header(
        "",
        *(f"{what}, N = {n:,}" for what in ("Z to 0.1%, s", "τ of S(k), ms") for n in fluids),
        "Million collisions or moves per second",
    )
    peer = find_hoomd_best(setup.hoomd, fluids)
    print_fluid_row(f"HOOMD-blue {peer[0]['version']}, event chains", peer)
    events = ((python, "event_chain") for python in setup.pythons.values())
    for python, method in [*events, (setup.python, "metropolis")]:
        results = [
            run_answer_job(python, "time_our_method", path=p, method=method)
            for p in fluids.values()
        ]
        print_fluid_row(f"`{method}`, JAX {results[0]['version']}", results, peer)


def print_relaxation_table(setup):
    print_header("Moves", "Sweeps to relax", "Seconds", "Sooner than local moves")
    results = run_answer_job(setup.python, "time_relaxation")
    for label, (sweeps, seconds) in results.items():
        print_row(
            label, f"{sweeps:,.0f}", f"{seconds:.3g}", f"{results['Local'][1] / seconds:.1f}×"
        )
