"""The flux in the residual of a segment, and its allocation to the factors.

The residual is summed on the binned cube, in which a *plane* is one bin of the spectral axis.
"""

from dataclasses import replace

import numpy as np
from scipy.ndimage import label

from .._doppler.model import DopplerModel
from .._preprocess.detection.segment import Segment
from .._preprocess.noise.model import Noise
from .._solver.line_model import LineModel
from .._solver.segment_fit import FluxErrorTerms
from .._typing import Array

# Away from the model's lines, a segment's mask is mostly noise. The weight of the residual there
# rises from 0 to 1 as the S/N of its sum rises between these values.
OUTER_SNR_RAMP = 2.0, 3.5
# A Gaussian of unit area and unit sigma falls to this at 3.3 sigma. A sum that extends so far
# hardly changes when the fields fit the noise.
MIN_WING_DENSITY = 0.0017
# Factors that model at least this fraction of a line's flux receive all of its residual.
MIN_MODELLED_FRACTION = 0.4


def measure_residual_flux(
    model: LineModel, amplitudes: Array, noise: Noise, segment: Segment, is_projection: bool
) -> tuple[Array, FluxErrorTerms]:
    """Sum the residual in ``segment``, and allocate it to the factors of ``model``.

    Parameters
    ----------
    model : LineModel
        The unbiased model.
    amplitudes : ndarray
        Its (rows, pixels) unbiased amplitudes, which are zero outside the apertures.
    noise : Noise
        The noise of those pixels.
    segment : Segment
        The region of the binned cube. The residual always counts under the model's lines, and
        elsewhere in ``segment.mask`` only if its sum is significant.
    is_projection : bool
        If true, the residual counts only under the model's lines, and only if it is significant.

    Returns
    -------
    fluxes : ndarray
        The (rank,) correction to each factor's sum over the voxels, in the cube's unit.
    error_terms : FluxErrorTerms
        The noise of the corrected sum, and each factor's fraction of its variance.
    """
    cube, box, channels = segment.cube, segment.box, segment.channel_slice
    line_mask = _find_line_bins(model, segment, noise.mask.footprint) & ~segment.others_mask
    if is_projection:
        segment, line_mask = replace(segment, mask=line_mask), np.zeros_like(line_mask)

    scaled_amplitudes = (amplitudes / noise.sigma).astype(np.float32)
    binning_matrix = segment.build_binning_matrix(noise.mask.footprint)
    predicted = model.predict_binned(scaled_amplitudes, noise.channel_scale, binning_matrix)
    spurious_flux = 0.0
    if noise.is_nominal:  # With no noise to hide it, there is no flux outside these channels.
        model_spectrum = predicted @ cube.pixel_sigma[box[1:]].ravel() * noise.channel_sigma
        spurious_flux = np.nansum(np.delete(model_spectrum, channels))
    predicted = cube.binning.bin_channels(predicted[channels].T).T.reshape(segment.mask.shape)
    valid_fraction = np.broadcast_to(cube.valid_fraction, cube.values.shape)[box]
    predicted = predicted * valid_fraction
    # These data have only the initial baseline subtracted, which is independent of the model.
    residual = cube.values[box] - predicted

    weights = line_mask.astype(np.float32)
    if (outer_mask := segment.mask & ~line_mask).any():
        outer_sum = segment.sum_over_sky(residual * outer_mask).sum()
        snr = abs(outer_sum) / segment.compute_sum_error(outer_mask)
        weights += np.float32(np.interp(snr, OUTER_SNR_RAMP, (0, 1))) * outer_mask
    # Outside both masks, the model has fitted noise or the wings of another source.
    flux_mask = line_mask | segment.mask
    spectrum = segment.sum_over_sky(residual * weights - predicted * ~flux_mask)

    totals = model.sum_rows(amplitudes).sum(1, float)
    observed = segment.sum_over_sky(cube.values[box] * flux_mask)
    allocation = _allocate_planes(model, totals, observed, segment)
    allocated, volumes = allocation.sum(0), weights.sum((1, 2), dtype=float)
    error = segment.compute_sum_error(weights * allocated.astype(np.float32)[:, None, None])
    error *= np.sqrt(volumes.sum() / max(np.sum(weights * valid_fraction), 1))  # Allow for blanks.
    variance_fractions = allocation**2 @ volumes / max(volumes.sum(), 1)
    variance_fractions /= max(allocated**2 @ volumes / max(volumes.sum(), 1), 1e-30)
    fluxes = allocation @ spectrum - allocation.mean(1) * spurious_flux
    return fluxes, FluxErrorTerms(error, variance_fractions, np.zeros(model.rank))


def _find_line_bins(model: LineModel, segment: Segment, footprint: Array) -> Array:
    """Return the mask of the bins of ``segment`` in which the lines of ``model`` may be wrong.

    ``footprint`` is the (rows, columns) mask of the model's pixels.
    """
    # A few fixed profiles can miss any part of a line whose velocity varies.
    if not isinstance(model, DopplerModel):
        return segment.mask
    # The fields are smooth, so one pixel represents each bin.
    bins, pixels = np.unique(segment.get_bin_indices(footprint), return_index=True)
    sample = model.select_pixels(pixels)
    areas = sample.row_profiles.coefficients.sum(1, keepdims=True).clip(1e-300)
    is_line = sample.predict(sample.row_profiles.sigmas / areas) > MIN_WING_DENSITY
    mask = np.zeros((len(segment.mask), segment.sky_mask.size), bool)
    mask[:, bins] = segment.cube.binning.bin_channels(is_line[segment.channel_slice].T).T
    return mask.reshape(segment.mask.shape)


def _allocate_planes(model: LineModel, totals: Array, observed: Array, segment: Segment) -> Array:
    """Return each factor's (rank, planes) fraction of the residual in the planes of ``segment``.

    ``totals`` is the (rank,) sum of the amplitudes, and ``observed`` the (planes,) sum of the data
    in the flux mask. The Doppler components of one source occupy the same planes, so they divide
    the residual by flux. In a plain fit, each plane goes to the factors that are nearest in
    velocity, within its own run of masked planes.
    """
    if isinstance(model, DopplerModel):
        fluxes = np.abs(totals) * model.compute_areas()
        return np.outer(fluxes / max(fluxes.sum(), 1e-300), np.ones(len(observed)))
    spectra = segment.cube.binning.bin_channels(model.shared_spectra.clip(0))
    fluxes = spectra * np.abs(totals)[:, None]
    run_labels, run_count = label(observed != 0)
    allocation = np.zeros(fluxes.shape)
    for planes in (run_labels == run for run in range(1, run_count + 1)):
        size = np.count_nonzero(planes)
        lorentzian = 1 / (1 + np.arange(1 - size, size) ** 2)
        smoothed = np.array([np.convolve(row, lorentzian, "valid") for row in fluxes[:, planes]])
        # The residual of a line that the factors do not model is not allocated to them.
        modelled_fraction = fluxes[:, planes].sum() / np.abs(observed[planes].sum()).clip(1e-300)
        taper = min(modelled_fraction / MIN_MODELLED_FRACTION, 1) ** 2
        allocation[:, planes] = taper * smoothed / smoothed.sum(0).clip(1e-300)
    return allocation
