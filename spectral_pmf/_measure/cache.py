"""Memoization of the measurements of an immutable fit."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate
from weakref import WeakKeyDictionary

type Measurement[F, **P, R] = Callable[Concatenate[F, P], R]


def cache_per_fit[F, **P, R](function: Measurement[F, P, R]) -> Measurement[F, P, R]:
    """Decorate ``function`` to cache its results for as long as its first argument exists."""
    caches: WeakKeyDictionary[Any, dict[tuple, R]] = WeakKeyDictionary()

    @wraps(function)
    def get_result(fit: F, /, *args: P.args, **kwargs: P.kwargs) -> R:
        cache = caches.setdefault(fit, {})
        if (key := (*args, *kwargs.items())) not in cache:
            cache[key] = function(fit, *args, **kwargs)
        return cache[key]

    return get_result
