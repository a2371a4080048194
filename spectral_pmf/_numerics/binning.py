"""Binning of arrays along several axes."""

from collections.abc import Sequence

import numpy as np

from .._typing import Array


def bin_array(
    array: Array, sizes: Sequence[int], offsets: Sequence[int] = (), ufunc: np.ufunc = np.add
) -> Array:
    """Reduce ``array`` in bins; the first and last bins of each axis may be partial.

    Strided slices are several times faster than astropy's ``block_reduce``, which also drops
    partial bins.

    Parameters
    ----------
    array : ndarray
        The array to bin. It is returned without a copy if all ``sizes`` are 1.
    sizes : sequence of int
        The number of elements per bin on each leading axis.
    offsets : sequence of int, optional
        The index of the first element of ``array`` on each axis of the larger array on which the
        bins are defined. The default is zero.
    ufunc : numpy.ufunc, optional
        The binary reduction, whose initial value is zero. The default is the sum.
    """
    for axis, size in enumerate(sizes):
        if size == 1:
            continue
        offset = offsets[axis] % size if offsets else 0
        leading_axes = (slice(None),) * axis
        bin_count = -(-(offset + array.shape[axis]) // size)
        bins = np.zeros((*array.shape[:axis], bin_count, *array.shape[axis + 1 :]), array.dtype)
        for phase in range(min(size, array.shape[axis])):
            strided = array[*leading_axes, phase::size]
            start = (offset + phase) // size
            target = bins[*leading_axes, start : start + strided.shape[axis]]
            ufunc(target, strided, out=target)
        array = bins
    return array
