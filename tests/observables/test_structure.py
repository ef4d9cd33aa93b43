"""Each observable against a brute-force sum, on both platforms' programs."""

import itertools
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import eval_legendre

import packlab_jax as pj
from packlab_jax import observables
from packlab_jax.analysis.crystals import compute_crystallinity
from packlab_jax.neighbors import pair_sums
from packlab_jax.observables import scattering
from packlab_jax.packing import make_unchecked_state
from packlab_jax.xla.platforms import assume_cpu_program

pytestmark = pytest.mark.usefixtures("quick_compiles")

FREUD_DIRECTORY = Path(__file__).parents[3] / "shared/data/freud"
SPECIES = np.arange(120) % 5 // 3
UNIT_BALL_VOLUMES = {1: 2, 2: np.pi, 3: 4 * np.pi / 3}


def make_gas(sides, periodic=True, seed=0):
    positions = np.random.default_rng(seed).uniform(0, sides, (len(SPECIES), len(sides)))
    return pj.Packing(positions, 0.01, pj.Box(sides, periodic), SPECIES)


def compute_separations(packing):
    separations = packing.positions[:, None] - packing.positions
    box = packing.box
    return separations - np.where(
        box.periodic, box.lengths * np.round(separations / box.lengths), 0
    )


def compute_expected_g(packing, bins, r_max, axes):
    distances = np.linalg.norm(compute_separations(packing)[..., axes], axis=-1)
    edges = np.linspace(0, r_max, bins + 1)
    volume_fractions = (
        UNIT_BALL_VOLUMES[len(axes)]
        * np.diff(edges ** len(axes))
        / packing.box.lengths[axes].prod()
    )
    g = np.empty((2, 2, bins))
    for a, b in np.ndindex(2, 2):
        pairs = distances[np.outer(a == SPECIES, b == SPECIES) & ~np.eye(len(SPECIES), dtype=bool)]
        g[a, b] = np.histogram(pairs, edges)[0] / len(pairs) / volume_fractions
    return g


@pytest.mark.parametrize("is_cpu_program", [True, False])
@pytest.mark.parametrize(
    "boxes", [([3, 3, 3], [9, 8, 3], [3, 7, 40], [30, 3.1, 5]), ([3, 4], [20, 9]), ([3], [70])]
)
def test_pair_correlation_counts_every_pair_once(boxes, is_cpu_program):
    for sides in boxes:
        packing = make_gas(sides)
        with assume_cpu_program(is_cpu_program):
            g = observables.pair_correlation(12, 1.5, by_species=True)(
                make_unchecked_state(packing)
            )
        np.testing.assert_allclose(
            g, compute_expected_g(packing, 12, 1.5, list(range(len(sides)))), rtol=1e-5
        )


def test_pair_correlation_is_exact_on_a_lattice_whose_sites_share_coordinates():
    crystal = pj.pack(4000, 0.6, method="fcc", chains=1)[0]
    g = pj.measure(crystal, observables.pair_correlation(5, 1.95))
    shells = 4 * np.pi / 3 * np.diff(np.linspace(0, 1.95, 6) ** 3) / crystal.box.lengths.prod()
    np.testing.assert_allclose(g.mean * shells * 3999, [0, 0, 12, 6, 24], rtol=1e-5)


@pytest.mark.newest_jax
def test_pair_correlation_and_structure_factor_are_one_for_a_small_ideal_gas():
    positions = np.random.default_rng(0).uniform(0, 2, (4000, 20, 3))
    ideal = pj.Packing(positions, 1e-9, pj.Box([2, 2, 2]))
    for observable in observables.pair_correlation(8), observables.structure_factor(bins=5):
        curve = pj.measure(ideal, observable)
        assert np.all(abs(curve.mean - 1) < 4 * curve.standard_error)
        assert curve.standard_error[-1] < 0.004  # dividing by N² would be 5% low


def compute_expected_s(packing, k_max, bins, axes):
    sides = packing.box.lengths[axes]
    modes = itertools.product(*(range(-m, m + 1) for m in (k_max * sides / 6).astype(int)))
    k = 2 * np.pi * np.array([mode for mode in modes if any(mode)]) / sides
    weights = (SPECIES[:, None] == [0, 1]) / np.sqrt(np.bincount(SPECIES))
    waves = np.exp(1j * k @ packing.positions[:, axes].T) @ weights
    wavenumbers = np.linalg.norm(k, axis=1)
    s = np.full((2, 2, bins), np.nan)
    x = (np.arange(bins) + 0.5) * k_max / bins
    for shell in range(bins):
        if (is_in_shell := (wavenumbers / k_max * bins).astype(int) == shell).any():
            s[..., shell] = (
                waves[is_in_shell].T @ waves[is_in_shell].conj()
            ).real / is_in_shell.sum()
            x[shell] = wavenumbers[is_in_shell].mean()
    return s, x


@pytest.mark.parametrize("sides", [[4.1, 7.3, 2.2], [13.3, 5.1], [99.1]])
def test_structure_factor_is_the_mean_over_all_wavevectors_in_each_shell(sides):
    packing = make_gas(sides)
    s, x = compute_expected_s(packing, 11, 200, list(range(len(sides))))
    assert 0 < np.isnan(s[0, 0]).sum() < 150
    curve = pj.measure(packing, observables.structure_factor(11, by_species=True))
    np.testing.assert_allclose(curve.mean, s, atol=2e-5)
    np.testing.assert_allclose(curve.x, x, rtol=1e-5)


@pytest.mark.parametrize(("min_particles", "bins"), [(1, 30), (2048, 31)])
def test_structure_factor_of_a_long_line_spans_many_tiles(min_particles, bins, monkeypatch):
    monkeypatch.setattr(scattering, "_MIN_PARTICLES_FOR_LARGE_TILES", min_particles)
    line = make_gas([4999.1])
    curve = pj.measure(line, observables.structure_factor(11, bins=bins, by_species=True))
    np.testing.assert_allclose(curve.mean, compute_expected_s(line, 11, bins, [0])[0], atol=1e-4)


@pytest.mark.parametrize(("cells", "settings"), [(4, {}), (9, {"k_max": 7.6, "bins": 800})])
def test_structure_factor_of_an_fcc_crystal_is_n_at_111(cells, settings):
    crystal = pj.pack(4 * cells**3, 0.6, method="fcc", chains=1)
    s = pj.measure(crystal, observables.structure_factor(**settings))
    peak = abs(s.x - 2 * np.pi * cells * 3**0.5 / crystal.box.lengths[0]).argmin()
    # At 9 cells, the shell also holds 96 vectors like (1, 11, 11), (3, 3, 15) and (5, 7, 13).
    assert s.mean[peak] == pytest.approx(4 * cells**3 * (1 if cells == 4 else 8 / 104), rel=1e-5)
    assert np.nanmax(s.mean[:peak]) < 1e-6


def test_pair_correlation_and_structure_factor_need_axes_in_a_slit():
    slit = make_gas([5.3, 2, 4.1], (True, False, True))
    for observable in observables.pair_correlation(), observables.structure_factor():
        with pytest.raises(ValueError, match=r"axes=\(0, 2\)"):
            pj.measure(slit, observable)
    g = pj.measure(slit, observables.pair_correlation(12, 2, axes=(0, 2), by_species=True)).mean
    np.testing.assert_allclose(g, compute_expected_g(slit, 12, 2, [0, 2]), rtol=1e-5)
    s = pj.measure(slit, observables.structure_factor(11, axes=(0, 2))).mean
    roots = np.sqrt([0.6, 0.4])
    total = np.einsum("a,b,abk->k", roots, roots, compute_expected_s(slit, 11, 200, [0, 2])[0])
    np.testing.assert_allclose(s, total, atol=2e-5)


@pytest.mark.parametrize("axis", [None, 0])
def test_density_profile_counts_centers_per_volume(axis):
    slit = make_gas([5.0, 2], (True, False))
    profile = pj.measure(slit, observables.density_profile(axis, 8, by_species=True))
    profile_axis = 1 if axis is None else axis
    edges = np.linspace(0, slit.box.lengths[profile_axis], 9)
    counts = [np.histogram(slit.positions[k == SPECIES, profile_axis], edges)[0] for k in range(2)]
    np.testing.assert_allclose(profile.mean, np.multiply(counts, 8 / 10), rtol=1e-6)
    np.testing.assert_allclose(profile.x, (edges[1:] + edges[:-1]) / 2)


@pytest.mark.parametrize(("degree", "sides"), [(12, [7, 5, 4]), (3, [7, 5, 4]), (6, [9, 11])])
def test_bond_order_is_the_mean_over_pairs_of_bonds(degree, sides, monkeypatch):
    monkeypatch.setattr(pair_sums, "PAIR_SUM_TILE_SIZE", 50 if degree == 3 else 120)
    packing = make_gas(sides, [True, False, True][: len(sides)])
    separations = compute_separations(packing)
    lengths = np.linalg.norm(separations, axis=-1)
    bonded = (lengths > 0) & (lengths < 0.9)

    def compute_expected_order(mask):
        bonds = separations[mask] / lengths[mask][:, None]
        cosines = np.clip(bonds @ bonds.T, -1, 1)
        terms = (
            eval_legendre(degree, cosines)
            if len(sides) == 3
            else np.cos(degree * np.arccos(cosines))
        )
        return np.sqrt(abs(terms.mean())) if len(bonds) else 0

    local_orders = np.array(
        [compute_expected_order(bonded & (np.arange(120) == i)[:, None]) for i in range(120)]
    )
    assert 0 < np.sum(local_orders == 0) < 20
    expected = {
        observables.bond_order(degree, 0.9, per_particle=True): local_orders,
        observables.bond_order(degree, 0.9, by_species=2): [
            local_orders[(local_orders > 0) & (k == SPECIES)].mean() for k in range(2)
        ],
        observables.bond_order(degree, 0.9, kind="global"): compute_expected_order(bonded),
    }
    for observable, value in list(expected.items())[: 3 if len(sides) == 2 else 1]:
        np.testing.assert_allclose(observable(make_unchecked_state(packing)), value, atol=2e-5)


def test_bond_order_of_perfect_lattices_is_exact_at_the_default_cutoff():
    hcp = {"method": "hcp", "aspect": (4, 4 * 3**0.5, 4 * (8 / 3) ** 0.5)}
    for fraction, settings, q6 in [
        (0.74, {"method": "fcc"}, 0.57452426),
        (0.1, {"method": "fcc"}, 0.57452426),
        (0.6, hcp, 0.48476169),
        (0.7, {"method": "hexagonal", "dim": 2, "aspect": (2, 3**0.5)}, 1),
    ]:
        crystal = pj.pack(256, fraction, chains=1, **settings)
        assert pj.measure(crystal, observables.bond_order()).mean == pytest.approx(q6, abs=1e-5)


def test_bond_order_is_exact_in_one_cell_and_nan_for_an_absent_species():
    cell = pj.pack(4, 0.55, method="fcc", chains=1)
    labelled = pj.Packing(cell.positions, 0.5, cell.box, [0, 0, 2, 2])
    actual = pj.measure(labelled, observables.bond_order(by_species=True)).mean
    np.testing.assert_allclose(actual, [0.57452426, np.nan, 0.57452426], atol=1e-5)


def test_crystallinity_of_a_monolayer_follows_that_of_its_disks():
    def measure_crystallinity(fraction, method, thickness):
        layer = pj.pack(224, fraction, dim=2, method=method, aspect=(14, 8 * 3**0.5), chains=1)
        if thickness:
            box = pj.Box([*layer.box.lengths, thickness], (True, True, False))
            layer = pj.Packing(np.insert(layer.positions, 2, thickness / 2, -1), 0.5, box)
        return compute_crystallinity(layer)[0]

    for thickness in None, 1.1:
        assert (
            measure_crystallinity(0.69, "compress", thickness)
            < 0.2
            < 0.99
            < measure_crystallinity(0.75, "hexagonal", thickness)
        )


@pytest.mark.skipif(not FREUD_DIRECTORY.exists(), reason="freud's reference files are not here")
@pytest.mark.parametrize(
    ("kind", "name"), [("local", "q4q6w4w6"), ("averaged", "avq4avq6avw4avw6")]
)
def test_bond_order_matches_freuds_reference(kind, name):
    import gsd.hoomd

    with gsd.hoomd.open(FREUD_DIRECTORY / "Test_Configuration.gsd") as trajectory:
        frame = trajectory[0]
    packing = pj.Packing(frame.particles.position, 0.5, pj.Box(frame.configuration.box[:3]))
    for degree, expected in zip(
        (4, 6), np.loadtxt(FREUD_DIRECTORY / f"GC_rc1.4_{name}.txt").T, strict=False
    ):
        actual = pj.measure(
            packing, observables.bond_order(degree, 1.4, kind=kind, per_particle=True)
        )
        np.testing.assert_allclose(actual.mean, expected, atol=3e-6)


def test_observables_return_nan_for_invalid_settings_under_jit():
    state = make_unchecked_state(make_gas([3, 4]))
    out_of_range = [
        observables.pair_correlation(12, 1.6),
        observables.structure_factor(1e9),
        observables.bond_order(6, 1.6),
    ]
    too_few_species = [
        observables.density_profile(by_species=1),
        observables.pair_correlation(12, 1.5, by_species=1),
    ]
    for observable in out_of_range + too_few_species:
        with pytest.raises(ValueError, match=r"half the shortest|Check its unit|there are 2"):
            observable(state)
        assert np.isnan(jax.jit(observable)(state)).all()
    with pytest.raises(ValueError, match="by_species=2"):
        jax.jit(observables.density_profile(by_species=True))(state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: observables.pair_correlation(0), "bins is 0"),
        (lambda: observables.pair_correlation(10**9), "at most"),
        (lambda: observables.pair_correlation(r_max=-1), "r_max is -1"),
        (lambda: observables.pair_correlation(axes=(0, 0)), "each once"),
        (lambda: observables.structure_factor(np.nan), "k_max is nan"),
        (
            lambda: observables.structure_factor(1)(make_unchecked_state(make_gas([3, 4]))),
            "smallest k.*1.57",
        ),
        (
            lambda: observables.density_profile(2)(make_unchecked_state(make_gas([3, 4]))),
            "axis is 2",
        ),
        (lambda: observables.bond_order(17), "l is 17"),
        (lambda: observables.bond_order(kind="global", per_particle=True), "per_particle"),
        (lambda: observables.bond_order()(make_unchecked_state(make_gas([3]))), "rods"),
        (
            lambda: observables.contact_value()(make_unchecked_state(make_gas([3], False))),
            "wall_pressure",
        ),
    ],
)
def test_observables_reject_invalid_settings(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_observables_reject_by_species_of_the_wrong_type():
    with pytest.raises(TypeError, match="by_species"):
        observables.density_profile(by_species="yes")
