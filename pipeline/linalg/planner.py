"""Chooses the route of a fit, from shapes, chunks and a budget. Nothing here reads data or lists chunks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.core import memory
from pipeline.core.memory import PROCESS_BYTES, Budget, format_bytes
from pipeline.errors import InputError, SettingsError
from pipeline.kernels import cpu
from pipeline.linalg import card_costs
from pipeline.linalg.panels import Panels
from pipeline.linalg.routes import Problem, Route, Way, doubt_of
from pipeline.linalg.solvers import MOST_PRECISE, SOLVERS
from pipeline.linalg.solvers.solver import Cost, Shape

SINGLE_FROM_FLOPS = 2e9  # below this float64 is as quick, and never needs a second attempt
_NARROW = 32  # with a shorter side, reading takes far longer than products in either precision
COMPILED_FROM_BYTES = 30_000_000  # below this, compiled kernels cannot make up for the time to load them
_CACHED_FROM_BYTES = 500_000_000  # below this, a decoded copy saves too little to be worth its scratch
_UNSAVED_SECONDS = 60  # of one core
_PATIENCE_SECONDS = 30  # of one core; so much longer is no reason to drop a run's checkpoints


def choose(problem: Problem, budget: Budget) -> Route:
    """The cheapest route that fits. A solver is not worked out if its arithmetic alone takes longer than that."""
    if problem.n_samples < 2:
        raise InputError("PCA needs at least 2 samples, and there is one sample. Check sample_dims and select.")
    if isinstance(problem.target.n_components, int):
        check_modes(problem.target.n_components, problem.n_samples, problem.data.layout.n_features)
    least = {name: _least_seconds(problem, name) for name in SOLVERS if problem.solver in ("auto", name)}
    found: dict[str, Route] = {}
    for name in sorted(least, key=least.__getitem__):
        if any(
            each.seconds < least[name] and each.threads(budget) and not each.lacks_scratch for each in found.values()
        ):
            break
        if route := _candidate(problem, name, budget):
            found[name] = route
    if not found:
        others = " or ".join(_candidates(problem, budget))
        raise SettingsError(f"updatable needs moments, which {problem.solver} never forms. Use {others}.")
    route = _fitting_or_smallest([found[name] for name in SOLVERS if name in found], budget)
    if not route.threads(budget):
        cause = _cause(route, _candidates(problem, budget), budget)
        raise memory.refusal(route.least_memory(budget), budget, "This fit", cause)
    return route


def resuming(best: Route, budget: Budget, was_begun: Callable[[Route], bool]) -> Route:
    """The route that an earlier run began, on whichever device and limit, unless it is now far slower than the best."""
    problem = best.problem
    solvers = (name for name in SOLVERS if problem.solver in ("auto", name))
    routes = (each for name in solvers for each in _routes(problem, name, budget))
    begun = [each for each in routes if was_begun(each) and each.threads(budget) and not each.lacks_scratch]
    return _cheapest(begun) if begun and _cheapest(begun).seconds < 2 * best.seconds + _PATIENCE_SECONDS else best


def passed_over(route: Route, budget: Budget) -> dict[str, str]:
    """Why each other solver was."""
    routes = _candidates(route.problem, budget)
    return {name: _reason(routes.get(name), route, budget) for name in SOLVERS if name != route.solver}


def again(route: Route, problem: Problem, budget: Budget) -> Route:
    """Once it is known which features are kept. The solver and the side stay, since checkpoints may be of them."""
    stored = problem.panels(route.stored.wide)
    ways = [each for each in _ways(problem, route.solver, stored, budget) if each.restaged == route.restaged]
    best = _fitting_or_smallest([*ways, best_way(problem, route.solver, stored, route.way, budget)], budget)
    if not best.threads(budget):
        raise memory.refusal(best.least_memory(budget), budget, "This fit, with the features that are kept,")
    return best


def check_modes(modes: int, samples: int, features: int) -> None:
    if modes > min(samples, features):
        raise SettingsError(
            f"n_components is {modes:,}, but {samples:,} samples × {features:,} features give at most "
            f"{min(samples, features):,} modes. Ask for fewer."
        )


def _costs(problem: Problem, solver: str, stored: Panels, compiled: bool) -> tuple[np.dtype[Any], list[Cost]]:
    """The precision of the first attempt, and the solver's ways to run."""
    layout, open_ended = stored.layout, isinstance(problem.target.n_components, float)
    compiled &= not problem.card
    single = (
        not SOLVERS[solver].most_precise
        and not problem.card
        and np.result_type(layout.dtype, np.float32) == np.float32
        and problem.target.tolerance >= 5e-7
        and not problem.updatable  # moments cannot be made more precise once their samples are gone
        and problem.recipe.missing != "iterate"
        and stored.long * max(0, stored.short**2 - _NARROW**2) >= SINGLE_FROM_FLOPS
    )
    dtype = np.dtype(np.float32 if single else np.float64)
    sparse = stored.sparse and problem.recipe.keeps_sparse and not problem.card
    density = max(field.density or 0 for field in layout.fields) + 1e-9 if sparse else None
    rough = compiled and single and "avx2" in cpu.features()
    shape = Shape(stored.long, stored.short, problem.modes, dtype.itemsize, density, open_ended, compiled, rough)
    if problem.card:  # it speeds up all that grows with the long side
        gain = card_costs.SOLVING_GAIN if problem.solves_on_card else 1
        shape = replace(shape, long=shape.long // card_costs.SPEEDUP, solving_gain=gain)
    return dtype, SOLVERS[solver].costs(shape)


def _least_seconds(problem: Problem, solver: str) -> float:
    kernels = {False, problem.data.layout.nbytes >= COMPILED_FROM_BYTES}
    ways = (_costs(problem, solver, stored, compiled)[1] for stored in _sides(problem, solver) for compiled in kernels)
    return min((cost.seconds * doubt_of(cost) for costs in ways for cost in costs), default=math.inf)


def best_way(problem: Problem, solver: str, stored: Panels, way: Way, budget: Budget) -> Route:
    """The best route for one solver over these panels, or the smallest if none fits."""
    dtype, costs = _costs(problem, solver, stored, way.compiled)
    open_ended = isinstance(problem.target.n_components, float)
    routes = [Route(problem, solver, stored, way, dtype, cost, problem.modes) for cost in costs]
    fitting = []
    # For a fraction, room for modes matters more than speed.
    for route in routes if open_ended else sorted(routes, key=lambda route: route.seconds):
        if threads := route.threads(budget):
            fitting.append(route)
            if open_ended or threads == budget.threads:
                break
    if not fitting:
        return min(routes, key=lambda route: route.least_memory(budget))
    return min(fitting, key=lambda route: route.seconds / math.sqrt(route.threads(budget)))


def _cheapest(routes: list[Route]) -> Route:
    """A route whose copy of the input the disk cannot hold comes last."""
    return min(routes, key=lambda route: (route.lacks_scratch, route.seconds))


def _fitting_or_smallest(routes: list[Route], budget: Budget) -> Route:
    fitting = [route for route in routes if route.threads(budget)]
    return _cheapest(fitting) if fitting else min(routes, key=lambda route: route.least_memory(budget))


def _sides(problem: Problem, solver: str) -> list[Panels]:
    takes = SOLVERS[solver].tall, SOLVERS[solver].wide and not problem.updatable
    return [stored for stored in problem.sides if takes[stored.wide]]


def _candidates(problem: Problem, budget: Budget) -> dict[str, Route]:
    return {name: route for name in SOLVERS if (route := _candidate(problem, name, budget))}


def _candidate(problem: Problem, solver: str, budget: Budget) -> Route | None:
    return _fitting_or_smallest(routes, budget) if (routes := _routes(problem, solver, budget)) else None


def _routes(problem: Problem, solver: str, budget: Budget) -> list[Route]:
    routes = (route for stored in _sides(problem, solver) for route in _ways(problem, solver, stored, budget))
    return [route for route in routes if route.cost.kernel.is_complete or not problem.updatable]


def _ways(problem: Problem, solver: str, stored: Panels, budget: Budget) -> Iterator[Route]:
    size = stored.layout.nbytes
    starts = [plain := best_way(problem, solver, stored, Way(), budget)]
    if problem.data.layout.nbytes >= COMPILED_FROM_BYTES and (not problem.card or plain.filters):
        fast = best_way(problem, solver, stored, Way(compiled=True), budget)
        threads = fast.threads(budget), plain.threads(budget)
        # Under a tight limit, the compiler's memory may cost more threads than its kernels make up for.
        if threads[0] >= threads[1] or fast.seconds * threads[1] < plain.seconds * threads[0]:
            starts.append(fast)
    for as_stored in starts:
        compiled, is_packed = as_stored.way.compiled, as_stored.matrix.panels.packed
        # Restaging also pays where it spares decoding the same chunks many times.
        cached = as_stored.sweeps > 3 and _CACHED_FROM_BYTES <= size <= problem.cache_bytes
        restaged = (stored.gains_from_restaging or (cached and stored.can_restage)) and not (is_packed and stored.wide)
        if on_card := _kept_on_card(as_stored, restaged, budget):
            yield on_card
            if not restaged and on_card.threads(budget) >= as_stored.threads(budget):
                continue
        yield as_stored
        if is_packed and not restaged:  # nothing is cheaper to read again
            continue
        may_keep = stored.can_keep and size <= problem.spare_bytes and (restaged or as_stored.reads_for_long)
        kept = may_keep and best_way(problem, solver, stored, Way(restaged, True, compiled), budget)
        if kept and kept.threads(budget) >= max(1, as_stored.threads(budget)):
            yield kept
        elif restaged:
            yield best_way(problem, solver, stored, Way(restaged, False, compiled), budget)


def _kept_on_card(as_stored: Route, restaged: bool, budget: Budget) -> Route | None:
    """Even one pass is quicker once all is on the GPU. But that read has no checkpoints, so it must then be short."""
    problem, stored = as_stored.problem, as_stored.stored
    is_short = not stored.scan.remote and stored.scan.read_seconds < _UNSAVED_SECONDS
    if not (problem.solves_on_card and stored.can_keep_on_card and (restaged or as_stored.sweeps > 1 or is_short)):
        return None
    way = Way(restaged, True, as_stored.way.compiled, on_card=True)
    return route if (route := best_way(problem, as_stored.solver, stored, way, budget)).threads(budget) else None


def _cause(route: Route, routes: dict[str, Route], budget: Budget) -> str:
    problem, layout = route.problem, route.stored.layout
    chunk = max(field.chunks.cells * field.cell_bytes for field in layout.fields)
    excess = route.least_memory(budget) - PROCESS_BYTES
    if others := [name for name, other in routes.items() if other.threads(budget)]:
        return f"Raise it, or use solver: {others[0]}."
    if budget.memory_bytes < PROCESS_BYTES:
        return f"Python and its libraries alone take about {format_bytes(PROCESS_BYTES)}."
    if 5 * chunk > excess:
        return f"One chunk decodes to {format_bytes(chunk)}: raise the limit, or store the data in smaller chunks."
    if problem.updatable:
        return f"{layout.n_features:,} features are too wide to be updatable: raise the limit or drop updatable."
    if problem.in_memory and 6 * problem.output_bytes(route.modes) > excess:
        return "The result would be held in memory: give an output, or raise the limit."
    return "Raise it, or ask for fewer modes."


def _reason(other: Route | None, chosen: Route, budget: Budget) -> str:
    if other is None:
        return "keeps no moments of the features, which updatable needs"
    if not other.threads(budget):
        return f"needs {other.shortage(budget)}"
    if other.lacks_scratch and not chosen.lacks_scratch:
        return f"needs {format_bytes(other.scratch_bytes)} of scratch, more than is free"
    ratio = f"{other.seconds / chosen.seconds:,.1f}× the estimated cost"
    if chosen.problem.solver != "auto":
        return f"not asked for; {ratio}"
    steps_up = other.solver == MOST_PRECISE and other.stored.wide == chosen.stored.wide
    return f"{ratio}; it takes over if the tolerance is missed" if steps_up else ratio
