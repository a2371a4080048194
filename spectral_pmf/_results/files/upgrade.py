"""Upgrade of result files of format versions 1 and 2; no other module knows those formats.

`upgrade_hdus` converts the HDU list in memory before the fit is read. `upgrade_estimates` and
`ensure_detection` do the conversions that need the fit. An earlier release could rewrite an old
fit as version 3, so a file of that version may also lack a fill value or a detection.
"""

from dataclasses import replace

import numpy as np
from astropy import units as u
from astropy.io import fits
from astropy.table import Table
from scipy.interpolate import make_interp_spline

from ..._io.grid import Grid
from ..._measure.flux_errors import compute_flux_errors
from ..._products.cube_fit import CubeFit, load_dataset
from ..._runtime import serial_blas
from ..._typing import Array
from .extensions import to_native
from .schema import ERROR_PREFIXES, FORMAT_VERSION, PHYSICAL_KEYWORDS

_ADDED_IN_VERSION_3 = ("PATCHES", "DOUBTS", "WINDOW", "BASEERRS", "BASEPRIO", "WIDENING")
# For each format version, the required extensions that its files lack until they are upgraded.
ABSENT_EXTENSIONS = {1: ("APERTURE", *_ADDED_IN_VERSION_3), 2: _ADDED_IN_VERSION_3, 3: ()}
# Version 1's fixed weight of the prior that a blank voxel is zero, by the value of FAINTMSK.
_VERSION_1_BLANK_WEIGHTS = {True: 1 / 9, False: 1e-4}


def upgrade_hdus(hdus: fits.HDUList) -> None:
    """Convert the fit in ``hdus`` to the current format, in place. PMFVERS keeps its value."""
    header = hdus[0].header
    if header["PMFVERS"] < FORMAT_VERSION:
        _upgrade_headers(hdus)
        _upgrade_extensions(hdus)
        if "KNOTS" in hdus:
            _upgrade_doppler_arrays(hdus)
    # Version 1 also treated zeros as missing in a cube that was masked to its signal. Only its
    # fits of such a cube have a blank weight below 1.
    if header.get("ZEROBLNK") or (header["FAINTMSK"] and header["BLANKWT"] < 1):
        header.setdefault("PADDING", 0.0)


def upgrade_estimates(hdus: fits.HDUList, fit: CubeFit) -> None:
    """Convert the errors and the rotation range of ``fit`` in ``hdus``, in place."""
    prefixes = [prefix for prefix in ERROR_PREFIXES.values() if f"{prefix}_FACTORS" in hdus]
    if hdus[0].header["PMFVERS"] == 1:
        _rescale_estimates(hdus, fit, prefixes)
    for prefix in prefixes:
        if fit.term.line_names and f"{prefix}_LINES" not in hdus:
            # For a single transition, version 2 has only the combined error of each factor's flux.
            residual = compute_flux_errors(fit.segments[0]).residual
            variances = hdus[f"{prefix}_FACTORS"].data["flux_error"] ** 2 - residual**2
            _add_missing_image(hdus, f"{prefix}_LINES", np.sqrt(variances.clip(0)))


@serial_blas
def ensure_detection(fit: CubeFit) -> CubeFit:
    """Return ``fit`` with a detection, which is made from its cube if the file held none."""
    if fit.dataset.detection.was_searched:
        return fit
    detection = load_dataset(fit, "The detection").with_detection().detection
    segments = (replace(s, dataset=replace(s.dataset, detection=detection)) for s in fit.segments)
    return replace(fit, dataset=replace(fit.dataset, detection=detection), segments=tuple(segments))


def _add_missing_image(hdus: fits.HDUList, name: str, data: Array) -> None:
    """Append ``data`` as the image extension ``name``, unless ``hdus`` already has one."""
    if name not in hdus:
        hdus.append(fits.ImageHDU(data, name=name))


def _upgrade_headers(hdus: fits.HDUList) -> None:
    """Add the cards that later versions introduced, and parse those that held numbers as text."""
    header = hdus[0].header
    defaults = {"ABSORB": False, "CENTROID": True, "SHOWNSIG": CubeFit.threshold}
    header.extend(defaults.items(), unique=True)
    header.setdefault("BLANKWT", _VERSION_1_BLANK_WEIGHTS[header["FAINTMSK"]])
    header.setdefault("NOISEBLK", header["NOISEHOW"] == "supplied")
    if "PADDING" in header:
        header["PADDING"] = float(header["PADDING"])
    if "RESTVAL" in header:
        rest_value = u.Quantity(header["RESTVAL"])
        header.update(RESTVAL=rest_value.value, RESTUNIT=rest_value.unit.to_string())
    hdus["CUBEWCS"].header.extend(zip(PHYSICAL_KEYWORDS, Grid.physical_transform), unique=True)
    for hdu in hdus:
        if hdu.name == "CONSTRAINT":
            factors = hdu.header.get("FACTORS", "").replace(",", " ").split()
            hdu.header.extend((f"MEMBR{i}", int(text)) for i, text in enumerate(factors, 1))


def _upgrade_extensions(hdus: fits.HDUList) -> None:
    """Make the whole map one segment, and complete the apertures, detection and baseline."""
    _add_missing_image(hdus, "PATCHES", np.isfinite(hdus["NOISE"].data)[None].view(np.uint8))
    _add_missing_image(hdus, "APERTURE", np.ones(hdus["MAPS"].shape, np.uint8))
    # Row 1 of AMBIGUITY is the fraction of each flux by which another solution differed.
    blends = hdus["AMBIGUITY"].data[1] if "AMBIGUITY" in hdus else np.zeros(hdus[0].header["RANK"])
    table = Table({"trade": blends})
    table.add_columns([0, 1, 0.0, 0.0], names=["patch", "label", "window", "claim"])
    hdus.append(fits.BinTableHDU(table, name="DOUBTS"))
    if "SIGNAL" in hdus:
        hdus["SIGNAL"].header.setdefault("BEYOND", 0.0)
        _add_missing_image(hdus, "WINDOW", hdus["SIGNAL"].data)
    if "BASESPEC" in hdus:
        # Version 2's baselines have the errors of an ordinary least-squares fit, with no prior.
        basis, line_free = to_native(hdus["BASESPEC"].data), hdus["BASEFREE"].data > 0
        eigenvalues, eigenvectors = np.linalg.eigh(basis[:, line_free] @ basis[:, line_free].T)
        is_nonzero = eigenvalues > 1e-12 * eigenvalues.max(initial=0)
        whitening = eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])
        _add_missing_image(hdus, "BASEERRS", whitening.T @ basis)
        _add_missing_image(hdus, "BASEPRIO", np.ones(len(basis)))


def _upgrade_doppler_arrays(hdus: fits.HDUList) -> None:
    """Complete the extensions that `read_doppler_model` needs."""
    knots, stiffness = hdus["KNOTS"], hdus["STIFFNESS"]
    rank, size = knots.shape
    if "CORES" not in hdus:
        # Version 1's profiles have any shape and one width, and are centred on the spectral axis.
        # Its STIFFNESS holds the velocity fields' weights, with their summed dof in FREEDOM.
        knots.header["CENTRE"] = (size - len(hdus["CHANNELS"].data)) // 2
        _add_missing_image(hdus, "BROADEN", np.zeros_like(hdus["SHIFTS"].data))
        _add_missing_image(hdus, "CORES", np.array([np.ones(rank), np.sum(knots.data != 0, 1)]))
        dof = np.repeat([float(stiffness.header["FREEDOM"]) / rank, 0], rank)
        weights = np.tile(stiffness.data, 2)
        stiffness.data = np.array([weights, dof, np.ones(2 * rank), np.zeros(2 * rank)])
    stiffness.data = stiffness.data.reshape(len(stiffness.data), -1, rank)
    knots.header.extend([("WIDTHS", False), ("ONELINE", False), ("HELD", False)], unique=True)
    transition_count = hdus["ENTRIES"].shape[1] if "ENTRIES" in hdus else 1
    _add_missing_image(hdus, "WIDENING", np.zeros((rank, transition_count)))
    if "ENTRIES" in hdus:  # append the coverage
        hdus["ENTRIES"].data = np.vstack([hdus["ENTRIES"].data[:3], np.ones(transition_count)])


@np.errstate(all="ignore")
def _rescale_estimates(hdus: fits.HDUList, fit: CubeFit, prefixes: list[str]) -> None:
    """Rescale version 1's errors and velocity ranges in ``hdus`` to the axis and beam of ``fit``.

    That version may hold tables and intensities from a wrong spectral axis or beam. Its profiles
    and maps are correct, so the values are measured again, and their errors scale with them.
    ``prefixes`` are those of the error extensions that are present.
    """
    stored_axis = to_native(hdus["CHANNELS"].data["axis"])
    maps = (to_native(hdus[key].data[:, fit.mask.footprint]) for key in ("INTENSITY", "UMAPS"))
    intensities, amplitudes = (np.abs(values).sum(1) for values in maps)
    axis_scale = _compute_scale(np.ptp(fit.grid.axis), np.ptp(stored_axis))
    flux_scale = _compute_scale(fit.flux, hdus["FACTORS"].data["flux"])
    area_scale = _compute_scale(fit.measures.area, intensities / amplitudes)
    for prefix in prefixes:
        # The data of the open file are read-only, so they are replaced by copies.
        table = hdus[f"{prefix}_FACTORS"].data = hdus[f"{prefix}_FACTORS"].data.copy()
        for column in ("velocity_error", "peak_velocity_error", "fwhm_error"):
            table[column] *= axis_scale
        table["flux_error"] *= flux_scale
        hdu = hdus[f"{prefix}_INTENSITY"]
        hdu.data = hdu.data * area_scale[:, None, None]
    if "RANGE_FACTORS" in hdus:
        table = hdus["RANGE_FACTORS"].data = hdus["RANGE_FACTORS"].data.copy()
        order = np.argsort(stored_axis)
        to_current_axis = make_interp_spline(stored_axis[order], fit.grid.axis[order], k=1)
        limits = to_current_axis([table["velocity_min"], table["velocity_max"]])
        table["velocity_min"], table["velocity_max"] = np.sort(limits, axis=0)


def _compute_scale(current: Array, stored: Array) -> Array:
    """Return ``abs(current / stored)``, or 1 where that is not finite."""
    return np.nan_to_num(np.abs(current / stored), nan=1, posinf=1)
