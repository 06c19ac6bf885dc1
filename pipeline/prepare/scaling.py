"""The settings `scale` and `weights`."""

from typing import Any

import numpy as np

from pipeline.core.names import MEAN, SCALE, STD, WEIGHT
from pipeline.prepare.step import AffineStep, Known


class Scale(AffineStep):
    """A feature whose divisor would be 0 gets the factor 0, and so takes no part."""

    gives = (SCALE,)

    def __init__(self, kind: str) -> None:
        self.kind, self.factor_is_learnt, self.keeps_units = kind, kind != "none", kind == "none"

    def _divisor(self, known: Known) -> Any:
        if self.kind == "binomial":
            return np.sqrt(np.maximum(known[MEAN] * (1 - known[MEAN] / 2), 0))
        return known[STD] if self.kind == "std" else 1.0

    def learn(self, known: Known, statistic: None) -> Known:
        divisor = self._divisor(known)
        return {SCALE: np.where(divisor == 0, 1, divisor)}

    def factor(self, known: Known) -> Any:
        divisor = self._divisor(known)
        return 1 / np.where(divisor == 0, np.inf, divisor)


class Weigh(AffineStep):
    def factor(self, known: Known) -> Any:
        return np.nan_to_num(known[WEIGHT])  # a weight may be NaN where the data is missing throughout
