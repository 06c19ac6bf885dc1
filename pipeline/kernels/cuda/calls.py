"""Genotypes on the GPU, with two bits a call in PLINK's code."""

from collections.abc import Callable
from typing import Any, NamedTuple

import cupy
import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.moments import Census
from pipeline.kernels.calls import MISSING, CallsTile, low_bits
from pipeline.kernels.cuda import sweeps
from pipeline.kernels.cuda.gaps import census_of
from pipeline.kernels.cuda.matrix import CudaMatrix, take_rows
from pipeline.kernels.cuda.sweeps import Extent, Whole
from pipeline.kernels.cuda.transfer import put, upload, upload_to
from pipeline.kernels.tile import Window
from pipeline.sources.source import PackedCalls

_CALL_OF_CODE = [2, MISSING, 1, 0]


def _code(place: str = "column") -> str:
    """Of the sweep's row of `codes`."""
    return f"(codes[row * size + ({place} >> 2)] >> 2 * ({place} & 3) & 3)"


def _reading(codes: Any) -> dict[str, Any]:
    """The arguments of `_code`."""
    return {"codes": Whole(codes), "size": codes.shape[1]}


def _is_in_order(calls: PackedCalls) -> bool:
    return np.array_equal(calls.places, np.arange(len(calls.places)))


def sent_calls(calls: PackedCalls) -> PackedCalls:
    is_sent = not isinstance(calls.codes, np.ndarray)
    return calls if is_sent else calls._replace(codes=upload(np.ascontiguousarray(calls.codes)))


def put_in_order(place: Any, calls: PackedCalls) -> None:
    """The first sample gets the first two bits of each row, and so on."""
    if isinstance(calls.codes, np.ndarray) and _is_in_order(calls):
        return upload_to(place, calls.codes[:, : place.shape[1]])
    places = put(np.pad(calls.places, (0, -len(calls.places) % 4)), np.int32)
    line = f"four = 0; for (int i = 0; i < 4; i++) four |= {_code('places[4 * column + i]')} << 2 * i;"
    return sweeps.each(line, place, four=place, places=Whole(places), **_reading(sent_calls(calls).codes))


def unpacked(calls: PackedCalls) -> Any:
    """Samples × variants, with -1 for a missing call."""
    out = cupy.empty((len(calls.codes), len(calls.places)), np.int8)
    line = f"int code = {_code('place')}; call = code == 0 ? 2 : code == 1 ? -1 : 3 - code;"
    sweeps.each(line, out, call=out, place=put(calls.places, np.int32), **_reading(calls.codes))
    return out.T


class _CallGaps(NamedTuple):
    """As much of `Gaps` as a pass over panels of whole features asks for."""

    columns: Array
    codes: Any

    def without_columns(self, columns: Array) -> "_CallGaps":
        return self._replace(columns=self.columns | columns)

    def census(self, rows: int, lines_are_rows: bool, line_number: Callable[[Array], Array]) -> Census:
        cells = Extent((len(self.codes), rows), (rows, 1))
        return census_of(cells, f"({_code()} == 1)", ~self.columns, line_number, **_reading(self.codes))


class CudaCallsTile(CallsTile):
    def __init__(self, calls: PackedCalls, window: Window) -> None:
        samples, self._codes = len(calls.places), calls.codes
        super().__init__(np.repeat([[0.0], [1], [2], [0]], len(calls.codes), axis=1).T, samples, window)
        if not _is_in_order(calls) or calls.codes.shape[1] > -(-samples // 4):
            self._codes = cupy.empty((len(calls.codes), -(-samples // 4)), np.uint8)
            put_in_order(self._codes, calls)
        self._count()

    def _count(self) -> None:
        fours, live = self._codes.T, put(low_bits(self.live, np.uint8), np.uint8)[:, None]
        kinds = [f"__popc(live & {bits})" for bits in ("four & four >> 1", "~four & four >> 1", "~four & ~four >> 1")]
        counts = sweeps.by_column(fours, kinds, four=fours, live=live).get()
        called = counts.sum(axis=0)
        self._counts, self.gaps = np.vstack([counts, self.live.sum() - called]).T, _CallGaps(called == 0, self._codes)

    def keep_rows(self, live: Array) -> None:
        were_more, self.live = (self.live & ~live).any(), live
        if were_more:
            self._count()

    def keep_columns(self, columns: Array) -> None:
        self._codes, self._counts = take_rows(self._codes, columns), self._counts[columns]
        self._table, self.window = self._table[columns], self.window.of_columns(columns)
        self.gaps = _CallGaps(self.gaps.columns[columns], self._codes)

    def operand(self, dtype: np.dtype[Any]) -> CudaMatrix:
        out, table = cupy.empty((len(self._codes), len(self.live))), put(self._table.T[_CALL_OF_CODE].ravel())
        line = f"out = live ? table[{_code()} * rows + row] : 0;"
        sweeps.each(line, out, out=out, live=put(self.live, bool), table=Whole(table), **_reading(self._codes))
        return CudaMatrix(out.T)
