"""The density of gaps at contact, estimated by summing a polynomial weight of each gap.

A gap is the distance between two surfaces. The weight vanishes for gaps beyond its *width*, and
its sum equals the value at zero of a polynomial fit to the density of gaps.
"""

import functools
import itertools
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from packlab_jax.core.geometry import Spheres, compute_contact_distance
from packlab_jax.states.state import State
from packlab_jax.theory import scaled_particle_z
from packlab_jax.theory.equations_of_state import CLOSE_PACKING
from packlab_jax.xla.arithmetic import find_min_max

# Widths, in smallest diameters.
MAX_WIDTH = 0.5
MAX_DEFAULT_WIDTH = 0.25
_MIN_BOX_LIMITED_WIDTH = 1e-3

_FIT_DEGREE = 4
_DEFAULT_WIDTH_TIMES_Z = 1.6
_DEFAULT_RELATIVE_BIAS = 1.5e-4  # at that width, in a fluid or a crystal


def _solve_weight_coefficients() -> list[float]:
    """The coefficients of v, v², ... in the weight K, where v = 1 - u and u = gap / width.

    They satisfy ∫₀¹ K uᵏ du = δₖ₀ for k up to `_FIT_DEGREE`.
    """
    powers = np.arange(_FIT_DEGREE + 1)
    return np.linalg.solve(1 / (powers[:, None] + powers + 2), np.ones(len(powers))).tolist()


_WEIGHT_COEFFICIENTS = _solve_weight_coefficients()


def read_width(width: float | None) -> float | None:
    if width is not None and not (isinstance(width, numbers.Real) and 0 < width <= MAX_WIDTH):
        raise ValueError(
            f"width is {width!r}; it must be a number of diameters in (0, {MAX_WIDTH}]."
        )
    return width


def compute_contact_weights(
    gap: Float32[Array, "..."], width: Float32[Array, ""]
) -> list[Float32[Array, "..."]]:
    """Two weights whose sums over gaps estimate their density at zero: for `width` and its half.

    Each is exact if that density is a quartic over its width, so its bias falls as width⁵.
    """
    weights = []
    for inverse_width in (1 / width, 2 / width):
        v = jnp.maximum(1 - gap * inverse_width, 0)
        weight = jnp.zeros_like(v)
        for coefficient in reversed(_WEIGHT_COEFFICIENTS):
            weight = (weight + coefficient) * v
        weights.append(weight * inverse_width)
    return weights


def compute_weight_derivative(
    gap: Float32[Array, "..."], width: Float32[Array, ""]
) -> Float32[Array, "..."]:
    """d/d`gap` of the first of `compute_contact_weights`, whose `jvp` Pallas cannot lower."""
    inverse_width = 1 / width
    v = 1 - gap * inverse_width
    derivative = jnp.zeros_like(v)
    for power, coefficient in reversed(list(enumerate(_WEIGHT_COEFFICIENTS, 1))):
        derivative = derivative * v + power * coefficient
    return jnp.where(v > 0, -derivative * inverse_width * inverse_width, 0)


def resolve_width(state: State, width: float | None) -> Float32[Array, ""]:
    """The width in smallest diameters. The default scales with the gaps, which shrink like 1/Z."""
    if width is not None:
        return jnp.float32(width)
    dim = state.boundary.dim
    fraction = state.packing_fraction.astype(jnp.float32)
    min_radius, max_radius = find_min_max(state.radii.astype(jnp.float32))
    limits = [_DEFAULT_WIDTH_TIMES_Z / scaled_particle_z(fraction, dim)]
    if dim > 1:
        # A crystal's Z diverges at close packing, as its free volume vanishes.
        crystal_limit = _DEFAULT_WIDTH_TIMES_Z / dim * (CLOSE_PACKING[dim] / fraction - 1)
        is_monodisperse = max_radius < 1.001 * min_radius
        limits.append(jnp.where(is_monodisperse, jnp.maximum(crystal_limit, 1e-6), np.inf))
        box_limit = _compute_smooth_range(state, min_radius, max_radius)
        limits.append(jnp.maximum(box_limit, _MIN_BOX_LIMITED_WIDTH))
    return functools.reduce(jnp.fmin, map(jnp.abs, limits), jnp.float32(MAX_DEFAULT_WIDTH))


_jitted_resolve_width = jax.jit(resolve_width, static_argnums=1)


def _compute_smooth_range(state: State, min_radius: Array, max_radius: Array) -> Float32[Array, ""]:
    """The distance from contact to the nearest kink that the box puts in the density of gaps.

    A pair meets its image halfway to a face, edge or corner, and two layers fit between walls.
    Lengths here are in smallest diameters.
    """
    sides = state.lengths.astype(jnp.float32) / (2 * min_radius)
    periodic_axes = state.boundary.periodic_axes
    kinks = [sides[axis] - 1 for axis in state.boundary.bounded_axes]
    for axis_count in range(1, len(periodic_axes) + 1):
        for axes in itertools.combinations(periodic_axes, axis_count):
            kinks.append(jnp.sqrt(sum(sides[axis] ** 2 for axis in axes)) / 2)
    # Those of a smallest particle with another, and with the largest.
    contact_distances = jnp.stack(
        [jnp.ones_like(min_radius), compute_contact_distance(1, max_radius / min_radius) / 2]
    )
    return jnp.abs(jnp.stack(kinks)[:, None] - contact_distances[None]).min()


def compute_wall_width(
    width: Float32[Array, ""], spheres: Spheres, side: Float32[Array, ""]
) -> Float32[Array, ""]:
    """The width for gaps at a wall, in grid units. In a narrow slit the far wall limits it."""
    return jnp.minimum(width * 2 * spheres.radii.min(), (side - 2 * spheres.radii.max()) / 2)


def estimate_relative_biases(state: State, width: float | None, z: float) -> tuple[float, float]:
    """Bounds on the bias of both `compute_contact_weights`, for one chain whose Z is about `z`."""
    ratio = z * float(_jitted_resolve_width(state, width)) / _DEFAULT_WIDTH_TIMES_Z
    # At the default width the ratio exceeds 1 only in a crystal or a glass, whose density of gaps
    # decays faster than a fluid's.
    powers = (4, 8) if width is None else (4,)

    def compute_bound(width_ratio: float) -> float:
        return _DEFAULT_RELATIVE_BIAS * max(width_ratio**power for power in powers)

    return compute_bound(ratio), compute_bound(ratio / 2)
