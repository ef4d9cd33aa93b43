"""Validating the arguments of `sample`, and turning them into a `RunConfig`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from packlab_jax import units
from packlab_jax.analysis.bound_observable import Observables
from packlab_jax.analysis.observable_binding import bind_observables
from packlab_jax.chains.run import DEFAULT_INTERVAL, MAX_SWEEPS, check_interval
from packlab_jax.chains.tuning import estimate_initial_step
from packlab_jax.core.arguments import (
    check_choice,
    check_count,
    check_positive,
    has_units,
    read_positive_number,
)
from packlab_jax.core.quantities import convert_to_unit
from packlab_jax.generation.pack import DEFAULT_CHAINS
from packlab_jax.kernels.base import Move
from packlab_jax.kernels.engines.selection import Engine
from packlab_jax.kernels.event_chain import EventChain
from packlab_jax.kernels.metropolis import MAX_STEP_SPECIES
from packlab_jax.packing import Packing, make_host_state, strip_units
from packlab_jax.packing_updates import get_idle_run_counts, get_provenance
from packlab_jax.provenance import History
from packlab_jax.runtime.devices import Hardware
from packlab_jax.runtime.seeds import derive_chain_keys, fingerprint_start
from packlab_jax.simulation.diagnostics.scales import Scales, has_unlike_particles
from packlab_jax.simulation.moves.kernel_argument import KernelArgument
from packlab_jax.simulation.moves.registry import METHODS
from packlab_jax.simulation.moves.run_kernel import RunKernel
from packlab_jax.simulation.run_config import (
    RunConfig,
    RunProgress,
    SamplingOptions,
    check_run_memory,
    get_library_versions,
)
from packlab_jax.states.state import State
from packlab_jax.xla.platforms import is_x64_enabled

MAX_PHASE_SWEEPS = MAX_SWEEPS // 2  # each of the burn-in and the production
_MAX_DEFAULT_DRAWS = 10_000

# The arguments that `kernel` replaces, and how a kernel expresses each.
_KERNEL_EQUIVALENTS = {
    "method": "metropolis(step_size) or event_chain(step_size)",
    "step_size": "metropolis(step_size) or event_chain(step_size)",
    "swaps": "swap()",
    "pressure": "volume_move(pressure)",
    "engine": "metropolis(step_size, engine)",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingArguments:
    """The arguments of `sample` that define a run, as the caller gave them."""

    sweeps: int
    chains: int | None = None
    seed: int = 0
    step_size: units.Length | None = None
    burn_in: int | None = None
    interval: int | None = None
    measurement_interval: int | None = None
    observables: Observables | None = None
    frames: int = 0
    method: str = "metropolis"
    swaps: bool = False
    pressure: Any = None
    kernel: Any = None
    engine: str = "auto"


def build_run_config(
    start: Packing,
    arguments: SamplingArguments,
    make_states: Callable[[Packing], State] = make_host_state,
) -> tuple[RunConfig, RunProgress]:
    """Validate `arguments`, and return the run's configuration and its initial progress."""
    chain_count = _count_chains(start, arguments.chains)
    options = _resolve_options(start, arguments)
    check_run_memory(options, start, chain_count, ())  # before the start is copied

    provenance = get_provenance(start)
    states = make_states(start)
    if not start.shape:
        copy_indices = np.zeros(chain_count, int)
        start = start[None][copy_indices]
        states = states.chains(None).chains(copy_indices)
    scales = Scales.from_states(states)

    with Hardware.from_environment().configure_tracing():
        kernel_argument = None
        if arguments.kernel is not None:
            kernel_argument = KernelArgument.from_argument(arguments.kernel, states.chains(0))
        if kernel_argument and kernel_argument.run_kernel:
            kernel = kernel_argument.run_kernel
            options = _describe_built_in_moves(options, kernel)
        else:
            steps = _resolve_steps(arguments, start, scales)
            kernel = RunKernel.from_shorthand(
                arguments.method, steps, arguments.engine, options.swaps, options.pressure
            )
        _check_moves(kernel, states, options)
        observables = bind_observables(arguments.observables, start, options.pressure is not None)

    step_size = arguments.step_size
    if step_size is not None:
        step_size = units.attach_unit(*units.split_unit("step_size", step_size))
    start_fingerprints = map(fingerprint_start, states.grid, get_idle_run_counts(start))
    config = RunConfig(
        start=start,
        start_grid=np.asarray(states.grid),
        start_history=provenance.history if provenance else History(),
        scales=scales,
        keys=derive_chain_keys(options.seed, "sample", start_fingerprints),
        options=options,
        step_size=step_size,
        engine=arguments.engine,
        kernel=kernel_argument,
        observables=observables,
        metadata={"versions": get_library_versions()},
    )
    is_tuned = step_size is not None or kernel_argument is not None
    return config, RunProgress(states, kernel.get_steps(), is_tuned)


def _resolve_options(start: Packing, arguments: SamplingArguments) -> SamplingOptions:
    sweeps = check_count("sweeps", arguments.sweeps, minimum=1, maximum=MAX_PHASE_SWEEPS)
    burn_in = arguments.burn_in
    if burn_in is not None:
        burn_in = check_count("burn_in", burn_in, maximum=MAX_PHASE_SWEEPS)
    interval, measurement_interval = _resolve_intervals(
        sweeps, arguments.interval, arguments.measurement_interval
    )
    check_choice("method", arguments.method, tuple(METHODS))
    Engine(arguments.engine)  # raises for an unknown name
    if arguments.kernel is not None:
        _check_no_shorthand(arguments)
    return SamplingOptions(
        seed=check_count("seed", arguments.seed),
        sweeps=sweeps,
        initial_sweeps=sweeps,
        burn_in=burn_in,
        interval=interval,
        measurement_interval=None if measurement_interval == interval else measurement_interval,
        initial_frames=check_count("frames", arguments.frames, maximum=sweeps),
        x64=is_x64_enabled(),
        method=arguments.method,
        swaps=_resolve_swaps(arguments.swaps, start),
        pressure=_resolve_pressure(arguments.pressure, start),
    )


def _check_no_shorthand(arguments: SamplingArguments) -> None:
    """Raise if an argument that `kernel` replaces differs from its default."""
    defaults = SamplingArguments(sweeps=arguments.sweeps)
    for name, equivalent in _KERNEL_EQUIVALENTS.items():
        value = getattr(arguments, name)
        default = getattr(defaults, name)
        if value is not None and (default is None or value != default):
            raise ValueError(
                f"{name}={value!r:.60} cannot be combined with kernel; omit it, and compose the"
                f" kernel with {equivalent}."
            )


def _describe_built_in_moves(options: SamplingOptions, kernel: RunKernel) -> SamplingOptions:
    """Return `options` with the `method`, `swaps` and `pressure` that `kernel` amounts to."""
    moves = kernel.select_moves(Move).values()
    pressures = {move.get_pressure() for move in moves} - {None}
    if len(pressures) > 1:
        raise ValueError(
            f"kernel has volume moves at the pressures {sorted(pressures)}, which together keep no"
            " distribution; give all the same pressure."
        )
    return dataclasses.replace(
        options,
        method=kernel.method,
        swaps=any(move.exchanges_particles for move in moves),
        pressure=next(iter(pressures), None),
    )


def _check_moves(kernel: RunKernel, states: State, options: SamplingOptions) -> None:
    for move in kernel.select_moves(Move).values():
        move.check_states(states)
    # Collisions are summed on the device for a whole interval; other counts only for a chunk.
    for move in kernel.select_moves(EventChain).values():
        check_interval(options.measurement_interval or options.interval, move, states)


def _resolve_intervals(
    sweeps: int, interval: int | None, measurement_interval: int | None
) -> tuple[int, int]:
    """Return both intervals, validated and with their defaults."""
    if measurement_interval is not None:
        measurement_interval = check_count(
            "measurement_interval", measurement_interval, minimum=1, maximum=sweeps
        )
    if interval is None:
        measurement_interval = measurement_interval or min(sweeps, DEFAULT_INTERVAL)
        thinning = math.ceil(sweeps / measurement_interval / _MAX_DEFAULT_DRAWS)
        return thinning * measurement_interval, measurement_interval
    interval = check_count("interval", interval, minimum=1, maximum=sweeps)
    measurement_interval = measurement_interval or interval
    if interval % measurement_interval:
        raise ValueError(
            f"measurement_interval is {measurement_interval}; it must divide interval={interval}."
        )
    return interval, measurement_interval


def _count_chains(start: Packing, chains: int | None) -> int:
    if not isinstance(start, Packing):
        raise TypeError(
            f"start is a {type(start).__name__}; give a Packing, such as pack(...) or run.final."
        )
    if len(start.shape) > 1:
        raise ValueError(
            f"start has shape {start.shape}, (chains, frames); pick one frame, as in start[:, -1]."
        )
    if chains is None:
        chains = len(start) if start.shape else DEFAULT_CHAINS
    chains = check_count("chains", chains, minimum=1)
    if start.shape and chains != len(start):
        raise ValueError(
            f"chains is {chains}, but start is a stack of {len(start)};"
            " omit chains, or pass start[0]."
        )
    return chains


def _resolve_swaps(swaps: Any, start: Packing) -> bool:
    if not isinstance(swaps, bool | np.bool):
        raise TypeError(f"swaps is {swaps!r:.60}; give True or False.")
    arrays = strip_units(start)
    if swaps and not has_unlike_particles(arrays.radii, arrays.species):
        raise ValueError(
            "swaps=True requires at least two distinct radii or species, but all particles are"
            " alike."
        )
    return bool(swaps)


def _resolve_pressure(pressure: Any, start: Packing) -> float | None:
    """Return βP as a number in the unit of the radii."""
    if pressure is None:
        return None
    if has_units(pressure) and "[mass]" in pressure.dimensionality:
        raise TypeError(f"pressure is in {pressure.units}, but it is βP; divide it by kT.")
    magnitude = convert_to_unit("pressure", pressure, start.unit, -start.box.boundary.dim)
    magnitude = read_positive_number("pressure", magnitude)
    return float(f"{magnitude:.15g}")  # drops the rounding error of the unit conversion


def _resolve_steps(
    arguments: SamplingArguments, start: Packing, scales: Scales
) -> Float[np.ndarray, "..."]:
    """Return the caller's step or a first guess, for each species if the method supports that."""
    species_count = int(start.species.max()) + 1
    has_species_steps = (
        METHODS[arguments.method].supports_species_steps and 1 < species_count <= MAX_STEP_SPECIES
    )
    shape = (species_count,) if has_species_steps else ()
    if arguments.step_size is None:
        guess = estimate_initial_step(scales.diameter, scales.packing_fraction, scales.dim)
        return np.full(shape, guess)
    steps, unit = units.split_unit("step_size", arguments.step_size)
    units.check_consistent_units(step_size=unit, start=start.unit)
    check_positive("step_size", steps)
    steps = steps * units.compute_conversion_factor(unit, start.unit)
    if steps.ndim == 1 and steps.size > species_count:
        raise ValueError(
            f"step_size has {steps.size} entries for {species_count} species; give one length,"
            " or one for each species (not for each axis or particle)."
        )
    return steps if steps.ndim else np.full(shape, steps)
