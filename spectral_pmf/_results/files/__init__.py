"""Writing and reading of a result as one FITS file, whose format ``docs/format.rst`` specifies."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from astropy import units as u
from astropy.coordinates import angular_separation
from astropy.io import fits
from astropy.wcs import FITSFixedWarning

from ..._io.grid import Grid
from ..._io.open_cube import SAME_PIXEL_TOLERANCE, contains_cube, open_images
from ..._io.sky_geometry import compute_pixel_scale
from ..._observation import Observation
from ..._products.cube_fit import CubeFit
from ..._products.residuals import is_chi2_reproduced
from ..._runtime import lock_warning_filters
from .reader import read_estimates, read_fit
from .schema import FORMAT_VERSION, find_missing_extensions
from .upgrade import ABSENT_EXTENSIONS, ensure_detection, upgrade_estimates, upgrade_hdus
from .writer import build_hdus


@lock_warning_filters()
def write_result_file(
    fit: CubeFit, estimates: dict[str, Any], path: str | os.PathLike, overwrite: bool
) -> None:
    """Write ``fit`` and its ``estimates`` (see `build_hdus`) to the FITS file ``path``.

    An existing file is replaced only if ``overwrite`` is True and it does not hold a cube.
    """
    target = Path(path).expanduser().resolve()
    check_writable(target, overwrite)
    build_hdus(fit, estimates).writeto(target, overwrite=overwrite)


def check_writable(path: Path, overwrite: bool, option: str = "overwrite=True") -> None:
    """Raise an `OSError` if ``path`` must not be replaced, or if its directory does not exist.

    ``option`` is the argument that sets ``overwrite``, as the error message should spell it.
    """
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} already exists. Choose another name, or pass {option}.")
    if path.is_dir() or (path.exists() and contains_cube(path)):
        raise FileExistsError(
            f"{path} is a cube or a directory, and is never replaced. Choose another name."
        )
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The directory {path.parent} does not exist. Create it first.")


def read_result_file(path: str | os.PathLike, cube: Any) -> tuple[CubeFit, dict[str, Any]]:
    """Read the result file ``path``, which may be in any format version up to the current one.

    Parameters
    ----------
    path : path-like
        The file's name.
    cube : spectral cube, path-like or None
        The cube that was fitted, to attach to the fit. Any other cube raises a `ValueError`.

    Returns
    -------
    fit : CubeFit
    estimates : dict
        The stored errors and rotation range; see `read_estimates`.
    """
    path = Path(path).expanduser()
    with lock_warning_filters(FITSFixedWarning), open_images(path) as hdus:
        if not (defect := _describe_defect(hdus)):
            try:
                if len(hdus) <= hdus[0].header["NEXTEND"]:
                    raise EOFError
                hdus[-1].data  # noqa: B018 (loading the data detects a truncated last extension)
                upgrade_hdus(hdus)
                fit = read_fit(hdus)
                upgrade_estimates(hdus, fit)
                estimates = read_estimates(hdus, fit)
            except (KeyError, TypeError, ValueError) as error:
                raise EOFError from error  # `open_images` reports this as a corrupt file
    if defect:  # raised here, because `open_images` would replace the message
        raise OSError(f"{path} {defect}")
    if cube is None:
        return fit, estimates
    fit = replace(fit, observation=Observation.from_options(cube, absorption=fit.absorption))
    _check_same_cube(fit)
    return ensure_detection(fit), estimates


def _describe_defect(hdus: fits.HDUList) -> str | None:
    """Return why ``hdus`` cannot be read, as a message to follow the file's name, or None."""
    version = hdus[0].header.get("PMFVERS")
    if version is None:
        return "is not a spectral_pmf result. Only files made by result.write can be read."
    if version not in range(1, FORMAT_VERSION + 1):
        return f"has format version {version} (maximum {FORMAT_VERSION}). Upgrade spectral_pmf."
    missing = find_missing_extensions({hdu.name for hdu in hdus})
    if names := ", ".join(name for name in missing if name not in ABSENT_EXTENSIONS[version]):
        return f"lacks {names}, so it is truncated or edited. Copy it again, or repeat the fit."
    return None


def _check_same_cube(fit: CubeFit) -> None:
    """Raise a `ValueError` unless the cube attached to ``fit`` is the one that was fitted."""
    actual = Grid.from_cube(fit.require_cube("The check").cube)
    expected = fit.grid
    # A unit that could not be parsed for the fit is stored as dimensionless, and matches any.
    if actual.shape != expected.shape or expected.unit not in (actual.unit, u.one):
        mismatch = (
            f"shape {actual.shape} and unit '{actual.unit}', but the result has shape "
            f"{expected.shape} and unit '{expected.unit}'"
        )
    elif not _has_same_coordinates(actual, expected):
        mismatch = "other coordinates than the result"
    elif not is_chi2_reproduced(fit):
        mismatch = "other values, or another mask, than the one that was fitted"
    else:
        return
    raise ValueError(f"This cube has {mismatch}. Pass the cube as it was fitted.")


def _has_same_coordinates(actual: Grid, expected: Grid) -> bool:
    """Return whether two grids of one shape agree to within `SAME_PIXEL_TOLERANCE` pixels.

    Celestial coordinates are compared at 3 x 3 positions, and spectral ones in all channels.
    """
    x, y = np.meshgrid(*(np.linspace(0, size - 1, 3) for size in actual.shape[:0:-1]))
    world = [grid.celestial.all_pix2world(x, y, 0) * u.deg for grid in (actual, expected)]
    scale = np.abs(compute_pixel_scale(expected.celestial, *expected.map_centre)).max() * u.deg
    if (angular_separation(*world[0], *world[1]) > SAME_PIXEL_TOLERANCE * scale).any():
        return False
    if actual.spectral.native_type != expected.spectral.native_type:
        return True  # the spectral axis was converted, so only the test of chi2 applies
    unit = expected.native_unit
    offsets = np.abs(actual.spectral.to_unit(unit) - expected.spectral.to_unit(unit))
    return bool((offsets < SAME_PIXEL_TOLERANCE * expected.spectral.get_widths(unit)).all())
