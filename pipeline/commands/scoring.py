"""New data that has been matched to a result, and the projector that will give its scores."""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from pipeline.commands.baselines import baselines_for
from pipeline.commands.overlap import absent_gram, check_totals, report_genes
from pipeline.core.boxes import Array
from pipeline.core.names import BASELINE, MODE
from pipeline.core.progress import log
from pipeline.errors import SettingsError
from pipeline.labels.conforming import conform
from pipeline.labels.design import Design, design_for
from pipeline.labels.layout import Data
from pipeline.linalg.projector import Projector
from pipeline.linalg.stored import StoredModel
from pipeline.prepare.recipe import Recipe
from pipeline.settings import Settings
from pipeline.sources.source import Source
from pipeline.store.result import Result, check_names

WHITENED = "whitened"  # the attribute that marks such scores
SINGLE_FROM_BYTES = 100_000_000  # smaller data is projected in float64, whatever its type


@dataclass(frozen=True)
class Scoring:
    data: Data
    projector: Projector
    own: Design | None  # the new data's own climatology or trend, which its scores still have to lose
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
    divisor = _divisor(result, settings)[:modes]
    conformed = conform(source, result, settings, only_live)
    data = conformed.data
    check_names(data)
    for note in data.source.notes[len(source.notes) :]:
        log.info("%s", note)
    recipe, own, keeps_baseline = _recipe(data, result, settings)
    # Least squares, a rotation and the factors of shrinkage each make the leading scores depend on all the modes.
    is_joint = conformed.lacks_some or result.method or settings.correct_shrinkage
    if not is_joint and recipe.missing not in ("iterate", "project"):
        modes = modes or settings.modes
    leading = slice(0, modes or result.dataset.sizes[MODE])
    indexers = {**(conformed.present or {}), **({MODE: leading} if modes else {})}
    models = tuple(StoredModel.of(result, recipe, name, indexers, principal=True) for name in result.variables)
    if not keeps_baseline:
        models = tuple(replace(m, fields={k: v for k, v in m.fields.items() if k != BASELINE}) for m in models)
    variance = result.principal("explained_variance")[leading]
    shrinkage = np.append(result.info("shrinkage"), np.zeros(len(variance)))[leading]
    single = np.result_type(data.layout.dtype, np.float32) == np.float32 and data.layout.nbytes > SINGLE_FROM_BYTES
    single = single and not (recipe.design or own) and variance[0] < 1e4 * variance[-1]
    projector = Projector(data, models, recipe, np.dtype(np.float32 if single else float), shrinkage, conformed.flipped)
    projector.give_out(divisor)
    if own and recipe.missing not in ("error", "drop"):
        projector.mark_gaps()
    if conformed.lacks_some:
        projector.absent_gram = absent_gram(models)
    if conformed.absent_genes:
        are_rows = (settings if "transpose" in settings.model_fields_set else result.settings).transpose
        report_genes(conformed, projector.absent_gram, are_columns=source.kind == "table" and not are_rows)
    check_totals(conformed)
    labels = {MODE: result.dataset[MODE].variable.compute()[: len(divisor)], **data.labels(data.layout.sample_dims)}
    attrs = dict(result.dataset["scores"].attrs) if "scores" in result.dataset else {}
    if settings.whiten:
        attrs = {name: value for name, value in attrs.items() if name != "units"} | {WHITENED: 1}
    return Scoring(data, projector, own, labels, attrs)


def _divisor(result: Result, settings: Settings) -> Array:
    """Of each mode that is asked for."""
    variance = result.dataset["explained_variance"].to_numpy()
    if (settings.modes or 0) > len(variance):
        raise SettingsError(f"modes is {settings.modes:,}, but the result has only {len(variance):,}.")
    variance = variance[: settings.modes]
    if settings.whiten and not variance.all():
        raise SettingsError(
            f"Only the first {np.count_nonzero(variance):,} modes have any variance, so the others cannot be "
            "whitened. Give that count as modes."
        )
    return np.sqrt(variance) if settings.whiten else np.ones(len(variance))


def _recipe(data: Data, result: Result, settings: Settings) -> tuple[Recipe, Design | None, bool]:
    """What is replayed of the fit, what the new data then loses of its own, and whether the fit's baseline applies."""
    fitted, own = baselines_for(data, result, settings)
    missing = settings.missing if "missing" in settings.model_fields_set else fitted.missing
    design = design_for(data, fitted, result.info("regression"))
    recipe = Recipe.of(fitted.model_copy(update={"missing": missing}), design)
    if own and not recipe.is_linear:
        raise SettingsError(
            "The new data's own anomalies or trend need a fit whose steps after the anomalies are linear. Remove the "
            "new data's climatology first, and add the fit's."
        )
    return recipe, own, fitted.anomalies == result.settings.anomalies
