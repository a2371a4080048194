"""Conversion between the arrays of a fit and single FITS extensions.

In memory, each segment holds arrays of its own factors and pixels. An extension holds the factors
of all the segments, and its maps cover the whole sky.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from astropy import units as u
from astropy.io import fits
from astropy.table import QTable

from ..._io.fits_writing import LocalHDUList
from ..._io.tabular_axis import make_wcs_header
from ..._io.units import format_fits_unit
from ..._products.cube_fit import CubeFit
from ..._products.tables import escape_non_ascii
from ..._typing import Array


class Writer:
    """A builder of the HDU list of ``fit``, which starts with ``primary_header``.

    Each ``add_`` method appends the extension ``name``, with ``comment`` as its COMMENT card and
    ``unit`` as its BUNIT.
    """

    def __init__(self, fit: CubeFit, primary_header: fits.Header) -> None:
        self.fit = fit
        self.hdus = LocalHDUList([fits.PrimaryHDU(header=primary_header)])
        self.sky_header = make_wcs_header(fit.grid.celestial)
        self.spectral_header = make_wcs_header(fit.grid.spectral.wcs)
        del self.sky_header["WCSAXES"], self.spectral_header["WCSAXES"]
        if fit.grid.beam is not None:
            self.sky_header.update(fit.grid.beam.to_header_keywords())

    @property
    def last_header(self) -> fits.Header:
        """The header of the extension that was added last."""
        return self.hdus[-1].header

    def label_axis(self, axis: int, ctype: str) -> None:
        """Mark the FITS axis ``axis`` of the last image as a zero-based index of ``ctype``."""
        cards = {"CTYPE": ctype, "CRPIX": 1.0, "CRVAL": 0.0, "CDELT": 1.0}
        self.last_header.update({f"{key}{axis}": value for key, value in cards.items()})

    def stack_maps(self, maps: Iterable[Array], fill: float = 0.0) -> Array:
        """Merge the segments' (rows, pixels) ``maps`` into one array over all the fitted pixels.

        The rows are in factor order, and hold ``fill`` outside their segment.
        """
        fit = self.fit
        return fit.concatenate(fit.embed_segment(i, rows, fill) for i, rows in enumerate(maps))

    def add_image(
        self, name: str, data: Any, comment: str, header: Any = None, unit: u.UnitBase = u.one
    ) -> None:
        """Add ``data`` unchanged, with the cards of ``header``."""
        self.hdus.append(fits.ImageHDU(data, header, name))
        if unit != u.one:
            self.last_header["BUNIT"] = format_fits_unit(unit)
        self.last_header.add_comment(comment)

    def add_map(self, name: str, values: Array, comment: str, unit: u.UnitBase = u.one) -> None:
        """Add the (pixels,) or (rank, pixels) ``values`` as maps, with NaN in unfitted pixels."""
        self.add_image(name, self.fit.mask.embed(values), comment, self.sky_header, unit)
        if values.ndim == 2:
            self.label_axis(3, "FACTOR")

    def add_stack(self, name: str, maps: Iterable[Array], comment: str, unit: Any = u.one) -> None:
        """Add the segments' (rows, pixels) ``maps``, merged by `stack_maps`."""
        self.add_map(name, self.stack_maps(maps), comment, unit)

    def add_mask(self, name: str, values: Array, comment: str) -> None:
        """Add maps of bytes that are 1 where the (..., pixels) ``values`` are positive."""
        mask = self.fit.mask.embed(values) > 0
        self.add_image(name, mask.view(np.uint8), comment, self.sky_header)

    def add_spectra(self, name: str, spectra: Array, comment: str) -> None:
        """Add (..., rank, channels) ``spectra``, with the cube's unit and spectral WCS."""
        self.add_image(name, spectra, comment, self.spectral_header, self.fit.grid.unit)
        self.label_axis(2, "FACTOR")

    def add_rows(self, name: str, rows: Iterable[Array], comment: str, unit: Any = u.one) -> None:
        """Add the segments' (factors, columns) ``rows``, concatenated in factor order."""
        self.add_image(name, self.fit.concatenate(rows), comment, unit=unit)
        self.label_axis(2, "FACTOR")

    def add_table(self, name: str, table: QTable, comment: str) -> None:
        """Add ``table`` as a binary table, with its ``meta`` as cards and its strings in ASCII."""
        columns = []
        for label, column in table.columns.items():
            unit = format_fits_unit(column.unit) if column.unit else None
            values = np.asarray(column)
            tform = {"b": "L", "i": "K"}.get(column.dtype.kind, "D")
            if column.dtype.kind == "U":
                values = np.array([escape_non_ascii(text) for text in values], bytes)
                tform = f"{values.itemsize}A"
            columns.append(fits.Column(label, tform, unit, array=values))
        self.hdus.append(fits.BinTableHDU.from_columns(columns, name=name))
        self.last_header.update(table.meta)
        self.last_header.add_comment(comment)


class SegmentReader(NamedTuple):
    """A reader of one segment's factors and pixels from the extensions ``hdus``."""

    hdus: fits.HDUList
    factor_mask: Array  #: (rank,) mask of the segment's factors
    footprint: Array  #: (rows, columns) mask of the segment's pixels

    def read_rows(self, name: str, axis: int = 0) -> Array:
        """Return the segment's part of the image ``name``, whose ``axis`` runs over the factors.

        That axis may have several consecutive entries per factor, such as one per transition.
        """
        data = self.hdus[name].data
        is_selected = self.factor_mask.repeat(data.shape[axis] // len(self.factor_mask))
        return to_native(np.compress(is_selected, data, axis))

    def read_pixels(self, name: str, fallback: str = "") -> Array:
        """Return the segment's (pixels,) or (rows, pixels) values of the map extension ``name``.

        The extension ``fallback`` is read if there is none of that name.
        """
        name = name if name in self.hdus else fallback or name
        data = self.read_rows(name) if self.hdus[name].data.ndim == 3 else self.hdus[name].data
        return to_native(data[..., self.footprint])


def to_native(data: Any) -> Array:
    """Return a C-contiguous copy of ``data`` in native byte order, independent of the file."""
    data = np.asarray(data)
    return np.array(data, data.dtype.newbyteorder("="), order="C")
