"""The sections and figures of report.html, in order."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from packlab_jax import plots
from packlab_jax.analysis.curve import Curve
from packlab_jax.packing import describe_packing, select_rows
from packlab_jax.rendering import html
from packlab_jax.rendering.text_tables import make_property_rows
from packlab_jax.reporting.summary import AnalysisSummary
from packlab_jax.simulation.run import Run
from packlab_jax.stats.status import Status

_CURVE_TITLES = {
    "pair_correlation": "The pair correlation function",
    "structure_factor": "The structure factor",
    "density_profile": "The density across the walls",
}
_TRACE_CAPTIONS = {
    plots.traces: "Chains should overlap, and their mean should not drift.",
    plots.autocorrelation: "It should fall to zero in a small part of the run.",
    plots.block_errors: "It levels off once the blocks are independent.",
}


class _Figure(NamedTuple):
    plot: Callable[..., Any]  # draws on its keyword argument `ax`
    caption: str


def render_report(summary: AnalysisSummary) -> str:
    """Return a self-contained HTML document."""
    run = summary.run
    description = run.description if run else [describe_packing(summary.packings)]
    sections = [("Structure", list(_generate_structure_figures(summary)))]
    if run:
        sections += _generate_sampling_sections(run)
    return html.render_template(
        "page.html",
        title=description[0],
        lines=description[1:],
        rows=summary.estimate_rows,
        notes=summary.notes,
        sections=[
            (heading, [(html.embed_figure(figure.plot), figure.caption) for figure in figures])
            for heading, figures in sections
        ],
        facts=make_property_rows(summary.facts),
    )


def _generate_structure_figures(summary: AnalysisSummary) -> Iterator[_Figure]:
    """Yield one configuration, and then each curve."""
    packings = summary.packings
    subject = "The end of chain 0" if summary.run else "The last configuration"
    view = ", from above" if packings.box.boundary.dim == 3 else ""
    plot = functools.partial(plots.packing, summary.run or select_rows(packings, -1))
    yield _Figure(plot, f"{subject}{view}. Colours are species.")

    count = math.prod(packings.shape)
    source = f"from {count:,} configuration{'s' if count > 1 else ''}"
    is_slit = len(set(packings.box.periodic)) > 1
    for name, curve in summary.curves.items():
        projection = " projected along the walls" if is_slit and name != "density_profile" else ""
        intervals = ", with 95% intervals" if curve.status is Status.OK else ""
        plot = functools.partial(plots.plot_curve_with_theory, curve, packings, name)
        yield _Figure(plot, f"{_CURVE_TITLES[name]}{projection}, {source}{intervals}.")


def _generate_sampling_sections(run: Run) -> Iterator[tuple[str, list[_Figure]]]:
    """Yield a heading and figures for each curve and scalar trace, and for the displacement."""
    for name, estimate in run.estimates.items():
        if isinstance(estimate, Curve):
            yield name, [_Figure(estimate.plot, "Averaged over all draws.")]
        elif name in run.traces and run.traces[name].ndim == 2:
            figures = [
                _Figure(functools.partial(plot, run, name), caption)
                for plot, caption in _TRACE_CAPTIONS.items()
            ]
            yield name, figures
    caption = "In a fluid it keeps growing; in a crystal or glass it levels off under a diameter."
    if run.collisions_per_particle is not None:
        caption = "Under event chains the whole system drifts, so even a crystal's keeps growing."
    yield "Displacement", [_Figure(functools.partial(plots.displacement, run), caption)]
