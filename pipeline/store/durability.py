"""Surviving a power cut without making the work wait for the disk.

After a power cut, a checkpoint may have reached the disk without the chunks that it records as written. So every
30 s a thread takes a snapshot of the checkpoints, flushes the run's new files, and only then keeps the snapshot.
After a reboot the run goes back to that snapshot. A killed process needs none of this: its files are in the page cache.
"""

import os
import shutil
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from pipeline.core.location import storage_errors
from pipeline.errors import StorageError

SNAPSHOT_SECONDS = 30.0  # Linux writes pages back at this age anyway, so the flush adds little
_FLUSHES_AT_ONCE = 8  # the file system commits concurrent flushes together


def boot() -> str:
    """An ID of this machine that changes when it restarts, and so loses its page cache."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return f"{socket.gethostname()} {psutil.boot_time():.0f}"


def flush(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not path.is_dir():  # not every file system can flush a folder
            raise


def flush_all(paths: Sequence[Path]) -> None:
    with ThreadPoolExecutor(_FLUSHES_AT_ONCE) as pool:
        list(pool.map(flush, paths))


@contextmanager
def repeating(seconds: float, action: Callable[[threading.Event], None]) -> Iterator[None]:
    """Call `action` at intervals on a background thread. Its argument is set when the block has ended."""
    stopped = threading.Event()

    def repeat() -> None:
        while not stopped.wait(seconds):
            with suppress(StorageError), storage_errors():  # the next call may succeed
                action(stopped)

    thread = threading.Thread(target=repeat, name="pca-background", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(timeout=2)


def _link_tree(source: Path, target: Path) -> None:
    """Subfolders go first: they hold segments, which must not be newer than the values they were computed from."""
    target.mkdir(parents=True)
    for folder in source.glob("*/"):
        _link_tree(folder, target / folder.name)
    for file in source.glob("*"):
        if file.is_file() and file.suffix != ".draft":
            with suppress(FileNotFoundError):
                os.link(file, target / file.name)


class Snapshots:
    def __init__(self, checkpoints: Path, folders: Sequence[Path]) -> None:
        """`folders` hold all that the run writes, including the checkpoints."""
        self.checkpoints, self.folders = checkpoints, folders
        self._kept = checkpoints.with_name("snapshot")
        self._flushed: set[int] = set()  # one hash for each version of a file that is safely on the disk

    def take(self, stopped: threading.Event) -> None:
        """Fails on a file system without hard links. A reboot then costs more work, but no accuracy."""
        new, old = self._kept.with_suffix(".new"), self._kept.with_suffix(".old")
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)
        _link_tree(self.checkpoints, new)
        for folder in self.folders:
            self._flush_new(folder, stopped)
        if stopped.is_set():
            return
        with suppress(FileNotFoundError):
            self._kept.rename(old)
        new.rename(self._kept)
        flush(self._kept.parent)
        shutil.rmtree(old, ignore_errors=True)

    def _flush_new(self, path: Path, stopped: threading.Event) -> bool:
        """Flush what is new or changed at or below `path`, and say whether there was any."""
        if stopped.is_set():
            return False
        try:
            status = path.stat()
            version = hash((status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size))
            below = [self._flush_new(each, stopped) for each in path.iterdir()] if path.is_dir() else []
            if version in self._flushed and not any(below):
                return False
            flush(path)
        except FileNotFoundError:  # the run goes on renaming and removing files meanwhile
            return False
        self._flushed.add(version)
        return True

    def restore(self) -> bool:
        """Put the checkpoints back to the last snapshot, if there is one."""
        if not self._kept.exists():
            return False
        with suppress(FileNotFoundError):
            shutil.rmtree(self.checkpoints)
        _link_tree(self._kept, self.checkpoints)
        return True
