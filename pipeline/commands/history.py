"""Which samples the moments of an updatable result hold, so that none is counted twice."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
import xxhash

from pipeline.commands.session import Session
from pipeline.core.boxes import Array, even_slices
from pipeline.core.location import Location
from pipeline.errors import InputError
from pipeline.labels.layout import Data
from pipeline.labels.narrowing import narrow, rules_where
from pipeline.labels.selection import label_text
from pipeline.settings import Mathematics
from pipeline.sources.source import Source
from pipeline.store.result import Result

_HEAD_BYTES = 1_000_000
_LABELS_AT_ONCE = 250_000
_JULIAN_DAY_1970 = 2_440_588
_REAL_CALENDARS = ("standard", "proleptic_gregorian")


class Seen(NamedTuple):
    """The samples in the moments. A batch is every combination of its dimensions' labels."""

    hashes: Array  # of all the batches' labels
    batches: list[dict[str, tuple[int, int]]]  # dimension -> its run of `hashes`
    inputs: list[tuple[int, str]]  # of batches without labels: bytes looked at, and their digest


def seen_after(parent: Result | None, data: Data, session: Session, settings: Mathematics) -> Seen:
    """The parent's samples and these. Raises if they overlap, since a sample must not count twice."""
    seen = Seen(np.zeros(0, np.uint64), [], [])
    if parent is not None:
        seen = Seen(parent.state["seen"].to_numpy(), **parent.info("seen"))
    source, dims = data.source, data.layout.sample_dims
    labels = {dim: _labels(data, dim) for dim in dims}
    if source.kind == "table" and len(dims) == 1:
        return _with_rows(seen, session, dims[0], rules_where(settings, lambda key: is_over(key, source, dims)))
    if not any(labels.values()):
        _refuse_if_marked(seen, session, source.selection)
        return seen._replace(inputs=[*seen.inputs, _mark(session.fingerprint, source.selection)])
    hashes = {dim: hashes_of(each, data.layout.fields[0].sizes[dim]) for dim, each in labels.items()}
    for batch in seen.batches:
        shared = {dim: np.isin(hashes[dim], seen.hashes[slice(*batch[dim])]) for dim in dims if dim in batch}
        if shared and all(each.any() for each in shared.values()):
            count = np.prod([each.sum() for each in shared.values()])
            first = ", ".join(f"{d}={label_text(labels[d][0], s.argmax())}" for d, s in shared.items() if labels[d])
            raise InputError(
                f"The model has already seen {count:,} of these samples, such as {first}. Leave them out with select."
            )
    ends = np.cumsum([len(seen.hashes), *map(len, hashes.values())]).tolist()
    batch = {dim: (start, stop) for dim, start, stop in zip(dims, ends[:-1], ends[1:], strict=True)}
    return Seen(np.concatenate([seen.hashes, *hashes.values()]), [*seen.batches, batch], seen.inputs)


def _stamp(fingerprint: str | None) -> str:
    """The part that stays the same when the input is moved."""
    return (fingerprint or "").partition("-")[0]


def _mark(fingerprint: str | None, selection: str) -> tuple[int, str]:
    return 0, xxhash.xxh3_64_hexdigest(f"{_stamp(fingerprint)} {selection}".encode())


def _refuse_if_marked(seen: Seen, session: Session, selection: str) -> None:
    marks = {tuple(each) for each in seen.inputs if not each[0]}
    if marks and any(_mark(each, selection) in marks for each in session.given.fingerprints()):
        raise InputError(f"The model already holds the samples of {session.source.name}.")


def _with_rows(seen: Seen, session: Session, dim: str, rules: Mathematics) -> Seen:
    """A table's rows are known by their numbers within its files. A batch without numbers holds all of them."""
    source, files = session.source, session.given.files
    are_files = not any(file.fs.isdir(file.path) for file in files)
    rows, key = np.zeros(0, np.uint64), f"rows of {_stamp(session.fingerprint)}"
    if rules.select or rules.exclude:
        numbered = replace(source, coords={**source.coords, key: xr.Variable(dim, np.arange(source.sizes[dim]))})
        rows = np.ravel(narrow(numbered, rules, [dim])[0].coords[key].to_numpy()).astype(np.uint64)
    earlier = [seen.hashes[slice(*batch[key])] for batch in seen.batches if key in batch and session.fingerprint]
    if any(not len(rows) or not len(each) or np.isin(rows, each).any() for each in earlier):
        holds = "has already seen rows of" if are_files else "already holds the samples of"
        raise InputError(f"The model {holds} {source.name}. Give only new ones, or choose them with select.")
    inputs = list(seen.inputs)
    if not earlier and are_files:
        inputs += [_new_file(file, seen) for file in files]
    else:
        _refuse_if_marked(seen, session, "")  # by an older release
    batch = {key: (len(seen.hashes), len(seen.hashes) + len(rows))}
    return Seen(np.concatenate([seen.hashes, rows]), [*seen.batches, batch], inputs)


def _labels(data: Data, dim: str) -> list[xr.Variable]:
    names = data.source.multi_indexes.get(dim, (dim,))
    return [data.source.coords[name] for name in names if name in data.source.coords]


def hashes_of(levels: list[xr.Variable], size: int) -> Array:
    def comparable(labels: xr.Variable) -> Array:
        values = labels.to_numpy()
        if values.dtype.kind == "O" and getattr(values[0], "calendar", None) in _REAL_CALENDARS:
            return np.array([_microseconds(each) for each in values], np.int64)  # the same dates, however decoded
        if values.dtype.kind == "M":
            return values.astype("M8[us]").view(np.int64)
        if values.dtype.kind == "f":  # 1.0 is the same label as 1
            return np.where(
                values == values.round(), np.nan_to_num(values).astype(np.int64), values.astype(float).view(np.int64)
            )
        if values.dtype.kind in "biu":
            return values.astype(np.int64)
        return values.astype(object).astype(str).astype(object)

    hashes = np.zeros(size, np.uint64) if levels else np.arange(size, dtype=np.uint64)
    for level in levels:
        for run in even_slices(size, _LABELS_AT_ONCE):
            hashes[run] = hashes[run] * np.uint64(1_000_003) + pd.util.hash_array(comparable(level[run]))
    return hashes


def _microseconds(date: Any) -> int:
    """Of a cftime date since 1970, as datetime64 counts them."""
    seconds = (date.toordinal() - _JULIAN_DAY_1970) * 86_400 + date.hour * 3600 + date.minute * 60 + date.second
    return int(seconds * 1_000_000 + date.microsecond)


def _new_file(file: Location, seen: Seen) -> tuple[int, str]:
    """A file is known by how it starts, which finds a copy of it and a longer version too."""
    head = file.fs.cat_file(file.path, 0, min(_HEAD_BYTES, file.fs.size(file.path)))
    if any(size and xxhash.xxh3_64_hexdigest(head[:size]) == digest for size, digest in seen.inputs):
        raise InputError(f"The model has already seen the rows that {file} starts with. Give only new files.")
    return len(head), xxhash.xxh3_64_hexdigest(head)


def is_over(key: str, source: Source, sample_dims: Collection[str]) -> bool:
    """Whether this key of `select` or `exclude` chooses samples."""
    labels = source.coords.get(key, source.coords.get(key.rpartition(".")[0]))
    return bool(set(sample_dims) & set((key,) if labels is None else labels.dims))
