"""Simulated cubes with known ground truth, for examples and tests.

Unless a function states otherwise, line centres and widths are in channels of 0.2 km/s. A *random
field* is white noise smoothed by a Gaussian whose sigma is a twelfth of the map, and normalized to
zero mean and unit variance. *Correlated* noise is smoothed by a beam of 4 pixels FWHM and by a
Hanning window, and then rescaled to its nominal standard deviation.

Examples
--------
>>> scene = spectral_pmf.simulate.blend(seed=1, correlated=True)
>>> scene.cube.shape, scene.spectra.shape, scene.weights.shape
((128, 64, 64), (3, 128), (3, 64, 64))
"""

from ._fixed_profiles import blend, faint, floor, pure_noise, survey, thumbprint
from ._multiplets import ammonia, hyperfine, optical
from ._scene import Scene
from ._shifted_profiles import gradient, line_scene

__all__ = [
    "Scene",
    "ammonia",
    "blend",
    "faint",
    "floor",
    "gradient",
    "hyperfine",
    "line_scene",
    "optical",
    "pure_noise",
    "survey",
    "thumbprint",
]
