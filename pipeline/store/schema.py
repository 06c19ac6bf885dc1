"""What a result holds for each feature, by name. docs/result.md describes the format."""

from collections.abc import Iterable, Mapping
from itertools import accumulate

from pipeline.core.boxes import Array

NEWEST_FORMAT = 2  # a result gets the lowest version whose readers know all of its steps
ROW = "table row"


def suffixed(name: str, variable: str, variables: Iterable[str]) -> str:
    """The name of something over one variable's features."""
    return f"{name}_{variable}" if len(list(variables)) > 1 else name


class FeatureTable:
    """The components and all else that lies over the features, as the rows of one array, so that one pass writes it."""

    def __init__(self, modes: int, statistics: Mapping[str, int]) -> None:
        heights = {"components": modes, **statistics}
        ends = list(accumulate(heights.values(), initial=0))
        self.modes, self.height = modes, ends[-1]
        self.rows = dict(zip(heights, map(slice, ends, ends[1:]), strict=True))

    def fill(self, table: Array, columns: Array | slice, values: Mapping[str, Array]) -> None:
        for name, rows in self.rows.items():
            table[rows, columns] = values[name]
