"""Sweeps of equal spheres at fraction 0.45: beside the peers, and at scale."""

from functools import partial

from harness import print_header, print_row, run_fastest, run_job, run_peer_job

SIZES = (256, 4_000, 32_000)
MILLION = 1_000_000


VARIANTS = {  # cores, settings, and how to show the rate over the plain one
    "on two cores, times one": (2, {}, lambda ratio: f"{ratio:.2f}"),
    "time added by default observables": (1, {"observed": True}, lambda r: f"{1 / r - 1:.0%}"),
    "particles numbered at random, share of the rate": (1, {"shuffled": True}, "{:.0%}".format),
}


def print_peer_table(setup):
    def make_job(python, path, cores=1, **settings):
        settings |= {"moves": 2e7 * cores, "chains": 4}
        return partial(run_job, cores, python, "measure_stored_rate", path=path, **settings)

    def run_jobs(n):
        path = setup.get_system_path("store_fluid", n=n)
        jobs = {"HOOMD-blue": partial(run_peer_job, 1, setup.hoomd, "time_hoomd_sweeps", path=path)}
        for version, python in setup.pythons.items():
            jobs[version] = make_job(python, path)
            for label, (cores, settings, _) in VARIANTS.items():
                jobs[version, label] = make_job(python, path, cores, **settings)
        return run_fastest(jobs) | {
            "PackLab": run_peer_job(1, setup.packlab, "time_packlab_sweeps", path=path)
        }

    def print_rates(label, name):
        print_row(
            label,
            *(
                f"{results[name]['rate'] / 1e6:.3g} ({results[name]['acceptance']:.0%} accepted)"
                for results in results_by_size
            ),
        )

    def print_ratios(label, name, base, format_ratio):
        print_row(
            f"... {label}",
            *(
                format_ratio(results[name]["rate"] / results[base]["rate"])
                for results in results_by_size
            ),
        )

    results_by_size = list(map(run_jobs, SIZES))
    peers = ("HOOMD-blue", "PackLab")
    print_header("Million moves per second", *(f"N = {n:,}" for n in SIZES))
    for peer in peers:
        print_rates(f"{peer} {results_by_size[0][peer]['version']}", peer)
    for version in setup.pythons:
        print_rates(f"**packlab_jax, JAX {version}**", version)
        for peer in peers:
            print_ratios(f"times {peer}", version, peer, "{:,.1f}".format)
        for label, (*_, format_ratio) in VARIANTS.items():
            print_ratios(label, (version, label), version, format_ratio)


def print_large_job_table(setup):
    fluids = {n: setup.get_system_path("store_fluid", n=n) for n in (4_000, MILLION)}
    print_header("JAX", "Job", "Result", "Peak memory")
    for python in setup.pythons.values():
        base = run_job(1, python, "measure_stored_rate", path=fluids[4_000], moves=6e7, chains=1)

        def print_result(label, text, result):
            print_row(result["version"], label, text, f"{result['gigabytes']:.2f} GB")

        for label, shuffled in (("as `pack` numbers them", False), ("numbered at random", True)):
            moves = 3e7 if shuffled else 3e8
            large_result = run_job(
                1,
                python,
                "measure_stored_rate",
                path=fluids[MILLION],
                moves=moves,
                chains=1,
                shuffled=shuffled,
                repeats=1,
            )
            relative_rate = large_result["rate"] / base["rate"]
            print_result(
                f"N = 1,000,000, {label}",
                f"{large_result['rate'] / 1e6:.1f} million moves per second,"
                f" {relative_rate:.0%} of N = 4,000",
                large_result,
            )
        for chains, sweeps in ((64, 20_000), (4096, 200))[: 1 + (python == setup.python)]:
            cold_result = run_job(
                2, python, "time_default_run", n=256, chains=chains, sweeps=sweeps
            )
            print_result(
                f"{chains:,} chains of 256, {sweeps:,} sweeps, defaults, two cores",
                f"`pack` {cold_result['pack']:.0f} s ({cold_result['pack_compile']:.1f} compiling),"
                f" `sample` {cold_result['sample']:.0f} s"
                f" ({cold_result['sample_compile']:.1f} compiling)",
                cold_result,
            )
