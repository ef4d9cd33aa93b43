"""The kernel of Newtonian event chains, and the pressures that its collisions give."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int32, PRNGKeyArray, UInt32

from packlab_jax.core.arguments import read_positive_number
from packlab_jax.kernels.base import LocalMove, Move, are_steps_valid, check_step_sizes, round_steps
from packlab_jax.kernels.events.cell_geometry import EventCellGeometry, EventSweepInputs
from packlab_jax.kernels.events.event_loop import EventTotals, run_event_chains
from packlab_jax.states.state import State
from packlab_jax.xla.arithmetic import ceil_divide, multiply_high
from packlab_jax.xla.derivatives import forbid_derivative
from packlab_jax.xla.platforms import dispatch_by_platform
from packlab_jax.xla.random import draw_random_words
from packlab_jax.xla.reproducible_math import transform_to_normal
from packlab_jax.xla.tracing import is_traced

_PARTICLES_PER_CHAIN = 24
# On average. New velocities in every sweep would double the work for a given standard error.
_SWEEPS_PER_VELOCITY_DRAW = 128


class EventInfo(NamedTuple):
    """The info of event chains. Each field is a sum over sweeps.

    The two pressures are means over those sweeps, and need no extrapolation to contact.

    Attributes:
        collisions: The number of collisions with particles and with walls.
        chains: The number of event chains.
        cut_short: The number of event chains that jammed. Any such chain biases the pressures.
        sums: The sums of 1, of Z - 1, and of βP on the walls of each axis.
    """

    collisions: Int32[Array, "*stack"]
    chains: Int32[Array, "*stack"]
    cut_short: Int32[Array, "*stack"]
    sums: Float[Array, "*stack d_plus_2"]

    @property
    def compressibility_factor(self) -> Float[Array, "*stack"]:
        """Z, in a periodic box."""
        return compute_collision_pressures(self.sums)[0]

    @property
    def wall_pressure(self) -> Float[Array, "*stack d"]:
        """βP on the walls of each axis [length⁻ᵈ]; 0 where there are none."""
        return compute_collision_pressures(self.sums)[1]


def compute_collision_pressures(sums: Float[Array, "*stack d_plus_2"]) -> tuple[Array, Array]:
    """Z and the wall pressures, from `EventInfo.sums` over any number of sweeps."""
    sums = forbid_derivative(
        sums,
        "A pressure from collisions has no derivative; pass compressibility_factor() and the"
        " states to expectation.",
    )
    return 1 + sums[..., 1] / sums[..., 0], sums[..., 2:] / sums[..., :1]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class EventChain(Move, LocalMove):
    """The kernel that `event_chain` returns."""

    steps: Float[ArrayLike, "*stack"]

    supports_species_steps = False
    rate_keys = "collisions", "particles"

    @staticmethod
    def from_steps(steps: Float[np.ndarray, "*species"], engine: str) -> "EventChain":
        return event_chain(steps)

    @staticmethod
    def tune_steps(
        steps: Float[np.ndarray, "*species"], event_count: Any, trial_count: Any, max_step: float
    ) -> Any:
        """The step that would give one collision per particle and sweep."""
        factor = min((trial_count + 1) / (event_count + 1), 4)
        return round_steps(np.minimum(steps * factor, max_step))

    def extract_counts(self, info: EventInfo, particle_count: Any) -> dict[str, Array]:
        return {
            "collisions": info.collisions,
            "particles": jnp.asarray(particle_count, jnp.int32),
            "chains": info.chains,
            "cut_short": info.cut_short,
        }

    def run_sweep(self, key: PRNGKeyArray, state: State) -> tuple[State, EventInfo]:
        changes, info = _run_sweep(key, state, self)
        # Makes the sums depend on the radii and the box, so that differentiating them raises.
        dependent_zero = 0 * (state.radii[0] + state.lengths[0])
        state = state.replace_unchecked(**changes)
        return state, info._replace(sums=state.mask_invalid(info.sums + dependent_zero))

    def check_states(self, states: State) -> None:
        if not is_traced((self, states)):
            check_step_sizes(np.asarray(self.steps), states)

    def compute_max_interval(self, n: int) -> int:
        return min(super().compute_max_interval(4 * n), 2**20)


def event_chain(step_size: Float[ArrayLike, ""]) -> EventChain:
    """Make a kernel whose sweep is Newtonian event chains that last N × `step_size` in total.

    Each particle has a velocity, of unit variance on each axis, so a time is also a length. One
    particle flies until it hits another. The two collide elastically, and the one that was hit
    flies on. Walls reflect. Nothing is rejected, and the uniform density on allowed configurations
    is invariant. The velocities stay in the state, and are drawn anew at random times.

    Flights are serial, so run this kernel on a CPU.

    Args:
        step_size: The flight time for each particle [length], as a plain number. A sweep has about
            N collisions if it is 0.42 diameters / (Z - 1) for spheres, or 0.63 / (Z - 1) for disks.

    Returns:
        A kernel `(key, state) -> (state, info)`. Its info is an `EventInfo`, which gives the
        pressure from the collisions.

    Raises:
        TypeError: If `step_size` has units.
        ValueError: If `step_size` is not one positive, finite number.

    Example:
        >>> state = pj.make_state([[1.0], [3.0]], 0.5, [6.0])
        >>> state, info = pj.event_chain(0.1)(jax.random.key(0), state)
        >>> int(info.chains), int(info.cut_short)
        (1, 0)
    """
    return EventChain(read_positive_number("step_size", step_size).astype(np.float32))


@jax.jit
def _run_sweep(
    key: PRNGKeyArray, state: State, kernel: EventChain
) -> tuple[dict[str, Array], EventInfo]:
    return dispatch_by_platform(_move_particles)(key, state, jnp.asarray(kernel.steps))


def _move_particles(
    key: PRNGKeyArray, state: State, step_size: Float32[Array, ""], is_cpu_program: bool
) -> tuple[dict[str, Array], EventInfo]:
    """One sweep. Returns the fields of `state` that change, and the info."""
    dim, n = state.grid.shape
    chain_count = ceil_divide(n, _PARTICLES_PER_CHAIN)
    words, _ = draw_random_words(key, chain_count + dim + 1)
    particle_words = words[:chain_count]
    cell_shift = words[chain_count:-1]
    redraw_word = words[-1]
    is_redraw_due = redraw_word < 2**32 // _SWEEPS_PER_VELOCITY_DRAW
    should_redraw = is_redraw_due | (state.velocities[0, 0] == 0)  # a new state has none
    velocities = lax.cond(
        should_redraw, lambda: _draw_velocities(key, dim, n), lambda: state.velocities
    )

    geometry = EventCellGeometry.from_state(state, step_size)
    start = state.grid + cell_shift[:, None]
    bounds = geometry.compute_bounds(start, cell_shift)
    inputs = EventSweepInputs(
        geometry=geometry,
        cells=geometry.hierarchy.sort_particles(start, geometry.levels.particle_levels),
        constants=geometry.list_constants(bounds),
        first_particles=multiply_high(particle_words, jnp.uint32(n)),
        duration=geometry.metric.to_grid_units(step_size) * np.float32(n / chain_count),
    )
    is_valid = state.valid & are_steps_valid(step_size, state)
    result = run_event_chains(inputs, start, velocities, is_valid, is_cpu_program)

    # A particle stays within its bounds, so the distance from the lower one does not wrap.
    has_moved_up = result.grid - bounds.low > start - bounds.low
    grid = result.grid - cell_shift[:, None]
    changes = {
        "grid": grid,
        "windings": state.windings + _count_crossings(state.grid, grid, has_moved_up),
        "velocities": result.velocities,
        "valid": is_valid,
    }
    return changes, _make_info(state, inputs, result.totals)


def _draw_velocities(key: PRNGKeyArray, dim: int, n: int) -> Float32[Array, "d n"]:
    """Standard normal components. Rods only exchange velocities, so all can have speed 1."""
    _, words = draw_random_words(key, dim * n)
    velocities = transform_to_normal(words).reshape(dim, n)
    return velocities if dim > 1 else jnp.sign(velocities)


def _count_crossings(
    old_grid: UInt32[Array, "d n"], new_grid: UInt32[Array, "d n"], has_moved_up: Bool[Array, "d n"]
) -> Int32[Array, "d n"]:
    """The signed number of periods crossed by moves that are shorter than one period."""
    upward = (has_moved_up & (new_grid < old_grid)).astype(jnp.int32)
    downward = (~has_moved_up & (new_grid > old_grid)).astype(jnp.int32)
    return upward - downward


def _make_info(state: State, inputs: EventSweepInputs, totals: EventTotals) -> EventInfo:
    """Convert the impulses of one sweep to pressures, by dividing by its total duration."""
    dim, n = state.grid.shape
    chain_count = len(inputs.first_particles)
    dtype = state.lengths.dtype
    box_lengths = inputs.geometry.metric.compute_box_lengths(state.boundary)
    virial, *wall_rates = (impulse / (chain_count * inputs.duration) for impulse in totals.impulses)
    rates_by_axis = dict(zip(state.boundary.bounded_axes, wall_rates, strict=True))
    rates = jnp.stack([rates_by_axis[k] if k in rates_by_axis else 0 * virial for k in range(dim)])
    wall_pressures = (rates * box_lengths * (n * dim)).astype(dtype) * (1 / state.lengths).prod()
    sums = jnp.hstack([jnp.ones(1, dtype), virial.astype(dtype), wall_pressures])
    chains = jnp.full_like(totals.collisions, chain_count)
    return EventInfo(totals.collisions, chains, totals.cut_short, sums)
