"""Chunked reading of a spectral-cube's masked data, with as few copies as possible."""

from functools import lru_cache
from typing import Any

import dask.array as da
import numpy as np
from astropy.utils.masked import Masked

from .._blocks.chunk_reader import ChunkReader
from .._typing import Array
from .cube_internals import contains_function_mask, get_stored_array, is_default_mask
from .open_cube import CubeFile


class CubeReader(ChunkReader):
    """A chunk reader for a cube. Masked voxels are NaN, regardless of the cube's fill value.

    Parameters
    ----------
    cube : `~spectral_cube.SpectralCube`
        The cube, backed by a numpy or dask array.
    file : `CubeFile`, optional
        The file that ``cube`` was read from. With it, an unpickled reader reopens the file;
        without it, the pickle contains all of the data.
    negate : bool, optional
        Whether to change the sign of the data, for a fit of absorption.
    """

    def __init__(self, cube: Any, file: CubeFile | None = None, negate: bool = False) -> None:
        super().__init__(get_stored_array(cube))
        self.wcs = cube.wcs
        self.file = file
        self.negate = negate
        self.mask = None if is_default_mask(cube.mask, self.array) else cube.mask
        self.is_portable = file is not None
        self.is_expensive = isinstance(self.array, da.Array) or self.mask is not None

    def read_chunk(self, rows: slice) -> Array:
        """Return the (channels, rows, columns) data of ``rows``, possibly as a view."""
        view = np.s_[:, rows, :]
        data = fill_masked_with_nan(_compute_if_lazy(self.array[view]))
        if self.negate:
            data = np.negative(data, dtype=self.dtype)
        if self.mask is None:
            return data
        # Only a FunctionMask needs the data and WCS; other masks would compare WCS on every read.
        options = {"data": self.array, "wcs": self.wcs} if contains_function_mask(self.mask) else {}
        include = _compute_if_lazy(self.mask.include(view=view, **options))
        return np.where(include, data, self.dtype.type(np.nan))

    def __reduce__(self) -> tuple:
        """Pickle a reference to the file if there is one, and otherwise the masked data."""
        if self.file is None:
            return ChunkReader, (np.asarray(self.read_chunk(slice(None))),)
        return _open_cached_reader, (self.file, self.negate)


@lru_cache(maxsize=2)
def _open_cached_reader(file: CubeFile, negate: bool) -> CubeReader:
    """Return a reader for ``file``, cached so that a worker opens it once for all of its blocks."""
    return CubeReader(file.read(), file, negate)


def _compute_if_lazy(array: Any) -> Array:
    """Compute ``array`` in the calling thread if it is a dask array; otherwise return it."""
    # Chunks are already read in parallel, and must not be sent to a default distributed client.
    return array.compute(scheduler="synchronous") if isinstance(array, da.Array) else array


def fill_masked_with_nan(values: Any) -> Any:
    """Return a numpy or astropy masked array filled with NaN; return other ``values`` unchanged."""
    if np.ma.isMA(values) or isinstance(values, Masked):
        return (values * np.float32(1)).filled(np.nan * getattr(values, "unit", 1))
    return values
