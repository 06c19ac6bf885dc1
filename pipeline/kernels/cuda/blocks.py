"""Blocks of samples × features go to the GPU as they are stored, and are decoded there a tile at a time."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline.core.boxes import even_slices
from pipeline.kernels.cuda.calls import CudaCallsTile, sent_calls, unpacked
from pipeline.kernels.cuda.sparse import SentSparse
from pipeline.kernels.cuda.tile import CudaTile
from pipeline.kernels.cuda.transfer import upload
from pipeline.kernels.tile import Tile, Window
from pipeline.sources.source import PackedCalls


def send(block: Any) -> Any:
    """Unless it is there already."""
    if isinstance(block, PackedCalls):
        return sent_calls(block)
    return SentSparse.of(block) if hasattr(block, "indptr") else upload(block)


def cut(
    block: Any, window: Window, length: int, *, by_rows: bool, genotypes: bool, whole: bool, packs: bool = False
) -> Iterator[tuple[slice, Tile]]:
    """As `kernels.cutting.cut`. If it `packs`, the tiles of PackedCalls are prepared without being decoded."""
    block, axis = send(block), int(not by_rows)
    are_calls = isinstance(block, PackedCalls)
    shape = (len(block.places), len(block.codes)) if are_calls else block.shape

    def tile(run: slice) -> Tile:
        within = window.of_rows(run) if by_rows else window.of_columns(np.arange(run.start, run.stop))
        if not are_calls:
            return CudaTile(_dense(block, run, axis), within, genotypes, whole)
        calls = block._replace(places=block.places[run]) if by_rows else block._replace(codes=block.codes[run])
        return CudaCallsTile(calls, within) if packs else CudaTile(unpacked(calls), within, True, whole)

    tiles = ((run, tile(run)) for run in even_slices(shape[axis], length))
    # Once all the calls are counted, the host prepares each tile while the GPU multiplies the one before.
    return _handed_over(deque(tiles)) if are_calls and packs else tiles


def _handed_over(tiles: deque[tuple[slice, Tile]]) -> Iterator[tuple[slice, Tile]]:
    """None is held afterwards, since a tile that drops variants has a copy of the others."""
    while tiles:
        yield tiles.popleft()


def _dense(block: Any, run: slice, axis: int) -> Any:
    if isinstance(block, SentSparse):
        return block.dense(run, axis, np.result_type(block.values.dtype, np.float32))
    raw = block[:, run] if axis else block[run]
    return raw.astype(np.float32) if raw.dtype == np.float16 else raw
