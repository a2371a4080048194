"""Projection: the fit of a finished model's amplitudes to another cube."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import cast

import numpy as np

from .._doppler.line_list import LineList
from .._doppler.model import DopplerModel
from .._doppler.resampling import project_doppler_model
from .._measure.finalize import finalize_segment
from .._measure.profiles import compute_mean_spectra, compute_unbiased_profiles
from .._nmf.model import NMFModel
from .._numerics.linear import normalize_peaks
from .._numerics.resample import rebin_spectrum
from .._preprocess.dataset import Dataset
from .._preprocess.detection.segment import Segment
from .._solver.loop import ConvergenceCriterion, evaluate_model, minimize_chi2
from .._solver.segment_fit import SegmentFit
from .._solver.spectral_constraints import SpectralConstraints
from .._solver.terms import Model
from .._typing import Array

# A projected profile must reach this fraction of its peak in the other cube's valid channels.
MIN_PEAK_FRACTION = 0.1


def project_plain_segment(
    fit: SegmentFit, dataset: Dataset, new_axis: Array, line_list: LineList | None
) -> SegmentFit:
    """Fit amplitudes to ``dataset``, with the spectra fixed at those of the plain ``fit``.

    ``new_axis`` holds the channel centres of ``dataset`` on the spectral axis of ``fit``.
    ``line_list`` must be None, since only a Doppler fit accepts one.
    """
    if line_list is not None:
        raise ValueError("lines requires a Doppler fit. Project a fit made with doppler=True.")

    def resample_rows(rows: Array) -> Array:
        return np.array([rebin_spectrum(y, fit.dataset.calibration.axis, new_axis) for y in rows])

    spectra = resample_rows(normalize_peaks(fit.line_model.shared_spectra))
    constraints = SpectralConstraints.create_empty(*spectra.shape)
    constraints.fixed[:] = True
    constraints.support[:] = resample_rows(fit.compute_line_support()).clip(0, 1)
    model = NMFModel(spectra.astype(np.float32), constraints)
    is_in_band = (model.spectra * dataset.noise.valid_channels).max(1) > MIN_PEAK_FRACTION
    _require_in_band(is_in_band, np.arange(fit.rank), new_axis)
    return _fit_amplitudes(Model((model,), fit.model.robust), dataset, None)


def project_doppler_segments(
    segments: Iterable[tuple[SegmentFit, Array, Array]],
    dataset: Dataset,
    new_axis: Array,
    line_list: LineList | None,
    pixel_map: Array,
) -> Iterator[SegmentFit]:
    """Yield a fit to ``dataset`` for each Doppler segment, with its profiles and fields fixed.

    Parameters
    ----------
    segments : iterable of tuple
        Each segment's fit, the indices of its factors and the increasing indices of its pixels.
    dataset : Dataset
        The other cube.
    new_axis : ndarray
        The channel centres of ``dataset``, on the spectral axis of the original fit.
    line_list : LineList or None
        The transitions in ``dataset``, if they differ from those of the original fit.
    pixel_map : ndarray
        The (rows, columns) index of the original pixel that contains each new pixel, or -1.
    """
    old_pixels = pixel_map[dataset.mask.footprint]
    # Another line can have another profile, in which case the sum of the data gives its flux.
    empty_mask = np.zeros(dataset.binned_cube.values.shape, bool)
    segment = Segment.from_whole_cube(dataset.binned_cube, empty_mask)
    for fit, factors, pixels in segments:
        positions = np.searchsorted(pixels, old_pixels).clip(0, len(pixels) - 1)
        is_covered = pixels[positions] == old_pixels
        if not (overlaps := is_covered.any()):  # Its factors keep their indices, with zero flux.
            is_covered[0], positions[0] = True, 0
        axes, original = (
            (fit.dataset.calibration.axis, new_axis),
            cast(DopplerModel, fit.line_model),
        )
        model = project_doppler_model(original, axes, positions[is_covered], line_list)
        weights = np.ones((model.size, np.count_nonzero(is_covered)), np.float32)
        peaks = (compute_mean_spectra(model, weights) * dataset.noise.valid_channels).max(1)
        is_in_band = peaks > MIN_PEAK_FRACTION * compute_unbiased_profiles(model, weights).max(1)
        _require_in_band(is_in_band, factors, new_axis)
        start = Model((model,), fit.model.robust)
        fit = _fit_amplitudes(start, dataset.select_pixels(is_covered), segment)
        amplitudes = fit.all_amplitudes * overlaps
        yield replace(fit, all_amplitudes=amplitudes, unbiased_rows=fit.unbiased_rows * overlaps)


def _require_in_band(is_in_band: Array, factors: Array, new_axis: Array) -> None:
    """Raise `ValueError` for the first of the indices ``factors`` whose ``is_in_band`` is False."""
    if not is_in_band.all():
        raise ValueError(
            f"Factor {factors[is_in_band.argmin()]} lies outside that cube's band, which spans "
            f"{new_axis.min():.6g} to {new_axis.max():.6g} on this fit's spectral axis. Check "
            "the cube's rest value, or fit a matching spectral slab."
        )


def _fit_amplitudes(model: Model, dataset: Dataset, segment: Segment | None) -> SegmentFit:
    """Fit ``model`` to ``dataset`` with fixed spectra; ``segment`` is as in `finalize_segment`."""
    if model.terms[0].is_stationary:
        optimum = evaluate_model(dataset.blocks, dataset.noise, model)
    else:
        optimum = minimize_chi2(dataset.blocks, dataset.noise, model, ConvergenceCriterion())
    return finalize_segment(dataset.blocks, dataset, optimum, segment, is_projection=True)
