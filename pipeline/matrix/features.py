"""What is known of each feature once it is prepared."""

from typing import NamedTuple

import numpy as np

from pipeline.core.boxes import Array
from pipeline.errors import SettingsError
from pipeline.prepare.regression import Coefficients

_EPSILON = np.finfo(float).eps


class Features(NamedTuple):
    """A prepared feature is `(centred - regression + restored) * factor`."""

    live: Array  # not missing throughout
    mean: Array
    std: Array  # of what the regression leaves; NaN where it was not needed
    divisor: Array
    weight: Array
    factor: Array  # 0 for a feature that takes no part
    restored: Array  # 0 unless `center` is off
    coefficients: Coefficients | None

    def table(self) -> Array:
        """The rows of `result.FeatureRows`."""
        baseline = self.mean - self.restored
        rows = [self.mean, self.std, self.divisor, self.weight, self.factor]
        if self.coefficients is None:
            rows += [baseline]
        else:
            rows += [self.coefficients.slope, *(baseline + self.coefficients.level)]
        return np.where(self.live, rows, np.nan)


def describe(
    *,
    live: Array,
    mean: Array,
    squares: Array | None,
    samples: int,
    weight: Array,
    coefficients: Coefficients | None,
    scale: str,
    center: bool,
    anomalies: bool,
) -> Features:
    if np.isnan(weight[live]).any():
        raise SettingsError("weights is NaN for a feature that has values. Give it a weight, or 0 to leave it out.")
    std = np.full(len(mean), np.nan) if squares is None else np.sqrt(np.maximum(squares, 0) / max(samples - 1, 1))
    # A feature that varies no more than the subtraction from it rounds is a constant.
    size = np.abs(mean) if coefficients is None else np.abs(mean) + 100 * np.abs(coefficients.level).max(axis=0)
    if coefficients is not None:
        size += 100 * np.abs(coefficients.slope)
    std[std <= 8 * _EPSILON * size] = 0
    divisor = np.ones(len(mean))
    if scale != "none":
        divisor = std if scale == "std" else np.sqrt(np.maximum(mean * (1 - mean / 2), 0))
    varies = live & (divisor != 0)
    divisor = np.where(varies, divisor, 1)
    restored = coefficients.anomaly_mean if anomalies and coefficients else mean
    factor = np.where(varies, weight / divisor, 0)
    return Features(live, mean, std, divisor, weight, factor, restored * (not center), coefficients)
