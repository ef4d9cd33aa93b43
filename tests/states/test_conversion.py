import chex
import jax
import numpy as np
import pytest

import packlab_jax as pj

pytestmark = pytest.mark.usefixtures("quick_compiles")

POSITIONS = np.array([[0.7123456789, 1.0], [2.9, 1.987654321]])
BOX = pj.Box([4.0, 3.0], (True, False))


@pytest.fixture(scope="module")
def state():
    return pj.make_state(POSITIONS, [0.5, 0.25], BOX.lengths, BOX.periodic, species=[0, 3])


def test_to_packing_keeps_every_bit_of_the_grid(state):
    packing = state.to_packing()
    np.testing.assert_allclose(packing.positions, POSITIONS, rtol=0, atol=1e-9)
    assert (packing.shape, packing.unit, packing.box.periodic) == ((), None, (True, False))
    chex.assert_trees_all_equal(packing.to_state(), state)


def test_to_packing_shares_only_the_arrays_that_are_equal_in_all_chains():
    radii = np.linspace(0.1, 0.5, 12).reshape(2, 3, 2)
    states = pj.Packing(np.broadcast_to(POSITIONS, (2, 3, 2, 2)), radii, BOX).to_state()
    packing = states.to_packing()
    assert packing.shape == (2, 3)
    assert packing.radii.shape == (2, 3, 2)
    assert packing.box.lengths.shape == packing.species.shape == (2,)
    chex.assert_trees_all_equal(packing.to_state(), states)


@pytest.mark.parametrize("unit", [pj.ureg.nm, "nm"])
def test_to_packing_attaches_the_unit(state, unit):
    packing = state.to_packing(unit)
    assert packing.positions.units == packing.radii.units == packing.box.lengths.units == pj.ureg.nm
    chex.assert_trees_all_equal(packing.to_state(), state)


@pytest.mark.parametrize("unit", [pj.ureg.s, "s", 2.0])
def test_to_packing_rejects_a_unit_that_is_not_a_length(state, unit):
    with pytest.raises(TypeError, match="must be a unit of length"):
        state.to_packing(unit)


def test_to_packing_keeps_an_open_box(state):
    assert state.replace_unchecked(periodic=(False, False), is_open=True).to_packing().box.is_open


def test_to_packing_rejects_traced_invalid_and_empty_states(state):
    with pytest.raises(TypeError, match="the state is traced"):
        jax.jit(pj.State.to_packing)(state)
    with pytest.raises(ValueError, match=r"state\.valid is False"):
        state.replace_unchecked(valid=np.False_).to_packing()
    stack = state.chains(None).chains(np.zeros(2, int))
    with pytest.raises(ValueError, match=r"state\.valid\[1\] is False"):
        stack.replace_unchecked(valid=np.array([True, False])).to_packing()
    with pytest.raises(ValueError, match="no chains"):
        stack.chains(slice(0)).to_packing()
