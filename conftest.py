"""Fixtures shared by the tests and by the doctests in the manual and docstrings."""

import matplotlib
import numpy as np
import pytest
from astropy import units as u
from matplotlib import pyplot as plt

import spectral_pmf

matplotlib.use("agg")


@pytest.fixture(scope="session")
def populate_doctest_namespace(doctest_namespace):
    """Define the modules and results that doctests use without importing or computing them."""
    doctest_namespace.update(
        np=np,
        u=u,
        spectral_pmf=spectral_pmf,
        result=spectral_pmf.simulate.blend().cube.pmf(3),
        scan=spectral_pmf.scan_ranks(spectral_pmf.simulate.thumbprint().cube),
    )


@pytest.fixture(autouse=True)
def isolate_test(request, tmp_path, monkeypatch):
    """Run each test in a temporary working directory, and close its figures afterwards."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("populate_doctest_namespace")
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")
