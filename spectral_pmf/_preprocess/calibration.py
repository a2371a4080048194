"""The conversion of array indices and values to coordinates and fluxes, as plain arrays."""

from typing import NamedTuple

from .._typing import Array


class Calibration(NamedTuple):
    """The spectral axis of a cube, and the weights that integrate its values."""

    axis: Array  #: (channels,) spectral coordinate; in km/s if the cube has a velocity convention
    channel_weights: Array  #: (channels,) integrated intensity of a unit value
    pixel_weights: Array  #: (rows, columns) flux of a unit integrated intensity
    flux_density_factors: Array  #: (channels,) flux density of a unit sum over the pixels
    lsf: Array | None = None  #: (channels,) FWHM of the line spread function, in channels
    #: The data unit and the line's h nu / k, both in K; None if there is no excitation temperature.
    temperature_scales: tuple[float, float] | None = None
