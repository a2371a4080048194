"""Process-wide state: warning filters, BLAS threads, progress bars and available memory."""

import inspect
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ContextDecorator, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import scipy.linalg  # noqa: F401 (loads scipy's BLAS, so that its threads are limited too)
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

# A progress bar appears only after this time, so that short calls print nothing.
PROGRESS_DELAY_SECONDS = 3.0
# The file that lists the Linux control groups of this process, and their mount point.
CGROUP_LIST = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")

_PACKAGE_DIRECTORY = str(Path(__file__).parent)
_filters_lock = threading.RLock()


def warn_caller(message: str, category: type[Warning]) -> None:
    """Issue a warning that is attributed to the first stack frame outside this package."""
    stacklevel = 1
    frame = inspect.currentframe()
    while frame and (
        frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY)
        or frame.f_globals.get("__name__") in ("contextlib", "functools")
    ):
        stacklevel += 1
        frame = frame.f_back
    with _filters_lock:
        warnings.warn(message, category, stacklevel=stacklevel)


@contextmanager
def lock_warning_filters(*ignored: type[Warning]) -> Iterator[None]:
    """Lock the warning filters, suppress the ``ignored`` categories, and restore them on exit.

    The filters are global, so two threads that save and restore them concurrently corrupt them.
    astropy does that whenever it creates a WCS, a unit or a table, so such calls need the lock too.
    """
    with _filters_lock, warnings.catch_warnings():
        for category in ignored:
            warnings.simplefilter("ignore", category)
        yield


class _SerialBlas(ContextDecorator):
    """A re-entrant, thread-safe context that limits BLAS to one thread while any call is in it.

    The blocks already use every core.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.active_count = 0
        self.get_controller = cache(ThreadpoolController)

    def __enter__(self) -> None:
        with self.lock:
            if not self.active_count:
                self.limiter = self.get_controller().limit(limits=1, user_api="blas")
            self.active_count += 1

    def __exit__(self, *exc_info: object) -> None:
        with self.lock:
            self.active_count -= 1
            if not self.active_count:
                self.limiter.restore_original_limits()


serial_blas = _SerialBlas()


def with_progress(items: Iterable[Any], label: str, show: bool, total: int | None = None) -> Any:
    """Wrap ``items`` in a progress bar titled ``label``, or return them as is unless ``show``.

    The bar appears after a delay, and only in a terminal or a notebook. ``total`` is the number of
    items, if it is known.
    """
    if not show:
        return items
    # With disable=None, tqdm hides the bar unless stderr is a terminal.
    hide = False if type(sys.stderr).__module__.startswith("ipykernel") else None
    return tqdm(iter(items), label, total, leave=False, delay=PROGRESS_DELAY_SECONDS, disable=hide)


def get_available_memory() -> float:
    """Return the bytes that this process can still allocate, within any container or job limit."""
    texts = [path.read_text().strip() for path in _list_limit_files()]
    limits = [int(text) for text in texts if text != "max"]
    available = psutil.virtual_memory().available
    if not limits:
        return available
    usage = psutil.Process().memory_info()
    return max(min(available, min(limits) - (usage.rss - usage.shared)), 0)


@cache
def _list_limit_files() -> list[Path]:
    """Return the files with the memory limits of this process's cgroup (v1 or v2) and parents."""
    layouts = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}
    paths = []
    for line in CGROUP_LIST.read_text().splitlines() if CGROUP_LIST.exists() else []:
        _, controller, name = line.split(":", 2)
        if controller in layouts:
            mount, filename = layouts[controller]
            group = Path(name.lstrip("/"))
            paths += [CGROUP_ROOT / mount / level / filename for level in (group, *group.parents)]
    return [path for path in paths if path.exists()]
