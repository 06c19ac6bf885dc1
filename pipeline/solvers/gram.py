"""For wide data: the samples' Gram matrix, which has the same non-zero eigenvalues as the scatter matrix."""

from pipeline.solvers.symmetric import costs, solve

__all__ = ["SIDES", "SINGLE", "costs", "solve"]

SIDES: tuple[bool, ...] = (True,)
SINGLE = True
