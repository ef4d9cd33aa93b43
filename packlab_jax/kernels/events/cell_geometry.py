"""What stays fixed during a sweep of event chains: the cells, and each particle's bounds.

A particle is reflected at the faces of the bin that lists it, so the cell list stays valid however
often it moves. The cells are shifted at random for each sweep, independently of the configuration.
Their faces are then just further hard walls, and leave the equilibrium unchanged.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, UInt32

from packlab_jax.core.geometry import CONTACT_MARGIN, Metric
from packlab_jax.neighbors.cell_grid import to_length_fractions
from packlab_jax.neighbors.cell_lists import CellList
from packlab_jax.neighbors.hierarchy import Hierarchy
from packlab_jax.neighbors.images import Images
from packlab_jax.neighbors.size_levels import SizeLevels, group_by_size, select_by_level
from packlab_jax.states.state import State
from packlab_jax.xla.arithmetic import compute_reciprocal, multiply_high, prevent_fma
from packlab_jax.xla.scalar_loops import get_element

# The distance across the columns, in step sizes, that one collision search covers at least.
_MIN_FLIGHT_STEPS = 3
# In largest radii of a level. Thinner bins would shorten the runs, but each reflection undoes some
# of a chain's progress.
_MIN_BIN_THICKNESS = 1.004
# In grid units, for each axis that a particle can slide along. Rounding a flight takes under 2.
_ROUNDING_MARGIN = 8


class CellBounds(NamedTuple):
    """The lowest and highest coordinates that each center may reach during the sweep."""

    low: UInt32[Array, "d *n"]
    high: UInt32[Array, "d *n"]
    wall_flags: UInt32[Array, "d *n"]  # bit 0 if `low` is at a wall; bit 1 if `high` is


class FlightImages(NamedTuple):
    """The periodic images that a flight can reach."""

    shifts: Float32[Array, "d shifts"]  # from the nearest image; the first is zero
    shift_count: UInt32[Array, ""]  # of `shifts` that are in use
    max_nearest_contact: Float32[Array, ""]  # up to this contact distance, the nearest suffices


class EventCellGeometry(NamedTuple):
    """The cells of one sweep. Coordinates are shifted with the cells; lengths are in grid units."""

    metric: Metric
    hierarchy: Hierarchy
    levels: SizeLevels
    radii: Float32[Array, " n"]  # padded against rounding
    max_flights: UInt32[Array, " d"]  # the distance that one search covers, in grid spacings
    images: FlightImages

    @classmethod
    def from_state(cls, state: State, step_size: Float32[Array, ""]) -> "EventCellGeometry":
        """Size the cells for the particles of `state` and for flights of a few steps."""
        boundary = state.boundary
        metric = Metric.from_lengths(state.lengths, boundary)
        box_lengths = metric.compute_box_lengths(boundary)
        radii = metric.pad_radii(state.radii)
        margin = _ROUNDING_MARGIN * (boundary.dim - 1) * metric.axis_scales.max()
        radii = radii + (radii * CONTACT_MARGIN + margin)
        step = metric.to_grid_units(step_size)
        min_flight = prevent_fma(_MIN_FLIGHT_STEPS * step)
        levels = group_by_size(radii, radii, box_lengths)
        thicknesses = jnp.maximum(_MIN_BIN_THICKNESS * levels.max_extents, 2 * step)
        max_bins = (box_lengths[-1] * compute_reciprocal(thicknesses)).astype(jnp.uint32)
        reach = levels.typical_reach + min_flight / 2
        hierarchy = Hierarchy.from_levels(
            metric, boundary, levels._replace(typical_reach=reach), max_bins
        )
        flights, images = _limit_flights(hierarchy, levels, box_lengths, min_flight)
        max_flights = (flights * compute_reciprocal(metric.axis_scales)).astype(jnp.uint32)
        return cls(metric, hierarchy, levels, radii, jnp.maximum(max_flights, 2), images)

    def compute_bounds(self, grid: UInt32[Array, "d n"], shift: UInt32[Array, " d"]) -> CellBounds:
        """The part of its bin in which each center is clear of the walls.

        `grid` includes the `shift` of the cells, so the low wall of the box is at `shift`.
        """
        cell_grid = self.hierarchy.get_particle_grids(self.levels.particle_levels)
        margins = self.metric.to_axis_units(self.radii).astype(jnp.int32)
        lows = []
        highs = []
        wall_flags = []
        for axis, is_periodic in enumerate(cell_grid.boundary.periodic):
            offset = cell_grid.compute_cell_offset(grid, axis)
            box_length = np.uint32(2**32 - 1 if is_periodic else 2**31 - 1)
            cell_lengths = box_length // self.hierarchy.get_cell_counts(axis)
            cell_length = select_by_level(cell_lengths, self.levels.particle_levels)
            clearances = [multiply_high(offset, cell_length), multiply_high(~offset, cell_length)]
            flags = offset * 0
            height = grid[axis] - shift[axis]
            wall_distances = [] if is_periodic else [height, np.uint32(2**31) - height]
            for side, distance in enumerate(wall_distances):
                gap = jnp.maximum(distance.view(jnp.int32) - margins[axis], 0).view(jnp.uint32)
                flags |= (gap <= clearances[side]).astype(jnp.uint32) << side
                clearances[side] = jnp.minimum(clearances[side], gap)
            lows.append(grid[axis] - clearances[0])
            highs.append(grid[axis] + clearances[1])
            wall_flags.append(flags)
        return CellBounds(jnp.stack(lows), jnp.stack(highs), jnp.stack(wall_flags))

    def list_constants(self, bounds: CellBounds) -> UInt32[Array, "rows n"]:
        """The `ParticleConstants` of all particles in one array, so that one read gives them."""
        fractions = to_length_fractions(self.radii, self.metric, self.hierarchy.boundary)
        return jnp.vstack([*bounds, *fractions, self.radii.view(jnp.uint32)])


class ParticleConstants(NamedTuple):
    """What does not change for one particle during the sweep."""

    bounds: CellBounds  # of that particle alone
    radius_fractions: UInt32[Array, " d"]  # of each box length
    radius: Float32[Array, ""]

    @classmethod
    def from_column(cls, column: UInt32[Array, " rows"]) -> "ParticleConstants":
        """Unpack one column of `list_constants`."""
        low, high, wall_flags, radius_fractions = jnp.split(column[:-1], 4)
        return cls(
            CellBounds(low, high, wall_flags), radius_fractions, column[-1].view(jnp.float32)
        )


class EventSweepInputs(NamedTuple):
    """The event chains of one sweep, and everything that they do not change."""

    geometry: EventCellGeometry
    cells: CellList
    constants: UInt32[Array, "rows n"]  # from `list_constants`
    first_particles: UInt32[Array, " chains"]  # the particle that begins each event chain
    duration: Float32[Array, ""]  # of each event chain, in grid units at unit speed


def _limit_flights(
    hierarchy: Hierarchy,
    levels: SizeLevels,
    box_lengths: Float32[Array, " d"],
    min_flight: Float32[Array, ""],
) -> tuple[Float32[Array, " d"], FlightImages]:
    """For each axis, the longest flight that one search covers; and the images that it can reach.

    The flight of a typical particle should stay within one block of the smallest level. Nor should
    a flight reach any image but the nearest: of any pair, or else of a typical particle and any
    other, or else of two typical ones. A limit that would make flights too short is dropped.
    """
    boundary = hierarchy.boundary
    last_level = levels.level_count - 1
    shape = jnp.stack(hierarchy.get_grid(last_level).shape)
    contact = levels.typical_reach + get_element(levels.max_extents, last_level)
    cell_lengths = prevent_fma(0.997 * box_lengths * compute_reciprocal(shape.astype(jnp.float32)))
    is_transverse = np.arange(boundary.dim) < boundary.dim - 1  # columns run along the last axis
    column_limits = jnp.maximum(cell_lengths - 2 * contact, min_flight)
    flights = jnp.where(is_transverse & (shape > 2), column_limits, box_lengths)
    flights = jnp.minimum(flights, box_lengths / 4)

    half_periods = jnp.where(np.array(boundary.periodic), prevent_fma(0.499 * box_lengths), jnp.inf)
    min_flights = jnp.minimum(flights, jnp.minimum(min_flight, box_lengths / 16))
    max_contact = 2 * levels.max_extents[0]
    for each in max_contact, levels.typical_reach + levels.max_extents[0], contact:
        nearest_limits = half_periods - each
        flights = jnp.where(
            nearest_limits < min_flights, flights, jnp.minimum(flights, nearest_limits)
        )
    needs_images = half_periods - max_contact < flights
    max_nearest_contact = jnp.where(needs_images, half_periods - flights, jnp.inf).min()
    images = Images(list(jnp.where(needs_images, jnp.int32(3), 1)), list(box_lengths))
    return flights, FlightImages(*images.list_shifts(), max_nearest_contact)
