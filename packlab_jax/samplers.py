"""Distributions of radii, for `pack` and for PackLab's `RSASimulator`.

Radii are all quantities or, for `pack` only, all plain numbers. With `bins` above zero, a drawn
radius is replaced by the center of its bin, and the bin's number is its class.
"""

import abc
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy
from jaxtyping import ArrayLike, Float, Int

from packlab_jax import units
from packlab_jax.core.arguments import check_count, check_number, check_positive, check_weights
from packlab_jax.units import Length, Unit

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "ConstantRadiusSampler",
    "DiscreteRadiusSampler",
    "LogNormalRadiusSampler",
    "NormalRadiusSampler",
    "RadiusSampler",
    "UniformRadiusSampler",
]

MAX_BINS = 2**20

Vector = Float[np.ndarray, " _"]
RadiusDraws = tuple[Float[np.ndarray, " n"], Int[np.ndarray, " n"]]  # radii and their classes


class RadiusSampler(abc.ABC):
    """The base class of distributions of radii. Probabilities are by number, not by volume.

    Attributes:
        unit: The unit of the first length that the sampler was given; None for plain numbers.
    """

    unit: Unit
    _bins: int

    @abc.abstractmethod
    def compute_quantiles(self, probabilities: Vector) -> RadiusDraws:
        """The inverse cumulative distribution: a radius in `unit`, and its class, for each."""

    @abc.abstractmethod
    def _compute_classes(self) -> tuple[Vector, Vector]:
        """The radius and the probability of each class."""

    @property
    def number_of_bins(self) -> int:
        """The number of classes, or 0 for continuous radii, which are all of class 0."""
        return self._bins

    def set_number_of_bins(self, bins: int) -> None:
        """Set the number of equal bins to whose centers a continuous distribution is rounded.

        A discrete distribution keeps one class for each of its radii, whatever `bins` is.

        Args:
            bins: From 0, which leaves radii continuous, to 2²⁰.

        Raises:
            ValueError: If `bins` is out of range.
            TypeError: If `bins` is not an integer.

        Example:
            >>> sampler = pj.samplers.UniformRadiusSampler(1.0, 2.0)
            >>> sampler.set_number_of_bins(4)
            >>> sampler.number_of_bins
            4
        """
        check_count("bins", bins, maximum=MAX_BINS)

    def draw(self, n: int, seed: int = 0) -> tuple[Length, Int[np.ndarray, " n"]]:
        """Draw `n` radii in random order, as `pack` does.

        The sample is stratified: one radius comes from each of n intervals of equal probability,
        so it follows the distribution far more closely than independent draws would. If n w is a
        whole number for every class weight w, each class gets exactly that many.

        Args:
            n: The number of radii.
            seed: The seed of the random numbers; 0 by default.

        Returns:
            The radii, in `unit`, and the class of each.

        Raises:
            ValueError: If `n` or `seed` is negative.
            TypeError: If `n` or `seed` is not an integer.

        Example:
            >>> radii, classes = pj.samplers.DiscreteRadiusSampler([2, 1], [1, 3]).draw(8)
            >>> np.bincount(classes).tolist()
            [2, 6]
        """
        n = check_count("n", n)
        rng = np.random.default_rng(check_count("seed", seed))
        radii, classes = self.compute_quantiles((rng.permutation(n) + rng.random()) / n)
        return units.attach_unit(radii, self.unit), classes

    def to_bins(self) -> tuple[Length, Vector]:
        """List the classes of the distribution.

        Returns:
            The radius of each class, in `unit`, and its probability.

        Raises:
            RuntimeError: If the radii are continuous, with no bins.

        Example:
            >>> pj.samplers.UniformRadiusSampler(1.0, 2.0, bins=2).to_bins()
            (array([1.25, 1.75]), array([0.5, 0.5]))
        """
        radii, weights = map(np.array, self._compute_classes())
        return units.attach_unit(radii, self.unit), weights

    def plot_histogram(
        self, ax: "Axes | None" = None, unit: Any = "nanometer", **bar_options: Any
    ) -> "Axes":
        """Plot the number fraction of each class as a bar chart.

        Args:
            ax: The matplotlib axes to draw on; new ones by default.
            unit: The unit of the radius axis, nanometers by default. It is ignored for plain
                numbers.
            **bar_options: Passed to matplotlib's `bar`.

        Returns:
            The axes.

        Raises:
            RuntimeError: If the radii are continuous, with no bins.

        Example:
            >>> from matplotlib.figure import Figure
            >>> sampler = pj.samplers.UniformRadiusSampler(1.0, 2.0, bins=4)
            >>> len(sampler.plot_histogram(Figure().subplots()).patches)
            4
        """
        from packlab_jax.rendering import curve_plots

        radii, weights = self.to_bins()
        if self.unit is None:
            return curve_plots.plot_size_classes(radii, weights, None, ax, **bar_options)
        radii = radii.to(unit)
        return curve_plots.plot_size_classes(
            radii.magnitude, weights, f"{radii.units:~P}", ax, **bar_options
        )

    def _read_lengths(self, **lengths: Length) -> list[float]:
        """Convert scalar lengths to floats in the unit of the first, and set `unit` to it."""
        magnitudes = {}
        given_units = {}
        for name, length in lengths.items():
            magnitudes[name], given_units[name] = units.split_unit(name, length)
        units.check_consistent_units(**given_units)
        self.unit = next(iter(given_units.values()))
        return [
            check_number(name, magnitudes[name]) * units.compute_conversion_factor(unit, self.unit)
            for name, unit in given_units.items()
        ]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} bins={self.number_of_bins}>"


class DiscreteRadiusSampler(RadiusSampler):
    """A list of radii: class k has `radii[k]`, with a probability proportional to `weights[k]`.

    Args:
        radii: The radius of each class [length].
        weights: The relative number of particles in each class.

    Raises:
        ValueError: If the lists differ in length, a radius is not above zero, a weight is negative
            or all weights are zero.
        TypeError: If the lengths mix quantities with plain numbers, or a unit is not a length.

    Example:
        >>> pj.samplers.DiscreteRadiusSampler([0.5, 0.3], weights=[1, 3]).to_bins()
        (array([0.5, 0.3]), array([0.25, 0.75]))
    """

    def __init__(self, radii: Length, weights: Float[ArrayLike, " classes"]) -> None:
        self._radii, self.unit = units.split_unit("radii", radii)
        weight_array = check_weights("weights", weights)
        if weight_array.shape != self._radii.shape:
            raise ValueError(
                f"radii has shape {self._radii.shape} and weights {weight_array.shape}; give"
                " two lists of one length."
            )
        check_positive("radii", self._radii)
        self._weights = weight_array / weight_array.sum()
        self._bins = len(weight_array)

    def compute_quantiles(self, probabilities: Vector) -> RadiusDraws:
        # The last class with a weight takes the remainder, whatever the rounding of the sum.
        last_class = np.flatnonzero(self._weights)[-1]
        classes = np.searchsorted(self._weights[:last_class].cumsum(), probabilities, side="right")
        return self._radii[classes], classes

    def _compute_classes(self) -> tuple[Vector, Vector]:
        return self._radii, self._weights


class ConstantRadiusSampler(DiscreteRadiusSampler):
    """One radius for all particles.

    Args:
        radius: The radius [length].
        bins: Accepted for compatibility with PackLab; there is always one class.

    Raises:
        ValueError: If `radius` is not one number above zero.
        TypeError: If the unit of `radius` is not a length.

    Example:
        >>> pj.samplers.ConstantRadiusSampler(0.5).draw(2)[0].tolist()
        [0.5, 0.5]
    """

    def __init__(self, radius: Length, bins: int = 0) -> None:
        [plain_radius] = self._read_lengths(radius=radius)
        check_positive("radius", plain_radius)
        self._radii = np.array([plain_radius])
        self._weights = np.ones(1)
        self._bins = 1
        self.set_number_of_bins(bins)


class _ContinuousSampler(RadiusSampler):
    """A distribution given by its CDF. Bins span [`_low`, `_high`], and `_high` clips radii."""

    _low: float
    _high: float

    @abc.abstractmethod
    def _compute_cdf(self, radii: Vector) -> Vector:
        """The cumulative distribution function, before clipping."""

    @abc.abstractmethod
    def _compute_inverse_cdf(self, probabilities: Vector) -> Vector:
        """The inverse of `_compute_cdf`."""

    def set_number_of_bins(self, bins: int) -> None:
        self._bins = check_count("bins", bins, maximum=MAX_BINS)

    def compute_quantiles(self, probabilities: Vector) -> RadiusDraws:
        probabilities = np.maximum(probabilities, 2.0**-40)  # 0 could give a radius of 0
        radii = np.minimum(self._compute_inverse_cdf(probabilities), self._high)
        if not self._bins:
            return radii, np.zeros(len(radii), int)
        edges, centers = self._compute_bins()
        classes = np.searchsorted(edges, radii, side="right")
        return centers[classes], classes

    def _compute_bins(self) -> tuple[Vector, Vector]:
        """The edges between adjacent bins, and the center of each bin."""
        points = np.linspace(self._low, self._high, 2 * self._bins + 1)
        return points[2:-1:2], points[1::2]

    def _compute_classes(self) -> tuple[Vector, Vector]:
        if not self._bins:
            raise RuntimeError("Continuous radii have no bins; call set_number_of_bins first.")
        edges, centers = self._compute_bins()
        lower_quartile, upper_quartile = self._compute_inverse_cdf(np.array([0.25, 0.75]))
        if lower_quartile < upper_quartile:
            cumulative = self._compute_cdf(edges)
        else:  # a distribution of zero width, whose CDF is a step
            cumulative = (lower_quartile < edges).astype(float)
        return centers, np.diff(cumulative, prepend=0, append=1)


class UniformRadiusSampler(_ContinuousSampler):
    """A uniform distribution between two radii.

    Args:
        minimum_radius: The lower limit [length].
        maximum_radius: The upper limit [length].
        bins: The number of equal bins, between the limits. The default, 0, leaves radii continuous.

    Raises:
        ValueError: Unless 0 < `minimum_radius` ≤ `maximum_radius`.
        TypeError: If the lengths mix quantities with plain numbers, or a unit is not a length.

    Example:
        >>> pj.samplers.UniformRadiusSampler(1.0, 2.0, bins=2).to_bins()[0].tolist()
        [1.25, 1.75]
    """

    def __init__(self, minimum_radius: Length, maximum_radius: Length, bins: int = 0) -> None:
        low, high = self._read_lengths(minimum_radius=minimum_radius, maximum_radius=maximum_radius)
        check_positive("minimum_radius", low)
        if high < low * (1 - 1e-12):  # equal lengths in two units may round apart
            raise ValueError(
                f"maximum_radius is {maximum_radius}; it must be at least {minimum_radius}."
            )
        self._low = low
        self._high = max(low, high)
        self.set_number_of_bins(bins)

    def _compute_cdf(self, radii: Vector) -> Vector:
        return (radii - self._low) / (self._high - self._low)

    def _compute_inverse_cdf(self, probabilities: Vector) -> Vector:
        return self._low + probabilities * (self._high - self._low)


class NormalRadiusSampler(_ContinuousSampler):
    """A normal distribution, truncated to positive radii.

    Args:
        mean: The mean before truncation [length].
        standard_deviation: The standard deviation before truncation [length].
        maximum_clip: Larger radii are clipped to it [length]. By default it is 5 standard
            deviations above the mean.
        bins: The number of equal bins, from 0 to the clip. The default, 0, leaves radii continuous.

    Raises:
        ValueError: If `mean` or `maximum_clip` is not above zero, or the deviation is negative.
        TypeError: If the lengths mix quantities with plain numbers, or a unit is not a length.

    Example:
        >>> pj.samplers.NormalRadiusSampler(0.5, 0.05).draw(100)[0].shape
        (100,)
    """

    def __init__(
        self,
        mean: Length,
        standard_deviation: Length,
        maximum_clip: Length | None = None,
        bins: int = 0,
    ) -> None:
        clip = {} if maximum_clip is None else {"maximum_clip": maximum_clip}
        self._mean, self._deviation, *given_clip = self._read_lengths(
            mean=mean, standard_deviation=standard_deviation, **clip
        )
        check_positive("mean", self._mean)
        if self._deviation < 0:
            raise ValueError(f"standard_deviation is {standard_deviation}; it must be 0 or more.")
        self._low = 0
        self._high = given_clip[0] if given_clip else self._mean + 5 * self._deviation
        check_positive("maximum_clip", self._high)
        # The probability of a negative radius, which the truncation removes.
        self._negative = scipy.special.ndtr(-self._mean / self._deviation) if self._deviation else 0
        self.set_number_of_bins(bins)

    def _compute_cdf(self, radii: Vector) -> Vector:
        untruncated_cdf = scipy.special.ndtr((radii - self._mean) / self._deviation)
        return (untruncated_cdf - self._negative) / (1 - self._negative)

    def _compute_inverse_cdf(self, probabilities: Vector) -> Vector:
        untruncated_cdf = self._negative + probabilities * (1 - self._negative)
        untruncated_cdf = np.minimum(untruncated_cdf, 1 - 2.0**-53)  # 1 would give infinity
        return self._mean + self._deviation * scipy.special.ndtri(untruncated_cdf)


class LogNormalRadiusSampler(_ContinuousSampler):
    """A log-normal distribution: ln r is normal, with mean ln `median_radius` and deviation ln s.

    Args:
        median_radius: The median [length].
        geometric_standard_deviation: The factor s, above 1. A value of 1.105 gives a
            polydispersity of 10%.
        maximum_radius_clip: Larger radii are clipped to it [length]. By default it is
            `median_radius` times s⁵.
        bins: The number of equal bins, from 0 to the clip. The default, 0, leaves radii continuous.

    Raises:
        ValueError: If a length is not above zero, or s is not above 1.
        TypeError: If the lengths mix quantities with plain numbers, or a unit is not a length.

    Example:
        >>> pj.samplers.LogNormalRadiusSampler(0.5, 1.1).draw(100)[0].shape
        (100,)
    """

    def __init__(
        self,
        median_radius: Length,
        geometric_standard_deviation: float,
        maximum_radius_clip: Length | None = None,
        bins: int = 0,
    ) -> None:
        clip = {} if maximum_radius_clip is None else {"maximum_radius_clip": maximum_radius_clip}
        self._median, *given_clip = self._read_lengths(median_radius=median_radius, **clip)
        check_positive("median_radius", self._median)
        spread = check_number("geometric_standard_deviation", geometric_standard_deviation)
        if spread <= 1:
            raise ValueError(
                f"geometric_standard_deviation is {spread}; it is a factor, and must be above 1."
            )
        self._low = 0
        self._high = given_clip[0] if given_clip else self._median * spread**5
        check_positive("maximum_radius_clip", self._high)
        self._deviation = np.log(spread)
        self.set_number_of_bins(bins)

    def _compute_cdf(self, radii: Vector) -> Vector:
        return scipy.special.ndtr(np.log(radii / self._median) / self._deviation)

    def _compute_inverse_cdf(self, probabilities: Vector) -> Vector:
        return self._median * np.exp(self._deviation * scipy.special.ndtri(probabilities))
