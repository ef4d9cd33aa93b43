"""Read every packing under a directory, and sample those that are valid.

python experiments/validation/public_files.py DIRECTORY
"""

import sys
from pathlib import Path

import packlab_jax as pj

SUFFIXES = {".gsd", ".xyz", ".lammpstrj", ".dump", ".npz", ".sph", ".dsk", ".xyzd"}

for path in sorted(path for path in Path(sys.argv[1]).rglob("*") if path.suffix in SUFFIXES):
    try:
        start = pj.read(path, frame=0)
        run = pj.sample(start, 100, chains=2, burn_in=0, observables={})
    except ValueError as error:
        print(f"{path.name}: refused. {error}")
    else:
        print(f"{path.name}: {run.acceptance_rate:.0%} accepted, {run.final.overlaps()}")
