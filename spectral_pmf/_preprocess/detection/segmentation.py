"""The division of the dilated mask into segments, by a watershed.

Two basins of the smoothed cube are merged unless the saddle between them is significantly below
the fainter peak. The clumps of one cloud and the horns of a disc thus stay together, and so does
anything too faint for a saddle to be measured.
"""

from dataclasses import replace

import numpy as np
from scipy import ndimage
from scipy.sparse.csgraph import connected_components

from ..._numerics.kernels import compile_kernel
from ..._numerics.peaks import SOURCE_SADDLE_RATIO
from ..._typing import Array
from .binned_cube import BinnedCube
from .emission import Detection
from .matched_filter import make_triangle, smooth_sky
from .segment import Segment

# A saddle must be this many sigma below its limit. A peak of noise then needs about five sigma.
SADDLE_MARGIN_SIGMA = 1.4
# Below this ratio a basin would follow the noise, so bins are assigned to the nearest segment.
WATERSHED_MIN_SNR = 3.0
# The gas between the clumps of a bright cloud exceeds that by this fraction of the fainter peak.
SADDLE_PEAK_SLOPE = 0.12
# Basins are merged if their border holds this fraction of a cross-section of the smaller one.
# Between clouds that only touch it holds under a quarter.
MAX_BORDER_FRACTION = 0.5


def label_segments(detection: Detection, cube: BinnedCube, split_lines: bool) -> Detection:
    """Return ``detection`` with a label for each segment of its dilated mask.

    Unless ``split_lines``, all the emission of a spectrum belongs to one segment.
    """
    snr = _smooth_snr(cube)
    mask = detection.labels > 0
    if not split_lines:
        snr = np.where(mask, snr, 0).max(0, keepdims=True)
        mask = mask.max(0, keepdims=True)
    components = ndimage.label(mask)[0]
    labels = np.zeros(mask.shape, np.int32)
    count = 0
    for index, box in enumerate(ndimage.find_objects(components), 1):
        inside = components[box] == index
        basins = _deblend_component(snr[box], inside)
        labels[box][inside] = count + basins[inside]
        count += int(basins.max())
    labels = labels.astype(np.min_scalar_type(count)) * (detection.labels > 0)
    return replace(detection, labels=labels)


def extract_segments(detection: Detection, cube: BinnedCube, split_lines: bool) -> list[Segment]:
    """Return the segment of each label of ``detection``, in order; the whole cube if it has none.

    Unless ``split_lines``, each segment spans all the channels.
    """
    segments = []
    for label, box in enumerate(ndimage.find_objects(detection.labels), 1):
        box = box if split_lines else (slice(0, len(detection.labels)), *box[1:])
        labels = detection.labels[box]
        mask = labels == label
        # With a line list, emission beside a model's line is another line, and is not summed.
        segments.append(Segment(cube, box, mask & split_lines, (labels > 0) & ~mask, mask.any(0)))
    return segments or [Segment.from_whole_cube(cube, detection.labels > 0)]


def _smooth_snr(cube: BinnedCube) -> Array:
    """Return each bin's signal-to-noise ratio, after smoothing over its neighbours."""
    counts = cube.counts[None]
    sums = smooth_sky(cube.whitened, np.zeros(cube.whitened.shape, bool), 1)
    weights = smooth_sky(counts, np.zeros(counts.shape, bool), 1)
    rms = cube.filter_noise.predict_rms(make_triangle(1).repeat(cube.binning.pixels_per_side))[:2]
    sums = ndimage.convolve1d(sums, make_triangle(len(rms) - 1), axis=0, mode="constant")
    return sums / (rms[-1] * np.sqrt(weights.clip(1e-6)))


def _deblend_component(snr: Array, inside: Array) -> Array:
    """Return the segment, counted from one, of each bin of the connected mask ``inside``."""
    padded = np.pad(snr, 1)
    indices = np.flatnonzero(np.pad(inside, 1))
    order = indices[np.argsort(-padded.ravel()[indices])]
    basins = _compute_watershed(padded, order)[1:-1, 1:-1, 1:-1]
    is_used = np.bincount(basins.ravel()) > 0
    is_used[0] = False
    labels = np.cumsum(is_used, dtype=np.int32)[basins]
    if is_used.sum() == 1:
        return labels
    background = (snr < WATERSHED_MIN_SNR) | ~inside
    nearest = ndimage.distance_transform_edt(
        background, return_distances=False, return_indices=True
    )
    return _merge_wide_borders(labels[tuple(nearest)] * inside, snr)


def _merge_wide_borders(labels: Array, snr: Array) -> Array:
    """Merge the basins of ``labels`` whose border is deep but wide, as within a turbulent cloud."""
    count = int(labels.max()) + 1
    borders = np.zeros((count, count))
    for axis in range(labels.ndim):
        planes, values = labels.swapaxes(0, axis), snr.swapaxes(0, axis)
        is_border = planes[1:] != planes[:-1]
        means = (values[1:][is_border] + values[:-1][is_border]) / 2
        np.add.at(borders, (planes[1:][is_border], planes[:-1][is_border]), means)
    sums = ndimage.sum_labels(snr, labels, np.arange(1, count)).clip(1)
    # ndimage.maximum would sort a copy of the cube.
    peaks = np.ones(count, snr.dtype)
    np.maximum.at(peaks, labels.ravel(), snr.ravel())
    # This is the sum over a cross-section through the centre of a Gaussian cloud.
    sections = sums ** (2 / 3) * peaks[1:] ** (1 / 3)
    max_borders = MAX_BORDER_FRACTION * np.minimum.outer(sections, sections)
    is_merged = (borders + borders.T)[1:, 1:] > max_borders
    return np.append(0, connected_components(is_merged, directed=False)[1] + 1)[labels]


@compile_kernel
def _compute_watershed(snr: Array, order: Array) -> Array:
    """Return the basin of each bin of the zero-padded cube ``snr``, by union-find.

    ``order`` has the flat indices of the bins to label, by decreasing ``snr``.
    """
    _, ny, nx = snr.shape
    flat = snr.ravel()
    basins = np.zeros(len(flat), np.int32)
    parents = np.zeros(len(order) + 1, np.int32)
    peaks = np.zeros(len(order) + 1, np.float32)
    count = 0
    for index in order:
        basin = 0
        steepest = np.float32(0)
        for step in (1, -1, nx, -nx, nx * ny, -nx * ny):
            other = basins[index + step]
            while parents[other] != other:
                parents[other] = parents[parents[other]]
                other = parents[other]
            if other == 0:
                continue
            brighter, fainter = (other, basin) if peaks[other] > peaks[basin] else (basin, other)
            saddle, peak = flat[index], peaks[fainter]
            is_shallow = max(saddle, 0) + SADDLE_MARGIN_SIGMA > SOURCE_SADDLE_RATIO * peak
            if basin and (is_shallow or saddle - WATERSHED_MIN_SNR > SADDLE_PEAK_SLOPE * peak):
                parents[fainter] = brighter
                basin = brighter
            elif not basin or flat[index + step] > steepest:
                basin = other
            steepest = max(steepest, flat[index + step])
        if not basin:
            count += 1
            basin = count
            parents[basin] = basin
            peaks[basin] = flat[index]
        basins[index] = basin
    for index in order:
        while parents[basins[index]] != basins[index]:
            basins[index] = parents[basins[index]]
    return basins.reshape(snr.shape)
