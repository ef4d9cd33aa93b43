"""The top view of one configuration, from plain arrays."""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection

from packlab_jax.core.boundary import Boundary, Periodic
from packlab_jax.core.fixed_point import wrap_positions
from packlab_jax.rendering.curve_plots import create_axes, format_axis_label

# In mean spacings. Particles in a larger view would be too small or too dark to distinguish.
_MAX_WIDTH = 80
_MAX_DEPTH = 6
_MAX_SHADED_PARTICLES = 8000


class _ShadingLayer(NamedTuple):
    """One of the stacked disks that shade a sphere. Lengths are in units of its radius."""

    radius: float
    offset: float  # toward the light, at the upper left
    whiteness: float


_FLAT_SHADING = [_ShadingLayer(1, 0, 0.0)]
_SPHERE_SHADING = [
    *_FLAT_SHADING,
    _ShadingLayer(0.8, 0.13, 0.14),
    _ShadingLayer(0.55, 0.27, 0.3),
    _ShadingLayer(0.25, 0.42, 0.55),
]
_LIGHT_DIRECTION = [-0.7, 0.7]


def plot_top_view(
    positions: Float[np.ndarray, "n d"],
    radii: Float[np.ndarray, " n"],
    lengths: Float[np.ndarray, " d"],
    species: Int[np.ndarray, " n"],
    periodic: Periodic,
    is_open: bool,
    unit: str,
    ax: Axes | None,
) -> Axes:
    """Draw the top layers of the box, or of one corner if it is large, on `ax` or on new axes.

    Color shows the species, deeper spheres are darker, and walls are thick lines.
    """
    ax = ax or create_axes()
    n, dim = positions.shape
    boundary = Boundary(periodic, is_open)
    spacing = np.prod(lengths ** (1 / dim)) / n ** (1 / dim)
    view_lengths = np.minimum(lengths, _MAX_WIDTH * spacing / (2 if dim == 1 else 1))[:2]
    centers = wrap_positions(positions, lengths, boundary)
    # 0 at the top of the box, and 1 at the bottom of the view.
    depths = (lengths[2] - centers[:, 2]) / (_MAX_DEPTH * spacing) if dim == 3 else np.zeros(n)

    top = np.flatnonzero(depths < 1)
    visible, view_centers = _find_visible_images(
        centers[top], radii[top], lengths, boundary, view_lengths
    )
    back_to_front = np.argsort(-depths[top[visible]], kind="stable")
    indices = top[visible[back_to_front]]
    view_centers = np.pad(view_centers[back_to_front], ((0, 0), (0, 2 - len(view_lengths))))
    colors = colormaps["tab10"](species[indices] % 10)[:, :3]
    colors *= np.clip(1 - 1.1 * depths[indices, None], 0.25, 1)
    is_shaded = dim == 3 and len(indices) < _MAX_SHADED_PARTICLES
    layers = _SPHERE_SHADING if is_shaded else _FLAT_SHADING
    _draw_particles(ax, view_centers, radii[indices], colors, layers)

    y_limits = (0, view_lengths[1]) if dim > 1 else (-2 * radii.max(), 2 * radii.max())
    ax.set(xlim=(0, view_lengths[0]), ylim=y_limits, aspect="equal")
    _draw_frame(ax, lengths, boundary, view_lengths, unit)
    return ax


def _find_visible_images(
    centers: Float[np.ndarray, "n d"],
    radii: Float[np.ndarray, " n"],
    lengths: Float[np.ndarray, " d"],
    boundary: Boundary,
    view_lengths: Float[np.ndarray, " axes"],
) -> tuple[Int[np.ndarray, " images"], Float[np.ndarray, "images axes"]]:
    """Return the particle index and center of each periodic image that extends into the view."""
    axis_shifts = [(-1, 0, 1) if is_periodic else (0,) for is_periodic in boundary.periodic[:2]]
    indices = []
    visible_centers = []
    for shift in itertools.product(*axis_shifts):
        images = centers[:, :2] + shift * lengths[:2]
        is_visible = (abs(images - view_lengths / 2) < view_lengths / 2 + radii[:, None]).all(1)
        indices.append(np.flatnonzero(is_visible))
        visible_centers.append(images[is_visible])
    return np.concatenate(indices), np.concatenate(visible_centers)


def _draw_particles(
    ax: Axes,
    centers: Float[np.ndarray, "n 2"],
    radii: Float[np.ndarray, " n"],
    colors: Float[np.ndarray, "n 3"],
    layers: list[_ShadingLayer],
) -> None:
    """Draw each particle as a stack of disks, of which only the outermost has an outline."""
    layer_radii = np.array([layer.radius for layer in layers])
    layer_offsets = np.array([layer.offset for layer in layers])
    whiteness = np.array([layer.whiteness for layer in layers])
    diameters = np.outer(2 * radii, layer_radii).ravel()
    disk_centers = centers[:, None] + np.outer(radii, layer_offsets)[..., None] * _LIGHT_DIRECTION
    brightness = colors.max(1)[:, None, None]
    face_colors = colors[:, None] + (1 - colors[:, None]) * whiteness[:, None] * brightness
    disks = EllipseCollection(
        diameters,
        diameters,
        0,
        units="xy",
        offsets=disk_centers.reshape(-1, 2),
        offset_transform=ax.transData,
        facecolors=face_colors.reshape(-1, 3),
        edgecolors="black",
        linewidths=np.resize(0.3 * (layer_radii == 1), len(diameters)),
        rasterized=True,
    )
    ax.add_collection(disks, autolim=False)


def _draw_frame(
    ax: Axes,
    lengths: Float[np.ndarray, " d"],
    boundary: Boundary,
    view_lengths: Float[np.ndarray, " axes"],
    unit: str,
) -> None:
    """Label the axes, and thicken each edge of the view that is a wall."""
    plot_axes = [(ax.xaxis, "x", "left", "right"), (ax.yaxis, "y", "bottom", "top")]
    for axis, view_length in enumerate(view_lengths):
        plot_axis, name, lower_edge, upper_edge = plot_axes[axis]
        format_axis_label(plot_axis, name, unit)
        if axis in boundary.bounded_axes and not boundary.is_open:
            ax.spines[lower_edge].set_linewidth(3)
            if view_length == lengths[axis]:
                ax.spines[upper_edge].set_linewidth(3)
    if boundary.dim == 1:
        ax.set_yticks([])
    if (view_lengths < lengths[:2]).any():
        ax.set_title("a corner of the box", fontsize="medium")
