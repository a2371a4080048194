"""The velocity, width, optical depth and excitation temperature of each component in each pixel."""

import numpy as np
from astropy.stats import gaussian_fwhm_to_sigma

from .._doppler.model import DopplerModel
from .._solver.segment_fit import SegmentFit
from .._typing import Array
from .cache import cache_per_fit
from .flux import Photometry, compute_intrinsic_fraction, get_photometry, measure_factors
from .profiles import MIN_BAND_FRACTION, compute_band_fractions

# Below this optical depth, a line does not constrain its saturation brightness.
MIN_OPTICAL_DEPTH = 0.3
# Temperature of the cosmic microwave background.
CMB_KELVIN = 2.73


@cache_per_fit
def measure_fields(fit: SegmentFit) -> dict[str, Array]:
    """Return the (rank, pixels) fields of ``fit`` by name; empty for a plain fit.

    ``"velocity"`` and ``"width"`` (the FWHM) are in the unit of the spectral axis, usually km/s.
    A fit with optical depth adds ``"opacity"``, and ``"excitation"`` in K if the cube's unit can be
    converted to a brightness temperature.
    """
    weights = fit.weighted_amplitudes if fit.uses_full_centroids else None
    return convert_fields(fit, measure_factors(fit).velocity, get_photometry(fit), weights)


def get_field(fit: SegmentFit, name: str, default: Array) -> Array:
    """Return the (rank, pixels) field ``name``, or the (rank,) ``default`` in every pixel."""
    return np.broadcast_to(measure_fields(fit).get(name, default[:, None]), fit.apertures.shape)


def convert_fields(
    fit: SegmentFit, velocities: Array, photometry: Photometry, weights: Array | None = None
) -> dict[str, Array]:
    """Convert the fields of ``fit`` from channels to the physical units of `measure_fields`.

    Parameters
    ----------
    fit : SegmentFit
        The fit. The result is empty unless it is a Doppler fit.
    velocities : ndarray
        The (rank,) velocity of each component's mean profile, on ``photometry.axis``.
    photometry : Photometry
        The spectral axis, instrumental width and temperature scale.
    weights : ndarray, optional
        The (rank, pixels) weights of the pixels in the mean profiles; by default, their fluxes.
    """
    if not isinstance(model := fit.line_model, DopplerModel):
        return {}
    weights = fit.unbiased_amplitudes * fit.apertures if weights is None else weights
    axis, profiles = photometry.axis, model.profiles
    order, channels = np.argsort(axis), np.arange(len(axis))
    offsets = profiles.shifts - profiles.compute_mean_fields(weights)[0][:, None].astype(np.float32)
    centres = np.interp(velocities, axis[order], order)[:, None] + offsets
    fwhm = profiles.compute_fwhm()
    intrinsic = compute_intrinsic_fraction(fwhm, np.reshape(photometry.instrument_fwhm, (-1, 1)))
    spacing = np.interp(centres, channels, np.abs(np.gradient(axis)))
    fields = {"velocity": np.interp(centres, channels, axis), "width": fwhm * intrinsic * spacing}
    if profiles.has_optical_depth:
        fields["opacity"], saturation = _measure_saturation(model, weights, fwhm)
        if photometry.temperature_scales:  # Assume that the gas fills the beam.
            kelvin_per_unit, t0 = photometry.temperature_scales  # t0 is h nu / k.
            radiation = saturation.clip(0) * kelvin_per_unit + t0 / np.expm1(t0 / CMB_KELVIN)
            fields["excitation"] = t0 / np.log1p(t0 / radiation)
    return fields


def _measure_saturation(model: DopplerModel, amplitudes: Array, fwhm: Array) -> tuple[Array, Array]:
    """Measure the opacity from the (rank, pixels) ``amplitudes``, and ``fwhm`` in channels.

    Returns
    -------
    optical_depth : ndarray
        The (rank, pixels) sum of the optical depths at the centres of the hyperfine lines.
    saturation : ndarray
        The (rank, pixels) brightness of an opaque line, in the cube's unit.
    """
    areas = fwhm * np.float32(gaussian_fwhm_to_sigma * np.sqrt(2 * np.pi))
    tau = model.profiles.optical_depths / areas.clip(1e-6)
    saturation = amplitudes / model.sum_rows(compute_band_fractions(model)).clip(MIN_BAND_FRACTION)
    saturation = saturation * model.row_profiles.compute_opaque_heights()[:: model.line_list.size]
    saturation = saturation / (areas * tau.clip(MIN_OPTICAL_DEPTH))
    return tau / np.float32(model.line_list.coverage[0]), saturation.astype(np.float32)
