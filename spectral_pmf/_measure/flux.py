"""The velocity, width, intensity and flux of each factor."""

from typing import NamedTuple

import numpy as np

from .._numerics.peaks import find_main_line, locate_peak
from .._preprocess.dataset import Dataset
from .._solver.segment_fit import SegmentFit
from .._typing import Array
from .cache import cache_per_fit
from .profiles import compute_instrument_fwhm, get_unbiased_model


class ProfileMeasures(NamedTuple):
    """The (rank,) measurements of line profiles, in the unit of the spectral axis."""

    velocity: Array  #: Centroid of the line that contains the peak.
    peak_velocity: Array
    fwhm: Array  #: Corrected for the instrumental width.
    area: Array  #: Integrated intensity for an amplitude of 1.
    centroid: Array  #: Centroid of the whole profile.


class Photometry(NamedTuple):
    """The calibration that converts a segment's profiles and amplitudes to physical quantities."""

    axis: Array  #: (channels,) spectral coordinates.
    channel_weights: Array  #: (channels,) integrated intensity of a unit value.
    pixel_weights: Array  #: (pixels,) flux of a unit integrated intensity.
    instrument_fwhm: Array | float  #: (rank,) instrumental FWHM in channels, or 0.
    #: The cube's unit and the line's ``h nu / k``, both in K; None if they are unknown.
    temperature_scales: tuple[float, float] | None

    def sum_over_sky(self, maps: Array) -> Array:
        """Return the (rank,) sums of the (rank, pixels) ``maps``, weighted by `pixel_weights`."""
        return np.einsum("ki,i->k", maps, self.pixel_weights, dtype=float)


@cache_per_fit
def get_photometry(fit: SegmentFit) -> Photometry:
    """Return the calibration of ``fit``, extrapolated over the margins of ``fit.profiles``."""
    axis, channel_weights, pixel_weights, _, lsf, temperature_scales = fit.dataset.calibration
    if margin := (fit.profiles.shape[1] - len(axis)) // 2:
        steps = np.arange(1, margin + 1)
        first, last = np.diff(axis)[[0, -1]] if len(axis) > 1 else (1, 1)
        axis = np.concatenate([axis[0] - first * steps[::-1], axis, axis[-1] + last * steps])
        channel_weights = np.pad(channel_weights, margin, "edge")
    fwhm = 0.0 if lsf is None else compute_instrument_fwhm(fit.line_model, lsf, fit.unbiased_rows)
    pixel_weights = pixel_weights[fit.noise.mask.footprint]
    return Photometry(axis, channel_weights, pixel_weights, fwhm, temperature_scales)


def measure_profiles(profiles: Array, photometry: Photometry) -> ProfileMeasures:
    """Measure the (rank, channels) ``profiles``. An empty one has NaN velocities and width."""
    axis = photometry.axis
    integrand = profiles * photometry.channel_weights
    area = integrand.sum(1)
    channels = np.array([locate_peak(profile) for profile in profiles])
    peak, left, right = np.interp(channels, np.arange(len(axis)), axis).T
    channel_fwhm = channels[:, 2] - channels[:, 1]
    centroid = integrand @ axis / np.where(area > 0, area, np.nan)
    velocity = centroid.copy()
    for k, line in enumerate(map(find_main_line, profiles, channel_fwhm)):
        if (line_area := integrand[k, line].sum()) > 0:
            velocity[k] = integrand[k, line] @ axis[line] / line_area
    intrinsic = compute_intrinsic_fraction(channel_fwhm, photometry.instrument_fwhm)
    return ProfileMeasures(velocity, peak, np.abs(right - left) * intrinsic, area, centroid)


def compute_intrinsic_fraction(fwhm: Array, instrument_fwhm: Array | float) -> Array:
    """Return the fraction of ``fwhm`` left by subtracting ``instrument_fwhm`` in quadrature."""
    return np.sqrt((1 - (instrument_fwhm / np.maximum(np.abs(fwhm), 1e-30)) ** 2).clip(0))


@cache_per_fit
def measure_factors(fit: SegmentFit) -> ProfileMeasures:
    """Measure the unbiased profiles of ``fit``."""
    measured = measure_profiles(fit.profiles, get_photometry(fit))
    return measured._replace(velocity=measured.centroid) if fit.uses_full_centroids else measured


def compute_intensities(fit: SegmentFit) -> Array:
    """Return the (rank, pixels) integrated intensities of the factors of ``fit``."""
    return fit.unbiased_amplitudes * measure_factors(fit).area[:, None]


def compute_line_intensities(fit: SegmentFit) -> Array:
    """Return the (rows, pixels) integrated intensities of each transition of each factor."""
    return fit.unbiased_rows * fit.line_model.expand_rows(measure_factors(fit).area)[:, None]


def compute_fluxes(fit: SegmentFit) -> Array:
    """Return the (rank,) fluxes of ``fit``: the integrated intensities, summed over the sky."""
    return measure_factors(fit).area * get_photometry(fit).sum_over_sky(fit.unbiased_amplitudes)


def sum_segment_spectrum(fit: SegmentFit, factors: Array, aperture: Array | None = None) -> Array:
    """Return the (channels,) flux density of the factors of ``fit`` with the indices ``factors``.

    The sum covers the (pixels,) mask ``aperture``; by default, each factor's own aperture.
    """
    model, amplitudes = get_unbiased_model(fit)
    rows = model.get_rows(factors)
    aperture = model.expand_rows(fit.apertures)[rows] if aperture is None else aperture
    weights = get_photometry(fit).pixel_weights.astype(np.float32)
    spectrum = model.select_factors(factors).predict_sum(amplitudes[rows] * aperture * weights)
    return spectrum * fit.dataset.calibration.flux_density_factors


def measure_detected_flux(dataset: Dataset) -> tuple[float, float]:
    """Sum the data of ``dataset`` within its detection mask, independently of any model.

    Returns
    -------
    flux, error : float
        The sum and its standard error; NaN if no emission was detected.
    """
    detection, footprint = dataset.detection, dataset.mask.footprint
    if not detection.has_emission:
        return np.nan, np.nan
    channel_weights = dataset.calibration.channel_weights
    brightness = detection.binning.expand_to_pixels(detection.image, footprint).clip(0) + 1e-300
    pixel_weight = np.average(dataset.calibration.pixel_weights[footprint], weights=brightness)
    flux = detection.spectrum @ channel_weights * pixel_weight
    return float(flux), float(detection.error * channel_weights.mean() * pixel_weight)
