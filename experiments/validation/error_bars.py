"""The tables of docs/error-bars.md, as Markdown.

From the checkout: python -m experiments.validation.error_bars
"""

import numpy as np

import packlab_jax as pj
from packlab_jax import monte_carlo
from tests.helpers import (
    compute_coverage,
    compute_rods_z,
    draw_autoregressive,
    draw_two_scale_series,
)
from tests.monte_carlo.scripts import compute_density_mode, make_metropolis

REPEATS = 1000


def print_coverage_row(name, estimates, exact=0.0):
    estimates = list(estimates)
    ok_fraction, covered = compute_coverage(estimates, exact)
    covered_text = f"{covered:.1%}" if ok_fraction else ""
    print(
        f"| {name} | {len(estimates):,} | {ok_fraction:.1%} | {covered_text} |",
        flush=True,
    )


def print_trace_rows():
    rng = np.random.default_rng(1)
    print('| Traces | Repeats | "ok" | Of those, covered |\n| --- | --- | --- | --- |')
    series = {
        "AR(1), τ = 5, 1,000 draws": lambda chains: draw_autoregressive(rng, 5, chains, 1000),
        "Two scales, 1,000 draws": lambda chains: draw_two_scale_series(rng, chains, 1000),
    }
    for name, draw in series.items():
        for chains in (1, 4, 64):
            print_coverage_row(
                f"{name}, {chains} chain{'s' * (chains > 1)}",
                (pj.estimate(draw(chains)) for _ in range(REPEATS)),
            )
    for burn_in, draws, repeats in ((0, 400, 100), (40, 4, REPEATS)):
        traces = (
            draw_autoregressive(rng, 2, 4096, burn_in + draws, start=2.0) for _ in range(repeats)
        )
        name = f"τ = 2, 4,096 chains started 2σ high, {draws} draws after {burn_in} of burn-in"
        print_coverage_row(name, (pj.estimate(x, burn_in) for x in traces))
    starts = (pj.pack(10, 0.7, dim=1, chains=4, seed=seed) for seed in range(REPEATS))
    runs = (pj.sample(start, 2000, seed=seed) for seed, start in enumerate(starts))
    name = "`sample`'s Z: 10 rods at 0.7, 4 chains, 2,000 sweeps"
    print_coverage_row(name, (run.estimates["Z"] for run in runs), compute_rods_z(10, 0.7))


def print_curve_row():
    """Two disks have a flat g beyond contact."""
    pair = pj.Packing([[0.7, 0.7], [2, 2]], 0.5, pj.Box([3, 3]))
    observables = {"g": pj.observables.pair_correlation(6)}
    exact = 9 / (9 - np.pi)
    runs = (pj.sample(pair, 2000, seed=seed, observables=observables) for seed in range(REPEATS))
    intervals = list(filter(None, (run.estimates["g"].interval for run in runs)))
    covered = np.mean([low[-1] <= exact <= high[-1] for low, high in intervals])
    name = "`sample`'s g(r) at one point: two disks, 16 chains, 2,000 sweeps"
    print(f"| {name} | {REPEATS:,} | {len(intervals) / REPEATS:.1%} | {covered:.1%} |")


def print_packlab_row():
    """Through PackLab's names, with default blocks. The density mode's true mean is zero."""
    reports = (
        monte_carlo.run_metropolis_diagnostics(
            make_metropolis(seed=seed)[0], 3200, burn_in_sweeps=200, observable=compute_density_mode
        )
        for seed in range(1, 1 + REPEATS)
    )
    covered = [
        low <= 0 <= high for low, high in filter(None, (r.confidence_interval for r in reports))
    ]
    name = "`run_metropolis_diagnostics`: density mode of 20 spheres, 3,000 sweeps after 200"
    print(f"| {name} | {REPEATS:,} | {len(covered) / REPEATS:.1%} | {np.mean(covered):.1%} |")
    print(f"\nThe first 400, which the tests run: {sum(covered[:400])} covered")


def print_contact_width_table():
    """The same frames at several widths, so that most noise cancels in the differences."""
    widths = (None, 0.25, 0.35, 0.5)
    observables = {str(width): pj.observables.compressibility_factor(width) for width in widths}
    run = pj.sample(pj.pack(256, 0.45, chains=64), 20_000, observables=observables)
    default = run.estimates["None"]
    print(f"\nDefault width: Z = {default.mean:.4f} ± {default.standard_error:.4f}\n")
    print("| Width in diameters | Change in Z from the default |\n| --- | --- |")
    for width in widths[1:]:
        change = (run.traces[str(width)] - run.traces["None"]).mean(1) / default.mean
        print(f"| {width} | {change.mean():.3%} ± {change.std(ddof=1) / 8:.3%} |")


if __name__ == "__main__":
    print_trace_rows()
    print_curve_row()
    print_packlab_row()
    print_contact_width_table()
