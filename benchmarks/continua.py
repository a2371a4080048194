"""Flux accuracy on continua of any strength, and source detection in a crowded field."""

from itertools import product

import numpy as np
from astropy.io import fits
from spectral_cube import SpectralCube

from spectral_pmf.exceptions import NoSignalError

from .skies import FWHM_PER_SIGMA, evaluate_gaussian, make_header
from .tools import print_row, time_call


def make_noisy_cube(model, rng):
    """Return a cube of ``model`` (channel, y, x) plus unit Gaussian noise from ``rng``."""
    data = model + rng.standard_normal(model.shape, np.float32)
    return SpectralCube.read(fits.PrimaryHDU(data.astype("f4"), make_header(0, 1, 2, 110e9)))


def measure_flux_on_continuum():
    """Measure fluxes of lines spanning 5-60% of 16-1,000 channels, on 0.01-100 sigma continua."""
    y, x = np.mgrid[:32, :32] - 15.5
    image = evaluate_gaussian(np.hypot(x, y), 0, 4.9)
    cases = product((16, 32, 100, 300, 1000), (0.05, 0.15, 0.3, 0.45, 0.6), np.logspace(-2, 2, 9))
    z_scores = []
    for seed, (n_channels, width_fraction, strength) in enumerate(cases):
        rng = np.random.default_rng(seed)
        axis = np.linspace(-0.5, 0.5, n_channels)[:, None, None]
        profile = evaluate_gaussian(axis, 0, width_fraction / FWHM_PER_SIGMA)
        line = rng.choice([2, 5, 20]) * image * profile
        continuum = strength * image ** rng.integers(2) * (1 + rng.choice([0, 0.2]) * axis)
        try:
            result = make_noisy_cube(line + continuum, rng).pmf(doppler=rng.random() < 0.25)
            z_scores.append((result.total_flux.value - line.sum()) / result.total_flux_error.value)
        except NoSignalError:
            z_scores.append(np.inf)
    abs_z = np.abs(z_scores)
    print_row(f"{len(abs_z)} cubes", within_3_sigma=np.mean(abs_z < 3), median=np.median(abs_z))


def measure_crowded_field():
    """Measure completeness and run time for compact 10 sigma clouds in 256 channels."""
    times = []
    for cloud_count, side in ((10, 126), (100, 400)):
        rng = np.random.default_rng(cloud_count)
        positions = rng.uniform(10, np.array([256, side, side]) - 10, (cloud_count, 3))
        model = np.zeros((256, side, side), np.float32)
        for position in positions:
            box = tuple(slice(int(centre) - 9, int(centre) + 10) for centre in position)
            c, y, x = (evaluate_gaussian(*pair, 2) for pair in zip(np.ogrid[box], position))
            model[box] += 10 * c * y * x
        cube = make_noisy_cube(model, rng)
        cube.pmf(1, doppler=True)  # compiles the kernels
        nmf_time = time_call(lambda: cube.pmf(5))[0]  # noqa: B023
        elapsed, sources = time_call(lambda: cube.pmf(doppler=True).sources)  # noqa: B023
        detections = np.column_stack([sources["velocity"].value, sources["y"], sources["x"]])
        distances = np.linalg.norm(positions[:, None] - detections, axis=2).min(1)
        times.append(elapsed)
        print_row(
            f"{cloud_count} clouds",
            detected=np.sum(distances < 2),
            rows=len(detections),
            seconds=elapsed,
            plain_fits=elapsed / nmf_time,
        )
    print_row("10 times the clouds and the area", time=times[1] / times[0])
