"""Conversion of a `State` to a `Packing`."""

from typing import TYPE_CHECKING, Any

import numpy as np

# `Packing` belongs to a higher layer. Its lazy export is resolved only when a state is converted,
# so importing the pure layer does not import pint.
import packlab_jax
from packlab_jax.core.fixed_point import from_grid
from packlab_jax.xla.tracing import is_traced

if TYPE_CHECKING:
    from packlab_jax.packing import Packing
    from packlab_jax.states.state import State


def convert_to_packing(state: "State", unit: Any) -> "Packing":
    """The implementation of `State.to_packing`."""
    _check_convertible(state)
    scale = _read_unit(unit)
    # In float64, so that every bit of the fixed-point coordinates is kept.
    lengths = np.asarray(state.lengths, np.float64)
    positions = from_grid(np.asarray(state.grid), lengths, state.boundary)
    radii = _collapse_shared_rows(np.asarray(state.radii, np.float64))
    species = _collapse_shared_rows(np.asarray(state.species))
    box_lengths = _collapse_shared_rows(lengths) * scale
    if state.is_open:
        box = packlab_jax.Box.open(box_lengths)
    else:
        box = packlab_jax.Box(box_lengths, state.periodic)
    return packlab_jax.Packing(positions * scale, radii * scale, box, species)


def _check_convertible(state: "State") -> None:
    if is_traced(state):
        raise TypeError(
            "to_packing needs concrete arrays, but the state is traced; return the State from the"
            " jit, vmap or grad transformation, and convert it outside."
        )
    valid = np.asarray(state.valid)
    if valid.size == 0:
        raise ValueError(f"state is a stack of shape {valid.shape}, which has no chains.")
    if not valid.all():
        index = np.argwhere(~valid)[0].tolist() if valid.ndim else ""
        raise ValueError(
            f"state.valid{index} is False: the state was built from traced values that overlap or"
            " are out of range. Build it outside jit to see the cause."
        )


def _read_unit(unit: Any) -> Any:
    """The factor that attaches `unit` to an array: a pint unit, or 1 for plain numbers."""
    if unit is None:
        return 1.0
    if isinstance(unit, str):
        unit = packlab_jax.ureg.Unit(unit)
    if getattr(unit, "dimensionality", None) != {"[length]": 1}:
        raise TypeError(f"unit is {unit!r:.60}; it must be a unit of length, such as ureg.nm.")
    return unit


def _collapse_shared_rows(array: np.ndarray) -> np.ndarray:
    """One row if every chain of the stack has the same row; otherwise `array`."""
    rows = array.reshape(-1, array.shape[-1])
    return rows[0] if (rows == rows[0]).all() else array
