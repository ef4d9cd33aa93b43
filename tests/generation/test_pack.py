"""`pack`: random and crystalline starts, their long waves, and its errors."""

import re

import numpy as np
import pytest
from scipy.spatial import KDTree

import packlab_jax as pj
from tests.helpers import compute_mean_z_score, compute_packing_clearance

MIXED_RADII = np.resize([0.5, 0.5, 0.3, 0.7], 256)


@pytest.mark.parametrize(
    ("fraction", "options"),
    [
        (0.2, {}),
        (0.34, {"method": "rsa"}),
        (0.3, {"method": "rsa", "radius": MIXED_RADII}),
        (0.45, {}),
        (0.62, {}),
        (0.25, {"radius": np.resize([10, 0.5], 256)}),
        (0.6, {"radius": np.geomspace(0.5, 10, 256)}),
        (0.5, {"radius": np.resize([10, 0.5], 256), "periodic": (True, True, False)}),
        (0.82, {"dim": 2, "radius": np.resize([0.5, 0.7], 256)}),
        (0.55, {"radius": MIXED_RADII, "aspect": (1, 2, 0.5)}),
        (0.45, {"periodic": (True, True, False)}),
        (0.2, {"periodic": (True, True, False), "aspect": (12, 12, 1)}),
        (0.7, {"dim": 2}),
        (0.7, {"dim": 1, "method": "rsa"}),
        (0.999, {"dim": 1, "radius": MIXED_RADII}),
        (0.9, {"dim": 1, "periodic": False}),
    ],
)
def test_pack_gives_independent_valid_starts_at_the_exact_fraction(fraction, options):
    start = pj.pack(256, fraction, chains=3, **options)
    assert start.packing_fraction == pytest.approx(fraction, rel=1e-12)
    np.testing.assert_array_equal(start.radii, np.broadcast_to(options.get("radius", 0.5), 256))
    assert compute_packing_clearance(start) >= 0
    assert abs(np.corrcoef(start.positions[:2, :, 0])[0, 1]) < 4 / np.sqrt(256)


@pytest.mark.parametrize(
    ("method", "n", "fraction", "options"),
    [
        ("fcc", 256, np.pi / 18**0.5, {}),
        ("fcc", 250, 0.7, {"defects": True}),
        ("fcc", 256, 0.5, {"periodic": False}),
        ("bcc", 128, np.pi * 3**0.5 / 8, {}),
        ("sc", 60, np.pi / 6, {"aspect": (3, 4, 5)}),
        ("hcp", 180, np.pi / 18**0.5, {"aspect": (5, 3 * 3**0.5, 3 * (8 / 3) ** 0.5)}),
        ("hexagonal", 224, 0.89, {"dim": 2}),
        ("square", 49, np.pi / 4, {"dim": 2, "periodic": False}),
        ("line", 7, 0.99, {"dim": 1}),
        ("fcc", 256, 0.2, {"radius": MIXED_RADII}),
    ],
)
def test_pack_reaches_the_close_packing_of_each_lattice(method, n, fraction, options):
    start = pj.pack(n, fraction, chains=2, method=method, **options)
    assert start.positions.shape[:2] == (2, n)
    assert start.packing_fraction == pytest.approx(fraction, rel=1e-12)
    assert compute_packing_clearance(start) > -1e-12


@pytest.mark.parametrize(
    ("method", "n", "dim", "neighbor_count"),
    [("fcc", 512, 3, 12), ("hcp", 500, 3, 12), ("bcc", 448, 3, 8), ("hexagonal", 224, 2, 6)],
)
def test_pack_lattice_has_no_vacancy_or_strain_by_default(method, n, dim, neighbor_count):
    crystal = pj.pack(n, 0.56, dim=dim, method=method, chains=1)[0]
    tree = KDTree(crystal.positions, boxsize=crystal.box.lengths)
    distances, _ = tree.query(crystal.positions, neighbor_count + 1)
    assert np.ptp(distances[:, 1:]) < 1e-9  # column 0 is the particle itself


def compute_long_wave_amplitudes(start, wave_count):
    """Return Σ exp(ik·r) / √N of each species, for the longest waves along the last axis."""
    phases = 2 * np.pi * start.positions[..., -1] / start.box.lengths[-1]
    waves = np.exp(1j * phases[..., None] * np.arange(1, wave_count + 1))
    masks = [start.species == species for species in np.unique(start.species)]
    return [waves[:, mask].sum(1) / mask.sum() ** 0.5 for mask in masks]


@pytest.mark.newest_jax
@pytest.mark.parametrize("fraction", [0.35, 0.2])
def test_pack_draws_equilibrium_density_waves_in_a_long_box(fraction):
    start = pj.pack(256, fraction, aspect=(1, 1, 30), chains=64)
    [amplitudes] = compute_long_wave_amplitudes(start, 4)
    expected = pj.theory.structure_factor_at_zero(fraction)
    assert abs(compute_mean_z_score(abs(amplitudes.ravel()) ** 2, expected)) < 4
    assert start.overlaps().count == 0


@pytest.mark.newest_jax
def test_pack_draws_equilibrium_composition_waves_in_a_mixture():
    """Percus-Yevick's S(0) for this mixture is within 5% of the theory that `pack` uses."""
    start = pj.pack(256, 0.4, radius=np.resize([0.25, 0.5], 256), aspect=(1, 1, 30), chains=128)
    small, large = map(np.ravel, compute_long_wave_amplitudes(start, 4))
    for products, expected in (large * large.conj(), 0.0947), (large * small.conj(), -0.2461):
        assert abs(compute_mean_z_score(products.real, expected)) < 4


def parse_reached_fraction(error):
    return float(re.search(r"reached .*?(0\.\d+)", str(error))[1])


@pytest.mark.long
@pytest.mark.newest_jax
def test_pack_rsa_of_rods_saturates_at_renyis_constant():
    with pytest.raises(ValueError, match="reached") as error_info:
        pj.pack(4000, 0.8, dim=1, method="rsa", chains=1)
    # The count at saturation has a variance of 0.038 per unit length.
    reached = parse_reached_fraction(error_info.value)
    assert abs(reached - 0.7475979) < 4 * np.sqrt(0.038 / 5000)


def test_pack_depends_on_all_bits_of_the_seed_and_not_on_the_chain_count():
    reference = pj.pack(256, 0.45, chains=2, seed=1)
    other_high_bits = pj.pack(256, 0.45, chains=2, seed=2**32 + 1)
    more_chains = pj.pack(256, 0.45, chains=5, seed=1)
    assert not np.array_equal(reference.positions, other_high_bits.positions)
    np.testing.assert_array_equal(more_chains.positions[:2], reference.positions)


@pytest.mark.long
def test_pack_gives_a_valid_start_of_70000_particles():
    radii = np.resize([0.5, 0.4], 70_000)  # large enough for XLA to use other reductions
    radii[:2] = 3
    start = pj.pack(70_000, 0.35, radius=radii, chains=1)
    run = pj.sample(start, 10, step_size=0.1, burn_in=0)
    assert start.overlaps().count == run.final.overlaps().count == 0
    assert np.isfinite(run.traces["Z"]).all()
    # Renumbering by position must not segregate the two sizes.
    relative_x = start.positions[0, :, 0] / start.box.lengths[0]
    assert relative_x[0::2].mean() == pytest.approx(0.5, abs=0.01)
    assert relative_x[1::2].mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("fraction", "method", "minimum", "maximum"),
    [
        (0.45, "rsa", 0.35, 0.39),
        (0.7, "auto", 0.625, 0.655),  # random close packing
        (0.66, "compress", 0.625, 0.655),
        (0.6, "sc", 0.52, 0.53),
        (0.8, "auto", 0.74, 0.741),
    ],
)
def test_pack_reports_the_fraction_reached_on_failure(fraction, method, minimum, maximum):
    with pytest.raises(ValueError, match="out of reach") as error_info:
        pj.pack(256, fraction, method=method, chains=2)
    assert minimum < parse_reached_fraction(error_info.value) < maximum


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"n": 0}, "n is 0"),
        ({"n": 10**12}, "at most"),
        ({"chains": 10**12}, "GB of memory.*chains"),
        ({"packing_fraction": np.nan}, "packing_fraction is nan"),
        ({"packing_fraction": 0}, "between 0 and 1"),
        ({"packing_fraction": 45}, "between 0 and 1"),
        ({"radius": -1}, "radius is -1"),
        ({"radius": [1, 2]}, "n = 10 of them"),
        ({"dim": 4}, "dim is 4"),
        ({"aspect": (1, 1)}, "aspect"),
        ({"aspect": (1, 1, 1e-3)}, "wider than the box"),
        ({"method": "hexagonal"}, "in 3D"),
        ({"method": "fcc", "n": 250}, "use n=240 or 256, or pass defects=True"),
        ({"method": "hcp", "n": 500, "aspect": (1, 1, 1)}, r"\d+\.\d% strain; leave aspect out"),
        ({"method": "sc", "n": 26, "aspect": (1, 1, 1)}, "1 vacancies"),
        ({"method": "sc", "n": 27, "aspect": (1, 1, 1.2), "periodic": False}, "20.0% strain"),
        ({"defects": True}, "defects is True"),
        ({"seed": -1}, "seed is -1"),
    ],
)
def test_pack_rejects_invalid_values(overrides, message):
    with pytest.raises(ValueError, match=message):
        pj.pack(**{"n": 10, "packing_fraction": 0.1} | overrides)


def test_pack_rejects_a_float_particle_count():
    with pytest.raises(TypeError, match="integer"):
        pj.pack(10.0, 0.1)
