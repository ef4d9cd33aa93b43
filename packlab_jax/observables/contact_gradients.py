"""Gradients of sums over contacts by the radii and the box, at fixed fractional positions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float, Float32

from packlab_jax.core.geometry import Metric, Spheres, compute_wall_gaps
from packlab_jax.neighbors.pair_sums import sum_over_neighbors
from packlab_jax.observables.contact import (
    compute_contact_weights,
    compute_wall_width,
    compute_weight_derivative,
    resolve_width,
)
from packlab_jax.states.state import State
from packlab_jax.xla.arithmetic import find_min_max
from packlab_jax.xla.platforms import dispatch_by_platform


class Gradients(NamedTuple):
    """Derivatives by each radius, in the caller's unit, and by the logarithm of each side."""

    by_radius: Float32[Array, " n"]
    by_log_side: Float32[Array, " d"]


class _PairDerivatives(NamedTuple):
    """Partial derivatives of a pair's term by its gap r² - σ² and by its contact distance σ."""

    by_gap: Array
    by_contact: Any


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attach_gradients(
    compute_gradients: Callable[[State], Gradients], state: State
) -> Float[Array, ""]:
    """A zero whose derivatives are `compute_gradients(state)`, evaluated only if differentiated."""
    # Under `vmap` it must have a batch axis whenever its tangent has one.
    return 0 * (state.radii[0] + state.lengths[0] + state.grid[0, 0].astype(state.radii.dtype))


@attach_gradients.defjvp
def _compute_attached_jvp(
    compute_gradients: Callable[[State], Gradients], primals: Any, tangents: Any
) -> Any:
    state = lax.stop_gradient(primals[0])
    [tangent] = tangents
    gradients = jax.tree.map(lambda leaf: leaf.astype(state.radii.dtype), compute_gradients(state))
    gradients = state.mask_invalid(gradients)
    radius_term = (gradients.by_radius * tangent.radii).sum()
    side_term = (gradients.by_log_side / state.lengths * tangent.lengths).sum()
    output_tangent = radius_term + side_term
    return attach_gradients(compute_gradients, state), output_tangent


def compute_contact_gradients(state: State) -> Gradients:
    """B = Σ δ(h) ∂h/∂θ over the gaps h of pairs and walls, for θ a radius or the log of a side.

    It is the gradient of the logarithm of the configuration's statistical weight.
    """
    assert state.contacts is not None
    width = resolve_width(state, state.contacts.width)
    by_radius, by_log_side = _sum_pair_gradients(state, width[None], _compute_step_derivatives)
    metric = Metric.from_lengths(state.lengths, state.boundary)
    spheres = Spheres(state.grid, metric.pad_radii(state.radii))
    for axis in state.boundary.bounded_axes:
        gaps = compute_wall_gaps(spheres, metric, axis)
        side = metric.compute_box_lengths(state.boundary)[axis]
        weights, _ = compute_contact_weights(gaps, compute_wall_width(width, spheres, side))
        densities = weights.sum(0)
        by_radius -= densities * metric.length_scale
        by_log_side = by_log_side.at[axis].add((densities * spheres.radii).sum())
    return Gradients(by_radius, by_log_side)


def compute_virial_gradients(width: float | None, state: State) -> Gradients:
    """The gradients of Σ σ δ(r - σ) / (dN), as `compressibility_factor(width)` estimates it."""
    assert state.contacts is not None
    widths = jnp.stack([resolve_width(state, state.contacts.width), resolve_width(state, width)])
    sums = _sum_pair_gradients(state, widths, _compute_virial_derivatives)
    return Gradients(sums.by_radius / state.grid.size, sums.by_log_side / state.grid.size)


def _compute_step_derivatives(
    gap: Array, contact: Array, widths: Sequence[Array]
) -> _PairDerivatives:
    """Those of the step function that forbids overlap, with δ of the first width."""
    delta, _ = compute_contact_weights(gap, widths[0])
    return _PairDerivatives(by_gap=delta, by_contact=0)


def _compute_virial_derivatives(
    gap: Array, contact: Array, widths: Sequence[Array]
) -> _PairDerivatives:
    """Those of 2σ² δ(gap). `widths` holds the width of δ in B, and then that in the virial."""
    _, virial_width = widths
    weight, _ = compute_contact_weights(gap, virial_width)
    derivative = compute_weight_derivative(gap, virial_width)
    # The covariance with B needs a pair's own weight at contact. That falls too steeply with the
    # gap for the fit in B to recover it, so the difference is added here.
    weight_at_contact, _ = compute_contact_weights(jnp.float32(0), virial_width)
    deficit = weight_at_contact - weight
    correction = deficit * _compute_step_derivatives(gap, contact, widths).by_gap
    return _PairDerivatives(
        by_gap=2 * contact * contact * (derivative + correction), by_contact=4 * contact * weight
    )


def _sum_pair_gradients(
    state: State,
    widths: Float32[Array, " widths"],
    compute_derivatives: Callable[[Array, Array, Sequence[Array]], _PairDerivatives],
) -> Gradients:
    """The gradients of a sum over pairs, by the chain rule from the derivatives of each term.

    `compute_derivatives` takes lengths in smallest diameters, and must vanish beyond all `widths`.
    """

    def compute_pair_terms(
        scalars: Sequence[Array], separation: Sequence[Array], contact: Array
    ) -> list[Array]:
        inverse_diameter, length_scale, *gap_widths = scalars
        squares = [(component * inverse_diameter) ** 2 for component in separation]
        contact = contact * inverse_diameter
        derivatives = compute_derivatives(sum(squares) - contact * contact, contact, gap_widths)
        by_contact = derivatives.by_contact - 2 * contact * derivatives.by_gap
        by_radius = by_contact * (length_scale * inverse_diameter)
        # ∂r²/∂ln L is twice the square on that axis, and each pair is visited twice.
        return [by_radius, *(derivatives.by_gap * square for square in squares)]

    @dispatch_by_platform
    def sum_pair_terms(state: State, widths: Array, is_cpu_program: bool) -> Array:
        metric = Metric.from_lengths(state.lengths, state.boundary)
        spheres = Spheres(state.grid, metric.pad_radii(state.radii))
        min_diameter = 2 * find_min_max(spheres.radii)[0]
        extents = jnp.sqrt(spheres.radii**2 + widths.max() * min_diameter**2 / 2)
        scalars = [1 / min_diameter, metric.length_scale, *(2 * widths)]
        term = Partial(compute_pair_terms, scalars)
        return sum_over_neighbors(
            spheres, metric, state.boundary, extents, term, is_cpu_program=is_cpu_program
        )

    sums = sum_pair_terms(state, widths)
    return Gradients(by_radius=sums[0], by_log_side=sums[1:].sum(-1))
