"""Diagnostics of a fit: its degrees of freedom, and factors that are not physical components."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import convolve1d
from scipy.signal import fftconvolve

from .._doppler.model import DopplerModel
from .._numerics.linear import compute_cosines
from .._preprocess.dataset import Dataset
from .._solver.segment_fit import SegmentFit
from .._typing import Array
from .flux import ProfileMeasures
from .profiles import count_spectral_parameters

# Fewer factors than this lie in order by chance too often to be reported as velocity slices.
MIN_SLICE_COUNT = 4
# Two factors are adjacent in velocity within this multiple of their mean FWHM.
MAX_ADJACENT_FWHM = 1.5
# In a run of velocity slices, at least this fraction of the maps are most like an adjacent one.
MIN_ORDERED_FRACTION = 0.8
# The mean cosine distance of adjacent slices' maps is below this fraction of that of all pairs.
MAX_DISTANCE_RATIO = 0.65
# The maps of two lines of the same gas have at least this cosine similarity.
MIN_MAP_COSINE = 0.9
# Their velocity fields have at least this concordance.
MIN_CONCORDANCE = 0.9
# Velocity fields must vary by this fraction of the FWHM to be compared, since flat ones all agree.
MIN_VARIATION_FWHM = 0.05
# This many pixels give a cosine similarity to a few per cent.
MAX_SAMPLED_PIXELS = 4096


def compute_degrees_of_freedom(
    dataset: Dataset, segments: Sequence[SegmentFit], voxel_count: int
) -> float:
    """Return the chi2 expected from noise alone, for ``segments`` and ``voxel_count`` voxels.

    A parameter that is at its bound of zero absorbs no noise. A free one absorbs one unit of white
    noise, and more of noise that is as smooth as the profile or the map that it scales.
    """
    noise, baseline_dof = dataset.noise, dataset.baseline.effective_dof.sum()
    baseline_fraction = min(baseline_dof * noise.correlation.length / noise.shape[1], 1)
    return float(voxel_count * (1 - baseline_fraction) - sum(map(_compute_absorbed_chi2, segments)))


def _compute_absorbed_chi2(fit: SegmentFit) -> float:
    """Return the chi2 of the noise that the amplitudes, spectra and fields of ``fit`` absorb."""
    noise, model = fit.noise, fit.line_model
    mask, correlation = noise.mask, noise.correlation
    n_pixels, n_channels = noise.shape
    spectra = fit.spectra * noise.channel_scale
    correlated = convolve1d(spectra, correlation.two_sided, mode="constant")
    variance = _compute_subspace_variance(spectra, correlated)
    per_pixel = variance * np.count_nonzero(fit.all_amplitudes) / n_pixels
    per_channel = 0.0 if fit.has_fixed_spectra else count_spectral_parameters(model, spectra)
    per_channel /= n_channels
    if per_channel and correlation.spatial.size > 1:
        maps = (fit.weighted_amplitudes * (noise.sigma.min() / noise.sigma)).astype(np.float32)
        images = (np.nan_to_num(mask.embed(row)) for row in maps)
        rows = [fftconvolve(image, correlation.spatial, "same")[mask.footprint] for image in images]
        per_channel *= _compute_subspace_variance(maps, np.array(rows))
    residual_fraction = max(1 - per_pixel / n_channels, 0) * max(1 - per_channel / n_pixels, 0)
    field_chi2 = model.state.regularization.noise_chi2 if isinstance(model, DopplerModel) else 0
    return fit.voxel_counts.sum() * (1 - residual_fraction) + field_chi2 * correlation.length


def _compute_subspace_variance(rows: Array, correlated: Array) -> float:
    """Return the variance per dimension of unit noise, in the subspace that ``rows`` span.

    ``correlated`` is ``rows`` convolved with the autocorrelation function of the noise.
    """
    norms = np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-300)
    rows = rows / norms
    inverse = np.linalg.pinv(rows @ rows.T, 1e-6, hermitian=True)
    return float(np.sum(inverse * (rows @ (correlated / norms).T))) / len(rows)


class Kinematics(NamedTuple):
    """The map and velocity field of one factor, in a subsample of the fitted pixels."""

    weights: Array  #: (pixels,) amplitudes over the noise.
    velocities: Array  #: (pixels,) velocity field.
    velocity: float  #: Velocity of the mean profile.
    fwhm: float  #: Width of the mean profile.


def find_comoving_factors(factors: list[Kinematics]) -> list[int]:
    """Return the indices of the ``factors`` that have another's map and velocity field.

    Only pairs that are resolved in velocity count. They are probably transitions of the same gas.
    """
    maps = np.array([factor.weights for factor in factors], float)
    indices: set[int] = set()
    for k, j in np.argwhere(np.triu(compute_cosines(maps, maps) > MIN_MAP_COSINE, 1)).tolist():
        first, second = factors[k], factors[j]
        covariance = np.cov(first.velocities, second.velocities, aweights=maps[k] * maps[j], ddof=0)
        fwhm = (first.fwhm + second.fwhm) / 2
        is_resolved = abs(first.velocity - second.velocity) > MAX_ADJACENT_FWHM * fwhm
        threshold = MIN_CONCORDANCE * covariance.trace()
        if is_resolved and 2 * covariance[0, 1] > threshold > (MIN_VARIATION_FWHM * fwhm) ** 2:
            indices.update((k, j))
    return sorted(indices)


def find_velocity_slices(fit: SegmentFit, measured: ProfileMeasures) -> list[int]:
    """Return the indices of the longest run of factors that are velocity slices of one line.

    Such factors overlap in velocity according to ``measured``, the measurements of the profiles of
    ``fit``, and each one's map is most similar to that of an adjacent factor. The list is empty if
    there is no such run.
    """
    order = np.argsort(measured.velocity)
    fwhm = measured.fwhm[order]
    is_adjacent = np.diff(measured.velocity[order]) < MAX_ADJACENT_FWHM * (fwhm[1:] + fwhm[:-1]) / 2
    run = max(np.split(order, np.flatnonzero(~is_adjacent) + 1), key=len)
    if len(run) < MIN_SLICE_COUNT:
        return []
    stride = -(-len(fit.noise.sigma) // MAX_SAMPLED_PIXELS)
    maps = fit.weighted_amplitudes[run, ::stride].astype(float)
    distances = 1 - compute_cosines(maps, maps)
    mean_distance = distances[np.triu_indices(len(run), 1)].mean()
    nearest = np.argmin(distances + np.eye(len(run)), axis=1)
    is_ordered = np.mean(np.abs(nearest - np.arange(len(run))) == 1) >= MIN_ORDERED_FRACTION
    is_chain = distances.diagonal(1).mean() < MAX_DISTANCE_RATIO * mean_distance
    return sorted(run.tolist()) if is_ordered and is_chain else []
