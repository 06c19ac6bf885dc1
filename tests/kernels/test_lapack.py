import numpy as np
import pytest
from scipy.linalg import cython_lapack

from pipeline.kernels import lapack


@pytest.fixture(autouse=True, params=["by address", "by SciPy's wrappers"])
def route(request, monkeypatch):
    if request.param == "by address":
        assert all(map(lapack._has_address, ("ssfrk", "dsfrk", "dtfttr", "dtpqrt"))), "products now hold the GIL"
    else:
        monkeypatch.delattr(cython_lapack, "__pyx_capi__")
        lapack._routine.cache_clear()


@pytest.mark.parametrize("size", [1, 2, 5, 6, 301])
@pytest.mark.parametrize("count", [1, 7])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_packed_scatter_is_the_plain_one(size, count, order, dtype):
    whole_numbers = np.random.default_rng(0).integers(-99, 99, (count, size))  # so that float32 is exact too
    rows = np.asarray(whole_numbers, dtype, order=order)
    packed = np.full(lapack.packed_size(size), np.nan, dtype)
    lapack.packed_scatter(rows, packed, add=False)
    lapack.packed_scatter(rows, packed, add=True)
    np.testing.assert_array_equal(lapack.unpacked(packed.astype(float), size), 2 * whole_numbers.T @ whole_numbers)
    np.testing.assert_array_equal(lapack.packed_diagonal(packed, size), 2 * (whole_numbers**2).sum(axis=0))


@pytest.mark.parametrize("size", [1, 5, 70])
def test_absorbing_rows_and_triangles_gives_the_r_of_them_all(size):
    data = np.random.default_rng(0).standard_normal((200, size))
    first, second = np.zeros((size, size), order="F"), np.zeros((size, size), order="F")
    for triangle, rows in ((first, data[:1]), (first, data[1:90]), (second, data[90:])):
        lapack.absorb_rows(triangle, rows.copy(order="F"))
    lapack.absorb_rows(first, second, rows_are_triangular=True)
    np.testing.assert_allclose(np.abs(first), np.abs(np.linalg.qr(data, mode="r")), atol=1e-12)
