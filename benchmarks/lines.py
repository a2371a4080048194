"""Accuracy of multiplet fits, optical depths and aperture measurements on simulated cubes."""

from functools import partial

import numpy as np
from astropy.io import fits
from regions import CirclePixelRegion, PixCoord
from scipy.optimize import least_squares
from spectral_cube import SpectralCube

from spectral_pmf import simulate

from .skies import FWHM_PER_SIGMA, compute_n2hp_profile, make_header
from .tools import measure_best_time, print_row, time_call

# The hyperfine groups of N2H+ 1-0: velocity offsets in km/s, and fractions of the total intensity.
HYPERFINE_OFFSETS = np.array([-8.006, -0.611, 0, 0.956, 5.545, 5.984, 6.936])
HYPERFINE_FRACTIONS = np.array([3, 3, 7, 5, 3, 5, 1]) / 27


def measure_multiplet_accuracy():
    """Measure rms velocity errors (km/s) of hyperfine lines above 2 K, at peak 5, over 5 seeds."""
    pmf_errors, direct_errors, correct_count = [], [], 0
    for seed in range(5):
        scene = simulate.hyperfine(5, seed)
        result = scene.cube.pmf(doppler=True)
        correct_count += result.rank == 2
        axis, data = scene.cube.spectral_axis.to_value("km/s"), scene.cube.unmasked_data[:].value
        truth = np.stack([scene.intensities.value, scene.velocities.value, scene.widths.value])
        velocities = np.array([image.value for image in result.velocity_maps[:2]])
        for y, x in np.argwhere(scene.weights.max(0) > 2)[::3]:
            start, is_bright = truth[:, :, y, x], scene.weights[:, y, x] > 2
            fitted = least_squares(_compute_residual, start.ravel(), args=(axis, data[:, y, x])).x[
                2:4
            ]
            direct_errors.extend((fitted - start[1])[is_bright])
            pmf_errors.extend((velocities[:, y, x] - start[1])[is_bright])
    pmf, direct = (np.sqrt(np.mean(np.square(errors))) for errors in (pmf_errors, direct_errors))
    print_row("two components", correct=correct_count, pmf=pmf, direct=direct, ratio=pmf / direct)


def _compute_residual(parameters, axis, spectrum):
    """Return model minus ``spectrum``; ``parameters`` is two areas, two centres and two FWHMs."""
    areas, centres, widths = parameters.reshape(3, 2, 1, 1)
    z = (axis - centres - HYPERFINE_OFFSETS[:, None]) / (widths / 2.355)
    lines = areas * HYPERFINE_FRACTIONS[:, None] * np.exp(-0.5 * z**2) / (1.0645 * widths)
    return lines.sum((0, 1)) - spectrum


def measure_aperture_accuracy():
    """Measure relative errors of each component in 3 apertures of radius 12, over 10 seeds."""
    flux_errors, spectrum_errors = [], []
    for seed in range(10):
        scene = simulate.gradient(seed)
        result, axis = scene.cube.pmf(2, doppler=True), scene.cube.spectral_axis.to_value("km/s")
        for centre in ((20, 20), (44, 24), (30, 46)):
            circle = CirclePixelRegion(PixCoord(*centre), 12)
            inside = circle.contains(PixCoord(*np.indices((64, 64))[::-1]))
            for k, profile in enumerate(scene.spectra):
                shifts = scene.velocities.value[k, inside] - axis @ profile / profile.sum()
                profiles = np.interp(axis[:, None] - shifts, axis, profile)
                expected = profiles @ scene.weights[k, inside]
                flux = result.table_in(circle)["flux"][k].value
                flux_errors.append(abs(flux / (0.2 * expected.sum()) - 1))
                actual = result.integrated_spectrum(k, circle).value
                spectrum_errors.append(np.abs(actual - expected).max() / expected.max())
    for label, errors in (("flux", flux_errors), ("spectrum, relative to peak", spectrum_errors)):
        print_row(label, worst=max(errors), median=float(np.median(errors)))


def measure_opacity_accuracy():
    """Measure errors in the inner third of 40 x 40 pixel N2H+ cores at 10 sigma, over 3 seeds."""
    y, x = np.mgrid[:40, :40] - 19.5
    v = 0.08 * np.arange(-162, 162)[:, None, None]
    image = np.exp(-(x**2 + y**2) / 242)
    inner, centre, sigma = image > 0.55, x / 80 + 0.05 * np.sin(y / 6), 0.18 - 0.06 * image
    header = make_header(v.min(), 0.08, 2, 93173.7637e6)

    def make_cube(tau, seed):
        line = -np.expm1(-tau * image * compute_n2hp_profile(v, centre, sigma))
        noise = np.random.default_rng(seed).normal(size=line.shape)
        hdu = fits.PrimaryHDU(10 * line / line.max() + noise, header)
        return SpectralCube.read(hdu), line.max()

    def compute_residual(parameters, spectrum):
        amplitude, tau, centroid, width = parameters
        profile = compute_n2hp_profile(v.ravel(), centroid, width)
        return amplitude * -np.expm1(-tau * profile) - spectrum

    def compute_rms(values):
        return np.sqrt(np.mean(np.square(values), -1))

    truth = np.array([8 * image[inner], FWHM_PER_SIGMA * sigma[inner]])
    metrics = []
    for seed in range(3):
        cube, peak = make_cube(8, seed)
        pmf_time = measure_best_time(partial(cube.pmf, doppler=True))
        result = cube.pmf(doppler=True)
        fitted, reported = (
            np.array([product.opacity_maps[0].value[inner], product.width_maps[0].value[inner]])
            for product in (result, result.errors())
        )
        starts = np.column_stack([10 / peak + 0 * truth[0], truth[0], centre[inner], sigma[inner]])
        pairs = zip(starts, cube.unmasked_data[:].value[:, inner].T)
        bounds = [0, 0.01, -9, 0.01], [1e3, 100, 9, 2]
        solve = partial(least_squares, compute_residual, bounds=bounds)
        pending = (solve(start, args=(data,)).x for start, data in pairs)
        direct_time, solutions = time_call(partial(list, pending))
        direct = np.transpose(solutions)[[1, 3]] * [[1], [FWHM_PER_SIGMA]]
        errors = compute_rms(fitted - truth)
        speedup = direct_time / inner.mean() / pmf_time
        metrics.append(
            [*errors / compute_rms(direct - truth), *errors / compute_rms(reported), speedup]
        )
    tau, width, tau_calibration, width_calibration, speedup = np.mean(metrics, 0)
    print_row("tau 8, relative to per-spectrum fit", tau=tau, width=width, times_faster=speedup)
    print_row("actual over reported error", tau=tau_calibration, width=width_calibration)

    def compute_thin_errors(seed, opacity):
        result = make_cube(0.05, seed)[0].pmf(1, doppler=True, opacity=opacity)
        velocity_error = result.velocity_maps[0].value - centre
        width_error = result.width_maps[0].value - FWHM_PER_SIGMA * sigma
        return compute_rms([velocity_error[inner], width_error[inner]])

    free, fixed = (
        np.mean([compute_thin_errors(seed, flag) for seed in range(3)], 0) for flag in (True, False)
    )
    velocity, width = free / fixed
    print_row("thin, relative to opacity=False", velocity=velocity, width=width)
