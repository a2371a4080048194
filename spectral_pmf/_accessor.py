"""The ``cube.pmf`` method. No other module modifies spectral-cube's classes."""

from typing import Any

from spectral_cube.spectral_cube import BaseSpectralCube

lazy from ._api import pmf


class _LazyPMFMethod:
    """A descriptor that exposes `spectral_pmf.pmf` as a method, and imports it on first access.

    It returns the function itself, so that the method has the same signature and docstring.
    """

    def __get__(self, cube: Any, owner: type | None = None) -> Any:
        return pmf if cube is None else pmf.__get__(cube)


def attach_pmf_method() -> None:
    """Add the ``pmf`` method to all four cube classes.

    It is set on their base class, since varying-resolution cubes do not derive from SpectralCube.
    """
    BaseSpectralCube.pmf = _LazyPMFMethod()
