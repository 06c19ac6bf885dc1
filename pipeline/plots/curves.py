"""Values along one axis: a line, or where there are more values than pixels, the band that holds them all."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from pipeline.core.boxes import Array, whole
from pipeline.plots.cells import Cells, bin_of
from pipeline.plots.rulers import Ruler, eastward, western_edge

LONGEST_LINE = 4000
_BINS = 800


class Curves(NamedTuple):
    """Values as rows × places. The band is the lowest and highest value where several cells share a place."""

    places: Array
    mean: Array
    band: tuple[Array, Array] | None = None

    def draw(self, ax: Axes, row: int, colour: str | None, label: str | None = None) -> None:
        marker = "." if len(self.places) <= 40 else ""
        width = 0.8 if self.band or len(self.places) > 500 else 1.3
        (line,) = ax.plot(self.places, self.mean[row], color=colour, linewidth=width, marker=marker, label=label)
        if self.band:
            low, high = (each[row] for each in self.band)
            ax.fill_between(self.places, low, high, color=line.get_color(), alpha=0.3, linewidth=0, rasterized=True)
        ax.margins(x=0.01)


def trace(cells: Cells, ruler: Ruler, rows: Sequence[int]) -> Curves:
    """Cells that share a place, such as an ensemble's members, share a band too."""
    if cells.size <= LONGEST_LINE:
        places = ruler.at(cells, whole(cells.shape))
        places = eastward(places, western_edge(places)) if ruler.is_longitude else places
        if len(np.unique(places)) == len(places):
            order = np.argsort(places)
            return Curves(places[order], cells.read(rows)[:, order])

    span, shape = ruler.span(cells), (len(rows), _BINS)
    low, high, sums, counts = np.full(shape, np.nan), np.full(shape, np.nan), np.zeros(shape), np.zeros(shape)
    place_sums, members = np.zeros(_BINS), np.zeros(_BINS)
    for box, values in cells.blocks(rows):
        places = ruler.at(cells, box)
        if not (places[1:] >= places[:-1]).all() or not np.isfinite(places).all():
            order = np.flatnonzero(np.isfinite(places))
            order = order[np.argsort(places[order])]
            places, values = places[order], values[:, order]
        if not len(places):
            continue
        bins = bin_of(places, span, _BINS)
        # The places are sorted, so each bin is one run of cells, and reduceat is twice as fast as a groupby.
        starts = np.flatnonzero(np.diff(bins, prepend=-1))
        touched, known = bins[starts], ~np.isnan(values)
        low[:, touched] = np.fmin(low[:, touched], np.fmin.reduceat(values, starts, axis=1))
        high[:, touched] = np.fmax(high[:, touched], np.fmax.reduceat(values, starts, axis=1))
        sums[:, touched] += np.add.reduceat(np.where(known, values, 0), starts, axis=1, dtype=float)
        counts[:, touched] += np.add.reduceat(known, starts, axis=1, dtype=np.int32)
        place_sums[touched] += np.add.reduceat(places, starts)
        members[touched] += np.diff(starts, append=len(bins))
    used = members > 0
    mean = sums / np.where(counts > 0, counts, np.nan)
    return Curves(place_sums[used] / members[used], mean[:, used], (low[:, used], high[:, used]))
