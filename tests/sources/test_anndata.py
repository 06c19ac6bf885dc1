import subprocess
import sys

import anndata
import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import pipeline
from tests.reference import assert_matches, low_rank, reference

X = np.maximum(low_rank(90, 20, mean=0), 0)


@pytest.fixture(autouse=True)
def nullable_strings():
    """The text of pandas 3 is nullable. anndata writes that only when asked to, and older versions not from Arrow."""
    with (
        anndata.settings.override(allow_write_nullable_strings=True),
        pd.option_context("mode.string_storage", "python"),
    ):
        yield


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_matrix, np.array])
@pytest.mark.parametrize("form", ["h5ad", "zarr", "memory"])
@pytest.mark.mostly_slow(quick=2)
def test_every_layout_gives_the_dense_answer_and_the_labels(kind, form, tmp_path):
    obs = pd.DataFrame({"type": pd.Categorical(["T", "B", None] * 30)}, pd.Index([f"c{i}" for i in range(90)]))
    given = data = anndata.AnnData(kind(X), obs, layers={"twice": kind(2 * X)})
    if form != "memory":
        getattr(data, f"write_{form}")(given := tmp_path / f"cells.{form}")
    model = pipeline.fit(given, n_components=3)
    assert_matches(model, reference(X, 3))
    assert model.dataset["type"].values[:3].tolist() == ["T", "B", ""]
    part = pipeline.fit(given, n_components=3, variables="twice", select={"type": ["B"]})
    assert_matches(part, reference(2 * X[1::3], 3))
    assert part.dataset["sample"].values[:2].tolist() == ["c1", "c4"]
    pipeline.convert(given, tmp_path / "dense.zarr")
    assert_matches(pipeline.fit(tmp_path / "dense.zarr", n_components=3), reference(X, 3))


@pytest.mark.parametrize("form", ["h5ad", "zarr"])
def test_nullable_text_is_read_as_text(form, tmp_path):
    names = pd.Index([f"c{i}" for i in range(90)], dtype="string")
    obs = pd.DataFrame({"barcode": pd.array([None, *names[1:]], "string")}, names)
    obs["type"] = pd.Categorical(pd.array(["T", "B", None] * 30, "string"))
    getattr(anndata.AnnData(X, obs), f"write_{form}")(path := tmp_path / f"cells.{form}")
    dataset = pipeline.fit(path, n_components=3).dataset
    assert dataset["sample"].values.tolist() == list(names)
    assert dataset["barcode"].values[:2].tolist() == ["", "c1"]
    assert dataset["type"].values[:3].tolist() == ["T", "B", ""]


@pytest.mark.parametrize("form", ["dense", "csr", "csc"])
def test_a_file_from_before_version_0_7(form, tmp_path):
    obs = np.array(
        [(f"cé{i}".encode(), i % 3 - 1, i / 2) for i in range(90)], [("index", "S8"), ("type", "i1"), ("size", ">f4")]
    )
    var = np.array([(f"g{i}", i % 2) for i in range(20)], [("index", h5py.string_dtype()), ("variable", "?")])
    with h5py.File(path := tmp_path / "old.h5ad", "w") as file:
        file["obs"], file["var"], file["uns/type_categories"] = obs, var, np.array([b"T", b"B"])
        if form == "dense":
            file["X"] = X
        else:
            for part in ("data", "indices", "indptr"):
                file[f"X/{part}"] = getattr(sparse.coo_matrix(X).asformat(form), part)
            file["X"].attrs.update(h5sparse_format=form if form == "csr" else np.bytes_(form), h5sparse_shape=X.shape)
    model = pipeline.fit(path, n_components=3, select={"variable": True})
    assert_matches(model, reference(X[:, 1::2], 3))
    labels = [model.dataset[name].values[:3].tolist() for name in ("sample", "type", "size", "feature")]
    assert labels == [["cé0", "cé1", "cé2"], ["", "T", "B"], [0, 0.5, 1], ["g1", "g3", "g5"]]


@pytest.mark.slow
def test_zstd_is_read_by_a_process_that_knows_nothing_of_it(tmp_path):
    anndata.AnnData(sparse.csr_matrix(X)).write_h5ad(tmp_path / "a.h5ad", compression=hdf5plugin.FILTERS["zstd"])
    command = ["fit", tmp_path / "a.h5ad", tmp_path / "a.zarr", "--n-components", "3", "--workers", "1"]
    subprocess.run([sys.executable, "-m", "pipeline", *command], check=True)
    assert_matches(pipeline.load(tmp_path / "a.zarr"), reference(X, 3))


def test_unused_layers_are_named(tmp_path):
    data = anndata.AnnData(X, layers={"counts": 2 * X})
    data.raw = data
    data.write_h5ad(tmp_path / "a.h5ad")
    for given in (data, tmp_path / "a.h5ad"):
        assert any(note.endswith("left out: counts, raw.") for note in pipeline.plan(given).notes)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["h5ad", "zarr", "memory"])
def test_the_counts_may_be_in_raw_and_logarithms_are_noticed(form, tmp_path):
    counts = np.round(3 * X)
    data = anndata.AnnData(sparse.csr_matrix(counts), var=pd.DataFrame(index=[f"g{n}" for n in range(20)]))
    data.raw = data
    data = data[:, 5:].copy()
    data.X, data.uns["log1p"] = data.X.log1p(), {"base": 2}
    if form != "memory":
        getattr(data, f"write_{form}")(data := tmp_path / f"a.{form}")
    model = pipeline.fit(data, variables="raw", log1p=True, n_components=3)
    assert_matches(model, reference(np.log1p(counts), 3))
    assert model.dataset["feature"].values[0] == "g0"
    with pytest.warns(pipeline.PipelineWarning, match="logarithms already"):
        pipeline.plan(data, log1p=True)


@pytest.mark.parametrize("index", [-1, -128, 127, 200])
@pytest.mark.parametrize("dtype", ["i1", "i4", ">i4", "u8"])
@pytest.mark.mostly_slow(quick=4)
def test_an_index_outside_a_sparse_matrix_is_refused(index, dtype, tmp_path):
    width = 200 if index < 0 else 127
    matrix = sparse.random(30, width, 0.1, "csr", random_state=0)
    anndata.AnnData(matrix).write_h5ad(path := tmp_path / "a.h5ad")
    indices = matrix.indices % 127
    indices[40] = index
    with h5py.File(path, "a") as file:
        del file["X/indices"]
        file["X/indices"] = indices.astype(dtype)
    with pytest.raises(pipeline.errors.InputError, match="its indices do not fit its shape"):
        pipeline.fit(path, n_components=2)
