"""Compiled loops over the (channels, pixels) data of one block."""

import numpy as np

from .._numerics.kernels import compile_kernel
from .._typing import Array


@compile_kernel
def subtract_blanks(
    gram: Array, factors: Array, blanks: tuple[Array, Array], n_problems: int, fraction: float
) -> Array:
    """Return each problem's packed normal matrix, downdated for its blank voxels.

    A diagonal element that falls to the level of the rounding error is set to zero.

    Parameters
    ----------
    gram : ndarray
        The normal matrix without blanks, ``factors @ factors.T``, packed in one column.
    factors : ndarray
        The (rank, terms) fixed factors: the spectra if the problems are pixels, and the amplitudes
        if they are channels.
    blanks : tuple of ndarray
        The term index and the problem index of each blank voxel.
    n_problems : int
        The number of columns of the result.
    fraction : float
        The fraction of each blank's term to subtract, which is 1 minus the weight of a blank.
    """
    terms, problems = blanks
    weight = factors.dtype.type(fraction)
    A = np.empty((len(gram), n_problems), factors.dtype)
    for k in range(len(factors)):
        for j in range(k + 1):
            pair = k * (k + 1) // 2 + j
            for i in range(n_problems):
                A[pair, i] = gram[pair, 0]
            for blank in range(len(terms)):
                term = np.uint64(terms[blank])
                A[pair, np.uint64(problems[blank])] -= weight * factors[k, term] * factors[j, term]
        pair = k * (k + 3) // 2
        rounding_level = A.dtype.type(1e-5 * gram[pair, 0])
        for i in range(n_problems):
            A[pair, i] = A[pair, i] if A[pair, i] > rounding_level else 0
    return A


@compile_kernel
def compute_quadratic_forms(A: Array, G: Array) -> Array:
    """Return ``g'Ag`` in float64 for each column ``g`` of ``G`` and its packed matrix in ``A``."""
    total = np.zeros(G.shape[1])
    for k in range(len(G)):
        for j in range(k + 1):
            pair = k * (k + 1) // 2 + j
            multiplicity = 1.0 if j == k else 2.0
            if A.shape[1] == 1:
                for i in range(len(total)):
                    total[i] += multiplicity * A[pair, 0] * G[k, i] * G[j, i]
            else:
                for i in range(len(total)):
                    total[i] += multiplicity * A[pair, i] * G[k, i] * G[j, i]
    return total


@compile_kernel
def sum_column_products(P: Array, Q: Array) -> Array:
    """Return ``(P * Q).sum(axis=0)``, accumulated in float64."""
    total = np.zeros(P.shape[1])
    for c in range(P.shape[0]):
        for i in range(P.shape[1]):
            total[i] += np.float64(P[c, i]) * Q[c, i]
    return total


@compile_kernel
def sum_weighted_squares(data: Array, W: Array) -> Array:
    """Return ``(data**2 / W).sum(axis=0)``, accumulated in float64.

    For ``data`` that are premultiplied by the weights ``W``, this is each pixel's weighted sum of
    squares.
    """
    total = np.zeros(data.shape[1])
    for c in range(data.shape[0]):
        for i in range(data.shape[1]):
            total[i] += np.float64(data[c, i]) * (data[c, i] / (W[c, i] + W.dtype.type(1e-30)))
    return total


@compile_kernel
def scale_in_place(data: Array, pixel_scale: Array, channel_scale: Array) -> int:
    """Multiply ``data`` by ``pixel_scale`` and ``channel_scale`` in place; return the blank count.

    Channels whose scale is zero are set to zero. In the others, non-finite values are set to NaN
    and counted.
    """
    blank_count = 0
    nan = data.dtype.type(np.nan)
    infinity = data.dtype.type(np.inf)
    for c in range(data.shape[0]):
        scale = channel_scale[c]
        for i in range(data.shape[1]):
            value = data[c, i] * pixel_scale[i] * scale if scale > 0 else scale
            is_blank = not abs(value) < infinity
            data[c, i] = nan if is_blank else value
            blank_count += is_blank
    return blank_count


@compile_kernel
def weight_in_place(
    data: Array, errors: Array, pixel_scale: Array, channel_scale: Array, blank_weight: float
) -> None:
    """Convert ``errors`` to weights, and multiply ``data`` by those weights, both in place.

    Parameters
    ----------
    data : ndarray
        The (channels, pixels) output of `scale_in_place`. Blank voxels are set to zero.
    errors : ndarray
        The unscaled standard deviation of each voxel. A voxel is blank unless its error is
        positive and finite.
    pixel_scale, channel_scale : ndarray
        The factors that convert ``errors`` to the units of ``data``.
    blank_weight : float
        The weight of a blank voxel in a valid channel. Channels whose scale is zero get no weight.
    """
    real = data.dtype.type
    for c in range(data.shape[0]):
        scale = channel_scale[c]
        fill_weight = real(blank_weight if scale > 0 else 0)
        for i in range(data.shape[1]):
            error = errors[c, i] * pixel_scale[i] * scale
            value = data[c, i]
            is_valid = (error > 0) & (error < real(np.inf)) & (value == value)
            weight = real(1) / (error * error) if is_valid else fill_weight
            errors[c, i] = weight
            data[c, i] = value * weight if is_valid else real(0)
