"""`prune`: along each chromosome, a variant is kept unless it correlates with a kept one in the window behind it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pipeline.core.boxes import Array, Axis, Grid, Index, compact, even_slices
from pipeline.errors import SettingsError
from pipeline.kernels.linkage import Linkage, linkage_of
from pipeline.kernels.tile import Window
from pipeline.labels.layout import Data, Layout
from pipeline.linalg.panels import Panels
from pipeline.runtime import jobs
from pipeline.runtime.jobs import Block, Job, Part, Scan
from pipeline.settings import Pruning
from pipeline.sources.genotypes import CHROMOSOME, POSITION, plain_chromosomes
from pipeline.sources.source import Field, Reader

_MOST_SEGMENTS = 256  # scaffolds beyond so many share a task
_AT_ONCE = 256  # variants that are compared with the window together


class VariantMap(NamedTuple):
    order: Array  # the columns, by chromosome and position
    reach: Array  # for each in that order: the first one in its window
    starts: Array  # of the chromosomes

    @staticmethod
    def check(data: Data, pruning: Pruning) -> None:
        layout = data.layout
        if len(layout.fields) > 1 or len(dims := layout.feature_dims(layout.fields[0])) != 1:
            raise SettingsError("prune needs one variable, whose features lie along one dimension.")
        labels = data.labels(dims)
        if pruning.bases is not None and (POSITION not in labels or labels[POSITION].dtype.kind not in "iuf"):
            raise SettingsError(
                f"A window of {pruning.window} needs a number named {POSITION!r} for each feature. "
                "Give prune's window as a count."
            )

    @classmethod
    def of(cls, data: Data, pruning: Pruning, kept: Array) -> "VariantMap":
        labels, columns = data.labels(data.layout.feature_dims(data.layout.fields[0])), np.flatnonzero(kept)

        def along(name: str, otherwise: Array) -> Array:
            return np.broadcast_to(labels[name].to_numpy(), kept.shape)[columns] if name in labels else otherwise

        numbers = pd.factorize(plain_chromosomes(along(CHROMOSOME, np.zeros(len(columns), int))))[0]
        positions = along(POSITION, columns)
        order = np.lexsort((positions, numbers))  # chromosomes stay in the order of the file
        positions, starts = positions[order], np.flatnonzero(np.diff(numbers[order], prepend=-1))
        if pruning.bases is not None and len(positions) > 1 and not positions.any():
            raise SettingsError("Every variant has the position 0, so give prune's window as a count.")
        reach = np.empty(len(order), np.int64)
        for start, stop in pairwise([*starts, len(order)]):
            if pruning.bases is None:
                reach[start:stop] = np.maximum(start, np.arange(start, stop) - int(pruning.window) + 1)
            else:
                own = positions[start:stop].astype(float)
                reach[start:stop] = start + own.searchsorted(own - pruning.bases)
        return cls(columns[order], reach, starts)


class _ReadByTask(Reader):
    """Hides a Dask array from the runtime, which would give each of its blocks to another task."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.cost = reader, reader.cost

    def read(self, index: Index, out: Array) -> Any:
        return self.reader.read(index, out)


class PruningPass(Job[tuple[Array, ...]]):
    """Gives whether each variant is kept, in the map's order. A segment is one chromosome, or several small ones."""

    def __init__(self, layout: Layout, variants: VariantMap, r2: float, genotypes: bool, compiled: bool) -> None:
        self.layout, self.variants, self.r2, self.genotypes = layout.without_readers(), variants, r2, genotypes
        (field,), count = layout.fields, len(variants.order)
        (dim,) = layout.feature_dims(field)
        in_order = field.isel({dim: compact(variants.order)})
        starts = variants.starts[np.unique(variants.starts * _MOST_SEGMENTS // count, return_index=True)[1]]
        edges = np.union1d(starts, self._block_starts(layout, in_order, dim))
        self._firsts = [*edges.searchsorted(starts).tolist(), len(edges)]
        samples = [Axis.regular(size, size) for size in layout.sample_shape]
        grid = Grid(layout.interleave(field, samples, [Axis.of_lengths(np.diff(edges, append=count))]))
        packed = compiled and Panels(layout, wide=True).can_stay_packed
        reader = in_order.reader if packed else _ReadByTask(in_order.reader)
        self.scan = Scan((Part(replace(in_order, reader=reader), grid),), packed=packed)
        self.packs = packed or (compiled and genotypes and field.dtype == np.int8 and field.density is None)

        windows = np.arange(count) - variants.reach
        longest, pairs = _AT_ONCE + int(windows.max()), int(windows.sum())
        self.seconds = layout.n_samples * (pairs * 2e-11 if self.packs else (pairs + count * _AT_ONCE) * 3e-10)
        line_bytes = layout.n_samples * (1 if self.packs else 40)
        self.work_bytes = 2 * self.scan.block_bytes + longest * (line_bytes + _AT_ONCE * (1 if self.packs else 80))
        self.shared_bytes = 17 * count

    @staticmethod
    def _block_starts(layout: Layout, field: Field, dim: str) -> Array:
        lines = max(_AT_ONCE // 4, jobs.block_bytes(field.nbytes) / (layout.n_samples * field.cell_bytes))
        chunks = field.chunks.axes[field.dims.index(dim)]
        (axis,) = Grid((chunks,)).coalesced(lines).axes
        return np.cumsum([0, *axis.lengths()[:-1]])

    def segments(self) -> list[range]:
        return [range(*pair) for pair in pairwise(self._firsts)]

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> tuple[Array, ...]:
        linkage, reach, found = linkage_of(self.packs), self.variants.reach, []
        behind, lines = np.zeros(0, np.int64), None  # the kept variants that a window may still reach
        for _, (block,) in reads:
            for numbers, new in self._lines(block, linkage):
                near = behind >= reach[numbers[0]]
                lines = new if lines is None else np.concatenate([lines[near], new])
                behind = np.append(behind[near], numbers)
                clashes = linkage.clashes(lines, behind.searchsorted(reach[numbers]), self.r2)
                kept = np.ones(len(behind), bool)
                for place, row in enumerate(clashes, len(behind) - len(numbers)):
                    kept[place] = not (row & kept).any()
                found.append(kept[-len(numbers) :])
                behind, lines = behind[kept], lines[kept]
        return (np.concatenate(found),)

    def _lines(self, block: Block, linkage: Linkage) -> Iterator[tuple[Array, Array]]:
        field = self.layout.fields[0]
        (run,) = self.layout.split(field, block.box)[1]
        matrix = block.values if self.scan.packed else self.layout.as_matrix(field, block.values)
        for part in even_slices(run.stop - run.start, _AT_ONCE):
            numbers = np.arange(part.start, part.stop) + run.start
            window = Window(column_numbers=self.variants.order[numbers].take)
            some = matrix._replace(codes=matrix.codes[part]) if self.scan.packed else matrix[:, part]
            yield numbers, linkage.lines(some, window, self.genotypes)

    def merge(self, first: tuple[Array, ...], second: tuple[Array, ...]) -> tuple[Array, ...]:
        return first + second
