"""Denoising accuracy: add noise to bright real cubes, and compare the fits with the originals.

An error is the rms over the voxels with emission, in units of the added noise, so the noisy input
scores 1. The reference method is oracle Gaussian smoothing: its scales minimize the true error.
"""

from itertools import product

import numpy as np
from scipy.ndimage import gaussian_filter
from spectral_cube import SpectralCube

from .skies import FWHM_PER_SIGMA
from .tools import get_filled_data, print_row, read_real_cube

# For each file: the slice that is used, its intrinsic rms noise, and its beam FWHM in pixels.
CUBES = {
    "l1448_13co.fits": (np.s_[:, 34:90, 22:78], 0.152, 3),
    "ngc6946_hi_wsrt_int16.fits": (np.s_[8:88, 20:76, 24:80], 5.3e-4, 2.5),
    "ngc3256_co10_alma.fits": (np.s_[8:44, 40:88, 44:92], 8.6e-4, 6.8),
    "ngc4321_co21_alma.fits": (np.s_[:, :40, 25:95], 0.075, 3.4),
    "gass_hi_parkes.fits.gz": (np.s_[520:940, :, :], 0.052, 3),
}
# The peak signal-to-noise ratios of a typical line after the noise is added.
PEAK_SNRS = 3, 10
# Gaussian smoothing is evaluated at each pair of these sigmas, in channels and in pixels.
SPECTRAL_SIGMAS = 0, 0.5, 0.7, 1, 1.5, 2.2, 3.3
SPATIAL_SIGMAS = 0, 0.5, 0.7, 1, 1.4, 2, 3


def compute_denoising_errors(cube, intrinsic_rms, beam, peak_snr, seed):
    """Return the errors of oracle smoothing, an NMF fit and a Doppler fit of the degraded ``cube``.

    The added noise has a correlation FWHM of ``beam`` pixels. Its rms gives a typical line the
    signal-to-noise ratio ``peak_snr``, but is at least three times ``intrinsic_rms``.
    """
    truth = get_filled_data(cube)
    smooth = gaussian_filter(truth, (0.7, 1, 1))
    peaks = np.take_along_axis(truth, smooth.argmax(0)[None], 0)
    typical_peak = np.median(peaks[peaks > max(5 * intrinsic_rms, 0.1 * np.percentile(peaks, 99))])
    emission_mask = smooth > max(1.5 * intrinsic_rms, 0.1 * typical_peak)
    sigma = max(typical_peak / peak_snr, 3 * intrinsic_rms)
    noise = np.random.default_rng(seed).normal(size=np.add(truth.shape, (0, 24, 24)))
    beam_sigma = beam / FWHM_PER_SIGMA
    noise = gaussian_filter(noise, (0, beam_sigma, beam_sigma))[:, 12:-12, 12:-12]
    data = truth + sigma * noise / noise.std()

    def compute_error(model):
        return np.sqrt(np.mean((model - truth)[emission_mask] ** 2)) / sigma

    scales = product(SPECTRAL_SIGMAS, SPATIAL_SIGMAS)
    errors = [min(compute_error(gaussian_filter(data, (a, b, b))) for a, b in scales)]
    for doppler in (False, True):
        degraded = SpectralCube(data * cube.unit, cube.wcs, beam=cube.meta.get("beam"))
        result = degraded.pmf(doppler=doppler, progress=False)
        if hasattr(result, "denoised"):  # older versions of the package lack this method
            lines = result.denoised()
        else:
            lines = result.model(list(range(result.rank)))
        errors.append(compute_error(get_filled_data(lines) + get_filled_data(result.baseline())))
    return errors


def measure_denoising(seed=0):
    """Measure denoising errors on real cubes with added white or beam-correlated noise."""
    cubes = {name: cube for name in CUBES if (cube := read_real_cube(name)) is not None}
    if not cubes:
        print("No real cubes were found. Set SPECTRAL_PMF_CUBES to their directory.")
        return
    for kind in ("white", "beam"):
        rows = []
        for name, peak in product(cubes, PEAK_SNRS):
            view, intrinsic_rms, beam = CUBES[name]
            beam *= kind == "beam"
            rows.append(
                compute_denoising_errors(cubes[name][view], intrinsic_rms, beam, peak, seed)
            )
            label = f"{name.split('_')[0]}, {kind}, peak {peak}"
            print_row(label, **dict(zip(("smoothing", "plain", "doppler"), rows[-1])))
        rows = np.array(rows)
        plain, doppler = np.exp(np.log(rows[:, 1:] / rows[:, :1]).mean(0))
        print_row(f"{kind}, over smoothing", plain=plain, doppler=doppler, worst=rows[:, 1:].max())
