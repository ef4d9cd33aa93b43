"""Other systems, compression and observables, beside HOOMD-blue and freud."""

from functools import partial

import numpy as np
from harness import print_header, print_row, run_fastest, run_job, run_peer_job
from jobs import SYSTEMS

SIZES = (1_000, 16_000)
# The range of each observable, in diameters or their inverse, for frames × N.
OBSERVABLE_RANGES = {
    (1000, 256): {"g(r)": 3.3, "S(k)": 10.0, "q6": 1.4},
    (1, 100_000): {"g(r)": 5.0, "S(k)": 2.0, "q6": 1.4},
}


def list_version_columns(setup):
    return [f"Ours, JAX {version}" for version in setup.pythons]


def print_sweep_table(setup):
    print_header(
        "Million moves per second, one core", "N", "HOOMD-blue", *list_version_columns(setup)
    )
    for system in SYSTEMS:
        for n in SIZES:
            path = setup.get_system_path("store_named_system", system=system, n=n)
            jobs = {
                None: partial(
                    run_peer_job, 1, setup.hoomd, "time_hoomd_sweeps", path=path, seconds=0.6
                )
            }
            for python in setup.pythons.values():
                jobs[python] = partial(
                    run_job, 1, python, "measure_stored_rate", path=path, moves=8e6, chains=2
                )
            peer_result, *our_results = run_fastest(jobs).values()
            print_row(
                f"{system}, {our_results[0]['acceptance']:.0%} accepted",
                f"{n:,}",
                f"{peer_result['rate'] / 1e6:.2f} at {peer_result['acceptance']:.0%}",
                *(
                    f"{result['rate'] / 1e6:.1f} (**{result['rate'] / peer_result['rate']:.1f}×**)"
                    for result in our_results
                ),
            )


def format_timings(peer_result, our_results):
    times = [result["seconds"] for result in our_results]
    return (
        f"{peer_result['seconds']:.3g}",
        *(f"{time:.3g} (**{peer_result['seconds'] / time:,.1f}×**)" for time in times),
    )


def print_compression_table(setup):
    print_header(
        "Seconds per packing at 0.50, one core", "QuickCompress", *list_version_columns(setup)
    )
    for n in (256, 4_000):
        peer_result = run_peer_job(1, setup.hoomd, "time_hoomd_compression", n=n, fraction=0.5)
        our_results = [
            run_job(1, python, "time_compression", n=n, fraction=0.5)
            for python in setup.pythons.values()
        ]
        print_row(f"N = {n:,}", *format_timings(peer_result, our_results))


def print_observable_table(setup):
    print_header(
        "Seconds, two cores",
        "Frames × N",
        "freud",
        *list_version_columns(setup),
        "Median difference",
    )
    for (frames, n), max_ranges in OBSERVABLE_RANGES.items():
        path = setup.get_system_path("store_frames", frames=frames, n=n)
        for kind, max_range in max_ranges.items():
            settings = {"path": path, "kind": kind, "max_range": max_range}
            peer_result = run_peer_job(2, setup.hoomd, "time_freud_observable", **settings)
            our_results = [
                run_job(2, python, "time_observable", **settings)
                for python in setup.pythons.values()
            ]
            difference = np.nanmedian(abs(np.subtract(peer_result["mean"], our_results[0]["mean"])))
            print_row(
                f"{kind} to {max_range}",
                f"{frames:,} × {n:,}",
                *format_timings(peer_result, our_results),
                f"{difference:.0e}",
            )
