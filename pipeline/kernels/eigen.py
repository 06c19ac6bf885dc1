"""The dense symmetric eigenproblem."""

from contextlib import suppress
from typing import Any, Protocol

from scipy.linalg import LinAlgError, eigh_tridiagonal, lapack

from pipeline.core.boxes import Array


class Eigenproblem(Protocol):
    def values(self) -> Array:
        """All of them, largest first."""

    def leading(self, count: int) -> tuple[Array, Array]:
        """Values and vectors."""


class Tridiagonal:
    """One reduction serves both all eigenvalues and a few eigenvectors; `eigh` would repeat it."""

    def __init__(self, scatter: Array) -> None:
        self.scale = float(scatter.diagonal().max())
        work = int(lapack.dsytrd_lwork(len(scatter), lower=True)[0])
        reduced = lapack.dsytrd((scatter / self.scale).T, lower=True, lwork=work, overwrite_a=True)
        self.reflectors, self.diagonal, self.beside, self.tau, _ = reduced

    def values(self) -> Array:
        values: Array = eigh_tridiagonal(self.diagonal, self.beside, eigvals_only=True, lapack_driver="sterf")
        return values[::-1] * self.scale

    def leading(self, count: int) -> tuple[Array, Array]:
        size = len(self.diagonal)
        values, vectors = self._at_least(count)
        vectors = vectors[:, : -count - 1 : -1].copy()
        if size > 1:
            arguments = ("L", "N", self.reflectors[1:, :-1], self.tau, vectors[1:])
            vectors[1:] = lapack.dormqr(*arguments, lwork=64 * count + 4160)[0]
        return values[: -count - 1 : -1] * self.scale, vectors

    def _at_least(self, count: int) -> Any:
        size = len(self.diagonal)
        if count * 4 <= size:  # inverse iteration is slow for many vectors
            with suppress(LinAlgError):  # bisection may fail to count off equal eigenvalues
                return eigh_tridiagonal(self.diagonal, self.beside, select="i", select_range=(size - count, size - 1))
        return eigh_tridiagonal(self.diagonal, self.beside, lapack_driver="stev" if size < 200 else "auto")
