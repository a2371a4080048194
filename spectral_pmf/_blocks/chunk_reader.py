"""Reading of cubes in chunks of rows."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .._typing import Array
from .baseline import Baseline

# Up to this fraction of a chunk's pixels, indexing them is faster than copying the whole chunk.
MAX_INDEXED_FRACTION = 0.1


class ChunkReader:
    """A reader of a (channels, rows, columns) array, NaN where blank, in chunks of rows."""

    is_portable = False  #: whether a pickled copy can read the data on another machine
    is_expensive = False  #: whether reading costs much more than copying in memory

    def __init__(self, array: Any) -> None:
        self.array = array
        self.shape: tuple[int, int, int] = array.shape
        self.dtype = np.result_type(np.float32, array.dtype.newbyteorder("="))

    def read_chunk(self, rows: slice) -> Array:
        """Return the (channels, rows, columns) data of ``rows``, in any dtype and memory layout.

        The result may be a view, so the caller must not modify it.
        """
        return self.array[:, rows]

    def read_matrix(self, rows: slice, pixels: Array | None = None) -> Array:
        """Return the data of ``rows`` as a new C-ordered (channels, pixels) matrix in `dtype`.

        ``pixels`` is a flat mask of the pixels to read within those rows; the default is all.
        """
        if pixels is None or pixels.all():
            chunk = np.array(self.read_chunk(rows), self.dtype, order="C")
            return chunk.reshape(len(chunk), -1)
        if pixels.mean() > MAX_INDEXED_FRACTION:
            return np.compress(pixels, self.read_matrix(rows), axis=1)
        y, x = np.divmod(np.flatnonzero(pixels), self.shape[2])
        return np.ascontiguousarray(self.read_chunk(rows)[:, y, x], self.dtype)


def replace_fill_value(data: Array, fill_value: float | None) -> Array:
    """Replace ``fill_value``, which marks missing data, by NaN in place, and return ``data``."""
    if fill_value is not None:
        data[data == fill_value] = np.nan
    return data


@dataclass(frozen=True, eq=False)
class DeferredRead:
    """A deferred read of one chunk, which is called in this process or on a dask worker."""

    reader: ChunkReader
    rows: slice  #: rows of the map
    pixels: Array  #: flat mask of the pixels to read within `rows`
    fill_value: float | None = None  #: value that marks missing data
    cache: dict[int, Array] | None = None  #: chunks that were read before, keyed by first row
    evict: bool = True  #: whether the caller may modify the data, which then leave the cache
    baseline: Baseline | None = None  #: baseline of `rows`, to subtract

    def __call__(self) -> Array:
        """Return the (channels, pixels) data, with NaN where blank and the baseline subtracted."""
        data = replace_fill_value(self._read_pixels(), self.fill_value)
        if self.baseline is None:
            return data
        baselines = self.baseline.evaluate_pixels(self.pixels)
        return np.subtract(data, baselines, out=baselines)

    def _read_pixels(self) -> Array:
        """Return the (channels, pixels) data as stored, from the cache if it has the chunk."""
        if self.cache is None:
            return self.reader.read_matrix(self.rows, self.pixels)
        chunk = self.cache.pop(self.rows.start, None)
        if chunk is None:
            chunk = self.reader.read_matrix(self.rows)
        if not self.evict:
            self.cache[self.rows.start] = chunk
        return chunk if self.pixels.all() else chunk.take(np.flatnonzero(self.pixels), axis=1)

    def __reduce__(self) -> tuple:
        """Pickle the read without its cache if the reader is portable, and otherwise its result."""
        if self.reader.is_portable:
            args = self.reader, self.rows, self.pixels, self.fill_value
            return partial(DeferredRead, baseline=self.baseline), args
        return partial, (np.copy, self())  # A pickled reader would embed the whole cube.
