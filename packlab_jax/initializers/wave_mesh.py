"""The long waves of one configuration, by a particle-mesh transform in NumPy."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from packlab_jax.core.boundary import Boundary

_MAX_PHASE_PER_CELL = 0.7  # radians; aliasing then adds under 10⁻³ to a variance


class _Corner(NamedTuple):
    """One of the 2ᵈ mesh nodes around each particle."""

    sides: tuple[int, ...]  # on each axis, 0 for the node below the particle and 1 for that above
    node_indices: Int[np.ndarray, " n"]  # into the flattened mesh
    axis_weights: list[Float[np.ndarray, " n"]]  # of linear interpolation


class WaveMesh:
    """Real orthonormal waves: Hartley waves on a periodic axis, and cosines between walls.

    Attributes:
        lengths: The sides of the box.
        boundary: Its boundary conditions.
        shape: The number of mesh nodes, and so of waves, on each axis.
        wavenumbers: |k| of each wave, an array of that shape.
        mask: Which waves have |k| up to `max_wavenumber`, and zero mean in equilibrium.
    """

    def __init__(
        self, lengths: Float[np.ndarray, " d"], boundary: Boundary, max_wavenumber: float
    ) -> None:
        self.lengths = lengths
        self.boundary = boundary
        fundamentals = 2 * np.pi / boundary.compute_periods(lengths)
        node_counts = np.ceil(lengths * max_wavenumber / _MAX_PHASE_PER_CELL).astype(int)
        self.shape = tuple(np.where(fundamentals <= max_wavenumber, node_counts, 1).tolist())

        squared_wavenumbers = np.zeros(self.shape)
        has_zero_mean = np.zeros(self.shape, bool)
        self._window = np.ones(self.shape)  # the transform of the linear interpolation kernel
        for axis, indices in enumerate(np.indices(self.shape, sparse=True)):
            node_count = self.shape[axis]
            if boundary.periodic[axis]:
                harmonics = np.minimum(indices, node_count - indices)
                cycles_per_cell = harmonics / node_count
                has_zero_mean |= harmonics > 0
            else:
                harmonics = indices
                cycles_per_cell = harmonics / node_count / 2
                has_zero_mean |= harmonics % 2 == 1  # layering at two walls biases even cosines
            squared_wavenumbers += (harmonics * fundamentals[axis]) ** 2
            self._window *= np.sinc(cycles_per_cell) ** 2
        self.wavenumbers = np.sqrt(squared_wavenumbers)
        self.mask = has_zero_mean & (self.wavenumbers <= max_wavenumber)

    def compute_amplitudes(
        self,
        positions: Float[np.ndarray, "n d"],
        weights: Float[np.ndarray, "fields n"],
        particle_count: int | None = None,
    ) -> Float[np.ndarray, "fields waves"]:
        """Return the amplitudes of the waves in `mask`, for each row of particle `weights`.

        In an ideal gas their variance is the mean squared weight. If `positions` are a subset of
        `particle_count` particles, the result is that subset's contribution to the sum.
        """
        node_count = self.mask.size
        density = np.zeros((len(weights), node_count))
        for corner in self._iterate_corners(positions):
            node_weights = functools.reduce(np.multiply, corner.axis_weights)
            density += [
                np.bincount(corner.node_indices, node_weights * row, node_count) for row in weights
            ]
        spectrum = self._transform_fields(density.reshape(-1, *self.shape), is_inverse=False)
        normalization = np.sqrt(node_count / (particle_count or len(positions)))
        return (spectrum / self._window)[:, self.mask] * normalization

    def compute_displacements(
        self,
        positions: Float[np.ndarray, "n d"],
        weights: Float[np.ndarray, "fields n"],
        changes: Float[np.ndarray, "fields waves"],
    ) -> Float[np.ndarray, "n d"]:
        """Return the smooth displacements that add `changes` to the amplitudes, to first order.

        Particle i moves by Σ wᵢ ∇ψ, summed over the fields, where ψ solves Poisson's equation for
        that field's change. The rows of `weights` must be orthonormal.
        """
        spectrum = np.zeros((len(weights), *self.shape))
        spectrum[:, self.mask] = (
            changes * self._window[self.mask] / self.wavenumbers[self.mask] ** 2
        )
        spectrum *= np.sqrt(self.mask.size / len(positions))
        potentials = self._transform_fields(spectrum, is_inverse=True).reshape(len(weights), -1)
        gradient = np.zeros(positions.shape[::-1])
        for corner in self._iterate_corners(positions):
            potential = np.einsum("fn,fn->n", weights, potentials.take(corner.node_indices, 1))
            for axis, side in enumerate(corner.sides):
                slope = 2 * side - 1  # the derivative of this axis's interpolation weight
                other_weights = corner.axis_weights[:axis] + corner.axis_weights[axis + 1 :]
                gradient[axis] += functools.reduce(np.multiply, other_weights, slope * potential)
        return gradient.T * self.shape / self.lengths

    def _iterate_corners(self, positions: Float[np.ndarray, "n d"]) -> Iterator[_Corner]:
        """Yield the corners of each particle's mesh cell, one at a time to limit memory."""
        index_offsets = []  # both lists are indexed by [axis][side]
        weights = []
        for axis, node_count in enumerate(self.shape):
            coordinates = positions[:, axis] * (node_count / self.lengths[axis]) - 0.5
            lower_nodes = np.floor(coordinates).astype(int)
            nodes = np.stack([lower_nodes, lower_nodes + 1])
            if self.boundary.periodic[axis]:
                nodes %= node_count
            else:
                nodes = nodes.clip(0, node_count - 1)
            index_offsets.append(nodes * math.prod(self.shape[axis + 1 :]))
            upper_weights = coordinates - lower_nodes
            weights.append([1 - upper_weights, upper_weights])
        for sides in itertools.product((0, 1), repeat=len(self.shape)):
            offsets = [index_offsets[axis][side] for axis, side in enumerate(sides)]
            axis_weights = [weights[axis][side] for axis, side in enumerate(sides)]
            yield _Corner(sides, functools.reduce(np.add, offsets), axis_weights)

    def _transform_fields(
        self, fields: Float[np.ndarray, "fields *mesh"], is_inverse: bool
    ) -> Float[np.ndarray, "fields *mesh"]:
        """Transform from mesh nodes to waves, or back. The Hartley transform is its own inverse."""
        for axis, is_periodic in enumerate(self.boundary.periodic, 1):
            if is_periodic:
                spectrum = scipy.fft.fft(fields, axis=axis, norm="ortho")
                fields = spectrum.real - spectrum.imag
            else:
                cosine_transform = scipy.fft.idct if is_inverse else scipy.fft.dct
                fields = cosine_transform(fields, axis=axis, norm="ortho")
        return fields
