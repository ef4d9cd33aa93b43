"""A mean over samples whose derivative is that of the equilibrium average."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact, PyTree

from packlab_jax.observables.base import Observable
from packlab_jax.observables.contact import read_width
from packlab_jax.observables.contact_gradients import attach_gradients, compute_contact_gradients
from packlab_jax.states.state import ContactSettings, State
from packlab_jax.xla.derivatives import forbid_derivative, forbid_second_derivative
from packlab_jax.xla.tracing import wrap_as_pytree

_MAX_BATCH_PARTICLES = 2**13  # over all states that are measured at once


def expectation(
    observable: Callable[[State], PyTree], states: State, width: float | None = None
) -> PyTree:
    """The mean of `observable` over equilibrium `states`, with the equilibrium derivative.

    Its derivative with respect to any θ that sets the radii, the box or the observable A is

        d⟨A⟩/dθ = ⟨∂A/∂θ⟩ + ⟨AB⟩ - ⟨A⟩⟨B⟩,    B = Σ δ(h) ∂h/∂θ,

    where the sum is over the gaps h of all pairs and walls, with x/L held fixed. δ is the weight
    that `compressibility_factor(width)` uses. So A must be continuous in θ, and smooth over gaps
    up to `width`.

    Args:
        observable: A function of one `State` that returns a pytree of arrays.
        states: Equilibrium states, of shape (chains,) or (chains, draws).
        width: The largest gap that contributes to δ, in smallest diameters. The default is that of
            `compressibility_factor`. It changes the derivative, and not the mean.

    Returns:
        The pytree that `observable` returns, averaged over all states.

    Raises:
        TypeError: If `observable` is not callable or `states` is not a `State`. Also on
            differentiating twice, or with a single state or a discontinuous observable.
        ValueError: If `states` is empty, or `width` is out of range.

    Example:
        >>> states = pj.pack(32, 0.3, chains=4).to_state()
        >>> mean = pj.expectation(lambda state: state.packing_fraction, states)
        >>> round(float(mean), 3)
        0.3
    """
    if not callable(observable) or not isinstance(states, State):
        raise TypeError(
            f"expectation was given observable={observable!r:.40} and states={states!r:.40}; pass"
            " a function of a State, and a stack of states."
        )
    if not states.valid.size:
        raise ValueError(f"states has shape {states.valid.shape}: there is nothing to average.")
    if states.valid.size == 1:
        forbid_derivative(
            (states.radii, states.lengths),
            "The derivative of an average needs many states, but expectation was given one.",
        )
    if isinstance(observable, Observable):
        observable = observable.resolve_settings(states)
    # With `contacts` set, a measurement allows derivatives with respect to the radii and the box.
    differentiable_states = dataclasses.replace(states, contacts=ContactSettings(read_width(width)))
    mean = _compute_mean(wrap_as_pytree(observable), differentiable_states)
    mean, _, _ = forbid_second_derivative((mean, states.radii, states.lengths))
    return mean


@jax.jit
def _compute_mean(observable: Callable[[State], PyTree], states: State) -> PyTree:
    stack_shape = states.valid.shape
    state_count = states.valid.size
    chain_count = next((size for size in stack_shape if size > 1), 1)

    def flatten_stack(leaf: Array) -> Array:
        return leaf.reshape(state_count, *leaf.shape[len(stack_shape) :])

    @jax.checkpoint  # otherwise a gradient would keep the intermediate values of every state
    def measure_state(state: State) -> tuple[PyTree, Array]:
        values = jax.tree.map(lambda value: _convert_to_float(value, state), observable(state))
        return state.mask_invalid(values), attach_gradients(compute_contact_gradients, state)

    max_batch_size = max(_MAX_BATCH_PARTICLES // states.radii.shape[-1], 1)
    batch_size = max(size for size in range(1, max_batch_size + 1) if state_count % size == 0)
    flat_states = jax.tree.map(flatten_stack, states)
    values, log_weights = lax.map(measure_state, flat_states, batch_size=batch_size)
    return jax.tree.map(lambda leaf: _average_values(leaf, log_weights, chain_count), values)


def _average_values(
    values: Inexact[Array, "states *shape"], log_weights: Float[Array, " states"], chain_count: int
) -> Inexact[Array, "*shape"]:
    """The mean of `values`, plus a zero whose derivative is their covariance with B.

    Each of `log_weights` is zero, and has the derivative B of its state.
    """
    state_count, *shape = values.shape
    values = values.reshape(chain_count, state_count // chain_count, math.prod(shape))
    # Deviations are from the mean of the other chains, which leaves the covariance unbiased.
    deviations = lax.stop_gradient(values)
    deviations -= deviations.mean((0, 1), keepdims=True)
    deviations += deviations.mean(1, keepdims=True) / max(chain_count - 1, 1)
    # A NaN value, such as an empty shell of S(k), must not reach the gradients of the others.
    deviations = jnp.where(jnp.isnan(deviations), 0, deviations)
    weights = log_weights.reshape(chain_count, -1, 1).astype(values.dtype)
    return (values + deviations * weights).mean(1).mean(0).reshape(shape)


def _convert_to_float(value: Any, state: State) -> Array:
    """A flag or a count can be averaged, but not differentiated."""
    if jnp.issubdtype(jnp.result_type(value), jnp.inexact):
        return jnp.asarray(value)
    forbid_derivative(
        (state.radii, state.lengths),
        "The observable is a flag or a count, but only a continuous one has a derivative;"
        " smooth it, for example with jax.nn.sigmoid.",
    )
    return jnp.asarray(value, state.radii.dtype)
