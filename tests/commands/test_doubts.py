import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pipeline
from pipeline import PipelineWarning
from tests.reference import low_rank, sea

TABLE = pd.DataFrame(low_rank(60, 6, mean=50), columns=list("abcdef"))


@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_a_feature_that_holds_nearly_all_the_variance_is_named(solver, tmp_path):
    table = TABLE.assign(visit=np.arange(60) * 10.0)
    share = table.visit.var() / table.var().sum()
    with pytest.warns(PipelineWarning, match=rf"feature=visit holds nearly all the variance \({share:.1%}\)"):
        pipeline.fit(table, solver=solver, output=tmp_path / "r")
    pipeline.fit(table, solver=solver, scale="std")


def test_a_cell_of_a_grid_is_named_by_its_labels():
    field = sea()
    field[:, 5, 2] *= 1000
    with pytest.warns(PipelineWarning, match="lat=40.0, lon=60.0 holds nearly all"):
        pipeline.fit(field)


@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_a_sample_that_holds_nearly_all_the_variance_is_named(solver):
    field = sea()
    field[13] *= 3
    with pytest.warns(PipelineWarning, match="sample time=2001-02-01 holds nearly all"):
        pipeline.fit(field, solver=solver)


def test_a_variable_in_larger_units_is_named():
    both = xr.Dataset({"sst": sea(), "pressure": sea(seed=1) * 100})
    with pytest.warns(PipelineWarning, match="variable 'pressure' holds nearly all"):
        pipeline.fit(both)
    pipeline.fit(both, scale="std")


def test_one_strong_mode_is_no_reason_for_doubt():
    model = pipeline.fit(low_rank(80, 30, spreads=(50, 1)))
    assert model.dataset.explained_variance_ratio[0] > 0.99


@pytest.mark.parametrize("code", [-999, -9999, 1e20, -99.9])
def test_a_usual_code_for_gaps(code):
    values = low_rank(200, 30, mean=15).astype("f4")
    values[np.random.default_rng(1).random(values.shape) < 0.03] = code
    with pytest.warns(PipelineWarning, match=f"holds {code:g}, far from".replace("+", r"\+")):
        pipeline.fit(values)


def test_such_a_number_among_its_like_is_data():
    values = np.random.default_rng(0).integers(-998, 1000, (200, 30))
    values[3, 4] = -999
    assert pipeline.fit(values).dataset.converged


def test_minus_one_among_genotypes():
    calls = np.random.default_rng(0).choice([-1, 0, 1, 2], (40, 90), p=[0.02, 0.4, 0.4, 0.18]).astype("i1")
    with pytest.warns(PipelineWarning, match="genotypes with -1 for a missing call"):
        pipeline.fit(calls)
    pipeline.fit(calls, scale="binomial", missing="mean")


@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_fit_plan_and_repr_say_what_was_understood(solver, tmp_path, caplog):
    field = sea()
    field[7] = field[3, 0, :3] = np.nan
    caplog.set_level("INFO", "pipeline")
    pipeline.fit(field, missing="mean", solver=solver, output=tmp_path / "r")
    model = pipeline.load(tmp_path / "r")
    for text in (repr(model), model._repr_html_(), caplog.text, str(pipeline.plan(field))):
        for part in (
            "sst (K)",
            "time (60: 2000-01-01 to 2004-12-01)",
            "lat (7: -60.0 to 60.0) × lon (12: 0.0 to 330.0)",
        ):
            assert part in text
    gaps = dict(json.loads(model.dataset.understood))["gaps"]
    assert gaps.startswith("6 features left out, having no values; 1 sample")
    assert f"3 scattered ({300 / 59 / 78:.2g}% of the values), filled with the mean" in gaps


def test_labels_in_the_statement_stay_text():
    html = pipeline.fit(TABLE.rename(columns={"a": "<script>"}))._repr_html_()
    assert "&lt;script&gt;" in html and "<script>" not in html
