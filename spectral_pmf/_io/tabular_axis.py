"""Tabular (-TAB) spectral axes, and WCS, cube and spectrum classes that preserve their table.

astropy reads such an axis, but drops its table when the WCS is written or pickled.
"""

from typing import Any, NoReturn

import numpy as np
from astropy import units as u
from astropy.io import fits
from astropy.wcs import WCS, WCSHDO_P17, FITSFixedWarning, WCSHDO_safe
from spectral_cube import SpectralCube

from .._runtime import lock_warning_filters
from .fits_writing import LazyCube, LocalHDUList, OneDSpectrum

COORDINATE_COLUMN = "COORDS"


class TabularWCS(WCS):
    """A WCS whose last axis is a table with one coordinate for each channel."""

    def __reduce__(self) -> tuple:
        """Pickle the header together with the table of coordinates."""
        if not is_tabular(self):  # a celestial sub-WCS has this class too
            return super().__reduce__()
        return _load_tabular_wcs, (make_wcs_header(self), self.wcs.tab[0].coord.ravel())


def is_tabular(wcs: WCS) -> bool:
    """Return whether any axis of ``wcs`` is tabular (-TAB)."""
    return any(ctype.endswith("-TAB") for ctype in wcs.wcs.ctype)


def make_wcs_header(wcs: WCS) -> fits.Header:
    """Return the header of ``wcs`` with 17 significant digits, so that no precision is lost."""
    return wcs.to_header(relax=WCSHDO_safe | WCSHDO_P17)


def make_tabular_wcs(wcs: WCS, coordinates: u.Quantity, extname: str = "WCS-TABLE") -> TabularWCS:
    """Return a copy of ``wcs`` whose last axis is tabular, with the (channels,) ``coordinates``.

    ``extname`` is the name of the FITS extension that stores the table.
    """
    header = make_wcs_header(wcs)
    axis = wcs.naxis
    for key in [*header[f"PS{axis}_*"], *header[f"PV{axis}_*"], f"PC{axis}_{axis}"]:
        header.remove(key, ignore_missing=True)
    header.update({f"{key}{axis}": 1.0 for key in ("CRPIX", "CRVAL", "CDELT")})
    header[f"CTYPE{axis}"] = header[f"CTYPE{axis}"][:4] + "-TAB"
    header[f"CUNIT{axis}"] = coordinates.unit.to_string("fits")
    header[f"PS{axis}_0"] = extname
    header[f"PS{axis}_1"] = COORDINATE_COLUMN
    return _load_tabular_wcs(header, coordinates.value)


def make_wcs_table_hdus(wcs: WCS) -> list[fits.BinTableHDU]:
    """Return a list with the coordinate table of ``wcs``, which is empty unless it is tabular."""
    return [_make_table_hdu(wcs.to_header(), wcs.wcs.tab[0].coord)] if is_tabular(wcs) else []


def _make_table_hdu(header: fits.Header, values: Any) -> fits.BinTableHDU:
    """Return the table extension that the last axis of ``header`` refers to, with ``values``."""
    axis = header["WCSAXES"]
    size = np.size(values)
    array = np.reshape(values, (1, size, 1))
    unit = header.get(f"CUNIT{axis}")
    column = fits.Column(COORDINATE_COLUMN, f"{size}D", unit, dim=f"(1,{size})", array=array)
    return fits.BinTableHDU.from_columns([column], name=header[f"PS{axis}_0"])


def _load_tabular_wcs(header: fits.Header, values: Any) -> TabularWCS:
    """Return the WCS of ``header``, whose tabular last axis has the coordinates ``values``."""
    with lock_warning_filters(FITSFixedWarning):
        hdus = fits.HDUList([fits.PrimaryHDU(), _make_table_hdu(header, values)])
        return TabularWCS(header, hdus)


class _TabularAxisMixin:
    """A mixin for a cube or spectrum that writes its coordinate table and forbids conversion."""

    hdu: Any
    wcs: WCS

    @property
    def hdulist(self) -> fits.HDUList:
        """The data and their table of coordinates, as ``write`` saves them."""
        return fits.HDUList([self.hdu, *make_wcs_table_hdus(self.wcs)])

    def with_spectral_unit(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise a `ValueError`, because spectral-cube would convert the axis as a linear one."""
        raise ValueError(
            "spectral-cube cannot convert a tabular (-TAB) axis of unevenly spaced channels. "
            "Convert spectral_axis instead, or pass rest_value= to the fit."
        )


class TabularCube(_TabularAxisMixin, SpectralCube):
    """A cube on a `TabularWCS`."""


class TabularDaskCube(LazyCube):
    """A lazy cube on a `TabularWCS`."""

    with_spectral_unit = _TabularAxisMixin.with_spectral_unit

    @property
    def hdulist(self) -> fits.HDUList:
        """The data, which are computed as they are written, and their table of coordinates."""
        return LocalHDUList([*super().hdulist, *make_wcs_table_hdus(self.wcs)])


class TabularSpectrum(_TabularAxisMixin, OneDSpectrum):
    """A spectrum on a `TabularWCS`."""
