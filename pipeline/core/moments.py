"""Statistics that merge: of two runs of samples, into that of both."""

from typing import NamedTuple, Self

import numpy as np

from pipeline.core.boxes import Array
from pipeline.core.records import record


@record
class Mean(NamedTuple):
    """Each feature's mean as `shift + offset`.

    The shift is a value from the data and the offset is of the size of the spread, so the difference of two
    means keeps its digits even where the mean is 1e10 standard deviations.
    """

    samples: Array
    shift: Array
    offset: Array

    @classmethod
    def of_nothing(cls, features: int) -> Self:
        return cls(np.zeros(features), np.zeros(features), np.zeros(features))

    @property
    def value(self) -> Array:
        value: Array = self.shift + self.offset
        return value

    def merge(self, other: "Mean") -> tuple["Mean", Array]:
        """The joint mean, and the one row that makes up the difference in scatter.

        The scatter of both parts about the joint mean is the scatter of each about its own, plus this row's
        outer product (Chan, Golub and LeVeque, 1979). So any solver can merge by taking in one more row.
        """
        samples = self.samples + other.samples
        share = other.samples / np.maximum(samples, 1)
        shift = np.where(self.samples > 0, self.shift, other.shift)
        step = (other.shift - shift) + (other.offset - self.offset)
        return Mean(samples, shift, self.offset + share * step), step * np.sqrt(self.samples * share)


@record
class Census(NamedTuple):
    """Where a matrix has values. Its lines run along the long side, and each has one entry per position.

    Lines and positions that are empty throughout form a mask. Any other missing entry is a scattered gap.
    """

    lines: int  # that hold any value
    seen: Array  # for each position: the lines with a value there
    absent_in: Array  # for each position: one such line without a value there, or -1

    @classmethod
    def of_nothing(cls, positions: int) -> Self:
        return cls(0, np.zeros(positions, np.int64), np.full(positions, -1))

    def merge(self, other: "Census") -> "Census":
        absent_in = np.where(self.absent_in < 0, other.absent_in, self.absent_in)
        return Census(self.lines + other.lines, self.seen + other.seen, absent_in)

    @property
    def live(self) -> Array:
        return self.seen > 0

    @property
    def complete(self) -> Array:
        complete: Array = self.live & (self.seen == self.lines)
        return complete

    @property
    def gaps(self) -> int:
        return int((self.lines - self.seen[self.live]).sum())

    def first_gap(self) -> tuple[int, int]:
        position = int(np.argmax(self.live & ~self.complete))
        return int(self.absent_in[position]), position
