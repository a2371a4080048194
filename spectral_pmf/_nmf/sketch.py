"""Compression of the data to an importance sample of pixels, on their leading singular vectors."""

from typing import NamedTuple

import numpy as np

from .._blocks.block import Block
from .._blocks.filling import MIN_VALID_WEIGHT, fill_blank_voxels
from .._numerics.linear import compute_truncated_svd
from .._numerics.sampling import draw_importance_sample
from .._typing import Array

# A sample of this many pixels has the same minima as the whole map, at a fraction of the cost.
SKETCH_PIXELS = 1024
# A sketch has two singular vectors per factor, and this many more that show the noise level.
NOISE_VECTOR_COUNT = 6
# Iterations of the imputation of blank voxels, which is then accurate enough for a start.
IMPUTATION_ROUNDS = 4
# The squared singular values of noise decrease by at most this factor over NOISE_VECTOR_COUNT.
MAX_NOISE_POWER_RATIO = 1.25


class Sketch(NamedTuple):
    """The noise-scaled data as ``basis.T @ Y``. `run_hals` takes the first three fields."""

    Y: Array  #: (count, pixels) coordinates of the sampled pixels, scaled to represent all pixels
    basis: Array  #: (count, channels) leading singular vectors
    sum_of_squares: float  #: of the data, including their part outside the basis
    powers: Array  #: (count,) squared singular values

    def compute_min_chi2(self, rank: int) -> float:
        """Return the chi2 of the truncated SVD, a lower bound for any model of ``rank`` factors."""
        return self.sum_of_squares - float(np.sum(self.Y[:rank].astype(float) ** 2))

    def is_noise_beyond(self, rank: int) -> bool:
        """Return whether the singular values after the first ``rank`` are as flat as for noise."""
        powers = self.powers[rank : rank + NOISE_VECTOR_COUNT]
        is_complete = len(powers) == NOISE_VECTOR_COUNT
        return is_complete and bool(powers[0] < MAX_NOISE_POWER_RATIO * powers[3:].mean())


def build_sketch(block: Block, rank: int, rng: np.random.Generator) -> Sketch:
    """Return a sketch of ``block`` for fits of ``rank`` factors, with pixels drawn by ``rng``.

    All voxels of the sketch have the same weight, so blank voxels are first imputed.
    """
    valid = block.weights.valid_channels
    if block.is_separable or block.get_data_weights()[valid].min() > 2 * MIN_VALID_WEIGHT:
        X = block.get_values().astype(np.float32, copy=False)
    else:
        X = fill_blank_voxels(block, rank + 1, IMPUTATION_ROUNDS)
    powers, basis = compute_truncated_svd(X, 2 * rank + NOISE_VECTOR_COUNT)
    Y = basis.T @ X
    squares = np.einsum("ki,ki->i", Y, Y, dtype=float)
    residual_squares = max(float(np.einsum("ci,ci->i", X, X).sum(dtype=float)) - squares.sum(), 0.0)
    pixels, weights = draw_importance_sample(squares, SKETCH_PIXELS, rng)
    Y = np.ascontiguousarray(Y[:, pixels] * np.sqrt(weights), np.float32)
    sum_of_squares = residual_squares + np.einsum("ki,ki->", Y, Y, dtype=float)
    return Sketch(Y, np.ascontiguousarray(basis.T), sum_of_squares, powers)
