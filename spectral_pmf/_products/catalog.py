"""The pixel catalog: a table with a row for each factor in each pixel where it is detected."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from astropy.table import QTable

from .._io.sky_geometry import compute_coordinates
from .._measure.amplitudes import compute_factor_covariance, compute_row_covariance
from .._measure.fields import get_field, measure_fields
from .._measure.flux import measure_factors
from .._measure.significance import is_detected, is_field_measured
from .._runtime import lock_warning_filters
from .._typing import Array
from .cube_fit import CubeFit
from .statistics import label_sources
from .tables import build_table


@lock_warning_filters()
def build_catalog(fit: CubeFit, field_errors: Iterable[dict[str, Array]]) -> QTable:
    """Return the pixel catalog of ``fit``, sorted by ``y``, ``x`` and ``factor``.

    ``field_errors`` yields, for each segment, the known (rank, pixels) errors by field name.
    """
    parts = list(map(partial(_measure_pixels, fit), range(len(fit.segments)), field_errors))
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    order = np.lexsort([columns[name] for name in ("factor", "x", "y")])
    columns = {name: values[order] for name, values in columns.items()}
    x, y = columns["x"], columns["y"]
    columns = {"x": x, "y": y} | compute_coordinates(fit.grid.celestial, x, y) | columns
    columns |= {name: values[columns["factor"]] for name, values in label_sources(fit).items()}
    return build_table(columns, fit.grid)


def _measure_pixels(fit: CubeFit, index: int, field_errors: dict[str, Array]) -> dict[str, Any]:
    """Return the catalog columns of segment ``index``, whose fields have ``field_errors``."""
    segment, grid = fit.segments[index], fit.grid
    measures, fields = measure_factors(segment), measure_fields(segment)
    detected = np.array([is_detected(segment, k, fit.threshold) for k in range(segment.rank)])
    k, pixel = np.nonzero(detected)
    y, x = (coordinate[pixel] for coordinate in np.nonzero(segment.noise.mask.footprint))
    areas = measures.area[k] * grid.intensity_unit
    noise = segment.pixel_noise[pixel] * areas
    columns = {"x": x, "y": y, "factor": fit.factor_indices[index][k]}
    columns["intensity"] = segment.unbiased_amplitudes[k, pixel] * areas
    columns["intensity_error"] = np.sqrt(compute_factor_covariance(segment).diagonal())[k] * noise
    for name, field in (("velocity", "velocity"), ("fwhm", "width")):
        values = get_field(segment, field, getattr(measures, name))
        columns[name] = values[k, pixel] * grid.axis_unit
        if field in field_errors:
            columns[f"{name}_error"] = field_errors[field][k, pixel] * grid.axis_unit
    for name in [name for name in fields if name not in ("velocity", "width")]:
        masks = [is_field_measured(segment, name, i, fit.threshold) for i in range(segment.rank)]
        unit_or_nan = np.where(np.array(masks)[k, pixel], 1, np.nan) * grid.get_field_unit(name)
        columns[name] = fields[name][k, pixel] * unit_or_nan
        if name in field_errors:
            columns[f"{name}_error"] = field_errors[name][k, pixel] * unit_or_nan
    for transition, name in enumerate(names := segment.line_model.transition_names):
        rows = k * len(names) + transition
        variances = compute_row_covariance(segment)[rows, rows]
        columns[f"intensity_{name}"] = segment.unbiased_rows[rows, pixel] * areas
        columns[f"intensity_{name}_error"] = np.sqrt(variances) * noise
    return columns
