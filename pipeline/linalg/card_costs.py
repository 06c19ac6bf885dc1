"""What passes cost on a GPU. Nothing here needs one, since a cluster's client may have none."""

import math
from typing import Any

from pipeline.core.memory import Card
from pipeline.linalg.panels import Panels
from pipeline.runtime.jobs import Job, Scan

# Planning counts the seconds of one core. A card is taken to work beside 16 of them, and to match 40 for each.
SPEEDUP = 40
HOST_BYTES = 900_000_000  # of CuPy and CUDA's libraries, in each process
PINNED_BYTES = 2**23  # of each thread that sends blocks
_TILE_CELLS = 2**25  # each tile costs some fixed time in Python, so they are far larger than on the host
_CELL_BYTES = 40  # a tile as decoded, as prepared and as copied for a product, the one before it, and masks
_SECONDS_PER_BYTE = 4e-10  # of copying a byte to the card


def tile_length(short: int) -> int:
    return max(8, _TILE_CELLS // short)


def is_packed(panels: Panels, scan: Scan) -> bool:
    """Whether its blocks are sent as genotypes of two bits."""
    field = scan.parts[0].field
    return len(scan.parts) == 1 and field.reader.is_packed and len(panels.layout.sample_dims) == 1


def stored_bytes(panels: Panels) -> int:
    """Of the whole input, as the card holds it."""
    return panels.long * math.ceil(panels.short / 4) if is_packed(panels, panels.scan) else panels.scan.nbytes


def fold_bytes(job: Job[Any]) -> int:
    """Of the card's memory, for one fold of a pass over tiles."""
    tiling = job.tiling  # type: ignore[attr-defined]
    cells = tiling.length * tiling.panels.short
    # A product has up to as many columns as the job's shared arrays, which are of the short side's length.
    products = 2 * job.shared_bytes * tiling.length // tiling.panels.short
    return int(2 * job.scan.block_bytes + _CELL_BYTES * cells + products + 5 * job.partial_bytes + job.shared_bytes)


def read_seconds(panels: Panels, card: Card, sweeps: int) -> float:
    """Of all sweeps. Blocks that stay on the card are read once; half of its memory is taken to be free for them."""
    size = stored_bytes(panels)
    decoding = size * _SECONDS_PER_BYTE if is_packed(panels, panels.scan) else panels.scan.read_seconds
    evicted = max(0, 1 - card.memory_bytes / 2 / max(size, 1))
    return (decoding + size * _SECONDS_PER_BYTE) * (1 + (sweeps - 1) * evicted)
