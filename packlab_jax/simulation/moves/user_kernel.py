"""One move that the caller wrote: validating, wrapping and fingerprinting its function."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32, PRNGKeyArray

from packlab_jax.analysis.bound_observable import identify_program
from packlab_jax.core.fixed_point import GRID_POINT_COUNT
from packlab_jax.core.geometry import compute_grid_separation
from packlab_jax.runtime.program_cache import AbstractTree
from packlab_jax.simulation.fingerprints import Fingerprint
from packlab_jax.simulation.moves.registry import MOVE_TYPES
from packlab_jax.states.state import State

_PROBE_SWEEPS = 16
_JUMP_DISTANCE = 0.5  # in mean diameters; a particle in a cage cannot move this far


class UserKernelInfo(NamedTuple):
    """The info of one sweep of a `UserKernel`."""

    jump_count: Int32[Array, ""]  # particles that moved further than `_JUMP_DISTANCE`
    leaves: dict[str, Array]  # of the caller's info, by path; a bare array has the path ""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class UserKernel:
    """The caller's function. Two with equal `identity` share a compiled program."""

    name: str
    identity: Any
    function: Callable[..., Any] = dataclasses.field(compare=False)
    info_types: dict[str, jax.ShapeDtypeStruct] = dataclasses.field(compare=False)

    def __call__(self, key: PRNGKeyArray, state: State) -> tuple[State, UserKernelInfo]:
        moved, info = self.function(key, state)
        # A run stores the radii and species once, so a change of either invalidates the state.
        has_same_particles = (moved.radii == state.radii) & (moved.species == state.species)
        moved = moved.replace_unchecked(
            valid=state.valid & moved.valid & has_same_particles.all(),
            sweep_count=state.sweep_count,
        )
        squared_distances = _compute_squared_moves(state, moved).sum(0)
        is_jump = squared_distances > (_JUMP_DISTANCE * 2 * state.radii.mean()) ** 2
        leaves = {path: jnp.asarray(leaf) for path, leaf in _flatten_by_path(info).items()}
        return moved, UserKernelInfo(is_jump.sum(dtype=jnp.int32), leaves)


def bind_user_kernel(function: Callable[..., Any], state: State) -> tuple[UserKernel, Fingerprint]:
    """Check `function` on one chain's `state`, and return it wrapped, with its fingerprint."""
    name = _choose_name(function)
    kernel = UserKernel(name, None, function, _infer_info_types(name, function, state))
    # A fresh trace sees the variables that the function reads as they are now.
    lowered = jax.jit(lambda state: _probe_kernel(kernel, state), keep_unused=True).lower(state)
    final_state, statistics = lowered.compile()(state)
    if not final_state.valid:
        raise make_invalid_state_error(f"within {_PROBE_SWEEPS} trial calls of {name!r}")
    identity, code_digest = identify_program(lowered.as_text(), len(jax.tree.leaves(state)))
    values = np.concatenate([np.ravel(each) for each in statistics], dtype=float)
    kernel = dataclasses.replace(kernel, identity=(identity, tuple(kernel.info_types)))
    return kernel, Fingerprint.from_values(values, code_digest)


def make_invalid_state_error(location: str) -> ValueError:
    """Return the error for a kernel that made `state.valid` false at `location`."""
    return ValueError(
        f"kernel returned an invalid state {location}: particles overlap, or radii or species have"
        " changed. Keep the old state where the proposal's `valid` is false, and move only"
        " positions and the box."
    )


def _choose_name(function: Callable[..., Any]) -> str:
    """Return the key of `function` in `Run.kernel_info`, which is its `__name__` if it has one."""
    while hasattr(function, "func"):  # a partial application
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    if not re.fullmatch(r"\w+", name):  # a lambda
        return "kernel"
    return f"user_{name}" if name in MOVE_TYPES else name


def _infer_info_types(
    name: str, function: Callable[..., Any], state: State
) -> dict[str, jax.ShapeDtypeStruct]:
    """Return the type of each leaf of the info. Raise unless `function` is a kernel."""
    signature = "a function (key, state) -> (state, info)"
    try:
        result = jax.eval_shape(lambda state: function(jax.random.key(0), state), state)
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise TypeError(
            f"kernel {name!r} failed on a State. It must be {signature} that uses only JAX"
            f" operations. {type(error).__name__}: {reason}"
        ) from error
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], State)):
        raise TypeError(f"kernel {name!r} returned {result!r:.60}; it must be {signature}.")
    new_state, info = result
    if AbstractTree.from_tree(new_state) != AbstractTree.from_tree(state):
        raise TypeError(f"kernel {name!r} changed the shapes, dtypes or boundary of the State.")
    info_types = _flatten_by_path(info)
    real_dtypes = jnp.bool, jnp.integer, jnp.floating
    for path, leaf in info_types.items():
        if not any(jnp.issubdtype(leaf.dtype, dtype) for dtype in real_dtypes):
            raise TypeError(
                f"kernel {name!r} returned info of dtype {leaf.dtype} at {path!r}; info is summed,"
                " so it must hold booleans, integers or real numbers."
            )
    return info_types


def _flatten_by_path(info: Any) -> dict[str, Any]:
    """Return the leaves of the pytree `info`, with keys such as "accepted" or "outer.0"."""
    pairs = jax.tree.leaves_with_path(info)
    leaves = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in pairs}
    if len(leaves) < len(pairs):
        raise TypeError(f"kernel returned info with a repeated path among {list(leaves)}.")
    return leaves


def _compute_squared_moves(old: State, new: State) -> Float[Array, "d n"]:
    """Return the squared minimum-image move of each particle along each axis [length²]."""
    grid_unit = old.boundary.compute_periods(old.lengths) / GRID_POINT_COUNT
    grid_moves = compute_grid_separation(new.grid, old.grid)
    return (grid_moves.astype(grid_unit.dtype) * grid_unit[:, None]) ** 2


def _probe_kernel(kernel: UserKernel, state: State) -> tuple[State, list[Array]]:
    """Run a few sweeps with fixed keys, and return the state and statistics of what they did.

    Each statistic is a sum of non-negative terms, so it can be compared with a relative tolerance.
    """
    # Unequal weights tell apart kernels that move different particles.
    weights = jnp.linspace(1, 2, len(state.radii), dtype=state.lengths.dtype)

    def run_sweep(old: State, key: PRNGKeyArray) -> tuple[State, list[Array]]:
        new, info = kernel(key, old)
        moves = (_compute_squared_moves(old, new) * weights[None]).sum(1)
        magnitudes = [abs(leaf.astype(jnp.float32)).sum() for leaf in info.leaves.values()]
        return new, [moves, abs(new.lengths - old.lengths), *magnitudes]

    keys = jax.random.split(jax.random.key(0, impl="threefry2x32"), _PROBE_SWEEPS)
    final_state, statistics = lax.scan(run_sweep, state, keys)
    return final_state, [each.sum(0) for each in statistics]
