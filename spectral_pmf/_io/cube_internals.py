"""Every access to a private attribute of spectral-cube, each with its reason."""

from typing import Any

import dask
import dask.array as da
import numpy as np
from astropy import units as u
from astropy.io import fits
from spectral_cube.masks import FunctionMask, LazyMask


def get_stored_header(cube: Any) -> fits.Header:
    """Return the header that ``cube`` was created with; ``cube.header`` is rebuilt on access."""
    return cube._header


def get_spectral_unit(cube: Any) -> u.UnitBase:
    """Return the unit of ``cube.spectral_axis``, without computing the coordinates."""
    return cube._spectral_unit


def set_unit(cube: Any, unit: u.UnitBase) -> None:
    """Set the data unit of a new ``cube``; ``meta["BUNIT"]`` cannot represent every unit."""
    cube._unit = unit


def get_stored_array(cube: Any) -> Any:
    """Return the unmasked numpy or dask array of ``cube``, without copying it.

    The public indexers copy each slab several times, or write it to a temporary file.
    """
    return _get_backing_array(cube._data)


def is_default_mask(mask: Any, data: Any) -> bool:
    """Return whether ``mask`` is None or ``np.isfinite(data)``, so that it can be skipped."""
    if mask is None:
        return True
    if type(mask) is not LazyMask or mask._function is not np.isfinite:
        return False
    mask_data = _get_backing_array(mask._data)
    if isinstance(mask_data, np.ndarray) and isinstance(data, np.ndarray):
        return mask_data.__array_interface__ == data.__array_interface__
    return mask_data is data


def contains_function_mask(mask: Any) -> bool:
    """Return whether ``mask`` is or contains a ``FunctionMask``, which needs the data and WCS."""
    operands = (getattr(mask, name, None) for name in ("_mask", "_mask1", "_mask2"))
    return isinstance(mask, FunctionMask) or any(
        contains_function_mask(operand) for operand in operands if hasattr(operand, "include")
    )


class CubeSchedulerMixin:
    """A mixin that runs all computations of a dask cube on the cube's scheduler.

    spectral-cube's tasks for masked data call ``compute`` again, with dask's default scheduler.
    An open distributed client is that default, and would be sent the whole fit and its cube for
    each chunk.
    """

    _scheduler_kwargs: dict[str, Any]

    def _compute(self, array: da.Array) -> Any:
        """Compute ``array`` with the cube's scheduler set as dask's default."""
        with dask.config.set(**self._scheduler_kwargs):
            return array.compute()


def _get_backing_array(data: Any) -> Any:
    """Return the memory map behind a dask array that only wraps a file; otherwise ``data``."""
    if isinstance(data, da.Array):
        layers = data.dask.layers
        layer_name = f"original-{data.name}"
        if len(layers) == 2 and layer_name in layers:
            return getattr(layers[layer_name][layer_name], "_array", data)
    return data
