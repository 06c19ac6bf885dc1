"""A transform that is ready to run: the conformed data and its projector."""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from pipeline.applying.projector import Projector, VariableModel
from pipeline.core.boxes import Array, whole
from pipeline.core.names import MODE
from pipeline.errors import SettingsError
from pipeline.labels.conforming import conform
from pipeline.labels.design import Design, design_for
from pipeline.labels.layout import Data
from pipeline.prepare import filling, regression
from pipeline.runtime.jobs import Scan
from pipeline.settings import Mathematics, Settings
from pipeline.sources.source import Source
from pipeline.store.result import Result, check_names

_TILE_WORK = 60_000_000


@dataclass(frozen=True)
class Projection:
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
    def model_bytes(self) -> int:
        return sum(model.nbytes for model in self.projector.models)

    @property
    def dataset_attrs(self) -> dict[str, Any]:
        return {"multi_indexes": json.dumps(dict(self.data.source.multi_indexes))}

    def fold_bytes(self, scan: Scan, rows: int) -> int:
        """Of one thread that projects this scan's blocks, which have up to this many samples."""
        projector = self.projector
        tile = min(_TILE_WORK, 24 * max(part.grid.cells for part in scan.parts))
        tile += filling.WORK_BYTES * (projector.missing == "iterate")
        reshaped = scan.block_bytes * any(len(f.dims) > 2 or f.density is not None for f, _ in scan.parts)
        model = max(model.read_bytes for model in projector.models)
        return scan.read_bytes + reshaped + tile + model + 4 * 8 * rows * projector.width


def unmixing_of(result: Result) -> Array | None:
    """U of a rotated result: its components @ U are the principal ones, and their scores @ U.T are its own."""
    return np.linalg.inv(result.state["mixing"].to_numpy()) if "rotation" in result.dataset.attrs else None


def prepare(source: Source, result: Result, settings: Settings, modes: int | None = None) -> Projection:
    """`modes` keeps only so many leading modes, which must not be rotated."""
    conformed = conform(source, result, settings)
    data, fitted = conformed.data, result.settings
    check_names(data)
    missing = settings.missing if "missing" in settings.model_fields_set else fitted.missing
    own = design_for(data, Mathematics(anomalies=settings.anomalies, base_period=settings.base_period))
    if own and missing in ("mean", "iterate"):
        raise SettingsError(
            f"anomalies in transform cannot be combined with missing: {missing}, whose fill comes from the "
            "fit. Use missing: drop or error."
        )
    leading, unmixing = slice(0, modes or result.dataset.sizes[MODE]), unmixing_of(result)
    indexers = {**(conformed.present or {}), **({MODE: leading} if modes else {})}
    models = tuple(replace(VariableModel.of(result, name, indexers), unmixing=unmixing) for name in result.variables)
    if own:  # the fit's climatology would only be removed again, and may lack these groups
        models = tuple(
            replace(each, baseline=each.baseline.isel({each.baseline.dims[0]: slice(0, 1)})) for each in models
        )
        fitted = fitted.model_copy(update={"anomalies": None, "base_period": None})
    design = design_for(data, fitted, result.info("regression"))
    principal = result.dataset["explained_variance"] if unmixing is None else result.state["explained_variance"]
    variance = principal.to_numpy()[leading]
    shrinkage = np.append(result.info("shrinkage"), np.zeros(len(variance)))[leading]
    single = np.result_type(data.layout.dtype, np.float32) == np.float32 and data.layout.nbytes > 1e8
    dtype = np.dtype(np.float32 if single and design is None and variance[0] < 1e4 * variance[-1] else np.float64)
    projector = Projector(
        data, models, design, missing, fitted.scale == "binomial", dtype, shrinkage, conformed.flipped
    )
    if conformed.present:
        slices = (model.read(box) for model in models for _, box in model.runs(whole(model.mean.shape)))
        projector.absent_gram = np.eye(len(variance)) - sum(each.components.T @ each.components for each in slices)
    labels = {MODE: result.dataset[MODE].variable.compute()[leading], **data.labels(data.layout.sample_dims)}
    attrs = dict(result.dataset["scores"].attrs) if "scores" in result.dataset else {}
    return Projection(data, projector, own, labels, attrs)


def remove_climatology(design: Design, scores: Array) -> Array:
    """Projection is linear, so the anomalies' scores are the scores' anomalies."""
    lines = scores.reshape(-1, scores.shape[-1]).astype(float)
    rows = design.rows(whole(scores.shape[:-1]))
    fit = regression.solve(design, regression.sums_of(rows, np.nan_to_num(lines), ~np.isnan(lines[:, 0])))
    regression.remove(rows, lines, fit.level - fit.anomaly_mean, fit.slope)
    return lines.reshape(scores.shape).astype(scores.dtype)
