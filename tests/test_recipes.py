"""Whole analyses, as a user in each field would run them."""

import shutil
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import sparse

import pipeline
from tests.reference import assert_matches, low_rank, reference, shared
from tests.sources.test_plink import cohort, sites, standardised, write

CONFIGS = Path(__file__).parents[1] / "configs"
ATLANTIC = {"lat": {"start": 20, "stop": 80}, "lon": {"start": -90, "stop": 40}}


def pressure(years, seed, calendar="standard"):
    """Monthly means with a seasonal cycle, a trend, and a seesaw between Iceland and the Azores. Also its index."""
    random = np.random.default_rng(seed)
    time = xr.date_range("1979-01-01", periods=12 * years, freq="MS", calendar=calendar)
    grid = xr.Dataset(coords={"time": time, "lat": np.arange(90.0, -1, -10), "lon": np.arange(0.0, 360, 10)})

    def bump(lat, lon):
        return np.exp(-(((grid.lat - lat) / 15) ** 2) - (((grid.lon - lon + 180) % 360 - 180) / 35) ** 2)

    index, other = (xr.DataArray(random.standard_normal(len(time)), {"time": time}) for _ in range(2))
    field = index * 900 * (bump(38, -20) - bump(65, -15)) + other * 400 * bump(50, -70)
    field += 500 * np.cos(grid.time.dt.month * np.pi / 6) * bump(60, 0) + 8 * (grid.time.dt.year - 1979) * bump(30, 20)
    field += 101_325 + 30 * random.standard_normal(field.shape)
    return field.astype("f4").rename("psl").assign_attrs(units="Pa"), index


def atlantic(field):
    """The region as a matrix with its weights, cut by hand."""
    region = field.sel(lat=np.arange(80.0, 19, -10), lon=np.arange(-90.0, 41, 10) % 360)
    weights = np.repeat(np.sqrt(np.cos(np.deg2rad(region.lat.values))), region.sizes["lon"])
    return region.values.reshape(len(region), -1).astype(float), weights


def winters(monthly):
    seasons = monthly.resample(time="QS-DEC").mean()
    return seasons.isel(time=slice(1, -1))  # the first and last winter are incomplete


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """A project folder whose data/psl holds a file for each five years."""
    project, (monthly, index) = tmp_path_factory.mktemp("project"), pressure(35, seed=0)
    (project / "data/psl").mkdir(parents=True)
    for start in range(0, len(monthly), 60):
        monthly[start : start + 60].to_netcdf(project / f"data/psl/psl_{1979 + start // 12}.nc")
    return project, monthly, index


def run(name, project):
    (project / "configs").mkdir()
    return pipeline.run(shutil.copy(CONFIGS / name, project / "configs"))


@pytest.mark.slow
def test_winter_nao_from_monthly_means_and_a_model_run_projected(archive):
    project, monthly, index = archive
    with xr.open_mfdataset(sorted((project / "data/psl").iterdir())) as files:
        lazy = winters(files.psl.astype(float))
        assert lazy.chunks
        model = pipeline.fit(lazy, select=ATLANTIC | {"time.month": 12}, weights="coslat", n_components=2)
    matrix, weights = atlantic(monthly)
    means = np.array([matrix[december : december + 3].mean(axis=0) for december in range(11, 12 * 34, 12)])
    expected = reference(means, 2, weights=weights)
    assert_matches(model, expected)
    nao = model.dataset.sel(mode=1)
    assert nao.components.sel(lat=40, lon=-20) * nao.components.sel(lat=70, lon=-20) < 0
    assert abs(xr.corr(nao.scores, winters(index))) > 0.95

    # The model has its own calendar, runs from south to north, and counts longitude from -180.
    simulated, _ = pressure(6, seed=1, calendar="360_day")
    own_grid = simulated.assign_coords(lon=(simulated.lon + 180) % 360 - 180).sortby(["lat", "lon"])
    scores = model.transform(winters(own_grid.astype(float).chunk(time=24)), select={"time.month": 12})
    matrix = atlantic(simulated)[0]
    new = np.array([matrix[december : december + 3].mean(axis=0) for december in range(11, 12 * 5, 12)])
    np.testing.assert_allclose(scores, (new - means.mean(axis=0)) * weights @ expected.components.T, atol=0.01)
    assert (scores.time.dt.calendar, list(scores.time.dt.year)) == ("360_day", list(range(1979, 1984)))


def test_the_climate_config(archive):
    project, monthly, _ = archive
    winter = monthly.sel(time=monthly.time.dt.season == "DJF")
    matrix, weights = atlantic(winter)
    days, months = (winter.time - winter.time[0]).dt.days.values, winter.time.dt.month.values
    design = np.column_stack([days, months[:, None] == [12, 1, 2]]).astype(float)
    matrix -= np.outer(days, np.linalg.lstsq(design, matrix)[0][0])
    in_base = winter.time.dt.year.isin(range(1981, 2011)).values
    for month in (12, 1, 2):
        matrix[months == month] -= matrix[(months == month) & in_base].mean(axis=0)
    dataset = run("climate.yaml", project).dataset
    np.testing.assert_allclose(dataset.explained_variance, reference(matrix, 4, weights=weights).variance, rtol=1e-6)


def test_the_genotypes_config(tmp_path):
    calls = cohort()
    (tmp_path / "data/cohort").mkdir(parents=True)
    for chromosome, part in sites().groupby("chr"):
        write(tmp_path / f"data/cohort/chr{chromosome}", calls[:, part.index], part)
    dataset = run("genotypes.yaml", tmp_path).dataset
    np.testing.assert_allclose(dataset.explained_variance, reference(standardised(calls), 10).variance, rtol=1e-6)


@pytest.mark.slow
def test_the_images_config(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/faces").symlink_to(shared("faces"))
    ratios = run("images.yaml", tmp_path).dataset.explained_variance_ratio.values
    assert ratios[0] == pytest.approx(0.17609550, abs=1e-8)
    assert ratios[:-1].sum() < 0.9 <= ratios.sum()


def test_the_table_config(tmp_path):
    values = low_rank(60, 8)
    frame = pd.DataFrame(values, columns=list("abcdefgh"))
    frame.loc[7, "b"] = np.nan
    (tmp_path / "data").mkdir()
    frame.to_csv(tmp_path / "data/measurements.csv", index=False, na_rep="NA")
    expected = reference(np.delete(values, 7, axis=0), 8, scale=True)
    modes = np.searchsorted(expected.ratio.cumsum(), 0.9) + 1
    np.testing.assert_allclose(run("table.yaml", tmp_path).dataset.explained_variance, expected.variance[:modes])


def test_the_single_cell_config(tmp_path):
    values = np.maximum(low_rank(120, 90, mean=0), 0)
    (tmp_path / "data").mkdir()
    # pandas 3 makes all text nullable, which anndata writes only when asked to, and in older versions not from Arrow.
    with (
        anndata.settings.override(allow_write_nullable_strings=True),
        pd.option_context("mode.string_storage", "python"),
    ):
        genes = pd.DataFrame({"highly_variable": np.arange(90) % 3 > 0}, [f"g{number}" for number in range(90)])
        anndata.AnnData(sparse.csr_matrix(values), var=genes).write_h5ad(tmp_path / "data/cells.h5ad")
    variance = run("single-cell.yaml", tmp_path).dataset.explained_variance
    np.testing.assert_allclose(variance, reference(values[:, genes.highly_variable], 50).variance, rtol=1e-6)
