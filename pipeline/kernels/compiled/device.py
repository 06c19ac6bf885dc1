"""The compiled tiles and totals, as a pass asks for them. The totals end in the form that the NumPy kernels use."""

from functools import cached_property
from typing import Any

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.moments import Mean
from pipeline.kernels import lapack
from pipeline.kernels.compiled import kinship, narrow, products, scatter
from pipeline.kernels.compiled.dense import FusedTile, RawColumns, RawOperand
from pipeline.kernels.compiled.operand import Operand, from_strips, in_strips, new_strips
from pipeline.kernels.compiled.packed import PackedOperand, packed_tile
from pipeline.kernels.compiled.pairs import add_sparse_scatter
from pipeline.kernels.compiled.sparse import CompiledSparseTile, SparseOperand
from pipeline.kernels.compiled.sweeps import Raw
from pipeline.kernels.cutting import has_compiled_type
from pipeline.kernels.device import LONGEST_SUM, STRIP, Device, Summing
from pipeline.kernels.tile import Tile, Window
from pipeline.kernels.totals import Kernel, Product, ProductSum, Scatter, ScatterSum, Total


def _narrow(rows: Any) -> Raw | None:
    is_written = isinstance(rows, np.ndarray) and rows.flags.c_contiguous
    if not (is_written or isinstance(rows, RawOperand)) or not narrow.is_narrow(rows.shape, rows.dtype):
        return None
    return Raw.of_written(rows) if is_written else rows.raw


class _Summing(Summing[Total]):
    """Rows that are a plain array, as those in float64 are, go to the NumPy kernel."""

    def __init__(self, kernel: Kernel[Total], size: int, lines: int) -> None:
        super().__init__(kernel, size)
        self._size, self._lines = size, lines

    def add(self, rows: Any) -> None:
        if isinstance(rows, Operand):
            self._add(rows)
        else:
            super().add(rows)

    def _add(self, rows: Operand) -> None:
        for part in [rows] if self._kernel.takes_sparse else rows.dense_rows(self._lines):
            super().add(part)


class _Product(_Summing[ProductSum]):
    def __init__(self, kernel: Product, size: int, lines: int) -> None:
        super().__init__(kernel, size, lines)
        self._block, self._image = in_strips(kernel.block, kernel.block.dtype), new_strips(size, kernel.width, float)
        self._has_plain_rows = False

    def add(self, rows: Any) -> None:
        self._has_plain_rows |= not isinstance(rows, Operand)
        super().add(rows)

    def _add(self, rows: Operand) -> None:
        for number, (strip, image) in enumerate(zip(self._block, self._image, strict=True)):
            (product,) = new_strips(rows.shape[0], STRIP, rows.dtype)
            rows.add_product(strip, product)
            rows.T.add_product(product, image)
            self._total.note(product, number * STRIP)
        if (squares := self._total.squares) is not None:
            squares += rows.sum_of_squares()

    def finish(self) -> ProductSum:
        image = from_strips(self._image, self._kernel.width)
        if self._has_plain_rows:
            image += self._total.image
        return self._total._replace(image=image)


class _Scatter(_Summing[ScatterSum]):
    def __init__(self, kernel: Scatter, size: int, lines: int) -> None:
        super().__init__(kernel, size, lines)
        self._rough, self._random = kernel.rough and scatter.HAS_INTEGERS, np.random.default_rng(0)
        self._rows = 0  # in the triangle, unless the kinship has it
        self._kinship: kinship.Kinship | None = None

    @cached_property
    def _triangle(self) -> scatter.Triangle:
        return scatter.Triangle(self._size)

    def add(self, rows: Any) -> None:
        if raw := _narrow(rows):
            self._total.matrix[:] += lapack.packed(narrow.scatter_of(raw))
        else:
            super().add(rows)

    def _add(self, rows: Operand) -> None:
        if isinstance(rows, SparseOperand):
            return add_sparse_scatter(rows, self._total)
        if rows.dtype != np.float32:
            return super()._add(rows)
        if self._rough and isinstance(rows, PackedOperand) and kinship.suits(rows):
            if not self._kinship:
                self._empty()
                self._kinship = kinship.Kinship(self._triangle)
            return self._kinship.add(rows)
        if isinstance(rows, RawOperand) and not self._rough:
            self._make_room(rows.shape[0])
            return self._triangle.add(rows.raw)
        if isinstance(rows, RawColumns) and self._rough:
            self._make_room(rows.shape[0])
            return self._triangle.add_columns_roughly(rows.tile.raw, rows.tile.columns, self._random)
        for part in rows.dense_rows(min(self._lines, scatter.ROUGH_ROWS)):
            self._make_room(len(part))
            if self._rough:
                self._triangle.add_roughly(part, self._random)
            else:
                self._triangle.add(part)
        return None

    def add_centring(self, block: Array) -> list[Mean]:
        in_place = block.flags.c_contiguous and block.flags.aligned
        if self._rough or not (in_place and has_compiled_type(block, np.dtype(np.float32))):
            return []
        self._empty()
        return self._triangle.add_centring(block, self._total)

    def _make_room(self, rows: int) -> None:
        if self._kinship or (self._rows + rows > LONGEST_SUM and not self._rough):
            self._empty()
        self._rows += rows

    def _empty(self) -> None:
        if self._kinship:
            self._kinship.empty_into(self._total)
        elif self._rows:
            self._triangle.empty_into(self._total, exact_diagonal=self._rough)
        self._rows, self._kinship = 0, None

    def finish(self) -> ScatterSum:
        self._empty()
        return self._total


class CompiledDevice(Device):
    dense_tile, sparse_tile = FusedTile, CompiledSparseTile

    def __init__(self, lines: int) -> None:
        """Packed tiles are decoded in runs of so many `lines`, for kernels that need that."""
        self._lines = lines

    def packed_tile(self, block: Any, window: Window) -> Tile | None:
        return packed_tile(block, window)

    def summing(self, kernel: Kernel[Total], size: int) -> Summing[Total]:
        kind: Any = {Product: _Product, Scatter: _Scatter}.get(type(kernel), _Summing)
        summing: Summing[Total] = kind(kernel, size, self._lines)
        return summing

    def project(self, operand: Any, other: Array, offset: Array, out: Array, adds: bool = False) -> None:
        if out.dtype.char in "fd":
            if not adds and out.flags.c_contiguous and (raw := _narrow(operand)):
                return narrow.project(raw, other, offset, out)
            if isinstance(operand, RawOperand) and products.can_project(operand.raw, other):
                return products.project(operand.raw, other, offset, out, adds)
        return super().project(operand, other, offset, out, adds)
