"""Resampling of a Doppler model onto the spectral axis of another cube."""

import numpy as np
from scipy.interpolate import make_interp_spline

from .._numerics.resample import rebin_spectrum
from .._typing import Array
from .fields import get_stack_rows
from .line_list import LineList
from .model import DopplerModel
from .optimizer import DopplerOptions, OptimizerState
from .profiles import MIN_SIGMA_CHANNELS, SPLINE_VARIANCE, ProfileParameters

# Variance that a channel, a boxcar of unit width, adds to a line; in channels squared.
BIN_VARIANCE = 1 / 12
# Below this ratio of old to new channel width the new axis is coarser. It allows for rounding.
COARSER_WIDTH_RATIO = 0.99


def resample_profiles(
    old: ProfileParameters, old_axis: Array, new_axis: Array
) -> ProfileParameters:
    """Return the profiles ``old`` on ``new_axis``, with their velocities and intrinsic widths kept.

    ``old_axis`` and ``new_axis`` hold the channel centres, in the same unit.

    Raises
    ------
    ValueError
        If ``new_axis`` is coarser, and a line on it would be narrower than one spline.
    """
    order = np.argsort(new_axis)
    size = len(new_axis)
    to_coordinate = make_interp_spline(np.arange(len(old_axis)), old_axis, 1)
    to_new_channel = make_interp_spline(new_axis[order], order, 1)
    centroids, variances = old.compute_moments()
    positions = old.shifts + centroids[:, None]
    edges = np.median(positions, axis=1)[:, None] + [-0.5, 0.5]
    scales = np.diff(to_new_channel(to_coordinate(edges)))[:, 0]  # New channels per old channel.

    def convert_variance(variance: Array) -> Array:
        """Return the variance on the new channels of lines with ``variance`` on the old ones."""
        return scales**2 * (variance - BIN_VARIANCE) + BIN_VARIANCE

    is_narrow = convert_variance(np.median(old.sigmas, axis=1) ** 2) < MIN_SIGMA_CHANNELS**2
    if (is_narrow := is_narrow & (np.abs(scales) < COARSER_WIDTH_RATIO)).any():
        raise ValueError(
            f"The FWHM of factor {is_narrow.argmax()} is under 1.4 channels of the target cube, "
            "too narrow for a Doppler profile. Project a plain fit, or use finer channels."
        )
    # The splines and the rebinning broaden a profile, so it is scaled by a little less.
    target_variances = (convert_variance(variances) - (SPLINE_VARIANCE + BIN_VARIANCE)).clip(1e-4)
    profile_scales = np.sqrt(target_variances / (variances - SPLINE_VARIANCE).clip(0.1))
    offsets = np.arange(old.coefficients.shape[1]) - old.centre - centroids[:, None]
    offsets *= (np.sign(scales) * profile_scales)[:, None]
    channels = np.arange(-size, size + 1.0)
    rows = np.array([rebin_spectrum(*pair, channels) for pair in zip(old.coefficients, offsets)])
    rows *= (rows > 1e-7 * rows.max(1, keepdims=True)) / rows.sum(1, keepdims=True)
    sigmas = (np.abs(scales) * old.base_sigmas).clip(MIN_SIGMA_CHANNELS)
    dof = np.zeros_like(sigmas)
    new = old.with_changes(coefficients=rows, centre=size, base_sigmas=sigmas, effective_dof=dof)

    # The broadening supplies the variance that each pixel's line still lacks.
    new_centroids, new_variances = new.compute_moments()
    added = (scales * old.base_sigmas)[:, None] ** 2 * np.expm1(2 * old.log_widths)
    added += (convert_variance(variances) - new_variances)[:, None]
    shifts = to_new_channel(to_coordinate(positions)) - new_centroids[:, None]
    log_widths = np.log1p(added.clip(0) / sigmas[:, None] ** 2) / 2
    return new.with_changes(shifts=shifts.astype("f4"), log_widths=log_widths.astype("f4"))


def project_doppler_model(
    model: DopplerModel, axes: tuple[Array, Array], pixels: Array, line_list: LineList | None
) -> DopplerModel:
    """Return an optically thin model for another cube, with the profiles and fields of ``model``.

    Only its amplitudes and hyperfine ratios remain to be fitted.

    Parameters
    ----------
    model : DopplerModel
        The fitted model.
    axes : tuple of arrays
        The channel centres of the fitted cube and of the other cube, in the same unit.
    pixels : array
        Selects the pixel of ``model`` for each fitted pixel of the other cube.
    line_list : LineList or None
        The lines in the other cube; None for a single line.
    """
    n_channels = len(axes[1])
    line_list = line_list or LineList.from_single_line(n_channels)
    profiles = resample_profiles(model.profiles.select_pixels(pixels).as_thin(), *axes)
    ratios = np.tile(line_list.thin_fractions, (model.rank, 1))
    offsets = np.zeros((model.rank, line_list.size))
    profiles = profiles.with_changes(ratios=ratios, log_width_offsets=offsets)
    options = DopplerOptions(line_list, model.options.widths, model.options.is_single_line)
    rows = get_stack_rows(options.fields, np.arange(model.rank), model.rank)
    regularization = model.state.regularization.select_fields(rows)
    state = OptimizerState(profiles, regularization, fits_shapes=line_list.has_free_ratios)
    return DopplerModel(state, n_channels, options._replace(has_fixed_fields=True))
