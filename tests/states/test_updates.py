import dataclasses
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import packlab_jax as pj

pytestmark = pytest.mark.usefixtures("quick_compiles")

STATE = pj.make_state([[0.7, 1.0], [1.9, 1.0]], 0.5, [4.0, 3.0], (True, False))
UPDATES = {
    "with_radii": lambda state, radii: state.with_radii(radii),
    "replace radii": lambda state, radii: dataclasses.replace(state, radii=radii),
    "replace lengths": lambda state, lengths: dataclasses.replace(state, lengths=lengths),
    "with_positions": lambda state, positions: state.with_positions(positions),
}


@pytest.mark.parametrize(
    ("update", "value", "message"),
    [
        ("replace radii", [1.0, 1.0], "Particles 0 and 1 overlap by 0.4"),
        ("replace radii", [0.5, -0.5], r"radii\[1\] is -0.5"),
        ("replace lengths", [3.0, 3.0], "overlap by 0.1"),
        ("with_radii", [np.nan, 0.5], r"radii\[0\] is nan"),
        ("with_positions", [[0.2, 1.0], [3.9, 1.0]], "overlap by 0.7"),
        ("with_positions", [[0.7, 7.0], [1.9, 1.0]], "inside each wall"),
    ],
)
def test_state_update_raises_for_invalid_values_or_gives_nan_when_traced(update, value, message):
    for state in STATE, pickle.loads(pickle.dumps(STATE)):
        with pytest.raises(ValueError, match=message):
            UPDATES[update](state, jnp.array(value))
    traced = jax.jit(UPDATES[update])(STATE, jnp.array(value))
    assert not traced.valid and np.isnan(traced.packing_fraction)


def test_with_radii_validates_each_chain_of_a_stack_separately():
    stack = STATE.chains(None).chains(np.zeros(2, int))
    radii = np.array([[0.55], [0.65]])
    np.testing.assert_array_equal(jax.jit(pj.State.with_radii)(stack, radii).valid, [True, False])
    with pytest.raises(ValueError, match="of chain 1 overlap"):
        stack.with_radii(radii)
    with pytest.raises(ValueError, match=r"radii has shape \(3,\), but the state needs \(2, 2\)"):
        stack.with_radii(np.ones(3))


def test_with_positions_adds_the_minimum_image_move_to_the_displacements():
    chex.assert_trees_all_equal(STATE.with_positions(STATE.positions), STATE)
    for sign in 1, -1:
        state = STATE
        move = jnp.array([[1.5 * sign, 0.1]])
        for _ in range(4):
            state = state.with_positions(state.positions + move).with_radii(0.4)
        np.testing.assert_allclose(state.displacements, [[6 * sign, 0.4]] * 2, atol=1e-5)
