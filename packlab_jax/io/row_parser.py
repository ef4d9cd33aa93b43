"""Parsing rows of text, one per particle, into NumPy records."""

import contextlib
import csv
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

CHUNK_ROWS = 8192  # rows parsed at a time, so that the whole text is never in memory
TRUNCATION_SAMPLE_ROWS = 16  # rows that `check_last_row` compares
_MIN_RELIABLE_DECIMALS = 6
_WHITESPACE_CELL = re.compile(r'"[^"]*"|\S+')

Records = np.ndarray  # a structured array with one entry per particle and one field per column


class Column(NamedTuple):
    """A column to parse: its position in a row, and float, int or object (for text)."""

    position: int
    dtype: type


class Chunk(NamedTuple):
    """Consecutive `lines` of a file, and the `rows` among them, which hold particles."""

    rows: list[str]
    lines: list[str]
    first_line_number: int


class RowParser:
    """Parses the named `columns` from rows of `width` cells.

    Args:
        width: The number of cells in each row.
        columns: The columns to parse, by field name. All others are skipped.
        delimiter: The character between cells, or None for any whitespace.
        comment_mark: The character that starts a comment at the end of a row.
        decimal_mark: "." or ",".
        extra_cells_hint: Text appended to the error for a row with more than `width` cells.
    """

    def __init__(
        self,
        width: int,
        columns: dict[str, Column],
        *,
        delimiter: str | None = None,
        comment_mark: str | None = None,
        decimal_mark: str = ".",
        extra_cells_hint: str = "",
    ) -> None:
        # Skipped columns get a one-character field, so that NumPy still checks the row's width.
        fields: list[tuple[str, Any]] = [(f" {position}", "U1") for position in range(width)]
        for name, column in columns.items():
            fields[column.position] = (name, column.dtype)
        self._row_dtype = np.dtype(fields)
        self._record_dtype = make_record_dtype(columns)
        self._float_names = [name for name, column in columns.items() if column.dtype is float]
        self._width = width
        self._columns = columns
        self._delimiter = delimiter
        self._comment_mark = comment_mark
        self._decimal_mark = decimal_mark
        self._extra_cells_hint = extra_cells_hint

    def parse_chunk(self, chunk: Chunk) -> Records:
        """Return the records of `chunk.rows`, or raise for the first invalid row."""
        records = self._try_parse(chunk.rows)
        if records is not None:
            return records
        invalid_rows = (row for row in chunk.rows if self._try_parse([row]) is None)
        row = next(invalid_rows, chunk.rows[-1])
        line_number = chunk.first_line_number + chunk.lines.index(row)
        raise make_line_error(line_number, self._describe_error(row))

    def _try_parse(self, rows: list[str]) -> Records | None:
        """Return the records, or None if any row is invalid."""
        positions = [self._columns[name].position for name in self._float_names]
        if self._decimal_mark == ",":
            return self._try_load(rows, dict.fromkeys(positions, _parse_comma_float))
        # NumPy's own conversion is faster, but rejects D exponents and typographic minus signs.
        records = self._try_load(rows, converters=None)
        if records is None:
            records = self._try_load(rows, dict.fromkeys(positions, parse_float))
        return records

    def _try_load(self, rows: list[str], converters: Any) -> Records | None:
        try:
            records = np.loadtxt(
                rows,
                dtype=self._row_dtype,
                comments=self._comment_mark,
                delimiter=self._delimiter,
                converters=converters,
                quotechar='"',
                ndmin=1,
            )
        except ValueError:
            return None
        if len(records) != len(rows):  # an unclosed quotation mark joins rows
            return None
        if not all(np.isfinite(records[name]).all() for name in self._float_names):
            return None
        return records[list(self._columns)].astype(self._record_dtype)

    def _describe_error(self, row: str) -> str:
        cells = split_cells(row, self._delimiter, self._comment_mark)
        if len(cells) != self._width:
            hint = self._extra_cells_hint if len(cells) > self._width else ""
            return (
                f"expected {self._width} columns, but found {len(cells)} in"
                f" {row.strip()!r:.80}{hint}"
            )
        for name, column in sorted(self._columns.items(), key=lambda item: item[1].position):
            cell = cells[column.position]
            if column.dtype is not object and not self._is_valid_number(cell, column.dtype):
                expected = "a whole number" if column.dtype is int else "a finite number"
                if column.dtype is float and re.search(r"\d[.,]\d", cell):
                    expected += f" with the decimal mark {self._decimal_mark!r} and no separators"
                return f"{name} is {cell!r:.40}, which is not {expected}"
        return "a quotation mark is not closed"

    def _is_valid_number(self, cell: str, dtype: type) -> bool:
        columns = {"cell": Column(0, dtype)}
        parser = RowParser(1, columns, delimiter="|", decimal_mark=self._decimal_mark)
        return bool(cell) and parser._try_parse([cell]) is not None


def make_record_dtype(columns: dict[str, Column]) -> np.dtype:
    return np.dtype([(name, column.dtype) for name, column in columns.items()])


def make_line_error(line_number: int, cause: str) -> ValueError:
    return ValueError(f"line {line_number}: {cause}")


@contextlib.contextmanager
def locate_errors(line_number: int) -> Iterator[None]:
    """Prefix the message of a `ValueError` in the block with `line_number`."""
    try:
        yield
    except ValueError as error:
        raise make_line_error(line_number, str(error)) from None


def parse_float(text: str) -> float:
    """Parse a float that may have a Fortran exponent, as in 1.0D+00, or a typographic minus."""
    return float(text.replace("D", "e").replace("d", "e").replace("−", "-"))


def parse_numbers(text: str, description: str, *counts: int) -> Float[np.ndarray, " k"]:
    """Parse finite numbers separated by whitespace, as many as one of `counts`."""
    with contextlib.suppress(ValueError):
        values = np.array(list(map(parse_float, text.split())))
        if len(values) in counts and np.isfinite(values).all():
            return values
    raise ValueError(f"expected {description}, but found {text!r:.80}")


def _parse_comma_float(text: str) -> float:
    if "." in text:  # alongside decimal commas, a point may separate thousands
        raise ValueError(text)
    return parse_float(text.replace(",", "."))


def split_cells(row: str, delimiter: str | None, comment_mark: str | None = None) -> list[str]:
    """Return the cells of `row`, without quotation marks or padding."""
    if comment_mark:
        row = row.partition(comment_mark)[0]
    if delimiter is None:
        return [cell.strip('"') for cell in _WHITESPACE_CELL.findall(row)]
    try:
        cells = next(csv.reader([row.rstrip("\n")], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"{row!r:.40} is not a row of a table: {error}") from None
    return [cell.strip() for cell in cells]


def check_last_row(rows: list[str], line_number: int, delimiter: str | None = None) -> None:
    """Raise if the file ends, without a newline, in a number with too few decimals.

    The numbers above it in the same column set the expected count of decimals.
    """
    if rows[-1].endswith("\n") or len(rows) < 2:
        return
    last_cells = [row.split(delimiter)[-1].strip() for row in rows[-TRUNCATION_SAMPLE_ROWS:]]
    *decimal_counts, last_count = (len(cell.partition(".")[2]) for cell in last_cells)
    min_count = min(decimal_counts)
    tolerance = 0 if min_count == max(decimal_counts) else 3  # shortest-form output varies
    if min_count >= _MIN_RELIABLE_DECIMALS and last_count < min_count - tolerance:
        raise make_line_error(
            line_number, "the last number looks truncated; if it is complete, add a newline"
        )
