"""The weighted least-squares fit of a plane to a velocity map."""

from typing import NamedTuple

import numpy as np
from scipy.signal import fftconvolve

from .._preprocess.noise.correlation import Correlation, measure_spatial_correlation
from .._typing import Array


class PlaneFit(NamedTuple):
    """A fitted plane, in pixel coordinates and the unit of the image."""

    centre: Array  #: (2,) weighted mean x and y.
    coefficients: Array  #: (3,) the value at `centre`, and the slopes along x and y.
    covariance: Array  #: (3, 3) `noise_covariance`, plus the slopes' error from non-planarity.
    noise_covariance: Array  #: (3, 3) covariance of the coefficients over noise realizations.
    scatter: float  #: Weighted rms residual.


def fit_plane(image: Array, snr: Array, errors: Array, correlation: Correlation) -> PlaneFit:
    """Fit a plane to the finite pixels of ``image``, with the weights ``snr**2``.

    ``image`` has the standard errors ``errors``, and ``snr`` has unit noise. All three are
    (rows, columns), and both noises have the spatial ``correlation``.

    Real fields are not planes, so the slopes have the sandwich covariance of the residuals,
    inflated by the larger of the correlation areas of the residuals and the noise. It is never
    below the covariance from the noise alone.
    """
    is_valid = np.isfinite(image)
    y, x = np.nonzero(is_valid)
    weights = (snr[is_valid] / snr[is_valid].max()) ** 2
    centre = np.average([x, y], axis=1, weights=weights)
    design = np.stack([np.ones(len(x)), x - centre[0], y - centre[1]])
    estimator = np.linalg.inv((design * weights) @ design.T) @ (design * weights)
    coefficients = estimator @ image[is_valid]
    residual = image[is_valid] - coefficients @ design

    residual_map = np.full(image.shape, np.nan, np.float32)
    residual_map[is_valid] = residual * np.sqrt(weights)
    # Subsample a large map, so that its widest structure falls within the measured lags.
    step = max(1, int(np.ptp([x, y], axis=1).max()) // 100)
    subsample = residual_map[None, y.min() :: step, x.min() :: step]
    area = measure_spatial_correlation(subsample[:, :200, :200]).sum()
    n_effective = weights.sum() ** 2 / np.sum(weights**2)
    area = min(max(correlation.area, area * step**2 if area > 1 else 1), max(n_effective / 4, 1))
    influence = estimator * residual
    sandwich = influence @ influence.T * area / max(1 - 3 * area / n_effective, 0.25)

    # A weight has the relative error 2 / snr, which acts on the pixel's noise-free residual.
    # It also moves the centre along the plane, which changes the value there.
    departure = np.sign(residual) * np.sqrt((residual**2 - errors[is_valid] ** 2).clip(0))
    offsets = np.stack([departure + coefficients[1:] @ design[1:], departure, departure])
    noise_covariance = np.zeros((3, 3))
    for pixel_errors in (errors[is_valid], 2 * offsets / snr[is_valid]):
        responses = np.zeros((3, *image.shape))
        responses[:, is_valid] = estimator * pixel_errors
        convolved = fftconvolve(responses, correlation.spatial[None], "same", (1, 2))
        noise_covariance += responses[:, is_valid] @ convolved[:, is_valid].T

    excess, axes = np.linalg.eigh(sandwich[1:, 1:] - noise_covariance[1:, 1:])
    covariance = noise_covariance + np.pad(axes * excess.clip(0) @ axes.T, (1, 0))
    scatter = float(np.sqrt(np.average(residual**2, weights=weights)))
    return PlaneFit(centre, coefficients, covariance, noise_covariance, scatter)
