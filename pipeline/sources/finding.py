"""The files that a path, folder or glob stands for."""

import glob
import re
from collections.abc import Iterator
from dataclasses import replace

from pipeline.errors import InputError, suggestion
from pipeline.location import Location

ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")
_NO_DATA = re.compile(r"[._]|(readme|licen[cs]e|copying)(\.\w+)?$|thumbs\.db$|desktop\.ini$", re.IGNORECASE)
_CAMERA_FILE = re.compile(r"_[^.]*\d\.\w+$")  # _DSC0001.JPG is data, unlike _SUCCESS and _temporary
_INSIDE_A_FILE = re.compile(r"(.*?\.(?:zip|nc|nc4))/(.+)", re.IGNORECASE)


def files_of(given: Location) -> list[Location]:
    """In natural order. A Zarr store counts as one file."""
    if container_of(given)[0].exists() or (not given.is_local and is_zarr(given)):
        found = list(_walk(given)) if _is_folder(given) else [given]
    elif glob.has_magic(given.url):
        start = given.url.removesuffix(given.path)
        matches = given.fs.glob(given.path, detail=True)
        wanted = [(replace(given, url=start + path), info["type"]) for path, info in matches.items()]
        unique = {
            file.url: file
            for match, kind in wanted
            if _may_be_data(match.name)
            for file in ([match] if kind == "file" else _walk(match))
        }
        if not (found := list(unique.values())):
            raise InputError(f"No file matches {given}.")
    elif (fileset := replace(given, url=f"{given.url}.bed")).exists():  # as PLINK's --bfile names it
        found = [fileset]
    else:
        hint = suggestion(given.name, given.parent.children() if given.is_local else [])
        raise InputError(f"The input {given} does not exist. {hint if hint.endswith('?') else 'Check the path.'}")
    if not found:
        raise InputError(f"The folder {given} holds no data.")
    return sorted(found, key=_natural)


def container_of(location: Location) -> tuple[Location, str]:
    """The file itself, and the group that a path such as `archive.zip/ocean` names inside it."""
    if (match := _INSIDE_A_FILE.fullmatch(location.url)) and location.is_local:
        file = replace(location, url=match[1])
        if file.fs.isfile(file.path):
            return file, match[2]
    return location, ""


def is_zarr(location: Location) -> bool:
    return any((location / marker).exists() for marker in ZARR_MARKERS)


def check_local(location: Location, kind: str) -> None:
    if not location.is_local:
        raise InputError(f"{kind} can only be read from a local or mounted disk. Download {location} first.")


def _is_folder(location: Location) -> bool:
    # A web server would send the whole file in answer.
    return not location.url.startswith(("http://", "https://")) and bool(location.fs.isdir(location.path))


def _may_be_data(name: str) -> bool:
    return not _NO_DATA.match(name) or bool(_CAMERA_FILE.match(name))


def _walk(folder: Location) -> Iterator[Location]:
    if folder.suffix == ".zarr" or is_zarr(folder) or not _is_folder(folder):
        yield folder
        return
    for entry in folder.fs.ls(folder.path, detail=True):
        path = entry["name"].rstrip("/")
        if path != folder.path and _may_be_data(name := path.rpartition("/")[2]):
            yield from [folder / name] if entry["type"] == "file" else _walk(folder / name)


def _natural(location: Location) -> tuple[list[str | int], str]:
    """So that chr2 comes before chr10."""
    parts = re.split(r"([0-9]+)", location.url)
    return [int(part) if number % 2 else part for number, part in enumerate(parts)], location.url
