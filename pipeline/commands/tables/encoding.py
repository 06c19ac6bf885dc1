"""Columns of labels and numbers as the bytes of Parquet, CSV or TSV."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import xarray as xr

from pipeline.commands.tables import vector_column
from pipeline.commands.tables.sheets import VECTOR, Sheet
from pipeline.core.boxes import Array, Grid

_DATES_AT_ONCE = 1_000_000
_FORMULA = r"^\s*[=+\-@]|^[\t\r]"
_HARMLESS = r"^[+-]?[0-9]*\.?[0-9]*$"  # a number, or a strand's sign


def schema_of(sheets: Sequence[Sheet], as_text: bool) -> pa.Schema:
    """The schema that all parts share. A label that only some variables have is empty in the rows of the others."""
    types: dict[str, pa.DataType] = {}
    for sheet in sheets:
        types |= {name: _type_of(each, as_text) for name, each in sheet.labels.items() if each.ndim == 0}
        types |= dict.fromkeys(sheet.numbered, pa.int64())
        types |= {name: _type_of(each, as_text) for name, each in sheet.labels.items()}
    if vector := sheets[0].vector:
        return pa.schema(types | {VECTOR: pa.list_(pa.from_numpy_dtype(np.dtype(vector)), len(sheets[0].modes))})
    return pa.schema(types | dict.fromkeys(sheets[0].modes, pa.from_numpy_dtype(sheets[0].values.dtype)))


def _type_of(labels: xr.Variable, as_text: bool) -> pa.DataType:
    dtype = labels.dtype
    if not isinstance(dtype, np.dtype) or dtype.kind not in ("biufM" if as_text else "biufmM"):
        return pa.string()
    if dtype.kind == "M" and as_text:  # leave out the time of day, or the fraction of a second, if always zero
        for unit, coarse in (("M8[D]", pa.date32()), ("M8[s]", pa.timestamp("s"))):
            grid = Grid.of_cells(labels.shape, _DATES_AT_ONCE)
            runs = (labels[grid.box(number)].to_numpy() for number in range(grid.count))
            if all(((run == run.astype(unit)) | np.isnat(run)).all() for run in runs):
                return coarse
    return pa.from_numpy_dtype(dtype.newbyteorder("="))


def table_of(columns: Mapping[str, Array], schema: pa.Schema) -> pa.Table:
    rows = len(columns[schema.names[-1]])
    arrays = [
        _array(columns[each.name], each.type) if each.name in columns else pa.nulls(rows, each.type) for each in schema
    ]
    return pa.Table.from_arrays(arrays, schema=schema)


def _array(values: Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_fixed_size_list(kind):  # a sample without scores has NaN, since older Arrow cannot read a null here
        return pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), type=kind)
    if kind != pa.string():
        has_gaps = values.dtype.kind != "f" or bool(np.isnan(values).any())  # Arrow's own search is slow
        array = pa.array(values.astype(values.dtype.newbyteorder("="), copy=False), from_pandas=has_gaps)
        return array if array.type == kind else array.cast(kind)
    if values.dtype == object and pd.api.types.infer_dtype(values, skipna=False) == "string":
        return pa.array(values, kind)
    items = pd.Index(values).astype(object) if values.dtype.kind == "m" else values.tolist()
    return pa.array([each if isinstance(each, str) else _text(each) for each in items], kind)


def _text(label: Any) -> str | None:
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    return None if pd.isna(label) is True else str(label)


def write_parquet(table: pa.Table, file: Any, numbers: Collection[str]) -> None:
    text = [each.name for each in table.schema if each.type == pa.string()]
    # Scores are as good as random bytes: compressing them takes longer than computing them, and saves under a tenth.
    labels = {each.name: "zstd" for each in table.schema if each.name not in numbers}
    options = {"use_dictionary": text, "compression": labels, "write_statistics": list(labels)}
    by_arrow = partial(pyarrow.parquet.write_table, row_group_size=max(len(table), 1), **options)
    if pa.types.is_fixed_size_list(table.schema.types[-1]) and min(len(table), table.num_columns - 1):
        vector_column.write(table, file, by_arrow)
    else:
        by_arrow(table, file)


def write_delimited(table: pa.Table, file: Any, delimiter: str, header: bool) -> None:
    columns = [_inert(each) if each.type == pa.string() else each for each in table.columns]
    names = _inert(pa.array(table.column_names)).to_pylist()
    if delimiter == ",":
        options = pyarrow.csv.WriteOptions(include_header=header)
        pyarrow.csv.write_csv(pa.Table.from_arrays(columns, names), file, options)
        return
    # Arrow's writer quotes all text or none. The tools that read TSV, such as awk and PLINK, take quotes literally.
    if header:
        file.write(f"{delimiter.join(_quoted(pa.array(names), delimiter).to_pylist())}\n".encode())
    cells = [_quoted(each, delimiter) if each.type == pa.string() else each.cast(pa.string()) for each in columns]
    lines = pc.binary_join_element_wise(*cells, delimiter, null_handling="replace")
    file.write("".join(f"{line}\n" for line in lines.to_pylist()).encode())


def _quoted(text: Any, delimiter: str) -> Any:
    """The text, with quotes around only those values that would break their row without."""
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, f'["\r\n{delimiter}]'), quoted, text)


def _inert(text: Any) -> Any:
    """The text, with an apostrophe before each value that a spreadsheet would run as a formula."""
    runs = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _HARMLESS))
    return pc.if_else(runs, pc.binary_join_element_wise("'", text, ""), text)
