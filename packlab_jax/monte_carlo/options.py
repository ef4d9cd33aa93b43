"""The options of the two simulators. Each is validated on assignment, and read at each run."""

import dataclasses
from typing import Any, ClassVar

from packlab_jax.core.arguments import check_number
from packlab_jax.monte_carlo.arguments import (
    attach_meters,
    read_count,
    read_flag,
    read_scalar_meters,
)
from packlab_jax.units import Length


class _ValidatedFields:
    """A dataclass base that validates each assigned value by the field's annotated type."""

    __slots__ = ()
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __setattr__(self, name: str, value: Any) -> None:
        field = self.__dataclass_fields__.get(name)
        field_type = None if field is None else field.type
        if field_type is bool:
            value = read_flag(name, value)
        elif field_type is int:
            value = read_count(name, value, TypeError)
        elif field_type is float:
            value = check_number(name, value)
        elif field_type is Length:
            value = attach_meters(read_scalar_meters(name, value))
        object.__setattr__(self, name, value)


@dataclasses.dataclass(slots=True, kw_only=True)
class RSAOptions(_ValidatedFields):
    """The options of `RSASimulator`. A limit of 0 is disabled, except for `maximum_attempts`.

    Args:
        random_seed: The default, 0, generates a new seed, which `run_metadata` records.
        maximum_attempts: The most radii to draw in one call of `run`; 2,000,000 by default.
        maximum_spheres: The number of spheres at which to stop; 0 by default.
        maximum_consecutive_rejections: The rejections after which to stop; 200,000 by default.
        target_packing_fraction: The run ends with the sphere that reaches it; 0 by default.
        enforce_radii_distribution: Whether to retry each radius until it fits, which is the
            default. False draws a radius for each attempt, and so favors small spheres.
        minimum_center_separation_addition: An extra gap between spheres, as a plain number in
            meters; 0 by default. A negative value counts as 0.
        containment_padding: An extra gap to each wall, with the same conventions.
        spatial_grid_cell_size: Ignored, because the cell size is chosen automatically.

    Raises:
        TypeError: If a value has the wrong type or has units, or an integer is negative.
        ValueError: If a float is not finite.

    Example:
        >>> options = pj.monte_carlo.RSAOptions(maximum_spheres=20)
        >>> options.random_seed = 1
    """

    random_seed: int = 0
    maximum_attempts: int = 2_000_000
    maximum_spheres: int = 0
    maximum_consecutive_rejections: int = 200_000
    target_packing_fraction: float = 0.0
    enforce_radii_distribution: bool = True
    minimum_center_separation_addition: float = 0.0
    containment_padding: float = 0.0
    spatial_grid_cell_size: float = 0.0


@dataclasses.dataclass(slots=True, kw_only=True)
class MetropolisOptions(_ValidatedFields):
    """The options of `MetropolisSimulator`.

    Args:
        number_of_sweeps: The sweeps in each call of `run`; 1,000 by default.
        maximum_displacement: The bound on each component of a move, as a quantity. It is not
            tuned, and the default of 0 must be replaced before a simulator is constructed.
        random_seed: Read at construction and at `reset`. The default, 0, generates a new seed.

    Raises:
        TypeError: If a value has the wrong type, an integer is negative, or
            `maximum_displacement` has no unit.
        ValueError: If `maximum_displacement` is not finite.

    Example:
        >>> options = pj.monte_carlo.MetropolisOptions(maximum_displacement=30 * pj.ureg.nm)
        >>> options.number_of_sweeps
        1000
    """

    number_of_sweeps: int = 1000
    maximum_displacement: Length = dataclasses.field(default_factory=lambda: attach_meters(0))
    random_seed: int = 0
