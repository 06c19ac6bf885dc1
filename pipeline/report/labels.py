"""A label of the samples that the fit never saw, such as each person's population, from a table."""

from contextlib import suppress
from dataclasses import replace

from pipeline.core.location import Location
from pipeline.core.progress import log
from pipeline.errors import SettingsError, suggestion
from pipeline.labels.sample_labels import LabelTable, NoSampleListedError
from pipeline.plots.cells import Cells
from pipeline.plots.projected import Projected
from pipeline.store.result import Result


def with_label(result: Result, file: Location, column: str) -> Result:
    scores, table = Cells.scores(result), LabelTable(file)
    if column in result.dataset.variables and (column in scores.dims or column not in scores.labels):
        raise SettingsError(f"The result has its own {column!r}. Rename that column in {file}.")
    if column not in table.cells:
        raise SettingsError(f"There is no column {column!r} in {file}. {suggestion(column, table.cells.columns)}")
    labels, note = table.labels({k: v for k, v in scores.labels.items() if k != column}, scores.dims, [column])
    log.info("%s", note)
    return replace(result, dataset=result.dataset.assign_coords(labels))


def with_projected_label(projected: Projected, file: Location, column: str) -> Projected:
    """The table may well know only the fitted samples."""
    cells = projected.cells
    with suppress(NoSampleListedError):
        ids = {name: each for name, each in cells.labels.items() if name != column}
        labels, _ = LabelTable(file).labels(ids, cells.dims, [column])
        cells = replace(cells, labels={**cells.labels, **labels})
    return replace(projected, cells=cells)
