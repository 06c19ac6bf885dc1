import numpy as np
import pytest
import scipy.sparse
import xarray as xr

import pipeline
from tests.cases import CASES, gappy
from tests.reference import low_rank, reference, sea, store


@pytest.mark.parametrize("case", ["weights", "two variables", "regression", "uncentred trend", "drop"])
@pytest.mark.mostly_slow(quick=2)
def test_reconstruction_error_is_the_distance_to_the_reconstruction(case):
    make, settings = CASES[case]
    data = make()
    model = pipeline.fit(data, n_components=4, **settings)
    gap, dataset = data - model.reconstruct(modes=3), model.dataset
    parts = {f"_{name}": each for name, each in gap.items()} if isinstance(gap, xr.Dataset) else {"": gap}
    expected = 0
    for end, each in parts.items():
        squares = (each * dataset[f"feature_weight{end}"] / dataset[f"feature_scale{end}"]) ** 2
        expected += squares.sum(set(each.dims) - {"time"}, min_count=1)
    for found in (model.reconstruction_error(data, 3), model.rotate("promax", 3, power=2).reconstruction_error(data)):
        assert found.chunks
        xr.testing.assert_allclose(found, expected, rtol=1e-7)


def test_gaps_add_no_error(small_blocks):
    model, new = pipeline.fit(sea(land=False), n_components=3), gappy(sea(9, seed=3, land=False), 0.2)
    basis = model.dataset.components.values.reshape(3, -1).T
    rows = (new - model.dataset.feature_mean).values.reshape(9, -1)
    expected = [np.linalg.lstsq(basis[~np.isnan(row)], row[~np.isnan(row)])[1][0] for row in rows]
    np.testing.assert_allclose(model.reconstruction_error(new.chunk(lat=3), missing="mean"), expected)
    with pytest.raises(pipeline.PipelineError, match="gaps"):
        model.reconstruction_error(new).compute()


def test_errors_of_sparse_data_add_up_to_the_variance_left():
    data = scipy.sparse.random_array((90, 30), density=0.05, rng=0)
    errors = pipeline.fit(data, n_components=3).reconstruction_error(data)
    np.testing.assert_allclose(errors.sum() / 89, reference(data.toarray(), 30).variance[3:].sum())


def test_the_named_input_is_used_only_while_it_is_unchanged(tmp_path):
    path = store(sea(), tmp_path / "in.zarr", {"time": 20})
    model = pipeline.fit(path, n_components=3, select={"time.month": [1, 2, 3], "lat": 60})
    expected = reference(sea().sel(lat=60)[sea().time.dt.month < 4].values, 12).scores[:, 3:] ** 2
    np.testing.assert_allclose(model.reconstruction_error(), expected.sum(axis=1))
    store(sea(seed=1), path, {"time": 20}, mode="w")
    with pytest.raises(pipeline.PipelineError, match="rewritten"):
        model.reconstruction_error()


def test_hotelling_is_the_mahalanobis_distance():
    data = low_rank(60, 9, noise=0)
    model, centred = pipeline.fit(data, n_components=8), data - data.mean(axis=0)
    expected = np.sum(centred @ np.linalg.pinv(np.cov(data.T), rcond=1e-10) * centred, axis=1)
    for each in (model, model.rotate("promax")):
        np.testing.assert_allclose(each.hotelling_t2(), expected)
        np.testing.assert_allclose(each.hotelling_t2(each.transform(data[:5])), expected[:5])
        np.testing.assert_allclose(np.cov(each.whitened_scores().T), np.eye(5), atol=1e-9)
    np.testing.assert_allclose(
        model.whitened_scores(modes=2), (scores := reference(data, 2).scores) / scores.std(0, ddof=1)
    )


@pytest.mark.slow
def test_clusters_find_planted_groups_in_any_unit():
    random, groups = np.random.default_rng(0), np.repeat([1, 2, 3], [60, 40, 20])
    values = (8 * random.standard_normal((4, 7))[groups] + random.standard_normal((120, 7))) * 1e-9
    values[5], groups[5] = np.nan, 0
    data = xr.DataArray(values.reshape(10, 12, 7), dims=("y", "x", "band"))
    model = pipeline.fit(data, n_components=3, sample_dims=["y", "x"])
    found = model.clusters(3, model.dataset.scores.chunk(y=3, x=5))
    assert found.label.chunks
    np.testing.assert_array_equal(found.label, groups.reshape(10, 12))
    scores = model.dataset.scores.values.reshape(120, 3)
    np.testing.assert_allclose(found.centre, [scores[groups == each].mean(axis=0) for each in (1, 2, 3)], atol=1e-15)
    with pytest.raises(pipeline.PipelineError, match="only 119"):
        model.clusters(120)
