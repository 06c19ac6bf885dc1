"""Telling the samples that were in a fit from new ones."""

import math
from collections.abc import Mapping

import pandas as pd
import xarray as xr

from pipeline.commands.history import hashes_of
from pipeline.labels.layout import Data
from pipeline.labels.pairing import is_counter
from pipeline.labels.people import id_label, people_of
from pipeline.settings import Settings
from pipeline.sources.genotypes import FAMILY
from pipeline.store.result import Result

_Labels = Mapping[str, xr.Variable]


def count_fitted(data: Data, result: Result, settings: Settings, dropped_too: bool = False) -> int | None:
    """How many of these samples took part in the fit. None if neither their labels nor their file can tell.

    `dropped_too` also counts those that the fit read but left out for their gaps.
    """
    dims, attrs = data.layout.sample_dims, result.dataset.attrs
    if dims == result.sample_dims:
        counts = [_shared(dim, result, data.labels([dim]), dropped_too) for dim in dims]
        if None not in counts:
            return math.prod(each or 0 for each in counts)
    if not attrs["fingerprint"] or not data.source.files:
        return None
    if not data.source.has_fingerprint(attrs["fingerprint"].partition("-")[0]):  # the part that a move keeps
        return 0
    is_whole = settings.select in (None, result.settings.select) and data.layout.n_samples >= attrs["n_samples"]
    if not is_whole or (dropped_too and data.layout.n_samples > attrs["n_samples"]):  # dropped, or never selected
        return None
    return int(attrs["n_samples"])


def _shared(dim: str, result: Result, new: _Labels, dropped_too: bool) -> int | None:
    old = result.labels([dim])
    names = id_label(dim, old), id_label(dim, new)
    if names[0] is None or names[1] is None or (is_counter(old[names[0]]) and is_counter(new[names[1]])):
        return None
    if FAMILY in old or FAMILY in new:
        fitted, given = people_of(dim, old), people_of(dim, new)
        # Files often differ in the families that they name, so those count only where IDs repeat.
        by_id = FAMILY not in old or FAMILY not in new or (fitted["IID"].is_unique and given["IID"].is_unique)
        keys = [pd.util.hash_pandas_object(each["IID"] if by_id else each, index=False) for each in (fitted, given)]
    else:
        keys = [pd.Series(hashes_of([each], each.size)) for each in (old[names[0]], new[names[1]])]
    if not dropped_too and "scores" in result.dataset and len(result.sample_dims) == 1:
        scores = result.field("scores")
        keys[0] = keys[0][pd.notna(scores.read((slice(0, scores.shape[0]), slice(0, 1)))[:, 0])]
    return int(keys[1].isin(keys[0]).sum())
