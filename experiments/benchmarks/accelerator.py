"""Checks JAX's default device against the CPU, and times it. Prints Markdown within five minutes.

Each job has its own process. All compile in parallel; then they are timed one at a time, the most
important first. The exit status is 1 if a job fails or times out, or a self-test fails. Without an
accelerator the jobs are smaller. An argument selects jobs by a regular expression.
"""

import contextlib
import functools
import logging
import multiprocessing
import os
import re
import sys
import time
import traceback

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the processes share the device

import jax
import jax.numpy as jnp
import numpy as np
from harness import print_header, print_row
from jobs import FRACTION, STEP, make_equilibrium_fluid
from own_loops import run_scan_inside_vmap

import packlab_jax as pj
from packlab_jax.core.cpu_count import count_workers
from packlab_jax.packing import make_unchecked_state
from packlab_jax.xla.gpu import selection

COMPILE_TIMEOUT = 170  # seconds from the start
TIMING_TIMEOUT = 30  # for one job
TOTAL_TIMEOUT = 285
TOLERANCE = (
    1e-3  # relative to the largest value; rounding moves a few pairs to the next bin of g(r)
)

MIXTURE = {"n": 500, "radius": np.resize([0.5, 0.4], 500), "aspect": (1.3, 1.1, 1)}
SLIT = MIXTURE | {"periodic": (True, True, False)}
OBSERVABLES = {
    name: getattr(pj.observables, name)(*[0.1] * name.startswith(("insertion", "chemical")))
    for name in pj.observables.__all__
    if name != "mean_squared_displacement"  # every run measures it
}


def use_cpu():
    return jax.default_device(jax.devices("cpu")[0])


def has_accelerator():
    return jax.default_backend() != "cpu"


def select_observables(*names):
    return {"observables": {name: OBSERVABLES[name] for name in names}}


# A check returns the text of its row. A timing compiles, and returns a function that gives it.


def check_sample(system, sweeps=40, chain_count=5, **options):
    """Positions must equal the CPU's bit for bit, and a second run must repeat every value."""
    options = {"step_size": STEP, "burn_in": 0, "progress": False} | options
    with use_cpu():
        start = pj.pack(packing_fraction=FRACTION, chains=chain_count, **system)
        expected = pj.sample(start, sweeps, **options | {"engine": "auto"})
    first, second = (pj.sample(start, sweeps, **options) for _ in range(2))

    def get_values(run):
        means = (estimate.mean for estimate in run.estimates.values())
        return [np.nan_to_num(values) for values in (*run.traces.values(), *means, run.msd)]

    pairs = zip(get_values(first), get_values(expected), strict=True)
    difference = max(np.abs(a - b).max() / max(np.abs(b).max(), 1) for a, b in pairs)
    assert np.array_equal(first.final.positions, expected.final.positions), "positions differ"
    assert difference < TOLERANCE, f"values differ by {difference:.0e}"
    assert all(map(np.array_equal, get_values(first), get_values(second))), "a rerun differs"
    return f"the CPU's chain; values within {difference:.0e}; repeats exactly"


def check_pack(particle_count, dim=3):
    """RSA must give the CPU's start, and compression one without overlaps."""
    pack = functools.partial(pj.pack, particle_count, dim=dim, chains=3)
    with use_cpu():
        expected = pack(0.25, method="rsa")
    actual = pack(0.25, method="rsa")
    assert np.array_equal(actual.positions, expected.positions), "RSA differs"
    compressed = pack(0.55, method="compress")
    with use_cpu():
        assert compressed.to_state().valid.all()  # raises on overlaps
    return "RSA equals the CPU's; compression leaves no overlap"


def measure_seconds(call, duration=0.5):
    """The median of three or more calls."""
    times = []
    while len(times) < 3 or sum(times) < duration:
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return np.median(times)


def make_fluid(chain_count, particle_count):
    if not has_accelerator():
        particle_count = min(particle_count, 32_000)
        chain_count = min(chain_count, max(2**14 // particle_count, 1))
    with use_cpu():
        return make_equilibrium_fluid(particle_count, chain_count)


def time_sweeps(chain_count, particle_count, sweeps=1000, kernel=None, loop=pj.run_chains):
    states = jax.device_put(make_unchecked_state(make_fluid(chain_count, particle_count)))
    keys = jax.random.split(jax.random.key(0), len(states.valid))
    call = functools.partial(loop, keys, kernel or pj.metropolis(STEP), states, sweeps)
    jax.block_until_ready(call())
    return lambda: f"{states.radii.size * sweeps / measure_seconds(call):.3g} moves/s"


def time_sample(chain_count, particle_count, sweeps, **options):
    """Whole calls with every default. The burn-in's moves count, and the tuning's do not."""
    chain_count, particle_count, _ = make_fluid(chain_count, particle_count).positions.shape
    sweeps = sweeps if has_accelerator() else sweeps // 10
    make_start = functools.partial(pj.pack, particle_count, FRACTION, chains=chain_count)
    start = make_start()
    pj.sample(start, 10, burn_in=0, progress=False, **options)

    def measure():
        times = [time.perf_counter()]
        make_start()
        times.append(time.perf_counter())
        run = pj.sample(start, sweeps, progress=False, **options)
        pack_seconds, seconds = np.diff([*times, time.perf_counter()])
        rate = chain_count * particle_count * (run.burn_in + sweeps) / seconds
        return (
            f"{rate:.3g} moves/s: {run.burn_in:,} + {sweeps:,} sweeps in {seconds:.2f} s;"
            f" Z = {run.estimates['Z'].mean:.4f}; `pack` {pack_seconds:.2f} s"
        )

    return measure


def time_observables(chain_count, particle_count, *names):
    states = jax.device_put(make_unchecked_state(make_fluid(chain_count, particle_count)))
    calls = {name: functools.partial(OBSERVABLES[name], states) for name in names}
    jax.block_until_ready([call() for call in calls.values()])
    return lambda: "; ".join(
        f"`{name}` {1e3 * measure_seconds(call, 0.1):.2f} ms" for name, call in calls.items()
    )


def time_device_limits():
    """To set beside the counts of `gpu_counts.py`."""
    words = jax.random.bits(jax.random.key(0), (2**28 if has_accelerator() else 2**22,))
    copy = jax.jit(lambda x: ~x)
    mix = jax.jit(lambda x: functools.reduce(lambda a, _: jnp.minimum(a + x, ~x), range(256), x))
    jax.block_until_ready([copy(words), mix(words)])
    return lambda: (
        f"{2 * words.nbytes / measure_seconds(lambda: copy(words)):.3g} bytes/s;"
        f" {512 * words.size / measure_seconds(lambda: mix(words)):.3g} integer operations/s"
    )


job = functools.partial
PAIR_OBSERVABLES = "compressibility_factor", "pair_correlation", "bond_order"
OTHER_OBSERVABLES = sorted(set(OBSERVABLES) - {*PAIR_OBSERVABLES, "wall_pressure"})
ALL_MOVES = pj.compose(pj.metropolis(STEP), pj.swap(), pj.volume_move(8.0))
JOBS = {
    "`run_chains`, 4,096 × 256": job(time_sweeps, 4096, 256),
    "`run_chains`, 1,024 × 1,000": job(time_sweeps, 1024, 1000),
    "`run_chains`, 64 × 256": job(time_sweeps, 64, 256),
    "`run_chains`, 1 × 1,000,000": job(time_sweeps, 1, 1_000_000, 100),
    "`sample`, 4,096 × 256": job(time_sample, 4096, 256, 20_000),
    "`sample`, 1,024 × 1,000": job(time_sample, 1024, 1000, 20_000),
    "Check: 401 × 256 spheres": job(
        check_sample, {"n": 256}, chain_count=401, **select_observables(*PAIR_OBSERVABLES)
    ),
    "Check: 20,000 spheres": job(
        check_sample, {"n": 20_000}, **select_observables(*PAIR_OBSERVABLES)
    ),
    "Check: other observables": job(
        check_sample, {"n": 100}, **select_observables(*OTHER_OBSERVABLES)
    ),
    "Check: 40 disks": job(check_sample, {"n": 40, "dim": 2}, engine="shared_memory"),
    "Check: 4,096 rods": job(check_sample, {"n": 4096, "dim": 1}, engine="shared_memory"),
    "Check: swaps and volume moves in a slit": job(check_sample, SLIT, swaps=True, pressure=8.0),
    "Check: event chains": job(check_sample, {"n": 64}, 10, method="event_chain"),
    'Check: `engine="parallel"`': job(check_sample, MIXTURE, engine="parallel"),
    "Check: `pack` of 256": job(check_pack, 256),
    "Check: `pack` of 20,000 disks": job(check_pack, 20_000, dim=2),
    "`sample`, 64 × 256": job(time_sample, 64, 256, 20_000),
    "`run_chains`, 32,768 × 32": job(time_sweeps, 32_768, 32),
    "`run_chains`, 264 × 4,096": job(time_sweeps, 264, 4096, 200),
    "`run_chains`, 1 × 8,000,000": job(time_sweeps, 1, 8_000_000, 20),
    "Own `vmap` of `scan`, 4,096 × 256": job(time_sweeps, 4096, 256, loop=run_scan_inside_vmap),
    '`engine="parallel"`, 4,096 × 256': job(
        time_sweeps, 4096, 256, 100, pj.metropolis(STEP, "parallel")
    ),
    "With swaps and volume moves, 4,096 × 256": job(time_sweeps, 4096, 256, 100, ALL_MOVES),
    "Event chains, 4,096 × 256": job(time_sweeps, 4096, 256, 2, pj.event_chain(0.05)),
    "Observables, 4,096 × 256": job(
        time_observables, 4096, 256, *PAIR_OBSERVABLES, "structure_factor"
    ),
    "The device's limits": job(time_device_limits),
}


class FallbackDetector(logging.Handler):
    def emit(self, record):
        raise RuntimeError(record.getMessage())


def serve_job(name, connection, compile_slots):
    """Sends (whether it passed, the text of its row). A timing first sends None, and waits."""
    if "NVIDIA" in jax.devices()[0].device_kind:
        logging.getLogger(selection.__name__).addHandler(FallbackDetector())
    try:
        with compile_slots:
            result = JOBS[name]()
        if callable(result):
            connection.send(None)
            connection.recv()
            result = result()
        connection.send((True, result))
    except Exception as error:
        traceback.print_exc()
        connection.send((False, f"FAILED: {error!r:.300}"))
    time.sleep(TOTAL_TIMEOUT)  # an exit would disturb the next timing; the parent ends it


def receive_before(deadline, process, connection):
    with contextlib.suppress(EOFError, ConnectionError):
        if connection.poll(max(deadline - time.monotonic(), 0)):
            return connection.recv()
    process.kill()
    return False, "FAILED: timed out or crashed"


def main(pattern=""):
    start = time.monotonic()
    context = multiprocessing.get_context("spawn")
    compile_slots = context.Semaphore(count_workers())
    workers = {}
    for name in filter(re.compile(pattern).search, JOBS):
        connection, remote = context.Pipe()
        process = context.Process(target=serve_job, args=(name, remote, compile_slots), daemon=True)
        process.start()
        remote.close()
        workers[name] = process, connection
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}", flush=True)
    if not has_accelerator():
        print("No accelerator: the timed systems are smaller than their rows say.")

    results = {name: receive_before(start + COMPILE_TIMEOUT, *workers[name]) for name in workers}
    print(f"Compiled in {time.monotonic() - start:.0f} s")
    print_header("Job", "Result")
    for name, (process, connection) in workers.items():
        if results[name] is None:
            with contextlib.suppress(ConnectionError):
                connection.send(None)
            deadline = min(time.monotonic() + TIMING_TIMEOUT, start + TOTAL_TIMEOUT)
            results[name] = receive_before(deadline, process, connection)
        print_row(name, results[name][1])
    return all(has_passed for has_passed, _ in results.values())


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
