"""Taking a run from any point to its end: step tuning, burn-in and production."""

import contextlib
import dataclasses
import importlib
import json
import logging
from collections.abc import Iterator

from packlab_jax.io.atomic import PathLike
from packlab_jax.kernels.event_chain import EventChain
from packlab_jax.packing import Packing, make_unchecked_state
from packlab_jax.runtime.devices import Hardware
from packlab_jax.runtime.distributed import Hosts
from packlab_jax.runtime.progress import StageFactory, open_progress_bar
from packlab_jax.simulation.arguments import SamplingArguments, build_run_config
from packlab_jax.simulation.burn_in import run_burn_in, tune_step_size
from packlab_jax.simulation.checkpoint.archive import Archive
from packlab_jax.simulation.checkpoint.manager import (
    CheckpointManager,
    resolve_checkpoint_directory,
)
from packlab_jax.simulation.execution.chain_scheduler import ChainScheduler
from packlab_jax.simulation.execution.chunk_planner import PhaseSchedule
from packlab_jax.simulation.execution.compiled_sampler import CompiledSampler, compile_sampler
from packlab_jax.simulation.monitor import bind_monitor
from packlab_jax.simulation.moves.run_kernel import RunKernel
from packlab_jax.simulation.run_config import RunConfig, RunProgress, check_run_memory


def run_remaining_sweeps(
    config: RunConfig,
    progress: RunProgress,
    *,
    checkpoint: PathLike | None,
    show_progress: bool | None,
    loaded_archive: Archive | None,
) -> RunProgress:
    """Return the final progress. If `checkpoint` holds this run, it replaces `progress`.

    `loaded_archive` is the content of `checkpoint`, if the caller has already read it.
    """
    hardware = Hardware.from_environment()
    directory = None if checkpoint is None else resolve_checkpoint_directory(checkpoint)
    _check_same_on_all_hosts(hardware.hosts, config, progress, directory is not None)
    if progress.production_sweeps == config.options.sweeps:
        return progress
    _check_user_code_is_bound(config)
    check_run_memory(config.options, config.start, len(config.start), config.observables.values())
    manager = None
    if directory is not None:
        manager = CheckpointManager(directory, config, hardware.hosts)
        progress = manager.restore_or_save(progress, loaded_archive)
    if progress.production_sweeps == config.options.sweeps:
        return progress
    with open_progress_bar(show_progress) as start_stage:
        return _run_phases(config, progress, hardware, manager, start_stage)


def precompile_sampler(placeholder: Packing, arguments: SamplingArguments) -> None:
    """On a CPU, start compiling the sampler for a start that does not exist yet.

    `placeholder` is one configuration with its radii, species and box, and any positions inside
    that box. Invalid `arguments` are ignored here, and raise when the run is built.
    """
    hardware = Hardware.from_environment()
    if not hardware.is_cpu_program:  # the program depends on the chains and on the free memory
        return
    with contextlib.suppress(ValueError, TypeError):
        arguments = dataclasses.replace(arguments, chains=1)
        config, progress = build_run_config(placeholder, arguments, make_unchecked_state)
        _start_sampler_compilation(config, progress, _build_kernel(config, progress), hardware)


def _check_same_on_all_hosts(
    hosts: Hosts, config: RunConfig, progress: RunProgress, has_checkpoint: bool
) -> None:
    options = dataclasses.asdict(config.options)
    del options["seed"]  # the keys depend on it
    options["frames"] = options.pop("initial_frames")
    kernel = None
    if config.kernel is not None:
        code_digests = [each.code_digest for each in config.kernel.fingerprints]
        kernel = json.dumps([config.kernel.description, code_digests])
    hosts.check_same_arguments(
        start=progress.states,
        seed=config.keys,
        kernel=kernel,
        **{name: str(value) for name, value in options.items()},
        step_size=progress.steps if progress.is_tuned else None,
        observables=[(name, each.description) for name, each in config.observables.items()],
        checkpoint=progress.completed_sweeps if has_checkpoint else None,
    )


def _check_user_code_is_bound(config: RunConfig) -> None:
    """Raise if a restored run lacks a function that only the caller can supply."""
    if names := [name for name, each in config.observables.items() if each.is_absent]:
        raise ValueError(
            f"The run measures {', '.join(map(repr, names))}, and your own functions are not"
            f" stored; pass them again from Python, as in observables={{{names[0]!r}: ...}}."
        )
    if config.kernel is not None and config.kernel.run_kernel is None:
        raise ValueError(
            "The run was started with a kernel, which is not stored; pass it again from Python,"
            " as in kernel=..."
        )


def _build_kernel(config: RunConfig, progress: RunProgress) -> RunKernel:
    options = config.options
    kernel = config.kernel.run_kernel if config.kernel else None
    if kernel is None:
        assert options.method is not None
        kernel = RunKernel.from_shorthand(
            options.method, progress.steps, config.engine, options.swaps, options.pressure
        )
    return kernel.specialize_for_states(progress.states)


def _start_sampler_compilation(
    config: RunConfig, progress: RunProgress, kernel: RunKernel, hardware: Hardware
) -> CompiledSampler:
    with hardware.configure_tracing():
        observables = bind_monitor(config.start), *config.observables.values()
    sampler = compile_sampler(progress.states, kernel, observables, hardware)
    importlib.import_module("scipy.fft")  # the estimates need it, and it loads during compilation
    return sampler


def _run_phases(
    config: RunConfig,
    progress: RunProgress,
    hardware: Hardware,
    manager: CheckpointManager | None,
    start_stage: StageFactory,
) -> RunProgress:
    """Compile, and run whichever of tuning, burn-in and production have not finished."""
    kernel = _build_kernel(config, progress)
    if kernel.select_moves(EventChain) and not hardware.is_cpu_program:
        logging.getLogger(__name__).warning(
            'method="event_chain" is serial, and on an accelerator every collision waits for the'
            ' host. Use method="metropolis", or the CPU: `with jax.default_device("cpu"):`.'
        )
    sampler = _start_sampler_compilation(config, progress, kernel, hardware)
    sampler.program.compilation.wait_for_executable()
    if not progress.is_tuned:
        kernel = tune_step_size(sampler, kernel, progress.states, config, start_stage)
        progress = progress._replace(steps=kernel.get_steps(), is_tuned=True)

    @contextlib.contextmanager
    def capture_progress() -> Iterator[RunProgress]:
        # `progress` is read at the time of the call, so it includes a finished burn-in.
        with scheduler.take_snapshot() as snapshot:
            yield progress._replace(
                states=snapshot.states,
                completed_sweeps=scheduler.completed_sweeps,
                unfinished=snapshot.buffer,
            )

    scheduler = ChainScheduler(
        sampler,
        progress.states,
        config.keys,
        completed_sweeps=progress.completed_sweeps,
        unfinished=progress.unfinished,
        on_check_in=(lambda: manager.save_if_due(capture_progress)) if manager else None,
    )
    with manager.defer_signals() if manager else contextlib.nullcontext():
        if progress.burn_in_samples is None:
            burn_in = run_burn_in(scheduler, kernel, config, start_stage)
            scheduler.reset_displacements()
            progress = progress._replace(
                burn_in_samples=burn_in.samples, is_burn_in_unfinished=burn_in.is_unfinished
            )
        progress = _run_production(scheduler, kernel, config, progress, start_stage)
        if manager:
            manager.save_if_due(lambda: contextlib.nullcontext(progress), is_final=True)
    return progress


def _run_production(
    scheduler: ChainScheduler,
    kernel: RunKernel,
    config: RunConfig,
    progress: RunProgress,
    start_stage: StageFactory,
) -> RunProgress:
    """Run the sweeps that `progress.production` lacks, and append them to it."""
    options = config.options
    phase = PhaseSchedule(
        options.sweeps - progress.production_sweeps,
        measurement_interval=options.measurement_interval or options.interval,
        thinning=options.thinning,
        frame_sweeps=options.list_frame_sweeps(after=progress.production_sweeps),
        previous_sweeps=progress.production_sweeps,
    )
    report = start_stage("Sampling", phase.sweeps * scheduler.chain_count)
    production = scheduler.run_phase(kernel, phase, report, progress.production)
    if progress.production is not None:
        production = progress.production.concatenate_with(production)
    return progress._replace(
        states=scheduler.gather_states(),
        completed_sweeps=scheduler.completed_sweeps,
        production=production,
        unfinished=None,
    )
