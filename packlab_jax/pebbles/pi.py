"""Estimating π from the fraction of points in the square [-1, 1]² that hit the unit circle.

The lecture calls direct sampling the "beach" game, and the Markov chain the "heliport" game.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int32, PRNGKeyArray, Real, UInt32

from packlab_jax.core.arguments import raise_if_invalid, to_plain_array
from packlab_jax.pebbles.batched_runs import compute_mean_tally
from packlab_jax.pebbles.metropolis_kernel import (
    MetropolisKernel,
    MoveInfo,
    MoveRandomness,
    check_move_count,
    draw_random_bits,
)
from packlab_jax.xla.tracing import is_traced

MIN_STEP_SIZE = 2.0**-16
MAX_STEP_SIZE = 128

_CELLS_PER_SIDE = 2**24  # of the heliport's grid; the cell centers are exact in float32
_CELLS_PER_UNIT = _CELLS_PER_SIDE / 2

Point = Float[Array, " 2"]


class _Coordinates(NamedTuple):
    """Points as floats, or cell indices and their offsets as uint32, with one array per axis."""

    x: Array
    y: Array


def direct_pi(key: PRNGKeyArray, trials: int, runs: int = 1) -> Float[Array, " runs"]:
    """Estimate π as 4 × hits / `trials` from independent uniform points, with the `beach` kernel.

    The standard error of one run is √(π(4 - π)/trials).

    Args:
        key: One random key for all runs.
        trials: The number of points per run, from 1 to 2³⁶.
        runs: The number of independent runs, from 1 (the default) to 2²⁴.

    Returns:
        One estimate per run.

    Raises:
        TypeError: If `key` is not a random key, or a count is not an integer.
        ValueError: If `key` is a stack of keys, or a count is out of range.

    Example:
        >>> estimates = pj.pebbles.direct_pi(jax.random.key(0), trials=4096, runs=32)
        >>> round(float(estimates.mean()), 1)
        3.1
    """
    return 4 * compute_mean_tally(key, beach(), np.zeros(2, np.float32), trials, runs)


def markov_pi(
    key: PRNGKeyArray, trials: int, runs: int = 1, step_size: Real[ArrayLike, ""] = 1.0
) -> Float[Array, " runs"]:
    """Estimate π as 4 × hits / `trials` from the `heliport` chain, started at the corner (1, 1).

    There is no burn-in, so a run that is short compared with 1/step_size² is biased by its start.

    Args:
        key: One random key for all runs.
        trials: The number of moves per run, from 1 to 2³⁶.
        runs: The number of independent runs, from 1 (the default) to 2²⁴.
        step_size: The maximum displacement per axis, in units of the circle's radius, from 2⁻¹⁶
            to 128. The default is 1.

    Returns:
        One estimate per run. They are NaN if a traced `step_size` is out of range.

    Raises:
        TypeError: If `key` is not a random key, or a count is not an integer.
        ValueError: If `key` is a stack of keys, or a count or `step_size` is out of range.

    Example:
        >>> pj.pebbles.markov_pi(jax.random.key(0), trials=4096, runs=32, step_size=0.3).shape
        (32,)
    """
    kernel = heliport(step_size)
    hit_fractions = compute_mean_tally(key, kernel, np.ones(2, np.float32), trials, runs)
    if is_traced(kernel):
        return jnp.where(_is_valid_step(kernel.step_size), 4 * hit_fractions, jnp.nan)
    return 4 * hit_fractions


def beach(moves: int = 1) -> "BeachKernel":
    """Make a kernel that draws independent uniform points in the square.

    Args:
        moves: The number of points per call, from 1 (the default) to 2²⁰.

    Returns:
        A kernel whose state is the last point, as two floats. `info.tally` counts the hits.

    Raises:
        TypeError: If `moves` is not an integer.
        ValueError: If `moves` is out of range.

    Example:
        >>> point, info = pj.pebbles.beach(moves=100)(jax.random.key(0), jnp.zeros(2))
        >>> point.shape, int(info.accepted)
        ((2,), 100)
    """
    return BeachKernel(check_move_count(moves))


def heliport(step_size: Real[ArrayLike, ""], moves: int = 1) -> "HeliportKernel":
    """Make a Metropolis kernel for the uniform distribution on the square.

    Each move proposes a displacement that is uniform on [-δ, δ]². A move out of the square is
    rejected, and the old point counts again. At equilibrium the acceptance rate is (1 - δ/4)²,
    for δ ≤ 2.

    Args:
        step_size: δ, in units of the circle's radius, from 2⁻¹⁶ to 128.
        moves: The number of moves per call, from 1 (the default) to 2²⁰.

    Returns:
        A kernel whose state is a point in the square, as two floats. `info.tally` counts the hits
        after every move, rejected moves included. Invalid traced input gives a NaN state.

    Raises:
        TypeError: If `moves` is not an integer.
        ValueError: If `step_size` is not a scalar, or either argument is out of range.

    Example:
        >>> point, info = pj.pebbles.heliport(0.01, moves=10)(jax.random.key(0), jnp.zeros(2))
        >>> int(info.accepted), int(info.tally)
        (10, 10)
    """
    step = to_plain_array("step_size", step_size)
    if step.ndim:
        raise ValueError(f"step_size has shape {step.shape}; it must be one number.")
    if not is_traced(step):
        requirement = f"from {MIN_STEP_SIZE:.2g} to {MAX_STEP_SIZE}"
        raise_if_invalid("step_size", step, ~np.asarray(_is_valid_step(step)), requirement)
    return HeliportKernel(step.astype(np.float32), check_move_count(moves))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BeachKernel:
    """The kernel that `beach` returns. It uses only the dtype of the previous point."""

    moves: int = dataclasses.field(metadata={"static": True})

    def __call__(self, key: PRNGKeyArray, point: Point) -> tuple[Point, MoveInfo]:
        points = _to_uniform_points(draw_random_bits(key, self.moves))
        moves = jnp.int32(self.moves)
        last_point = jnp.stack([points.x[-1], points.y[-1]]).astype(_read_point(point).dtype)
        return last_point, MoveInfo(accepted=moves, attempted=moves, tally=_count_hits(points))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class HeliportKernel:
    """The kernel that `heliport` returns. It moves on an integer grid, to be exactly symmetric."""

    step_size: Float[ArrayLike, "*stack"]  # stacked only by `vmap`
    moves: int = dataclasses.field(metadata={"static": True})

    def __call__(self, key: PRNGKeyArray, point: Point) -> tuple[Point, MoveInfo]:
        point = _read_point(point)
        self.check_states(point)
        cell_kernel = MetropolisKernel(
            log_weight=Partial(_is_inside_square),
            draw_randomness=Partial(_draw_cell_offsets, self.step_size),
            propose_state=Partial(_shift_cell),
            tally_path=Partial(_count_cell_hits),
            moves=self.moves,
        )
        cell, info = cell_kernel(key, _find_cell(point))
        is_valid = _is_valid_step(self.step_size) & (abs(point) <= 1).all()
        final_point = jnp.where(is_valid, jnp.stack(_compute_cell_centers(cell)), jnp.nan)
        return final_point.astype(point.dtype), info

    def check_states(self, points: Float[ArrayLike, "*stack 2"]) -> None:
        """Raise if any untraced point is outside the square. `run_chains` calls this."""
        if not is_traced(points):
            points = np.asarray(points)
            is_inside = abs(points) <= 1
            raise_if_invalid("The start", points, ~is_inside, "from -1 to 1, in the square")


def _read_point(state: Any) -> Point:
    point = jnp.asarray(state)
    if point.shape != (2,) or point.dtype.kind != "f":
        raise TypeError(f"The state is {point.dtype}{list(point.shape)}; it must be two floats.")
    return point


def _is_valid_step(step_size: Any) -> Bool[Array, ""]:
    return (step_size >= MIN_STEP_SIZE) & (step_size <= MAX_STEP_SIZE)


def _to_uniform_points(bits: UInt32[Array, " moves"]) -> _Coordinates:
    """Convert each word to a point p in (-1, 1)², such that p and -p are equally likely.

    One word serves both coordinates, because random bits are most of the cost of a move. Each half
    of the word supplies the high bits of one coordinate and the low bits of the other, which
    spreads the 2³² points over all 2²⁴ values of each coordinate.
    """
    swapped_halves = bits << 16 | bits >> 16
    x = (bits.view(jnp.int32) >> 8).astype(jnp.float32)
    y = (swapped_halves.view(jnp.int32) >> 8).astype(jnp.float32)
    return _Coordinates((x + 0.5) * 2.0**-23, (y + 0.5) * 2.0**-23)


def _count_hits(points: _Coordinates) -> Int32[Array, ""]:
    return (points.x * points.x + points.y * points.y < 1).sum(dtype=jnp.int32)


def _count_cell_hits(cells: _Coordinates) -> Int32[Array, ""]:
    return _count_hits(_compute_cell_centers(cells))


def _find_cell(point: Point) -> _Coordinates:
    """Find the indices of the cell that holds `point`. The upper edge is in the last cell."""
    signed_indices = jnp.floor(point * _CELLS_PER_UNIT).astype(jnp.int32)
    indices = jnp.minimum(signed_indices + _CELLS_PER_SIDE // 2, _CELLS_PER_SIDE - 1)
    return _Coordinates(*indices.astype(jnp.uint32))


def _compute_cell_centers(cells: _Coordinates) -> _Coordinates:
    def to_center(index: UInt32[Array, "*moves"]) -> Float32[Array, "*moves"]:
        half_cells = 2 * index.view(jnp.int32) + 1 - _CELLS_PER_SIDE
        return half_cells.astype(jnp.float32) / _CELLS_PER_SIDE

    return _Coordinates(to_center(cells.x), to_center(cells.y))


def _is_inside_square(cell: _Coordinates) -> Bool[Array, ""]:
    # One comparison tests all four edges: the bound is a power of two, and negative indices wrap.
    return (cell.x | cell.y) < _CELLS_PER_SIDE


def _draw_cell_offsets(
    step_size: Float32[Array, ""], key: PRNGKeyArray, moves: int
) -> MoveRandomness:
    """Draw each move's displacement, in cells. Truncation toward zero keeps it symmetric."""
    points = _to_uniform_points(draw_random_bits(key, moves))
    x = (points.x * (step_size * _CELLS_PER_UNIT)).astype(jnp.int32)
    y = (points.y * (step_size * _CELLS_PER_UNIT)).astype(jnp.int32)
    offsets = _Coordinates(x.view(jnp.uint32), y.view(jnp.uint32))
    return MoveRandomness(offsets, acceptance_bits=None)


def _shift_cell(offset: _Coordinates, cell: _Coordinates) -> _Coordinates:
    return _Coordinates(cell.x + offset.x, cell.y + offset.y)
