"""Execution of functions on blocks that are stored on the workers of a dask.distributed cluster."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
lazy from distributed import KilledWorker
lazy from distributed.comm import CommClosedError

from .._runtime import serial_blas
from .runners import BlockCacheEntry, Blocks, add_results

# Limit on the attempts at one pass over the blocks. A worker may be lost during any attempt.
MAX_ATTEMPTS = 5
# Time to wait for the first worker of a cluster, because a batch queue takes minutes.
WORKER_TIMEOUT_SECONDS = 600


class Shard:
    """The blocks that one dask task processes. Their warm starts stay on its worker."""

    def __init__(self, entries: list[BlockCacheEntry]) -> None:
        self.entries = entries


class _Job:
    """The arguments of a call on a shard, in an object that dask does not search for tasks."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


def run_shard(shard: Shard, job: _Job) -> list[Any]:
    """Run ``job`` on each block of ``shard``; return a list of the results, or of their sum."""
    function, args, block_kwargs, should_sum = job.arguments
    with serial_blas:
        pairs = zip(shard.entries, block_kwargs)
        results = (entry.run(function, args, kwargs) for entry, kwargs in pairs)
        return [reduce(add_results, results)] if should_sum else list(results)


def wait_for_workers(client: Any) -> dict[str, dict[str, Any]]:
    """Wait until the dask ``client`` has a running worker, and return `_list_workers` of it."""
    if workers := _list_workers(client):
        return workers
    # An adaptive cluster starts workers only when it has a task.
    client.submit(int, pure=False).result(timeout=WORKER_TIMEOUT_SECONDS)
    return _list_workers(client)


def _list_workers(client: Any) -> dict[str, dict[str, Any]]:
    """Return the thread count and the memory limit in bytes of each running worker, by address."""
    return client.run_on_scheduler(
        lambda dask_scheduler: {
            address: {"threads": worker.nthreads, "memory": worker.memory_limit}
            for address, worker in dask_scheduler.workers.items()
            if worker in dask_scheduler.running
        }
    )


class ClusterBlocks(Blocks):
    """Blocks on a cluster. Each is sent to a worker once, and again only if that worker is lost.

    The blocks are grouped into one `Shard` per thread of the dask ``client``, or into
    ``min_shards`` if that is more. ``args`` are the arguments of `Blocks`.
    """

    def __init__(self, client: Any, min_shards: int, *args: Any) -> None:
        super().__init__(*args)
        self.client = client
        n_threads = sum(worker["threads"] for worker in wait_for_workers(client).values())
        n_shards = min(len(self.entries), max(n_threads, min_shards))
        self.groups = np.array_split(np.arange(len(self.entries)), n_shards)  # block indices
        self.shards: dict[int, Any] = {}  # futures of the scattered shards, by index

    def sum(self, function: Callable[..., Any], *args: Any, **per_pixel: Any) -> Any:
        """Return the sum of ``function`` over the blocks, adding within each shard first."""
        return reduce(add_results, self._run(function, args, per_pixel, should_sum=True))

    def _run(
        self, function: Callable[..., Any], args: tuple, per_pixel: dict, should_sum: bool = False
    ) -> Iterator[Any]:
        """Run ``function`` on the workers, and retry the shards of any worker that is lost.

        The iterator has one result per block, or one per shard if ``should_sum`` is True.
        """
        block_kwargs = self._split_kwargs(per_pixel)
        results: dict[int, list[Any]] = {}
        for attempt in range(1, MAX_ATTEMPTS + 1):
            tasks = {}
            try:
                self._scatter_missing_shards()
                for index, shard in self.shards.items():
                    if index not in results:
                        kwargs = [block_kwargs[i] for i in self.groups[index]]
                        job = _Job(function, args, kwargs, should_sum)
                        # dask runs the task where the shard is, even after its worker has retired.
                        tasks[index] = self.client.submit(run_shard, shard, job, pure=False)
                for index, task in tasks.items():
                    results[index] = task.result()
                break
            # A KeyError names a worker that left while its shard was being sent.
            except CancelledError, KilledWorker, CommClosedError, TimeoutError, KeyError:
                if attempt == MAX_ATTEMPTS:
                    raise
                self._drop_lost_shards()
        return chain.from_iterable(results[index] for index in range(len(self.groups)))

    def _scatter_missing_shards(self) -> None:
        """Send each shard that is not on the cluster to a worker, in round-robin order."""
        missing = [index for index in range(len(self.groups)) if index not in self.shards]
        workers = sorted(wait_for_workers(self.client)) if missing else []
        for index in missing:
            shard = Shard([self.entries[i] for i in self.groups[index]])
            worker = workers[index % len(workers)]
            self.shards[index] = self.client.scatter(shard, workers=[worker], hash=False)

    def _drop_lost_shards(self) -> None:
        """Remove from `shards` the futures whose data no worker has."""
        locations = self.client.who_has()
        self.shards = {i: shard for i, shard in self.shards.items() if locations.get(shard.key)}
