import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import packlab_jax as pj
from packlab_jax.states import sum_pairs as sum_pairs_module
from packlab_jax.states.validation import make_host_states
from packlab_jax.xla.platforms import assume_cpu_program

pytestmark = pytest.mark.usefixtures("quick_compiles")


def make_lattice_state(shape, periodic, seed=0, scale=1.0):
    """Particles of two sizes, displaced at random from lattice sites 1.5 * scale apart."""
    rng = np.random.default_rng(seed)
    sites = 1.5 * (np.indices(shape).reshape(len(shape), -1).T + 0.5)
    positions = sites + rng.uniform(-0.24, 0.24, sites.shape)
    radii = np.resize([0.5, 0.3], len(sites))
    arrays = scale * positions, scale * radii, scale * 1.5 * np.array(shape)
    boundary = pj.Box(shape, periodic).boundary
    return make_host_states(*arrays, np.zeros(len(sites), int), boundary=boundary)


def stack_states(states):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *states)


def sum_pairs_directly(function, state, cutoff):
    """The reference: a loop over all pairs and images, in float64."""
    packing = state.to_packing()
    images = itertools.product(*[range(-2, 3) if flag else [0] for flag in state.periodic])
    shifts = np.array(list(images)) * packing.box.lengths
    terms = []
    for i, j in itertools.combinations(range(len(packing.radii)), 2):
        separations = packing.positions[j] - packing.positions[i] + shifts
        for separation in separations[np.linalg.norm(separations, axis=1) < cutoff]:
            terms.append(function(separation, packing.radii[i] + packing.radii[j]))
    return jax.tree.map(lambda *values: np.sum(values, axis=0, dtype=float), *terms)


def compute_energy(separation, contact_distance):
    return contact_distance**2 / (separation**2).sum()


def compute_several_values(separation, contact_distance):
    energy = compute_energy(separation, contact_distance)
    return {"count": True, "values": (energy, separation[-1] * separation)}


@pytest.fixture(scope="module")
def rods():
    return make_lattice_state((6,), True)


@pytest.mark.parametrize("is_cpu_program", [True, False])
@pytest.mark.parametrize(
    ("shape", "periodic", "cutoffs"),
    [
        ((7, 6), True, [1.6, 4.0, 9.0]),  # up to the shortest side
        ((2, 3, 4), (True, False, True), [1.6, 3.0]),  # images between walls
        ((6,), False, [1.6, 1e30]),
    ],
)
def test_sum_pairs_matches_a_double_loop(shape, periodic, cutoffs, is_cpu_program):
    state = make_lattice_state(shape, periodic)
    for cutoff in cutoffs:
        with assume_cpu_program(is_cpu_program):
            actual = pj.sum_pairs(compute_several_values, state, cutoff)
        expected = sum_pairs_directly(compute_several_values, state, cutoff)
        assert actual["count"] == expected["count"]
        chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=2e-6 * expected["count"])


@pytest.mark.parametrize("is_cpu_program", [True, False])
def test_sum_pairs_counts_the_neighbors_of_a_large_system(is_cpu_program):
    """More than 512 particles take the partitioned search."""
    with assume_cpu_program(is_cpu_program):
        actual = pj.sum_pairs(lambda *_: 1, make_lattice_state((600,), True), 2.1)
    assert actual == 600


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_sum_pairs_works_in_any_unit(rods, scale):
    actual = pj.sum_pairs(compute_energy, make_lattice_state((6,), True, scale=scale), 4 * scale)
    assert actual == pytest.approx(sum_pairs_directly(compute_energy, rods, 4), rel=1e-5)


def test_sum_pairs_averages_over_both_orders_of_a_pair(rods):
    assert pj.sum_pairs(lambda separation, _: separation[0] > 0, rods, 2.1) == 3


def test_sum_pairs_maps_over_a_stack_and_masks_invalid_chains():
    states = [make_lattice_state((6,), True, seed, scale=1 + seed / 4) for seed in range(4)]
    expected = np.array([sum_pairs_directly(compute_energy, state, 4) for state in states])
    expected[2] = np.nan
    states[2] = states[2].replace_unchecked(valid=np.False_, lengths=np.float32([np.nan]))
    stack = jax.tree.map(lambda leaf: leaf.reshape(2, 2, *leaf.shape[1:]), stack_states(states))
    sharding = NamedSharding(Mesh(jax.devices()[:2], "chains"), PartitionSpec("chains"))
    for placed_stack in stack, jax.device_put(stack, sharding):
        actual = pj.sum_pairs(compute_energy, placed_stack, 4)
        np.testing.assert_allclose(actual, expected.reshape(2, 2), rtol=1e-5)


@pytest.mark.parametrize("is_cpu_program", [None, False])
def test_sum_pairs_takes_traced_closures_and_cutoffs(rods, is_cpu_program):
    def compute_total(strengths, cutoff):
        return pj.sum_pairs(lambda *pair: strengths * compute_energy(*pair), rods, cutoff)

    strengths = np.arange(12, dtype=np.float32).reshape(6, 2)
    cutoffs = np.float32([2.1, 8, 9.1, 0, -1, np.nan])
    with assume_cpu_program(is_cpu_program):
        actual = jax.jit(jax.vmap(compute_total))(strengths, cutoffs)
    energies = [sum_pairs_directly(compute_energy, rods, cutoff) for cutoff in cutoffs[:2]]
    expected = strengths * np.array(energies + [np.nan] * 4)[:, None]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_sum_pairs_gives_float64_with_x64():
    with jax.enable_x64(True):
        state = make_lattice_state((6,), True)
        actual = pj.sum_pairs(compute_energy, state, 4)
        assert actual.dtype == np.float64
        assert float(actual) == pytest.approx(sum_pairs_directly(compute_energy, state, 4), 1e-5)


def test_sum_pairs_traces_the_search_once_for_a_function(rods, monkeypatch):
    weights = jnp.arange(2.0)

    def compute_weighted_energy(separation, contact_distance):
        return weights * compute_energy(separation, contact_distance)

    chex.clear_trace_counter()
    counted_search = chex.assert_max_traces(sum_pairs_module._sum_chain, n=1)
    monkeypatch.setattr(sum_pairs_module, "_sum_chain", counted_search)
    with assume_cpu_program(False):
        for cutoff in 2.1, 4.0:
            pj.sum_pairs(compute_weighted_energy, rods, cutoff)


def test_sum_pairs_lowers_for_accelerators(rods):
    program = jax.jit(lambda state: pj.sum_pairs(compute_energy, state, 4))
    assert export.export(program, platforms=["cuda", "tpu"])(rods).out_avals[0].shape == ()


DIFFERENTIATED_SUMS = {
    "closure": lambda x, state: pj.sum_pairs(lambda *pair: x * compute_energy(*pair), state, 4),
    "cutoff": lambda x, state: pj.sum_pairs(compute_energy, state, 4 * x),
    "with_positions": lambda x, state: pj.sum_pairs(
        compute_energy, state.with_positions(x * state.positions), 4
    ),
    "make_state": lambda x, state: pj.sum_pairs(
        compute_energy, pj.make_state(x * state.positions, state.radii, state.lengths), 4
    ),
    "radii": lambda x, state: pj.sum_pairs(
        compute_energy, state.replace_unchecked(radii=x * state.radii), 4
    ),
    "lengths": lambda x, state: pj.sum_pairs(
        compute_energy, state.replace_unchecked(lengths=x * state.lengths), 4
    ),
}


@pytest.mark.parametrize("is_jitted", [False, True])
@pytest.mark.parametrize("name", DIFFERENTIATED_SUMS)
def test_sum_pairs_raises_when_differentiated(rods, name, is_jitted):
    function = jax.jit(DIFFERENTIATED_SUMS[name]) if is_jitted else DIFFERENTIATED_SUMS[name]
    with pytest.raises(TypeError, match="sum_pairs has no derivative"):
        jax.eval_shape(jax.grad(function), 1.0, rods)


def test_sum_pairs_is_a_constant_in_a_derivative_by_something_else(rods):
    gradient = jax.grad(lambda x: x * pj.sum_pairs(compute_energy, rods, 4.0))(1.0)
    assert gradient == pytest.approx(sum_pairs_directly(compute_energy, rods, 4), rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cutoff": 9.1}, ValueError, "cutoff is 9.1.*shortest periodic side, 9"),
        ({"cutoff": 0}, ValueError, "cutoff is 0"),
        ({"cutoff": [1, 2]}, ValueError, "one number"),
        ({"cutoff": 1 * pj.ureg.nm}, TypeError, "cutoff has units"),
        ({"function": 3}, TypeError, "function is 3"),
        ({"function": lambda *_: None}, TypeError, "real numbers"),
        ({"function": lambda *_: 1j}, TypeError, "real numbers"),
        ({"state": np.zeros((2, 1))}, TypeError, "must be a State"),
    ],
)
def test_sum_pairs_rejects_invalid_arguments(rods, changes, error, message):
    with pytest.raises(error, match=message):
        pj.sum_pairs(**{"function": compute_energy, "state": rods, "cutoff": 2} | changes)
