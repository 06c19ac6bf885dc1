"""Running a solver until the tolerance is met: stepping up in precision, and repeating to fill gaps."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.progress import log
from pipeline.kernels.cuda.card import using_card
from pipeline.kernels.device import Device, cuda_device
from pipeline.linalg.matrix import Matrix, OutOfRangeError
from pipeline.linalg.operator import Operator
from pipeline.linalg.planner import best_way
from pipeline.linalg.routes import Route
from pipeline.linalg.solvers import MOST_PRECISE, SOLVERS
from pipeline.linalg.solvers.solver import Spectrum, Target, relative
from pipeline.prepare.filling import shrinkage
from pipeline.runtime import machine

_MOST_ROUNDS = 200
_STILL = 1e-12  # a step of the fill that is only rounding
_LOOSEST = 1e-5  # whatever the tolerance, since a fill can all but rest on a plateau and then move on
_SUMMABLE = 1e-4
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
        yield best_way(route.problem, MOST_PRECISE, route.stored, route.way, matrix.runtime.budget), _DOUBLE


def _climb(matrix: Matrix, first: Route, target: Target, round_name: str) -> Outcome:
    runtime, outcome = matrix.runtime, None
    for route, dtype in _attempts(first, matrix):
        if outcome and route is not first:
            if not route.threads(runtime.budget):
                return outcome._replace(
                    remedy=f"The next step, {MOST_PRECISE}, needs {route.shortage(runtime.budget)}."
                )
            # The tolerance is met, and only tiny eigenvalues are in doubt. That is not worth a far slower run.
            if outcome.spectrum.meets(target.tolerance) and route.seconds > max(60, 30 * first.seconds):
                return outcome
        if outcome:
            log.info("Stepping up to %s in %s to meet the tolerance", route.solver, dtype)
        runtime.threads = route.folds(runtime.budget)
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
    if matrix.known.fill:  # the next fill is made from the vectors, whose error is the root of the eigenvalues'
        target = replace(target, tolerance=target.tolerance**2)
    solver = SOLVERS[route.solver]
    with _solving(on_card=route.problem.solves_on_card and not solver.most_precise) as device:
        spectrum = matrix.once(name, lambda: solver.solve(Operator(matrix, device), target, route.cost))
    return spectrum._replace(rank=min(spectrum.rank, matrix.max_rank))


@contextmanager
def _solving(on_card: bool) -> Iterator[Device]:
    """What is left for the host beside a GPU is too small for BLAS's threads."""
    if not on_card:
        yield Device()
        return
    with using_card(), machine.blas_threads(1):
        yield cuda_device(_DOUBLE)


def _refill(matrix: Matrix, outcome: Outcome, target: Target) -> Outcome:
    """Fill the gaps from the modes and solve again, until the modes stop moving.

    The eigenvalues alone can seem to rest while the vectors are still turning, so both are watched. Near the fixed
    point their steps shrink by a steady factor, and the way still to go is a geometric series. Where they do not
    shrink, nothing bounds it.
    """
    steps: list[float] = []
    for number in range(1, _MOST_ROUNDS + 1):
        before = outcome.spectrum
        old, shares = (
            before.vectors[:, : before.rank],
            shrinkage(before.values[: before.rank], matrix.facts.total, matrix.max_rank),
        )
        matrix.fill_from(old, shares)
        outcome = _climb(matrix, outcome.route, target, str(number))
        spectrum, count = outcome.spectrum, min(outcome.spectrum.rank, len(shares))
        new = spectrum.vectors[:, :count]
        turned = np.linalg.norm(new - old @ (old.T @ new), axis=0) * shares[:count]
        moved = relative(np.abs(spectrum.values - before.values), spectrum.values)[:count]
        steps.append(max(turned.max(), moved.max()))
        if steps[-1] <= max(_STILL, spectrum.errors[:count].max()):  # only rounding is left
            to_go = 4 * steps[-1]
        else:
            rate = max(steps[-1] / steps[-2], steps[-2] / steps[-3]) if number > 2 else 1
            to_go = 4 * steps[-1] / (1 - rate) if rate < 1 else np.inf
        outcome = outcome._replace(spectrum=spectrum._replace(errors=spectrum.errors + to_go))
        if (outcome.spectrum.meets(target.tolerance) and to_go <= _LOOSEST) or to_go <= 4 * steps[-1]:
            log.info("The gaps' fill settled after %d rounds", number)
            return outcome
    unbounded = outcome.spectrum._replace(errors=np.full(len(outcome.spectrum.errors), np.inf))
    # A rate so close to 1 is too uncertain to sum, unless what is left is small anyway.
    return Outcome(
        outcome.spectrum if to_go < _SUMMABLE else unbounded,
        outcome.route,
        f"The fill had not settled after {_MOST_ROUNDS} rounds: ask for fewer modes, or loosen tolerance.",
    )
