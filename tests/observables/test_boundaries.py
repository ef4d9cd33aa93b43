"""Observables in open and closed boxes, against ideal gases, lattices and a periodic fluid."""

import jax
import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax import observables, ureg
from tests.helpers import compute_mean_z_score

pytestmark = pytest.mark.usefixtures("quick_compiles")

LENGTHS = np.array([4.0, 5, 7])


def make_ideal_gas(box, radii, species=None, count=600):
    """Centres that are uniform wherever the box allows them."""
    margins = radii[:, None] * np.logical_not(box.periodic) * (not box.is_open)
    shape = (count, len(radii), box.boundary.dim)
    positions = np.random.default_rng(0).uniform(margins, box.lengths - margins, shape)
    return pj.Packing(positions, radii, box, species)


def cut_window(packing, corner, lengths):
    """The particles of one periodic configuration whose centres are in a window."""
    positions = (packing.positions - corner) % packing.box.lengths
    is_inside = (positions <= lengths).all(-1)
    return pj.Packing(positions[is_inside], 0.5, pj.Box.open(lengths)), is_inside


@pytest.mark.parametrize(
    ("box", "radii", "options"),
    [
        (pj.Box.open(LENGTHS), [0.5] * 40, {}),
        (pj.Box(LENGTHS[:2], False), np.linspace(0.1, 0.9, 40), {"by_species": True}),
        (pj.Box(LENGTHS, (False, True, False)), [0.1, 0.9] * 20, {"axes": (0, 1, 2)}),
    ],
)
@pytest.mark.newest_jax
def test_pair_correlation_of_a_bounded_ideal_gas_is_one(box, radii, options):
    gas = make_ideal_gas(box, np.array(radii), np.arange(40) // 25)
    g = pj.measure(gas, observables.pair_correlation(4, **options))
    assert np.all(abs(g.mean - 1) < 4 * g.standard_error)
    assert g.standard_error[..., -1].max() < 0.015


@pytest.mark.newest_jax
def test_pair_correlation_of_a_window_equals_that_of_the_periodic_fluid():
    fluid = pj.pack(1000, 0.45, dim=2, chains=16, method="rsa")
    observable = observables.pair_correlation(6, 3)
    differences = []
    for chain in fluid:
        # A square at the centre that holds 200 disks, so that all windows share a program.
        offsets = abs(chain.positions - chain.box.lengths / 2).max(-1)
        half_width = np.sort(offsets)[200]
        window, _ = cut_window(
            chain, chain.box.lengths / 2 - half_width + 1e-9, np.full(2, 2 * half_width - 2e-9)
        )
        differences.append(pj.measure(window, observable).mean - pj.measure(chain, observable).mean)
    differences = np.array(differences)[:, 2:]  # outside the core
    assert abs(compute_mean_z_score(differences, 0)).max() < 4
    assert differences.std(0).max() / 4 < 0.025  # uncorrected, g is 18% low at r = 2.75


def test_contact_value_is_divided_by_the_observable_fraction_of_pairs():
    """In an a × b window, that fraction is 1 - (2(a + b)r - r²) / (πab) at distance r."""
    positions = [[1, 1], [2.51, 1]]
    observable = observables.contact_value(0.2)
    periodic = pj.measure(pj.Packing(positions, [0.5, 1], pj.Box([4, 5])), observable).mean
    window = pj.measure(pj.Packing(positions, [0.5, 1], pj.Box.open([4, 5])), observable).mean
    assert periodic / window == pytest.approx(1 - (18 * 1.5 - 1.5**2) / (20 * np.pi), rel=1e-4)
    with pytest.raises(ValueError, match="Particles overlap"):
        pj.measure(pj.Packing(positions, 1, pj.Box.open([4, 5])), observable)


@pytest.mark.parametrize(
    ("kind", "lattice", "expected"),
    [
        ("local", {"n": 500, "method": "fcc"}, 0.57452426),
        ("global", {"n": 64, "method": "square", "dim": 2}, 0),
    ],
)
def test_bond_order_of_a_lattice_window_is_that_of_the_lattice(kind, lattice, expected):
    crystal = pj.pack(packing_fraction=0.6, chains=1, **lattice)[0]
    window, _ = cut_window(crystal, 0.1, [7, 5, 4.5][: len(crystal.box.periodic)])
    order = pj.measure(window, observables.bond_order(6, kind=kind))
    assert order.mean == pytest.approx(expected, abs=1e-5)


def test_bond_order_per_particle_is_the_bulk_value_or_nan():
    positions = np.random.default_rng(0).uniform(0, 12, (200, 2))
    bulk = pj.Packing(positions, 0.5, pj.Box([12, 12]))
    window, is_inside = cut_window(bulk, 0, [10, 8])
    observable = observables.bond_order(6, 1.2, kind="averaged", per_particle=True)
    expected = pj.measure(bulk, observable).mean[is_inside]
    expected[(abs(window.positions - [5, 4]) > [5 - 2.4, 4 - 2.4]).any(-1)] = np.nan
    np.testing.assert_allclose(pj.measure(window, observable).mean, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("observable", "message"),
    [
        (observables.compressibility_factor(), "compressibility_factor cannot be measured"),
        (observables.wall_pressure(), "wall_pressure cannot be measured in an open box"),
        (observables.structure_factor(), "structure_factor cannot"),
        (observables.chemical_potential(), "chemical_potential cannot"),
        (observables.insertion_probability(), "insertion_probability cannot"),
        (observables.bond_order(6, 2.1 * ureg.um), "at least 2.1 from every face"),
        (observables.pair_correlation(r_max=4.1 * ureg.um), "r_max is 4.1; it must be at most 4,"),
    ],
)
def test_observables_reject_an_open_box_that_they_cannot_correct_for(observable, message):
    box = pj.Box.open(LENGTHS * ureg.um)
    with pytest.raises(ValueError, match=message):
        pj.measure(pj.Packing([[2, 2, 2], [2, 2, 4]] * ureg.um, 0.5 * ureg.um, box), observable)


def test_pair_correlation_rejects_a_closed_box_where_the_wall_correction_is_wrong():
    box = pj.Box([4, 5], False)
    with pytest.raises(ValueError, match=r"crosses one by 0.8 of its radius.*Box.open"):
        pj.measure(pj.Packing([[0.1, 2], [2, 2]], 0.5, box), observables.pair_correlation())
    state = pj.Packing([[1, 2], [2, 2]], 0.5, box).to_state()
    observable = observables.pair_correlation(4, 3.1)
    with pytest.raises(ValueError, match="at most 3, which the shortest side less"):
        observable(state)
    assert np.isnan(jax.jit(observable)(state)).all()
