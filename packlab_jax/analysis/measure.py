"""`measure`: observables on stored configurations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
from jaxtyping import Array

from packlab_jax import units
from packlab_jax.analysis import estimation
from packlab_jax.analysis.bound_observable import BoundObservable
from packlab_jax.analysis.observable_binding import bind_observables
from packlab_jax.observables.base import Observable
from packlab_jax.packing import Packing, check_no_overlaps, make_unchecked_state, select_rows
from packlab_jax.packing_updates import get_provenance
from packlab_jax.runtime.batching import BatchedProgram, compile_batched, fit_batch_to_memory
from packlab_jax.runtime.devices import Hardware
from packlab_jax.runtime.memory import SCRATCH_BYTES_PER_PARTICLE, check_memory_fits
from packlab_jax.runtime.program_cache import AbstractTree, cache_programs
from packlab_jax.runtime.thread_pool import Job, run_jobs
from packlab_jax.states.state import State
from packlab_jax.stats.block_accumulator import (
    BlockAccumulator,
    choose_block_count,
    estimate_from_accumulator,
)
from packlab_jax.stats.convergence import FALSE_ALARM, MIN_CHAINS
from packlab_jax.stats.estimate import Estimate
from packlab_jax.xla.arithmetic import ceil_divide

_BYTES_PER_BLOCK_SUM = 48  # with the temporaries of the estimate
_CPU_BATCH_PARTICLES = 2**13
_MAX_CPU_BATCH_SIZE = 64
_VALUES_PER_PARTICLE = 64  # this many output values weigh as much as a particle in a batch
_MAX_COMPARED_COUNT = 256  # of rows and of particles, in the test for a time series


def measure(packings: Packing, observable: Callable[[State], Any]) -> Estimate:
    """Estimate the mean of `observable` over stored configurations.

    Chains are independent, and the frames of each correlated. A stack from `pack` or `sample`
    records which is which, however it is indexed, and whether its run was in equilibrium. For any
    other stack, the error bar is for whatever ensemble it comes from.

    It uses all cores or devices of this process.

    Args:
        packings: One configuration, a stack of chains, or a stack shaped (chains, frames).
        observable: One from `observables`, or a JAX function from one `State` to one array.

    Returns:
        An `Estimate` in the unit of `packings`. For a curve it is a `Curve`, with `x` and `plot`.

    Raises:
        TypeError: If `packings` is not a `Packing`, or `observable` is not such a function.
        ValueError: If `packings` is empty, or the observable is not defined in its box. Only the
            pressures and `contact_value` reject overlaps.
        MemoryError: If the measurement would not fit in memory.

    Example:
        >>> start = pj.pack(32, 0.3, chains=4)
        >>> round(pj.measure(start, pj.observables.packing_fraction()).mean, 3)
        0.3
    """
    if not isinstance(packings, Packing):
        raise TypeError(f"packings is {packings!r:.60}; give a Packing, such as run.frames.")
    packings = _arrange_by_chain(packings)
    hardware = Hardware.from_environment().to_single_host()
    bound = _bind_observable(packings, observable, hardware)
    return _complete_estimate(packings, bound, _estimate_observable(packings, bound, hardware))


def measure_jointly(packings: Packing, observable: Observable) -> list[Estimate]:
    """`measure` for each value of an observable whose values are separate scalars."""
    packings = _arrange_by_chain(packings)
    hardware = Hardware.from_environment().to_single_host()
    bound = _bind_observable(packings, observable, hardware)
    accumulator = _make_accumulator(packings, bound)
    _evaluate_batches(packings, bound, hardware, _make_batch_handler(packings, accumulator))
    columns = map(accumulator.select_value, range(*bound.value_type.shape))
    estimates = (estimate_from_accumulator(column, None) for column in columns)
    return [_complete_estimate(packings, bound, estimate) for estimate in estimates]


def _complete_estimate(packings: Packing, bound: BoundObservable, result: Estimate) -> Estimate:
    """`result` with its unit, and any verdict on the run that `packings` come from."""
    if (provenance := get_provenance(packings)) is not None:
        chain_count, _ = _count_chains_and_frames(packings)
        sweeps = int(np.ptp(provenance.sweeps))
        result = estimation.apply_assessment(
            bound, result, provenance.assessment, chain_count, sweeps
        )
    return estimation.attach_units(bound, result, packings)


def measure_each(packings: Packing, observable: Callable[[State], Any]) -> np.ndarray:
    """The value of every configuration, without its unit, along one axis."""
    hardware = Hardware.from_environment().to_single_host()
    bound = _bind_observable(packings, observable, hardware)
    return bound.extract_trace(_collect_values(packings, bound, hardware))


def _count_chains_and_frames(packings: Packing) -> tuple[int, int]:
    return math.prod(packings.shape[:1]), math.prod(packings.shape[1:])


def _estimate_observable(
    packings: Packing, observable: BoundObservable, hardware: Hardware
) -> Estimate:
    """The estimate without its unit, from sums over blocks of each chain's frames."""
    accumulator = _make_accumulator(packings, observable)
    accumulate_batch = _make_batch_handler(packings, accumulator)
    burn_in = None
    if _depends_on_shared_waves(observable, packings):
        # An empty burn-in requires the frames to span many autocorrelation times.
        chain_count, *shape = accumulator.squares.shape
        burn_in = BlockAccumulator.from_shape(chain_count, 0, tuple(shape))

    def estimate_all_rows(values: np.ndarray) -> Estimate:
        accumulate_batch(0, values)
        return estimate_from_accumulator(accumulator, burn_in)

    if observable.is_log_of_ratio:
        values = _collect_values(packings, observable, hardware)
        return estimation.estimate_log_ratio(estimate_all_rows, values)
    _evaluate_batches(packings, observable, hardware, accumulate_batch)
    return estimation.estimate_accumulated_values(observable, accumulator, burn_in, packings)


def _make_accumulator(packings: Packing, observable: BoundObservable) -> BlockAccumulator:
    chain_count, frame_count = _count_chains_and_frames(packings)
    value_shape = observable.value_type.shape
    block_count = choose_block_count(chain_count, frame_count, value_shape)
    sum_count = chain_count * block_count * math.prod(value_shape)
    check_memory_fits({"measure fewer chains, bins or species": _BYTES_PER_BLOCK_SUM * sum_count})
    shape = () if observable.is_log_of_ratio else value_shape
    return BlockAccumulator.from_shape(chain_count, block_count, shape)


def _make_batch_handler(
    packings: Packing, accumulator: BlockAccumulator
) -> Callable[[int, np.ndarray], None]:
    """A function that adds the values of consecutive rows of `packings` to `accumulator`."""
    _, frame_count = _count_chains_and_frames(packings)

    def accumulate_batch(first_row: int, batch_values: np.ndarray) -> None:
        for row, values in enumerate(batch_values, first_row):
            chain, frame = divmod(row, frame_count)
            accumulator.add_draw(chain, frame, frame_count, values)

    return accumulate_batch


def _depends_on_shared_waves(observable: BoundObservable, packings: Packing) -> bool:
    """Whether the chains inherit long waves from one start, and `observable` may measure them."""
    provenance = get_provenance(packings)
    if provenance is None or not provenance.assessment.shares_long_waves:
        return False
    return bool(observable.is_user_defined or observable.function.depends_on_long_waves)


def _arrange_by_chain(packings: Packing) -> Packing:
    """The stack as (chains) or (chains, frames). If its rows share a chain, it is one sequence."""
    if not math.prod(packings.shape):
        raise ValueError(f"packings has shape {packings.shape}: there is nothing to measure.")
    provenance = get_provenance(packings)
    if provenance is None or not packings.shape:
        is_sequence = len(packings.shape) == 1 and _is_time_series(packings)
        return packings[None] if is_sequence else packings
    chain_indices = provenance.chains.reshape(len(packings), -1)
    is_each_row_one_chain = (chain_indices == chain_indices[:, :1]).all()
    if is_each_row_one_chain and len(np.unique(chain_indices)) == len(packings):
        return packings
    order = np.argsort(chain_indices.ravel(), kind="stable")
    return packings[np.unravel_index(order[None], packings.shape)]


def _is_time_series(stack: Packing) -> bool:
    """Whether adjacent rows are more alike than distant ones, by Student's two-sample test."""
    row_count = len(stack)
    if row_count < MIN_CHAINS:
        return False
    centers, _ = units.split_unit("positions", stack.positions[:, :_MAX_COMPARED_COUNT])

    def compute_row_distances(lag: int) -> np.ndarray:
        rows = np.arange(0, row_count - lag, ceil_divide(row_count, _MAX_COMPARED_COUNT))
        # The median ignores the few particles that cross a periodic face.
        return np.median(abs(centers[rows + lag] - centers[rows]), (1, 2))

    near = compute_row_distances(1)
    far = compute_row_distances(row_count // 2)
    degrees_of_freedom = len(near) + len(far) - 2
    variance = (len(near) * near.var() + len(far) * far.var()) / degrees_of_freedom
    error = np.sqrt(variance * (1 / len(near) + 1 / len(far)))
    critical_value = scipy.special.stdtrit(degrees_of_freedom, 1 - FALSE_ALARM)
    return bool(far.mean() - near.mean() > critical_value * error)


def _bind_observable(packings: Packing, observable: Any, hardware: Hardware) -> BoundObservable:
    if not callable(observable):
        raise TypeError(
            f"observable is {observable!r:.60}; it must be a function of a State, such as"
            " observables.pair_correlation()."
        )
    particle_count = packings.positions.shape[-2]
    check_memory_fits({"use fewer particles": 2 * SCRATCH_BYTES_PER_PARTICLE * particle_count})
    with hardware.configure_tracing():
        return bind_observables({"observable": observable}, packings)["observable"]


def _collect_values(
    packings: Packing, observable: BoundObservable, hardware: Hardware
) -> np.ndarray:
    """The values of every configuration, along one axis."""
    batches: dict[int, np.ndarray] = {}
    _evaluate_batches(packings, observable, hardware, batches.__setitem__)
    return np.concatenate([batches[first_row] for first_row in sorted(batches)])


def _evaluate_batches(
    packings: Packing,
    observable: BoundObservable,
    hardware: Hardware,
    handle_batch: Callable[[int, np.ndarray], None],
) -> None:
    """Call `handle_batch(first_row, values)` for each batch, without copying the whole stack."""
    row_count = math.prod(packings.shape)
    particle_count = packings.positions.shape[-2]
    worker_bytes = observable.scratch_bytes_per_particle * particle_count
    check_memory_fits({"use fewer particles": worker_bytes * min(row_count, hardware.worker_count)})
    abstract_state = AbstractTree.from_tree(make_unchecked_state(select_rows(packings, 0)))
    compile_program = functools.partial(_compile_observable, abstract_state, observable, hardware)
    row_cost = max(particle_count, math.prod(observable.value_type.shape) // _VALUES_PER_PARTICLE)
    cpu_batch_size = int(np.clip(_CPU_BATCH_PARTICLES // row_cost, 1, _MAX_CPU_BATCH_SIZE))
    with hardware.configure_tracing():
        program = fit_batch_to_memory(
            compile_program, hardware, row_count, particle_count, cpu_batch_size
        )

    def evaluate_batch(rows: slice) -> Job:
        states = make_unchecked_state(select_rows(packings, rows))
        count = rows.stop - rows.start
        _, values = program(program.load_batch(states), count, ())
        yield rows.start, program.unload_batch(values, count)

    if observable.reads_contacts:
        check_no_overlaps(packings)
    jobs = map(evaluate_batch, program.plan_groups(row_count))
    run_jobs(jobs, hardware.worker_count, lambda result: handle_batch(*result))


@cache_programs
def _compile_observable(
    abstract_state: AbstractTree,
    observable: BoundObservable,
    hardware: Hardware,
    chains_per_device: int,
) -> BatchedProgram:
    def evaluate_chain(state: State, _: Any) -> tuple[State, Array]:
        return state, observable.compute_values(state)

    return compile_batched(
        evaluate_chain, abstract_state.to_tree(), (), hardware, chains_per_device
    )
