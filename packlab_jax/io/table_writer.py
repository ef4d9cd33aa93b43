"""Writing plain tables with one row per particle: delimited text, and NumPy's .npy."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np
from jaxtyping import Float

from packlab_jax.io import columns, comment_line, row_writer
from packlab_jax.io.configuration import Configuration, get_single_configuration
from packlab_jax.states.validation import assign_species_by_radius


def write_delimited(file: IO[str], configurations: Iterable[Configuration], delimiter: str) -> None:
    """Write coordinates and radii, species unless the radii imply them, and a stack's frames."""
    remaining = iter(configurations)
    leading = list(itertools.islice(remaining, 2))
    first = leading[0]
    is_stack = len(leading) > 1
    has_species = is_stack or not np.array_equal(
        first.species, assign_species_by_radius(first.radii)
    )
    extra_titles = ["species"] if has_species else []
    if is_stack:
        extra_titles.append("frame")
    file.write(_format_header(first, extra_titles, delimiter))
    for frame_index, configuration in enumerate(itertools.chain(leading, remaining)):
        if not np.array_equal(configuration.lengths, first.lengths):
            raise ValueError("A table cannot hold a box that changes between frames; write a .gsd.")
        cell_templates = ["%r"] * configuration.boundary.dim + ["%s"]
        values = [*configuration.positions.T, row_writer.format_sizes(configuration.radii)]
        if has_species:
            cell_templates.append("%d")
            values.append(configuration.species)
        if is_stack:
            cell_templates.append(str(frame_index))
        row_writer.write_rows(file, delimiter.join(cell_templates) + "\n", values)


def _format_header(configuration: Configuration, extra_titles: list[str], delimiter: str) -> str:
    """Return the box and titles as comments or, since spreadsheets skip none, as one plain row."""
    dim = configuration.boundary.dim
    titles = [*columns.AXES[:dim], "radius"]
    if delimiter == " ":
        metadata = f"{comment_line.format_box(configuration)} {comment_line.DIMENSION_KEY}={dim}"
        return f"# {metadata}\n# {' '.join(titles + extra_titles)}\n"
    if configuration.unit:
        titles = [f"{title} ({configuration.unit})" for title in titles]
    return delimiter.join(titles + extra_titles) + "\n"


def write_pos(file: IO[str], configurations: Iterable[Configuration]) -> None:
    """Write `x y z radius` without a header, which Fortran codes would not skip."""
    configuration = get_single_configuration(configurations, "a .pos file")
    template = f"{row_writer.make_coordinates_template(configuration.boundary.dim)} %s\n"
    values = [*configuration.positions.T, row_writer.format_sizes(configuration.radii)]
    row_writer.write_rows(file, template, values)


def write_npy(path: Path, configurations: Iterable[Configuration]) -> None:
    """Write `x y z radius` as an array of shape (N, 4) or (frames, N, 4)."""
    tables = list(map(_make_array, configurations))
    with path.open("wb") as file:
        np.save(file, tables[0] if len(tables) == 1 else np.stack(tables))


def _make_array(configuration: Configuration) -> Float[np.ndarray, "n 4"]:
    particle_count, dim = configuration.positions.shape
    absent_coordinates = np.zeros((particle_count, 3 - dim))
    return np.column_stack([configuration.positions, absent_coordinates, configuration.radii])
