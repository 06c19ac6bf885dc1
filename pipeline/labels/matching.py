"""Finding one set of labels in another."""

import numpy as np
import pandas as pd
import xarray as xr

from pipeline.core.boxes import Array
from pipeline.errors import InputError
from pipeline.labels.selection import label_text
from pipeline.sources.cf import is_longitude
from pipeline.sources.source import as_text


def match_labels(name: str, wanted: xr.Variable, offered: xr.Variable) -> Array:
    """Each wanted label's position among those offered, or -1.

    Numbers match to the precision of float32, in which many files hold their grids, and longitudes
    match modulo 360. A number matches its text, such as a column's heading.
    """
    want, have = (_comparable(each.to_numpy()) for each in (wanted, offered))
    if want.shape == have.shape and pd.Index(want).equals(pd.Index(have)):
        return np.arange(len(want))
    if not len(have):
        return np.full(len(want), -1)
    if {want.dtype.kind, have.dtype.kind} in ({"O", "f"}, {"O", "i"}):
        want, have = _as_numbers(want), _as_numbers(have)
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
    codes, distinct = pd.factorize(have, use_na_sentinel=False)
    if slack:
        order = np.argsort(distinct)
        nearest = pd.Index(distinct[order]).get_indexer(want, method="nearest", tolerance=slack)
        found = np.where(nearest < 0, -1, order[nearest])
    else:
        found = pd.Index(distinct).get_indexer(want)
    _, first, counts = np.unique(codes, return_index=True, return_counts=True)
    if (twice := (found >= 0) & (counts[found] > 1)).any():
        label = label_text(wanted[int(twice.argmax())])
        raise InputError(f"The label {label} occurs twice along {name!r}, so it cannot be matched.")
    return np.where(found < 0, -1, first[found])


def _comparable(labels: Array) -> Array:
    """Text as Python's strings, since each format has its own type for it."""
    text = as_text(labels)
    return text.astype(object) if text.dtype.kind in "UT" else text


def _as_numbers(labels: Array) -> Array:
    """Unchanged, unless every one is a number."""
    numbers = np.asarray(pd.to_numeric(labels, errors="coerce"))
    return labels if pd.isna(numbers).any() else numbers
