import errno
import os
import threading

import pytest

from pipeline.core.location import Location
from pipeline.store import durability


@pytest.fixture
def flushed(monkeypatch):
    """The inodes that the system was asked to flush."""
    inodes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: inodes.append(os.fstat(descriptor).st_ino))
    return inodes


@pytest.fixture
def snapshots(tmp_path):
    for name in ("run/checkpoints/mean", "run/result/c/0", "run/result/c/1", "unrelated"):
        Location.of(tmp_path / name).write(b"first")
    return durability.Snapshots(tmp_path / "run/checkpoints", [tmp_path / "run"])


def test_a_snapshot_flushes_each_version_of_the_runs_own_files_once(tmp_path, snapshots, flushed):
    def were_flushed(*names):
        return [(tmp_path / name).stat().st_ino in flushed for name in names]

    snapshots.take(threading.Event())
    assert all(were_flushed("run/snapshot", "run/snapshot/mean", "run/result/c", "run/result/c/0", "run/result/c/1"))
    assert were_flushed("unrelated") == [False]
    flushed.clear()
    Location.of(tmp_path / "run/result/c/1").write(b"again")
    snapshots.take(threading.Event())
    assert were_flushed("run/result/c/0", "run/result/c/1", "run/result/c") == [False, True, True]


def test_a_snapshot_whose_flush_failed_or_was_cut_short_is_not_kept(tmp_path, snapshots, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, "the disk failed")

    snapshots.take(threading.Event())
    Location.of(tmp_path / "run/checkpoints/mean").write(b"newer")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="the disk failed"):
        snapshots.take(threading.Event())
    stopped = threading.Event()
    monkeypatch.setattr(os, "fsync", lambda descriptor: stopped.set())
    snapshots.take(stopped)
    assert snapshots.restore()
    assert (tmp_path / "run/checkpoints/mean").read_bytes() == b"first"
