"""`device: cuda`. Tiles and totals are held to NumPy's, and whole fits to the float64 reference."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse
import xarray as xr

import pipeline
from pipeline.core.memory import Budget, Card
from pipeline.errors import InputError, PipelineError, PipelineWarning, ResourceError
from pipeline.kernels.dense import DenseTile
from pipeline.kernels.device import Device
from pipeline.kernels.tile import Window
from pipeline.kernels.totals import Kernel, Product, Scatter, Squares, Triangle
from pipeline.linalg import card_costs, feeding
from pipeline.linalg.operator import Operator
from pipeline.runtime import cards
from pipeline.settings import Resources
from pipeline.sources.plink import BedReader
from tests import test_settings_together as together
from tests.reference import SOLVERS, assert_matches, low_rank, reference, store, with_singular_values

try:
    cards.with_card(Budget(1, 1), Resources(device="cuda"))
except PipelineError as error:
    pytestmark = pytest.mark.skip(reason=f"no GPU: {error}")
else:
    import cupy

    from pipeline.kernels.cuda import blocks, transfer
    from pipeline.kernels.cuda.device import CudaDevice

fit = partial(pipeline.fit, device="cuda")
DOUBLE = np.dtype(float)


@pytest.fixture
def small_tiles(small_blocks, monkeypatch):
    monkeypatch.setattr(card_costs, "_TILE_CELLS", 100)


def tile_of(block, by_rows=True, genotypes=False):
    ((_, tile),) = blocks.send(block, by_rows).cut(Window(), max(block.shape), genotypes)
    return tile


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", ">i4", "i8", "f2", "f4", ">f8", "g"])
def test_any_array_arrives_unchanged(dtype, monkeypatch):
    monkeypatch.setattr(transfer, "_PIECE_BYTES", 256)
    whole = np.random.default_rng(0).integers(0, 100, (45, 700)).astype(dtype)
    for array in (whole, whole.T, whole[::-2, 5:19], whole[3:6, ::2].T, whole[:1], whole[:, :1]):
        tile = tile_of(array)
        np.testing.assert_array_equal(tile.values.get(), array.astype(float))
    assert blocks.send(whole, True).nbytes == whole.size * min(whole.itemsize, 8)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("gaps", ["none", "columns", "scattered"])
@pytest.mark.parametrize("shape", [(3001, 37), (37, 3001)])
def test_a_tile_is_prepared_as_on_the_host(order, gaps, shape):
    random = np.random.default_rng(0)
    values = np.asarray(random.standard_normal(shape) + 1e6, order=order)
    values[:, 3], live = 0.1, np.arange(shape[0]) != 5
    if gaps != "none":
        values[:, 7] = np.nan
    if gaps == "scattered":
        values[random.random(shape) < 0.1], values[2] = np.nan, np.nan
    offset, factor = random.random((2, shape[1] - 1))

    def findings(tile, get):
        found = [tile.live, tile.gaps.columns]
        for by_rows in (True, False):
            found += tile.gaps.without_columns(np.arange(shape[1]) == 1).census(shape[0], by_rows, lambda i: i + 9)
        tile.keep_rows(tile.live & live)
        tile.keep_columns(np.delete(np.arange(shape[1]), 4))
        mean = tile.centre()
        found += [mean.samples, mean.value, tile.squares()]
        tile.scale(offset, factor)
        tile.map(lambda each: np.clip(each, -1, 1, out=each))
        tile.subtract(offset)
        return [*found, get(tile.operand(DOUBLE))]

    expected = findings(DenseTile(values, DOUBLE, Window()), np.asarray)
    for found, wanted in zip(findings(tile_of(values), CudaDevice().get), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("size", [1, 6, 131])
@pytest.mark.parametrize("kind", [Squares, Scatter, Triangle, Product])
def test_totals_are_those_of_the_host(kind, size):
    random = np.random.default_rng(0)
    kernel = Product(random.standard_normal((size, 5)), True) if kind is Product else kind()
    parts = [np.asarray(random.standard_normal((rows, size)), order=o) for rows in (1, 900) for o in "CF"]

    def summed(device):
        total = device.summing(kernel, size)
        for rows in parts:
            total.add(device.put(rows))
        total = kernel.collect(kernel.merge(total.on_host(), kernel.start(size)))
        main = total.T @ total if kind is Triangle else total if kind is Squares else total[0]
        return main, kernel.squares(total)

    for found, expected in zip(summed(CudaDevice()), summed(Device()), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-10)
    assert set(Kernel.__subclasses__()) == {Squares, Scatter, Triangle, Product}  # a new one needs a twin


@pytest.mark.parametrize("by_rows", [True, False])
@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_a_sparse_block_is_sent_as_stored(layout, by_rows):
    matrix = scipy.sparse.random_array((300, 900), density=0.1, format=layout, dtype="f4", rng=0)
    block = blocks.send(matrix, by_rows)
    tiles = [tile.values.get() for _, tile in block.cut(Window(), 70, False)]
    np.testing.assert_array_equal(np.concatenate(tiles, axis=int(not by_rows)), matrix.toarray())
    assert block.nbytes < 9 * matrix.nnz


@pytest.mark.mostly_slow(quick=40)
@pytest.mark.parametrize("seed", range(200))
def test_any_settings(seed, small_tiles, request, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "fit", fit)
    together.test_fit_transform_and_reconstruct(seed, None, request, tmp_path)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shape", [(9000, 300), (300, 9000)])
def test_the_error_estimate_holds(solver, shape):
    if solver == ("gram" if shape[0] > shape[1] else "covariance"):
        shape = tuple(size // 6 for size in shape)
    values = (with_singular_values(shape[0], np.geomspace(100, 0.1, 20), shape[1]) + 280).astype("f4")
    model, expected = fit(values, n_components=12, solver=solver), reference(values, 12)
    assert_matches(model, expected)
    errors = np.abs(model.dataset.explained_variance / expected.variance - 1)
    assert (errors <= model.dataset.error_estimate + 1e-12).all()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("scale", ["binomial", "std"])
@pytest.mark.parametrize("selected", [False, True])
def test_genotypes_are_decoded_on_the_card(solver, scale, selected, small_tiles, tmp_path, monkeypatch):
    bed_reader = pytest.importorskip("bed_reader")
    random = np.random.default_rng(0)
    calls = random.binomial(2, random.uniform(0.2, 0.8, (5, 150)).repeat(19, axis=0)).astype("f4")
    calls[random.random(calls.shape) < 0.03] = np.nan
    for number, run in enumerate([slice(0, 61), slice(61, 150)], 1):
        names = [f"v{i}" for i in range(150)[run]]
        people = random.permutation(95) if selected and number == 2 else np.arange(95)
        labels = {"chromosome": [str(number)] * len(names), "sid": names, "iid": [f"s{i}" for i in people]}
        bed_reader.to_bed(tmp_path / f"chr{number}.bed", calls[people, run], labels)
    rows, columns = (np.flatnonzero(random.random(size) < 0.7) for size in calls.shape)
    select = {"sample": [f"s{i}" for i in rows], "variant": [f"v{i}" for i in columns]} if selected else None
    calls = (calls[rows][:, columns] if selected else calls).astype(float)
    mean = np.nanmean(calls, axis=0)
    centred = np.nan_to_num(calls - mean)
    centred /= np.sqrt(mean * (1 - mean / 2)) if scale == "binomial" else centred.std(axis=0, ddof=1)
    monkeypatch.delattr(BedReader, "read")
    model = fit(str(tmp_path / "*.bed"), n_components=4, scale=scale, missing="mean", solver=solver, select=select)
    assert_matches(model, reference(centred, 4))


@pytest.mark.parametrize(
    ("value", "settings", "words"),
    [
        (-np.inf, {}, "infinity"),
        (np.nan, {}, "1 scattered gap"),
        (3, {"scale": "binomial"}, "from 0 to 2"),
        (-2, {"log1p": True}, "above -1"),
    ],
)
@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_a_bad_value_is_named_as_on_the_host(value, settings, words, solver, small_tiles):
    values = np.random.default_rng(0).integers(0, 3, (70, 40)).astype("f4")
    values[53, 29] = value
    messages = set()
    for device in ("cpu", "cuda"):
        with pytest.raises(InputError, match=words) as caught:
            pipeline.fit(values, device=device, solver=solver, **settings)
        messages.add(str(caught.value))
    assert len(messages) == 1


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_an_unmarked_gap_code_is_doubted_as_on_the_host(solver, small_tiles):
    values = np.random.default_rng(0).standard_normal((3, 70, 40))
    values[1, 1, 2], values[2, 0, 1] = -999, 9999
    data = xr.Dataset({name: (("time", "x"), each) for name, each in zip("abc", values, strict=True)})
    said = []
    for device in ("cpu", "cuda"):
        with pytest.warns(PipelineWarning) as caught:
            pipeline.fit(data, n_components=2, solver=solver, device=device)
        said.append([str(each.message) for each in caught if "nothing marks" in str(each.message)])
    assert [each.partition(",")[0] for each in said[1]] == ["'b' holds -999", "'c' holds 9999"]
    assert said[0] == said[1]


@pytest.mark.parametrize(("share", "least", "most"), [(2, 1, 1), (0.5, 1.5, 99)])
def test_blocks_stay_on_the_card_while_there_is_room(share, least, most, small_tiles, monkeypatch):
    values, cells, send, offer = low_rank(400, 300), [], blocks.send, cards.kept_blocks.offer

    def counting(block, by_rows):
        cells.append(block.size)
        return send(block, by_rows)

    monkeypatch.setattr(blocks, "send", counting)
    monkeypatch.setattr(cards.kept_blocks, "offer", lambda *first: offer(*first[:3], share * values.nbytes))
    before = cupy.get_default_memory_pool().used_bytes()
    assert_matches(fit(values, n_components=4, solver="krylov"), reference(values, 4))
    assert least <= sum(cells) / values.size <= most
    assert cupy.get_default_memory_pool().used_bytes() <= before


def test_a_small_card_is_kept_to(monkeypatch):
    values, peaks, release = low_rank(60_000, 1000).astype("f4"), [], cards._release
    release()
    monkeypatch.setattr(cards, "_own_card", lambda: ("small", Card("small", 200_000_000)))
    monkeypatch.setattr(
        cards, "_release", lambda: (peaks.append(cupy.get_default_memory_pool().total_bytes()), release())
    )
    found = fit(values, n_components=4, solver="krylov").dataset.explained_variance
    np.testing.assert_allclose(found, np.linalg.eigvalsh(np.cov(values.T))[:-5:-1], rtol=1e-6)
    assert peaks[0] <= 200_000_000 / cards._SHARE


@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_run_resumes_on_the_other_device(first, second, small_tiles, single_first, tmp_path, monkeypatch):
    values = low_rank(500, 450, noise=1).astype("f4")
    path, steps, product = store(values, tmp_path / "in.zarr", (50, 450)), [], Operator.product
    run = partial(pipeline.fit, path, n_components=4, solver="krylov", output=tmp_path / "out.zarr")

    def interrupted(self, block):
        steps.append(self._matrix.known.passes)
        if len(steps) == 3:
            raise KeyboardInterrupt
        return product(self, block)

    monkeypatch.setattr(Operator, "product", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(device=first)
    assert_matches(run(device=second), reference(values, 4))
    assert steps[:4] == [0, 1, 2, 2]


def test_an_update():
    values = low_rank(300, 20)
    model = fit(values[:200], n_components=4, updatable=True).update(values[200:], device="cuda", scores=False)
    assert_matches(model, reference(values, 4))


@pytest.mark.slow
@pytest.mark.parametrize("own", [True, False])
def test_workers_use_the_gpu_that_they_see(own, tmp_path, monkeypatch):
    import distributed

    values = low_rank(3000, 400)
    run = partial(fit, store(values, tmp_path / "in.zarr", (100, 400)), n_components=4, solver="krylov")
    monkeypatch.setattr(feeding.kept_blocks, "offer", None)  # this process must fold nothing
    if own:
        assert_matches(run(workers=2), reference(values, 4))
        return
    with distributed.Client(n_workers=2, threads_per_worker=2, dashboard_address=None):
        assert_matches(run(), reference(values, 4))
    blind = {"env": {"CUDA_VISIBLE_DEVICES": ""}, "dashboard_address": None}
    with distributed.Client(n_workers=1, **blind), pytest.raises(ResourceError, match=r"worker .* none is usable"):
        run()
