"""The extensions that hold the parameters of a `DopplerModel`."""

import json
from typing import cast

import numpy as np
from astropy.io import fits

from ..._doppler.line_list import LineList
from ..._doppler.model import DopplerModel
from ..._doppler.optimizer import DopplerOptions, OptimizerState
from ..._doppler.profiles import ProfileParameters
from ..._doppler.regularization import Regularization
from ..._typing import Array
from .extensions import SegmentReader, Writer, to_native


def write_doppler_models(writer: Writer) -> None:
    """Add the line list, profiles, fields and regularization of the segments of a Doppler fit."""
    fit = writer.fit
    models = [cast(DopplerModel, segment.line_model) for segment in fit.segments]
    profiles = [model.profiles for model in models]
    options = models[0].options
    if options.line_list.names:
        writer.add_rows("RATIOS", (p.ratios for p in profiles), "Flux fraction of each line group")
        _write_line_list(writer, options.line_list)
    writer.add_stack("SHIFTS", (p.shifts for p in profiles), "Shift of KNOTS, in channels")
    writer.add_stack("BROADEN", (p.log_widths for p in profiles), "ln(sigma / sigma in CORES)")
    if options.opacity:
        comment = "ln(1 + summed optical depth / 10)"
        writer.add_stack("THICK", (p.log_depths for p in profiles), comment)
    comment = "ln(width of each transition / width of its component)"
    writer.add_rows("WIDENING", (p.log_width_offsets for p in profiles), comment)
    writer.add_rows("KNOTS", (p.coefficients for p in profiles), "Cubic B-splines", fit.grid.unit)
    header = writer.last_header
    header["CENTRE"] = profiles[0].centre, "the coefficient on channel 0, at no shift"
    header["WIDTHS"] = options.widths, "the widths vary over the sky"
    header["ONELINE"] = options.is_single_line, "each profile is one line"
    header["HELD"] = options.has_fixed_fields, "profiles and fields are another cube's"
    cores = fit.concatenate(np.transpose([p.base_sigmas, p.effective_dof]) for p in profiles)
    writer.add_image("CORES", cores.T, "Sigma and effective degrees of freedom of KNOTS")
    writer.label_axis(1, "FACTOR")
    comment = "Weight, effective dof, variance inflation and length of each field"
    writer.add_image("STIFFNESS", fit.concatenate(map(_pack_regularization, models)).T, comment)
    writer.label_axis(1, "FACTOR")


def read_doppler_model(reader: SegmentReader, n_channels: int) -> DopplerModel:
    """Return the model of the segment of ``reader``, for a cube of ``n_channels`` channels."""
    hdus = reader.hdus
    header = hdus["KNOTS"].header
    shifts = reader.read_pixels("SHIFTS")
    base_sigmas, effective_dof = reader.read_rows("CORES", axis=1)
    profiles = ProfileParameters(
        coefficients=reader.read_rows("KNOTS"),
        centre=header["CENTRE"],
        base_sigmas=base_sigmas,
        shifts=shifts,
        log_widths=reader.read_pixels("BROADEN"),
        effective_dof=effective_dof,
        ratios=reader.read_rows("RATIOS") if "RATIOS" in hdus else np.ones((len(shifts), 1)),
        log_width_offsets=reader.read_rows("WIDENING"),
        log_depths=reader.read_pixels("THICK") if "THICK" in hdus else shifts[:, :0],
    )
    stiffness = reader.read_rows("STIFFNESS", axis=2)
    regularization = Regularization(*stiffness.reshape(len(stiffness), -1))
    options = DopplerOptions(
        _read_line_list(hdus, n_channels),
        widths=header["WIDTHS"],
        is_single_line=header["ONELINE"],
        has_fixed_fields=header["HELD"],
        opacity=profiles.has_optical_depth,
    )
    return DopplerModel(OptimizerState(profiles, regularization.as_fixed()), n_channels, options)


def _pack_regularization(model: DopplerModel) -> Array:
    """Return the (components, fields, 4) regularization of ``model``: STIFFNESS, transposed."""
    state = model.state.regularization
    values = np.array([state.weights, state.effective_dof, state.noise_areas, state.lengths])
    return values.reshape(len(values), len(model.options.fields), -1).T


def _write_line_list(writer: Writer, lines: LineList) -> None:
    """Add the names and channels of the transitions in ``lines``, and their hyperfine lines."""
    names = np.frombuffer(json.dumps(lines.names).encode(), np.uint8)
    writer.add_image("LINENAME", names, "Names of the transitions, as JSON")
    rows = [lines.channel_offsets, lines.doppler_scales, lines.flux_scales, lines.coverage]
    writer.add_image("ENTRIES", np.array(rows), "Offset, Doppler scale, flux scale and coverage")
    writer.last_header["HOME"] = lines.reference_channel, "expected channel of a component"
    rows = [lines.offsets, lines.strengths, lines.groups, lines.group_transitions[lines.groups]]
    writer.add_image("PATTERN", np.array(rows), "Offset, strength, group and transition of lines")


def _read_line_list(hdus: fits.HDUList, n_channels: int) -> LineList:
    """Return the line list in ``hdus``, or that of one unnamed line if there is none."""
    if "LINENAME" not in hdus:
        return LineList.from_single_line(n_channels)
    channel_offsets, doppler_scales, flux_scales, coverage = to_native(hdus["ENTRIES"].data)
    offsets, strengths, groups, transitions = to_native(hdus["PATTERN"].data)
    return LineList(
        tuple(json.loads(hdus["LINENAME"].data.tobytes())),
        channel_offsets=channel_offsets,
        doppler_scales=doppler_scales,
        flux_scales=flux_scales,
        coverage=coverage,
        offsets=offsets,
        strengths=strengths,
        groups=groups.astype(int),
        group_transitions=transitions[np.unique(groups, return_index=True)[1]].astype(int),
        reference_channel=hdus["ENTRIES"].header["HOME"],
        n_channels=n_channels,
    )
