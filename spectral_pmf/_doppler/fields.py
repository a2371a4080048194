"""The fields of a Doppler model: the parameters of a component that vary smoothly over the sky.

The solver treats all the fields as one *stack* of ``field_count * rank`` rows. The fields follow
each other in the order of `FIELD_TYPES`, each with one row per component. Use `split_fields` to
address them by name.
"""

from typing import NamedTuple

import numpy as np

from .._typing import Array
from .profiles import LOG_WIDTH_SPACING


class Field(NamedTuple):
    """The solver's settings for one type of field."""

    name: str
    unit: float  #: change of the field per unit of the unknown in its normal equations
    #: weight of the gradient penalty relative to the thin-plate penalty, times the map's side
    #: squared
    tension: float
    max_rms_step: float  #: rms change up to which the model is approximately linear in the field


# The maximum step is in sigmas of the line. Real velocity fields have gradients, so the tension
# only keeps the field flat far from any data.
VELOCITY = Field("velocity", unit=1.0, tension=0.3, max_rms_step=0.35)
# The unknown is the row of the `WidthTable`. Widths seldom have a gradient across a whole map.
LOG_WIDTH = Field("log_width", unit=LOG_WIDTH_SPACING, tension=35.0, max_rms_step=0.15)
# This is linear in the optical depth of a thin line, and logarithmic in that of a thick one.
LOG_DEPTH = Field("log_depth", unit=1.0, tension=0.3, max_rms_step=0.4)
FIELD_TYPES = VELOCITY, LOG_WIDTH, LOG_DEPTH


def split_fields(stack: Array, rank: int) -> dict[str, Array]:
    """Return a (rank, ...) view of each field in the (field_count * rank, ...) ``stack``, by name.

    Pass ``np.arange(row_count)`` as ``stack`` to get the row indices of each field.

    Returns
    -------
    dict of arrays
        ``"velocity"``
            The offset of the profile along the spectral axis, in channels.
            `_measure.fields.measure_fields` converts it to km/s.
        ``"log_width"``
            The natural logarithm of the line's sigma over `ProfileParameters.base_sigmas`.
        ``"log_depth"``
            ``log1p(optical depth summed over the channels / kernels.OPTICAL_DEPTH_SCALE)``. It has
            no rows if the lines are optically thin.
    """
    return {field.name: stack[i * rank : (i + 1) * rank] for i, field in enumerate(FIELD_TYPES)}


def get_units(fields: tuple[Field, ...], rank: int) -> Array:
    """Return the float32 `Field.unit` of each row of the stack of ``fields``."""
    return np.repeat([field.unit for field in fields], rank).astype(np.float32)


def get_tensions(fields: tuple[Field, ...], rank: int, shape: tuple[int, ...]) -> Array:
    """Return the gradient penalty of each row of the stack of ``fields``, on a map of ``shape``."""
    return np.repeat([field.tension for field in fields], rank) / max(shape) ** 2


def get_stack_rows(fields: tuple[Field, ...], components: Array, rank: int) -> Array:
    """Return the rows of the stack of ``fields`` that belong to the indices ``components``."""
    return np.add.outer(rank * np.arange(len(fields)), components).ravel()
