"""The warning and exception classes of this package."""

from astropy.units import UnitsError
from astropy.utils.exceptions import AstropyUserWarning

__all__ = [
    "ConvergenceWarning",
    "HeaderWarning",
    "ModelWarning",
    "NoSignalError",
    "NoiseEstimationError",
    "NoiseWarning",
    "PMFWarning",
    "UnitMismatchError",
]


class PMFWarning(AstropyUserWarning):
    """Base class of this package's warnings."""


class ConvergenceWarning(PMFWarning):
    """The fit had not converged when it reached ``max_iter``."""


class HeaderWarning(PMFWarning):
    """A header is ambiguous or incomplete, so a value had to be assumed."""


class NoiseWarning(PMFWarning):
    """The supplied ``noise`` is inconsistent with the scatter of the data."""


class ModelWarning(PMFWarning):
    """A sum of non-negative line profiles does not describe these data well."""


class NoiseEstimationError(ValueError):
    """The noise cannot be estimated from these data, and must be supplied as ``noise``."""


class NoSignalError(ValueError):
    """No ``rank`` was given, and the cube has no significant signal."""


class UnitMismatchError(UnitsError, ValueError):
    """A quantity is in a unit that is incompatible with the cube."""
