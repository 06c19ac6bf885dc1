"""The pages of a list column are written directly. Arrow's own writer, and other readers, are the references."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.commands.tables import vector_column
from pipeline.commands.tables.encoding import write_parquet
from pipeline.core import thrift
from pipeline.sources import open_source
from pipeline.sources.source import Request


def table_with(matrix, labels=1):
    rows = len(matrix)
    columns = {"id": [f"doc-{row}" for row in range(rows)], "day": np.arange(rows).astype("M8[s]").astype("M8[ns]")}
    columns |= {f"weight {number}": np.linspace(-1, number, rows) for number in range(20)}
    lists = pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), matrix.shape[1])
    return pa.table({**dict(list(columns.items())[:labels]), "vector": lists})


def written(table, path):
    with path.open("wb") as file:
        write_parquet(table, file, ("vector",))
    return path


@pytest.mark.parametrize(
    ("shape", "labels"), [((1, 1), 1), ((7, 1), 0), ((301, 2), 22), ((90, 129), 2), ((3, 9000), 1)]
)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_it_equals_what_arrow_writes(shape, labels, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(vector_column, "_PAGE_BYTES", 1000)
    table = table_with(np.random.default_rng(0).standard_normal(shape).astype(dtype), labels)
    pq.write_table(table, tmp_path / "arrow.parquet")
    ours, theirs = (pq.ParquetFile(each) for each in (written(table, tmp_path / "a"), tmp_path / "arrow.parquet"))
    assert ours.schema.equals(theirs.schema) and ours.read().equals(theirs.read())
    group = ours.metadata.row_group(0)
    columns = [group.column(number) for number in range(group.num_columns)]
    assert group.total_byte_size == sum(each.total_uncompressed_size for each in columns)
    assert columns[-1].num_values == np.prod(shape) and columns[-1].compression == "UNCOMPRESSED"


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["duckdb", "polars", "this package"])
def test_other_readers_take_it(reader, tmp_path):
    matrix = np.random.default_rng(0).standard_normal((5000, 128), np.float32)
    matrix[17] = np.nan
    path = written(table_with(matrix), tmp_path / "a.parquet")
    if reader == "duckdb":
        found = [row for (row,) in pytest.importorskip(reader).read_parquet(str(path)).select("vector").fetchall()]
    elif reader == "polars":
        found = pytest.importorskip(reader).read_parquet(path)["vector"].to_list()
    else:
        found = open_source(path, Request()).fields["data"].read()
    np.testing.assert_array_equal(found, matrix)


def test_a_footer_is_encoded_as_it_was_read(tmp_path):
    pq.write_table(table_with(np.ones((40, 3)), labels=22), tmp_path / "a.parquet", row_group_size=9)
    data = (tmp_path / "a.parquet").read_bytes()
    footer = data[-8 - int.from_bytes(data[-8:-4], "little") : -8]
    struct, end = thrift.read(footer)
    assert (struct[3], end, thrift.encoded(struct)) == (40, len(footer), footer)
