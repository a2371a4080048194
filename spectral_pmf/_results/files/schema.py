"""The constants of the current file format, and the extensions that a complete file has."""

FORMAT_VERSION = 3
# IRAF's keywords for the transform to physical pixels, in the order of `Grid.physical_transform`.
PHYSICAL_KEYWORDS = ("LTM1_1", "LTV1", "LTM2_2", "LTV2")
# The prefix of the extension names, for each method of error estimation.
ERROR_PREFIXES = {"noise": "ERR", "bootstrap": "BOOT"}

_REQUIRED_EXTENSIONS = """MAPS SPECTRA FACTORS INTENSITY CHI2 NVOXELS UMAPS USPECTRA NOISE CHANNELS
    CHANCORR PIXCORR CUBEWCS APERTURE PATCHES DOUBTS"""
# A file that has one extension of a group must have all of them.
_EXTENSION_GROUPS = (
    "SIGNAL WINDOW SIGNALSP SIGNALIM",
    "BASESPEC BASEMAPS BASEFREE BASEPRIO",
    "LINES LINENAME ENTRIES PATTERN RATIOS",
    "LINEMAPS LMAPS ULMAPS",
    "VELOCITY KNOTS SHIFTS STIFFNESS",
    "WIDTH BROADEN CORES WIDENING",
    "OPACITY THICK",
    "ERR_FACTORS ERR_SPECTRA ERR_MAPS ERR_INTENSITY",
    "ERR_VELOCITY ERR_WIDTH",
    "BOOT_FACTORS BOOT_SPECTRA BOOT_MAPS BOOT_INTENSITY",
    "RANGE_FACTORS RANGE_SPECTRA",
)


def find_missing_extensions(present: set[str]) -> list[str]:
    """Return the extension names that a complete file would have in addition to ``present``."""
    required = _REQUIRED_EXTENSIONS.split() + (["BASEERRS"] if "BASESPEC" in present else [])
    for group in map(str.split, _EXTENSION_GROUPS):
        required += group if present.intersection(group) else []
    return [name for name in required if name not in present]
