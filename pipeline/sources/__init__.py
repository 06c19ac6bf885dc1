"""Finds the input's format and opens it. A format is a module with `open_source`, and a line here."""

import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any, cast

import zarr

from pipeline.core.location import Location, storage_errors
from pipeline.errors import InputError, SettingsError, listing
from pipeline.settings import Mathematics, Settings
from pipeline.sources import arrays, finding, sparse_matrices, zarr_store
from pipeline.sources.source import Request, Source

# Module -> the endings of its file names.
_FORMATS = {
    "zarr_store": (".zarr", ".zip", ".vcz"),
    "netcdf": (".nc", ".nc3", ".nc4", ".cdf", ".netcdf"),
    "tabular.delimited": (".csv", ".tsv", ".tab", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz", ".csv.zst"),
    "tabular.parquet": (".parquet", ".pq"),
    "anndata_files": (".h5ad",),
    "plink": (".bed", ".bim", ".fam"),
    "images": (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".pgm", ".ppm", ".pbm", ".pnm", ".bmp", ".gif", ".webp"),
}
# Endings that are not read -> the command that converts such a file.
_CONVERSIONS = {
    (".pgen", ".pvar", ".psam"): "plink2 --pfile {stem} --max-alleles 2 --make-bed --out {stem}",
    (".bgen",): "plink2 --bgen {file} ref-first --sample {stem}.sample --make-bed --out {stem}",
    (".vcf", ".vcf.gz", ".vcf.bgz"): "plink2 --vcf {file} --max-alleles 2 --make-bed --out {stem}",
    (".bcf",): "plink2 --bcf {file} --max-alleles 2 --make-bed --out {stem}",
    (".ped",): "plink2 --pedmap {stem} --make-bed --out {stem}",
    (".grib", ".grib2", ".grb", ".grb2"): "cdo -f nc4 copy {file} {stem}.nc",
}


def open_input(settings: Settings, fitted: Mathematics | None = None, **asked: Any) -> Source:
    """The input that the settings name. `fitted` has the settings of the fit that it is to match, and `asked`
    replaces fields of the request."""
    like = fitted or settings
    request = Request(settings.variables or like.variables, like.sample_dims, None, like.scale, settings.memory_limit)
    with storage_errors():
        return open_source(settings.input, replace(request, **asked), settings.storage_options)


def open_source(data: Any, request: Request, storage_options: dict[str, Any] | None = None) -> Source:
    """Open a path, glob, URL, list of them, or an object. Only metadata is read."""
    if data is None:
        raise SettingsError("There is no input. Give a path, a glob or a URL as the setting 'input'.")
    paths = data if isinstance(data, list | tuple) and data else [data]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        return _from_object(data, request)
    origin = tuple(Location.of(path, storage_options) for path in paths)
    formats: dict[str, list[Location]] = {}
    notes: list[str] = []
    for each in origin:
        module, locations, others = _contents(each)
        formats.setdefault(module, []).extend(locations)
        if others:
            notes.append(f"Left out of {each}, as not of its format: {listing((o.name for o in others), 5)}")
    module, locations = _one_format(formats)
    source: Source = _module(module).open_source(locations, request)
    return replace(source, origin=origin, notes=(*notes, *source.notes))


def _module(name: str) -> Any:
    return import_module(f"{__name__}.{name}")


def _from_object(data: Any, request: Request) -> Source:
    if isinstance(data, zarr.Array | zarr.Group):
        return zarr_store.from_object(data, request)
    if _is_a(data, "pandas", "DataFrame") or _is_a(data, "pyarrow", "Table"):
        return cast(Source, _module("tabular.frames").from_frame(data, request))
    if _is_a(data, "anndata", "AnnData"):
        return cast(Source, _module("anndata_files").from_anndata(data, request))
    return sparse_matrices.from_matrix(data) if hasattr(data, "tocsr") else arrays.from_object(data)


def _is_a(data: Any, library: str, kind: str) -> bool:
    """Never imports the library: if the data is one of its objects, it has been imported already."""
    return library in sys.modules and isinstance(data, getattr(sys.modules[library], kind))


def _contents(given: Location) -> tuple[str, list[Location], list[Location]]:
    """The format of a path, folder or glob, its files of that format, and the others."""
    found = finding.files_of(given)
    formats: dict[str, list[Location]] = {}
    for location in found:
        formats.setdefault(_format_of(location), []).append(location)
    others = formats.pop("", [])
    # A few tables among many files of another format are checksums or labels, not the data.
    tables = [module for module in formats if module.startswith("tabular")]
    if len(formats) == len(tables) + 1 and sum(len(formats[each]) for each in tables) < len(found) / 2:
        others += [location for each in tables for location in formats.pop(each)]
    if not formats:
        raise _unknown_format(others)
    return *_one_format(formats), others


def _one_format(formats: dict[str, list[Location]]) -> tuple[str, list[Location]]:
    if len(formats) > 1:
        examples = " and ".join(str(each[0]) for each in formats.values())
        raise InputError(f"The input mixes formats: {examples}. Give one kind, by a glob or a list.")
    return next(iter(formats.items()))


def _format_of(location: Location) -> str:
    """Empty if it is not known."""
    name = finding.container_of(location)[0].name.lower()
    module = next((module for module, endings in _FORMATS.items() if name.endswith(endings)), "")
    if module == "zarr_store" or (not module and finding.is_zarr(location)):
        return "anndata_files" if zarr_store.holds_anndata(location) else "zarr_store"
    return module


def _unknown_format(files: Sequence[Location]) -> InputError:
    for file in files:
        for endings, command in _CONVERSIONS.items():
            if ending := next((each for each in endings if file.name.lower().endswith(each)), None):
                filled = command.format(file=shlex.quote(str(file)), stem=shlex.quote(str(file)[: -len(ending)]))
                return InputError(f"{ending} files cannot be read directly. Convert it first: {filled}")
    known = ", ".join(ending for endings in _FORMATS.values() for ending in endings)
    return InputError(f"Cannot tell the format of {files[0]}. It is no Zarr store, and does not end in {known}.")
