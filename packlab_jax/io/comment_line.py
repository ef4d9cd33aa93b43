"""The `key=value` line of extended XYZ, which our tables and LAMMPS data files also carry."""

import re

import numpy as np

from packlab_jax.core.boundary import Boundary
from packlab_jax.io.configuration import Configuration
from packlab_jax.io.frame import FileBox
from packlab_jax.io.row_parser import parse_numbers

DIMENSION_KEY = "packlab_jax_dimension"
UNIT_KEY = "length_unit"

_QUOTED = r'"(?:\\.|[^"\\])*"'
_VALUE = rf"""{_QUOTED}|'[^']*'|\{{[^}}=]*\}}|\[[^="]*\]|\S+"""
# Tokens that are not pairs match too, so that no key is found inside a string or a longer key.
_TOKEN = re.compile(rf"""({_QUOTED}|[^\s="]+)\s*=\s*({_VALUE})|{_QUOTED}|\S+""")
_PUNCTUATION_TO_SPACES = str.maketrans(dict.fromkeys("\"'{}[],", " "))
_BOOLEANS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}


def parse_metadata(line: str) -> dict[str, str]:
    """Return the pairs in `line`: keys in lower case, values without quotes, brackets or commas."""
    return {
        key.strip('"').lower(): value.translate(_PUNCTUATION_TO_SPACES).strip()
        for key, value in _TOKEN.findall(line)
        if key
    }


def parse_box(metadata: dict[str, str]) -> FileBox:
    """Return the box from the keys Lattice, Origin or cell_origin, pbc and open_box."""
    edges = None
    if "lattice" in metadata:
        description = "a Lattice of nine numbers, or three box lengths"
        values = parse_numbers(metadata["lattice"], description, 9, 3)
        edges = np.diag(values) if len(values) == 3 else values.reshape(3, 3)
    origin = metadata.get("origin", metadata.get("cell_origin"))
    corner = None if origin is None else parse_numbers(origin, "an Origin of three numbers", 3)
    return FileBox(edges, corner, parse_boundary(metadata))


def parse_boundary(metadata: dict[str, str]) -> Boundary:
    """Return the boundary of three axes from the keys pbc and open_box. Default: periodic."""
    flags = metadata.get("pbc", "T").lower().split()
    if len(flags) == 1:
        flags *= 3
    if len(flags) != 3 or not set(flags) <= set(_BOOLEANS):
        raise ValueError(f"pbc is {metadata['pbc']!r:.40}, and not three flags such as 'T T F'")
    is_open = _BOOLEANS.get(metadata.get("open_box", "F").lower(), False)
    return Boundary(tuple(_BOOLEANS[flag] for flag in flags), is_open)


def format_box(configuration: Configuration) -> str:
    """Return the pairs for the box, its boundary and the unit. Absent axes have length 0."""
    lengths = np.pad(configuration.lengths, (0, 3 - configuration.boundary.dim))
    lattice = " ".join(map(repr, np.diag(lengths).ravel().tolist()))
    text = f'Lattice="{lattice}" {format_boundary(configuration.boundary)}'
    return f"{text} {UNIT_KEY}={configuration.unit}" if configuration.unit else text


def format_boundary(boundary: Boundary) -> str:
    flags = ["T" if is_periodic else "F" for is_periodic in boundary.periodic]
    flags += ["F"] * (3 - boundary.dim)
    text = f'pbc="{" ".join(flags)}"'
    return f"{text} open_box=T" if boundary.is_open else text
