"""How the input is cut into panels: each is all of the short side, for one box of the long side."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.core.boxes import Axis, Box, Grid
from pipeline.core.buffers import buffer
from pipeline.core.location import Location
from pipeline.kernels.cuda.card import using_card
from pipeline.labels.layout import Layout
from pipeline.linalg.bit_keeping import KeptInBits
from pipeline.linalg.card_keeping import CallsOnCard, KeptOnCard
from pipeline.runtime import jobs
from pipeline.runtime.copying import Copy
from pipeline.runtime.jobs import Block, Part, Scan
from pipeline.runtime.keeping import Keeping, Kept
from pipeline.runtime.scheduling import Runtime
from pipeline.sources import genotypes
from pipeline.sources.arrays import DaskReader, NumpyReader
from pipeline.sources.source import Field
from pipeline.store.spool import Spool


@dataclass(frozen=True)
class Panels:
    layout: Layout
    wide: bool  # the long side is the features
    packed: bool = False  # genotypes are read as they are stored
    on_card: bool = False  # they are kept in a GPU's memory
    joined_lines: int = 0  # if given, a pass is one task, whose dense panels are joined up to so many lines

    @cached_property
    def short(self) -> int:
        return self.layout.n_samples if self.wide else self.layout.n_features

    @property
    def long(self) -> int:
        return self.layout.n_features if self.wide else self.layout.n_samples

    @cached_property
    def sparse(self) -> bool:
        return all(field.density is not None for field in self.layout.fields)

    def _lines(self, field: Field) -> float:
        """How many lines of the long side make a block."""
        line_bytes = self.short * field.cell_bytes if self.wide else self.layout.nbytes / self.long
        # Genotypes shrink once they are packed, so fewer and larger blocks pay.
        size = jobs.block_bytes(self.layout.nbytes * (3 if self.wide and field.dtype == np.int8 else 1))
        # A sparse block's lines are bounded too, since products with it are dense.
        return min(size / max(line_bytes, 1), 65_536 if self.sparse else math.inf)

    @cached_property
    def grids(self) -> tuple[Grid, ...]:
        """Each variable's boxes of the long side."""
        fields = self.layout.fields
        if self.joined_lines and not self.sparse:
            return tuple(grid.coalesced(self.joined_lines) for grid in replace(self, joined_lines=0).grids)
        if self.wide:
            return tuple(self.layout.feature_chunks(field).coalesced(self._lines(field)) for field in fields)
        return (self.layout.sample_chunks().coalesced(self._lines(fields[0])),) * len(fields)

    def _spanning(self, field: Field, grid: Grid) -> Grid:
        layout = self.layout
        whole = [
            Axis.regular(size, size) for size in (layout.sample_shape if self.wide else layout.feature_shape(field))
        ]
        return Grid(layout.interleave(field, *((whole, grid.axes) if self.wide else (grid.axes, whole))))

    @cached_property
    def scan(self) -> Scan:
        parts = tuple(Part(f, self._spanning(f, grid)) for f, grid in zip(self.layout.fields, self.grids, strict=True))
        shared = None if self.wide else (self.layout.sample_dims, self.grids[0])
        return Scan(parts, shared, self.packed, at_once=bool(self.joined_lines))

    @cached_property
    def lines(self) -> int:
        """Of the largest panel."""
        return max(grid.cells for grid in self.grids)

    @cached_property
    def copy_bytes(self) -> int:
        """Of one thread's copies in `as_matrix`, which join variables or untangle dimensions."""
        layout = self.layout
        copies = int(len(layout.fields) > 1 and not self.wide) + any(map(self._needs_copy, layout.fields))
        return copies * math.ceil(self.lines * self.short * self._cell_bytes)

    @property
    def _cell_bytes(self) -> float:
        return max(f.cell_bytes for f in self.layout.fields) if self.sparse else self.layout.dtype.itemsize

    def _needs_copy(self, field: Field) -> bool:
        samples, features = self.layout.sample_dims, self.layout.feature_dims(field)
        in_order = field.dims in (samples + features, features + samples)
        return not in_order or (len(field.dims) > 2 and isinstance(field.reader, NumpyReader | Kept))

    def without_readers(self) -> "Panels":
        return replace(self, layout=self.layout.without_readers())

    def long_box(self, block: Block) -> Box:
        return self.layout.split(self.layout.fields[block.part], block.box)[self.wide]

    def long_place(self, block: Block) -> tuple[int, ...]:
        return self.layout.split(self.layout.fields[block.part], block.place)[self.wide]

    def as_matrix(self, blocks: list[Block]) -> Any:
        """Samples × features."""
        if self.packed:
            return blocks[0].values
        parts = [self.layout.as_matrix(self.layout.fields[block.part], block.values) for block in blocks]
        if len(parts) == 1:
            return parts[0]
        if self.sparse:
            from scipy.sparse import hstack

            return hstack(parts, format="csr")
        if self.on_card:  # NumPy hands these to CuPy
            return np.concatenate(parts, axis=1)
        parts = [part.toarray() if hasattr(part, "toarray") else part for part in parts]
        return np.concatenate(parts, axis=1, out=buffer("panel", (len(parts[0]), self.short), self.layout.dtype))

    @property
    def holds_calls(self) -> bool:
        """Whether it can be read as PackedCalls."""
        field, *others = self.layout.fields
        return not others and field.reader.is_packed and self.layout.sample_dims == (genotypes.SAMPLE,)

    @property
    def can_stay_packed(self) -> bool:
        return self.wide and self.holds_calls

    @property
    def can_keep(self) -> bool:
        """A Dask array's blocks come through its graph, and its owner can persist it."""
        return not any(isinstance(field.reader, DaskReader) for field in self.layout.fields)

    @property
    def can_keep_on_card(self) -> bool:
        """Sparse variables are joined on the host."""
        return self.can_keep and (self.can_restage or len(self.layout.fields) == 1)

    @property
    def can_restage(self) -> bool:
        return all(field.density is None for field in self.layout.fields)

    @property
    def gains_from_restaging(self) -> bool:
        """Whether the chunks force panels far beyond a block's size."""
        block = max(jobs.LARGEST_BLOCK, self.restaging_scan.block_bytes)
        return self.can_restage and self.scan.block_bytes > 2 * block

    @cached_property
    def restaging_scan(self) -> Scan:
        size = jobs.block_bytes(self.layout.nbytes)
        return Scan(tuple(Part(f, f.chunks.coalesced(size / f.cell_bytes)) for f in self.layout.fields))

    def score_grid(self, modes: int) -> Grid:
        """Of tall panels: one box of scores each."""
        return Grid((*self.grids[0].axes, Axis.regular(modes, modes)))

    def _recut(self, field: Field) -> Grid:
        shape = self.layout.feature_shape(field) if self.wide else self.layout.sample_shape
        return self._spanning(field, Grid.of_cells(shape, self._lines(field)))

    def restaged(self, folder: Location) -> "Panels":
        """The same matrix, read from spools in panels of a block's size. `restage` fills them."""
        layout, fields = self.layout, []
        for number, (field, written) in enumerate(self.restaging_scan.parts):
            spool = Spool(folder / str(number), written, self._recut(field), field.dtype)
            fields.append(spool.as_field(field.name, field.dims, field.attrs))
        return Panels(replace(layout, fields=tuple(fields)), self.wide)

    def restaging(self, folder: Location) -> Copy:
        spools = [field.reader for field in self.restaged(folder).layout.fields if isinstance(field.reader, Spool)]
        return Copy(list(zip(self.layout.fields, spools, strict=True)), encodes=False)

    def kept(self, restaged: bool, on_card: bool, packs: bool) -> "Panels":
        """The same matrix, read from memory, in the panels that it would otherwise have. `keep` fills it."""

        def keeper(field: Field, slabs: Grid) -> Kept:
            if on_card:
                return CallsOnCard() if self.holds_calls else KeptOnCard()
            by_columns = restaged and self.wide and self.layout.sample_dims == field.dims[:1]
            return KeptInBits(field, slabs) if packs and by_columns and KeptInBits.suits(field, slabs) else Kept()

        fields = tuple(
            replace(field, chunks=self._recut(field) if restaged else field.chunks, reader=keeper(field, slabs))
            for field, slabs in self.restaging_scan.parts
        )
        return Panels(replace(self.layout, fields=fields), self.wide, on_card=on_card)

    def keeping(self, kept: "Panels") -> Keeping:
        scan = self.restaging_scan if self.can_restage else self.scan
        job = Keeping(Panels(self.layout, True, packed=True).scan if kept.holds_calls else scan, kept.layout.fields)
        if kept.on_card:
            job.around = using_card
        return job

    def keep(self, kept: "Panels", runtime: Runtime) -> "Panels":
        runtime.run(self.keeping(kept).allocate(), "Reading", None)
        return kept

    def restage(self, folder: Location, runtime: Runtime) -> "Panels":
        runtime.run_once(self.restaging(folder), "Restaging", "restage")
        return self.restaged(folder)
