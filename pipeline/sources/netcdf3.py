"""The length that a NetCDF-3 file should have. The library reads zeros past the end of one that was cut short."""

import math
import os
from typing import BinaryIO

from pipeline.core.location import Location
from pipeline.errors import InputError

_ITEM_BYTES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), start=1))  # by the number of the type


def check_whole(location: Location) -> None:
    with open(location.path, "rb") as file:  # noqa: PTH123
        size, needed = os.fstat(file.fileno()).st_size, _end_of_data(file)
    if size < needed:
        raise InputError(f"{location} is cut short: it has {size:,} of {needed:,} bytes. Download or copy it again.")


def _end_of_data(file: BinaryIO) -> int:
    """From a header in the classic, the 64-bit offset or the 64-bit data format."""
    version = file.read(4)[3]

    def number(width: int = 8 if version == 5 else 4) -> int:
        return int.from_bytes(file.read(width), "big")

    def skip(size: int) -> None:
        file.seek(size + -size % 4, os.SEEK_CUR)

    def entries() -> range:
        number(4)  # what the list holds
        return range(number())

    def skip_attributes() -> None:
        for _ in entries():
            skip(number())
            skip(_ITEM_BYTES.get(number(4), 0) * number())

    records, lengths = number(), []
    for _ in entries():
        skip(number())
        lengths.append(number())
    skip_attributes()
    ends, in_records = [], []
    for _ in entries():
        skip(number())
        shape = [lengths[number()] for _ in range(number())]
        skip_attributes()
        size = _ITEM_BYTES.get(number(4), 0) * math.prod(filter(None, shape))
        number()  # the size again, but it overflows
        end = number(4 if version == 1 else 8) + size
        if 0 in shape:  # the length of the record dimension
            in_records.append((end, size))
        else:
            ends.append(end)
    if records:
        stride = sum(size + -size % 4 * (len(in_records) > 1) for _, size in in_records)
        ends += [end + (records - 1) * stride for end, _ in in_records]
    return max([file.tell(), *ends])
