"""Atomic file output, and spectral-cube subclasses that write correct FITS data and headers."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
from astropy import units as u
from astropy.io import fits
from astropy.utils.misc import NOT_OVERWRITING_MSG
from spectral_cube import DaskSpectralCube, DaskVaryingResolutionSpectralCube
from spectral_cube import lower_dimensional_structures as structures

from .cube_internals import CubeSchedulerMixin
from .units import format_fits_unit

# astropy compresses a file that has one of these suffixes.
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip", ".Z")


@contextmanager
def replace_atomically(path: str | os.PathLike) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to ``path`` if the block raises no exception."""
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():  # a device or a pipe
        yield path
        return
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The output directory {target.parent} does not exist.")
    # A directory beside the target gives default permissions and a rename within one file system.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".spectral-pmf-") as directory:
        # A killed process leaves this file, so its name must not be that of a complete output.
        name = path.name if path.suffix in COMPRESSED_SUFFIXES else "output.partial"
        temporary_path = Path(directory, name)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)


class LocalHDUList(fits.HDUList):
    """An HDU list that computes its dask arrays in this process, and writes files atomically.

    astropy stores dask arrays into a memory map of the file. The workers of a default distributed
    client would each fill a copy of that map, and leave zeros in the file.
    """

    def writeto(self, fileobj: Any, *args: Any, **options: Any) -> None:
        """Write to the path or file object ``fileobj``, with the options of astropy's method."""
        is_path = isinstance(fileobj, str | os.PathLike)
        scheduler = "threads" if dask.config.get("scheduler", "") == "threads" else "synchronous"
        with dask.config.set(scheduler=scheduler):
            if not is_path or Path(fileobj).suffix in COMPRESSED_SUFFIXES:  # no memory map
                for hdu in self:
                    if isinstance(hdu.data, da.Array):
                        hdu.data = hdu.data.compute()
            if not is_path:
                super().writeto(fileobj, *args, **options)
                return
            path = Path(fileobj).expanduser()
            overwrite = args[1] if len(args) > 1 else options.pop("overwrite", False)
            if not overwrite and path.exists() and path.stat().st_size:
                raise FileExistsError(NOT_OVERWRITING_MSG.format(path))
            with replace_atomically(path) as temporary_path:
                super().writeto(temporary_path, *args, **options)


class _HeaderMixin:
    """A mixin that corrects the header that spectral-cube writes for a map or a spectrum.

    BUNIT gets a spelling that CASA recognizes. Scalar quantities in ``meta``, which spectral-cube
    writes as text, become numeric cards with the unit in the comment, or are omitted if they are
    not finite.
    """

    meta: dict[str, Any]
    unit: u.UnitBase

    @property
    def hdu(self) -> fits.PrimaryHDU:
        """The data and their header, as ``write`` saves them."""
        hdu = super().hdu  # type: ignore[misc]
        hdu.header["BUNIT"] = format_fits_unit(self.unit)
        for key, value in self.meta.items():
            if key in hdu.header and type(value) is u.Quantity and value.isscalar:
                del hdu.header[key]
                if np.isfinite(value):
                    hdu.header[key] = float(value.value), f"[{format_fits_unit(value.unit)}]"
        return hdu


class Projection(_HeaderMixin, structures.Projection):
    """A map from a fit, whose FITS header has numeric metadata and a unit that CASA reads."""


class OneDSpectrum(_HeaderMixin, structures.OneDSpectrum):
    """A spectrum from a fit, whose FITS header has numeric metadata and a unit that CASA reads."""


class LazyCube(CubeSchedulerMixin, DaskSpectralCube):
    """A dask cube that is computed on demand, on its own scheduler and not a default client."""

    @property
    def hdu(self) -> fits.PrimaryHDU:
        """The HDU, with its data in memory, since it may be written under a default client."""
        hdu = self.hdulist[0]
        with dask.config.set(scheduler="synchronous"):
            return fits.PrimaryHDU(hdu.data.compute(), hdu.header)

    @property
    def hdulist(self) -> fits.HDUList:
        """The HDU list, whose data are computed as they are written."""
        return _make_local_hdulist([super().hdu], self.unit)


class LazyCubeWithBeams(CubeSchedulerMixin, DaskVaryingResolutionSpectralCube):
    """A `LazyCube` with a beam for each channel."""

    @property
    def hdulist(self) -> fits.HDUList:
        """The HDU list of the data, which are computed as they are written, and the beam table."""
        return _make_local_hdulist(list(super().hdulist), self.unit)


def _make_local_hdulist(hdus: list[Any], unit: u.UnitBase) -> LocalHDUList:
    """Return ``hdus`` as a `LocalHDUList`, with the primary BUNIT set to ``unit``."""
    hdus[0].header["BUNIT"] = format_fits_unit(unit)
    return LocalHDUList(hdus)
