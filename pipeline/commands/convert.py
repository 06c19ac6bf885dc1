"""`convert`: any input as a labelled Zarr store, chunked for PCA, or a result's scores as a table."""

import os
from dataclasses import dataclass

import xarray as xr

from pipeline.commands.command import DatasetCommand
from pipeline.commands.export import Export
from pipeline.commands.session import Session
from pipeline.commands.tables.writing import is_table
from pipeline.core.boxes import Grid
from pipeline.core.location import Location, storage_errors
from pipeline.errors import SettingsError
from pipeline.labels.layout import arrange
from pipeline.linalg.panels import Panels
from pipeline.runtime.copying import copying
from pipeline.runtime.datasets import Output, label_footprint
from pipeline.runtime.jobs import LARGEST_BLOCK, Part
from pipeline.settings import Settings
from pipeline.sources import open_input, stated
from pipeline.sources.source import Source
from pipeline.store.result import open_result


def convert(settings: Settings) -> xr.Dataset | str:
    """The new store, or the path of the table."""
    if not settings.output:
        raise SettingsError("convert needs an output.")
    if not is_table(settings.output):
        return Convert(settings).run()
    is_path = isinstance(settings.input, str | os.PathLike)
    location = Location.of(settings.input, settings.storage_options) if is_path else None
    with storage_errors():
        if location is None or (location.exists() and not (location / "zarr.json").exists()):
            raise SettingsError("Only the scores of a result convert to a table. For data, end the output in .zarr.")
    named = [name for name in ("variables", "sample_dims", "select", "exclude") if getattr(settings, name)]
    if given := named + ["labels"] * (settings.labels is not None) + stated(settings):
        raise SettingsError(f"The setting {given[0]!r} does not apply to a result, whose scores are written whole.")
    return str(Export(settings, open_result(location)).run())


@dataclass(frozen=True)
class Convert(DatasetCommand):
    """Chunks span the short side of the matrix, so that every solver reads them as they are."""

    def source(self) -> Source:
        return open_input(self.settings, scale="binomial")  # under which genotypes stay int8

    def write(self, session: Session) -> Output:
        data, workspace = arrange(session.source, self.settings), session.workspace
        layout, source = data.layout, data.source
        stored = Panels(layout, wide=layout.n_features > layout.n_samples)
        if stored.sparse:  # cannot be restaged, so it is cut the way it is stored
            stored = min(stored, Panels(layout, not stored.wide), key=lambda panels: panels.lines / panels.long)
        restaged = stored.gains_from_restaging
        # Masks, areas and the like are kept, since a fit may name them as weights.
        dims = {dim for field in layout.fields for dim in field.dims}
        others = [
            Part(field, Grid.of_cells(field.shape, LARGEST_BLOCK / field.dtype.itemsize))
            for field in source.fields.values()
            if field.dtype.kind in "biuf"
            and set(field.dims) <= dims - set(layout.sample_dims)
            and self.settings.variables is None
        ]
        parts = [*_parts(stored.restaged(workspace.spools / "input") if restaged else stored), *others]
        labels = {name: each for name, each in source.coords.items() if not each.dims or set(each.dims) & dims}
        footprints = [copying(parts), label_footprint(labels, in_memory=False)]
        footprints += [stored.restaging(workspace.spools).footprint()] if restaged else []
        route = f"{restaged} {source.selection}"
        output = session.start("This conversion", footprints, _disk_bytes(parts), layout.nbytes * restaged, route)
        if restaged:  # `start` may have moved the spools
            parts = [*_parts(stored.restage(workspace.spools / "input", session.runtime)), *others]
        output.put_fields(parts, "Converting")
        output.describe({"sample_dims": list(layout.sample_dims), "kind": source.kind}, labels)
        return output


def _disk_bytes(parts: list[Part]) -> int:
    """Floats hardly compress. Integers, such as genotypes and pixels, may shrink to a quarter."""
    return sum(field.nbytes // (1 if field.dtype.kind == "f" else 4) for field, _ in parts)


def _parts(panels: Panels) -> list[Part]:
    """Regular chunks. Those of a sparse or ragged input follow their dense size instead of the input's."""
    layout, parts = panels.layout, []
    for (field, grid), long in zip(panels.scan.parts, panels.grids, strict=True):
        if field.density is not None or not grid.is_regular:
            lines = min(long.cells, max(1, LARGEST_BLOCK // (field.dtype.itemsize * (grid.cells // long.cells))))
            axes, short = Grid.of_cells(long.shape, lines).axes, layout.split(field, grid.axes)[not panels.wide]
            grid = Grid(layout.interleave(field, *((short, axes) if panels.wide else (axes, short))))
        parts.append(Part(field, grid))
    return parts
