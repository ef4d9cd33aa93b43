"""Tables of estimates and of properties, as plain text."""

import io
import math
import sys
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from packlab_jax.core.arguments import has_units
from packlab_jax.stats.estimate import Estimate
from packlab_jax.stats.status import Status

Rows = list[list[str]]

_ASCII_SPELLINGS = {"±": "+/-", "µ": "u", "²": "^2", "³": "^3", "⁻": "-", "−": "-", "–": "-"}
_ASCII_HEADER_RULE = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)
_MAX_LIST_LENGTH = 8


class _VerdictCell(str):
    """The text of a verdict, with the flag by which the HTML template colors it."""

    is_ok: bool


def make_estimate_rows(estimates: Mapping[str, Estimate], interval: int | None) -> Rows:
    """Return a row of titles and one row per estimate, or no rows if there are no estimates.

    `interval` is the number of sweeps per draw. If it is None, the column of τ is omitted.
    """
    if not estimates:
        return []
    tau_titles = ["τ (sweeps)"] if interval else []
    rows = [["observable", "mean ± error", "95% interval", *tau_titles, "verdict"]]
    for name, estimate in estimates.items():
        tau_cells = [f"{estimate.max_tau * interval:,.0f}"] if interval else []
        verdict = _VerdictCell(estimate.verdict)
        verdict.is_ok = estimate.status is Status.OK
        rows.append([name, *_format_estimate(estimate), *tau_cells, verdict])
    return rows


def _format_estimate(estimate: Estimate) -> tuple[str, str]:
    """Return the text of the mean with its standard error, and that of the 95% interval."""
    unit = f" {estimate.mean.units:~P}" if has_units(estimate.mean) else ""
    mean = get_magnitude(estimate.mean)
    if np.ndim(mean):
        return f"array {np.shape(mean)}", ""
    if estimate.interval is None:
        return f"{mean:.5g}{unit}", ""
    error = get_magnitude(estimate.standard_error)
    low, high = (_format_to_precision(get_magnitude(end), error) for end in estimate.interval)
    mean_text = f"{_format_to_precision(mean, error)} ± {_format_to_precision(error, error)}{unit}"
    return mean_text, f"{low} to {high}"


def _format_to_precision(value: float, error: float) -> str:
    """Format `value` down to the decimal position of the second significant digit of `error`."""
    digit_count = 2
    if value and error:
        error_scale = 10 ** math.floor(math.log10(error))
        digit_count += math.floor(math.log10(abs(value) / error_scale))
    # "#" keeps trailing zeros, but also a decimal point that no digit follows.
    return f"{value:#.{max(digit_count, 1)}g}".rstrip(".").replace(".e", "e")


def make_property_rows(properties: Mapping[str, Any]) -> Rows:
    """Return a row of name and text for each JSON value, omitting None and long lists."""
    rows = []
    for name, value in properties.items():
        is_long_list = isinstance(value, list) and len(value) > _MAX_LIST_LENGTH
        if value is not None and not is_long_list:
            rows.append([name.replace("_", " "), _format_json_value(value)])
    return rows


def _format_json_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_format_json_value(item)}" for name, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(_format_json_value, value))
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def format_rows(rows: Rows, has_titles: bool = True) -> str:
    """Align `rows` in columns, using only characters that standard output can encode."""
    rows = [list(map(make_printable, row)) for row in rows]  # first, because it changes the widths
    rule = box.SIMPLE_HEAD if make_printable("─") == "─" else _ASCII_HEADER_RULE
    table = Table(*rows[0], box=rule, show_header=has_titles)
    for row in rows[1:] if has_titles else rows:
        table.add_row(*map(Text, row))  # rich parses a str as markup, but not a Text
    return _render_table(table)


def format_properties(properties: Mapping[str, float]) -> str:
    """Format named numbers as a table with an ASCII border."""
    table = Table(box=box.ASCII, show_header=False)
    for name, value in properties.items():
        text = f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
        table.add_row(name.replace("_", " "), text)
    return _render_table(table)


def _render_table(table: Table) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=120, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines()).rstrip()


def make_printable(text: str) -> str:
    """Spell out in ASCII each character that standard output cannot encode, such as τ in cp1252."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return "".join(
        character if character.encode(encoding, "ignore") else _convert_to_ascii(character)
        for character in text
    )


def _convert_to_ascii(character: str) -> str:
    unicode_name = unicodedata.name(character, "")
    if unicode_name.startswith("GREEK"):
        return unicode_name.split()[-1].lower()
    return _ASCII_SPELLINGS.get(character) or character.encode("unicode_escape").decode()


def format_unit_symbol(unit: Any, power: int = 1) -> str:
    """Return the symbol of a length `unit` to this `power`, with a generic name if it is None."""
    if unit is not None:
        return f"{unit**power:~P}"
    prefix = "1/" if power < 0 else ""
    exponent = {1: "", 2: "²", 3: "³"}[abs(power)]
    return f"{prefix}length unit{exponent}"


def get_magnitude(value: Any) -> Any:
    """Return the numbers of a pint quantity, and any other value unchanged."""
    return getattr(value, "magnitude", value)
