"""Repair and validation of the WCS cards in non-standard FITS headers.

In this module, ``axis`` is a FITS axis number, which starts at 1.
"""

import re
from typing import Any

import numpy as np
from astropy import units as u
from astropy.io import fits

from .._runtime import warn_caller
from ..exceptions import HeaderWarning
from .cube_internals import get_stored_header
from .spectral_axis import VELOCITY_CONVENTIONS, convert_coordinates
from .units import parse_unit

# A velocity axis without CUNIT is also plausible in km/s if its values and step are below these.
MAX_VELOCITY_KMS = 30_000
MAX_CHANNEL_WIDTH_KMS = 300
MIN_FREQUENCY_HZ = 1e6  # the ionosphere blocks lower frequencies
# Ground-based spectrographs are calibrated in air between these wavelengths.
AIR_WAVELENGTH_RANGE_M = 3e-7, 1.1e-6

_SKY_CTYPE = re.compile(r"(RA|DEC|.LON|.LAT|..LN|..LT)(-.*)?")
_CTYPE_ALIASES = {
    **dict.fromkeys(["LAMBDA", "WAVELENGTH", "WAVELENG", "WAVELEN", "WAV"], "WAVE"),
    **dict.fromkeys(["VELOCITY", "VEL", "VLSR"], "VELO"),
    "FREQUENCY": "FREQ",
    "WAVENUMBER": "WAVN",
    "REDSHIFT": "ZOPT",
    "VELO-LSRK": "VELO-LSR",
}
_CTYPE_BY_DIMENSION = {"length": "WAVE", "frequency": "FREQ", "speed": "VELO", "wavenumber": "WAVN"}


def repair_header(header: fits.Header) -> fits.Header:
    """Return a copy of ``header`` that wcslib and spectral-cube interpret as its author intended.

    Units and axis types get their standard spellings, and missing units and steps are inferred.
    An ambiguous repair issues a `HeaderWarning`. Raise a `ValueError` if there is no spectral
    axis, or if the celestial axes are tabular.
    """
    header = header.copy()
    axes = range(1, max(header["NAXIS"], header.get("WCSAXES", 0)) + 1)
    for key in [key for key in header if re.fullmatch(r"CUNIT\d[A-Z]?", key)]:
        if (unit := parse_unit(str(header[key]))) is not None:
            header[key] = unit.to_string("fits")
    raw_ctypes = {axis: str(header.get(f"CTYPE{axis}", "")).strip().upper() for axis in axes}
    for axis, ctype in raw_ctypes.items():
        header[f"CTYPE{axis}"] = _CTYPE_ALIASES.get(ctype, ctype)
    sky_axes = [axis for axis in axes if _SKY_CTYPE.fullmatch(header[f"CTYPE{axis}"])]
    if any(header[f"CTYPE{axis}"].endswith("-TAB") for axis in sky_axes):
        raise ValueError(
            "The celestial axes are a table of positions (-TAB), not a regular grid. Grid the "
            "spectra first, or fit the plain array with spectral_pmf.factorize."
        )
    other_axes = [axis for axis in axes if axis not in sky_axes]
    spectral_axis = _find_spectral_axis(header, other_axes, has_sky=bool(sky_axes))
    if not sky_axes:
        other_axes.remove(spectral_axis)
        sky_axes = [axis for axis in other_axes if raw_ctypes[axis] not in ("STOKES", "POL")][:2]
        _convert_offsets_to_celestial(header, sky_axes)
    for axis in axes:
        if axis in (*sky_axes, spectral_axis):
            _repair_cd_matrix(header, axis)
        elif not _get_step(header, axis):  # a dummy axis, which would make the matrix singular
            header[_get_step_keyword(header, axis)] = 1.0
            header.remove(f"PC{axis}_{axis}", ignore_missing=True)
    _repair_spectral_axis(header, spectral_axis)
    raw_ctype = raw_ctypes[spectral_axis]
    if header[f"CTYPE{spectral_axis}"][:4] == "WAVE" and raw_ctype.split("-")[0] != "WAVE":
        _infer_air_or_vacuum(header, spectral_axis, raw_ctype)
    return header


def validate_cube_wcs(cube: Any) -> None:
    """Check the WCS of ``cube`` for the errors that occur without `read_cube`'s header repairs.

    Raise a `ValueError` if the reader, slicing or ``with_spectral_unit`` has produced wrong
    coordinates. Issue a `HeaderWarning` if the spectral unit or the medium (air or vacuum) is
    ambiguous.
    """
    header = get_stored_header(cube)
    wcs = cube.wcs.wcs
    original_ctype = cube.meta.get("Original Type", "")  # set by with_spectral_unit
    advice = "Open the file with spectral_pmf.read_cube"
    matrix = wcs.get_pc()
    if original_ctype and (matrix[2, 2] != 1 or original_ctype.endswith("-LOG")):
        raise ValueError(
            "with_spectral_unit gives wrong coordinates for a logarithmic axis, or a step in PC3_3 "
            f"or CD3_3. {advice}, and fit it without conversion, with rest_value= if necessary."
        )
    if (
        original_ctype.startswith("AWAV")
        and VELOCITY_CONVENTIONS.get(wcs.ctype[2][:4]) == wcs.ctype[2][:4]
    ):
        warn_caller(
            "with_spectral_unit converted this cube from air to vacuum, assuming a rest value in "
            "vacuum. If the rest value was in air, the velocities are about 88 km/s too high. Fit "
            "the cube in wavelength, with rest_value= in air.",
            HeaderWarning,
        )
    strides = {item[2] for view in cube.meta.get("slice", ()) for item in view if np.ndim(item)}
    if wcs.has_cd() and strides - {None, 1}:
        raise ValueError(f"Slicing with a step does not update a CD matrix. {advice} first.")
    steps = np.abs(wcs.get_cdelt() * matrix.diagonal())
    for axis in range(1, 5):
        ctype = str(header.get(f"CTYPE{axis}"))
        if _CTYPE_ALIASES.get(ctype.upper()) == "WAVE":
            warn_caller(
                f"CTYPE{axis} = '{ctype}' was read as vacuum wavelengths. If they are in air, "
                f"velocities from a rest value in vacuum are 82 km/s too low. {advice}.",
                HeaderWarning,
            )
        is_spectral = ctype[:4] in VELOCITY_CONVENTIONS
        if (is_spectral and original_ctype) or not (is_spectral or _SKY_CTYPE.fullmatch(ctype)):
            continue
        wcs_unit, step = (wcs.cunit[2], steps[2]) if is_spectral else (u.deg, steps[0])
        cunit = header.get(f"CUNIT{axis}", "")
        if _is_cdelt_ignored(header, axis) and header[f"CDELT{axis}"] != 1:
            unit = parse_unit(str(cunit)) or wcs_unit
            if unit.is_equivalent(wcs_unit) and np.isclose(wcs_unit.to(unit, step), 1):
                raise ValueError(
                    f"The header has a CD matrix without CD{axis}_{axis}, so CDELT{axis} was "
                    f"ignored and axis {axis} has a step of 1. {advice}."
                )
        elif is_spectral and not cunit and np.isclose(step, abs(_get_step(header, axis))):
            _infer_si_unit(header, axis)


def _get_step(header: fits.Header, axis: int) -> float:
    """Return the increment per pixel of ``axis``, from the diagonal of CD or of CDELT times PC."""
    if _has_cd_matrix(header):
        return header.get(f"CD{axis}_{axis}", 0.0)
    return header.get(f"CDELT{axis}", 1.0) * header.get(f"PC{axis}_{axis}", 1.0)


def _get_step_keyword(header: fits.Header, axis: int) -> str:
    """Return the keyword, CDi_i or CDELTi, that sets the increment per pixel of ``axis``."""
    return f"CD{axis}_{axis}" if _has_cd_matrix(header) else f"CDELT{axis}"


def _has_cd_matrix(header: fits.Header) -> bool:
    """Return whether ``header`` has CDi_j cards."""
    return any(key in header for key in ("CD1_1", "CD1_2", "CD2_2", "CD3_3"))


def _is_cdelt_ignored(header: fits.Header, axis: int) -> bool:
    """Return whether ``axis`` has a non-zero CDELT, but no row in the header's CD matrix.

    The FITS standard treats any CD matrix as complete, and ignores all CDELT cards.
    """
    uses_cd = _has_cd_matrix(header) and "PC1_1" not in header
    has_row = any(header.get(f"CD{axis}_{column}") for column in range(1, 6))
    return uses_cd and not has_row and header.get(f"CDELT{axis}", 0) != 0


def _find_spectral_axis(header: fits.Header, axes: list[int], has_sky: bool) -> int:
    """Return the spectral axis among ``axes``, and set its CUNIT in place.

    If none of them has a spectral CTYPE, the last one with a spectral unit is selected, and its
    CTYPE is set from that unit. Without celestial axes (``has_sky`` is false), axes 1 and 2 are
    not selected by their unit, which may be that of a spatial offset.
    """
    typed_axes = [
        axis for axis in axes if header[f"CTYPE{axis}"][:4] in (*VELOCITY_CONVENTIONS, "FELO")
    ]
    for axis in typed_axes or axes[::-1]:
        iraf_match = re.search(r"units=(\w+)", header.get(f"WAT{axis}_001", ""))
        unit = parse_unit(str(header.get(f"CUNIT{axis}") or (iraf_match[1] if iraf_match else "")))
        if unit is None and not typed_axes:  # some surveys store the unit as CTYPE3 = 'M/S'
            unit = parse_unit(header[f"CTYPE{axis}"].lower())
        dimensions = [] if unit is None else unit.physical_type
        ctype = next(filter(None, map(_CTYPE_BY_DIMENSION.get, dimensions)), None)
        if ctype and unit is not None and (typed_axes or has_sky or axis >= 3):
            header[f"CUNIT{axis}"] = unit.to_string("fits")
            if not typed_axes:
                header[f"CTYPE{axis}"] = ctype
            return axis
        if typed_axes:
            return axis
    raise ValueError(
        "The header has no spectral axis. Add CTYPE3, CUNIT3, CRVAL3, CDELT3 and CRPIX3, or fit "
        "the plain array with spectral_pmf.factorize."
    )


def _convert_offsets_to_celestial(header: fits.Header, axes: list[int]) -> None:
    """Redefine two linear ``axes`` as offsets from RA = Dec = 0, in place, and warn.

    spectral-cube requires celestial axes. The unit is arcseconds, unless CUNIT is an angle.
    """
    unit = parse_unit(str(header.get(f"CUNIT{axes[0]}", "")))
    unit = unit if unit is not None and unit.is_equivalent(u.deg) else u.arcsec
    for axis, ctype in zip(axes, ("RA---TAN", "DEC--TAN")):
        step = _get_step(header, axis) or header.get(f"CDELT{axis}") or 1.0
        crpix = header.get(f"CRPIX{axis}", 0.0) - header.get(f"CRVAL{axis}", 0.0) / step
        cards = {"CRPIX": crpix, "CTYPE": ctype, "CRVAL": 0.0, "CUNIT": unit.to_string("fits")}
        header.update({f"{key}{axis}": value for key, value in cards.items()})
    warn_caller(
        f"CTYPE{axes[0]} and CTYPE{axes[1]} are not celestial coordinates, so they are read as "
        f"offsets in {unit} from RA = Dec = 0.",
        HeaderWarning,
    )


def _repair_cd_matrix(header: fits.Header, axis: int) -> None:
    """Copy the CDELT of ``axis`` into a CD matrix that omits the axis, in place, and warn."""
    if _is_cdelt_ignored(header, axis):
        header[f"CD{axis}_{axis}"] = header[f"CDELT{axis}"]
        warn_caller(
            f"The header has a CD matrix without CD{axis}_{axis}. CDELT{axis} is used instead, "
            "although the FITS standard would ignore that card.",
            HeaderWarning,
        )


def _repair_spectral_axis(header: fits.Header, axis: int) -> None:
    """Convert an IRAF logarithmic ``axis`` to -LOG, and infer a missing CUNIT, in place."""
    ctype = header[f"CTYPE{axis}"]
    if header.get("DC-FLAG") == 1 and ctype in ("WAVE", "AWAV"):  # IRAF stores log10(wavelength)
        header[f"CTYPE{axis}"] = f"{ctype}-LOG"
        header[f"CRVAL{axis}"] = 10 ** header[f"CRVAL{axis}"]
        header[_get_step_keyword(header, axis)] *= np.log(10) * header[f"CRVAL{axis}"]
        del header["DC-FLAG"]
    if header.get(f"CUNIT{axis}") or ctype.endswith("-TAB"):
        return
    crval = header.get(f"CRVAL{axis}", 0.0)
    if ctype[:4] in ("WAVE", "AWAV") and crval > 100:  # no telescope observes beyond 100 m
        header[f"CUNIT{axis}"] = "Angstrom" if crval > 1000 else "nm"
        warn_caller(
            f"The wavelength axis has no CUNIT{axis}, so CRVAL{axis} = {crval:g} is read as "
            f"{header[f'CUNIT{axis}']}. If that is wrong, add the card.",
            HeaderWarning,
        )
    elif unit := _infer_si_unit(header, axis):
        header[f"CUNIT{axis}"] = unit


def _infer_air_or_vacuum(header: fits.Header, axis: int, raw_ctype: str) -> None:
    """Set a wavelength ``axis`` to AWAV if it is in the optical range, in place, and warn.

    ``raw_ctype`` is the file's CTYPE, such as LAMBDA, which specifies neither air nor vacuum.
    """
    wavelength = u.Unit(header.get(f"CUNIT{axis}") or "m").to(u.m, header.get(f"CRVAL{axis}", 0.0))
    is_in_air = AIR_WAVELENGTH_RANGE_M[0] < wavelength < AIR_WAVELENGTH_RANGE_M[1]
    if is_in_air:
        header[f"CTYPE{axis}"] = "AWAV" + header[f"CTYPE{axis}"][4:]
        if header.get("RESTWAV"):  # it is in air, like the axis, but wcslib assumes vacuum
            header["RESTWAV"] = convert_coordinates(np.array([header["RESTWAV"]]), "AWAV", "WAVE")[
                0
            ]
    warn_caller(
        f"CTYPE{axis} = '{raw_ctype}' does not specify air or vacuum wavelengths. The axis, and "
        f"any line wavelengths that you pass, are read as in {'air' if is_in_air else 'vacuum'}. "
        f"To specify the medium, set CTYPE{axis} to AWAV for air or WAVE for vacuum.",
        HeaderWarning,
    )


def _infer_si_unit(header: fits.Header, axis: int) -> str | None:
    """Return the FITS default unit of a spectral ``axis`` that has no CUNIT.

    Warn if the coordinates are also plausible in another unit. Return None unless the axis is a
    velocity, frequency or wavelength.
    """
    ctype = header[f"CTYPE{axis}"][:4]
    step = _get_step(header, axis)
    end_offsets = np.array([1, header.get(f"NAXIS{axis}", 1)]) - header.get(f"CRPIX{axis}", 0.0)
    max_value = np.abs(header.get(f"CRVAL{axis}", 0.0) + step * end_offsets).max()
    if ctype in ("VRAD", "VOPT", "VELO", "FELO"):
        unit = "m/s"
        alternative = "km/s"
        is_plausible = max_value < MAX_VELOCITY_KMS and abs(step) < MAX_CHANNEL_WIDTH_KMS
        is_ambiguous = is_plausible and "VELREF" not in header  # AIPS uses m/s, and omits CUNIT
    elif ctype == "FREQ":
        unit = "Hz"
        alternative = "MHz or GHz"
        is_ambiguous = max_value < MIN_FREQUENCY_HZ
    elif ctype in ("WAVE", "AWAV"):
        unit = "m"
        alternative = "um"
        is_ambiguous = max_value > 0.3
    else:
        return None
    if is_ambiguous:
        warn_caller(
            f"The spectral axis has no CUNIT{axis}, so it is read in {unit}, the FITS default, "
            f"with channels of {abs(step):g} {unit}. If it is in {alternative}, add the card.",
            HeaderWarning,
        )
    return unit
