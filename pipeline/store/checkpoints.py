"""Named values that outlive a crash."""

import io
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.core import records
from pipeline.core.location import Location


class Saved(NamedTuple):
    value: Any


@dataclass(frozen=True)
class Checkpoints:
    folder: Location | None = None  # none: nothing is kept

    def within(self, name: str) -> "Checkpoints":
        return Checkpoints(self.folder and self.folder / name)

    def names(self) -> set[str]:
        return set(self.folder.children()) if self.folder else set()

    def load(self, name: str) -> Saved | None:
        """A checkpoint that is missing or torn is work to do again, and no error."""
        if self.folder is None:
            return None
        location = self.folder / name
        try:
            if not location.is_local:  # one request, where opening a file takes two or three
                data = location.read()
                return Saved(records.load(io.BytesIO(data), len(data)))
            with location.fs.open(location.path, "rb") as file:
                return Saved(records.load(file, file.size))
        except (FileNotFoundError, ValueError):
            return None

    def save(self, name: str, value: Any) -> None:
        if self.folder is not None:
            with (self.folder / name).writing() as file:
                records.dump(value, file)

    def clear(self) -> None:
        if self.folder is not None:
            self.folder.remove()
