"""The base classes of the built-in observables."""

import abc
import dataclasses
import re
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

from packlab_jax.core.boundary import Boundary, Periodic
from packlab_jax.core.quantities import convert_to_unit
from packlab_jax.states.state import State
from packlab_jax.xla.derivatives import forbid_derivative
from packlab_jax.xla.sharding import get_chain_sharding, map_over_shards
from packlab_jax.xla.tracing import is_traced

MAX_SPECIES = 64


class SystemMetadata(NamedTuple):
    """The NumPy arrays of a state or stack on which the settings of an observable depend."""

    lengths: Any
    species: Any
    periodic: Periodic
    radii: Any  # None if traced
    is_open: bool = False
    positions: Any = None  # only of a `Packing`, which may hold what a `State` would reject

    @property
    def boundary(self) -> Boundary:
        """`periodic` and `is_open` as one value."""
        return Boundary(self.periodic, self.is_open)


class BoundaryError(ValueError):
    """The boundaries of the box leave an observable without a correct value."""


@dataclasses.dataclass(frozen=True)
class Observable(abc.ABC):
    """A built-in measurement, which is called on a `State` of one chain or on a stack.

    Subclasses are frozen dataclasses, so that equal settings share compiled code. Their names,
    modules and fields are stored in checkpoints and pickles.

    Attributes:
        species: The number of species to distinguish: 0 for none, or None for all in the state.
        depends_on_long_waves: Whether it measures long density waves, unlike a local average.
        is_log_of_ratio: Whether the estimate is -ln(⟨a⟩/⟨b⟩) of its two values a and b.
        differentiable_fields: Those of "radii" and "lengths" in which it is continuous.
        length_settings: The power of length of each field that may carry a unit.
        supports_open_box: Whether it is correct in a field of view.
        mesh_bytes_per_particle: The memory that one measurement needs beyond that of a sweep.
    """

    species: int | None = dataclasses.field(default=0, kw_only=True)

    depends_on_long_waves: ClassVar[bool] = False
    is_log_of_ratio: ClassVar[bool] = False
    differentiable_fields: ClassVar[tuple[str, ...]] = ()
    length_settings: ClassVar[dict[str, int]] = {}
    supports_open_box: ClassVar[bool] = False
    mesh_bytes_per_particle: ClassVar[int] = 0

    def __call__(self, state: State) -> Float[Array, "..."]:
        """The value for each chain of `state`. It is NaN for a chain that is not valid."""
        if not isinstance(state, State):
            raise TypeError(
                f"state is {state!r:.60}; for a Packing, use measure(packing, observable)."
            )
        state.check_derivatives()
        for name in ("radii", "lengths"):
            if name not in self.differentiable_fields:
                forbid_derivative(
                    getattr(state, name),
                    f"{type(self).__name__.lstrip('_')} cannot be differentiated with respect to"
                    f" {name}. Write an observable that is smooth in them, from separations.",
                )
        return self._map_over_stack("_compute_primary_value", state)

    @abc.abstractmethod
    def compute_values(self, state: State) -> Float[Array, "*shape values"]:
        """Measure one chain. The last axis has the value, then any others its estimate needs."""

    def compute_from_collisions(
        self, state: State, z: Float[Array, ""], wall_pressures: Float[Array, " d"]
    ) -> Float[Array, "*shape values"]:
        """`compute_values`, unless the pressures from event chains give a more precise value."""
        return self.compute_values(state)

    def get_length_power(self, dim: int) -> int:
        """The power of length in the unit of the value."""
        return 0

    def check_system(self, system: SystemMetadata) -> None:  # noqa: B027
        """Raise `ValueError` if the resolved settings are invalid for `system`."""

    def resolve_settings(self, system: State | SystemMetadata, unit: Any = None) -> Self:
        """A copy with the species counted, and with lengths as numbers in `unit`.

        The settings are checked against `system`, except where its arrays are traced.
        """
        if system.boundary.is_open and not self.supports_open_box:
            raise BoundaryError(
                f"{self.factory_name} cannot be measured in an open box, where it depends on"
                " particles that were not observed; it needs periodic axes or walls."
            )
        lengths: dict[str, Any] = {
            name: float(convert_to_unit(name, getattr(self, name), unit, power))
            for name, power in self.length_settings.items()
            if getattr(self, name) is not None
        }
        species_count = self._resolve_species_count(system.species)
        resolved = dataclasses.replace(self, species=species_count, **lengths)
        if isinstance(system, SystemMetadata):
            resolved.check_system(system)
        elif self.length_settings and not is_traced(system.lengths):
            resolved.check_system(_extract_state_metadata(system))
        return resolved

    @property
    def factory_name(self) -> str:
        """The name of the function in `observables` that makes it."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lstrip("_").lower()

    def compute_species_weights(self, state: State) -> Float[Array, "species n"]:
        """1 where a particle is of each species and 0 elsewhere, or one row of ones.

        All are NaN if a label is out of range, which cannot raise where the labels are traced.
        """
        if not self.species:
            return jnp.ones_like(state.radii)[None]
        is_member = state.species[None] == jnp.arange(self.species, dtype=jnp.int32)[:, None]
        is_in_range = state.species.max() < self.species
        return jnp.where(is_in_range, is_member.astype(state.radii.dtype), np.nan)

    def drop_species_axes(self, values: Any, axis_count: int) -> Any:
        """Remove the first `axis_count` axes, of size 1, unless species are distinguished."""
        return values if self.species else values[(0,) * axis_count]

    def _resolve_species_count(self, labels: Any) -> int:
        if self.species == 0 or is_traced(labels):
            if self.species is None:
                raise ValueError(
                    "by_species=True cannot count traced species; pass their number, such as"
                    " by_species=2."
                )
            return self.species
        count = int(np.max(np.asarray(labels))) + 1
        max_count = self.species or MAX_SPECIES
        if count > max_count:
            raise ValueError(
                f"by_species is {self.species or True}, which distinguishes at most {max_count}"
                f" species, but there are {count}."
            )
        return self.species or count

    def _compute_primary_value(self, state: State) -> Float[Array, "..."]:
        return self.compute_values(state)[..., 0]

    def _map_over_stack(self, method_name: str, state: State) -> Float[Array, "..."]:
        resolved = self.resolve_settings(state)
        return _map_method(resolved, method_name, state, get_chain_sharding(state.valid))


class AxisLabels(NamedTuple):
    """The labels of the axes in the plot of a curve."""

    x: str
    y: str


Names = AxisLabels  # the name in pickles of 5fe3b2b


class CurveObservable(Observable):
    """An observable whose last axis runs over points, at the coordinates `x`."""

    axis_labels: ClassVar[AxisLabels]
    x_length_power: ClassVar[int] = 1

    def x(self, state: State) -> Float[Array, "*stack points"]:
        """The coordinates of the points, for each chain of `state`."""
        return self._map_over_stack("compute_x", state)

    @abc.abstractmethod
    def compute_x(self, state: State) -> Float[Array, " points"]:
        """`x` for one chain."""

    @property
    def supports_variable_volume(self) -> bool:
        """Whether `x` is independent of the box."""
        return False

    def get_axis_labels(self, dim: int) -> AxisLabels:
        """The labels in a box of `dim` axes, which say if the curve is a projection."""
        return self.axis_labels

    def is_excluded(self, state: State, x: Float[np.ndarray, " points"]) -> Any:
        """Where hard cores make the curve exactly zero, for one chain that is not traced."""
        return False

    def find_smallest_radii(self, state: State) -> Float[np.ndarray, "2 species"]:
        """The smallest and second smallest radius of each species; infinite if there is none."""
        radii = np.asarray(state.radii)
        labels = np.asarray(state.species) if self.species else np.zeros(len(radii), int)
        columns = []
        for label in range(self.species or 1):
            padded = np.append(radii[labels == label], [np.inf, np.inf])
            columns.append(np.partition(padded, 1)[:2])
        return np.transpose(columns)


def _extract_state_metadata(state: State) -> SystemMetadata:
    return SystemMetadata(
        lengths=np.asarray(state.lengths),
        species=state.species,
        periodic=state.boundary.periodic,
        radii=None if is_traced(state.radii) else np.asarray(state.radii),
        is_open=state.boundary.is_open,
    )


@jax.jit(static_argnums=(0, 1, 3))
def _map_method(
    observable: Observable, method_name: str, state: State, sharding: NamedSharding | None
) -> Float[Array, "..."]:
    """Apply a method for one chain to every chain of `state`, on the device that holds it."""

    def map_over_chains(shard: State, _: None) -> Array:
        method = getattr(observable, method_name)
        for _axis in shard.valid.shape:
            method = jax.vmap(method)
        return shard.mask_invalid(method(shard))

    return map_over_shards(map_over_chains, sharding)(state, None)
