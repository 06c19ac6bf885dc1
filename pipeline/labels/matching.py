"""Finding one set of labels in another."""

import numpy as np
import pandas as pd
import xarray as xr

from pipeline.core.boxes import Array
from pipeline.errors import InputError
from pipeline.labels.selection import is_longitude


def match_labels(name: str, wanted: xr.Variable, offered: xr.Variable) -> Array:
    """Each wanted label's position among those offered, or -1.

    Numbers match to the precision of float32, in which many files hold their grids, and longitudes
    match modulo 360.
    """
    want, have = (_comparable(each.to_numpy()) for each in (wanted, offered))
    if want.shape == have.shape and pd.Index(want).equals(pd.Index(have)):
        return np.arange(len(want))
    slack = 0.0
    if want.dtype.kind in "iuf" and have.dtype.kind in "iuf":
        if "f" in (want.dtype.kind, have.dtype.kind):
            spacing = np.diff(np.unique(want.astype(float))).min(initial=np.inf)
            slack = min(4 * np.finfo(np.float32).eps * max(np.abs(want).max(), np.abs(have).max()), spacing / 4)
            want, have = want.astype(float), have.astype(float)
        if is_longitude(name, wanted):
            want, have = (want + slack) % 360, (have + slack) % 360
    elif want.dtype.kind != have.dtype.kind or want.dtype.kind == "O":
        want, have = (np.array(list(map(str, each)), object) for each in (want, have))
    index = pd.Index(have)
    if not index.is_unique:
        raise InputError(
            f"The label {index[index.duplicated()][0]} occurs twice along {name!r}, so it cannot be matched."
        )
    if not slack:
        return np.asarray(index.get_indexer(want))
    order = np.argsort(have)
    nearest = index[order].get_indexer(want, method="nearest", tolerance=slack)
    return np.where(nearest < 0, -1, order[nearest])


def _comparable(labels: Array) -> Array:
    """Each format has its own type of text."""
    text = np.char.decode(labels, errors="replace") if labels.dtype.kind == "S" else labels
    return text.astype(object) if text.dtype.kind in "UT" else text
