import pickle

import numpy as np
import pint
import pytest

import packlab_jax as pj
from packlab_jax import ureg

POSITIONS = [[1.0, 1.0], [3.0, 1.0]]


def test_packing_is_an_immutable_copy():
    positions = np.array(POSITIONS)
    packing = pj.Packing(positions, 0.5, pj.Box([4, 5]))
    positions[0] = 0
    np.testing.assert_array_equal(packing.positions, POSITIONS)
    assert packing.packing_fraction == pytest.approx(np.pi / 40)
    for array in packing.positions, packing.radii, packing.species, packing.box.lengths:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    with pytest.raises(AttributeError):
        packing.radii = 1


def test_packing_returns_lengths_in_their_given_units_and_registries():
    other_registry = pint.UnitRegistry()
    box = pj.Box([4 * other_registry.um, 5000 * other_registry.nm])
    packing = pj.Packing(np.array(POSITIONS) * ureg.um, 500 * ureg.nm, box)
    assert (packing.positions.units, packing.radii.units) == (ureg.um, ureg.nm)
    assert (packing.box.lengths + 1 * other_registry.um).magnitude == pytest.approx([5, 6])
    np.testing.assert_allclose(
        packing.to_state().positions, np.multiply(POSITIONS, 1000), rtol=1e-6
    )
    assert packing.packing_fraction == pytest.approx(np.pi / 40)


def test_packing_indexes_the_radii_and_boxes_of_a_stack():
    positions = np.broadcast_to(POSITIONS, (2, 3, 2, 2))
    radii = np.linspace(0.1, 0.6, 12).reshape(2, 3, 2)
    lengths = np.linspace(4, 9, 12).reshape(2, 3, 2)
    stack = pickle.loads(pickle.dumps(pj.Packing(positions, radii, pj.Box(lengths))))
    assert (len(stack), stack[1].shape, stack[:, -1].shape) == (2, (3,), (2,))
    np.testing.assert_array_equal(stack[1][2].radii, radii[1, 2])
    np.testing.assert_array_equal(stack[:, -1].box.lengths, lengths[:, -1])
    assert stack.packing_fraction[1, 2] == pytest.approx(stack[1, 2].packing_fraction)
    assert stack.to_state().positions.shape == (2, 3, 2, 2)
    assert len(list(stack)) == 2
    with pytest.raises(TypeError, match="not a stack"):
        stack[0, 0][0]


def test_overlaps_are_counted_across_faces_sizes_and_walls():
    positions = [[0.1, 5], [9.5, 5], [5, 5], [5, 7.05], [5, 0.45], [2, 2], [3, 2]]
    radii = [0.5, 0.5, 2, 0.1, 0.5, 0.5, 0.5]
    assert pj.Packing(positions, radii, pj.Box([10, 10])).overlaps() == (2, pytest.approx(0.4))
    walled = pj.Packing([positions] * 2, radii, pj.Box([10, 10], (True, False)))
    assert walled.overlaps().count == 6
    assert pj.Packing(POSITIONS, 1, pj.Box([4, 5])).overlaps() == (0, 0)


def test_open_box_survives_indexing_and_pickling():
    stack = pj.Packing([POSITIONS] * 2, 0.5, pj.Box.open([[4, 5], [6, 7]]))
    box = pickle.loads(pickle.dumps(stack))[1].box
    assert (box.is_open, box.periodic) == (True, (False, False))
    assert repr(box) == "Box.open([6. 7.])"
    assert not pj.Box([4, 5], periodic=False).is_open


def test_overlaps_exclude_the_faces_of_an_open_box():
    packing = pj.Packing([[0, 0], [3.9, 0], [2, 0.1], [2.9, 0.1]], 0.5, pj.Box.open([4, 0.2]))
    assert packing.overlaps() == (1, pytest.approx(0.1))


@pytest.mark.parametrize("call", [pj.Packing.to_state, lambda start: pj.sample(start, 10)])
def test_open_box_cannot_be_sampled(call):
    with pytest.raises(ValueError, match=r"box is Box.open.*periodic=False"):
        call(pj.Packing(POSITIONS, 0.5, pj.Box.open([4, 5])))


@pytest.mark.parametrize(
    ("construct", "error", "message"),
    [
        (lambda: pj.Box([1, np.nan]), ValueError, r"lengths\[1\] is nan"),
        (lambda: pj.Box([1, -1]), ValueError, "above zero"),
        (lambda: pj.Box([1] * 4), ValueError, "1, 2 or 3"),
        (lambda: pj.Box([1, 1], [True] * 3), ValueError, "one flag each"),
        (lambda: pj.Box([1, 1], "no"), TypeError, "periodic is 'no'"),
        (lambda: pj.Box([1 * ureg.nm, 1]), TypeError, "mixes"),
        (lambda: pj.Box([1, 1] * ureg.s), TypeError, "not a unit of length"),
        (
            lambda: pj.Packing(POSITIONS, 0.5 * ureg.nm, pj.Box([4, 5])),
            TypeError,
            "radii has units but positions",
        ),
        (lambda: pj.Packing(POSITIONS, 0.5, pj.Box([4, 5] * ureg.nm)), TypeError, "box has units"),
        (lambda: pj.Packing(POSITIONS, 0.5, [4, 5]), TypeError, "must be a Box"),
        (lambda: pj.Packing(POSITIONS, 0, pj.Box([4, 5])), ValueError, r"radii\[0\] is 0"),
        (lambda: pj.Packing([[1, np.inf]], 1, pj.Box([4, 5])), ValueError, "finite"),
        (lambda: pj.Packing([], 1, pj.Box([4, 5])), ValueError, "no particles"),
        (lambda: pj.Packing(POSITIONS, 1, pj.Box([4, 5, 6])), ValueError, "lengths has shape"),
    ],
)
def test_box_and_packing_reject_invalid_arguments(construct, error, message):
    with pytest.raises(error, match=message):
        construct()
