"""What checkpoints cost."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from harness import print_header, print_row
from peers import time_call

import packlab_jax as pj
from packlab_jax.simulation.checkpoint import archive

JOBS = (64, 256, 30_000), (4096, 256, 500), (2, 1_000_000, 150)  # chains, N, sweeps


def save_and_record_time(*arguments, save=archive.save_archive):
    save(*arguments)
    save_times.append(time.perf_counter())


archive.save_archive = save_and_record_time
print_header("Chains × N", "Without, s", "With, s", "Longest gap, s", "Checkpoint, MB")
for chains, n, sweeps in JOBS:
    start = pj.pack(n, 0.45, method="fcc", defects=True, chains=1)[0]
    options = {"chains": chains, "step_size": 0.07, "burn_in": 0}
    pj.sample(start, 1, **options)
    plain_seconds = []
    checkpoint_seconds = []
    for _ in range(2):
        with tempfile.TemporaryDirectory() as directory:
            save_times = []
            plain_seconds.append(time_call(partial(pj.sample, start, sweeps, **options)))
            checkpoint_seconds.append(
                time_call(partial(pj.sample, start, sweeps, checkpoint=directory, **options))
            )
            size = Path(directory, archive.LATEST_FILE_NAME).stat().st_size / 1e6
    cells = min(plain_seconds), min(checkpoint_seconds), np.diff(save_times).max(), size
    print_row(f"{chains:,} × {n:,}", *(f"{cell:.1f}" for cell in cells))
