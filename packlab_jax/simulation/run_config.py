"""A run as data: what was requested, and how far it has progressed."""

import dataclasses
import math
import platform
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jaxlib
import numpy as np
import scipy
from jaxtyping import Float32, UInt32

from packlab_jax import __version__, units
from packlab_jax.analysis.bound_observable import BoundObservable
from packlab_jax.core.cpu_count import count_workers
from packlab_jax.packing import Packing, strip_units
from packlab_jax.provenance import History
from packlab_jax.runtime.memory import SCRATCH_BYTES_PER_PARTICLE, check_memory_fits
from packlab_jax.simulation.diagnostics.scales import Scales
from packlab_jax.simulation.moves.kernel_argument import KernelArgument
from packlab_jax.simulation.sample_buffer import SampleBuffer
from packlab_jax.states.state import State
from packlab_jax.stats.block_accumulator import choose_block_count

MAX_BURN_IN_DRAWS = 256  # that an automatic burn-in records, so that its memory is known beforehand
_FFT_BYTES_PER_DRAW = 120  # for the transform of one long trace, at worst of a prime length


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """The validated scalar arguments of `sample`.

    With the start, the step or kernel, and the observables, they determine the result. For a run
    with a `kernel`, the last three describe the built-in moves in it.
    """

    seed: int
    sweeps: int
    initial_sweeps: int  # before any extension
    burn_in: int | None
    interval: int
    measurement_interval: int | None  # None if it equals `interval`
    initial_frames: int  # within `initial_sweeps`
    x64: bool
    method: str | None  # None for a kernel without a built-in local move
    swaps: bool
    pressure: float | None  # βP, in the unit of the radii

    @property
    def thinning(self) -> int:
        """The number of measurements for each stored draw."""
        return self.interval // (self.measurement_interval or self.interval)

    @property
    def frame_count(self) -> int:
        """The frames within `sweeps`. An extension keeps their spacing."""
        return max(((self.sweeps + 1) * self.initial_frames - 1) // self.initial_sweeps, 0)

    def list_frame_sweeps(self, after: int = 0) -> list[int]:
        """List the sweeps of the frames that follow sweep `after`, counted from it."""
        numbers = range(1, self.frame_count + 1)
        sweeps = (self.initial_sweeps * number // self.initial_frames for number in numbers)
        return [sweep - after for sweep in sweeps if sweep > after]


class RunConfig(NamedTuple):
    """Everything about a run that is fixed before its first sweep."""

    start: Packing  # (chains)
    start_grid: UInt32[np.ndarray, "chains d n"]
    start_history: History
    scales: Scales
    keys: UInt32[np.ndarray, "chains 2"]
    options: SamplingOptions
    step_size: units.Length | None  # as the caller gave it
    engine: str
    kernel: KernelArgument | None  # None if `options` and the step determine it
    observables: dict[str, BoundObservable]
    metadata: dict[str, Any]  # JSON: the library versions that began it, and any shell command

    def has_variable_volume(self, states: State) -> bool:
        """Return whether the box can change. For a user kernel, only the `states` can tell."""
        if self.options.pressure is not None:
            return True
        if self.kernel is None:
            return False
        lengths = np.asarray(states.lengths)
        return bool((lengths != strip_units(self.start).lengths.astype(lengths.dtype)).any())


class RunProgress(NamedTuple):
    """Everything about a run that changes from phase to phase."""

    states: State
    steps: Float32[np.ndarray, "*species"]  # of the local move; NaN if there is none
    is_tuned: bool
    completed_sweeps: int = 0  # in finished phases, including the burn-in
    burn_in_samples: list[Any] | None = None  # `SampleBuffer.values` of its end, once it is over
    production: SampleBuffer | None = None  # all finished phases after the burn-in
    unfinished: SampleBuffer | None = None  # the phase that is under way
    is_burn_in_unfinished: bool = False  # an automatic one stopped at its limit

    @property
    def production_sweeps(self) -> int:
        return 0 if self.production is None else int(self.production.sweep_counts[0])


def check_run_memory(
    options: SamplingOptions,
    start: Packing,
    chain_count: int,
    observables: Collection[BoundObservable],
) -> None:
    """Raise unless the run fits in memory. docs/guide.md lists the measured bytes for each item."""
    n, dim = start.positions.shape[-2:]
    frame_count = options.frame_count
    burn_in_draw_count = MAX_BURN_IN_DRAWS
    if options.burn_in is not None:
        burn_in_draw_count = options.burn_in // 2 // options.interval
    draw_count = options.sweeps // options.interval + burn_in_draw_count

    traced_size = sum(each.value_type.size for each in observables if not each.is_averaged)
    averaged_shapes = [each.value_type.shape for each in observables if each.is_averaged]
    accumulator_size = sum(
        choose_block_count(chain_count, draw_count, shape) * math.prod(shape)
        for shape in averaged_shapes
    )
    worker_bytes = [each.scratch_bytes_per_particle for each in observables]
    scratch_bytes = max(worker_bytes, default=SCRATCH_BYTES_PER_PARTICLE) * min(
        chain_count, count_workers()
    )
    particle_bytes = n * (chain_count * (76 * dim + 24) + scratch_bytes)
    thinning_bytes = 16 * (3 + traced_size) if options.thinning > 1 else 0
    bytes_per_draw = chain_count * (76 + 12 * traced_size + thinning_bytes) + _FFT_BYTES_PER_DRAW
    check_memory_fits(
        {
            f"use fewer than {chain_count:,} chains or {n:,} particles": particle_bytes,
            "use fewer chains, bins or species": 56 * chain_count * accumulator_size,
            f"keep fewer than frames={frame_count:,}": 36 * chain_count * frame_count * n * dim,
            f"take under {draw_count:,} draws of {chain_count:,} chains, with a longer interval": (
                draw_count * bytes_per_draw
            ),
        }
    )


def get_library_versions() -> dict[str, str]:
    """Return the versions of the software that a run's numbers may depend on."""
    libraries = {module.__name__: module.__version__ for module in (jax, jaxlib, np, scipy)}
    return {"packlab_jax": __version__, "python": platform.python_version(), **libraries}
