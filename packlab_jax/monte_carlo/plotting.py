"""The four plotting methods of `PackingResult`. Their axes are in meters."""

from typing import TYPE_CHECKING, Any

import numpy as np

from packlab_jax.core.arguments import check_choice, check_count, check_number
from packlab_jax.monte_carlo.snapshot import Snapshot

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class PlottableSnapshot(Snapshot):
    """A `Snapshot` with PackLab's plots."""

    def plot_centers_3d(self, maximum_points_3d: int = 10_000, *, show: bool = True) -> "Figure":
        """Plot the sphere centers in three dimensions.

        Args:
            maximum_points_3d: The size of a random subset to plot if there are more centers;
                10,000 by default.
            show: Whether to call `pyplot.show`. The default is True.

        Returns:
            The matplotlib figure.

        Raises:
            ValueError: If `maximum_points_3d` is less than 1.

        Example:
            >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
            >>> sampler = pj.samplers.ConstantRadiusSampler(50 * pj.ureg.nm)
            >>> options = pj.monte_carlo.RSAOptions(maximum_spheres=20, random_seed=1)
            >>> result = pj.monte_carlo.RSASimulator(domain, sampler, options).run()
            >>> figure = result.plot_centers_3d(show=False)
        """
        max_points = check_count("maximum_points_3d", maximum_points_3d, minimum=1)
        points = _subsample_rows(self.sphere_configuration._positions, max_points)
        axes = _import_curve_plots().plot_centers(points, self._domain._sides, "m")
        return _finish_figure(axes, show)

    def plot_slice_2d(
        self,
        slice_axis: str = "z",
        slice_center_fraction: float = 0.5,
        slice_thickness_fraction: float = 0.08,
        maximum_circles_in_slice: int = 2500,
        *,
        show: bool = True,
    ) -> "Figure":
        """Draw a circle of full radius for each sphere whose center is in a slab.

        Args:
            slice_axis: The slab's normal: "x", "y" or "z" (the default).
            slice_center_fraction: The slab's center, as a fraction of the box length along
                `slice_axis`; 0.5 by default.
            slice_thickness_fraction: Its thickness, as a fraction of that length; 0.08 by default.
            maximum_circles_in_slice: The size of a random subset to draw if there are more
                circles; 2,500 by default.
            show: Whether to call `pyplot.show`. The default is True.

        Returns:
            The matplotlib figure.

        Raises:
            ValueError: If `slice_axis` is unknown, a fraction is outside [0, 1], or
                `maximum_circles_in_slice` is less than 1.

        Example:
            >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
            >>> sampler = pj.samplers.ConstantRadiusSampler(50 * pj.ureg.nm)
            >>> options = pj.monte_carlo.RSAOptions(maximum_spheres=20, random_seed=1)
            >>> result = pj.monte_carlo.RSASimulator(domain, sampler, options).run()
            >>> figure = result.plot_slice_2d("x", slice_thickness_fraction=0.5, show=False)
        """
        check_choice("slice_axis", slice_axis, ("x", "y", "z"))
        center = _read_fraction("slice_center_fraction", slice_center_fraction)
        thickness = _read_fraction("slice_thickness_fraction", slice_thickness_fraction)
        max_circles = check_count("maximum_circles_in_slice", maximum_circles_in_slice, minimum=1)
        spheres = self.sphere_configuration
        lengths = self._domain._sides
        axis = "xyz".index(slice_axis)
        offsets = spheres._positions[:, axis] / lengths[axis] - center
        if self._domain.use_periodic_boundaries:
            offsets -= np.rint(offsets)
        indices = _subsample_rows(np.flatnonzero(abs(offsets) <= thickness / 2), max_circles)
        axes = _import_curve_plots().plot_disks(
            np.delete(spheres._positions[indices], axis, 1),
            spheres._radii[indices],
            np.delete(lengths, axis),
            "xyz".replace(slice_axis, ""),
            "m",
        )
        axes.set_title(
            f"{len(indices):,} centres within {thickness * lengths[axis] / 2:.3g} m"
            f" of {slice_axis} = {center * lengths[axis]:.3g} m"
        )
        return _finish_figure(axes, show)

    def plot_radius_distribution(
        self, bins: int = 40, density: bool = True, alpha: float = 0.85, *, show: bool = True
    ) -> "Figure":
        """Plot a histogram of the radii.

        Args:
            bins: The number of bins; 40 by default.
            density: Whether to plot a probability density (the default), or else counts.
            alpha: The opacity of the bars; 0.85 by default.
            show: Whether to call `pyplot.show`. The default is True.

        Returns:
            The matplotlib figure.

        Example:
            >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
            >>> sampler = pj.samplers.ConstantRadiusSampler(50 * pj.ureg.nm)
            >>> options = pj.monte_carlo.RSAOptions(maximum_spheres=20, random_seed=1)
            >>> result = pj.monte_carlo.RSASimulator(domain, sampler, options).run()
            >>> figure = result.plot_radius_distribution(bins=10, show=False)
        """
        axes = _import_curve_plots().plot_size_histogram(
            self.sphere_configuration._radii, "m", bins=bins, density=density, alpha=alpha
        )
        return _finish_figure(axes, show)

    def plot_pair_correlation(
        self,
        n_bins: int = 80,
        maximum_pairs: int = 300_000,
        random_seed: int = 0,
        *,
        show: bool = True,
    ) -> "Figure":
        """Plot g(r) for each ordered pair of classes.

        Args:
            n_bins: The number of bins up to half the shortest box length; 80 by default.
            maximum_pairs: The most pairs to sample, 300,000 by default. 0 uses all pairs.
            random_seed: The seed for sampling pairs; 0 by default.
            show: Whether to call `pyplot.show`. The default is True.

        Returns:
            The matplotlib figure.

        Raises:
            ValueError: If there are fewer than two spheres. Invalid arguments raise as in
                `compute_partial_pair_correlation_function`.

        Example:
            >>> domain = pj.monte_carlo.PackingDomain(*[400 * pj.ureg.nm] * 3, True)
            >>> sampler = pj.samplers.ConstantRadiusSampler(50 * pj.ureg.nm)
            >>> options = pj.monte_carlo.RSAOptions(maximum_spheres=20, random_seed=1)
            >>> result = pj.monte_carlo.RSASimulator(domain, sampler, options).run()
            >>> figure = result.plot_pair_correlation(n_bins=10, show=False)
        """
        bin_centers, g = self.compute_partial_pair_correlation_function(
            n_bins=n_bins, maximum_pairs=maximum_pairs, random_seed=random_seed
        )
        curves = {f"classes {i} and {j}": g[i, j] for i, j in np.ndindex(g.shape[:2])}
        axes = _import_curve_plots().plot_pair_correlations(bin_centers.magnitude, curves, "m")
        return _finish_figure(axes, show)


def _read_fraction(name: str, value: Any) -> float:
    fraction = check_number(name, value)
    if not 0 <= fraction <= 1:
        raise ValueError(f"{name} is {value}; it must be from 0 to 1.")
    return fraction


def _subsample_rows(rows: np.ndarray, max_rows: int) -> np.ndarray:
    if len(rows) <= max_rows:
        return rows
    return np.random.default_rng(0).choice(rows, max_rows, replace=False)


def _import_curve_plots() -> Any:
    """Import the module on first use, because matplotlib takes most of a second to load."""
    from packlab_jax.rendering import curve_plots

    return curve_plots


def _finish_figure(axes: Any, show: bool) -> "Figure":
    if show:
        _import_curve_plots().pyplot.show()
    return axes.figure
