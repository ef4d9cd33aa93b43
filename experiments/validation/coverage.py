"""How often default runs of hard cases are "ok", and how often those intervals are right.

From the checkout: python -m experiments.validation.coverage [FAMILY ...]
It prints the table of docs/error-bars.md, and each case on standard error.
"""

import collections
import sys
import time

import numpy as np

from experiments.validation.coverage_cases import FAMILIES

MAX_REFERENCE_ERROR = 0.25  # of a typical error bar, which lowers a coverage of 95% by under 1%
MAX_REFERENCE_DOUBLINGS = 6


def compute_references(case, results):
    """The known values or else, by name, the means of a long run with faster moves."""
    if not callable(case.reference):
        return case.reference
    errors = collections.defaultdict(list)
    for estimates in results:
        for name, estimate in estimates.items():
            if estimate.verdict == "ok" and name != "density_mode":
                errors[name].append(estimate.standard_error)
    targets = {name: MAX_REFERENCE_ERROR * np.median(e, 0) for name, e in errors.items()}
    if not targets:
        return {}
    run = case.reference()
    for _ in range(MAX_REFERENCE_DOUBLINGS):
        reference_errors = {name: run.estimates[name].standard_error for name in targets}
        if all(
            e is not None and np.all(e <= targets[name]) for name, e in reference_errors.items()
        ):
            break
        run = run.extend(run.sweeps)
    else:
        print(f"  the reference has errors {reference_errors}, not {targets}", file=sys.stderr)
    return {name: run.estimates[name].mean for name in targets}


def count_outcomes(case):
    """The numbers of estimates in all, called "ok", and covering; an array counts by element."""
    results = [estimates for seed in range(case.repeats) for estimates in case.run(seed)]
    references = compute_references(case, results) | {"density_mode": 0}
    counts = np.zeros(3, int)
    causes = collections.Counter()
    for estimates in results:
        for name, estimate in estimates.items():
            size = np.count_nonzero(np.isfinite(estimate.mean))
            if estimate.verdict != "ok":
                counts[0] += size
                causes[estimate.verdict[:40]] += 1
                continue
            low, high = estimate.interval
            counts += size, size, np.sum((low <= references[name]) & (references[name] <= high))
    return counts, causes


def print_family(family):
    totals = np.zeros(3, int)
    for case in FAMILIES[family]:
        start_time = time.process_time()
        counts, causes = count_outcomes(case)
        seconds = time.process_time() - start_time
        print(f"  {case.name}: {counts} {dict(causes)}, {seconds:.0f} s", file=sys.stderr)
        totals += counts
    count, ok_count, covered_count = totals
    coverage = f"{covered_count / ok_count:.1%} of {ok_count:,}" if ok_count else ""
    print(f"| {family} | {count:,} | {1 - ok_count / count:.1%} | {coverage} |", flush=True)


if __name__ == "__main__":
    print('| Family | Estimates | Refused | Coverage of those called "ok" |')
    print("| --- | --- | --- | --- |")
    for family in sys.argv[1:] or FAMILIES:
        print_family(family)
