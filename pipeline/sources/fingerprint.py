"""A name for files in their present state, made without reading their data."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from pipeline.core.location import Location, together, version_of

_ZARR_METADATA = {"zarr.json", ".zarray", ".zattrs", ".zgroup", ".zmetadata"}
_Describe = Callable[[Mapping[str, Any]], str]  # what a store says of one object, as text


def fingerprints(files: Sequence[Location], identity: str) -> Iterator[str]:
    """The files' fingerprint, then any other that an older result may hold for them. None if it cannot be told.

    It has two parts. The first is of the name, the size, and the ETag or else the time of every file. The second is
    of `identity` and of what Zarr's metadata says.
    """
    if not files or any(each.is_web and not each.version for each in files):  # the web lists nothing
        return
    yield _fingerprint(files, identity, lambda info: f"{info['size']} {version_of(info)}")
    if any(not each.is_local and not each.version for each in files):
        yield _fingerprint(files, identity, _as_in_first_release)


def _as_in_first_release(info: Mapping[str, Any]) -> str:
    """This differs between time zones, and after a write that was sent twice."""
    return str([info.get(key) for key in ("size", "ETag", "etag", "LastModified", "mtime", "created")])


def _fingerprint(files: Sequence[Location], identity: str, describe: _Describe) -> str:
    # A sum is the same in any order, so millions of file names need not be held and sorted.
    first, second = 0, _hash(identity)
    each_of = map if all(each.is_local for each in files) else together
    for of_files, of_metadata in each_of(partial(_hashes, describe), enumerate(files)):
        first, second = first + of_files, second + of_metadata
    return f"{first % 2**128:032x}-{second % 2**64:016x}"


def _hash(text: str) -> int:
    return xxhash.xxh3_128_intdigest(text.encode(errors="surrogateescape"))


def _hashes(describe: _Describe, numbered: tuple[int, Location]) -> tuple[int, int]:
    """One file's or folder's shares of the two parts of a fingerprint."""
    (number, location), metadata = numbered, list[str]()
    if location.version:
        found = iter([location.version])
    elif not location.is_local:
        listed = location.fs.find(location.path, detail=True)
        found = (f"{path.removeprefix(location.path)} {describe(info)}" for path, info in listed.items())
    elif Path(location.path).is_dir():
        found = _folder_stamps(location.path, "", metadata)
    else:
        found = iter([_stamp("", Path(location.path).stat())])
    stamps = sum(_hash(f"{number} {stamp}") for stamp in found)
    return stamps, sum(_hash(f"{path} {xxhash.xxh3_128_hexdigest(Path(path).read_bytes())}") for path in metadata)


def _folder_stamps(path: str, name: str, metadata: list[str]) -> Iterator[str]:
    """Adds to `metadata` the paths of Zarr's metadata, which is in hidden files in format 2."""
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.name in _ZARR_METADATA:
                metadata.append(entry.path)
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                yield from _folder_stamps(entry.path, f"{name}/{entry.name}", metadata)
            else:
                yield _stamp(f"{name}/{entry.name}", entry.stat())


def _stamp(name: str, status: os.stat_result) -> str:
    return f"{name} {status.st_size} {status.st_mtime_ns}"
