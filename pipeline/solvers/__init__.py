"""Each solver finds the leading eigenpairs of AᵀA. A new one is a module like these, and a line here."""

from pipeline.solvers import covariance, gram, krylov, tsqr
from pipeline.solvers.base import Solver

SOLVERS: dict[str, Solver] = {"covariance": covariance, "gram": gram, "krylov": krylov, "tsqr": tsqr}
