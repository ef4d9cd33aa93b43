"""Gradients of averages. Limits are 4 standard errors, from the spread of independent runs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate

import packlab_jax as pj
from packlab_jax import observables
from tests.helpers import compute_mean_z_score

Z = observables.compressibility_factor()
WIDE_Z = observables.compressibility_factor(0.5)  # which has far less noise in its gradient
KEYS = jax.random.split(jax.random.key(0), 4)
METROPOLIS = pj.metropolis(0.3)


def sample_states(key, states, step_size, sweep_count, interval):
    keys = jax.random.split(key, len(states.valid))
    kernel = pj.metropolis(step_size, "all_pairs")
    _, draws, _ = pj.run_chains(keys, kernel, states, sweep_count, lambda state: state, interval)
    return draws


def compute_bump(squared_distance, cutoff):
    """A smooth function of a distance that is zero beyond `cutoff`."""
    return (1 - squared_distance / cutoff**2).clip(min=0) ** 3


def compute_finite_differences(function, theta, step=1e-4):
    shifts = step * np.eye(len(theta))
    differences = [function(theta + shift) - function(theta - shift) for shift in shifts]
    return np.transpose(differences) / 2 / step


def make_two_disks(theta, periodic):
    """θ is both radii, both box lengths, and perhaps the cutoff of the bump."""
    positions = jnp.array([[0.25], [0.7]]) * theta[None, 2:4]
    state = pj.make_state(positions, theta[:2], theta[2:4], periodic)
    return state.chains(None).chains(np.zeros(8, int))


def run_replicas(function, theta, count=16):
    return np.array([function(theta, key) for key in jax.random.split(jax.random.key(0), count)])


@pytest.mark.newest_jax
def test_expectation_gradients_of_two_disks_match_quadrature():
    def compute_exact_means(theta):
        contact = theta[:2].sum()
        cutoff = theta[4]
        free_area = theta[2:4].prod() - np.pi * contact**2
        integral, _ = integrate.quad(
            lambda r: 2 * np.pi * r * compute_bump(np.array(r * r), cutoff), contact, cutoff
        )
        return np.array([1 + np.pi * contact**2 / 2 / free_area, integral / free_area])

    def estimate_means(theta, key):
        def measure_state(state):
            squared_distance = (pj.separations(state, 0, 1) ** 2).sum()
            return jnp.stack([WIDE_Z(state), compute_bump(squared_distance, theta[4])])

        states = sample_states(key, make_two_disks(theta, True), 1.5, 5000, 1)
        return pj.expectation(measure_state, states, 0.5)

    theta = np.array([0.5, 0.52, 2.95, 3.05, 1.45])
    actual = run_replicas(jax.jit(jax.jacfwd(estimate_means)), theta).reshape(16, -1)
    expected = compute_finite_differences(compute_exact_means, theta).ravel()
    is_nonzero = expected != 0
    assert not actual[:, ~is_nonzero].any()
    assert abs(compute_mean_z_score(actual[:, is_nonzero], expected[is_nonzero])).max() < 4
    assert (actual.std(0)[is_nonzero] / 4 < 0.25 * abs(expected[is_nonzero])).all()


@pytest.mark.newest_jax
def test_expectation_gradient_between_walls_matches_quadrature():
    def compute_exact_mean(theta):
        """⟨y²⟩ of the first disk from the center line. Two heights weigh as their free length."""
        radius, other_radius, length, width = theta
        nodes = (np.arange(1500) + 0.5) / 750 - 1
        y = nodes[:, None] * (width / 2 - radius)
        other_y = nodes[None] * (width / 2 - other_radius)
        squared_half_chord = np.maximum((radius + other_radius) ** 2 - (y - other_y) ** 2, 0)
        free_length = length - 2 * np.sqrt(squared_half_chord)
        return (free_length * y**2).sum() / free_length.sum()

    def measure_squared_height(state):
        return (state.positions[0, 1] - state.lengths[1] / 2) ** 2

    def estimate_mean(theta, key):
        states = sample_states(key, make_two_disks(theta, (True, False)), 1.0, 8000, 2)
        return pj.expectation(measure_squared_height, states)

    theta = np.array([0.45, 0.55, 2.6, 2.9])
    actual = run_replicas(jax.jit(jax.grad(estimate_mean)), theta)
    expected = compute_finite_differences(compute_exact_mean, theta, 1e-2)
    assert abs(compute_mean_z_score(actual, expected)).max() < 4
    assert (actual.std(0) / 4 < 0.1 * abs(expected)).all()


@pytest.mark.long
@pytest.mark.newest_jax
def test_expectation_gradients_of_64_disks_match_finite_differences():
    start = pj.pack(64, 0.4 * 1.03**2, dim=2, chains=8).to_state()

    def measure_state(state):
        squared_distances = (pj.separations(state, jnp.arange(8)[:, None]) ** 2).sum(-1)
        return jnp.stack([WIDE_Z(state), compute_bump(squared_distances, 2.0).sum() / 8])

    @jax.jit
    def estimate_mean_and_derivative(radius, key):
        def estimate_mean(radius):
            states = dataclasses.replace(start, radii=jnp.full_like(start.radii, radius))
            states = sample_states(key, states, 0.5, 2200, 4).chains(np.s_[:, 50:])
            return pj.expectation(measure_state, states, 0.5)

        return jnp.stack(jax.jvp(estimate_mean, (radius,), (1.0,)))

    radius = 0.5 / 1.03
    step = 0.014
    low, middle, high = (
        run_replicas(estimate_mean_and_derivative, radius + k * step, 8) for k in (-1, 0, 1)
    )
    actual = (low[:, 1] + 4 * middle[:, 1] + high[:, 1]) / 6  # Simpson's rule
    expected = (high[:, 0] - low[:, 0]) / (2 * step)
    assert abs(compute_mean_z_score(actual - expected, 0)).max() < 4
    assert ((actual - expected).std(0) / 8**0.5 < 0.15 * abs(expected.mean(0))).all()


@pytest.fixture(scope="module")
def stack():
    return pj.pack(6, 0.3, dim=2, chains=4).to_state()


def make_loss(observable):
    return lambda states: pj.expectation(observable, states).sum()


def sum_collision_pressures(states):
    _, _, info = pj.run_chains(KEYS, pj.event_chain(0.1), states, 2)
    return info.compressibility_factor.sum()


def sum_sampled_lengths(states):
    final, _, _ = pj.run_chains(KEYS, pj.volume_move(1.0), states, 2)
    return final.lengths.sum()


@pytest.mark.parametrize(
    ("field", "function", "message"),
    [
        (
            "radii",
            lambda s: pj.run_chains(KEYS, METROPOLIS, s, 2, Z)[1].mean(),
            "misses the contacts",
        ),
        ("radii", lambda s: pj.run_chains(KEYS, METROPOLIS, s, 2)[0].positions.mean(), "misses"),
        ("lengths", lambda s: (jax.vmap(pj.separations)(s) < 1).mean(), "misses the contacts"),
        ("radii", sum_collision_pressures, "from collisions"),
        ("radii", sum_sampled_lengths, "box"),
        ("radii", make_loss(observables.pair_correlation()), "PairCorrelation cannot"),
        ("radii", make_loss(observables.density_profile()), "DensityProfile cannot"),
        ("radii", make_loss(observables.bond_order()), "BondOrder cannot"),
        ("radii", make_loss(observables.contact_value()), "ContactValue cannot"),
        ("radii", make_loss(observables.insertion_probability()), "InsertionProbability cannot"),
        ("lengths", make_loss(observables.structure_factor()), "StructureFactor cannot"),
        ("radii", make_loss(lambda s: s.displacements), "Displacements"),
        ("radii", make_loss(lambda s: s.positions[0, 0] < 1), "a flag or a count"),
        ("radii", lambda s: make_loss(Z)(s.chains(0)), "needs many states"),
    ],
)
def test_differentiation_raises_where_it_would_be_wrong(stack, field, function, message):
    def evaluate_scaled(factor):
        return function(dataclasses.replace(stack, **{field: getattr(stack, field) * factor}))

    with pytest.raises(TypeError, match=message):
        jax.eval_shape(jax.grad(evaluate_scaled), 1.0)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_expectation_rejects_second_derivatives(stack, outer, inner):
    def compute_mean(factor):
        states = dataclasses.replace(stack, radii=stack.radii * factor)
        return pj.expectation(observables.density_mode(), states)

    with pytest.raises(TypeError, match="only first derivatives"):
        jax.eval_shape(outer(inner(compute_mean)), 1.0)


def test_expectation_gradient_is_nan_for_invalid_states_but_not_empty_shells(stack, quick_compiles):
    shells = observables.structure_factor(bins=40)

    @jax.jit
    @jax.value_and_grad
    def compute_total(factor, valid):
        states = dataclasses.replace(stack, radii=stack.radii * factor, valid=valid)
        return jnp.nansum(pj.expectation(shells, states))

    value, derivative = compute_total(1.0, stack.valid)
    assert np.isnan(shells(stack)).any()
    assert value == pytest.approx(np.nansum(np.mean(shells(stack), 0)), rel=1e-5)
    assert np.isfinite(derivative)
    assert derivative != 0
    assert np.isnan(compute_total(1.0, ~stack.valid)[1])
