"""Selection of the spectral range and the map region that a figure shows."""

from typing import Any

import numpy as np

from .._io.grid import Grid
from .._io.sky_regions import compute_region_masks
from .._measure.profiles import compute_row_profiles
from .._numerics.footprint import find_bounding_box
from .._products.cube_fit import CubeFit
from .._typing import Array

# The spectral range includes each profile down to this fraction of its peak.
MIN_PROFILE_FRACTION = 0.03
# The margin on each side of the lines, as a fraction of their extent.
SPECTRAL_MARGIN_FRACTION = 0.2
# The margin on each side of the emission on a map, as a fraction of its extent.
MAP_MARGIN_FRACTION = 0.15
# The smallest margin, in channels or pixels.
MIN_MARGIN_SAMPLES = 4

Box = tuple[slice, slice]  #: the rows and the columns of a map
Limits = tuple[float, float]  #: a lower and an upper limit


def find_factor_limits(fit: CubeFit, factors: list[int], velocity_range: Any = None) -> Limits:
    """Return `find_spectral_limits` for the profiles of ``factors``."""
    profiles = fit.collect(
        lambda segment: segment.line_model.sum_rows(compute_row_profiles(segment))
    )
    return find_spectral_limits(fit.grid, profiles[factors], velocity_range)


def find_spectral_limits(grid: Grid, profiles: Array, velocity_range: Any = None) -> Limits:
    """Return the outer edges of the channels to show, in the unit of ``grid.axis``.

    These are the channels in the user's ``velocity_range`` or, if that is None, the channels of
    the lines in the (profiles, channels) array ``profiles``, with a margin.
    """
    if velocity_range is not None:
        axis = grid.axis[grid.spectral.select_channels(velocity_range, "velocity_range")]
    else:
        profiles = np.nan_to_num(profiles)
        is_line = np.any(profiles > MIN_PROFILE_FRACTION * profiles.max(1, keepdims=True), axis=0)
        axis = grid.axis[_find_extent(is_line, SPECTRAL_MARGIN_FRACTION)]
    half_channel = np.abs(np.diff(grid.axis)).mean() / 2 if len(grid.axis) > 1 else 0.5
    return axis.min() - half_channel, axis.max() + half_channel


def find_map_box(fit: CubeFit, crop: Any = True, factors: list[int] | None = None) -> Box:
    """Return the rows and columns of the map to show, given ``crop`` as in `PMFResult.plot`.

    If ``crop`` is True, the box encloses the detected emission, in the segments of ``factors`` if
    they are given.
    """
    footprint, detection = fit.mask.footprint, fit.dataset.detection
    is_shown = np.zeros_like(footprint)
    if isinstance(crop, tuple) and all(isinstance(item, slice) for item in crop):
        is_shown[crop] = True
    elif not isinstance(crop, bool | None):
        is_shown = compute_region_masks(crop, fit.grid)[0]
    elif crop and detection.has_emission:
        bins = detection.mask
        if factors is not None:
            labels = [segment.label for segment, *_ in fit.iterate_segments(factors)]
            bins = bins & np.isin(detection.labels, labels)
        emission = fit.mask.embed(detection.binning.expand_to_pixels(bins.max(0), footprint)) > 0
        box = tuple(_find_extent(emission.any(axis), MAP_MARGIN_FRACTION) for axis in (1, 0))
        is_shown[box] = footprint[box]
    else:
        is_shown = footprint
    if not (is_shown & footprint).any():
        raise ValueError("crop contains no pixel that was fitted.")
    return find_bounding_box(is_shown)


def _find_extent(mask: Array, margin_fraction: float) -> slice:
    """Return the slice that spans the True elements of the 1-D ``mask``, or all if it has none.

    The slice has a margin of ``margin_fraction`` of that span on each side.
    """
    if not mask.any():
        return slice(None)
    first, last = np.flatnonzero(mask)[[0, -1]]
    margin = max(int(margin_fraction * (last - first)), MIN_MARGIN_SAMPLES)
    return slice(max(first - margin, 0), last + margin + 1)
