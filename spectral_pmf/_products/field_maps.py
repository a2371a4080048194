"""Maps of the fields of a Doppler fit: velocity, width, optical depth and excitation."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from .._measure.fields import measure_fields
from .._measure.significance import is_field_measured
from .._typing import Array
from .cube_fit import CubeFit
from .factors import make_maps

# What a fit needs to have each optional field. The other fields need only doppler=True.
FIELD_REQUIREMENTS = {
    "opacity": "doppler=True and opacity=True",
    "excitation": "doppler=True, opacity=True, and emission in K with its rest frequency",
}


def mask_field_maps(fit: CubeFit, fields: Sequence[Mapping[str, Array]]) -> dict[str, Sequence]:
    """Return each factor's map of each field, by field name; NaN where it is not measured.

    ``fields`` holds, for each segment, the (rank, pixels) values or errors by field name.
    """

    def mask_field(name: str, index: int, k: int) -> Array:
        is_measured = is_field_measured(fit.segments[index], name, k, fit.threshold)
        return np.where(is_measured, fields[index][name][k], np.nan)

    return {
        name: make_maps(fit, partial(mask_field, name), fit.grid.get_field_unit(name), np.nan)
        for name in fields[0]
    }


def make_field_maps(fit: CubeFit) -> dict[str, Sequence]:
    """Return each factor's map of each fitted field, by field name; empty for a plain fit."""
    return mask_field_maps(fit, [measure_fields(segment) for segment in fit.segments])


def require_field[T](fields: Mapping[str, T], name: str) -> T:
    """Return ``fields[name]``, or raise an `AttributeError` that says which options it needs."""
    if name not in fields:
        requirement = FIELD_REQUIREMENTS.get(name, "doppler=True")
        raise AttributeError(f"This fit has no {name}_maps. They need {requirement}.")
    return fields[name]
