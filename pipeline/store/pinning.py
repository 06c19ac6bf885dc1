"""Reading a result that a later run may replace.

A loaded result reads its chunks only when they are needed. After an overwrite those would be another result's,
so every read is followed by a check of the root metadata. That differs for every result, and is removed first.
"""

import asyncio
from dataclasses import dataclass, replace
from typing import Any, Self

import xxhash
from zarr.core.buffer import Buffer
from zarr.storage import WrapperStore

from pipeline.core.boxes import Array, Index
from pipeline.core.location import Location
from pipeline.errors import StorageError
from pipeline.sources.source import Field, Reader

_ROOT = "zarr.json"


@dataclass(frozen=True)
class Pin:
    """The result that was at a location when it was opened."""

    location: Location
    digest: int

    @classmethod
    def of(cls, location: Location) -> Self:
        return cls(location, xxhash.xxh3_64_intdigest((location / _ROOT).read()))

    def check(self) -> None:
        try:
            root = (self.location / _ROOT).read()
        except FileNotFoundError:
            root = b""
        if xxhash.xxh3_64_intdigest(root) != self.digest:
            raise StorageError(
                f"The result {self.location} has been replaced or removed since it was opened. Load it again."
            )

    def store(self) -> WrapperStore[Any]:
        return _PinnedStore(self.location.zarr_store(), self)

    def field(self, field: Field) -> Field:
        """The same check for a field that is read by this package's own reader, and not through `store`."""
        return replace(field, reader=_PinnedReader(field.reader, self))


class _PinnedStore(WrapperStore[Any]):
    def __init__(self, store: Any, pin: Pin) -> None:
        super().__init__(store)
        self.pin = pin

    def _with_store(self, store: Any) -> Self:
        return type(self)(store, self.pin)

    async def get(self, key: str, *arguments: Any, **options: Any) -> Buffer | None:
        value: Buffer | None = await self._store.get(key, *arguments, **options)
        if not key.endswith((_ROOT, ".zattrs", ".zgroup", ".zarray", ".zmetadata")):
            await asyncio.to_thread(self.pin.check)
        return value


class _PinnedReader(Reader):
    def __init__(self, reader: Reader, pin: Pin) -> None:
        self.reader, self.pin, self.cost = reader, pin, reader.cost

    def read(self, index: Index, out: Array) -> Any:
        try:
            return self.reader.read(index, out)
        finally:  # also after an error, since another result's chunk can look damaged
            self.pin.check()
