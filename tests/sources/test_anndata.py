import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import pipeline
from tests.reference import assert_matches, low_rank, reference

X = np.maximum(low_rank(90, 20, mean=0), 0)


@pytest.fixture(autouse=True)
def nullable_strings():
    """pandas 3 makes all text nullable, which anndata writes only when asked to."""
    with anndata.settings.override(allow_write_nullable_strings=True):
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
