"""The roots, inverses and random variates of event chains, which all platforms must round alike."""

import jax
import numpy as np
import pytest
from scipy import special

from packlab_jax.xla.reproducible_math import (
    round_inverse,
    round_square_root,
    transform_to_exponential,
    transform_to_normal,
)

ODD_WORDS = np.arange(0, 2**32, 2**9 * 7, dtype=np.uint32) | np.uint32(1)
UNIFORM_VALUES = ((ODD_WORDS >> 9) + 0.5) / 2**23


@pytest.mark.parametrize(
    ("compute_exact", "round_estimate"),
    [(np.sqrt, round_square_root), (np.reciprocal, round_inverse)],
)
def test_rounding_corrects_an_approximate_result(compute_exact, round_estimate):
    rng = np.random.default_rng(0)
    power_bits = (2.0 ** np.arange(-9, 9)).astype(np.float32).view(np.int32)
    near_power_bits = power_bits[:, None] + np.arange(-9, 9)
    random_bits = np.exp(rng.uniform(-40, 40, 200_000)).astype(np.float32).view(np.int32)
    x = np.append(random_bits, near_power_bits).astype(np.int32).view(np.float32)
    expected = compute_exact(x)
    estimate = (expected.view(np.int32) + rng.integers(-4, 5, len(x), np.int32)).view(np.float32)
    np.testing.assert_array_equal(jax.jit(round_estimate)(x, estimate), expected)


def test_transform_to_exponential_matches_quantile_function():
    actual = transform_to_exponential(ODD_WORDS)
    np.testing.assert_allclose(actual, -np.log(UNIFORM_VALUES), atol=1e-5)


def test_transform_to_normal_matches_quantile_function_and_is_symmetric():
    actual = transform_to_normal(ODD_WORDS)
    np.testing.assert_allclose(actual, -special.ndtri(UNIFORM_VALUES / 2), atol=1e-5)
    np.testing.assert_array_equal(transform_to_normal(ODD_WORDS - 1), -actual)
