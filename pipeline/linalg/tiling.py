"""What the passes over tall and wide panels share: the size of their tiles, and the memory that these take."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.core.boxes import Array, Box
from pipeline.core.memory import Card
from pipeline.kernels.cutting import cached_tile_length, cut, narrow_tile_length, tile_length
from pipeline.kernels.device import MOST_NARROW, STRIP, Device, cuda_device, device_of
from pipeline.kernels.tile import Tile, Window
from pipeline.linalg import card_costs
from pipeline.linalg.panels import Panels
from pipeline.prepare.recipe import Recipe
from pipeline.prepare.step import Known


@dataclass(frozen=True)
class Tiling:
    panels: Panels  # without their readers
    recipe: Recipe
    known: Known
    dtype: np.dtype[Any]  # of the products
    live: Array | None  # along the short side, once it has been counted
    square: bool = False  # the tiles are added to a total of short × short
    takes_sparse: bool = True
    compiled: bool = False
    whole: bool = False  # an earlier pass found a good value in every cell
    card: Card | None = None

    @property
    def device(self) -> Device:
        return cuda_device(self.dtype) if self.card else device_of(self.compiled, self.lines())

    @property
    def _fills_on_host(self) -> bool:
        """So even a GPU's tiles visit the host, and must be of its size."""
        return self.recipe.missing == "iterate"

    def lines(self, itemsize: int | None = None) -> int:
        """Of the long side, in one tile."""
        itemsize = itemsize or self.recipe.tile_dtype(self.dtype).itemsize
        lines = tile_length(self.panels.short, itemsize, self.square)
        if self.compiled and itemsize == self.dtype.itemsize == 4:  # that total is not swept for each tile
            # A wide tile learns its features' statistics, which takes more Python than staying in the cache saves.
            lines = cached_tile_length(self.panels.short, self.square) if self.square or not self.panels.wide else lines
        elif self.compiled and itemsize == 8 and self.panels.short <= MOST_NARROW and not self.panels.wide:
            lines = narrow_tile_length(self.panels.short)
        elif self.card and not self._fills_on_host:
            lines = card_costs.tile_length(self.panels.short, self.card)
        return min(self.panels.lines, lines)

    @property
    def stays_sparse(self) -> bool:
        return self.panels.sparse and self.takes_sparse and self.recipe.keeps_sparse

    @property
    def packs(self) -> bool:
        """Whether each panel is one tile of genotypes, with two bits a call."""
        panels, recipe = self.panels, self.recipe
        are_calls = panels.packed or (recipe.genotypes and panels.layout.dtype == np.int8 and panels.can_restage)
        return self.compiled and panels.wide and are_calls and recipe.keeps_packed

    @property
    def is_plain(self) -> bool:
        """Whether each panel is dense, goes as it is into compiled float32 products, and has no gap but NaN."""
        is_single = self.compiled and not self.card and self.recipe.tile_dtype(self.dtype) == np.float32
        return is_single and not (self.panels.sparse or self.recipe.genotypes)

    def window(self, samples: Box, part: int = 0, features: Box = ()) -> Window:
        window, sizes = Window.of(self.panels.layout, self.recipe.design, samples, part, features), self.recipe.sizes
        return window if sizes is None else window._replace(sizes=sizes[samples].ravel())

    def cut(self, matrix: Any, window: Window) -> Iterator[tuple[slice, Tile]]:
        """Of a panel. Samples whose size in the window is 0 are left out already."""
        for run, tile in self._cut(matrix, window):
            if tile.window.sizes is not None and not tile.window.sizes.all():
                tile.keep_rows(tile.live & (tile.window.sizes > 0))
            yield run, tile

    def _cut(self, matrix: Any, window: Window) -> Iterator[tuple[slice, Tile]]:
        device = self.device
        if self.card:
            from pipeline.kernels.cuda.blocks import cut as cut_on_card

            how = {"by_rows": not self.panels.wide, "genotypes": self.recipe.genotypes, "whole": self.whole}
            return cut_on_card(matrix, window, self.lines(), packs=self.panels.wide and self.recipe.keeps_packed, **how)
        if self.packs and (tile := device.packed_tile(matrix, window)):
            return iter([(slice(0, len(tile.gaps.columns)), tile)])
        sizes = None if self.panels.wide else self.recipe.sizes_if_whole(matrix, self.dtype)
        return cut(
            matrix,
            window if sizes is None else window._replace(sizes=sizes),
            self.recipe.tile_dtype(self.dtype),
            self.lines(),
            by_rows=not self.panels.wide,
            genotypes=self.recipe.genotypes,
            sparse=self.stays_sparse,
            device=device,
            whole=self.whole or sizes is not None,
        )

    def work_bytes(self, width: int = 0) -> int:
        """Of one fold whose tiles are multiplied by `width` columns. It holds for a later attempt in float64 too."""
        panels, short, lines = self.panels, self.panels.short, self.lines()
        if self.card and not self._fills_on_host:  # only numbers for each row and column reach the host
            rows, columns = (short, lines) if panels.wide else (lines, short)
            counted = panels.lines if panels.packed else lines
            steps = self.recipe.work_bytes(rows, 0) + self.recipe.work_bytes(0, columns)
            return panels.copy_bytes * (not panels.on_card) + steps + 16 * lines * width + 8 * 24 * (counted + short)
        cells, converted = short * lines, self.recipe.tile_dtype(self.dtype) != self.dtype
        values = max(8 * short * self.lines(8), cells * self.dtype.itemsize) + 4 * cells * converted
        masks, taken = 3 * cells, cells * panels.layout.dtype.itemsize * (panels.wide + panels.sparse)
        steps = self.recipe.work_bytes(*((short, lines) if panels.wide else (lines, short)))
        tile = values + masks + taken + steps + 16 * lines * width
        if self.stays_sparse:  # unless the panel has gaps
            copies = 4 + self.recipe.sparse_copies
            tile = max(tile, copies * panels.scan.block_bytes + 16 * panels.lines * width)
        elif panels.sparse:
            tile += panels.scan.block_bytes
        if self.packs:  # beside one decoded tile: the calls and their copies, and each variant's values and sums
            tile = values + panels.lines * (short + 1500 + 24 * width)
        if self.compiled and width:  # the thin matrices are copied into strips
            tile += 12 * short * (width + STRIP)
        return panels.copy_bytes + tile + 8 * 12 * short
