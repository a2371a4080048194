"""The solver fits any list of terms."""

import numpy as np
import pytest
from helpers import compute_cosines, get_data, make_cube_like
from scipy.optimize import lsq_linear

from spectral_pmf._blocks.chunks import DEFAULT_REQUIREMENT
from spectral_pmf._io.grid import Grid
from spectral_pmf._measure.finalize import finalize_segment
from spectral_pmf._nmf.model import NMFModel
from spectral_pmf._observation import Observation
from spectral_pmf._prepare import DatasetOptions, prepare_dataset
from spectral_pmf._solver.baseline_term import BaselineTerm
from spectral_pmf._solver.loop import ConvergenceCriterion, minimize_chi2
from spectral_pmf._solver.terms import Model


def make_offset_term(n_channels):
    return BaselineTerm(np.ones((1, n_channels)), np.ones(n_channels, bool), np.zeros(1))


def fit_terms(cube, terms, sigma, memory=None):
    observation = Observation.from_options(cube, memory)
    dataset = prepare_dataset(
        observation, Grid.from_cube(cube), DEFAULT_REQUIREMENT, DatasetOptions(sigma, baseline=None)
    )
    optimum = minimize_chi2(dataset.blocks, dataset.noise, Model(terms), ConvergenceCriterion())
    return finalize_segment(dataset.blocks, dataset, optimum)


def test_two_terms_reach_the_chi2_of_one_combined_term(small_scene, small_result):
    spectra = small_scene.spectra.astype("f4")
    fit = fit_terms(
        small_scene.cube, (NMFModel(spectra[:1]), NMFModel(spectra[1:])), small_result.noise
    )
    assert fit.chi2.sum() == pytest.approx(small_result.chi2, rel=1e-4)


@pytest.mark.parametrize("blank_fraction", [0, 0.02, 0.2])
def test_unconstrained_term_matches_bounded_least_squares(
    small_scene, small_result, blank_fraction
):
    rng = np.random.default_rng(0)
    data = (get_data(small_scene.cube) + rng.normal(size=(18, 26))).astype("f4")
    data[rng.random(data.shape) < blank_fraction] = np.nan
    terms = NMFModel(np.roll(small_scene.spectra, 1, 1).astype("f4")), make_offset_term(96)
    fit = fit_terms(make_cube_like(small_scene.cube, data), terms, small_result.noise, memory=4e5)
    # The mean of a spectrum is degenerate with the offset.
    actual, expected = (F - F.mean(1, keepdims=True) for F in (fit.spectra, small_scene.spectra))
    assert compute_cosines(actual, expected).min() > 0.95
    design, bounds = np.vstack([fit.spectra, np.ones(96)]).T, ([0, 0, 0, -np.inf], np.inf)
    for i, spectrum in list(enumerate(data.reshape(96, -1).T))[::40]:
        is_valid = np.isfinite(spectrum)
        reference = lsq_linear(design[is_valid], spectrum[is_valid], bounds, "bvls").x
        np.testing.assert_allclose(fit.all_amplitudes[:, i], reference, atol=0.02)


def test_unconstrained_term_is_solved_with_a_doppler_model(doppler_scene, doppler_result):
    offsets = np.random.default_rng(0).normal(size=(40, 40))
    cube = make_cube_like(doppler_scene.cube, (get_data(doppler_scene.cube) + offsets).astype("f4"))
    fit = fit_terms(cube, (doppler_result._fit.term, make_offset_term(128)), doppler_result.noise)
    assert doppler_result.chi2 - fit.chi2.sum() == pytest.approx(offsets.size, rel=0.2)
    assert np.std(fit.all_amplitudes[2] - offsets.ravel()) < 1.3 * 0.15 / np.sqrt(128)
