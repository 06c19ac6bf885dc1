"""The input, read once and kept in the GPU's memory as it is stored."""

from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.core.boxes import Array, Index
from pipeline.runtime.keeping import Kept, corner
from pipeline.sources import genotypes
from pipeline.sources.source import Field, PackedCalls, Reader


class KeptOnCard(Kept):
    """Its blocks stay on the GPU. It is filled and read only inside `using_card`."""

    cost = replace(Kept.cost, on_card=True)
    array: Any

    def allocate(self, field: Field) -> None:
        import cupy

        from pipeline.kernels.cuda.transfer import as_sent

        if field.density is None:
            self.array = cupy.empty(field.shape, as_sent(field.dtype))

    def fill(self, reader: Reader, index: Index, out: Array) -> None:
        from pipeline.kernels.cuda.blocks import send
        from pipeline.kernels.cuda.transfer import upload_to

        if self.array.size:
            upload_to(self.array[index], reader.read(index, out))
        else:
            self.blocks[corner(index)] = send(reader.read(index, out))


class CallsOnCard(KeptOnCard):
    """Genotypes with two bits a call. It is filled with whole variants, and read in any box."""

    is_packed = True

    def allocate(self, field: Field) -> None:
        import cupy

        self._samples = field.dims.index(genotypes.SAMPLE)
        self.array = cupy.empty(packed_shape(field), np.uint8)

    def fill_packed(self, reader: Reader, index: Index) -> None:
        from pipeline.kernels.cuda.calls import put_in_order

        put_in_order(self.array[index[1 - self._samples]], reader.read_packed(index))

    def read_packed(self, index: Index) -> PackedCalls:
        return PackedCalls(self.array[index[1 - self._samples]], np.r_[index[self._samples]])


def packed_shape(field: Field) -> tuple[int, int]:
    samples = field.dims.index(genotypes.SAMPLE)
    return field.shape[1 - samples], -(-field.shape[samples] // 4)
