import jax
import jax.numpy as jnp
import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax.chains import cpu_threads
from tests.helpers import record_compilations

pytestmark = pytest.mark.usefixtures("quick_compiles")

KEYS = jax.random.split(jax.random.key(1), 4)
KERNEL = pj.metropolis(0.3)


def get_centers(state):
    return {"centers": state.positions}


@pytest.fixture(scope="module")
def states():
    return pj.pack(20, 0.5, dim=1, chains=4).to_state()


def test_run_chains_returns_traces_and_info_by_chain_and_draw(states):
    final, traces, info = pj.run_chains(KEYS, KERNEL, states, 30, get_centers)
    assert traces["centers"].shape == (4, 3, 20, 1)
    np.testing.assert_array_equal(traces["centers"][:, -1], final.positions)
    np.testing.assert_array_equal(info.attempted, np.full((4, 3), 200))
    assert np.all((info.accepted > 0) & (info.accepted < 200))


def test_run_chains_is_unchanged_by_splitting_sweeps_or_chains(states):
    whole, traces, _ = pj.run_chains(KEYS, KERNEL, states, 30)
    assert traces is None
    part, _, _ = pj.run_chains(KEYS[2:], KERNEL, states.chains(slice(2, None)), 15, interval=4)
    part, _, _ = pj.run_chains(KEYS[2:], KERNEL, part, 15, interval=4, first_sweep=15)
    np.testing.assert_array_equal(part.displacements, whole.displacements[2:])


def test_run_chains_continues_the_chain_with_the_same_keys(states):
    def run_ten_sweeps(states, _=None):
        return pj.run_chains(KEYS, KERNEL, states, 10)[0].reset_displacements(), None

    expected = pj.run_chains(KEYS, KERNEL, states, 30)[0]
    looped = states
    for _ in range(3):
        looped, _ = run_ten_sweeps(looped.with_radii(0.5))
    scanned, _ = jax.lax.scan(run_ten_sweeps, states, length=3)
    recorded = pj.run_chains(KEYS, KERNEL, states, 30, lambda state: state)[1].chains(np.s_[:, 1])
    for final in looped, scanned, run_ten_sweeps(recorded)[0]:
        np.testing.assert_array_equal(final.grid, expected.grid)
        np.testing.assert_array_equal(final.sweep_count, [30] * 4)


def test_run_chains_is_unchanged_by_legacy_keys_and_jit(states):
    run_under_jit = jax.jit(
        lambda keys, step: pj.run_chains(keys, pj.metropolis(step), states, 30)[0]
    )
    final = run_under_jit(jax.random.key_data(KEYS), 0.3)
    np.testing.assert_array_equal(final.grid, pj.run_chains(KEYS, KERNEL, states, 30)[0].grid)


def test_run_chains_does_not_recompile_for_a_new_step(states):
    final, _, _ = pj.run_chains(KEYS, KERNEL, states, 30)
    pj.run_chains(KEYS, KERNEL, states, 30, first_sweep=1)
    with record_compilations() as compiled_programs:
        pj.run_chains(KEYS, pj.metropolis(0.123), final, 30)
        pj.run_chains(KEYS, pj.metropolis(0.123), states, 30, first_sweep=7)
    assert not compiled_programs


def test_run_chains_on_threads_equals_one_thread_and_compiles_once(states, monkeypatch):
    def observe(state):
        return state.positions, jax.random.key(0)

    stack = states.chains(np.arange(5) % 4)
    keys = jax.random.split(jax.random.key(2), 5)
    expected = pj.run_chains(keys, KERNEL, stack, 30, observe)
    monkeypatch.setattr(cpu_threads, "_MIN_MOVES_PER_GROUP", 1000)  # groups of 2, 2 and 1 chains
    monkeypatch.setattr(cpu_threads, "count_workers", lambda: 2)
    with record_compilations() as compiled_programs:
        actual = pj.run_chains(keys, KERNEL, stack, 30, observe)
        assert sum("_map_group" in each["fun_name"] for each in compiled_programs) == 1
        compiled_programs.clear()
        pj.run_chains(keys, pj.metropolis(0.123), actual[0], 30, observe)
    assert not compiled_programs
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: (a == b).all(), actual, expected)))


def test_run_chains_differentiates_a_closure_over_concrete_states(states, monkeypatch):
    def compute_total(weight):
        return pj.run_chains(KEYS, KERNEL, states, 30, lambda _: weight)[1].sum()

    monkeypatch.setattr(cpu_threads, "_MIN_MOVES_PER_GROUP", 1)
    monkeypatch.setattr(cpu_threads, "count_workers", lambda: 2)
    assert jax.grad(compute_total)(1.0) == 12


def test_run_chains_accepts_any_kernel_and_state():
    def increment_total(key, total):
        return total + 1, {"odd": total % 2 == 1}

    final, traces, info = pj.run_chains(
        KEYS, increment_total, jnp.zeros(4, int), 9, lambda total: total, 4
    )
    assert final[0] == 9
    assert list(traces[0]) == [4, 8]
    assert list(info["odd"][0]) == [2, 2]


def test_run_chains_records_nan_for_a_traced_overlap():
    positions = jnp.array([[[0.0], [1.5]], [[0.0], [0.9]]])
    states = jax.vmap(lambda x: pj.make_state(x, 0.5, [4.0]))(positions)
    _, traces, _ = pj.run_chains(KEYS[:2], KERNEL, states, 10, lambda state: state.radii.sum())
    np.testing.assert_array_equal(traces, [[1.0], [np.nan]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": KEYS[0]}, "one key each"),
        ({"keys": KEYS[:3]}, "one key each"),
        ({"sweeps": -1}, "sweeps is -1"),
        ({"interval": 0}, "interval is 0"),
        ({"sweeps": 2**30, "interval": 2**30}, "overflow"),
    ],
)
def test_run_chains_rejects_invalid_arguments(states, changes, message):
    with pytest.raises(ValueError, match=message):
        pj.run_chains(**{"keys": KEYS, "kernel": KERNEL, "states": states, "sweeps": 5} | changes)
