"""A sparse matrix on the GPU, as it is stored."""

from typing import Any, NamedTuple

import cupy

from pipeline.kernels.cuda import sweeps
from pipeline.kernels.cuda.sweeps import Whole
from pipeline.kernels.cuda.transfer import upload

_LINE_THREADS = 1024  # as rows of a sweep, which gives them a 16th as many threads


class SentSparse(NamedTuple):
    """Its lines are the rows of CSR, or the columns of CSC."""

    values: Any
    places: Any
    starts: Any
    shape: tuple[int, int]
    line_axis: int

    @classmethod
    def of(cls, block: Any) -> "SentSparse":
        values, places, starts = map(upload, (block.data, block.indices, block.indptr))
        return cls(values, places, starts, block.shape, int(block.format == "csc"))

    @property
    def T(self) -> "SentSparse":
        return self._replace(shape=self.shape[::-1], line_axis=1 - self.line_axis)

    def dense(self, run: slice, axis: int, dtype: Any) -> Any:
        """A run of its rows or columns. Values that are stored twice add up, as in SciPy."""
        box = [run if each == axis else slice(0, size) for each, size in enumerate(self.shape)]
        lines, within = box[self.line_axis], box[1 - self.line_axis]
        out = cupy.zeros((lines.stop - lines.start, within.stop - within.start), dtype)
        sweeps.each(
            "for (count i = start + row; i < stop; i += rows) {"
            "  count place = places[i] - first;"
            "  if (0 <= place && place < size) atomicAdd(out + column * size + place, values[i]);"
            "}",
            sweeps.Extent((_LINE_THREADS, len(out)), (1, _LINE_THREADS)),
            start=self.starts[lines],
            stop=self.starts[lines.start + 1 : lines.stop + 1],
            out=Whole(out),
            first=within.start,
            size=out.shape[1],
            places=Whole(self.places),
            values=Whole(self.values),
        )
        return out.T if self.line_axis else out
