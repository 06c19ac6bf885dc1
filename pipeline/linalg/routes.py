"""One way to run a fit, and what it costs. It is worked out from the very passes that would run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pipeline.core import memory
from pipeline.core.location import Location
from pipeline.core.memory import Budget, Card, Footprint
from pipeline.kernels.device import COMPILER_BYTES
from pipeline.labels.layout import Data
from pipeline.labels.weights import Weights
from pipeline.linalg import card_costs
from pipeline.linalg.factors import writing_footprint
from pipeline.linalg.matrix import Matrix
from pipeline.linalg.panels import Panels
from pipeline.linalg.picking import Picked, stashed
from pipeline.linalg.screening import Screening
from pipeline.linalg.solvers.solver import DEFAULT_MODES, Cost, Target
from pipeline.linalg.surveying import Survey
from pipeline.linalg.tall import TallMatrix
from pipeline.linalg.tall_passes import TallSum
from pipeline.linalg.wide import WideMatrix
from pipeline.prepare.recipe import Recipe
from pipeline.runtime.jobs import Job
from pipeline.runtime.scheduling import Runtime
from pipeline.settings import Mathematics
from pipeline.store.schema import FeatureTable

STASHED_FROM_BYTES = 100_000_000  # of a sparse input; below this, reading it again takes no time
FILL_ROUNDS = 10  # a guess
_FRACTION_GUESS = 32  # modes, until the spectrum is known
_PREPARE_SECONDS = {False: 1e-9, True: 3e-10}  # for one cell in one pass, by whether it is compiled
_PACKED_SECONDS = 5e-11
_LEAST_GAIN = 1.0  # in seconds, for which it is worth holding the input
_STEP_SECONDS = 0.02  # of an iterative solver, however small the data
_KEEPING_SECONDS = 1e-9  # for a byte of fresh memory
_MOST_UNPACKINGS = 2  # of an input that is kept in fewer bits; for an iterative solver they cost more than they save
_COMPILING_SECONDS = 0.7  # loading the kernels takes a tenth of this, but they may have to be compiled
_SCRATCH_SECONDS = {True: (6e-10, 3e-5), False: (1e-8, 2e-3)}  # local or not -> to write a byte, to read a run
_DISK_SECONDS = 1e-9  # for a byte of scratch that the page cache cannot hold
_ITERATION_DOUBT = 2.0  # an iterative solver's steps are a guess, so it must win clearly


def doubt_of(cost: Cost) -> float:
    return _ITERATION_DOUBT if cost.kernel.width else 1


@dataclass(frozen=True)
class Problem:
    data: Data
    recipe: Recipe
    weights: Weights
    target: Target
    solver: str  # that was asked for
    scores: bool
    updatable: bool
    in_memory: bool  # the result is not written
    scratch: Location
    labels: Footprint  # of copying the labels into the result
    earlier: TallSum | None = None  # the moments that an update starts from
    cache_bytes: int = 0  # of scratch that the page cache can be expected to hold
    scratch_fits: Callable[[int], bool] = lambda size: True
    spare_bytes: int = 0  # of memory that the decoded input may take
    screening: Screening | None = None
    settings: Mathematics = Mathematics()  # noqa: RUF009 - it is frozen
    picked: Picked | None = None  # what tall passes read, if not all the features
    card: Card | None = None
    solves_on_card: bool = False  # the algebra between passes runs there too; a cluster's client may have no GPU

    @cached_property
    def screenings(self) -> tuple[Screening | None, ...]:
        """Without the compiled kernels and with them. Routes share these, since it takes time to lay out a map."""
        return self.screening, self.screening and replace(self.screening, compiled=True)

    @property
    def n_samples(self) -> int:
        return self.data.layout.n_samples + (self.earlier.census.lines if self.earlier else 0)

    @property
    def modes(self) -> int:
        asked = self.target.n_components
        count = _FRACTION_GUESS if isinstance(asked, float) else asked or DEFAULT_MODES
        return min(count, self.n_samples, self.panels(wide=False).short)

    def panels(self, wide: bool) -> Panels:
        return Panels(self.picked.narrow if self.picked and not wide else self.data.layout, wide)

    @cached_property
    def sides(self) -> tuple[Panels, Panels]:
        """Routes share these too."""
        return self.panels(wide=False), self.panels(wide=True)

    def output_bytes(self, modes: int) -> int:
        layout = self.data.layout
        scores = self.scores * layout.n_samples * modes * layout.score_dtype.itemsize
        numbers = FeatureTable(modes, self.recipe.stored).height + self.updatable * layout.n_features
        return scores + 8 * layout.n_features * numbers


class Way(NamedTuple):
    """How a route gets and multiplies its tiles."""

    restaged: bool = False  # the input is first cut anew, into panels of a block's size
    kept: bool = False  # it is decoded once and held in memory, and so needs no copy in scratch
    compiled: bool = False
    on_card: bool = False  # it is kept in the GPU's memory

    @property
    def on_host(self) -> bool:
        """Whether it is kept in the host's."""
        return self.kept and not self.on_card


@dataclass(frozen=True)
class Route:
    """A solver, the side that it streams, and the way that it takes."""

    problem: Problem
    solver: str
    stored: Panels
    way: Way
    dtype: np.dtype[Any]  # of the first attempt's products
    cost: Cost
    modes: int

    @property
    def restaged(self) -> bool:
        """Whether a copy goes to scratch."""
        return self.way.restaged and not self.way.kept

    @cached_property
    def stashes(self) -> bool:
        """Whether the first pass copies the kept features of a sparse file to scratch, for the later ones."""
        problem, size = self.problem, self.stored.layout.nbytes
        is_narrow = problem.picked and not self.stored.wide and self.stored.sparse and not self.way.kept
        is_long = problem.data.source.files and problem.data.layout.nbytes >= max(STASHED_FROM_BYTES, 2 * size)
        return bool(is_narrow and is_long and size <= problem.cache_bytes and problem.scratch_fits(2 * size))

    def matrix_of(self, panels: Panels) -> Matrix:
        problem, compiled = self.problem, self.way.compiled and not self.problem.card
        stays_packed = compiled and panels.can_stay_packed and problem.recipe.keeps_packed
        panels = replace(panels, packed=panels.holds_calls if problem.card else stays_packed)
        kind = WideMatrix if panels.wide else TallMatrix
        data = problem.picked if problem.picked and not panels.wide else problem.data
        return kind(data, panels, problem.recipe, problem.weights, self.dtype, compiled, problem.card)

    def _kept(self) -> Panels:
        packs = self.way.compiled and self.cost.passes <= _MOST_UNPACKINGS
        return self.stored.kept(self.way.restaged, self.way.on_card, packs)

    def stage(self, folder: Location, runtime: Runtime) -> Panels:
        """Make the copy that it needs, if any."""
        if self.way.kept:
            return self.stored.keep(self._kept(), runtime)
        if self.stashes:
            return Panels(stashed(self.stored.layout, folder), wide=False)
        return self.stored.restage(folder, runtime) if self.restaged else self.stored

    @cached_property
    def matrix(self) -> Matrix:
        """Used only to size the passes."""
        if self.way.kept:
            return self.matrix_of(self._kept())
        return self.matrix_of(self.stored.restaged(self.problem.scratch) if self.restaged else self.stored)

    @cached_property
    def passes(self) -> list[Job[Any]]:
        """The passes for statistics, then the solver's."""
        return self.matrix.passes(self.cost.kernel)

    @property
    def screening(self) -> Screening | None:
        return self.problem.screenings[self.way.compiled]

    @cached_property
    def survey(self) -> Survey:
        return Survey.of(self.problem.data, self.problem.settings, not self.stored.wide, self.way.compiled)

    @property
    def filters(self) -> bool:
        """Whether reads come before those of its matrix. They run on the CPU."""
        return bool(self.screening or self.survey.passes)

    @cached_property
    def _closing(self) -> tuple[list[Job[Any]], int, int]:
        return self.matrix.closing(FeatureTable(self._columns, self.problem.recipe.stored), self.problem.scores)

    @property
    def _proof_closes(self) -> bool:
        return self.stored.wide and self.cost.proof is not None

    @property
    def _columns(self) -> int:
        """Of the loadings, before they are mixed into modes."""
        return max(self.modes, self.cost.proof.kernel.width if self.cost.proof and self._proof_closes else 0)

    @cached_property
    def sweeps(self) -> int:
        """Reads of the panels."""
        rounds = FILL_ROUNDS if self.problem.recipe.missing == "iterate" else 1
        return len(self.passes) - 1 + self.cost.passes * rounds + len(self._closing[0]) - self._proof_closes

    def reads(self, sweeps: int) -> int:
        """Of the input itself, if the panels are read so often."""
        before = len(self.screening.passes if self.screening else ()) + len(self.survey.passes)
        return before + (1 if self.restaged or self.way.kept or self.stashes else sweeps)

    @cached_property
    def seconds(self) -> float:
        """On one core. Workers do not enter, so a rerun with more or fewer picks the same route."""
        panels, kernel, card = self.matrix.panels, self.cost.kernel, self.problem.card
        cells = panels.long * panels.short
        if panels.sparse and not card:  # a kernel that takes no sparse tiles needs them filled in first
            cells = panels.scan.nbytes // 4 if self.matrix.tiling(kernel).takes_sparse else 4 * cells
        reading = self.sweeps * panels.scan.read_seconds
        if self.stashes:
            reading = panels.scan.read_seconds + self.sweeps * panels.scan.nbytes * _SCRATCH_SECONDS[True][0]
        preparing = _PACKED_SECONDS if panels.packed else _PREPARE_SECONDS[self.way.compiled]
        if card:
            preparing = card_costs.CELL_SECONDS
            reading += self.sweeps * card_costs.sending_seconds(panels) * (not self.way.on_card)
        seconds = self.cost.seconds + reading + self.sweeps * (cells * preparing + _STEP_SECONDS * bool(kernel.width))
        if self.way.on_host:
            seconds += self.stored.scan.read_seconds + _KEEPING_SECONDS * panels.scan.nbytes
        if self.restaged:
            seconds += self._restaging_seconds
        if self.stored.gains_from_restaging and not self.way.on_card:  # a few huge panels leave threads idle
            seconds *= 1 + 1 / panels.scan.count
        seconds *= doubt_of(self.cost)
        if self.way.on_card:
            seconds += self.stored.keeping(panels).scan.read_seconds + card_costs.sending_seconds(panels)
        seconds += _COMPILING_SECONDS * self.way.compiled + _LEAST_GAIN * self.way.on_host
        seconds += sum(job.scan.read_seconds for job in self.survey.passes)
        return seconds + (self.screening.seconds if self.screening else 0)

    @property
    def reads_for_long(self) -> bool:
        return self.sweeps * self.stored.scan.read_seconds > _LEAST_GAIN

    @property
    def _restaging_seconds(self) -> float:
        """Its extra time: the first read, the write, the seeks, and the disk if the copy outgrows the page cache."""
        scan, restaging, problem = self.matrix.panels.scan, self.stored.restaging_scan, self.problem
        per_byte, per_run = _SCRATCH_SECONDS[problem.scratch.is_local]
        runs = scan.count * -(-restaging.count // self.stored.scan.count)
        from_disk = (scan.nbytes > problem.cache_bytes) * _DISK_SECONDS * scan.nbytes
        return restaging.read_seconds + per_byte * scan.nbytes + (1 + self.sweeps) * (per_run * runs + from_disk)

    @cached_property
    def _known_bytes(self) -> int:
        moments = 32 * (self.stored.short**2 + self.problem.data.layout.n_samples) * self.problem.updatable
        return self.matrix.known_bytes(self.modes) + moments

    def _with_resident(self, footprints: list[Footprint]) -> list[Footprint]:
        """The readers' libraries stay loaded throughout, and so does the design of a regression."""
        readers = max(self.matrix.panels.scan.resident_bytes, self.stored.scan.resident_bytes)
        design = self.problem.recipe.design
        resident = readers + self.problem.data.layout.n_samples * (design.sample_bytes if design else 0)
        resident += COMPILER_BYTES * self.way.compiled + self.stored.layout.nbytes * self.way.on_host
        resident += 3 * self.stored.layout.n_features * bool(self.screening)
        resident += 16 * self.stored.layout.n_samples * any(job.measures for job in self.survey.passes)
        footprints = [replace(each, resident=resident) for each in footprints]
        if not self.problem.card:
            return footprints
        solving = 2 * self.cost.solve_bytes * self.problem.solves_on_card  # with cuSOLVER's workspace
        panels, passes = self.matrix.panels, [*self.passes, *self._closing[0]]
        sent = self.stored.keeping(panels).scan if self.way.on_card else panels.scan
        return card_costs.with_card(footprints, passes, panels, sent.block_bytes, solving)

    @cached_property
    def footprints(self) -> list[Footprint]:
        known, (*surveys, solving) = self._known_bytes, self.passes
        footprints = [job.footprint(known + job.partial_bytes) for job in surveys]
        footprints += [solving.footprint(known + self.cost.held_bytes), Footprint(client=known + self.cost.solve_bytes)]
        footprints += self.screening.footprints if self.screening else []
        footprints += self.survey.footprints
        if proof := self.cost.proof:
            footprints.append(self.matrix.passes(proof.kernel)[-1].footprint(known + proof.held_bytes))
        if self.way.kept:
            footprints.append(self.stored.keeping(self.matrix.panels).footprint())
        if self.restaged:
            footprints.append(self.stored.restaging(self.problem.scratch).footprint())
        return self._with_resident(footprints) + self.output_footprints

    @property
    def output_footprints(self) -> list[Footprint]:
        problem, (passes, held, _) = self.problem, self._closing
        result = problem.output_bytes(self._columns) * problem.in_memory
        client = self._known_bytes + held + 3 * result
        writing = writing_footprint(self.matrix, FeatureTable(self._columns, problem.recipe.stored), client)
        labels = replace(problem.labels, client=problem.labels.client + self._known_bytes + result)
        return self._with_resident([*(job.footprint(client) for job in passes), writing, labels])

    @property
    def segments(self) -> int:
        return self.passes[-1].scan.segment_count(self.passes[-1].partial_bytes)

    @property
    def scratch_bytes(self) -> int:
        checkpoints = self.segments * self.passes[-1].partial_bytes + 2 * self.cost.held_bytes
        copy = self.stored.layout.nbytes * (self.restaged or self.stashes)
        return copy + (checkpoints + self._closing[2]) * (not self.problem.in_memory)

    @cached_property
    def lacks_scratch(self) -> bool:
        return self.restaged and not self.problem.scratch_fits(self.scratch_bytes)

    @property
    def cut(self) -> str:
        """Routes that agree in this can go on from each other's checkpoints."""
        return f"{self.solver} {self.stored.wide} {self.way.restaged} {self.problem.data.source.selection}"

    def as_begun(self, runtime: Runtime) -> "Route":
        """A GPU and a CPU may start in different precisions. Each goes on in the one that the other began."""
        dtype = np.dtype(runtime.once("precision", lambda: self.dtype.name))
        return self if dtype == self.dtype else replace(self, dtype=dtype)

    def shortage(self, budget: Budget) -> str:
        """What it needs, if it does not fit."""
        if (least := self.least_memory(budget)) <= budget.memory_bytes:
            return "more memory than the GPU has"
        return f"a memory_limit of {memory.limit_text(least)}"

    def least_memory(self, budget: Budget) -> int:
        return memory.peak(self.footprints, 1, budget)

    def threads(self, budget: Budget) -> int:
        return min(memory.threads_within(self.footprints, budget), self._blocks)

    def folds(self, budget: Budget) -> int:
        """Its threads, and the spare ones that wait for a store. Those do not make it a faster route."""
        return min(memory.folds_at_once(self.footprints, budget), self._blocks)

    @property
    def _blocks(self) -> int:
        return max(self.matrix.panels.scan.count, self.stored.restaging_scan.count * self.way.restaged)
