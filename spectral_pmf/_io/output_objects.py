"""Construction of spectral-cube maps, spectra and lazy cubes from plain arrays."""

from collections.abc import Callable
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
from astropy import units as u
from astropy.io import fits
from astropy.wcs import FITSFixedWarning
from spectral_cube.masks import LazyMask

from .._runtime import lock_warning_filters
from .._typing import Array
from .cube_internals import set_unit
from .fits_writing import LazyCube, LazyCubeWithBeams, OneDSpectrum, Projection
from .grid import Grid
from .tabular_axis import TabularDaskCube, TabularSpectrum, is_tabular

LAZY_CHUNK_VOXELS = 2**22  # the target size of a dask chunk: 16 MiB of float32

type RowFunction = Callable[[slice], Array]


@lock_warning_filters()
def make_projection(grid: Grid, image: Array, unit: u.UnitBase) -> Projection:
    """Return the (rows, columns) ``image`` as a map in ``unit``, with the WCS of ``grid``."""
    # The cube's header would add stale cards, and spectral-cube stores meta by reference.
    header = fits.Header({"OBJECT": grid.name} if grid.name else {})
    wcs = grid.celestial.deepcopy()
    return Projection(image, unit=unit, wcs=wcs, header=header, meta={}, beam=grid.beam)


@lock_warning_filters()
def make_spectrum(grid: Grid, values: Array, unit: u.UnitBase) -> OneDSpectrum:
    """Return the (channels,) ``values`` as a spectrum in ``unit``, on the axis of ``grid``."""
    wcs = grid.spectral.wcs.deepcopy()
    spectrum_class = TabularSpectrum if is_tabular(wcs) else OneDSpectrum
    # Without CUNIT1, slices and unit conversions fall back to m/s.
    header = fits.Header({"CUNIT1": grid.axis_unit.to_string("fits")})
    options = {"spectral_unit": grid.axis_unit, "header": header, "meta": {}, "beam": grid.beam}
    return spectrum_class(values, unit=unit, wcs=wcs, **options)


def make_lazy_array(
    grid: Grid, compute_rows: RowFunction, dtype: Any, min_rows: int = 1
) -> da.Array:
    """Return a dask array that is computed on demand, in chunks of rows.

    Parameters
    ----------
    grid : `Grid`
        Gives the (channels, rows, columns) shape of the array.
    compute_rows : callable
        Takes a slice of rows, and returns their (channels, rows, columns) values.
    dtype : dtype
        The type that the values are cast to.
    min_rows : int, optional
        The minimum number of rows in a chunk, except the last.
    """
    n_channels, n_rows, n_columns = grid.shape
    rows = da.arange(n_rows, chunks=max(min_rows, LAZY_CHUNK_VOXELS // (n_channels * n_columns)))
    return da.map_blocks(
        _LastChunkCache(compute_rows, dtype),
        rows,
        new_axis=(0, 2),
        chunks=((n_channels,), rows.chunks[0], (n_columns,)),
        meta=np.empty((0, 0, 0), dtype),
        name=f"spectral-pmf-{uuid4().hex}",  # hashing the arguments would read the cube
    )


@lock_warning_filters()
def make_lazy_cube(
    grid: Grid, compute_rows: RowFunction, dtype: Any, template: Any = None, min_rows: int = 1
) -> Any:
    """Return a dask spectral cube with the WCS, unit and beam of ``grid``.

    If the cube ``template`` has a beam for each channel, the result has the same beams and
    masked channels. The other parameters are those of `make_lazy_array`.
    """
    wcs = grid.wcs.deepcopy()
    header = wcs.to_header()
    header.update(CTYPE3=header["CTYPE3"].removesuffix("-TAB"), CUNIT3=f"{grid.native_unit:fits}")
    del header["PS3_*"]
    if grid.name:
        header["OBJECT"] = grid.name
    with lock_warning_filters(FITSFixedWarning):
        data = make_lazy_array(grid, compute_rows, dtype, min_rows)
        options = {"header": header, "mask": LazyMask(np.isfinite, data=data, wcs=wcs), "meta": {}}
        if hasattr(template, "unmasked_beams"):
            cube = LazyCubeWithBeams(data, wcs, beams=template.unmasked_beams, **options)
            cube = cube.mask_channels(template.goodbeams_mask)
            cube.goodbeams_mask = template.goodbeams_mask.copy()
        else:
            cube_class = TabularDaskCube if is_tabular(wcs) else LazyCube
            cube = cube_class(data, wcs, beam=grid.beam, **options)
    set_unit(cube, grid.unit)
    return cube


class _LastChunkCache:
    """A dask block function that caches the most recent result of ``compute_rows``.

    spectral-cube reads each chunk twice, for its values and for its mask.
    """

    def __init__(self, compute_rows: RowFunction, dtype: Any) -> None:
        self.compute_rows = compute_rows
        self.dtype = dtype
        self.entry: tuple[slice, Array] | None = None

    def __call__(self, row_indices: Array) -> Array:
        """Return a copy of the (channels, rows, columns) chunk of consecutive ``row_indices``."""
        rows = slice(int(row_indices[0]), int(row_indices[-1]) + 1)
        entry = self.entry  # another thread may replace the attribute
        if entry is None or entry[0] != rows:
            self.entry = entry = rows, self.compute_rows(rows)
        return entry[1].astype(self.dtype)
