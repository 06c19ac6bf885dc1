"""For tall data: the features' scatter matrix from mergeable moments."""

from pipeline.linalg.solvers.solver import Solver
from pipeline.linalg.solvers.symmetric import costs, solve

SOLVER = Solver(costs, solve, wide=False)
