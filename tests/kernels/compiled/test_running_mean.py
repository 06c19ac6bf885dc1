"""Blocks that are centred inside their product, held to float64."""

import numpy as np
import pytest

from pipeline.kernels.compiled import scatter, winograd
from pipeline.kernels.compiled.device import CompiledDevice
from pipeline.kernels.compiled.strips import DEPTH
from pipeline.kernels.device import LONGEST_SUM
from pipeline.kernels.totals import Scatter


def summed(block, rough=False):
    kernel = Scatter(rough)
    total = CompiledDevice(LONGEST_SUM).summing(kernel, block.shape[1])
    return total.add_centring(block), kernel.collect(total.finish())


def assert_is_of(rows, means, total):
    tiles = np.split(rows.astype(float), range(LONGEST_SUM, len(rows), LONGEST_SUM))
    for tile, mean in zip(tiles, means, strict=True):
        assert (mean.samples == len(tile)).all()
        assert (np.abs(mean.value - tile.mean(axis=0)) <= 1e-13 * np.abs(tile).mean(axis=0)).all()
    centred = np.vstack([tile - tile.mean(axis=0) for tile in tiles])
    exact, norms = centred.T @ centred, np.linalg.norm(centred, axis=0)
    # Under a large mean the values have few digits, and a run's sum can round the same way at every step.
    assert (np.abs(total.matrix - exact) <= DEPTH * 2.0**-25 * np.outer(norms, norms)).all()
    np.testing.assert_allclose(total.probe, [exact.diagonal(), total.matrix.diagonal()], rtol=3e-7)


KINDS = {
    "a large mean": lambda x: x + 1e5,
    "a random walk": lambda x: x.cumsum(axis=0),
    "a jump": lambda x: x + 1000 * (np.arange(len(x)) > DEPTH)[:, None],
    "an outlier first": lambda x: x * np.where(np.arange(len(x)), 1, 100)[:, None],
    "constant features": lambda x: x * (np.arange(x.shape[1]) % 2) + 0.1,
    "any size": lambda x: x * np.geomspace(1e-12, 1e12, x.shape[1]),
}


@pytest.mark.parametrize("paired", [winograd.PAYS, pytest.param(not winograd.PAYS, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(1, 40), (2, 1), (DEPTH + 1, 32), (2 * LONGEST_SUM + 7, 70)])
def test_each_tile_is_centred_on_its_own_mean(shape, kind, paired, monkeypatch):
    monkeypatch.setattr(winograd, "PAYS", paired)
    block = KINDS[kind](np.random.default_rng(0).standard_normal(shape)).astype("f4")
    before = block.copy()
    assert_is_of(block, *summed(block))
    np.testing.assert_array_equal(block, before)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["u1", "i2"])
def test_small_integers(dtype):
    block = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (3000, 45), dtype)
    assert_is_of(block, *summed(block))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("row", [0, DEPTH - 1, DEPTH, LONGEST_SUM - 1, LONGEST_SUM, LONGEST_SUM + 499])
@pytest.mark.parametrize("column", [0, 39])
def test_it_stops_just_short_of_a_bad_value(value, row, column):
    block = np.random.default_rng(0).standard_normal((LONGEST_SUM + 500, 40)).astype("f4")
    block[row, column] = value
    means, total = summed(block)
    taken = int(sum(mean.samples[0] for mean in means))
    assert row - DEPTH < taken <= row
    if taken:
        assert_is_of(block[:taken], means, total)
    else:
        assert not total.matrix.any() and not total.probe.any()


def test_other_blocks_are_left_to_their_tiles():
    block = np.random.default_rng(0).standard_normal((50, 40)).astype("f4")
    others = (np.asfortranarray(block), block[:, ::2], block.astype(">f4"), block.astype("f2"), block.astype("f8"))
    for means, total in (*map(summed, others), *[summed(block, rough=True)] * scatter.HAS_INTEGERS):
        assert not means and not total.matrix.any()
