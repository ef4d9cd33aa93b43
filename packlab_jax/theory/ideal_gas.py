"""g(r) of an ideal gas in a bounded box: the effect of the boundaries alone."""

import functools

import numpy as np
from jaxtyping import Float, Shaped
from numpy.polynomial.legendre import leggauss

from packlab_jax.theory.array_arguments import AnyArray, use_highest_precision

_TABULATED_RATIOS = np.linspace(0, 1, 257)
_MAX_RADIUS_NODES = 16


@use_highest_precision
def compute_pooled_pair_correlation(
    bins: int,
    lengths: Float[AnyArray, " d"],
    radii: Float[AnyArray, " n"],
    members: Shaped[AnyArray, "species n"],
) -> Float[AnyArray, "species species bins"]:
    """Average `compute_pair_correlation` over all pairs of particles, for each pair of species.

    `members` is 1 where a particle belongs to a species. Radii are interpolated linearly between
    at most 16 of their values, so the cost is O(N), and a few distinct sizes are exact.
    The result is 1 where no pair is expected, so that a count can always be divided by it.
    """
    xp = radii.__array_namespace__()
    nodes, node_weights = _compute_radius_nodes(radii)
    node_counts = members @ node_weights.T
    self_pairs = xp.stack([members @ (node_weights * row[None]).T for row in node_weights], -1)
    g = compute_pair_correlation(bins, lengths, nodes)
    totals = xp.einsum("tl,slb->stb", node_counts, xp.tensordot(node_counts, g, 1))

    # Those totals include each particle paired with itself.
    identity = xp.eye(len(members), dtype=radii.dtype)
    species_sizes = members.sum(-1)
    totals -= identity[..., None] * xp.tensordot(self_pairs, g, 2)[None]
    pair_counts = (species_sizes[:, None] * (species_sizes[None] - identity))[..., None]
    return xp.where((totals > 0) & (pair_counts > 0), totals / xp.maximum(pair_counts, 1), 1)


def _compute_radius_nodes(
    radii: Float[AnyArray, " n"],
) -> tuple[Float[AnyArray, " nodes"], Float[AnyArray, "nodes n"]]:
    """Select evenly spread values of `radii`, and give each particle's linear weight on each."""
    xp = radii.__array_namespace__()
    thresholds = xp.minimum(xp.linspace(radii.min(), radii.max(), _MAX_RADIUS_NODES), radii.max())
    nodes = xp.where(radii[None] >= thresholds[:, None], radii[None], np.inf).min(-1)
    if xp is np:  # JAX needs a static shape, and so keeps duplicates
        nodes = np.unique(nodes)
    indices = xp.arange(len(nodes), dtype=radii.dtype)
    fractional_indices = xp.interp(radii, nodes, indices)
    return nodes, xp.maximum(1 - abs(fractional_indices[None] - indices[:, None]), 0)


def compute_pair_correlation(
    bins: int, lengths: Float[AnyArray, " d"], radii: Float[AnyArray, " classes"]
) -> Float[AnyArray, "classes classes bins"]:
    """Compute g(r), normalized as in a periodic box, of points that stay a radius from the walls.

    The bins span [0, 1], so `lengths` and `radii` are in units of their range. A periodic axis has
    infinite length, and an open box has radius 0. On a side L, radii a and b have a separation x
    with probability density (L - a - b - max(|x|, |a - b|)) / ((L - 2a)(L - 2b)), against 1/L if
    periodic. The result is the mean over each shell of the product of those ratios, which is valid
    up to the shortest L - a - b.
    """
    xp = radii.__array_namespace__()
    dim = len(lengths)
    r, shell_weights = _make_shell_quadrature(dim, bins)
    # The axes are (class of a, class of b, bin, quadrature node).
    r = r.astype(radii.dtype)[None, None]
    shell_weights = shell_weights.astype(radii.dtype)[None, None]
    a = radii[:, None, None, None]
    b = radii[None, :, None, None]
    scale = xp.maximum(r, abs(a - b))
    ratio = abs(a - b) / scale

    coefficients = [xp.ones_like(a + b)]  # of the polynomial Π(1 - (a + b + y) / L), by power of y
    accessible_fractions = 1
    for length in lengths:
        coefficients = [
            same_power * (1 - (a + b) / length) - lower_power / length
            for same_power, lower_power in zip([*coefficients, 0], [0, *coefficients], strict=True)
        ]
        accessible_fractions *= xp.maximum(1 - 2 * a / length, 0) * xp.maximum(
            1 - 2 * b / length, 0
        )
    means = _interpolate_rows(_compute_direction_means(dim).astype(radii.dtype), ratio)
    numerator = sum(coefficients[k] * scale**k * means[k] for k in range(dim + 1))
    g = xp.maximum(numerator, 0) / xp.where(accessible_fractions > 0, accessible_fractions, np.inf)
    return (g * shell_weights).sum(-1)


@use_highest_precision
def compute_open_box_coefficients(lengths: Float[AnyArray, " d"]) -> Float[AnyArray, " d+1"]:
    """Return the coefficients, by power of r, of the ideal gas's g(r) in an open box."""
    xp = lengths.__array_namespace__()
    means = _compute_direction_means(len(lengths))[:, 0].astype(lengths.dtype)
    return xp.poly(1 / lengths) * means


def _interpolate_rows(
    table: Float[np.ndarray, "rows ratios"], ratio: Float[AnyArray, "*shape"]
) -> list[Float[AnyArray, "*shape"]]:
    """Interpolate each row linearly. `_TABULATED_RATIOS` is uniform, so this needs no search."""
    xp = ratio.__array_namespace__()
    position = ratio * (len(_TABULATED_RATIOS) - 1)
    lower = xp.minimum(xp.floor(position), len(_TABULATED_RATIOS) - 2)
    index = lower.astype(np.int32)
    fraction = position - lower
    return [xp.take(row, index) + fraction * xp.take(np.diff(row), index) for row in table]


@functools.lru_cache
def _make_shell_quadrature(
    dim: int, bins: int
) -> tuple[Float[np.ndarray, "bins nodes"], Float[np.ndarray, "bins nodes"]]:
    """Return the distances and weights of a mean over each shell, exact for equal radii."""
    nodes, weights = leggauss(dim)
    r = (np.arange(bins)[:, None] + (nodes + 1) / 2) / bins
    weights = weights * r ** (dim - 1)
    return r, weights / weights.sum(-1, keepdims=True)


@functools.cache
def _compute_direction_means(dim: int) -> Float[np.ndarray, "powers ratios"]:
    """For each k up to `dim` and ratio t, average Π max(|uᵢ|, t) on k axes over unit vectors u."""
    nodes, node_weights = leggauss(32)
    angles = (nodes + 1) * np.pi / 4
    # A product quadrature over one orthant, built by adding one polar angle at a time.
    directions = np.ones((1, 1))
    weights = np.ones(1)
    for axis in range(dim - 1):
        old_components = np.kron(directions, np.sin(angles))
        new_component = np.resize(np.cos(angles), old_components.shape[1])
        directions = np.vstack([old_components, new_component])
        weights = np.kron(weights, node_weights * np.sin(angles) ** axis)
    clipped = np.maximum(directions, _TABULATED_RATIOS[:, None, None])
    return np.array([clipped[:, :k].prod(1) @ weights / weights.sum() for k in range(dim + 1)])
