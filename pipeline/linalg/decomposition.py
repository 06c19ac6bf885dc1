"""Running a solver until the tolerance is met: stepping up in precision, and repeating to fill gaps."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pipeline.core import memory
from pipeline.core.boxes import Array
from pipeline.core.progress import log
from pipeline.linalg.matrix import Matrix, OutOfRangeError
from pipeline.linalg.operator import Operator
from pipeline.linalg.planner import best_way
from pipeline.linalg.routes import Route
from pipeline.linalg.solvers import MOST_PRECISE, SOLVERS
from pipeline.linalg.solvers.solver import Spectrum, Target, relative
from pipeline.prepare.filling import shrinkage

_MOST_ROUNDS = 200
_DOUBLE = np.dtype(np.float64)


class Outcome(NamedTuple):
    spectrum: Spectrum
    route: Route  # that gave it
    remedy: str = ""  # if it missed the tolerance


def decompose(matrix: Matrix, route: Route) -> Outcome:
    target = route.problem.target
    outcome = _climb(matrix, route, target, "0")
    if matrix.recipe.missing == "iterate" and matrix.known.census and matrix.known.census.gaps:
        return _refill(matrix, outcome, target)
    return outcome


def _attempts(route: Route, matrix: Matrix) -> Iterator[tuple[Route, np.dtype[Any]]]:
    if route.dtype != _DOUBLE:
        yield route, route.dtype
    yield route, _DOUBLE
    if route.solver != MOST_PRECISE and route.problem.solver == "auto":
        yield best_way(route.problem, MOST_PRECISE, route.stored, route.restaged, matrix.runtime.budget), _DOUBLE


def _climb(matrix: Matrix, first: Route, target: Target, round_name: str) -> Outcome:
    runtime, outcome = matrix.runtime, None
    for route, dtype in _attempts(first, matrix):
        if outcome and route is not first:
            if not route.threads(runtime.budget):
                limit = memory.limit_text(route.least_memory(runtime.budget))
                return outcome._replace(remedy=f"The next step, {MOST_PRECISE}, needs a memory_limit of {limit}.")
            # The tolerance is met, and only tiny eigenvalues are in doubt. That is not worth a far slower run.
            if outcome.spectrum.meets(target.tolerance) and route.seconds > max(60, 30 * first.seconds):
                return outcome
        if outcome:
            log.info("Stepping up to %s in %s to meet the tolerance", route.solver, dtype)
        runtime.threads = route.threads(runtime.budget)
        try:
            outcome = Outcome(_attempt(matrix, route, dtype, target, round_name), route)
        except OutOfRangeError:
            if dtype == _DOUBLE:
                raise
            continue
        spectrum = outcome.spectrum
        if spectrum.meets(target.tolerance) and spectrum.rank >= min(len(spectrum.values), matrix.max_rank):
            return outcome
    assert outcome is not None
    if outcome.route.solver == MOST_PRECISE:
        return outcome._replace(remedy="float64 can do no better: ask for fewer modes, or loosen tolerance.")
    return outcome._replace(remedy=f"Use solver: auto or {MOST_PRECISE}, or ask for fewer modes.")


def _attempt(matrix: Matrix, route: Route, dtype: np.dtype[Any], target: Target, round_name: str) -> Spectrum:
    name = f"{round_name}-{route.solver}-{dtype}"
    matrix.start_attempt(name, dtype)
    spectrum = matrix.once(name, lambda: SOLVERS[route.solver].solve(Operator(matrix), target, route.cost))
    return spectrum._replace(rank=min(spectrum.rank, matrix.max_rank))


def _refill(matrix: Matrix, outcome: Outcome, target: Target) -> Outcome:
    """Fill the gaps from the modes and solve again, until the eigenvalues stop moving."""
    last_change: Array | None = None
    rate = 0.0
    for number in range(1, _MOST_ROUNDS + 1):
        before = outcome.spectrum
        shares = shrinkage(before.values[: before.rank], matrix.facts.total, matrix.max_rank)
        matrix.fill_from(before.vectors[:, : before.rank], shares)
        outcome = _climb(matrix, outcome.route, target, str(number))
        spectrum = outcome.spectrum
        change = relative(np.abs(spectrum.values - before.values), spectrum.values)[: spectrum.rank]
        # Changes shrink by about a constant factor, so the way still to go is a geometric series.
        if last_change is not None:
            rate = min(0.99, max(0.8 * rate, change.max() / max(last_change.max(), 1e-300)))
        errors = spectrum.errors.copy()
        errors[: len(change)] += 2 * change.max() / (1 - rate)
        outcome = outcome._replace(spectrum=spectrum._replace(errors=errors))
        noise = 4 * spectrum.errors[: spectrum.rank].max()
        if last_change is not None and (outcome.spectrum.meets(target.tolerance) or change.max() <= noise / 100):
            log.info("The gaps' fill settled after %d rounds", number)
            return outcome
        last_change = change
    return outcome._replace(
        remedy=f"The fill had not settled after {_MOST_ROUNDS} rounds: ask for fewer modes, or loosen tolerance."
    )
