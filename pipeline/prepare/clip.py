"""The setting `clip`."""

import numpy as np

from pipeline.kernels.tile import Tile
from pipeline.prepare.step import Known, Step


class Clip(Step):
    """Cannot be undone, so a reconstruction is of the clipped data."""

    format_version, sparse_copies = 2, 5

    def __init__(self, limit: float) -> None:
        self.limit = limit

    def apply(self, tile: Tile, known: Known) -> None:
        tile.map(lambda values: np.clip(values, -self.limit, self.limit, out=values))
