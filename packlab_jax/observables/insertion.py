"""The chemical potential, by Widom's test insertions."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from packlab_jax.core.arguments import check_count
from packlab_jax.core.geometry import Metric, Spheres, compute_squared_norm, is_inside_walls
from packlab_jax.neighbors.pair_sums import sum_over_neighbors
from packlab_jax.observables import settings
from packlab_jax.observables.base import Observable, SystemMetadata
from packlab_jax.states.state import State
from packlab_jax.xla.platforms import dispatch_by_platform
from packlab_jax.xla.random import draw_random_words, wrap_key_data

_MIN_DEFAULT_INSERTIONS = 64
_MAX_INSERTIONS = 2**24


def insertion_probability(radius: Any = None, insertions: int | None = None) -> Observable:
    """The fraction of uniform random positions in the box at which a test particle fits.

    The random key is derived from the coordinates, so the same state always gives the same value.

    Args:
        radius: The radius of the test particle [length], at most half of each side. The default
            is the radius of the other particles, which must then be equal.
        insertions: The number of positions for each state, at most 2²⁴. The default is N, or 64 if
            that is more.

    Returns:
        A dimensionless scalar observable.

    Raises:
        TypeError: If `radius` is not a number or `insertions` is not an integer.
        ValueError: If either is out of range.

    Example:
        >>> state = pj.make_state([[1.0], [3.0]], 0.5, [4])
        >>> float(pj.observables.insertion_probability(0.6)(state))
        0.0
    """
    insertions = _read_insertions(insertions)
    return _InsertionProbability(settings.read_length("radius", radius), insertions)


def chemical_potential(radius: Any = None, insertions: int | None = None) -> Observable:
    """βμ_ex = -ln⟨p⟩, the excess over an ideal gas, where p is `insertion_probability`.

    Where the volume varies, it is -ln(⟨Vp⟩/⟨V⟩). It is a function of means, so it has no trace,
    and works only in `sample` and `measure`.

    Args:
        radius: As for `insertion_probability` [length].
        insertions: As for `insertion_probability`.

    Returns:
        A scalar observable [kT]. Calling it on one state raises `TypeError`.

    Raises:
        TypeError: If `radius` is not a number or `insertions` is not an integer.
        ValueError: If either is out of range.

    Example:
        >>> rods = pj.Packing([[1.0], [3.0]], 0.5, pj.Box([4]))
        >>> pj.measure(rods, pj.observables.chemical_potential(0.6)).mean  # no gap is wide enough
        inf
    """
    insertions = _read_insertions(insertions)
    return _ChemicalPotential(settings.read_length("radius", radius), insertions)


def _read_insertions(insertions: int | None) -> int | None:
    if insertions is None:
        return None
    return check_count("insertions", insertions, minimum=1, maximum=_MAX_INSERTIONS)


@dataclasses.dataclass(frozen=True)
class _InsertionProbability(Observable):
    radius: Any
    insertions: int | None

    length_settings: ClassVar = {"radius": 1}

    def check_system(self, system: SystemMetadata) -> None:
        settings.check_within_half_side("radius", self.radius, system.lengths, "side")
        if self.radius is None and system.radii is not None and np.ptp(system.radii, -1).any():
            raise ValueError(
                "radius is None, but the particles differ in size; give the radius to insert."
            )

    def compute_values(self, state: State) -> Float[Array, " values"]:
        dtype = state.radii.dtype
        first_radius = state.radii[0]
        radius = first_radius if self.radius is None else jnp.asarray(self.radius, dtype)
        count = self.insertions or max(len(state.radii), _MIN_DEFAULT_INSERTIONS)
        is_free = dispatch_by_platform(_try_insertions)(state, jnp.broadcast_to(radius, count))
        # What `check_system` rejects is NaN where the state is traced.
        is_defined = (self.radius is not None) | (state.radii == first_radius).all()
        is_defined &= settings.is_within_half_side(radius, state.lengths.min())
        return jnp.where(is_defined, is_free.mean(dtype=dtype), np.nan)[None]


@dataclasses.dataclass(frozen=True)
class _ChemicalPotential(_InsertionProbability):
    is_log_of_ratio = True

    def compute_values(self, state: State) -> Float[Array, " 2"]:
        """Vp and V, in units of the volume of the particles."""
        return jnp.append(super().compute_values(state), 1) / state.packing_fraction

    def __call__(self, state: State) -> Any:
        raise TypeError(
            "chemical_potential is -ln of a mean, so it is undefined for one state; use it in"
            " sample or measure, or average insertion_probability."
        )


def _try_insertions(
    state: State, radii: Float[Array, " insertions"], is_cpu_program: bool
) -> Bool[Array, " insertions"]:
    """Whether each test particle, at a random position, overlaps no particle and no wall."""
    dim, particle_count = state.grid.shape
    boundary = state.boundary
    metric = Metric.from_lengths(state.lengths, boundary)
    key = wrap_key_data(jnp.stack([state.grid.sum(dtype=jnp.uint32), state.grid[-1, -1]]))
    words = draw_random_words(key, dim * len(radii))[0].reshape(dim, len(radii))
    # On a bounded axis, the box covers the lower half of the fixed-point range.
    shifts = np.logical_not(boundary.periodic).astype(np.uint32)
    test_spheres = Spheres(words >> shifts[:, None], metric.to_grid_units(radii))
    particle_radii = metric.to_grid_units(state.radii)
    spheres = Spheres(
        grid=jnp.hstack([state.grid, test_spheres.grid]),
        radii=jnp.hstack([particle_radii, test_spheres.radii]),
    )
    # Test particles have weight 0, so that they do not block each other.
    weights = (np.arange(len(spheres.radii)) < particle_count).astype(np.float32)

    def count_overlap(separation: Sequence[Array], contact: Array, weight: Array) -> list[Array]:
        return [jnp.where(compute_squared_norm(separation) < contact * contact, weight, 0)]

    [overlap_counts] = sum_over_neighbors(
        spheres,
        metric,
        boundary,
        spheres.radii,
        count_overlap,
        is_cpu_program=is_cpu_program,
        carried=[jnp.asarray(weights)],
    )
    return (overlap_counts[particle_count:] == 0) & is_inside_walls(test_spheres, metric, boundary)
