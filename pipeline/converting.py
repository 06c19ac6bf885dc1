"""`convert`: any input as a labelled Zarr store, chunked for PCA, or a result's scores as a table."""

import json
import os

import xarray as xr

from pipeline.core import memory
from pipeline.core.boxes import Grid
from pipeline.core.location import Location, storage_errors
from pipeline.errors import SettingsError
from pipeline.exports import export_scores
from pipeline.exports.writing import is_table
from pipeline.labels.layout import arrange
from pipeline.linalg.panels import Panels, restage
from pipeline.runtime.copying import copying
from pipeline.runtime.datasets import StoreOutput, label_phase, write_fields
from pipeline.runtime.jobs import LARGEST_BLOCK, Part, Scan
from pipeline.session import Session, open_session
from pipeline.settings import Settings
from pipeline.sources import open_input, stated
from pipeline.sources.zarr_store import open_location
from pipeline.store.result import for_users, open_result


def convert(settings: Settings) -> xr.Dataset | str:
    """The new store, or the path of the table."""
    if not settings.output:
        raise SettingsError("convert needs an output.")
    if is_table(settings.output):
        return _export(settings)
    source = open_input(settings, scale="binomial")  # under which genotypes stay int8
    with open_session(source, settings, json.dumps(["convert", settings.saved()])) as session:
        if not session.workspace.is_published:
            _write(session, settings)
        assert session.workspace.output is not None
        return for_users(open_location(session.workspace.output))


def _export(settings: Settings) -> str:
    is_path = isinstance(settings.input, str | os.PathLike)
    location = Location.of(settings.input, settings.storage_options) if is_path else None
    with storage_errors():
        if location is None or (location.exists() and not (location / "zarr.json").exists()):
            raise SettingsError("Only the scores of a result convert to a table. For data, end the output in .zarr.")
    if given := [name for name in ("variables", "sample_dims", "select") if getattr(settings, name)] + stated(settings):
        raise SettingsError(f"The setting {given[0]!r} does not apply to a result, whose scores are written whole.")
    return export_scores(open_result(location), settings)


def _write(session: Session, settings: Settings) -> None:
    """Chunks span the short side of the matrix, so that every solver reads them as they are."""
    data, runtime = arrange(session.source, settings), session.runtime
    layout, source = data.layout, data.source
    stored = Panels(layout, wide=layout.n_features > layout.n_samples)
    if stored.sparse:  # cannot be restaged, so it is cut the way it is stored
        stored = min(stored, Panels(layout, not stored.wide), key=lambda panels: panels.lines / panels.long)
    restaged, spools = stored.gains_from_restaging, session.workspace.spools / "input"
    parts = _parts(stored.restaged(spools) if restaged else stored)
    # Masks, areas and the like are kept, since a fit may name them as weights.
    dims = {dim for field in layout.fields for dim in field.dims}
    others = [
        Part(field, Grid.of_cells(field.shape, LARGEST_BLOCK / field.dtype.itemsize))
        for name, field in source.fields.items()
        if field.dtype.kind in "biuf"
        and set(field.dims) <= dims - set(layout.sample_dims)
        and settings.variables is None
    ]
    labels = {name: each for name, each in source.coords.items() if not each.dims or set(each.dims) & dims}
    phases = [copying(Scan((*parts, *others))), label_phase(labels, in_memory=False)]
    phases += [copying(stored.restaging_scan)] * restaged
    runtime.threads = memory.threads_or_refuse(phases, runtime.budget, "This conversion")
    output = session.start(f"{restaged} {source.selection}", layout.nbytes * restaged, _disk_bytes([*parts, *others]))
    assert isinstance(output, StoreOutput)
    if restaged:
        parts = _parts(restage(stored, session.workspace.spools / "input", runtime))  # `start` may move the spools
    write_fields(output, [*parts, *others], "Converting")
    output.put(labels)
    session.check_input_unchanged()
    output.publish(
        {"sample_dims": list(layout.sample_dims), "kind": source.kind, "labels": json.dumps(list(labels))},
        labels,
    )


def _disk_bytes(parts: list[Part]) -> int:
    """Floats hardly compress. Integers, such as genotypes and pixels, may shrink to a quarter."""
    return sum(field.nbytes // (1 if field.dtype.kind == "f" else 4) for field, _ in parts)


def _parts(panels: Panels) -> list[Part]:
    """Regular chunks. Those of a sparse or ragged input follow their dense size instead of the input's."""
    layout, parts = panels.layout, []
    for (field, grid), long in zip(panels.scan.parts, panels.grids, strict=True):
        if field.density is not None or not grid.is_regular:
            lines = min(long.cells, max(1, LARGEST_BLOCK // (field.dtype.itemsize * (grid.cells // long.cells))))
            axes, short = (
                Grid.of_cells(long.shape, lines).axes,
                layout.split(field, grid.axes)[not panels.wide],
            )
            grid = Grid(layout.interleave(field, *((short, axes) if panels.wide else (axes, short))))
        parts.append(Part(field, grid))
    return parts
