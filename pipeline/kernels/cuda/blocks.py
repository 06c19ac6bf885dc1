"""Blocks of samples × features, sent to the GPU as they are stored, and decoded there a tile at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from pipeline.core.boxes import even_slices
from pipeline.kernels.cuda import sweeps
from pipeline.kernels.cuda.sweeps import Whole
from pipeline.kernels.cuda.tile import CudaTile
from pipeline.kernels.cuda.transfer import upload
from pipeline.kernels.tile import Tile, Window
from pipeline.sources.source import PackedCalls

_LINE_THREADS = 64  # that share the stored values of one sparse line


class CudaBlock(ABC):
    """`by_rows` says whether tiles are runs of its rows, or of its columns."""

    shape: tuple[int, int]
    by_rows: bool
    nbytes: int
    holds_calls = False  # so a negative number is a gap

    @abstractmethod
    def _decoded(self, run: slice) -> Any: ...

    def cut(self, window: Window, length: int, genotypes: bool) -> Iterator[tuple[slice, Tile]]:
        for run in even_slices(self.shape[not self.by_rows], length):
            within = window.of_rows(run) if self.by_rows else window.of_columns(np.arange(run.start, run.stop))
            yield run, CudaTile(self._decoded(run), within, genotypes or self.holds_calls)


def send(block: Any, by_rows: bool) -> CudaBlock:
    if isinstance(block, PackedCalls):
        return _Packed(block, by_rows)
    return _Sparse(block, by_rows) if hasattr(block, "toarray") else _Dense(block, by_rows)


class _Dense(CudaBlock):
    def __init__(self, block: Any, by_rows: bool) -> None:
        self.values, self.shape, self.by_rows = upload(block), block.shape, by_rows
        self.nbytes = self.values.nbytes

    def _decoded(self, run: slice) -> Any:
        return self.values[run] if self.by_rows else self.values[:, run]


class _Sparse(CudaBlock):
    def __init__(self, block: Any, by_rows: bool) -> None:
        block = block.asformat("csr" if by_rows else "csc")
        self.shape, self.by_rows = block.shape, by_rows
        self.arrays = [upload(each) for each in (block.data, block.indices, block.indptr)]
        self.nbytes = sum(each.nbytes for each in self.arrays)

    def _decoded(self, run: slice) -> Any:
        """Values that are stored twice add up, as in SciPy."""
        values, places, starts = self.arrays
        lines = cupy.zeros((run.stop - run.start, self.shape[self.by_rows]))
        sweeps.each(
            "for (count i = start + row; i < stop; i += rows) "
            "atomicAdd(lines + column * (count)size + places[i], (double)values[i]);",
            cupy.empty((_LINE_THREADS, len(lines)), bool, order="F"),
            start=starts[run],
            stop=starts[run.start + 1 : run.stop + 1],
            lines=Whole(lines),
            size=lines.shape[1],
            places=Whole(places),
            values=Whole(values),
        )
        return lines if self.by_rows else lines.T


class _Packed(CudaBlock):
    holds_calls = True

    def __init__(self, calls: PackedCalls, by_rows: bool) -> None:
        self.codes, self.places, self.transposed = upload(calls.codes), upload(calls.places), calls.transposed
        shape = len(calls.codes), len(calls.places)
        self.shape, self.by_rows = shape[::-1] if calls.transposed else shape, by_rows
        self.nbytes = self.codes.nbytes + self.places.nbytes

    def _decoded(self, run: slice) -> Any:
        of_samples = self.by_rows == self.transposed
        codes, places = (self.codes, self.places[run]) if of_samples else (self.codes[run], self.places)
        calls = cupy.empty((len(codes), len(places)), np.int8)
        sweeps.each(
            "int code = codes[row * (count)size + (place >> 2)] >> 2 * (place & 3) & 3;"
            "call = code == 0 ? 2 : code == 1 ? -1 : 3 - code;",
            calls,
            call=calls,
            codes=Whole(codes),
            size=codes.shape[1],
            place=places,
        )
        return calls.T if self.transposed else calls
