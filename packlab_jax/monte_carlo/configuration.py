"""PackLab's set of spheres, which has no box."""

from typing import Self

import numpy as np
from jaxtyping import ArrayLike, Float, Int, Integer

from packlab_jax.core.arguments import raise_if_invalid
from packlab_jax.core.geometry import compute_ball_volume
from packlab_jax.monte_carlo.arguments import (
    attach_meters,
    check_type,
    read_count,
    read_flag,
    read_meters,
)
from packlab_jax.monte_carlo.domain import PackingDomain
from packlab_jax.monte_carlo.pair_correlation import (
    PairCorrelation,
    apply_wall_correction,
    compute_pair_correlation,
)
from packlab_jax.states.validation import list_value_requirements
from packlab_jax.units import Length

DEFAULT_MAX_PAIRS = 1_000_000


class PackingConfiguration:
    """The centers, radii and class labels of some spheres. Construct one with `from_arrays`.

    Example:
        >>> positions = [[0, 0, 0], [200, 0, 0]] * pj.ureg.nm
        >>> radii = [50, 30] * pj.ureg.nm
        >>> spheres = pj.monte_carlo.PackingConfiguration.from_arrays(positions, radii, [0, 1])
        >>> spheres.count, spheres.classes_index
        (2, [0, 1])
    """

    # Lengths are in meters. The arrays are replaced but never modified in place, so a shallow copy
    # is a snapshot.
    __slots__ = ("_classes", "_positions", "_radii")

    def __init__(
        self,
        positions_m: Float[np.ndarray, "n 3"],
        radii_m: Float[np.ndarray, " n"],
        classes: Int[np.ndarray, " n"],
    ) -> None:
        self._positions = positions_m
        self._radii = radii_m
        self._classes = classes

    @classmethod
    def from_arrays(
        cls, positions: Length, radii: Length, classes_index: Integer[ArrayLike, " n"]
    ) -> Self:
        """Validate and copy the arrays of N ≥ 0 spheres. Overlaps are not checked.

        Args:
            positions: The centers, as a quantity of shape (N, 3).
            radii: The radii, as a quantity of shape (N,).
            classes_index: A non-negative integer label for each sphere.

        Returns:
            A configuration that shares no array with the caller.

        Raises:
            TypeError: If a length has no unit, or the labels are not integers.
            ValueError: If the shapes disagree, a value is not finite, a radius is not positive, or
                a label is out of range.

        Example:
            >>> positions = [[0, 0, 0], [200, 0, 0]] * pj.ureg.nm
            >>> radii = [50, 30] * pj.ureg.nm
            >>> spheres = pj.monte_carlo.PackingConfiguration.from_arrays(positions, radii, [0, 1])
            >>> spheres
            <PackingConfiguration spheres=2>
        """
        positions_m = read_meters("positions", positions)
        radii_m = read_meters("radii", radii)
        classes = np.asarray(classes_index)
        if classes.size and classes.dtype.kind not in "iu":
            raise TypeError(f"classes_index has dtype {classes.dtype}; it must hold integers.")
        _check_shapes(positions_m.shape, radii_m.shape, classes.shape)
        placeholder_lengths = np.ones(3)
        requirements = list_value_requirements(positions_m, radii_m, placeholder_lengths, classes)
        for name, values, is_invalid, description in requirements:
            argument_name = name.replace("species", "classes_index")
            raise_if_invalid(argument_name, values, is_invalid, description)
        return cls(positions_m, radii_m, classes.astype(np.int64))

    @property
    def positions(self) -> Length:
        """A copy of the centers, as a quantity of shape (N, 3) in meters."""
        return attach_meters(self._positions)

    @property
    def radii(self) -> Length:
        """A copy of the radii, as a quantity of shape (N,) in meters."""
        return attach_meters(self._radii)

    @property
    def classes_index(self) -> list[int]:
        """Each sphere's class label."""
        return self._classes.tolist()

    @property
    def count(self) -> int:
        """The number of spheres."""
        return len(self._radii)

    @property
    def number_of_classes(self) -> int:
        """The largest label plus one."""
        return int(self._classes.max(initial=-1)) + 1

    def total_sphere_volume(self) -> Length:
        """Compute Σ 4πr³/3.

        Returns:
            A quantity in m³.

        Example:
            >>> positions = [[0, 0, 0], [200, 0, 0]] * pj.ureg.nm
            >>> radii = [50, 30] * pj.ureg.nm
            >>> spheres = pj.monte_carlo.PackingConfiguration.from_arrays(positions, radii, [0, 1])
            >>> round(spheres.total_sphere_volume().m_as("nm**3"))
            636696
        """
        return attach_meters(self._compute_volumes().sum(), power=3)

    def compute_partial_pair_correlation_function(
        self,
        domain: PackingDomain,
        n_bins: int,
        maximum_pairs: int = DEFAULT_MAX_PAIRS,
        random_seed: int = 0,
        edge_correction: bool = True,
    ) -> tuple[Float[np.ndarray, " bins"], Float[np.ndarray, "classes classes bins"]]:
        """Compute g(r) for each pair of classes, up to half the shortest box length.

        Counts are normalized by Nᵢ(Nᵢ - 1) within a class, and by NᵢNⱼ between classes.

        Args:
            domain: The box that holds the spheres.
            n_bins: The number of equal bins.
            maximum_pairs: The most pairs to sample, 10⁶ by default. 0 uses all pairs.
            random_seed: The seed for sampling pairs. Here the default, 0, is reproducible too.
            edge_correction: Whether, between walls, to divide by g of an ideal gas whose centers
                each stay one radius from the walls. The default is True.

        Returns:
            The bin centers, as plain numbers in meters, and g of shape (classes, classes, bins).

        Raises:
            TypeError: If an argument has the wrong type, or a count or seed is negative.
            RuntimeError: If `n_bins` is 0, as in PackLab.
            ValueError: If there are fewer than two spheres, or g would not fit in memory.

        Example:
            >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
            >>> positions = [[0, 0, 0], [200, 0, 0]] * pj.ureg.nm
            >>> radii = [50, 30] * pj.ureg.nm
            >>> spheres = pj.monte_carlo.PackingConfiguration.from_arrays(positions, radii, [0, 1])
            >>> centers, g = spheres.compute_partial_pair_correlation_function(domain, n_bins=5)
            >>> g.shape
            (2, 2, 5)
        """
        correlation = self._compute_pair_correlation(
            domain, self.number_of_classes, n_bins, maximum_pairs, random_seed, edge_correction
        )
        return correlation.bin_centers, correlation.g

    def _compute_pair_correlation(
        self,
        domain: PackingDomain,
        class_count: int,
        n_bins: int,
        maximum_pairs: int,
        random_seed: int,
        edge_correction: bool,
    ) -> PairCorrelation:
        """Validate the arguments and compute g(r). A `class_count` of 1 pools all classes."""
        check_type("domain", domain, PackingDomain)
        # PackLab raises TypeError for a negative or non-integer n_bins, and RuntimeError for 0.
        bin_count = read_count("n_bins", n_bins, TypeError)
        read_count("n_bins", bin_count, RuntimeError, minimum=1)
        max_pairs = read_count("maximum_pairs", maximum_pairs, TypeError) or None
        seed = read_count("random_seed", random_seed, TypeError)
        if self.count < 2:
            raise ValueError(f"g(r) requires at least two spheres, but count is {self.count}.")
        should_correct = read_flag("edge_correction", edge_correction)
        classes = self._classes if class_count > 1 else np.zeros_like(self._classes)
        correlation = compute_pair_correlation(
            self._positions,
            classes,
            domain._sides,
            domain._boundary,
            class_count=class_count,
            bin_count=bin_count,
            max_pairs=max_pairs,
            seed=seed,
        )
        if should_correct and not domain.use_periodic_boundaries:
            return apply_wall_correction(correlation, self._radii, classes, domain._sides)
        return correlation

    def _compute_volumes(self) -> Float[np.ndarray, " n"]:
        return compute_ball_volume(3) * self._radii**3

    def __repr__(self) -> str:
        return f"<PackingConfiguration spheres={self.count}>"


def _check_shapes(
    positions_shape: tuple[int, ...], radii_shape: tuple[int, ...], classes_shape: tuple[int, ...]
) -> None:
    if (
        len(radii_shape) != 1
        or positions_shape != (*radii_shape, 3)
        or classes_shape != radii_shape
    ):
        raise ValueError(
            f"positions, radii and classes_index have shapes {positions_shape}, {radii_shape}"
            f" and {classes_shape}; they must be (N, 3), (N,) and (N,)."
        )
