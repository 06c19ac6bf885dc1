"""A request to write something. Its workspace, lock, runtime, resuming and publishing are set up here, once."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any, Generic, TypeVar, cast

import numpy as np
import xarray as xr

from pipeline.commands.session import Session, open_session
from pipeline.core import records
from pipeline.core.location import Location
from pipeline.core.names import STATE
from pipeline.errors import InputError, SettingsError
from pipeline.labels.text_files import digests_of_files
from pipeline.labels.weights import digest_of
from pipeline.runtime.datasets import MemoryOutput, Output
from pipeline.settings import SCORING, Mathematics, Pruning, Settings, parse
from pipeline.sources.source import Source
from pipeline.sources.zarr_store import open_location
from pipeline.store.result import Result, for_users, open_result

Outcome = TypeVar("Outcome", covariant=True)
Written = Location | MemoryOutput

# Each command's module. JSON can name no other code.
_HOMES = {name: f"commands.{name.lower()}" for name in ("Convert", "Export", "Fit", "Reconstruct", "Save", "Transform")}
_HOMES |= {name: f"commands.{name.lower()}" for name in ("Regress", "Update")}
_HOMES |= {
    name: f"methods.{name.lower()}" for name in ("Bootstrap", "Cross", "Extended", "Flip", "Hilbert", "Rotation")
}
_HOMES |= dict.fromkeys(("ExportFile", "ExportDataset"), "exports.command")


@dataclass(frozen=True)
class Command(ABC, Generic[Outcome]):
    settings: Settings

    @abstractmethod
    def source(self) -> Source:
        """What it reads. Only metadata is read here."""

    @abstractmethod
    def write(self, session: Session) -> Output:
        """Plan the work, `start` the session, and fill the output that this returns."""

    @abstractmethod
    def opened(self, written: Written) -> Outcome: ...

    def also_read(self) -> list[Location]:
        return []

    def run(self) -> Outcome:
        with open_session(self.source(), self.settings, self.digest(), self.also_read()) as session:
            written: Written | None = session.workspace.output
            output = None
            if written is None or not session.workspace.is_published:
                output = self.write(session)
                session.check_input_unchanged()
                written = output.publish()
        outcome: Any = self.opened(written)
        return cast(Outcome, outcome.holding(output.labels) if output and isinstance(outcome, Result) else outcome)

    def _arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name != "settings"}

    def digest(self) -> str | None:
        """Of all that decides the output, beside the input. With the input's fingerprint, it is the key to resume by.

        None if an argument is data, whose contents are not compared.
        """
        settings = self.settings
        arguments = {k: v.dataset.attrs["id"] if isinstance(v, Result) else v for k, v in self._arguments().items()}
        # In a transform, a setting that is not given means that of the fit, and not its default.
        given = sorted(settings.model_fields_set & Mathematics.model_fields.keys()) if arguments else []
        deciding = settings.saved() | {name: getattr(settings, name) for name in SCORING}
        try:
            text = json.dumps([type(self).__name__, deciding, given, arguments], default=_number)
        except TypeError:
            return None
        return records.digest((text, digest_of(settings.weights), *digests_of_files(settings)))

    def to_json(self) -> str:
        """For another process to run. It holds no credentials: give those to `from_json`."""
        names = self.settings.model_fields_set - {"storage_options"}
        settings = {name: getattr(self.settings, name) for name in sorted(names)}
        settings |= {name: _whole_paths(settings[name]) for name in names & {"input", "output", "scratch"}}
        try:
            return json.dumps(
                {"command": type(self).__name__, "settings": settings, **self._arguments()}, default=_sent
            )
        except TypeError:
            raise SettingsError("This command holds data in memory, which cannot be sent. Store it first.") from None


def from_json(text: str, storage_options: Mapping[str, Any] | None = None) -> Command[Any]:
    arguments = json.loads(text)
    name, values = arguments.pop("command"), {**arguments.pop("settings"), "storage_options": storage_options or {}}
    kind: type[Command[Any]] = getattr(import_module(f"pipeline.{_HOMES[name]}"), name)
    for key in (field.name for field in fields(kind) if field.type is Result):
        place, wanted = arguments[key]
        arguments[key] = open_result(Location.of(place, storage_options))
        if arguments[key].dataset.attrs["id"] != wanted:
            raise InputError(f"The result {place} has been replaced since this command was made.")
    return kind(parse(values, writes=None), **arguments)


def _number(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Pruning):
        return value.model_dump()
    raise TypeError


def _sent(value: Any) -> Any:
    if isinstance(value, Result) and value.location:
        return str(value.location), value.dataset.attrs["id"]
    return _number(value)


def _whole_paths(value: Any) -> Any:
    """The same from any working directory, and without a password or token."""
    if isinstance(value, list | tuple):
        return [_whole_paths(each) for each in value]
    return str(Location.of(value)) if isinstance(value, str | os.PathLike) else value


@dataclass(frozen=True)
class OnResult(Command[Any]):
    """Works on a result, which by default is all that it reads."""

    result: Result

    def also_read(self) -> list[Location]:
        return [self.result.location] if self.result.location else []

    def source(self) -> Source:
        return Source("the result", {}, {}, files=tuple(self.also_read()))


class ResultCommand(Command[Result]):
    def opened(self, written: Written) -> Result:
        return (
            open_result(written)
            if isinstance(written, Location)
            else Result(written.dataset(), written.subgroup(STATE))
        )


class DatasetCommand(Command[xr.Dataset]):
    def opened(self, written: Written) -> xr.Dataset:
        dataset = open_location(written) if isinstance(written, Location) else written.dataset()
        return for_users(dataset.set_coords(json.loads(dataset.attrs.pop("labels"))))
