import numpy as np
import pytest

from pipeline.kernels import lapack


@pytest.mark.parametrize("size", [1, 2, 5, 6, 301])
@pytest.mark.parametrize("count", [1, 7])
@pytest.mark.parametrize("order", "CF")
def test_the_packed_scatter_is_the_plain_one(size, count, order):
    rows = np.asarray(np.random.default_rng(0).random((count, size)), order=order)
    packed = np.full(lapack.packed_size(size), np.nan)
    lapack.packed_scatter(rows, packed, add=False)
    lapack.packed_scatter(rows, packed, add=True)
    np.testing.assert_allclose(lapack.unpacked(packed, size), 2 * rows.T @ rows)
    np.testing.assert_allclose(lapack.packed_diagonal(packed, size), 2 * (rows**2).sum(axis=0))
