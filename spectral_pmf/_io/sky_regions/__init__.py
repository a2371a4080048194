"""Conversion of regions and region files to pixel and channel masks on a cube's grid."""

from typing import Any

import numpy as np

from ..._typing import Array
from ..grid import Grid

# regions is slow to import, and most fits do not need it.
lazy from .selection import compute_selection


def compute_region_masks(region: Any, grid: Grid) -> tuple[Array, Array]:
    """Return the masks of the pixels and channels that ``region`` selects.

    Parameters
    ----------
    region : `regions.Region`, path-like, list of these, or None
        A path is that of a DS9 or CRTF file. None selects the whole cube.
    grid : `Grid`
        The shape and coordinates of the cube.

    Returns
    -------
    pixel_mask : ndarray of bool, shape (rows, columns)
        True where a pixel's centre is in an included shape, if there are any, and not excluded.
    channel_mask : ndarray of bool, shape (channels,)
        True in the region's spectral range, or everywhere if it has none.
    """
    if region is None:
        return np.ones(grid.shape[1:], bool), np.ones(grid.shape[0], bool)
    return compute_selection(region, grid)
