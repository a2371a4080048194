"""A user-supplied continuum template, scaled to each pixel."""

import numpy as np

from ..._blocks.baseline import Baseline
from ..._blocks.chunk_reader import ChunkReader
from ..._blocks.chunks import Chunks
from ..._typing import Array
from .fitting import fit_coefficients

# A template cube is compressed to at most this many spectra, so that the result need not hold it.
MAX_TEMPLATE_RANK = 48
# The rank is lower if the truncation error is below this fraction of the template's rms.
TRUNCATION_TOLERANCE = 1e-4
# The SVD uses at most this many spectra of the template cube.
MAX_SVD_SPECTRA = 512


def fit_template(
    template: Array | ChunkReader, chunks: Chunks, footprint: Array, line_free: Array, sample: Array
) -> Baseline:
    """Scale ``template``, a spectrum or a cube, to each pixel's data in the ``line_free`` channels.

    ``footprint`` is the (rows, columns) mask of the fitted pixels, and ``sample`` that of the
    pixels from which the basis of a template cube is computed.
    """
    if isinstance(template, ChunkReader):
        template_chunks = Chunks(template, chunks.resources)
        spectra = _compute_template_basis(template_chunks.read_pixels(sample))
        (loadings,) = template_chunks.build_raw_blocks(footprint).gather(_project_block, spectra)
        # A stellar fit often omits the faint pixels. They get the mean template.
        loadings[:, ~loadings.any(0)] = loadings.mean(1, keepdims=True)
    else:
        spectra = np.nan_to_num(template)[None]
        spectra /= np.abs(spectra).max().clip(1e-300)
        loadings = np.ones((1, 1))
    line_free = line_free & spectra.any(0)
    if not line_free.any():
        raise ValueError("continuum is blank or zero in all the line-free channels.")
    coefficients = fit_coefficients(spectra, line_free * 1.0, chunks, footprint)
    overlaps = spectra[:, line_free] @ spectra[:, line_free].T @ loadings
    scales = np.sum(overlaps * coefficients, 0) / np.sum(overlaps * loadings, 0).clip(1e-300)
    maps = np.zeros((len(spectra), *footprint.shape), coefficients.dtype)
    maps[:, footprint] = scales * loadings
    return Baseline(spectra, -1, line_free, maps, spectra[:0], np.zeros(len(spectra)))


def _compute_template_basis(templates: Array) -> Array:
    """Return the (rank, channels) leading singular vectors of (channels, pixels) ``templates``."""
    subsample = templates[:, :: -(-templates.shape[1] // MAX_SVD_SPECTRA)].astype(float)
    vectors, singular_values, _ = np.linalg.svd(np.nan_to_num(subsample), full_matrices=False)
    tail_powers = np.cumsum(singular_values[::-1] ** 2)[::-1]
    rank = np.count_nonzero(tail_powers > TRUNCATION_TOLERANCE**2 * tail_powers[0])
    return vectors.T[: min(rank, MAX_TEMPLATE_RANK)]


def _project_block(templates: Array, basis: Array) -> tuple[Array]:
    """Return the (rank, pixels) projections of ``templates`` on the orthonormal ``basis``."""
    return (basis @ np.nan_to_num(templates),)
