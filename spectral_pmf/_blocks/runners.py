"""Execution of functions on cached or streamed blocks, in the threads of this process."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, reduce
from itertools import pairwise
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

from .._runtime import with_progress
from .._typing import Array

# Size of the thread pool: the cores that this process may use.
THREAD_COUNT: int = CPU_COUNT
# A pass over more blocks than this is slow enough to need a progress bar.
MAX_SILENT_BLOCKS = 64


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the thread pool of ``process_id``. A pool inherited through a fork would deadlock."""
    return ThreadPoolExecutor(THREAD_COUNT, "spectral_pmf")


def map_in_threads(
    function: Callable[[Any], Any], items: Sequence[Any], max_tasks: float = np.inf
) -> Iterator[Any]:
    """Yield ``function(item)`` for each of ``items`` in order, computed in the thread pool.

    At most ``max_tasks`` items, and at most four per thread, are pending at any time.
    """
    if min(len(items), THREAD_COUNT, max_tasks) <= 1:
        yield from map(function, items)
        return
    # If there are few items, the calling thread runs the first. Such items are likely to be short,
    # and waking a thread takes as long as running one.
    inline_count = int(len(items) <= min(THREAD_COUNT, max_tasks))
    pool = _get_thread_pool(os.getpid())
    lookahead = int(min(4 * THREAD_COUNT, max_tasks))
    pending = [pool.submit(function, item) for item in items[inline_count:lookahead]]
    try:
        yield from map(function, items[:inline_count])
        for index in range(inline_count, len(items)):
            result = pending.pop(0).result()
            if index + lookahead < len(items):
                pending.append(pool.submit(function, items[index + lookahead]))
            yield result
    finally:
        for future in pending:
            future.cancel()


def add_results(left: Any, right: Any) -> Any:
    """Add two numbers or arrays, or two named tuples recursively, field by field."""
    return type(left)(*map(add_results, left, right)) if isinstance(left, tuple) else left + right


@dataclass
class WarmStart:
    """The state of a block that persists when its data are reloaded. Losing it costs only time."""

    amplitudes: Array | None = None  #: (size, pixels) amplitudes of the last iteration
    pixel_squares: Array | None = None  #: (pixels,) weighted sums of squares of the data


@dataclass(eq=False)
class BlockCacheEntry:
    """The loader of one block, with its warm start and, if it is cached, the loaded block."""

    load: Callable[[], Any]  #: returns a `Block`, or an array of raw data
    is_cached: bool  #: whether to store the block after loading it
    block: Any = None
    warm_start: WarmStart = field(default_factory=WarmStart)

    def run(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """Return ``function(block, *args, **kwargs)``, loading the block unless it is stored."""
        block = self.block
        if block is None:
            block = self.load()
            if hasattr(block, "warm_start"):
                block.warm_start = self.warm_start
            if self.is_cached:
                self.block = block
        return function(block, *args, **kwargs)


@dataclass(eq=False)
class Blocks:
    """A (channels, pixels) matrix, partitioned into blocks of pixels on which functions are run.

    `map`, `sum` and `gather` call ``function(block, *args, **kwargs)`` for each block, where
    ``kwargs`` holds the block's slice of each ``per_pixel`` argument. Such an argument is an array
    with the pixels on its last axis, or has a method ``select_pixels(span)``.
    """

    entries: list[BlockCacheEntry]  #: the blocks, in the order of their pixels
    sizes: Sequence[int]  #: number of pixels in each block
    progress: bool = False  #: whether to show a progress bar during a long pass
    max_tasks: float = np.inf  #: maximum number of blocks that are processed concurrently

    def __post_init__(self) -> None:
        edges = np.cumsum([0, *self.sizes])
        self.spans = [slice(*pair) for pair in pairwise(edges)]
        self.n_pixels = int(edges[-1])

    @classmethod
    def from_block(cls, block: Any) -> Blocks:
        """Wrap a single `Block` that is already in memory, sharing its warm start."""
        entry = BlockCacheEntry(lambda: block, is_cached=True, warm_start=block.warm_start)
        return cls([entry], [len(block.sigma)])

    def map(self, function: Callable[..., Any], *args: Any, **per_pixel: Any) -> Iterator[Any]:
        """Return an iterator over the result of ``function`` for each block, in order."""
        results = self._run(function, args, per_pixel)
        should_show = self.progress and len(self.entries) > MAX_SILENT_BLOCKS
        return iter(with_progress(results, "Reading", should_show, len(self.entries)))

    def sum(self, function: Callable[..., Any], *args: Any, **per_pixel: Any) -> Any:
        """Return the sum of ``function`` over the blocks. Named tuples are added field by field."""
        return reduce(add_results, self.map(function, *args, **per_pixel))

    def gather(self, function: Callable[..., Any], *args: Any, **per_pixel: Any) -> list[Array]:
        """Concatenate the results of ``function``, tuples of (..., pixels) arrays, over the blocks.

        The list has one array for each element of those tuples.
        """
        if len(self.entries) == 1:
            return list(next(self.map(function, *args, **per_pixel)))
        outputs: list[Array] = []
        for arrays, span in zip(self.map(function, *args, **per_pixel), self.spans):
            outputs = outputs or [np.empty((*a.shape[:-1], self.n_pixels), a.dtype) for a in arrays]
            for output, array in zip(outputs, arrays):
                output[..., span] = array
        return outputs

    def _split_kwargs(self, per_pixel: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the keyword arguments of each block: its slice of each value in ``per_pixel``."""

        def select_span(value: Any, span: slice) -> Any:
            return value[..., span] if isinstance(value, np.ndarray) else value.select_pixels(span)

        items = per_pixel.items()
        return [{name: select_span(value, span) for name, value in items} for span in self.spans]

    def _run(self, function: Callable[..., Any], args: tuple, per_pixel: dict) -> Iterator[Any]:
        """Return an iterator over each block's result of ``function``, computed in threads."""
        jobs = list(zip(self.entries, self._split_kwargs(per_pixel)))
        return map_in_threads(lambda job: job[0].run(function, args, job[1]), jobs, self.max_tasks)
