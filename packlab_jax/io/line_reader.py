"""Sequential reading of text formats whose frames are a header and then one row per particle."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from jaxtyping import Float

from packlab_jax.io import row_parser, text_streams
from packlab_jax.io.row_parser import Chunk, Records, RowParser
from packlab_jax.io.size_limits import check_claimed_count

_MIN_ROW_BYTES = 4
_MAX_COUNT_DIGITS = 19


class LineReader:
    """Reads a file line by line, skipping blank lines and `#` comments. Errors name the line.

    For each frame, read the header lines and call `set_row_count`, and then call either
    `read_records` or `skip_rows`.
    """

    def __init__(self, file: IO[str], max_bytes: int) -> None:
        self._file = file
        self._max_bytes = max_bytes
        self._line_number = 0  # of the last line taken from the file, including the lookahead
        self._lookahead: list[str] = []  # at most one line, which the next read returns again
        self._row_count = 0

    def read_line(self) -> str:
        """Return the next line with content, stripped, or "" at the end of the file."""
        return self._read_content_line().strip()

    def require_line(self, description: str, allow_blank: bool = False) -> str:
        """Return the next line, which `description` names in the error if the file has ended."""
        line = self._read_raw_line() if allow_blank else self.read_line()
        if not line:
            raise self._make_truncation_error(description)
        return line

    def parse_numbers(self, text: str, description: str, *counts: int) -> Float[np.ndarray, " k"]:
        """Call `row_parser.parse_numbers` on text from the current line."""
        try:  # `locate_errors` would slow files with many small frames
            return row_parser.parse_numbers(text, description, *counts)
        except ValueError as error:
            raise self.make_error(str(error)) from None

    def set_row_count(self, text: str) -> None:
        """Parse `text` as the number of particles in the current frame."""
        if not text.isdecimal() or len(text) > _MAX_COUNT_DIGITS:
            raise self.make_error(f"expected the number of particles, but found {text!r:.80}")
        self._row_count = int(text)
        with self.locate_errors():
            check_claimed_count(self._row_count, _MIN_ROW_BYTES, self._max_bytes)

    def peek_cells(self, comment_mark: str | None = None) -> list[str]:
        """Return the cells of the frame's first row, without consuming the row."""
        self._check_has_rows()
        row = self._peek_content_line()
        if not row:
            raise self._make_truncation_error("the particles")
        return row_parser.split_cells(row, None, comment_mark)

    def read_records(self, parser: RowParser) -> Records:
        """Parse the rows of the current frame."""
        self._check_has_rows()
        return np.concatenate([parser.parse_chunk(chunk) for chunk in self._iter_chunks()])

    def skip_rows(self) -> None:
        """Consume the rows of the current frame without parsing them."""
        for _ in self._iter_chunks():
            pass

    def make_error(self, cause: str) -> ValueError:
        return row_parser.make_line_error(self._line_number, cause)

    def locate_errors(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which a `ValueError` gains the number of the current line."""
        return row_parser.locate_errors(self._line_number)

    def _make_truncation_error(self, description: str) -> ValueError:
        return self.make_error(f"the file ends here, before {description}, so it is truncated")

    def _check_has_rows(self) -> None:
        if not self._row_count:
            raise self.make_error("there are no particles in this frame; choose others with frame=")

    def _read_raw_line(self) -> str:
        if self._lookahead:
            return self._lookahead.pop()
        line = next(self._file, "")
        if line:
            self._line_number += 1
        return line

    def _read_content_line(self) -> str:
        return next(filter(_has_content, iter(self._read_raw_line, "")), "")

    def _peek_content_line(self) -> str:
        line = self._read_content_line()
        if line:
            self._lookahead.append(line)
        return line

    def _iter_chunks(self) -> Iterator[Chunk]:
        """Yield the rows of the current frame. Raise if there are fewer or more than it claims."""
        source = itertools.chain(self._lookahead, self._file)
        self._line_number -= len(self._lookahead)
        self._lookahead = []
        remaining_count = self._row_count
        last_rows: list[str] = []
        while remaining_count:
            lines = list(itertools.islice(source, min(remaining_count, row_parser.CHUNK_ROWS)))
            if not lines:
                raise self.make_error(
                    f"the file ends after {self._row_count - remaining_count:,} of"
                    f" {self._row_count:,} particles, so it is truncated"
                )
            rows = lines
            if any(map(str.isspace, lines)) or "#" in "".join(lines):  # faster than the filter
                rows = list(filter(_has_content, lines))
            first_line_number = self._line_number + 1
            self._line_number += len(lines)
            remaining_count -= len(rows)
            if rows:
                sample_size = row_parser.TRUNCATION_SAMPLE_ROWS
                last_rows = (last_rows + rows[-sample_size:])[-sample_size:]
                row_parser.check_last_row(last_rows, self._line_number)
                yield Chunk(rows, lines, first_line_number)
        if last_rows:
            self._check_no_extra_row(last_rows[-1])

    def _check_no_extra_row(self, last_row: str) -> None:
        """Raise if the next line has the width of a row, and is not the header of a frame."""
        next_line = self._peek_content_line()
        width = _count_words(next_line)
        if width > 2 and width == _count_words(last_row) and "ITEM:" not in next_line:
            raise self.make_error(
                f"there are more rows than the {self._row_count:,} that the header claims"
            )


@contextlib.contextmanager
def open_line_reader(path: Path) -> Iterator[LineReader]:
    with text_streams.open_text_file(path) as file:
        yield LineReader(file, text_streams.compute_max_text_bytes(path))


def _has_content(line: str) -> bool:
    return line.lstrip()[:1] not in ("", "#")


def _count_words(line: str) -> int:
    return len(line.partition("#")[0].split())
