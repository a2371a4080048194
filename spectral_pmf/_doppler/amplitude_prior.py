"""A Gaussian prior that shrinks each pixel's amplitudes towards those of its neighbours.

While the fields are fitted, it keeps faint pixels from fitting their own noise, and one of two
blended lines from absorbing the other's flux. The final amplitudes are solved without it.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter

from .._numerics.pixel_mask import PixelMask
from .._typing import Array

# The prior's mean is a box filter of this side, applied twice.
BOX_SIDE_PIXELS = 5
# The prior's standard deviation is at least this fraction of its mean.
MIN_SCATTER_FRACTION = 0.1
# The prior's variance is also increased by this fraction of the noise variance.
MIN_VARIANCE_FRACTION = 0.3


class AmplitudePrior(NamedTuple):
    """Independent Gaussian priors on the amplitudes, in units of each pixel's noise."""

    means: Array  #: (rank, pixels)
    weights: Array  #: (rank, pixels) inverse variances

    def select_pixels(self, span: slice | Array) -> AmplitudePrior:
        """Return the prior of the pixels that ``span`` indexes."""
        return AmplitudePrior(self.means[:, span], self.weights[:, span])


def estimate_amplitude_prior(
    G: Array, variances: Array, sigma: Array, mask: PixelMask
) -> AmplitudePrior:
    """Estimate a prior from the local mean of the amplitudes and their scatter beyond the noise.

    Parameters
    ----------
    G, variances : ndarray
        The (rank, pixels) amplitudes in units of ``sigma``, and their variances due to noise.
    sigma : ndarray
        The (pixels,) noise.
    mask : PixelMask
        The positions of the pixels on the sky.
    """

    def compute_local_mean(values: Array, side: int) -> Array:
        """Smooth the (rank, pixels) ``values`` twice with a box of ``side`` pixels, in the mask."""
        images = np.zeros((len(values) + 1, *mask.box_mask.shape), np.float32)
        images[:-1, mask.box_mask] = values
        images[-1] = mask.box_mask
        for _ in range(2):
            uniform_filter(images, (1, side, side), images, "constant")
        smoothed = np.compress(mask.box_mask.ravel(), images.reshape(len(images), -1), axis=1)
        return smoothed[:-1] / smoothed[-1]

    relative_sigma = (sigma / sigma.max()).astype(np.float32)
    means = (compute_local_mean(G * relative_sigma, BOX_SIDE_PIXELS) / relative_sigma).clip(0)
    scatter = (compute_local_mean((G - means) ** 2, 2 * BOX_SIDE_PIXELS + 1) - variances).clip(0)
    scatter += (MIN_SCATTER_FRACTION * means) ** 2 + MIN_VARIANCE_FRACTION * variances
    return AmplitudePrior(means, 1 / scatter)
