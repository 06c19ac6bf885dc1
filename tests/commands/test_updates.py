import numpy as np
import pytest
import xarray as xr

import pipeline
from tests.reference import coslat, low_rank, reference, sea, store


@pytest.mark.parametrize("settings", [{}, {"scale": "std"}, {"solver": "tsqr"}, {"center": False}])
@pytest.mark.slow
def test_ten_updates_equal_one_fit(settings, small_blocks, tmp_path):
    field = sea(steps=220) - 279
    model = pipeline.fit(field[:20], n_components=4, weights="coslat", updatable=True, **settings)
    for number in range(1, 11):
        parent = model
        model = model.update(
            field[20 * number : 20 * number + 20], output=tmp_path / str(number) if number % 3 else None
        )
        alike = (model.dataset.components * parent.dataset.components).sum(["lat", "lon"])
        assert (alike > 0).all()
        np.testing.assert_allclose(model.dataset.mode_shift, np.degrees(np.arccos(alike.clip(max=1))), atol=1e-5)
    expected = reference(field.values, 4, settings.get("center", True), "scale" in settings, coslat(field))
    signs = np.sign(np.nansum(model.dataset.components.values.reshape(4, -1) * expected.components, axis=1))
    np.testing.assert_allclose(model.dataset.explained_variance, expected.variance, rtol=1e-9)
    np.testing.assert_allclose(model.dataset.explained_variance_ratio, expected.ratio, rtol=1e-9)
    np.testing.assert_allclose(model.dataset.scores * signs, expected.scores[200:], atol=1e-7)
    np.testing.assert_allclose(model.transform(field) * signs, expected.scores, atol=1e-7)
    assert model.dataset.n_samples == 220


def test_new_data_may_be_transposed_reversed_and_a_single_sample():
    field = sea()
    model = pipeline.fit(field[:59], n_components=3, updatable=True)
    updated = model.update(field[59:, ::-1].transpose("lon", "time", "lat"))
    np.testing.assert_allclose(updated.dataset.explained_variance, reference(field.values, 3).variance)
    assert updated.dataset.components.dims == ("mode", "lat", "lon")


def test_dropping_goes_on_in_an_update():
    field = sea()
    field[[4, 44], 0, 0] = np.nan
    updated = pipeline.fit(field[:30], n_components=3, updatable=True, missing="drop").update(field[30:])
    np.testing.assert_allclose(
        updated.dataset.explained_variance, reference(np.delete(field.values, [4, 44], 0), 3).variance
    )


def test_an_update_may_replace_its_parent(tmp_path):
    field = sea()
    parent = pipeline.fit(field[:30], n_components=3, updatable=True, output=tmp_path / "model")
    updated = parent.update(field[30:], output=tmp_path / "model", overwrite=True)
    np.testing.assert_allclose(updated.dataset.explained_variance, reference(field.values, 3).variance)


def test_samples_already_seen_are_refused():
    field = sea()
    model = pipeline.fit(field[:20], updatable=True, scores=False).update(field[20:40])
    with pytest.raises(pipeline.PipelineError, match=r"already seen 2 .* time=2001-07-01"):
        model.update(field.isel(time=[18, 19, 50]))


def test_a_new_member_over_the_same_dates_is_new():
    field = xr.concat([sea(seed=0), sea(seed=1)], xr.DataArray([1, 2], dims="member"))
    model = pipeline.fit(field[:1], sample_dims=["member", "time"], updatable=True)
    assert model.update(field[1:]).dataset.n_samples == 120


def test_an_unlabelled_store_is_known_by_its_fingerprint(tmp_path):
    path = store(low_rank(40, 6), tmp_path / "in.zarr", (10, 6))
    with pytest.raises(pipeline.PipelineError, match="already holds"):
        pipeline.fit(path, updatable=True).update(path)


@pytest.mark.parametrize(("before", "after", "message"), [(True, False, "same mask"), (False, True, "scattered gaps")])
def test_another_mask_is_refused(before, after, message):
    with pytest.raises(pipeline.PipelineError, match=message):
        pipeline.fit(sea(land=before)[:30], updatable=True).update(sea(land=after)[30:])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"missing": "mean"}, "missing: mean"),
        ({"anomalies": "month"}, "anomalies"),
        ({"detrend": True}, "detrend"),
        ({"solver": "gram"}, "covariance or tsqr"),
    ],
)
def test_settings_that_rule_updates_out_are_refused_at_the_fit(settings, message):
    with pytest.raises(pipeline.PipelineError, match=message):
        pipeline.fit(sea(), updatable=True, **settings)


def test_too_wide_to_update_and_not_updatable():
    with pytest.raises(pipeline.PipelineError, match="too wide to be updatable"):
        pipeline.fit(np.zeros((5, 100_000), np.int8), updatable=True, memory_limit="2GB")
    with pytest.raises(pipeline.PipelineError, match="updatable: true"):
        pipeline.fit(sea()).update(sea())


def test_a_fit_of_winters_is_updated_with_winters():
    field = sea()
    model = pipeline.fit(field[:36], n_components=3, updatable=True, select={"time.month": [12, 1, 2]})
    updated = model.update(field[36:48]).update(field, select={"time": {"start": "2004"}})
    winters = field.values[np.isin(np.arange(60) % 12, [11, 0, 1])]
    np.testing.assert_allclose(updated.dataset.explained_variance, reference(winters, 3).variance)


def test_other_selections_of_samples_are_not_replayed_and_that_is_said():
    field = sea()
    model = pipeline.fit(field, n_components=3, updatable=True, select={"time": {"stop": "2002"}})
    with pytest.warns(pipeline.PipelineWarning, match="select on 'time' does not apply"):
        whole = model.update(field[36:])
    for updated in (whole, model.update(field, select={"time": {"start": "2003"}})):
        np.testing.assert_allclose(updated.dataset.explained_variance, reference(field.values, 3).variance)


def test_seen_dates_are_known_however_they_were_decoded():
    with pytest.raises(pipeline.PipelineError, match="already seen 60"):
        pipeline.fit(sea(), updatable=True).update(sea().convert_calendar("standard", use_cftime=True))


def test_an_update_that_adds_nothing_is_refused():
    model = pipeline.fit(sea(land=False)[:30], updatable=True, missing="drop")
    with pytest.raises(pipeline.PipelineError, match="nothing to add"):
        model.update(sea()[30:])


def test_a_whole_label_is_known_beside_fractions():
    data = xr.DataArray(low_rank(8, 5), {"time": np.arange(8) / 2}, ("time", "x"))
    model = pipeline.fit(data, n_components=2, updatable=True)
    for labels in ([1.0, 2.0], np.array([1, 2])):
        with pytest.raises(pipeline.PipelineError, match="already seen 2 of"):
            model.update(data[:2].assign_coords(time=labels))


def test_rows_of_one_table_are_added_by_select_and_only_once(tmp_path):
    x, path = low_rank(60, 5), tmp_path / "a.csv"
    xr.DataArray(x).to_pandas().add_prefix("x").assign(site=list("pqr") * 20).to_csv(path, index=False)
    model = pipeline.fit(path, n_components=2, select={"site": "p"}, updatable=True).update(path, select={"site": "q"})
    np.testing.assert_allclose(model.dataset.explained_variance, reference(x[np.arange(60) % 3 < 2], 2).variance)
    with pytest.raises(pipeline.PipelineError, match="already seen"):
        model.update(path, select={"site": ["q", "r"]})
    with pytest.raises(pipeline.PipelineError, match="already seen"):
        pipeline.fit(path, n_components=2, updatable=True).update(path, select={"site": "q"})


@pytest.mark.parametrize("moved", [False, True])
def test_an_update_in_place_that_stops_while_publishing_is_done_by_its_rerun(moved, tmp_path, monkeypatch):
    from click.testing import CliRunner

    from pipeline.cli import main
    from pipeline.store import workspace

    def stopping(*arguments, publish=workspace.publish):
        if moved:
            publish(*arguments)
        raise KeyboardInterrupt

    field, result = sea(), str(tmp_path / "r")
    pipeline.fit(field[:40], n_components=2, updatable=True, output=result)
    command = ["update", result, str(store(field[40:], tmp_path / "new.zarr", {"time": 5})), result, "--overwrite"]
    with monkeypatch.context() as patch:
        patch.setattr(workspace, "publish", stopping)
        assert CliRunner().invoke(main, command).exit_code == 130
    assert CliRunner().invoke(main, command).exit_code == 0
    np.testing.assert_allclose(pipeline.load(result).dataset.explained_variance, reference(field.values, 2).variance)
    assert CliRunner().invoke(main, command).exit_code == 1  # now it is a second update with the same samples
