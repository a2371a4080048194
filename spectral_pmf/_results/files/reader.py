"""Construction of a fit and its estimates from an HDU list in the current file format."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
from astropy import units as u
from astropy.io import fits
from astropy.wcs import WCS

from ... import constraints
from ..._blocks.baseline import Baseline
from ..._blocks.chunk_reader import ChunkReader
from ..._io.beams import read_header_beam
from ..._io.grid import Grid
from ..._io.spectral_axis import with_step_in_cdelt
from ..._io.tabular_axis import TabularWCS
from ..._measure.fields import measure_fields
from ..._measure.replicate_scatter import ReplicateScatter
from ..._measure.rotation_range import RotationRanges
from ..._nmf.model import NMFModel
from ..._numerics.pixel_mask import PixelMask
from ..._prepare import make_calibration
from ..._preprocess.dataset import Dataset
from ..._preprocess.detection.binning import Binning
from ..._preprocess.detection.emission import Detection
from ..._preprocess.noise.correlation import Correlation
from ..._preprocess.noise.model import Noise
from ..._products.cube_fit import CubeFit
from ..._products.factors import get_factor_columns
from ..._solver.segment_fit import FluxErrorTerms, SegmentFit
from ..._solver.terms import Model
from ..._typing import Array
from ..uncertainty import FactorErrors, RotationRange
from .doppler_arrays import read_doppler_model
from .extensions import SegmentReader, to_native
from .schema import ERROR_PREFIXES, PHYSICAL_KEYWORDS


def read_fit(hdus: fits.HDUList) -> CubeFit:
    """Return the fit that ``hdus`` holds, with no cube attached."""
    header = hdus[0].header
    grid = _read_grid(hdus)
    noise = _read_noise(hdus)
    calibration = make_calibration(grid, header["ABSORB"])
    detection = _read_detection(hdus) if "SIGNAL" in hdus else Detection.create_empty(noise)
    dataset = Dataset(None, calibration, noise, _read_baseline(hdus, grid), detection)
    return CubeFit(
        dataset,
        tuple(_read_segment(reader, dataset) for reader in _make_segment_readers(hdus)),
        to_native(hdus["DOUBTS"].data["patch"]),
        to_native(hdus["CHI2"].data[noise.mask.footprint]),
        hdus["NVOXELS"].data[noise.mask.footprint].astype(np.int32),
        grid,
        constraints=tuple(_read_constraint(hdu) for hdu in hdus if hdu.name == "CONSTRAINT"),
        history=tuple(header["STEP*"].values()),
        chi2_cost=header["CHI2COST"],
        structure=header.get("STRUCTUR", np.nan),
        threshold=header["SHOWNSIG"],
        unlisted=tuple(header["UNLIST*"].values()),
        absorption=header["ABSORB"],
    )


def read_estimates(hdus: fits.HDUList, fit: CubeFit) -> dict[str, Any]:
    """Return the estimates of ``fit`` that ``hdus`` holds.

    They are a `FactorErrors` under the name of each method, and a `RotationRange` under "range".
    """
    methods = [method for method, prefix in ERROR_PREFIXES.items() if f"{prefix}_FACTORS" in hdus]
    estimates: dict[str, Any] = {method: _read_errors(hdus, fit, method) for method in methods}
    if "RANGE_FACTORS" in hdus:
        hdu = hdus["RANGE_FACTORS"]
        fractions = to_native([hdu.data["flux_fraction_min"], hdu.data["flux_fraction_max"]])
        velocities = to_native([hdu.data["velocity_min"], hdu.data["velocity_max"]])
        spectra = _read_image(hdus, "RANGE_SPECTRA")
        ranges = RotationRanges(fractions, velocities, spectra, hdu.header["ALLOWED"])
        estimates["range"] = RotationRange(fit, ranges)
    return estimates


def _read_image(hdus: fits.HDUList, name: str) -> Array:
    """Return a copy of the whole image extension ``name``, in native byte order."""
    return to_native(hdus[name].data)


def _make_segment_readers(hdus: fits.HDUList) -> list[SegmentReader]:
    """Return a reader for each segment in ``hdus``."""
    indices = hdus["DOUBTS"].data["patch"]
    footprints = hdus["PATCHES"].data > 0
    return [SegmentReader(hdus, indices == i, mask) for i, mask in enumerate(footprints)]


def _read_grid(hdus: fits.HDUList) -> Grid:
    """Return the shape, coordinates, units and beam of the fitted cube."""
    header = hdus[0].header
    channels = hdus["CHANNELS"].data
    wcs_header = hdus["CUBEWCS"].header
    wcs = (TabularWCS if wcs_header["CTYPE3"].endswith("-TAB") else WCS)(wcs_header, hdus)
    row_count, column_count = hdus["NOISE"].shape
    return Grid(
        (len(channels), row_count, column_count),
        with_step_in_cdelt(wcs),
        u.Unit(header["CUBEUNIT"]),
        u.Unit(header["AXISUNIT"]),
        beam=read_header_beam(hdus["MAPS"].header),
        beam_ratios=to_native(channels["beam_area"]) if "beam_area" in channels.names else None,
        lsf=to_native(channels["lsf"]) if "lsf" in channels.names else None,
        rest_value=header["RESTVAL"] * u.Unit(header["RESTUNIT"]) if "RESTVAL" in header else None,
        name=header["OBJECT"],
        physical_transform=tuple(wcs_header[key] for key in PHYSICAL_KEYWORDS),
        redshift=header.get("REDSHIFT"),
    )


def _read_noise(hdus: fits.HDUList) -> Noise:
    """Return the noise model, whose mask holds the pixels in which NOISE is finite."""
    header = hdus[0].header
    footprint = np.isfinite(hdus["NOISE"].data)
    return Noise(
        PixelMask(footprint),
        to_native(hdus["NOISE"].data[footprint]),
        to_native(hdus["CHANNELS"].data["noise"]),
        to_native(hdus["CHANNELS"].data["line_free"]),
        method=header["NOISEHOW"],
        correlation=Correlation(_read_image(hdus, "CHANCORR"), _read_image(hdus, "PIXCORR")),
        voxels=ChunkReader(hdus["NOISECUBE"].data) if "NOISECUBE" in hdus else None,
        fill_value=header.get("PADDING"),
        blank_weight=header["BLANKWT"],
        masked_to_signal=header["FAINTMSK"],
        marks_blanks=header["NOISEBLK"],
    )


def _read_baseline(hdus: fits.HDUList, grid: Grid) -> Baseline:
    """Return the baseline of a cube on ``grid``. An empty one may still have error spectra."""
    baseline = Baseline.create_empty(grid.shape[0], grid.shape[1:])
    if "BASEERRS" in hdus:
        baseline = replace(baseline, error_spectra=_read_image(hdus, "BASEERRS"))
    if "BASESPEC" not in hdus:
        return baseline
    spectra, maps, dof = (_read_image(hdus, name) for name in ("BASESPEC", "BASEMAPS", "BASEPRIO"))
    header, line_free = hdus["BASESPEC"].header, hdus["BASEFREE"].data > 0
    baseline = Baseline(spectra, header["ORDER"], line_free, maps, baseline.error_spectra, dof)
    return replace(baseline, empirical_rank=header.get("NEMPIRIC", 0))


def _read_detection(hdus: fits.HDUList) -> Detection:
    """Return the detection from SIGNAL and the extensions that accompany it."""
    header = hdus["SIGNAL"].header
    binning = Binning(header["CELLCHAN"], header["CELLPIX"])
    labels, spectrum, image = (_read_image(hdus, key) for key in ("WINDOW", "SIGNALSP", "SIGNALIM"))
    errors = header["SUMERROR"], header["BEYOND"]
    return Detection(binning, hdus["SIGNAL"].data > 0, labels, spectrum, image, *errors)


def _read_segment(reader: SegmentReader, dataset: Dataset) -> SegmentFit:
    """Return the fit of the segment of ``reader``; ``dataset`` is that of the whole cube."""
    hdus = reader.hdus
    header = hdus[0].header
    spectra = reader.read_rows("SPECTRA")
    model = read_doppler_model(reader, spectra.shape[1]) if "KNOTS" in hdus else NMFModel(spectra)
    pixel_weights = reader.read_pixels("FOCUS").astype(np.float32) if "FOCUS" in hdus else None
    rows = hdus["DOUBTS"].data[reader.factor_mask]
    fractions = to_native(rows["claim"]), to_native(rows["trade"])
    return SegmentFit(
        dataset=dataset.select_pixels(reader.footprint[dataset.mask.footprint]),
        model=Model((model,), header["ROBUST"], pixel_weights),
        all_amplitudes=reader.read_pixels("LMAPS", fallback="MAPS"),
        unbiased_rows=reader.read_pixels("ULMAPS", fallback="UMAPS"),
        spectra=spectra,
        profiles=reader.read_rows("USPECTRA"),
        apertures=reader.read_pixels("APERTURE") > 0,
        error_terms=FluxErrorTerms(float(rows["window"][0]), *fractions),
        chi2=reader.read_pixels("CHI2"),
        voxel_counts=reader.read_pixels("NVOXELS").astype(np.int32),
        converged=header["CONVERGE"],
        iterations=header["NITER"],
        label=int(rows["label"][0]),
        has_fixed_spectra=header["HELDSPEC"],
        uses_full_centroids=header["CENTROID"],
    )


def _read_constraint(hdu: fits.ImageHDU) -> constraints.Constraint:
    """Return the constraint in ``hdu``. A field that has no card takes the HDU's data, or None."""
    cls = {name: getattr(constraints, name) for name in constraints.__all__}[hdu.header["KIND"]]
    factors = list(hdu.header["MEMBR*"].values())
    data = None if hdu.data is None else to_native(hdu.data)
    if data is not None and data.dtype == np.uint8:
        data = data.astype(bool)
    arguments = [hdu.header.get(field.name, data) for field in fields(cls)[1:]]
    return cls(factors[0] if len(factors) == 1 else factors or None, *arguments)


def _read_errors(hdus: fits.HDUList, fit: CubeFit, method: str) -> FactorErrors:
    """Return the errors of ``fit`` that ``method``, "noise" or "bootstrap", has estimated."""
    prefix = ERROR_PREFIXES[method]
    table, header = hdus[f"{prefix}_FACTORS"].data, hdus[f"{prefix}_FACTORS"].header
    errors = to_native([table[f"{name}_error"] for name in get_factor_columns(fit)])
    keys = {name: f"{prefix}_{name.upper()}" for name in measure_fields(fit.segments[0])}
    scatters = tuple(
        ReplicateScatter(
            errors[:, reader.factor_mask],
            reader.read_rows(f"{prefix}_SPECTRA"),
            reader.read_pixels(f"{prefix}_MAPS"),
            reader.read_pixels(f"{prefix}_INTENSITY"),
            to_native(table["recovered"][reader.factor_mask]),
            fields={name: reader.read_pixels(key) for name, key in keys.items() if key in hdus},
            line_fluxes=reader.read_rows(f"{prefix}_LINES") if fit.term.line_names else np.zeros(0),
            line_intensities=reader.read_pixels(f"{prefix}_LINEMAPS", f"{prefix}_INTENSITY"),
            # The segments' totals add in quadrature, so the first can hold the stored sum.
            total=header.get("TOTALERR", np.nan) if index == 0 else 0.0,
        )
        for index, reader in enumerate(_make_segment_readers(hdus))
    )
    block_size = header.get("BLOCKPIX")
    return FactorErrors(fit, scatters, method, header["NREPLICA"], block_size, header["SEED"])
