"""Thrift's compact protocol, in which Parquet writes its headers and its footer.

See https://github.com/apache/thrift/blob/master/doc/specs/thrift-compact-protocol.md.
"""

from typing import Any

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, STRUCT = *range(1, 10), 12
_FIXED_BYTES = {BYTE: 1, DOUBLE: 8}


class Struct(dict[int, Any]):
    """Values by the numbers of their fields. A list is a pair of its items' kind and its items."""

    def __init__(self, *fields: tuple[int, int, Any]) -> None:
        """Each is a number, a kind and a value."""
        super().__init__((number, value) for number, _, value in fields)
        self.kinds = {number: kind for number, kind, _ in fields}


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    value, shift = data[at], 7
    while data[at] & 128:
        at += 1
        value, shift = value - (1 << shift) + (data[at] << shift), shift + 7
    return value, at + 1


def varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def read(data: bytes, at: int = 0, kind: int = STRUCT) -> tuple[Any, int]:
    """The value at this place, and where it ends. Damage raises ValueError, IndexError or RecursionError."""
    if kind in (I16, I32, I64):
        value, at = read_varint(data, at)
        return (value >> 1) ^ -(value & 1), at
    if kind in (BYTE, DOUBLE, BINARY):
        length, at = read_varint(data, at) if kind == BINARY else (_FIXED_BYTES[kind], at)
        return data[at : at + length], at + length
    if kind == LIST:
        items, kind, count, at = [], data[at] & 15, data[at] >> 4, at + 1
        count, at = read_varint(data, at) if count == 15 else (count, at)
        if count > len(data):
            raise ValueError("a list is longer than its header")
        for _ in range(count):
            item, at = read(data, at, kind)
            items.append(item)
        return (kind, items), at
    if kind != STRUCT:
        raise ValueError("a header has a field of no known kind")
    struct, number = Struct(), 0
    while tag := data[at]:
        number, at = (number + (tag >> 4), at + 1) if tag > 15 else read(data, at + 1, I16)
        struct.kinds[number] = kind = tag & 15
        struct[number], at = (kind == TRUE, at) if kind in (TRUE, FALSE) else read(data, at, kind)
    return struct, at + 1


def encoded(value: Any, kind: int = STRUCT) -> bytes:
    if kind in (TRUE, FALSE):  # the field's kind holds it
        return b""
    if kind in (I16, I32, I64):
        return varint(value << 1 ^ value >> 63)
    if kind in (BYTE, DOUBLE, BINARY):
        return varint(len(value)) * (kind == BINARY) + bytes(value)
    if kind == LIST:
        kind, items = value
        head = bytes([min(len(items), 15) << 4 | kind]) + varint(len(items)) * (len(items) >= 15)
        return head + b"".join(encoded(each, kind) for each in items)
    parts, last = [], 0
    for number in sorted(value):
        kind, step, last = value.kinds[number], number - last, number
        parts += [bytes([step << 4 | kind]) if step < 16 else bytes([kind]) + encoded(number, I16)]
        parts += [encoded(value[number], kind)]
    return b"".join(parts) + b"\0"
