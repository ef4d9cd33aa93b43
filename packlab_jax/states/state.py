"""The state of one chain, or of a stack of chains."""

import dataclasses
import operator
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int, Int32, Real, UInt32

from packlab_jax.core.boundary import Boundary, Periodic
from packlab_jax.core.fixed_point import (
    GRID_POINT_COUNT,
    compute_drift,
    from_grid,
    unwrap_displacements,
)
from packlab_jax.core.geometry import compute_ball_volume, compute_grid_separation
from packlab_jax.states.conversion import convert_to_packing
from packlab_jax.xla.derivatives import forbid_derivative
from packlab_jax.xla.tracing import is_traced

if TYPE_CHECKING:
    from packlab_jax.packing import Packing

Tree = TypeVar("Tree")


class ContactSettings(NamedTuple):
    """How `expectation` estimates the density of contacts, which its derivative needs."""

    width: float | None  # of the fitted range of gaps, in smallest diameters; None for the default


@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """Hard particles in a box, as a pytree of plain numbers in the caller's unit of length.

    Build one with `make_state` or `Packing.to_state`. A stack of chains has the same leading axes
    on every array. `with_radii`, `with_positions` and `dataclasses.replace` validate the values
    that they change.

    Autodiff of a sample misses the contribution of contacts, so outside `expectation` a
    measurement raises when it is differentiated with respect to `radii` or `lengths`.

    Attributes:
        grid: The exact form of `positions`: fixed-point coordinates, with the axis index first.
        origin: The value of `grid` from which `displacements` are measured.
        windings: The net number of times that each coordinate has wrapped since `origin`.
        velocities: The velocities of event chains; zero until an event chain draws them.
        radii: The radius of each particle.
        species: The species of each particle, numbered from 0.
        lengths: The side lengths of the box, which spans [0, L) on each axis.
        valid: False if the state was built from invalid values that could not raise because they
            were traced. Measurements of such a state are NaN.
        sweep_count: The sweep index at which `run_chains` continues its random numbers.
        periodic: One flag for each axis. An axis that is not periodic has two hard walls.
        contacts: Set by `expectation`, which supplies the contact term of a derivative.
        is_open: True only within `measure`, for a packing in `Box.open`.

    Example:
        >>> state = pj.make_state([[1.0, 1.0], [3.0, 1.0]], radii=0.5, lengths=[4.0, 2.0])
        >>> state.positions.shape, state.periodic
        ((2, 2), (True, True))
    """

    grid: UInt32[Array, "*stack d n"]
    origin: UInt32[Array, "*stack d n"]
    windings: Int32[Array, "*stack d n"]
    velocities: Float32[Array, "*stack d n"]
    radii: Float[Array, "*stack n"]
    species: Int32[Array, "*stack n"]
    lengths: Float[Array, "*stack d"]
    valid: Bool[Array, "*stack"]
    sweep_count: Int32[Array, "*stack"]
    periodic: Periodic = dataclasses.field(metadata={"static": True})
    contacts: ContactSettings | None = dataclasses.field(default=None, metadata={"static": True})
    is_open: bool = dataclasses.field(default=False, metadata={"static": True})
    # The arrays to which `valid` applies. `dataclasses.replace` passes them on, so a replaced array
    # is detected; JAX drops them, so unflattening a pytree validates nothing.
    _validated: tuple[Any, ...] = dataclasses.field(default=(), repr=False, kw_only=True)

    def __post_init__(self) -> None:
        geometry = self.grid, self.radii, self.lengths
        is_replaced = any(map(operator.is_not, geometry, self._validated))
        if is_replaced:
            from packlab_jax.states.updates import revalidate_fields  # a circular import

            vars(self).update(revalidate_fields(self.replace_unchecked()))
        vars(self)["_validated"] = self.grid, self.radii, self.lengths

    def __setstate__(self, stored: dict[str, Any]) -> None:
        # Pickles of earlier releases lack these fields.
        defaults = {
            "velocities": np.zeros(stored["grid"].shape, np.float32),
            "sweep_count": np.zeros(stored["valid"].shape, np.int32),
        }
        vars(self).update(defaults | stored | {"_validated": ()})
        self.__post_init__()

    @property
    def positions(self) -> Float[Array, "*stack n d"]:
        """The centers in [0, L), rounded to JAX's float type."""
        self.check_derivatives()
        return self.mask_invalid(from_grid(self.grid, self.lengths, self.boundary))

    @property
    def displacements(self) -> Float[Array, "*stack n d"]:
        """The sum of each particle's accepted moves, not wrapped into the box.

        Event chains conserve momentum, so the whole system drifts; that drift is subtracted.
        """
        forbid_derivative((self.radii, self.lengths), "Displacements have no derivative.")
        return self.mask_invalid(compute_displacements(self, self.lengths))

    @property
    def packing_fraction(self) -> Float[Array, "*stack"]:
        """The volume of the particles divided by the volume of the box."""
        # Divide first, since the cube of a length can leave the range of float32.
        relative_volumes = (self.radii[..., None] / self.lengths[..., None, :]).prod(-1)
        return self.mask_invalid(compute_ball_volume(self.boundary.dim) * relative_volumes.sum(-1))

    @property
    def boundary(self) -> Boundary:
        """`periodic` and `is_open` as one value."""
        return Boundary(self.periodic, self.is_open)

    def with_radii(self, radii: Real[ArrayLike, "..."]) -> Self:
        """Replace the radii, and keep the positions, species and displacements.

        Args:
            radii: In the state's unit of length: one number, one for each particle, or an array
                that broadcasts to `self.radii`.

        Returns:
            A validated copy. If traced values are invalid, its `valid` is false.

        Raises:
            ValueError: If the shape does not match, or concrete radii are out of range or overlap.

        Example:
            >>> state = pj.make_state([[1.0], [3.0]], radii=0.5, lengths=[4.0])
            >>> state.with_radii(0.75).radii.tolist()
            [0.75, 0.75]
        """
        return dataclasses.replace(self, radii=radii)  # type: ignore[arg-type]

    def with_positions(self, positions: Real[ArrayLike, "..."]) -> Self:
        """Move the particles, and add each minimum-image move to the displacements.

        Args:
            positions: The centers in the state's unit of length, as an array that broadcasts to
                `self.positions`. They are wrapped on periodic axes.

        Returns:
            A validated copy. If traced values are invalid, its `valid` is false.

        Raises:
            ValueError: If the shape does not match, or concrete positions are not finite or make
                a particle overlap another or a wall.

        Example:
            >>> state = pj.make_state([[1.0], [3.0]], radii=0.5, lengths=[4.0])
            >>> state.with_positions([[1.5], [3.0]]).displacements.tolist()
            [[0.5], [0.0]]
        """
        from packlab_jax.states.updates import move_to_positions  # a circular import

        return self.replace_unchecked(**move_to_positions(self, positions))

    def chains(self, index: Any) -> Self:
        """Index the leading axes of a stack.

        Args:
            index: A NumPy index of the leading axes. None adds an axis of length 1.

        Returns:
            The selected chain or stack.

        Example:
            >>> state = pj.make_state([[1.0], [3.0]], radii=0.5, lengths=[4.0])
            >>> state.chains(None).positions.shape
            (1, 2, 1)
        """
        return jax.tree.map(lambda leaf: leaf[index], self)

    def reset_displacements(self) -> Self:
        """Measure displacements from the current positions.

        Returns:
            The same configuration, with zero `displacements`.

        Example:
            >>> state = pj.make_state([[1.0]], radii=0.5, lengths=[4.0]).with_positions([[2.0]])
            >>> state.reset_displacements().displacements.tolist()
            [[0.0]]
        """
        return dataclasses.replace(self, origin=self.grid, windings=self.windings * 0)

    def to_packing(self, unit: Any = None) -> "Packing":
        """Convert to a `Packing`, which `sample`, `measure` and `write` take.

        Positions are computed in float64 from the fixed-point coordinates, so `to_state` restores
        them exactly. Displacements, velocities and `sweep_count` are not kept.

        Args:
            unit: The unit of the state's lengths, as a pint unit or its name. By default the
                packing holds plain numbers.

        Returns:
            One configuration, or a stack with the same leading axes. Radii, species and box
            lengths have no leading axes if they are equal in all chains.

        Raises:
            TypeError: If the state is traced, or `unit` is not a unit of length.
            ValueError: If a chain is not `valid`, or the stack has more than two leading axes.

        Example:
            >>> state = pj.make_state([[1.0], [3.0]], radii=0.5, lengths=[4.0])
            >>> state.to_packing(pj.ureg.nm).positions.m_as("nm").tolist()
            [[1.0], [3.0]]
        """
        return convert_to_packing(self, unit)

    def replace_unchecked(self, **changes: Any) -> Self:
        """`dataclasses.replace` without validation, for kernels whose moves cannot overlap."""
        return dataclasses.replace(self, **changes, _validated=())

    def check_derivatives(self) -> None:
        """Raise if the radii, box or positions are being differentiated outside `expectation`."""
        if self.contacts is None:
            forbid_derivative(
                (self.radii, self.lengths),
                "The derivative of a sample with respect to radii or box misses the contacts. Use"
                " expectation(observable, states) or, for a value that is only monitored,"
                " jax.lax.stop_gradient(state).",
            )
            forbid_derivative(
                self.velocities,  # see `record_position_dependence`
                "A State has no derivative with respect to the positions that it was built from,"
                " because it stores them as integers. Compute from those positions directly, or"
                " apply jax.lax.stop_gradient to them.",
            )

    def mask_invalid(self, measured: Tree) -> Tree:
        """Replace every float of `measured` by NaN in the chains that are not `valid`."""

        def mask_leaf(value: Any) -> Any:
            if not jnp.issubdtype(jnp.result_type(value), jnp.inexact):
                return value
            trailing_axes = tuple(range(self.valid.ndim, jnp.ndim(value)))
            return jnp.where(jnp.expand_dims(self.valid, trailing_axes), value, jnp.nan)

        return jax.tree.map(mask_leaf, measured)


ARRAY_FIELDS = [
    field.name for field in dataclasses.fields(State) if not field.metadata and not field.kw_only
]
_STATIC_FIELDS = [field.name for field in dataclasses.fields(State) if field.metadata]
jax.tree_util.register_dataclass(State, ARRAY_FIELDS, _STATIC_FIELDS, drop_fields=["_validated"])


def record_position_dependence(
    velocities: Float32[Array, "*stack d n"], positions: Float[Array, "*stack n d"]
) -> Float32[Array, "*stack d n"]:
    """`velocities` unchanged, but with a tangent whenever `positions` has one.

    The integer `grid` has no tangent, so a derivative with respect to positions would silently be
    zero. This lets a measurement detect it and raise. XLA removes the constant select.
    """
    return jnp.where(False, positions.mT.astype(jnp.float32), velocities)


def compute_displacements(state: State, lengths: Float[Any, "*#stack d"]) -> Any:
    """`state.displacements` in the unit, precision and array library of `lengths`."""
    xp = jnp if is_traced(state) else lengths.__array_namespace__()
    displacements = unwrap_displacements(
        xp.asarray(state.grid),
        xp.asarray(state.origin),
        xp.asarray(state.windings),
        lengths,
        state.boundary,
    )
    # Event chains draw all velocities at once, so the first component shows whether they have run.
    has_momentum = xp.asarray(state.velocities)[..., :1, :1] != 0
    return displacements - xp.where(has_momentum, compute_drift(displacements, state.boundary), 0)


def separations(
    state: State,
    first: Int[ArrayLike, "..."] | None = None,
    second: Int[ArrayLike, "..."] | None = None,
) -> Float[Array, "... d"]:
    """Compute the minimum-image vectors r[second] - r[first] within one chain.

    Args:
        state: One chain. For a stack, use `jax.vmap`.
        first: Particle indices, which broadcast against `second`. By default all particles, as a
            column of shape (N, 1).
        second: Particle indices. By default all particles, with shape (N,).

    Returns:
        The vectors in the state's unit of length, or NaN if the state is not `valid`. The shape is
        (N, N, d) for `separations(state)` and (N, d) for `separations(state, i)`.

    Raises:
        ValueError: If `state` is a stack.
        TypeError: If the radii, box or positions are differentiated outside `expectation`.

    Example:
        >>> state = pj.make_state([[0.5], [7.0]], radii=0.5, lengths=[8.0])
        >>> pj.separations(state, 0, 1).tolist()
        [-1.5]
    """
    if state.valid.ndim:
        raise ValueError(
            f"state is a stack of shape {state.valid.shape}, but separations takes one chain;"
            " use jax.vmap."
        )
    state.check_derivatives()
    grid = jnp.asarray(state.grid)
    all_indices = jnp.arange(len(state.radii))
    first, second = jnp.broadcast_arrays(
        all_indices[:, None] if first is None else first, all_indices if second is None else second
    )
    grid_steps = jnp.moveaxis(compute_grid_separation(grid[:, second], grid[:, first]), 0, -1)
    spacings = state.boundary.compute_periods(state.lengths) / GRID_POINT_COUNT
    vectors = grid_steps.astype(spacings.dtype) * jnp.broadcast_to(spacings, grid_steps.shape)
    return state.mask_invalid(vectors)
