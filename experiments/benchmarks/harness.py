"""What the tables share: processes pinned to cores, stored systems, and Markdown."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

BENCHMARK_DIRECTORY = Path(__file__).parent
ROUND_COUNT = 3


class Setup(NamedTuple):
    """The Python of each environment, and a directory for stored systems."""

    pythons: dict[str, str]  # by JAX version
    hoomd: str
    packlab: str
    directory: Path

    @property
    def python(self):
        return next(iter(self.pythons.values()))

    def get_system_path(self, job_name, script="jobs.py", **settings):
        """The file that the job `job_name` writes. It is run only if the file is missing."""
        path = self.directory / f"{job_name}-{'-'.join(map(str, settings.values()))}.npz"
        if not path.exists():
            run_job(2, self.python, job_name, script, path=str(path), **settings)
        return str(path)


def run_on_cores(core_count, python, script, *arguments):
    """The output of `script`, run with its affinity set to `core_count` cores."""
    core_ids = sorted(os.sched_getaffinity(0))[:core_count]
    return subprocess.check_output(
        [python, BENCHMARK_DIRECTORY / script, *arguments],
        preexec_fn=lambda: os.sched_setaffinity(0, core_ids),
        text=True,
    )


def run_job(core_count, python, name, script="jobs.py", /, **settings):
    """Call the function `name` of `script` in a new process, and return its JSON result."""
    return json.loads(
        run_on_cores(core_count, python, script, name, json.dumps(settings)).splitlines()[-1]
    )


def run_peer_job(core_count, python, name, **settings):
    """`run_job` for a function of `peers.py`."""
    return run_job(core_count, python, name, "peers.py", **settings)


def run_fastest(jobs):
    """The result with the highest rate for each of `jobs`.

    The jobs are interleaved, because a shared machine's speed drifts.
    """
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {"JAX_COMPILATION_CACHE_DIR": cache_directory}
        with mock.patch.dict(os.environ, environment):
            rounds = [{name: call() for name, call in jobs.items()} for _ in range(ROUND_COUNT)]
    return {
        name: max((results[name] for results in rounds), key=lambda result: result["rate"])
        for name in jobs
    }


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def format_figure(value):
    """Two significant digits, or a whole number from 10 on."""
    return f"{value:#.2g}" if value < 9.95 else f"{value:,.0f}"
