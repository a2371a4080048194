"""The residuals of all pixels, shifted to the frame of each profile and summed.

They give the normal equations for a profile's spline coefficients, of which there are ``size``.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft

from .._typing import Array
from .profiles import SPLINE_VARIANCE, ProfileParameters


class ResidualSums(NamedTuple):
    """The results of `kernels.sum_aligned_residuals`, which add over blocks."""

    residuals: Array  #: (rank, levels, size) weighted residuals times the amplitudes
    coverage: Array  #: (rank, size) weight of the data on each coefficient
    weights: Array  #: (rank, levels) sums of the squared amplitudes
    positions: Array  #: (rank,) sums of each profile's shifts, with the same weights


class AlignedResiduals(NamedTuple):
    """The residuals in the frame of one profile, and the data's response to its coefficients."""

    rhs: Array  #: (size,) minus half the gradient of chi2
    transition_coverage: Array  #: (transitions, size) weight of the data in each transition
    responses: Array  #: (transitions, frequencies) FFT of the multiplet and the typical broadening
    mean: Array  #: (size,) weighted mean of the shifted residuals
    coverage: Array  #: (size,) weight of `mean`
    broadening: Array  #: (frequencies,) FFT of the mean broadening kernel


def combine_levels(profiles: ProfileParameters, sums: ResidualSums, k: int) -> AlignedResiduals:
    """Combine the ``sums`` of profile ``k`` over the width levels at which ``profiles`` has it."""
    has_data = sums.weights[k] > 0
    size = profiles.coefficients.shape[1]
    residuals = sums.residuals[k, has_data]
    weights = sums.weights[k, has_data]
    n_fft = choose_fft_size(size)
    variances = profiles.width_table.variances[k, has_data] + SPLINE_VARIANCE
    transfer = np.exp(-0.5 * np.outer(variances, (2 * np.pi * fft.rfftfreq(n_fft)) ** 2))
    rhs = fft.irfft(np.sum(transfer * fft.rfft(residuals, n_fft), axis=0), n_fft)[:size]
    coverage = sums.coverage[k]
    response = np.sqrt(weights @ transfer**2 / weights.sum())
    mean = residuals.sum(0) / np.maximum(coverage, 1e-9 * coverage.max())
    broadening = weights @ transfer / weights.sum()
    return AlignedResiduals(rhs, coverage[None], response[None], mean, coverage, broadening)


def merge_residuals(parts: list[AlignedResiduals], ffts: Array, sigma: float) -> AlignedResiduals:
    """Merge the residuals of a component's transitions into the frame of its intrinsic profile.

    Parameters
    ----------
    parts : list of AlignedResiduals
        The residuals of each transition.
    ffts : ndarray
        The (transitions, frequencies) transfer functions of their hyperfine structures.
    sigma : float
        The profile's width before broadening, in channels.
    """
    size = len(parts[0].rhs)
    n_fft = choose_fft_size(size)

    def apply_adjoint(rows: list[Array], weights: Array | float = 1.0) -> Array:
        """Correlate each of ``rows`` with its hyperfine structure, and sum with ``weights``."""
        return fft.irfft(np.sum(weights * ffts.conj() * fft.rfft(rows, n_fft), 0), n_fft)[:size]

    # Hyperfine lines that are closer than the profile's width count as one.
    profile_power = np.exp(-((2 * np.pi * sigma * fft.rfftfreq(n_fft)) ** 2))
    powers = (np.abs(ffts) ** 2 @ profile_power / profile_power.sum())[:, None]
    coverage = apply_adjoint([part.coverage for part in parts], powers).clip(0)
    weighted_sum = apply_adjoint([part.mean * part.coverage for part in parts])
    mean = weighted_sum / np.maximum(coverage, 1e-6 * coverage.max())
    rhs = apply_adjoint([part.rhs for part in parts])
    coverages = np.vstack([part.transition_coverage for part in parts])
    responses = ffts * np.vstack([part.responses for part in parts])
    return AlignedResiduals(rhs, coverages, responses, mean, coverage, parts[0].broadening)


def compute_normal_matrix(design: Array, residuals: AlignedResiduals) -> Array:
    """Return the Gram matrix of the (size, profiles) ``design``, as the data weight it.

    Each column is convolved with the responses in ``residuals``, and weighted by their coverage.
    """
    n_fft = choose_fft_size(len(design))
    transforms = fft.rfft(design, n_fft, axis=0)
    matrix = 0.0
    for coverage, response in zip(residuals.transition_coverage, residuals.responses):
        convolved = fft.irfft(transforms * response[:, None], n_fft, axis=0)[: len(design)]
        matrix = matrix + (convolved.T * coverage) @ convolved
    return np.asarray(matrix)


def choose_fft_size(size: int) -> int:
    """Return a fast FFT length for ``size`` samples, padded by a quarter against wrap-around."""
    return fft.next_fast_len(size + size // 4, real=True)
