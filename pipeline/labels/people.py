"""Samples as PLINK names them: by a family's ID (FID) and their own (IID)."""

from collections.abc import Mapping

import pandas as pd
import xarray as xr

from pipeline.labels.pairing import is_counter
from pipeline.sources.genotypes import FAMILY, JOINED
from pipeline.sources.source import as_text


def id_label(dim: str, labels: Mapping[str, xr.Variable]) -> str | None:
    """The label that names the samples: the dimension's own, unless it is absent or only counts beside some names."""
    along = {name: each for name, each in labels.items() if each.dims == (dim,)}
    if dim in along and (FAMILY in along or not is_counter(along[dim])):
        return dim
    texts = (name for name, each in along.items() if each.dtype.kind in "OSUT")
    return next((name for name in texts if pd.Index(_texts(along[name])).is_unique), dim if dim in along else None)


def people_of(dim: str, labels: Mapping[str, xr.Variable]) -> pd.DataFrame:
    """The columns FID, if there are families, and IID, as the input's file had them. There must be an `id_label`."""
    ids = _texts(labels[str(id_label(dim, labels))])
    if FAMILY not in labels or labels[FAMILY].dims != (dim,):
        return pd.DataFrame({"IID": ids}, dtype=object)
    families = _texts(labels[FAMILY])
    if all(each.startswith(f"{family}_") for family, each in zip(families, ids, strict=True)):
        own = [each[len(family) + 1 :] for family, each in zip(families, ids, strict=True)]
        # Older results do not say, but IDs were joined only where they repeated.
        if labels[FAMILY].attrs.get(JOINED, len(set(own)) < len(own)):
            ids = own
    return pd.DataFrame({"FID": families, "IID": ids}, dtype=object)


def _texts(labels: xr.Variable) -> list[str]:
    return ["" if pd.isna(each) is True else str(each) for each in as_text(labels.to_numpy())]
