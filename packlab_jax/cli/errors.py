"""Reporting of errors and interruptions as one line on standard error."""

import contextlib
import io
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import typer
from typer.core import TyperGroup

_EXIT_FAILURE = 1
_EXIT_INVALID_INPUT = 2
_INVALID_PATH_ERRORS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)


class _ErrorReport(NamedTuple):
    message: str
    exit_status: int


class ErrorReportingGroup(TyperGroup):
    """A command group that prints any exception as one line, and exits with status 1 or 2."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        options["standalone_mode"] = False  # so that the parser's errors propagate too
        if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a redirected one is not UTF-8
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            exit_status = super().main(*arguments, **options)
        except Exception as error:
            if os.environ.get("PACKLAB_JAX_TRACEBACK"):
                raise
            report = _describe_error(error)
            typer.echo(f"Error: {' '.join(report.message.split())}", err=True)
            exit_status = report.exit_status
        sys.exit(exit_status)


def _describe_error(error: Exception) -> _ErrorReport:
    if hasattr(error, "format_message"):  # a usage error, whose classes typer keeps private
        return _ErrorReport(error.format_message(), _EXIT_INVALID_INPUT)
    if isinstance(error, OSError):
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        is_invalid_path = isinstance(error, _INVALID_PATH_ERRORS)
        exit_status = _EXIT_INVALID_INPUT if is_invalid_path else _EXIT_FAILURE
        return _ErrorReport(message or str(error), exit_status)
    if isinstance(error, ValueError | TypeError):
        return _ErrorReport(str(error), _EXIT_INVALID_INPUT)
    message = f"{type(error).__name__}: {error} (PACKLAB_JAX_TRACEBACK=1 shows the traceback)"
    return _ErrorReport(message, _EXIT_FAILURE)


@contextlib.contextmanager
def print_resume_hint_on_interrupt(output_directory: Path | None) -> Iterator[None]:
    """If the block is interrupted and has saved a checkpoint, print the command that resumes it."""
    from packlab_jax.simulation.checkpoint import archive  # imports JAX

    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if output_directory is not None and archive.has_archive(output_directory):
            command = shlex.join(["packlab-jax", "resume", str(output_directory)])
            typer.echo(f"Interrupted. To resume: {command}", err=True)
        raise
