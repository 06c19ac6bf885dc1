"""Brings the blocks of a pass to the GPU, unless they are still there from an earlier one."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from pipeline.core.boxes import even_slices
from pipeline.core.buffers import hold_buffers
from pipeline.core.memory import Budget
from pipeline.errors import ResourceError, require
from pipeline.linalg import card_costs
from pipeline.linalg.panels import Panels
from pipeline.runtime.cards import kept_blocks
from pipeline.runtime.jobs import Block, Feed, Job, Partial, Read, Scan

_FOLDS = 2  # in each process, so that the GPU works on one's tile while the other prepares its own


@dataclass(frozen=True)
class CardFeed(Feed):
    """A read's first block gets the whole panel as its values, as a `CudaBlock`."""

    panels: Panels  # without their readers
    fit: str  # tells its blocks from those of other fits
    room: int  # for the blocks that stay, in bytes
    folds: int  # of the whole pass; 0 keeps the scan's own segments
    readers: int  # threads of one fold

    @classmethod
    def of(cls, job: Job[Any], panels: Panels, fit: str, budget: Budget, threads: int) -> "CardFeed":
        """A step of an iteration takes a GPU less time than the host takes to merge many partials. So it is cut into
        few segments, and each of these reads with several threads."""
        assert budget.card is not None
        folds = min(_FOLDS, threads) * job.repeats
        room = budget.card.memory_bytes - threads * card_costs.fold_bytes(job)
        readers = threads // folds if folds else 1
        return cls(panels.without_readers(), fit, room, folds * max(1, budget.workers), readers)

    def segments(self, scan: Scan, partial_bytes: int) -> list[range]:
        if not self.folds:
            return scan.segments(partial_bytes)
        return [range(run.start, run.stop) for run in even_slices(scan.count, -(-scan.count // self.folds))]

    def fold(self, job: Job[Partial], segment: range, read: Read, check: Callable[[], None]) -> Partial:
        cupy = require("cupy", "cuda")
        kept_blocks.make_room(self.room)

        def fetch(number: int) -> tuple[int, list[Block]]:
            check()
            part, place = job.scan.places(number)[0]
            block = Block(part, place, job.scan.parts[part].grid.box_at(place), kept_blocks.get(self.fit, number))
            return number, [block if block.values else block._replace(values=self._send(job.scan, number, block, read))]

        remote = any(part.field.reader.cost.remote for part in job.scan.parts)
        try:
            if len(segment) == 1 or (self.readers == 1 and not remote):
                return job.fold(map(fetch, segment))
            with closing(_ahead(fetch, segment, self.readers)) as reads:
                return job.fold(reads)
        except cupy.cuda.memory.OutOfMemoryError:
            raise ResourceError(
                "The GPU ran out of memory, perhaps because another program took some. Run this again, or use "
                "device: cpu."
            ) from None

    def _send(self, scan: Scan, number: int, first: Block, read: Read) -> Any:
        from pipeline.kernels.cuda.blocks import send

        field, matrix = scan.parts[first.part].field, None
        if card_costs.is_packed(self.panels, scan):
            matrix = field.reader.read_packed(first.box)
            matrix = matrix if field.dims[0] in self.panels.layout.sample_dims else matrix.T
        block = send(matrix or self.panels.as_matrix(read(number)[1]), by_rows=not self.panels.wide)
        kept_blocks.offer(self.fit, number, block, self.room)
        return block


def _ahead(fetch: Read, segment: range, threads: int) -> Generator[tuple[int, list[Block]], None, None]:
    """In order, while the threads fetch the next ones."""
    pending: deque[Future[tuple[int, list[Block]]]] = deque()
    with ThreadPoolExecutor(threads, initializer=hold_buffers) as pool:
        for number in segment:
            pending.append(pool.submit(fetch, number))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
