import jax
import jax.numpy as jnp
import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax.states import overlap_checks
from tests.helpers import compute_min_clearance, place_spheres

pytestmark = pytest.mark.usefixtures("quick_compiles")

VALID_ARRAYS = {"positions": [[1.0, 1.0], [3.0, 1.0]], "radii": [0.5, 0.5], "lengths": [4.0, 5.0]}
INVALID_VALUES = [
    ({"positions": [[1, np.nan], [3, 1]]}, r"positions\[0, 1\] is nan"),
    ({"positions": [[1, 1], [np.inf, 1]]}, r"positions\[1, 0\] is inf"),
    ({"radii": [0.5, 0]}, r"radii\[1\] is 0"),
    ({"radii": [-0.5, 0.5]}, r"radii\[0\] is -0.5"),
    ({"radii": [0.5, np.nan]}, r"radii\[1\] is nan"),
    ({"lengths": [4, np.inf]}, r"lengths\[1\] is inf"),
    ({"lengths": [0, 5]}, r"lengths\[0\] is 0"),
    ({"lengths": [4, 0.9]}, "wider than the box"),
    ({"lengths": [4, 1e7]}, "times the smallest diameter"),
    ({"positions": [[0.2, 1], [3.5, 1]]}, "Particles 0 and 1 overlap by 0.3"),
    ({"positions": [[1, 1], [1.9999, 1]]}, "overlap by 0.0001"),
    ({"positions": [[1, 1], [3, 0.4]]}, r"positions\[1, 1\] is 0.4.*wall"),
    ({"positions": [[1, 1], [3, 11]]}, r"positions\[1, 1\] is 11.*wall"),
]


def make_slit_state(**arrays):
    return pj.make_state(periodic=(True, False), **arrays)


@pytest.mark.parametrize(("changes", "message"), INVALID_VALUES)
def test_make_state_raises_for_invalid_values_or_gives_nan_when_traced(changes, message):
    with pytest.raises(ValueError, match=message):
        make_slit_state(**VALID_ARRAYS | changes)
    state = jax.jit(make_slit_state)(
        **{name: jnp.array(x, float) for name, x in (VALID_ARRAYS | changes).items()}
    )
    assert np.isnan(state.positions).all()
    assert np.isnan(pj.observables.density_mode()(state))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"positions": np.zeros((0, 2))}, ValueError, "no particles"),
        ({"positions": [1.0, 3.0]}, ValueError, r"\(N, d\)"),
        ({"positions": np.ones((2, 4))}, ValueError, "1, 2 or 3"),
        ({"positions": [[1.0, 1.0], [3.0]]}, ValueError, "rectangular"),
        ({"positions": np.ones((3, 2, 2))}, ValueError, "one chain"),
        ({"radii": [0.5] * 3}, ValueError, "radii has shape"),
        ({"lengths": [4, 4, 4]}, ValueError, "lengths has shape"),
        ({"species": [0, -1]}, ValueError, r"species\[1\] is -1"),
        ({"species": [0.0, 1.0]}, TypeError, "species has dtype"),
        ({"radii": 0.5 * pj.ureg.nm}, TypeError, "radii has units"),
        ({"radii": "big"}, TypeError, "real numbers"),
    ],
)
def test_make_state_rejects_invalid_shapes_and_types(changes, error, message):
    with pytest.raises(error, match=message):
        make_slit_state(**VALID_ARRAYS | changes)


@pytest.mark.parametrize("scale", [1e-10, 1, 1e9])
@pytest.mark.parametrize("distance", [1, 1 - 9e-6])
def test_make_state_allows_contact_and_rounding_in_any_unit(scale, distance):
    positions = np.array([[1, 0.5], [1 + distance, 0.5]]) * scale
    arrays = {"positions": positions, "radii": 0.5 * scale, "lengths": np.array([4, 5]) * scale}
    for state in make_slit_state(**arrays), jax.jit(make_slit_state)(**arrays):
        np.testing.assert_allclose(state.positions, positions, rtol=1e-6)


@pytest.mark.parametrize("periodic", [(True, True), (True, False), (False, True)])
def test_make_state_finds_each_overlap_of_a_small_system(periodic, monkeypatch):
    lengths = np.array([12.0, 7.0])
    radii = np.linspace(0.9, 0.2, 30)
    positions = place_spheres(radii, lengths, periodic)
    for center in np.random.default_rng(0).uniform(0.2, lengths - 0.2, (100, 2)):
        positions[-1] = center
        if compute_min_clearance(positions, radii, lengths, periodic) < 0:
            with pytest.raises(ValueError, match="and 29 overlap"):
                pj.make_state(positions, radii, lengths, periodic=periodic)
        else:
            with monkeypatch.context() as patch:  # NumPy alone must accept it
                patch.delattr(overlap_checks, "_find_overlapping_particles")
                pj.make_state(positions, radii, lengths, periodic=periodic)


def test_make_state_checks_constants_inside_the_callers_jit():
    with pytest.raises(ValueError, match="overlap"):
        jax.jit(
            lambda: make_slit_state(
                **VALID_ARRAYS | {"radii": [1.1, 1.0], "positions": [[1, 2], [3, 2]]}
            )
        )()


def test_make_state_wraps_periodic_positions_to_below_the_side_length():
    state = pj.make_state([[-1e-8], [27.0]], 0.5, [10.0])
    assert 9.99 < state.positions[0, 0] < 10
    assert state.positions[1, 0] == pytest.approx(7)


def test_separations_use_the_nearest_image_on_periodic_axes_only():
    state = make_slit_state(**VALID_ARRAYS | {"positions": [[0.2, 0.5], [3.7, 4.5]]})
    np.testing.assert_allclose(pj.separations(state)[0, 1], [-0.5, 4], rtol=1e-6)
    np.testing.assert_allclose(pj.separations(state, 1), [[0.5, -4], [0, 0]], rtol=1e-6)


def test_make_state_assigns_species_by_the_rank_of_a_few_distinct_radii():
    positions = 3 * np.arange(20.0)[:, None]
    assert list(pj.make_state(positions[:3], [0.7, 0.2, 0.7], [60]).species) == [1, 0, 1]
    assert not pj.make_state(positions, np.linspace(0.1, 1, 20), [60]).species.any()


def test_separations_raise_when_differentiated_by_the_given_positions():
    def compute_squared_distance(positions):
        state = make_slit_state(**VALID_ARRAYS | {"positions": positions})
        return (pj.separations(state, 0, 1) ** 2).sum()

    with pytest.raises(TypeError, match="no derivative with respect to the positions"):
        jax.eval_shape(jax.grad(compute_squared_distance), jnp.array(VALID_ARRAYS["positions"]))
