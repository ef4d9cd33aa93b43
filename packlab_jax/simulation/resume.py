"""`resume`: from a checkpoint to its run."""

from collections.abc import Callable
from typing import Any

from packlab_jax.analysis.bound_observable import Observables
from packlab_jax.io.atomic import PathLike
from packlab_jax.runtime.devices import share_errors_across_hosts
from packlab_jax.simulation.checkpoint import schema
from packlab_jax.simulation.checkpoint.manager import load_checkpoint, resolve_checkpoint_directory
from packlab_jax.simulation.run import Run, complete_run
from packlab_jax.simulation.user_code import rebind_user_code


@share_errors_across_hosts()
def resume(
    checkpoint: PathLike,
    *,
    observables: Observables | None = None,
    kernel: Callable[..., Any] | None = None,
    progress: bool | None = None,
) -> Run:
    """Finish the `sample` or `extend` that was saving to a directory, or open its result.

    The result equals that of an uninterrupted run bit for bit, on any number of cores.

    Args:
        checkpoint: The directory that the run saved to.
        observables: Your own functions among the run's observables. They are not stored, so they
            are needed if sweeps remain.
        kernel: The `kernel` that `sample` was given, which is likewise needed if sweeps remain.
        progress: Whether to show a progress bar. Default: in a terminal or notebook.

    Returns:
        The finished `Run`.

    Raises:
        FileNotFoundError: The directory holds no checkpoint.
        ValueError: The checkpoint is corrupt or of a later format, or `observables` or `kernel`
            is missing or differs from the run's.

    Example:
        >>> run = pj.sample(pj.pack(32, 0.3, chains=4), 200, checkpoint="fluid")
        >>> pj.resume("fluid").sweeps
        200
    """
    archive = load_checkpoint(resolve_checkpoint_directory(checkpoint))
    run_progress = schema.restore_progress(archive)
    config = rebind_user_code(schema.restore_config(archive), run_progress, observables, kernel)
    return complete_run(
        config,
        run_progress,
        checkpoint=checkpoint,
        show_progress=progress,
        loaded_archive=archive,
    )
