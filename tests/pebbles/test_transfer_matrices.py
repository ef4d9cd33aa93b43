import numpy as np
import pytest

from packlab_jax import pebbles

CYCLE = np.roll(np.eye(3), 1, axis=1)
DISCONNECTED = pebbles.grid_board([1, 0, 1]).transfer_matrix()
WEIGHTED_BOARD = pebbles.grid_board(pebbles.INHOMOGENEOUS)


def test_balance_of_cycle_is_global_but_not_detailed():
    assert pebbles.obeys_global_balance(CYCLE, [1, 1, 1])
    assert not pebbles.obeys_detailed_balance(CYCLE, [1, 1, 1])


def test_balance_fails_for_weights_of_another_board():
    matrix = pebbles.grid_board().transfer_matrix()
    assert not pebbles.obeys_global_balance(matrix, WEIGHTED_BOARD.weights)
    assert not pebbles.obeys_detailed_balance(matrix, WEIGHTED_BOARD.weights)


def test_global_balance_detects_imbalance_of_tiny_flows():
    assert not pebbles.obeys_global_balance([[1 - 1e-9, 1e-9], [2e-9, 1 - 2e-9]], [1, 1])


def test_relaxation_time_ignores_sites_of_zero_weight():
    path_of_five = pebbles.grid_board([[0, 0, 1], [0, 0, 1], [1, 1, 1]]).transfer_matrix()
    second_eigenvalue = (1 + np.cos(np.pi / 5)) / 2
    assert pebbles.relaxation_time(path_of_five) == pytest.approx(-1 / np.log(second_eigenvalue))


def test_relaxation_time_of_periodic_disconnected_and_trivial_chains():
    assert pebbles.relaxation_time(CYCLE) == np.inf
    assert pebbles.relaxation_time(DISCONNECTED) == np.inf
    assert pebbles.relaxation_time([[1]]) == 0


def test_stationary_distribution_resolves_tiny_entries():
    matrix = pebbles.grid_board([1e-300, 1e-100, 1e100, 1e300]).transfer_matrix()
    distribution = pebbles.stationary_distribution(matrix)
    assert distribution[2:] == pytest.approx([1e-200, 1], abs=0, rel=1e-9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pebbles.stationary_distribution(DISCONNECTED), "cannot reach each other"),
        (lambda: pebbles.relaxation_time(WEIGHTED_BOARD.transfer_matrix().T), r"P\[from, :\]"),
        (lambda: pebbles.relaxation_time([[2, -1], [0, 1]]), "0 or more"),
        (lambda: pebbles.relaxation_time([0.5, 0.5]), "square"),
        (lambda: pebbles.obeys_global_balance(np.eye(2), [1]), "2 states"),
    ],
)
def test_matrix_functions_reject_invalid_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
