"""`convert`: any input as a labelled Zarr store, chunked for PCA."""

import json

import xarray as xr

from pipeline import memory
from pipeline.errors import SettingsError
from pipeline.grid import Grid
from pipeline.layout import arrange
from pipeline.location import storage_errors
from pipeline.matrix.panels import Panels, restage
from pipeline.outputs import StoreOutput, label_phase, write_fields
from pipeline.result import for_users
from pipeline.runtime.jobs import LARGEST_BLOCK, Part, Scan
from pipeline.session import Session, open_session
from pipeline.settings import Settings
from pipeline.sources import open_source
from pipeline.sources.base import Request
from pipeline.sources.zarr_store import open_location


def convert(settings: Settings) -> xr.Dataset:
    if not settings.output:
        raise SettingsError("convert needs an output.")
    with storage_errors():
        source = open_source(
            settings.input, Request(settings.variables, settings.sample_dims), settings.storage_options
        )
    with open_session(source, settings, json.dumps(["convert", settings.saved()])) as session:
        if not session.workspace.is_published:
            _write(session, settings)
        assert session.workspace.output is not None
        return for_users(open_location(session.workspace.output))


def _write(session: Session, settings: Settings) -> None:
    """Chunks span the short side of the matrix, so that every solver reads them as they are."""
    data, runtime = arrange(session.source, settings), session.runtime
    layout, source = data.layout, data.source
    stored = Panels(layout, wide=layout.n_features > layout.n_samples)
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
    phases = [memory.copying(Scan((*parts, *others))), label_phase(labels, in_memory=False)]
    phases += [memory.copying(stored.restaging_scan)] * restaged
    runtime.threads = memory.threads_or_refuse(phases, runtime.budget, "This conversion")
    output = session.start(f"{restaged} {source.selection}", layout.nbytes * restaged, 0)
    assert isinstance(output, StoreOutput)
    if restaged:
        restage(stored, spools, runtime)
    write_fields(output, [*parts, *others], "Converting")
    output.put(labels)
    session.check_input_unchanged()
    output.publish(
        {"sample_dims": list(layout.sample_dims), "kind": source.kind, "labels": json.dumps(list(labels))},
        labels,
    )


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
