"""The public reducers against their formulas."""

import jax
import numpy as np
import pytest

import packlab_jax as pj
from tests.helpers import draw_autoregressive

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture(scope="module")
def traces():
    return draw_autoregressive(np.random.default_rng(0), 5, 6, 101).reshape(2, 3, 101)


def test_reducers_follow_their_formulas(traces):
    centered = traces[1, 2] - traces[1, 2].mean()
    autocovariance = [np.mean(centered[lag:] * centered[: 101 - lag]) for lag in range(101)]
    rho = np.array(autocovariance) / centered.var()
    tau = 0.5 + rho[1 : np.argmax(rho <= 0)].sum()
    np.testing.assert_allclose(pj.stats.autocorrelation(traces)[1, 2], rho, atol=1e-4)
    assert pj.stats.integrated_time(traces)[1, 2] == pytest.approx(tau, rel=1e-4)
    assert pj.stats.effective_sample_size(traces)[1, 2] == pytest.approx(101 / (2 * tau), rel=1e-4)
    blocks = pj.stats.block_averages(traces, 25)
    np.testing.assert_allclose(blocks[1, 2], traces[1, 2, :100].reshape(4, 25).mean(1), atol=1e-6)
    halves = np.vstack([traces[1, :, :50], traces[1, :, 51:]])
    within = halves.var(1, ddof=1).mean()
    total = 49 / 50 * within + halves.mean(1).var(ddof=1)
    assert pj.stats.rhat(traces)[1] == pytest.approx(np.sqrt(total / within), rel=1e-5)


@pytest.mark.newest_jax
def test_integrated_time_matches_an_autoregressive_process():
    taus = np.asarray(
        pj.stats.integrated_time(draw_autoregressive(np.random.default_rng(1), 5, 64, 20_000))
    )
    assert abs(taus.mean() - 5) < 4 * taus.std() / 8 + 0.1  # truncation biases it by up to 2%


@pytest.mark.parametrize(
    "name", ["autocorrelation", "integrated_time", "effective_sample_size", "rhat"]
)
def test_reducers_ignore_scale_and_offset_and_compose(traces, name):
    reducer = getattr(pj.stats, name)
    tiny = jax.jit(jax.vmap(reducer))(traces * 1e-27)
    for other in tiny, reducer(traces + 1e9):
        np.testing.assert_allclose(other, reducer(traces), rtol=1e-3, atol=1e-3)
    assert np.isnan(reducer(np.full((2, 10), 0.1))).all()


def test_reducers_accept_booleans_units_and_float64(traces):
    flags = traces > 0
    np.testing.assert_array_equal(pj.stats.rhat(flags), pj.stats.rhat(flags.astype(float)))
    np.testing.assert_array_equal(pj.stats.rhat(traces / pj.ureg.nm), pj.stats.rhat(traces))
    blocks = pj.stats.block_averages((traces + 1e6) * pj.ureg.nm, 25).m_as("nm")
    jitted = pj.stats.block_averages(jax.numpy.asarray(traces), 25)
    np.testing.assert_allclose(blocks - 1e6, jitted, atol=1e-6)
