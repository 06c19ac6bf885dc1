"""Compressed sparse matrices: SciPy's in memory, and their three arrays in a file.

A line is a row of CSR or a column of CSC. Blocks of whole lines cost only their non-zeros.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.boxes import Array, Axis, Grid, Index, Positions, length
from pipeline.errors import InputError
from pipeline.sources.arrays import UNNAMED, NumpyReader, bare_dims
from pipeline.sources.raw import computable
from pipeline.sources.source import Field, ReadCost, Reader, Source

_RUN_CELLS = 2_000_000  # stored cells read at once where only some of them are wanted
_BLOCK_CELLS = 4_000_000  # about as many stored cells as the largest block holds
_MOST_LINES = 65_536  # in one block
_MOST_POINTERS = 2_000_000  # sampled to see how evenly the stored cells are spread over the lines
_SOLVER_COPIES = 4  # of each block; the plan assumes that all blocks are equally full


class SparseReader(Reader):
    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix
        self.cost = ReadCost(block_copies=1 + _excess_copies(matrix.indptr, 1), seconds_per_byte=3e-10)

    def read(self, index: Index, out: Array) -> Any:
        block = self.matrix
        for axis in (0, 1) if block.format == "csr" else (1, 0):
            positions = index[axis]
            if not _is_whole(positions, block.shape[axis]):
                block = block[positions] if axis == 0 else block[:, positions]
        if not block.has_canonical_format:  # a cell stored twice stands for the sum
            block = block.copy()
            block.sum_duplicates()
        return block.astype(computable(block.dtype), copy=False)


def from_matrix(matrix: Any) -> Source:
    if matrix.ndim != 2:
        raise InputError(f"A sparse input must have 2 dimensions, not {matrix.ndim}.")
    matrix = matrix if matrix.format in ("csr", "csc") else matrix.tocsr()
    field = _field(
        UNNAMED, matrix.shape, matrix.format == "csr", computable(matrix.dtype), matrix.nnz, SparseReader(matrix)
    )
    return Source("the input", {UNNAMED: field}, {})


def unread_field(name: str, shape: tuple[int, int], dtype: Any, stored: int) -> Field:
    """Enough for the plan of a matrix that is yet to be copied into scratch by rows."""
    reader = NumpyReader(np.empty((0, 0)))
    reader.cost = ReadCost(24_000_000 + 2 * _RUN_CELLS * (dtype.itemsize + 4), 1, seconds_per_byte=3e-10)
    return _field(name, shape, True, dtype, stored, reader)


def _field(name: str, shape: tuple[int, int], by_rows: bool, dtype: Any, stored: int, reader: Reader) -> Field:
    rows, columns = shape
    chunks = Grid.regular(shape, (1, columns) if by_rows else (rows, 1))
    return Field(name, bare_dims(2), chunks, dtype, reader, density=max(stored, 1) / max(rows * columns, 1))


def _is_whole(positions: Positions, size: int) -> bool:
    return isinstance(positions, slice) and positions == slice(0, size)


def _excess_copies(pointers: Array, stride: int) -> float:
    """The memory that the fullest block needs beyond an average one, counted in average blocks.

    `pointers` holds the start of every `stride`th line.
    """
    mean = float(pointers[-1] - pointers[0]) / max(len(pointers) - 1, 1)
    if not mean:
        return 0
    window = int(np.clip(min(_BLOCK_CELLS / mean, _MOST_LINES / stride, len(pointers) / 48), 1, len(pointers) - 1))
    return _SOLVER_COPIES * max(0, float((pointers[window:] - pointers[:-window]).max()) / (window * mean) - 1)


class Stored(NamedTuple):
    data: Field
    indices: Field
    indptr: Field
    shape: tuple[int, int]
    by_rows: bool


def stored_field(name: str, stored: Stored, place: str) -> Field:
    lines = stored.shape[not stored.by_rows]
    if stored.indptr.shape != (lines + 1,):
        raise _damaged(place)
    stride = lines // _MOST_POINTERS + 1
    runs = Axis.regular(lines + 1, _MOST_POINTERS // stride * stride)
    pointers = np.concatenate(
        [stored.indptr.read((runs.piece(i),))[::stride].astype(np.int64) for i in range(runs.count)]
    )
    (count,) = stored.indptr.read((slice(lines, lines + 1),))
    if count > min(stored.data.shape + stored.indices.shape) or (np.diff(pointers) < 0).any():
        raise _damaged(place)
    reader = _StoredReader(stored, place, _excess_copies(pointers, stride))
    return _field(name, stored.shape, stored.by_rows, reader.dtype, int(count), reader)


def _are_below(indices: Array, limit: int) -> bool:
    """And not negative. As unsigned numbers those are huge, so one sweep finds both."""
    if indices.dtype.kind == "i" and indices.dtype.isnative and limit <= np.iinfo(indices.dtype).max:
        return bool(indices.view(f"u{indices.itemsize}").max() < limit)
    return bool(indices.min() >= 0 and indices.max() < limit)


def _damaged(place: str) -> InputError:
    return InputError(f"The sparse matrix {place} is damaged: its indices do not fit its shape. Restore the file.")


class _StoredReader(Reader):
    def __init__(self, stored: Stored, place: str, excess: float) -> None:
        self.stored, self.place, self.width = stored, place, stored.shape[stored.by_rows]
        self.dtype = computable(stored.data.dtype)
        costs = stored.data.reader.cost, stored.indices.reader.cost
        cell_bytes = stored.data.dtype.itemsize + stored.indices.dtype.itemsize
        self.cost = replace(
            costs[0],
            work_bytes=max(cost.work_bytes for cost in costs) + 2 * _RUN_CELLS * cell_bytes,
            block_copies=1 + max(cost.block_copies for cost in costs) / 2 + excess,
        )

    def read(self, index: Index, out: Array) -> Any:
        from scipy.sparse import vstack

        lines, across = index if self.stored.by_rows else index[::-1]
        if isinstance(lines, slice) and _is_whole(across, self.width):
            block = self._lines(self._pointers(lines.start, lines.stop))
        else:
            wanted = np.arange(lines.start, lines.stop) if isinstance(lines, slice) else lines
            ascending, places = np.unique(wanted, return_inverse=True)
            parts = (part if _is_whole(across, self.width) else part[:, across] for part in self._parts(ascending))
            block = vstack(list(parts), format="csr")
            block = block if np.array_equal(ascending, wanted) else block[places]
        block.sum_duplicates()  # a cell stored twice stands for the sum
        assert block.shape[0] == length(lines)
        return block if self.stored.by_rows else block.T

    def _parts(self, lines: Array) -> Iterator[Any]:
        """These lines, which ascend, cut out of runs of neighbouring lines that are small enough to hold."""
        while len(lines):
            first = int(lines[0])
            pointers = self._pointers(first, min(int(lines[-1]) + 1, first + _MOST_LINES))
            fitting = max(1, int(pointers.searchsorted(pointers[0] + _RUN_CELLS, "right")) - 1)
            own, lines = np.split(lines, [lines.searchsorted(first + fitting)])
            run = self._lines(pointers[: own[-1] - first + 2])
            yield run if run.shape[0] == len(own) else run[own - first]

    def _pointers(self, start: int, stop: int) -> Array:
        pointers: Array = self.stored.indptr.read((slice(start, stop + 1),)).astype(np.int64)
        if pointers[0] < 0 or pointers[-1] > self.stored.data.shape[0] or (np.diff(pointers) < 0).any():
            raise _damaged(self.place)
        return pointers

    def _lines(self, pointers: Array) -> Any:
        from scipy.sparse import csr_array

        shape, cells = (len(pointers) - 1, self.width), (slice(int(pointers[0]), int(pointers[-1])),)
        if not length(cells[0]):
            return csr_array(shape, dtype=self.dtype)
        indices = self.stored.indices.read(cells)
        if not _are_below(indices, self.width):  # SciPy would write outside its arrays
            raise _damaged(self.place)
        kind = np.int32 if max(self.width, len(indices)) < 2**31 else np.int64
        indices = indices.astype(kind, copy=False)
        data = self.stored.data.read(cells).astype(self.dtype, copy=False)
        return csr_array((data, indices, (pointers - pointers[0]).astype(kind)), shape=shape)
