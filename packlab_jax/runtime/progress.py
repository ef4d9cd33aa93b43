"""The progress bar."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress

ProgressCallback = Callable[[float], None]  # takes the amount of work just completed
StageFactory = Callable[[str, int], ProgressCallback]  # takes a stage's name and its total work


@contextlib.contextmanager
def open_progress_bar(is_visible: bool | None) -> Iterator[StageFactory]:
    """Show a bar on standard error, and yield the function that starts each of its stages.

    If `is_visible` is None, the bar is visible only in a terminal or a notebook.
    """
    console = Console(stderr=True)
    if is_visible is None:
        is_visible = console.is_terminal or console.is_jupyter
    if not is_visible:
        yield _start_hidden_stage
        return
    with Progress(console=console, redirect_stdout=False, transient=console.is_terminal) as bar:
        task = bar.add_task("Compiling", total=None)

        def start_stage(name: str, total: int) -> ProgressCallback:
            bar.reset(task, description=name, total=total)
            return lambda amount: bar.advance(task, amount)

        yield start_stage


def _start_hidden_stage(name: str, total: int) -> ProgressCallback:
    return lambda amount: None
