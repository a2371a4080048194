"""Rectangular regions of a footprint, the (rows, columns) mask of the fitted pixels."""

import numpy as np

from .._typing import Array


def find_bounding_box(footprint: Array) -> tuple[slice, slice]:
    """Return the row and column slices of the smallest box that contains ``footprint``."""
    rows, columns = (np.flatnonzero(footprint.any(axis)) for axis in (1, 0))
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def crop_footprint(footprint: Array) -> Array:
    """Return a view of ``footprint`` within its bounding box."""
    return footprint[find_bounding_box(footprint)]


def find_central_square(footprint: Array, side: int) -> tuple[slice, slice]:
    """Return the row and column slices of a square of ``side`` pixels in ``footprint``.

    The square is centred on the median column of the median row, and shifted to fit in the map.
    """
    cumulative_counts = np.cumsum(footprint.sum(1))
    median_row = int(np.searchsorted(cumulative_counts, cumulative_counts[-1] / 2))
    columns = np.flatnonzero(footprint[median_row])
    first_row, first_column = (
        int(np.clip(centre - side // 2, 0, max(size - side, 0)))
        for centre, size in zip((median_row, columns[len(columns) // 2]), footprint.shape)
    )
    return slice(first_row, first_row + side), slice(first_column, first_column + side)
