"""Every feature on systems that nothing was tuned for, through every interface, and as sizes grow.

Run it on each JAX version after touching a hot loop. A mistake there can make XLA copy a table on
every move, or hand a loop to threads: results stay right, and only large N shows it.
"""

import functools

from harness import format_figure, print_header, print_row, run_job, run_peer_job

SIZES = 333, 33_333
FLUID = "Fluid at 0.37"
SCALING_JOBS = {  # chains and N
    "Sweep and Z | `sample`": [(1, 7), (3_001, 7), (301, 333), (3_001, 333), (1, 333_333)],
    "Event chains | `sample`": [(3_001, 7), (1, 333_333)],
    "Compression | `pack`": [(3_001, 7), (3_001, 333), (1, 333_333)],
    "g(r) | `measure`": [(3_001, 7), (1, 333_333)],
    "q₆ | `measure`": [(3_001, 7), (1, 333_333)],
}


def run_feature_job(python, function, **settings):
    return run_job(1, python, function, "features.py", **settings)


def get_system_path(setup, system, n):
    return setup.get_system_path("store_system", "features.py", system=system, n=n)


@functools.cache
def time_peer_move(hoomd, path):
    """Nanoseconds for one trial move of HOOMD-blue on the system stored at `path`."""
    return 1e9 / run_peer_job(1, hoomd, "time_hoomd_sweeps", path=path, seconds=0.6)["rate"]


def format_pair(values):
    """One cell with the figures for both `SIZES`."""
    return " / ".join("" if value is None else format_figure(value) for value in values).strip(" /")


def print_system_table(setup):
    names = run_feature_job(setup.python, "list_names")
    paths = {
        system: [get_system_path(setup, system, n) for n in SIZES] for system in names["systems"]
    }
    for version, python in setup.pythons.items():
        print_header(f"JAX {version}", "HOOMD-blue's sweep", *names["features"])
        results = [
            run_feature_job(python, "time_on_systems", paths=p)["rows"]
            for p in zip(*paths.values(), strict=True)
        ]
        for (system, system_paths), *sizes in zip(paths.items(), *results, strict=True):
            peer = ("Rods" not in system) and [
                time_peer_move(setup.hoomd, path) for path in system_paths
            ]
            cells = (format_pair(size.get(name) for size in sizes) for name in names["features"])
            print_row(system, format_pair(peer or ()), *cells)


def print_interface_table(setup):
    paths = [get_system_path(setup, FLUID, n) for n in SIZES]
    print_header(
        "Feature", "Interface", "First call, s", "Repeat, ns per particle", "HOOMD-blue's sweeps"
    )
    for name in run_feature_job(setup.python, "list_names")["interfaces"]:
        results = [
            run_feature_job(setup.python, "time_interface", name=name, path=path) for path in paths
        ]
        ratios = (
            result["nanoseconds"] / time_peer_move(setup.hoomd, p)
            for result, p in zip(results, paths, strict=True)
        )
        print_row(
            name,
            *(
                format_pair(result[key] for result in results)
                for key in ("first_seconds", "nanoseconds")
            ),
            format_pair(ratios),
        )


def print_scaling_table(setup):
    print_header(
        "Feature", "Interface", "Chains × N", "First call, s", "Repeat, ns per particle", "Peak, GB"
    )
    for name, shapes in SCALING_JOBS.items():
        for chains, n in shapes:
            path = get_system_path(setup, FLUID, n)
            results = run_feature_job(
                setup.python, "time_interface", name=name, path=path, chains=chains
            )
            numbers = (
                format_figure(results[key]) for key in ("first_seconds", "nanoseconds", "gigabytes")
            )
            print_row(name, f"{chains:,} × {n:,}", *numbers)
