"""A label of the samples that the fit never saw, such as each person's population, from a table."""

import csv
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from pipeline.errors import InputError, SettingsError, suggestion
from pipeline.location import Location, storage_errors
from pipeline.plots.cells import Cells, texts
from pipeline.plots.colouring import MOST_CODES
from pipeline.progress import log
from pipeline.result import Result


def with_label(result: Result, file: Location, column: str) -> Result:
    """Rows are matched by whichever other column holds the most of the samples' own labels."""
    scores = Cells.scores(result)
    dim = scores.dims[0]
    if len(scores.dims) > 1 or dim not in scores.labels:
        raise SettingsError("--labels needs samples along one dimension that has labels to match by.")
    if column in result.dataset.variables and (column == dim or column not in scores.labels):
        raise SettingsError(f"The result has its own {column!r}. Rename that column in {file}.")
    table = _read(file)
    if column not in table:
        raise SettingsError(f"There is no column {column!r} in {file}. {suggestion(column, table.columns)}")
    samples = pd.Index(texts(scores.labels[dim].to_numpy()))
    matches = {key: samples.isin(table[key]).sum() for key in table if key != column}
    if not any(matches.values()):
        raise InputError(f"No column of {file} holds labels of the samples, such as {samples[0]!r}.")
    key = max(matches, key=lambda each: (matches[each], table[each].is_unique))
    rows = table.loc[table[key].isin(samples), [key, column]].drop_duplicates().set_index(key)[column]
    if not rows.index.is_unique:
        raise InputError(f"{file} gives {rows.index[rows.index.duplicated()][0]!r} more than one {column!r}. Keep one.")
    log.info("Matched %s of %s samples by the column %r.", f"{matches[key]:,}", f"{len(samples):,}", key)
    values = rows.reindex(samples, fill_value="")
    numbers = pd.to_numeric(values, errors="coerce")
    is_quantity = (numbers.notna() | values.isin(["", "NA"])).all() and numbers.nunique() > MOST_CODES
    label = xr.Variable(dim, np.asarray(numbers if is_quantity else values.astype(object)))
    return replace(result, dataset=result.dataset.assign_coords({column: label}))


def _read(file: Location) -> pd.DataFrame:
    try:
        with storage_errors(), file.fs.open(file.path, "rt", encoding="utf-8-sig") as text:
            return pd.read_csv(text, sep=None, engine="python", dtype=str, na_filter=False, skipinitialspace=True)
    except (ValueError, csv.Error) as error:
        raise InputError(f"Cannot read {file} as a table in UTF-8 with a header: {error}") from None
