"""Kernels and `run_chains` inside a caller's JAX code, on each kind of platform."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import packlab_jax as pj
from packlab_jax.xla.gpu.selection import KernelOptions, assuming_kernels
from packlab_jax.xla.platforms import assume_cpu_program
from tests.helpers import place_spheres
from tests.kernels.reference_chain import run_reference_chain

pytestmark = pytest.mark.usefixtures("quick_compiles")

N = 180  # enough disks for cells and for lists
LENGTHS = [23.0, 21.0]
STEP = 0.3
SWEEP_COUNT = 6
KEYS = jax.random.split(jax.random.key(2), 4)
CENTERS = place_spheres([0.5] * N, LENGTHS, [True, True]).astype(np.float32)
BY_CHAIN = PartitionSpec("chains")
Z = pj.observables.compressibility_factor()


@pytest.fixture(
    params=[(None, None), (False, None), (False, KernelOptions())],
    ids=["cpu", "accelerator", "gpu kernels"],
)
def each_program(request):
    is_cpu_program, kernel_options = request.param
    with assume_cpu_program(is_cpu_program), assuming_kernels(kernel_options):
        yield


@pytest.fixture(scope="module")
def state():
    return pj.make_state(CENTERS, 0.5, LENGTHS)


@pytest.fixture(scope="module")
def states(state):
    return state.chains(None).chains(np.zeros(len(KEYS), int))


@pytest.fixture(scope="module")
def expected(state):
    return np.stack([run_reference_chain(key, state, STEP, SWEEP_COUNT).grid for key in KEYS])


def scan_sweeps(run_sweep, start):
    """The state after `run_sweep(index, state)` for each index."""
    indices = jnp.arange(SWEEP_COUNT, dtype=jnp.int32)
    return jax.lax.scan(lambda state, index: run_sweep(index, state), start, indices)[0]


def run_callers_chain(key, state):
    def run_sweep(index, state):
        return pj.metropolis(STEP)(jax.random.fold_in(key, index), state)

    return scan_sweeps(run_sweep, state)


def test_metropolis_runs_in_scan_inside_vmap(each_program, state, expected):
    final = jax.jit(jax.vmap(run_callers_chain, (0, None)))(KEYS, state)
    np.testing.assert_array_equal(final.grid, expected)


def test_metropolis_runs_in_vmap_inside_scan_with_legacy_keys(each_program, states, expected):
    def run_sweep(index, states):
        keys = jax.vmap(jax.random.fold_in, (0, None))(jax.random.key_data(KEYS), index)
        return jax.vmap(pj.metropolis(STEP))(keys, states)

    np.testing.assert_array_equal(scan_sweeps(run_sweep, states).grid, expected)


def test_run_chains_runs_inside_scan_with_x64(each_program, expected):
    def run_two_sweeps(states, first):
        final, traces, _ = pj.run_chains(KEYS, pj.metropolis(STEP), states, 2, Z, first_sweep=first)
        return final, traces

    with jax.enable_x64(True):
        states = pj.make_state(CENTERS, 0.5, LENGTHS).chains(None).chains(np.zeros(4, int))
        final, traces = jax.lax.scan(run_two_sweeps, states, jnp.arange(0, SWEEP_COUNT, 2))
    np.testing.assert_array_equal(final.grid, expected)
    assert traces.dtype == np.float64


def test_run_chains_maps_over_steps_radii_and_boxes(each_program):
    steps = jnp.array([0.1, 0.3, 2.0])
    radii = jnp.array([0.5, 0.2, 0.45])
    scales = jnp.array([1.0, 1.0, 1.7])

    def run_system(step, radius, scale):
        state = pj.make_state(scale * CENTERS, radius, scale * jnp.array(LENGTHS))
        states = state.chains(None).chains(np.zeros(2, int))
        return state, pj.run_chains(KEYS[:2], pj.metropolis(step), states, SWEEP_COUNT)[0]

    starts, finals = jax.device_get(jax.jit(jax.vmap(run_system))(steps, radii, scales))
    assert finals.valid.all()
    for k, step in enumerate(steps):
        for key, grid in zip(KEYS[:2], finals.grid[k], strict=True):
            reference = run_reference_chain(key, starts.chains(k), step, SWEEP_COUNT)
            np.testing.assert_array_equal(grid, reference.grid)


def make_mesh(kind):
    return jax.make_mesh((4,), ("chains",), axis_types=(kind,))


def test_run_chains_runs_inside_shard_map(each_program, states, expected):
    mesh = make_mesh(AxisType.Explicit)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=BY_CHAIN, out_specs=BY_CHAIN)
    def run_stack(keys, states):
        return pj.run_chains(keys, pj.metropolis(STEP), states, SWEEP_COUNT, Z)[:2]

    final, traces = run_stack(*jax.device_put((KEYS, states), NamedSharding(mesh, BY_CHAIN)))
    assert len(final.grid.devices()) == 4
    np.testing.assert_array_equal(final.grid, expected)
    np.testing.assert_allclose(np.asarray(traces)[:, 0], Z(final), rtol=1e-5)


def test_run_chains_runs_inside_shard_map_from_a_replicated_state(state, expected):
    @jax.shard_map(mesh=make_mesh(AxisType.Auto), in_specs=BY_CHAIN, out_specs=BY_CHAIN)
    def run_stack(keys):
        return pj.run_chains(keys, pj.metropolis(STEP), state.chains(None), SWEEP_COUNT)[0].grid

    np.testing.assert_array_equal(jax.jit(run_stack)(KEYS), expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_run_chains_keeps_a_stack_sharded(kind, states, expected):
    sharding = NamedSharding(make_mesh(kind), BY_CHAIN)
    stack = jax.device_put(states, sharding)

    def run_stack(stack):
        return pj.run_chains(KEYS, pj.metropolis(STEP), stack, SWEEP_COUNT)[0]

    for final in run_stack(stack), jax.jit(run_stack)(stack):
        np.testing.assert_array_equal(final.grid, expected)
    assert run_stack(stack).grid.sharding.is_equivalent_to(sharding, 3)


def test_run_chains_accepts_an_unsharded_stack_under_a_mesh(each_program, states, expected):
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        keys, stack = jax.device_get((jax.random.key_data(KEYS), states))
        final, _, _ = pj.run_chains(keys, pj.metropolis(STEP), stack, SWEEP_COUNT)
    np.testing.assert_array_equal(final.grid, expected)


def test_metropolis_gives_each_chain_distinct_moves_with_rbg_keys():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 3)
    single_particle = pj.make_state([[1.0]], 0.5, [4.0])
    batched_grids = jax.vmap(pj.metropolis(1.0, "parallel"), (0, None))(keys, single_particle)[
        0
    ].grid
    np.testing.assert_array_equal(
        batched_grids, [pj.metropolis(1.0)(key, single_particle)[0].grid for key in keys]
    )
    assert len(np.unique(batched_grids)) == 3


def test_metropolis_runs_under_blackjax(state):
    kernel = pj.metropolis(STEP)
    algorithm = blackjax.base.SamplingAlgorithm(
        lambda positions, rng_key=None: pj.make_state(positions, 0.5, LENGTHS), kernel
    )
    final, accepted = blackjax.util.run_inference_algorithm(
        KEYS[0], algorithm, SWEEP_COUNT, initial_position=CENTERS, transform=lambda _, i: i.accepted
    )
    keys = jax.random.split(jax.random.split(KEYS[0])[0], SWEEP_COUNT)
    for key, count in zip(keys, accepted, strict=True):
        state, info = kernel(key, state)
        assert count == info.accepted > 0
    np.testing.assert_array_equal(final.grid, state.grid)


def test_run_chains_allows_gradient_of_an_unrelated_parameter(states):
    def compute_loss(weight):
        kernel = pj.metropolis(STEP + 0 * weight)
        return weight * pj.run_chains(KEYS, kernel, states, SWEEP_COUNT, Z)[1].mean()

    value, derivative = jax.value_and_grad(compute_loss)(2.0)
    assert derivative == pytest.approx(value / 2)
