"""The check that no two particles of a new `State` overlap by more than rounding."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from packlab_jax.core.fixed_point import GRID_POINT_COUNT
from packlab_jax.core.geometry import CONTACT_MARGIN, Metric, Spheres, compute_contact_distance
from packlab_jax.neighbors.pair_sums import count_overlaps
from packlab_jax.states.state import State, separations
from packlab_jax.xla.platforms import (
    assume_cpu_program,
    dispatch_by_platform,
    get_default_device,
    uses_cpu_program,
)

OVERLAP_TOLERANCE = 1e-5  # the relative overlap that the limited digits of a file can cause

# Limits on a whole stack, up to which NumPy tests it first, to spare a compilation.
_MAX_NUMPY_PARTICLES = 2**17
_MAX_NUMPY_PAIRS = 2**22
_CPU_BATCH_PARTICLES = 2**13
_ACCELERATOR_BATCH_PARTICLES = 2**17


@dispatch_by_platform
def find_overlapping_particle(
    state: State, position_error: Float[Array, ""], is_cpu_program: bool
) -> Int32[Array, ""]:
    """The index of a particle that overlaps another, or -1 if there is none.

    Each radius is first reduced by the tolerance and by `position_error`, the distance by which
    rounding can have moved a center.
    """
    metric = Metric.from_lengths(state.lengths, state.boundary)
    radii = metric.to_grid_units(state.radii) * (1 - OVERLAP_TOLERANCE - CONTACT_MARGIN)
    radii = radii - metric.to_grid_units(position_error)
    spheres = Spheres(state.grid, jnp.maximum(radii, 1))
    counts = count_overlaps(spheres, metric, state.boundary, is_cpu_program)
    return jnp.where(counts > 0, jnp.arange(len(radii), dtype=jnp.int32), -1).max()


_find_overlapping_particles = jax.jit(jax.vmap(find_overlapping_particle))


def check_pair_overlaps(states: State, position_errors: Float[np.ndarray, "..."]) -> None:
    """Raise for the first chain that has an overlap. `states` has NumPy leaves.

    `position_errors` broadcasts to the stack, and is as in `find_overlapping_particle`.
    """
    stack_shape = states.valid.shape
    particle_count = states.radii.shape[-1]
    if states.radii.size <= _MAX_NUMPY_PARTICLES and _are_all_apart(states):
        return
    chains = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[len(stack_shape) :]), states)
    chain_count = states.valid.size
    errors = np.broadcast_to(position_errors, stack_shape).ravel().astype(np.float32)
    is_cpu_program = uses_cpu_program(get_default_device())
    # The batch size is independent of the stack, so that a new stack size compiles nothing.
    batch_particles = _CPU_BATCH_PARTICLES if is_cpu_program else _ACCELERATOR_BATCH_PARTICLES
    batch_size = max(1, batch_particles // particle_count)
    for start in range(0, chain_count, batch_size):
        # The last batch is padded with copies of the last chain.
        indices = np.minimum(np.arange(start, start + batch_size), chain_count - 1)
        batch = chains.chains(indices)
        # `eval_context` gives concrete results even inside the caller's `jit`.
        with jax.core.eval_context(), assume_cpu_program(is_cpu_program):
            particles = np.asarray(_find_overlapping_particles(batch, errors[indices]))
        if particles.max() >= 0:
            row = np.argmax(particles >= 0)
            stack_index = tuple(map(int, np.unravel_index(indices[row], stack_shape)))
            raise ValueError(_describe_overlap(batch.chains(row), int(particles[row]), stack_index))


def _are_all_apart(states: State) -> bool:
    """Whether NumPy shows that no pair overlaps, with no tolerance, within `_MAX_NUMPY_PAIRS`.

    Particles are sorted along the longest axis, and each is tested against its successors.
    """
    if not states.radii.size:
        return True
    spacings = states.boundary.compute_periods(states.lengths)[..., None] / GRID_POINT_COUNT
    axis = np.argmax(states.lengths) % states.boundary.dim
    order = np.argsort(states.grid[..., axis, :])
    grid = np.take_along_axis(np.asarray(states.grid), order[..., None, :], -1)
    radii = np.take_along_axis(np.asarray(states.radii), order, -1)
    cutoffs = 2 * radii.max(-1, keepdims=True)

    def is_offset_needed(offset: int) -> bool:
        """Whether a particle may touch the one `offset` after it, cyclically, or a later one."""
        coordinates = grid[..., axis, :]
        gaps = (np.roll(coordinates, -offset, -1) - coordinates) * spacings[..., axis, :]
        return offset <= radii.shape[-1] // 2 and bool((gaps < cutoffs).any())

    max_offset = _MAX_NUMPY_PAIRS // radii.size
    if is_offset_needed(max_offset + 1):
        return False
    for offset in itertools.takewhile(is_offset_needed, itertools.count(1)):
        grid_steps = (np.roll(grid, -offset, -1) - grid).view(np.int32)
        distances = np.linalg.norm(grid_steps * spacings, axis=-2)
        if (distances < compute_contact_distance(radii, np.roll(radii, -offset, -1))).any():
            return False
    return True


def _describe_overlap(state: State, particle: int, stack_index: tuple[int, ...]) -> str:
    """The error message for the deepest overlap of `particle` in one chain."""
    with jax.core.eval_context():
        distances = np.linalg.norm(np.asarray(separations(state, particle), float), axis=-1)
    depths = 1 - distances / compute_contact_distance(state.radii, state.radii[particle])
    depths[particle] = -np.inf
    partner = int(depths.argmax())
    first, second = sorted((particle, partner))
    chain_label = f" of chain {', '.join(map(str, stack_index))}" if stack_index else ""
    return (
        f"Particles {first} and {second}{chain_label} overlap by {depths[partner]:.3g} of their"
        " contact distance. Move them apart, check that the sizes are radii and not diameters, or"
        " use pack."
    )
