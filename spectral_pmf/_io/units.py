"""Parsing of the non-standard unit strings in observatories' headers, and formatting for FITS."""

import re

from astropy import units as u

from .._runtime import lock_warning_filters, warn_caller
from ..exceptions import HeaderWarning

# Unit symbols that are recognized in any letter case.
_UNIT_SYMBOLS = "Jy uJy nJy K mK beam sr erg W s m cm km um nm Hz kHz MHz GHz deg arcsec arcmin adu"
_UNIT_ALIASES = {
    "Angstrom": "a aa ang angstrom angstroms",
    "um": "micron microns micrometer micrometers",
    "nm": "nanometer nanometers",
    "m": "meter meters",
    "deg": "degree degrees",
    "K": "kelvin",
    "s": "sec second",
    "erg": "ergs",
    "pix": "pix pixel spaxel",
    "count": "count counts cts",
    "electron": "electron electrons e",
    "adu": "dn",
}
# Maps a lower-case token to astropy's symbol.
_SYMBOL_BY_TOKEN = {symbol.lower(): symbol for symbol in _UNIT_SYMBOLS.split()} | {
    alias: symbol for symbol, aliases in _UNIT_ALIASES.items() for alias in aliases.split()
}
# Symbols whose letter case distinguishes milli from mega.
_CASE_SENSITIVE_SYMBOLS = ("mJy", "MJy", "mHz")
# Aliases of a complete unit string, in lower case and without spaces.
_STRING_ALIASES = {
    "ms-1": "m/s",
    "kms-1": "km/s",
    "flam": "erg/(s cm2 Angstrom)",
    "flam16": "1e-16 erg/(s cm2 Angstrom)",  # used by KCWI
}
# The square or inverse square of a complete unit: "(Jy/beam)**2", "FLAM16^-2".
_SQUARED_UNIT = re.compile(r"(?:\((.*)\)|(FLAM\d*))(?:\^|\*\*)[({]?(-?2)[)}]?")
# A temperature scale is not part of the unit: "K (Tmb)", "K Ta*", "Tmb [K]".
_SCALE_LABEL = r"(?:T[\w*' ]*|_?CMB|_?RJ)"
_LABELLED_KELVIN = re.compile(
    rf"(m?K)\s*(?:[(\[].*[)\]]|[,_]?\s*{_SCALE_LABEL})|{_SCALE_LABEL}\s*[(\[](m?K)[)\]]", re.I
)


def parse_unit(text: str) -> u.UnitBase | None:
    """Return the unit in the header value ``text``, or None if it is empty or unrecognized."""
    text = _STRING_ALIASES.get(text.replace(" ", "").lower(), text.strip())
    if (match := _SQUARED_UNIT.fullmatch(text)) and (base := parse_unit(match[1] or match[2])):
        return base ** int(match[3])
    if match := _LABELLED_KELVIN.fullmatch(text):
        text = match[1] or match[2]
    # Upper-case MJY is ambiguous. Surface brightness is given in MJy/sr, everything else in mJy.
    symbols = _SYMBOL_BY_TOKEN | {"mjy": "MJy" if "sr" in text.lower() else "mJy"}
    text = re.sub(r"\be-(?=/|$)", "electron", text).replace("{", "(").replace("}", ")")
    text = re.sub(r"(?<![\d.A-Za-z])[A-Za-z]+", lambda token: _get_symbol(token[0], symbols), text)
    with lock_warning_filters(u.UnitsWarning):
        unit = u.Unit(text, parse_strict="silent")
    return None if isinstance(unit, u.UnrecognizedUnit) or not text else unit


def _get_symbol(token: str, symbols: dict[str, str]) -> str:
    """Look up ``token`` in ``symbols``, in lower case; keep an unknown or case-sensitive token."""
    return token if token in _CASE_SENSITIVE_SYMBOLS else symbols.get(token.lower(), token)


def format_fits_unit(unit: u.UnitBase) -> str:
    """Format ``unit`` for a FITS header, in a form that CASA also recognizes.

    CASA computes fluxes only if the string contains "Jy/beam" or "Jy/pixel" literally.
    """
    powers = dict(zip(unit.bases, unit.powers))
    jansky = next((base for base in powers if base.is_equivalent(u.Jy) and powers[base] == 1), None)
    area = next((base for base in (u.beam, u.pix) if powers.get(base) == -1), None)
    if jansky is None or area is None:
        text = unit.to_string("fits")
    else:
        text = f"{unit / jansky * area:fits} {jansky:fits}/{area:fits}".strip()
    return re.sub(r"\bpix\b", "pixel", text)  # FITS accepts both names, CASA only "pixel"


def parse_bunit(text: str) -> u.UnitBase:
    """Return the unit in the BUNIT value ``text``, restricted to units that FITS can represent.

    spectral-cube requires such a unit. Electrons are read as counts, and any other unsupported
    unit as dimensionless, with a `HeaderWarning`.
    """
    unit = parse_unit(text)
    if unit is not None and u.electron in unit.bases:
        unit *= (u.count / u.electron) ** unit.powers[unit.bases.index(u.electron)]
        warn_caller(
            f"FITS has no electron unit, so BUNIT '{text}' is read as '{unit}'.", HeaderWarning
        )
    if unit is not None and u.MJy in unit.bases and not re.search("MJy|MJY|megaj", text):
        warn_caller(
            f"BUNIT '{text}' is read as '{unit}'. If it is mJy, correct the card.", HeaderWarning
        )
    if unit is not None and _is_fits_unit(unit):
        return unit
    if text.strip():
        warn_caller(
            f"BUNIT '{text}' is not a valid FITS unit, so the results are dimensionless. Correct "
            "the card to give them a unit.",
            HeaderWarning,
        )
    return u.one


def get_spectral_density_unit(unit: u.UnitBase) -> u.UnitBase | None:
    """Return the wavelength or frequency unit in the denominator of ``unit``, or None.

    For example, erg/s/cm2/Angstrom gives Angstrom, W/m3 gives m, and Jy gives None.
    """
    for base, power in zip(unit.bases, unit.powers):
        if power == -1 and base.is_equivalent((u.m, u.Hz)):
            return base
        if power == -3 and (unit * base).is_equivalent((u.W / u.m**2, u.W / u.m**2 / u.sr)):
            return base
    return None


def _is_fits_unit(unit: u.UnitBase) -> bool:
    """Return whether the FITS standard can represent ``unit``."""
    try:
        unit.to_string("fits")
    except ValueError, u.UnitScaleError:
        return False
    return True
