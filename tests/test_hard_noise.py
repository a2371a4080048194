"""Tests of noise estimation for noise-free, high-S/N, non-uniform, short and masked cubes."""

import numpy as np
import pytest
from astropy import units as u
from helpers import draw_noise, get_data, make_gaussian, make_kelvin_cube, sum_flux
from scipy.ndimage import binary_dilation, gaussian_filter
from scipy.signal import fftconvolve
from spectral_cube import SpectralCube

from spectral_pmf import PMFResult, estimate_noise, scan_ranks
from spectral_pmf.exceptions import ModelWarning

NOISE_OPTIONS = [{}, {"beam": 3, "hanning": True}]
CHANNELS = np.arange(128)[:, None, None]
TWO_SOURCES = make_gaussian(1, 50, position=(15, 20)) + make_gaussian(0.6, 70, 3, position=(30, 30))


def make_doppler_line(width, seed=0, channels=128):
    """Return a noise-free line of sigma ``width`` channels with random velocity and amplitude."""
    field = gaussian_filter(draw_noise((2, 48, 48), seed), (0, 4, 4), mode="wrap")
    field /= field.std()
    offsets = CHANNELS[:channels] - channels / 2 - 3 * field[0]
    return np.exp(0.3 * field[1] - 0.5 * (offsets / width) ** 2)


def compute_sigma_ratios(scan, sigma):
    """Return the 0.2, 50 and 99.8 percentiles of the estimated noise divided by ``sigma``."""
    return np.nanpercentile(get_data(scan.noise.cube()) / sigma, [0.2, 50, 99.8])


NOISE_FREE_CASES = {
    "two lines": (TWO_SOURCES, 2),
    "cut wings": (TWO_SOURCES * (TWO_SOURCES > 1e-4), None),
    "convolved": (fftconvolve(TWO_SOURCES.astype("f4"), np.ones((3, 3, 3), "f4") / 27, "same"), 2),
    "filling the band": (TWO_SOURCES[44:76], 2),
    "on a floor": (TWO_SOURCES + 0.002, 3),
    "narrow and moving": (make_doppler_line(0.7), None),
    "broad and moving": (make_doppler_line(6, channels=40), None),
    "tiny": (1e-25 * TWO_SOURCES, 2),
}


@pytest.mark.parametrize("name", NOISE_FREE_CASES)
def test_noise_free_cube_keeps_flux(name):
    data, rank = NOISE_FREE_CASES[name]
    result = make_kelvin_cube(data).pmf(baseline=None if name == "on a floor" else "auto")
    assert sum_flux(result) == pytest.approx(data.sum(), rel=0.01)
    assert rank in (None, result.rank) and result.noise.method.startswith("none")
    assert not result.table["flux_error"].value.any()


@pytest.mark.parametrize("options", NOISE_OPTIONS)
@pytest.mark.parametrize("peak", [1e3, 1e5, 1e7])
@pytest.mark.parametrize("channels", [slice(None), slice(40, 80)], ids=["whole", "lines only"])
def test_very_bright_lines_do_not_bias_rank_or_noise(peak, options, channels):
    scan = scan_ranks(make_kelvin_cube((peak * TWO_SOURCES + draw_noise(**options))[channels]))
    assert scan.rank == 2 and compute_sigma_ratios(scan, 1)[1] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("options", NOISE_OPTIONS)
@pytest.mark.parametrize(
    ("n_channels", "peak"), [(5, 0), (5, 30), (6, 0), (9, 0), (9, 10), (14, 0)]
)
def test_few_channels_give_uniform_noise_map(n_channels, peak, options):
    shape = n_channels, 80, 80
    scan = scan_ranks(
        make_kelvin_cube(make_gaussian(peak, 2, 0.7, shape=shape) + draw_noise(shape, **options))
    )
    assert scan.rank == (peak > 0)
    np.testing.assert_allclose(compute_sigma_ratios(scan, 1), 1, atol=0.1)


@pytest.mark.parametrize(
    ("channels", "noise_ratio"),
    [(20, 10), (0, 30), (64, 10), (20, 1e3), (slice(20, 24), 10), (slice(3, None, 10), 10)],
)
def test_noisy_channels_do_not_add_factors(channels, noise_ratio):
    sigma = np.ones((128, 1, 1))
    sigma[channels] = noise_ratio
    scan = scan_ranks(make_kelvin_cube(make_gaussian(5) + sigma * draw_noise()))
    assert scan.rank == 1 and sum_flux(scan[1]) == pytest.approx(make_gaussian(5).sum(), rel=0.05)
    np.testing.assert_allclose(compute_sigma_ratios(scan, sigma), 1, atol=0.3)


@pytest.mark.parametrize("gain", [1e-6, 1e-4, 1e-2])
@pytest.mark.parametrize("channels", [[10, 11, 64, 100], [0, 1, 2], list(range(20, 30))])
def test_attenuated_channels_are_blank(channels, gain):
    data = make_gaussian(5) + draw_noise()
    data[channels] *= gain
    scan = scan_ranks(make_kelvin_cube(data))
    assert np.flatnonzero(np.isnan(scan.noise.spectrum)).tolist() == channels
    assert scan.rank == 1 and np.nanmedian(scan.noise.map.value) == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("sigma", [np.geomspace(1, 1e3, 128), np.repeat([1, 30], [40, 88])])
def test_low_noise_channel_ranges_are_not_blank(sigma):
    scan = scan_ranks(make_kelvin_cube(sigma[:, None, None] * draw_noise()))
    assert np.isfinite(scan.noise.spectrum).all()


LINE_NOISE_CASES = {
    "sky line": (make_gaussian(8), 1 + np.exp(-0.5 * ((CHANNELS - 64) / 6) ** 2)),
    "HI": (make_gaussian(100, width=8), 0.5 + make_gaussian(100, width=8) / 60),
    "photons": (make_gaussian(1000), np.sqrt(make_gaussian(1000) + 10)),
}


@pytest.mark.parametrize("options", NOISE_OPTIONS)
@pytest.mark.parametrize("name", LINE_NOISE_CASES)
def test_noise_excess_in_line_channels_is_estimated(name, options):
    signal, sigma = LINE_NOISE_CASES[name]
    scan = scan_ranks(make_kelvin_cube(signal + sigma * draw_noise(**options)))
    np.testing.assert_allclose(compute_sigma_ratios(scan, sigma), 1, atol=0.25)
    result = scan[1]
    assert scan.rank == 1 and result.reduced_chi2 == pytest.approx(1, abs=0.05)
    result.write("fit.fits")
    assert repr(PMFResult.read("fit.fits")) == repr(result)


@pytest.mark.parametrize("width", [0.5, 1, 2])
def test_narrow_doppler_shifted_lines_do_not_inflate_noise(width):
    noise = estimate_noise(make_kelvin_cube(60 * make_doppler_line(width) + draw_noise()))
    assert np.max(get_data(noise.cube())) < 1.6


def test_line_free_mask_excludes_faint_compact_source():
    shape = 40, 200, 200
    signal = make_gaussian(4, 20, 2, (100, 100), 2.5, shape)
    noise = estimate_noise(make_kelvin_cube(signal + draw_noise(shape)))
    assert not noise.line_free[18:23].any() and noise.line_free[:8].all()


@pytest.mark.parametrize("value", [-999, 9999, -1e30, -1.0, 0.0])
def test_fill_value_is_treated_as_blank(value):
    data = 5 * TWO_SOURCES + draw_noise()
    data[:, :5] = data[:30, 40:] = data[100] = np.nan
    reference, result = (
        make_kelvin_cube(array).pmf() for array in (data, np.nan_to_num(data, nan=value))
    )
    assert result.rank == 2 and result.chi2 == pytest.approx(reference.chi2, rel=1e-3)
    result.write("fit.fits")
    residual = PMFResult.read(
        "fit.fits", make_kelvin_cube(np.nan_to_num(data, nan=value))
    ).residual()
    assert (np.isnan(get_data(residual)) == np.isnan(data)).all()


@pytest.mark.parametrize(
    "data",
    [
        np.rint(2 * draw_noise()),
        np.rint(0.6 * draw_noise()),
        np.random.default_rng(0).poisson(2, TWO_SOURCES.shape),
    ],
    ids=["steps", "coarse", "counts"],
)
def test_quantised_data_have_no_fill_value(data):
    assert estimate_noise(make_kelvin_cube(data))._noise.fill_value is None


@pytest.mark.parametrize("peak", [0, 5, 300])
@pytest.mark.parametrize("shape", [(128, 48, 48), (128, 48, 1)], ids=["voxels", "rows"])
def test_scattered_blanks_and_spikes_do_not_add_factors(peak, shape):
    rng, data = np.random.default_rng(1), make_gaussian(peak) + draw_noise()
    data[rng.random(data.shape) < 1e-4] = 100 + 3 * peak
    data = np.where(rng.random(shape) < 0.3, np.nan, data)
    assert scan_ranks(make_kelvin_cube(data)).rank == (peak > 0)


@pytest.mark.parametrize("n_tunings", [2, 4, 9])
def test_mosaic_of_tunings_is_not_treated_as_signal_masked(n_tunings):
    signal = make_gaussian(5, 50, 6, size=30) + make_gaussian(5, 76, position=(10, 30), size=30)
    data, rng = signal + draw_noise(), np.random.default_rng(n_tunings)
    for rows in np.array_split(np.arange(48), n_tunings):
        data[: rng.integers(10, 46), rows] = data[rng.integers(105, 128) :, rows] = np.nan
    data[:, :6] = (signal + draw_noise())[:, :6]
    result = make_kelvin_cube(data).pmf()
    assert result.rank == 2 and sum_flux(result) == pytest.approx(signal.sum(), rel=0.03)
    assert result.reduced_chi2 == pytest.approx(1, abs=0.05)


def test_unobserved_channels_of_a_tuning_add_no_flux():
    signal = make_gaussian(40, 40, position=(24, 10), size=3) + make_gaussian(
        25, 90, position=(24, 38), size=3
    )
    data = signal + draw_noise()
    data[:58, :, 24:] = data[70:, :, :24] = np.nan
    assert sum_flux(make_kelvin_cube(data).pmf(1)) == pytest.approx(signal.sum(), rel=0.08)


def test_noisy_line_channel_is_estimated_in_correlated_noise():
    sigma = np.where(CHANNELS == 65, 10, 1)
    for seed in range(4):
        cube = make_kelvin_cube(
            make_gaussian(8, size=3) + sigma * draw_noise(seed=seed, beam=3, hanning=True)
        )
        assert estimate_noise(cube).spectrum[65].value == pytest.approx(10, rel=0.35)


MASK_FUNCTIONS = {
    "positive": lambda data: data > 0,
    "3 sigma": lambda data: data > 3,
    "smoothed": lambda data: binary_dilation(gaussian_filter(data, 2) > 0.5, iterations=2),
}


@pytest.mark.filterwarnings("ignore:Most of the flux")
@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("name", MASK_FUNCTIONS)
def test_signal_masked_cube_warns_and_recovers_masked_sum(name, rank):
    data = 10 * TWO_SOURCES + draw_noise()
    mask = MASK_FUNCTIONS[name](data)
    with pytest.warns(ModelWarning, match="masked to its signal"):
        result = make_kelvin_cube(data).with_mask(mask).pmf(rank)
    assert sum_flux(result) == pytest.approx(data[mask].sum(), rel=0.08) and result.rank < 6
    assert "masked to its signal" in result.notes[0]


@pytest.mark.parametrize("doppler", [False, True])
def test_refit_within_signal_mask_keeps_flux(doppler):
    cube = make_kelvin_cube(10 * TWO_SOURCES + draw_noise())
    result = cube.with_mask(cube.pmf(2).signal_mask()).pmf(doppler=doppler)
    assert sum_flux(result) == pytest.approx(10 * TWO_SOURCES.sum(), rel=0.03) and result.rank == 2


def make_particle_disc(beam_sigma):
    """Return a noise-free disc with unresolved lines and all-zero channels and spectra."""
    velocity = np.arange(-12, 13)[:, None, None]
    y, x = (np.mgrid[:96, :96] - 47.5) / 4
    radius = np.hypot(x, y / 0.3)
    offset = velocity - 7.5 * np.tanh(radius / 1.5) * x / radius
    disc = np.exp(-radius / 6 - 8 * offset**2) * (radius < 9) * (np.abs(offset) < 0.5)
    return gaussian_filter(disc.reshape(25, 24, 4, 24, 4).mean((2, 4)), (0, beam_sigma, beam_sigma))


@pytest.mark.parametrize("doppler", [False, True])
@pytest.mark.parametrize(("beam_sigma", "dtype"), [(0, "f4"), (1.2, "f8")])
def test_zeros_in_noise_free_cube_are_valid_data(beam_sigma, dtype, doppler):
    data = make_particle_disc(beam_sigma).astype(dtype)
    result = SpectralCube(data * u.K, make_kelvin_cube(data).wcs).pmf(doppler=doppler)
    assert result.total_flux.to_value("K km/s") == pytest.approx(data.sum(), rel=1e-3)
    assert result.noise.method.startswith("none")
    assert np.isfinite(get_data(result.residual())).all()


def test_channels_zeroed_by_clipping_constrain_doppler_fit():
    data = make_particle_disc(1.7)
    data += 0.003 * draw_noise(data.shape, beam=4)
    data[data < 0.012] = 0
    with pytest.warns(ModelWarning, match="clipped"):
        result = make_kelvin_cube(data).pmf(doppler=True)
    assert not result.noise.method.startswith("none")
    assert sum_flux(result) == pytest.approx(data.sum(), rel=0.03)
