"""What every kernel must do. Statistical limits are 4 standard errors."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import packlab_jax as pj
from packlab_jax.kernels.base import Move
from packlab_jax.packing import make_unchecked_state
from packlab_jax.xla.platforms import assume_cpu_program
from tests.helpers import compute_mean_z_score, compute_min_clearance, place_spheres

pytestmark = pytest.mark.usefixtures("quick_compiles")

PRESSURE = 0.6
SWEEP_COUNT = 8
KERNELS = {
    "metropolis": pj.metropolis(0.4),
    "event_chain": pj.event_chain(0.3),
    "swap": pj.swap(),
    "volume_move": pj.volume_move(PRESSURE),
    "compose": pj.compose(pj.event_chain(0.3), pj.swap(), pj.volume_move(PRESSURE)),
}
KEYS = jax.random.split(jax.random.key(3), 4)
CHANNEL = (True, False)
CHANNEL_WIDTH = 2.4
PAIR_RADII = np.array([0.4, 0.6])

for_each_kernel = pytest.mark.parametrize("name", KERNELS)


def test_contract_covers_every_kernel():
    subclasses = Move.__subclasses__()
    built_in = {each for each in subclasses if each.__module__.startswith("packlab_jax.kernels")}
    assert {type(kernel) for kernel in KERNELS.values()} == built_in


@functools.cache
def draw_exact_pairs(has_variable_length):
    """Two disks in a channel, in exact equilibrium by rejection of whole configurations."""
    count = 150_000
    rng = np.random.default_rng(0)
    lengths = np.tile([2.5, CHANNEL_WIDTH], (count, 1))
    if has_variable_length:
        lengths[:, 0] = rng.gamma(3, 1 / PRESSURE, count) / CHANNEL_WIDTH
    centers = rng.uniform(size=(count, 2, 2)) * lengths[:, None]
    is_inside = (abs(centers[..., 1] - CHANNEL_WIDTH / 2) < CHANNEL_WIDTH / 2 - PAIR_RADII).all(1)
    is_long_enough = lengths[:, 0] > 2 * PAIR_RADII.max()
    distances = compute_features(centers, lengths)[:, 0]
    is_allowed = is_inside & is_long_enough & (distances > PAIR_RADII.sum())
    return centers[is_allowed], lengths[is_allowed]


def compute_features(centers, lengths):
    """The distance, each disk's distance from the center line, and the channel's length."""
    along, across = abs(centers[:, 0] - centers[:, 1]).T
    distances = np.hypot(np.minimum(along, lengths[:, 0] - along), across)
    return np.column_stack([distances, abs(centers[..., 1] - CHANNEL_WIDTH / 2), lengths[:, 0]])


def compute_max_drift(kernel, has_variable_length):
    """The largest change of a feature's distribution from equilibrium, in standard errors."""
    centers, lengths = draw_exact_pairs(has_variable_length)
    states = make_unchecked_state(pj.Packing(centers, PAIR_RADII, pj.Box(lengths, CHANNEL)))
    keys = jax.random.split(jax.random.key(0), len(centers))
    final, _, _ = pj.run_chains(keys, kernel, states, 5)
    before = compute_features(centers, lengths)
    after = compute_features(np.asarray(final.positions), np.asarray(final.lengths))
    assert np.mean(abs(after - before).max(1) > 1e-3) > 0.3
    quantiles = np.quantile(before, [0.1, 0.3, 0.5, 0.7, 0.9], axis=0)[:, None] + 1e-5
    changes = (after < quantiles) * 1.0 - (before < quantiles)
    changes = changes.swapaxes(0, 1).reshape(len(after), -1)
    return abs(compute_mean_z_score(changes[:, changes.any(0)], 0)).max()


@pytest.mark.newest_jax
@pytest.mark.usefixtures("optimized_compiles")
@for_each_kernel
def test_kernel_preserves_exact_distribution_of_two_particles(name):
    has_variable_length = name in ("volume_move", "compose")
    assert compute_max_drift(KERNELS[name], has_variable_length) < 4


@pytest.mark.newest_jax
@pytest.mark.usefixtures("optimized_compiles")
def test_drift_check_detects_wrong_pressure():
    assert compute_max_drift(pj.volume_move(1.2 * PRESSURE), True) > 8


@functools.cache
def make_mixture():
    radii = np.sort(np.resize([0.5, 0.42, 0.35], 70))[::-1]
    lengths = [9.5, 8.5]
    state = jax.device_get(
        pj.make_state(place_spheres(radii, lengths, CHANNEL), radii, lengths, CHANNEL)
    )
    return state.chains(None).chains(np.zeros(len(KEYS), int))


@functools.cache
def run_in_two_calls(name):
    """The final states, and every state of the first call, in NumPy."""
    half = SWEEP_COUNT // 2
    settings = {"sweeps": half, "observe": jax.lax.stop_gradient, "interval": 1}
    kernel = KERNELS[name]
    middle, frames, _ = pj.run_chains(KEYS, kernel, make_mixture(), first_sweep=0, **settings)
    final, _, _ = pj.run_chains(KEYS, kernel, jax.device_get(middle), first_sweep=half, **settings)
    return jax.device_get((final, frames))


def assert_same_configuration(actual, expected):
    def select_fields(state):
        names = "grid", "windings", "velocities", "lengths", "valid"
        return {name: np.asarray(getattr(state, name), np.float64) for name in names}

    chex.assert_trees_all_equal(select_fields(actual), select_fields(expected))


@for_each_kernel
def test_kernel_changes_state_and_leaves_no_overlap(name):
    final, frames = run_in_two_calls(name)
    start = make_mixture()
    assert final.valid.all()
    assert np.any(final.grid != start.grid) or np.any(final.lengths != start.lengths)
    np.testing.assert_array_equal(final.radii, start.radii)
    for index in np.ndindex(frames.valid.shape):
        frame = frames.chains(index)
        centers = frame.grid.T / 2**32 * frame.lengths * [1, 2]
        assert compute_min_clearance(centers, frame.radii, frame.lengths, CHANNEL) >= 0


@for_each_kernel
@pytest.mark.parametrize("is_cpu_program", [True, False], ids=["cpu", "accelerator"])
def test_kernel_in_callers_loop_equals_restarted_run_chains(name, is_cpu_program):
    def run_chain(key, kernel, state):
        def run_sweep(state, sweep):
            return kernel(jax.random.fold_in(key, sweep), state)

        return jax.lax.scan(run_sweep, state, jnp.arange(SWEEP_COUNT))[0]

    with assume_cpu_program(is_cpu_program):
        actual = jax.jit(jax.vmap(run_chain, (0, None, 0)))(KEYS, KERNELS[name], make_mixture())
    expected, _ = run_in_two_calls(name)
    assert_same_configuration(actual, expected)


def test_kernels_are_unchanged_by_shard_map_and_x64():
    mesh = jax.make_mesh((4,), ("chains",))
    by_chain = PartitionSpec("chains")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=by_chain, out_specs=by_chain)
    def run_shard(keys, states):
        return pj.run_chains(keys, KERNELS["compose"], states, SWEEP_COUNT)[0]

    expected, _ = run_in_two_calls("compose")
    states = make_mixture()
    with jax.enable_x64(True):
        states = states.replace_unchecked(
            radii=states.radii.astype(np.float64), lengths=states.lengths.astype(np.float64)
        )
        actual = run_shard(*jax.device_put((KEYS, states), NamedSharding(mesh, by_chain)))
    assert actual.lengths.dtype == np.float64
    assert_same_configuration(actual, expected)


@for_each_kernel
def test_kernel_rejects_a_stack(name):
    with pytest.raises(ValueError, match="one chain"):
        KERNELS[name](KEYS[0], make_mixture())


def test_compose_gives_each_kernel_a_distinct_key():
    def report_key(key, state):
        return state, jax.random.key_data(key)

    nested = pj.compose(pj.compose(report_key, report_key), report_key, report_key)
    _, keys = nested(KEYS[0], make_mixture().chains(0))
    assert len(np.unique(jax.tree.leaves(keys), axis=0)) == 4


def test_compose_rejects_a_list():
    with pytest.raises(TypeError, match="one or more kernels"):
        pj.compose([pj.swap(), pj.swap()])
