"""Paired rows, held to float64 and to the plain products. Only a Zen gains from them, but any CPU can run them."""

import numpy as np
import pytest

from pipeline.kernels import lapack
from pipeline.kernels.compiled import scatter, winograd
from pipeline.kernels.totals import Scatter


def product(rows, monkeypatch, paired, rough=False):
    monkeypatch.setattr(winograd, "PAYS", paired)
    rows, size = rows.astype("f4"), rows.shape[1]
    triangle, total = scatter.Triangle(size), Scatter().start(size)
    if rough:
        triangle.add_roughly(rows, np.random.default_rng(0))
    else:
        triangle.add(rows)
    triangle.empty_into(total, exact_diagonal=False)
    return lapack.unpacked(total.matrix, size)


KINDS = {
    "noise": lambda x: x,
    "smooth": lambda x: x.cumsum(axis=0),
    "alternating": lambda x: (x / 10 + x[0]) * (-1.0) ** np.arange(len(x))[:, None],
    "one mode": lambda x: x / 10 + x[:, :1],
    "two values": lambda x: (x > 1) - 0.1587,
    "heavy tails": lambda x: x / np.roll(x, 1),
    "an event of two rows": lambda x: x + 300 * x[-1] * (np.arange(len(x)) < 2)[:, None],
    "any size": lambda x: x * np.random.default_rng(1).permutation(np.geomspace(1e-15, 1e15, x.shape[1])),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(1000, 601), (131, 40), (2, 33)])
def test_floats_keep_the_accuracy_of_float32(kind, shape, monkeypatch):
    rows = KINDS[kind](np.random.default_rng(0).standard_normal(shape)).astype("f4")
    exact = rows.T.astype(float) @ rows
    norms = np.sqrt(exact.diagonal())
    paired, plain = ((product(rows, monkeypatch, each) - exact) / np.outer(norms, norms) for each in (True, False))
    assert np.abs(paired).max() < max(1e-6, 2 * np.abs(plain).max())
    # The mean of all columns is where errors that repeat along a row would add up.
    assert abs(paired.sum()) < 3e-7 * (len(exact) + (exact / np.outer(norms, norms)).sum()) + 2 * abs(plain.sum())


def test_the_errors_of_the_crosses_do_not_line_up(monkeypatch):
    """Tied eigenvalues move by the norm of the error."""
    rows = np.random.default_rng(0).standard_normal((1290, 1200)).astype("f4")
    exact = rows.T.astype(float) @ rows
    paired, plain = (
        np.abs(np.linalg.eigvalsh(product(rows, monkeypatch, each) - exact)).max() for each in (True, False)
    )
    assert paired < 1.25 * plain


def test_a_column_of_zeros_stays_zero_and_an_overflow_shows(monkeypatch):
    rows = np.random.default_rng(0).standard_normal((300, 40)) * (np.arange(40) != 3)
    found = product(rows, monkeypatch, True)
    assert not found[3].any() and not found[:, 3].any()
    rows[7, 5] = 1e25
    assert not np.isfinite(product(rows, monkeypatch, True)[5, 5])


@pytest.mark.skipif(not scatter.HAS_INTEGERS, reason="this CPU has no products of integers")
@pytest.mark.parametrize("kind", KINDS)
def test_integers_are_exact(kind, monkeypatch):
    """Heavy tails and the event give integers whose sums would overflow."""
    rows = KINDS[kind](np.random.default_rng(0).standard_normal((1001, 70)))
    np.testing.assert_array_equal(*(product(rows, monkeypatch, each, rough=True) for each in (True, False)))
