"""The bins in which a cube is searched. They are single voxels, unless the cube is large."""

from typing import NamedTuple

import numpy as np

from ..._numerics.binning import bin_array
from ..._typing import Array

# Lines are seldom sampled by more channels than this, and a wider bin would dilute them.
MAX_CHANNELS_PER_BIN = 4
# The spectral axis keeps at least this many bins, so that separate lines stay resolved.
MIN_SPECTRAL_BINS = 64


class Binning(NamedTuple):
    """The size of a bin, which is square on the sky."""

    channels_per_bin: int
    pixels_per_side: int

    @classmethod
    def from_shape(cls, shape: tuple[int, ...], max_bin_count: float) -> Binning:
        """Return the finest binning that gives a cube of ``shape`` about ``max_bin_count`` bins."""
        volume = np.prod(shape, dtype=float) / max_bin_count
        max_channels = min(MAX_CHANNELS_PER_BIN, np.ceil(volume))
        channel_count = int(np.clip(shape[0] // MIN_SPECTRAL_BINS, 1, max_channels))
        return cls(channel_count, int(np.ceil(np.sqrt(volume / channel_count))))

    def bin_channels(self, spectra: Array) -> Array:
        """Sum the (..., channels) ``spectra`` in each spectral bin."""
        return bin_array(spectra, (1,) * (spectra.ndim - 1) + (self.channels_per_bin,))

    def bin_pixels(self, image: Array) -> Array:
        """Sum the (rows, columns) ``image`` in each sky bin."""
        return bin_array(image, (self.pixels_per_side, self.pixels_per_side))

    def expand_to_pixels(self, image: Array, footprint: Array) -> Array:
        """Return the value of the binned ``image`` at each pixel of the mask ``footprint``."""
        expanded = image.repeat(self.pixels_per_side, 0).repeat(self.pixels_per_side, 1)
        return expanded[: footprint.shape[0], : footprint.shape[1]][footprint]

    def expand_to_voxels(self, cube: Array, rows: slice, shape: tuple[int, ...]) -> Array:
        """Return the value of the binned ``cube`` in ``rows`` of a cube of ``shape``."""
        images = cube.take(np.arange(rows.start, rows.stop) // self.pixels_per_side, 1)
        images = images.take(np.arange(shape[2]) // self.pixels_per_side, 2)
        return images.take(np.arange(shape[0]) // self.channels_per_bin, 0)
