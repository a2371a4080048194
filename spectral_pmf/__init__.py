"""Positive Matrix Factorization of spectral cubes.

Importing this package gives every spectral-cube class a ``pmf`` method.
"""

lazy from importlib.metadata import version

from . import _accessor, exceptions

# These imports are lazy, because numba alone would add half a second to the import time.
lazy from . import constraints, simulate
lazy from ._api import estimate_noise, pmf, scan_ranks
lazy from ._factorize import Factorization, factorize
lazy from ._io.noise_model import NoiseModel
lazy from ._io.open_cube import read_cube
lazy from ._products.kinematics import GradientTest, VelocityGradient
lazy from ._products.lines import LineRatio
lazy from ._results.doppler_result import DopplerResult
lazy from ._results.result import PMFResult
lazy from ._results.scan import RankScan
lazy from ._results.uncertainty import FactorErrors, RotationRange

__all__ = [
    "DopplerResult",
    "FactorErrors",
    "Factorization",
    "GradientTest",
    "LineRatio",
    "NoiseModel",
    "PMFResult",
    "RankScan",
    "RotationRange",
    "VelocityGradient",
    "constraints",
    "estimate_noise",
    "exceptions",
    "factorize",
    "pmf",
    "read_cube",
    "scan_ranks",
    "simulate",
]


def __getattr__(name: str) -> str:
    """Look up ``__version__`` on demand, in the metadata of the installed distribution."""
    if name == "__version__":
        return version("spectral-pmf")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    """List only the public names, for tab completion."""
    return [*__all__, "__version__"]


_accessor.attach_pmf_method()
