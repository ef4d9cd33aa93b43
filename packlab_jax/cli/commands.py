"""The commands `run`, `resume` and `analyze`.

Their docstrings and parameters are the help text and the options. The library is imported only
inside functions, so that `--help` does not load JAX.
"""

import contextlib
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import packlab_jax as pj
from packlab_jax.cli import options
from packlab_jax.cli.errors import ErrorReportingGroup, print_resume_hint_on_interrupt
from packlab_jax.cli.options import make_count_option
from packlab_jax.cli.output_lock import lock_output_directory

if TYPE_CHECKING:
    from packlab_jax.reporting.summary import AnalysisSummary

app = typer.Typer(cls=ErrorReportingGroup, add_completion=False, pretty_exceptions_enable=False)

_PACK_OPTIONS = "n", "packing_fraction", "dim", "pack_method", "defects"
_FILE_OPTIONS = "frame", "file_format", "columns", "box", "origin", "unit"
# These do not affect the results, or else the summary appends their current values.
_UNRECORDED_OPTIONS = (
    "out",
    "progress",
    "as_json",
    "sweeps",
    "interval",
    "measurement_interval",
    "frames",
)
_MAX_DEFAULT_FRAMES = 20
_MAX_PARTICLES_IN_FRAMES = 2**22  # over all chains, for the default of --frames


@app.callback(invoke_without_command=True)
def main(context: typer.Context) -> None:
    """Metropolis Monte Carlo of hard spheres, disks and rods."""
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


@app.command()
def run(
    context: typer.Context,
    n: Annotated[int, make_count_option("Number of particles.")] = 256,
    packing_fraction: Annotated[float, Option(help="Fraction of the box that they fill.")] = 0.45,
    radius: Annotated[
        str | None,
        Option(
            help="A number, a length such as 50nm, or several for a mixture in equal numbers.",
            show_default="0.5, or the file's",
        ),
    ] = None,
    dim: Annotated[int, Option(help="1 for rods, 2 for disks, 3 for spheres.")] = 3,
    walls: options.Walls = None,
    pack_method: Annotated[
        str, Option(help="auto, rsa, compress, or a lattice such as fcc.")
    ] = "auto",
    defects: Annotated[
        bool, Option("--defects", help="Let a lattice have vacancies and strain.")
    ] = False,
    start: Annotated[Path | None, Option(help="A file that all chains start from.")] = None,
    frame: Annotated[int, Option(help="Which of its frames.")] = -1,
    file_format: options.FileFormat = None,
    columns: options.FileColumns = None,
    box: options.FileBoxOption = None,
    origin: options.FileOrigin = None,
    unit: options.FileUnit = None,
    chains: Annotated[int, make_count_option("Independent chains.")] = 64,
    sweeps: Annotated[int, make_count_option("Sweeps of each chain, after burn-in.")] = 20_000,
    seed: Annotated[int, Option(help="Seed of the starts and the moves.")] = 0,
    step_size: Annotated[
        str | None, Option(help="Bound on a move along each axis.", show_default="tuned")
    ] = None,
    burn_in: Annotated[
        int | None, make_count_option("Sweeps to discard.", show_default="automatic")
    ] = None,
    interval: Annotated[
        int | None, make_count_option("Sweeps between draws.", show_default="automatic")
    ] = None,
    measurement_interval: Annotated[
        int | None,
        make_count_option("Sweeps between measurements.", show_default="--interval, or 10"),
    ] = None,
    frames: Annotated[
        int | None,
        make_count_option("Frames kept of each chain.", show_default="up to 20 with --out"),
    ] = None,
    method: Annotated[str, Option(help="metropolis or event_chain.")] = "metropolis",
    swaps: Annotated[
        bool, Option("--swaps", help="Let unlike particles exchange positions.")
    ] = False,
    pressure: Annotated[
        str | None, Option(help="P/kT, such as 4 or 2e-6/nm^3.", show_default="a fixed volume")
    ] = None,
    insert: Annotated[
        str | None, Option(help="Radii whose chemical potential to measure, such as 0.5,0.7.")
    ] = None,
    engine: Annotated[str, Option(help="Changes only the speed.")] = "auto",
    out: Annotated[Path | None, Option(help="A directory for checkpoints and results.")] = None,
    progress: options.Progress = True,
    as_json: options.AsJson = False,
) -> None:
    """Pack particles or read them, sample them, and print the pressure with its error bar."""
    from packlab_jax.generation.pack import generate_packing, plan_packing, precompile_packing
    from packlab_jax.io.boxes import parse_walls

    command = _format_command(context, _PACK_OPTIONS if start else _FILE_OPTIONS)
    step = options.parse_lengths("--step-size", step_size)
    beta_pressure = options.parse_pressure(pressure)
    if out is not None:
        from packlab_jax.reporting.output_directory import check_directory_unused

        context.with_resource(lock_output_directory(out))
        check_directory_unused(
            out, is_run=True, hint="choose another --out, or see them with resume"
        )
    if start is None:
        plan = plan_packing(
            n,
            packing_fraction,
            radius=options.parse_radii("0.5" if radius is None else radius, n),
            dim=dim,
            periodic=parse_walls(walls, dim),
            aspect=None,
            chains=chains,
            seed=seed,
            method=pack_method,
            defects=defects,
        )
        precompile_packing(plan)
        packing = plan.make_placeholder()
        provenance = {"pack_method": pack_method}
    else:
        from packlab_jax.io.files import read_packing

        packing = read_packing(start, frame, options.parse_read_options(context.params))
        provenance = {"start": str(start), "start_sha256": options.compute_checksum(start)}

    # These load while that compiles.
    from packlab_jax.analysis.observable_binding import make_default_observables
    from packlab_jax.simulation.arguments import SamplingArguments, build_run_config
    from packlab_jax.simulation.driver import precompile_sampler
    from packlab_jax.simulation.run import complete_run

    if frames is None:
        frames = 0 if out is None else _choose_frame_count(packing, chains, sweeps)
    observables = {
        **make_default_observables(packing.box.boundary, pressure is not None),
        **options.make_insertion_observables(insert),
    }
    arguments = SamplingArguments(
        sweeps=sweeps,
        chains=chains,
        seed=seed,
        step_size=step,
        burn_in=burn_in,
        interval=interval,
        measurement_interval=measurement_interval,
        observables=observables,
        frames=frames,
        method=method,
        swaps=swaps,
        pressure=beta_pressure,
        engine=engine,
    )
    if start is None:
        precompile_sampler(packing, arguments)
        packing = generate_packing(plan)
    config, initial_progress = build_run_config(packing, arguments)
    config = config._replace(metadata=config.metadata | provenance | {"command": command})
    with print_resume_hint_on_interrupt(out):
        result = complete_run(config, initial_progress, checkpoint=out, show_progress=progress)
        _report_run(result, out, as_json)


@app.command()
def resume(
    context: typer.Context,
    directory: Annotated[Path, Argument(metavar="DIR", help="The --out of a run.")],
    extend: Annotated[int | None, make_count_option("Further sweeps of each chain.")] = None,
    progress: options.Progress = True,
    as_json: options.AsJson = False,
) -> None:
    """Finish a run that was stopped, or show one that has finished."""
    from packlab_jax.simulation.checkpoint.manager import resolve_checkpoint_directory

    directory = resolve_checkpoint_directory(directory)
    context.with_resource(lock_output_directory(directory))
    with print_resume_hint_on_interrupt(directory):
        result = pj.resume(directory, progress=progress)
        if extend is not None:
            result = result.extend(extend, checkpoint=directory, progress=progress)
        _report_run(result, directory, as_json)


@app.command()
def analyze(
    context: typer.Context,
    file: Annotated[Path, Argument(metavar="FILE", help="GSD, XYZ, LAMMPS, a table, and others.")],
    frame: Annotated[str, Option(help="A number, all, or a range such as 10:20.")] = "-1",
    radius: Annotated[
        str | None, Option(help="One length, or one for each species, such as 0.5,0.7.")
    ] = None,
    file_format: options.FileFormat = None,
    columns: options.FileColumns = None,
    box: options.FileBoxOption = None,
    origin: options.FileOrigin = None,
    walls: options.Walls = None,
    unit: options.FileUnit = None,
    cutoff: Annotated[
        str | None, Option(help="Longest bond, for the order.", show_default="the first shell")
    ] = None,
    out: Annotated[Path | None, Option(help="A directory for the curves and a report.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Print the facts, g(r), S(k) and bond order of a file."""
    from packlab_jax.io.files import count_frames, read_packing
    from packlab_jax.reporting.output_directory import check_directory_unused, write_result_files
    from packlab_jax.reporting.summary import AnalysisSummary

    if out is not None:
        context.with_resource(lock_output_directory(out))
        check_directory_unused(out, is_run=False, hint="choose another --out")
    read_options = options.parse_read_options(context.params)
    packing = read_packing(file, options.parse_frame_selection(frame), read_options)
    provenance: dict[str, Any] = {"file": str(file), "frames": None, "frame": frame}
    with contextlib.suppress(ValueError):  # the frames before a corrupt one can still be analyzed
        provenance["frames"] = count_frames(file, read_options)
    summary = AnalysisSummary(packing, options.parse_lengths("--cutoff", cutoff), provenance)
    try:
        if out is not None:
            write_result_files(out, summary, overwrite=False)
    finally:
        _print_text(summary.to_json() if as_json else _format_analysis(summary))


def _choose_frame_count(packing: "pj.Packing", chains: int, sweeps: int) -> int:
    particles_per_frame = max(chains * packing.positions.shape[-2], 1)
    max_frames = _MAX_PARTICLES_IN_FRAMES // particles_per_frame
    return max(min(_MAX_DEFAULT_FRAMES, sweeps, max_frames), 1)


def _format_command(context: typer.Context, inapplicable: tuple[str, ...]) -> str:
    """Return the command line that repeats the run, less `_UNRECORDED_OPTIONS`.

    Raises:
        ValueError: The user passed one of the `inapplicable` options.
    """
    arguments = ["packlab-jax", "run"]
    for parameter in context.command.params:
        name = str(parameter.name)
        flag = parameter.opts[0]
        value = context.params[name]
        if name in inapplicable:
            source = context.get_parameter_source(name)
            if source is not None and source.name != "DEFAULT":
                relation = "cannot go with" if name in _PACK_OPTIONS else "needs"
                raise ValueError(f"{flag} {relation} --start.")
        elif name not in _UNRECORDED_OPTIONS and value is not None and value is not False:
            arguments += [flag] if value is True else [flag, str(value)]
    return shlex.join(arguments)


def _report_run(result: "pj.Run", directory: Path | None, as_json: bool) -> None:
    """Write the results into `directory`, if there is one, and print them."""
    if directory is None and not as_json:  # which spares the imports below
        _print_text(str(result))
        return
    from packlab_jax.reporting.output_directory import complete_results
    from packlab_jax.reporting.summary import AnalysisSummary

    summary = AnalysisSummary(result)
    # Write first, so that a closed pipe loses no results, and print even if the disk is full.
    try:
        if directory is not None:
            complete_results(directory, summary)
    finally:
        _print_text(summary.to_json() if as_json else str(result))
    if directory is not None:
        typer.echo(f"Results are in {directory}; open report.html.", err=True)


def _print_text(text: str) -> None:
    from packlab_jax.rendering.text_tables import make_printable

    typer.echo(make_printable(text))


def _format_analysis(summary: "AnalysisSummary") -> str:
    """Return the text that `analyze` prints."""
    from packlab_jax.rendering import text_tables

    facts = {name: value for name, value in summary.facts.items() if not name.startswith("version")}
    parts = [text_tables.format_rows(text_tables.make_property_rows(facts), has_titles=False)]
    if summary.estimates:
        parts.append(text_tables.format_rows(summary.estimate_rows))
    parts += summary.peak_descriptions + summary.notes
    if summary.curves:
        parts.append("--json or --out gives the whole curves.")
    return "\n".join(parts)
