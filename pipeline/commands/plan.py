"""`plan`: how a fit would run."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from html import escape
from typing import Any

from pipeline.commands.cards import with_card
from pipeline.commands.fit import problem_of
from pipeline.commands.history import is_over
from pipeline.core import memory
from pipeline.core.location import storage_errors
from pipeline.core.memory import Card, format_bytes
from pipeline.labels.layout import arrange
from pipeline.labels.narrowing import rules_where
from pipeline.labels.sample_labels import LabelTable
from pipeline.labels.statement import statement
from pipeline.linalg import planner
from pipeline.linalg.routes import FILL_ROUNDS, Route
from pipeline.runtime import budget_for
from pipeline.runtime.datasets import label_footprint
from pipeline.settings import Settings
from pipeline.sources import open_input
from pipeline.store.result import labels_of
from pipeline.store.workspace import Workspace


@dataclass(frozen=True)
class Plan:
    """How a fit would run, from metadata alone."""

    solver: str
    n_samples: int
    n_features: int
    passes: int  # reads of the input
    bytes_read: int  # of decoded input
    scratch_bytes: int
    peak_memory_bytes: int  # of one process
    memory_limit_bytes: int
    tasks: int
    threads: int  # tasks at once in one process
    workers: int
    precision: str  # of the first attempt's products
    restaged: bool
    block_bytes: int
    tile_shape: tuple[int, int]
    passed_over: Mapping[str, str] = field(default_factory=dict)  # solver -> why
    estimate: bool = False  # the input's size is itself a guess, as for CSV
    notes: tuple[str, ...] = ()
    understood: tuple[tuple[str, str], ...] = ()  # the variables, samples and features, as a heading and its text
    device: str = "cpu"  # or "cuda", with the GPU's name and memory

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def rows(self) -> list[tuple[str, str]]:
        about = "about " if self.estimate else ""
        where = f"in each of {self.workers:,} workers" if self.workers else "in this process"
        limit = format_bytes(self.memory_limit_bytes)
        restaged = ", with the input restaged once" if self.restaged else ""
        return [
            *self.understood,
            ("matrix", f"{about}{self.n_samples:,} samples × {self.n_features:,} features"),
            ("solver", f"{self.solver}, starting with {self.precision} products"),
            *((f"not {solver}", reason) for solver, reason in self.passed_over.items()),
            ("reads of the input", f"{self.passes} ({about}{format_bytes(self.bytes_read)} decoded)"),
            ("scratch space", f"{about}{format_bytes(self.scratch_bytes)}{restaged}"),
            ("peak memory", f"{format_bytes(self.peak_memory_bytes)} a process, of {limit}"),
            *[("device", self.device)] * (self.device != "cpu"),
            ("blocks", "{}, in tiles of {:,} × {:,}".format(format_bytes(self.block_bytes), *self.tile_shape)),
            ("tasks", f"{self.tasks:,}, {self.threads} at once {where}"),
            *(("note", note) for note in self.notes),
        ]

    def __str__(self) -> str:
        return "\n".join(f"{name:<19} {value}" for name, value in self.rows())

    def _repr_html_(self) -> str:
        cell = "style='text-align:left'"
        rows = (f"<tr><th {cell}>{escape(a)}</th><td {cell}>{escape(b)}</td></tr>" for a, b in self.rows())
        return f"<table>{''.join(rows)}</table>"


def plan(settings: Settings, written: bool = False) -> Plan:
    """`written` plans for a result in a store, even if the settings name no output."""
    source, caveats = open_input(settings), []
    if source.stage:  # the rows' labels are unread, so rules on them cannot be judged, nor a table joined to them
        dims = next(iter(source.fields.values())).dims[:1]
        joined = () if settings.labels is None else LabelTable.of(settings.labels).cells
        kept = rules_where(settings, lambda key: key not in joined and not is_over(key, source, dims))
        waiting = (name for name in ("select", "exclude") if getattr(kept, name) != getattr(settings, name))
        caveats = [f"all rows are counted; {name} applies once they are read" for name in waiting]
        settings = kept.model_copy(update={"labels": None})
    with storage_errors():
        data, workspace, budget = arrange(source, settings), Workspace(settings), budget_for(settings)
        budget = with_card(budget, settings)
        problem = problem_of(data, settings, workspace, budget)
        if written:
            problem = replace(problem, in_memory=False, labels=label_footprint(labels_of(data, settings.scores), False))
        route = planner.choose(problem, budget)
        passed_over = planner.passed_over(route, budget)
        understood = [line for line in statement(data, []) if line[0] != "note"]
    understood.append(("gaps", f"unknown until the data is read; missing: {settings.missing}"))
    shortage = workspace.shortage(route.scratch_bytes, route.problem.output_bytes(route.modes))
    layout, panels, threads = data.layout, route.matrix.panels, route.folds(budget)
    passes = route.reads(route.sweeps)
    lines = route.matrix.tiling(route.cost.kernel).lines()
    restaging = route.restaged and 2 * route.stored.restaging_scan.segment_count(0) - 1
    notes = (*data.source.notes, *data.extents(list(settings.select or ())), *caveats, *_notes(route), shortage)
    return Plan(
        solver=route.solver,
        n_samples=layout.n_samples,
        n_features=layout.n_features,
        passes=passes,
        bytes_read=passes * layout.nbytes,
        scratch_bytes=route.scratch_bytes,
        peak_memory_bytes=memory.peak(route.footprints, threads, budget),
        memory_limit_bytes=budget.memory_bytes,
        tasks=route.sweeps * (2 * route.segments - 1) + restaging,
        threads=threads,
        workers=budget.workers,
        precision=route.dtype.name,
        restaged=route.restaged,
        block_bytes=panels.scan.block_bytes,
        tile_shape=(panels.short, lines) if panels.wide else (lines, panels.short),
        passed_over=passed_over,
        estimate=source.stage is not None,
        understood=tuple(understood),
        notes=tuple(filter(None, notes)),
        device=_device(budget.card, memory.card_peak(route.footprints, threads)),
    )


def _device(card: Card | None, peak: int) -> str:
    return (
        f"cuda: up to {format_bytes(peak)} of the {format_bytes(card.memory_bytes)} on {card.name}" if card else "cpu"
    )


def _notes(route: Route) -> list[str]:
    where = "on the GPU" if route.way.on_card else "in memory"
    passes = f"{route.sweeps} passes" if route.sweeps > 1 else "one pass"
    notes = [f"the restaged copy is read {route.sweeps} times"] * route.restaged
    notes += [f"the input is decoded once, and kept {where} for {passes}"] * route.way.kept
    notes += ["the features that top_features keeps are copied to scratch for later passes"] * route.stashes
    notes += ["the kernels are compiled"] * route.way.compiled
    notes += ["a rough product finds the modes, and an exact one proves them"] * bool(route.cost.proof)
    if width := route.cost.kernel.width:
        notes.append(f"about {route.cost.passes} {route.solver} steps of {width} columns; flat spectra take more")
    if route.problem.recipe.missing == "iterate":
        notes.append(f"{FILL_ROUNDS} rounds of filling are counted; it repeats until it settles")
    return notes
