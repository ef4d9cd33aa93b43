"""Selecting the fastest engine for a system and a platform."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Float32

from packlab_jax.core.arguments import check_choice, check_count
from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, Spheres
from packlab_jax.kernels.engines import all_pairs, cells
from packlab_jax.kernels.engines.parallel import bits, lists
from packlab_jax.kernels.engines.shared_memory import single_pass
from packlab_jax.neighbors.presets import CANDIDATE_BLOCK_SIZES
from packlab_jax.xla.gpu.selection import dispatch_kernel
from packlab_jax.xla.scalar_loops import Result

SERIAL_ENGINES = ("all_pairs", "cells")
PARALLEL_ENGINES = ("parallel", "shared_memory")
ENGINES = (*SERIAL_ENGINES, *PARALLEL_ENGINES)

_MAX_CAPACITY = 1024
_MIN_CELLS_PARTICLES = {1: 48, 2: 64, 3: 72}  # by dimension

# These two come from counts of the work, not from timings. A TPU has no fast gathers.
_MIN_LISTS_PARTICLES = 176
_MIN_TPU_LISTS_PARTICLES = 4096


@dataclasses.dataclass(frozen=True)
class Engine:
    """The choice of an engine. It is a static argument: each value compiles its own program.

    Attributes:
        name: One of `ENGINES`, or "auto".
        capacity: The number of candidate neighbors to test at a time, or None for the default.
        has_equal_radii: Whether all radii are equal, or None if that is unknown before tracing.
    """

    name: str = "auto"
    capacity: int | None = None
    has_equal_radii: bool | None = None

    def __post_init__(self) -> None:
        check_choice("engine", self.name, ("auto", *ENGINES))
        if self.capacity is not None:
            check_count("capacity", self.capacity, minimum=1, maximum=_MAX_CAPACITY)

    def specialize_for_radii(self, radii: Float[np.ndarray, "*stack n"], dim: int) -> "Engine":
        """Return an engine with only the program that these radii need. It compiles faster."""
        if not self._uses_cells(radii.shape[-1], dim) and self.name != "shared_memory":
            return self
        return dataclasses.replace(self, has_equal_radii=bool(np.all(radii == radii[..., :1])))

    def compute_acceptance(
        self,
        old: Spheres,
        new: Spheres,
        metric: Metric,
        max_displacement: Float32[Array, ""],
        boundary: Boundary,
        is_cpu_program: bool,
    ) -> Bool[Array, " n"]:
        """Whether each move from `old` to `new` is accepted, when they are tried in index order.

        No move may exceed `max_displacement` grid units on any axis. `is_cpu_program` is the flag
        that `dispatch_by_platform` passes.
        """
        dim, n = old.grid.shape
        if self.name in SERIAL_ENGINES or (self.name == "auto" and is_cpu_program):
            if not self._uses_cells(n, dim):
                return all_pairs.compute_acceptance(old, new, metric)
            return cells.compute_acceptance(
                old, new, metric, boundary, self.capacity, self.has_equal_radii
            )

        compact_old = Spheres(old.grid, self.compact_radii(old.radii))
        compact_new = Spheres(new.grid, self.compact_radii(new.radii))

        def can_use_gpu_kernel() -> bool:
            return single_pass.can_compute_acceptance(compact_old, compact_new)

        def run_gpu_kernel() -> Array:
            return single_pass.compute_acceptance(
                compact_old, compact_new, metric, max_displacement, boundary
            )

        def run_array_program() -> Array:
            return self._compute_parallel_acceptance(old, new, metric, max_displacement, boundary)

        if not self.should_use_kernels(can_use_gpu_kernel):
            return run_array_program()
        return self.dispatch_kernel(run_gpu_kernel, run_array_program)

    def compact_radii(self, radii: Float32[Array, " n"]) -> Float32[Array, "..."]:
        """Return one scalar if `radii` are known to be equal. A GPU keeps it in a register."""
        return radii[0] if self.has_equal_radii else radii

    def should_use_kernels(self, is_verified: Callable[[], bool]) -> bool:
        """Whether to trace GPU kernels: always for "shared_memory", and for "auto" if verified."""
        return self.name == "shared_memory" or (self.name == "auto" and is_verified())

    def dispatch_kernel(
        self, with_kernel: Callable[[], Result], fallback: Callable[[], Result]
    ) -> Result:
        """Call `with_kernel` on CUDA and `fallback` elsewhere, once `should_use_kernels` is true.

        An explicit "shared_memory" calls `with_kernel` on every platform.
        """
        if self.name == "shared_memory":
            return with_kernel()
        return dispatch_kernel(with_kernel, fallback)

    def _uses_cells(self, n: int, dim: int) -> bool:
        if self.name == "auto":
            return n >= _MIN_CELLS_PARTICLES[dim]
        return self.name == "cells"

    def _compute_parallel_acceptance(
        self,
        old: Spheres,
        new: Spheres,
        metric: Metric,
        max_displacement: Float32[Array, ""],
        boundary: Boundary,
    ) -> Bool[Array, " n"]:
        """The "parallel" engine: `bits` for few particles; `lists` for many, or for a capacity."""
        dim, n = old.grid.shape
        capacity = self.capacity or CANDIDATE_BLOCK_SIZES[dim]

        def use_bits() -> Array:
            return bits.compute_acceptance(old, new, metric)

        def use_lists() -> Array:
            return lists.compute_acceptance(old, new, metric, max_displacement, boundary, capacity)

        if self.capacity or n >= _MIN_TPU_LISTS_PARTICLES:
            return use_lists()
        if n < _MIN_LISTS_PARTICLES:
            return use_bits()
        is_accepted: Array = lax.platform_dependent(tpu=use_bits, default=use_lists)
        return is_accepted
