"""One run on every device of several hosts. docs/devices.md has the commands that launch it.

Under Slurm or Open MPI, and on TPUs, it needs no arguments.
"""

import argparse

import jax
from jax.experimental import multihost_utils

import packlab_jax as pj

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--coordinator", help="host:port of process 0")
parser.add_argument("--processes", type=int)
parser.add_argument("--process", type=int, help="the number of this one, from 0")
options = parser.parse_args()
jax.distributed.initialize(options.coordinator, options.processes, options.process)
multihost_utils.sync_global_devices("start")

start = pj.pack(256, packing_fraction=0.45, chains=16 * jax.device_count())
run = pj.sample(start, sweeps=5_000)
if jax.process_index() == 0:
    print(run)
