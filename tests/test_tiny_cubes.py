"""Test fits that are small enough to run without JIT compilation, to measure kernel coverage."""

import numpy as np
import pytest
from helpers import compute_cosines, get_data, make_cube_like, stack_values

from spectral_pmf import simulate

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|divide by zero).*scalar")


@pytest.mark.parametrize("case", ["even", "blanks", "voxel errors", "no line-free channel"])
def test_tiny_nmf_fit_recovers_spectra(case):
    options = {"blanks": {"blanks": 0.02}, "voxel errors": {"noise": "voxel"}}.get(case, {})
    scene = simulate.survey((40, 7, 6), components=2, **options)
    channels = slice(12, 29) if case == "no line-free channel" else slice(None)
    data = get_data(scene.cube) + 10 * np.tensordot(scene.spectra.T, scene.weights + 0.3, 1)
    noise = scene.noise if case == "voxel errors" else None
    result = make_cube_like(scene.cube, data.astype("f4"))[channels].pmf(2, noise=noise, starts=2)
    assert compute_cosines(stack_values(result.spectra), scene.spectra[:, channels]).min() > 0.95
    assert result.reduced_chi2 == pytest.approx(1, abs=0.3)


def test_tiny_doppler_fit_recovers_velocities():
    noise_cube = simulate.pure_noise((28, 5, 6), correlated=False).cube
    y, x = np.indices((5, 6))
    centres = np.array([7 + 0.4 * x, 20 - 0.4 * y])
    lines = 8 * np.exp(-0.5 * ((np.arange(28)[:, None, None, None] - centres) / 1.5) ** 2)
    lines[:, 1, 0, 0] = 0
    data = (get_data(noise_cube) + lines.sum(1)).astype("f4")
    data[3, 2, 2] = np.nan
    result = make_cube_like(noise_cube, data).pmf(2, noise=0.25, doppler=True, tolerance=1e-2)
    offsets = stack_values(result.velocity_maps) / 0.2 + 14 - centres
    # With nearly uniform amplitudes, one line can leak into the other's profile and shift its mean.
    assert np.nanstd(offsets, axis=(1, 2)).max() < 0.1 and np.nanmedian(np.abs(offsets)) < 0.25
    assert np.argwhere(np.isnan(offsets)).tolist() == [[1, 0, 0]]
