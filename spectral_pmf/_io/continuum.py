"""Conversion of the ``continuum`` option to a plain spectrum or a chunk reader."""

import os
from typing import Any

import numpy as np
from astropy import units as u
from spectral_cube.spectral_cube import BaseSpectralCube

from .._blocks.chunk_reader import ChunkReader
from .._runtime import lock_warning_filters
from .._typing import Array
from .cube_reader import CubeReader, fill_masked_with_nan
from .grid import Grid
from .open_cube import CubeFile

# A model whose spectral axis is offset further from the cube's would apply to the wrong channels.
MAX_OFFSET_CHANNELS = 0.1


@lock_warning_filters()
def parse_continuum(model: Any, grid: Grid) -> Array | ChunkReader:
    """Convert a continuum model to a (channels,) array, or to a reader of shape ``grid.shape``.

    ``model`` is a spectrum, an array, a cube or the path of a cube. Its unit is dropped, because
    the fitted scale factor absorbs it.
    """
    if isinstance(model, str | os.PathLike):
        model = CubeFile.from_path(model).read()
    values: Any
    if isinstance(model, BaseSpectralCube):
        values = CubeReader(model)
    else:
        try:
            values = u.Quantity(fill_masked_with_nan(model), copy=None).value
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"continuum is a {type(model).__name__}; expected a spectrum, a cube or its path."
            ) from error
    if values.shape not in (grid.shape, grid.shape[:1]):
        raise ValueError(
            f"continuum has shape {values.shape}; expected {grid.shape[:1]} for a spectrum or "
            f"{grid.shape} for a cube. Resample it to the cube's channels and pixels."
        )
    if getattr(model, "wcs", None) is not None:
        _check_channel_alignment(model.spectral_axis, grid)
    if isinstance(values, ChunkReader):
        return values
    return ChunkReader(values) if values.ndim == 3 else values.astype(float)


def _check_channel_alignment(model_axis: u.Quantity, grid: Grid) -> None:
    """Raise a `ValueError` if the coordinates ``model_axis`` are offset from those of ``grid``.

    Axes with incompatible units or a single channel are not compared.
    """
    if not model_axis.unit.is_equivalent(grid.native_unit) or len(model_axis) < 2:
        return
    cube_axis = grid.spectral.to_unit(model_axis.unit)
    offset = np.abs((model_axis.value - cube_axis) / np.gradient(cube_axis)).max()
    if offset > MAX_OFFSET_CHANNELS:
        raise ValueError(
            f"continuum is offset by up to {offset:.1f} channels from the cube's spectral axis. "
            "Resample it to that axis, at the observed redshift, with spectral_interpolate."
        )
