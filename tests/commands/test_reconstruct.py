import numpy as np
import pytest
import xarray as xr

import pipeline
from pipeline.commands import reconstruct
from tests.reference import reference, sea


@pytest.fixture(scope="module")
def model():
    return pipeline.fit(sea(), n_components=4)


def expected(modes):
    truth = reference(sea().values, 4)
    return sea().copy(data=(truth.scores[:, modes] @ truth.components[modes]).reshape(sea().shape)) + sea().mean("time")


@pytest.mark.parametrize(("modes", "positions"), [(None, [0, 1, 2, 3]), (2, [0, 1]), ([4, 2], [1, 3])])
@pytest.mark.mostly_slow(quick=1)
def test_modes_by_count_or_by_number(model, modes, positions, monkeypatch, tmp_path):
    monkeypatch.setattr(reconstruct, "_CHUNK_BYTES", 2000)
    monkeypatch.setattr(reconstruct, "_FEWEST_SAMPLES", 8)
    rebuilt = model.reconstruct(modes=modes)
    assert rebuilt.chunks is not None and (rebuilt.name, rebuilt.units) == ("sst", "K")
    xr.testing.assert_allclose(rebuilt, expected(positions))
    model.reconstruct(model.transform(sea()), modes=modes, output=tmp_path / "out")
    xr.testing.assert_allclose(xr.open_zarr(tmp_path / "out").sst, expected(positions))


def test_scores_of_any_shape(model):
    scores = model.dataset.scores
    xr.testing.assert_allclose(model.reconstruct(scores.sel(mode=[2, 3]).T), expected([1, 2]))
    xr.testing.assert_allclose(model.reconstruct(scores[5]), expected([0, 1, 2, 3])[5])
    np.testing.assert_allclose(model.reconstruct(scores.values[:, :2]), expected([0, 1]))


@pytest.mark.parametrize("modes", [0, 5, [0], [1, 1], [], "two", 1.5])
def test_modes_that_do_not_exist(model, modes):
    with pytest.raises(pipeline.PipelineError, match="count from 1"):
        model.reconstruct(modes=modes)


def test_without_scores():
    with pytest.raises(pipeline.PipelineError, match="no scores"):
        pipeline.fit(sea(), scores=False).reconstruct()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scores": np.ones((0, 4))}, "real numbers"),
        ({"scores": np.array([["a"]])}, "real numbers"),
        ({"scores": np.ones((2, 5))}, "5 modes, but the result has 4"),
        ({"scores": xr.Dataset()}, "as an array"),
        ({"scores": "scores.zarr"}, "as an array"),
        ({"modes": 10**12}, "among 1, 2, 3, 4"),
    ],
)
def test_unusable_scores_are_explained(model, arguments, message):
    with pytest.raises(pipeline.PipelineError, match=message):
        model.reconstruct(**arguments)
