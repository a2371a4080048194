"""The model of a whole cube: the sum of its segments' models, over one common baseline."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._blocks.block import Block
from .._preprocess.dataset import Dataset
from .._preprocess.noise.model import Noise
from .._solver.segment_fit import SegmentFit
from .._solver.terms import Term
from .._typing import Array
from .amplitudes import denoise_rows
from .profiles import make_unbiased_model


class CompositeModel(NamedTuple):
    """A sum of layers, each of which is a term that covers a subset of the pixels.

    The cost of evaluating a pixel depends only on the layers that cover it.
    """

    #: Each layer's term, its (rows, pixels) amplitudes, and the increasing indices of its pixels.
    layers: Sequence[tuple[Term, Array, Array]]
    n_pixels: int
    n_channels: int

    def select_pixels(self, span: slice | Array) -> CompositeModel:
        """Return the model of the pixels ``span``, a slice or an array of increasing indices."""
        selected = np.arange(span.start, span.stop) if isinstance(span, slice) else span
        layers = []
        for term, amplitudes, pixels in self.layers:
            positions = np.searchsorted(pixels, selected).clip(0, len(pixels) - 1)
            if len(covered := np.flatnonzero(pixels[positions] == selected)):
                part: slice | Array = positions[covered]
                if isinstance(span, slice):  # Use a view: all blocks' models are in memory at once.
                    part = slice(positions[covered[0]], positions[covered[-1]] + 1)
                layers.append((term.select_pixels(part), amplitudes[:, part], covered.astype("i4")))
        return CompositeModel(layers, len(selected), self.n_channels)

    def predict(self, dtype: type) -> Array:
        """Return the (channels, pixels) values of the model, as ``dtype``."""
        if [len(pixels) for *_, pixels in self.layers] == [self.n_pixels]:
            term, amplitudes, _ = self.layers[0]
            return term.predict(amplitudes.astype(dtype, copy=False))
        total: Array = np.zeros((self.n_channels, self.n_pixels), dtype)
        for term, amplitudes, pixels in self.layers:
            total[:, pixels] += term.predict(amplitudes.astype(dtype, copy=False))
        return total

    def compute_residual(self, block: Block, dtype: type) -> Array:
        """Return the (channels, pixels) residual of ``block``, over its pixel and channel noise.

        The model must have the pixels of ``block``, and is evaluated as ``dtype``.
        """
        model = self.predict(dtype)
        model /= block.sigma.astype(dtype)
        model *= block.channel_scale.astype(dtype)[:, None]
        return np.subtract(block.get_values(), model, dtype=block.data.dtype, order="C")

    def predict_rows(self, noise: Noise, rows: slice) -> Array:
        """Return the (channels, rows, columns) model in the map's ``rows``, on ``noise.mask``."""
        model = self.select_pixels(noise.mask.get_pixel_slice(rows))
        return noise.mask.embed(model.predict(noise.dtype), rows)


def get_fitted_model(fit: SegmentFit) -> tuple[Term, Array]:
    """Return the line model of ``fit`` and its (rows, pixels) amplitudes, which minimize chi2."""
    return fit.line_model, fit.all_amplitudes[: fit.line_model.size]


def make_denoised_model(fit: SegmentFit) -> tuple[Term, Array]:
    """Return the unbiased model of ``fit``, and its spatially denoised amplitudes."""
    return make_unbiased_model(fit.line_model, fit.profiles, denoise_rows(fit))


def combine_segments(
    dataset: Dataset,
    segments: Iterable[SegmentFit],
    get_model: Callable[[SegmentFit], tuple[Term, Array]] = get_fitted_model,
) -> CompositeModel:
    """Return the sum of ``segments`` on the pixels of ``dataset``.

    ``get_model`` returns the term and the amplitudes that represent each segment.
    """
    layers = [
        (*get_model(fit), np.flatnonzero(fit.noise.mask.footprint[dataset.mask.footprint]))
        for fit in segments
    ]
    return CompositeModel(layers, len(dataset.noise.sigma), len(dataset.noise.valid_channels))


def merge_baselines(fits: Sequence[SegmentFit], noise: Noise) -> tuple[Dataset, list[SegmentFit]]:
    """Move the baseline corrections of the segments ``fits`` into one baseline.

    Returns
    -------
    dataset : Dataset
        The dataset of the whole cube, with that baseline and ``noise``.
    fits : list of SegmentFit
        The segments without their baseline terms.
    """
    baseline = fits[0].dataset.baseline
    # Overlapping segments have each fitted the whole correction, so average them.
    segment_counts = np.array([fit.noise.mask.footprint for fit in fits]).sum(0, np.int32)
    for fit in fits:
        footprint = fit.noise.mask.footprint
        correction = fit.all_amplitudes[fit.line_model.size :] / segment_counts[footprint]
        baseline = baseline.add_coefficients(correction, footprint)
    dataset = replace(fits[0].dataset, noise=noise, baseline=baseline)
    return dataset, [
        replace(
            fit,
            dataset=replace(dataset, noise=fit.noise),
            model=replace(fit.model, terms=(fit.line_model,)),
            all_amplitudes=fit.all_amplitudes[: fit.line_model.size],
        )
        for fit in fits
    ]


def measure_pixel_chi2(dataset: Dataset, segments: Sequence[SegmentFit]) -> list[Array]:
    """Return the (pixels,) chi2 and valid voxel counts of ``dataset``, given all its ``segments``.

    This needs a pass over the data, since a segment's own chi2 omits the other segments and the
    empty sky.
    """
    model = combine_segments(dataset, segments)
    return dataset.build_uncached_blocks().gather(
        _compute_block_chi2, dataset.noise.dtype, model=model
    )


def _compute_block_chi2(block: Block, dtype: type, model: CompositeModel) -> tuple[Array, Array]:
    """Return the (pixels,) chi2 and valid voxel counts of ``block``, with ``model`` subtracted."""
    chi2 = block.weights.compute_chi2(model.compute_residual(block, dtype), block.data)
    return chi2, block.weights.count_valid_voxels(block.data)
