"""Two common products whose layout is not what it seems: ERA5 with recent data, and the output of WRF."""

from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.core.boxes import Array, Index
from pipeline.sources.arrays import DaskReader
from pipeline.sources.source import Field, Reader, Source, as_text

EXPERIMENT = "expver"


class _FirstPresent(Reader):
    def __init__(self, first: Field, second: Field) -> None:
        self.first, self.second = first, second
        self.cost = replace(first.reader.cost, block_copies=first.reader.cost.block_copies + 2.25)

    def read(self, index: Index, out: Array) -> Any:
        out[...] = self.first.read(index, out)
        if (gaps := np.isnan(out)).any():
            np.copyto(out, self.second.read(index), where=gaps)
        return out


def has_experiments(source: Source) -> bool:
    labels = source.coords.get(EXPERIMENT)
    if labels is None or labels.sizes != {EXPERIMENT: 2}:
        return False
    return {str(each).lstrip("0").removesuffix(".0") for each in as_text(labels.values)} == {"1", "5"}


def with_one_experiment(source: Source) -> Source:
    """ERA5 keeps final data at `expver` 1 and the latest months at 5. Each step is in one, and a gap in the other."""
    if not has_experiments(source):
        return source
    final, recent = (source.isel({EXPERIMENT: int(each)}) for each in np.argsort(source.coords[EXPERIMENT].values))
    fields = dict(final.fields)
    for name, first in final.fields.items():
        if EXPERIMENT in source.fields[name].dims and first.dtype.kind == "f":
            second = recent.fields[name]
            reader: Reader = _FirstPresent(first, second)
            if isinstance(first.reader, DaskReader) and isinstance(second.reader, DaskReader):
                reader = DaskReader(np.where(np.isnan(first.reader.array), second.reader.array, first.reader.array))
            fields[name] = replace(first, reader=reader)
    coords = {name: each for name, each in final.coords.items() if name != EXPERIMENT}
    note = f"The two values of {EXPERIMENT!r} are merged: ERA5 (1) where there is data, and ERA5T (5) elsewhere."
    return replace(source, fields=fields, coords=coords, notes=(*source.notes, note))


def with_fixed_grid(source: Source) -> Source:
    """WRF repeats its latitudes and longitudes at every step. They change only in a nest that moves."""
    fixed = {
        name: each[0]
        for name, each in source.coords.items()
        if name.startswith(("XLAT", "XLONG")) and each.dims[:1] == ("Time",) and each.size and each[0].equals(each[-1])
    }
    return replace(source, coords={**source.coords, **fixed})
