"""Runs that are out of equilibrium get no error bar, and neither does anything measured on them."""

import csv
import pickle

import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax import observables
from packlab_jax.analysis import crystals, estimation
from packlab_jax.observables.contact import estimate_relative_biases
from packlab_jax.rendering import csv_tables
from packlab_jax.simulation import burn_in
from packlab_jax.stats import Status
from tests.helpers import compute_rods_z, compute_two_particle_z, compute_z_score

pytestmark = pytest.mark.newest_jax

Z = observables.compressibility_factor()
POLYDISPERSE_RADII = np.linspace(0.38, 0.62, 64)


@pytest.fixture(scope="module")
def glass():
    return pj.sample(
        pj.pack(64, 0.6, radius=POLYDISPERSE_RADII, chains=4), 2000, frames=20, burn_in=4000
    )


@pytest.fixture(scope="module")
def fluid():
    return pj.sample(pj.pack(64, 0.5, radius=POLYDISPERSE_RADII, chains=8), 2000, frames=20)


def test_assessment_of_glass_removes_every_error_bar(glass):
    frames = pickle.loads(pickle.dumps(glass.frames))
    copies = pj.sample(glass.final[2], 2000, chains=4, burn_in=2000)
    estimates = [*glass.estimates.values(), copies.estimates["Z"]]
    estimates += [pj.measure(stack, Z) for stack in (frames, frames[1], frames[:, -1], glass.final)]
    for estimate in estimates:
        assert estimate.status is Status.CAGED
        assert estimate.phase == "arrested"
        assert estimate.interval is None
    assert "swaps=True" in estimates[0].verdict


def test_measure_tracks_chains_through_slices_of_frames(fluid):
    frames = fluid.frames
    assert not fluid.notes[:-1] and fluid.notes[-1].startswith("Frames are not independent")
    assert pj.measure(frames, Z).verdict == pj.measure(frames[:, -1], Z).verdict == "ok"
    scrambled = np.random.default_rng(0).permutation(20)  # hides the order, as swaps do
    for one_chain in (
        frames[3],
        frames[3:4],
        frames[3, scrambled],
        frames[3][:, None],
        frames[[3] * 4],
    ):
        assert pj.measure(one_chain, Z).status in (Status.TOO_SHORT, Status.DRIFTING)


def test_assessment_detects_aging_in_uncaged_slow_fluid():
    """At this fraction about one run in three is still caged, and all the others must be aging."""
    verdicts = {"arrested": [], "fluid": []}
    for seed in range(6):
        start = pj.pack(64, 0.54, radius=POLYDISPERSE_RADII, chains=4, seed=seed)
        run = pj.sample(start, 2000, burn_in=40_000, seed=seed)
        verdicts[run.phase].append(run.estimates["Z"].verdict)
    assert verdicts["fluid"] and all("still ageing" in verdict for verdict in verdicts["fluid"])
    assert all(verdict.startswith("caged") for verdict in verdicts["arrested"])


def test_assessment_is_separate_for_each_system_of_a_scan(glass):
    parts = glass.final[:2], pj.pack(64, 0.4, radius=POLYDISPERSE_RADII, chains=4)
    lengths = np.concatenate([np.tile(part.box.lengths, (len(part), 1)) for part in parts])
    stack = pj.Packing(
        np.concatenate([part.positions for part in parts]), POLYDISPERSE_RADII, pj.Box(lengths)
    )
    run = pj.sample(stack, 4000, frames=4, step_size=0.06, burn_in=4000)
    assert run.phase == "mixed"
    assert pj.measure(run.frames[:2], Z).status is Status.CAGED
    assert pj.measure(run.frames[2:], Z).verdict == "ok"


def test_assessment_accepts_equilibrated_start_without_burn_in(fluid):
    run = pj.sample(fluid.final, 100, burn_in=0, step_size=fluid.step_size)
    assert run.phase == "fluid" and not run.notes
    assert pj.measure(run.final, Z).verdict == "ok"


@pytest.mark.long
def test_assessment_rejects_frozen_disorder_in_disks_continued_runs_and_small_systems():
    settings = {"sweeps": 500, "burn_in": 2000, "observables": {"Z": Z}}
    polycrystal = pj.sample(pj.pack(120, 0.8, dim=2, chains=1)[0], chains=4, **settings)
    continued = pj.sample(polycrystal.final, **settings)
    tiny = pj.pack(12, 0.58, radius=np.linspace(0.38, 0.62, 12), chains=1)
    for run in polycrystal, continued, pj.sample(tiny[0], chains=4, **settings):
        assert run.estimates["Z"].status in (Status.CRYSTALLIZED, Status.CAGED)


def test_verdict_names_poor_step_size():
    start = pj.pack(64, 0.5, radius=POLYDISPERSE_RADII, chains=4)
    for step_size in 5, 1e-4:
        verdict = pj.sample(start, 500, step_size=step_size, burn_in=500).estimates["Z"].verdict
        assert f"step_size={step_size:g}" in verdict and "burn_in" not in verdict


def test_burn_in_reports_stopping_at_its_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(burn_in, "_MAX_MOVES", 1)
    start = pj.pack(64, 0.53, radius=POLYDISPERSE_RADII, chains=4)
    pj.sample(start, 4000, checkpoint=tmp_path)
    run = pj.resume(tmp_path)
    assert run.notes[0].startswith("Burn-in stopped at its limit of 1,280 sweeps")
    assert all(estimate.interval is None for estimate in run.estimates.values())


def make_long_box(aspect):
    """256 spheres on a simple cubic lattice at fraction 0.25, in a box 64 spacings long."""
    lattice = pj.pack(256, 0.25, method="sc", aspect=aspect, chains=8)
    return lattice.positions.copy(), lattice.box


@pytest.mark.parametrize("amplitude", [0, 2.6])
def test_assessment_detects_unrelaxed_density_waves(amplitude):
    """A lattice has too little of the longest wave, and the modulated one too much."""
    positions, box = make_long_box((1, 1, 32))
    positions[..., 2] += amplitude * np.sin(2 * np.pi * positions[..., 2] / box.lengths[2])
    run = pj.sample(pj.Packing(positions, 0.5, box), 100, burn_in=100)
    assert "density waves have not relaxed" in run.estimates["Z"].verdict


@pytest.mark.long
def test_sample_in_long_box_has_bulk_pressure_and_compressibility():
    run = pj.sample(pj.pack(4000, 0.35, aspect=(1, 1, 30), chains=4), 1000, frames=4)
    assert abs(compute_z_score(run.estimates["Z"], 5.2205)) < 4
    s = pj.measure(run.frames, observables.structure_factor(0.4, bins=1))
    assert abs(s.mean[0] - 0.065) < 4 * s.standard_error[0] < 0.08


def make_demixed_start(radius):
    """Two species, each in one half of the box along z; the second has this `radius`."""
    start = pj.pack(256, 0.35, aspect=(1, 1, 4), chains=8)
    order = np.argsort(start.positions[..., 2])
    labels = np.arange(256) // 128
    positions = np.take_along_axis(start.positions, order[..., None], 1)
    return pj.Packing(positions, np.where(labels, radius, 0.5), start.box, labels)


@pytest.mark.long
def test_assessment_of_unmixed_labels_invalidates_only_estimates_by_species():
    named_observables = {"Z": Z, "contact": observables.contact_value(by_species=True)}
    run = pj.sample(
        make_demixed_start(0.5), 500, burn_in=1000, observables=named_observables, frames=4
    )
    assert run.estimates["contact"].status is Status.UNMIXED
    assert pj.measure(run.frames, named_observables["contact"]).status is Status.UNMIXED
    assert abs(compute_z_score(run.estimates["Z"], pj.theory.fluid_z(0.35, n=256))) < 4
    sizes = pj.sample(make_demixed_start(0.4), 500, burn_in=1000, observables=named_observables)
    assert sizes.estimates["Z"].status is Status.UNMIXED


def test_assessment_of_caged_minor_species_invalidates_only_estimates_by_species():
    start = pj.pack(64, 0.4, radius=POLYDISPERSE_RADII, chains=4)
    labeled = pj.Packing(start.positions, start.radii, start.box, (np.arange(64) < 4).astype(int))
    run = pj.sample(labeled, 500, step_size=[0.15, 1e-4], burn_in=1000)
    assert run.phase == "fluid" and run.notes[0].startswith("Caged: most particles of species 1")
    by_species = pj.measure(run.final, observables.density_profile(bins=2, by_species=True))
    assert by_species.status is Status.CAGED
    assert pj.measure(run.final, observables.density_profile(bins=2)).verdict == "ok"


def test_assessment_detects_long_waves_shared_by_copies_of_a_start():
    start = pj.pack(256, 0.3, aspect=(1, 1, 30), chains=8)
    wave = observables.density_mode()
    settings = {"burn_in": 300, "frames": 2}
    assert pj.measure(pj.sample(start, 100, **settings).final, wave).verdict == "ok"
    copies = pj.sample(start[0], 100, chains=8, **settings)
    continued = pj.sample(copies.final, 100, **settings)
    for run in copies, continued:
        assert pj.measure(run.final, wave).status is Status.TOO_SHORT


@pytest.mark.parametrize("pressure", [1e4, 1e7])
def test_volume_check_detects_pressure_mismatch(pressure):
    start = pj.pack(12, 0.3, dim=1, chains=4)
    run = pj.sample(start, 300, pressure=pressure, burn_in=300)
    assert run.final.packing_fraction.min() > 0.5
    for estimate in run.estimates.values():
        assert f"not settled at pressure={pressure:g}" in estimate.verdict
        assert "but βP/ρ is" in estimate.verdict


def test_volume_move_with_state_dependent_step_keeps_detailed_balance():
    """One rod has the weight L exp(-βPL). Its radius makes the pressure's step the shorter one."""
    rod = pj.Packing([[0.0]], 0.5, pj.Box([1.5]))
    pressure = 200.0
    named_observables = {"L": lambda state: state.lengths[0]}
    run = pj.sample(
        rod, 4000, chains=16, pressure=pressure, burn_in=2000, observables=named_observables
    )
    exact = (1 + 2 / pressure + 2 / pressure**2) / (1 + 1 / pressure)
    assert abs(compute_z_score(run.estimates["L"], exact)) < 4


def test_sample_of_crystal_has_short_burn_in_and_reports_phase():
    run = pj.sample(pj.pack(256, 0.735, method="fcc", chains=8), 2000)
    assert run.burn_in <= 2560 and not run.notes
    assert abs(compute_z_score(run.estimates["Z"], pj.theory.crystal_z(0.735) * 255 / 256, 0.3)) < 4
    superheated = pj.sample(pj.pack(256, 0.5, method="fcc", chains=4), 500, burn_in=200)
    assert superheated.notes[0].startswith("Metastable")
    rows = csv.DictReader(
        csv_tables.format_estimates_csv(superheated.estimates, "tau", 1).splitlines()
    )
    assert {row["phase"] for row in rows} == {"crystal"}


def test_translational_order_separates_lattices_from_glass(glass):
    rng = np.random.default_rng(0)
    for method, n in ("sc", 216), ("bcc", 250), ("hcp", 180):
        crystal = pj.pack(n, 0.5, method=method, chains=1)[0]
        positions = crystal.positions + rng.normal(0, 0.06, (n, 3))
        assert crystals.has_translational_order(pj.Packing(positions, 0.5, crystal.box))
    assert not any(map(crystals.has_translational_order, glass.final))


@pytest.mark.long
@pytest.mark.parametrize(
    ("make_start", "exact", "sweeps"),
    [
        (
            lambda: pj.pack(2, 0.385, dim=2, chains=128),
            compute_two_particle_z(2, (np.pi / 0.77) ** 0.5),
            40_000,
        ),
        # Event chains give 205.07 ± 0.06.
        (lambda: pj.pack(32, 0.73, method="fcc", chains=32), 205.07, 8000),
    ],
    ids=["two disks", "crystal"],
)
def test_compressibility_factor_is_unbiased_at_default_width(make_start, exact, sweeps):
    z = pj.sample(make_start(), sweeps, interval=2, observables={"Z": Z}).estimates["Z"]
    assert abs(compute_z_score(z, exact)) < 4
    assert z.standard_error < 0.015 * exact


def test_compressibility_factor_uses_narrower_width_when_precise(fluid, monkeypatch):
    full, half = estimate_relative_biases(fluid.final[0].to_state(), None, 10.0)
    assert half < full / 15 < 1e-4
    values = fluid.progress.production.values[1]
    np.testing.assert_array_equal(fluid.traces["Z"], values[..., 0])
    error = fluid.estimates["Z"].standard_error / fluid.estimates["Z"].mean
    monkeypatch.setattr(estimation, "estimate_relative_biases", lambda *_: (error, error / 16))
    narrow = fluid.extend(1)
    np.testing.assert_array_equal(narrow.traces["Z"], values[..., 1])
    assert narrow.estimates["Z"].mean == pytest.approx(narrow.traces["Z"].mean())
    monkeypatch.setattr(estimation, "estimate_relative_biases", lambda *_: (64 * error, 4 * error))
    assert fluid.extend(1).estimates["Z"].status is Status.BIASED


def test_sample_measures_more_often_than_it_stores_in_long_run():
    start = pj.pack(10, 0.7, dim=1, chains=4)
    run = pj.sample(start, 300_000)
    dense = pj.sample(start, 300_000, interval=10)
    assert (run.interval, run.measurement_interval) == (30, 10)
    np.testing.assert_array_equal(run.traces["Z"], dense.traces["Z"][:, 2::3])
    z = run.estimates["Z"]
    expected = dense.estimates["Z"]
    assert (z.mean, z.standard_error) == pytest.approx((expected.mean, expected.standard_error))
    assert z.ess == pytest.approx(expected.ess, rel=0.1)
    assert abs(compute_z_score(z, compute_rods_z(10, 0.7))) < 4
