"""Embeddings in Parquet are read by pages. What was written is the reference."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.errors import PipelineWarning
from pipeline.sources import open_source
from pipeline.sources.source import Request
from pipeline.sources.tabular import row_groups, rows
from pipeline.sources.tabular.vectors import VectorReader
from tests.reference import assert_matches, low_rank, reference

X = low_rank(700, 13)
SMALL_PAGES = {"data_page_size": 2000, "write_batch_size": 50, "dictionary_pagesize_limit": 3000}
WRITTEN = {
    "default": {},
    "pages": SMALL_PAGES,
    "groups": {**SMALL_PAGES, "row_group_size": 300, "compression": "zstd", "write_page_checksum": True},
    "version 1": {**SMALL_PAGES, "version": "1.0", "compression": "gzip"},
    "pages of version 2": {**SMALL_PAGES, "data_page_version": "2.0", "compression": "brotli"},
    "split": {**SMALL_PAGES, "use_dictionary": False, "use_byte_stream_split": True, "compression": "lz4"},
    "plain": {**SMALL_PAGES, "use_dictionary": False, "compression": "none", "write_page_index": True},
    "in place": {**SMALL_PAGES, "use_dictionary": False, "compression": "none", "data_page_version": "2.0"},
}


def lists(matrix, fixed=True, mask=None):
    values = pa.array(matrix.ravel(), mask=None if mask is None else mask.ravel())
    if fixed:
        return pa.FixedSizeListArray.from_arrays(values, matrix.shape[1])
    return pa.ListArray.from_arrays(np.arange(0, matrix.size + 1, matrix.shape[1], dtype="i4"), values)


def assert_reads(path, expected):
    field = pickle.loads(pickle.dumps(open_source(path, Request()).fields["data"]))
    assert isinstance(field.reader, VectorReader)
    np.testing.assert_array_equal(field.read(), expected)
    np.testing.assert_array_equal(field.read((slice(291, 655), slice(0, expected.shape[1]))), expected[291:655])
    rows, columns = np.array([699, 3, 300, 299]), np.array([12, 0, 5])
    np.testing.assert_array_equal(field.read((rows, columns)), expected[np.ix_(rows, columns)])


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u1"])
@pytest.mark.parametrize("form", WRITTEN)
@pytest.mark.mostly_slow(quick=6)
def test_every_encoding_gives_the_numbers(form, dtype, tmp_path):
    matrix = (X if dtype[0] == "f" else np.floor(X % 200).astype(int)).astype(dtype)
    matrix[100:140] = 7  # long runs of one index
    pq.write_table(pa.table({"id": range(700), "v": lists(matrix, dtype != "f4")}), tmp_path / "a.pq", **WRITTEN[form])
    assert_reads(tmp_path / "a.pq", matrix)


@pytest.mark.parametrize("form", ["pages", "pages of version 2", "split", "in place"])
def test_null_numbers_are_gaps_and_columns_lie_side_by_side(form, tmp_path):
    mask = np.random.default_rng(0).random(X.shape) < 0.05
    mask[200:300] = True
    constant = np.ones((700, 2))
    pq.write_table(pa.table({"a": lists(X, mask=mask), "b": lists(constant)}), tmp_path / "a.pq", **WRITTEN[form])
    with pytest.warns(PipelineWarning, match="lists in 'a', 'b' .* all count as features"):
        assert_reads(tmp_path / "a.pq", np.hstack([np.where(mask, np.nan, X), constant]))


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["polars", "duckdb"])
def test_files_of_other_writers(writer, tmp_path):
    matrix = np.random.default_rng(0).standard_normal((30_000, 13), np.float32)
    library, table = pytest.importorskip(writer), pa.table({"v": lists(matrix)})
    library.from_arrow(table).write_parquet(str(tmp_path / "a.parquet"))
    assert_reads(tmp_path / "a.parquet", matrix)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(120))
def test_any_file_is_read_as_pyarrow_reads_it(seed, tmp_path):
    random, path = np.random.default_rng(seed), str(tmp_path / "a.parquet")

    def any_of(*choices):
        return choices[random.integers(len(choices))]

    writer, shape = any_of("pyarrow", "pyarrow", "polars", "duckdb"), (any_of(1, 77, 3000), any_of(1, 3, 8, 40))
    dtype = any_of("f4", "f8", "i1", "u2", "i4", "f2" if writer == "pyarrow" else "f4")
    values = random.integers(any_of(1, 2, 100, 60_000), size=shape) / (7 if dtype[0] == "f" else 1)
    matrix = (values if dtype[0] == "f" else values.astype(int)).astype(dtype)
    table = pa.table({"v": lists(matrix, any_of(True, False), random.random(shape) < any_of(0, 0, 0.01, 0.5, 1))})
    if not table["v"].chunk(0).values.null_count and any_of(True, False):  # fewer levels, as Spark writes them
        kind = any_of(pa.list_, pa.large_list)(pa.field("element", pa.from_numpy_dtype(matrix.dtype), False))
        table = table.cast(pa.schema([pa.field("v", kind, any_of(True, False))]))
    codec, rows = any_of("snappy", "gzip", "brotli", "zstd", "lz4", "uncompressed"), any_of(50, 1000, 10**6)
    if writer == "pyarrow":
        is_split = any_of(False, False, True)
        pq.write_table(
            table,
            path,
            row_group_size=rows,
            compression=codec.replace("uncompressed", "none"),
            use_dictionary=not is_split and any_of(True, False),
            use_byte_stream_split=is_split,
            data_page_version=any_of("1.0", "2.0"),
            data_page_size=any_of(100, 5000, 10**6),
            dictionary_pagesize_limit=any_of(500, 10**6),
            write_batch_size=any_of(17, 1024),
            write_page_checksum=any_of(True, False),
        )
    elif writer == "polars":
        frame = pytest.importorskip(writer).from_arrow(table)
        frame.write_parquet(path, compression=codec, row_group_size=rows, data_page_size=any_of(500, 10**6))
    else:  # in its version 2, integers have an encoding that is left to Arrow
        version = any_of("v1", "v2") if dtype[0] == "f" else "v1"
        options = f"compression '{codec}', row_group_size {rows}, parquet_version {version}"
        pytest.importorskip(writer).connect().register("t", table).execute(f"copy t to '{path}' ({options})")
    expected = pq.read_table(path)["v"].combine_chunks().flatten().to_numpy(False).reshape(shape)
    field, start = open_source(path, Request()).fields["data"], int(random.integers(shape[0]))
    assert isinstance(field.reader, VectorReader)
    np.testing.assert_array_equal(field.read(), expected)
    np.testing.assert_array_equal(field.read((slice(start, shape[0]), slice(0, shape[1]))), expected[start:])


def test_a_large_group_is_neither_staged_nor_held(tmp_path, small_blocks):
    pq.write_table(pa.table({"id": range(700), "v": lists(X)}), tmp_path / "a.pq", **SMALL_PAGES)
    source = open_source(tmp_path / "a.pq", Request(memory_bytes=1))
    assert source.stage is None and source.fields["data"].chunks.steps[0] < 100
    model = pipeline.fit(tmp_path / "a.pq", n_components=3)
    assert_matches(model, reference(X, 3))
    assert model.dataset["id"].values.tolist() == list(range(700))


def test_the_labels_of_a_long_group_are_decoded_once_when_read_in_order(tmp_path, monkeypatch):
    pq.write_table(pa.table({"id": range(700), "v": lists(X)}), tmp_path / "a.pq", row_group_size=400)
    monkeypatch.setattr(row_groups, "_LONG_GROUP", 0)
    monkeypatch.setattr(rows, "BATCH_BYTES", 30)
    labels, starts, opened = open_source(tmp_path / "a.pq", Request()).coords["id"], [], row_groups.opened
    monkeypatch.setattr(row_groups, "opened", lambda *given: starts.append(given) or opened(*given))
    for start, stop in ((0, 5), (5, 30), (30, 31), (200, 450), (449, 700), (3, 9)):
        assert labels[start:stop].values.tolist() == list(range(start, stop))
    assert len(starts) == 3


def test_lists_that_are_only_equal_on_average_are_refused(tmp_path):
    rows = [*X[:400], X[400, :-1], *X[401:600], np.append(X[600], 1), *X[601:]]
    pq.write_table(pa.table({"v": rows}), tmp_path / "a.pq", **SMALL_PAGES)
    with pytest.raises(pipeline.PipelineError, match="row 401: the list in 'v' does not hold 13 numbers"):
        pipeline.fit(tmp_path / "a.pq", n_components=3)


def test_a_row_without_a_list_is_a_gap(tmp_path):
    pq.write_table(pa.table({"v": [*X[:5], None, *X[6:]]}), tmp_path / "a.pq")
    values = open_source(tmp_path / "a.pq", Request()).fields["data"].read()
    np.testing.assert_array_equal(values, np.where(np.arange(700)[:, None] == 5, np.nan, X))


@pytest.mark.slow
def test_damage_anywhere_is_an_error_or_harmless(tmp_path):
    pq.write_table(pa.table({"v": lists(X[:60])}), path := tmp_path / "a.pq", write_page_checksum=True, **SMALL_PAGES)
    whole, refused = path.read_bytes(), 0
    for place in range(4, len(whole) - pq.read_metadata(path).serialized_size - 8, 7):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            np.testing.assert_array_equal(open_source(path, Request()).fields["data"].read(), X[:60])
        except pipeline.PipelineError as error:
            refused += "Cannot read" in str(error)
    assert refused > 800
