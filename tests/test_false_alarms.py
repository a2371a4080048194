"""The detection threshold: false_alarm_rate, and the effect of negative features."""

import numpy as np
import pytest
from helpers import draw_noise, make_gaussian, make_kelvin_cube
from scipy import ndimage

from spectral_pmf._cli import main

SHAPE = 64, 48, 48


@pytest.mark.parametrize(("beam", "hanning"), [(0, False), (3, True)])
def test_false_source_count_follows_false_alarm_rate(beam, hanning):
    cubes = [make_kelvin_cube(draw_noise(SHAPE, seed, beam, hanning)) for seed in range(12)]

    def count_false_sources(**options):
        results = (cube.pmf(1, starts=1, max_iter=20, tolerance=0.1, **options) for cube in cubes)
        return np.mean([ndimage.label(result.signal_mask())[1] for result in results])

    assert count_false_sources() == 0
    assert 0.2 * 2 < count_false_sources(false_alarm_rate=2) < 1.3 * 2


def test_absorber_does_not_raise_the_threshold_elsewhere():
    shape = 64, 96, 96
    source = make_gaussian(1, 20, 3, (20, 20), 2, shape)
    source *= 10 / np.linalg.norm(source)  # the matched-filter signal-to-noise ratio
    absorber = make_gaussian(-15, 44, 3, (70, 70), 1.5, shape)
    for seed in range(3):
        cube = make_kelvin_cube(source + absorber + draw_noise(shape, seed))
        assert cube.pmf(1, baseline=None).signal_mask()[20, 20, 20]


@pytest.mark.parametrize("rate", [0, -1, 1000, np.nan, "1", None])
def test_invalid_false_alarm_rate_raises_value_error(small_scene, rate):
    with pytest.raises(ValueError, match="false_alarm_rate"):
        small_scene.cube.pmf(2, false_alarm_rate=rate)


def test_command_passes_false_alarm_rate(small_scene, capsys):
    small_scene.cube.write("cube.fits")
    assert main(["fit", "cube.fits", "--false-alarm-rate", "1"]) == 0
    assert main(["scan", "cube.fits", "--false-alarm-rate", "0"]) == 1
    assert "false_alarm_rate" in capsys.readouterr().err
