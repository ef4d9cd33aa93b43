"""Prints the tables of docs/ as Markdown. It needs Linux, the `test` extra and an idle machine."""

import argparse
import sys
import tempfile
from pathlib import Path

import breadth
import methods
import packlab_names
import structure
import sweeps
from harness import Setup, run_job, run_on_cores


def make_script_table(name, core_count):
    def print_table(setup):
        for python in setup.pythons.values():
            print(run_on_cores(core_count, python, name), flush=True)

    return print_table


TABLES = {
    "peers": sweeps.print_peer_table,
    "large": sweeps.print_large_job_table,
    "mixtures": structure.print_sweep_table,
    "compression": structure.print_compression_table,
    "observables": structure.print_observable_table,
    "systems": breadth.print_system_table,
    "interfaces": breadth.print_interface_table,
    "growth": breadth.print_scaling_table,
    "answers": methods.print_answer_table,
    "relaxation": methods.print_relaxation_table,
    "packlab": packlab_names.print_timing_table,
    "agreement": packlab_names.print_agreement_table,
    "pebbles": make_script_table("pebble_games.py", 1),
    "loops": make_script_table("own_loops.py", 2),
    "files": make_script_table("files.py", 2),
    "checkpoints": make_script_table("checkpoints.py", 2),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--table", action="append", choices=TABLES, help="all, by default")
parser.add_argument("--python", action="append", help="repeat it for each JAX version")
parser.add_argument("--hoomd", required=True, help="a Python that has hoomd and freud")
parser.add_argument("--packlab", required=True, help="a Python that has PackLab")
parser.add_argument("--systems", type=Path, help="a directory that keeps the starts between runs")
options = parser.parse_args()
pythons = {
    run_job(1, python, "get_version")["version"]: python
    for python in options.python or [sys.executable]
}
with tempfile.TemporaryDirectory() as scratch_directory:
    setup = Setup(
        pythons, options.hoomd, options.packlab, options.systems or Path(scratch_directory)
    )
    for name in options.table or TABLES:
        TABLES[name](setup)
