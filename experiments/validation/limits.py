"""Jobs as large as memory allows, and a run of ten billion moves. It needs Linux.

It prints Markdown, and fails if a check does.
"""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import packlab_jax as pj
from packlab_jax.runtime import memory
from tests.helpers import compute_packing_clearance

N = 256
CHAINS = 2
SWEEPS = 20_000_000  # each chain's counts pass 2³²
ALLOWED_BYTES = 2 * 10**9  # bytes


def check_long_run():
    start = pj.pack(N, 0.3, chains=CHAINS)
    start = pj.sample(start, 1_000, step_size=0.25, burn_in=0).final
    run = pj.sample(start, SWEEPS, step_size=0.25, burn_in=0, frames=1_000)
    short = pj.sample(start, 20_000, step_size=0.25, burn_in=0, seed=1)
    attempts = run.progress.production.move_counts["metropolis/attempted"]
    side = start.box.lengths
    assert (attempts == N * SWEEPS).all()
    assert abs(run.acceptance_rate - short.acceptance_rate) < 1e-3

    position_error = (
        start.positions + run.displacements - run.final.positions + side / 2
    ) % side - side / 2
    assert abs(position_error).max() < 1e-9
    squares = (run.displacements**2).sum(-1)
    np.testing.assert_allclose(run.msd[:, -1], squares.mean(1), rtol=1e-5)
    # A lost or extra crossing would keep the ends, but not the rate of diffusion.
    rates = squares / SWEEPS, (short.displacements**2).sum(-1) / short.sweeps
    errors = [rate.std() / rate.size**0.5 for rate in rates]
    assert abs(rates[0].mean() - rates[1].mean()) < 4 * np.hypot(*errors)

    clearance = compute_packing_clearance(run.frames)
    z = run.estimates["Z"]
    assert clearance >= 0 and not run.frames.overlaps().count
    assert abs(z.mean - pj.theory.fluid_z(0.3, n=N)) < 4 * z.standard_error
    print(f"{attempts.sum():,} moves; {run.acceptance_rate:.5f} accepted,", end=" ")
    print(f"and {short.acceptance_rate:.5f} in a short run")
    print(
        f"{run.diameters_travelled:.0f} diameters travelled,"
        f" true to {abs(position_error).max():.0e}"
    )
    print(f"Squared travel per sweep: {rates[0].mean():.5f} ± {errors[0]:.5f},", end=" ")
    print(f"and {rates[1].mean():.5f} ± {errors[1]:.5f} in the short run")
    print(f"Least clearance {clearance:.0e}; Z = {z.mean:.4f} ± {z.standard_error:.4f}")


def sample_briefly(start, sweeps=2, **settings):
    return pj.sample(start, sweeps, step_size=0.1, burn_in=0, progress=False, **settings)


def run_many_particles(n):
    sample_briefly(pj.pack(n, 0.3, chains=1, method="sc", defects=True))


def run_many_chains(count):
    sample_briefly(pj.pack(8, 0.3, chains=1)[0], chains=count)


def run_many_draws(count):
    sample_briefly(pj.pack(2, 0.3, dim=1, chains=1), count, interval=1)


def run_many_frames(count):
    sample_briefly(pj.pack(1_000, 0.3, chains=1), count, frames=count)


def read_many_frames(count):
    """From one XYZ file of `count` frames of 1,000 spheres."""
    with tempfile.TemporaryDirectory() as directory:
        pj.write(path := Path(directory, "one.xyz"), pj.pack(1_000, 0.3, chains=1))
        text = path.read_bytes()
        with path.open("wb") as file:
            file.writelines([text] * count)
        pj.read(path, frame=slice(None))


def run_within_allowance(job, size):
    """Seconds, and the gigabytes that it added or else None if it was refused."""
    job(8)
    before = psutil.Process().memory_info().rss
    memory.get_available_memory = lambda: (
        before + ALLOWED_BYTES - psutil.Process().memory_info().rss
    )
    start_time = time.perf_counter()
    try:
        job(size)
    except ValueError as error:
        assert "B of memory" in str(error)
        return time.perf_counter() - start_time, None
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return time.perf_counter() - start_time, (peak - before) / 1e9


def print_largest_jobs():
    print(f"\n| With {ALLOWED_BYTES / 1e9:.0f} GB | Runs | Seconds | GB | Refused | Seconds |")
    print("| --- " * 6 + "|")
    for label, job, size in (
        ("Particles", run_many_particles, 4_000_000),
        ("Chains", run_many_chains, 1_000_000),
        ("Draws", run_many_draws, 16_000_000),
        ("Frames kept", run_many_frames, 32_000),
        ("Frames read", read_many_frames, 24_000),
    ):
        refusal = None
        while True:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                seconds, used = executor.submit(run_within_allowance, job, size).result()
            if used is not None:
                break
            refusal = f"{size:,} | {seconds:.1f}"
            size = int(0.8 * size)
        print(f"| {label} | {size:,} | {seconds:.0f} | {used:.2f} | {refusal} |")
        assert refusal and used < ALLOWED_BYTES / 1e9


if __name__ == "__main__":
    print_largest_jobs()
    check_long_run()
