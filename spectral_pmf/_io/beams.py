"""Reading of beams from headers, BEAMS tables and cubes, tolerating non-standard values."""

from typing import Any

import numpy as np
from astropy import units as u
from astropy.io import fits
from radio_beam import Beam
from spectral_cube.utils import NoBeamError

from .._typing import Array
from .cube_internals import get_stored_header
from .units import parse_unit


def read_header_beam(header: fits.Header) -> Beam | None:
    """Return the beam of ``header``, or None unless BMAJ and BMIN are finite and positive.

    BMIN defaults to BMAJ. The standard unit is degrees, but a BMAJ above 0.5 whose comment says
    "arcsec" is read in arcseconds.
    """
    major = header.get("BMAJ") or 0.0
    try:
        values = np.array([major, header.get("BMIN", major), header.get("BPA") or 0.0], float)
    except ValueError:
        return None
    if not (np.isfinite(values).all() and values[:2].min() > 0):
        return None
    if "arcsec" in header.comments["BMAJ"].lower() and values[0] > 0.5:
        values[:2] /= 3600
    return Beam(*_sort_beam_axes(*values) * u.deg)


def read_beam_table(hdu: fits.BinTableHDU, stokes_index: int) -> fits.FITS_rec | None:
    """Return the beams of polarisation plane ``stokes_index`` from the BEAMS extension ``hdu``.

    The table has BMAJ and BMIN in arcseconds and BPA in degrees. Invalid beams are set to zero,
    which makes spectral-cube mask their channels. Return None if no beam is valid.
    """
    rows = hdu.data
    if "POL" in rows.names and np.ptp(rows["POL"]):
        rows = rows[rows["POL"] == stokes_index]
    names = ("BMAJ", "BMIN", "BPA")
    major, minor, angle = (
        (parse_unit(hdu.columns[name].unit or "") or unit).to(unit, rows[name].astype(float))
        for name, unit in zip(names, (u.arcsec, u.arcsec, u.deg))
    )
    is_valid = (major > 0) & (minor > 0)
    if not is_valid.any():
        return None
    columns = zip(names, np.where(is_valid, _sort_beam_axes(major, minor, angle), 0))
    return fits.FITS_rec.from_columns([fits.Column(key, "D", array=data) for key, data in columns])


def get_beam_and_area_ratios(cube: Any) -> tuple[Beam | None, Array | None]:
    """Return the reference beam of ``cube``, and each channel's beam area relative to it.

    Returns
    -------
    beam : `~radio_beam.Beam` or None
        The beam to attach to maps: the cube's only beam, or the valid beam of median area. None
        if there is no valid beam.
    area_ratios : ndarray of shape (channels,), or None
        Each channel's beam area divided by that of ``beam``, and 1 where the beam is invalid.
        None unless the cube has a beam for each channel.
    """
    if hasattr(cube, "unmasked_beams"):
        areas = cube.unmasked_beams.sr.value
        valid_channels = np.flatnonzero(cube.goodbeams_mask & cube.unmasked_beams.isfinite)
        if not len(valid_channels):
            return None, None
        channels_by_area = valid_channels[np.argsort(areas[valid_channels])]
        median_channel = int(channels_by_area[len(valid_channels) // 2])
        area_ratios = np.ones(len(areas))
        area_ratios[valid_channels] = areas[valid_channels] / areas[median_channel]
        return cube.unmasked_beams[median_channel], area_ratios
    try:
        beam = cube.beam
    except NoBeamError:  # also raised if BMIN exceeds BMAJ
        return read_header_beam(get_stored_header(cube)), None
    return (beam if beam.major.value > 0 and beam.minor.value > 0 else None), None


def _sort_beam_axes(major: Any, minor: Any, angle: Any) -> Array:
    """Stack (major, minor, angle), swapping the axes and adding 90 degrees where minor > major."""
    return np.where(minor > major, [minor, major, angle + 90], [major, minor, angle])
