"""New data meets a model: its features are found by what they are, or it is refused."""

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pipeline
from pipeline.errors import InputError, PipelineWarning
from tests.reference import low_rank, reference, sea

X = low_rank(30, 12)
SCORES = reference(X, 2).scores
NAMES = np.array([f"g{i}" for i in range(12)], object)
ORDER = np.random.default_rng(0).permutation(12)


def array(**labels):
    return xr.DataArray(X, {name: ("gene", values) for name, values in labels.items()}, ("cell", "gene"))


def fit(data, **settings):
    return pipeline.fit(data, n_components=2, **settings)


def assert_found(model, new):
    np.testing.assert_allclose(model.transform(new), model.dataset.scores, atol=1e-8)


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize(
    "labels",
    [
        {"symbol": NAMES},
        {"symbol": NAMES.astype("S")},
        {"entrez": 1000 + 7 * np.arange(12)},
        {"chromosome": np.repeat(["1", "2"], 6), "position": np.tile(10 * np.arange(6), 2)},
        {"symbol": np.append(NAMES[:11], "g0"), "strand": np.repeat(["+", "-"], 6)},
    ],
)
def test_labels_beside_a_dimension_name_its_features(labels, counted):
    data, counter = array(**labels), {"gene": np.arange(12)} if counted else {}
    model = fit(data.assign_coords(counter))
    np.testing.assert_allclose(model.transform(data[:, ORDER].assign_coords(counter)), SCORES, atol=1e-8)
    with pytest.raises(InputError, match="lacks"):
        model.transform(data[:, 1:])


def test_names_are_found_under_another_heading():
    assert_found(fit(array(symbol=NAMES)), array(gene=NAMES)[:, ORDER])
    assert_found(fit(array(gene=NAMES)), array(name=NAMES)[:, ORDER])
    with pytest.raises(InputError, match="matched by name"):
        fit(array(symbol=NAMES)).transform(array(name=NAMES + "x"))


def test_two_names_that_disagree_are_refused():
    with pytest.raises(InputError, match="in different ways"):
        fit(array(symbol=NAMES, well="w" + NAMES)).transform(array(symbol=NAMES[ORDER], well="w" + NAMES))


def test_groups_in_another_order_draw_a_warning():
    data = array(group=np.repeat(["a", "b"], 6))
    with pytest.warns(PipelineWarning, match="other values of group"):
        fit(data).transform(data[:, ::-1])


@pytest.mark.parametrize("index", [False, True])
def test_a_table_whose_rows_are_the_features(tmp_path, index):
    table = pd.DataFrame(X.T, columns=[f"c{i}" for i in range(30)]).assign(gene=NAMES)
    table.to_csv(tmp_path / "a.csv", index=index)
    others = table.iloc[ORDER].reset_index(drop=True).rename(columns=lambda name: name.replace("c", "new"))
    others.to_csv(tmp_path / "b.csv", index=index)
    scores = fit(tmp_path / "a.csv", sample_dims="feature").transform(tmp_path / "b.csv")
    np.testing.assert_allclose(scores, SCORES, atol=1e-8)
    assert scores["feature"].values[0] == "new0"


@pytest.mark.parametrize("names", [NAMES, 400.0 + 10 * np.arange(12)])
def test_a_frame_or_an_anndata_is_matched_to_an_arrays_labels(names):
    model = fit(array(gene=names))
    headings = [each if isinstance(each, str) else f"{each:g}" for each in names[ORDER]]
    assert_found(model, pd.DataFrame(X[:, ORDER], columns=headings))
    assert_found(model, anndata.AnnData(X[:, ORDER], var=pd.DataFrame(index=headings)))
    assert_found(model, pd.DataFrame(X))
    with pytest.raises(InputError, match="lacks 12"):
        model.transform(pd.DataFrame(X, columns="x" + NAMES))


def test_further_genes_are_ignored_even_if_they_repeat():
    model = fit(array(gene=NAMES, chosen=np.arange(12) < 8), select={"chosen": True})
    assert_found(model, array(gene=np.append(NAMES[:11], "g10"))[:, ORDER])


def test_a_name_that_either_side_has_twice():
    twice = array(gene=np.append(NAMES[:11], "g0"))
    assert_found(fit(twice), twice)
    with pytest.raises(InputError, match="g0 occurs twice"):
        fit(twice).transform(twice[:, ORDER])
    with pytest.raises(InputError, match="fit has the label g0 twice"):
        fit(twice).transform(array(gene=NAMES))


def test_an_update_matches_by_name_too():
    data = array(symbol=NAMES)
    model = fit(data[:20], updatable=True).update(data[20:, ORDER])
    np.testing.assert_allclose(model.dataset.explained_variance, reference(X, 2).variance)


def test_a_stacked_grid_is_matched_by_its_levels():
    other = sea(20).assign_coords(lon=(sea(20).lon + 180) % 360 - 180)
    assert_found(fit(sea(20).stack(cell=("lat", "lon"))), other.stack(cell=("lon", "lat")))


@pytest.mark.parametrize("counted", [False, True])
def test_a_curvilinear_grid_is_told_by_its_places_whatever_they_are_called(counted):
    y, x = np.mgrid[:7, :12]
    data = xr.DataArray(
        sea(20).values, {"lat": (("y", "x"), 4.0 * y + x), "lon": (("y", "x"), 150.0 + 6 * x)}, ("time", "y", "x")
    )
    counters = {"y": np.arange(7), "x": np.arange(12)} if counted else {}
    model, renamed = fit(data.assign_coords(counters)), data.rename(lat="latitude", lon="longitude")
    assert_found(model, renamed.assign_coords(longitude=renamed.longitude - 360, **counters))
    for other in (data[:, ::-1], renamed[:, ::-1]):
        with pytest.raises(InputError, match="another grid"):
            model.transform(other.assign_coords(counters))


@pytest.mark.parametrize("names", [NAMES, 10_000 + 3 * np.arange(12)])
def test_a_named_station_may_have_moved(names):
    assert_found(fit(array(gene=names, lat=np.arange(12.0))), array(gene=names, lat=np.arange(12.0) + 0.1)[:, ORDER])


def described(level=500, units="hPa", depth="m", meridian=9.0, quantity="air_temperature", own="K"):
    mapping = {"grid_mapping_name": "transverse_mercator", "longitude_of_central_meridian": meridian}
    labels = {
        "z": ("z", 2.0 * np.arange(12), {"units": depth}),
        "level": ((), level, {"units": units}),
        "crs": ((), 0, mapping),
    }
    return xr.DataArray(X, labels, ("time", "z"), attrs={"standard_name": quantity, "units": own})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"level": 850}, "level=850, but the fit has 500"),
        ({"units": "Pa"}, "'level' is in 'Pa'"),
        ({"depth": "km"}, "'z' is in 'km'"),
        ({"meridian": 15.0}, "projection.*longitude_of_central_meridian"),
        ({"quantity": "sea_surface_temperature"}, "sea_surface_temperature in the new data"),
    ],
)
def test_the_same_numbers_with_another_meaning_draw_a_warning(change, message, tmp_path):
    model = fit(described(), output=tmp_path / "model.zarr")
    with pytest.warns(PipelineWarning, match=message):
        model.transform(described(**change))


def test_other_spellings_of_a_unit_draw_none():
    assert_found(fit(described()), described(units="millibars", depth="metres", own="kelvin"))
