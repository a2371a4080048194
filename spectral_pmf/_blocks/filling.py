"""Imputation of a block's blank voxels, for methods that require uniform weights."""

import numpy as np

from .._numerics.linear import compute_truncated_svd
from .._numerics.spikes import interpolate_spikes
from .._typing import Array
from .block import Block

# A voxel with at most this weight is treated as blank.
MIN_VALID_WEIGHT = 0.05
# The iteration stops at this mean squared change, which is small against the noise variance of 1.
IMPUTATION_TOLERANCE = 0.01


def fill_blank_voxels(block: Block, rank: int, max_iter: int) -> Array:
    """Return the (channels, pixels) values of ``block``, with blanks imputed by iterated SVD.

    Each of at most ``max_iter`` iterations replaces the voxels whose weight is below 0.5 by a mix
    of their value and a truncated SVD of ``rank`` terms. The result is float32, in units of the
    noise.
    """
    W = block.get_data_weights()
    values = block.get_values().astype(np.float32, copy=False)
    data_fraction = np.minimum(2 * W, 1, dtype=np.float32)
    is_valid = W > MIN_VALID_WEIGHT
    X = np.where(is_valid, values, interpolate_spikes(np.where(is_valid, values, np.nan))[0])
    model_fraction = 1 - data_fraction
    data_term = values * data_fraction
    for _ in range(max_iter):
        vectors = compute_truncated_svd(X, rank)[1]
        model = vectors @ (vectors.T @ X)
        previous = X
        X = data_term + model_fraction * model
        change = previous - X
        if np.vdot(change, change) < IMPUTATION_TOLERANCE * X.size:
            break
    return X
