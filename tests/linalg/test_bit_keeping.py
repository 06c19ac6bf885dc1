"""A field that is kept in fewer bits must come back bit for bit."""

import numpy as np
import pytest
import xarray as xr

import pipeline
from pipeline.core.boxes import Axis, Grid, shape_of
from pipeline.linalg.bit_keeping import KeptInBits
from pipeline.runtime import jobs
from pipeline.sources.arrays import NumpyReader
from pipeline.sources.source import Field
from tests.linalg.test_large_ways import counting
from tests.reference import low_rank, reference, store


def keep(values, lengths):
    slabs = Grid((Axis.of_lengths(lengths), *Grid.regular(values.shape[1:], values.shape[1:]).axes))
    field = Field("x", tuple("abc"[: values.ndim]), slabs, values.dtype, NumpyReader(values))
    kept = KeptInBits(field, slabs)
    kept.allocate(field)
    kept.array[:] = 12345
    for box in map(slabs.box, reversed(range(slabs.count))):
        kept.fill(field.reader, box, np.empty(shape_of(box), values.dtype))
    return kept


@pytest.mark.parametrize("dtype", ["f4", pytest.param("f8", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("features", "cells"), [((32,), 32), ((33,), 1), ((70, 37), 100), ((3, 800), 250)])
def test_any_bits_come_back(dtype, features, cells):
    """The columns' steps take every number of bits, so the values include each kind of NaN and infinity."""
    random, lengths, size = np.random.default_rng(0), [1, 2, 64, 65, 131, 7], np.dtype(dtype).itemsize
    words = np.frombuffer(random.bytes(size * sum(lengths) * np.prod(features)), f"u{size}").reshape(sum(lengths), -1)
    shifts = (np.arange(words.shape[1]) // 32 % (8 * size + 1)).astype(words.dtype)
    words = (words >> shifts) + words[0]
    kept = keep(np.asfortranarray(words.view(dtype).reshape(-1, *features)), lengths)
    panels = Grid.of_cells(features, cells)
    for box in map(panels.box, range(panels.count)):
        index = (slice(0, len(words)), *box)
        found = kept.read(index, np.empty(shape_of(index), dtype))
        assert found.dtype == dtype
        np.testing.assert_array_equal(found.view(words.dtype), words.reshape(-1, *features)[index])


def test_land_and_leading_digits_take_no_room():
    values = (280 + np.random.default_rng(0).uniform(-1, 1, (64, 640))).astype("f4")
    values[:, :320] = np.nan
    # Steps of up to 2 K, in units of 2**-15 K, have 16 bits and a sign. Each patch also has its first row.
    assert (keep(values, [64]).array != 12345).sum() == 320 + 320 * (1 + -(-63 * 17 // 32))


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("solver", ["gram", "krylov"])
@pytest.mark.parametrize("missing", ["mean", "drop"])
def test_a_fit_of_two_variables(solver, missing, compiled, kept, monkeypatch, tmp_path):
    monkeypatch.setattr(jobs, "LARGEST_BLOCK", 20_000)
    monkeypatch.setattr(jobs, "SMALLEST_BLOCK", 20_000)
    values = low_rank(60, 700) + 280
    values[:, 100:230] = np.nan
    values[11, 5] = np.nan
    maps = {"a": (("time", "lat", "lon"), values[:, :350].reshape(60, 10, 35)), "b": (("time", "x"), values[:, 350:])}
    path = store(xr.Dataset(maps), tmp_path / "in.zarr", {"time": 7})
    fills = counting(monkeypatch, KeptInBits, "fill")
    found = pipeline.fit(path, variables=["a", "b"], n_components=3, solver=solver, missing=missing).dataset
    assert len({keeper for keeper, *_ in fills}) == 2
    values = np.delete(values, np.s_[100:230], axis=1)
    values[11, 5] = np.nanmean(values[:, 5])
    expected = reference(np.delete(values, 11, axis=0) if missing == "drop" else values, 3)
    np.testing.assert_allclose(found.explained_variance, expected.variance, rtol=1e-6)
    np.testing.assert_allclose(np.abs(found.components_b), np.abs(expected.components[:, 220:]), atol=1e-4)


def test_a_solver_of_many_passes_keeps_the_values_as_they_are(compiled, kept, monkeypatch, tmp_path):
    monkeypatch.setattr(jobs, "LARGEST_BLOCK", 40_000)
    monkeypatch.setattr(jobs, "SMALLEST_BLOCK", 40_000)
    path = store(low_rank(400, 700), tmp_path / "in.zarr", (7, 700))
    fills = counting(monkeypatch, KeptInBits, "fill")
    assert pipeline.fit(path, n_components=3, solver="krylov").dataset.passes == 1 and not fills
    assert pipeline.fit(path, n_components=3, solver="gram").dataset.passes == 1 and fills
