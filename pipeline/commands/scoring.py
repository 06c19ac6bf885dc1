"""New data that has been matched to a result, and the projector that will give its scores."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pipeline.core.boxes import Array, whole
from pipeline.core.names import GROUP, MODE
from pipeline.core.progress import log
from pipeline.errors import SettingsError
from pipeline.labels.conforming import conform
from pipeline.labels.design import Design, design_for
from pipeline.labels.layout import Data
from pipeline.linalg.projector import Projector
from pipeline.linalg.stored import StoredModel
from pipeline.prepare import regression
from pipeline.prepare.recipe import Recipe
from pipeline.settings import Mathematics, Settings
from pipeline.sources.source import Source
from pipeline.store.result import Result, check_names


@dataclass(frozen=True)
class Scoring:
    data: Data
    projector: Projector
    own_climatology: Design | None
    labels: dict[str, xr.Variable]
    attrs: dict[str, Any]

    @property
    def dims(self) -> tuple[str, ...]:
        return (*self.data.layout.sample_dims, MODE)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.data.layout.score_dtype

    @property
    def dataset_attrs(self) -> dict[str, Any]:
        return {"multi_indexes": json.dumps(dict(self.data.source.multi_indexes))}


def scoring_of(
    source: Source, result: Result, settings: Settings, modes: int | None = None, only_live: bool = False
) -> Scoring:
    """`modes` keeps only so many leading modes, which must be principal ones. `only_live` is that of `conform`."""
    conformed = conform(source, result, settings, only_live)
    data, fitted = conformed.data, result.settings
    check_names(data)
    for note in data.source.notes[len(source.notes) :]:
        log.info("%s", note)
    missing = settings.missing if "missing" in settings.model_fields_set else fitted.missing
    own = design_for(data, Mathematics(anomalies=settings.anomalies, base_period=settings.base_period))
    if own and missing not in ("error", "drop"):
        raise SettingsError(
            f"anomalies in transform cannot be combined with missing: {missing}, whose fill comes from the "
            "fit. Use missing: drop or error."
        )
    leading = slice(0, modes or result.dataset.sizes[MODE])
    indexers = {**(conformed.present or {}), **({MODE: leading} if modes else {})}
    if own:  # the fit's climatology would only be removed again, and may lack these groups
        indexers[GROUP], fitted = slice(0, 1), fitted.model_copy(update={"anomalies": None, "base_period": None})
    recipe = Recipe.of(
        fitted.model_copy(update={"missing": missing}), design_for(data, fitted, result.info("regression"))
    )
    if own and not recipe.is_linear:
        raise SettingsError(
            "anomalies in transform needs a fit whose steps after the anomalies are linear. Remove the new data's "
            "climatology first, and add the fit's."
        )
    models = tuple(StoredModel.of(result, recipe, name, indexers, principal=True) for name in result.variables)
    variance = result.principal("explained_variance")[leading]
    shrinkage = np.append(result.info("shrinkage"), np.zeros(len(variance)))[leading]
    single = np.result_type(data.layout.dtype, np.float32) == np.float32 and data.layout.nbytes > 1e8
    dtype = np.dtype(
        np.float32 if single and recipe.design is None and variance[0] < 1e4 * variance[-1] else np.float64
    )
    projector = Projector(data, models, recipe, dtype, shrinkage, conformed.flipped)
    if conformed.lacks_some:
        slices = (model.read(box) for model in models for _, box in model.runs(whole(model.shape)))
        projector.absent_gram = np.eye(len(variance)) - sum(each.components.T @ each.components for each in slices)
    labels = {MODE: result.dataset[MODE].variable.compute()[leading], **data.labels(data.layout.sample_dims)}
    attrs = dict(result.dataset["scores"].attrs) if "scores" in result.dataset else {}
    return Scoring(data, projector, own, labels, attrs)


def remove_climatology(design: Design, scores: Array) -> Array:
    """Scoring is linear, so the anomalies' scores are the scores' anomalies."""
    lines = scores.reshape(-1, scores.shape[-1]).astype(float)
    rows = design.rows(whole(scores.shape[:-1]))
    fit = regression.solve(design, regression.Sums.of(rows, np.nan_to_num(lines), ~np.isnan(lines[:, 0])))
    regression.remove(rows, lines, fit.level - fit.anomaly_mean, fit.slope)
    return lines.reshape(scores.shape).astype(scores.dtype)
