"""A label of the samples that the fit never saw, such as each person's population, from a table."""

import csv
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from pipeline.core.location import Location, storage_errors
from pipeline.core.progress import log
from pipeline.errors import InputError, SettingsError, suggestion
from pipeline.plots.cells import Cells, is_quantity, texts
from pipeline.plots.colouring import MOST_CODES
from pipeline.store.result import Result


def with_label(result: Result, file: Location, column: str) -> Result:
    """Rows are matched by whichever other column shares the most values with a label of the samples."""
    scores = Cells.scores(result)
    dim = scores.dims[0]
    own = {name: each for name, each in scores.along(dim).items() if name == dim or not is_quantity(each)}
    if len(scores.dims) > 1 or not own:
        raise SettingsError("--labels needs samples along one dimension that has labels to match by.")
    if column in result.dataset.variables and (column == dim or column not in scores.labels):
        raise SettingsError(f"The result has its own {column!r}. Rename that column in {file}.")
    table = _read(file)
    if column not in table:
        raise SettingsError(f"There is no column {column!r} in {file}. {suggestion(column, table.columns)}")
    names = [pd.Index(texts(each.to_numpy())) for name, each in own.items() if name == dim or dim not in own]
    pairs = [(each, key) for each in names for key in table if key != column]
    shared = [len(each.intersection(table[key])) for each, key in pairs]
    if not any(shared):
        raise InputError(f"No column of {file} holds labels of the samples, such as {names[0][0]!r}.")
    samples, key = pairs[int(np.argmax(shared))]
    rows = table.loc[table[key].isin(samples), [key, column]].drop_duplicates().set_index(key)[column]
    if not rows.index.is_unique:
        raise InputError(f"{file} gives {rows.index[rows.index.duplicated()][0]!r} more than one {column!r}. Keep one.")
    log.info(
        "Matched %s of %s samples by the column %r.", f"{samples.isin(rows.index).sum():,}", f"{len(samples):,}", key
    )
    values = rows.reindex(samples, fill_value="")
    numbers = pd.to_numeric(values, errors="coerce")
    is_measured = (numbers.notna() | values.isin(["", "NA"])).all() and numbers.nunique() > MOST_CODES
    label = xr.Variable(dim, np.asarray(numbers if is_measured else values.astype(object)))
    return replace(result, dataset=result.dataset.assign_coords({column: label}))


def _read(file: Location) -> pd.DataFrame:
    try:
        with storage_errors(), file.fs.open(file.path, "rt", encoding="utf-8-sig") as text:
            return pd.read_csv(text, sep=None, engine="python", dtype=str, na_filter=False, skipinitialspace=True)
    except (ValueError, csv.Error) as error:
        raise InputError(f"Cannot read {file} as a table in UTF-8 with a header: {error}") from None
