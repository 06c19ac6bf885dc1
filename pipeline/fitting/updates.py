"""What an updatable result keeps, so that later samples can join it: moments, and which samples they hold."""

import json
import warnings
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
import xxhash

from pipeline.core.boxes import Array, even_slices
from pipeline.core.location import Location
from pipeline.core.moments import Census, Mean
from pipeline.core.names import MODE, STATE
from pipeline.errors import InputError, PipelineWarning
from pipeline.kernels.totals import ScatterSum
from pipeline.labels.layout import Data
from pipeline.labels.selection import are_dates, label_text
from pipeline.linalg.tall import TallMatrix
from pipeline.matrix.tall_passes import TallSum
from pipeline.runtime.datasets import Output
from pipeline.session import Session
from pipeline.settings import Settings
from pipeline.sources.source import Source
from pipeline.store.result import Result

_COLUMN = "matrix_column"
_HEAD_BYTES = 1_000_000
_LABELS_AT_ONCE = 250_000
_JULIAN_DAY_1970 = 2_440_588
_REAL_CALENDARS = ("standard", "proleptic_gregorian")


class Seen(NamedTuple):
    """The samples in the moments. A batch is every combination of its dimensions' labels."""

    hashes: Array  # of all the batches' labels
    batches: list[dict[str, tuple[int, int]]]  # dimension -> its run of `hashes`
    inputs: list[tuple[int, str]]  # of batches without labels: bytes looked at, and their digest


def seen_after(parent: Result | None, data: Data, session: Session) -> Seen:
    """The parent's samples and these. Raises if they overlap, since a sample must not count twice."""
    seen = Seen(np.zeros(0, np.uint64), [], [])
    if parent is not None:
        seen = Seen(parent.state["seen"].to_numpy(), **parent.info("seen"))
    source, dims = data.source, data.layout.sample_dims
    labels = {dim: _labels(data, dim) for dim in dims}
    files = session.given.files
    if source.kind == "table" and not any(file.fs.isdir(file.path) for file in files):
        return seen._replace(inputs=seen.inputs + [_new_file(file, seen) for file in files])
    if source.kind == "table" or not any(labels.values()):  # a converted table's rows count from the start again
        mark = (
            0,
            xxhash.xxh3_64_hexdigest(f"{str(session.fingerprint).partition('-')[0]} {source.selection}".encode()),
        )
        if session.fingerprint and mark in map(tuple, seen.inputs):
            raise InputError(f"The model already holds the samples of {source.name}.")
        return seen._replace(inputs=[*seen.inputs, mark])
    hashes = {dim: _hashes(each, data.layout.fields[0].sizes[dim]) for dim, each in labels.items()}
    for batch in seen.batches:
        shared = {dim: np.isin(hashes[dim], seen.hashes[slice(*batch[dim])]) for dim in dims if dim in batch}
        if all(each.any() for each in shared.values()):
            count = np.prod([each.sum() for each in shared.values()])
            first = ", ".join(
                f"{d}={label_text(labels[d][0][int(s.argmax())])}" for d, s in shared.items() if labels[d]
            )
            raise InputError(
                f"The model has already seen {count:,} of these samples, such as {first}. Leave them out with select."
            )
    ends = np.cumsum([len(seen.hashes), *map(len, hashes.values())]).tolist()
    batch = {dim: (start, stop) for dim, start, stop in zip(dims, ends[:-1], ends[1:], strict=True)}
    return Seen(np.concatenate([seen.hashes, *hashes.values()]), [*seen.batches, batch], seen.inputs)


def _labels(data: Data, dim: str) -> list[xr.Variable]:
    names = data.source.multi_indexes.get(dim, (dim,))
    return [data.source.coords[name] for name in names if name in data.source.coords]


def _hashes(levels: list[xr.Variable], size: int) -> Array:
    def comparable(labels: xr.Variable) -> Array:
        values = labels.to_numpy()
        if values.dtype.kind == "O" and getattr(values[0], "calendar", None) in _REAL_CALENDARS:
            return np.array([_microseconds(each) for each in values], np.int64)  # the same dates, however decoded
        if values.dtype.kind == "M":
            return values.astype("M8[us]").view(np.int64)
        if values.dtype.kind == "f" and (values == values.round()).all():
            return values.astype(np.int64)
        if values.dtype.kind in "biuf" and not are_dates(labels):
            return values.astype(np.float64 if values.dtype.kind == "f" else np.int64)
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


def keep(output: Output, matrix: TallMatrix, seen: Seen) -> dict[str, Any]:
    """Write the moments, and return the attributes that go with them."""
    moments = matrix.known.moments
    assert moments is not None
    total = moments.total
    name, square = ("scatter", total.matrix) if isinstance(total, ScatterSum) else ("triangle", total)
    output.put(
        {
            f"{STATE}/{name}": xr.Variable(("matrix_row", _COLUMN), square),
            f"{STATE}/mean_parts": xr.Variable(("mean_part", _COLUMN), np.array(moments.mean)),
            f"{STATE}/seen": xr.Variable("seen_label", seen.hashes),
        }
    )
    return {"seen": json.dumps({"batches": seen.batches, "inputs": seen.inputs})}


def is_over_samples(key: str, source: Source, sample_dims: Collection[str]) -> bool:
    """Whether this key of `select` chooses samples."""
    labels = source.coords.get(key, source.coords.get(key.rpartition(".")[0]))
    return bool(set(sample_dims) & set((key,) if labels is None else labels.dims))


def with_fitted_seasons(given: Settings, parent: Result, source: Source) -> Settings:
    """A fit of winters stays one of winters. A period or a list of labels would shut new samples out."""
    own, fitted = given.select or {}, parent.settings.select or {}
    rules = [key for key in fitted if key not in own and is_over_samples(key, source, parent.sample_dims)]
    recurring = [key for key in rules if "." in key and key not in source.coords and not key.endswith(".year")]
    ignored = [key for key in rules if key not in recurring]
    if ignored and not any(is_over_samples(key, source, parent.sample_dims) for key in own):
        message = (
            f"The fit's select on {ignored[0]!r} does not apply to the new samples. Give select to leave some out."
        )
        warnings.warn(message, PipelineWarning, stacklevel=4)
    if not recurring:
        return given
    return given.model_copy(update={"select": {**own, **{key: fitted[key] for key in recurring}}})


def settings_for(parent: Result, given: Settings) -> Settings:
    """The parent's mathematics, and the solver whose kind of moments it kept."""
    own = {name: getattr(given, name) for name in given.model_fields_set}
    solver = "tsqr" if "triangle" in parent.state else "covariance"
    return Settings(**{**dict(parent.settings), "select": None, "solver": solver, **own})


def with_fitted_features(data: Data, parent: Result) -> Data:
    """The parent's labels of features, which the new data matched but may spell otherwise."""
    coords = data.labels(data.layout.sample_dims)
    for variable in parent.variables:
        coords |= parent.labels(parent.feature_dims(variable))
    return replace(data, source=replace(data.source, coords=coords))


def weights_of(parent: Result) -> list[xr.Variable]:
    fields = (parent.field("feature_weight", variable) for variable in parent.variables)
    return [xr.Variable(field.dims, field.read()) for field in fields]


def moments_of(parent: Result) -> TallSum:
    state = parent.state
    mean = Mean(*state["mean_parts"].to_numpy())
    census = Census(parent.dataset.attrs["n_samples"], mean.samples.astype(np.int64), np.full(len(mean.samples), -1))
    if "triangle" in state:
        return TallSum(census, mean, np.asfortranarray(state["triangle"].to_numpy()))
    return TallSum(census, mean, ScatterSum(state["scatter"].to_numpy(), np.zeros((2, len(mean.samples)))))


def follow(parent: Result, components: Array) -> xr.Variable:
    """Give the components their parent's signs, and return the angle by which each has moved."""
    blocks = [parent.field("components", variable).read() for variable in parent.variables]
    before = np.nan_to_num(np.hstack([block.reshape(len(block), -1) for block in blocks])).T
    shared = min(before.shape[1], components.shape[1])
    before, now = before[:, :shared], components[:, :shared]
    now *= np.where(np.einsum("ij,ij->j", before, now) < 0, -1, 1)
    angles = np.full(components.shape[1], np.nan)
    angles[:shared] = np.degrees(2 * np.arcsin(np.linalg.norm(now - before, axis=0) / 2))
    return xr.Variable(MODE, angles, {"units": "degree", "long_name": "angle to the same mode before the update"})
