"""The preprocessed data with their noise, which are the input of every model."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from .._blocks.baseline import Baseline
from .._blocks.block import Block, BlockScaling, make_block
from .._blocks.chunk_reader import DeferredRead
from .._blocks.chunks import Chunks
from .._blocks.first_pass import Sample, draw_sample, run_first_pass
from .._blocks.runners import Blocks
from .._blocks.weights import DenseWeights
from .._numerics.pixel_mask import PixelMask
from .._typing import Array
from .calibration import Calibration
from .detection.binned_cube import BinnedCube, bin_cube
from .detection.binning import Binning
from .detection.emission import Detection, detect_emission
from .detection.matched_filter import DEFAULT_FALSE_ALARM_RATE, FilterNoise
from .detection.segment import Segment
from .noise.model import Noise

# This many spectra are enough for a quick test of the residuals.
MAX_SUBSAMPLE_PIXELS = 512


class _Cutout(NamedTuple):
    """The channels that a block holds, and the voxels that it blanks as other segments'."""

    channels: slice = slice(None)  #: the channels to keep
    others_mask: Array | None = None  #: (spectral bins, sky bins) mask of the bins to blank
    bin_indices: Array | None = None  #: (pixels,) each pixel's column in `others_mask`
    channels_per_bin: int = 1
    first_channel: int = 0  #: the channel at which `others_mask` starts

    def select_pixels(self, span: slice) -> _Cutout:
        """Return the cutout of the pixels in ``span``."""
        indices = self.bin_indices
        return self if indices is None else self._replace(bin_indices=indices[span])

    def mask_and_crop(self, data: Array) -> Array:
        """Blank other segments in the (channels, pixels) ``data`` in place, and crop it."""
        if self.others_mask is not None:
            blanks = self.others_mask[:, self.bin_indices].repeat(self.channels_per_bin, 0)
            view = data[self.first_channel : self.first_channel + len(blanks)]
            view[blanks[: len(view)]] = np.nan
        return self.crop_channels(data)

    def crop_channels(self, data: Array) -> Array:
        """Return the `channels` of ``data``. A subset is copied, so that ``data`` can be freed."""
        cropped = data[self.channels]
        return data if len(cropped) == len(data) else cropped.copy()


@dataclass(frozen=True, eq=False)
class Dataset:
    """A cube's reader, spectral axis, mask, noise, baseline and detection.

    It supplies the solver with blocks of baseline-subtracted data, scaled to unit noise.
    """

    reader: Chunks | None  #: None in a result, which does not keep the data in memory
    calibration: Calibration
    noise: Noise
    baseline: Baseline  #: subtracted as the data are read; its errors add to those of the lines
    detection: Detection
    _: KW_ONLY
    precomputed_sample: Sample | None = None  #: `sample`, if it has been drawn already
    dtype: type = np.float32  #: data type of the blocks
    training_pixels: Array | None = None  #: pixels that constrain shared parameters; None for all
    robust: bool = False  #: whether `binned_cube` omits features one channel or one pixel wide
    false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE  #: of the detection, for each cube
    cutout: _Cutout = _Cutout()  # noqa: RUF009 (it is immutable)

    @property
    def mask(self) -> PixelMask:
        """The fitted pixels."""
        return self.noise.mask

    @cached_property
    def block_noise(self) -> Noise:
        """`noise` in the channel range that the blocks hold."""
        channels = self.cutout.channels
        return self.noise if channels == slice(None) else self.noise.select_channels(channels)

    @property
    def chunks(self) -> Chunks:
        """`reader`, set to blank the fill value and to subtract the baseline."""
        assert self.reader is not None
        return self.reader.with_cleaning(self.noise.fill_value, self.baseline)

    @cached_property
    def blocks(self) -> Blocks:
        """The blocks of the fitted pixels, of which as many are cached as the memory allows."""
        is_dense = self.noise.voxels is not None or self.cutout.others_mask is not None
        if self.precomputed_sample is not None:
            is_dense |= isinstance(self.sample_block.weights, DenseWeights)
        voxel_bytes = np.dtype(self.dtype).itemsize * (2 if is_dense else 1)
        pixel_bytes = len(self.block_noise.valid_channels) * voxel_bytes
        return self.chunks.build_blocks(self.mask.footprint, self._make_loader, pixel_bytes)

    def build_uncached_blocks(self) -> Blocks:
        """Return the blocks of the fitted pixels without a cache, for a single pass."""
        return self.chunks.build_blocks(self.mask.footprint, self._make_loader)

    @cached_property
    def binned_cube(self) -> BinnedCube:
        """The cube binned along all three axes, in which emission is detected."""
        binning = self.detection.binning
        if not self.detection.was_searched:
            max_bins = self.chunks.requirement.detection_bins
            binning = Binning.from_shape(self.chunks.reader.shape, max_bins)
        filter_noise = FilterNoise(self.noise, self.baseline, binning)
        return bin_cube(self.blocks, filter_noise, self.false_alarm_rate, self.robust)

    @property
    def whole_segment(self) -> Segment | None:
        """A single segment that holds all the detected emission; None if there is none."""
        if not self.detection.has_emission:
            return None
        return Segment.from_whole_cube(self.binned_cube, self.detection.labels > 0)

    @cached_property
    def sample(self) -> Sample:
        """A sample of the baseline-subtracted spectra that is small enough to keep in memory."""
        if self.precomputed_sample is not None:
            return self.precomputed_sample
        first_pass = run_first_pass(self.chunks, self.mask.footprint, zero_is_data=True)
        return draw_sample(self.chunks, first_pass)

    @cached_property
    def sample_block(self) -> Block:
        """The block of `sample`, scaled so that its chi2 estimates that of all the data."""
        block = self._build_sample_block(self.sample.pixels)
        is_fitted = self.mask.footprint[self.sample.pixels]
        block.data *= np.sqrt(self.sample.sampling_weights[is_fitted]).astype(self.dtype)
        return block

    def draw_subsample(self, candidates: Array | None = None) -> tuple[Block, Array]:
        """Select at most `MAX_SUBSAMPLE_PIXELS` evenly spaced pixels of `sample`.

        ``candidates`` is a (pixels,) mask that restricts the choice. It is ignored if it contains
        none of the sample.

        Returns
        -------
        block : Block
            The selected spectra, without the sampling weights.
        is_selected : ndarray
            Their (pixels,) mask among the fitted pixels.
        """
        indices = np.flatnonzero(self.sample.pixels[self.mask.footprint])
        if candidates is not None and candidates[indices].any():
            indices = indices[candidates[indices]]
        is_selected = np.zeros(len(self.noise.sigma), bool)
        is_selected[indices[:: -(-len(indices) // MAX_SUBSAMPLE_PIXELS)]] = True
        return self._build_sample_block(self.mask.embed(is_selected) == 1), is_selected

    def with_detection(self) -> Dataset:
        """Search `binned_cube` for emission, and return a copy with that `detection`."""
        return self.with_changes(detection=detect_emission(self.binned_cube))

    def with_changes(self, **changes: Any) -> Dataset:
        """Return a copy that shares the cached blocks, which ``changes`` must not invalidate."""
        dataset = replace(self, **changes)
        cached_names = {"blocks", "sample_block", "binned_cube"} & self.__dict__.keys()
        dataset.__dict__.update({name: self.__dict__[name] for name in cached_names})
        return dataset

    def release_blocks(self) -> None:
        """Free the memory of `blocks`. They are read again if they are needed."""
        self.__dict__.pop("blocks", None)

    def select_pixels(self, pixels: Array) -> Dataset:
        """Return the dataset restricted to ``pixels``, a mask among the fitted pixels."""
        noise = self.noise.select_pixels(pixels)
        return replace(self.drop_data(), reader=self.reader, noise=noise, dtype=self.dtype)

    def drop_data(self) -> Dataset:
        """Return a copy with no reader, cached blocks or fit options, for a result to keep."""
        return Dataset(None, self.calibration, self.noise, self.baseline, self.detection)

    def select_segment(self, segment: Segment) -> Dataset:
        """Return the dataset of ``segment``'s pixels and channels, with other segments blank."""
        dataset = self.select_pixels(segment.get_pixels(self.mask.footprint))
        channels = segment.channel_slice
        binning = segment.cube.binning
        has_lines = binning.bin_channels(~self.baseline.line_free * 1)[segment.box[0]] > 0
        others_mask = segment.others_mask & has_lines[:, None, None]
        if not (others_mask & segment.sky_mask).any():
            return replace(dataset, cutout=_Cutout(channels))
        others_mask = others_mask.reshape(len(others_mask), -1)
        indices = segment.get_bin_indices(dataset.mask.footprint)
        cutout = _Cutout(channels, others_mask, indices, binning.channels_per_bin, channels.start)
        return replace(dataset, cutout=cutout)

    @property
    def _scaling(self) -> BlockScaling:
        """The settings with which `make_block` scales the data to unit noise."""
        return BlockScaling(self.block_noise.channel_scale, self.noise.blank_weight, self.dtype)

    def _build_sample_block(self, pixels: Array) -> Block:
        """Return the block of the fitted ``pixels``, a (rows, columns) mask within `sample`."""
        pixels = self.mask.footprint & pixels
        voxels = self.noise.voxels
        errors = Chunks(voxels, self.chunks.resources).read_pixels(pixels) if voxels else None
        data = np.compress(pixels[self.sample.pixels], self.sample.data, axis=1)
        sigma = self.noise.sigma[pixels[self.mask.footprint]]
        return make_block(data, sigma, errors, self._scaling)

    def _make_loader(self, read: DeferredRead, span: slice) -> Callable[[], Block]:
        """Return a picklable function that loads the block of ``read``: the pixels in ``span``."""
        voxels = self.noise.voxels
        reads = read, (DeferredRead(voxels, read.rows, read.pixels) if voxels else None)
        cutout = self.cutout.select_pixels(span)
        return partial(_load_block, reads, cutout, self.noise.sigma[span], self._scaling)


def _load_block(reads: tuple, cutout: _Cutout, sigma: Array, scaling: BlockScaling) -> Block:
    """Read one chunk, apply ``cutout``, and scale it by the (pixels,) ``sigma`` and ``scaling``.

    ``reads`` holds the `DeferredRead` of the data, and that of the voxels' errors or None.
    """
    read_data, read_errors = reads
    errors = cutout.crop_channels(read_errors()) if read_errors else None
    return make_block(cutout.mask_and_crop(read_data()), sigma, errors, scaling)


def compute_amplitude_covariance(dataset: Dataset, spectra: Array) -> Array:
    """Return the covariance of one pixel's amplitudes of ``spectra``, for a pixel sigma of one.

    ``spectra`` is (rank, channels). The pixel's baseline coefficients are marginalized.
    """
    rank = len(spectra)
    prior_precision = np.pad(dataset.baseline.prior_precision, (rank, 0))
    design = np.vstack([spectra, dataset.baseline.refitted_basis])
    return dataset.noise.compute_amplitude_covariance(design, prior_precision)[:rank, :rank]
