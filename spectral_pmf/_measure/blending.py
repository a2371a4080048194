"""The blending of a segment's Doppler components, and their grouping into sources."""

from itertools import pairwise

import numpy as np
from scipy.ndimage import label

from .._doppler.model import DopplerModel
from .._numerics.peaks import SOURCE_SADDLE_RATIO, find_prominent_peaks
from .._solver.segment_fit import SegmentFit
from .._typing import Array
from .cache import cache_per_fit

# This many pixels give the overlap of two components to a few per cent.
MAX_SAMPLED_PIXELS = 2048
# Two lines can exchange flux while their widths are within about this ratio. A line that is much
# narrower than another is distinguishable from it at any velocity.
MAX_WIDTH_RATIO = 2.2
# A component is distinct if its blend fraction is below this.
MAX_DISTINCT_BLEND = 0.15
# A peak below this fraction of the highest is no source: a component's outlying pixels reach that.
MIN_PEAK_FRACTION = 0.05
# A saddle separates two sources only if no component has more than this fraction of its flux on
# the far side of it.
MAX_CROSSING_FRACTION = 0.15


@cache_per_fit
def label_components(fit: SegmentFit) -> dict[str, Array]:
    """Return each component's ``"source"`` index, and whether it is ``"distinct"`` from the others.

    Both arrays are (rank,). The result is empty for a plain fit, whose factors are only a basis
    for the whole cube.
    """
    if not isinstance(model := fit.line_model, DopplerModel):
        return {}
    is_distinct = _compute_blend_fractions(model, fit.all_amplitudes) < MAX_DISTINCT_BLEND
    return {"source": _group_into_sources(model, fit.all_amplitudes), "distinct": is_distinct}


def compute_exchangeable_fractions(model: DopplerModel, amplitudes: Array) -> Array:
    """Return the (rank,) relative flux errors from blending, for (rows, pixels) ``amplitudes``.

    They are the blend fractions, tapered to zero for distinct components: the data determine the
    small overlap of two distinct lines, so their noise errors already include it.
    """
    fractions = _compute_blend_fractions(model, amplitudes)
    return fractions * np.interp(fractions / MAX_DISTINCT_BLEND, (0.5, 1), (0, 1))


def _compute_blend_fractions(model: DopplerModel, amplitudes: Array) -> Array:
    """Return the (rank,) fraction of its flux that each component could exchange with the others.

    The boundary between two components of one cloud can lie wherever both have flux. In each
    pixel, the ambiguous flux is the smaller of the two, times the overlap of their Gaussians.
    """
    fluxes, centres, variances = _compute_line_moments(model, amplitudes)
    totals = fluxes.sum(1).clip(1e-300)
    log_sigmas = np.einsum("ki,ki->k", fluxes, np.log(variances)) / totals / 2
    fractions = np.zeros(len(fluxes))
    for k in range(len(fluxes)):
        z_squared = (centres - centres[k]) ** 2 / (variances + variances[k])
        overlaps = np.sum(np.minimum(fluxes, fluxes[k]) * np.exp(-z_squared / 2), axis=1)
        overlaps *= np.exp(-(((log_sigmas - log_sigmas[k]) / np.log(MAX_WIDTH_RATIO)) ** 4))
        fractions[k] = np.linalg.norm(np.delete(overlaps, k)) / totals[k]
    return fractions.clip(0, 1)


def _group_into_sources(model: DopplerModel, amplitudes: Array) -> Array:
    """Return each component's source index, by splitting their summed spectrum at deep saddles.

    A segment can hold several sources: clouds that touch anywhere share one, and the transitions
    of a multiplet span the whole spectral axis.
    """
    channels = np.arange(-1, model.n_channels + 1)[:, None]
    spectra = np.zeros((model.rank, len(channels)))
    for k, (flux, centre, variance) in enumerate(zip(*_compute_line_moments(model, amplitudes))):
        spectra[k] = np.exp(-0.5 * (channels - centre) ** 2 / variance) @ (flux / np.sqrt(variance))
    total = spectra.sum(0)
    cdf = spectra.cumsum(1) / spectra.sum(1, keepdims=True).clip(1e-300)
    peaks = find_prominent_peaks(np.pad(total, 1), SOURCE_SADDLE_RATIO, MIN_PEAK_FRACTION) - 1
    is_joined = np.ones(len(total), bool)
    for left, right in pairwise(peaks):
        saddle = left + total[left:right].argmin()
        is_joined[saddle] = np.minimum(cdf, 1 - cdf)[:, saddle].max() > MAX_CROSSING_FRACTION
    run_labels = np.maximum.accumulate(label(is_joined)[0])
    return np.unique(run_labels[np.argmax(cdf > 0.5, axis=1)], return_inverse=True)[1]


def _compute_line_moments(model: DopplerModel, amplitudes: Array) -> tuple[Array, Array, Array]:
    """Approximate each component by a Gaussian, in a subsample of the pixels.

    Returns
    -------
    fluxes, centres, variances : ndarray
        Each is (rank, sampled pixels), with the spectral axis in channels.
    """
    profiles = model.profiles
    sample = slice(None, None, -(-amplitudes.shape[1] // MAX_SAMPLED_PIXELS) | 1)
    centroids, variances = profiles.compute_moments()
    broadening = profiles.base_sigmas[:, None] ** 2 * np.expm1(2 * profiles.log_widths[:, sample])
    fluxes = model.sum_rows(amplitudes)[:, sample].clip(0) * model.compute_areas()[:, None]
    return fluxes, profiles.shifts[:, sample] + centroids[:, None], variances[:, None] + broadening
