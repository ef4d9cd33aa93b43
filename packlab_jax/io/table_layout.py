"""Detection of a plain table's header, delimiter and decimal mark from its first lines."""

import itertools
import re
from typing import NamedTuple

from packlab_jax.io import columns, default_columns, table_lines
from packlab_jax.io.columns import COLUMNS_HINT, LENGTH_NAMES, ColumnNames
from packlab_jax.io.row_parser import make_line_error, split_cells
from packlab_jax.io.table_lines import count_nonempty, count_numbers, is_row, split_line

_MAX_PREAMBLE_LINES = 500
_MAX_DESCRIPTION_LENGTH = 200  # characters of a preamble line that are searched for column names
_SAMPLE_ROWS = 64
_NUMBER_WITH_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}(?:,\d{3})+")


class TableLayout(NamedTuple):
    """How to parse a table.

    Attributes:
        first_row_index: The index of the first line that holds a particle.
        width: The number of cells in a row.
        delimiter: The character between cells, or None for any whitespace.
        names: The column names, or None if neither a header nor the caller gives them.
        units: The unit of each named column, as the header spells it.
        sample: The cells of the first rows.
    """

    first_row_index: int
    width: int
    delimiter: str | None
    names: ColumnNames | None
    units: dict[str, str | None]
    sample: list[list[str]]


def detect_layout(lines: list[str], names: ColumnNames | None) -> TableLayout:
    """Detect the layout from a table's first `lines`. The caller's `names` replace a header's."""
    header_index, first_row_index = _find_header_and_first_row(lines)
    header = "" if header_index is None else lines[header_index]
    candidates = table_lines.list_header_candidates(header)
    delimiter = _detect_delimiter(lines[first_row_index], set(map(len, candidates)))
    sample_lines = lines[first_row_index : first_row_index + _SAMPLE_ROWS]
    sample = [split_line(line, delimiter) for line in sample_lines if is_row(line)]
    width = len(sample[0])

    titles = _match_header(candidates, sample)
    if titles is None and candidates and table_lines.is_certain_header(header):
        titles = candidates[0]
        if names is None:
            width = len(titles)  # the parser then reports the row that has another width
    if titles is None:
        _check_preamble(lines[:first_row_index], width, delimiter, has_names=names is not None)
        if _has_column_numbers(sample, first_row_index + 1, delimiter):
            first_row_index += 1
            sample = [["", *row[1:]] for row in sample[1:]]  # without pandas' index
        return TableLayout(first_row_index, width, delimiter, names, {}, sample)

    # Start at a malformed row below the header, if there is one, so that the parser reports it.
    assert header_index is not None
    skipped_indices = range(header_index + 1, first_row_index)
    malformed_indices = (index for index in skipped_indices if _can_be_particle(lines[index]))
    first_row_index = next(malformed_indices, first_row_index)
    names = names or columns.parse_titles(titles)
    title_units = [columns.parse_title(title).unit for title in titles]
    units = dict(zip(names, title_units, strict=False))
    return TableLayout(first_row_index, width, delimiter, names, units, sample)


def infer_default_names(layout: TableLayout) -> ColumnNames:
    """Name the columns of a table without a header, skipping empty ones on either side."""
    cells_by_column = list(itertools.zip_longest(*layout.sample, fillvalue=""))[: layout.width]
    nonempty_indices = [index for index, cells in enumerate(cells_by_column) if any(cells)]
    start = min(nonempty_indices, default=0)
    stop = max(nonempty_indices, default=0) + 1
    for index in range(start, stop):
        if not count_numbers(cells_by_column[index]):
            raise ValueError(
                f"there is no header, and column {index + 1} has no numbers; {COLUMNS_HINT}"
            )
    return ("_",) * start + default_columns.get_default_names(stop - start)


def detect_decimal_mark(layout: TableLayout, numeric_indices: list[int]) -> str:
    """Return "." or ",", by majority of the sample's cells in the columns `numeric_indices`."""
    cells = [row[index] for row in layout.sample for index in numeric_indices if index < len(row)]
    comma_cells = [cell for cell in cells if "," in cell]
    point_cells = [cell for cell in cells if "." in cell]
    if len(point_cells) >= len(comma_cells):
        return "," if layout.delimiter == ";" and not point_cells else "."
    if layout.delimiter != ";" and all(map(_NUMBER_WITH_THOUSANDS.fullmatch, comma_cells)):
        raise ValueError(
            f"the comma in {comma_cells[0]!r} may mark decimals or thousands; save the table with"
            " decimal points and no separators"
        )
    return ","


def _find_header_and_first_row(lines: list[str]) -> tuple[int | None, int]:
    """Return the index of the header line, if there is one, and of the first row of numbers."""
    header_index = None
    first_row_index = None
    for index, line in enumerate(lines[:_MAX_PREAMBLE_LINES]):
        has_header = header_index is not None
        if table_lines.list_header_candidates(line):
            header_index = index
            first_row_index = None
        elif is_row(line) and table_lines.is_mostly_numeric(line, has_header):
            if first_row_index is None:
                first_row_index = index
            if has_header or table_lines.is_numeric_row(line):  # otherwise a header may follow
                break
    if first_row_index is None:
        raise ValueError(
            "the file has no rows of numbers; if it is not a table, pass format= (--format)"
        )
    return header_index, first_row_index


def _can_be_particle(line: str) -> bool:
    is_particle_count = line.strip().isdecimal()
    return is_row(line) and not is_particle_count


def _detect_delimiter(row: str, header_widths: set[int]) -> str | None:
    """Prefer the delimiter that matches a header's width, then more numbers, then fewer cells."""

    def compute_score(delimiter: str | None) -> tuple[bool, int, int]:
        cells = split_line(row, delimiter)
        number_count = count_numbers(cells)
        matches_header = number_count >= 2 and len(cells) in header_widths
        return matches_header, number_count, -len(cells)

    return max(table_lines.DELIMITERS, key=compute_score)


def _match_header(candidates: list[list[str]], sample: list[list[str]]) -> list[str] | None:
    """Return one title per column, from the candidate that fits the rows, or None if none fits."""
    first_row = sample[0]
    width = len(first_row)
    for titles in sorted(candidates, key=lambda titles: len(titles) != width):
        # Trailing delimiters add empty cells to the header or to the rows.
        if not any(titles[width:]) and not any(first_row[len(titles) :]):
            return (titles + [""] * width)[:width]
        if len(titles) == width - 1 and _has_index_column(sample):
            return ["", *titles]  # pandas and R give the index column no title
    return None


def _has_index_column(sample: list[list[str]]) -> bool:
    """Whether the first column holds strictly increasing whole numbers."""
    if not all(row[0].isdecimal() for row in sample):
        return False
    indices = [int(row[0]) for row in sample]
    return indices == sorted(set(indices))


def _has_column_numbers(sample: list[list[str]], line_number: int, delimiter: str | None) -> bool:
    """Whether the first row is ",0,1,2,...", pandas' header for unnamed columns and an index.

    Without the index, "0,1,2,..." could also be a particle, so that raises.
    """
    first_row, *other_rows = sample
    column_numbers = [str(index) for index in range(len(first_row))]
    has_decimals = any("." in cell for row in other_rows for cell in row)
    if first_row == column_numbers and delimiter == "," and has_decimals:
        raise make_line_error(
            line_number,
            f"{','.join(first_row)!r} may be a particle or pandas' column numbers; put a header"
            " such as x,y,z,radius above a particle, or instead of the numbers",
        )
    return first_row == ["", *column_numbers[:-1]] and any(row[0] for row in other_rows)


def _check_preamble(lines: list[str], width: int, delimiter: str | None, has_names: bool) -> None:
    """Raise for a line above the first row that may be a malformed row or an unknown header."""
    for line_number, line in enumerate(lines, 1):
        cells = split_cells(table_lines.strip_comment_prefix(line), delimiter)
        has_row_width = len(cells) == width and count_nonempty(cells) > 1
        resembles_row = has_row_width and is_row(line)
        if resembles_row and count_numbers(cells):
            raise make_line_error(
                line_number,
                f"{line.strip()!r:.80} is not a row of numbers; correct it, or start it with # if"
                " it is a title",
            )
        if has_names:
            continue
        is_unknown_header = resembles_row and line_number == len(lines)
        if is_unknown_header or _is_other_order_described(line, width, has_row_width):
            raise make_line_error(
                line_number,
                f"{line.strip()!r:.80} may describe the columns, but does not name each of them in"
                f" a known way; {COLUMNS_HINT}",
            )


def _is_other_order_described(line: str, width: int, has_row_width: bool) -> bool:
    """Whether the lengths that `line` mentions suggest columns other than x y z radius."""
    words = columns.parse_titles(re.findall(r"[^\W_]+", line[:_MAX_DESCRIPTION_LENGTH]))
    mentioned = tuple(dict.fromkeys(word for word in words if word in LENGTH_NAMES))
    if "diameter" in mentioned and width > 3:
        return True
    is_default_order = mentioned == default_columns.DEFAULT_NAMES[: len(mentioned)]
    return not is_default_order and (has_row_width or "x" in mentioned)
