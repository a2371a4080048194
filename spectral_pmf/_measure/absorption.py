"""Detection of negative signal, which a sum of non-negative lines cannot fit."""

import numpy as np
from scipy.ndimage import uniform_filter1d

from .._blocks.block import Block
from .._numerics.spikes import interpolate_spikes
from .._preprocess.noise.correlation import Correlation
from .._typing import Array

# This many voxels show any absorption that is strong enough to matter.
MAX_SAMPLED_VOXELS = 2**16
# A voxel, or a channel of the mean spectrum, is an outlier below minus this many sigma.
MIN_DEPTH_SIGMA = 6
# Negative outliers indicate absorption once their power is this fraction of the noise power.
MIN_POWER_FRACTION = 0.03
# A few spurious voxels contribute up to this power, in units of the noise variance.
MAX_SPURIOUS_POWER = 200
# Width of the boxcar that smooths the mean spectrum.
BOXCAR_CHANNELS = 5
# A baseline error can lower the mean spectrum by this much, in units of one voxel's noise.
MAX_BASELINE_SIGMA = 0.5


def has_absorption(sample: Block, pixel_counts: Array, correlation: Correlation) -> bool:
    """Return whether ``sample`` has significant negative signal, in voxels or in its mean spectrum.

    ``pixel_counts`` is (spectra,), the number of pixels that each spectrum of ``sample`` stands
    for. ``correlation`` is that of the noise.
    """
    stride = -(-len(pixel_counts) // max(MAX_SAMPLED_VOXELS // len(sample.data), 64))
    data = sample.data
    if not sample.is_separable:
        data = sample.get_values() * np.sqrt(sample.get_data_weights())
    data = np.ascontiguousarray(data[:, ::stride] / np.sqrt(pixel_counts[::stride]), np.float32)
    data = interpolate_spikes(data)[0]
    # Use the scatter of the data if it exceeds the supplied noise, which is 1 here.
    differences = np.abs(np.diff(data[:, ::8], axis=0))
    sigma = max(1.0, float(np.median(differences))) if differences.size else 1.0
    n_spectra = max(1.0, min(data.shape[1], pixel_counts.sum() / correlation.area))
    n_independent = n_spectra * max(1, BOXCAR_CHANNELS / correlation.length)
    threshold = max(MIN_DEPTH_SIGMA / np.sqrt(n_independent), MAX_BASELINE_SIGMA) * sigma
    minimum = uniform_filter1d(data.mean(1), BOXCAR_CHANNELS).min()
    power = np.sum(data[data < -MIN_DEPTH_SIGMA * sigma] ** 2) / sigma**2
    return bool(power > MIN_POWER_FRACTION * data.size + MAX_SPURIOUS_POWER or minimum < -threshold)
