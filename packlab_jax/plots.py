"""The figures of the HTML report, as functions that draw on matplotlib axes and return them."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes

from packlab_jax.analysis import default_analysis
from packlab_jax.analysis.curve import Curve
from packlab_jax.core.arguments import check_choice
from packlab_jax.packing import Packing, select_rows, strip_units
from packlab_jax.rendering import curve_plots, particle_plots, trace_plots
from packlab_jax.rendering.text_tables import format_unit_symbol, get_magnitude
from packlab_jax.simulation.run import Run
from packlab_jax.simulation.run_frames import select_frames
from packlab_jax.stats.blocks import compute_errors_by_block_size
from packlab_jax.stats.convergence import compute_pooled_autocovariance

__all__ = [
    "autocorrelation",
    "block_errors",
    "density_profile",
    "displacement",
    "packing",
    "pair_correlation",
    "structure_factor",
    "traces",
]


class _Trace(NamedTuple):
    name: str
    values: Float[np.ndarray, "chains draws"]
    unit_symbol: str | None


def packing(source: Run | Packing, ax: Axes | None = None) -> Axes:
    """Draw one configuration, colored by species. Spheres are seen from above.

    Args:
        source: A `Run`, of which the end of chain 0 is drawn, or a `Packing`, of which the first
            configuration is.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        TypeError: `source` is neither a `Run` nor a `Packing`.

    Example:
        >>> from matplotlib.figure import Figure
        >>> start = pj.pack(32, 0.3, chains=4)
        >>> ax = pj.plots.packing(start, ax=Figure().subplots())
        >>> ax.has_data()
        True
    """
    first = select_rows(source.final if isinstance(source, Run) else select_frames(source), 0)
    unit_symbol = format_unit_symbol(first.unit)
    return particle_plots.plot_top_view(
        *strip_units(first), first.box.periodic, first.box.is_open, unit_symbol, ax
    )


def traces(run: Run, name: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot an observable against the sweep, for a few chains and for the mean of all.

    Args:
        run: The result of `sample`.
        name: An observable whose value is a scalar. By default, the first such.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        TypeError: `run` is not a `Run`.
        ValueError: `name` is not a scalar trace of `run`, or `run` has none.

    Example:
        >>> from matplotlib.figure import Figure
        >>> run = pj.sample(pj.pack(32, 0.3, chains=4), 200)
        >>> ax = pj.plots.traces(run, "Z", ax=Figure().subplots())
        >>> ax.get_ylabel()
        'Z'
    """
    trace = _get_trace(run, name)
    return trace_plots.plot_traces(run.draw_sweeps, trace.values, trace.name, trace.unit_symbol, ax)


def autocorrelation(run: Run, name: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot the autocorrelation ρ(t) = C(t) / C(0) of an observable against the lag t in sweeps.

    C is the autocovariance about the mean of all chains, as in the estimate's τ.

    Args:
        run: The result of `sample`.
        name: An observable whose value is a scalar. By default, the first such.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        TypeError: `run` is not a `Run`.
        ValueError: `name` is not a scalar trace of `run`, or `run` has none.

    Example:
        >>> from matplotlib.figure import Figure
        >>> run = pj.sample(pj.pack(32, 0.3, chains=4), 200)
        >>> ax = pj.plots.autocorrelation(run, "Z", ax=Figure().subplots())
        >>> ax.get_xlabel()
        'lag (sweeps)'
    """
    trace = _get_trace(run, name)
    with np.errstate(all="ignore"):  # a constant trace has no variance
        autocovariance = compute_pooled_autocovariance(trace.values)
        correlation = autocovariance / autocovariance[0]
    tau = run.estimates[trace.name].tau
    return trace_plots.plot_autocorrelation(correlation, run.interval, tau, trace.name, ax)


def block_errors(run: Run, name: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot the standard error of the mean that each block length gives, beside the reported one.

    For m block means with standard deviation s, the error is s / √m. It reaches a plateau once
    the blocks are independent.

    Args:
        run: The result of `sample`.
        name: An observable whose value is a scalar. By default, the first such.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        TypeError: `run` is not a `Run`.
        ValueError: `name` is not a scalar trace of `run`, or `run` has none.

    Example:
        >>> from matplotlib.figure import Figure
        >>> run = pj.sample(pj.pack(32, 0.3, chains=4), 200)
        >>> ax = pj.plots.block_errors(run, "Z", ax=Figure().subplots())
        >>> ax.get_ylabel()
        'error of Z'
    """
    trace = _get_trace(run, name)
    block_sizes, errors, degrees_of_freedom = compute_errors_by_block_size(trace.values)
    block_sweeps = block_sizes * run.interval
    reported_error = get_magnitude(run.estimates[trace.name].standard_error)
    return trace_plots.plot_block_errors(
        block_sweeps, errors, degrees_of_freedom, reported_error, trace.name, trace.unit_symbol, ax
    )


def displacement(run: Run, ax: Axes | None = None) -> Axes:
    """Plot the mean squared displacement of all chains, beside the square of the mean diameter.

    Args:
        run: The result of `sample`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        TypeError: `run` is not a `Run`.

    Example:
        >>> from matplotlib.figure import Figure
        >>> run = pj.sample(pj.pack(32, 0.3, chains=4), 200)
        >>> ax = pj.plots.displacement(run, ax=Figure().subplots())
        >>> ax.has_data()
        True
    """
    _check_run(run)
    diameter = 2 * np.mean(get_magnitude(run.final.radii))
    msd = get_magnitude(run.msd).mean(0)
    unit_symbol = format_unit_symbol(run.final.unit, 2)
    return trace_plots.plot_displacement(run.draw_sweeps, msd, diameter, unit_symbol, ax)


def pair_correlation(source: Run | Packing, ax: Axes | None = None) -> Axes:
    """Measure and plot g(r), the density of pairs at distance r over that of an ideal gas.

    For a fluid of spheres in a periodic box, the Percus–Yevick curve is drawn too.

    Args:
        source: A `Packing`, or a `Run`, whose frames or else final configurations are measured.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        TypeError: `source` is neither a `Run` nor a `Packing`.
        ValueError: The configurations differ in their box or packing fraction.

    Example:
        >>> from matplotlib.figure import Figure
        >>> start = pj.pack(32, 0.3, chains=4)
        >>> ax = pj.plots.pair_correlation(start, ax=Figure().subplots())
        >>> ax.get_ylabel()
        'g(r)'
    """
    return _measure_and_plot(source, "pair_correlation", ax)


def structure_factor(source: Run | Packing, ax: Axes | None = None) -> Axes:
    """Measure and plot S(k) = ⟨|Σⱼ exp(i k·rⱼ)|²⟩ / N.

    For a fluid of spheres in a periodic box, the Percus–Yevick curve is drawn too.

    Args:
        source: A `Packing`, or a `Run`, whose frames or else final configurations are measured.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        TypeError: `source` is neither a `Run` nor a `Packing`.
        ValueError: The configurations differ in their box or packing fraction.

    Example:
        >>> from matplotlib.figure import Figure
        >>> start = pj.pack(32, 0.3, chains=4)
        >>> ax = pj.plots.structure_factor(start, ax=Figure().subplots())
        >>> ax.get_ylabel()
        'S(k)'
    """
    return _measure_and_plot(source, "structure_factor", ax)


def density_profile(source: Run | Packing, ax: Axes | None = None) -> Axes:
    """Measure and plot the number density along the first axis with walls, or else the last.

    Args:
        source: A `Packing`, or a `Run`, whose frames or else final configurations are measured.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        TypeError: `source` is neither a `Run` nor a `Packing`.
        ValueError: The configurations differ in their box or packing fraction.

    Example:
        >>> from matplotlib.figure import Figure
        >>> rods = pj.Packing([[1.0], [3.0]], 0.5, pj.Box([5.0], periodic=False))
        >>> ax = pj.plots.density_profile(rods, ax=Figure().subplots())
        >>> ax.has_data()
        True
    """
    return _measure_and_plot(source, "density_profile", ax)


def plot_curve_with_theory(
    curve: Curve, packings: Packing, name: str, ax: Axes | None = None
) -> Axes:
    """Plot the result of `default_analysis.measure_curve(packings, name)`, with any theory."""
    ax = curve.plot(ax, default_analysis.make_theory_curve(packings, name))
    if packings.unit is None:
        x_unit = format_unit_symbol(None, -1 if name == "structure_factor" else 1)
        y_unit = None
        if name == "density_profile":
            y_unit = format_unit_symbol(None, -packings.box.boundary.dim)
        curve_plots.format_axis_label(ax.xaxis, curve.names.x, x_unit)
        curve_plots.format_axis_label(ax.yaxis, curve.names.y, y_unit)
    theory_limit = default_analysis.compute_theory_limit(packings, name)
    return curve_plots.mark_theory(ax, "Percus–Yevick", theory_limit)


def _measure_and_plot(source: Run | Packing, name: str, ax: Axes | None) -> Axes:
    packings = select_frames(source)
    curve = default_analysis.measure_curve(packings, name)
    return plot_curve_with_theory(curve, packings, name, ax)


def _check_run(run: Any) -> None:
    if not isinstance(run, Run):
        raise TypeError(f"run is {run!r:.60}; pass the Run that sample returns.")


def _get_trace(run: Run, name: str | None) -> _Trace:
    """Return the scalar trace `name`, or the first scalar trace if `name` is None."""
    _check_run(run)
    scalar_names = [key for key, trace in run.traces.items() if trace.ndim == 2]
    if not scalar_names:
        raise ValueError(f"run has no scalar trace to plot; its traces are {list(run.traces)}.")
    if name is None:
        name = scalar_names[0]
    check_choice("name", name, scalar_names)
    length_power = run.config.observables[name].get_length_power(run.final.box.boundary.dim)
    unit_symbol = format_unit_symbol(run.final.unit, length_power) if length_power else None
    return _Trace(name, np.asarray(get_magnitude(run.traces[name]), float), unit_symbol)
