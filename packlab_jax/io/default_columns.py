"""The column order assumed without a header, x y z radius, and tests of that assumption."""

import numpy as np
from jaxtyping import Float

from packlab_jax.io.columns import AXES, COLUMNS_HINT, ColumnNames

DEFAULT_NAMES = (*AXES, "radius")

_SAMPLE_SIZE = 64
_MAX_ENCLOSED_FRACTION = 0.75  # random centers at a packing fraction of 0.64 give 0.47


def get_default_names(width: int) -> ColumnNames:
    if width not in (3, 4):
        raise ValueError(f"the {width} columns have no header that names x and y; {COLUMNS_HINT}")
    return DEFAULT_NAMES[:width]


def check_default_order(
    positions: Float[np.ndarray, "n 3"], radii: Float[np.ndarray, " n"] | None
) -> None:
    """Raise if values that were read in the default order contradict that order."""
    first_column = positions[:, 0]
    last_column = positions[:, -1] if radii is None else radii
    is_consecutive = len(first_column) > 2 and (np.diff(first_column) == 1).all()
    is_index = is_consecutive and first_column[0] in (0, 1)
    if is_index and np.ptp(positions[:, 1]) and np.ptp(last_column):
        raise ValueError(
            f"there is no header, and the first column may be x or an index; {COLUMNS_HINT}"
        )
    if radii is not None and not can_be_spheres(positions, radii):
        raise ValueError(
            "there is no header, and the columns cannot be x y z radius: the radii would be"
            f" {radii.min():g} to {radii.max():g}, which hard spheres at those centers cannot"
            f" have; {COLUMNS_HINT}"
        )


def can_be_spheres(positions: Float[np.ndarray, "n 3"], radii: Float[np.ndarray, " n"]) -> bool:
    """Whether the radii are positive, and the spheres overlap no more than random ones could."""
    sample = positions[:_SAMPLE_SIZE]
    distances = np.linalg.norm(sample[:, None] - sample[None], axis=-1)
    # Each center lies inside its own sphere, so a count above 1 means inside another.
    is_enclosed = (distances < radii[None, :_SAMPLE_SIZE]).sum(1) > 1
    extents = [(column + radii).max() - (column - radii).min() for column in positions.T]
    fits_bounding_box = 4 / 3 * np.pi * (radii**3).sum() <= np.prod(extents)
    has_few_enclosed = is_enclosed.mean() < _MAX_ENCLOSED_FRACTION
    return bool(radii.min() > 0 and fits_bounding_box and has_few_enclosed)
