"""Importance sampling of pixels."""

import numpy as np

from .._typing import Array


def draw_importance_sample(
    importance: Array, size: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Draw about ``size`` pixels by systematic sampling with unequal probabilities.

    Half of the probability is uniform. The other half is proportional to the non-negative (pixels,)
    array ``importance``, so that a compact source is not missed.

    Returns
    -------
    indices : ndarray
        The sampled pixels, in increasing order; all pixels if there are at most ``size``.
    sampling_weights : ndarray
        The inverse inclusion probability of each: the number of pixels that it represents.
    """
    n_pixels = len(importance)
    if n_pixels <= size:
        return np.arange(n_pixels), np.ones(n_pixels)
    fractions = importance / max(importance.sum(dtype=float), 1e-300)
    probabilities = 0.5 * (1 / n_pixels + fractions.astype(float))
    for _ in range(3):  # Redistribute the probability in excess of 1 to the other pixels.
        probabilities *= size / probabilities.sum()
        np.minimum(probabilities, 1, out=probabilities)
    cumulative_counts = np.floor(np.cumsum(probabilities) + rng.random())
    indices = np.flatnonzero(np.diff(cumulative_counts, prepend=0))
    return indices, 1 / probabilities[indices]
