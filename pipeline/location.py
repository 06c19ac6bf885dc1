"""A path or URL with the options that open it. Printing one never shows a credential."""

import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import fsspec

from pipeline.errors import PipelineError, StorageError

_EXTRAS = {
    "s3": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "az": "azure",
    "abfs": "azure",
    "http": "http",
    "https": "http",
}


def redact(text: str) -> str:
    """Remove the user, password and query of every URL in the text."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*", r"\1", text)


@dataclass(frozen=True)
class Location:
    url: str = field(repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, path: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Self:
        text = os.fspath(path).removeprefix("file://")
        if "://" in text:
            return cls(text.rstrip("/"), options or {})
        return cls(os.path.abspath(Path(text).expanduser()))  # noqa: PTH100 - resolve() would follow links

    def __str__(self) -> str:
        return redact(self.url)

    def __truediv__(self, name: str) -> Self:
        return replace(self, url=f"{self.url}/{name}")

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return Path(self.name).suffix.lower()

    @property
    def parent(self) -> Self:
        return replace(self, url=self.url.rpartition("/")[0] or "/")

    @property
    def fs(self) -> Any:
        return self._resolve()[0]

    @property
    def path(self) -> str:
        """The path that `fs` knows this location by."""
        return self.url if self.is_local else self._resolve()[1]

    def _resolve(self) -> tuple[Any, str]:
        if self.is_local:
            return fsspec.filesystem("file"), self.url
        protocol = self.url.partition("://")[0]
        try:
            fs, path = fsspec.core.url_to_fs(self.url, **{"use_listings_cache": False, **self.options})
        except (ImportError, ValueError) as error:
            remedy = f"Run: pip install '.[{_EXTRAS[protocol]}]'" if protocol in _EXTRAS else str(error)
            raise StorageError(f"Cannot open {self}. {remedy}") from None
        return fs, path

    def exists(self) -> bool:
        return bool(self.fs.exists(self.path))

    def holds(self, other: "Location") -> bool:
        """Whether the other location is this one or lies inside it, whatever links lead there."""
        outer, inner = (os.path.realpath(each.url) if each.is_local else str(each) for each in (self, other))
        return f"{inner}/".startswith(f"{outer.rstrip('/')}/")

    def children(self) -> list[str]:
        try:
            return [each.rstrip("/").rpartition("/")[2] for each in self.fs.ls(self.path, detail=False)]
        except FileNotFoundError:
            return []

    def read(self) -> bytes:
        data: bytes = self.fs.cat_file(self.path)
        return data

    @contextmanager
    def writing(self) -> Iterator[Any]:
        """A binary file that appears whole or not at all."""
        if not self.is_local:
            with self.fs.open(self.path, "wb") as file:
                yield file
            return
        draft = Path(f"{self.url}.{uuid.uuid4().hex}.draft")
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                yield file
            draft.replace(self.url)
        finally:
            draft.unlink(missing_ok=True)

    def write(self, data: bytes) -> None:
        with self.writing() as file:
            file.write(data)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm(self.path, recursive=True)

    def zarr_store(self, read_only: bool = True) -> Any:
        from zarr.storage import FsspecStore, LocalStore

        if self.is_local:
            return LocalStore(self.url, read_only=read_only)
        return FsspecStore.from_url(self.url, storage_options=dict(self.options), read_only=read_only)


@contextmanager
def storage_errors() -> Iterator[None]:
    """Report the operating system's refusals, such as a full disk, as errors that a user can mend."""
    try:
        yield
    except PipelineError:
        raise
    except OSError as error:
        raise StorageError(
            f"{redact(str(error))}. Check the space and permissions there, then run the same command again."
        ) from None
