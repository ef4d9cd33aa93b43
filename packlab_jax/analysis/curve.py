"""An estimate at many points."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from packlab_jax.core.arguments import has_units
from packlab_jax.observables.base import AxisLabels
from packlab_jax.stats.estimate import Estimate

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True)
class Curve(Estimate):
    """An `Estimate` whose last axis runs over `x`. Each interval covers its own point only.

    Attributes:
        x: The coordinates of the points, such as r [length] or k [length⁻¹].
        names: The labels of the two axes of a plot.

    Example:
        >>> rods = pj.Packing([[1.0], [2.5]], 0.5, pj.Box([4]))
        >>> pj.measure(rods, pj.observables.pair_correlation(bins=2)).x.tolist()
        [0.5, 1.5]
    """

    x: Any
    names: AxisLabels = dataclasses.field(repr=False)

    def plot(self, ax: "Axes | None" = None, theory: Callable[[Any], Any] | None = None) -> "Axes":
        """Plot the means with their 95% intervals.

        Args:
            ax: The matplotlib axes to draw on. The default is those of a new figure.
            theory: A function of `x` to draw as a line. The default is none.

        Returns:
            The axes. If there are no intervals, their legend gives the `status`.

        Example:
            >>> rods = pj.Packing([[1.0], [2.5]], 0.5, pj.Box([4]))
            >>> pj.measure(rods, pj.observables.pair_correlation(bins=2)).plot().get_ylabel()
            'g(r)'
        """
        from packlab_jax.rendering import curve_plots

        x, x_unit = _split_unit_symbol(self.x)
        mean, y_unit = _split_unit_symbol(self.mean)
        half_widths = None
        note = None
        if self.interval is None:
            note = self.status.value
        else:
            upper_limits, _ = _split_unit_symbol(self.interval[1])
            half_widths = upper_limits - mean
        expected: Any = None if theory is None else theory(self.x)
        if has_units(expected) and has_units(self.mean):
            expected = expected.m_as(str(self.mean.units))
        labels = ((self.names.x, x_unit), (self.names.y, y_unit))
        return curve_plots.plot_curve(x, mean, half_widths, expected, labels, note, ax)


def _split_unit_symbol(value: Any) -> tuple[np.ndarray, str | None]:
    return (value.magnitude, f"{value.units:~P}") if has_units(value) else (value, None)
