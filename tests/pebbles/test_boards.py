import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packlab_jax as pj
from packlab_jax import pebbles
from tests.helpers import compute_mean_z_score

KEY = jax.random.key(0)
UNIFORM_BOARD = pebbles.grid_board()
WEIGHTED_BOARD = pebbles.grid_board(pebbles.INHOMOGENEOUS)
CORNER = 8


def test_transfer_matrix_of_uniform_board_rejects_only_at_edges():
    matrix = UNIFORM_BOARD.transfer_matrix()
    assert matrix[CORNER].tolist() == [0, 0, 0, 0, 0, 0.25, 0, 0.25, 0.5]
    assert matrix[7].tolist() == [0, 0, 0, 0, 0.25, 0, 0.25, 0.25, 0.25]  # the top edge
    assert matrix[4].tolist() == [0, 0.25, 0, 0.25, 0, 0.25, 0, 0.25, 0]  # the center


def test_transfer_matrix_of_weighted_board_accepts_by_weight_ratio():
    matrix = WEIGHTED_BOARD.transfer_matrix()
    assert matrix[CORNER].tolist() == [0, 0, 0, 0, 0, 0.125, 0, 0.125, 0.75]
    assert matrix[3, 0] == 0.25
    assert matrix[0, 3] == pytest.approx(0.25 / 6)
    distribution = pebbles.stationary_distribution(matrix)
    assert distribution[8] / distribution[7] == pytest.approx(2)
    assert distribution[6] / distribution[3] == pytest.approx(4)


@pytest.mark.newest_jax
@pytest.mark.parametrize(
    ("board", "second_eigenvalue", "tau", "acceptance"),
    [(UNIFORM_BOARD, 0.75, 3.476059, 2 / 3), (WEIGHTED_BOARD, 0.926881, 13.170038, 0.3)],
)
def test_board_kernel_follows_powers_of_transfer_matrix(board, second_eigenvalue, tau, acceptance):
    matrix = board.transfer_matrix()

    def compute_distribution(moves):
        return np.linalg.matrix_power(matrix, moves)[CORNER]

    def compute_distance(moves):
        return abs(compute_distribution(moves) - board.weights / board.weights.sum()).sum()

    assert pebbles.relaxation_time(matrix) == pytest.approx(tau, abs=1e-6)
    assert compute_distance(91) / compute_distance(90) == pytest.approx(second_eigenvalue, rel=0.01)

    chain_count = 5000
    keys = jax.random.split(KEY, chain_count)
    starts = jnp.full(chain_count, CORNER)
    _, path, info = pj.run_chains(keys, board.kernel(tally=True), starts, 200, lambda site: site, 1)
    path = np.asarray(path)
    for moves in 1, 2, 5, 20, 200:
        expected = chain_count * compute_distribution(moves)
        counts = np.bincount(path[:, moves - 1], minlength=9)
        assert (abs(counts - expected) <= 4 * expected**0.5).all()
    assert abs(compute_mean_z_score(np.asarray(info.accepted)[:, 150:].mean(1), acceptance)) < 4
    np.testing.assert_array_equal(info.tally, np.eye(9)[path])


@pytest.mark.newest_jax
@pytest.mark.parametrize(
    "board",
    [
        WEIGHTED_BOARD,
        pebbles.grid_board([[1e-30, 2e-30, 1e-30], [1e-30, 0, 5e-30], [1e-30, 1e-30, 0]]),
        pebbles.grid_board(1 + np.arange(20).reshape(4, 5) % 3),
        pebbles.Board([1, 2, 3, 4], [[1, 2, 3], [0, 1, -1], [0, 3, 3], [0, 2, 2]]),
    ],
    ids=["3x3", "zero weights", "large", "graph"],
)
def test_visits_are_proportional_to_weights(board):
    visits = np.asarray(board.visits(KEY, 50_000, 100), float)
    expected = board.weights / board.weights.sum()
    is_allowed = board.weights > 0
    np.testing.assert_allclose(visits[:, is_allowed].sum(1), 1, rtol=1e-6)
    assert abs(compute_mean_z_score(visits[:, is_allowed], expected[is_allowed])).max() < 4
    np.testing.assert_allclose(pebbles.stationary_distribution(board.transfer_matrix()), expected)


@given(
    st.lists(st.floats(-40, 40), min_size=12, max_size=12),
    st.sampled_from([(12,), (3, 4), (2, 3, 2)]),
)
def test_grid_board_obeys_detailed_balance_for_any_weights(log_weights, shape):
    weights = np.exp(log_weights)
    matrix = pebbles.grid_board(weights.reshape(shape)).transfer_matrix()
    assert pebbles.obeys_detailed_balance(matrix, weights)
    assert pebbles.obeys_global_balance(matrix, weights)
    np.testing.assert_allclose(pebbles.stationary_distribution(matrix), weights / weights.sum())


def test_lattice_gas_sweep_obeys_global_but_not_detailed_balance():
    states, boards = pebbles.lattice_gas(sites=5, particles=2)
    move_matrices = [board.transfer_matrix() for board in boards]
    weights = np.ones(10)
    assert all(pebbles.obeys_detailed_balance(matrix, weights) for matrix in move_matrices)
    sweep = functools.reduce(np.matmul, move_matrices)
    assert pebbles.obeys_global_balance(sweep, weights)
    assert not pebbles.obeys_detailed_balance(sweep, weights)
    random_particle_move = np.mean(move_matrices, 0)
    assert pebbles.obeys_detailed_balance(random_particle_move, weights)
    np.testing.assert_allclose(pebbles.stationary_distribution(sweep), 0.1)
    # Both particles can shift left in one sweep, but particle 1 blocks the reverse.
    right = states.tolist().index([1, 2])
    left = states.tolist().index([0, 1])
    assert sweep[right, left] == 0.25
    assert sweep[left, right] == 0


def run_overflowing_tally():
    kernel = UNIFORM_BOARD.kernel(2**20)
    pj.run_chains(KEY[None], kernel, np.zeros(1, int), 4096, interval=4096)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pebbles.grid_board([[1, -1]]), ValueError, r"weights\[1\] is -1"),
        (lambda: pebbles.grid_board([1, np.nan]), ValueError, "is nan"),
        (lambda: pebbles.grid_board([0, 0]), ValueError, "above zero"),
        (lambda: pebbles.grid_board([]), ValueError, "above zero"),
        (lambda: pebbles.grid_board([[1, 2], [1]]), ValueError, "rectangular"),
        (lambda: pebbles.Board([1, 1], [[1], [1]]), ValueError, "site 1 from 0 more often"),
        (lambda: pebbles.Board([1, 1], [[2], [0]]), ValueError, "from -1 to 1"),
        (lambda: pebbles.Board([1, 1], [[1]]), ValueError, "each of the 2 sites"),
        (lambda: pebbles.Board([1, 1], [[1, 0], [0]]), ValueError, "padded with -1"),
        (lambda: pebbles.grid_board([1, 0]).visits(KEY, 5, start=1), ValueError, "weight 0"),
        (lambda: UNIFORM_BOARD.visits(KEY, 5, start=9), ValueError, "start is 9"),
        (lambda: UNIFORM_BOARD.kernel()(KEY, 9), ValueError, "log_weight of the start is -inf"),
        (lambda: UNIFORM_BOARD.kernel()(KEY, np.uint8(1)), TypeError, "as int32"),
        (lambda: UNIFORM_BOARD.kernel()(KEY, 1.0), TypeError, "site index"),
        (run_overflowing_tally, ValueError, "overflow"),
        (lambda: pebbles.grid_board(np.ones(9801)).transfer_matrix(), ValueError, "at most 2,048"),
        (lambda: pebbles.lattice_gas(3, 4), ValueError, "particles is 4"),
        (lambda: pebbles.lattice_gas(100, 50), ValueError, "use fewer"),
    ],
)
def test_boards_reject_invalid_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
