"""The standard errors of the fluxes, to first order in the noise."""

from typing import NamedTuple

import numpy as np

from .._preprocess.noise.model import NOISE_FREE_METHOD
from .._solver.segment_fit import SegmentFit, crop_margins
from .._typing import Array
from .amplitudes import compute_factor_covariance
from .cache import cache_per_fit
from .flux import Photometry, get_photometry
from .profiles import compute_row_profiles, count_spectral_parameters

# Noise mixes at most this fraction of one factor into another. More belongs to the rotation range.
MAX_MIXING_FRACTION = 0.1
# Replicates of blends show this fraction of the mixing variance that the zeros alone would allow.
MIXING_VARIANCE_SCALE = 0.25
# Per-voxel errors are read only in the map rows at these quantiles of an aperture, to save a pass.
ROW_QUANTILES = np.linspace(0.05, 0.95, 7)


class FluxErrors(NamedTuple):
    """The standard errors of a segment's fluxes."""

    model: Array  #: (rank,) from the noise in each factor's amplitudes and profile.
    residual: Array  #: (rank,) from the residual that each flux includes, and from blending.
    total: float  #: Error of the sum of the fluxes.
    total_residual: float  #: The part of `total` that is due to the residual.

    @property
    def combined(self) -> Array:
        """The (rank,) error of each flux: `model` and `residual`, added in quadrature."""
        return np.hypot(self.model, self.residual)


@cache_per_fit
def compute_flux_errors(fit: SegmentFit) -> FluxErrors:
    """Return the standard errors of the fluxes of ``fit``, and of their sum."""
    photometry = get_photometry(fit)
    sum_error, residual_fractions, blend_fractions = fit.error_terms
    areas = fit.profiles @ photometry.channel_weights
    blending = blend_fractions * np.abs(areas * photometry.sum_over_sky(fit.unbiased_amplitudes))
    if fit.noise.method == NOISE_FREE_METHOD:
        return FluxErrors(np.zeros(fit.rank), blending, 0.0, 0.0)
    inflation = _estimate_variance_inflation(fit)
    errors, total_error = _compute_model_errors(fit, inflation)
    if not sum_error:
        return FluxErrors(errors, blending, total_error, 0.0)
    channel_weight = np.abs(areas).sum() / max(np.abs(fit.profiles.sum(1)).sum(), 1e-300)
    sum_error *= channel_weight * photometry.pixel_weights.mean() * np.sqrt(np.mean(inflation))
    # The total flux is the sum of the data, whose variance can be above or below the model's.
    fractions = residual_fractions / (np.sqrt(residual_fractions).sum() or 1) ** 2
    excess = sum_error**2 - total_error**2
    min_variances = np.minimum(errors**2, fractions * sum_error**2)
    errors = np.sqrt(np.maximum(errors**2 + fractions * min(excess, 0), min_variances))
    residual_errors = np.sqrt(fractions * max(excess, 0) + blending**2)
    return FluxErrors(errors, residual_errors, float(sum_error), float(np.sqrt(max(excess, 0))))


def compute_aperture_variances(fit: SegmentFit, photometry: Photometry) -> Array:
    """Return the (rank,) variance of the flux in each aperture, of a map with the pixels' noise."""
    variances = (photometry.pixel_weights * fit.pixel_noise) ** 2
    return _compute_correlation_areas(fit) * [variances.sum(where=row) for row in fit.apertures]


def _compute_correlation_areas(fit: SegmentFit) -> Array:
    """Return the (rank,) correlation area of the noise within each aperture, in pixels."""
    sides = [max(round(size**0.5), 1) for size in np.count_nonzero(fit.apertures, axis=1)]
    return np.array([fit.noise.correlation.compute_area(np.ones(side)) for side in sides])


def _compute_model_errors(fit: SegmentFit, inflation: Array | float) -> tuple[Array, float]:
    """Propagate the noise to the fluxes of the model, with the variances scaled by ``inflation``.

    To first order there are three contributions: the sum of each factor's amplitudes ``G``, the
    area of its profile ``F``, and the mixing of each profile into the others.

    Returns
    -------
    errors : ndarray
        The (rank,) standard error of each factor's flux.
    total_error : float
        The standard error of their sum, which mixing does not change.
    """
    noise, photometry = fit.noise, get_photometry(fit)
    unit = float(np.median(noise.sigma))  # Working in this unit keeps the squares in range.
    areas = fit.profiles @ photometry.channel_weights / unit
    covariance = compute_factor_covariance(fit) * unit**2
    sum_errors = areas * np.sqrt(compute_aperture_variances(fit, photometry)) / unit
    variances = sum_errors**2 * covariance.diagonal()
    cross_terms = sum_errors @ covariance @ sum_errors - variances.sum()
    mixing_variances = 0.0
    if not fit.has_fixed_spectra:
        length, beams = noise.correlation.length, _compute_correlation_areas(fit)
        totals = photometry.sum_over_sky(fit.unbiased_amplitudes)
        rows = compute_row_profiles(fit)
        F = fit.line_model.sum_rows(rows) * (fit.rank / len(rows) / unit) * noise.channel_scale
        G = fit.weighted_amplitudes / (noise.sigma / unit).astype(np.float32)
        # The variance of an element of F, for unit noise.
        var_F = np.linalg.pinv((G @ G.T).astype(float), 1e-9, hermitian=True).diagonal() * beams
        # The response of each area to the noise in each channel, less what G compensates for.
        channel_weights = crop_margins(photometry.channel_weights[None], noise)
        responses = (F != 0) * (channel_weights * np.nan_to_num(noise.channel_sigma))
        responses -= np.linalg.lstsq(F.T, responses.T)[0].T @ F * (F != 0)
        powers = np.sum(responses**2, axis=1)
        # The profiles also inherit the error of the initial baseline fit.
        powers += np.sum((responses @ fit.dataset.baseline.error_spectra.T) ** 2, axis=1)
        free_fraction = count_spectral_parameters(fit.line_model, F) / max(
            int(np.count_nonzero(F)), 1
        )
        variances += free_fraction * totals**2 * var_F * length * powers
        # F[k] gains a fraction of F[j], and G[j] loses that fraction of G[k]. The zeros of F and
        # of G each add to the precision of that fraction.
        from_F = (fit.spectra * noise.channel_scale <= 0) @ (F**2).T / length
        from_G = (G**2) @ (G <= 0).astype(G.dtype).T / covariance.diagonal().clip(1e-300) / beams
        mixing = 1 / (from_F / var_F.clip(1e-300)[:, None] + from_G + 1 / MAX_MIXING_FRACTION**2)
        pairs = MIXING_VARIANCE_SCALE * mixing * np.outer(totals, areas) ** 2
        pairs *= 1 - np.eye(fit.rank)
        mixing_variances = free_fraction * (pairs.sum(0) + pairs.sum(1))
    total_error = float(np.sqrt(max(variances.sum() + cross_terms, 0) * np.mean(inflation)))
    return unit * np.sqrt((variances + mixing_variances) * inflation), unit * total_error


def _estimate_variance_inflation(fit: SegmentFit) -> Array | float:
    """Return the (rank,) ratio of the per-voxel variance to the separable one, under each line.

    The separable variance is the product of a pixel's and a channel's. The ratio is 1 if the noise
    has no per-voxel errors.
    """
    if (noise := fit.noise).voxels is None:
        return 1.0
    pixel_rows = np.nonzero(noise.mask.footprint)[0]
    profiles = fit.line_model.sum_rows(compute_row_profiles(fit))
    inflation = np.ones(fit.rank)
    for k in np.flatnonzero(fit.apertures.any(1)):  # A region can exclude a whole factor.
        weights = (profiles[k] / max(profiles[k].max(), 1e-300) * noise.channel_scale) ** 2
        samples = []
        for y in np.unique(np.quantile(pixel_rows[fit.apertures[k]], ROW_QUANTILES).astype(int)):
            pixels = noise.mask.get_pixel_slice(slice(y, y + 1))
            sigma = noise.read_sigma(slice(y, y + 1))[:, 0, noise.mask.footprint[y]]
            ratios = noise.channel_sigma[:, None] * noise.sigma[pixels] / sigma
            samples.append((weights @ np.nan_to_num(ratios) ** 2)[fit.apertures[k, pixels]])
        if (precisions := np.concatenate(samples)).any():
            inflation[k] = np.mean(weights.sum() / precisions[precisions > 0])
    return inflation
