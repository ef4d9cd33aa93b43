"""Exact properties of a finite Markov chain, in float64, from its transfer matrix P[from, to].

A distribution is a row vector: after t moves it is `start @ matrix_power(P, t)`.
"""

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Real
from scipy.sparse.csgraph import connected_components

from packlab_jax.core.arguments import check_count, check_weights, raise_if_invalid, to_plain_array

MAX_STATES = 2048  # the cost is cubic in the number of states

_RELATIVE_TOLERANCE = 1e-6  # allows for a matrix or weights in float32
_MIN_SPECTRAL_GAP = 1e-12  # float64 cannot resolve a smaller 1 - |λ₂|

Matrix = Real[ArrayLike, "states states"]
Weights = Real[ArrayLike, " states"]


def obeys_global_balance(matrix: Matrix, weights: Weights) -> bool:
    """Test whether Σₐ wₐ P[a, b] = w_b for every state b, so that w is stationary.

    Args:
        matrix: The transfer matrix P[from, to], of up to 2,048 states.
        weights: The relative weight w of each state.

    Returns:
        Whether each state's inflow equals its outflow, to a relative tolerance of 10⁻⁶.

    Raises:
        ValueError: If `matrix` is not a row-stochastic matrix, or `weights` is invalid or has
            another length.

    Example:
        >>> cycle = [[0, 1, 0], [0, 0, 1], [1, 0, 0]]
        >>> pj.pebbles.obeys_global_balance(cycle, [1, 1, 1])
        True
    """
    flows = _compute_flows(matrix, weights)
    return bool(np.allclose(flows.sum(0), flows.sum(1), rtol=_RELATIVE_TOLERANCE, atol=0))


def obeys_detailed_balance(matrix: Matrix, weights: Weights) -> bool:
    """Test whether wₐ P[a, b] = w_b P[b, a] for every pair of states, which implies global balance.

    Args:
        matrix: The transfer matrix P[from, to], of up to 2,048 states.
        weights: The relative weight w of each state.

    Returns:
        Whether every flow equals its reverse, to a relative tolerance of 10⁻⁶.

    Raises:
        ValueError: If `matrix` is not a row-stochastic matrix, or `weights` is invalid or has
            another length.

    Example:
        >>> cycle = [[0, 1, 0], [0, 0, 1], [1, 0, 0]]
        >>> pj.pebbles.obeys_detailed_balance(cycle, [1, 1, 1])
        False
    """
    flows = _compute_flows(matrix, weights)
    return bool(np.allclose(flows, flows.T, rtol=_RELATIVE_TOLERANCE, atol=0))


def stationary_distribution(matrix: Matrix) -> Float[np.ndarray, " states"]:
    """Compute the distribution π with π P = π.

    Args:
        matrix: The transfer matrix P[from, to], of up to 2,048 states.

    Returns:
        π, which sums to 1 and is 0 on transient states. Even tiny entries are accurate.

    Raises:
        ValueError: If `matrix` is not a row-stochastic matrix, or π is not unique because the
            chain has more than one closed class of states.

    Example:
        >>> pj.pebbles.stationary_distribution([[0, 1], [0.25, 0.75]]).round(6).tolist()
        [0.2, 0.8]
    """
    probabilities = _read_transfer_matrix(matrix)
    closed_classes = _find_closed_classes(probabilities)
    if len(closed_classes) > 1:
        raise ValueError(
            f"States {closed_classes[0].argmax()} and {closed_classes[1].argmax()} of matrix cannot"
            " reach each other, so the stationary distribution is not unique."
        )
    [is_recurrent] = closed_classes
    distribution = np.zeros(len(probabilities))
    irreducible_matrix = probabilities[np.ix_(is_recurrent, is_recurrent)]
    distribution[is_recurrent] = _solve_irreducible_chain(irreducible_matrix)
    return distribution


def relaxation_time(matrix: Matrix) -> float:
    """Compute τ = -1/ln|λ₂|, where λ₂ is the eigenvalue of second largest modulus.

    The distance to the stationary distribution decays as exp(-t/τ).

    Args:
        matrix: The transfer matrix P[from, to], of up to 2,048 states.

    Returns:
        τ, in moves. It is infinite if the chain is periodic, has more than one closed class of
        states, or has τ above 10¹², which float64 cannot resolve.

    Raises:
        ValueError: If `matrix` is not a row-stochastic matrix.

    Example:
        >>> round(pj.pebbles.relaxation_time(pj.pebbles.grid_board().transfer_matrix()), 3)
        3.476
    """
    moduli = np.sort(abs(np.linalg.eigvals(_read_transfer_matrix(matrix))))
    second_modulus = moduli[:-1].max(initial=0)
    if second_modulus > 1 - _MIN_SPECTRAL_GAP:
        return np.inf
    return float(-1 / np.log(second_modulus)) if second_modulus else 0.0


def _read_transfer_matrix(matrix: Matrix) -> Float[np.ndarray, "states states"]:
    """Validate `matrix`, and return a float64 copy whose rows are renormalized."""
    values = to_plain_array("matrix", matrix)
    if values.ndim != 2 or values.shape[0] != values.shape[1]:
        raise ValueError(f"matrix has shape {values.shape}; it must be square.")
    check_count("The number of states", len(values), minimum=1, maximum=MAX_STATES)
    probabilities = np.array(values, float)
    raise_if_invalid("matrix", probabilities, ~(probabilities >= 0), "0 or more")
    row_sums = probabilities.sum(1)
    is_normalized = abs(row_sums - 1) <= _RELATIVE_TOLERANCE
    raise_if_invalid("The sum of matrix", row_sums, ~is_normalized, "1, since a row is P[from, :]")
    return probabilities / row_sums[:, None]


def _compute_flows(matrix: Matrix, weights: Weights) -> Float[np.ndarray, "states states"]:
    """Compute wₐ P[a, b] for a ≠ b. The diagonal is 0, since it would mask a small imbalance."""
    probabilities = _read_transfer_matrix(matrix)
    state_weights = check_weights("weights", weights)
    if len(state_weights) != len(probabilities):
        raise ValueError(
            f"weights has {len(state_weights)} entries, but matrix has {len(probabilities)} states."
        )
    np.fill_diagonal(probabilities, 0)
    return state_weights[:, None] * probabilities


def _find_closed_classes(
    matrix: Float[np.ndarray, "states states"],
) -> list[Bool[np.ndarray, " states"]]:
    """Find a mask for each strongly connected set of states that no transition leaves."""
    has_transition = matrix > 0
    class_count, labels = connected_components(has_transition, connection="strong")
    can_leave_class = (has_transition & (labels[:, None] != labels)).any(1)
    closed_labels = np.setdiff1d(np.arange(class_count), labels[can_leave_class])
    return [labels == label for label in closed_labels]


def _solve_irreducible_chain(
    matrix: Float[np.ndarray, "states states"],
) -> Float[np.ndarray, " states"]:
    """Find the stationary distribution by Grassmann-Taksar-Heyman elimination.

    It never subtracts, so there is no cancellation. `matrix` is overwritten.
    """
    for k in range(len(matrix) - 1, 0, -1):
        matrix[:k, k] /= matrix[k, :k].sum()
        matrix[:k, :k] += np.outer(matrix[:k, k], matrix[k, :k])
    weights = np.ones(len(matrix))
    for k in range(1, len(matrix)):
        weights[k] = weights[:k] @ matrix[:k, k]
        weights[: k + 1] /= max(weights[k], 1)  # prevents overflow
    return weights / weights.sum()
