"""From a solver's eigenpairs to components and scores. Truncation and signs are applied here, once."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import xarray as xr

from pipeline.core.boxes import Array, Axis, Grid, whole
from pipeline.core.names import GROUP, MODE, STATE, STATISTICS
from pipeline.fitting.signs import Leaders, name_order
from pipeline.labels.layout import Layout
from pipeline.linalg.planner import Problem
from pipeline.linalg.tall import TallMatrix
from pipeline.linalg.wide import WideMatrix
from pipeline.runtime.datasets import Output, local_runtime, table_field, table_grid
from pipeline.runtime.jobs import Block, Job, Part, Scan
from pipeline.runtime.scheduling import Runtime
from pipeline.sources.arrays import NumpyReader
from pipeline.sources.source import Field
from pipeline.store.result import suffixed
from pipeline.store.sinks import Piece, Sink

_ROW = "table row"  # a table has each feature's loadings, then its statistics


class Modes(NamedTuple):
    """The eigenpairs within the rank, and how many modes the result has."""

    values: Array
    vectors: Array
    number: int


def tall_components(matrix: TallMatrix, modes: Modes) -> Array:
    """Features × modes, orthonormal, with 0 for features that take no part. Signs are not yet fixed."""
    features = matrix.features
    active = features.factor != 0
    spare = np.random.default_rng(0).standard_normal((matrix.size, modes.number - len(modes.values)))
    spare[~(features.live if modes.number > active.sum() else active)] = 0
    loadings = np.hstack([modes.vectors * active[:, None], spare])
    return loadings @ _orthonormaliser(loadings.T @ loadings)


def rule_signs(layout: Layout, components: Array) -> Array:
    ranks = [
        name_order(layout.feature_dims(field), layout.feature_shape(field), whole(layout.feature_shape(field)))
        + run.start
        for field, run in zip(layout.fields, layout.columns(), strict=True)
    ]
    return Leaders.of([np.concatenate(ranks)] * components.shape[1], components.T).signs()


def finish_tall(matrix: TallMatrix, components: Array, problem: Problem, output: Output) -> None:
    layout, count = problem.layout, components.shape[1]
    if problem.settings.scores:
        grid = Grid((*matrix.panels.grids[0].axes, Axis.regular(count, count)))
        sink = output.sink("scores", (*layout.sample_dims, MODE), grid, layout.score_dtype, score_attrs(problem))
        output.collect("scores", matrix.write_scores(components, sink))
    features = matrix.features
    table = np.vstack([np.where(features.live, components.T, np.nan), features.table()])
    tables = [
        table_field(table[:, run].reshape(-1, *layout.feature_shape(field)), (_ROW, *layout.feature_dims(field)))
        for field, run in zip(layout.fields, layout.columns(), strict=True)
    ]
    _write_features(local_runtime(matrix.runtime), tables, np.eye(count), problem, output)


def finish_wide(matrix: WideMatrix, modes: Modes, problem: Problem, output: Output) -> None:
    """The loadings go to a buffer first, since their signs depend on all of them."""
    layout, rows = problem.layout, problem.table_rows(modes.number)
    written = [Grid((Axis.regular(rows, rows), *grid.axes)) for grid in matrix.panels.grids]
    buffers = [output.buffer(f"table-{i}", grid, table_grid(grid.shape)) for i, grid in enumerate(written)]
    loadings = matrix.write_loadings(modes.values, modes.vectors, modes.number, buffers)
    tables = [
        output.buffered(
            buffer,
            (piece for part, piece in loadings.pieces if part == i),
            (_ROW, *layout.feature_dims(field)),
        )
        for i, (field, buffer) in enumerate(zip(layout.fields, buffers, strict=True))
    ]
    runtime = local_runtime(matrix.runtime) if isinstance(tables[0].reader, NumpyReader) else matrix.runtime
    mixing = _orthonormaliser(loadings.gram)
    search = _SignPass(tables, mixing, [run.start for run in layout.columns()])
    mixing *= runtime.once("signs", lambda: runtime.run(search, "Signs", "signs")).signs()
    _write_features(runtime, tables, mixing, problem, output)
    if problem.settings.scores:
        scores = np.where(matrix.live[:, None], loadings.scores @ mixing, np.nan).astype(layout.score_dtype)
        dims = (*layout.sample_dims, MODE)
        output.put({"scores": xr.Variable(dims, scores.reshape(*layout.sample_shape, -1), score_attrs(problem))})


def _orthonormaliser(gram: Array) -> Array:
    """T such that L T is orthonormal, given LᵀL. It is triangular, so no mode is mixed with a smaller one."""
    inverse: Array = scipy.linalg.solve_triangular(np.linalg.cholesky(gram, upper=True), np.eye(len(gram)))
    return inverse


def score_attrs(problem: Problem) -> dict[str, Any]:
    units = {str(field.attrs.get("units", "")) for field in problem.layout.fields}
    return {"units": units.pop()} if problem.settings.scale == "none" and len(units) == 1 and "" not in units else {}


def _scan(tables: Sequence[Field]) -> Scan:
    return Scan(tuple(Part(table, table.chunks) for table in tables))


def _components(table: Array, mixing: Array) -> Array:
    return mixing.T @ table[: len(mixing)].reshape(len(mixing), -1)


class _SignPass(Job[Leaders]):
    def __init__(self, tables: Sequence[Field], mixing: Array, first_columns: Sequence[int]) -> None:
        self.scan, self.mixing, self.first_columns = _scan(tables), mixing, first_columns

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> Leaders:
        leaders = Leaders.of([np.zeros(0, int)] * len(self.mixing), np.zeros((len(self.mixing), 0)))
        for _, (block,) in reads:
            table = self.scan.parts[block.part].field
            ranks = name_order(table.dims[1:], table.shape[1:], block.box[1:]) + self.first_columns[block.part]
            leaders = leaders.merge(Leaders.of([ranks] * len(self.mixing), _components(block.values, self.mixing)))
        return leaders

    def merge(self, first: Leaders, second: Leaders) -> Leaders:
        return first.merge(second)


class _Target(NamedTuple):
    name: str
    rows: int | slice  # of the table
    sink: Sink


_Pieces = tuple[tuple[str, Piece], ...]


class _WritePass(Job[_Pieces]):
    def __init__(self, tables: Sequence[Field], mixing: Array, targets: Sequence[Sequence[_Target]]) -> None:
        self.scan, self.mixing, self.targets = _scan(tables), mixing, targets

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> _Pieces:
        pieces = []
        for _, (block,) in reads:
            for number, (name, rows, sink) in enumerate(self.targets[block.part]):
                values = block.values[rows, ...]
                if number == 0:
                    values = _components(values, self.mixing).reshape(values.shape)
                pieces += [(name, piece) for piece in sink.put(block.place[isinstance(rows, int) :], values)]
        return tuple(pieces)

    def merge(self, first: _Pieces, second: _Pieces) -> _Pieces:
        return first + second


def _write_features(runtime: Runtime, tables: Sequence[Field], mixing: Array, problem: Problem, output: Output) -> None:
    targets = [
        _targets(*each, len(mixing), problem, output) for each in zip(problem.layout.fields, tables, strict=True)
    ]
    pieces = runtime.once("features", lambda: runtime.run(_WritePass(tables, mixing, targets), "Writing", "features"))
    for target in (target for each in targets for target in each):
        output.collect(target.name, (piece for name, piece in pieces if name == target.name))


def _targets(field: Field, table: Field, modes: int, problem: Problem, output: Output) -> list[_Target]:
    """Where each row of `matrix.Features.table` goes, after the components."""
    variables = [each.name for each in problem.layout.fields]
    units = {"units": field.attrs["units"]} if "units" in field.attrs else {}

    def target(name: str, rows: int | slice, dim: str = "") -> _Target:
        name, dims, axes = suffixed(name, field.name, variables), table.dims[1:], table.chunks.axes[1:]
        if isinstance(rows, slice):
            dims, axes = (dim, *dims), (Axis.regular(rows.stop - rows.start, rows.stop - rows.start), *axes)
        attrs = units if name.startswith(("feature_mean", "feature_std")) else {}
        return _Target(name, rows, output.sink(name, dims, Grid(axes), np.float64, attrs))

    targets = [target("components", slice(0, modes), MODE)]
    targets += [target(name, modes + row) for row, name in enumerate((*STATISTICS, f"{STATE}/factor"))]
    if problem.settings.detrend:
        targets.append(target(f"{STATE}/slope", modes + 5))
    rows = table.shape[0]
    return [*targets, target(f"{STATE}/baseline", slice(rows - max(problem.groups, 1), rows), GROUP)]
