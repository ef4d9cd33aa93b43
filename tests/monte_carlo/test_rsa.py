import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from packlab_jax import monte_carlo, samplers
from packlab_jax.monte_carlo import deposition, rsa
from tests.helpers import compute_mean_z_score, compute_min_clearance
from tests.monte_carlo.scripts import (
    CONSTANT_SAMPLER,
    NM,
    assert_same_positions,
    compute_result_clearance,
    generate_packings,
    make_cube,
    make_rsa,
    run_rsa,
)

MIXTURE = samplers.DiscreteRadiusSampler([60, 30] * NM, [1, 3])


def summarize_packing(attempt_count, radii, centers):
    """The attempts, the fraction of large spheres, and the mean offset from the box center."""
    return attempt_count, (radii > 45).mean(), abs(centers - 150).mean()


def run_reference_rsa(rng, sphere_count, periodic, enforce):
    """Deposit MIXTURE in a cube of side 300, one attempt at a time."""
    centers = np.empty((0, 3))
    radii = np.empty(0)
    attempt_count = 0
    radius = None
    while len(radii) < sphere_count:
        if radius is None or not enforce:
            radius = 60 if rng.random() < 0.25 else 30
        margin = 0 if periodic else radius
        center = rng.uniform(margin, 300 - margin, 3)
        attempt_count += 1
        separations = centers - center
        separations -= periodic * 300 * np.round(separations / 300)
        if ((separations**2).sum(1) >= (radii + radius) ** 2).all():
            centers = np.vstack([centers, center])
            radii = np.append(radii, radius)
            radius = None
    return summarize_packing(attempt_count, radii, centers)


@pytest.mark.newest_jax
@pytest.mark.parametrize(("periodic", "enforce"), [(True, True), (True, False), (False, True)])
def test_rsa_matches_reference_loop(periodic, enforce):
    sphere_count = 12 if periodic else 6
    settings = {"maximum_spheres": sphere_count, "enforce_radii_distribution": enforce}
    simulator, _ = make_rsa(make_cube(300, periodic), MIXTURE, **settings)
    results = list(generate_packings(simulator, 500))
    actual = [
        summarize_packing(
            result.statistics.attempted_insertions,
            result.radii.m_as("nm"),
            result.positions.m_as("nm"),
        )
        for result in results
    ]
    rng = np.random.default_rng(0)
    expected = [run_reference_rsa(rng, sphere_count, periodic, enforce) for _ in range(500)]
    # Between walls the attempts differ: the simulator also counts proposals that cross a wall.
    compared_columns = slice(0 if periodic else 1, None)
    assert abs(stats.ttest_ind(actual, expected).statistic[compared_columns]).max() < 4
    _, large_fractions, _ = np.transpose(actual)
    assert (abs(compute_mean_z_score(large_fractions, 0.25)) < 4) == enforce
    assert min(map(compute_result_clearance, results[:50])) >= 0


@pytest.mark.newest_jax
def test_rsa_rejections_of_second_sphere_have_exact_mean():
    free_fraction = 1 - 4 / 3 * np.pi * 100**3 / 210**3
    simulator, _ = make_rsa(make_cube(210), maximum_spheres=2)
    results = generate_packings(simulator, 1000)
    rejection_counts = [result.statistics.rejected_insertions for result in results]
    assert abs(compute_mean_z_score(rejection_counts, 1 / free_fraction - 1)) < 4


@given(
    st.lists(st.booleans()), st.integers(1, 8), st.integers(0, 3), st.sampled_from([4, math.inf])
)
def test_truncation_equals_stopping_serial_loop(
    decisions, max_accepted, prior_rejections, max_rejections
):
    accepted_count = 0
    attempt_count = 0
    consecutive_rejections = prior_rejections
    for is_accepted in decisions:
        if accepted_count == max_accepted or consecutive_rejections >= max_rejections:
            break
        accepted_count += is_accepted
        attempt_count += 1
        consecutive_rejections = 0 if is_accepted else consecutive_rejections + 1
    truncation = deposition._truncate_at_limits(
        np.flatnonzero(decisions),
        len(decisions),
        max_accepted=max_accepted,
        prior_rejections=prior_rejections,
        max_rejections=max_rejections,
    )
    assert truncation.accepted_count == accepted_count
    assert truncation.attempt_count == attempt_count
    assert truncation.consecutive_rejections == consecutive_rejections


@pytest.mark.parametrize("enforce", [True, False])
def test_rsa_stops_with_sphere_that_reaches_target(enforce):
    settings = {"target_packing_fraction": 0.2, "enforce_radii_distribution": enforce}
    result = run_rsa(sampler=MIXTURE, **settings)
    fractions = np.cumsum(4 / 3 * np.pi * (result.radii.m_as("nm") / 400) ** 3)
    statistics = result.statistics
    assert fractions[-2] < 0.2 <= fractions[-1]
    assert statistics.packing_fraction_geometry == pytest.approx(fractions[-1])
    assert statistics.sphere_count == statistics.accepted_insertions == len(fractions)
    assert statistics.attempted_insertions == len(fractions) + statistics.rejected_insertions
    assert statistics.consecutive_rejections == 0
    assert result.source == "rsa"
    assert result.run_metadata == {
        "random_seed": 1,
        "maximum_attempts": 2_000_000,
        "maximum_spheres": 0,
        "target_packing_fraction": 0.2,
        "stop_reason": "target_packing_fraction",
    }


def test_rsa_maximum_attempts_counts_radius_draws_per_run():
    assert run_rsa(maximum_attempts=0).positions.shape == (0, 3)
    simulator, _ = make_rsa(maximum_attempts=7)
    assert [simulator.run().statistics.sphere_count for _ in range(3)] == [7, 14, 21]
    simulator, _ = make_rsa(maximum_attempts=5000, enforce_radii_distribution=False)
    assert [simulator.run().statistics.attempted_insertions for _ in range(2)] == [5000, 10_000]
    assert simulator.run().run_metadata["stop_reason"] == "maximum_attempts"


def test_rsa_warns_of_unreached_target_and_returns_packing():
    message = r"not reach target.*=0\.45.*fraction 0\.3.*200,000"
    with pytest.warns(RuntimeWarning, match=message):
        result = run_rsa(target_packing_fraction=0.45)
    assert result.run_metadata["stop_reason"] == "maximum_consecutive_rejections"
    assert result.statistics.consecutive_rejections == 200_000
    assert compute_result_clearance(result) >= 0
    with pytest.warns(RuntimeWarning, match="maximum_spheres=9.*maximum_attempts=3 was exhausted"):
        run_rsa(maximum_spheres=9, maximum_attempts=3)


def test_rsa_stops_in_full_box_without_rejection_limit(monkeypatch):
    monkeypatch.setattr(rsa, "_FALLBACK_MAX_REJECTIONS", 50_000)
    statistics = run_rsa(make_cube(110), maximum_consecutive_rejections=0).statistics
    assert statistics.sphere_count == 1
    assert statistics.consecutive_rejections == 50_000


@pytest.mark.newest_jax
def test_rsa_keeps_rejected_radius_for_next_run():
    def measure_large_fraction(seed):
        simulator, options = make_rsa(make_cube(260), MIXTURE, random_seed=seed, maximum_spheres=6)
        for max_rejections in range(1, 1000):
            options.maximum_consecutive_rejections = max_rejections
            result = simulator.run()
            if result.sphere_configuration.count == 6:
                return (result.radii.m_as("nm") > 45).mean()

    with pytest.warns(RuntimeWarning, match="consecutive attempts were rejected"):
        large_fractions = [measure_large_fraction(seed) for seed in range(1, 300)]
    assert abs(compute_mean_z_score(large_fractions, 0.25)) < 4


def test_rsa_continues_with_edited_options_and_returns_snapshots():
    domain = make_cube(800)
    simulator, options = make_rsa(domain, maximum_spheres=100)
    live_configuration = simulator.sphere_configuration
    first = simulator.run()
    domain.scale(0.1)
    first.domain.scale(0.1)
    assert simulator.run().statistics.attempted_insertions == first.statistics.attempted_insertions
    options.maximum_spheres = 200  # exceeds the first table's 128 slots
    second = simulator.run()
    assert first.sphere_configuration.count == 100
    assert live_configuration.count == 200
    np.testing.assert_array_equal(second.positions[:100].m, first.positions.m)
    assert first.domain.volume == second.domain.volume == make_cube(800).volume
    assert compute_result_clearance(second) >= 0
    simulator.reset()
    assert live_configuration.count == 0
    assert second.statistics.sphere_count == 200
    assert not np.array_equal(simulator.run().positions[:100].m, first.positions.m)


def test_rsa_generates_and_records_seed_for_seed_zero():
    simulator, _ = make_rsa(random_seed=0, maximum_spheres=9)
    first, second = generate_packings(simulator, 2)
    repeated = run_rsa(random_seed=second.run_metadata["random_seed"], maximum_spheres=9)
    assert_same_positions(repeated, second)
    assert not np.array_equal(first.positions.m, second.positions.m)


@pytest.mark.parametrize(("pair_gap", "wall_gap"), [(20, 0), (0, 15), (20, 3), (-15, -15)])
def test_rsa_enforces_extra_gaps_tightly(pair_gap, wall_gap):
    simulator, _ = make_rsa(
        make_cube(periodic=False),
        maximum_consecutive_rejections=3000,
        minimum_center_separation_addition=1e-9 * pair_gap,
        containment_padding=1e-9 * wall_gap,
    )
    packings = [result.positions.m_as("nm") for result in generate_packings(simulator, 10)]
    min_pair_gap = 100 * min(compute_min_clearance(x, 50, [1e4] * 3, [True] * 3) for x in packings)
    assert 0 <= min_pair_gap - max(pair_gap, 0) < 1
    min_wall_gap = 200 - abs(np.vstack(packings) - 200).max() - 50
    assert 0 <= min_wall_gap - max(wall_gap, 0) < 1


def test_rsa_never_inserts_sphere_wider_than_box():
    with pytest.warns(RuntimeWarning, match="wider than the box"):
        result = run_rsa(make_cube(90), maximum_consecutive_rejections=9)
    assert result.statistics.sphere_count == 0
    with pytest.raises(ValueError, match="wider than the box"):
        run_rsa(make_cube(90, periodic=False))


def test_rsa_reports_oversized_radius_only_if_tried():
    rarely_oversized = samplers.DiscreteRadiusSampler([20, 300] * NM, [999, 1])
    result = run_rsa(make_cube(periodic=False), rarely_oversized, maximum_spheres=3)
    assert result.positions.shape == (3, 3)
    with pytest.warns(RuntimeWarning, match="wider than the box"):
        run_rsa(sampler=samplers.DiscreteRadiusSampler([20, 300] * NM, [9, 1]))
    result = run_rsa(make_cube(120), maximum_spheres=1, minimum_center_separation_addition=3e-8)
    assert result.statistics.sphere_count == 1


def test_rsa_applies_increased_padding_to_new_spheres():
    sampler = samplers.ConstantRadiusSampler(20 * NM)
    simulator, options = make_rsa(make_cube(500, periodic=False), sampler, maximum_spheres=100)
    simulator.run()
    options.containment_padding = 190e-9
    options.maximum_spheres = 104
    result = simulator.run()
    assert abs(result.positions[100:].m_as("nm") - 250).max() <= 40
    assert compute_result_clearance(result) >= 0


def test_rsa_rejects_invalid_arguments():
    with pytest.raises(TypeError, match="radius_sampler has no unit"):
        make_rsa(sampler=samplers.ConstantRadiusSampler(0.5))
    with pytest.raises(TypeError, match="must be a RSAOptions"):
        monte_carlo.RSASimulator(make_cube(), CONSTANT_SAMPLER, monte_carlo.MetropolisOptions())
    with pytest.raises(ValueError, match="the limit is"):
        run_rsa(make_cube(1e7), maximum_attempts=10**12)


@pytest.mark.parametrize(
    "sampler",
    [
        samplers.UniformRadiusSampler(20 * NM, 40 * NM),
        samplers.NormalRadiusSampler(30 * NM, 5 * NM),
        samplers.LogNormalRadiusSampler(30 * NM, 1.2, 60 * NM),
    ],
)
def test_rsa_reports_statistics_of_continuous_radii(sampler, capsys):
    result = run_rsa(sampler=sampler, maximum_spheres=60)
    radii = result.radii.magnitude
    statistics = result.statistics
    assert len(set(radii)) == 60
    assert result.sphere_configuration.number_of_classes == 1
    np.testing.assert_allclose(statistics.radius_min, radii.min())
    np.testing.assert_allclose(statistics.radius_max, radii.max())
    np.testing.assert_allclose(statistics.radius_mean, radii.mean())
    np.testing.assert_allclose(statistics.radius_median, np.median(radii))
    assert statistics.radius_std == pytest.approx(radii.std(), rel=1e-12, abs=0)
    assert compute_result_clearance(result) >= 0
    statistics.print()
    assert f"{radii.mean():.6g}" in capsys.readouterr().out


def test_rsa_keeps_sampler_class_order_and_empty_classes():
    sampler = samplers.DiscreteRadiusSampler([60, 30, 45] * NM, [1, 1, 0])
    result = run_rsa(sampler=sampler, maximum_spheres=20)
    classes = result.sphere_configuration.classes_index
    class_radii, _ = sampler.to_bins()
    np.testing.assert_allclose(class_radii.m_as("m")[classes], result.radii.m)
    volumes = np.bincount(classes, minlength=3) * 4 / 3 * np.pi * np.array([60, 30, 45]) ** 3
    np.testing.assert_allclose(result.partial_volumes, 1e-27 * volumes)
    np.testing.assert_allclose(result.partial_volume_fractions, volumes / 400**3)
    _, g = result.compute_partial_pair_correlation_function(n_bins=4)
    assert g.shape == (3, 3, 4)


def test_estimator_averages_packings_of_simulator(capsys):
    simulator, options = make_rsa(sampler=MIXTURE, maximum_spheres=30)
    results = list(generate_packings(simulator, 3))
    curves = [result.compute_partial_pair_correlation_function(n_bins=5)[1] for result in results]
    estimator = monte_carlo.PackingEstimator(make_cube(), MIXTURE, options, number_of_bins=5)
    assert estimator.statistics.completed_samples == 0
    assert not estimator.estimate(1).std_g.any()
    estimate = estimator.estimate(3, progress=True, progress_interval=2)
    np.testing.assert_allclose(estimate.mean_g, np.mean(curves, 0))
    np.testing.assert_allclose(estimate.std_g, np.std(curves, 0, ddof=1))
    assert estimate.number_of_species == 2
    assert estimate.centers.shape == (5,)
    attempt_count = sum(result.statistics.attempted_insertions for result in results)
    assert estimator.statistics.acceptance_rate == 90 / attempt_count
    estimator.print_statistics()
    lines = capsys.readouterr().out.splitlines()
    assert [line[:3] for line in lines[:2]] == ["2/3", "3/3"]
    assert any("total spheres" in line and "90" in line for line in lines)
    with pytest.raises(ValueError, match="number_of_samples is 0"):
        estimator.estimate(0)


@pytest.mark.newest_jax
def test_estimator_excludes_packings_without_class_pair():
    sampler = samplers.DiscreteRadiusSampler([1e-3, 2e-3] * make_cube().length_x, weights=[29, 1])
    options = monte_carlo.RSAOptions(maximum_spheres=30, random_seed=1)
    estimate = monte_carlo.PackingEstimator(make_cube(), sampler, options, 1).estimate(400)
    effective_count = 400 * 0.26  # packings with at least two spheres of the rare class
    assert (abs(estimate.mean_g - 1) < 4 * estimate.std_g / effective_count**0.5).all()
