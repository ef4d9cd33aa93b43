"""Event chains against exact results. Statistical limits are 4 standard errors."""

import math

import jax
import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax.neighbors.size_levels import group_by_size
from packlab_jax.xla.platforms import assume_cpu_program
from tests.helpers import compute_mean_z_score, compute_packing_clearance, compute_z_score

EVENTS = {"method": "event_chain"}
EVENTS_WITHOUT_BURN_IN = {"burn_in": 0, **EVENTS}


@pytest.mark.newest_jax
def test_event_chain_z_of_dense_spheres_matches_hoomd_blue():
    run = pj.sample(pj.pack(256, 0.45), 3000, **EVENTS)
    assert abs(compute_z_score(run.estimates["Z"], 9.3826, 0.0012)) < 4
    assert run.estimates["Z"].standard_error < 0.006
    assert run.collisions_per_particle == pytest.approx(1, abs=0.03)
    assert run.acceptance_rate == 1
    assert "collisions per particle" in str(run)


@pytest.mark.newest_jax
def test_event_chain_z_of_a_mixture_in_two_levels_matches_its_contact_values():
    start = pj.pack(256, 0.35, radius=np.where(np.arange(256) % 32 == 0, 1.5, 0.5))
    state = start[0].to_state()
    assert jax.jit(group_by_size)(state.radii, state.radii, state.lengths).level_count == 2
    run = pj.sample(start, 3000, frames=300, **EVENTS)
    by_gaps = pj.measure(run.frames, pj.observables.compressibility_factor())
    assert abs(compute_z_score(run.estimates["Z"], by_gaps.mean, by_gaps.standard_error)) < 4
    assert by_gaps.standard_error < 0.01 * by_gaps.mean
    assert compute_packing_clearance(run.frames[:, ::100]) >= 0


def test_event_chain_displacements_match_wrapped_positions():
    start = pj.pack(256, 0.2, chains=2)
    run = pj.sample(start, 300, step_size=0.3, **EVENTS_WITHOUT_BURN_IN)
    period_counts = (start.positions + run.displacements - run.final.positions) / start.box.lengths
    period_counts -= period_counts[:, :1]  # the drift of the whole system is subtracted
    assert abs(period_counts).max() > 1.5
    np.testing.assert_allclose(period_counts, np.round(period_counts), atol=1e-6)


@pytest.mark.newest_jax
@pytest.mark.parametrize(
    ("side", "step", "sweeps"), [(1.9, 0.6, 1000), (2.5, 1.5, 5000), (20, 12, 9000)]
)
def test_event_chain_z_of_two_spheres_is_exact_with_images(side, step, sweeps):
    # In a box under two diameters wide, six caps of the excluded sphere lie outside it.
    cap_volume = 6 * math.pi * max(1 - side / 2, 0) ** 2 * (2 + side / 2) / 3
    free_volume = side**3 - 4 * math.pi / 3 + cap_volume
    excluded_area = 3 * math.pi * max(1 - side**2 / 4, 0)
    exact = (1 + side / 3 * (3 * side**2 - excluded_area) / free_volume) / 2
    start = pj.Packing([[0.1] * 3, [1] * 3], 0.5, pj.Box([side] * 3))
    run = pj.sample(start, sweeps, chains=64, step_size=step, burn_in=50, **EVENTS)
    assert abs(compute_mean_z_score(run.traces["Z"].mean(1), exact)) < 4
    assert run.traces["Z"].mean(1).std() / 8 < 0.03 * (exact - 1)


@pytest.mark.newest_jax
def test_event_chain_wall_pressure_of_two_disks_is_exact():
    start = pj.Packing([[0.6, 0.6], [1.8, 1.8]], 0.5, pj.Box([3, 3], (True, False)))
    estimate = pj.sample(start, 10_000, chains=64, **EVENTS).estimates["wall_pressure"]
    assert abs(compute_z_score(estimate, (12 - np.pi) / (3 * (12 - 2 * np.pi + 4 / 3)))) < 4
    assert estimate.standard_error < 1e-3


def make_extreme_cases():
    """All have 256 spheres, so that they share one compiled program."""
    close_packed_fraction = np.pi / 18**0.5
    cluster = pj.pack(256, close_packed_fraction, method="fcc", chains=1)[0]
    sizes = np.r_[[4.0] * 2, np.geomspace(1, 0.02, 254)]
    return {
        "nearly jammed": (
            pj.pack(256, close_packed_fraction * (1 - 3e-5), method="fcc", chains=2),
            2e-6,
        ),
        "touching, on a coarse grid": (pj.Packing(cluster.positions, 0.5, pj.Box([9e5] * 3)), 0.01),
        "touching, on a fine grid": (pj.Packing(cluster.positions, 0.5, pj.Box([9] * 3)), 1e-7),
        "sizes of 200 to 1": (pj.pack(256, 0.4, radius=sizes, chains=2), 0.1),
        "thin slab": (pj.pack(256, 0.3, aspect=(20, 20, 1.05), chains=2), 0.3),
        "narrow channel": (pj.pack(256, 0.2, aspect=(1, 300, 1), chains=2), 0.3),
        "gas in meters": (pj.pack(256, 1e-4, radius=5e-10, chains=2), 3e-8),
        "step too long": (pj.pack(256, 0.45, chains=2), 2.0),
    }


def test_event_chain_rounding_causes_no_overlap_or_stall():
    for name, (start, step) in make_extreme_cases().items():
        run = pj.sample(start, 20, chains=2, step_size=step, frames=2, **EVENTS_WITHOUT_BURN_IN)
        assert (
            compute_packing_clearance(run.frames) >= min(compute_packing_clearance(start), 0) - 1e-9
        ), name
        assert abs(run.displacements).max() > step, name
        assert run.acceptance_rate == 1 or name.startswith("touching"), name


def test_event_chain_terminates_in_a_jam_without_an_error_bar():
    crystal = pj.pack(256, np.pi / 18**0.5, method="fcc", chains=2)
    run = pj.sample(crystal, 20, step_size=0.01, **EVENTS_WITHOUT_BURN_IN)
    np.testing.assert_array_equal(run.final.positions, crystal.positions)
    assert run.acceptance_rate == 0
    assert run.estimates["Z"].verdict.startswith("jammed")


@pytest.mark.long
def test_event_chain_accelerator_program_matches_optimized_cpu_program():
    """Equal and unequal spheres take different programs, here in one batch."""
    radii = np.stack([np.full(256, 0.5), np.linspace(0.4, 0.5, 256)])
    dense = pj.pack(256, 0.45, chains=2)
    start = pj.Packing(dense.positions, radii, dense.box)
    run = pj.sample(start, 12, step_size=0.05, **EVENTS_WITHOUT_BURN_IN)
    keys = jax.random.wrap_key_data(run.config.keys)
    with assume_cpu_program(False):
        final, _, info = pj.run_chains(keys, pj.event_chain(0.05), start.to_state(), 12)
    np.testing.assert_array_equal(final.grid, run.progress.states.grid)
    np.testing.assert_allclose(info.compressibility_factor, run.traces["Z"], rtol=1e-5)
