"""The settings that several observables share: their validation, and their default scales."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from packlab_jax.core.arguments import check_count, check_number, check_positive, has_units
from packlab_jax.core.boundary import Boundary
from packlab_jax.observables.base import MAX_SPECIES
from packlab_jax.states.state import State

MAX_BINS = 2**16


def read_by_species(by_species: bool | int) -> int | None:
    """Convert the caller's flag or count to `Observable.species`."""
    if isinstance(by_species, bool | np.bool):
        return None if by_species else 0
    return check_count("by_species", by_species, minimum=1, maximum=MAX_SPECIES)


def read_bins(bins: int) -> int:
    return check_count("bins", bins, minimum=1, maximum=MAX_BINS)


def read_length(name: str, value: Any) -> Any:
    """None, a positive float, or a quantity that `Observable.resolve_settings` will convert."""
    if value is None:
        return None
    number = check_number(name, value.magnitude if has_units(value) else value)
    check_positive(name, number)
    return number * value.units if has_units(value) else number


def read_axis(axis: int | None) -> int | None:
    return None if axis is None else check_count("axis", axis)


def read_axes(axes: Sequence[int] | None) -> tuple[int, ...] | None:
    """None, or distinct axes in ascending order."""
    if axes is None:
        return None
    indices = sorted(check_count("axes", axis) for axis in np.atleast_1d(axes).tolist())
    if not indices or len(set(indices)) < len(indices):
        raise ValueError(f"axes is {axes!r}; list one or more, each once.")
    return tuple(indices)


def check_axis(axis: int | None, boundary: Boundary) -> None:
    if axis is not None and axis >= boundary.dim:
        raise ValueError(f"axis is {axis}, but the box has axes 0 to {boundary.dim - 1}.")


def resolve_axes(axes: tuple[int, ...] | None, boundary: Boundary) -> np.ndarray:
    """`axes` as an index array, or all axes if it is None."""
    if axes is None:
        return np.arange(boundary.dim)
    check_axis(axes[-1], boundary)
    return np.array(axes)


def format_axes(axes: Sequence[int]) -> str:
    return " and ".join("xyz"[axis] for axis in axes)


def check_within_half_side(
    name: str, length: float | None, sides: np.ndarray, side_name: str = "periodic side"
) -> None:
    """Raise `ValueError` if the setting `name`, of this `length`, exceeds half of any side."""
    if length is not None and sides.size and not is_within_half_side(length, sides.min()):
        raise ValueError(
            f"{name} is {length:g}; it must be at most half the shortest {side_name},"
            f" {sides.min() / 2:g}."
        )


def is_within_half_side(length: Any, side: Any) -> Any:
    """Whether `length` ≤ `side` / 2, with a tolerance for a side rounded to float32."""
    return 2 * length <= side * (1 + 1e-6)


def compute_mean_spacing(state: State) -> Float[Array, ""]:
    """(V/N)^(1/d). The roots come first, since V may be outside the range of float32."""
    dim, particle_count = state.grid.shape
    return (state.lengths ** (1 / dim)).prod() / particle_count ** (1 / dim)


def compute_bin_centers(bins: int, upper_limit: Float[Array, ""]) -> Float[Array, " bins"]:
    """The centers of equal bins from 0 to `upper_limit`."""
    return upper_limit * ((np.arange(bins) + 0.5) / bins).astype(upper_limit.dtype)
