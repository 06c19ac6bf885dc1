"""Variables of any shape as plain two-dimensional Dask arrays, and back.

Each box of the input's chunks becomes one block, so nothing is rechunked. Rows and columns therefore run
box by box, not in the order of their labels, and every array that meets the data is cut the same way.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from pipeline.core.boxes import Array, Axis, Grid, shape_of
from pipeline.labels.layout import Layout, spread
from pipeline.runtime import jobs
from pipeline.runtime.lazy import as_dask, by_place
from pipeline.sources.arrays import DaskReader
from pipeline.sources.source import Field

_FEWEST_ROWS = 1024  # of a block, so that the components are not many times its size
_BLOCKS_OF_A_THREAD = 14  # temporaries, and blocks that wait for their second use


def _flat(grid: Grid) -> Axis:
    return Axis.of_lengths([math.prod(shape_of(grid.box(number))) for number in range(grid.count)])


def _matrix(field: Field, rows: Grid, columns: Grid) -> Any:
    """The field's leading dimensions are those of `rows`, and the others those of `columns`."""

    def flattened(block: Any, row: int) -> Any:
        return block.reshape(math.prod(shape_of(rows.box(row))), -1).astype(float)

    if isinstance(field.reader, DaskReader):
        boxes = as_dask(field, Grid((*rows.axes, *columns.axes))).blocks
        places = [columns.place(number) for number in range(columns.count)]
        return da.block([[flattened(boxes[(*rows.place(i), *j)], i) for j in places] for i in range(rows.count)])

    def read(place: tuple[int, ...]) -> Array:
        block = field.read((*rows.box(place[0]), *columns.box(place[1])))
        values: Array = flattened(block if field.density is None else block.toarray(), place[0])
        return values

    return by_place("read", read, Grid((_flat(rows), _flat(columns))), np.float64)


def _one_box(shape: Sequence[int]) -> Grid:
    return Grid.regular(shape, shape)


class Blocks:
    """`width` is the most columns that any array over the samples will have."""

    def __init__(self, layout: Layout, width: int) -> None:
        self.layout, cells, samples = layout, jobs.LARGEST_BLOCK / 32, layout.sample_chunks()
        height = max(samples.cells, min(layout.n_samples, _FEWEST_ROWS, math.isqrt(int(cells))), width)
        self.columns = {f.name: layout.feature_chunks(f).coalesced(cells / height) for f in layout.fields}
        widest = max(grid.cells for grid in self.columns.values())
        self.rows = samples.coalesced(cells / max(widest, width))
        reading = max(field.reader.cost.work_bytes for field in layout.fields)
        self.task_bytes = reading + _BLOCKS_OF_A_THREAD * 8 * self.rows.cells * max(widest, width)

    def data(self) -> Any:
        """Samples × features."""
        layout = self.layout
        fields = (field.transpose((*layout.sample_dims, *layout.feature_dims(field))) for field in layout.fields)
        return da.concatenate([_matrix(field, self.rows, self.columns[field.name]) for field in fields], axis=1)

    def over_features(self, field_of: Callable[[str], Field]) -> Any:
        """Something × features, from one field for each variable."""
        parts = []
        for name, grid in self.columns.items():
            field = field_of(name)
            parts.append(_matrix(field, _one_box(field.shape[: len(field.shape) - len(grid.shape)]), grid))
        return da.concatenate(parts, axis=1)

    def over_samples(self, field: Field) -> Any:
        """Samples × something."""
        return _matrix(field, self.rows, _one_box(field.shape[len(self.rows.shape) :]))

    def sample_values(self, label: xr.Variable) -> Array:
        """A variable along some of the sample dimensions, as one value for each row."""
        boxes = map(self.rows.box, range(self.rows.count))
        return np.concatenate([spread(label, self.layout.sample_dims, box) for box in boxes])

    def by_variable(self, array: Any) -> dict[str, Any]:
        """The reverse of `over_features`."""
        parts = {}
        for (name, grid), run in zip(self.columns.items(), self.layout.columns(), strict=True):
            flat = array[:, run].rechunk((-1, _flat(grid).lengths())).blocks
            boxes = np.empty(grid.count, object)
            for number in range(grid.count):
                boxes[number] = flat[0, number].reshape(len(array), *shape_of(grid.box(number)))
            parts[name] = da.block(boxes.reshape(1, *grid.counts).tolist())
        return parts
