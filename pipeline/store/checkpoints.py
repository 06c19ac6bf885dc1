"""Named values that outlive a crash."""

import io
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.core import records
from pipeline.core.location import Location
from pipeline.errors import PipelineWarning

_ALWAYS_SAVED_BYTES = 4_000_000
_WORK_SECONDS_PER_BYTE = 25e-9  # 25 times as long as writing a byte takes


def worth_saving(size: int, work_seconds: float) -> bool:
    """Saving the large outcome of quick work would cost more than a crash can."""
    return size <= _ALWAYS_SAVED_BYTES or work_seconds >= size * _WORK_SECONDS_PER_BYTE


class Saved(NamedTuple):
    value: Any


@dataclass(frozen=True)
class Checkpoints:
    folder: Location | None = None  # None: nothing is kept

    def within(self, name: str) -> "Checkpoints":
        return Checkpoints(self.folder and self.folder / name)

    def names(self) -> set[str]:
        return set(self.folder.children()) if self.folder else set()

    def load(self, name: str) -> Saved | None:
        """None if the checkpoint is missing or, with a warning, damaged."""
        try:
            return self.read(name)
        except ValueError as error:
            message = f"The checkpoint {self.folder}/{name} is damaged ({error}), so the step {name!r} is done again."
            warnings.warn(message, PipelineWarning, stacklevel=2)
            return None

    def read(self, name: str) -> Saved | None:
        """Like `load`, but raises ValueError for a damaged one."""
        if self.folder is None:
            return None
        location = self.folder / name
        try:
            if not location.is_local:  # one request, where opening a file takes two or three
                data = location.read()
                return Saved(records.load(io.BytesIO(data), len(data)))
            with location.fs.open(location.path, "rb") as file:
                return Saved(records.load(file, file.size))
        except FileNotFoundError:
            return None

    def save(self, name: str, value: Any) -> None:
        if self.folder is not None:
            with (self.folder / name).writing() as file:
                records.dump(value, file)

    def clear(self) -> None:
        if self.folder is not None:
            self.folder.remove()
