"""Tables as CSV text. Numbers have full precision, and an unknown number is an empty cell."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from packlab_jax.core.arguments import has_units
from packlab_jax.rendering.text_tables import get_magnitude
from packlab_jax.stats.estimate import Estimate

_ERROR_TITLES = ["standard_error", "low_95", "high_95"]
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def format_estimates_csv(estimates: Mapping[str, Estimate], tau_label: str, tau_factor: int) -> str:
    """Format one row for each scalar estimate, and for each element of an array estimate.

    `tau_label` is the title of the column of autocorrelation times, and `tau_factor` converts
    those from draws to its unit.
    """
    value_titles = ["mean", *_ERROR_TITLES, "unit", "verdict", tau_label, "phase"]
    rows = [["observable", "element", "x", "x_unit", *value_titles]]
    for name, estimate in estimates.items():
        rows += _iterate_element_rows(name, estimate, tau_factor)
    return _format_csv(rows)


def _iterate_element_rows(name: str, estimate: Estimate, tau_factor: int) -> Iterator[list[Any]]:
    means = np.asarray(get_magnitude(estimate.mean))
    error_columns = _get_error_columns(estimate)
    taus = np.broadcast_to(estimate.tau * tau_factor, means.shape)
    unit = _format_unit(estimate.mean)
    x = getattr(estimate, "x", None)  # only a `Curve` has it
    x_values = get_magnitude(x)
    x_unit = _format_unit(x)
    for index in np.ndindex(means.shape):
        yield [
            name,
            " ".join(map(str, index)),
            None if x is None else x_values[index[-1]],
            x_unit,
            means[index],
            *(column[index] for column in error_columns),
            unit,
            estimate.verdict,
            taus[index],
            estimate.phase,
        ]


def format_curve_csv(curve: Any, theory: Any | None) -> str:
    """Format a `Curve` without species axes, beside the Percus–Yevick values `theory` if given."""
    columns = {curve.names.x: curve.x, curve.names.y: curve.mean}
    columns |= dict(zip(_ERROR_TITLES, _get_error_columns(curve), strict=True))
    if theory is not None:
        columns["percus_yevick"] = theory
    return format_columns_csv(columns)


def format_columns_csv(columns: Mapping[str, Any]) -> str:
    """Format named columns of equal length. The title of a quantity includes its unit."""
    titles = [
        f"{name} ({_format_unit(column)})" if has_units(column) else name
        for name, column in columns.items()
    ]
    rows = zip(*map(get_magnitude, columns.values()), strict=True)
    return _format_csv([titles, *rows])


def _get_error_columns(estimate: Estimate) -> list[np.ndarray]:
    """Return the values for `_ERROR_TITLES`, shaped like the mean, and NaN where absent."""
    low, high = estimate.interval or (None, None)
    return [
        np.broadcast_to(np.nan if value is None else get_magnitude(value), np.shape(estimate.mean))
        for value in (estimate.standard_error, low, high)
    ]


def _format_unit(value: Any) -> str:
    return f"{value.units:~C}" if has_units(value) else ""


def _format_csv(rows: Iterable[Iterable[Any]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_format_cell, row) for row in rows)
    return buffer.getvalue()


def _format_cell(value: Any) -> Any:
    """Leave an unknown number empty, and escape text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return "" if value is None or np.isnan(value) else value
    is_formula = value.lstrip().startswith(_FORMULA_PREFIXES) or value.startswith(("\t", "\r"))
    return "'" + value if is_formula else value
