"""The swap kernel: pairs of particles of different sizes try to exchange positions."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, PRNGKeyArray, UInt32

from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import (
    Metric,
    Spheres,
    compute_wall_clearance,
)
from packlab_jax.kernels.base import Info, Move
from packlab_jax.kernels.engines.cells import TrialCarry
from packlab_jax.kernels.engines.shared_memory import single_pass
from packlab_jax.neighbors.cell_lists import ABSENT_RADIUS_BITS, CellList
from packlab_jax.neighbors.overlap_search import FreeTest, OverlapSearch
from packlab_jax.states.state import State
from packlab_jax.xla.arithmetic import ceil_divide, compute_reciprocal, find_min_max, multiply_high
from packlab_jax.xla.arrays import permute_elements, sort_keys, take_elements
from packlab_jax.xla.gpu.selection import dispatch_kernel
from packlab_jax.xla.platforms import dispatch_by_platform
from packlab_jax.xla.random import draw_random_words
from packlab_jax.xla.scalar_loops import Index, get_element, set_element

_SITE_FIELDS = "grid", "origin", "windings", "velocities"  # of a `State`; a swap exchanges these
_SIZE_CLASS_COUNT = 128


class Pairing(NamedTuple):
    """A partition of the particles into pairs.

    There are n // 2 + 1 pairs. The last is an odd particle with itself or, if n is even, a repeated
    pair whose outcome is never used.
    """

    first_members: UInt32[Array, " pairs"]  # one particle of each pair
    partners: UInt32[Array, " n"]
    pair_indices: UInt32[Array, " n"]


class _SizeOrder(NamedTuple):
    """A stable sort of the particles by size class. A *rank* is an index in the sorted order."""

    particles: UInt32[Array, " n"]  # by rank
    ranks: UInt32[Array, " n"]  # by particle
    max_class_size: UInt32[Array, ""]


class _SwapTrials(NamedTuple):
    """For each pair, its two particles, and whether the walls allow their swap."""

    smaller: UInt32[Array, " pairs"]
    larger: UInt32[Array, " pairs"]
    is_inside_walls: Bool[Array, " pairs"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Swap(Move):
    """The kernel that `swap` returns."""

    exchanges_particles = True

    def run_sweep(self, key: PRNGKeyArray, state: State) -> tuple[State, Info]:
        changes, info = _run_sweep(key, state)
        return state.replace_unchecked(**changes), info


def swap() -> Swap:
    """Make a kernel whose sweep pairs all particles, and tries to swap each unlike pair.

    The pairs are random, but favor similar sizes. A swap is accepted unless the larger particle
    would overlap another or a wall. It leaves the set of positions unchanged, so `compose` it with
    a kernel that moves particles.

    Particle k keeps its radius and species. A displacement stays with its site, as if the two
    particles had exchanged sizes, so displacements show how the structure relaxes.

    Returns:
        A kernel `(key, state) -> (state, info)`. Its info counts the `accepted` and `attempted`
        swaps of pairs that differ in radius or species.

    Example:
        >>> state = pj.make_state([[1.0], [3.0]], [0.4, 0.6], [6.0])
        >>> state, info = pj.swap()(jax.random.key(0), state)
        >>> np.round(state.positions).ravel().tolist()
        [3.0, 1.0]
    """
    return Swap()


@jax.jit
@dispatch_by_platform
def _run_sweep(
    key: PRNGKeyArray, state: State, is_cpu_program: bool
) -> tuple[dict[str, Array], Info]:
    """One sweep. Returns the fields of `state` that change, and the info."""
    indices = jnp.arange(len(state.radii), dtype=jnp.uint32)
    pairing = draw_pairing(key, state.radii.astype(jnp.float32), is_cpu_program)
    partner_radii, partner_species = take_elements((state.radii, state.species), pairing.partners)
    is_unlike = (partner_radii != state.radii) | (partner_species != state.species)
    is_pair_accepted = _compute_acceptance(state, pairing, is_cpu_program)
    is_accepted = is_unlike & take_elements(is_pair_accepted, pairing.pair_indices)
    sources = jnp.where(is_accepted, pairing.partners, indices)
    changes = {
        name: jnp.stack(take_elements(list(getattr(state, name)), sources)) for name in _SITE_FIELDS
    }
    accepted_count = is_accepted.sum(dtype=jnp.int32) // 2
    attempted_count = is_unlike.sum(dtype=jnp.int32) // 2
    return changes, Info(accepted_count, attempted_count)


def draw_pairing(key: PRNGKeyArray, radii: Float32[Array, " n"], is_cpu_program: bool) -> Pairing:
    """Pair the particles at random, independently of their positions.

    The particles form a ring in order of size. It is cut into blocks from a random start, and each
    particle is paired with its mirror image in its block. The block length is random too: short
    blocks pair similar sizes, which are accepted where others are not, and long ones mix faster.
    """
    n = len(radii)
    order = _sort_by_size(radii, is_cpu_program)
    [start_word], [length_word] = draw_random_words(key, 1)
    start = multiply_high(start_word, jnp.uint32(n))
    # A block is 1, 1/2, 1/4 or 1/8 of the ring, but long enough to pair two size classes.
    pairs_per_block = jnp.maximum(ceil_divide(n, 2) >> (length_word >> 30), order.max_class_size)

    def get_particles(ring_indices: Array) -> Array:
        return take_elements(order.particles, (ring_indices + start) % n)

    pairs = jnp.arange(n // 2 + 1, dtype=jnp.uint32)
    ring_indices = (order.ranks + (n - start)) % n
    blocks, offsets = jnp.divmod(ring_indices, 2 * pairs_per_block)
    block_lengths = jnp.minimum(2 * pairs_per_block, n - (ring_indices - offsets))
    mirrored_offsets = block_lengths - 1 - offsets
    pair_indices = blocks * pairs_per_block + jnp.minimum(offsets, mirrored_offsets)
    first_members = get_particles(pairs + pairs // pairs_per_block * pairs_per_block)
    partners = get_particles(ring_indices - offsets + mirrored_offsets)
    return Pairing(first_members, partners, pair_indices)


def _sort_by_size(radii: Float32[Array, " n"], is_cpu_program: bool) -> _SizeOrder:
    """Sort by classes of equal width between the smallest and the largest radius."""
    max_class = _SIZE_CLASS_COUNT - 2
    min_radius, max_radius = find_min_max(radii)
    radius_range = jnp.maximum(max_radius - min_radius, min_radius * 2.0**-20)
    classes_per_length = max_class * compute_reciprocal(radius_range)
    classes = ((radii - min_radius) * classes_per_length).astype(jnp.uint32)
    classes = jnp.minimum(classes, max_class)
    indices = lax.iota(jnp.uint32, len(classes))
    if is_cpu_program:  # a cell list is a counting sort
        bins = CellList.from_bins(classes, classes, _SIZE_CLASS_COUNT)
        particles = bins.build_table(indices[None], 0)[0]
        return _SizeOrder(particles, bins.slots, jnp.diff(bins.starts).max())
    _, particles = sort_keys(classes, _SIZE_CLASS_COUNT)
    class_sizes = jnp.zeros_like(classes, shape=_SIZE_CLASS_COUNT).at[classes].add(1)
    return _SizeOrder(particles, permute_elements(indices, particles), class_sizes.max())


def _compute_acceptance(
    state: State, pairing: Pairing, is_cpu_program: bool
) -> Bool[Array, " pairs"]:
    """Whether the larger particle of each pair, in order, fits at the site of the smaller."""
    boundary = state.boundary
    firsts = pairing.first_members
    seconds = take_elements(pairing.partners, firsts)
    metric = Metric.from_lengths(state.lengths, boundary)
    radii = metric.pad_radii(state.radii)
    is_first_smaller = take_elements(radii, firsts) < take_elements(radii, seconds)
    smaller = jnp.where(is_first_smaller, firsts, seconds)
    larger = jnp.where(is_first_smaller, seconds, firsts)
    clearance = compute_wall_clearance(take_elements(list(state.grid), smaller), metric, boundary)
    trials = _SwapTrials(smaller, larger, take_elements(radii, larger) <= clearance)
    spheres = Spheres(state.grid, radii)

    def run_scalar_program() -> Array:
        return _try_swaps_serially(spheres, trials, pairing, metric, boundary)

    if is_cpu_program:
        return run_scalar_program()
    old, new = _convert_to_moves(spheres, trials)
    if not single_pass.can_compute_acceptance(old, new):
        return run_scalar_program()

    def run_gpu_kernel() -> Array:
        is_free = single_pass.compute_acceptance(old, new, metric, 0.0, boundary, group_size=2)
        return trials.is_inside_walls & jnp.pad(is_free, (0, len(smaller) - len(is_free)))

    return dispatch_kernel(run_gpu_kernel, run_scalar_program)


def _convert_to_moves(spheres: Spheres, trials: _SwapTrials) -> tuple[Spheres, Spheres]:
    """The old and new spheres of moves in which two consecutive spheres exchange their radii.

    A repeated last pair is dropped, and a pair that the walls forbid keeps its radii.
    """
    move_count = ceil_divide(len(spheres.radii), 2)
    members = jnp.stack([trials.smaller, trials.larger], 1)[:move_count]
    sources = jnp.where(trials.is_inside_walls[:move_count, None], members[:, ::-1], members)
    grid = jnp.stack(take_elements(list(spheres.grid), members.ravel()))
    old = Spheres(grid, take_elements(spheres.radii, members.ravel()))
    new = Spheres(grid, take_elements(spheres.radii, sources.ravel()))
    return old, new


def _try_swaps_serially(
    spheres: Spheres,
    trials: _SwapTrials,
    pairing: Pairing,
    metric: Metric,
    boundary: Boundary,
) -> Bool[Array, " pairs"]:
    """A scalar loop over a cell list, in which an accepted swap exchanges two radii."""
    dim = boundary.dim
    pair_count = len(trials.smaller)
    sites = jnp.stack(take_elements(list(spheres.grid), trials.smaller))
    small_radii = take_elements(spheres.radii, trials.smaller)
    large_radii = take_elements(spheres.radii, trials.larger)
    extents = jnp.maximum(spheres.radii, take_elements(spheres.radii, pairing.partners))
    search = OverlapSearch.from_extents(
        Spheres(spheres.grid, extents), Spheres(sites, large_radii), metric, boundary
    )
    cells = search.cell_list
    slots = cells.slots, cells.ghost_slots
    small_cells = CellList(cells.starts, *take_elements(slots, trials.smaller))
    large_cells = CellList(cells.starts, *take_elements(slots, trials.larger))
    # Indexed by the outcome, because a select would become an unpredictable branch.
    radius_bits = jnp.hstack([small_radii, large_radii, small_radii]).view(jnp.uint32)

    def try_swap(pair: Index, test_free: FreeTest, carry: TrialCarry) -> TrialCarry:
        is_free = test_free(carry.table, None, pair)
        accepted = set_element(carry.accepted, pair, get_element(carry.accepted, pair) & is_free)
        radius_index = pair + pair_count * get_element(accepted, pair)
        at_small_site = get_element(radius_bits, radius_index)[None]
        table = small_cells.store_entry(carry.table, pair, at_small_site, first_row=dim)
        at_large_site = get_element(radius_bits, radius_index + pair_count)[None]
        table = large_cells.store_entry(table, pair, at_large_site, first_row=dim)
        return TrialCarry(table, accepted)

    entries = jnp.vstack([spheres.grid, spheres.radii.view(jnp.uint32), pairing.pair_indices])
    table = cells.build_table(entries, search.width, ABSENT_RADIUS_BITS)
    initial = TrialCarry(table, trials.is_inside_walls.astype(jnp.uint32))
    return search.fold_trials(try_swap, initial, trials.is_inside_walls).accepted > 0
