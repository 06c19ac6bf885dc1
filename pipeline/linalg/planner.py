"""From shapes, chunks and a budget to a plan. Nothing here reads data or lists chunks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.core import memory
from pipeline.core.location import Location
from pipeline.core.memory import PROCESS_BYTES, Budget, Phase, format_bytes
from pipeline.errors import InputError, SettingsError
from pipeline.kernels.dense import tile_length
from pipeline.labels.layout import Layout
from pipeline.linalg import tall, wide
from pipeline.linalg.operator import Recipe
from pipeline.linalg.panels import Panels
from pipeline.plans import Plan
from pipeline.prepare import filling
from pipeline.settings import Settings
from pipeline.solvers import SOLVERS
from pipeline.solvers.base import DEFAULT_MODES, Cost, Shape

SINGLE_FROM_FLOPS = 2e9  # below this float64 is as quick, and never needs a second attempt
_FRACTION_GUESS = 32  # modes, until the spectrum is known
_PREPARE_SECONDS = 1e-9  # for one cell in one pass
_SCRATCH_SECONDS = {
    True: (6e-10, 3e-5),
    False: (1e-8, 2e-3),
}  # local or not -> to write a byte, to read a run
_DISK_SECONDS = 1e-9  # for a byte of scratch that the page cache cannot hold
_CACHED_FROM_BYTES = 500_000_000  # below this, a decoded copy saves too little to be worth its scratch
_KRYLOV_DOUBT = 1.5  # its steps are a guess and the direct solvers are exact, so it must win clearly
_FILL_ROUNDS = 10


@dataclass(frozen=True)
class Problem:
    layout: Layout
    recipe: Recipe
    settings: Settings
    scratch: Location
    labels: Phase  # of copying the labels into the result
    earlier_samples: int = 0  # in the moments that an update starts from
    cache_bytes: int = 0  # of scratch that the page cache can be expected to hold
    scratch_fits: Callable[[int], bool] = lambda size: True

    @property
    def n_samples(self) -> int:
        return self.layout.n_samples + self.earlier_samples

    @property
    def modes(self) -> int:
        asked = self.settings.n_components
        count = _FRACTION_GUESS if isinstance(asked, float) else asked or DEFAULT_MODES
        return min(count, self.n_samples, self.layout.n_features)

    @property
    def groups(self) -> int:
        return self.recipe.design.groups if self.recipe.design else 0

    def table_rows(self, modes: int) -> int:
        """Numbers that the result holds for each feature."""
        return modes + 6 + self.groups

    def output_bytes(self, modes: int) -> int:
        scores = self.settings.scores * self.layout.n_samples * modes * self.layout.score_dtype.itemsize
        moments = self.settings.updatable * 8 * self.layout.n_features**2
        return scores + 8 * self.layout.n_features * self.table_rows(modes) + moments


@dataclass(frozen=True)
class Route:
    """One way to run: a solver, the side that it streams, and whether the input is restaged first."""

    problem: Problem
    solver: str
    stored: Panels
    restaged: bool
    dtype: np.dtype[Any]  # of the first attempt's products
    cost: Cost
    modes: int

    @cached_property
    def panels(self) -> Panels:
        return self.stored.restaged(self.problem.scratch) if self.restaged else self.stored

    @property
    def sweeps(self) -> int:
        """Passes over the panels."""
        recipe, settings = self.problem.recipe, self.problem.settings
        if self.stored.wide:
            before, after = wide.statistics_passes(recipe), 1
        else:
            before, after = tall.statistics_passes(recipe, bool(self.cost.block)), int(settings.scores)
        return before + self.cost.passes * (_FILL_ROUNDS if recipe.missing == "iterate" else 1) + after

    @property
    def seconds(self) -> float:
        """On one core. Workers do not enter, so a rerun with more or fewer picks the same route."""
        scan = self.panels.scan
        cells = (
            scan.nbytes / 4 if self.panels.sparse and self.cost.takes_sparse else self.panels.long * self.panels.short
        )
        seconds = self.cost.seconds + self.sweeps * (scan.read_seconds + cells * _PREPARE_SECONDS)
        if self.restaged:
            seconds += self._restaging_seconds
        if self.stored.gains_from_restaging:  # a few huge panels leave threads idle
            seconds *= 1 + 1 / scan.count
        return seconds * (_KRYLOV_DOUBT if self.cost.block else 1)

    @property
    def _restaging_seconds(self) -> float:
        """Beyond the reads of the copy at the speed of the page cache, which `seconds` has counted."""
        scan, restaging, problem = self.panels.scan, self.stored.restaging_scan, self.problem
        per_byte, per_run = _SCRATCH_SECONDS[problem.scratch.is_local]
        runs = scan.count * -(-restaging.count // self.stored.scan.count)
        from_disk = (scan.nbytes > problem.cache_bytes) * _DISK_SECONDS * scan.nbytes
        return restaging.read_seconds + per_byte * scan.nbytes + (1 + self.sweeps) * (per_run * runs + from_disk)

    def tile_lines(self, square: bool, itemsize: int = 8) -> int:
        return min(self.panels.lines, tile_length(self.panels.short, itemsize, square))

    def _fold_bytes(self, square: bool, takes_sparse: bool, width: int) -> int:
        """A panel and the tile in work. Tiles have the same bytes in either precision, at most."""
        panels, problem = self.panels, self.problem
        recipe, short = problem.recipe, panels.short
        lines = self.tile_lines(square, 8 if recipe.design else self.dtype.itemsize)
        cells = short * (lines + 1)
        tile = 8 * short * (self.tile_lines(square) + 1)
        tile = max(tile, cells * self.dtype.itemsize) + 3 * cells  # with the masks of its gaps
        tile += cells * panels.layout.dtype.itemsize * (panels.wide + panels.sparse)
        tile += 8 * cells * (2 * bool(recipe.design) + 5 * (recipe.missing == "iterate"))
        tile += filling.WORK_BYTES * (recipe.missing == "iterate") + 8 * lines * 2 * width
        regression = 8 * 5 * problem.groups * lines * panels.wide
        if panels.sparse:
            tile = max(tile, takes_sparse * (4 * panels.scan.block_bytes + 8 * panels.lines * 2 * width))
            tile += panels.scan.block_bytes * (not takes_sparse)
        return panels.read_bytes + tile + regression + 8 * 12 * short

    @property
    def _resident(self) -> int:
        """Of every process: the readers' libraries, and the design of a regression."""
        readers = max(self.panels.scan.resident_bytes, self.stored.scan.resident_bytes)
        return readers + 32 * self.problem.layout.n_samples * bool(self.problem.groups)

    @property
    def _known(self) -> int:
        """Of the client: what the matrix has learnt."""
        problem, settings = self.problem, self.problem.settings
        numbers = 24 + (0 if self.panels.wide else 3 * problem.groups)
        numbers += 4 * (self.modes + problem.groups) * (settings.missing == "iterate")
        kept = 4 * 8 * self.panels.short**2 + 32 * problem.layout.n_samples
        return 8 * self.panels.short * numbers + kept * settings.updatable

    @cached_property
    def phases(self) -> list[Phase]:
        problem, panels, cost = self.problem, self.panels, self.cost
        short, resident, known = panels.short, self._resident, self._known
        fold = self._fold_bytes(cost.square_tiles, cost.takes_sparse, cost.block)
        phases = [
            Phase(
                fold + cost.task_bytes,
                cost.partial_bytes + 48 * short,
                resident + cost.shared_bytes,
                known + cost.held_bytes,
            ),
            Phase(client=resident + known + cost.solve_bytes),
            *self.output_phases,
        ]
        if problem.groups and not panels.wide:
            sums = 8 * short * (2 * problem.groups + 1)
            phases.append(Phase(self._fold_bytes(False, False, 0) + 2 * sums, sums, resident, known + sums))
        if self.restaged:
            scan = self.stored.restaging_scan
            phases.append(Phase(scan.read_bytes + scan.block_bytes, shared=resident))
        return phases

    @property
    def output_phases(self) -> list[Phase]:
        labels = self.problem.labels
        in_memory = 0 if self.problem.settings.output else self.problem.output_bytes(self.modes)
        return [
            *self._result_phases(),
            replace(labels, shared=self._resident, client=labels.client + self._known + in_memory),
        ]

    def _result_phases(self) -> list[Phase]:
        resident, known = self._resident, self._known
        problem, panels, modes = self.problem, self.panels, self.modes
        vectors = 8 * panels.short * modes
        in_memory = 0 if problem.settings.output else 3 * problem.output_bytes(modes)
        fold = self._fold_bytes(False, True, modes)
        if panels.wide:
            table = 8 * problem.table_rows(modes) * panels.lines
            return [
                Phase(fold + 2 * table + vectors, vectors, resident + vectors, known + vectors + in_memory),
                Phase(5 * table, shared=resident, client=known + 4 * vectors + in_memory),
            ]
        table = 8 * panels.short * problem.table_rows(modes)
        phases = [Phase(client=resident + known + 2 * vectors + 3 * table + in_memory)]
        if problem.settings.scores:
            scores = panels.lines * modes * (8 + 3 * problem.layout.score_dtype.itemsize)
            phases.append(Phase(fold + scores, 0, resident + 2 * vectors, known + 2 * vectors + in_memory))
        return phases

    @property
    def segments(self) -> int:
        return len(self.panels.scan.segments(self.cost.partial_bytes))

    @property
    def scratch_bytes(self) -> int:
        problem, layout = self.problem, self.problem.layout
        size = layout.nbytes * self.restaged
        if problem.settings.output:
            size += self.segments * self.cost.partial_bytes + 2 * self.cost.held_bytes
            if self.panels.wide:
                size += 8 * layout.n_features * problem.table_rows(self.modes)
            elif not self.panels.grids[0].is_regular:
                size += problem.output_bytes(self.modes)
        return size

    @cached_property
    def lacks_scratch(self) -> bool:
        return self.restaged and not self.problem.scratch_fits(self.scratch_bytes)

    def least_memory(self, budget: Budget) -> int:
        return memory.peak(self.phases, 1, budget)

    def threads(self, budget: Budget) -> int:
        blocks = max(self.panels.scan.count, self.stored.restaging_scan.count * self.restaged)
        return min(memory.threads_within(self.phases, budget), blocks)

    def with_solver(self, solver: str, budget: Budget) -> "Route":
        """For a step up in precision, over the same panels."""
        return _best(_routes(self.problem, solver, self.stored, self.restaged), budget)


def _routes(problem: Problem, solver: str, stored: Panels, restaged: bool) -> list[Route]:
    settings, layout = problem.settings, problem.layout
    single = (
        SOLVERS[solver].SINGLE
        and np.result_type(layout.dtype, np.float32) == np.float32
        and settings.tolerance >= 5e-7
        and not settings.updatable  # moments cannot be made more precise once their samples are gone
        and settings.missing != "iterate"
        and stored.long * stored.short**2 >= SINGLE_FROM_FLOPS
    )
    dtype = np.dtype(np.float32 if single else np.float64)
    density = (
        max(field.density or 0 for field in layout.fields) + 1e-9 if stored.sparse and not problem.groups else None
    )
    shape = Shape(
        stored.long,
        stored.short,
        problem.modes,
        dtype.itemsize,
        density,
        isinstance(settings.n_components, float),
    )
    return [
        Route(problem, solver, stored, restaged, dtype, cost, problem.modes) for cost in SOLVERS[solver].costs(shape)
    ]


def _best(routes: list[Route], budget: Budget) -> Route:
    """Of one solver's ways, which come fastest first: the first that runs the most folds at once."""
    if any(route.threads(budget) for route in routes):
        if isinstance(routes[0].problem.settings.n_components, float):  # room for modes matters more than speed
            return next(route for route in routes if route.threads(budget))
        return min(routes, key=lambda route: route.sweeps / math.sqrt(route.threads(budget) or 1e-9))
    return min(routes, key=lambda route: route.least_memory(budget))


def _cheapest(routes: list[Route]) -> Route:
    """A route whose copy of the input the disk cannot hold comes last."""
    return min(routes, key=lambda route: (route.lacks_scratch, route.seconds))


def _candidates(problem: Problem, solver: str, budget: Budget) -> Route | None:
    """The solver's cheapest route that fits, else its smallest."""
    routes = []
    for is_wide in SOLVERS[solver].SIDES:
        if problem.settings.updatable and (is_wide or solver == "krylov"):
            continue
        stored = Panels(problem.layout, is_wide)
        as_stored = _best(_routes(problem, solver, stored, False), budget)
        routes.append(as_stored)
        # Restaging also pays where it spares decoding the same chunks many times.
        cached = as_stored.sweeps > 3 and _CACHED_FROM_BYTES <= problem.layout.nbytes <= problem.cache_bytes
        if stored.gains_from_restaging or (cached and stored.can_restage):
            routes.append(_best(_routes(problem, solver, stored, True), budget))
    if fitting := [route for route in routes if route.threads(budget)]:
        return _cheapest(fitting)
    return min(routes, key=lambda route: route.least_memory(budget), default=None)


def _check(problem: Problem) -> None:
    layout, settings = problem.layout, problem.settings
    if problem.n_samples < 2:
        raise InputError("PCA needs at least 2 samples, and there is one sample. Check sample_dims and select.")
    if isinstance(settings.n_components, int):
        check_modes(settings.n_components, problem.n_samples, layout.n_features)
    if settings.missing == "iterate" and isinstance(settings.n_components, float):
        raise SettingsError("missing: iterate fills gaps from a fixed number of modes. Give n_components as a count.")
    if settings.updatable and settings.solver in ("gram", "krylov"):
        raise SettingsError(f"updatable needs moments, which {settings.solver} never forms. Use covariance or tsqr.")


def check_modes(modes: int, samples: int, features: int) -> None:
    if modes > min(samples, features):
        raise SettingsError(
            f"n_components is {modes:,}, but {samples:,} samples × {features:,} features give at most "
            f"{min(samples, features):,} modes. Ask for fewer."
        )


def choose(problem: Problem, budget: Budget) -> tuple[Route, Plan]:
    _check(problem)
    asked = problem.settings.solver
    routes = {name: route for name in SOLVERS if (route := _candidates(problem, name, budget))}
    allowed = [route for name, route in routes.items() if asked in ("auto", name)]
    fitting = [route for route in allowed if route.threads(budget)]
    if not fitting:
        smallest = min(allowed, key=lambda route: route.least_memory(budget))
        raise memory.refusal(smallest.least_memory(budget), budget, "This fit", _cause(smallest, routes, budget))
    route = _cheapest(fitting)
    passed_over = {name: _reason(routes.get(name), route, budget) for name in SOLVERS if name != route.solver}
    return route, _describe(route, passed_over, budget)


def _cause(route: Route, routes: dict[str, Route], budget: Budget) -> str:
    problem = route.problem
    chunk = max(field.chunks.cells * field.cell_bytes for field in problem.layout.fields)
    excess = route.least_memory(budget) - PROCESS_BYTES
    if others := [name for name, other in routes.items() if other.threads(budget)]:
        return f"Raise it, or use solver: {others[0]}."
    if budget.memory_bytes < PROCESS_BYTES:
        return f"Python and its libraries alone take about {format_bytes(PROCESS_BYTES)}."
    if 5 * chunk > excess:
        return f"One chunk decodes to {format_bytes(chunk)}: raise the limit, or store the data in smaller chunks."
    if problem.settings.updatable:
        return (
            f"{problem.layout.n_features:,} features are too wide to be updatable: raise the limit or drop updatable."
        )
    if not problem.settings.output and 6 * problem.output_bytes(route.modes) > excess:
        return "The result would be held in memory: give an output, or raise the limit."
    return "Raise it, or ask for fewer modes."


def _reason(other: Route | None, chosen: Route, budget: Budget) -> str:
    if other is None:
        return "keeps no moments of the features, which updatable needs"
    if not other.threads(budget):
        return f"needs a memory_limit of {memory.limit_text(other.least_memory(budget))}"
    if other.lacks_scratch and not chosen.lacks_scratch:
        return f"needs {format_bytes(other.scratch_bytes)} of scratch, more than is free"
    ratio = f"{other.seconds / chosen.seconds:,.1f}× the estimated cost"
    if chosen.problem.settings.solver != "auto":
        return f"not asked for; {ratio}"
    steps_up = other.solver == "tsqr" and other.stored.wide == chosen.stored.wide
    return f"{ratio}; it takes over if the tolerance is missed" if steps_up else ratio


def _describe(route: Route, passed_over: dict[str, str], budget: Budget) -> Plan:
    layout, panels, threads = route.problem.layout, route.panels, route.threads(budget)
    passes = 1 if route.restaged else route.sweeps
    lines = route.tile_lines(route.cost.square_tiles, route.dtype.itemsize)
    tasks = route.sweeps * (2 * route.segments - 1)
    notes = []
    if route.restaged:
        tasks += 2 * len(route.stored.restaging_scan.segments(0)) - 1
        notes.append(f"the restaged copy is read {route.sweeps} times")
    if route.cost.block:
        notes.append(f"about {route.cost.passes} krylov steps of {route.cost.block} columns; flat spectra take more")
    if route.problem.settings.missing == "iterate":
        notes.append(f"{_FILL_ROUNDS} rounds of filling are counted; it repeats until it settles")
    return Plan(
        solver=route.solver,
        n_samples=layout.n_samples,
        n_features=layout.n_features,
        passes=passes,
        bytes_read=passes * layout.nbytes,
        scratch_bytes=route.scratch_bytes,
        peak_memory_bytes=memory.peak(route.phases, threads, budget),
        memory_limit_bytes=budget.memory_bytes,
        tasks=tasks,
        threads=threads,
        workers=budget.workers,
        precision=route.dtype.name,
        restaged=route.restaged,
        block_bytes=panels.scan.block_bytes,
        tile_shape=(panels.short, lines) if panels.wide else (lines, panels.short),
        passed_over=passed_over,
        notes=tuple(notes),
    )
