"""For wide data: the samples' Gram matrix, which has the same non-zero eigenvalues as the scatter matrix."""

from pipeline.linalg.solvers.solver import Solver
from pipeline.linalg.solvers.symmetric import costs, solve

SOLVER = Solver(costs, solve, tall=False)
