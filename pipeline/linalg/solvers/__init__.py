"""Each solver finds the leading eigenpairs of AᵀA. A new one is a module here, named in `settings.SolverName`."""

from importlib import import_module
from typing import get_args

from pipeline.linalg.solvers.solver import Solver
from pipeline.settings import SolverName

SOLVERS: dict[str, Solver] = {name: import_module(f"{__name__}.{name}").SOLVER for name in get_args(SolverName)}
MOST_PRECISE = next(name for name, solver in SOLVERS.items() if solver.most_precise)
