"""`anomalies` and `detrend` in a transform: whose climatology and trend the new data loses."""

from typing import Any, NamedTuple

import numpy as np

from pipeline.core.boxes import Array, whole
from pipeline.errors import InputError, SettingsError
from pipeline.kernels.dense import remove_fit
from pipeline.labels.design import Design, dates_of, design_for, members_of
from pipeline.labels.layout import Data
from pipeline.prepare import regression
from pipeline.settings import TREND_SOURCES, Mathematics, Settings
from pipeline.store.result import Result


class Baselines(NamedTuple):
    fitted: Mathematics  # the fit's settings, without the terms that are not replayed
    own: Design | None  # what is then fitted to the new data's scores, and removed from them


def baselines_for(data: Data, result: Result, settings: Settings) -> Baselines:
    fitted = result.settings
    trend = settings.detrend if "detrend" in settings.model_fields_set else "fit"
    if trend not in TREND_SOURCES:
        raise SettingsError(
            "In transform, detrend says whose trend is removed. Give fit, own (the new data's, of the fit's degree) "
            "or none."
        )
    key, climatology = None, settings.anomalies or "fit"
    if climatology not in TREND_SOURCES or climatology in data.labels(data.layout.sample_dims):
        key, climatology = climatology, "named"
    elif climatology == "own":
        key = fitted.anomalies
    if settings.base_period and not key:
        raise SettingsError("base_period is that of the new data's own climatology. Give anomalies, such as month.")

    dropped: dict[str, Any] = {} if trend == "fit" else {"detrend": False}
    dropped |= {} if climatology == "fit" else {"anomalies": None, "base_period": None}
    by_member = "own" in (trend, climatology)  # a named climatology alone is that of all the members together
    asked = Mathematics.model_construct(  # a fit could not ask for each member's mean alone
        anomalies=key,
        base_period=settings.base_period,
        detrend=trend == "own" and (fitted.detrend or True),
        within=_members(data, result) if by_member else None,
    )
    own = design_for(data, asked)
    if by_member:
        own = own or Design(data.layout.sample_dims)  # the mean alone
        if data.layout.n_samples <= own.groups + own.slopes:
            raise InputError(
                f"The new data has too few samples ({data.layout.n_samples:,}) for a climatology or trend of its own: "
                "all its scores would be 0. Give a longer record, or use fit."
            )
    return Baselines(fitted.model_copy(update=dropped), own)


def _members(data: Data, result: Result) -> tuple[str, ...] | None:
    """The dimensions beside time. Where none is time, those that the fit's samples did not have."""
    dims = data.layout.sample_dims
    if dates_of(data) or not set(result.sample_dims) < set(dims):
        return members_of(data)
    return tuple(dim for dim in dims if dim not in result.sample_dims)


def remove_own(design: Design, scores: Array, gaps_marked: bool) -> Array:
    """Scoring is linear, so the anomalies' scores are the scores' anomalies. With gaps, only if they never move."""
    rows = design.rows(whole(scores.shape[:-1]))
    if gaps_marked:
        scores, marks = scores[..., :-1], scores[..., -1].ravel()
        if any(len(np.unique(marks[own][~np.isnan(marks[own])])) > 1 for _, own in rows.by_member()):
            raise InputError(
                "The new data's own anomalies or trend need gaps that stay in the same places, as land does, and its "
                "gaps change from sample to sample. Use missing: drop, fit with a mask that leaves those features "
                "out, or fill them first."
            )
    lines = scores.reshape(-1, scores.shape[-1]).astype(float)
    fit = regression.solve(design, regression.Sums.of(rows, np.nan_to_num(lines), ~np.isnan(lines[:, 0])))
    remove_fit(rows, lines, fit.level - fit.anomaly_mean, fit.slope)
    return lines.reshape(scores.shape).astype(scores.dtype)
