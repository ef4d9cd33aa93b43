"""The tables of docs/packlab.md: one script under both libraries."""

import json

import numpy as np
from harness import format_figure, print_header, print_row, run_on_cores
from scipy import stats

BOUNDARIES = ("periodic", "walled")


def run_in_both_libraries(setup, *arguments):
    return [
        json.loads(run_on_cores(1, python, "packlab_script.py", library, *map(str, arguments)))
        for library, python in {"PackLab": setup.packlab, "packlab_jax": setup.python}.items()
    ]


def print_timing_table(setup):
    print_header(
        "N",
        "Job",
        *(
            f"{boundary}: {column}"
            for boundary in BOUNDARIES
            for column in ("PackLab", "ours (first call)", "ratio")
        ),
    )
    for n in 100, 256, 1000, 10_000:
        results = [run_in_both_libraries(setup, "timings", n, boundary) for boundary in BOUNDARIES]
        for name in results[0][0]:
            cells = []
            for peer_result, our_result in results:
                peer = peer_result[name][1]
                first, later = our_result[name]
                first_call_text = f" ({first:.1f} s)" if first > later + 0.3 else ""
                cells += [
                    format_milliseconds(peer),
                    format_milliseconds(later) + first_call_text,
                    format_figure(peer / later),
                ]
            print_row(f"{n:,}", name, *cells)


def print_agreement_table(setup):
    print_header("N = 100", "Box", "PackLab", "Ours", "Largest z")
    for boundary in BOUNDARIES:
        peer_result, our_result = run_in_both_libraries(setup, "physics", 100, boundary)
        for name in peer_result:
            a = np.array(peer_result[name])
            b = np.array(our_result[name])
            occupied = a.any(0) | b.any(0)
            z = abs(stats.ttest_ind(a[:, occupied], b[:, occupied]).statistic).max()
            peak = a.mean(0).argmax()
            cells = (f"{x[:, peak].mean():.4f} ± {stats.sem(x[:, peak]):.4f}" for x in (a, b))
            bins = f" of {occupied.sum()} bins" if len(occupied) > 1 else ""
            print_row(name, boundary, *cells, f"{z:.1f}{bins}")


def format_milliseconds(seconds):
    return format_figure(1e3 * seconds)
