"""`Packing`: validated, immutable configurations that may carry units.

The functions below the class are its interface to the rest of the package, and are not public.
"""

import copy
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float, Int, Integer

from packlab_jax import units
from packlab_jax.box import Box
from packlab_jax.core.geometry import compute_ball_volume
from packlab_jax.kernels.volume import get_scaled_axes
from packlab_jax.observables.base import SystemMetadata
from packlab_jax.overlaps import Overlaps, compute_overlap_depths
from packlab_jax.provenance import Provenance
from packlab_jax.states.overlap_checks import OVERLAP_TOLERANCE
from packlab_jax.states.state import State
from packlab_jax.states.validation import (
    PackingArrays,
    check_requirements,
    list_value_requirements,
    make_checked_states,
    make_measurable_states,
    read_arrays,
)
from packlab_jax.units import Length, Unit, attach_unit, make_read_only

# Relative differences up to which two configurations count as the same system.
_SIZE_TOLERANCE = 1e-5
_ASPECT_TOLERANCE = 1e-3  # the rounding of many volume moves changes the ratios of the sides


class Packing:
    """Particles in a box: one configuration, or a stack of them. It is immutable.

    `packing[index]` indexes the leading axes of a stack. Lengths are all pint quantities or all
    plain numbers. A packing may hold overlaps, but cannot then be sampled.

    Args:
        positions: The centers [length], with shape (N, d), (chains, N, d) or
            (chains, frames, N, d).
        radii: One radius or one for each particle [length], optionally with the leading axes of
            `positions`.
        box: The `Box`, whose lengths may also have those leading axes.
        species: The species of each particle, numbered from 0, optionally with those leading axes.
            By default it is the rank of the particle's radius if there are at most 16 distinct
            radii, and otherwise 0.

    Raises:
        ValueError: If the shapes do not match, a value is not finite, a radius is not above zero
            or a species is negative.
        TypeError: If `box` is not a `Box`, or only some of the lengths have units.

    Example:
        >>> pj.Packing([[1.0], [3.0]], radii=0.5, box=pj.Box([4.0]))
        <Packing: 2 rods at fraction 0.5>
    """

    # Pickles store these names. `_unit` is the unit of the radii.
    __slots__ = (
        "_box",
        "_idle_runs",
        "_position_unit",
        "_positions",
        "_provenance",
        "_radii",
        "_species",
        "_unit",
    )

    def __init__(
        self,
        positions: Length,
        radii: Length,
        box: Box,
        species: Integer[ArrayLike, "*stack n"] | None = None,
    ) -> None:
        if not isinstance(box, Box):
            raise TypeError(f"box is {box!r:.60}; it must be a Box, as in Box([10, 10, 10]).")
        plain_positions, self._position_unit = units.split_unit("positions", positions)
        plain_radii, self._unit = units.split_unit("radii", radii)
        units.check_consistent_units(positions=self._position_unit, radii=self._unit, box=box._unit)
        arrays = read_arrays(plain_positions, plain_radii, box._lengths, species)
        if arrays.positions.ndim > 4:
            raise ValueError(
                f"positions has shape {arrays.positions.shape}; a stack is at most"
                " (chains, frames)."
            )
        check_requirements(list_value_requirements(*arrays))
        self._positions: np.ndarray = make_read_only(arrays.positions)
        self._radii: np.ndarray = make_read_only(arrays.radii)
        self._species = make_read_only(np.array(arrays.species, np.int32))
        self._box = box
        self._idle_runs = np.broadcast_to(0, self.shape)
        self._provenance: Provenance | None = None

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        _, slots = state
        self._provenance = None  # older pickles lack it
        for name, value in slots.items():
            setattr(self, name, value)

    @property
    def positions(self) -> Length:
        """The centers in float64, with the shape and unit that they were given in."""
        return attach_unit(self._positions, self._position_unit)

    @property
    def radii(self) -> Length:
        """The radius of each particle, in `unit`."""
        return attach_unit(self._radii, self._unit)

    @property
    def box(self) -> Box:
        """The side lengths and boundary conditions."""
        return self._box

    @property
    def species(self) -> Int[np.ndarray, "*stack n"]:
        """The species of each particle, numbered from 0."""
        return self._species

    @property
    def shape(self) -> tuple[int, ...]:
        """The leading axes: (), (chains,) or (chains, frames)."""
        return self._positions.shape[:-2]

    @property
    def unit(self) -> Unit:
        """The unit of the radii, in which `to_state` gives all lengths; None for plain numbers."""
        return self._unit

    @property
    def packing_fraction(self) -> Any:
        """The volume of the particles divided by the volume of the box.

        It is a float, or one for each configuration if the radii or the box are not shared.
        """
        box_volume = self._box.boundary.compute_volume(convert_box_lengths(self, self._unit))
        fraction = _compute_particle_volume(self) / box_volume
        return fraction if fraction.ndim else float(fraction)

    def overlaps(self) -> Overlaps:
        """Count the overlaps of all configurations, in float64.

        An overlap is a pair whose distance is below its contact distance, or a particle that
        crosses a wall or its own periodic image. An open box has no walls.

        Returns:
            `count`, the number of overlaps, and `worst`, the largest value of
            1 - distance / contact distance, or 0 if there is no overlap.

        Raises:
            MemoryError: If so many pairs overlap that their list would not fit in memory.

        Example:
            >>> pj.Packing([[1.0], [1.75]], radii=0.5, box=pj.Box([4.0])).overlaps()
            Overlaps(count=1, worst=0.25)
        """
        count = 0
        max_depth = 0.0
        for index in np.ndindex(self.shape):
            arrays = strip_units(self[index] if index else self)
            depths = compute_overlap_depths(
                arrays.positions, arrays.radii, arrays.lengths, self._box.boundary
            )
            count += len(depths)
            max_depth = float(depths.max(initial=max_depth))
        return Overlaps(count, max_depth)

    def to_state(self) -> State:
        """Convert to a `State`, which the pure JAX functions take.

        Returns:
            One chain, or a stack with the same leading axes, as plain numbers in `unit`.

        Raises:
            ValueError: If particles overlap, the box is open, or the sizes are out of range.

        Example:
            >>> nm = pj.ureg.nm
            >>> packing = pj.Packing([[10], [30]] * nm, 5 * nm, pj.Box([40] * nm))
            >>> packing.to_state().lengths.tolist()
            [40.0]
        """
        return jax.tree.map(jnp.asarray, make_host_state(self))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("This packing is one configuration, not a stack.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True  # the default would call `__len__`, which can raise

    def __getitem__(self, index: Any) -> "Packing":
        if not self.shape:
            if index is not None:
                raise TypeError("This packing is one configuration, not a stack.")
            return _select_configurations(self, None)
        # Indexing an array of the stack's shape keeps `index` off the particle axes.
        flat_indices = np.arange(math.prod(self.shape)).reshape(self.shape)[index]
        return _select_configurations(self, np.unravel_index(flat_indices, self.shape))

    def __repr__(self) -> str:
        return f"<Packing: {describe_packing(self)}>"


def _select_configurations(packing: Packing, stack_index: Any) -> Packing:
    """Index the leading axes. `stack_index` has one array for each, or is None to add an axis."""

    def select_stacked_rows(rows: np.ndarray) -> np.ndarray:
        return rows if rows.ndim == 1 else make_read_only(rows[stack_index])

    box = packing.box
    selected = copy.copy(packing)
    selected._positions = make_read_only(packing._positions[stack_index])
    selected._radii = select_stacked_rows(packing._radii)
    selected._species = select_stacked_rows(packing._species)
    selected._box = box.with_lengths(attach_unit(select_stacked_rows(box._lengths), box._unit))
    selected._idle_runs = np.asarray(packing._idle_runs[stack_index])
    if packing._provenance is not None:
        selected._provenance = packing._provenance.select_configurations(stack_index)
    return selected


def select_rows(packing: Packing, index: int | slice) -> Packing:
    """Index the configurations as if the stack were flattened to one axis."""
    stack = packing if packing.shape else packing[None]
    flat_indices = np.array(range(math.prod(stack.shape))[index])
    return _select_configurations(stack, np.unravel_index(flat_indices, stack.shape))


def convert_box_lengths(packing: Packing, unit: Unit) -> Float[np.ndarray, "*stack d"]:
    """The side lengths of the box as plain numbers in `unit`."""
    return packing.box._lengths * units.compute_conversion_factor(packing.box._unit, unit)


def strip_units(packing: Packing) -> PackingArrays:
    """The arrays of `packing` as plain NumPy arrays, with all lengths in the unit of the radii."""
    factor = units.compute_conversion_factor(packing._position_unit, packing.unit)
    return PackingArrays(
        positions=packing._positions if factor == 1 else packing._positions * factor,
        radii=packing._radii,
        lengths=convert_box_lengths(packing, packing.unit),
        species=packing.species,
    )


def extract_metadata(packing: Packing) -> SystemMetadata:
    """The part of `packing` that the settings of an observable depend on."""
    arrays = strip_units(packing)
    return SystemMetadata(
        lengths=arrays.lengths,
        species=arrays.species,
        periodic=packing.box.periodic,
        radii=arrays.radii,
        is_open=packing.box.is_open,
        positions=arrays.positions,
    )


def make_host_state(packing: Packing) -> State:
    """`Packing.to_state` with NumPy leaves."""
    if packing.box.is_open:
        raise ValueError(
            f"box is {packing.box!r:.80}, which has no boundaries to confine the particles, so"
            " it can be measured but not sampled; use Box(lengths) for periodic axes, or"
            " Box(lengths, periodic=False) for walls."
        )
    return make_checked_states(*strip_units(packing), boundary=packing.box.boundary)


def make_unchecked_state(packing: Packing) -> State:
    """A state with NumPy leaves, for measuring only: particles may overlap each other or a wall."""
    return make_measurable_states(*strip_units(packing), boundary=packing.box.boundary)


def check_no_overlaps(packing: Packing) -> None:
    """Raise `ValueError` for an overlap that the limited digits of a file cannot explain."""
    if not packing.box.is_open:
        make_host_state(packing)  # its error names the particles
        return
    max_depth = packing.overlaps().worst
    if max_depth > OVERLAP_TOLERANCE:
        raise ValueError(
            f"Particles overlap by up to {max_depth:.3g} of their contact distance, so their gaps"
            " do not give a contact value; check that the sizes are radii and not diameters."
        )


def _compute_particle_volume(packing: Packing) -> Float[np.ndarray, "..."]:
    """The total volume of the particles: one value, or one for each row of radii."""
    dim = packing.box.boundary.dim
    return compute_ball_volume(dim) * (packing._radii**dim).sum(-1)


def is_single_system(packing: Packing, has_variable_volume: bool = False) -> bool:
    """Whether all configurations have the same box and particle volume, so they can be averaged.

    If `has_variable_volume`, or if the box varies between frames, the sides that a volume move
    scales may differ by a common factor.
    """
    lengths = convert_box_lengths(packing, packing.unit)
    length_tolerance = _SIZE_TOLERANCE
    if has_variable_volume or has_varying_box(packing):
        is_scaled = get_scaled_axes(packing.box.boundary)
        first_scaled_length = lengths[..., is_scaled][..., :1]
        lengths = lengths / np.where(is_scaled, first_scaled_length, 1)
        length_tolerance = _ASPECT_TOLERANCE
    length_rows = lengths.reshape(-1, lengths.shape[-1])
    particle_volumes = np.ravel(_compute_particle_volume(packing))
    has_same_box = np.allclose(length_rows, length_rows[0], length_tolerance, atol=0)
    has_same_volume = np.allclose(particle_volumes, particle_volumes[0], _SIZE_TOLERANCE, atol=0)
    return has_same_box and has_same_volume


def has_varying_box(packing: Packing) -> bool:
    """Whether the box differs between the frames of a chain, as it does at constant pressure."""
    lengths = packing.box._lengths
    has_frames_axis = lengths.ndim == 3
    return has_frames_axis and not np.allclose(lengths, lengths[:, :1], _SIZE_TOLERANCE, atol=0)


def describe_packing(packing: Packing) -> str:
    """A phrase such as "4 configurations of 32 spheres at fraction 0.3"."""
    particle_count, dim = packing._positions.shape[-2:]
    particle_name = ("rods", "disks", "spheres")[dim - 1]
    fraction = np.mean(packing.packing_fraction)
    description = f"{particle_count} {particle_name} at fraction {fraction:.6g}"
    if not packing.shape:
        return description
    return f"{' x '.join(map(str, packing.shape))} configurations of {description}"
