"""Plots of centers, size distributions and curves, from plain arrays.

Each function draws on `ax`, or on new axes if that is None, and returns the axes. `unit` is the
symbol of the numbers' unit; for "m", tick labels get SI prefixes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Real
from matplotlib import pyplot, ticker
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.patches import Circle

_MAX_LEGEND_ENTRIES = 10
_MAX_LABEL_LENGTH = 60
_THEORY_LABEL = "theory"


def plot_centers(
    positions: Float[np.ndarray, "n 3"],
    lengths: Float[np.ndarray, " 3"],
    unit: str | None,
    ax: Any = None,
) -> Axes:
    """Draw a 3D scatter plot of `positions` in a box with sides `lengths`."""
    ax = ax or create_axes(projection="3d")
    ax.scatter(*positions.T, s=8)
    ax.set(xlim=(0, lengths[0]), ylim=(0, lengths[1]), zlim=(0, lengths[2]))
    ax.set_box_aspect(lengths / lengths.max(), zoom=0.85)
    ax.locator_params(nbins=4)  # more tick labels would overlap
    for name in "xyz":
        format_axis_label(getattr(ax, f"{name}axis"), name, unit)
    return ax


def plot_disks(
    positions: Float[np.ndarray, "n 2"],
    radii: Float[np.ndarray, " n"],
    lengths: Float[np.ndarray, " 2"],
    axis_names: Sequence[str],
    unit: str | None,
    ax: Axes | None = None,
) -> Axes:
    """Draw disks to scale, in a rectangle with sides `lengths`."""
    ax = ax or create_axes()
    disks = [Circle(center, radius) for center, radius in zip(positions, radii, strict=True)]
    ax.add_collection(PatchCollection(disks, edgecolor="black", linewidth=0.5, alpha=0.7))
    ax.set(xlim=(0, lengths[0]), ylim=(0, lengths[1]), aspect="equal")
    for axis, name in zip((ax.xaxis, ax.yaxis), axis_names, strict=True):
        format_axis_label(axis, name, unit)
    return ax


def plot_size_histogram(
    radii: Float[np.ndarray, " n"], unit: str | None, ax: Axes | None = None, **hist_options: Any
) -> Axes:
    """Draw a histogram of `radii`. `hist_options` are passed to `Axes.hist`."""
    ax = ax or create_axes()
    if len(radii) and np.ptp(radii) == 0:  # the default range would be ±0.5, whatever the unit
        hist_options.setdefault("range", (0.9 * radii[0], 1.1 * radii[0]))
    ax.hist(radii, **hist_options)
    format_axis_label(ax.xaxis, "radius", unit)
    density_label = f"probability density (1/{unit})" if unit else "probability density"
    ax.set_ylabel(density_label if hist_options.get("density") else "count")
    return ax


def plot_size_classes(
    radii: Float[np.ndarray, " classes"],
    weights: Float[np.ndarray, " classes"],
    unit: str | None,
    ax: Axes | None = None,
    **bar_options: Any,
) -> Axes:
    """Draw the number fraction of each size class. `bar_options` are passed to `Axes.bar`."""
    ax = ax or create_axes()
    min_spacing = np.diff(np.unique(radii)).min(initial=radii.max() / 4)
    bar_options.setdefault("width", 0.9 * min_spacing)
    ax.bar(radii, weights, **bar_options)
    format_axis_label(ax.xaxis, "radius", unit)
    ax.set_ylabel("number fraction")
    return ax


def plot_pair_correlations(
    distances: Float[np.ndarray, " bins"],
    curves: Mapping[str, Float[np.ndarray, " bins"]],
    unit: str | None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each g(r) in `curves`, which are keyed by their legend labels."""
    ax = ax or create_axes()
    for name, curve in curves.items():
        ax.plot(distances, curve, label=name)
    if 1 < len(curves) <= _MAX_LEGEND_ENTRIES:
        ax.legend()
    format_axis_label(ax.xaxis, "r", unit)
    ax.set_ylabel("g(r)")
    return ax


def plot_curve(
    x: Real[np.ndarray, " points"],
    means: Float[np.ndarray, "*species points"],
    half_widths: Float[np.ndarray, "*species points"] | None,
    theory: Any | None,
    labels: Sequence[tuple[str, str | None]],
    status_text: str | None,
    ax: Axes | None = None,
) -> Axes:
    """Draw measured points, with one series per species or per unordered pair of species.

    Args:
        x: The abscissa.
        means: The measured values.
        half_widths: Of the error bars, or None if there are none.
        theory: Values to draw as lines, which broadcast to `x` or to `means`, or None.
        labels: The name and the unit of the x axis, and of the y axis.
        status_text: The reason why there are no error bars, for the title of the legend.
        ax: The axes to draw on.
    """
    ax = ax or create_axes()
    species_indices = [
        index for index in np.ndindex(means.shape[:-1]) if list(index) == sorted(index)
    ]
    style: dict[str, Any] = {"fmt": ".-", "linewidth": 0.5} if theory is None else {"fmt": "."}
    for index in species_indices:
        label = f"species {'-'.join(map(str, index))}" if index else "measured"
        errors = None if half_widths is None else half_widths[index]
        ax.errorbar(x, means[index], errors, markersize=4, elinewidth=0.8, label=label, **style)
    if theory is not None:
        theory, _ = np.broadcast_arrays(np.asarray(theory), x)
        curves = [theory[index] for index in species_indices] if theory.ndim > 1 else [theory]
        lines = ax.plot(x, np.transpose(curves), "k", linewidth=0.8)
        lines[0].set_label(_THEORY_LABEL)
    if len(species_indices) <= _MAX_LEGEND_ENTRIES:
        ax.legend(title=f"no error bars: {status_text}" if status_text else None)
    for axis, (name, unit) in zip((ax.xaxis, ax.yaxis), labels, strict=True):
        format_axis_label(axis, name, unit)
    return ax


def mark_theory(ax: Axes, name: str, limit: tuple[float, float] | None) -> Axes:
    """Label the theory that `plot_curve` drew as `name`, and add the point `limit` if given.

    `limit` is the (x, y) that the equation of state predicts, such as g at contact or S(0).
    """
    for line in ax.lines:
        if line.get_label() == _THEORY_LABEL:
            line.set_label(name)
    if limit is not None:
        ax.plot(*limit, "x", color="tab:red", label="equation of state")
    if legend := ax.get_legend():
        ax.legend(title=legend.get_title().get_text() or None)
    return ax


def create_axes(**subplot_options: Any) -> Any:
    """Create axes in a new pyplot figure."""
    return pyplot.figure(layout="constrained").add_subplot(**subplot_options)


def format_axis_label(axis: Any, name: str, unit: str | None) -> None:
    """Label `axis`. A user may have chosen `name`, so it is truncated and never parsed as math."""
    text = f"{name} ({unit})" if unit else name
    text = "".join(character if character.isprintable() else " " for character in text)
    if len(text) > _MAX_LABEL_LENGTH:
        text = text[: _MAX_LABEL_LENGTH - 1] + "…"
    axis.set_label_text(text, parse_math=False)
    if unit == "m":
        axis.set_major_formatter(ticker.EngFormatter(sep=""))
