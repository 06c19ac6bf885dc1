"""The result does not depend on chunking, on the order of dimensions or on the solver."""

import tempfile

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pipeline
from tests.reference import SOLVERS, assert_matches, coslat, low_rank, reference, sea, store


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    solver=st.sampled_from(SOLVERS),
    order=st.permutations(["time", "lat", "lon"]),
    chunks=st.fixed_dictionaries({"time": st.integers(4, 60), "lat": st.integers(2, 7), "lon": st.integers(3, 12)}),
    holder=st.sampled_from(["store", "dask", "numpy"]),
    written=st.booleans(),
)
@pytest.mark.slow
def test_any_solver_chunks_and_order(small_blocks, solver, order, chunks, holder, written):
    field = sea()
    with tempfile.TemporaryDirectory() as folder:
        data = field.transpose(*order).copy()
        data = (
            store(data, f"{folder}/in.zarr", chunks)
            if holder == "store"
            else data.chunk(chunks)
            if holder == "dask"
            else data
        )
        model = pipeline.fit(
            data, n_components=4, solver=solver, weights="coslat", output=f"{folder}/out" if written else None
        )
        expected = reference(field.values, 4, weights=coslat(field))
        components = model.dataset.components.transpose("mode", "lat", "lon").values
        np.testing.assert_allclose(components.reshape(4, -1), expected.components, atol=1e-4)
        np.testing.assert_allclose(model.dataset.explained_variance, expected.variance, rtol=1e-6)
        np.testing.assert_allclose(model.dataset.scores, expected.scores, atol=1e-3)
        np.testing.assert_allclose(model.transform(data), expected.scores, atol=1e-3)
        np.testing.assert_allclose(model.transform(data, output=f"{folder}/scores"), expected.scores, atol=1e-3)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("chunks", [(100, 50), (20, 50), (1, 1000), (7, 33)])
@pytest.mark.mostly_slow(quick=2)
def test_wide_data_in_any_chunks(solver, chunks, tmp_path):
    x = low_rank(100, 1000)
    assert_matches(pipeline.fit(store(x, tmp_path / "in.zarr", chunks), n_components=5, solver=solver), reference(x, 5))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.mostly_slow(quick=1)
def test_a_short_last_chunk_and_ragged_chunks(solver, small_blocks, tmp_path):
    x = low_rank(101, 30)
    for number, chunks in enumerate([(10, 30), ((1, 40, 3, 57), (7, 1, 22))]):
        model = pipeline.fit(da.from_array(x, chunks), n_components=2, solver=solver, output=tmp_path / str(number))
        assert_matches(model, reference(x, 2))


@pytest.mark.parametrize(("solver", "chunks"), [("gram", (1, 400)), ("covariance", (400, 1)), ("tsqr", (1, 400))])
@pytest.mark.mostly_slow(quick=1)
def test_chunks_along_the_wrong_side_are_restaged_once(solver, chunks, small_blocks, tmp_path):
    x = low_rank(*((30, 400) if chunks[0] == 1 else (400, 30)))
    path, settings = (
        store(x, tmp_path / "in.zarr", chunks),
        {"n_components": 3, "solver": solver, "output": tmp_path / "out"},
    )
    from pipeline.linalg import routes

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(routes._SCRATCH_SECONDS, True, (-1e-6, 0))
        assert pipeline.plan(path, **settings).restaged
        model = pipeline.fit(path, **settings)
    assert_matches(model, reference(x, 3))
    assert model.dataset.passes == 1
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in.zarr", "out"]


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("rows", [7, 50])
@pytest.mark.mostly_slow(quick=2)
def test_signs_where_loadings_tie(solver, rows, small_blocks):
    x = low_rank(50, 2, (3, 1))
    components = pipeline.fit(da.from_array(x, (rows, 1)), scale="std", solver=solver).dataset.components
    np.testing.assert_allclose(components[:, 0], np.sqrt(0.5))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.mostly_slow(quick=1)
@pytest.mark.filterwarnings("ignore:Variables with one number")
def test_several_sample_dimensions_and_variables_on_different_grids(solver, small_blocks, tmp_path):
    x = low_rank(48, 35)
    dataset = xr.Dataset(
        {
            "wind": (("level", "time", "y", "member"), x[:, 11:].reshape(4, 12, 3, 8).transpose(2, 1, 3, 0)),
            "rain": (("member", "time", "x"), x[:, 1:11].reshape(4, 12, 10)),
            "index": (("member", "time"), x[:, 0].reshape(4, 12)),
            "time_bnds": (("time", "bnds"), np.ones((12, 2))),
            "area": ("x", np.ones(10)),
        },
        {"time": ("time", np.arange(12), {"bounds": "time_bnds"}), "member": list("abcd")},
    )
    path = store(
        dataset.assign_coords(member=dataset.member.astype(object)),
        tmp_path / "in.zarr",
        {"time": 5, "member": 3},
    )
    model = pipeline.fit(path, sample_dims=["member", "time"], n_components=3, solver=solver, output=tmp_path / "out")
    result, expected = model.dataset, reference(x, 3)
    assert result.components_wind.dims == ("mode", "level", "y") and "components_time_bnds" not in result
    parts = [result[f"components_{name}"].values.reshape(3, -1) for name in ("index", "rain", "wind")]
    np.testing.assert_allclose(np.hstack(parts), expected.components, atol=1e-4)
    np.testing.assert_allclose(result.scores.values.reshape(48, 3), expected.scores, atol=1e-3)
    xr.testing.assert_allclose(model.transform(dataset), result.scores, atol=1e-6)
    rebuilt = model.reconstruct()
    xr.testing.assert_allclose(rebuilt, model.reconstruct(model.transform(dataset)))
    xr.testing.assert_allclose(rebuilt, model.reconstruct(output=tmp_path / "rebuilt"))
    wind = (expected.scores @ expected.components + x.mean(axis=0))[:, 11:].reshape(4, 12, 3, 8).transpose(2, 1, 3, 0)
    np.testing.assert_allclose(rebuilt.wind, wind, atol=1e-3)


def test_work_shared_by_a_dask_arrays_blocks_runs_once_a_pass(small_blocks):
    reads = []

    def counted(block):
        reads.append(block.size)
        return block

    x = low_rank(400, 6)
    source = da.from_array(x, (20, 6)).map_blocks(counted, meta=x[:0])
    assert_matches(pipeline.fit(source - source.mean(axis=0), n_components=3, scores=False), reference(x, 3))
    assert sum(reads) == x.size
