import jax
import jax.numpy as jnp
import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax import pebbles
from tests.helpers import compute_mean_z_score, compute_z_score

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 64)


def propose_uniform_step(key, x):
    return x + jax.random.uniform(key, x.shape, x.dtype, -2, 2)


@pytest.fixture(scope="module")
def two_rods():
    return pj.make_state([[0.0], [2.0]], 0.5, [4]).chains(None).chains(np.zeros(64, int))


@pytest.mark.newest_jax
def test_metropolis_samples_continuous_weight_with_forbidden_states():
    """x² exp(-x) has mean 3, and its logarithm is NaN below 0."""
    kernel = pebbles.metropolis(lambda x: 2 * jnp.log(x) - x, propose_uniform_step, moves=10)
    _, trace, info = pj.run_chains(KEYS, kernel, jnp.ones(64), 2000, lambda x: x, 1)
    assert abs(compute_z_score(pj.estimate(trace, burn_in=200), 3)) < 4
    assert trace.min() > 0
    assert (info.attempted == 10).all()
    assert info.tally is None


@pytest.mark.newest_jax
def test_metropolis_samples_discrete_pytree_with_traced_weight():
    """Two coupled spins align with probability 1/(1 + exp(-2β)), for any constant in ln w."""

    def propose_spin_flip(key, spins):
        should_flip_a = jax.random.bernoulli(key)
        return {"a": spins["a"] ^ should_flip_a, "b": spins["b"] ^ ~should_flip_a}

    def measure_alignment(beta):
        kernel = pebbles.metropolis(
            lambda spins: jnp.where(spins["a"] == spins["b"], beta, -beta) + 2.0**21,
            propose_spin_flip,
            moves=100,
            tally=lambda spins: spins["a"] == spins["b"],
        )
        start = {"a": jnp.ones(64, bool), "b": jnp.ones(64, bool)}
        _, _, info = pj.run_chains(KEYS, kernel, start, 30, interval=1)
        return info.tally[:, 1:].mean(1) / 100

    betas = np.float32([-0.25, 0.75])
    alignments = np.asarray(jax.vmap(measure_alignment)(betas))
    assert abs(compute_mean_z_score(alignments.T, 1 / (1 + np.exp(-2 * betas)))).max() < 4


@pytest.mark.newest_jax
def test_metropolis_accepts_boolean_weights_and_tallies_rejected_moves():
    kernel = pebbles.metropolis(
        lambda x: (abs(x) <= 1).all(), propose_uniform_step, moves=500, tally=lambda x: x @ x < 1
    )
    with jax.enable_x64(True):
        final, _, info = pj.run_chains(KEYS, kernel, jnp.zeros((64, 3)), 20, interval=1)
    assert final.dtype == np.float64
    assert abs(compute_mean_z_score(np.asarray(info.tally)[:, 1:].mean(1) / 500, np.pi / 6)) < 4
    assert abs(compute_mean_z_score(np.asarray(info.accepted).mean(1) / 500, 1 / 8)) < 4


def test_metropolis_stays_at_traced_forbidden_start_and_tallies_without_overflow():
    kernel = pebbles.metropolis(
        lambda x: jnp.where(x < 9, 0, -jnp.inf), lambda key, x: x ^ 1, 4096, lambda x: x * x
    )
    _, info = jax.jit(kernel.__call__)(KEY, 1024)
    assert info.accepted == 0
    assert info.tally == 2.0**32


@pytest.mark.newest_jax
def test_metropolis_rejects_overlapping_states(quick_compiles, two_rods):
    """On a ring of length 4, the distance d is in [1, 2], so with weight d its mean is 14/9."""

    def compute_distance(state):
        return abs(pj.separations(state, 0, 1)[0])

    kernel = pebbles.metropolis(
        lambda state: jnp.log(compute_distance(state)),
        lambda key, state: state.with_positions(propose_uniform_step(key, state.positions)),
    )
    _, trace, _ = pj.run_chains(KEYS, kernel, two_rods, 500, compute_distance, 1)
    assert abs(compute_z_score(pj.estimate(trace, burn_in=50), 14 / 9)) < 4


@pytest.mark.parametrize("sweep", [pj.metropolis(0.1), pj.event_chain(0.1)])
def test_metropolis_rejects_sweep_as_proposal(sweep, two_rods):
    propose = jax.jit(lambda key, state: sweep(key, state)[0])
    with pytest.raises(ValueError, match="not a symmetric proposal"):
        pj.run_chains(KEYS, pebbles.metropolis(lambda _: 0.0, propose), two_rods, 1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"log_weight": jnp.log}, ValueError, r"start\[0\] is -inf"),
        ({"log_weight": lambda x: jnp.sqrt(5 - x)}, ValueError, r"start\[6\] is nan"),
        ({"log_weight": lambda x: x < 9}, ValueError, r"start\[9\] is False"),
        ({"log_weight": lambda x: jnp.stack([x, x])}, TypeError, "one real number"),
        ({"log_weight": [1, 2]}, TypeError, "log_weight is .* function"),
        ({"propose": lambda key, x: jnp.stack([x, x])}, TypeError, r"returned float32\[2\]"),
        ({"propose": lambda key, x: x.astype(int)}, TypeError, "returned int32"),
        ({"moves": 0}, ValueError, "moves is 0"),
    ],
)
def test_metropolis_rejects_invalid_arguments(changes, error, message):
    arguments = {"log_weight": jnp.sin, "propose": propose_uniform_step} | changes
    with pytest.raises(error, match=message):
        pj.run_chains(KEYS, pebbles.metropolis(**arguments), jnp.arange(64.0), 1)
