"""Partial results and solver states as files, without pickle.

A file is a length, a JSON outline of the value, its arrays' bytes, and a checksum of all that.
"""

import io
import json
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import xxhash

from pipeline.core.boxes import Array

_Class = TypeVar("_Class", bound=type)
_CLASSES: dict[str, type] = {}


def record(cls: _Class) -> _Class:
    """Let this NamedTuple be saved. Its fields are numbers, text, arrays, tuples, dicts and other records."""
    _CLASSES[cls.__name__] = cls
    return cls


# Neither this nor `_rebuild` may be a closure. One that calls itself is a reference cycle, and would keep every
# partial in memory until the garbage collector next runs.
def _outline(item: Any, arrays: list[Array]) -> Any:
    if isinstance(item, np.ndarray):
        transposed = item.flags.f_contiguous and not item.flags.c_contiguous
        stored = item.T if transposed else item
        arrays.append(np.ascontiguousarray(stored).reshape(-1).view(np.uint8))
        return {"dtype": item.dtype.str, "shape": stored.shape, "transposed": transposed}
    if isinstance(item, dict):
        return {"names": {name: _outline(each, arrays) for name, each in item.items()}}
    if isinstance(item, tuple | list):
        return {"class": type(item).__name__, "items": [_outline(each, arrays) for each in item]}
    return item.item() if isinstance(item, np.generic) else item


def _rebuild(item: Any, read_array: Callable[[list[int], np.dtype[Any]], Array]) -> Any:
    if not isinstance(item, dict):
        return item
    if "dtype" in item:
        array = read_array(item["shape"], np.dtype(item["dtype"]))
        return array.T if item["transposed"] else array
    if "names" in item:
        return {name: _rebuild(each, read_array) for name, each in item["names"].items()}
    items = [_rebuild(each, read_array) for each in item["items"]]
    return _CLASSES[item["class"]](*items) if item["class"] in _CLASSES else tuple(items)


def _flatten(value: Any) -> tuple[bytes, list[Array], bytes]:
    """The outline, the arrays' bytes, and the checksum of both."""
    arrays: list[Array] = []
    header = json.dumps(_outline(value, arrays)).encode()
    checksum = xxhash.xxh3_64(header)
    for array in arrays:
        checksum.update(array.data)
    return header, arrays, checksum.digest()


def digest(value: Any) -> str:
    return _flatten(value)[2].hex()


def dump(value: Any, file: io.BufferedIOBase) -> None:
    header, arrays, checksum = _flatten(value)
    file.write(len(header).to_bytes(8, "little") + header)
    for array in arrays:
        file.write(array.data)
    file.write(checksum)


def load(file: io.BufferedIOBase, size: int) -> Any:
    """Raises ValueError for a file that is torn, as after a power cut."""
    header = file.read(min(int.from_bytes(file.read(8), "little"), size))
    checksum = xxhash.xxh3_64(header)

    def read_array(shape: list[int], dtype: np.dtype[Any]) -> Array:
        if dtype.kind not in "biuf" or math.prod(shape) * dtype.itemsize > size:
            raise ValueError("the outline does not describe this file")
        array = np.empty(shape, dtype)
        flat = array.reshape(-1).view(np.uint8)
        file.readinto(flat.data)
        checksum.update(flat.data)
        return array

    try:
        value = _rebuild(json.loads(header), read_array)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError("its header is unreadable") from error
    if file.read(8) != checksum.digest():
        raise ValueError("its checksum differs")
    return value
