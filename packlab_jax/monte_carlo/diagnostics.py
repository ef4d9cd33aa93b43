"""Recording the traces of a Metropolis simulator, with an error bar for one observable."""

import dataclasses
import math
import numbers
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from packlab_jax.core.arguments import check_number, has_units
from packlab_jax.monte_carlo.arguments import attach_meters, check_type, read_count
from packlab_jax.monte_carlo.configuration import PackingConfiguration
from packlab_jax.monte_carlo.metropolis import MetropolisSimulator
from packlab_jax.monte_carlo.result import PackingResult
from packlab_jax.runtime.memory import check_memory_fits
from packlab_jax.stats.blocks import BlockEstimate, estimate_from_blocks
from packlab_jax.stats.convergence import is_drifting
from packlab_jax.stats.reducers import normalize_traces
from packlab_jax.units import Length
from packlab_jax.xla.arithmetic import ceil_divide

_SAMPLE_DTYPE = np.dtype([("sweep", int), ("accepted", int), ("msd", float), ("value", float)])
_PEAK_BYTES_PER_SAMPLE = 200  # includes the report and its temporary arrays


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MetropolisDiagnosticReport:
    """The result of `run_metropolis_diagnostics`, which has an example.

    Traces have one entry per sample, burn-in included. Statistics are None without an observable,
    or if its trace cannot support them. No report proves that the chain is equilibrated.

    Attributes:
        sample_sweeps: The sweep of each sample, counted from the start of the call.
        accepted_move_deltas: The accepted moves since the previous sample.
        rejected_move_deltas: The rejected moves since the previous sample.
        acceptance_rates: The fraction of those moves that were accepted.
        mean_squared_displacements: Unwrapped, from the start of the call, as a quantity in m².
        observable: The observable's trace.
        observable_name: Its label.
        autocorrelation_time: The integrated autocorrelation time τ, in samples.
        effective_sample_size: M/2τ, for M evenly spaced samples after the burn-in.
        block_size: The number of samples per block.
        block_means: The mean of each complete block.
        mean: The mean of `block_means`.
        standard_error: The standard error of `mean`.
        confidence_interval: Student's interval around `mean`.
        burn_in_sweeps: The sweeps that the statistics exclude.
        confidence_level: The nominal coverage of the interval.
        notes: Why statistics are missing or unreliable.
        final_result: The spheres after the last sweep.
    """

    sample_sweeps: Int[np.ndarray, " samples"]
    accepted_move_deltas: Int[np.ndarray, " samples"]
    rejected_move_deltas: Int[np.ndarray, " samples"]
    acceptance_rates: Float[np.ndarray, " samples"]
    mean_squared_displacements: Length
    observable: Float[np.ndarray, " samples"] | None
    observable_name: str | None
    autocorrelation_time: float | None
    effective_sample_size: float | None
    block_size: int | None
    block_means: Float[np.ndarray, " blocks"] | None
    mean: float | None
    standard_error: float | None
    confidence_interval: tuple[float, float] | None
    burn_in_sweeps: int
    confidence_level: float
    notes: tuple[str, ...]
    final_result: PackingResult


class _DiagnosticOptions(NamedTuple):
    """The validated arguments of `run_metropolis_diagnostics`."""

    sweep_count: int
    sample_interval: int
    burn_in_sweeps: int
    observable: Callable[[PackingConfiguration], float] | None
    observable_name: str
    block_size: int | None
    confidence_level: float

    @property
    def production_samples(self) -> slice:
        """The evenly spaced samples after the burn-in. A shorter last interval is excluded."""
        interval = self.sample_interval
        return slice(self.burn_in_sweeps // interval, self.sweep_count // interval)


def run_metropolis_diagnostics(
    simulator: MetropolisSimulator,
    number_of_sweeps: int,
    *,
    sample_interval: int = 10,
    burn_in_sweeps: int = 0,
    observable: Callable[[PackingConfiguration], float] | None = None,
    observable_name: str = "observable",
    block_size: int | None = None,
    confidence_level: float = 0.95,
) -> MetropolisDiagnosticReport:
    """Advance a simulator, record its traces, and estimate the mean of one observable.

    Statistics use the M evenly spaced samples after the burn-in: τ = ½ + Σρ up to the first lag
    with ρ ≤ 0, the effective sample size M/2τ, and Student's interval from block means. An
    exception during the run, Ctrl-C included, has the samples so far in its `report` attribute.

    Args:
        simulator: The simulator to advance.
        number_of_sweeps: The number of sweeps, burn-in included.
        sample_interval: The sweeps between samples; 10 by default. The last sweep is also sampled.
        burn_in_sweeps: The initial sweeps that statistics exclude; 0 by default.
        observable: A function from the simulator's current configuration to one dimensionless
            number. By default there is none, and there are no statistics.
        observable_name: Its label in the report; "observable" by default.
        block_size: The samples per block. By default it is chosen from τ.
        confidence_level: The coverage of the interval; 0.95 by default.

    Returns:
        The traces, the statistics and the final result.

    Raises:
        TypeError: If `simulator` or `observable` has the wrong type, or `observable` does not
            return one real number.
        ValueError: If an argument is out of range, the samples would not fill two blocks or fit in
            memory, or `observable` returns a non-finite value.

    Warns:
        RuntimeWarning: If the blocks are too short for τ.

    Example:
        >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
        >>> positions = [[0, 0, 0], [200, 0, 0]] * pj.ureg.nm
        >>> radii = [50, 30] * pj.ureg.nm
        >>> spheres = pj.monte_carlo.PackingConfiguration.from_arrays(positions, radii, [0, 1])
        >>> options = pj.monte_carlo.MetropolisOptions(maximum_displacement=30 * pj.ureg.nm)
        >>> simulator = pj.monte_carlo.MetropolisSimulator(domain, spheres, options)
        >>> pj.monte_carlo.run_metropolis_diagnostics(simulator, 25).sample_sweeps.tolist()
        [10, 20, 25]
    """
    check_type("simulator", simulator, MetropolisSimulator)
    sweep_count = read_count("number_of_sweeps", number_of_sweeps, ValueError, minimum=1)
    interval = read_count("sample_interval", sample_interval, ValueError, minimum=1)
    burn_in = read_count("burn_in_sweeps", burn_in_sweeps, ValueError, maximum=sweep_count - 1)
    if block_size is not None:
        block_size = read_count("block_size", block_size, ValueError, minimum=1)
    confidence_level = check_number("confidence_level", confidence_level)
    if not 0 < confidence_level < 1:
        raise ValueError(f"confidence_level is {confidence_level}; it must be between 0 and 1.")
    options = _DiagnosticOptions(
        sweep_count, interval, burn_in, observable, observable_name, block_size, confidence_level
    )
    if observable is not None:
        _check_observable_options(options)

    recorder = _TraceRecorder(simulator, options)
    try:
        recorder.record_samples()
        return recorder.build_report(should_warn=True)
    except BaseException as error:
        error.report = recorder.build_report(should_warn=False)  # type: ignore[attr-defined]
        error.add_note(
            f"The {recorder.sample_count:,} samples recorded so far are in this exception's"
            " `report` attribute."
        )
        raise


class _TraceRecorder:
    """Advances a simulator, and can report on the samples recorded so far at any time."""

    def __init__(self, simulator: MetropolisSimulator, options: _DiagnosticOptions) -> None:
        simulator._check_sweep_limit(options.sweep_count)
        self._step_size = simulator._read_step_size()
        capacity = ceil_divide(options.sweep_count, options.sample_interval)
        hint = f"record fewer than {capacity:,} samples, with a longer sample_interval"
        check_memory_fits({hint: _PEAK_BYTES_PER_SAMPLE * capacity})
        self._simulator = simulator
        self._options = options
        self._start = simulator._chain.progress
        self._samples = np.zeros(capacity, _SAMPLE_DTYPE)
        self.sample_count = 0

    def record_samples(self) -> None:
        """Run all sweeps, and record one sample after each interval."""
        options = self._options
        spheres = self._simulator.sphere_configuration
        initial_displacements = self._start.get_displacements()
        for previous_sweep in range(0, options.sweep_count, options.sample_interval):
            sweep = min(previous_sweep + options.sample_interval, options.sweep_count)
            self._simulator._advance_chain(sweep - previous_sweep, self._step_size)
            progress = self._simulator._chain.progress
            displacements = (progress.get_displacements() - initial_displacements).ravel()
            msd = displacements @ displacements / max(spheres.count, 1)
            value = math.nan
            if options.observable is not None:
                value = _read_observable_value(options.observable(spheres), sweep)
            self._samples[self.sample_count] = (sweep, progress.accepted_count, msd, value)
            self.sample_count += 1

    def build_report(self, should_warn: bool) -> MetropolisDiagnosticReport:
        """Summarize the samples. With `should_warn`, short blocks also give a warning."""
        options = self._options
        simulator = self._simulator
        samples = self._samples[: self.sample_count]
        accepted = np.diff(samples["accepted"], prepend=self._start.accepted_count)
        attempted = np.diff(samples["sweep"], prepend=0) * simulator.sphere_configuration.count
        trace = samples["value"][options.production_samples]
        has_observable = options.observable is not None
        blocks = BlockEstimate()
        if has_observable:
            blocks = estimate_from_blocks(trace, options.block_size, options.confidence_level)
        if should_warn and blocks.size and blocks.problem:
            warnings.warn(blocks.problem, RuntimeWarning, stacklevel=3)
        completed_sweeps = simulator._chain.progress.sweep_count - self._start.sweep_count
        return MetropolisDiagnosticReport(
            sample_sweeps=samples["sweep"].copy(),
            accepted_move_deltas=accepted,
            rejected_move_deltas=attempted - accepted,
            acceptance_rates=accepted / np.maximum(attempted, 1),
            mean_squared_displacements=attach_meters(samples["msd"], power=2),
            observable=samples["value"].copy() if has_observable else None,
            observable_name=options.observable_name if has_observable else None,
            autocorrelation_time=blocks.tau,
            effective_sample_size=None if blocks.tau is None else len(trace) / (2 * blocks.tau),
            block_size=blocks.size,
            block_means=blocks.means,
            mean=None if blocks.means is None else float(blocks.means.mean()),
            standard_error=blocks.standard_error,
            confidence_interval=blocks.interval,
            burn_in_sweeps=options.burn_in_sweeps,
            confidence_level=options.confidence_level,
            notes=_collect_notes(trace, blocks, options.burn_in_sweeps),
            final_result=simulator._make_result(completed_sweeps, self._step_size),
        )


def _check_observable_options(options: _DiagnosticOptions) -> None:
    """Raise before the run if it could not produce statistics."""
    if not callable(options.observable):
        raise TypeError(f"observable is {options.observable!r:.60}; it must be a function.")
    sample_count = options.production_samples.stop - options.production_samples.start
    min_samples = 2 * (options.block_size or 1)
    if sample_count < min_samples:
        raise ValueError(
            f"Only {sample_count} evenly spaced samples would follow the burn-in, but two blocks"
            f" need {min_samples}; increase number_of_sweeps, or decrease burn_in_sweeps,"
            " sample_interval or block_size."
        )


def _collect_notes(
    trace: Float[np.ndarray, " samples"], blocks: BlockEstimate, burn_in_sweeps: int
) -> tuple[str, ...]:
    notes = [] if blocks.problem is None else [blocks.problem]
    if blocks.tau is not None and is_drifting(normalize_traces(trace)[None]):
        notes.append(
            f"The trace drifts: it is not stationary after burn_in_sweeps={burn_in_sweeps};"
            " increase burn_in_sweeps."
        )
    return tuple(notes)


def _read_observable_value(value: Any, sweep: int) -> float:
    """Convert what the observable returned after `sweep` to one finite float."""
    if has_units(value):
        value = value.m_as("dimensionless")
    if not isinstance(value, numbers.Real):
        array = np.asarray(value)
        if array.ndim or array.dtype.kind not in "fiub":
            raise TypeError(f"observable returned {value!r:.60}; it must return one real number.")
    if not math.isfinite(value):
        raise ValueError(f"observable returned {value} after sweep {sweep}; it must be finite.")
    return float(value)
