"""Flux-conserving resampling of spectra."""

import numpy as np
from scipy.interpolate import PchipInterpolator

from .._typing import Array


def rebin_spectrum(values: Array, old_axis: Array, new_axis: Array) -> Array:
    """Return the mean of the non-negative spectrum ``values`` in each channel of ``new_axis``.

    Both axes hold channel centres in the same unit. The spectrum is zero outside ``old_axis``.
    Monotonic (PCHIP) interpolation of its cumulative integral conserves flux and non-negativity.
    """
    tolerance = 1e-6 * np.ptp(old_axis) / len(old_axis)
    if len(old_axis) == len(new_axis) and np.allclose(old_axis, new_axis, rtol=0, atol=tolerance):
        return values
    order = np.argsort(old_axis)
    old_edges = _compute_edges(old_axis[order])
    new_edges = _compute_edges(new_axis)
    integral = np.append(0, np.cumsum(values[order] * np.diff(old_edges)))
    resampled = PchipInterpolator(old_edges, integral)(new_edges.clip(old_edges[0], old_edges[-1]))
    return (np.diff(resampled) / np.diff(new_edges)).clip(0)


def _compute_edges(centres: Array) -> Array:
    """Return the ``len(centres) + 1`` channel edges, midway between the ``centres``."""
    padded = np.pad(centres, 1, "reflect", reflect_type="odd")
    return (padded[1:] + padded[:-1]) / 2
