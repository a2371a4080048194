"""Test rank selection from the singular values of the weighted data."""

import numpy as np
import pytest
from helpers import get_data, make_cube_like

from spectral_pmf import scan_ranks, simulate
from spectral_pmf._nmf.singular_values import (
    NoiseLevel,
    SingularSpectrum,
    compute_noise_level,
    fit_scree_line,
)
from spectral_pmf._numerics.pixel_mask import PixelMask
from spectral_pmf._preprocess.noise.correlation import Correlation
from spectral_pmf._preprocess.noise.model import Noise
from spectral_pmf.exceptions import NoSignalError


@pytest.mark.parametrize("correlated", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_scan_recovers_true_rank(seed, correlated):
    for factory, expected in ((simulate.blend, 3), (simulate.faint, 3), (simulate.pure_noise, 0)):
        assert scan_ranks(factory(seed=seed, correlated=correlated).cube).rank == expected


@pytest.mark.parametrize("shape", [(64, 20, 20), (300, 8, 8), (600, 24, 24)])
def test_singular_values_match_svd_of_weighted_data(shape):
    scene = simulate.survey(shape, components=3)
    scan = scan_ranks(scene.cube, noise=scene.noise)
    weighted = (get_data(scene.cube) / scene.noise.value).reshape(shape[0], -1)
    expected = np.linalg.svd(weighted, compute_uv=False)
    np.testing.assert_allclose(scan.singular_values[:3], expected[:3], rtol=1e-4)
    np.testing.assert_allclose(scan.singular_values[3:6], expected[3:6], rtol=0.03)
    assert not scan._results


@pytest.mark.parametrize("correlated", [False, True])
def test_noise_level_matches_largest_singular_value_of_simulated_noise(correlated):
    autocorrelation = np.exp(-(np.arange(-7, 8) ** 2) / (4 * 4**2 / (8 * np.log(2))))
    correlation = (
        Correlation(np.array([1, 2 / 3, 1 / 6]), np.outer(autocorrelation, autocorrelation))
        if correlated
        else Correlation()
    )
    cubes = (
        get_data(simulate.pure_noise((64, 40, 40), seed, correlated=correlated).cube)
        for seed in range(8)
    )
    spectral_norms = [np.linalg.norm(cube.reshape(64, -1) / 0.25, 2) for cube in cubes]
    level = compute_noise_level(
        Noise(
            PixelMask(np.ones((40, 40), bool)),
            np.ones(1600),
            np.ones(64),
            np.ones(64, bool),
            correlation=correlation,
        )
    )
    assert np.mean(spectral_norms) == pytest.approx(level.edge, rel=0.05)
    assert max(spectral_norms) < level.threshold


def test_blanks_voxel_noise_and_bright_lines_do_not_increase_rank():
    scene = simulate.survey((96, 40, 40), components=3, noise="voxel", blanks=0.02)
    bright_data = get_data(scene.cube) + 300 * np.tensordot(scene.spectra.T, scene.weights, 1)
    assert scan_ranks(make_cube_like(scene.cube, bright_data), noise=scene.noise).rank == 3


def test_spikes_do_not_increase_rank(small_scene):
    data = get_data(small_scene.cube)
    data[[9, 30, 70], [3, 8, 12], [5, 6, 20]] += 25
    cube = make_cube_like(small_scene.cube, data)
    scan = scan_ranks(cube, robust=True)
    assert scan.rank == 3 == scan_ranks(cube).rank and scan.compare([3])["structure"][0] < 1.1


def test_thumbprint_scan_reproduces_published_rank():
    cube = simulate.thumbprint(seed=4).cube
    scan = scan_ranks(cube)
    assert scan.rank == scan.above_line == cube.pmf().rank == 4 and "rank: 4" in repr(scan)
    assert scan.line[0] < scan.singular_values[3]
    table = scan.table
    assert table["rank"].tolist() == [1, 2, 3, 4, 5] and (np.diff(table["chi2"]) < 0).all()
    assert table["structure"][2] > 2 and table["structure"][3] < 1.1
    assert scan[4] is scan[4] and scan[4].chi2 == pytest.approx(cube.pmf(4).chi2, rel=1e-5)
    assert scan.lineage([4, 3])["parent"][3:].tolist() == [0, 1, 1, 2]
    with pytest.raises(ValueError, match="empty"):
        scan.compare([])


def test_pure_noise_is_reported_and_raises_no_signal_error():
    cube = simulate.pure_noise((48, 24, 24)).cube
    assert "nothing stands above" in repr(scan_ranks(cube))
    with pytest.raises(NoSignalError, match="give a rank"):
        cube.pmf()


def test_scree_line_fit_counts_many_factors():
    boost = np.append(np.linspace(30, 3, 14), np.ones(86))
    singular_values = np.exp(-0.01 * np.arange(100)) * boost
    level = NoiseLevel(1, 1.1, 1.2)
    subsets = singular_values, singular_values[:3]
    assert [fit_scree_line(SingularSpectrum(subset, level))[1] for subset in subsets] == [14, 0]
