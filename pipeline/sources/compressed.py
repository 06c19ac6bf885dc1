"""A compressed chunk's bytes: what they say of themselves, and decoding them where they lie."""

import os
from pathlib import Path

import numcodecs
import zstandard

from pipeline.core.boxes import Array
from pipeline.core.buffers import buffer_under


def decoded_size(codec: str, stored: Array) -> int | None:
    """The decoded size that the chunk's header states. Given too large a buffer, these codecs raise no error."""
    header = stored[:16].tobytes()
    if codec == "blosc":
        # Blosc trusts its header, and would read past the end of a truncated chunk.
        if len(header) < 16 or int.from_bytes(header[12:16], "little") > stored.size:
            raise ValueError("it is truncated")
        return int.from_bytes(header[4:8], "little")
    if codec == "zstd" and len(header) > 4:  # RFC 8878, section 3.1.1.1
        flags = header[4]
        single_segment = flags >> 5 & 1
        start, width = 6 - single_segment + (0, 1, 2, 4)[flags & 3], (single_segment, 2, 4, 8)[flags >> 6]
        return int.from_bytes(header[start : start + width], "little") + 256 * (width == 2) if width else None
    return None


def is_one_frame(stored: Array) -> bool:
    """Of Zstandard, to its last byte. A stream would take a frame that is cut short, and not check its sum."""
    try:
        end, has_sum = (
            zstandard.frame_header_size(stored.data),
            zstandard.get_frame_parameters(stored.data).has_checksum,
        )
    except zstandard.ZstdError:
        return False
    # RFC 8878, section 3.1.1.2. Empty blocks are legal, but a run of zeros is damage, and slow to walk.
    while header := int.from_bytes(stored.data[end : end + 3], "little"):
        end += 3 + (1 if header >> 1 & 3 == 1 else header >> 3)
        if header & 1:
            return bool(end + 4 * has_sum == stored.size)
    return False


def decode_in_place(path: Path, out: Array) -> bool:
    """Read a file of Zstandard into the end of `out`, and decode it from there. That spares a second buffer as large.

    `out` must lie in one of this thread's buffers, since a margin after it is borrowed. If that is too narrow,
    Zstandard fails before it overwrites its input. False, for that or any other fault, leaves `out` undefined.
    """
    if (memory := buffer_under(out)) is None or not out.flags.c_contiguous:
        return False
    start = out.ctypes.data - memory.ctypes.data
    room = memory[start : start + out.nbytes + zstandard.BLOCKSIZE_MAX + out.nbytes // 256]
    target, borrowed = room[: out.nbytes], room[out.nbytes :].copy()
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            stored = room[max(len(room) - size, 0) :]
            if file.readinto(stored.data) != size or decoded_size("zstd", stored) != out.nbytes:
                return False
        numcodecs.Zstd().decode(stored, target)
    except (FileNotFoundError, RuntimeError, ValueError):
        return False
    finally:
        room[out.nbytes :] = borrowed
    return True
