"""One writer at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from pipeline.errors import StorageError
from pipeline.location import Location

LOCK = "lock"


@contextmanager
def exclusive(folder: Location, output: Location) -> Iterator[None]:
    """A lock inside the folder that dies with its process."""
    Path(folder.path).mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock((folder / LOCK).path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise StorageError(f"Another run is writing {output}. Wait for it, or choose another output.") from None
    try:
        yield
    finally:
        lock.release()
