"""`correct_shrinkage`: the factors that a result implies, and the warnings that go with them."""

import warnings
from collections.abc import Sequence

import numpy as np

from pipeline.commands.newcomers import count_fitted
from pipeline.commands.scoring import Scoring
from pipeline.core.boxes import Array, whole
from pipeline.core.names import RECENTRED_STD, STD
from pipeline.core.progress import log
from pipeline.errors import PipelineWarning, listing
from pipeline.linalg import shrinkage
from pipeline.linalg.stored import StoredModel
from pipeline.prepare.recipe import Recipe
from pipeline.settings import Settings
from pipeline.store.result import Result

_LARGE = 0.9  # a smaller ratio draws a warning


def treat_shrinkage(scoring: Scoring, result: Result, settings: Settings) -> None:
    """Have the projector correct it, or else warn if it is large. `correct_shrinkage: false` asks for neither."""
    if settings.correct_shrinkage:
        _correct(scoring, result, settings)
    elif "correct_shrinkage" not in settings.model_fields_set and (
        result.dataset.attrs["kind"] == "genotypes" or result.settings.scale == "binomial"
    ):
        # In other data, such as maps, the noise is seldom independent, so the estimate would raise false alarms.
        _warn_if_large(scoring, result, settings)


def _correct(scoring: Scoring, result: Result, settings: Settings) -> None:
    real = _estimate(result).real
    for _ in range(2):  # the count depends on which modes are real, and those on the count
        assumed = real
        ratio, real = _estimate(result, _effective_features(result, scoring.projector.recipe, assumed))
        if (real == assumed).all():
            break
    scoring.projector.gain = 1 / ratio
    log.info("To correct the shrinkage, the principal modes are multiplied by %s.", _figures(1 / ratio))
    if not real.all():
        log.info("From mode %d on, they cannot be told from noise, so they say little of new samples.", real.sum() + 1)
    if fitted := count_fitted(scoring.data, result, settings):
        _warn(
            f"{fitted:,} of the {scoring.data.layout.n_samples:,} samples were in the fit, to judge by their labels "
            "or their file. Those do not shrink, so correct_shrinkage makes their scores too large. Leave them out "
            "with select, and take their scores from the result."
        )


def _warn_if_large(scoring: Scoring, result: Result, settings: Settings) -> None:
    ratio, real = _estimate(result)
    modes, count = np.flatnonzero(real & (ratio < _LARGE)), scoring.data.layout.n_samples
    fitted = count_fitted(scoring.data, result, settings, dropped_too=True) if len(modes) else None
    if fitted is not None and fitted < count:
        _warn(
            f"Samples that were not in the fit shrink towards 0: to about "
            f"{_figures(ratio[modes])} of the fitted samples' scale on mode{'s' * (len(modes) > 1)} "
            f"{listing(modes + 1)}. Set correct_shrinkage (--correct-shrinkage) for them, or set it to false."
        )


def _estimate(result: Result, features: float | None = None) -> shrinkage.Shrinkage:
    attrs, total = result.dataset.attrs, float(result.dataset["total_variance"])
    variances = result.principal("explained_variance")
    return shrinkage.estimate(variances, total, attrs["n_samples"], features or attrs["n_features"])


def _effective_features(result: Result, recipe: Recipe, real: Array) -> float | None:
    """The count of equally noisy features that would spread the eigenvalues as these do. None if there is no noise.

    The method assumes equal noise, which weights, constants and the lack of a scale all break.
    """
    variances, sums = result.principal("explained_variance") * real, np.zeros(2)
    for variable in result.variables:
        model = StoredModel.of(result, recipe, variable, {}, principal=True)
        for _, box in model.runs(whole(model.shape)):
            _, components, known = model.read(box)
            offset, factor = recipe.tail_as_one(known)
            prepared = (known[RECENTRED_STD if RECENTRED_STD in known else STD] ** 2 + offset**2) * factor**2
            noise = np.maximum(prepared - components**2 @ variances, 0) / float(result.dataset["total_variance"])
            sums += noise.sum(), noise @ noise
    return float(sums[0] ** 2 / sums[1]) if sums[0] > 1e-9 else None


def _figures(values: Sequence[float] | Array) -> str:
    return listing(f"{each:.2f}" for each in values)


def _warn(message: str) -> None:
    warnings.warn(message, PipelineWarning, stacklevel=7)
