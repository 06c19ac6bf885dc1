"""Blocks of samples × features go to the GPU as they are stored, and are decoded there a tile at a time."""

from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from pipeline.core.boxes import even_slices
from pipeline.kernels.cuda import sweeps
from pipeline.kernels.cuda.sparse import SentSparse
from pipeline.kernels.cuda.sweeps import Whole
from pipeline.kernels.cuda.tile import CudaTile
from pipeline.kernels.cuda.transfer import put, upload, upload_to
from pipeline.kernels.tile import Tile, Window
from pipeline.sources.source import PackedCalls

_CODE = "(codes[row * size + ({place} >> 2)] >> 2 * ({place} & 3) & 3)"


def send(block: Any) -> Any:
    """Unless it is there already."""
    if isinstance(block, PackedCalls):
        return block._replace(codes=upload(np.ascontiguousarray(block.codes) if _on_host(block) else block.codes))
    return SentSparse.of(block) if hasattr(block, "indptr") else upload(block)


def _on_host(calls: PackedCalls) -> bool:
    return isinstance(calls.codes, np.ndarray)


def cut(
    block: Any, window: Window, length: int, *, by_rows: bool, genotypes: bool, whole: bool
) -> Iterator[tuple[slice, Tile]]:
    """As `kernels.cutting.cut`."""
    block, axis = send(block), int(not by_rows)
    are_calls = isinstance(block, PackedCalls)
    shape = (len(block.places), len(block.codes)) if are_calls else block.shape
    for run in even_slices(shape[axis], length):
        within = window.of_rows(run) if by_rows else window.of_columns(np.arange(run.start, run.stop))
        yield run, CudaTile(_decoded(block, run, axis), within, genotypes or are_calls, whole)


def _decoded(block: Any, run: slice, axis: int) -> Any:
    if isinstance(block, PackedCalls):
        return _unpacked(*((block.codes[run], block.places) if axis else (block.codes, block.places[run]))).T
    if isinstance(block, SentSparse):
        return block.dense(run, axis, np.result_type(block.values.dtype, np.float32))
    raw = block[:, run] if axis else block[run]
    return raw.astype(np.float32) if raw.dtype == np.float16 else raw


def _unpacked(codes: Any, places: Any) -> Any:
    """Variants × samples, with -1 for a missing call."""
    calls = cupy.empty((len(codes), len(places)), np.int8)
    line = f"int code = {_CODE.format(place='place')}; call = code == 0 ? 2 : code == 1 ? -1 : 3 - code;"
    sweeps.each(line, calls, call=calls, codes=Whole(codes), size=codes.shape[1], place=put(places, np.int32))
    return calls


def upload_calls_to(place: Any, calls: PackedCalls) -> None:
    """The first sample gets the first place, and so on."""
    if np.array_equal(calls.places, np.arange(len(calls.places))):
        return upload_to(place, calls.codes[:, : place.shape[1]])
    codes, places = send(calls).codes, put(np.pad(calls.places, (0, -len(calls.places) % 4)), np.int32)
    line = f"four = 0; for (int i = 0; i < 4; i++) four |= {_CODE.format(place='places[4 * column + i]')} << 2 * i;"
    return sweeps.each(line, place, four=place, codes=Whole(codes), size=codes.shape[1], places=Whole(places))
