"""The structure in the residual of a fit, measured by its largest singular value."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from .._blocks.block import Block
from .._nmf.singular_values import compute_noise_level, compute_singular_values
from .._numerics.linear import compute_truncated_svd
from .._numerics.spikes import bin_without_spikes
from .._preprocess.dataset import Dataset
from .._solver.amplitudes import OUTLIER_SIGMA
from .._solver.segment_fit import SegmentFit
from .._typing import Array
from .composite import CompositeModel, combine_segments


def measure_residual_structure(dataset: Dataset, segments: Sequence[SegmentFit]) -> float:
    """Return the largest singular value of the whitened residual of ``segments`` in ``dataset``."""
    scale = partial(_scale_residual, dtype=dataset.noise.dtype, robust=segments[0].model.robust)
    sample, model = dataset.sample_block.data, combine_segments(dataset, segments)
    return float(compute_singular_values(dataset, scale, sample, model=model)[0])


def estimate_residual_structure(dataset: Dataset, segments: Sequence[SegmentFit]) -> float:
    """Estimate the structure in the residual of ``segments``, from a few spectra with emission.

    The result is the largest singular value of their whitened residual, over the largest that
    noise could give. It is NaN if ``dataset`` is masked to its signal.
    """
    if (noise := dataset.noise).masked_to_signal:
        return np.nan
    detected_pixels = dataset.detection.get_detected_pixels(noise.mask.footprint)
    block, pixels = dataset.draw_subsample(detected_pixels)
    model = combine_segments(dataset, segments).select_pixels(np.flatnonzero(pixels))
    (residual,) = _scale_residual(block, model, noise.dtype, segments[0].model.robust)
    # The sample has only the initial baseline subtracted, so project out the refitted basis.
    basis = np.linalg.qr((dataset.baseline.refitted_basis * noise.channel_scale).T)[0]
    residual -= basis @ (basis.T @ residual)
    power = compute_truncated_svd(bin_without_spikes(residual, 1, strict=False), 1)[0][0]
    return float(np.sqrt(power)) / compute_noise_level(noise.select_pixels(pixels)).threshold


def _scale_residual(block: Block, model: CompositeModel, dtype: type, robust: bool) -> tuple[Array]:
    """Return the (channels, pixels) residual of ``block`` in sigma, as a tuple of one array.

    ``model`` is evaluated as ``dtype``. With ``robust``, outliers are clipped.
    """
    residual = model.compute_residual(block, dtype).astype(np.float32)
    if not block.is_separable:
        residual *= np.sqrt(block.get_data_weights())
    return (residual.clip(-OUTLIER_SIGMA, OUTLIER_SIGMA) if robust else residual,)
