"""The method that `covariance` and `gram` share: form AᵀA in one read, then solve it densely.

Where forming it takes long, a rough AᵀA finds the vectors, and one exact product with them gives the values and their
errors. If those miss the tolerance, the exact AᵀA is formed after all.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import LinAlgError, eigh

from pipeline.core.boxes import Array
from pipeline.kernels.totals import Scatter
from pipeline.linalg.matrix import OutOfRangeError
from pipeline.linalg.operator import UNIT_ROUNDOFF, Operator
from pipeline.linalg.solvers import krylov
from pipeline.linalg.solvers.solver import (
    EIGEN_RATE,
    PRODUCT_RATE,
    ROUGH_GAIN,
    SCATTER_SHARE,
    Cost,
    Shape,
    Spectrum,
    Target,
    relative,
)

_SAFETY = 4
_PAIR_SECONDS = 8e-10  # for two values of a sparse row
_LEAST_GAP = 1e-3  # from the last wanted rough eigenvalue to the last of the guess; well above their errors
_LEAST_GAP_OF_FIRST = 1e-6  # the same gap beside the first eigenvalue, whose rounding reaches them all
_LEAST_ROUNDING = {4: 2.0**-25, 8: 16 * UNIT_ROUNDOFF}  # of an entry of AᵀA, by the size of the products


def costs(shape: Shape) -> list[Cost]:
    square = 8 * shape.short**2
    vectors = 8 * shape.short * (shape.short if shape.open_ended else shape.modes)
    rate = PRODUCT_RATE[shape.itemsize] * (1 if shape.compiled and shape.itemsize == 4 else SCATTER_SHARE)
    solving = 4 / 3 * shape.short**3 / (EIGEN_RATE * shape.solving_gain)
    seconds = shape.long * shape.short**2 / rate + solving
    exact = Cost(Scatter(), 1, seconds, solve_bytes=3 * square + 3 * vectors)
    if shape.compiled and shape.density is not None and shape.density < Scatter.sparse_below:
        pairs = shape.long * (shape.density * shape.short) ** 2 / 2
        return [replace(exact, seconds=pairs * _PAIR_SECONDS + solving)]
    if not shape.rough or shape.open_ended or (proof := krylov.proof_cost(shape)).basis >= shape.short:
        return [exact]
    solve_bytes = max(exact.solve_bytes, proof.solve_bytes)
    return [Cost(Scatter(rough=True), 2, seconds / ROUGH_GAIN + proof.seconds, solve_bytes, proof=proof), exact]


def solve(operator: Operator, target: Target, cost: Cost) -> Spectrum:
    if (proof := cost.proof) and operator.dtype == np.float32:
        guess = operator.once("guess", lambda: _guess(operator.rough_scatter(), proof.kernel.width, target))
        if guess is not None:
            found = operator.once("proof", lambda: krylov.prove(operator, target, proof, guess))
            if found.meets(target.tolerance):
                return found
    return _solve_exactly(operator, target)


def _guess(rough: Array, width: int, target: Target) -> Array | None:
    """The leading vectors. None in a flat spectrum, where any vector has a small residual and so proves nothing."""
    scaled = np.multiply(rough, 1 / rough.diagonal().max(), out=np.empty(rough.shape, np.float32))
    if not np.isfinite(scaled).all():
        raise OutOfRangeError
    wanted = (len(rough) - width, len(rough) - 1)
    try:  # among equal eigenvalues LAPACK may fail, or find too few
        values, vectors = eigh(scaled.T, subset_by_index=wanted, overwrite_a=True, check_finite=False)
    except LinAlgError:
        return None
    if len(values) < width:
        return None
    gap = values[-(target.count(values, 0) or 1)] - values[0]
    is_clear = gap > values[0] * _LEAST_GAP + values[-1] * _LEAST_GAP_OF_FIRST
    return vectors.astype(float) if is_clear else None


def _solve_exactly(operator: Operator, target: Target) -> Spectrum:
    summed = operator.scatter()
    scatter = summed.matrix
    reduction = operator.device.eigenproblem(scatter)
    spectrum = reduction.values()
    values, vectors = reduction.leading(target.count(spectrum, operator.total) or len(spectrum))

    # To first order an eigenvalue moves by vᵀEv. Errors that differ from entry to entry scale with the
    # diagonal under v, and those that repeat scale with the eigenvalue. The dense solver adds its own.
    shares = vectors**2
    least = _LEAST_ROUNDING[operator.dtype.itemsize]
    rounding = _SAFETY * (np.sqrt(summed.rounding() ** 2 @ shares) + least)
    solving = (8 + np.sqrt(operator.size)) * UNIT_ROUNDOFF * spectrum[0] + operator.noise
    errors = rounding * (np.abs(values) + scatter.diagonal() @ shares)
    errors = errors * _crowding(values, errors, spectrum) + solving
    floor = 2 * (solving + _SAFETY * least * spectrum[0])
    residuals = np.linalg.norm(scatter @ vectors / values[0] - vectors * (values / values[0]), axis=0) * values[0]
    rank = int((spectrum > floor).sum())
    return Spectrum(values, vectors, relative(errors, values), relative(residuals, values), rank)


def _crowding(values: Array, errors: Array, spectrum: Array) -> Array:
    """How many times further a value can move among others that tie with it.

    The vectors of m equal eigenvalues are free to turn to where E is largest, which is about √m times vᵀEv. The safety
    margin already covers a few.
    """
    reach, ascending = errors * np.sqrt(len(spectrum)), spectrum[::-1]
    tied = ascending.searchsorted(values + reach, "right") - ascending.searchsorted(values - reach)
    return np.asarray(np.maximum(1, np.sqrt(tied) / 2))
