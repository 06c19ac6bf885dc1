"""Tiles and totals on a GPU are held to NumPy's."""

import weakref

import numpy as np
import pytest
import scipy.sparse

from pipeline.core.buffers import buffer, hold_buffers
from pipeline.kernels.cuda.card import using_card
from pipeline.kernels.dense import DenseTile
from pipeline.kernels.device import Device
from pipeline.kernels.tile import Window
from pipeline.kernels.totals import Kernel, Product, Scatter, Squares, Triangle
from pipeline.labels.design import Rows
from pipeline.prepare.regression import Sums
from pipeline.sources.source import PackedCalls
from tests import gpu

gpu.skip_without_one()

from pipeline.kernels.cuda import blocks, transfer  # noqa: E402
from pipeline.kernels.cuda.calls import put_in_order  # noqa: E402
from pipeline.kernels.cuda.device import CudaDevice  # noqa: E402

DOUBLE = np.dtype(float)


@pytest.fixture(autouse=True)
def cupy():
    with using_card() as cupy:
        yield cupy


def tiles_of(block, length=10**6, by_rows=True, window=Window()):  # noqa: B008
    return [tile for _, tile in blocks.cut(block, window, length, by_rows=by_rows, genotypes=False, whole=False)]


def joined(tiles, by_rows=True):
    return np.concatenate([tile.values.array.get() for tile in tiles], axis=int(not by_rows))


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", ">i4", "i8", "f2", "f4", ">f8", "g"])
def test_any_array_arrives_unchanged(dtype, monkeypatch):
    monkeypatch.setattr(transfer, "_PIECE_BYTES", 256)
    whole = np.random.default_rng(0).integers(0, 100, (45, 700)).astype(dtype)
    for array in (whole, whole.T, whole[::-2, 5:19], whole[3:6, ::2].T, whole[:1], whole[:, :1]):
        np.testing.assert_array_equal(joined(tiles_of(array, 20)), array.astype(float))
    assert blocks.send(whole).nbytes == whole.size * min(whole.itemsize, 8)


def test_a_reused_buffer_is_pinned_while_it_lasts():
    hold_buffers()
    try:
        for rows in (300, 200, 900):
            block = buffer("block", (rows, 1000), "f4")
            block[...] = values = np.random.default_rng(rows).random(block.shape, "f4")
            sent = blocks.send(block)
            block.fill(0)
            np.testing.assert_array_equal(sent.get(), values)
            assert transfer._pinned == {block.ctypes.data}
        del block
    finally:
        hold_buffers(False)
    assert not transfer._pinned


@pytest.mark.parametrize("by_rows", [True, False])
@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_a_sparse_block_is_sent_as_stored(layout, by_rows, dtype):
    random = np.random.default_rng(0)
    dense = (random.integers(1, 2**40, (300, 900)) * (random.random((300, 900)) < 0.1)).astype(dtype)
    matrix = scipy.sparse.csr_array(dense).asformat(layout)
    np.testing.assert_array_equal(joined(tiles_of(matrix, 70, by_rows), by_rows), dense)
    assert blocks.send(matrix).values.nbytes == matrix.data.nbytes


@pytest.mark.parametrize("by_rows", [True, False])
def test_packed_calls_are_decoded_and_repacked(by_rows, cupy):
    random = np.random.default_rng(0)
    codes, places = random.integers(0, 4, (90, 204)), random.permutation(204)[:101]
    calls = PackedCalls(sum(codes[:, i::4] << 2 * i for i in range(4)).astype("u1"), places)
    expected = np.array([2, np.nan, 1, 0])[codes[:, places]].T
    put_in_order(in_order := cupy.empty((90, 26), "u1"), calls)
    for block in (calls, PackedCalls(in_order, np.arange(101))):
        np.testing.assert_array_equal(joined(tiles_of(block, 33, by_rows), by_rows), expected)


@pytest.mark.parametrize("shuffled", [False, True])
def test_packed_calls_are_prepared_as_dense_ones(shuffled):
    random = np.random.default_rng(0)
    codes, places = random.integers(0, 4, (300, 2004)), (random.permutation if shuffled else np.arange)(2004)[:2001]
    codes[7], codes[9], codes[:, places[3]] = 1, 2, 1
    calls = PackedCalls(sum(codes[:, i::4] << 2 * i for i in range(4)).astype("u1"), places)

    def findings(tile, get):
        census = tile.gaps.without_columns(np.arange(300) == 1).census(2001, False, lambda i: i + 9)
        tile.keep_rows(census.live & (np.arange(2001) != 5))
        tile.keep_columns(columns := np.flatnonzero(~tile.gaps.columns))
        mean = tile.centre()
        found = [*census, columns, mean.samples, mean.value, tile.squares()]
        tile.scale(columns / 300, 1 + columns / 100)
        tile.map(lambda each: np.clip(each, -1, 1, out=each))
        return [*found, get(tile.operand(DOUBLE))]

    expected = findings(DenseTile(np.array([2, np.nan, 1, 0])[codes[:, places]].T, DOUBLE, Window()), np.asarray)
    ((_, tile),) = blocks.cut(calls, Window(), 300, by_rows=False, genotypes=True, whole=False, packs=True)
    for found, wanted in zip(findings(tile, CudaDevice().get), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-12, atol=1e-12)


def test_a_packed_tile_is_not_held_once_it_has_been_used():
    calls = PackedCalls(np.zeros((30, 5), "u1"), np.arange(20))
    tiles = blocks.cut(calls, Window(), 10, by_rows=False, genotypes=True, whole=False, packs=True)
    first = weakref.ref(next(tiles)[1])
    assert next(tiles) and first() is None


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("gaps", ["none", "columns", "scattered"])
@pytest.mark.parametrize("shape", [(30_001, 37), (37, 30_001)])
def test_a_tile_is_prepared_as_on_the_host(order, gaps, shape):
    random, (samples, features) = np.random.default_rng(0), shape
    values = np.asarray(random.standard_normal(shape) + 1e6, order=order)
    values[:, 3], live = 0.1, np.arange(samples) != 5
    if gaps != "none":
        values[:, 7] = np.nan
    if gaps == "scattered":
        values[random.random(shape) < 0.1], values[2] = np.nan, np.nan
    offset, factor = random.random((2, features - 1))
    group, level, slope = random.integers(0, 4, samples), *random.random((2, 4, features - 1))
    rows = Rows(group, random.random((samples, 2)), random.random(samples) < 0.5, group // 2, 4, 2)

    def findings(tile, get):
        found = [tile.live, tile.gaps.columns, tile.sizes(squared=True)]
        found.append(tile.gaps.rows_with_holes(np.arange(features) < 5, tile.live))
        for by_rows in (True, False):
            found += tile.gaps.without_columns(np.arange(features) == 1).census(samples, by_rows, lambda i: i + 9)
        tile.keep_rows(tile.live & live)
        tile.keep_columns(np.delete(np.arange(features), 4))
        mean = tile.centre()
        found += [mean.samples, mean.value, tile.squares(), *Sums.of(rows, tile.values, tile.live, tile.present())]
        tile.subtract_fit(level, slope, clear_gaps=True)
        tile.scale(offset, factor)
        tile.map(lambda each: np.clip(each, -1, 1, out=each))
        tile.subtract(offset)
        return [*found, get(tile.operand(DOUBLE))]

    expected = findings(DenseTile(values, DOUBLE, Window(rows=rows)), np.asarray)
    (tile,) = tiles_of(values, window=Window(rows=rows))
    for found, wanted in zip(findings(tile, CudaDevice().get), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-11, atol=1e-11 * np.abs(wanted).max())


@pytest.mark.parametrize("size", [1, 6, 131])
@pytest.mark.parametrize("kind", [Squares, Scatter, Triangle, Product])
def test_totals_are_those_of_the_host(kind, size):
    random = np.random.default_rng(0)
    kernel = Product(random.standard_normal((size, 5)), True) if kind is Product else kind()
    parts = [np.asarray(random.standard_normal((rows, size)), order=o) for rows in (1, 900) for o in "CF"]

    def summed(device):
        summing = device.summing(kernel, size)
        for rows in parts:
            summing.add(device.put(rows))
        kernel.absorb(total := kernel.start(size), summing.finish())
        total = kernel.collect(total)
        return total.T @ total if kind is Triangle else total if kind is Squares else total[0], kernel.squares(total)

    for found, expected in zip(summed(CudaDevice()), summed(Device()), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-10)
    assert set(Kernel.__subclasses__()) == {Squares, Scatter, Triangle, Product}  # a new one needs a twin
