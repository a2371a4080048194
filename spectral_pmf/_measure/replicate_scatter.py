"""The scatter of the factors over replicate fits."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import linear_sum_assignment

from .._doppler.model import DopplerModel
from .._numerics.linear import compute_cosines
from .._numerics.peaks import SMOOTHING_FWHM_FRACTION, locate_peak
from .._solver.segment_fit import SegmentFit
from .._typing import Array
from .fields import convert_fields
from .flux import Photometry, measure_profiles

# A replicate recovers a factor if the cosine similarity of their profiles exceeds this.
MIN_RECOVERED_COSINE = 0.9


class ReplicateScatter(NamedTuple):
    """The standard deviations of a segment's measurements over the replicates."""

    table: Array  #: (5, rank) of velocity, peak velocity, FWHM, flux and flux fraction.
    spectra: Array  #: (rank, channels)
    amplitudes: Array  #: (rank, pixels)
    intensities: Array  #: (rank, pixels)
    recovered: Array  #: (rank,) fraction of the replicates that recovered each factor.
    fields: dict[str, Array]  #: (rank, pixels) rms difference of each field from the reference.
    line_fluxes: Array  #: (rows,) for each transition of each factor.
    line_intensities: Array  #: (rows, pixels)
    total: float  #: Standard deviation of the sum of the fluxes.


class _RunningVariance:
    """Welford's running variance of arrays of one (rows, pixels) ``shape``."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.means, self.squares = np.zeros((2, *shape), np.float32)
        self.count = 0

    def add(self, rows: Iterable[Array]) -> None:
        """Add one sample, whose ``rows`` can be generated one at a time to save memory."""
        self.count += 1
        for mean, squares, row in zip(self.means, self.squares, rows):
            deviation = row - mean
            mean += deviation / self.count
            squares += deviation * (row - mean)

    def compute_std(self) -> Array:
        """Return the (rows, pixels) sample standard deviation."""
        return np.sqrt(self.squares.clip(0) / (self.count - 1))


def measure_scatter(
    fit: SegmentFit, photometry: Photometry, replicates: Iterable[tuple[SegmentFit, Array | None]]
) -> ReplicateScatter:
    """Match the factors of ``replicates`` to those of ``fit``, and measure their scatter.

    ``photometry`` is the calibration of ``fit``. Each replicate is paired with the (pixels,)
    multiplicities of its bootstrap sample, or with None. Only one is in memory at a time.
    """
    reference = measure_profiles(fit.profiles, photometry)
    areas = np.where(reference.area == 0, 1, reference.area)
    fields = convert_fields(fit, reference.velocity, photometry)
    powers = np.einsum("ki,ki->k", fit.amplitudes, fit.amplitudes, dtype=float)
    _, left, right = np.transpose([locate_peak(profile) for profile in fit.profiles])
    smoothing_sigma = SMOOTHING_FWHM_FRACTION * np.median(np.nan_to_num(right - left).clip(1))
    n_lines = fit.line_model.size // fit.rank

    amplitudes = _RunningVariance(fit.apertures.shape)
    intensities = _RunningVariance(fit.apertures.shape)
    lines = intensities if n_lines == 1 else _RunningVariance(fit.unbiased_rows.shape)
    field_squares = {name: np.zeros(field.shape, np.float32) for name, field in fields.items()}
    tables, line_fluxes, spectra, recovered = [], [], [], []
    for replicate, repeats in replicates:
        replicate, is_recovered = _match_factors(fit, replicate, smoothing_sigma)
        recovered.append(is_recovered)

        velocity, peak_velocity, fwhm, area, _ = measure_profiles(replicate.profiles, photometry)
        rows = replicate.unbiased_rows if repeats is None else replicate.unbiased_rows * repeats
        line_fluxes.append(area.repeat(n_lines) * photometry.sum_over_sky(rows))
        flux = line_fluxes[-1].reshape(-1, n_lines).sum(1)
        tables.append([velocity, peak_velocity, fwhm, flux, flux / (flux.sum() or np.nan)])

        # A map's maximum is noisy, so normalize each map by its projection on the reference.
        overlaps = np.einsum("ki,ki->k", replicate.amplitudes, fit.amplitudes, dtype=float)
        scales = np.where(overlaps > 0, overlaps / np.maximum(powers, 1e-300), 1)
        spectra.append(replicate.spectra * scales[:, None])
        amplitudes.add(map(np.divide, replicate.amplitudes, scales.tolist()))

        area_ratios = area / areas
        intensities.add(map(np.multiply, replicate.unbiased_amplitudes, area_ratios.tolist()))
        if n_lines > 1:
            row_ratios = area_ratios.repeat(n_lines).tolist()
            lines.add(map(np.multiply, replicate.unbiased_rows, row_ratios))
        for name, field in convert_fields(replicate, velocity, photometry).items():
            field_squares[name] += (field - fields[name]) ** 2
        del replicate  # Free it before the next one is fitted.
    return ReplicateScatter(
        table=np.ma.masked_invalid(tables).std(0, ddof=1).filled(np.nan),
        spectra=np.std(spectra, 0, ddof=1),
        intensities=intensities.compute_std() * np.abs(areas)[:, None],
        amplitudes=amplitudes.compute_std(),
        recovered=np.mean(recovered, 0),
        fields={name: np.sqrt(squares / len(tables)) for name, squares in field_squares.items()},
        line_fluxes=np.std(line_fluxes, 0, ddof=1),
        line_intensities=lines.compute_std() * np.abs(areas).repeat(n_lines)[:, None],
        total=float(np.std(np.sum(line_fluxes, 1), ddof=1)),
    )


def _match_factors(fit: SegmentFit, other: SegmentFit, sigma: float) -> tuple[SegmentFit, Array]:
    """Match the factors of ``other`` one to one with those of ``fit``, by their profiles.

    The profiles are first smoothed by a Gaussian of ``sigma`` channels, so that noise from channel
    to channel does not lower their similarity.

    Returns
    -------
    reordered : SegmentFit
        ``other``, with its factors in the order of ``fit``.
    is_recovered : ndarray
        The (rank,) mask of the factors whose match is close, and is not closer to another factor.
    """
    cosines = compute_cosines(*(gaussian_filter1d(f.profiles, sigma) for f in (fit, other)))
    # Doppler replicates are drawn in the order of the fit; keep it even if profiles are similar.
    cosines += np.eye(fit.rank) * isinstance(fit.line_model, DopplerModel)
    indices, order = linear_sum_assignment(cosines, maximize=True)
    is_close = cosines[indices, order] > MIN_RECOVERED_COSINE
    return other.select_factors(order), is_close & (cosines.argmax(0)[order] == indices)
