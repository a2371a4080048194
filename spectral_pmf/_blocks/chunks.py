"""Partitioning of a cube into chunks of rows, and caching of its blocks within a memory budget."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._runtime import get_available_memory
from .._typing import Array
from .baseline import Baseline
from .chunk_reader import ChunkReader, DeferredRead
from .cluster import ClusterBlocks, wait_for_workers
from .runners import BlockCacheEntry, Blocks

# This budget keeps a fit of any size well within a laptop's memory.
DEFAULT_MEMORY_BYTES = 600e6

# No chunk size depends on the core count, so that the order of summation is the same everywhere.
# Below this size, a second thread costs more than it saves.
MIN_CHUNK_VOXELS = 2**17
# In this range, a block stays in the CPU cache for both halves of an alternating step.
IN_MEMORY_CHUNK_VOXELS = 2**19, 2**20
# At this size, the contiguous runs in each channel are long enough for efficient disk reads.
STREAMED_CHUNK_VOXELS = 2**21

# Approximate size of the data that are sent to a worker at once, so that no message is huge.
SCATTER_BATCH_VOXELS = 2**26
# Number of temporary copies of its chunk that a running thread has.
WORKING_COPIES = 3
# Fraction of the budget for those temporary copies.
WORKING_MEMORY_FRACTION = 0.25
# Fraction of a worker's memory for cached blocks, because dask spills to disk from 60%.
WORKER_CACHE_FRACTION = 0.3
# Caching a smaller fraction of the blocks would fill the budget and save little time.
MIN_CACHED_FRACTION = 0.25


class MemoryRequirement(NamedTuple):
    """The memory that a model needs in addition to the data."""

    bytes_per_pixel: float = 0  #: size of the model's maps, whether or not blocks are cached
    block_copies: int = 1  #: number of copies of each cached block
    #: Number of bins in the detection. By default it is faster than an NMF fit of a small cube.
    detection_bins: float = 2**17


DEFAULT_REQUIREMENT = MemoryRequirement()


@dataclass(frozen=True)
class Resources:
    """The computing resources that a call may use."""

    memory: float = DEFAULT_MEMORY_BYTES  #: budget in bytes
    client: Any = None  #: `distributed.Client`, or None to use local threads
    progress: bool = True  #: whether to show progress bars

    def check_memory(self, n_pixels: int, requirement: MemoryRequirement) -> None:
        """Raise MemoryError if the ``requirement`` of ``n_pixels`` exceeds the available memory."""
        required_bytes = n_pixels * requirement.bytes_per_pixel
        if required_bytes > (available_bytes := get_available_memory()):
            raise MemoryError(
                f"The maps of this fit over {n_pixels:,} pixels need {required_bytes / 1e9:,.1f} "
                f"GB, and {available_bytes / 1e9:.1f} GB are free. Fit a part of the map (slice "
                "the cube), bin its pixels, or lower rank."
            )

    def limit_chunk_voxels(self, max_voxels: int) -> int:
        """Return the chunk size, at most ``max_voxels``, at which two threads fit in the budget."""
        working_bytes = WORKING_MEMORY_FRACTION * self.memory
        return int(np.clip(working_bytes / (2 * WORKING_COPIES * 4), 1, max_voxels))


class Chunks:
    """A cube partitioned into chunks of rows, from which `Blocks` are built.

    Parameters
    ----------
    reader : ChunkReader
        The reader of the cube.
    resources : Resources
        The memory budget and the dask client, which determine the chunk size.
    requirement : MemoryRequirement, optional
        The memory to reserve for the model.
    use_cache : bool, optional
        Whether to read the cube only once for all passes, if it fits in the budget.
    """

    def __init__(
        self,
        reader: ChunkReader,
        resources: Resources,
        requirement: MemoryRequirement = DEFAULT_REQUIREMENT,
        use_cache: bool = False,
    ) -> None:
        n_channels, n_rows, n_columns = reader.shape
        n_voxels = n_channels * n_rows * n_columns
        if 4 * n_voxels < resources.memory:
            chunk_voxels = int(np.clip(n_voxels // 16, *IN_MEMORY_CHUNK_VOXELS))
        else:
            chunk_voxels = STREAMED_CHUNK_VOXELS * (4 if reader.is_expensive else 1)
        n_workers = 2 if resources.client is None else len(wait_for_workers(resources.client))
        n_chunks = -(-n_voxels // resources.limit_chunk_voxels(chunk_voxels))
        n_chunks = max(n_chunks, min(n_workers, n_voxels // MIN_CHUNK_VOXELS))
        # Round up to a multiple of n_workers, for load balance.
        n_chunks = min(n_rows, n_chunks + (-n_chunks % n_workers if n_chunks > n_workers else 0))
        edges = np.linspace(0, n_rows, n_chunks + 1).astype(int)
        self.rows = [slice(int(start), int(stop)) for start, stop in pairwise(edges)]
        self.reader = reader
        self.resources = resources
        self.requirement = requirement
        self.fill_value: float | None = None
        self.baseline: Baseline | None = None
        row_bytes = reader.dtype.itemsize * n_channels * n_columns
        task_bytes = WORKING_COPIES * row_bytes * -(-n_rows // n_chunks)
        self.max_tasks = max(round(WORKING_MEMORY_FRACTION * resources.memory / task_bytes), 2)
        model_bytes = n_rows * n_columns * requirement.bytes_per_pixel
        self.cache_bytes = resources.memory - model_bytes - 2 * task_bytes
        use_cache &= row_bytes * n_rows < self.cache_bytes and resources.client is None
        self.cache: dict[int, Array] | None = {} if use_cache else None

    def with_cleaning(self, fill_value: float | None, baseline: Baseline | None = None) -> Chunks:
        """Return a copy whose reads replace ``fill_value`` by NaN and subtract ``baseline``."""
        chunks = copy(self)
        chunks.fill_value = fill_value
        chunks.baseline = baseline if baseline and baseline.size else None
        return chunks

    def build_raw_blocks(self, pixels: Array) -> Blocks:
        """Return blocks of unscaled data in the (rows, columns) mask ``pixels``, for a single pass.

        Each block is a (channels, pixels) array that may be cached, and must not be modified.
        """
        return self.build_blocks(pixels, lambda read, span: read, is_raw=True)

    def read_pixels(self, pixels: Array) -> Array:
        """Return a new (channels, pixels) array of the data in the small map mask ``pixels``."""
        return np.hstack(list(self.build_raw_blocks(pixels).map(np.asarray)))

    def build_blocks(
        self,
        pixels: Array,
        make_loader: Callable[[DeferredRead, slice], Callable[[], Any]],
        bytes_per_pixel: float = np.inf,
        is_raw: bool = False,
    ) -> Blocks:
        """Return one lazily loaded block per chunk, and cache as many as the budget allows.

        Parameters
        ----------
        pixels : ndarray
            The (rows, columns) mask of the pixels to read. Chunks without any are skipped.
        make_loader : callable
            Given a chunk's `DeferredRead` and its slice of the pixel axis, returns a function
            without arguments that loads the block.
        bytes_per_pixel : float, optional
            The memory that a loaded block takes per pixel. By default no block is cached.
        is_raw : bool, optional
            Whether the blocks are the unmodified data, for a single pass.
        """
        reads = [self._make_read(rows, pixels, is_raw) for rows in self.rows if pixels[rows].any()]
        sizes = [int(np.count_nonzero(read.pixels)) for read in reads]
        ends = np.cumsum(sizes)
        # Data that only this process can read are not worth sending to workers for a single pass.
        client = None if is_raw and not self.reader.is_portable else self.resources.client
        cache_bytes = self.cache_bytes
        if client is not None:
            limits = (worker["memory"] for worker in wait_for_workers(client).values())
            cluster_bytes = sum(limit or self.resources.memory for limit in limits)
            cache_bytes = WORKER_CACHE_FRACTION * cluster_bytes
        total_bytes = ends[-1] * bytes_per_pixel * self.requirement.block_copies
        cached = _select_cached_blocks(len(sizes), cache_bytes / total_bytes)
        entries = [
            BlockCacheEntry(make_loader(read, slice(end - size, end)), is_cached)
            for read, size, end, is_cached in zip(reads, sizes, ends, cached)
        ]
        if client is None:
            return Blocks(entries, sizes, self.resources.progress, self.max_tasks)
        n_voxels = ends[-1] * self.reader.shape[0]
        min_shards = 1 if self.reader.is_portable else n_voxels // SCATTER_BATCH_VOXELS
        return ClusterBlocks(client, min_shards, entries, sizes, self.resources.progress)

    def _make_read(self, rows: slice, pixels: Array, is_raw: bool) -> DeferredRead:
        """Return the read of the map mask ``pixels`` in ``rows``. If ``is_raw``, it is cached."""
        baseline = self.baseline and self.baseline.select_rows(rows)
        selection = self.reader, rows, pixels[rows].ravel()
        return DeferredRead(*selection, self.fill_value, self.cache, not is_raw, baseline)


def _select_cached_blocks(n_blocks: int, fraction: float) -> Sequence[bool]:
    """Return a mask that selects ``fraction`` of ``n_blocks``, or none if that fraction is small.

    The selected blocks are evenly spaced, so that every worker caches the same number.
    """
    fraction *= fraction > MIN_CACHED_FRACTION
    return list(np.diff(np.floor(np.arange(n_blocks + 1) * np.clip(fraction, 0, 1))) > 0)
