"""Loadings along the genome, and the regions that dominate a mode."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import chdtrc

from pipeline.core.boxes import Array, even_slices
from pipeline.plots.cells import Cells, label_blocks, texts
from pipeline.plots.curves import trace
from pipeline.plots.rulers import Ruler
from pipeline.plots.style import BLUE, RED, literal
from pipeline.sources.genotypes import CHROMOSOME, POSITION

MOST_POINTS = 50_000
_MOST_SHADED = 60  # chromosomes; more are the scaffolds of a draft assembly
_VALUES_AT_ONCE = 8_000_000
_ENRICHMENT = 3  # a region's variants hold this many times their even share of a mode, or more
_DOMINANT = 0.1  # of a mode's squared loadings
_CHANCE = 1e-4  # that a mode of noise is flagged


class Region(NamedTuple):
    chromosome: str
    first: int
    last: int
    variants: int
    share: float  # of the mode's squared loadings

    def __str__(self) -> str:
        return f"{self.chromosome}:{self.first:,}–{self.last:,}"


@dataclass(frozen=True)
class Genome:
    """The chromosomes end to end in their natural order, however the map is sorted."""

    cells: Cells
    names: list[str]
    chromosome: Array  # of each variant, as its place in `names`
    position: Array

    @classmethod
    def of(cls, cells: Cells) -> "Genome | None":
        own = cells.along(cells.dims[0]) if len(cells.dims) == 1 else {}
        if CHROMOSOME not in own or POSITION not in own or own[POSITION].dtype.kind not in "iu":
            return None
        seen: dict[str, int] = {}
        codes = np.empty(cells.size, np.int32)
        for box, values in label_blocks(own[CHROMOSOME]):
            within, distinct = pd.factorize(values, use_na_sentinel=False)
            codes[box] = np.array([seen.setdefault(each, len(seen)) for each in texts(np.asarray(distinct))])[within]
        names = sorted(seen, key=_naturally)
        ranks = np.argsort([seen[name] for name in names]).astype(np.int32)
        position = np.concatenate([values for _, values in label_blocks(own[POSITION])]).astype(np.int64)
        return cls(cells, names, ranks[codes], position)

    @cached_property
    def _layout(self) -> tuple[Array, Array]:
        """The edges of the chromosomes on the axis, and what each one's positions are moved by."""
        ends = pd.Series(self.position).groupby(self.chromosome).agg(["min", "max"]).to_numpy(float)
        lengths = np.maximum(ends[:, 1] - ends[:, 0], 1)
        margin = lengths.sum() / 20 / max(len(lengths), 10)
        edges = np.append(0, np.cumsum(lengths + 2 * margin))
        return edges, edges[:-1] + margin - ends[:, 0]

    @cached_property
    def regions(self) -> list[Region | None]:
        """For each mode, the region that dominates it."""
        return list(self._regions())

    def _regions(self) -> Iterator[Region | None]:
        order = np.lexsort((self.position, self.chromosome))
        for run in even_slices(self.cells.rows, max(1, _VALUES_AT_ONCE // self.cells.size)):
            for loadings in self.cells.read(range(run.start, run.stop)):
                live = order[np.abs(loadings[order]) > 0]  # neither filtered out nor monomorphic
                yield self._dominant(live, loadings[live] ** 2)

    def _dominant(self, variants: Array, squares: Array) -> Region | None:
        """The run of variants that most exceeds `_ENRICHMENT` times its even share, if it is large and no accident.

        That is the run of the largest sum (Kadane's problem), so no width of a window has to be chosen.
        """
        if not squares.sum() > 0:
            return None
        count, shares, chromosome = len(squares), squares / squares.sum(), self.chromosome[variants]
        excess = shares * (self.position[variants] > 0) - _ENRICHMENT / count  # the position 0 means unknown
        after = np.cumsum(excess) - chromosome  # no run gains more than 1, so none crosses to the next chromosome
        before = after - excess
        last = int(np.argmax(after - np.minimum.accumulate(before)))
        first = int(np.argmin(before[: last + 1]))
        held = shares[first : last + 1]
        is_many = held.sum() - held.max() >= _DOMINANT / 2  # one rare variant is not linkage
        if held.sum() < _DOMINANT or not is_many or count * chdtrc(len(held), count * held.sum()) > _CHANCE:
            return None
        start, stop = self.position[variants[[first, last]]].tolist()
        return Region(self.names[chromosome[last]], start, stop, len(held), float(held.sum()))

    def draw(self, ax: Axes, row: int, region: Region | None = None) -> None:
        """A point for each variant that has a value, or where they are too many, the band that holds them."""
        edges, shifts = self._layout
        places, values = self.position + shifts[self.chromosome], self.cells.read([row])[0]
        live = ~np.isnan(values)
        if live.sum() <= MOST_POINTS:
            size = float(np.clip(300 / np.sqrt(max(live.sum(), 1)), 2, 16))
            ax.scatter(places[live], values[live], size, color=BLUE, linewidths=0, rasterized=live.sum() > 2000)
        else:  # the counted allele is arbitrary, so a mean over variants would say nothing
            curves = trace(self.cells, Ruler("", xr.Variable(self.cells.dims, places)), [row])
            low, high = (each[0] for each in curves.band or (curves.mean, curves.mean))
            ax.vlines(curves.places, low, high, color=BLUE, linewidth=0.9, rasterized=True)
        if region:
            ends = np.add((region.first, region.last), shifts[self.names.index(region.chromosome)])
            name = f"{literal(region)} holds {region.share:.0%}"
            ax.axvspan(*ends, color=RED, alpha=0.25, linewidth=3, zorder=0, label=name)
            side = "upper" if np.nanmax(values) > -np.nanmin(values) else "lower"  # beside the peak, there is room
            corner: Any = f"{side} {'right' if ends[0] < edges[-1] / 2 else 'left'}"
            ax.legend(loc=corner, fontsize="small")
        ax.set_xlim(edges[0], edges[-1])
        self._dress(ax)

    def _dress(self, ax: Axes) -> None:
        edges, shifts = self._layout
        if len(self.names) == 1:
            marks = MaxNLocator(6).tick_values(*(edges - shifts[0]))
            marks = [each for each in marks if max(0, edges[0] - shifts[0]) <= each <= edges[1] - shifts[0]]
            ax.set_xticks(np.add(marks, shifts[0]), [f"{each / 1e6:.9g}" for each in marks])
            ax.set_xlabel(f"Chromosome {literal(self.names[0])} (Mb)")
            return
        for start, stop in zip(edges[1::2], edges[2::2], strict=False) if len(self.names) <= _MOST_SHADED else ():
            ax.axvspan(start, stop, color="black", alpha=0.06, linewidth=0, zorder=0)
        ticks: dict[float, str] = {}
        previous = -np.inf
        for middle, name in zip((edges[:-1] + edges[1:]) / 2, self.names, strict=True):
            short = literal(name.removeprefix("chr") or name, 8)
            if middle - previous > 0.012 * (len(short) + 1) * edges[-1]:  # else the names would touch
                ticks[previous := middle] = short
        ax.set_xticks(list(ticks), list(ticks.values()), fontsize="small")
        ax.tick_params(axis="x", length=0)
        ax.set_xlabel("Chromosome")


def _naturally(name: str) -> tuple[float, str]:
    plain = name.upper().removeprefix("CHR")
    return (int(plain), "") if plain.isdecimal() else (np.inf, {"X": " 1", "Y": " 2"}.get(plain, plain))
