"""Swaps, constant pressure and test insertion through `sample`. Limits are 4 standard errors."""

import numpy as np
import pytest

import packlab_jax as pj
from experiments.validation.checks import make_insertion_check
from packlab_jax import observables, ureg
from tests.helpers import compute_mean_z_score, compute_z_score


@pytest.mark.long
@pytest.mark.newest_jax
def test_sample_with_all_moves_agrees_with_metropolis():
    """At the pressure that local moves find, a mixture keeps its density but for a term in 1/N."""
    n = 30
    fraction = 0.5
    start = pj.pack(n, fraction, radius=np.resize([0.5, 0.4], n), dim=2, chains=32)
    local = pj.sample(start, 30_000).estimates["Z"]
    volume = start.box.lengths.prod()

    def compute_excess(state):
        """Z, less what a change of volume adds to it in Henderson's equation of state."""
        eta = state.packing_fraction
        return (1 + eta**2 / 8) / (1 - eta) ** 2 - (1 + fraction**2 / 8) / (1 - fraction) ** 2

    pressure = local.mean * n / volume
    measured = {"Z": observables.compressibility_factor(), "eta": observables.packing_fraction()}
    moves = {"method": "event_chain", "swaps": True, "pressure": pressure, "burn_in": 1500}
    run = pj.sample(
        start,
        4000,
        observables=measured | {"excess": compute_excess},
        frames=3,
        step_size=0.2,
        **moves,
    )
    at_fraction = (run.traces["Z"] - run.traces["excess"]).mean(1)
    error = np.hypot(local.standard_error, at_fraction.std(ddof=1) / 32**0.5)
    assert abs(at_fraction.mean() - local.mean) < 4 * error < 0.015 * local.mean
    # The pressure of the collisions is the one applied, exactly.
    virials = (run.traces["Z"] * run.traces["eta"]).mean(1) * n / (fraction * volume)
    assert abs(compute_mean_z_score(virials, pressure)) < 4
    assert run.swap_acceptance > 0.02
    assert run.frames.overlaps().count == 0


@pytest.mark.newest_jax
def test_sample_at_constant_pressure_is_exact_for_rods():
    """The weight of a length is L (L - Nσ)ᴺ⁻¹ exp(-βPL), which a test rod makes N + 1's."""
    n = 10
    pressure = 1.5

    def compute_mean_length(n):
        return n + n / pressure * (n + (n + 1) / pressure) / (n + n / pressure)

    start = pj.pack(n, 0.3, radius=50 * ureg.nm, dim=1, chains=64)
    start = pj.Packing(start.positions.to("um"), start.radii, start.box)
    measured = {"L": lambda s: s.lengths[0] / 100, "mu": observables.chemical_potential()}
    run = pj.sample(start, 8000, pressure=15 / ureg.um, observables=measured, frames=40)
    partitions = (n + 1 + (n + 1) / pressure) / (n + n / pressure) * n / pressure
    mu = pressure - np.log(partitions / compute_mean_length(n))
    assert abs(compute_z_score(run.estimates["L"], compute_mean_length(n))) < 4
    assert abs(compute_z_score(run.estimates["mu"], mu)) < 4
    assert run.estimates["mu"].standard_error < 0.01 and "mu" not in run.traces
    np.testing.assert_allclose(
        run.final.box.lengths.m_as("nm")[:, 0], 100 * run.traces["L"][:, -1], 1e-6
    )
    assert run.frames.overlaps().count == 0
    assert abs(compute_z_score(pj.measure(run.frames, measured["mu"]), mu)) < 4

    continued = pj.sample(
        run.final, 2000, pressure=15 / ureg.um, observables=measured, burn_in=1000
    )
    assert abs(compute_z_score(continued.estimates["L"], compute_mean_length(n))) < 4


@pytest.mark.long
@pytest.mark.newest_jax
def test_chemical_potential_at_a_fraction_of_three_tenths():
    row = make_insertion_check()(effort=0.06)
    assert row.known == pytest.approx(4.8854 + 3.5 / 256, abs=2e-3)
    assert abs(row.z) < 4
    assert row.error < 0.007


def test_insertion_probability_between_walls_is_the_free_length(quick_compiles):
    rods = pj.Packing([[1.0], [4.0]], [0.5, 1.0], pj.Box([10], False))
    free = (2.75 - 1.75) + (9.75 - 5.25)
    probability = observables.insertion_probability(0.25, 40_000)(rods.to_state())
    assert abs(probability - free / 10) < 4 * 0.5 / 200
    with pytest.raises(ValueError, match="give the radius"):
        pj.measure(rods, observables.chemical_potential())
    with pytest.raises(TypeError, match="-ln of a mean"):
        observables.chemical_potential(0.25)(rods.to_state())
    too_large = pj.measure(rods, observables.chemical_potential(4))
    assert too_large.mean == np.inf and "no test particle" in too_large.verdict


def test_event_chain_msd_excludes_center_of_mass_drift(quick_compiles):
    start = pj.pack(32, 0.62, method="fcc", chains=2)
    run = pj.sample(start, 3000, method="event_chain", step_size=0.05, burn_in=0, observables={})
    side = start.box.lengths[0]
    moves = (run.final.positions - start.positions + side / 2) % side - side / 2
    assert np.linalg.norm(moves, axis=-1).mean() > 0.3  # the crystal has drifted
    assert run.msd.max() < 0.01  # a cage is about 0.1 wide
    np.testing.assert_allclose(run.msd[:, -1], (run.displacements**2).sum(-1).mean(-1), rtol=0.01)
    assert run.diameters_travelled == pytest.approx(run.msd[:, -1].mean() ** 0.5, rel=0.01)
    in_jax = observables.mean_squared_displacement()(run.progress.states)
    np.testing.assert_allclose(in_jax, run.msd[:, -1], rtol=0.01)
