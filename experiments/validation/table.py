"""Rewrite the results in docs/validation.md, and its picture. This takes about half an hour.

From the checkout: python -m experiments.validation.table
"""

import math
from pathlib import Path

import numpy as np

import packlab_jax as pj
from experiments.validation.checks import CHECKS
from packlab_jax import observables, theory

DOCS = Path(__file__).parents[2] / "docs"
RESULTS_HEADING = "## Results\n"  # all that follows this heading is replaced


def format_with_error(value, error, decimal_count=None):
    decimal_count = decimal_count or 1 - math.floor(math.log10(error))
    return f"{value:.{decimal_count}f}" + f" ± {error:.{decimal_count}f}" * bool(
        round(error, decimal_count)
    ), decimal_count


def print_row(*cells):
    text = f"| {' | '.join(cells)} |"
    print(text, flush=True)
    return text


def compare_with_references():
    yield print_row("Quantity", "Ours", "Relative error", "Reference", "z", "Source")
    yield print_row(*["---"] * 6)
    for section, checks in CHECKS.items():
        yield print_row(f"**{section}**", *[""] * 5)
        for row in (check(effort=1) for check in checks.values()):
            value_text, decimal_count = format_with_error(row.value, row.error)
            reference_text, _ = format_with_error(row.known, row.known_error, decimal_count)
            yield print_row(
                row.name,
                value_text,
                f"{row.error / row.value:.3%}",
                reference_text,
                f"{row.z:+.1f}",
                row.source,
            )


def compare_structures(n=1000, fraction=0.3, width=0.05):
    g = observables.pair_correlation(bins=60, r_max=60 * width)
    rsa_curve = pj.measure(pj.pack(n, fraction, method="rsa", chains=512), g)
    run = pj.sample(pj.pack(n, fraction), 10_000, observables={"g": g})
    equilibrium_curve = run.estimates["g"]
    percus_yevick = theory.percus_yevick(fraction).pair_correlation
    ax = equilibrium_curve.plot(theory=percus_yevick)
    ax.errorbar(
        rsa_curve.x, rsa_curve.mean, rsa_curve.interval[1] - rsa_curve.mean, fmt="x", markersize=4
    )
    ax.legend([*ax.containers, ax.lines[-2]], ["equilibrium", "RSA", "Percus–Yevick"])
    ax.set_xlabel("r (diameters)")
    ax.figure.savefig(DOCS / "images/three_structures.png", dpi=80)

    yield print_row("r", "Equilibrium", "RSA", "z, RSA", "Percus–Yevick", "z, Percus–Yevick")
    yield print_row(*["---"] * 6)
    for shell in (20, 24, 32, 41):
        r = equilibrium_curve.x[shell] + width * np.linspace(-0.495, 0.495, 100)
        expected = np.average(percus_yevick(r), weights=r**2)
        (mean, error), (rsa_mean, rsa_error) = (
            (curve.mean[shell], curve.standard_error[shell])
            for curve in (equilibrium_curve, rsa_curve)
        )
        yield print_row(
            f"{equilibrium_curve.x[shell]:.3f}",
            format_with_error(mean, error)[0],
            format_with_error(rsa_mean, rsa_error)[0],
            f"{(rsa_mean - mean) / math.hypot(error, rsa_error):+.0f}",
            f"{expected:.4f}",
            f"{(expected - mean) / error:+.0f}",
        )


def main():
    parts = [
        "\n".join(compare_with_references()),
        "g(r) of 1,000 spheres at fraction 0.3, in shells 0.05 diameters thick. RSA is not in\n"
        "equilibrium and Percus–Yevick theory is approximate, so here large z-scores are right.",
        "\n".join(compare_structures()),
        "![g(r) in equilibrium, after RSA, and in theory](images/three_structures.png)",
    ]
    page = DOCS / "validation.md"
    method = page.read_text(encoding="utf-8").partition(RESULTS_HEADING)[0]
    page.write_text(method + RESULTS_HEADING + "\n" + "\n\n".join(parts) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
