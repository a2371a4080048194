"""The detected emission, and the dilated mask in which its flux is summed."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from ..._typing import Array
from ..noise.model import Noise
from .binned_cube import BinnedCube
from .binning import Binning
from .matched_filter import NOISE_MODEL_MARGIN, STEPS_PER_SIGMA, apply_filter_bank
from .segment import Segment

# Negative peaks raise the threshold by at most this factor. Deeper ones are absorption or a bowl.
MAX_THRESHOLD_FACTOR = 1.7
# Negative peaks are local while they are within this fraction of the positive ones and of the map.
MAX_TROUGH_FRACTION = 0.1
# Noise alone gives few spectra a negative peak of this ratio.
MIN_TROUGH_SNR = 4.8
# Noise makes the crest of a ripple exceed its trough by up to two sigma of their difference.
RIPPLE_MARGIN_SIGMA = 2 * np.sqrt(2)
# Detected emission is followed down to this ratio. Any lower, the mask would follow the noise.
MASK_EDGE_SNR = 4.5
# The mask is dilated by this fraction of its thickness on each side. Its edge favours positive
# noise and cuts off faint wings, and with this margin neither biases the sum.
DILATION_FRACTION = 0.35
# The mask holds only the top of a faint source. The dilation doubles as the peak falls over this.
FAINT_SNR_RANGE = 6.5, 14.0
# Emission that is too diffuse to be detected is followed while each shell has this ratio.
SHELL_MIN_SNR = 0.75
# Those shells are added to the mask once their sum has this ratio.
CUMULATIVE_MIN_SNR = 2.5


@dataclass(frozen=True, eq=False)
class Detection:
    """The bins of a cube that hold emission."""

    binning: Binning
    mask: Array  #: (channels, rows, columns) the bins that are detected
    labels: Array  #: zero outside the dilated mask, and the label of a segment inside it
    spectrum: Array  #: (channels of the cube,) the data in the dilated mask, summed over the sky
    image: Array  #: (rows, columns) the same data, summed over the spectral axis
    error: float  #: the noise of their total; NaN if the cube was not searched
    #: the uncertain flux just outside the dilated mask, as a fraction of that total
    aperture_correction_error: float = 0.0

    @classmethod
    def create_empty(cls, noise: Noise) -> Detection:
        """Return the detection of a cube with ``noise`` that has not been searched."""
        n_channels = len(noise.valid_channels)
        mask = np.zeros((1, 1, 1), bool)
        binning = Binning(n_channels, max(noise.mask.footprint.shape))
        spectrum = np.zeros(n_channels)
        return cls(binning, mask, mask.view(np.uint8), spectrum, np.zeros((1, 1)), np.nan)

    @property
    def was_searched(self) -> bool:
        """Whether this is the result of a search."""
        return not np.isnan(self.error)

    @property
    def has_emission(self) -> bool:
        """Whether any bin is detected."""
        return bool(self.mask.any())

    def contains_line(self, noise: Noise) -> bool:
        """Return whether there is emission that peaks inside the valid channels of ``noise``."""
        spectrum = self.spectrum[noise.valid_channels]
        edge = min(max(round(noise.correlation.length / 2), 1), len(spectrum) // 4)
        interior = spectrum[edge : len(spectrum) - edge]
        return self.has_emission and bool(interior.max() >= spectrum.max())

    def get_detected_pixels(self, footprint: Array) -> Array:
        """Return whether each pixel of the mask ``footprint`` has detected emission."""
        return self.binning.expand_to_pixels(self.mask.max(0), footprint)

    def get_aperture(self, channels: Array, footprint: Array) -> Array:
        """Return whether each pixel of ``footprint`` is in the dilated mask in any of ``channels``.

        Both arguments are masks. If no pixel is, all are True.
        """
        planes = self.labels[self.binning.bin_channels(channels * 1) > 0]
        inside = self.binning.expand_to_pixels(planes.max(0, initial=0) > 0, footprint)
        return inside | ~inside.any()


def detect_emission(cube: BinnedCube) -> Detection:
    """Search ``cube`` with the bank of matched filters, and mask and sum what is detected."""
    binning, valid_channels = cube.binning, cube.filter_noise.noise.valid_channels
    peaks, troughs = apply_filter_bank(
        cube.whitened, cube.counts, cube.filter_noise, cube.threshold
    )
    np.maximum(peaks, cube.pixel_response.peaks, out=peaks)
    np.maximum(troughs, cube.pixel_response.troughs, out=troughs)
    seeds = peaks >= _raise_threshold(STEPS_PER_SIGMA * cube.threshold, peaks.max(0), troughs)
    candidates = peaks >= STEPS_PER_SIGMA * min(MASK_EDGE_SNR, cube.threshold)
    mask, dilated, margins = _select_components(candidates, seeds, peaks, binning)
    del peaks, seeds, candidates  # Release them before the aperture is grown.
    mask &= cube.counts > 0
    dilated, uncertain_flux = _grow_aperture(dilated, margins, cube)
    segment = Segment.from_whole_cube(cube, dilated)
    data = cube.values * dilated
    sums = segment.sum_over_sky(data)
    spectrum = sums / binning.bin_channels(valid_channels * 1).clip(1)
    return Detection(
        binning,
        mask,
        labels=dilated.view(np.uint8),
        spectrum=spectrum.repeat(binning.channels_per_bin)[: len(valid_channels)] * valid_channels,
        image=np.tensordot(cube.channel_sigma.astype(np.float32), data, 1) * cube.pixel_sigma,
        error=segment.compute_sum_error(dilated),
        aperture_correction_error=min(uncertain_flux / max(sums.sum(), 1e-300), 1.0),
    )


def _raise_threshold(threshold: float, peaks: Array, troughs: Array) -> Array:
    """Return the (rows, columns) threshold, raised where negative peaks show non-Gaussian noise.

    ``peaks`` and ``troughs`` are the extreme ratios of each spectrum; all are in `STEPS_PER_SIGMA`.
    A trough raises the threshold in its own spectrum. It is raised everywhere only as far as is
    needed to leave one trough, or `MAX_TROUGH_FRACTION` times the number of peaks, in at most that
    fraction of the map.
    """

    def find_maxima(image: Array) -> Array:
        labels, count = ndimage.label(image >= threshold)
        return np.sort(ndimage.maximum(image, labels, np.arange(1, count + 1)))[::-1]

    is_trough = troughs >= STEPS_PER_SIGMA * MIN_TROUGH_SNR
    levels = np.where(is_trough, troughs + STEPS_PER_SIGMA * RIPPLE_MARGIN_SIGMA, 0)
    if troughs.max() >= threshold:
        depths = find_maxima(troughs)
        peak_counts = np.sum(find_maxima(peaks) >= depths[:, None], axis=1)
        is_excess = np.arange(len(depths)) > MAX_TROUGH_FRACTION * peak_counts
        widespread = np.quantile(troughs, 1 - MAX_TROUGH_FRACTION)
        levels = np.maximum(levels, NOISE_MODEL_MARGIN * depths[is_excess].max(initial=widespread))
    return np.clip(levels, threshold, MAX_THRESHOLD_FACTOR * threshold)


def _grow_aperture(aperture: Array, margins: Array, cube: BinnedCube) -> tuple[Array, float]:
    """Dilate the mask ``aperture`` for as long as that gains flux, as in a curve of growth.

    The first shell has ``margins`` bins along each axis, and each later one twice as many. Returns
    the mask, and the rms flux of the shells that were followed but are not significant.
    """
    is_fitted = cube.counts > 0
    aperture = extended = aperture & is_fitted
    segment = Segment.from_whole_cube(cube, aperture)
    # A baseline that was not subtracted widens the flux error, but must not change the flux.
    is_subtracted = cube.filter_noise.baseline.size > 0

    def measure_flux(mask: Array) -> tuple[float, float]:
        flux = segment.sum_over_sky(cube.values * mask).sum()
        return flux, segment.compute_sum_error(mask, include_baseline=is_subtracted)

    variance = 0.0
    while (shell := _dilate(extended.copy(), margins) & is_fitted & ~extended).any():
        flux, error = measure_flux(shell)
        if not flux > SHELL_MIN_SNR * error:
            break
        extended = extended | shell
        flux, error = measure_flux(extended & ~aperture)
        # Noise alone adds error**2 to flux**2.
        variance = max(flux**2 - error**2, 0)
        if flux > CUMULATIVE_MIN_SNR * error:
            aperture, variance = extended, 0.0
        margins = 2 * margins
    return aperture, float(np.sqrt(variance))


def _select_components(
    candidates: Array, seeds: Array, peaks: Array, binning: Binning
) -> tuple[Array, Array, Array]:
    """Keep the connected components of the mask ``candidates`` that contain any of ``seeds``.

    ``peaks`` is the signal-to-noise ratio of each bin, in `STEPS_PER_SIGMA`. Returns their mask,
    that mask dilated, and the widest dilation along each axis, in bins.
    """
    mask = np.zeros_like(candidates)
    dilated = np.zeros_like(candidates)
    max_margins = np.ones(3, int)
    if not seeds.any():
        return mask, dilated, max_margins
    labels, count = ndimage.label(candidates)
    sizes = binning.channels_per_bin, binning.pixels_per_side, binning.pixels_per_side
    boxes = ndimage.find_objects(labels)
    for label in np.flatnonzero(np.bincount(labels[seeds], minlength=count + 1)):
        box = boxes[label - 1]
        component = labels[box] == label
        mask[box] |= component
        snr = peaks[box][component].max() / STEPS_PER_SIGMA
        fraction = DILATION_FRACTION * np.interp(snr, FAINT_SNR_RANGE, (2, 1))
        margins = [_choose_margin(component, *pair, fraction) for pair in enumerate(sizes)]
        wider_box = tuple(slice(max(b.start - m, 0), b.stop + m) for b, m in zip(box, margins))
        dilated[wider_box] |= _dilate(labels[wider_box] == label, margins)
        max_margins = np.maximum(max_margins, margins)
    return mask, dilated, max_margins


def _choose_margin(component: Array, axis: int, bin_size: int, fraction: float) -> int:
    """Return ``fraction`` of the mean run length of the mask ``component`` along ``axis``, in bins.

    A bin has ``bin_size`` voxels along that axis, and already overhangs the emission by half.
    """
    runs = component.swapaxes(0, axis)
    run_count = np.count_nonzero(runs[1:] > runs[:-1]) + np.count_nonzero(runs[0])
    thickness = np.count_nonzero(component) / run_count
    voxel_count = fraction * ((thickness - 1) * bin_size + 1) - (bin_size - 1) / 2
    return int(np.ceil(voxel_count / bin_size))


def _dilate(mask: Array, margins: Iterable[int]) -> Array:
    """Dilate ``mask`` in place by a box with half widths ``margins``, and return it.

    Shifts that double are ten times faster than `scipy.ndimage.maximum_filter`.
    """
    for axis, margin in enumerate(margins):
        view = mask.swapaxes(0, axis)
        covered = 0
        while covered < margin:
            shift = min(covered + 1, margin - covered)
            view[shift:] |= view[:-shift]
            view[:-shift] |= view[shift:]
            covered += shift
    return mask
