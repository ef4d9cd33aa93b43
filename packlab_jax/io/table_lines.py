"""Classification of single lines of a plain table, before its delimiter is known."""

import re
from collections.abc import Sequence

from packlab_jax.io.columns import LENGTH_NAMES, parse_titles
from packlab_jax.io.row_parser import split_cells

DELIMITERS = (";", "\t", ",", "|", None)  # in order of preference; None is any whitespace

_NUMBER = re.compile(r"[-+−]?(?:(?:\d+(?:[.,]\d+)*\.?|[.,]\d+)(?:[ed][-+]?\d+)?|nan|inf)", re.I)
_BLANK_OR_RULE = r"""[-\s,;|="+`]*$"""
_COMMENT = r"""[\s"]*(?:#(?!N/A|[A-Z/0]+[!?])|%|!|//)"""  # a spreadsheet's #N/A or #REF! is a value
_NOT_A_ROW = re.compile(f"{_BLANK_OR_RULE}|{_COMMENT}")
_LABEL = r"[^:,;]*:(?=\s)"  # as in "columns: x y z"
_COMMENT_PREFIX = re.compile(rf"^\s*(?:[#%!]+|//)(?:{_LABEL})?|^{_LABEL}")
_SPACE_BEFORE_UNIT = re.compile(r"\s+(?=[(\[])")


def is_row(line: str) -> bool:
    """Whether `line` is not blank, a row of empty cells, a horizontal rule or a comment."""
    return not _NOT_A_ROW.match(line)


def is_numeric_row(line: str) -> bool:
    """Whether `line` consists of three or more numbers."""
    return any(
        3 <= count_numbers(cells) == count_nonempty(cells) for cells in _list_splittings(line)
    )


def is_mostly_numeric(line: str, has_header: bool) -> bool:
    """Whether `line` has two or more numbers that, without a header, are most of its cells."""
    for cells in _list_splittings(line):
        number_count = count_numbers(cells)
        if number_count >= 2 and (has_header or 2 * number_count > count_nonempty(cells)):
            return True
    return False


def is_certain_header(line: str) -> bool:
    """Whether a line that parses as a header cannot be prose that mentions x and y."""
    names = parse_titles(list_header_candidates(line)[0])
    is_delimited = len(split_cells(line, None)) < len(names)
    return is_row(line) and (is_delimited or set(names) <= {*LENGTH_NAMES, "id", "type"})


def list_header_candidates(line: str) -> list[list[str]]:
    """Return each splitting of `line` into titles that include x and another length."""
    if "x" not in line.lower() and "Points:" not in line:
        return []
    candidates = []
    # A leading # is either a comment mark, or the title of an index column, for which _ stands.
    for text in dict.fromkeys([strip_comment_prefix(line), line.replace("#", "_", 1)]):
        for titles in _list_splittings(_SPACE_BEFORE_UNIT.sub("", text).replace("#", "_")):
            names = set(parse_titles(titles))
            if "x" in names and len(names & set(LENGTH_NAMES)) > 1:
                candidates.append(titles)
    if is_row(line):
        return candidates
    # In "# x y z" the mark is not a title. In "#,x,y,z" it leaves an empty title when stripped.
    return [titles for titles in candidates if titles[0] != "_"]


def strip_comment_prefix(line: str) -> str:
    """Remove a leading comment mark, a label such as "columns:", or both."""
    return _COMMENT_PREFIX.sub("", line, count=1)


def get_comment_mark(delimiter: str | None) -> str | None:
    """Return the mark of a trailing comment. A delimited cell may contain #, as a color does."""
    return None if delimiter else "#"


def split_line(line: str, delimiter: str | None) -> list[str]:
    return split_cells(line, delimiter, get_comment_mark(delimiter))


def count_numbers(cells: Sequence[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def count_nonempty(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _list_splittings(line: str) -> list[list[str]]:
    """Return the cells of `line` for each delimiter that it may use."""
    delimiters = [delimiter for delimiter in DELIMITERS if delimiter is None or delimiter in line]
    return [split_line(line, delimiter) for delimiter in delimiters]
