"""Moving a finished result into place, so that after a kill one whole result survives, old or new."""

import json
from collections.abc import Iterable
from pathlib import Path

from pipeline.errors import SettingsError, StorageError
from pipeline.location import Location
from pipeline.store.group import WRITER


def check_apart(place: Location, role: str, inputs: Iterable[Location]) -> None:
    for each in inputs:
        if place.holds(each) or each.holds(place):
            raise SettingsError(f"The {role} {place} overlaps the input {each}. Choose a path outside it.")


def check_free(output: Location, overwrite: bool) -> None:
    if not output.exists() or (output.fs.isdir(output.path) and not output.children()):
        return
    if not _is_ours(output):
        raise StorageError(
            f"{output} exists and is no result of pca-pipeline, so it is never replaced. Choose another."
        )
    if not overwrite:
        raise StorageError(f"The output {output} already exists. Set overwrite (--overwrite), or choose another.")


def _is_ours(output: Location) -> bool:
    try:
        attrs = json.loads((output / "zarr.json").read())["attributes"]
    except (OSError, ValueError, KeyError):
        return False
    return all(attrs.get(key) == value for key, value in WRITER.items())


def publish(staged: Location, output: Location) -> None:
    """Safe to repeat from any point. The old result ends up beside `staged`, to be removed with it."""
    new, target = Path(staged.path), Path(output.path)
    if not new.exists():
        return
    if target.exists():
        target.rename(new.with_name("replaced"))
    new.rename(target)
