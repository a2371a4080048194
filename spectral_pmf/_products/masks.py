"""Masks of the detected emission, for the whole cube or for one source."""

import numpy as np

from .._measure.blending import label_components
from .._measure.flux import sum_segment_spectrum
from .._typing import Array
from .cube_fit import CubeFit


def make_signal_mask(fit: CubeFit, factors: list[int] | None) -> Array:
    """Return the (channels, rows, columns) mask of the fitted voxels that have emission.

    ``factors`` are the factors of one source, or None for all the detected emission.
    """
    if not fit.dataset.detection.was_searched:
        fit.require_cube("The signal mask")
    bins, shape = select_emission_bins(fit, factors), fit.grid.shape
    mask = fit.dataset.detection.binning.expand_to_voxels(bins, slice(0, shape[1]), shape)
    mask &= fit.mask.footprint
    mask[~fit.noise.valid_channels] = False
    return mask


def select_emission_bins(fit: CubeFit, factors: list[int] | None) -> Array:
    """Return the mask of the emission on the detection's binned grid.

    ``factors`` are the factors of one source, or None for all the detected emission. If a segment
    has several sources, each binned channel is assigned to the source that dominates it.
    """
    detection = fit.dataset.detection
    if factors is None:
        return detection.labels > 0
    segment, indices, _ = next(fit.iterate_segments(factors))
    mask = detection.labels == segment.label
    sources = label_components(segment)["source"]
    if sources.max():
        groups = (np.flatnonzero(sources == source) for source in range(sources.max() + 1))
        spectra = np.array([sum_segment_spectrum(segment, group) for group in groups])
        spectra = detection.binning.bin_channels(spectra)
        # A kernel with power-law tails assigns the channels far from every line to the nearest one.
        channels = np.arange(spectra.shape[1])
        smoothed = spectra.clip(0) @ (1 + np.subtract.outer(channels, channels) ** 2.0) ** -2
        mask &= (smoothed.argmax(0) == sources[indices[0]])[:, None, None]
    return mask
