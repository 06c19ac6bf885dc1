"""For tall data: the features' scatter matrix from mergeable moments."""

from pipeline.solvers.symmetric import costs, solve

__all__ = ["SIDES", "SINGLE", "costs", "solve"]

SIDES: tuple[bool, ...] = (False,)
SINGLE = True
