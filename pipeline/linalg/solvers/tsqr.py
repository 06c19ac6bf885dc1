"""For eigenvalues spread too far for AᵀA: the SVD of A's R factor.

Nothing is squared, so an eigenvalue's error grows with √(λ₁/λ) and not with λ₁/λ.
"""

import numpy as np
import scipy.linalg

from pipeline.kernels.totals import Triangle
from pipeline.linalg.operator import UNIT_ROUNDOFF, Operator
from pipeline.linalg.solvers.solver import EIGEN_RATE, QR_RATE, Cost, Shape, Solver, Spectrum, Target, relative


def costs(shape: Shape) -> list[Cost]:
    seconds = 2 * shape.long * shape.short**2 / QR_RATE + 12 * shape.short**3 / EIGEN_RATE
    return [Cost(Triangle(), 1, seconds, solve_bytes=64 * shape.short**2)]


def solve(operator: Operator, target: Target, cost: Cost) -> Spectrum:
    triangle = operator.triangle()
    singular, right = scipy.linalg.svd(triangle, check_finite=False)[1:]
    count = target.count(singular**2, operator.total) or len(singular)
    values, vectors = singular[:count] ** 2, right[:count].T.copy()

    blur = (8 + np.sqrt(operator.size)) * UNIT_ROUNDOFF * singular[0]  # of each singular value
    errors = 2 * blur * singular[:count] + blur**2 + operator.noise + 32 * UNIT_ROUNDOFF * values
    scaled = triangle.T @ (triangle @ vectors / values[0]) - vectors * (values / values[0])
    residuals = np.linalg.norm(scaled, axis=0) * values[0]
    rank = int((singular > 4 * blur + np.sqrt(operator.noise)).sum())
    return Spectrum(values, vectors, relative(errors, values), relative(residuals, values), rank)


SOLVER = Solver(costs, solve, most_precise=True)
