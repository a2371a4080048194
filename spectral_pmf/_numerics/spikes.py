"""Removal of spikes, which would bias the initialization, the noise estimate and the detection."""

import numpy as np

from .._typing import Array
from .kernels import compile_kernel

# Absolute second differences are clipped at this multiple of their mean, which is 4 sigma.
CLIP_RATIO = 5
# Each clipping iteration at least halves the limit, so this many suffice for any spike.
MAX_CLIP_ITERATIONS = 12
# A spike exceeds this significance, which noise never reaches.
MIN_SPIKE_SIGMA = 6.0
# A spike exceeds this multiple of its neighbours, as a line with a FWHM of 1.6 channels just does.
MIN_SPIKE_CONTRAST = 3.0


@compile_kernel
def bin_without_spikes(data: Array, channels_per_bin: int, strict: bool) -> Array:
    """Sum ``data`` in bins of channels, with isolated spikes set to zero.

    Parameters
    ----------
    data : ndarray
        The (channels, pixels) data, in units of the noise.
    channels_per_bin : int
        The size of a bin. With 1, the spikes are removed and nothing is binned.
    strict : bool
        If False, a spike must be far above its neighbours on both the spectral axis and the pixel
        axis, which runs along the rows of the map. If True, either axis suffices.

    Returns
    -------
    ndarray
        The (bins, pixels) sums. The last bin may be partial.
    """
    m, n = data.shape
    real = data.dtype.type
    sums = np.zeros(((m + channels_per_bin - 1) // channels_per_bin, n), data.dtype)
    magnitudes = np.zeros(n + 2, data.dtype)
    for c in range(m):
        before = c - 1 if c else min(1, m - 1)
        after = c + 1 if c + 1 < m else max(m - 2, 0)
        bin_index = c // channels_per_bin
        one = np.uint64(1)
        two = np.uint64(2)
        for i in range(np.uint64(n)):
            magnitudes[i + one] = abs(data[c, i])
        for i in range(np.uint64(n)):
            spectral = max(abs(data[before, i]), abs(data[after, i]))
            spatial = max(magnitudes[i], magnitudes[i + two])
            neighbour = min(spectral, spatial) if strict else max(spectral, spatial)
            threshold = max(real(MIN_SPIKE_SIGMA), real(MIN_SPIKE_CONTRAST) * neighbour)
            sums[bin_index, i] += real(0) if magnitudes[i + one] > threshold else data[c, i]
    return sums


@compile_kernel
def interpolate_spikes(data: Array) -> tuple[Array, Array]:
    """Interpolate over single-channel spikes and blanks in the (channels, pixels) ``data``.

    Returns
    -------
    despiked : ndarray
        A copy of ``data`` in which spikes and NaNs are replaced by the mean of the adjacent
        channels, or by zero if both of those are blank.
    roughness : ndarray
        The clipped mean absolute second difference of each spectrum, scaled to equal the sigma of
        white noise. It is NaN for a spectrum without three consecutive valid channels.
    """
    m, n = data.shape
    real = data.dtype.type
    limit = np.empty(n, data.dtype)
    roughness = np.zeros(n, data.dtype)
    count = np.zeros(n, data.dtype)
    limit[:] = np.inf
    for _ in range(MAX_CLIP_ITERATIONS):
        roughness[:] = 0
        count[:] = 0
        for c in range(1, m - 1):
            for i in range(n):
                curvature = abs(data[c - 1, i] + data[c + 1, i] - real(2) * data[c, i])
                roughness[i] += curvature if curvature < limit[i] else real(0)
                count[i] += real(curvature < limit[i])
        unconverged_count = 0
        for i in range(n):
            roughness[i] /= count[i]
            unconverged_count += 2 * CLIP_RATIO * roughness[i] < limit[i] and roughness[i] > 0
            limit[i] = CLIP_RATIO * roughness[i] if roughness[i] > 0 else np.inf
        if not unconverged_count:
            break
    despiked = np.empty((m, n), data.dtype)
    for c in range(m):
        at_end = c == 0 or c == m - 1
        inward = 1 if c == 0 else -1
        before, after = ((c + 2 * inward) % m, (c + inward) % m) if at_end else (c - 1, c + 1)
        first = max(before - 1, 0)
        last = min(after + 1, m - 1)
        for i in range(n):
            value = data[c, i]
            left = data[before, i]
            right = data[after, i]
            # The peak of a bright line also exceeds its neighbours, but by less than they exceed
            # the next channels.
            left_step = abs(left - data[first, i])
            right_step = abs(right - data[last, i])
            left_step = left_step if left_step < real(np.inf) else right_step
            flanks = left_step + (right_step if right_step < real(np.inf) else left_step)
            cutoff = limit[i] + (flanks if limit[i] < real(2) * flanks else real(0))
            if at_end:  # Extrapolate, so that a steep slope is not flagged as a spike.
                right = real(2) * right - left
            left = left if abs(left) < real(np.inf) else right
            right = right if abs(right) < real(np.inf) else left
            interpolated = real(0.5) * (left + right)
            interpolated = interpolated if abs(interpolated) < real(np.inf) else real(0)
            is_spike = (value - max(left, right) > cutoff) | (min(left, right) - value > cutoff)
            despiked[c, i] = value if (abs(value) < real(np.inf)) & (not is_spike) else interpolated
    for i in range(n):
        roughness[i] /= 1.954  # sqrt(6) * sqrt(2 / pi), the value for unit white noise
    return despiked, roughness
