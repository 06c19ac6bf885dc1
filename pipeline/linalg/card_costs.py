"""What passes cost on a GPU. Nothing here needs one, since a cluster's client may have none."""

import math
from dataclasses import replace
from typing import Any

from pipeline.core.memory import Card, Footprint
from pipeline.kernels.device import PINNED_BYTES
from pipeline.linalg.card_keeping import packed_shape
from pipeline.linalg.panels import Panels
from pipeline.runtime.jobs import Job

SPEEDUP = 300  # of products, over the one core whose seconds the planner counts
SOLVING_GAIN = 5  # of the algebra between passes, whose time then goes to the copies around it
CELL_SECONDS = 2e-11  # of preparing one cell in one pass
_SENDING_SECONDS = 2e-10  # for a byte, most of it for the copy to pinned memory
_HOST_BYTES = 900_000_000  # of CuPy and CUDA's libraries, in each process
_CELL_BYTES = 40  # a tile as decoded, as prepared and as copied for a product, the one before it, and masks
_MOST_CELLS, _MOST_LINES = 2**28, 2**18


def tile_length(short: int, card: Card) -> int:
    """Each tile costs some fixed time in Python, so they are far larger than on the host."""
    cells = min(_MOST_CELLS, card.memory_bytes // (4 * _CELL_BYTES))
    return min(_MOST_LINES, max(8, cells // short))


def joined(panels: Panels, card: Card) -> Panels:
    """With the input on the GPU, a pass spends its time in Python, on each tile and task. So it takes few of both."""
    lines = _MOST_LINES if panels.packed and panels.wide else tile_length(panels.short, card)
    return replace(panels, joined_lines=lines) if panels.on_card else panels


def stored_bytes(panels: Panels) -> int:
    """Of the whole input, as it is sent and held."""
    return math.prod(packed_shape(panels.layout.fields[0])) if panels.holds_calls else panels.layout.nbytes


def sending_seconds(panels: Panels) -> float:
    return stored_bytes(panels) * _SENDING_SECONDS


def with_card(
    footprints: list[Footprint], passes: list[Job[Any]], panels: Panels, block_bytes: int, solver_bytes: int
) -> list[Footprint]:
    """Adds what CUDA takes on the host, and what these passes, the solver and a kept input take on the card."""
    task = max((_fold_bytes(job, panels) for job in passes if not job.scan.at_once), default=0)
    alone = max((_fold_bytes(job, panels) for job in passes if job.scan.at_once), default=0)
    kept = stored_bytes(panels) * panels.on_card + solver_bytes
    task = max(task, block_bytes)  # a block may pass through a copy on its way to being kept
    pinned = PINNED_BYTES + block_bytes // 8  # pinning a block's buffer touches its headroom
    on_host = [replace(f, resident=f.resident + _HOST_BYTES, task=f.task + pinned * bool(f.task)) for f in footprints]
    return [*(replace(each, card_task=task, card_shared=kept) for each in on_host), Footprint(card_shared=kept + alone)]


def _fold_bytes(job: Job[Any], panels: Panels) -> int:
    tiling = job.tiling  # type: ignore[attr-defined]
    lines, short = tiling.lines(), tiling.panels.short
    blocks = tiling.panels.copy_bytes if panels.on_card else 2 * job.scan.block_bytes
    # A product has as many columns as the job's shared arrays, which are of the short side's length.
    products = 2 * job.shared_bytes * lines // short
    return int(blocks + _CELL_BYTES * lines * short + products + 5 * job.partial_bytes + job.shared_bytes)
