"""Rejection sampling of hard spheres: draw all centers at once, and reject on any overlap."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Int32, PRNGKeyArray, Real, UInt32

from packlab_jax.core.arguments import check_count, check_key, check_periodic, to_plain_array
from packlab_jax.core.boundary import Boundary
from packlab_jax.core.geometry import (
    Metric,
    Spheres,
    compute_contact_distance,
    is_inside_walls,
    is_overlapping,
)
from packlab_jax.initializers.uniform_positions import draw_uniform_positions
from packlab_jax.states.state import State
from packlab_jax.states.validation import make_host_states, read_arrays

MAX_PARTICLES = 64
MAX_SAMPLED_CENTERS = 2**27  # samples × particles

# A trial is one random configuration. A round tests many trials at once, and a chunk is the
# rounds of one compiled call, after which the host decides whether to continue.
_PAIRS_PER_ROUND = 2**16
_MIN_TRIALS_PER_ROUND = 64
_MAX_CHUNKS = 256
_WORK_BUDGET = 2**34  # about a minute, in units where a trial costs (N + 4)²


class DirectSample(NamedTuple):
    """The result of `direct_spheres`.

    Attributes:
        states: A stack of independent equilibrium states.
        acceptance: The fraction of trials without overlap. In a periodic box it estimates
            exp(-βF_excess).
    """

    states: State
    acceptance: float


class _SamplingProgress(NamedTuple):
    grids: UInt32[Array, "samples d n"]  # the accepted configurations fill it from the front
    accepted_count: Int32[Array, ""]  # may exceed the number of samples
    round_count: Int32[Array, ""]


def direct_spheres(
    key: PRNGKeyArray,
    radii: Real[ArrayLike, " n"],
    lengths: Real[ArrayLike, " d"],
    samples: int,
    periodic: bool | Sequence[bool] = True,
) -> DirectSample:
    """Draw exactly independent equilibrium states of hard spheres, with no Markov chain.

    Each trial draws every center uniformly, clear of the walls, and is accepted only if no pair
    overlaps. The acceptance rate decays exponentially with N, so this suits a few particles.
    The host monitors that rate, so the function cannot be traced.

    Args:
        key: One random key.
        radii: One radius for each of 1 to 64 particles, as plain numbers.
        lengths: The 1, 2 or 3 box lengths, in the unit of `radii`.
        samples: The number of states, at most 2²⁷/N.
        periodic: One flag for all axes, or one per axis. False means walls. The default is True.

    Returns:
        The stack of `states`, and the `acceptance` rate of the trials.

    Raises:
        TypeError: If `key`, `samples` or `periodic` has the wrong type, or a length has units.
        ValueError: If an argument is out of range, or as soon as it is clear that
            max(`samples`, 256) samples would take more than about a minute.

    Example:
        >>> direct = pj.pebbles.direct_spheres(jax.random.key(0), [0.5] * 4, [3.5, 3.5], samples=10)
        >>> direct.states.positions.shape
        (10, 4, 2)
    """
    key = check_key(key)
    template = _make_template_state(radii, lengths, periodic)
    particle_count = len(template.radii)
    max_samples = MAX_SAMPLED_CENTERS // particle_count
    samples = check_count("samples", samples, minimum=1, maximum=max_samples)
    grids, acceptance = _sample_grids(key, template, samples)
    states = jax.tree.map(lambda leaf: lax.broadcast(leaf, (samples,)), template)
    return DirectSample(states.replace_unchecked(grid=grids, origin=grids), acceptance)


def _make_template_state(radii: Any, lengths: Any, periodic: Any) -> State:
    """Validate the system, and make a state with every particle at the center of the box."""
    radii = np.asarray(to_plain_array("radii", radii))
    lengths = np.atleast_1d(to_plain_array("lengths", lengths))
    if radii.ndim != 1 or lengths.ndim != 1 or not 1 <= len(lengths) <= 3:
        raise ValueError(
            f"radii has shape {radii.shape} and lengths has shape {lengths.shape}; pass one radius"
            " for each particle, and 1, 2 or 3 box lengths."
        )
    check_count("The number of radii", len(radii), minimum=1, maximum=MAX_PARTICLES)
    # A non-finite length must be reported as such, and not as an invalid position.
    positions = np.tile(np.nan_to_num(lengths) / 2, (len(radii), 1))
    boundary = Boundary(check_periodic(periodic, len(lengths)))
    return make_host_states(*read_arrays(positions, radii, lengths, None), boundary=boundary)


def _sample_grids(
    key: PRNGKeyArray, template: State, samples: int
) -> tuple[UInt32[Array, "samples d n"], float]:
    """Return `samples` accepted configurations in grid units, and the acceptance rate."""
    particle_count = len(template.radii)
    trials_per_round = max(_PAIRS_PER_ROUND // particle_count**2, _MIN_TRIALS_PER_ROUND)
    work_per_round = trials_per_round * (particle_count + 4) ** 2
    rounds_per_chunk = max(_WORK_BUDGET // _MAX_CHUNKS // work_per_round, 1)
    progress = _SamplingProgress(
        grids=jnp.zeros((samples, *template.grid.shape), jnp.uint32),
        accepted_count=jnp.int32(0),
        round_count=jnp.int32(0),
    )
    for chunk_count in range(1, _MAX_CHUNKS + 1):
        max_rounds = chunk_count * rounds_per_chunk
        progress = _run_rounds(key, template, progress, max_rounds, trials_per_round)
        accepted_count = int(progress.accepted_count)
        trial_count = int(progress.round_count) * trials_per_round
        if accepted_count >= samples:
            return progress.grids, accepted_count / trial_count
        # Extrapolate an upper confidence bound of the Poisson count to the whole budget.
        upper_bound = accepted_count + 3 + 3 * accepted_count**0.5
        if upper_bound * _MAX_CHUNKS / chunk_count < max(samples, _MAX_CHUNKS):
            break
    raise ValueError(
        f"Only {accepted_count:,} of {trial_count:,} trials had no overlap, so samples={samples:,}"
        " would exceed the time limit; use fewer particles or samples, or a larger box."
    )


@jax.jit(static_argnums=4)
def _run_rounds(
    key: PRNGKeyArray,
    template: State,
    progress: _SamplingProgress,
    max_rounds: Int32[Array, ""],
    trials_per_round: int,
) -> _SamplingProgress:
    """Continue until `progress.grids` is full, or `max_rounds` rounds have run in total."""
    boundary = template.boundary
    metric = Metric.from_lengths(template.lengths, boundary)
    dim, particle_count = template.grid.shape
    radii = metric.pad_radii(template.radii)
    samples = len(progress.grids)
    first, second = np.triu_indices(particle_count, 1)

    def should_continue(progress: _SamplingProgress) -> Array:
        return (progress.accepted_count < samples) & (progress.round_count < max_rounds)

    def run_round(progress: _SamplingProgress) -> _SamplingProgress:
        repeated_radii = jnp.repeat(radii, trials_per_round)
        round_key = jax.random.fold_in(key, progress.round_count)
        centers = draw_uniform_positions(round_key, repeated_radii, metric, boundary)
        is_inside = is_inside_walls(Spheres(centers, repeated_radii), metric, boundary)
        is_inside = is_inside.reshape(particle_count, trials_per_round)
        trials = centers.reshape(dim, particle_count, trials_per_round)
        has_overlap = is_overlapping(
            trials[:, first],
            trials[:, second],
            compute_contact_distance(radii[first], radii[second])[:, None],
            metric,
        )
        is_accepted = is_inside.all(0) & ~has_overlap.any(0)
        running_counts = progress.accepted_count + lax.cumsum(is_accepted.astype(jnp.int32))
        # Rejected and surplus trials get a slot that is out of bounds, so they are dropped.
        slots = jnp.where(is_accepted, running_counts - 1, samples)
        return _SamplingProgress(
            grids=progress.grids.at[slots].set(jnp.moveaxis(trials, 2, 0), mode="drop"),
            accepted_count=running_counts[-1],
            round_count=progress.round_count + 1,
        )

    return lax.while_loop(should_continue, run_round, progress)
