"""Simulated scenes and their fits, computed once per test run."""

import pytest

from spectral_pmf import simulate


@pytest.fixture(scope="session")
def scene():
    """Return a scene with three blended lines."""
    return simulate.blend(seed=3)


@pytest.fixture(scope="session")
def blend_result(scene):
    """Return the rank-3 fit of the blended scene."""
    return scene.cube.pmf(3)


@pytest.fixture(scope="session")
def small_scene():
    """Return a scene of 96 channels and 18 x 26 pixels with three bright lines."""
    return simulate.survey((96, 18, 26), seed=2, components=3, noise="uniform")


@pytest.fixture(scope="session")
def small_result(small_scene):
    """Return the rank-3 fit of the small scene."""
    return small_scene.cube.pmf(3)


@pytest.fixture(scope="session")
def doppler_scene():
    """Return a scene of 40 x 40 pixels with two components that have velocity gradients."""
    return simulate.gradient(seed=1, size=40)


@pytest.fixture(scope="session")
def doppler_result(doppler_scene):
    """Return the two-component Doppler fit of the scene with velocity gradients."""
    return doppler_scene.cube.pmf(2, doppler=True)
