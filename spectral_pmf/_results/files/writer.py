"""Construction of the HDU list of a result file from a fit and its estimates."""

from collections.abc import Iterable
from dataclasses import fields
from importlib.metadata import version
from typing import Any

import numpy as np
from astropy import units as u
from astropy.io import fits
from astropy.table import QTable

from ..._io import output_objects
from ..._io.tabular_axis import make_wcs_header, make_wcs_table_hdus
from ..._measure.flux import compute_intensities, compute_line_intensities
from ..._products import lines, sources
from ..._products.cube_fit import CubeFit
from ..._products.factors import build_factor_table
from ..._products.field_maps import make_field_maps
from ..._products.tables import escape_non_ascii
from ..._typing import Array
from ...constraints import Constraint
from ..uncertainty import FactorErrors, RotationRange
from .doppler_arrays import write_doppler_models
from .extensions import Writer
from .schema import ERROR_PREFIXES, FORMAT_VERSION, PHYSICAL_KEYWORDS

_FIELD_DESCRIPTIONS = {
    "velocity": "centroid velocity",
    "width": "FWHM",
    "opacity": "optical depth",
    "excitation": "excitation temperature",
}


def build_hdus(fit: CubeFit, estimates: dict[str, Any]) -> fits.HDUList:
    """Return the HDU list of ``fit`` and its ``estimates``.

    Those are a `FactorErrors` under the name of each method, and a `RotationRange` under "range".
    """
    writer = Writer(fit, _build_primary_header(fit))
    _write_factors(writer)
    _write_segments(writer)
    if fit.dataset.detection.was_searched:
        _write_detection(writer)
    _write_baseline(writer)
    _write_noise_and_wcs(writer)
    if fit.is_doppler:
        _write_fields(writer)
        write_doppler_models(writer)
    for extver, constraint in enumerate(fit.constraints, 1):
        _write_constraint(writer, constraint, extver)
    for name, estimate in estimates.items():
        (_write_rotation_range if name == "range" else _write_errors)(writer, estimate)
    writer.hdus[0].header["NEXTEND"] = len(writer.hdus) - 1
    return writer.hdus


def _build_primary_header(fit: CubeFit) -> fits.Header:
    """Return the primary header of ``fit``, with a placeholder for NEXTEND."""
    grid, noise = fit.grid, fit.noise
    header = fits.Header()
    header["PMFVERS"] = FORMAT_VERSION, "version of the spectral_pmf result format"
    header["CREATOR"] = f"spectral_pmf {version('spectral-pmf')}"
    header["NEXTEND"] = 0, "number of extensions"
    header["OBJECT"] = grid.name
    header["RANK"] = fit.rank, "number of factors"
    header["CHI2"] = fit.chi2
    header["CHI2COST"] = fit.chi2_cost, "increase from rotations and constraints"
    header["CONVERGE"] = fit.converged
    header["NITER"] = max(segment.iterations for segment in fit.segments)
    header["ROBUST"] = bool(fit.is_robust), "residuals beyond 4 sigma were down-weighted"
    header["ABSORB"] = fit.absorption, "all values are of the cube's negative"
    header["HELDSPEC"] = fit.has_fixed_spectra, "the spectra came from another cube"
    header["SHOWNSIG"] = fit.threshold, "minimum S/N at which velocities are shown"
    header["CENTROID"] = fit.segments[0].uses_full_centroids, "velocities are of whole profiles"
    if np.isfinite(fit.structure):
        header["STRUCTUR"] = fit.structure, "residual structure, relative to the noise"
    if noise.fill_value is not None:
        header.append(_make_exact_card("PADDING", noise.fill_value, "fill value of missing data"))
    header["BLANKWT"] = noise.blank_weight, "weight of the prior that blanks are zero"
    header["FAINTMSK"] = noise.masked_to_signal, "masked voxels were assumed to be faint"
    header["NOISEHOW"] = noise.method
    header["NOISEBLK"] = noise.marks_blanks, "the supplied errors mark the blanks"
    header["CUBEUNIT"] = grid.unit.to_string()
    header["AXISUNIT"] = grid.native_unit.to_string()
    if grid.rest_value is not None:
        header.append(_make_exact_card("RESTVAL", grid.rest_value.value, "at zero velocity"))
        header["RESTUNIT"] = grid.rest_value.unit.to_string(), "unit of RESTVAL"
    if grid.redshift is not None:
        header["REDSHIFT"] = grid.redshift, "redshift of the frame of the velocities"
    for index, channel in enumerate(fit.unlisted, 1):
        header[f"UNLIST{index}"] = channel, "channel of a line that was excluded"
    header.update({f"STEP{index}": step for index, step in enumerate(fit.history, 1)})
    header.add_comment("Positive Matrix Factorization of a spectral cube")
    header.add_comment("(Juvela, Lehtinen & Paatero 1996, MNRAS 280, 616).")
    return header


def _make_exact_card(key: str, value: float, comment: str) -> fits.Card:
    """Return a card with all the digits of ``value``; astropy would keep only 20 characters."""
    return fits.Card.fromstring(f"{key:8}= {float(value):.16E} / {comment}")


def _write_factors(writer: Writer) -> None:
    """Add the maps, spectra and tables of the factors, and the chi2 of each pixel."""
    fit = writer.fit
    segments, unit = fit.segments, fit.grid.intensity_unit
    writer.add_stack("MAPS", (s.amplitudes for s in segments), "Amplitude of each factor, up to 1")
    writer.add_spectra("SPECTRA", fit.spectra, "Profile of each factor, where MAPS is 1")
    writer.add_table("FACTORS", build_factor_table(fit), "A row for each factor")
    if fit.is_doppler:
        writer.add_table("SOURCES", sources.build_source_table(fit), "A row for each source")
    maps: Iterable[Array] = (compute_intensities(s).astype(fit.noise.dtype) for s in segments)
    writer.add_stack("INTENSITY", maps, "Unbiased integrated intensity", unit)
    if fit.term.line_names:
        writer.add_table("LINES", lines.build_line_table(fit), "A row for each factor and line")
    if fit.term.transition_names:
        maps = (compute_line_intensities(segment).astype(fit.noise.dtype) for segment in segments)
        _write_line_maps(writer, "LINEMAPS", maps, "Intensity of each line", unit)
        _write_line_maps(writer, "LMAPS", (s.all_amplitudes for s in segments), "MAPS by line")
        _write_line_maps(writer, "ULMAPS", (s.unbiased_rows for s in segments), "UMAPS by line")
    writer.add_map("CHI2", fit.pixel_chi2, "Contribution of each pixel to chi2")
    writer.add_map("NVOXELS", fit.voxel_counts, "Voxels fitted in each pixel")
    writer.add_stack("UMAPS", (s.unbiased_amplitudes for s in segments), "Amplitudes of USPECTRA")
    comment = "Unbiased profiles, centred on the spectral axis"
    writer.add_rows("USPECTRA", (s.profiles for s in segments), comment, fit.grid.unit)


def _write_line_maps(
    writer: Writer, name: str, maps: Iterable[Array], comment: str, unit: u.UnitBase = u.one
) -> None:
    """Add the segments' ``maps`` as `Writer.add_stack` does, with a row per factor and line."""
    writer.add_stack(name, maps, comment, unit)
    writer.label_axis(3, "LINE")
    writer.last_header.add_comment("A plane for each row of LINES: each LINEn of factor 0, etc.")
    for index, line_name in enumerate(lines.require_line_names(writer.fit), 1):
        writer.last_header[f"LINE{index}"] = escape_non_ascii(line_name)


def _write_segments(writer: Writer) -> None:
    """Add the apertures, the segments' footprints, the flux error terms and any training pixels."""
    fit = writer.fit
    apertures = writer.stack_maps(segment.apertures for segment in fit.segments)
    writer.add_mask("APERTURE", apertures, "1 in each aperture; outside it, UMAPS sums to zero")
    writer.label_axis(3, "FACTOR")
    masks = np.array([segment.noise.mask.footprint for segment in fit.segments], np.uint8)
    writer.add_image("PATCHES", masks, "1 in the pixels of each segment", writer.sky_header)
    writer.label_axis(3, "PATCH")
    table = QTable({"patch": fit.segment_indices})
    table["label"] = [fit.segments[index].label for index in fit.segment_indices]
    table["window"] = [fit.segments[index].error_terms.sum_error for index in fit.segment_indices]
    table["claim"] = fit.collect(lambda segment: segment.error_terms.residual_fractions)
    table["trade"] = fit.collect(lambda segment: segment.error_terms.blend_fractions)
    writer.add_table("DOUBTS", table, "Segment of each factor, and the terms of its flux error")
    if (weights := fit.segments[0].model.pixel_weights) is not None:
        writer.add_mask("FOCUS", fit.embed_segment(0, weights), "Training pixels of SPECTRA")


def _write_detection(writer: Writer) -> None:
    """Add the detection mask, the segment labels and the sums of the labelled data."""
    detection, unit = writer.fit.dataset.detection, writer.fit.grid.unit
    writer.add_image("SIGNAL", detection.mask.view(np.uint8), "Detected emission, in bins")
    header = writer.last_header
    header["CELLCHAN"], header["CELLPIX"] = detection.binning
    header["SUMERROR"] = detection.error
    header["BEYOND"] = detection.aperture_correction_error, "flux fraction that may lie outside"
    writer.add_image("WINDOW", detection.labels, "Label of the segment that each bin is summed in")
    writer.add_image("SIGNALSP", detection.spectrum, "Data in WINDOW, summed spatially", unit=unit)
    writer.add_image("SIGNALIM", detection.image, "Data in WINDOW, summed spectrally", unit=unit)


def _write_baseline(writer: Writer) -> None:
    """Add the baseline's error spectra, and its basis and coefficients if it has any."""
    baseline, unit = writer.fit.dataset.baseline, writer.fit.grid.unit
    if len(baseline.error_spectra):
        writer.add_image("BASEERRS", baseline.error_spectra, "Baseline errors, for unit noise")
        writer.label_axis(2, "BASEERRS")
    if not baseline.size:
        return
    writer.add_image("BASESPEC", baseline.spectra, "Baseline basis: smooth, empirical, then fixed")
    writer.label_axis(2, "BASESPEC")
    writer.last_header["ORDER"] = baseline.order
    writer.last_header["NEMPIRIC"] = baseline.empirical_rank
    comment = "Coefficients of BASESPEC"
    writer.add_image("BASEMAPS", baseline.coefficients, comment, writer.sky_header, unit)
    writer.label_axis(3, "BASESPEC")
    writer.add_image("BASEFREE", baseline.line_free.view(np.uint8), "1 in line-free channels")
    writer.add_image("BASEPRIO", baseline.effective_dof, "Effective dof of each row of BASESPEC")


def _write_noise_and_wcs(writer: Writer) -> None:
    """Add the noise model, the table of the channels and the cube's WCS."""
    noise, grid = writer.fit.noise, writer.fit.grid
    writer.add_map("NOISE", noise.sigma, "Sigma in a typical channel", grid.unit)
    columns = {"axis": grid.axis * grid.axis_unit, "noise": noise.channel_sigma}
    columns |= {"line_free": noise.line_free, "beam_area": grid.beam_ratios, "lsf": grid.lsf}
    table = QTable({name: values for name, values in columns.items() if values is not None})
    writer.add_table("CHANNELS", table, "Noise of each channel relative to NOISE")
    writer.add_image("CHANCORR", noise.correlation.spectral, "Noise correlation by channel lag")
    writer.add_image("PIXCORR", noise.correlation.spatial, "Noise correlation by pixel lag")
    writer.add_image("CUBEWCS", None, "Coordinates of the fitted cube", make_wcs_header(grid.wcs))
    writer.last_header.update(zip(PHYSICAL_KEYWORDS, grid.physical_transform))
    wcs_tables = make_wcs_table_hdus(grid.wcs) + make_wcs_table_hdus(grid.spectral.wcs)
    writer.hdus.extend({hdu.name: hdu for hdu in wcs_tables}.values())
    if noise.voxels is not None:
        sigma = output_objects.make_lazy_array(grid, noise.read_sigma, noise.voxels.dtype)
        writer.add_image("NOISECUBE", sigma, "Sigma by voxel", make_wcs_header(grid.wcs), grid.unit)


def _write_fields(writer: Writer) -> None:
    """Add the maps of the fields of a Doppler fit, masked as the result shows them."""
    fit = writer.fit
    for name, maps in make_field_maps(fit).items():
        values = np.array([field_map.value[fit.mask.footprint] for field_map in maps], np.float32)
        comment = f"The {_FIELD_DESCRIPTIONS[name]} of each component"
        writer.add_map(name.upper(), values, comment, fit.grid.get_field_unit(name))


def _write_constraint(writer: Writer, constraint: Constraint, extver: int) -> None:
    """Add ``constraint`` as version ``extver`` of CONSTRAINT; an array field becomes the data."""
    header = fits.Header({"KIND": type(constraint).__name__})
    data = None
    if constraint.factor is not None:
        for index, factor in enumerate(np.atleast_1d(constraint.factor).tolist(), 1):
            header[f"MEMBR{index}"] = factor, "index of a constrained factor"
    for field in fields(constraint)[1:]:
        value = getattr(constraint, field.name)
        if isinstance(value, np.ndarray):
            data = value.astype(np.uint8) if value.dtype == bool else value
        elif value is not None:
            header[field.name] = value
    writer.add_image("CONSTRAINT", data, "A constraint of the fit", header)
    writer.hdus[-1].ver = extver


def _write_errors(writer: Writer, errors: FactorErrors) -> None:
    """Add the table, spectra and maps of ``errors``, under the name prefix of their method."""
    fit, grid = writer.fit, writer.fit.grid
    scatters, prefix = errors._scatters, ERROR_PREFIXES[errors.method]
    writer.add_table(f"{prefix}_FACTORS", errors.table, f"One-sigma errors ({errors.method})")
    writer.last_header.update(NREPLICA=errors.replicates, SEED=errors.seed)
    if errors.block_size is not None:
        writer.last_header["BLOCKPIX"] = errors.block_size, "side of the blocks, in pixels"
    if np.isfinite(errors._total_flux_error):
        writer.last_header["TOTALERR"] = errors._total_flux_error, "error of the sum of the fluxes"
    spectra = fit.concatenate(scatter.spectra for scatter in scatters)
    writer.add_spectra(f"{prefix}_SPECTRA", spectra, "Errors of SPECTRA")
    writer.add_stack(f"{prefix}_MAPS", (s.amplitudes for s in scatters), "Errors of MAPS")
    maps = (scatter.intensities for scatter in scatters)
    writer.add_stack(f"{prefix}_INTENSITY", maps, "Errors of INTENSITY", grid.intensity_unit)
    if fit.term.line_names:
        fluxes = fit.concatenate(scatter.line_fluxes for scatter in scatters)
        writer.add_image(f"{prefix}_LINES", fluxes, "Noise of line fluxes", unit=grid.flux_unit)
    if fit.term.transition_names:
        maps = (scatter.line_intensities for scatter in scatters)
        _write_line_maps(writer, f"{prefix}_LINEMAPS", maps, "LINEMAPS errors", grid.intensity_unit)
    for name in scatters[0].fields:
        values = writer.stack_maps((scatter.fields[name] for scatter in scatters), np.nan)
        key = name.upper()
        writer.add_map(f"{prefix}_{key}", values, f"Errors of {key}", grid.get_field_unit(name))


def _write_rotation_range(writer: Writer, estimate: RotationRange) -> None:
    """Add the table and the spectral envelopes of the rotation range ``estimate``."""
    writer.add_table("RANGE_FACTORS", estimate.table, "Extremes over the allowed rotations")
    writer.last_header["ALLOWED"] = estimate.chi2_allowance, "maximum increase in chi2"
    writer.add_spectra("RANGE_SPECTRA", estimate._ranges.spectra, "Lower and upper envelopes")
    writer.label_axis(3, "ENVELOPE")
