"""Writing the result files of a run or an analysis into a directory."""

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path

from packlab_jax.analysis import default_analysis
from packlab_jax.io.atomic import PathLike, replace_atomically
from packlab_jax.io.files import write
from packlab_jax.packing import Packing
from packlab_jax.rendering import csv_tables
from packlab_jax.reporting.summary import AnalysisSummary
from packlab_jax.simulation.checkpoint import archive
from packlab_jax.simulation.run import Run

_SUMMARY_FILE = "summary.json"
_DISPLACEMENT_FILE = "displacement.csv"
_RUN_FILES = "trajectory.gsd", "final.gsd", _DISPLACEMENT_FILE
_COMMON_FILES = (
    _SUMMARY_FILE,
    "report.html",
    "estimates.csv",
    *(f"{name}.csv" for name in default_analysis.CURVE_NAMES),
)

_ContentFactory = Callable[[], str | Packing]


def write_results(folder: PathLike, source: Run | Packing, *, overwrite: bool = False) -> None:
    """Write report.html, summary.json, estimates.csv and one CSV file per curve.

    The curves are g(r), S(k) and, with walls, the density profile. A run also gets
    displacement.csv, trajectory.gsd (the frames of chain 0) and final.gsd (the end of every
    chain). Each file is replaced atomically. docs/results.md describes their contents.

    Args:
        folder: The output directory, which is created if it does not exist.
        source: A `Run`, or a `Packing` of one or more configurations.
        overwrite: Whether to replace existing results, and remove the tables that `source` does
            not have. The results of a packing never remove GSD files. Default False.

    Raises:
        TypeError: `folder` is not a path, or `source` is neither a `Run` nor a `Packing`.
        FileExistsError: Without `overwrite`, `folder` holds results or, if `source` is a packing,
            the checkpoint of a run.
        NotADirectoryError: Without `overwrite`, `folder` is a file.

    Example:
        >>> import os
        >>> pj.write_results("out", pj.Packing([[1.0], [3.0]], 0.5, pj.Box([5.0])))
        >>> {"report.html", "summary.json"} <= set(os.listdir("out"))
        True
    """
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(
            f"folder is {folder!r:.60}; it must be a path, and comes first, as in"
            ' write_results("out", source).'
        )
    summary = AnalysisSummary(source)
    directory = Path(folder).expanduser()
    if not overwrite:
        hint = "choose another directory, or pass overwrite=True"
        check_directory_unused(directory, is_run=summary.run is not None, hint=hint)
    write_result_files(directory, summary, overwrite=True)


def check_directory_unused(directory: Path, *, is_run: bool, hint: str) -> None:
    """Raise an error that ends with `hint` if new results would conflict with existing files."""
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"{directory} is a file; pass a directory.")
    if not is_run and archive.has_archive(directory):
        raise FileExistsError(f"{directory} holds the checkpoint of a run; {hint}.")
    for name in _COMMON_FILES + (_RUN_FILES if is_run else ()):
        if (directory / name).exists():
            raise FileExistsError(f"{directory} already holds results ({name}); {hint}.")


def complete_results(directory: Path, summary: AnalysisSummary) -> None:
    """Bring a run's result files up to date, without replacing those of another run."""
    stored_sweeps = _read_stored_sweeps(directory, summary.facts["id"])
    if stored_sweeps is None or stored_sweeps > summary.facts["sweeps"]:
        hint = "they are not this run's, so move them and resume again"
        check_directory_unused(directory, is_run=True, hint=hint)
    elif stored_sweeps < summary.facts["sweeps"]:
        # The summary identifies the other files, so it is written first and removed last.
        for name in reversed(_make_content_factories(summary)):
            (directory / name).unlink(missing_ok=True)
    write_result_files(directory, summary, overwrite=False)


def _read_stored_sweeps(directory: Path, run_id: str) -> int | None:
    """Return the sweeps in summary.json, or None if it is missing, invalid or another run's."""
    try:
        stored = json.loads((directory / _SUMMARY_FILE).read_bytes())
        return int(stored["sweeps"]) if stored["id"] == run_id else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write_result_files(directory: Path, summary: AnalysisSummary, *, overwrite: bool) -> None:
    """Write each file atomically. Without `overwrite`, write only those that are missing."""
    factories = _make_content_factories(summary)
    directory.mkdir(parents=True, exist_ok=True)
    if not overwrite:
        for name, make_content in factories.items():
            if not (directory / name).exists():
                _write_file(directory / name, make_content())
        return
    # Measure first, so that an error or an interrupt there leaves the old results intact.
    contents = {name: make_content() for name, make_content in factories.items()}
    # A packing's results keep the GSD files, from which it may have been read.
    for name in {*_COMMON_FILES, _DISPLACEMENT_FILE}.difference(contents):
        (directory / name).unlink(missing_ok=True)
    for name, content in contents.items():
        _write_file(directory / name, content)


def _write_file(path: Path, content: str | Packing) -> None:
    if isinstance(content, Packing):
        write(path, content)
        return
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(content, "utf-8", "backslashreplace", newline="")


def _make_content_factories(summary: AnalysisSummary) -> dict[str, _ContentFactory]:
    """Map each file name, in the order of writing, to a function that computes its content."""
    factories: dict[str, _ContentFactory] = {_SUMMARY_FILE: lambda: summary.to_json() + "\n"}
    if run := summary.run:
        columns = {"sweeps": run.draw_sweeps, "mean squared displacement": run.msd.mean(0)}
        factories["final.gsd"] = lambda: run.final
        factories["trajectory.gsd"] = lambda: (run.final if run.frames is None else run.frames)[0]
        factories[_DISPLACEMENT_FILE] = lambda: csv_tables.format_columns_csv(columns)
    factories["estimates.csv"] = functools.partial(_format_estimates, summary)
    for name in default_analysis.list_curve_names(summary.packings):
        factories[f"{name}.csv"] = functools.partial(_format_curve, summary, name)
    factories["report.html"] = functools.partial(_render_report, summary)
    return factories


def _format_estimates(summary: AnalysisSummary) -> str:
    return csv_tables.format_estimates_csv(summary.estimates, *summary.tau_unit)


def _format_curve(summary: AnalysisSummary, name: str) -> str:
    curve = summary.curves[name]
    theory = default_analysis.make_theory_curve(summary.packings, name)
    return csv_tables.format_curve_csv(curve, None if theory is None else theory(curve.x))


def _render_report(summary: AnalysisSummary) -> str:
    from packlab_jax.reporting import html_report  # matplotlib takes most of a second to load

    return html_report.render_report(summary)
