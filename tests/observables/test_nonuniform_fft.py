"""S(k) of systems that take the non-uniform FFT, against a direct sum in float64."""

import functools

import jax
import numpy as np
import pytest

import packlab_jax as pj
from packlab_jax import observables
from packlab_jax.observables import nonuniform_fft, scattering
from packlab_jax.packing import make_unchecked_state
from packlab_jax.xla.platforms import assume_cpu_program

pytestmark = pytest.mark.usefixtures("quick_compiles")

PARTICLE_COUNT = 1100
SPECIES = np.arange(PARTICLE_COUNT) % 5 // 3
BINS = 200


def make_gas(sides, periodic=True):
    positions = np.random.default_rng(0).uniform(0, sides, (PARTICLE_COUNT, len(sides)))
    return make_unchecked_state(pj.Packing(positions, 1e-6, pj.Box(sides, periodic), SPECIES))


def compute_expected_s(state, k_max, axes):
    """Sᵢⱼ, shaped (2, 2, BINS)."""
    sides = np.asarray(state.lengths, float)[axes]
    fractions = np.asarray(state.grid, float)[axes] / 2**32
    modes = [np.arange(-limit, limit + 1) for limit in (k_max * sides / 6.28).astype(int)]
    waves = [np.exp(2j * np.pi * np.outer(*pair)) for pair in zip(modes, fractions, strict=True)]
    weights = (SPECIES == [[0], [1]]) / np.sqrt(np.bincount(SPECIES))[:, None]
    leading = functools.reduce(lambda left, right: left[..., None, :] * right, waves[:-1], weights)
    sums = (leading @ waves[-1].T).reshape(2, -1)
    k = 2 * np.pi * np.stack(np.meshgrid(*modes, indexing="ij"), -1) / sides
    norms = np.linalg.norm(k, axis=-1).ravel() / (k_max * (1 + 2e-6)) * BINS
    shells = np.where(norms > 0, np.minimum(norms, BINS), BINS).astype(int)
    products = (sums[:, None] * sums.conj()).real.reshape(4, -1)
    totals = np.array([np.bincount(shells, row, BINS + 1) for row in products])
    with np.errstate(invalid="ignore"):
        return (totals / np.bincount(shells, minlength=BINS + 1))[:, :BINS].reshape(2, 2, BINS)


def assert_within_stated_error(actual, expected):
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    errors = abs(np.asarray(actual) - expected) / np.maximum(np.max(expected, (0, 1)), 1)
    assert np.nanmax(errors) < 3e-4
    assert np.nanmax(errors[..., : BINS // 2]) < 1e-5


@pytest.mark.parametrize(
    ("boxes", "axes"),
    [
        ([[4.13, 7.31, 2.29], [9.37, 17.11, 12.73], [31.91, 1.13, 5.23]], [0, 1, 2]),
        ([[13.37, 2, 5.11], [61.93, 2, 29.17]], [0, 2]),
        ([[99.13], [1303.7]], [0]),
    ],
)
def test_structure_factor_matches_the_direct_sum_in_traced_boxes(boxes, axes):
    """The boxes need from one to five residues on an axis."""
    periodic = [axis in axes for axis in range(len(boxes[0]))]
    states = [make_gas(sides, periodic) for sides in boxes]
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *states)
    with assume_cpu_program(True):
        curves = jax.jit(observables.structure_factor(11, by_species=2, axes=axes))(stack)
    for state, curve in zip(states, curves, strict=True):
        assert_within_stated_error(curve, compute_expected_s(state, 11, axes))


def test_accelerator_program_matches_the_direct_sum_with_smaller_meshes(monkeypatch):
    monkeypatch.setattr(scattering, "_MIN_ACCELERATOR_FFT_PARTICLES", 1)
    monkeypatch.setattr(nonuniform_fft, "_MIN_MEMORY_BUDGET", 1)
    states = [make_gas([13.37, 5.11]), make_gas([41.93, 29.17])]
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *states)
    with assume_cpu_program(False):
        curves = observables.structure_factor(11, by_species=2)(stack)
    for state, curve in zip(states, curves, strict=True):
        assert_within_stated_error(curve, compute_expected_s(state, 11, [0, 1]))


def test_structure_factor_matches_the_direct_sum_in_float64():
    with jax.enable_x64(True), assume_cpu_program(True):
        state = make_gas([41.93, 29.17])
        curve = np.asarray(observables.structure_factor(11, by_species=2)(state))
    assert curve.dtype == np.float64
    assert_within_stated_error(curve, compute_expected_s(state, 11, [0, 1]))


def test_bragg_peaks_have_their_height_and_small_aliases():
    """Each shell holds one wavevector and its opposite."""
    positions = (np.arange(PARTICLE_COUNT)[:, None] + 0.37) / PARTICLE_COUNT
    crystal = make_unchecked_state(pj.Packing(positions, 1e-6, pj.Box([1])))
    mode_count = 2700
    with assume_cpu_program(True):
        s = np.array(observables.structure_factor(2 * np.pi * mode_count, bins=mode_count)(crystal))
    peaks = [PARTICLE_COUNT - 1, 2 * PARTICLE_COUNT - 1]
    np.testing.assert_allclose(s[peaks], PARTICLE_COUNT, rtol=3e-4)
    assert np.delete(s, peaks).max() < 1e-8 * PARTICLE_COUNT


def test_structure_factor_is_nan_for_a_traced_box_beyond_the_limit():
    with assume_cpu_program(True):
        assert np.isnan(jax.jit(observables.structure_factor(1e12))(make_gas([3.0]))).all()
