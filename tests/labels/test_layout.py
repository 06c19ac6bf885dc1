import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import xarray as xr

import pipeline
from tests.reference import SOLVERS, assert_matches, coslat, low_rank, reference, sea


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (np.ones((1, 5)), {}, "at least 2 samples"),
        (np.ones((0, 5)), {}, "no samples"),
        (np.ones((5, 0)), {}, "no features"),
        (np.ones((5, 3), complex), {}, "real numbers"),
        (np.array([["a", "b"]] * 3), {}, "no numeric variable"),
        ({"a": 1}, {}, "Cannot analyse a dict"),
        (low_rank(8, 6), {"n_components": 7}, "at most 6 modes"),
        (sea(), {"n_components": 61}, "at most 60 modes"),
        (sea(steps=100), {"n_components": 80}, "at most 78 modes"),
        (sea(), {"variables": "sts"}, "Did you mean 'sst'"),
        (sea(), {"sample_dims": "Time"}, "Did you mean 'time'"),
        (sea(), {"weights": "coslot"}, "Did you mean 'coslat'"),
        (sea(), {"weights": sea()}, "only have those of the features"),
        (sea(), {"weights": sea().lat}, "not negative"),
        (sea(), {"weights": sea().lon.where(sea().lon > 0)}, "NaN for a feature that has values"),
        (sea(), {"anomalies": "monht"}, "Did you mean 'month'"),
        (sea(), {"anomalies": "month", "base_period": [1950, 1960]}, "holds no sample"),
        (sea(), {"anomalies": "month", "base_period": ["2000-01", "2000-11"]}, "no sample of the group 12"),
        (low_rank(8, 6), {"weights": "coslat"}, "needs a latitude"),
        (low_rank(8, 6), {"anomalies": "month"}, "needs dates"),
        (da.ones((9, 3))[da.ones(9) > 0], {}, "compute_chunk_sizes"),
    ],
)
def test_bad_input_is_named(data, settings, message):
    with pytest.raises(pipeline.PipelineError, match=message):
        pipeline.fit(data, **settings)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (np.full((9, 4), 0.1, np.float32), {}, "no variance"),
        (np.full((9, 4), 0.1), {"scale": "std"}, "no variance"),
        (np.full((9, 4), np.nan), {}, "Every value"),
        (np.vstack([np.ones(4), np.full((5, 4), np.nan)]), {"scale": "std"}, "at least 2 samples"),
        (np.where(np.eye(5), np.nan, low_rank(5, 5)), {"missing": "drop"}, "those with gaps are dropped"),
        (low_rank(9, 6) * 1e200, {}, "Rescale"),
        (low_rank(9, 6) * 1e-150, {}, "Rescale"),
    ],
)
@pytest.mark.mostly_slow(quick=10)
def test_data_without_modes(solver, data, settings, message):
    with pytest.raises(pipeline.PipelineError, match=message):
        pipeline.fit(data, solver=solver, **settings)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shape", [(2, 1), (2, 5), (9, 1), (9,)])
@pytest.mark.mostly_slow(quick=6)
def test_the_smallest_shapes(solver, shape):
    x = np.random.default_rng(0).random(shape)
    assert_matches(pipeline.fit(x, solver=solver), reference(x, 1))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.int64, np.float16, ">f4"])
@pytest.mark.mostly_slow(quick=2)
def test_every_kind_of_real_number(dtype):
    x = np.clip(low_rank(40, 8, mean=1), 0, None).astype(dtype)
    for solver in ("covariance", "gram"):
        assert_matches(pipeline.fit(x, n_components=3, solver=solver), reference(x, 3))


def test_a_masked_array_and_an_input_that_stays_unchanged():
    x = low_rank(40, 8)
    masked = np.ma.masked_array(x.copy(), np.broadcast_to(np.arange(8) == 2, x.shape))
    for data in (masked, da.from_array(masked, (10, 8))):
        assert_matches(pipeline.fit(data, n_components=3), reference(masked.filled(np.nan), 3))
    np.testing.assert_array_equal(masked.data, x)


def test_chunks_of_a_kind_that_dask_does_not_know_of():
    def undeclared(chunk):
        return da.from_delayed(dask.delayed(lambda: chunk)(), chunk.shape, chunk.dtype)

    x = low_rank(40, 8)
    masked = np.ma.masked_array(x.copy(), np.broadcast_to(np.arange(8) == 2, x.shape))
    for data in (undeclared(masked), xr.DataArray(undeclared(masked), dims=("time", "x"))):
        assert_matches(pipeline.fit(data, n_components=3), reference(masked.filled(np.nan), 3))
    sparse = xr.DataArray(undeclared(scipy.sparse.csr_matrix(x)), dims=("time", "x"))
    assert_matches(pipeline.fit(sparse, n_components=3), reference(x, 3))
    with pytest.raises(pipeline.PipelineError, match=r"has masked values.*plain int16"):
        pipeline.fit(undeclared(masked.astype("i2")), n_components=3)


@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_weights_by_name_or_as_an_array_in_another_order(solver):
    field = sea()
    area = xr.DataArray(coslat(field).reshape(7, 12) * (1 + field.lon.values / 360), field[0].drop_vars("time").coords)
    area = area.where(field[0].notnull().values)
    expected = reference(field.values, 3, weights=area.values.ravel())
    assert_matches(
        pipeline.fit(field.to_dataset().assign(area=area), n_components=3, weights="area", solver=solver), expected
    )
    assert_matches(pipeline.fit(field, n_components=3, weights=area[::-1].T, solver=solver), expected)
