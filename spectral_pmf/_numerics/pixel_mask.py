"""The fitted pixels of a map, and conversions between pixel vectors and images."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._typing import Array
from .footprint import crop_footprint


@dataclass(frozen=True, eq=False)
class PixelMask:
    """The fitted pixels of a map. A pixel axis holds only these pixels, in row-major order."""

    footprint: Array  #: (rows, columns), True in the fitted pixels

    @cached_property
    def box_mask(self) -> Array:
        """`footprint`, cropped to its bounding box."""
        return crop_footprint(self.footprint)

    def get_pixel_slice(self, rows: slice) -> slice:
        """Return the slice of the pixel axis that holds ``rows`` of the map."""
        first = int(np.count_nonzero(self.footprint[: rows.start or 0]))
        return slice(first, first + int(np.count_nonzero(self.footprint[rows])))

    def embed(self, values: Array, rows: slice = slice(None)) -> Array:
        """Return (..., pixels) ``values`` as images of ``rows``, with NaN outside the mask."""
        inside = self.footprint[rows]
        shape = (*values.shape[:-1], *inside.shape)
        dtype = np.result_type(values, "f4")
        if inside.all():
            return values.astype(dtype).reshape(shape)
        image = np.full(shape, np.nan, dtype)
        image[..., inside] = values
        return image

    def embed_in_box(self, values: Array) -> Array:
        """Return (count, pixels) ``values`` as zero-filled images of the bounding box.

        The result is a view if the mask fills its box.
        """
        if self.box_mask.all():
            return values.reshape(len(values), *self.box_mask.shape)
        images = np.zeros((len(values), *self.box_mask.shape), values.dtype)
        for image, row in zip(images, values):
            image[self.box_mask] = row
        return images

    def extract_from_box(self, images: Array) -> Array:
        """Return the (count, pixels) float32 values of ``images`` of the bounding box."""
        flat = images.reshape(len(images), -1).astype(np.float32)
        return flat if self.box_mask.all() else np.compress(self.box_mask.ravel(), flat, axis=1)
