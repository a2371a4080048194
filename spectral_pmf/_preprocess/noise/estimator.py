"""Construction of a cube's noise model: estimated, or supplied and checked against the data."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..._blocks.chunk_reader import ChunkReader
from ..._blocks.chunks import Chunks
from ..._blocks.first_pass import FirstPass, Sample
from ..._numerics.footprint import find_central_square
from ..._numerics.pixel_mask import PixelMask
from ..._runtime import warn_caller
from ..._typing import Array
from ...exceptions import NoiseEstimationError, NoiseWarning
from .channels import has_enough_channels
from .correlation import MAX_PIXEL_LAG, Correlation, estimate_beam_area, measure_spatial_correlation
from .growth import with_signal_dependence
from .model import NOISE_FREE_METHOD, Noise
from .noiseless import has_no_noise, is_model_residual
from .pixels import compute_pixel_sigma, extract_unit_noise, sum_noise_squares
from .planning import Method, NoisePlan, compute_sample_stride, make_plan
from .supplied import make_supplied_noise

# The sigma of a noise-free cube is this fraction of its peak, which sets the detail that is fitted.
NOMINAL_SIGMA_FRACTION = 1e-3
# This many voxels give the spatial correlation to a few per cent.
CUTOUT_VOXELS = 2**16
# A supplied noise that is wrong by this factor, which exceeds any estimation error, is reported.
MAX_SUPPLIED_RATIO = 1.5
# Fewer values than this could differ by that factor by chance.
MIN_COMPARED_VALUES = 200
# The line-free channels are chosen again if they hold more than this fraction of the detected flux.
MAX_MISSED_FLUX_FRACTION = 0.3
# They then exclude the channels above this fraction of the peak of the detected spectrum.
LINE_WING_FRACTION = 0.05


def find_missed_lines(noise: Noise, spectrum: Array) -> Array | None:
    """Return the mask of the lines in the detected ``spectrum``, if ``noise`` was measured in them.

    A compact source is diluted in the statistics of whole channels, but biases the noise map. The
    result is None if that did not happen, or if too few line-free channels would remain.
    """
    flux = spectrum.clip(0)
    is_missed = flux[noise.line_free].sum() > MAX_MISSED_FLUX_FRACTION * flux.sum()
    has_line = flux > LINE_WING_FRACTION * flux.max()
    return has_line if is_missed and has_enough_channels(noise.line_free & ~has_line) else None


@dataclass(frozen=True, eq=False)
class NoiseEstimator:
    """Builds noise models for the cube that `chunks` reads."""

    chunks: Chunks
    first_pass: FirstPass
    sample: Sample
    is_noise_free: bool = False  #: whether the data are already known to have no noise

    def estimate(self, line_free: Array | None, lines: Array | None = None) -> Noise:
        """Measure the noise, given masks of the user's ``line_free`` and of known ``lines``."""
        footprint, valid_channels, _ = self.first_pass
        data = self.sample.data
        if self.is_noise_free or (line_free is None and has_no_noise(data, valid_channels)):
            return self._make_nominal_noise()
        if (baseline := self.chunks.baseline) is not None:
            lines = ~baseline.line_free if lines is None else lines | ~baseline.line_free
        plan = make_plan(data, valid_channels, self._beam_count, line_free, lines)
        squares, counts = self.chunks.build_raw_blocks(footprint).gather(sum_noise_squares, plan)
        sigma = compute_pixel_sigma(squares, counts, footprint, plan)
        sigma /= np.sqrt(1 - self._compute_baseline_leverage(plan))
        noise = Noise(PixelMask(footprint), sigma, plan.channel_sigma, plan.line_free)
        noise = replace(noise, method=str(plan.method), correlation=self._measure_correlation(plan))
        if plan.method is Method.LINE_FREE:
            return with_signal_dependence(noise, self.sample, self.chunks)
        is_model = is_model_residual(data[valid_channels], sigma[self.sample.pixels[footprint]])
        return self._make_nominal_noise() if is_model else noise

    def _make_nominal_noise(self) -> Noise:
        """Return uniform weights, for a cube that has no noise."""
        footprint, valid_channels, _ = self.first_pass
        peak = np.nanmax(np.abs(self.sample.data), where=np.isfinite(self.sample.data), initial=0)
        sigma = np.full(np.count_nonzero(footprint), NOMINAL_SIGMA_FRACTION * float(peak))
        channel_sigma = np.where(valid_channels, 1.0, np.nan)
        line_free = np.zeros_like(valid_channels)
        return Noise(PixelMask(footprint), sigma, channel_sigma, line_free, NOISE_FREE_METHOD)

    def from_errors(self, errors: Array | ChunkReader) -> Noise:
        """Return the noise with the user's ``errors``, and the correlation of the data.

        Issue a `NoiseWarning` if the scatter of the data contradicts the errors.
        """
        footprint, valid_channels, _ = self.first_pass
        noise = make_supplied_noise(errors, footprint, len(valid_channels), self.chunks.resources)
        valid_channels = valid_channels & noise.valid_channels
        with suppress(NoiseEstimationError):  # Then there is no estimate to compare with.
            plan = make_plan(self.sample.data, valid_channels, self._beam_count, None, None)
            self._warn_if_inconsistent(noise, plan)
            noise = replace(noise, correlation=self._measure_correlation(plan))
        return noise

    def _warn_if_inconsistent(self, noise: Noise, plan: NoisePlan) -> None:
        """Issue a `NoiseWarning` if the supplied ``noise`` differs from what ``plan`` measures."""
        stride = compute_sample_stride(self.sample.data)
        data = np.compress(noise.mask.footprint[self.sample.pixels], self.sample.data, axis=1)
        squares, counts = np.sum(sum_noise_squares(data[:, ::stride].copy(), plan), axis=1)
        supplied = noise.sigma[self.sample.pixels[noise.mask.footprint]][::stride]
        has_noise = squares > 0
        if counts[has_noise].sum() < MIN_COMPARED_VALUES:
            return
        measured = plan.scale * np.sqrt(squares[has_noise] / counts[has_noise], dtype=float)
        ratio = np.median(measured / supplied[has_noise])
        ratio *= np.nanmedian(plan.channel_sigma / noise.channel_sigma)
        if max(ratio, 1 / ratio) > MAX_SUPPLIED_RATIO:
            warn_caller(
                f"The data scatter {ratio:.2g} times as much as the noise that was supplied, which "
                "biases chi2, the rank and the errors. Check that noise is a sigma in the cube's "
                "unit, or omit it to have it measured.",
                NoiseWarning,
            )

    @cached_property
    def _cutout(self) -> Array:
        """The (channels, rows, columns) data at the map's centre; NaN outside the footprint."""
        footprint, n_channels = self.first_pass.footprint, len(self.sample.data)
        box = find_central_square(footprint, int(np.clip(np.sqrt(2**19 / n_channels), 24, 64)))
        pixels = np.zeros_like(footprint)
        pixels[box] = footprint[box]
        data = self.chunks.read_pixels(pixels)
        if footprint[box].all():
            return data.reshape(n_channels, *footprint[box].shape)
        cutout = np.full((n_channels, *footprint[box].shape), np.nan, data.dtype)
        cutout[:, footprint[box]] = data
        return cutout

    @cached_property
    def _beam_area(self) -> float:
        """A rough correlation area in pixels, from the first channels of `_cutout`."""
        channel_count = max(8, CUTOUT_VOXELS // 2 // self._cutout[0].size)
        channels = np.flatnonzero(self.first_pass.valid_channels)[:channel_count]
        return estimate_beam_area(self._cutout[channels])

    @property
    def _beam_count(self) -> float:
        """A rough number of independent pixels in the map."""
        return len(self.first_pass.importance) / self._beam_area

    def _measure_correlation(self, plan: NoisePlan) -> Correlation:
        """Return the spectral correlation of ``plan``, with the spatial one of `_cutout`."""
        cutout, max_lag = self._cutout, MAX_PIXEL_LAG
        max_voxels = CUTOUT_VOXELS * int(np.clip(self._beam_area / 4, 1, 4))
        if (
            self._beam_area < 2
        ):  # In nearly white noise, a small cutout has enough independent pixels.
            rows, columns = find_central_square(np.isfinite(cutout[plan.channels]).any(0), 32)
            cutout, max_voxels, max_lag = cutout[:, rows, columns], max_voxels // 2, 8
        noise = extract_unit_noise(np.ascontiguousarray(cutout).reshape(len(cutout), -1), plan)
        images = noise[:: -(-noise.size // max_voxels)].reshape(-1, *cutout.shape[1:])
        spectral = plan.signal.spectral
        if leverage := self._compute_baseline_leverage(plan):
            # Subtracting a smooth baseline leaves the residual anticorrelated at long lags.
            spectral = leverage + (1 - leverage) * spectral[np.logical_and.accumulate(spectral > 0)]
        return Correlation(spectral, measure_spatial_correlation(images, max_lag))

    def _compute_baseline_leverage(self, plan: NoisePlan) -> float:
        """Return the fraction of the line-free channels' variance that the baseline fit removed."""
        baseline = self.chunks.baseline
        if baseline is None or plan.method is not Method.LINE_FREE:
            return 0.0
        length = 2 * plan.signal.spectral.clip(0).sum() - 1
        polynomial_count = baseline.order + 1
        parameter_count = (
            polynomial_count * length + len(baseline.refitted_basis) - polynomial_count
        )
        return min(parameter_count / max(baseline.line_free.sum(), 1), 0.5)
