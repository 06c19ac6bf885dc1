"""A path or URL with the options that open it. Printing one never shows a credential."""

import base64
import errno
import operator
import os
import re
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import parse_qsl, unquote

import fsspec

from pipeline.core import s3
from pipeline.errors import PipelineError, StorageError, require

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_EXTRAS = {
    "s3": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "az": "azure",
    "abfs": "azure",
    "http": "http",
    "https": "http",
}
_AT_ONCE = 32
# One run has one set of options, so these may reach an input on the web, whose client would refuse them.
_S3_OPTIONS = ("anon", "config_kwargs", "endpoint_url", "key", "profile", "requester_pays", "secret", "token")
_S3_CONNECTIONS = 256  # botocore allows ten, which would hold back the requests in flight
_STORE_LIBRARIES = {"adlfs", "aiobotocore", "aiohttp", "azure", "botocore", "gcsfs", "google", "icechunk", "s3fs"}

# The `user:password@` of a URL. A password may hold a slash, but `host:8443/` is a port. Azure's
# `container@account` is no login.
_LOGIN = re.compile(r"(?<=://)(?:[^/\s:@]*:(?!\d+/)[^\s@]*@(?:[^/\s]*@)?|(?<!abfs://)(?<!abfss://)(?<!az://)[^/\s]*@)")
_QUERY = re.compile(r"(/[^\s?/]*)\?([\w.%-]+=[^\s'\"]*)")
_SECRET_OPTION = re.compile("key|secret|token|password|credential|connection_string|authorization", re.IGNORECASE)
_secrets: set[str] = set()  # values of secret options, which are hidden if a library's message quotes them


def redact(text: str) -> str:
    """Remove the user, password and query of every URL in the text."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", text))


def _without_credentials(url: str) -> tuple[str, dict[str, Any]]:
    """Moves the credentials from the URL into options, so that they also apply to the paths below it."""
    protocol = url.partition("://")[0]
    options: dict[str, Any] = {}
    if protocol in ("http", "https") and (query := _QUERY.search(url)):
        url, options["params"] = url[: query.end(1)], parse_qsl(query[2], keep_blank_values=True)
    if protocol in ("http", "https", "s3") and (login := _LOGIN.match(url, len(protocol) + 3)):
        url = url[: login.start()] + url[login.end() :]
        user, _, password = map(unquote, login[0][:-1].partition(":"))
        if protocol == "s3":
            options |= {"key": user, "secret": password}
        else:
            options["headers"] = {"Authorization": f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"}
    return url, options


def _note_secrets(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if isinstance(value, Mapping):
            _note_secrets(value)
        elif isinstance(value, str) and _SECRET_OPTION.search(str(name)):
            _secrets.update(word for word in value.split() if len(word) > 5)


def together(ask: Callable[[Item], Answer], items: Iterable[Item]) -> Iterator[Answer]:
    """`map` for calls that wait for a store: several run at once, ahead of their use."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        pending: deque[Future[Answer]] = deque()
        for item in items:
            pending.append(pool.submit(ask, item))
            if len(pending) == _AT_ONCE:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def at_once(place: "Location", *calls: Callable[[], Any]) -> list[Any]:
    """The answers of calls about this place that do not depend on each other. On a store they share one wait."""
    return list((map if place.is_local else together)(operator.call, calls))


@dataclass(frozen=True)
class Location:
    url: str = field(repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    # The state that all reads of it are held to, such as a snapshot. It then stands for the data in a fingerprint.
    version: str = field(default="", repr=False, compare=False)

    @classmethod
    def of(cls, path: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Self:
        text = os.fspath(path).removeprefix("file://")
        if "://" in text:
            url, held = _without_credentials(text)
            return cls(url.rstrip("/"), {**(options or {}), **held})
        return cls(os.path.abspath(Path(text).expanduser()))  # noqa: PTH100 - resolve() would follow links

    def __str__(self) -> str:
        return redact(self.url)

    def __truediv__(self, name: str) -> Self:
        return replace(self, url=f"{self.url}/{name}", version="")

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def is_web(self) -> bool:
        """A web server can be read, but neither listed nor written."""
        return self.url.startswith(("http://", "https://"))

    @property
    def is_s3(self) -> bool:
        return self.url.startswith(("s3://", "s3a://"))

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return Path(self.name).suffix.lower()

    @property
    def parent(self) -> Self:
        return replace(self, url=self.url.rpartition("/")[0] or "/", version="")

    @property
    def fs(self) -> Any:
        return self._resolve()[0]

    @property
    def path(self) -> str:
        """The path that `fs` knows this location by."""
        return self.url if self.is_local else self._resolve()[1]

    def _resolve(self, **more: Any) -> tuple[Any, str]:
        if self.is_local:
            return fsspec.filesystem("file"), self.url
        _note_secrets(self.options)
        options = {**self.options, **more, "use_listings_cache": False}  # other processes write here too
        if self.is_web:
            require("aiohttp_retry", "http")
            from pipeline.core.web import WebFileSystem

            return WebFileSystem(**{k: v for k, v in options.items() if k not in _S3_OPTIONS}), self.url
        if self.is_s3:
            options.setdefault("max_concurrency", 1)  # or s3fs asks for the size of each object before it gets it
            options["config_kwargs"] = {"max_pool_connections": _S3_CONNECTIONS, **options.get("config_kwargs", {})}
        protocol = self.url.partition("://")[0]
        try:
            fs, path = fsspec.core.url_to_fs(self.url, **options)
        except (ImportError, ValueError) as error:
            remedy = f"Run: pip install '.[{_EXTRAS[protocol]}]'" if protocol in _EXTRAS else cause(error)
            raise StorageError(f"Cannot open {self}. {remedy}") from None
        return fs, path

    def exists(self) -> bool:
        """False only if the store says so. As the first request to a store, this also finds wrong options."""
        if self.is_local:
            return bool(self.fs.exists(self.path))
        if self.is_s3 and "/" in self.path:
            return any(together(operator.call, (self.is_file, self._holds_files)))
        return self._is_found(lambda fs: fs.info(self.path))

    def _holds_files(self) -> bool:
        return self._is_found(
            lambda fs: next(s3.names_below(fs, self.path, Delimiter="/", MaxKeys=1), None) is not None
        )

    def is_file(self) -> bool:
        if self.is_local:
            return bool(self.fs.isfile(self.path))
        if not self.is_s3:
            return self._is_found(lambda fs: fs.info(self.path)["type"] == "file")
        return "/" in self.path and self._is_found(lambda fs: s3.head(fs, self.path))

    def _is_found(self, ask: Callable[[Any], object]) -> bool:
        with storage_errors(self):
            try:
                return bool(ask(self.fs))
            except FileNotFoundError as error:
                status = getattr(error.__cause__, "status", None)
                # fsspec reports every failure of HTTP as a missing file. Servers answer 403 for a folder.
                if self.is_web and error.__cause__ and status not in (403, 404, 410):
                    raise error.__cause__ from None
                return False
            except (TypeError, ValueError) as error:
                raise StorageError(f"Cannot open {self}: {cause(error)}. Check storage_options.") from None

    def holds(self, other: "Location") -> bool:
        """Whether the other location is this one or lies inside it, whatever links lead there."""
        outer, inner = (os.path.realpath(each.url) if each.is_local else str(each) for each in (self, other))
        return f"{inner}/".startswith(f"{outer.rstrip('/')}/")

    def children(self) -> list[str]:
        if self.is_s3:
            return [name.rstrip("/") for name in s3.names_below(self.fs, self.path, Delimiter="/") if name]
        try:
            return [each.rstrip("/").rpartition("/")[2] for each in self.fs.ls(self.path, detail=False)]
        except FileNotFoundError:
            return []

    def files(self) -> list[str]:
        """The relative paths of all files below this folder."""
        if self.is_s3:
            return [name for name in s3.names_below(self.fs, self.path) if name and not name.endswith("/")]
        start = f"{self.path}/"
        return [path.removeprefix(start) for path in self.fs.find(self.path) if path.startswith(start)]

    def read(self) -> bytes:
        data: bytes = self.fs.cat_file(self.path)
        return data

    @contextmanager
    def writing(self) -> Iterator[Any]:
        """A binary file that appears whole or not at all."""
        if not self.is_local:
            with self.fs.open(self.path, "wb") as file:
                try:
                    yield file
                except BaseException:
                    if isinstance(file, fsspec.spec.AbstractBufferedFile):  # closing would upload the part
                        file.closed = True
                        file.discard()
                    raise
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
        """A file, or a folder with all that is in it."""
        if self.is_s3:
            if at_once(self, self.is_file, lambda: s3.remove_below(self.fs, self.path))[0]:
                self.remove_file()
            return
        with suppress(FileNotFoundError):
            self.fs.rm(self.path, recursive=True)

    def remove_file(self) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    def copy_to(self, target: "Location") -> None:
        """A chunk or a part of a table, within one store."""
        if self.is_s3:
            s3.copy(self.fs, self.path, target.path)
        else:
            self.fs.cp_file(self.path, target.path)

    def zarr_store(self, read_only: bool = True) -> Any:
        from zarr.storage import FsspecStore, LocalStore

        if self.is_local:
            return LocalStore(self.url, read_only=read_only)
        fs, path = self._resolve(asynchronous=True)
        return FsspecStore.from_mapper(fs.get_mapper(path), read_only=read_only)


def version_of(info: Mapping[str, Any]) -> str:
    """What tells this state of an object from the next. A time counts only where the store gives no ETag: a write
    that was sent twice changes the time alone."""
    return str(next(filter(None, map(info.get, ("ETag", "etag", "LastModified", "mtime", "created"))), ""))


def cause(error: BaseException) -> str:
    text = redact(" ".join(str(error).split())) or type(error).__name__
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text[:300].rstrip(".")


def _is_from_store_library(error: BaseException | None) -> bool:
    return any(kind.__module__.partition(".")[0] in _STORE_LIBRARIES for kind in type(error).__mro__)


def _explained(error: Exception, place: Location | None) -> StorageError:
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return StorageError(f"The disk is full: {cause(error)}. Free some space, then run the same command again.")
    where = f"Cannot use {place}: " if place else ""
    if _is_from_store_library(error) or _is_from_store_library(error.__cause__):
        remedy = "Check the bucket, the endpoint and the credentials (storage_options)"
    else:
        remedy = "Check the space and permissions there"
    return StorageError(f"{where}{cause(error)}. {remedy}, then run the same command again.")


@contextmanager
def storage_errors(place: Location | None = None) -> Iterator[None]:
    """Report the refusals of a disk or an object store as errors that a user can mend."""
    try:
        try:
            yield
        except Exception as error:
            if isinstance(error, OSError) or _is_from_store_library(error):
                raise _explained(error, place) from None
            raise
    except PipelineError as error:
        if error.__suppress_context__:
            error.__context__ = None  # hidden from a traceback, but a debugger or an error tracker would show it
        raise
