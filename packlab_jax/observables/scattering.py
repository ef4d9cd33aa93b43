"""The structure factor, averaged in shells over the wavevectors of the box.

A large system takes a non-uniform FFT, and a small one the direct sum. That visits only wavevectors
without a negative component, a cubic tile at a time. Over the sign changes of one, the mean of
|Σ exp(ik·r)|² is the sum of the squares of its 2ᵈ real `sum_waves`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Int32

from packlab_jax.core.boundary import Boundary
from packlab_jax.observables import settings
from packlab_jax.observables.base import AxisLabels, CurveObservable, SystemMetadata
from packlab_jax.observables.nonuniform_fft import FourierMesh, ModeBlock, reduce_mode_blocks
from packlab_jax.observables.wave_sums import Modes, sum_waves
from packlab_jax.states.state import State
from packlab_jax.xla.platforms import select_by_platform

_DEFAULT_WAVES_PER_SPACING = 2.5  # at k_max, which shows two peaks

_MAX_WAVEVECTORS = 1e11  # about an hour on a CPU

# Particles from which the FFT is faster at the default k_max. On a CPU it depends on the dimension.
_MIN_CPU_FFT_PARTICLES = {1: 1024, 2: 512, 3: 800}
_MIN_ACCELERATOR_FFT_PARTICLES = 2**16  # from counts of operations, not from timings

# Modes on each axis of a tile, by dimension.
_SMALL_TILE_SIZES = {1: 256, 2: 16, 3: 8}
_LARGE_TILE_SIZES = {1: 4096, 2: 64, 3: 16}
_MIN_PARTICLES_FOR_LARGE_TILES = 2048


def structure_factor(
    k_max: Any = None,
    *,
    bins: int = 200,
    by_species: bool | int = False,
    axes: Sequence[int] | None = None,
) -> CurveObservable:
    """S(k) = |Σ exp(ik·r)|² / N, averaged in equal shells over every k ≠ 0 that fits the box.

    From about 1,000 particles (65,536 on an accelerator), a non-uniform FFT computes the sums in
    time proportional to the number of wavevectors. Its error in a shell is up to about 3 × 10⁻⁴ of
    the larger of 1 and the value, and 10⁻⁵ of that below `k_max` / 2, in float64 too. Each Bragg
    peak also adds up to about 10⁻⁸ of its height to a few other wavevectors.

    Args:
        k_max: The end of the last shell [length⁻¹]. The default is 5π over the mean spacing. The
            limit is 10¹¹ wavevectors.
        bins: The number of shells, at most 65,536. The default is 200.
        by_species: True, or under `jit` the number of species, for Ashcroft and Langreth's
            Sᵢⱼ = Re nᵢnⱼ* / √(NᵢNⱼ), which tends to δᵢⱼ. The default is False.
        axes: The periodic axes along which k lies. The default is all, so walls require it.

    Returns:
        A dimensionless curve observable, shaped (bins,) or (species, species, bins). A shell that
        holds no wavevector is NaN. `x` is the mean |k| of each other shell.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is out of range. The limits that depend on the box are checked
            when the observable is used.

    Example:
        >>> state = pj.make_state([[1.0], [3.0]], 0.5, [4])  # the wavenumbers are π/2 and π
        >>> np.round(pj.observables.structure_factor(4, bins=2)(state), 3).tolist()
        [0.0, 2.0]
    """
    return _StructureFactor(
        k_max=settings.read_length("k_max", k_max),
        bins=settings.read_bins(bins),
        axes=settings.read_axes(axes),
        species=settings.read_by_species(by_species),
    )


@dataclasses.dataclass(frozen=True)
class _StructureFactor(CurveObservable):
    k_max: Any
    bins: int
    axes: tuple[int, ...] | None

    axis_labels = AxisLabels("k", "S(k)")
    depends_on_long_waves = True
    mesh_bytes_per_particle = 520  # in 3D, which needs the most
    differentiable_fields = ("radii",)  # wavevectors change shells with the box
    length_settings: ClassVar = {"k_max": -1}
    x_length_power = -1

    def check_system(self, system: SystemMetadata) -> None:
        if self.k_max is None:
            return
        sides = system.lengths[..., self._resolve_axes(system.boundary)].astype(float)
        max_modes = self.k_max / (2 * np.pi) * sides
        k_max_over_k_min = max_modes.max(-1).min()
        if k_max_over_k_min < 1 - 1e-6:
            raise ValueError(
                f"k_max is {self.k_max:g}, but the smallest k that fits the box is"
                f" {self.k_max / k_max_over_k_min:g}."
            )
        wavevector_count = _estimate_wavevector_count(max_modes).max()
        if wavevector_count > _MAX_WAVEVECTORS:
            raise ValueError(
                f"k_max is {self.k_max:g}, which takes {wavevector_count:.0e} wavevectors; the"
                f" limit is {_MAX_WAVEVECTORS:.0e}. Check its unit."
            )

    def get_axis_labels(self, dim: int) -> AxisLabels:
        if self.axes is None or len(self.axes) == dim:
            return self.axis_labels
        return self.axis_labels._replace(x=f"k along {settings.format_axes(self.axes)}")

    def compute_x(self, state: State) -> Float[Array, " bins"]:
        means = self._average_over_tiles(state, lambda _, norms: norms[..., None], 1)[0]
        centers = jnp.arange(self.bins, dtype=means.dtype) + 0.5  # for empty shells
        return jnp.where(means > 0, means, centers) * (self._resolve_k_max(state) / self.bins)

    def compute_values(self, state: State) -> Float[Array, "*species bins 1"]:
        particle_count = len(state.radii)
        dim = len(self._resolve_axes(state.boundary))

        def select_algorithm(min_fft_particles: int) -> Callable[[State], Array]:
            is_large = particle_count >= min_fft_particles
            return self._compute_means_by_fft if is_large else self._compute_means_directly

        # On a CPU, the arrays of all chains together would not fit the cache.
        cpu_program = sequential_vmap(select_algorithm(_MIN_CPU_FFT_PARTICLES[dim]))
        accelerator_program = select_algorithm(_MIN_ACCELERATOR_FFT_PARTICLES)
        means = select_by_platform(cpu_program, accelerator_program)(state)
        scales = lax.rsqrt(self.compute_species_weights(state).sum(-1))
        means = means.reshape(len(scales), len(scales), -1)
        factors = means * (scales[:, None] * scales[None])[..., None]
        return self.drop_species_axes(factors, 2)[..., None]

    def _compute_means_directly(self, state: State) -> Float[Array, "pairs bins"]:
        """The mean of Re nᵢnⱼ* in each shell, for each pair of species."""
        weights = self.compute_species_weights(state)
        grid = state.grid[self._resolve_axes(state.boundary)]

        def compute_intensities(modes: Modes, norms: Array) -> Array:
            sums = sum_waves(grid, weights, modes)
            products = sums[..., None] * sums[..., None, :]
            cosine_sine_axes = range(0, 2 * len(modes), 2)
            return products.sum(cosine_sine_axes).reshape(*norms.shape, -1)

        return self._average_over_tiles(state, compute_intensities, len(weights) ** 2)

    def _compute_means_by_fft(self, state: State) -> Float[Array, "pairs bins"]:
        """`_compute_means_directly`, by the non-uniform FFT."""
        grid = state.grid[self._resolve_axes(state.boundary)]
        dim, particle_count = grid.shape
        species_count = self.species or 1
        species = state.species if self.species else jnp.zeros_like(state.species)
        mesh = FourierMesh.from_system(
            particle_count, dim, species_count, _DEFAULT_WAVES_PER_SPACING
        )
        max_modes = self._compute_max_modes(state)

        def add_block(totals: Array, block: ModeBlock) -> Array:
            norms = self._compute_norms(block.modes, max_modes)
            real, imaginary = (
                part[..., None] * part[..., None, :] for part in (block.sums.real, block.sums.imag)
            )
            intensities = (real + imaginary).reshape(*norms.shape, -1)
            return totals + block.multiplicity * self._sum_in_shells(intensities, norms, 1)

        zeros = self._make_zero_totals(state, species_count**2)
        totals = reduce_mode_blocks(add_block, zeros, mesh, grid, species, max_modes)
        return _divide_by_counts(totals)

    def _average_over_tiles(
        self, state: State, compute_tile: Callable[[Modes, Array], Array], value_count: int
    ) -> Float[Array, "values bins"]:
        """The mean of `compute_tile` over the wavevectors of each shell; NaN if there is none.

        `compute_tile` takes the modes of a tile and its |k| in shell widths, and returns
        `value_count` values for each wavevector.
        """
        max_modes = self._compute_max_modes(state)
        is_large = len(state.radii) >= _MIN_PARTICLES_FOR_LARGE_TILES
        tile_size = (_LARGE_TILE_SIZES if is_large else _SMALL_TILE_SIZES)[len(max_modes)]
        tile_counts = (max_modes / tile_size).astype(jnp.int32) + 1

        def add_tile(tile_index: Array, totals: Array) -> Array:
            modes = [
                (tile_size * index).astype(jnp.uint32) + lax.iota(jnp.uint32, tile_size)
                for index in jnp.unravel_index(tile_index, tuple(tile_counts))
            ]
            float_modes = [axis_modes.astype(max_modes.dtype) for axis_modes in modes]
            norms = self._compute_norms(float_modes, max_modes)
            mesh = jnp.stack(jnp.meshgrid(*float_modes, indexing="ij"))
            multiplicities = jnp.minimum(mesh + 1, 2).prod(0)[..., None]  # 2 signs, except of 0

            def add_values() -> Array:
                values = compute_tile(modes, norms)
                return totals + self._sum_in_shells(values, norms, multiplicities)

            is_tile_in_range = norms.ravel()[0] < self.bins
            return lax.cond(is_tile_in_range, add_values, lambda: totals)

        zeros = self._make_zero_totals(state, value_count)
        tile_count = tile_counts.prod(dtype=jnp.int32)
        return _divide_by_counts(lax.fori_loop(jnp.int32(0), tile_count, add_tile, zeros))

    def _compute_max_modes(self, state: State) -> Float[Array, " axes"]:
        """`k_max` in periods of each side, or 0, which leaves all shells empty, past the limit."""
        sides = state.lengths[self._resolve_axes(state.boundary)]
        max_modes = lax.stop_gradient(self._resolve_k_max(state) / (2 * np.pi) * sides) * (1 + 2e-6)
        # What `check_system` rejects is NaN where the state is traced.
        is_affordable = _estimate_wavevector_count(max_modes) <= 1.1 * _MAX_WAVEVECTORS
        return jnp.where(is_affordable, max_modes, 0)

    def _compute_norms(
        self, modes: list[Float[Array, " _"]], max_modes: Float[Array, " axes"]
    ) -> Float[Array, "*tile"]:
        """|k| in shell widths, for each combination of the `modes` on each axis."""
        mesh = jnp.meshgrid(*modes, indexing="ij")
        squares = ((mode / limit) ** 2 for mode, limit in zip(mesh, max_modes, strict=True))
        return self.bins * jnp.sqrt(sum(squares))

    def _make_zero_totals(self, state: State, value_count: int) -> Float[Array, "bins totals"]:
        return jnp.zeros_like(state.grid, state.lengths.dtype, shape=(self.bins, value_count + 1))

    def _sum_in_shells(
        self, values: Float[Array, "*tile values"], norms: Float[Array, "*tile"], weights: Any
    ) -> Float[Array, "bins totals"]:
        """The weighted sum of `values` in each shell and, in a last column, that of `weights`."""
        # The index `bins` drops k = 0 and |k| > k_max.
        shells = jnp.where(norms > 0, jnp.minimum(norms, self.bins), self.bins).astype(jnp.int32)
        values = jnp.concatenate([values, jnp.ones_like(norms)[..., None]], -1)
        return _sum_by_shell(values * weights, shells, self.bins)

    def _resolve_axes(self, boundary: Boundary) -> np.ndarray:
        axes = settings.resolve_axes(self.axes, boundary)
        if not all(boundary.periodic[axis] for axis in axes):
            hint = "use density_profile"
            if periodic_axes := tuple(boundary.periodic_axes):
                hint = f"pass axes={periodic_axes} to measure along the walls, or {hint}"
            raise ValueError(f"structure_factor needs periodic axes; {hint}.")
        return axes

    def _resolve_k_max(self, state: State) -> Float[Array, ""]:
        if self.k_max is not None:
            return jnp.asarray(self.k_max, state.lengths.dtype)
        return 2 * np.pi * (_DEFAULT_WAVES_PER_SPACING / settings.compute_mean_spacing(state))


def _divide_by_counts(totals: Float[Array, "bins totals"]) -> Float[Array, "values bins"]:
    return totals.T[:-1] / totals.T[-1:]


def _sum_by_shell(
    values: Float[Array, "*tile values"], shells: Int32[Array, "*tile"], bins: int
) -> Float[Array, "bins values"]:
    """The sum of `values` in each shell. Indices from `bins` on are dropped."""

    def scatter_values(values: Array, shells: Array) -> Array:
        zeros = jnp.zeros_like(values, shape=(bins, values.shape[-1]))
        return zeros.at[shells].add(values, mode="drop")

    def reduce_masked_values(values: Array, shells: Array) -> Array:
        is_member = jnp.arange(bins, dtype=jnp.int32)[:, None, None] == shells.reshape(1, 1, -1)
        return jnp.where(is_member, values.reshape(shells.size, -1).T[None], 0).sum(-1)

    # A GPU's scatter would add in an arbitrary order, so it would not be reproducible.
    return select_by_platform(scatter_values, reduce_masked_values)(values, shells)


def _estimate_wavevector_count(max_modes: Any) -> Any:
    """The wavevectors in the box that bounds the last shell."""
    return (2 * max_modes + 1).prod(-1)
