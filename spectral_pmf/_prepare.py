"""Preparation of a `Dataset` from a cube and the user's options: baseline, noise and detection."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import label, maximum_filter1d

from ._blocks.chunks import Chunks, MemoryRequirement
from ._blocks.first_pass import FirstPass, Sample, draw_sample, run_first_pass
from ._io.continuum import parse_continuum
from ._io.grid import Grid
from ._io.noise_input import parse_noise
from ._io.noise_model import NoiseModel, unpack_noise_model
from ._io.sky_regions import compute_region_masks
from ._measure.absorption import has_absorption
from ._numerics.peaks import PEAK_SADDLE_RATIO, find_prominent_peaks
from ._observation import Observation
from ._preprocess.baseline.initial_fit import InitialBaselineFit, fit_initial_baseline
from ._preprocess.calibration import Calibration
from ._preprocess.dataset import Dataset
from ._preprocess.detection.emission import Detection
from ._preprocess.detection.matched_filter import DEFAULT_FALSE_ALARM_RATE
from ._preprocess.noise import blanks
from ._preprocess.noise.estimator import NoiseEstimator, find_missed_lines
from ._preprocess.noise.model import NOISE_FREE_METHOD, Noise
from ._preprocess.noise.noiseless import has_no_noise
from ._preprocess.noise.planning import compute_sample_stride
from ._runtime import warn_caller
from ._typing import Array
from ._validation import check_baseline, check_false_alarm_rate, check_noise_scale
from .exceptions import ModelWarning

# A larger ratio of the beam areas of two channels causes a warning.
MAX_BEAM_AREA_RATIO = 1.2
# The wings of a line extend down to this fraction of the highest peak of the detected spectrum.
LINE_WING_FRACTION = 0.02
# An excluded line is reported if it reaches this fraction of the highest peak.
MIN_REPORTED_PEAK_FRACTION = 0.1
# At most this many excluded lines are reported.
MAX_REPORTED_LINES = 12


class DatasetOptions(NamedTuple):
    """The options of `spectral_pmf.pmf` that determine the data to fit and their errors."""

    noise: Any = None
    line_free: Any = None
    region: Any = None
    baseline: Any = "auto"
    continuum: Any = None
    pixels: Array | None = None  #: (rows, columns) mask of the pixels that may be fitted
    robust: bool = False
    false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE


class _Inspection(NamedTuple):
    """The results of the first pass over a cube, from which a dataset is built."""

    chunks: Chunks
    first_pass: FirstPass
    sample: Sample
    channel_mask: Array  #: (channels,) mask of the channels that the region selects
    calibration: Calibration
    is_noise_free: bool = False


def make_calibration(grid: Grid, absorption: bool) -> Calibration:
    """Return the plain-array form of ``grid``; ``absorption`` is the option of the fit."""
    shape = grid.shape[1:]
    pixel_weights = grid.compute_pixel_weights(np.ones(shape, bool)).reshape(shape)
    # Absorption depends on the background continuum, so it has no temperature scale.
    temperature_scales = None if absorption else grid.temperature_scales
    weights = grid.channel_weights, pixel_weights, grid.flux_density_factors
    return Calibration(grid.axis, *weights, grid.lsf, temperature_scales)


def prepare_dataset(
    observation: Observation, grid: Grid, requirement: MemoryRequirement, options: DatasetOptions
) -> Dataset:
    """Validate ``options``, estimate the cube's baseline and noise, and detect its emission.

    Parameters
    ----------
    observation : Observation
        The cube.
    grid : Grid
        Its coordinates.
    requirement : MemoryRequirement
        The memory that the fit will need in addition to the data.
    options : DatasetOptions
        The options as the user gave them.
    """
    noise, line_free, region, order, continuum, allowed_pixels, *_ = options
    order = check_baseline(order)
    check_false_alarm_rate(options.false_alarm_rate)
    if noise is not None and line_free is not None:
        raise ValueError("Give either noise, or line_free to measure the noise in; not both.")
    observation.resources.check_memory(grid.shape[1] * grid.shape[2], requirement)
    pixel_mask, channel_mask = compute_region_masks(region, grid)
    pixel_mask = pixel_mask if allowed_pixels is None else pixel_mask & allowed_pixels
    if not isinstance(noise, NoiseModel | None):
        noise = parse_noise(noise, grid, observation.cube)
    if line_free is not None:
        line_free = grid.spectral.select_channels(line_free, "line_free")
    if continuum is not None:
        continuum = parse_continuum(continuum, grid)

    calibration = make_calibration(grid, observation.absorption)
    chunks = observation.make_chunks(requirement)
    first_pass, sample = _scan_cube(chunks, pixel_mask, channel_mask)
    if (fill_value := blanks.find_fill_value(sample.data[first_pass.valid_channels])) is not None:
        first_pass, sample = _scan_cube(chunks.with_cleaning(fill_value), pixel_mask, channel_mask)
    chunks = chunks.with_cleaning(fill_value)
    valid_channels = first_pass.valid_channels
    if order == "auto" and _is_masked_or_clipped(sample.data[valid_channels]):
        order = None
    parsed = options._replace(noise=noise, line_free=line_free, baseline=order, continuum=continuum)
    inspection = _Inspection(chunks, first_pass, sample, channel_mask, calibration)
    dataset = _iterate_baseline(inspection, parsed, grid)
    if (is_attenuated := blanks.find_attenuated_channels(dataset.noise, sample)).any():
        del dataset  # Release the blocks before they are read again.
        first_pass = first_pass._replace(valid_channels=valid_channels & ~is_attenuated)
        return _iterate_baseline(inspection._replace(first_pass=first_pass), parsed, grid)
    is_complete = valid_channels.all() and first_pass.footprint[pixel_mask].all()
    if (is_complete and fill_value != 0) or not _is_noise_free(dataset, valid_channels):
        return dataset

    # Zeros mark missing data only in a noisy cube. In a noise-free cube they constrain the model.
    del dataset, inspection  # Release the blocks before they are read again.
    chunks = chunks.with_cleaning(fill_value or None)
    first_pass = run_first_pass(chunks, pixel_mask, zero_is_data=True)
    sample = draw_sample(chunks, first_pass)
    inspection = _Inspection(chunks, first_pass, sample, channel_mask, calibration, True)
    return _iterate_baseline(inspection, parsed, grid)


def _scan_cube(chunks: Chunks, pixel_mask: Array, channel_mask: Array) -> tuple[FirstPass, Sample]:
    """Return the first pass over the pixels of ``pixel_mask``, and a sample of their spectra.

    Raise ValueError if no channel of ``channel_mask`` has valid data there.
    """
    first_pass = run_first_pass(chunks, pixel_mask)
    if not (first_pass.valid_channels & channel_mask).any():
        scope = "" if pixel_mask.all() and channel_mask.all() else " in the region"
        raise ValueError(
            f"No data are left to fit: every voxel{scope} is masked, NaN or zero. Loosen the mask."
        )
    return first_pass, draw_sample(chunks, first_pass)


def _is_masked_or_clipped(data: Array) -> bool:
    """Return whether the (channels, pixels) ``data`` are masked to the signal or clipped at zero.

    Such data have no line-free channels in which a baseline could be measured.
    """
    data = data[:, :: compute_sample_stride(data)]
    return blanks.is_clipped(data) or blanks.is_signal_masked(data)


def _is_noise_free(dataset: Dataset, valid_channels: Array) -> bool:
    """Return whether ``dataset`` has no noise in ``valid_channels``, even if a sigma was given."""
    if dataset.noise.method == "supplied":
        return has_no_noise(dataset.sample.data, valid_channels)
    return dataset.noise.method == NOISE_FREE_METHOD


def _iterate_baseline(inspection: _Inspection, options: DatasetOptions, grid: Grid) -> Dataset:
    """Fit the baseline and build the dataset, given the parsed ``options``.

    Both steps are repeated once if emission is detected in channels that were assumed line-free.
    """
    chunks, first_pass, sample, channel_mask, *_ = inspection
    first_pass = first_pass._replace(valid_channels=first_pass.valid_channels & channel_mask)
    fit_baseline = partial(
        fit_initial_baseline, chunks, first_pass, sample, options.baseline, options.continuum
    )
    baseline_fit = fit_baseline(options.line_free)
    dataset = _build_dataset(inspection, baseline_fit, options, grid)
    line_free = baseline_fit.refine_line_free(dataset.detection.spectrum)
    if options.line_free is None and line_free is not None:
        del dataset  # Release the blocks before they are read again.
        dataset = _build_dataset(inspection, fit_baseline(line_free), options, grid)
    return dataset


def _build_dataset(
    inspection: _Inspection, baseline_fit: InitialBaselineFit, options: DatasetOptions, grid: Grid
) -> Dataset:
    """Determine the noise, shrink the initial ``baseline_fit`` accordingly, and detect emission.

    The noise is that of ``options``, if it has one. Otherwise it is estimated, and estimated again
    if much of the detected emission is in channels that were assumed line-free.
    """
    chunks, first_pass, sample, channel_mask, calibration, is_noise_free = inspection
    footprint, valid_channels = first_pass.footprint, first_pass.valid_channels & channel_mask
    if baseline_fit.baseline.size:
        # Draw the sample again, so that its importance weights follow the lines, not the continuum.
        chunks = chunks.with_cleaning(chunks.fill_value, baseline_fit.baseline)
        importance = run_first_pass(chunks, footprint, zero_is_data=True).importance
        sample = draw_sample(chunks, first_pass._replace(importance=importance))
    estimator = NoiseEstimator(chunks, first_pass, sample, is_noise_free)

    def build_with_noise(full_noise: Noise) -> Dataset:
        """Return the dataset with ``full_noise`` restricted to the valid pixels and channels."""
        noise = full_noise.restrict_to(footprint, valid_channels)
        noise = replace(noise, fill_value=chunks.fill_value)
        if not noise.n_voxels:
            raise ValueError(
                "No data are left to fit: the noise is zero, infinite or NaN wherever the cube has "
                "data. Give a positive noise."
            )
        if options.noise is not None:
            check_noise_scale(sample.data, noise.sigma)
        noise = blanks.with_blank_prior(noise, sample)
        if not baseline_fit.baseline.size:
            noise = blanks.add_empty_channels(noise, full_noise, sample.data, channel_mask)
        baseline, subtracted = baseline_fit.apply_shrinkage(noise, sample)
        dataset = Dataset(chunks, calibration, noise, baseline, Detection.create_empty(noise))
        dataset = replace(dataset, precomputed_sample=subtracted, robust=options.robust)
        return replace(dataset, false_alarm_rate=options.false_alarm_rate).with_detection()

    if isinstance(options.noise, NoiseModel):
        return build_with_noise(unpack_noise_model(options.noise, grid, footprint, valid_channels))
    if options.noise is not None:
        is_full_map = options.region is None and options.pixels is None
        supplied_noise = estimator.from_errors(options.noise)
        return build_with_noise(replace(supplied_noise, marks_blanks=is_full_map))
    dataset = build_with_noise(estimator.estimate(options.line_free))
    line_mask = find_missed_lines(dataset.noise, dataset.detection.spectrum)
    if options.line_free is None and line_mask is not None:
        del dataset  # Release the blocks before they are read again.
        dataset = build_with_noise(estimator.estimate(None, line_mask))
    return dataset


def flag_unlisted_lines(dataset: Dataset, mask: Array | None) -> tuple[Dataset, tuple[int, ...]]:
    """Flag the channels of the emission lines that are not in the line list.

    Parameters
    ----------
    dataset : Dataset
        The dataset, with its detection.
    mask : ndarray or None
        The (channels,) mask of the search ranges of the listed lines; None to keep all lines.

    Returns
    -------
    dataset : Dataset
        The dataset without those channels, and with a new detection.
    peaks : tuple of int
        The peak channels of the prominent lines that were excluded.
    """
    if mask is None:
        return dataset, ()
    noise, spectrum = dataset.noise, dataset.detection.spectrum
    labels = label(spectrum > LINE_WING_FRACTION * spectrum.max())[0]
    mask = mask | np.isin(labels, labels[mask & (labels > 0)])  # Keep each line whole.
    if not (unlisted := np.where(mask, 0, spectrum)).max() > 0:
        return dataset, ()
    min_fraction = MIN_REPORTED_PEAK_FRACTION * spectrum.max() / unlisted.max()
    peaks = find_prominent_peaks(unlisted, PEAK_SADDLE_RATIO, min_fraction)
    valid_channels = noise.valid_channels & (mask | ~maximum_filter1d(unlisted != 0, 5))
    noise = noise.restrict_to(noise.mask.footprint, valid_channels)
    dataset = replace(dataset, noise=noise, detection=Detection.create_empty(noise))
    return dataset.with_detection(), tuple(peaks[:MAX_REPORTED_LINES].tolist())


def warn_if_unsuitable(grid: Grid, dataset: Dataset, absorption: bool) -> None:
    """Issue a `ModelWarning` for each property of the data that the model cannot represent.

    These are a beam of ``grid`` that varies between channels, a ``dataset`` that is clipped or
    masked to its signal, and signal of the opposite sign to that which ``absorption`` selects.
    """
    noise, sample, areas = dataset.noise, dataset.sample, grid.beam_ratios
    if areas is not None and areas.max() > MAX_BEAM_AREA_RATIO * areas.min():
        warn_caller(
            f"The beam area varies by a factor of {areas.max() / areas.min():.2g} over the band, "
            "so one map cannot describe all channels of a profile. Smooth first, with "
            "cube.convolve_to(cube.beams.common_beam()).",
            ModelWarning,
        )
    if noise.masked_to_signal:
        message = (
            "The data appear clipped at zero, which inflates fluxes and hides the noise. Fit the "
            "original cube, including its negative values."
            if blanks.is_clipped(sample.data[noise.valid_channels])
            else "The cube is masked to its signal, which biases fluxes and hides the noise. "
            "Masked voxels count as zero. Fit the unmasked cube if possible."
        )
        warn_caller(message, ModelWarning)
    sampling_weights = sample.sampling_weights[noise.mask.footprint[sample.pixels]]
    if has_absorption(dataset.sample_block, sampling_weights, noise.correlation):
        cause = (
            "Some of the signal is emission, which factors of absorption cannot fit."
            if absorption
            else "Some of the signal is well below zero (absorption, or an interferometer's "
            "negative bowl), which non-negative factors cannot fit."
        )
        warn_caller(f"{cause} Mask it, or fit it with absorption={not absorption}.", ModelWarning)
