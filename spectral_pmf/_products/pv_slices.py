"""Position-velocity slices of the data and the model, extracted with pvextractor."""

from contextlib import redirect_stdout
from io import StringIO
from typing import Any, NamedTuple

import numpy as np
from astropy import units as u
from astropy.coordinates import SkyCoord
lazy from pvextractor.geometry import Path, extract_slice

from .._runtime import lock_warning_filters
from .._typing import Array
from .cube_fit import CubeFit
from .cubes import combine_factors, read_data_rows

# The path is extracted in sections of this length, so that only a few rows are in memory at once.
SECTION_LENGTH_PIXELS = 24


class PVSlices(NamedTuple):
    """Position-velocity images along a straight path, in steps of one pixel."""

    length: u.Quantity  #: the angular length of all the steps
    model: Array  #: (channels, steps)
    data: Array | None  #: (channels, steps), baseline-subtracted; None if the fit has no cube


@lock_warning_filters()
def extract_pv_slices(fit: CubeFit, start: Any, end: Any, width: Any) -> PVSlices:
    """Return the position-velocity slices of the model and the data along a straight path.

    Parameters
    ----------
    fit : CubeFit
    start, end : SkyCoord or (float, float)
        The ends of the path, as sky positions or as pixel coordinates (x, y).
    width : Quantity, float or None
        The width to average over, as an angle or in pixels. None interpolates along the path.
    """
    start, end = _parse_position(fit, start), _parse_position(fit, end)
    length = float(np.hypot(*(end - start)))
    if not 2 <= length < 4 * max(fit.grid.shape[1:]):
        raise ValueError(f"The path is {length:.3g} pixels long. Give two points across the map.")
    width = None if width is None else fit.grid.to_pixels(width, "width")
    step, n_steps = (end - start) / length, int(length)
    margin = 2 + (width or 0) / 2
    map_size = np.array(fit.grid.shape[:0:-1])
    sections = []
    composite = combine_factors(fit)
    for offset in range(0, n_steps, SECTION_LENGTH_PIXELS):
        ends = start + np.outer([offset, min(offset + SECTION_LENGTH_PIXELS, n_steps) + 1e-6], step)
        low = np.clip(ends.min(0) - margin, 0, map_size - 1).astype(int)
        high = np.clip(ends.max(0) + margin, low + 1, map_size).astype(int)
        columns, rows = map(slice, low, high)
        path = Path(list(map(tuple, ends - low)), width=width)
        cubes = [composite.predict_rows(fit.noise, rows)]
        if fit.observation is not None:
            cubes.append(read_data_rows(fit, rows) + 0 * cubes[0])  # NaN where the model is
        with redirect_stdout(StringIO()):  # pvextractor prints a progress bar on every call.
            sections.append([extract_slice(cube[..., columns], path, order=1) for cube in cubes])
    model, *data = np.concatenate(sections, axis=2)
    if np.isnan(model).all():
        raise ValueError("The path from start to end crosses no pixel that was fitted.")
    points = fit.grid.celestial.pixel_to_world(*np.array([start, start + n_steps * step]).T)
    return PVSlices(points[0].separation(points[1]), model, data[0] if data else None)


def _parse_position(fit: CubeFit, point: Any) -> Array:
    """Return the pixel coordinates (x, y) of ``point``, a scalar SkyCoord or a pair of numbers."""
    if isinstance(point, SkyCoord) and point.isscalar:
        return np.array(point.to_pixel(fit.grid.celestial))
    if np.shape(point) != (2,) or isinstance(point, u.Quantity | SkyCoord):
        raise ValueError(f"start and end must each be a SkyCoord or a pixel (x, y); got {point!r}.")
    return np.array(point, float)
