"""For eigenvalues spread too far for AᵀA: the SVD of A's R factor.

Nothing is squared, so an eigenvalue's error grows with √(λ₁/λ) and not with λ₁/λ.
"""

from typing import Any

import numpy as np
import scipy.linalg

from pipeline.linalg.operator import Matrix
from pipeline.solvers.base import (
    EIGEN_RATE,
    QR_RATE,
    UNIT_ROUNDOFF,
    Cost,
    Shape,
    Spectrum,
    Target,
    input_noise,
    relative,
)

SIDES: tuple[bool, ...] = (False, True)
SINGLE = False


def costs(shape: Shape) -> list[Cost]:
    square = 8 * shape.short**2
    seconds = 2 * shape.long * shape.short**2 / QR_RATE + 12 * shape.short**3 / EIGEN_RATE
    return [Cost(1, seconds, square, task_bytes=square + 8 * 600 * shape.short, solve_bytes=8 * square)]


def solve(matrix: Matrix[Any], target: Target, cost: Cost) -> Spectrum:
    triangle = matrix.triangle()
    singular, right = scipy.linalg.svd(triangle, check_finite=False)[1:]
    count = target.count(singular**2, matrix.total) or len(singular)
    values, vectors = singular[:count] ** 2, right[:count].T.copy()

    blur = (8 + np.sqrt(matrix.size)) * UNIT_ROUNDOFF * singular[0]  # of each singular value
    errors = 2 * blur * singular[:count] + blur**2 + input_noise(matrix) + 32 * UNIT_ROUNDOFF * values
    scaled = triangle.T @ (triangle @ vectors / values[0]) - vectors * (values / values[0])
    residuals = np.linalg.norm(scaled, axis=0) * values[0]
    rank = int((singular > 4 * blur + np.sqrt(input_noise(matrix))).sum())
    return Spectrum(values, vectors, relative(errors, values), relative(residuals, values), rank)
