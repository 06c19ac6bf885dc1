"""Each compiled tile and total, held to its NumPy twin."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

from pipeline.kernels.compiled import kinship, narrow, sweeps
from pipeline.kernels.compiled.dense import FusedTile, RawColumns, RawOperand
from pipeline.kernels.compiled.device import CompiledDevice
from pipeline.kernels.compiled.packed import packed_tile
from pipeline.kernels.compiled.products import DenseOperand
from pipeline.kernels.compiled.sparse import CompiledSparseTile
from pipeline.kernels.dense import DenseTile
from pipeline.kernels.tile import BadValueError, Window
from pipeline.kernels.totals import Product, Scatter
from pipeline.sources.source import PackedCalls

SINGLE, DOUBLE = np.dtype("f4"), np.dtype("f8")
LAYOUTS = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "view of rows": lambda x: np.pad(x, 3)[3:-3, 3:-3],
    "view of columns": lambda x: np.asfortranarray(np.pad(x, 3))[3:-3, 3:-3],
    "every other": lambda x: np.repeat(np.repeat(x, 2, 0), 2, 1)[::2, ::2],
    "backwards": lambda x: x[::-1].copy()[::-1],
}


def assert_close(found, expected, dtype):
    scale = np.abs(expected).max() + 1e-30
    np.testing.assert_allclose(found, expected, rtol=0, atol=scale * (2e-5 if dtype == SINGLE else 1e-12))


def prepare(tile, random, clip):
    """What a wide pass does, with some rows left out. Returns all that it learns on the way."""
    live = tile.live & (random.random(len(tile.live)) > random.choice([0, 0.1]))
    live[0] = tile.live[0]
    if not isinstance(tile, CompiledSparseTile) and clip != "sparse":
        tile.keep_rows(live)
    if len(columns := np.flatnonzero(~tile.gaps.columns)) < len(tile.gaps.columns):
        tile.keep_columns(columns)
    mean = tile.centre()
    learnt = [mean.samples, mean.value, tile.squares()]
    tile.scale(random.standard_normal(len(columns)) * random.choice([0, 1]), random.uniform(0.5, 2, len(columns)))
    learnt.append(tile.squares())
    if clip is True:
        tile.map(lambda values: np.clip(values, -1, 1, out=values))
        learnt += [tile.centre().value + 1, tile.squares()]
    return learnt


def assert_same(tile, plain, dtype, seed, clip=False):
    found, expected = (prepare(each, np.random.default_rng(seed), clip) for each in (tile, plain))
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, dtype)
    operand, values, random = tile.operand(dtype), plain.operand(DOUBLE), np.random.default_rng(seed)
    for mine, theirs in ((operand, values), (operand.T, values.T)):
        thin = random.standard_normal((theirs.shape[1], random.choice([1, 20, 32, 45, 70, 256, 257]))).astype(dtype)
        assert_close(mine @ thin, theirs @ thin, dtype)
    return operand, values


@pytest.mark.mostly_slow(quick=12)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("gaps", ["none", "columns", "cells"])
@pytest.mark.parametrize("shape", [(1, 1), (5, 1), (3, 700), (1101, 7), (70, 301)])
@pytest.mark.parametrize("dtype", [SINGLE, pytest.param(DOUBLE, marks=pytest.mark.slow)])
def test_a_dense_tile(layout, gaps, shape, dtype):
    random = np.random.default_rng(shape)
    raw = (random.standard_normal(shape) + (280 if dtype == SINGLE else 1e10)).astype(dtype)
    if gaps != "none":
        raw[:, 1:][:, random.random(shape[1] - 1) < 0.3] = np.nan
    if gaps == "cells":
        raw[:, 1:][random.random(raw[:, 1:].shape) < 0.1] = np.nan
    raw = LAYOUTS[layout](raw)
    before = raw.copy()
    for seed in range(4):
        assert_same(FusedTile(raw, dtype, Window()), DenseTile(raw, DOUBLE, Window()), dtype, seed, clip=seed == 3)
    np.testing.assert_array_equal(raw, before)


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize("layout", ["rows", "view of rows", "columns"])
@pytest.mark.parametrize("shape", [(1101, 7), (70, 301)])
@pytest.mark.parametrize("size", [1, 1e-36])
def test_a_dense_tile_whose_rows_are_scaled(layout, shape, size):
    random = np.random.default_rng(shape)
    raw = (size * random.uniform(1, 9, shape)).astype(SINGLE)
    raw[:, 3], raw[5, 4] = np.nan, np.nan
    raw, factors = LAYOUTS[layout](raw), random.uniform(0.1, 10, shape[0]) / size
    before = raw.copy()
    for seed in range(4):
        tile, plain = FusedTile(raw, SINGLE, Window()), DenseTile(raw * factors[:, None], DOUBLE, Window())
        tile.scale_rows(factors)
        assert_same(tile, plain, SINGLE, seed, clip=seed == 3)
    np.testing.assert_array_equal(raw, before)


@pytest.mark.parametrize("value", [np.inf, -np.inf])
@pytest.mark.parametrize("row", [0, 6])
def test_an_infinity_is_found(value, row):
    raw = np.ones((9, 5), SINGLE)
    raw[row, 3], raw[1, 3] = value, np.nan
    with pytest.raises(BadValueError) as caught:
        FusedTile(raw, SINGLE, Window())
    assert caught.value.args[:3] == (row, 3, value)


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize("dtype", [SINGLE, pytest.param(DOUBLE, marks=pytest.mark.slow)])
def test_a_sparse_tile(form, dtype):
    dense = scipy.sparse.random(130, 75, 0.1, random_state=0, dtype=dtype).toarray()
    dense[:, 4], dense[7], dense[:, 9] = 0, 0, dense[:, 9] + 1000
    for seed in range(3):
        tile = CompiledSparseTile(scipy.sparse.csr_array(dense).asformat(form), dtype, Window())
        operand, values = assert_same(tile, DenseTile(dense, DOUBLE, Window()), dtype, seed, clip="sparse")
        assert_close(operand.T.sum_of_squares(), np.sum(values**2, axis=1), dtype)


def genotypes(samples, variants, missing):
    random = np.random.default_rng(samples)
    calls = random.binomial(2, random.random(variants), (samples, variants)).astype(np.int8)
    calls[:, 1:][random.random((samples, variants - 1)) < missing] = -1
    if missing:
        calls[:, 2], calls[-1] = -9, -1
    return calls


def as_stored(calls, places):
    codes = np.ones((calls.shape[1], places.max() // 4 * 4 + 4), np.uint8)
    codes[:, places] = np.where(calls < 0, 1, np.array([3, 2, 0])[calls.clip(0)]).T
    return PackedCalls(sum(codes[:, place::4] << 2 * place for place in range(4)), places.astype(np.int32), True)


GENOTYPE_FORMS = {
    "integers by sample": np.ascontiguousarray,
    "integers by variant": np.asfortranarray,
    "packed": lambda calls: as_stored(calls, np.arange(len(calls))),
    "packed and selected": lambda calls: as_stored(calls, np.random.default_rng(0).permutation(5000)[: len(calls)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", GENOTYPE_FORMS)
@pytest.mark.parametrize("shape", [(3, 3), (32, 64), (101, 1100), (2101, 37)])
@pytest.mark.parametrize("missing", [0, 0.02, 0.6])
@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE])
def test_a_packed_tile(form, shape, missing, dtype):
    calls = genotypes(*shape, missing)
    for seed in range(4):
        tile, plain = packed_tile(GENOTYPE_FORMS[form](calls), Window()), DenseTile(calls, DOUBLE, Window(), True)
        ignored = np.arange(shape[1]) % 5 == 4
        counted = [each.gaps.without_columns(ignored).census(shape[0], False, np.asarray) for each in (tile, plain)]
        np.testing.assert_equal(*counted)
        tile.keep_rows(plain.live)
        operand, values = assert_same(tile, plain, dtype, seed, clip=seed % 2 == 1)
        assert_close(np.vstack([rows.copy() for rows in operand.T.dense_rows(20)]), values.T, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("order", "CF")
def test_integers_that_are_no_genotypes_are_not_packed(order):
    calls = np.array(genotypes(9, 9, 0), order=order)
    calls[8, 8] = 3
    assert packed_tile(calls, Window()) is None


def summed(kernel, rows, pieces=3):
    total = CompiledDevice(600).summing(kernel, rows.shape[1])
    for part in np.array_split(rows, pieces):
        total.add(DenseOperand(part))
    total.add(np.ones((1, rows.shape[1])))  # as the rows that join two means are
    return kernel.collect(total.finish())


@pytest.mark.mostly_slow(quick=3)
@pytest.mark.parametrize("layout", ["view of rows", "view of columns"])
@pytest.mark.parametrize("shape", [(3, 1), (9001, 33), (701, 64), (50, 131)])
def test_the_totals(layout, shape):
    random = np.random.default_rng(0)
    rows = LAYOUTS[layout]((random.standard_normal(shape) * np.geomspace(1e-6, 1e6, shape[1])).astype(SINGLE))
    exact = rows.T.astype(float) @ rows + 1
    sizes = np.sqrt(np.outer(*[exact.diagonal()] * 2))
    scatter, rough = summed(Scatter(), rows), summed(Scatter(rough=True), rows)
    assert np.abs((scatter.matrix - exact) / sizes).max() < 1e-6 and scatter.rounding().max() < 1e-6
    assert np.abs((rough.matrix - exact) / sizes).max() < 2e-3
    np.testing.assert_allclose(rough.matrix.diagonal(), exact.diagonal(), rtol=1e-6)
    block = random.standard_normal((shape[1], 40)).astype(SINGLE)
    image, squares, _, lengths = summed(Product(block, with_squares=True), rows)
    assert_close(image, exact @ block, SINGLE)
    assert_close(lengths, (block.T @ exact @ block).diagonal(), SINGLE)
    np.testing.assert_allclose(squares, exact.diagonal(), rtol=1e-12)


def centred_pair(shape, dtype, scaled, gaps):
    """A tile that is not written yet, within a larger array, and its values from NumPy."""
    random = np.random.default_rng(shape)
    raw = np.full((shape[0] + 16, shape[1] + 3 * scaled), np.nan, SINGLE)[8:-8, : shape[1]]
    raw[:] = random.standard_normal(shape) + 5
    raw[:, 1:][random.random(raw[:, 1:].shape) < 0.05 * gaps] = np.nan
    factors = random.uniform(0.5, 2, shape[0]).astype(SINGLE).astype(float) if scaled else np.ones(shape[0])
    tile, plain = FusedTile(raw, dtype, Window()), DenseTile(raw * factors[:, None], DOUBLE, Window())
    if scaled:
        tile.scale_rows(factors)
    for each in (tile, plain):
        each.centre()
    operand = tile.operand(dtype)
    assert isinstance(operand, RawOperand)
    return operand, plain.values


def assert_same_products(operand, values, dtype):
    random, device = np.random.default_rng(0), CompiledDevice(600)
    total = device.summing(Scatter(), values.shape[1])
    for _ in range(3):
        total.add(operand)
    scatter = Scatter().collect(total.finish())
    assert_close(scatter.matrix, 3 * values.T @ values, dtype)
    assert scatter.rounding().max() < 1e-6
    for width, kind in ((1, SINGLE), (8, DOUBLE), (13, SINGLE), (45, DOUBLE)):
        other, offset = random.standard_normal((values.shape[1], width)).astype(dtype), random.standard_normal(width)
        guarded = np.full((len(values) + 2, width), 7, kind)
        for times in (1, 2):
            device.project(operand, other, offset, guarded[1:-1], adds=times == 2)
            assert_close(guarded[1:-1], times * (values @ other + offset), min(kind, dtype))
        assert (guarded[[0, -1]] == 7).all()


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize(("scaled", "gaps"), [(False, True), (True, False)])
@pytest.mark.parametrize("shape", [(4099, 7), (4096, 1), (5000, 8), (4357, 9), (4101, 16)])
def test_the_products_of_a_narrow_tile(shape, scaled, gaps):
    operand, values = centred_pair(shape, DOUBLE, scaled, gaps)
    assert narrow.is_narrow(shape, DOUBLE)
    assert_same_products(operand, values, DOUBLE)
    written = np.pad(values, ((8, 8), (0, 0)), constant_values=np.nan)[8:-8]  # so that a read beyond the tile shows
    assert written.flags.c_contiguous
    assert_same_products(written, values, DOUBLE)


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize(("scaled", "gaps"), [(False, True), (True, False)])
@pytest.mark.parametrize("shape", [(1501, 77), (2, 1), (25, 32), (300, 131)])
def test_the_products_of_a_tile_that_is_never_written(shape, scaled, gaps, monkeypatch):
    operand, values = centred_pair(shape, SINGLE, scaled, gaps)
    monkeypatch.delattr(sweeps, "write")
    assert_same_products(operand, values, SINGLE)


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["u1", "i1", "i2", "u2"])
@pytest.mark.parametrize(("shape", "dtype"), [((301, 77), SINGLE), ((4099, 7), DOUBLE)])
def test_the_products_of_a_tile_of_integers(stored, shape, dtype):
    raw = np.random.default_rng(0).integers(np.iinfo(stored).min, np.iinfo(stored).max, shape, stored)
    tile = FusedTile(raw, dtype, Window())
    tile.centre()
    operand = tile.operand(dtype)
    assert isinstance(operand, RawOperand)
    assert_same_products(operand, raw - raw.mean(axis=0), dtype)


def scaled_genotypes(calls, centred=True):
    """Variants × samples, packed and from NumPy."""
    tile, plain = packed_tile(calls, Window()), DenseTile(calls, DOUBLE, Window(), True)
    for each in (tile, plain):
        mean = each.centre().value
        spread = np.sqrt(mean * (1 - mean / 2))
        each.scale(0 if centred else -mean, 1 / np.where(spread > 0, spread, np.inf))
    return tile.operand(SINGLE).T, plain.values.T


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(203, 3001), (32, 5), (33, 800)])
@pytest.mark.parametrize("missing", [0, 0.005])
def test_a_rough_gram_matrix_of_genotypes(shape, missing):
    """With rare and constant variants, and among tiles that bytes do not suit."""
    random = np.random.default_rng(shape)
    calls = random.binomial(2, random.random(shape[1]) ** 3, shape).astype(np.int8)
    calls[:, 0], calls[:, 1], calls[:, 2], calls[0, 3] = 0, 1, 2, 1
    calls.flat[random.choice(calls.size, int(missing * calls.size), replace=False)] = -1
    gappy = np.where(np.eye(*shape, dtype=bool) | (random.random(shape) < 0.1), np.int8(-1), calls)
    total, exact = CompiledDevice(600).summing(Scatter(rough=True), shape[0]), 0
    for number, arguments in enumerate([(calls,), (calls[:, :5], False), (calls,), (gappy,), (calls,), (calls,)]):
        operand, values = scaled_genotypes(*arguments)
        assert kinship.suits(operand) == (kinship.HAS_BYTES and number not in (1, 3))
        total.add(operand)
        exact = exact + values.T @ values
    found = Scatter().collect(total.finish()).matrix
    assert np.linalg.norm(found - exact, 2) < 1e-3 * np.linalg.norm(exact, 2)
    np.testing.assert_allclose(found.trace(), exact.trace(), rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("order", "CF")
def test_rough_products_of_the_largest_integers_do_not_overflow(order):
    rows = np.full((1024, 40), -3.3, SINGLE, order)
    np.testing.assert_allclose(summed(Scatter(rough=True), rows, 1).matrix, 1024 * 3.3**2 + 1, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "features"), [("generic", ""), ("haswell", "+avx,+avx2,+fma"), ("haswell", "+avx,+avx2,+fma,+avxvnni")]
)
def test_on_other_cpus(name, features, tmp_path):
    from pipeline.kernels import cpu

    if not cpu.features(features) <= cpu.features():
        pytest.skip(f"this CPU cannot run code for {name}")
    environment = os.environ | {
        "NUMBA_CPU_NAME": name,
        "NUMBA_CPU_FEATURES": features,
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    files = [__file__, Path(__file__).with_name("test_running_mean.py")]
    command = [sys.executable, "-m", "pytest", *files, "-q", "-k", "not other_cpus and not dtype1"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:]


@pytest.mark.slow
def test_where_numba_turns_avx_off(tmp_path):
    environment = os.environ | {"NUMBA_ENABLE_AVX": "0", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-m", "slow", "-k", "largest_integers"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:]


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("shape", [(3, 2), (67, 1301), (40, 33)])
def test_a_rough_gram_matrix_of_columns_that_are_not_written(shape, scaled):
    random = np.random.default_rng(0)
    raw = np.pad((random.standard_normal(shape) + 280).astype(SINGLE), 3, constant_values=np.nan)[3:-3, 3:-3]
    raw[1:, 2:][random.random(raw[1:, 2:].shape) < 0.05] = np.nan
    factors = 2.0 ** random.integers(-2, 3, shape[0]) if scaled else np.ones(shape[0])
    columns = np.flatnonzero((np.arange(shape[1]) % 50 < 37) & (np.arange(shape[1]) != 1))
    tile, plain = FusedTile(raw, SINGLE, Window()), DenseTile(raw * factors[:, None], DOUBLE, Window())
    if scaled:
        tile.scale_rows(factors)
    for each in (tile, plain):
        each.keep_columns(columns)
        each.centre()
        each.scale(0.0, 1 + columns % 3)
    total, rows = CompiledDevice(600).summing(Scatter(rough=True), shape[0]), tile.operand(SINGLE).T
    assert isinstance(rows, RawColumns)
    total.add(rows)
    rough, exact = Scatter().collect(total.finish()).matrix, plain.values @ plain.values.T
    assert np.abs((rough - exact) / np.sqrt(np.outer(*[exact.diagonal()] * 2))).max() < 2e-3
    np.testing.assert_allclose(rough.diagonal(), exact.diagonal(), rtol=1e-5)
