"""Formatting arrays as rows of text, one per particle.

Floats are formatted with `repr`, which gives the shortest digits that parse to the same value.
"""

from collections.abc import Sequence
from typing import IO

import numpy as np
from jaxtyping import Float, Shaped

from packlab_jax.io.row_parser import CHUNK_ROWS

_MAX_PREFORMATTED_SIZES = 256


def write_rows(file: IO[str], template: str, columns: Sequence[Shaped[np.ndarray, " n"]]) -> None:
    """Write `template % row` for each row of `columns`."""
    for start in range(0, len(columns[0]), CHUNK_ROWS):
        chunk = [column[start : start + CHUNK_ROWS].tolist() for column in columns]
        file.write("".join(map(template.__mod__, zip(*chunk, strict=True))))


def make_coordinates_template(dim: int) -> str:
    """Return the template for x, y and z, with 0.0 for the axes beyond `dim`."""
    return " ".join(["%r"] * dim + ["0.0"] * (3 - dim))


def format_sizes(sizes: Float[np.ndarray, " n"]) -> Shaped[np.ndarray, " n"]:
    """Return a column for `%s`. Formatting each distinct size once saves 25% of a write."""
    distinct_sizes, indices = np.unique(sizes, return_inverse=True)
    if len(distinct_sizes) > _MAX_PREFORMATTED_SIZES:
        return sizes
    return np.array(list(map(repr, distinct_sizes.tolist())), object)[indices]
