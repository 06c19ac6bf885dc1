"""SciPy sparse matrices that the caller already holds."""

from typing import Any

from pipeline.errors import InputError
from pipeline.grid import Array, Grid, Index
from pipeline.sources.arrays import UNNAMED, bare_dims
from pipeline.sources.base import Field, ReadCost, Reader, Source


class SparseReader(Reader):
    cost = ReadCost(block_copies=1, seconds_per_byte=3e-10)

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix

    def read(self, index: Index, out: Array) -> Any:
        block = self.matrix
        for axis in (0, 1) if block.format == "csr" else (1, 0):
            positions = index[axis]
            if not isinstance(positions, slice) or positions != slice(0, block.shape[axis]):
                block = block[positions] if axis == 0 else block[:, positions]
        if not block.has_canonical_format:  # a cell stored twice stands for the sum
            block = block.copy()
            block.sum_duplicates()
        return block


def from_matrix(matrix: Any) -> Source:
    if matrix.ndim != 2:
        raise InputError(f"A sparse input must have 2 dimensions, not {matrix.ndim}.")
    matrix = matrix if matrix.format in ("csr", "csc") else matrix.tocsr()
    rows, columns = matrix.shape
    chunks = Grid.regular(matrix.shape, (1, columns) if matrix.format == "csr" else (rows, 1))
    density = max(matrix.nnz, 1) / max(rows * columns, 1)
    field = Field(UNNAMED, bare_dims(2), chunks, matrix.dtype, SparseReader(matrix), density=density)
    return Source("the input", {UNNAMED: field}, {})
