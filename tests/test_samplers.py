import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import packlab_jax as pj
from packlab_jax import samplers, ureg

NM = ureg.nanometer

# A factory, the distribution of its radii in nm before clipping, and the range of its bins.
CONTINUOUS_CASES = [
    (
        lambda: samplers.UniformRadiusSampler(20 * NM, 0.05 * ureg.um),
        stats.uniform(20, 30),
        (20, 50),
    ),
    (
        lambda: samplers.NormalRadiusSampler(20 * NM, 20 * NM, 30 * NM),
        stats.truncnorm(-1, 99, 20, 20),
        (0, 30),
    ),
    (lambda: samplers.NormalRadiusSampler(50 * NM, 4 * NM), stats.norm(50, 4), (0, 70)),
    (
        lambda: samplers.LogNormalRadiusSampler(20 * NM, 2, 45 * NM),
        stats.lognorm(np.log(2), 0, 20),
        (0, 45),
    ),
]


@pytest.mark.parametrize(("make_sampler", "distribution", "bin_range"), CONTINUOUS_CASES)
def test_draw_follows_a_continuous_distribution_up_to_the_clip(
    make_sampler, distribution, bin_range
):
    radii, classes = make_sampler().draw(1000, seed=3)
    radii = np.sort(radii.m_as("nm"))
    quantiles = np.minimum(distribution.ppf(np.arange(1001) / 1000), bin_range[1])
    assert ((quantiles[:-1] - 1e-9 <= radii) & (radii <= quantiles[1:] + 1e-9)).all()
    assert not classes.any()
    with pytest.raises(RuntimeError, match="set_number_of_bins"):
        make_sampler().to_bins()


@pytest.mark.parametrize(("make_sampler", "distribution", "bin_range"), CONTINUOUS_CASES)
def test_to_bins_gives_the_weights_of_the_draws(make_sampler, distribution, bin_range):
    sampler = make_sampler()
    edges = np.linspace(*bin_range, 8)
    sampler.set_number_of_bins(7)
    centers, weights = sampler.to_bins()
    assert (sampler.number_of_bins, centers.units) == (7, sampler.unit)
    np.testing.assert_allclose(centers.m_as("nm"), (edges[1:] + edges[:-1]) / 2)
    np.testing.assert_allclose(weights, np.diff([0, *distribution.cdf(edges[1:-1]), 1]), atol=1e-12)
    radii, classes = sampler.draw(1000)
    np.testing.assert_allclose(radii.m, centers.m[classes])
    assert abs(np.bincount(classes, minlength=7) - 1000 * weights).max() < 1.001


@pytest.mark.parametrize(
    ("sampler", "centers", "weights"),
    [
        (samplers.ConstantRadiusSampler(5 * NM, bins=3), [5], [1]),
        (
            samplers.DiscreteRadiusSampler([9, 2, 4, 7] * NM, [3, 0, 1, 0]),
            [9, 2, 4, 7],
            [0.75, 0, 0.25, 0],
        ),
        (samplers.NormalRadiusSampler(50 * NM, 0 * NM, bins=2), [12.5, 37.5], [0, 1]),
        (samplers.UniformRadiusSampler(5 * NM, 5 * NM, bins=2), [5, 5], [0, 1]),
    ],
)
def test_draw_gives_exact_class_counts(sampler, centers, weights):
    np.testing.assert_allclose(sampler.to_bins()[0].m_as("nm"), centers)
    assert sampler.to_bins()[1].tolist() == weights
    for seed in range(20):
        _, classes = sampler.draw(8, seed)
        assert (np.bincount(classes, minlength=len(weights)) / 8).tolist() == weights


def test_pack_takes_a_distribution_with_or_without_units():
    mixture = pj.pack(12, 0.6, radius=samplers.DiscreteRadiusSampler([60, 30] * NM, [1, 3]), dim=1)
    assert mixture.radii.units == mixture.positions.units == NM
    np.testing.assert_array_equal(mixture.radii.m, np.where(mixture.species, 30, 60))
    assert np.bincount(mixture.species).tolist() == [3, 9]
    log_normal = samplers.LogNormalRadiusSampler(0.5, 1.1, 1)
    one, repeated, other = (pj.pack(12, 0.6, radius=log_normal, dim=1, seed=k) for k in (0, 0, 1))
    assert one.packing_fraction == pytest.approx(0.6)
    assert one.radii.tolist() == repeated.radii.tolist() != other.radii.tolist()
    assert (one.overlaps().count, one.species.any()) == (0, False)


def test_plot_histogram_shows_number_fractions():
    ax = Figure().subplots()
    sampler = samplers.DiscreteRadiusSampler([30, 60] * NM, [1, 3])
    assert sampler.plot_histogram(ax, unit="micrometer", color="red") is ax
    bars = [(bar.get_center()[0], bar.get_height()) for bar in ax.patches]
    np.testing.assert_allclose(bars, [(0.03, 0.25), (0.06, 0.75)])
    assert ax.get_xlabel() == f"radius ({ureg.micrometer:~P})"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: samplers.ConstantRadiusSampler(0 * NM), ValueError, "radius is 0"),
        (lambda: samplers.ConstantRadiusSampler([1, 2] * NM), ValueError, "one number"),
        (lambda: samplers.ConstantRadiusSampler(1 * ureg.s), TypeError, "not a unit of length"),
        (lambda: samplers.ConstantRadiusSampler(1 * NM, bins=-1), ValueError, "bins is -1"),
        (lambda: samplers.DiscreteRadiusSampler([1, 2] * NM, [1]), ValueError, "one length"),
        (
            lambda: samplers.DiscreteRadiusSampler([1, 2] * NM, [1, -1]),
            ValueError,
            r"weights\[1\] is -1",
        ),
        (lambda: samplers.DiscreteRadiusSampler([1, 2] * NM, [0, 0]), ValueError, "above zero"),
        (lambda: samplers.UniformRadiusSampler(0 * NM, 1 * NM), ValueError, "minimum_radius is 0"),
        (lambda: samplers.UniformRadiusSampler(2 * NM, 1 * NM), ValueError, "at least 2"),
        (lambda: samplers.UniformRadiusSampler(1 * NM, 2), TypeError, "maximum_radius has none"),
        (lambda: samplers.NormalRadiusSampler(1 * NM, -1 * NM), ValueError, "0 or more"),
        (lambda: samplers.NormalRadiusSampler(np.nan * NM, 1 * NM), ValueError, "mean is nan"),
        (lambda: samplers.LogNormalRadiusSampler(1 * NM, 0.1, 2 * NM), ValueError, "above 1"),
    ],
)
def test_samplers_reject_invalid_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_to_plain_array_converts_dimensionless_quantities():
    sampler = samplers.DiscreteRadiusSampler([1, 2], [30 * ureg.percent, 0.7])
    np.testing.assert_allclose(sampler.to_bins()[1], [0.3, 0.7])
    crystal = pj.pack(4, 30 * ureg.percent, method="fcc", chains=1)
    assert crystal.packing_fraction == pytest.approx(0.3)
    assert pj.theory.fluid_z(300 * ureg.ml / ureg.l) == pytest.approx(pj.theory.fluid_z(0.3))
    with pytest.raises(TypeError, match="packing_fraction has units of nanometer"):
        pj.pack(4, 0.3 * NM)
