"""One part of a binned cube, in which emission is fitted and its flux is summed."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from ..._typing import Array
from .binned_cube import BinnedCube


@dataclass(frozen=True, eq=False)
class Segment:
    """A box of bins, with masks of its shape."""

    cube: BinnedCube
    box: tuple[slice, slice, slice]
    mask: Array  #: (channels, rows, columns) this segment's part of the dilated mask
    others_mask: Array  #: the parts of other segments
    sky_mask: Array  #: (rows, columns) the bins whose pixels are fitted

    @classmethod
    def from_whole_cube(cls, cube: BinnedCube, mask: Array) -> Segment:
        """Return the segment that spans all of ``cube``, with the dilated ``mask``."""
        m, ny, nx = mask.shape
        box = slice(0, m), slice(0, ny), slice(0, nx)
        return cls(cube, box, mask, np.zeros_like(mask), cube.counts > 0)

    @property
    def channel_slice(self) -> slice:
        """The channels of the unbinned cube that `box` spans."""
        bin_size = self.cube.binning.channels_per_bin
        n_channels = len(self.cube.filter_noise.noise.valid_channels)
        return slice(self.box[0].start * bin_size, min(self.box[0].stop * bin_size, n_channels))

    def get_pixels(self, footprint: Array) -> Array:
        """Return whether each pixel of the mask ``footprint`` is in `sky_mask`."""
        image = np.zeros(self.cube.counts.shape, bool)
        image[self.box[1:]] = self.sky_mask
        return self.cube.binning.expand_to_pixels(image, footprint)

    def get_bin_indices(self, footprint: Array) -> Array:
        """Return the flat index in `sky_mask` of each pixel of ``footprint``, which lies in it."""
        y, x = np.array(np.nonzero(footprint), np.int32) // self.cube.binning.pixels_per_side
        return (y - self.box[1].start) * self.sky_mask.shape[1] + x - self.box[2].start

    def build_binning_matrix(self, footprint: Array) -> csr_array:
        """Return the (pixels, bins) matrix that sums the pixels of ``footprint`` into the bins."""
        indices = self.get_bin_indices(footprint)
        entries = np.ones(len(indices), np.float32), indices, np.arange(len(indices) + 1)
        return csr_array(entries, (len(indices), self.sky_mask.size))

    def sum_over_sky(self, values: Array) -> Array:
        """Sum noise-scaled ``values`` of the box's shape in each plane, in the cube's unit."""
        pixel_sigma, scale = self._get_pixel_sigma()
        channel_sigma = self.cube.channel_sigma[self.box[0]]
        return values.reshape(len(values), -1) @ pixel_sigma.ravel() * (scale * channel_sigma)

    def compute_sum_error(self, weights: Array, include_baseline: bool = True) -> float:
        """Return the error of the data's sum with ``weights``; optionally of the noise alone."""
        cube, binning, planes = self.cube, self.cube.binning, self.box[0]
        noise, baseline = cube.filter_noise.noise, cube.filter_noise.baseline
        correlation = noise.correlation
        pixel_sigma, scale = self._get_pixel_sigma()
        channel_counts = binning.bin_channels(noise.valid_channels * 1.0)
        channel_sigma = cube.channel_sigma * np.sqrt(channel_counts / binning.channels_per_bin)
        pixel_sigma = pixel_sigma * np.sqrt(cube.counts[self.box[1:]]) / binning.pixels_per_side
        scaled = weights * pixel_sigma
        scaled *= channel_sigma[planes, None, None].astype(np.float32)
        variance = correlation.compute_sum_variance(scaled, binning)
        # A pixel's baseline error is fully correlated between the channels of its sum.
        error_spectra = baseline.error_spectra[: None if include_baseline else 0]
        error_spectra = binning.bin_channels(error_spectra * noise.valid_channels)
        for image in np.tensordot(error_spectra[:, planes], weights, 1) * pixel_sigma:
            variance += correlation.length * correlation.compute_sum_variance(image, binning)
        return scale * float(np.sqrt(variance))

    def _get_pixel_sigma(self) -> tuple[Array, float]:
        """Return each sky bin's sigma over a scale that keeps it in range, and that scale."""
        sigma = self.cube.pixel_sigma[self.box[1:]]
        scale = float(sigma.max())
        return (sigma / scale).astype(np.float32), scale
