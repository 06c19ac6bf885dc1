"""Surviving a power cut without waiting for the disk.

Files outlive a killed process in the page cache, but after a power cut a checkpoint might have reached the
disk without the chunks that it vouches for. So a thread now and then takes a snapshot of the checkpoints,
flushes the disks, and only then keeps the snapshot. After a reboot the snapshot is all that is trusted.
"""

import ctypes
import json
import os
import shutil
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

SNAPSHOT_SECONDS = 30.0  # Linux writes pages back at this age anyway, so the flush adds little
_FLUSHES_AT_ONCE = 8  # they share commits of the journal


def boot() -> str:
    """Names this machine since it last started, and so its page cache."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return f"{socket.gethostname()} {psutil.boot_time():.0f}"


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def flush(path: Path) -> None:
    if path.is_dir():
        with suppress(OSError), _opened(path) as folder:  # not every file system can flush a folder
            os.fsync(folder)
    else:
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def flush_all(paths: Sequence[Path]) -> None:
    with ThreadPoolExecutor(_FLUSHES_AT_ONCE) as pool:
        list(pool.map(flush, paths))


def _flush_disk(folder: Path) -> None:
    if sys.platform == "linux":
        with _opened(folder) as descriptor:
            if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
                raise OSError(ctypes.get_errno(), "The disk could not be flushed")
    elif sys.platform == "win32":
        flush_all(list(folder.rglob("*")))
    else:
        os.sync()


def drop_torn_metadata(store: Path) -> None:
    """Every run writes its metadata again, but Zarr reads a group's first."""
    for file in store.rglob("zarr.json"):
        try:
            json.loads(file.read_bytes())
        except ValueError:
            file.unlink()


def _link_tree(source: Path, target: Path) -> None:
    """Subfolders first. They hold segments, which must not be newer than the values they were computed from."""
    target.mkdir(parents=True)
    for folder in source.glob("*/"):
        _link_tree(folder, target / folder.name)
    for file in source.glob("*"):
        if file.is_file() and file.suffix != ".draft":
            with suppress(FileNotFoundError):
                os.link(file, target / file.name)


class Snapshots:
    def __init__(self, checkpoints: Path, disks: Sequence[Path]) -> None:
        self.checkpoints, self.disks = checkpoints, disks
        self._kept = checkpoints.with_name("snapshot")

    def take(self) -> None:
        new, old = self._kept.with_suffix(".new"), self._kept.with_suffix(".old")
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)
        _link_tree(self.checkpoints, new)
        for folder in self.disks:
            _flush_disk(folder)
        with suppress(FileNotFoundError):
            self._kept.rename(old)
        new.rename(self._kept)
        flush(self._kept.parent)
        shutil.rmtree(old, ignore_errors=True)

    def restore(self) -> bool:
        """Put the checkpoints back to the last snapshot, if there is one."""
        if not self._kept.exists():
            return False
        with suppress(FileNotFoundError):
            shutil.rmtree(self.checkpoints)
        _link_tree(self._kept, self.checkpoints)
        return True

    @contextmanager
    def taking(self) -> Iterator[None]:
        stopped = threading.Event()

        def repeat() -> None:
            while not stopped.wait(SNAPSHOT_SECONDS):
                with suppress(OSError):  # as without hard links: a reboot then costs more work, but no accuracy
                    self.take()

        thread = threading.Thread(target=repeat, name="pca-snapshots", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join(timeout=2)
