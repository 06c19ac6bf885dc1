"""A Parquet file whose last column holds lists of one length, none of them null.

Arrow works out two levels for each number, which takes as long as computing it. Here all rows have the same levels, so
the pages are written directly, and Arrow writes the rest. The numbers of the fields are those of
https://github.com/apache/parquet-format/blob/master/src/main/thrift/parquet.thrift.
"""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

from pipeline.core import thrift
from pipeline.core.boxes import even_slices
from pipeline.core.thrift import I32, STRUCT, Struct, varint

_MAGIC = b"PAR1"
_PAGE_BYTES = 2**20
_DATA_PAGE, _PLAIN, _RLE = 0, 0, 3
_FILLED = 3  # the definition level of a number, where both it and its list could be null

ArrowWriter = Callable[[pa.Table, Any], None]  # in one row group, and the lists plain and uncompressed


def write(table: pa.Table, file: Any, by_arrow: ArrowWriter) -> None:
    """The table has a row, and another column."""
    labels, of_labels = _written(table.select(range(table.num_columns - 1)), by_arrow)
    footer = _written(table.slice(0, 1), by_arrow)[1]
    (group,), lists = of_labels[4][1], table.columns[-1].chunk(0)
    file.write(labels)
    size = _write_pages(lists, file)

    column = footer[4][1][0][1][1][-1]
    column[2], about = 0, column[3]
    about.update({5: len(lists) * lists.type.list_size, 6: size, 7: size, 9: len(labels)})  # counts, and the start
    for optional in set(about) - set(range(1, 10)):  # statistics, which are of the one row
        del about[optional]
    group[1][1].append(column)
    group.update({total: group[total] + size for total in (2, 6) if total in group})
    footer.update({3: len(lists), 4: (STRUCT, [group])})
    encoded = thrift.encoded(footer)
    file.write(encoded + len(encoded).to_bytes(4, "little") + _MAGIC)


def _written(table: pa.Table, by_arrow: ArrowWriter) -> tuple[bytes, Struct]:
    """The file up to its footer, and that."""
    by_arrow(table, stream := pa.BufferOutputStream())
    data = stream.getvalue().to_pybytes()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    return data[:start], thrift.read(data, start)[0]


def _write_pages(lists: pa.FixedSizeListArray, file: Any) -> int:
    """Returns their size."""
    width, total = lists.type.list_size, 0
    rows = lists.flatten().to_numpy().reshape(-1, width)
    for run in even_slices(len(rows), max(1, _PAGE_BYTES // rows[0].nbytes)):
        page = rows[run]
        repetition, definition = (_run(0, 1) + _run(1, width - 1)) * len(page), _run(_FILLED, page.size)
        levels = b"".join(len(each).to_bytes(4, "little") + each for each in (repetition, definition))
        size = len(levels) + page.nbytes
        details = Struct((1, I32, page.size), (2, I32, _PLAIN), (3, I32, _RLE), (4, I32, _RLE))
        header = thrift.encoded(Struct((1, I32, _DATA_PAGE), (2, I32, size), (3, I32, size), (5, STRUCT, details)))
        file.write(header + levels)
        file.write(page.reshape(-1).view("u1").data)
        total += len(header) + size
    return total


def _run(level: int, count: int) -> bytes:
    return varint(count << 1) + bytes([level]) if count else b""
