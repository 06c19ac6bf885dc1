"""A look at the first values that a fit reads, for a number that usually stands for a gap but is not marked as one."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.core.boxes import Grid
from pipeline.runtime.jobs import Block, Job

_GAP_CODES = (-999.0, -9999.0, -99999.0, -999.9, -999.99, -99.9, -99.99, -32767.0, -32768.0, 9999.0, 99999.0)
_HUGE = 9e19  # 1e20, 9.97e36, -9.99e33 and the like
_CELLS = 100_000

Doubts = tuple[str, ...]


class Glancing(Job[tuple[Any, Doubts]]):
    """Runs another pass, and looks at each variable's first block on the way, so that nothing more is read."""

    def __init__(self, job: Job[Any]) -> None:
        self.scan, self.partial_bytes = job.scan, job.partial_bytes
        self.job = copy.copy(job)
        self.job.scan = replace(job.scan, parts=())  # its readers may hold data, which must not travel twice

    def fold(self, reads: Iterator[tuple[int, list[Block]]]) -> tuple[Any, Doubts]:
        doubts: list[str] = []

        def passing() -> Iterator[tuple[int, list[Block]]]:
            for number, blocks in reads:
                for part, place, _, values in blocks:
                    if not any(place) and hasattr(values, "strides"):  # a dense array, here or on a GPU
                        doubts.extend(doubts_of(self.scan.parts[part].field.name, values))
                yield number, blocks

        return self.job.fold(passing()), tuple(doubts)

    def merge(self, first: tuple[Any, Doubts], second: tuple[Any, Doubts]) -> tuple[Any, Doubts]:
        return self.job.merge(first[0], second[0]), first[1] + second[1]

    def absorb(self, total: tuple[Any, Doubts], partial: tuple[Any, Doubts]) -> tuple[Any, Doubts]:
        return self.job.absorb(total[0], partial[0]), total[1] + partial[1]


def doubts_of(name: str, block: Any) -> Iterator[str]:
    some = block[Grid.of_cells(block.shape, _CELLS).box(0)]
    some = some if isinstance(some, np.ndarray) else some.get()
    values, counts = np.unique(some[np.isfinite(some)].astype(float), return_counts=True)
    if len(values) == 4 and values.tolist() in ([-1, 0, 1, 2], [-9, 0, 1, 2]) and 2 * counts[0] < counts[2]:
        yield (
            f"{name!r} looks like genotypes with {values[0]:g} for a missing call, but that counts as a number. "
            "Under scale: binomial a negative value is a gap. Otherwise make it NaN."
        )
    for code, others in ((values[0], values[1:]), (values[-1], values[:-1])) if len(values) > 10 else ():
        usual = np.isclose(code, _GAP_CODES, rtol=1e-6).any() or abs(code) > max(_HUGE, 1e6 * np.abs(others).max())
        if usual and np.abs(others - code).min() > np.ptp(others) / 2:
            yield (
                f"{name!r} holds {code:g}, far from its other values, and nothing marks that as a gap, so it counts "
                "as a number. If it is a gap, make it NaN or declare it as the _FillValue."
            )
