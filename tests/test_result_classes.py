"""PMFResult and DopplerResult: their attributes, and the options that a fit does not use."""

import pickle

import pytest
from helpers import KMS

from spectral_pmf import DopplerResult, PMFResult
from spectral_pmf.exceptions import PMFWarning


def test_result_class_survives_file_pickle_threshold_and_projection(
    doppler_result, doppler_scene, small_result, small_scene
):
    cases = (doppler_result, doppler_scene, DopplerResult), (small_result, small_scene, PMFResult)
    for result, scene, expected_class in cases:
        result.write("fit.fits", overwrite=True)
        derived = [reader.read("fit.fits") for reader in (PMFResult, DopplerResult)]
        derived += [pickle.loads(pickle.dumps(result)), result.with_threshold(5)]
        derived.append(result.project(scene.cube))
        assert {type(item) for item in (result, *derived)} == {expected_class}


def test_completion_lists_only_attributes_that_work(doppler_result, small_result):
    for result in (doppler_result, small_result):
        assert all(hasattr(result, name) for name in dir(result) if not name.startswith("_"))
    assert set(dir(doppler_result)) >= {"sources", "velocity_maps", "width_maps", "table"}
    assert not set(dir(doppler_result)) & {"rotate", "refit", "opacity_maps", "line_ratio"}
    assert {"rotate", "refit"} <= set(dir(small_result))
    assert not set(dir(small_result)) & {"sources", "velocity_maps", "line_ratio"}


def test_missing_attribute_error_names_the_required_option(doppler_result, small_result):
    with pytest.raises(AttributeError, match="doppler=True"):
        _ = small_result.sources
    with pytest.raises(AttributeError, match="opacity=True"):
        _ = doppler_result.opacity_maps
    with pytest.raises(AttributeError, match="no attribute 'tabel'"):
        _ = small_result.tabel


@pytest.mark.parametrize("options", [{"rank": 1, "doppler": True}, {"guess": [0] * KMS}])
def test_ignored_starts_option_warns(small_scene, options):
    with pytest.warns(PMFWarning, match="ignores starts=3"):
        small_scene.cube.pmf(starts=3, **options)
