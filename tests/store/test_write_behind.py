import os
from collections import deque

import pytest

from pipeline.core.location import Location
from pipeline.store import write_behind

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="only Linux takes the advice")


def test_a_file_is_let_go_at_once_and_again_when_enough_has_followed_it(tmp_path, monkeypatch):
    advised = []
    monkeypatch.setattr(os, "posix_fadvise", lambda descriptor, *_: advised.append(os.read(descriptor, 1).decode()))
    monkeypatch.setattr(write_behind, "CACHED_BYTES", 20)
    monkeypatch.setattr(write_behind, "_latest", deque())

    def write(name):
        advised.clear()
        with write_behind.writing_behind(Location.of(tmp_path / name)) as file:
            file.write(name.encode() * 10)
        return "".join(advised)

    assert [write(name) for name in "abc"] == ["a", "b", "ca"]
    (tmp_path / "b").unlink()  # as when its run has been published
    assert [write(name) for name in "de"] == ["d", "ec"]
    assert (tmp_path / "a").read_text() == "a" * 10
