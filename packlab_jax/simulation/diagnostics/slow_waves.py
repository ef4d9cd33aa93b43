"""Whether the longest waves of density and composition have their equilibrium amplitudes.

A wave that has had time to relax needs no test. Any other keeps the amplitude of the start, which
is compared with the equilibrium variance. docs/error-bars.md gives the model.
"""

import enum
from typing import NamedTuple, Self

import numpy as np
import scipy
from jaxtyping import Bool, Float, Real, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.fixed_point import from_grid
from packlab_jax.core.geometry import compute_ball_volume
from packlab_jax.initializers.long_waves import compute_max_wavenumber
from packlab_jax.initializers.wave_mesh import WaveMesh
from packlab_jax.simulation.diagnostics.scales import Scales, has_unlike_particles
from packlab_jax.simulation.run_config import SamplingOptions
from packlab_jax.simulation.sample_buffer import SampleBuffer
from packlab_jax.states.state import State
from packlab_jax.theory import scaled_particle_z
from packlab_jax.theory.fluctuations import compute_size_modes

_RELAXED_TIME_COUNT = 4  # relaxation times, after which e⁻⁸ of an excess variance remains
# The variance on one axis of an event chain's displacement, over that of a move of the same step.
_EVENT_DIFFUSION_FACTOR = 6
_WAVE_COUNTS = 2, 6, 18, 48  # the longest waves that are tested together
_FALSE_ALARM = 1e-4  # of each test
_MAX_REMAINING_EXCESS = 0.1  # of an anomalous start, in equilibrium variances
_MAX_CHAINS = 32
_MAX_PARTICLES = 2**20  # in all tested chains
_MAX_LABELS = 8
_BLOCK_SIZE = 2**17  # particles in one transform, which takes 200 bytes for each
# Factors by which a variance may differ from the theory of a bulk fluid at k = 0.
_BULK_TOLERANCE = 1.25
_LOOSE_TOLERANCE = 3
_SOLID_TOLERANCE = 10


class Wave(enum.Enum):
    """The field that a wave modulates: the density, the particle size or the species label."""

    DENSITY = "density"
    SIZE = "size"
    LABEL = "label"


class Mobility(NamedTuple):
    """A wave decays as exp(-D k² t), with these D [length² per sweep]."""

    collective_diffusion: float
    self_diffusion: float
    stiffness: float  # roughly 1 / S(0)
    is_solid: bool
    has_swaps: bool
    scales: Scales
    # False if a user kernel made jumps, which displace particles without relaxing any wave.
    is_reliable: bool = True

    @classmethod
    def from_buffer(
        cls,
        scales: Scales,
        options: SamplingOptions,
        steps: Float[np.ndarray, "*species"],
        buffer: SampleBuffer,
        relative_msd: float,
        sweeps: int,
    ) -> Self:
        """Estimate it from the counts in `buffer`, and the `relative_msd` after `sweeps`."""
        diameter = scales.diameter
        fraction = scales.packing_fraction
        dim = scales.dim
        is_solid = bool(relative_msd < (diameter / 2) ** 2)
        stiffness = scaled_particle_z(fraction, dim) / (1 - fraction)
        self_diffusion = relative_msd / (2 * dim * max(sweeps, 1))
        # Without counts of a local move, this is a lower bound: density waves relax faster.
        collective_diffusion = self_diffusion
        if options.method is not None:
            counts = buffer.sum_local_counts(options.method)
            steps = np.asarray(steps, float)
            attempts = counts.trials.sum()
            rates = counts.events / attempts
            diffusion = float((rates * steps**2).sum()) / 6
            # Per diameter of step, contacts reject d(Z - 1) / 2 moves, or cause 0.8 d(Z - 1)
            # collisions. In a solid, that Z gives the stiffness.
            if options.method == "event_chain":
                diffusion *= _EVENT_DIFFUSION_FACTOR
                stop_count = rates.sum() / 0.8
            else:
                stop_count = -2 * np.log(max(rates.sum(), 1 / attempts))
            excess = stop_count * diameter / dim / steps.mean()
            stiffness = max(stiffness, float(excess**2 / dim)) if is_solid else stiffness
            collective_diffusion = diffusion * stiffness
        return cls(
            collective_diffusion=collective_diffusion,
            self_diffusion=self_diffusion,
            stiffness=stiffness,
            is_solid=is_solid,
            has_swaps=options.swaps,
            scales=scales,
            is_reliable=not buffer.has_jumps,
        )

    def count_density_relaxations(self, sweeps: float) -> float:
        """Return `sweeps` in relaxation times of the longest density wave."""
        wavelength = self.scales.longest_wavelength
        return float(sweeps * self.collective_diffusion * (2 * np.pi / wavelength) ** 2)


def is_single_file(states: State) -> bool:
    """Whether walls, or a single dimension, keep the particles from passing each other."""
    lengths = np.asarray(states.lengths[0])
    is_narrow = np.logical_not(states.periodic) & (lengths < 4 * np.min(states.radii))
    return bool(is_narrow.sum() >= len(lengths) - 1)


class _WaveTest(NamedTuple):
    mask: Bool[np.ndarray, " waves"]  # the waves that have not had time to relax
    decay: Float[np.ndarray, " waves"]  # the fraction of an excess variance that remains
    tolerances: Real[np.ndarray, " waves"]


class _Fields(NamedTuple):
    """Orthogonal weightings of the particles, and the equilibrium variance of each one's waves."""

    kinds: list[Wave]
    weights: Float[np.ndarray, "fields n"]
    variances: Float[np.ndarray, " fields"]


def find_unrelaxed_waves(
    start_grid: UInt32[np.ndarray, "chains d n"], states: State, mobility: Mobility, sweeps: float
) -> set[Wave]:
    """The kinds of wave that are out of equilibrium in `states`, `sweeps` after `start_grid`."""
    chain_count, _, particle_count = states.grid.shape
    chain_count = min(chain_count, _MAX_CHAINS, max(_MAX_PARTICLES // particle_count, 1))
    states = states.chains(slice(chain_count))
    lengths = np.mean(states.lengths, 0, dtype=float)
    fundamentals = 2 * np.pi / states.boundary.compute_periods(lengths)
    mesh = WaveMesh(lengths, states.boundary, _find_mesh_wavenumber(fundamentals))
    wavenumbers = mesh.wavenumbers[mesh.mask]
    wave_indices = np.argsort(wavenumbers, kind="stable")[: _WAVE_COUNTS[-1]]
    tests = _plan_tests(wavenumbers[wave_indices], states, mobility, sweeps)
    if not tests:
        return set()
    fields = _make_chain_fields(states)
    if any(chain_fields.kinds != fields[0].kinds for chain_fields in fields):
        return set()  # different systems, whose estimates are not pooled
    scale = fields[0].variances[0] * mobility.stiffness if mobility.is_solid else 1.0

    def compute_powers(grids: np.ndarray) -> tuple[Float[np.ndarray, "fields waves"], int]:
        """The mean over distinct configurations, in equilibrium variances, and their number."""
        distinct_chains = {grid.tobytes(): chain for chain, grid in enumerate(grids)}.values()
        powers = []
        for chain in distinct_chains:
            chain_fields = fields[chain % len(fields)]
            amplitudes = _compute_amplitudes(
                mesh, grids[chain], lengths, states.boundary, chain_fields.weights
            )
            powers.append(amplitudes[:, wave_indices] ** 2 / chain_fields.variances[:, None])
        return scale * np.mean(powers, 0), len(powers)

    powers, _ = compute_powers(np.asarray(states.grid))
    start_powers, start_count = compute_powers(start_grid[:chain_count])
    unrelaxed = set()
    for index, kind in enumerate(fields[0].kinds):
        # Swaps relax the composition faster than `_WaveTest.decay` assumes.
        initial = start_powers[index] if kind is Wave.DENSITY or not mobility.has_swaps else None
        if kind in tests and _is_unrelaxed(tests[kind], powers[index], initial, start_count):
            unrelaxed.add(kind)
    return unrelaxed


def _compute_amplitudes(
    mesh: WaveMesh,
    grid: UInt32[np.ndarray, "d n"],
    lengths: Float[np.ndarray, " d"],
    boundary: Boundary,
    weights: Float[np.ndarray, "fields n"],
) -> Float[np.ndarray, "fields waves"]:
    """Transform one configuration, in blocks of particles to limit the memory."""
    particle_count = grid.shape[-1]
    parts = []
    for offset in range(0, particle_count, _BLOCK_SIZE):
        block = slice(offset, offset + _BLOCK_SIZE)
        positions = from_grid(grid[:, block], lengths, boundary)
        parts.append(
            mesh.compute_amplitudes(positions, weights[:, block], particle_count=particle_count)
        )
    return np.sum(parts, 0)


def _is_unrelaxed(
    test: _WaveTest,
    powers: Float[np.ndarray, " waves"],
    start_powers: Float[np.ndarray, " waves"] | None,
    start_count: int,
) -> bool:
    """Whether the longest waves of one field are anomalous, or retain an anomaly of the start."""
    for wave_count in _WAVE_COUNTS:
        indices = np.flatnonzero(test.mask[:wave_count])
        if not indices.size:
            continue
        degrees_of_freedom = indices.size * start_count
        tolerance = test.tolerances[indices].max()
        if _is_anomalous(powers[indices], degrees_of_freedom, tolerance):
            return True
        # A test of the present state alone would pass an excess as large as its own noise.
        if start_powers is None:
            continue
        remaining_excess = np.mean((start_powers[indices] - 1) * test.decay[indices])
        is_start_anomalous = _is_anomalous(start_powers[indices], degrees_of_freedom, tolerance)
        if is_start_anomalous and abs(remaining_excess) > _MAX_REMAINING_EXCESS:
            return True
    return False


def _plan_tests(
    k: Float[np.ndarray, " waves"], states: State, mobility: Mobility, sweeps: float
) -> dict[Wave, _WaveTest]:
    """Return a test for each kind of wave that needs one, at the wavenumbers `k`."""
    radii = np.asarray(states.radii, float)
    lengths = np.mean(states.lengths, 0, dtype=float)
    diffusions = {Wave.DENSITY: mobility.collective_diffusion}
    # In a solid or a single file, composition is frozen and is part of the system.
    is_frozen = mobility.is_solid or is_single_file(states)
    if not is_frozen and has_unlike_particles(radii, np.asarray(states.species)):
        diffusions |= dict.fromkeys([Wave.SIZE, Wave.LABEL], mobility.self_diffusion)
    volume = states.boundary.compute_volume(lengths)
    max_wavenumber = compute_max_wavenumber(radii[0], float(volume), len(lengths))
    is_bulk = states.boundary.is_fully_periodic & (k <= max_wavenumber)
    tests = {}
    for kind, diffusion in diffusions.items():
        decay = np.exp(-2 * diffusion * k**2 * sweeps)
        mask = (decay > np.exp(-2 * _RELAXED_TIME_COUNT)) | (not mobility.is_reliable)
        tolerances = np.where(is_bulk, _BULK_TOLERANCE, _LOOSE_TOLERANCE)
        if kind is Wave.LABEL and np.ptp(radii) == 0:
            tolerances[:] = 1  # equal particles mix ideally at every wavenumber
        else:
            mask &= k * radii.max() <= 1
        if mobility.is_solid:
            tolerances[:] = _SOLID_TOLERANCE
        if mask.any():
            tests[kind] = _WaveTest(mask, decay, tolerances)
    return tests


def _make_chain_fields(states: State) -> list[_Fields]:
    """Return the fields of each chain, or only of the first if all have the same particles."""
    radii = np.asarray(states.radii, float)
    species = np.asarray(states.species)
    scales = Scales.from_states(states)
    is_shared = (radii == radii[0]).all() and (species == species[0]).all()
    return [
        _make_fields(radii[chain], species[chain], scales.packing_fraction, scales.dim)
        for chain in range(1 if is_shared else len(radii))
    ]


def _make_fields(radii: np.ndarray, species: np.ndarray, fraction: float, dim: int) -> _Fields:
    """Return the size modes, then the orthogonal remainder of the most frequent species labels."""
    weights, variances = compute_size_modes(radii, fraction, dim)
    labels, counts = np.unique(species, return_counts=True)
    members = species == labels[np.argsort(-counts, kind="stable")[:_MAX_LABELS], None]
    residuals = members - members @ weights.T @ weights / len(radii)
    _, singular_values, basis = np.linalg.svd(residuals, full_matrices=False)
    basis = basis[singular_values > 0.1] * np.sqrt(len(radii))
    kinds = [Wave.DENSITY] + [Wave.SIZE] * (len(weights) - 1) + [Wave.LABEL] * len(basis)
    return _Fields(kinds, np.vstack([weights, basis]), np.append(variances, np.ones(len(basis))))


def _find_mesh_wavenumber(fundamentals: Float[np.ndarray, " d"]) -> float:
    """About the wavenumber below which the largest of `_WAVE_COUNTS` lie."""
    ascending = np.sort(fundamentals)
    bounds = [
        (_WAVE_COUNTS[-1] * ascending[:dim].prod() / compute_ball_volume(dim)) ** (1 / dim)
        for dim in range(1, len(ascending) + 1)
    ]
    return float(min(bounds))


def _is_anomalous(powers: np.ndarray, degrees_of_freedom: int, tolerance: float) -> bool:
    """A two-sided χ² test that the mean of `powers` is within a factor `tolerance` of 1."""
    high, low = scipy.special.chdtri(degrees_of_freedom, [_FALSE_ALARM, 1 - _FALSE_ALARM])
    return not low / tolerance <= powers.mean() * degrees_of_freedom <= high * tolerance
