"""Replicate fits for error estimates: to new noise realizations, or to block bootstrap samples.

A Doppler model is not refitted. Its normal equations give its covariance, from which its noise
replicates are drawn.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import gaussian_filter1d

from .._blocks.chunk_reader import ChunkReader
from .._blocks.chunks import Chunks, Resources
from .._blocks.runners import Blocks, map_in_threads
from .._doppler.field_draws import draw_models
from .._doppler.model import DopplerModel
from .._measure.amplitudes import compute_row_covariance, denoise_rows
from .._measure.finalize import finalize_segment
from .._measure.profiles import compute_mean_spectra, compute_unbiased_profiles, make_unbiased_model
from .._nmf.model import NMFModel, make_feasible_start
from .._nmf.noise_sketch import NoiseSketch, refine_start
from .._numerics.peaks import locate_peak
from .._preprocess.dataset import Dataset
from .._preprocess.noise.model import Noise
from .._solver.loop import ConvergenceCriterion, minimize_chi2
from .._solver.segment_fit import SegmentFit
from .._solver.terms import Model
from .._typing import Array

# A replicate has converged once chi2 falls by less than this times the correlation area, which is
# far below one sigma.
MIN_DELTA_CHI2 = 0.005
# A replicate starts at the solution, so this many iterations are ample.
MAX_ITERATIONS = 100
# If every pixel has this fraction of the channels, blanks change the errors by under 5%.
MIN_VALID_FRACTION = 0.9
# Memory that one sketched replicate needs while it is fitted.
BYTES_PER_AMPLITUDE = 64
# Fewer bootstrap blocks than this give no useful scatter.
MIN_BLOCK_COUNT = 5
# By default this many blocks span the map, since about 50 give errors that are good to 10%.
BLOCKS_PER_SIDE = 7
# The simulated truth is smoothed with a sigma of this fraction of the FWHM, widening it by only 3%.
TRUTH_SMOOTHING_FWHM = 0.1

Generators = list[np.random.Generator]


def fit_noise_replicates(
    fit: SegmentFit,
    get_model: Callable[[], NMFModel],
    rngs: Generators,
    resources: Resources,
    get_reader: Callable[[], Callable[[slice], Array]],
) -> Iterator[SegmentFit]:
    """Yield fits to simulated observations of the model of ``fit`` (a parametric bootstrap).

    Parameters
    ----------
    fit : SegmentFit
        The fit to replicate.
    get_model : callable
        Returns the line model of ``fit`` with its constraints. It is called only for a plain fit.
    rngs : list of numpy.random.Generator
        One generator for each replicate.
    resources : Resources
        The memory limit and the scheduler.
    get_reader : callable
        Returns a function that reads a slice of the cube's rows. It is called only if the cube's
        blanks or per-voxel errors affect the result.
    """
    if isinstance(fit.line_model, DopplerModel):
        yield from _draw_doppler_replicates(fit, fit.line_model, rngs)
        return
    noise = fit.noise
    dataset = replace(fit.dataset, baseline=fit.dataset.baseline.zero_coefficients())
    truth = _estimate_true_model(get_model(), fit.profiles)
    amplitudes = denoise_rows(fit).clip(0)
    model = Model((truth,), pixel_weights=fit.model.pixel_weights)
    start = make_feasible_start(truth, noise)
    if noise.voxels is None and fit.voxel_counts.min() > MIN_VALID_FRACTION * noise.shape[1]:
        sketch = NoiseSketch(truth.spectra, amplitudes, dataset)
        del amplitudes

        def fit_sketch(rng: np.random.Generator) -> SegmentFit:
            """Fit one noise realization, drawn by ``rng`` in the compressed form of ``sketch``."""
            block, refined = sketch.draw(rng), start
            if model.pixel_weights is None and start.constraints is None:
                refined = refine_start(start, block, _make_criterion(noise).min_delta_chi2)
            is_cold = refined is start
            return _refit(Blocks.from_block(block), dataset, model.with_term(0, refined), is_cold)

        max_threads = resources.memory / 2 // (BYTES_PER_AMPLITUDE * fit.amplitudes.size)
        yield from map_in_threads(fit_sketch, rngs, max_threads)
        return
    resources, read_observed = replace(resources, progress=False), get_reader()
    for rng in rngs:
        reader = _SimulatedReader(model, amplitudes, noise, read_observed, int(rng.integers(2**62)))
        chunks = Chunks(reader, resources, truth.estimate_memory(2 * truth.size))
        dataset = replace(dataset, reader=chunks)
        yield _refit(dataset.blocks, dataset, model.with_term(0, start))


def _estimate_true_model(model: NMFModel, profiles: Array) -> NMFModel:
    """Return ``model`` with the unbiased ``profiles`` as its spectra, smoothed if unconstrained.

    This removes the pedestal that noise leaves beside the lines, and their sharp edges. Such edges
    would constrain a replicate's rotation more tightly than the real lines constrain the fit's.
    """
    if model.constraints is None:
        _, left, right = np.transpose([locate_peak(profile) for profile in profiles])
        sigmas = np.fmax(TRUTH_SMOOTHING_FWHM * (right - left), 0.1)
        profiles = np.clip(list(map(gaussian_filter1d, profiles, sigmas)), 0, None)
    return model.with_spectra(profiles)


def _draw_doppler_replicates(
    fit: SegmentFit, model: DopplerModel, rngs: Generators
) -> Iterator[SegmentFit]:
    """Yield ``fit`` with its fields and amplitudes perturbed according to their covariance.

    ``model`` is the line model of ``fit``, and ``rngs`` has one generator for each replicate.
    """
    noise, correlation, box_mask = fit.noise, fit.noise.correlation, fit.noise.mask.box_mask
    amplitudes = make_unbiased_model(model, fit.profiles, denoise_rows(fit).clip(0))[1]
    drawn_models = draw_models(model, amplitudes, noise, rngs)
    eigenvalues, eigenvectors = np.linalg.eigh(compute_row_covariance(fit))
    root = eigenvectors * np.sqrt(eigenvalues.clip(0))
    # The error of an intensity grows as the square root of the line width.
    fwhm = model.expand_rows(model.profiles.compute_fwhm())
    mean_fwhm = np.average(fwhm, 1, amplitudes + 1e-30)[:, None]
    scales = (fit.pixel_noise * np.sqrt(fwhm / mean_fwhm.clip(1e-30))).astype(noise.dtype)
    for drawn_model, rng in zip(drawn_models, rngs):
        white = rng.standard_normal((len(root), *correlation.pad_shape(box_mask.shape)), np.float32)
        errors = (root @ correlation.correlate_images(white)[:, box_mask] * scales).astype("f4")
        replicate = replace(
            fit,
            model=fit.model.with_term(0, drawn_model),
            all_amplitudes=(fit.all_amplitudes + errors).clip(0),
            unbiased_rows=fit.unbiased_rows + errors,
        )
        yield _update_mean_profiles(replicate, np.float32(1))


def _update_mean_profiles(fit: SegmentFit, repeats: Array | np.float32) -> SegmentFit:
    """Return ``fit`` with its mean profiles recomputed, counting each pixel ``repeats`` times."""
    weights = fit.unbiased_rows * fit.line_model.expand_rows(fit.apertures) * repeats
    profiles = compute_unbiased_profiles(fit.line_model, weights)
    return replace(fit, spectra=compute_mean_spectra(fit.line_model, weights), profiles=profiles)


def choose_block_size(noise: Noise) -> float:
    """Return the default side of a bootstrap block in pixels: at least the correlation length."""
    block_size = round(np.sqrt(len(noise.sigma)) / BLOCKS_PER_SIDE)
    return float(max(block_size, np.ceil(np.sqrt(noise.correlation.area))))


def label_bootstrap_blocks(noise: Noise, block_size: float) -> Array:
    """Return the (pixels,) index of the square of side ``block_size`` that contains each pixel."""
    y, x = np.nonzero(noise.mask.footprint)
    rows, columns = (y - y.min()) // block_size, (x - x.min()) // block_size
    labels = np.unique(rows * noise.mask.footprint.shape[1] + columns, return_inverse=True)[1]
    if (block_count := labels.max() + 1) < MIN_BLOCK_COUNT:
        raise ValueError(
            f"block_size={block_size:.3g} pixels gives too few blocks: {block_count} (minimum "
            f"{MIN_BLOCK_COUNT}). Lower block_size, but not below the beam, or use method='noise'."
        )
    return labels


def fit_bootstrap_replicates(
    fit: SegmentFit,
    get_model: Callable[[], NMFModel],
    samples: Iterator[Array],
    load_dataset: Callable[[], Dataset],
) -> Iterator[tuple[SegmentFit, Array]]:
    """Yield a fit to each bootstrap sample of the pixels, paired with that sample.

    Parameters
    ----------
    fit : SegmentFit
        The fit to replicate.
    get_model : callable
        Returns the line model of ``fit`` with its constraints. It is called only for a plain fit.
    samples : iterator of ndarray
        The (pixels,) multiplicity of each pixel, for each replicate.
    load_dataset : callable
        Returns the dataset with its data. It is called only for a plain fit.
    """
    if isinstance(fit.line_model, DopplerModel):
        # Resampled pixels have no neighbours to regularize the fields, so those stay fixed.
        yield from ((_update_mean_profiles(fit, repeats), repeats) for repeats in samples)
        return
    dataset = load_dataset()
    dataset.blocks.progress = False
    criterion = _make_criterion(dataset.noise)
    model = fit.model.with_term(0, make_feasible_start(get_model(), fit.noise))
    for repeats in samples:
        weights = repeats if model.pixel_weights is None else repeats * model.pixel_weights
        start = replace(model, pixel_weights=weights)
        optimum = minimize_chi2(dataset.blocks, dataset.noise, start, criterion)
        yield finalize_segment(dataset.blocks, dataset, optimum, repeats=repeats), repeats


def _make_criterion(noise: Noise) -> ConvergenceCriterion:
    """Return the convergence criterion of a replicate fit to data with ``noise``."""
    min_delta_chi2 = MIN_DELTA_CHI2 * noise.correlation.area
    return ConvergenceCriterion(MAX_ITERATIONS, min_delta_chi2=min_delta_chi2)


def _refit(blocks: Blocks, dataset: Dataset, start: Model, is_cold: bool = True) -> SegmentFit:
    """Optimize ``start`` on ``blocks``, and finalize it; ``is_cold`` is as in `minimize_chi2`."""
    optimum = minimize_chi2(blocks, dataset.noise, start, _make_criterion(dataset.noise), is_cold)
    return finalize_segment(blocks, dataset, optimum)


@dataclass(eq=False, repr=False)
class _SimulatedReader(ChunkReader):
    """A reader of a model plus a new noise realization, which is blank where the cube is."""

    model: Model
    amplitudes: Array  #: (rank, pixels)
    noise: Noise
    read_observed: Callable[[slice], Array]  #: Reads a slice of the observed cube's rows.
    seed: int

    def __post_init__(self) -> None:
        n_rows, n_columns = self.noise.mask.footprint.shape
        self.shape = len(self.noise.valid_channels), n_rows, n_columns
        self.dtype = np.dtype(self.noise.dtype)

    def read_chunk(self, rows: slice) -> Array:
        """Return the simulated (channels, rows, columns) data in the map's ``rows``."""
        data = self.noise.draw(rows, self.seed)
        pixels = self.noise.mask.get_pixel_slice(rows)
        amplitudes = self.amplitudes[:, pixels].astype(self.dtype, copy=False)
        data += self.noise.mask.embed(self.model.select_pixels(pixels).predict(amplitudes), rows)
        data[np.isnan(self.read_observed(rows))] = np.nan
        return data
