"""Plots of time series and their diagnostics, from plain arrays.

Each function draws on `ax`, or on new axes if that is None, and returns the axes. The horizontal
axis is in sweeps. `name` is that of the observable, and `unit` the symbol of its unit.
"""

import numpy as np
from jaxtyping import Float, Real, Shaped
from matplotlib.axes import Axes

from packlab_jax.rendering.curve_plots import create_axes, format_axis_label
from packlab_jax.xla.arithmetic import ceil_divide

_MAX_CHAINS = 3
_MAX_POINTS = 500


def plot_traces(
    sweeps: Real[np.ndarray, " draws"],
    values: Shaped[np.ndarray, "chains draws"],
    name: str,
    unit: str | None,
    ax: Axes | None,
) -> Axes:
    """Draw the traces of the first few chains, and the mean of all chains."""
    ax = ax or create_axes()
    marker = "." if len(sweeps) < 20 else ""
    stride = ceil_divide(len(sweeps), _MAX_POINTS)
    sweeps = sweeps[::stride]
    values = values[:, ::stride]
    for index, trace in enumerate(values[:_MAX_CHAINS]):
        ax.plot(sweeps, trace, marker=marker, lw=0.5, alpha=0.6, label=f"chain {index}")
    if len(values) > 1:
        with np.errstate(invalid="ignore"):
            mean = values.mean(0)
        ax.plot(sweeps, mean, "k", marker=marker, lw=1, label=f"mean of {len(values):,}")
    ax.margins(y=0.18)  # space for the legend
    ax.locator_params("x", nbins=5)
    ax.legend(loc="upper center", ncols=4, fontsize="small", columnspacing=1, handlelength=1)
    _set_labels(ax, "time after burn-in", name, unit)
    return ax


def plot_autocorrelation(
    correlation: Float[np.ndarray, " lags"], interval: int, tau: float, name: str, ax: Axes | None
) -> Axes:
    """Draw `correlation` up to a lag of 10 `tau`. Both count draws, of `interval` sweeps each."""
    ax = ax or create_axes()
    max_lag = int(np.fmin(np.fmax(10 * tau, 20), len(correlation) / 2))  # `tau` may be NaN
    lag_count = max_lag + 1
    lags = np.arange(0, lag_count, ceil_divide(lag_count, _MAX_POINTS))
    ax.axhline(0, color="grey", lw=0.5)
    ax.plot(interval * lags, correlation[lags], ".-" if lag_count < 60 else "-")
    if np.isfinite(tau):
        ax.axvline(tau * interval, color="k", ls=":", label=f"τ = {tau * interval:,.0f} sweeps")
        ax.legend()
    _set_labels(ax, "lag", f"autocorrelation of {name}", None)
    return ax


def plot_block_errors(
    block_sizes: Real[np.ndarray, " sizes"],
    errors: Float[np.ndarray, " sizes"],
    degrees_of_freedom: Real[np.ndarray, " sizes"],
    reported_error: float | None,
    name: str,
    unit: str | None,
    ax: Axes | None,
) -> Axes:
    """Draw the standard error that each block size gives, beside that of the estimate."""
    ax = ax or create_axes()
    uncertainties = errors / np.sqrt(2 * degrees_of_freedom)
    ax.errorbar(block_sizes, errors, uncertainties, fmt=".-", label="from blocks")
    if reported_error is not None:
        ax.axhline(reported_error, color="k", ls=":", label="reported")
    if np.isfinite(errors).any():
        ax.set_xscale("log")
    ax.set_ylim(bottom=0)
    ax.legend(loc="lower right")
    _set_labels(ax, "block size", f"error of {name}", unit)
    return ax


def plot_displacement(
    sweeps: Real[np.ndarray, " draws"],
    msd: Float[np.ndarray, " draws"],
    diameter: float,
    unit: str,
    ax: Axes | None,
) -> Axes:
    """Draw the mean squared displacement `msd` on logarithmic axes, beside `diameter` squared."""
    ax = ax or create_axes()
    indices = np.unique(np.geomspace(1, len(sweeps), _MAX_POINTS).round().astype(int)) - 1
    ax.plot(sweeps[indices], msd[indices], ".-" if len(indices) < 20 else "-", label="measured")
    ax.axhline(diameter**2, color="k", ls=":", label="a diameter, squared")
    ax.set(xscale="log", yscale="log" if msd.min() > 0 else "linear")
    ax.legend()
    _set_labels(ax, "time after burn-in", "mean squared displacement", unit)
    return ax


def _set_labels(ax: Axes, x_name: str, y_name: str, y_unit: str | None) -> None:
    format_axis_label(ax.xaxis, x_name, "sweeps")
    format_axis_label(ax.yaxis, y_name, y_unit)
