"""Which variables are data, which dimension is time, and which weights suit the grid."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import xarray as xr

import pipeline
from pipeline.errors import PipelineWarning, SettingsError
from pipeline.labels.layout import arrange
from pipeline.settings import Mathematics
from pipeline.sources import open_source
from pipeline.sources.source import Request
from tests.reference import assert_matches, coslat, reference, sea

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def arranged(data, **settings):
    return arrange(open_source(data, Request()), Mathematics(**settings))


def names(data):
    return [field.name for field in data.layout.fields]


@pytest.fixture(params=["object", "netcdf", "zarr 2", "zarr 3"])
def written(request, tmp_path):
    def write(dataset):
        if request.param == "netcdf":
            dataset.to_netcdf(path := tmp_path / "a.nc")
        elif request.param != "object":
            dataset.to_zarr(path := tmp_path / "a.zarr", zarr_format=int(request.param[-1]))
        return dataset if request.param == "object" else path

    return write


def test_what_describes_the_data_is_left_out_and_named(written):
    sst, plain = sea(6), sea(6).drop_attrs(deep=False)
    dataset = xr.Dataset(
        {
            "sst": sst.assign_attrs(ancillary_variables="sst_error", cell_measures="volume: cell"),
            "wind": sst,
            "sst_error": sst,
            "cell": plain,
            "quality": plain.assign_attrs(flag_values=[0, 1]),
            "n": plain.assign_attrs(standard_name="sea_surface_temperature number_of_observations"),
            "depth": plain[0].drop_vars("time"),
            "datesec": ("time", np.arange(6)),
            "nsteph": ("time", np.arange(6)),
        }
    )
    given = written(dataset)
    data = arranged(given)
    assert names(data) == ["sst", "wind"]
    assert set(data.source.notes) == {
        "Left out 'sst_error': ancillary to 'sst'.",
        "Left out 'cell': a cell measure of 'sst'.",
        "Left out 'quality': a flag.",
        "Left out 'n': a measure of the quality of other data.",
        "Left out 'depth': not along time.",
        "Left out 'datesec', 'nsteph': a date or a count of steps.",
    }
    chosen = arranged(given, variables=["sst_error", "datesec"])
    assert names(chosen) == ["datesec", "sst_error"] and not chosen.source.notes


def test_a_flag_that_is_all_there_is_and_series_alone_are_data():
    assert names(arranged(sea(6).assign_attrs(units="1", flag_values=[0, 1]))) == ["sst"]
    assert names(arranged(xr.Dataset({name: ("time", np.arange(6)) for name in ("rain", "hour")}))) == ["hour", "rain"]


def test_a_series_beside_a_field_takes_part_with_a_warning():
    with pytest.warns(PipelineWarning, match="'co2'"):
        assert names(arranged(sea(6).to_dataset().assign(co2=("time", np.arange(6.0))))) == ["co2", "sst"]


@pytest.mark.parametrize("labels", [sea(6).time.values, ("t", np.arange(6), {"axis": "T"})])
def test_time_under_another_name_and_in_the_last_place(written, labels):
    data = sea(6).rename(time="t").assign_coords(t=labels).transpose("lon", "lat", "t")
    assert arranged(written(data.to_dataset())).layout.sample_dims == ("t",)


def test_a_first_dimension_that_could_be_meant_stays_with_a_warning():
    data = sea(6)[:, 0].rename(time="day", lon="station").drop_vars("station").T
    with pytest.warns(PipelineWarning, match="time is 'day'"):
        assert arranged(data).layout.sample_dims == ("station",)


@pytest.mark.parametrize("units", ["degreesN", "degree_N", "Degrees_North"])
def test_a_latitude_is_known_by_its_units(units):
    data = sea().rename(lat="j").assign_coords(j=("j", sea().lat.values, {"units": units}))
    model = pipeline.fit(data, weights="coslat", n_components=2)
    assert_matches(model, reference(data, 2, weights=coslat(sea())))


def on_a_plane(rows, **attrs):
    data = sea(6).drop_vars(["lat", "lon"]).rename(lat="y", lon="x")
    data = data.assign_coords(y=("y", np.arange(7.0), attrs))
    return data.assign_coords(lat=(("y", "x"), np.arange(7)[:, None] * 5 + rows * np.arange(12.0)))


@pytest.mark.parametrize(
    ("data", "weights", "message"),
    [
        (sea(6).assign_coords(lat=np.arange(1, 8)), "coslat", "row numbers"),
        (sea(6).assign_coords(lat=np.linspace(-1.5, 1.5, 7)), "coslat", "radians"),
        (on_a_plane(0, units="km"), "coslat", "projected"),
        (on_a_plane(1), "coslat", "curvilinear"),
        (sea(6).assign_coords(a=("lat", np.ones(7), {"units": "km2"})), "a", "square root"),
        (sea(6), xr.DataArray(np.full(7, 1e10), dims="lat", attrs={"units": "m2"}), "square root"),
    ],
)
def test_weights_that_do_not_suit_the_grid(data, weights, message):
    with pytest.warns(PipelineWarning, match=message):
        pipeline.plan(data, weights=weights)


def test_weights_that_do_draw_no_warning():
    root = xr.DataArray(np.full(7, 1e5), dims="lat", attrs={"units": "m2"})
    assert pipeline.plan(sea(6), weights=root).n_samples == pipeline.plan(on_a_plane(0), weights="coslat").n_samples


def test_a_dataset_gives_each_variable_its_weights():
    data = xr.Dataset({"a": sea(land=False), "b": sea(seed=1, land=False)})
    weights = xr.Dataset({"b": xr.full_like(data.lon, 3), "a": xr.full_like(data.lat, 2)})
    expected = reference(np.stack([2 * data.a, 3 * data.b], axis=1), 2).variance
    model = pipeline.fit(data, weights=weights, n_components=2)
    np.testing.assert_allclose(model.dataset.explained_variance, expected, rtol=1e-6)
    with pytest.raises(SettingsError, match="no variable 'b'"):
        pipeline.fit(data, weights=weights[["a"]])


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.coo_array])
def test_sparse_chunks_become_dense_a_few_rows_at_a_time(monkeypatch, kind):
    monkeypatch.setattr(pipeline.sources.arrays, "_DENSE_BYTES", 1000)
    x = scipy.sparse.random(90, 20, 0.3, random_state=0).toarray()
    chunked = da.from_array(x, (40, 12)).map_blocks(kind)
    if scipy.sparse.issparse(chunked._meta):  # older releases of Dask take COO chunks for NumPy's
        assert arranged(chunked).layout.fields[0].chunks.steps == (10, 12)
    assert_matches(pipeline.fit(chunked, n_components=2), reference(x, 2))


@pytest.mark.parametrize("kind", [scipy.sparse.coo_matrix, scipy.sparse.bsr_matrix])
def test_sparse_chunks_that_dask_takes_for_dense(kind):
    x = scipy.sparse.random(90, 20, 0.3, random_state=0).toarray()
    assert_matches(pipeline.fit(da.from_array(x, (40, 12)).map_blocks(kind), n_components=2), reference(x, 2))
