"""A large output passes through the page cache without filling it.

Each file starts for the disk as soon as it is written, so that the run's last flush finds little left. A little later
its pages are freed. The next files reuse them, instead of taking fresh memory or pushing the input out of the cache.
"""

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pipeline.core.location import Location

CACHED_BYTES = 160_000_000  # of the latest files; Linux frees only pages that have reached the disk
_MOST_FILES = 256

_latest: deque[tuple[str, int]] = deque(maxlen=_MOST_FILES)
_lock = threading.Lock()


@contextmanager
def writing_behind(location: Location) -> Iterator[Any]:
    """Like `location.writing`, for a file that this run will not read."""
    with location.writing() as file:
        yield file
        size = file.tell()
    if location.is_local and hasattr(os, "posix_fadvise"):
        for path in (location.path, *_overtaken_by(location.path, size)):
            _let_go(path)


def _overtaken_by(path: str, size: int) -> list[str]:
    with _lock:
        _latest.append((path, size))
        held, old = sum(each for _, each in _latest), []
        while held - _latest[0][1] >= CACHED_BYTES or len(_latest) == _MOST_FILES:
            path, size = _latest.popleft()
            held -= size
            old.append(path)
    return old


def _let_go(path: str) -> None:
    """Start to write the file's dirty pages, and free the clean ones."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:  # noqa: PTH123 - it may have been published since
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
