"""The volume kernel: one trial change of the box at constant pressure.

All arithmetic that decides the move is float32, with `prevent_fma` after each product and
`compute_reciprocal` in place of division, so that every platform rounds it alike.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, PRNGKeyArray, UInt32

from packlab_jax.core.arguments import read_positive_number
from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import Metric, Spheres, compute_ball_volume, is_inside_walls
from packlab_jax.kernels.base import Info, Move
from packlab_jax.neighbors.pair_sums import count_overlaps
from packlab_jax.states.state import State
from packlab_jax.states.validation import LENGTH_RANGE, MAX_SIDE_IN_DIAMETERS
from packlab_jax.xla.arithmetic import compute_reciprocal, find_min_max, prevent_fma
from packlab_jax.xla.derivatives import forbid_derivative
from packlab_jax.xla.platforms import dispatch_by_platform
from packlab_jax.xla.random import draw_random_words
from packlab_jax.xla.reproducible_math import transform_to_exponential
from packlab_jax.xla.tracing import is_traced

_STEP_FACTOR = 2.5  # the maximum step, over the change of volume that closes the narrowest gap
_MAX_STRAIN = 0.25  # of (L' - L)/(L' + L); `_compute_log_ratio` is accurate up to this


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class VolumeMove(Move):
    """The kernel that `volume_move` returns."""

    # (βP)^(1/d) for d = 1, 2 and 3, since βP itself may be out of the range of float32.
    roots: Float[ArrayLike, "*stack 3"]

    def run_sweep(self, key: PRNGKeyArray, state: State) -> tuple[State, Info]:
        forbid_derivative(
            (self.roots, state.lengths, state.radii),
            "The box that volume_move samples has no derivative. To differentiate with respect to"
            " the radii, sample jax.lax.stop_gradient(states), restore the radii, and use"
            " expectation.",
        )
        lengths, valid, info = _run_sweep(key, state, self)
        return state.replace_unchecked(lengths=lengths, valid=valid), info

    def get_pressure(self) -> float:
        return float(np.asarray(self.roots)[0])

    def check_states(self, states: State) -> None:
        if is_traced((self, states)):
            return
        dim, n = states.grid.shape[-2:]
        is_scaled = get_scaled_axes(states.boundary)
        lengths = np.asarray(states.lengths, float)
        min_radii = np.asarray(states.radii, float).min(-1)
        pressure = float(np.asarray(self.roots, float)[dim - 1]) ** dim
        ideal_gas_volume = (n + 20) / pressure  # above the mean, (N + 1)/βP, to cover fluctuations
        volume_ratio = ideal_gas_volume / states.boundary.compute_volume(lengths)
        growth = volume_ratio ** (1 / is_scaled.sum())
        if np.any(growth * lengths[..., is_scaled].max(-1) > _compute_max_length(min_radii) / 2):
            raise ValueError(
                f"pressure is {pressure:.3g}, so low that the box would outgrow"
                f" {MAX_SIDE_IN_DIAMETERS:,} diameters; check its unit."
                " It is βP, an inverse volume."
            )


def volume_move(pressure: Float[ArrayLike, ""]) -> VolumeMove:
    """Make a kernel whose sweep is one trial change of the volume V, at constant pressure.

    The periodic sides, or all if there is none, scale by one factor, and the centers with them.
    A slit therefore keeps its width, and `pressure` acts along it. The weight of a volume is
    Vᴺ exp(-βPV) dV, so an ideal gas has βP⟨V⟩ = N + 1.

    The step needs no tuning. It follows from the pressure or, in a state that is far less dense
    than that pressure requires, from the state. `compose` this with a kernel that moves particles.

    Args:
        pressure: βP [length⁻ᵈ], as a plain number. An invalid pressure that is traced cannot raise,
            and instead makes the state invalid.

    Returns:
        A kernel `(key, state) -> (state, info)`. Its info counts the `accepted` and `attempted`
        changes of volume.

    Raises:
        TypeError: If `pressure` has units.
        ValueError: If `pressure` is not one positive, finite number.

    Example:
        >>> state = pj.make_state([[1.0], [3.0]], 0.5, [6.0])
        >>> state, info = pj.volume_move(1.0)(jax.random.key(0), state)
        >>> int(info.attempted)
        1
    """
    value = read_positive_number("pressure", pressure)
    xp = value.__array_namespace__()
    return VolumeMove(xp.stack([value ** (1 / dim) for dim in (1, 2, 3)]).astype(np.float32))


def get_scaled_axes(boundary: Boundary) -> Bool[np.ndarray, " d"]:
    """Whether a volume move scales each axis: the periodic ones, or all if there is none."""
    return np.array(boundary.periodic) | (not any(boundary.periodic))


class _StepRule(NamedTuple):
    """What sets the maximum strain of one move, apart from the box that it starts from."""

    target_log_step: Float32[Array, ""]  # the bound on a change of ln V in equilibrium
    mean_diameter: Float32[Array, ""]
    random_word: UInt32[Array, ""]  # only its lowest three bits are used
    particle_count: int
    scaled_axis_count: int

    def compute_max_strain(self, lengths: Float32[Array, " d"]) -> Float32[Array, ""]:
        """The bound on |L' - L|/(L' + L) for a move from a box of these `lengths`."""
        # Near jamming, the step from the state is too long, so it is divided by a random 4ᵏ.
        factor = ((jnp.uint32(127) - 2 * (self.random_word & 7)) << 23).view(jnp.float32)
        excess = _estimate_state_excess(self.mean_diameter, lengths, self.particle_count)
        state_log_step = _compute_log_step(excess, self.particle_count) * factor
        log_step = jnp.maximum(self.target_log_step, state_log_step)
        return jnp.minimum(log_step * np.float32(0.5 / self.scaled_axis_count), _MAX_STRAIN)


@jax.jit
@dispatch_by_platform
def _run_sweep(
    key: PRNGKeyArray, state: State, kernel: VolumeMove, is_cpu_program: bool
) -> tuple[Array, Array, Info]:
    """One trial move. Returns the new `lengths` and `valid` of `state`, and the info."""
    dim, n = state.grid.shape
    is_scaled = get_scaled_axes(state.boundary)
    old, pressure_root = lax.optimization_barrier(
        (state.lengths.astype(jnp.float32), jnp.asarray(kernel.roots)[dim - 1])
    )
    min_radius, max_radius = find_min_max(state.radii.astype(jnp.float32))
    [strain_word], [acceptance_word] = draw_random_words(key, 1)
    target_excess = _estimate_target_excess(pressure_root * (min_radius + max_radius), dim)
    target_log_step = _compute_log_step(target_excess, n)
    mean_diameter = _compute_mean_diameter(state.radii.astype(jnp.float32), max_radius)
    step_rule = _StepRule(target_log_step, mean_diameter, strain_word, n, int(is_scaled.sum()))

    bound = step_rule.compute_max_strain(old)
    # A uniform strain (s - 1)/(s + 1) makes the scale factors s and 1/s equally likely.
    uniform = ((strain_word.view(jnp.int32) >> 8) | 1).astype(jnp.float32) * 2.0**-23
    strain = prevent_fma(uniform * bound)
    scaled = old + prevent_fma(old * (2 * strain * compute_reciprocal(1 - strain)))
    new = jnp.where(is_scaled, scaled, old)

    # The Metropolis-Hastings test, on everything but overlaps
    work = _compute_work(old, new, pressure_root)
    log_ratios = _compute_log_ratio(new, old)
    reverse_bound = step_rule.compute_max_strain(new)
    cost = work - prevent_fma((n + 1) * sum(log_ratios[1:], log_ratios[0]))
    cost += _compute_log_ratio(reverse_bound, bound)  # the ratio of the proposal densities
    is_allowed = cost < transform_to_exponential(acceptance_word)
    is_allowed &= (abs(strain) <= reverse_bound) & (new != old).any()
    # Beyond a ratio of 2, `_compute_log_ratio` is not accurate.
    is_allowed &= (bound <= 2 * reverse_bound) & (reverse_bound <= 2 * bound)
    is_allowed &= (new.min() >= 2 * max_radius) & (new.max() <= _compute_max_length(min_radius))

    # An expansion makes no overlap, unless it is so small that rounding a float64 side undoes it.
    needs_search = is_allowed & (strain < 2.0**-22)
    is_free = functools.partial(_is_free_of_overlaps, state, new, is_cpu_program)
    if is_cpu_program:
        is_accepted = lax.cond(needs_search, is_free, lambda: is_allowed)
    else:  # JAX cannot batch this `cond` under `shard_map`
        is_accepted = jnp.where(needs_search, is_free(), is_allowed)
    lengths = jnp.where(is_accepted & is_scaled, new.astype(state.lengths.dtype), state.lengths)
    info = Info(is_accepted.astype(jnp.int32), jnp.ones_like(is_accepted, jnp.int32))
    return lengths, state.valid & (pressure_root > 0) & jnp.isfinite(pressure_root), info


def _is_free_of_overlaps(
    state: State, lengths: Float32[Array, " d"], is_cpu_program: bool
) -> Bool[Array, ""]:
    """Whether no particle overlaps another or a wall once `state` is scaled to `lengths`."""
    boundary = state.boundary
    metric = Metric.from_lengths(lengths, boundary)
    spheres = Spheres(state.grid, metric.pad_radii(state.radii))
    overlap_counts = count_overlaps(spheres, metric, boundary, is_cpu_program)
    return ~(overlap_counts > 0).any() & is_inside_walls(spheres, metric, boundary).all()


def _compute_work(
    old: Float32[Array, " d"], new: Float32[Array, " d"], pressure_root: Float32[Array, ""]
) -> Float32[Array, ""]:
    """βP (V' - V), from the `old` and `new` lengths as they were rounded."""
    volume_gain = jnp.float32(0)  # V'/V - 1
    for length_gain in (new - old) * compute_reciprocal(old):
        volume_gain = volume_gain + prevent_fma(length_gain * (1 + volume_gain))
    return prevent_fma(volume_gain * math.prod(list(prevent_fma(pressure_root * old))))


def _compute_max_length(min_radius: Array) -> Array:
    """The longest side that a valid state may have."""
    return (2 * MAX_SIDE_IN_DIAMETERS * min_radius).clip(max=LENGTH_RANGE[1])


def _compute_log_step(excess: Float32[Array, ""], n: int) -> Float32[Array, ""]:
    """The bound on a change of ln V, where Z - 1 is `excess`.

    N(Z - 1) contacts resist a compression, and an ideal gas's ln V varies by 1/√N.
    """
    stiffness = prevent_fma(n * excess) + np.float32(n**0.5)
    return prevent_fma(_STEP_FACTOR * compute_reciprocal(stiffness))


def _estimate_target_excess(diameter: Float32[Array, ""], dim: int) -> Float32[Array, ""]:
    """Roughly Z - 1 in equilibrium, from a typical diameter in units of (βP)^(-1/d)."""
    diameter_power = math.prod([diameter] * (dim - 1), start=diameter)
    second_virial = prevent_fma(diameter_power * (compute_ball_volume(dim) / 2))
    correction = prevent_fma(second_virial * (dim - 1) * compute_reciprocal(second_virial + 4))
    return prevent_fma(second_virial * compute_reciprocal(1 + correction))


def _estimate_state_excess(
    diameter: Float32[Array, ""], lengths: Float32[Array, " d"], n: int
) -> Float32[Array, ""]:
    """Two to four times a fluid's Z, so that near equilibrium the pressure sets the step."""
    dim = len(lengths)
    ratios = list(prevent_fma(diameter * compute_reciprocal(lengths)))
    prefactor = jnp.float32(n * compute_ball_volume(dim) / 2**dim)
    packing_fraction = prevent_fma(math.prod(ratios, start=prefactor))
    inverse_porosity = compute_reciprocal(jnp.maximum(1 - packing_fraction, 2.0**-10))
    return prevent_fma(math.prod([inverse_porosity] * (dim - 1), start=4 * inverse_porosity))


def _compute_mean_diameter(radii: Float32[Array, " n"], max_radius: Array) -> Float32[Array, ""]:
    """Summed in integers, whose total does not depend on the platform's order of summation."""
    n = len(radii)
    resolution = 2**31 // (n + 1)
    scale = prevent_fma(resolution * compute_reciprocal(max_radius))
    total = (radii * scale).astype(jnp.int32).sum(dtype=jnp.int32)
    return prevent_fma(max_radius * prevent_fma(total.astype(jnp.float32) * (2 / resolution / n)))


def _compute_log_ratio(
    a: Float32[Array, "*shape"], b: Float32[Array, "*shape"]
) -> Float32[Array, "*shape"]:
    """ln(a/b) as the series of 2 artanh((a - b)/(a + b)), which every platform rounds alike."""
    x = prevent_fma((a - b) * compute_reciprocal(a + b))
    series = jnp.zeros_like(x)
    for power in range(11, 0, -2):
        series = np.float32(2 / power) + prevent_fma(series * prevent_fma(x * x))
    return prevent_fma(x * series)
