"""Test ``factorize``, the weighted non-negative factorization of a plain matrix."""

import sys

import numpy as np
import pytest
from astropy import units as u
from helpers import compute_cosines
from scipy.optimize import nnls

from spectral_pmf import _runtime, factorize
from spectral_pmf._blocks import runners
from spectral_pmf.exceptions import ConvergenceWarning

ERROR_KINDS = ["uniform", "rows", "columns", "elements", "few blanks", "many blanks"]


def make_problem(seed, error_kind="elements", n_rows=60, n_columns=25, rank=3):
    """Return the data X, their errors S, and the true factors G and F, with X = G F + noise."""
    rng = np.random.default_rng(seed)
    factor_shapes = (n_rows, rank), (rank, n_columns)
    G, F = (rng.random(shape) * (rng.random(shape) > 0.3) for shape in factor_shapes)
    error_shapes = {"rows": (n_rows, 1), "columns": (1, n_columns), "elements": (n_rows, n_columns)}
    S = 0.03 * rng.uniform(0.5, 2, error_shapes.get(error_kind, ()))
    X = G @ F + S * rng.standard_normal((n_rows, n_columns))
    X[rng.random(X.shape) < {"few blanks": 0.02, "many blanks": 0.2}.get(error_kind, 0)] = np.nan
    return X, S, G, F


def test_published_rank_one_example_is_factorized_exactly():
    X = np.array([[1, 2, 1], [2, 4, 2], [3, 6, 3], [2, 4, 2]])
    fit = factorize(X, 1, 1)
    np.testing.assert_allclose(3 * fit.G[:, 0], [1, 2, 3, 2], rtol=1e-13)
    np.testing.assert_allclose(fit.F[0] / 3, [1, 2, 1], rtol=1e-13)
    assert fit.converged and fit.chi2 < 1e-24


@pytest.mark.parametrize("error_kind", ERROR_KINDS)
@pytest.mark.parametrize("seed", range(2))
def test_each_factor_matches_nnls_given_the_other(seed, error_kind):
    X, S, _, _ = make_problem(seed, error_kind)
    fit = factorize(X, S, 3)
    inverse_sigma = np.isfinite(X) / S
    X = np.nan_to_num(X)
    G = [nnls(fit.F.T * w[:, None], x * w)[0] for x, w in zip(X, inverse_sigma)]
    F = [nnls(fit.G * w[:, None], x * w)[0] for x, w in zip(X.T, inverse_sigma.T)]
    np.testing.assert_allclose(fit.G, G, atol=1e-6)
    np.testing.assert_allclose(fit.F.T, F, atol=1e-4)
    assert fit.chi2 == pytest.approx(np.sum(((X - fit.G @ fit.F) * inverse_sigma) ** 2), rel=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_fit_is_invariant_to_scaling_and_permutation(seed):
    X, S, _, _ = make_problem(seed)
    rng = np.random.default_rng(seed)
    rows, columns = rng.permutation(len(X)), rng.permutation(X.shape[1])
    scale = 10 ** rng.uniform(-20, 12) * np.outer(*(rng.uniform(0.3, 3, size) for size in X.shape))
    reference = factorize(X, S, 3)
    transformed = factorize(*((scale * matrix)[rows][:, columns] for matrix in (X, S)), 3)
    assert transformed.chi2 == pytest.approx(reference.chi2, rel=1e-6)
    model = transformed.G @ transformed.F / scale[rows][:, columns]
    np.testing.assert_allclose(model, (reference.G @ reference.F)[rows][:, columns], atol=2e-3)


@pytest.mark.parametrize("seed", range(3))
def test_all_masking_methods_agree_and_ignore_masked_values(seed):
    X, S, _, _ = make_problem(seed)
    is_masked = np.random.default_rng(seed).random(X.shape) < 0.1
    is_masked[4] = is_masked[:, 7] = True
    corrupted = np.where(is_masked, 1e6, X)
    fits = [
        factorize(np.where(is_masked, np.nan, X), S, 3),
        factorize(np.ma.array(corrupted, mask=is_masked), S, 3),
        factorize(corrupted, np.where(is_masked, np.inf, S), 3),
        factorize(corrupted, np.where(is_masked, 0, S), 3),
    ]
    for fit in fits:
        assert fit.chi2 == pytest.approx(fits[0].chi2, rel=1e-6)
        assert not fit.G[4].any() and not fit.F[:, 7].any()


def test_weighting_recovers_factors_under_heteroscedastic_noise():
    X, _, _, F = make_problem(0, "uniform", n_rows=200)
    S = np.where(np.arange(200) < 20, 10, 0.03)[:, None]
    X += S * np.random.default_rng(1).standard_normal(X.shape)
    F = F[np.argsort(F @ np.arange(25) / F.sum(1))]
    assert compute_cosines(factorize(X, S, 3).F, F).min() > 0.99
    assert compute_cosines(factorize(X, 1, 3).F, F).min() < 0.9


def test_read_only_float32_and_quantity_inputs_give_same_chi2():
    X, S, _, _ = make_problem(0)
    expected = factorize(X, S, 3).chi2
    read_only = X.astype(">f4")
    read_only.flags.writeable = False
    assert factorize(read_only, S, 3).chi2 == pytest.approx(expected, rel=1e-4)
    assert factorize(X * u.K, 1000 * S * u.mK, 3).chi2 == pytest.approx(expected)
    np.testing.assert_array_equal(read_only, X.astype("f4"))


def test_noise_free_float32_data_are_solved_in_float64():
    _, _, G, F = make_problem(0)
    fit = factorize((G @ F).astype("f4"), 1e-6, 3)
    np.testing.assert_allclose(fit.G @ fit.F, G @ F, atol=1e-4)


def test_negative_data_give_zero_model():
    fit = factorize(-np.ones((8, 5)), 1, 2)
    assert fit.chi2 == 40 and not (fit.G @ fit.F).any()


def test_zero_factor_is_reinitialized():
    X = np.kron(np.diag([100.0, 1, 1]), np.ones((5, 4)))
    assert factorize(X, 1, 3, starts=1).chi2 < 1e-6


@pytest.mark.parametrize("shape", [(4, 200), (9, 200), (50, 30), (2000, 64)])
@pytest.mark.parametrize("peak", [10, 100, 1e4])
def test_high_snr_or_small_fit_converges_in_few_iterations(shape, peak):
    line = peak * np.exp(-0.5 * ((np.arange(shape[1]) - 15) / 4) ** 2)
    for seed in range(3):
        X = (line + np.random.default_rng(seed).normal(size=shape)).astype("f4")
        assert factorize(X, 1, 1).iterations < 50


def test_reaching_max_iter_emits_convergence_warning():
    with pytest.warns(ConvergenceWarning, match="Raise max_iter") as caught:
        assert not factorize(*make_problem(0)[:2], 3, max_iter=1).converged
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("X", "S", "options", "message"),
    [
        (np.ones(4), 1, {}, "two dimensions"),
        (np.ones((4, 4)), np.ones(4), {}, "a row or one a column"),
        (np.ones((4, 3)), np.ones((3, 4)), {}, "expected a scalar"),
        (np.ones((4, 3)), -1, {}, "negative"),
        (np.ones((4, 3)), 0, {}, "Nothing to fit"),
        (np.full((4, 3), np.nan), 1, {}, "Nothing to fit"),
        (np.ones((4, 3)) * 1j, 1, {}, "Complex"),
        (np.ones((4, 3)), 1, {"tolerance": 2}, "tolerance"),
        (np.ones((4, 3)), 1, {"starts": 0}, "starts"),
    ],
)
def test_invalid_matrix_or_option_raises_error(X, S, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        factorize(X, S, 1, **options)


def test_keyboard_interrupt_cancels_pending_tasks():
    started = []

    def run_task(index):
        started.append(index)
        if index == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(runners.map_in_threads(run_task, range(10_000)))
    assert len(started) <= 5 + 4 * runners.THREAD_COUNT


def test_progress_bar_appears_only_after_delay_on_a_terminal(capsys, monkeypatch):
    X, S, _, _ = make_problem(0)
    monkeypatch.setattr(_runtime, "PROGRESS_DELAY_SECONDS", 1e6)
    factorize(X, S, 3)
    monkeypatch.setattr(_runtime, "PROGRESS_DELAY_SECONDS", 0)
    factorize(X, S, 3, progress=False)
    factorize(X, S, 3)  # stderr is not a terminal
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    factorize(X, S, 3, progress=False)
    assert capsys.readouterr().err == ""
    factorize(X, S, 3)
    assert "Fitting" in capsys.readouterr().err
