"""Conversion of the ``noise`` option to standard deviations in the cube's unit."""

import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np
from astropy import units as u
from astropy.nddata import InverseVariance, NDUncertainty, VarianceUncertainty
from spectral_cube.lower_dimensional_structures import LowerDimensionalObject
from spectral_cube.spectral_cube import BaseSpectralCube

from .._blocks.chunk_reader import ChunkReader
from .._preprocess.noise.supplied import SigmaReader, convert_to_sigma
from .._runtime import lock_warning_filters
from .._typing import Array
from ..exceptions import UnitMismatchError
from .cube_reader import CubeReader, fill_masked_with_nan
from .grid import Grid
from .open_cube import read_uncertainty

MAX_COPY_BYTES = 2**27  # a larger memory-mapped noise cube stays on disk, to save memory


@lock_warning_filters()
def parse_noise(noise: Any, grid: Grid, cube: Any) -> Array | SigmaReader:
    """Convert the ``noise`` option to standard deviations in ``grid.unit``.

    Parameters
    ----------
    noise : number, array, map, spectrum, cube, path-like or `~astropy.nddata.NDUncertainty`
        Standard deviations, or variances or inverse variances if its class or unit says so.
    grid : `Grid`
        The shape, unit and spectral axis of the cube.
    cube : `~spectral_cube.SpectralCube`
        The cube, whose header and WCS are used to align a noise file with it.

    Returns
    -------
    ndarray or chunk reader
        An array of shape (1, 1, 1), (channels, 1, 1) or (1, rows, columns), or a reader if the
        noise has a value for each voxel.
    """
    if isinstance(noise, str | os.PathLike):
        path = Path(noise).expanduser()
        if not path.exists():
            raise FileNotFoundError(f"noise file {noise} not found; give a number or a valid path.")
        noise = read_uncertainty(path, None, cube)
    power = 1.0
    values: Any
    if isinstance(noise, BaseSpectralCube):
        _check_channel_order(noise, grid)
        values = CubeReader(noise)
        unit = noise.unit
        values.array = _copy_unless_on_disk(values.array)
    elif isinstance(noise, NDUncertainty):
        values = fill_masked_with_nan(noise.array)
        unit = noise.unit
        power = {VarianceUncertainty: 0.5, InverseVariance: -0.5}.get(type(noise), 1.0)
    elif isinstance(noise, LowerDimensionalObject):
        if noise.ndim == 1:
            _check_channel_order(noise, grid)
        values = noise.value
        unit = noise.unit
        if noise.mask is not None:
            values = np.where(noise.mask.include(), values, np.nan)
    else:
        try:
            quantity = u.Quantity(fill_masked_with_nan(noise), copy=None)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"noise is a {type(noise).__name__}; give a number, an array, a map, a spectrum, "
                "a cube, a file path, an astropy.nddata uncertainty or a NoiseModel."
            ) from error
        values = quantity.value
        unit = quantity.unit
    scale, power = _infer_conversion(unit, grid.unit, power)
    if not isinstance(values, ChunkReader):
        values = _reshape_to_3d(np.asarray(values), grid.shape)
        if values.shape != grid.shape or values.size in (len(values), values[0].size):
            return convert_to_sigma(values.astype(float), scale, power)
        values = ChunkReader(_copy_unless_on_disk(values))
    if values.shape != grid.shape:
        raise _make_shape_error(values.shape, grid.shape)
    return SigmaReader(values, scale, power)


def _copy_unless_on_disk(array: Any) -> Any:
    """Copy ``array``, so that later modifications by the caller do not affect the fit.

    A dask array, or a memory map of more than `MAX_COPY_BYTES`, is returned without a copy.
    """
    base = array
    while isinstance(base, np.ndarray):
        base = base.base
    is_large_mmap = isinstance(base, mmap.mmap) and array.nbytes > MAX_COPY_BYTES
    return array.copy() if isinstance(array, np.ndarray) and not is_large_mmap else array


def _infer_conversion(
    unit: u.UnitBase | None, target: u.UnitBase, power: float
) -> tuple[float, float]:
    """Infer the conversion ``sigma = scale * values**power`` from the unit of the noise values.

    Parameters
    ----------
    unit : `~astropy.units.UnitBase` or None
        The unit of the values. Values without a unit are not scaled.
    target : `~astropy.units.UnitBase`
        The unit of the cube, and of sigma.
    power : float
        The exponent implied by the class of the input: 1 for standard deviations, 0.5 for
        variances and -0.5 for inverse variances.

    Returns
    -------
    scale : float
        The conversion factor to ``target``.
    power : float
        The input ``power``, unless ``unit`` is that of a variance or an inverse variance.
    """
    if unit is None or unit == u.one:
        return 1.0, power
    if target != u.one and not unit.is_equivalent(target):
        # MUSE appends **2 to the data's unit without parentheses, which squares only one base.
        target_factors = (base**exponent for base, exponent in zip(target.bases, target.powers))
        if any(unit == target * factor for factor in target_factors):
            return 1.0, 0.5
        power = next((root for root in (0.5, -0.5) if (unit**root).is_equivalent(target)), power)
    if (unit**power).is_equivalent(target):
        return (unit**power).to(target), power
    if target == u.one:
        raise UnitMismatchError(
            f"noise is in {unit}, but the cube has no unit. Pass noise without a unit, or open "
            "the cube with read_cube."
        )
    if unit.is_equivalent(target):
        raise UnitMismatchError(
            f"noise contains variances or inverse variances, but is in {unit}, the unit of sigma. "
            f"Give it the unit {target ** (1 / power)}, or pass standard deviations."
        )
    raise UnitMismatchError(f"noise is in {unit}, unlike the cube. Convert it to {target}.")


def _reshape_to_3d(values: Array, cube_shape: tuple[int, int, int]) -> Array:
    """Reshape noise ``values`` to three axes that broadcast to ``cube_shape``.

    ``values`` is a scalar, or has a value for each channel, pixel or voxel. Raise a `ValueError`
    if its shape is none of these, or is ambiguous.
    """
    n_channels, n_rows, n_columns = cube_shape
    input_shape = values.shape
    if values.ndim == 4 and len(values) == 1:  # a degenerate Stokes axis
        values = values[0]
    if values.shape == (n_channels,) and n_channels == n_rows * n_columns > 1:
        raise ValueError(
            f"noise has shape {input_shape}, which could be one value per channel or per pixel. "
            f"Reshape it to {(n_channels, 1, 1)} or {(n_rows, n_columns)}."
        )
    if values.size == 1 or values.shape in ((n_channels,), (n_channels, 1, 1)):
        return values.reshape(-1, 1, 1)
    if values.shape in ((n_rows, n_columns), (1, n_rows, n_columns)):
        return values.reshape(1, n_rows, n_columns)
    if values.shape != cube_shape:
        raise _make_shape_error(input_shape, cube_shape)
    return values


def _make_shape_error(shape: tuple[int, ...], cube_shape: tuple[int, int, int]) -> ValueError:
    """Return the error for noise whose ``shape`` is incompatible with ``cube_shape``."""
    return ValueError(
        f"noise has shape {shape}; expected a scalar, {cube_shape[:1]} for channels, "
        f"{cube_shape[1:]} for pixels or {cube_shape} for voxels."
    )


def _check_channel_order(noise: Any, grid: Grid) -> None:
    """Raise a `ValueError` if the spectral axis of ``noise`` is reversed relative to ``grid``.

    ``noise`` is a cube or a spectrum. Axes of different lengths or incompatible units are not
    compared.
    """
    if noise.wcs is None or noise.shape[0] != grid.shape[0]:
        return
    noise_axis = noise.spectral_axis
    if noise_axis.unit.is_equivalent(grid.native_unit):
        cube_axis = grid.spectral.to_unit(noise_axis.unit)
        if (noise_axis.value[-1] - noise_axis.value[0]) * (cube_axis[-1] - cube_axis[0]) < 0:
            raise ValueError(
                "The spectral axis of noise is reversed relative to the cube's. Pass noise[::-1]."
            )
