"""A table with random access, as a source."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import xarray as xr

from pipeline.core.boxes import Array, Axis, Grid, Index, Positions
from pipeline.core.location import Location
from pipeline.sources.annotations import lazy_labels
from pipeline.sources.arrays import UNNAMED
from pipeline.sources.source import Field, ReadCost, Reader, Source
from pipeline.sources.tabular.batches import as_labels, fill
from pipeline.sources.tabular.columns import FEATURE, SAMPLE, Roles

ARROW_BYTES = 60_000_000  # PyArrow's code in use, and what its allocator holds back
BATCH_BYTES = 4_000_000


class Rows(ABC):
    groups: Axis  # the runs of rows that are cheap to read alone

    @abstractmethod
    def batches(self, group: int, columns: Sequence[str], size: int) -> Iterator[pa.RecordBatch]:
        """These columns of one group, in batches of up to `size` rows."""

    @abstractmethod
    def place(self, row: int) -> str:
        """Where the user finds this row."""

    def picked(
        self, rows: Positions, columns: Sequence[str], size: int
    ) -> Iterator[tuple[pa.RecordBatch, Array, Positions]]:
        """Batches that hold just these rows, each with its rows' numbers and their places among `rows`."""
        for group, within, target in self.groups.split(rows):
            wanted, places = _listed(within), _listed(target)
            order = np.argsort(wanted, kind="stable")
            wanted, places, start = wanted[order], places[order], 0
            for batch in self.batches(group, columns, size):
                low, high = wanted.searchsorted([start, start + len(batch)])
                if high > low:
                    own, numbers = wanted[low:high] - start, wanted[low:high] + self.groups.piece(group).start
                    if isinstance(within, slice) and isinstance(target, slice):
                        yield batch.slice(own[0], len(own)), numbers, slice(places[low], places[high - 1] + 1)
                    else:
                        yield batch.take(own), numbers, places[low:high]
                if high == len(wanted):
                    break
                start += len(batch)


def _listed(positions: Positions) -> Array:
    return np.arange(positions.start, positions.stop) if isinstance(positions, slice) else positions


def batch_rows(roles: Roles) -> int:
    return max(16, BATCH_BYTES // (8 * roles.width))


class RowReader(Reader):
    def __init__(self, rows: Rows, roles: Roles, cost: ReadCost) -> None:
        self.rows, self.features, self.cost = rows, roles.features, cost
        self.width, self.size = roles.width, batch_rows(roles)

    def read(self, index: Index, out: Array) -> Array:
        rows, columns = index
        all_columns = isinstance(columns, slice) and columns == slice(0, self.width)
        for batch, numbers, places in self.rows.picked(rows, list(self.features), self.size):
            in_place = all_columns and isinstance(places, slice)
            block = out[places] if in_place else np.empty((len(batch), self.width), out.dtype)
            fill(batch, self.features, block, partial(self._place, numbers))
            if not in_place:
                out[places] = block[:, columns]
        return out

    def _place(self, numbers: Array, row: int) -> str:
        return self.rows.place(int(numbers[row]))


def _read_labels(rows: Rows, column: str, dtype: np.dtype[Any], start: int, stop: int) -> Array:
    batches = rows.picked(slice(start, stop), [column], 16_384)
    return np.concatenate([as_labels(batch.column(0), dtype) for batch, _, _ in batches])


def labels_of(rows: Rows, dtypes: Mapping[str, np.dtype[Any]]) -> dict[str, xr.Variable]:
    return {
        column: lazy_labels(SAMPLE, partial(_read_labels, rows, column, dtype), rows.groups.size, dtype)
        for column, dtype in dtypes.items()
    }


def table_source(
    name: str, roles: Roles, groups: Axis, reader: Reader, labels: Mapping[str, xr.Variable], files: Sequence[Location]
) -> Source:
    """`labels` are by column."""
    chunks = Grid((groups, Axis.regular(roles.width, roles.width)))
    coords = {FEATURE: xr.Variable(FEATURE, np.array(roles.feature_names, object))}
    coords |= {roles.labels[column]: each for column, each in labels.items()}
    field = Field(UNNAMED, (SAMPLE, FEATURE), chunks, roles.dtype, reader)
    return Source(name, {UNNAMED: field}, coords, "table", tuple(files), sample_dims=(SAMPLE,), notes=roles.notes)
