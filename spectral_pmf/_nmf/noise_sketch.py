"""Simulated observations of an NMF model in a low-dimensional subspace, without making a cube."""

import numpy as np
from scipy import ndimage
from scipy.linalg import block_diag

from .._blocks.block import ProjectedBlock
from .._blocks.weights import SeparableWeights
from .._numerics.kernels import run_hals
from .._numerics.linear import orthonormalize_columns
from .._preprocess.dataset import Dataset
from .._typing import Array
from .model import NMFModel, remove_channel_scale

# Maps are transformed in batches of this many pixels, so that a large map is not copied.
BATCH_PIXELS = 2**14
# This many compiled iterations cost less than one pass of the solver, and save several passes.
WARM_UP_ITERATIONS = 100


class NoiseSketch:
    """A generator of the model plus noise, in the spectral subspace to which a fit responds.

    A fit depends on the noise only through its projections on the spectra and on the maps. Those
    need one random map and two random spectra per factor, instead of a random cube.

    Parameters
    ----------
    spectra, amplitudes : ndarray
        The (rank, channels) spectra and (rank, pixels) amplitudes of the model.
    dataset : Dataset
        The source of the noise model and the baseline.
    """

    def __init__(self, spectra: Array, amplitudes: Array, dataset: Dataset) -> None:
        self.noise = noise = dataset.noise
        correlation = noise.correlation
        footprint = noise.mask.footprint
        # A fit also responds to the noise along the basis functions of the baseline.
        spectra = np.vstack([spectra, dataset.baseline.refitted_basis])
        amplitudes = np.pad(amplitudes, ((0, len(spectra) - len(amplitudes)), (0, 0)))
        peaks = np.maximum(spectra.max(1, keepdims=True), 1e-300)
        self.F = spectra / peaks * noise.channel_scale
        self.G = np.array([row * peak / noise.sigma for row, peak in zip(amplitudes, peaks)], "f4")
        self.spectral_basis = orthonormalize_columns(self._correlate_channels(self.F.T))
        self.map_basis = maps = orthonormalize_columns(self.G.T).T
        padded_shape = correlation.pad_shape(correlation.pad_shape(footprint.shape))
        images = np.zeros((len(spectra), *padded_shape), np.float32)
        y, x = (n - 1 for n in correlation.spatial_filter.shape)
        images[:, y : y + footprint.shape[0], x : x + footprint.shape[1]][:, footprint] = maps
        filtered = correlation.correlate_images(images).reshape(len(images), -1)
        # The square root of the covariance of the noise's projections on the maps. Unlike the
        # eigenvectors, the symmetric root is insensitive to rounding errors in the fit.
        values, vectors = np.linalg.eigh((filtered @ filtered.T).astype(float))
        random_root = np.linalg.norm(correlation.spatial) * np.eye(len(values))
        self.noise_root = block_diag(vectors * np.sqrt(values.clip(0)) @ vectors.T, random_root)

    def draw(self, rng: np.random.Generator) -> ProjectedBlock:
        """Return one realization of the model plus noise, projected on at most 4 * rank spectra."""
        noise = self.noise
        footprint = noise.mask.footprint
        rank = len(self.G)
        maps = np.empty((4 * rank, len(noise.sigma)), np.float32)
        maps[:rank] = self.G
        maps[2 * rank : 3 * rank] = self.map_basis
        _, random_maps, _, orthogonal_maps = np.split(maps, 4)
        for row in random_maps:
            image = rng.standard_normal(noise.correlation.pad_shape(footprint.shape), np.float32)
            row[:] = noise.correlation.correlate_images(image)[footprint]
        # The fitted maps absorb the random maps, so the remaining noise is projected on those too.
        np.subtract(random_maps, (random_maps @ self.map_basis.T) @ self.map_basis, orthogonal_maps)
        orthogonal_maps /= np.maximum(np.linalg.norm(orthogonal_maps, axis=1, keepdims=True), 1e-3)
        white = rng.standard_normal((len(self.spectral_basis), 2 * rank))
        white -= self.spectral_basis @ (self.spectral_basis.T @ white)
        noise_spectra = np.hstack([self.spectral_basis, white @ self.noise_root.T])
        noise_spectra = self._correlate_channels(noise_spectra) * noise.valid_channels[:, None]
        # The data are spectra @ maps. Their coordinates on an orthonormal basis overwrite the maps.
        spectra = np.hstack([self.F.T, noise_spectra])
        basis = orthonormalize_columns(spectra)
        coordinates = (basis.T @ spectra).astype(np.float32)
        for start in range(0, maps.shape[1], BATCH_PIXELS):
            batch = maps[:, start : start + BATCH_PIXELS]
            batch[: len(coordinates)] = coordinates @ batch
        weights = SeparableWeights(noise.valid_channels, len(noise.sigma), 0)
        data = maps[: len(coordinates)]
        basis = np.ascontiguousarray(basis.T, np.float32)
        return ProjectedBlock(data, noise.channel_scale, noise.sigma, weights, basis=basis)

    def _correlate_channels(self, spectra: Array) -> Array:
        """Convolve the (channels, count) ``spectra`` with the spectral filter of the noise."""
        return ndimage.convolve1d(spectra, self.noise.correlation.spectral_filter, axis=0)


def refine_start(model: NMFModel, block: ProjectedBlock, min_delta_chi2: float) -> NMFModel:
    """Return ``model`` after compiled HALS iterations on ``block``, which release the GIL.

    The iterations stop when chi2 changes by less than about ``min_delta_chi2``.
    """
    F = block.scale_spectra(model.spectra)
    G = block.get_warm_amplitudes(model.size, cold=True)[0]
    tolerance = min_delta_chi2 / G.size  # The chi2 of such a block is of the order of G.size.
    run_hals((block.data, block.basis, block.sum_of_squares), F, G, tolerance, WARM_UP_ITERATIONS)
    return model.with_spectra(remove_channel_scale(F, block.channel_scale).astype(F.dtype))
