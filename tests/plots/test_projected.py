import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import pipeline
from pipeline.errors import PipelineError
from pipeline.plots import projected, scatter
from tests.reference import low_rank

GROUPS = np.array(["a", "b"] * 20 + ["b", "new"] * 5, object)
DATA = xr.DataArray(
    low_rank(50, 6), {"sample": [f"s{i}" for i in range(50)], "group": ("sample", GROUPS)}, ("sample", "x")
)


@pytest.fixture(scope="module")
def model():
    return pipeline.fit(DATA[:40], n_components=3)


def on_top(ax):
    drawn = [each for each in ax.collections if each.get_zorder() == 3]
    return np.vstack([each.get_offsets() for each in drawn]), np.vstack([each.get_facecolors() for each in drawn])


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("output", [None, "s.zarr", "s.csv", "s.parquet"])
def test_projected_samples_share_the_colours(model, ax, tmp_path, output):
    scores = model.transform(DATA[40:], output=output and tmp_path / output)
    model.plot.scores((3, 1), color="group", projected=tmp_path / output if output else scores, ax=ax)
    points, colours = on_top(ax)
    expected = (DATA[40:] - DATA[:40].mean("sample")).values @ model.dataset.components.values[[2, 0]].T
    np.testing.assert_allclose(points, expected, atol=1e-6)
    legend = ax.get_legend()
    named = {t.get_text(): h.get_color() for t, h in zip(legend.get_texts(), legend.legend_handles, strict=True)}
    assert list(named) == ["a", "b", "new"]
    np.testing.assert_allclose(colours[:, :3], [named[each] for each in GROUPS[40:]])
    assert sum(len(each.get_offsets()) for each in ax.collections) == 50


@pytest.mark.slow
def test_an_eigenvec_is_put_on_the_scale_of_the_scores(model, ax, tmp_path):
    scores = model.dataset.scores.values
    table = pd.DataFrame(scores / np.linalg.norm(scores, axis=0), DATA["sample"][:40], ["PC1", "PC2", "PC3"])
    table.to_csv(tmp_path / "s.eigenvec", sep="\t", index_label="#IID")
    model.plot.scores(projected=tmp_path / "s.eigenvec", ax=ax)
    np.testing.assert_allclose(on_top(ax)[0], scores[:, :2])


@pytest.mark.slow
@pytest.mark.parametrize("modes", [1, (1, 2), (1, 2, 3)])
@pytest.mark.parametrize("color", [None, "group", np.linspace(0, 1, 40)])
def test_very_many_are_thinned_over_a_density(model, monkeypatch, modes, color):
    monkeypatch.setattr(scatter, "MOST_MARKERS", 20)
    monkeypatch.setattr(projected, "MOST_MARKERS", 20)
    ax = Figure().add_subplot(projection="3d" if np.size(modes) == 3 else None)
    model.plot.scores(modes, color=color, projected=model.transform(DATA), ax=ax)
    assert len(on_top(ax)[0]) == 17
    assert ax.artists[0].get_texts()[0].get_text() == "Projected (17 of 50)"


@pytest.mark.slow
def test_what_is_no_projection_is_refused(model, ax, tmp_path):
    (tmp_path / "t.csv").write_text("id,x\na,1\n")
    model.save(tmp_path / "r.zarr")
    for given, message in (
        (np.ones((3, 3)), "scores that transform returned"),
        (model.dataset.scores[:, :1], "no mode 2"),
        (model.dataset.scores[:, 1:], "leading modes"),
        (tmp_path / "t.csv", "PC1"),
        (tmp_path / "r.zarr", "no projected scores"),
        (tmp_path / "absent.zarr", "Check the path"),
    ):
        with pytest.raises(PipelineError, match=message):
            model.plot.scores(projected=given, ax=ax)
