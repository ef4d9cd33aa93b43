"""Disordered starts: running RSA or compression to completion on all cores, devices and hosts."""

import functools
import time
from collections.abc import Generator
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.fixed_point import from_grid
from packlab_jax.generation.errors import PackingFractionError
from packlab_jax.generation.round_programs import (
    ChainState,
    MethodState,
    RoundPrograms,
    SharedInputs,
    compile_round_programs,
)
from packlab_jax.initializers.compress import init_compression
from packlab_jax.initializers.long_waves import LongWaves
from packlab_jax.initializers.rods import draw_rods
from packlab_jax.neighbors.presets import MIN_PARTITION_PARTICLES
from packlab_jax.overlaps import compute_overlap_depths
from packlab_jax.runtime.batching import fit_batch_to_memory
from packlab_jax.runtime.devices import Hardware
from packlab_jax.runtime.thread_pool import ChunkSizer, Job, run_jobs
from packlab_jax.xla.platforms import is_x64_enabled

# RSA slows sharply above these packing fractions, by dimension, and also if the largest particle
# has more than this many mean volumes.
_MAX_RSA_FRACTION = {2: 0.42, 3: 0.28}
_MAX_RSA_VOLUME_RATIO = 16

_CPU_BATCH_SIZE = 1
_LARGE_RADIUS_RATIO = 1.8  # over the median; compression then sets the large particles apart
_MIN_SORTED_PARTICLES = 2048  # smaller tables stay in the cache in any order
_MAX_COMPRESSION_ATTEMPTS = 16
_MAX_CHUNK_ROUNDS = 2**20
_CORRECTION_ROUND = 90  # compression restarts at this round, with less inflation, to correct waves
_BISECTION_STEPS = 6


class _System(NamedTuple):
    """The particles, in descending order of radius, and their box."""

    radii: Float[np.ndarray, " n"]
    original_indices: np.ndarray  # of those particles, in the caller's order
    lengths: Float[np.ndarray, " d"]
    boundary: Boundary

    @classmethod
    def from_radii(
        cls, radii: Float[np.ndarray, " n"], lengths: Float[np.ndarray, " d"], boundary: Boundary
    ) -> Self:
        order = np.argsort(-radii, kind="stable")
        return cls(radii[order], order, lengths, boundary)

    @property
    def relative_volumes(self) -> Float[np.ndarray, " n"]:
        """The volume of each particle over that of the largest."""
        return (self.radii / self.radii[0]) ** self.boundary.dim

    def make_shared_inputs(self, counter: int, radius_scale: float = 1) -> SharedInputs:
        radii = (radius_scale * self.radii).astype(np.float32)
        return SharedInputs(np.int32(counter), radii, self.lengths.astype(np.float32))


def generate_random_starts(
    method: str,
    keys: UInt32[np.ndarray, "chains 2"],
    radii: Float[np.ndarray, " n"],
    lengths: Float[np.ndarray, " d"],
    boundary: Boundary,
    packing_fraction: float,
) -> Float[np.ndarray, "chains n d"]:
    """Return positions without overlaps for one chain per key, by "rsa", "compress" or "auto".

    Raises:
        PackingFractionError: The method could not place the particles of some chain.
    """
    if _has_direct_sampler(method, boundary):
        rngs = map(np.random.default_rng, keys)
        return np.stack([draw_rods(rng, radii, lengths[0], boundary.periodic[0]) for rng in rngs])

    system = _System.from_radii(radii, lengths, boundary)
    first_method, waves = _choose_first_method(method, system, packing_fraction)
    try:
        return _run_method(first_method, keys, system, waves)
    except PackingFractionError:
        if method != "auto" or first_method != "rsa":
            raise
    return _run_method("compress", keys, system)  # it reaches higher fractions


def precompile_random_starts(
    method: str,
    radii: Float[np.ndarray, " n"],
    lengths: Float[np.ndarray, " d"],
    boundary: Boundary,
    packing_fraction: float,
) -> None:
    """On a CPU, start compiling the programs that `generate_random_starts` will run first."""
    hardware = Hardware.from_environment()
    if _has_direct_sampler(method, boundary) or not hardware.is_cpu_program:
        return
    system = _System.from_radii(radii, lengths, boundary)
    first_method, _ = _choose_first_method(method, system, packing_fraction)
    with hardware.configure_tracing():
        _compile_programs(first_method, system, hardware, _CPU_BATCH_SIZE)


def _has_direct_sampler(method: str, boundary: Boundary) -> bool:
    return boundary.dim == 1 and method != "rsa"


def _choose_first_method(
    method: str, system: _System, packing_fraction: float
) -> tuple[str, LongWaves | None]:
    """Return "rsa" or "compress", and any long waves, which only compression can set."""
    if method == "rsa":
        return "rsa", None
    waves = LongWaves.from_system(system.radii, system.lengths, system.boundary)
    if method == "auto" and waves is None and _is_rsa_efficient(system, packing_fraction):
        return "rsa", None
    return "compress", waves


def _compile_programs(
    method: str, system: _System, hardware: Hardware, per_device: int
) -> RoundPrograms:
    n = len(system.radii)
    is_wide = bool(system.radii[0] > _LARGE_RADIUS_RATIO * system.radii[n // 2])
    # Other programs do not depend on the flag, so they are compiled for one value only.
    has_large_particles = is_wide and method == "compress" and n < MIN_PARTITION_PARTICLES
    return compile_round_programs(
        method, n, has_large_particles, system.boundary, is_x64_enabled(), hardware, per_device
    )


def _is_rsa_efficient(system: _System, packing_fraction: float) -> bool:
    has_similar_sizes = system.relative_volumes.mean() * _MAX_RSA_VOLUME_RATIO >= 1
    return has_similar_sizes and packing_fraction <= _MAX_RSA_FRACTION[system.boundary.dim]


def _run_method(
    method: str,
    keys: UInt32[np.ndarray, "chains 2"],
    system: _System,
    waves: LongWaves | None = None,
) -> Float[np.ndarray, "chains n d"]:
    """Generate this host's chains, and gather those of all hosts. A failure raises on all."""
    hardware = Hardware.from_environment()
    hosts = hardware.hosts
    local_keys = keys[hosts.get_local_slice(len(keys))]
    positions = np.empty((len(local_keys), len(system.radii), system.boundary.dim))
    relative_fraction = np.nan  # unless this host fails
    with hosts.synchronize_work() as poll_hosts, hardware.configure_tracing():
        generator = _BatchGenerator(method, system, waves, hardware, len(keys))

        def generate_group(group: slice) -> Job:
            grids = yield from generator.generate_grids(local_keys[group])
            positions[group, system.original_indices] = from_grid(
                grids, system.lengths, system.boundary
            )

        try:
            jobs = map(generate_group, generator.programs.advance.plan_groups(len(local_keys)))
            run_jobs(jobs, hardware.worker_count, lambda _: poll_hosts())
        except PackingFractionError as error:
            relative_fraction = error.relative_fraction
    relative_fractions = hosts.gather_arrays(np.array([relative_fraction]))
    if not np.isnan(relative_fractions).all():
        raise PackingFractionError(method, float(np.nanmin(relative_fractions)))
    return hosts.gather_arrays(positions)


class _BatchGenerator:
    """Runs one method on batches of chains.

    Its generator methods are jobs for `run_jobs`: they yield after each chunk of rounds, and return
    their result. The states that they handle have NumPy leaves, with a leading axis of chains.
    """

    def __init__(
        self,
        method: str,
        system: _System,
        waves: LongWaves | None,
        hardware: Hardware,
        chain_count: int,
    ) -> None:
        self._method = method
        self._system = system
        self._waves = waves
        n = len(system.radii)
        compile_programs = functools.partial(_compile_programs, method, system, hardware)
        # A round of RSA holds N attempts beside the N spheres.
        advance = fit_batch_to_memory(
            lambda per_device: compile_programs(per_device).advance,
            hardware,
            chain_count,
            2 * n,
            _CPU_BATCH_SIZE,
        )
        self.programs = compile_programs(advance.per_device)
        advance.compilation.wait_for_executable()  # or the first chunk would seem slow
        self._chunk_sizer = ChunkSizer(2**16 // n // advance.per_device)  # in rounds

    def generate_grids(
        self, keys: UInt32[np.ndarray, "chains 2"]
    ) -> Generator[None, None, UInt32[np.ndarray, "chains d n"]]:
        """Return each chain's coordinates, or raise `PackingFractionError`."""
        system = self._system
        grids = np.empty((len(keys), system.boundary.dim, len(system.radii)), np.uint32)
        pending = np.arange(len(keys))
        for attempt_index in range(self._count_attempts()):
            states = yield from self._run_attempt(keys[pending], attempt_index)
            grids[pending] = states.grid
            pending = pending[~states.is_finished]
            if not len(pending):
                return self._sort_by_position(grids)

        failed = jax.tree.map(lambda leaf: leaf[states.is_finished.argmin()], states)
        if self._method == "rsa":
            volumes = system.relative_volumes
            relative_fraction = float(volumes[: int(failed.placed)].sum() / volumes.sum())
        else:
            scale = yield from self._find_jamming_scale(keys[:1], failed.grid)
            relative_fraction = scale**system.boundary.dim
        raise PackingFractionError(self._method, relative_fraction)

    def _count_attempts(self) -> int:
        """Compression is retried where a few particles fill the box, as they can jam by chance."""
        if self._method == "rsa":
            return 1
        effective_count = self._system.relative_volumes.sum()
        attempt_count = min(2**12 / effective_count, 2**15 / len(self._system.radii))
        return int(np.clip(attempt_count, 1, _MAX_COMPRESSION_ATTEMPTS))

    def _run_attempt(
        self, keys: UInt32[np.ndarray, "chains 2"], attempt_index: int
    ) -> Generator[None, None, MethodState]:
        """Run the method once, from uniform positions that depend on `attempt_index`."""
        initialize = self.programs.initialize
        shared = self._system.make_shared_inputs(attempt_index)
        _, states = initialize(initialize.load_batch(keys), len(keys), shared)
        states = initialize.unload_batch(states, len(keys))
        if self._method == "compress":
            states = states._replace(grid=self._sort_by_position(states.grid))
        if self._waves is None:
            return (yield from self._run_rounds(keys, states))
        return (yield from self._compress_with_waves(keys, states, self._waves))

    def _compress_with_waves(
        self, keys: UInt32[np.ndarray, "chains 2"], states: MethodState, waves: LongWaves
    ) -> Generator[None, None, MethodState]:
        """Set the long waves and compress, twice: the second pass perturbs the waves far less."""

        def set_waves(grids: np.ndarray) -> np.ndarray:
            return np.stack(list(map(waves.move_to_targets, keys, grids)))

        states = yield from self._run_rounds(keys, states._replace(grid=set_waves(states.grid)))
        if not states.is_finished.any():
            return states
        restarted = init_compression(set_waves(states.grid), _CORRECTION_ROUND)
        corrected = yield from self._run_rounds(keys, restarted)
        is_corrected = (states.is_finished & corrected.is_finished)[:, None, None]
        return states._replace(grid=np.where(is_corrected, corrected.grid, states.grid))

    def _run_rounds(
        self, keys: UInt32[np.ndarray, "chains 2"], states: MethodState, radius_scale: float = 1
    ) -> Generator[None, None, MethodState]:
        """Run rounds until every chain is finished or stalled."""
        advance = self.programs.advance
        shared = self._system.make_shared_inputs(0, radius_scale)
        while not (states.is_finished | states.is_stalled).all():
            start_time = time.perf_counter()
            first_round = int(states.rounds.max())
            round_limit = first_round + min(self._chunk_sizer.chunk_size, _MAX_CHUNK_ROUNDS)
            batch = advance.load_batch(ChainState(keys, states))
            batch, _ = advance(batch, len(keys), shared._replace(counter=np.int32(round_limit)))
            states = advance.unload_batch(batch.state, len(keys))
            self._chunk_sizer.record_chunk(int(states.rounds.max()) - first_round, start_time)
            yield None
        return states

    def _sort_by_position(
        self, grids: UInt32[np.ndarray, "chains d n"]
    ) -> UInt32[np.ndarray, "chains d n"]:
        """Renumber equal particles by position, so that a sweep accesses memory in order."""
        system = self._system
        if len(system.radii) < _MIN_SORTED_PARTICLES:
            return grids
        # In diameters. Bins are thinner on the last axis, along which cell lists have columns.
        bin_shape = np.array([2, 2, 1])[-system.boundary.dim :]
        bin_sides = 2 * system.radii.max() * bin_shape
        bins = (from_grid(grids, system.lengths, system.boundary) // bin_sides).mT
        orders = np.stack([np.lexsort((*chain_bins[::-1], -system.radii)) for chain_bins in bins])
        return np.take_along_axis(grids, orders[:, None], -1)

    def _find_jamming_scale(
        self, keys: UInt32[np.ndarray, "1 2"], grid: UInt32[np.ndarray, "d n"]
    ) -> Generator[None, None, float]:
        """Bisect for the largest factor on the radii at which compression of `grid` finishes."""
        system = self._system
        positions = from_grid(grid, system.lengths, system.boundary)
        depths = compute_overlap_depths(positions, system.radii, system.lengths, system.boundary)
        lower = float(1 - depths.max(initial=0))
        upper = 1.0
        for _ in range(_BISECTION_STEPS):
            scale = (lower + upper) / 2
            states = yield from self._run_rounds(keys, init_compression(grid[None]), scale)
            if states.is_finished[0]:
                lower = scale
            else:
                upper = scale
        return lower
