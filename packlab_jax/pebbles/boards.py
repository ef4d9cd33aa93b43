"""Metropolis chains on a finite graph of weighted sites: the lecture's board games."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Int32, Integer, PRNGKeyArray, Real, UInt32

from packlab_jax.core.arguments import check_count, check_weights, raise_if_invalid, to_plain_array
from packlab_jax.pebbles.batched_runs import compute_mean_tally
from packlab_jax.pebbles.metropolis_kernel import (
    MAX_MOVES,
    MetropolisKernel,
    MoveRandomness,
    draw_random_bits,
)
from packlab_jax.pebbles.transfer_matrices import MAX_STATES
from packlab_jax.xla.arithmetic import multiply_high
from packlab_jax.xla.arrays import take_elements
from packlab_jax.xla.scalar_loops import Index, get_element, run_scalar_loop, set_element

OFF_BOARD = -1
MAX_VISIT_COUNTERS = 2**28  # runs × sites
MAX_LATTICE_PARTICLES = 64
# Beyond this, a scalar loop counts visits faster than one comparison of the path per site.
_MAX_COMPARED_SITES = 16

# Rows are listed from the bottom up, so site 8 is the upper right corner.
INHOMOGENEOUS = ((3.0, 0.5, 1.0), (0.5, 1.0, 0.5), (2.0, 0.5, 1.0))


class Board:
    """A graph of weighted sites, on which one pebble makes Metropolis moves.

    A move from site a proposes a uniformly chosen entry b of `neighbours[a]`, and accepts it with
    probability min(1, w_b/w_a).

    Args:
        weights: The relative weight w ≥ 0 of each site. A site of weight 0 is never entered.
        neighbours: One row of proposals per site: site indices, or -1 for a move off the board,
            which is rejected. Site b must occur in row a as often as a occurs in row b.

    Raises:
        TypeError: If an argument does not hold real numbers.
        ValueError: If a weight is negative or not finite, all weights are 0, or `neighbours` has
            the wrong shape, has an entry out of range, or is not symmetric.

    Example:
        >>> pj.pebbles.Board([1, 3], [[1], [0]]).weights
        array([1., 3.])
    """

    def __init__(
        self, weights: Real[ArrayLike, " sites"], neighbours: Integer[ArrayLike, "sites directions"]
    ) -> None:
        to_plain_array("neighbours, padded with -1,", neighbours)  # raises for ragged rows
        self.weights = check_weights("weights", weights)
        self.neighbours = _read_neighbor_table(neighbours, site_count=len(self.weights))
        _check_symmetric_proposals(self.neighbours)
        self.weights.flags.writeable = False
        self.neighbours.flags.writeable = False

    def kernel(self, moves: int = 1, tally: bool = False) -> MetropolisKernel:
        """Make the pebble's Metropolis kernel, whose state is a site index as int32.

        Args:
            moves: The number of moves per call, from 1 (the default) to 2²⁰.
            tally: Whether `info.tally` counts the visits to each site. The default is False.

        Returns:
            A kernel `(key, site) -> (site, info)`.

        Raises:
            TypeError: If `moves` is not an integer.
            ValueError: If `moves` is out of range.

        Example:
            >>> kernel = pj.pebbles.grid_board().kernel(moves=10, tally=True)
            >>> site, info = kernel(jax.random.key(0), 8)
            >>> info.tally.shape, int(info.tally.sum())
            ((9,), 10)
        """
        with np.errstate(divide="ignore"):
            log_weights = np.log(self.weights) - np.log(self.weights.max())
        # The extra entry forbids OFF_BOARD, and any other index that is out of range.
        log_weights = np.append(log_weights, -np.inf).astype(np.float32)
        return MetropolisKernel(
            log_weight=Partial(_get_log_weight, log_weights),
            draw_randomness=Partial(_draw_directions, np.uint32(self.neighbours.shape[1])),
            propose_state=Partial(_get_neighbor, self.neighbours),
            tally_path=Partial(_count_visits, self.weights > 0) if tally else None,
            moves=moves,
        )

    def visits(
        self, key: PRNGKeyArray, trials: int, runs: int = 1, start: int | None = None
    ) -> Float[Array, "runs sites"]:
        """Measure the fraction of moves that end on each site, with no burn-in.

        Args:
            key: One random key for all runs.
            trials: The number of moves per run, from 1 to 2³⁶.
            runs: The number of independent runs, 1 by default. Runs × sites is at most 2²⁸.
            start: The initial site. The default is the last site of nonzero weight.

        Returns:
            One row of fractions per run. Each row sums to 1.

        Raises:
            TypeError: If `key` is not a random key, or another argument is not an integer.
            ValueError: If an argument is out of range, or `start` has weight 0.

        Example:
            >>> pj.pebbles.grid_board().visits(jax.random.key(0), trials=64, runs=32).shape
            (32, 9)
        """
        site_count = len(self.weights)
        if start is None:
            start = int(np.flatnonzero(self.weights)[-1])
        start = check_count("start", start, maximum=site_count - 1)
        if not self.weights[start]:
            raise ValueError(f"start is {start}, which has weight 0; its weight must be positive.")
        check_count("runs", runs, minimum=1, maximum=MAX_VISIT_COUNTERS // site_count)
        serial_tally_size = 0 if site_count <= _MAX_COMPARED_SITES else min(site_count, MAX_MOVES)
        return compute_mean_tally(
            key, self.kernel(tally=True), np.int32(start), trials, runs, serial_tally_size
        )

    def transfer_matrix(self) -> Float[np.ndarray, "sites sites"]:
        """Compute P[a, b], the exact probability that one move from site a ends on site b.

        Returns:
            A float64 matrix whose rows sum to 1. The row of a site of weight 0 is the stationary
            distribution, so that the site adds no absorbing state or slow mode.

        Raises:
            ValueError: If the board has more than 2,048 sites.

        Example:
            >>> pj.pebbles.Board([1, 4], [[1], [0]]).transfer_matrix().tolist()
            [[0.0, 1.0], [0.25, 0.75]]
        """
        site_count = check_count("The number of sites", len(self.weights), maximum=MAX_STATES)
        sources, targets = _list_edges(self.neighbours)
        source_weights = self.weights[sources]
        target_weights = self.weights[targets]
        acceptances = np.ones(len(sources))
        np.divide(
            target_weights, source_weights, out=acceptances, where=target_weights < source_weights
        )
        matrix = np.zeros((site_count, site_count))
        np.add.at(matrix, (sources, targets), acceptances / self.neighbours.shape[1])
        rejection_probabilities = np.maximum(1 - matrix.sum(1), 0)
        matrix += np.diag(rejection_probabilities)
        matrix[self.weights == 0] = self.weights / self.weights.sum()
        return matrix


def grid_board(weights: Any = ((1, 1, 1),) * 3) -> Board:
    """Make a rectangular board with one step in either direction along each axis.

    A move across an edge is rejected.

    Args:
        weights: An array of site weights, with any number of axes. The default is 3×3 and uniform.

    Returns:
        A `Board` whose sites are numbered in row-major order.

    Raises:
        TypeError: If `weights` does not hold real numbers.
        ValueError: If `weights` is ragged, has a negative or non-finite entry, or is all 0.

    Example:
        >>> pj.pebbles.grid_board([1, 2, 1]).neighbours.tolist()
        [[1, -1], [2, 0], [-1, 1]]
    """
    weight_grid = np.atleast_1d(to_plain_array("weights", weights))
    site_weights = check_weights("weights", weight_grid.ravel())
    site_indices = np.arange(weight_grid.size).reshape(weight_grid.shape)
    padded_indices = np.pad(site_indices, 1, constant_values=OFF_BOARD)
    interior = (slice(1, -1),) * weight_grid.ndim
    neighbors_by_direction = [
        np.roll(padded_indices, shift, axis)[interior].ravel()
        for axis in range(weight_grid.ndim)
        for shift in (-1, 1)
    ]
    return Board(site_weights, np.stack(neighbors_by_direction, axis=1))


def lattice_gas(
    sites: int, particles: int
) -> tuple[Int[np.ndarray, "states particles"], list[Board]]:
    """Enumerate the configurations of ordered hard particles on a line, and their moves.

    Args:
        sites: The number of lattice sites.
        particles: The number of particles, from 1 to min(`sites`, 64).

    Returns:
        The occupied sites of every configuration, and one `Board` per particle. The sites of
        board k are the configurations, and its move shifts particle k left or right. A sweep in
        index order is therefore the product of the boards' transfer matrices.

    Raises:
        TypeError: If an argument is not an integer.
        ValueError: If an argument is out of range, or there are over 2,048 configurations.

    Example:
        >>> states, boards = pj.pebbles.lattice_gas(sites=3, particles=2)
        >>> states.tolist(), len(boards)
        ([[0, 1], [0, 2], [1, 2]], 2)
    """
    sites = check_count("sites", sites, minimum=1, maximum=MAX_STATES)
    max_particles = min(sites, MAX_LATTICE_PARTICLES)
    particles = check_count("particles", particles, minimum=1, maximum=max_particles)
    if math.comb(sites, particles) > MAX_STATES:
        raise ValueError(
            f"sites={sites} and particles={particles} give more than {MAX_STATES:,}"
            " configurations; use fewer sites or particles."
        )
    states = list(itertools.combinations(range(sites), particles))
    state_indices = {state: index for index, state in enumerate(states)}

    def find_shifted_state(state: tuple[int, ...], particle: int, shift: int) -> int:
        shifted = list(state)
        shifted[particle] += shift
        return state_indices.get(tuple(shifted), OFF_BOARD)

    def make_board(particle: int) -> Board:
        neighbors = [
            [find_shifted_state(state, particle, shift) for shift in (-1, 1)] for state in states
        ]
        return Board(np.ones(len(states)), np.array(neighbors))

    return np.array(states), [make_board(particle) for particle in range(particles)]


def _read_neighbor_table(neighbors: Any, site_count: int) -> Int32[np.ndarray, "sites directions"]:
    table = np.array(neighbors)
    is_integer_matrix = table.dtype.kind in "iu" and table.ndim == 2
    if not is_integer_matrix or len(table) != site_count or not table.size:
        raise ValueError(
            f"neighbours is {table.dtype}{list(table.shape)}; it must have a row of integers for"
            f" each of the {site_count} sites, padded to equal length with -1."
        )
    is_out_of_range = (table < OFF_BOARD) | (table >= site_count)
    raise_if_invalid("neighbours", table, is_out_of_range, f"from -1 to {site_count - 1}")
    return table.astype(np.int32)


def _list_edges(
    neighbors: Int[np.ndarray, "sites directions"],
) -> tuple[Int[np.ndarray, " edges"], Int[np.ndarray, " edges"]]:
    """List the source and the target site of every proposal that stays on the board."""
    sources, directions = np.nonzero(neighbors != OFF_BOARD)
    return sources, neighbors[sources, directions].astype(int)


def _check_symmetric_proposals(neighbors: Int[np.ndarray, "sites directions"]) -> None:
    """Raise unless each edge a → b occurs as often as b → a, using O(edges) memory."""
    site_count = len(neighbors)
    sources, targets = _list_edges(neighbors)
    edge_codes = [sources * site_count + targets, targets * site_count + sources]
    unique_codes, code_indices = np.unique(edge_codes, return_inverse=True)
    forward_indices, reverse_indices = code_indices
    forward_counts = np.bincount(forward_indices, minlength=len(unique_codes))
    reverse_counts = np.bincount(reverse_indices, minlength=len(unique_codes))
    excess = forward_counts - reverse_counts
    if excess.any():
        source, target = divmod(unique_codes[excess.argmax()], site_count)
        raise ValueError(
            f"neighbours proposes site {target} from {source} more often than {source} from"
            f" {target}; the Metropolis rule requires symmetric proposals."
        )


def _get_log_weight(
    log_weights: Float[Array, " entries"], site: Integer[Array, ""]
) -> Float[Array, ""]:
    """Look up `site`. Any index out of range, negative ones included, reads the last entry."""
    if site.dtype.kind not in "iu" or site.dtype.itemsize < 4 or site.ndim:
        raise TypeError(
            f"The state is {site.dtype}{list(site.shape)}; it must be a site index, as int32."
        )
    table = jnp.asarray(log_weights)
    return take_elements(table, jnp.minimum(site.astype(jnp.uint32), len(table) - 1))


def _draw_directions(
    direction_count: UInt32[Array, ""], key: PRNGKeyArray, moves: int
) -> MoveRandomness:
    """Draw each move's direction and acceptance bits from one word.

    For uniform u, the integer and the fractional part of `direction_count` × u are independent.
    """
    bits = draw_random_bits(key, moves)
    directions = multiply_high(bits, jnp.asarray(direction_count))
    return MoveRandomness(directions, acceptance_bits=bits * direction_count)


def _get_neighbor(
    neighbors: Int32[Array, "sites directions"],
    direction: UInt32[Array, ""],
    site: Integer[Array, ""],
) -> Integer[Array, ""]:
    flat_index = site.astype(jnp.uint32) * neighbors.shape[1] + direction
    return take_elements(jnp.ravel(neighbors), flat_index).astype(site.dtype)


def _count_visits(
    site_mask: Bool[Array, " sites"], path: Integer[Array, " moves"]
) -> Int32[Array, " sites"]:
    """Count the occurrences of each site in `path`.

    Only the shape of `site_mask` is used: unlike an integer in a `Partial`, it is never traced.
    """
    site_count = len(site_mask)
    if site_count <= _MAX_COMPARED_SITES:
        return jnp.stack([(path == site).sum(dtype=jnp.int32) for site in range(site_count)])

    def add_visit(move: Index, counts: Array) -> Array:
        site = get_element(path, move).astype(jnp.uint32)
        return set_element(counts, site, get_element(counts, site) + 1)

    zeros = jnp.zeros_like(path, jnp.int32, shape=site_mask.shape)
    return run_scalar_loop(len(path), add_visit, zeros)
