"""The line profiles that a model reports, and their normalization.

The amplitudes have one *row* for each transition of each factor. The *band* is the observed range
of the spectral axis.
"""

from dataclasses import replace

import numpy as np

from .._doppler.line_list import LineList
from .._doppler.model import DopplerModel
from .._nmf.model import NMFModel
from .._solver.line_model import LineModel
from .._solver.segment_fit import SegmentFit, crop_margins
from .._typing import Array
from .cache import cache_per_fit

# At least this fraction of a profile must be in the band for the remainder to be extrapolated.
MIN_BAND_FRACTION = 0.01
# Below this fraction of its peak, a profile may be leakage from another factor.
MAX_LEAKAGE_FRACTION = 0.1


def compute_mean_spectra(model: LineModel, amplitudes: Array) -> Array:
    """Return each factor's (rank, channels) profile, at its ``amplitudes``-weighted mean fields."""
    if not isinstance(model, DopplerModel):
        return model.shared_spectra
    totals = amplitudes.sum(1, float).clip(1e-300)[:, None]
    return model.sum_rows(_compute_row_spectra(model, amplitudes) * totals) / model.sum_rows(totals)


def compute_unbiased_profiles(model: LineModel, amplitudes: Array) -> Array:
    """Return the (rank, channels + 2 * margin) profiles from which the factors are measured.

    A Doppler component is one optically thin line at its ``amplitudes``-weighted mean fields, with
    equal margins at both ends of the band. A plain factor is its spectrum, with no margins.
    """
    if not isinstance(model, DopplerModel):
        return model.shared_spectra
    margin = model.n_channels // 2 + 4 + int(np.abs(model.line_list.extent).max())
    weights, end = model.sum_rows(amplitudes), model.n_channels + margin
    return model.profiles.as_thin().compute_mean_profiles(weights, -margin, end)


def count_spectral_parameters(model: LineModel, spectra: Array) -> float:
    """Return the effective number of free parameters in the ``spectra`` of ``model``."""
    if not isinstance(model, DopplerModel):
        return float(np.count_nonzero(spectra))
    free_ratio_count = max(model.profiles.ratios.size - model.size, 0)
    return float(model.profiles.effective_dof.sum() + free_ratio_count)


@cache_per_fit
def compute_row_profiles(fit: SegmentFit) -> Array:
    """Return the (rows, channels) spectra of a unit value in each row of ``fit.unbiased_rows``."""
    if not (isinstance(model := fit.line_model, DopplerModel) and model.line_names):
        return crop_margins(fit.profiles, fit.noise)
    spectra = _compute_row_spectra(model, fit.unbiased_rows)
    fractions = spectra.sum(1) / model.row_profiles.coefficients.sum(1).clip(1e-300)
    scales = np.tile(model.line_list.flux_scales, model.rank)
    return spectra / (fractions * scales).clip(MIN_BAND_FRACTION)[:, None]


def make_unbiased_model(model: LineModel, profiles: Array, rows: Array) -> tuple[LineModel, Array]:
    """Return a version of ``model``, and its amplitudes, that reproduce the unbiased fluxes.

    ``profiles`` and ``rows`` are as ``SegmentFit.profiles`` and ``SegmentFit.unbiased_rows``.
    """
    if not isinstance(model, DopplerModel):
        return NMFModel(profiles), rows
    scales = profiles.sum(1) / model.compute_areas().clip(1e-300)
    amplitudes = rows / compute_band_fractions(model).clip(MIN_BAND_FRACTION)
    return model.scale_profiles(scales), amplitudes


@cache_per_fit
def get_unbiased_model(fit: SegmentFit) -> tuple[LineModel, Array]:
    """Return `make_unbiased_model` for the unbiased profiles and amplitudes of ``fit``."""
    return make_unbiased_model(fit.line_model, fit.profiles, fit.unbiased_rows)


def compute_instrument_fwhm(model: LineModel, lsf: Array, amplitudes: Array) -> Array:
    """Return the (rank,) instrumental FWHM of the factors of ``model``, in channels.

    ``lsf`` is the FWHM of the line spread function at each channel, and ``amplitudes`` is
    (rows, pixels). For a Doppler component, the result is the width that the instrument adds in
    quadrature, as measured on its brightest transition.
    """
    if not isinstance(model, DopplerModel):
        return np.interp(model.shared_spectra.argmax(1), np.arange(len(lsf)), lsf)
    line_list, row_profiles = model.line_list, model.row_profiles
    brightest = amplitudes.sum(1).reshape(model.rank, -1).argmax(1)
    rows = np.arange(model.rank) * line_list.size + brightest
    centres = row_profiles.compute_moments()[0] + row_profiles.compute_mean_fields(amplitudes)[0]
    weights = amplitudes[rows].clip(0) + 1e-30
    unsplit = replace(line_list, offsets=0 * line_list.offsets).expand_transitions(model.profiles)
    observed_fwhm = np.average(unsplit.compute_fwhm()[rows], 1, weights)
    intrinsic_squared = observed_fwhm**2 - np.interp(centres[rows], np.arange(len(lsf)), lsf) ** 2
    intrinsic_squared /= line_list.doppler_scales[brightest] ** 2
    model_fwhm = np.average(model.profiles.compute_fwhm(), 1, weights)
    return np.sqrt((model_fwhm**2 - intrinsic_squared).clip(0))


def _compute_row_spectra(model: DopplerModel, amplitudes: Array, thin: bool = False) -> Array:
    """Return each row's (rows, channels) spectrum, at its component's weighted mean fields.

    The weights are the (rows, pixels) ``amplitudes``. With ``thin``, optical depth is ignored.
    """
    profiles = model.row_profiles.as_thin() if thin else model.row_profiles
    weights = model.expand_rows(model.sum_rows(amplitudes))
    return profiles.compute_mean_profiles(weights, 0, model.n_channels).clip(0)


def compute_band_fractions(model: DopplerModel) -> Array:
    """Return the (rows, pixels) fraction of each profile that is in the band and counts as flux."""
    fractions = model.row_profiles.compute_axis_fractions(model.n_channels)
    fractions *= np.tile(model.line_list.flux_scales, model.rank)[:, None].astype(np.float32)
    return fractions


def compute_fitted_fractions(model: DopplerModel, amplitudes: Array, is_valid: Array) -> Array:
    """Return the (rows,) fraction of each transition's strength that is in the valid channels.

    ``is_valid`` is the (channels,) mask of those channels. The (rows, pixels) ``amplitudes``
    weight the mean fields at which the profiles are evaluated.
    """
    valid_areas = _compute_row_spectra(model, amplitudes, thin=True) @ is_valid
    fractions = valid_areas / model.row_profiles.coefficients.sum(1).clip(1e-300)
    return fractions * np.tile(model.line_list.coverage, model.rank)


def merge_transitions(model: DopplerModel) -> DopplerModel:
    """Return ``model`` with each component's multiplet replaced by a single line.

    That line has the peak optical depth of the multiplet.
    """
    options = model.options._replace(line_list=LineList.from_single_line(model.n_channels))
    profiles = model.profiles
    if profiles.has_optical_depth:
        ratios = _compute_peak_opacity_ratios(model)[:, None]
        profiles = replace(profiles, log_depths=np.log1p(ratios * np.expm1(profiles.log_depths)))
    if model.line_list.is_truncated:  # The reference transition may lie outside the band.
        shifts = profiles.shifts - np.median(profiles.shifts) + np.float32(model.n_channels / 2)
        profiles = replace(profiles, shifts=shifts)
    return DopplerModel(replace(model.state, profiles=profiles), model.n_channels, options)


def _compute_peak_opacity_ratios(model: DopplerModel) -> Array:
    """Return each component's peak optical depth, over that of one line of its total strength."""
    channel_range = -model.n_channels, 2 * model.n_channels
    split, unsplit = (
        thin.compute_mean_profiles(np.ones_like(thin.shifts), *channel_range).max(1)
        for thin in (model.row_profiles.as_thin(), model.profiles.as_thin())
    )
    return (split.reshape(model.rank, -1).max(1) / unsplit.clip(1e-300)).clip(0, 1).astype("f4")


def select_dominant_channels(profiles: Array, totals: Array, factors: list[int]) -> Array:
    """Return the mask of the channels that the plain ``factors`` dominate, and of their wings.

    Rotations leak the other factors' lines into a profile, which biases its centroid; the mask
    excludes those lines. ``profiles`` is (rank, channels), and ``totals`` is the (rank,) sum of
    each factor's amplitudes.
    """
    fluxes = profiles.clip(0) * totals[:, None]
    smoothed = np.convolve(np.pad(fluxes[factors].sum(0), 1, "edge"), [0.25, 0.5, 0.25], "valid")
    mask = fluxes[factors].sum(0) >= 0.5 * fluxes.sum(0)
    mask[profiles[factors].argmax(1)] = True
    mask &= (smoothed > MAX_LEAKAGE_FRACTION * smoothed.max()) | (len(factors) == len(profiles))
    for step in (1, -1):  # Extend the mask in each direction for as long as the profile falls.
        for channel in range(len(smoothed))[::step][1:]:
            mask[channel] |= mask[channel - step] and smoothed[channel] < smoothed[channel - step]
    return mask
