"""The reads of a fit that come before its matrix: they decide the features that it has, and the samples' sizes."""

from dataclasses import replace

import numpy as np

from pipeline.core.boxes import whole
from pipeline.core.progress import log
from pipeline.errors import InputError
from pipeline.labels.statement import Statement, as_text
from pipeline.linalg import planner
from pipeline.linalg.picking import Picked
from pipeline.linalg.routes import Problem, Route
from pipeline.linalg.screening import Screened, removed_text, without
from pipeline.linalg.surveying import Surveyed
from pipeline.prepare.recipe import Recipe
from pipeline.runtime.scheduling import Runtime


def filtered(route: Route, runtime: Runtime) -> tuple[Route, Statement]:
    """The route with all that they found, and that in words."""
    if not route.filters:
        return route, []
    problem, layout, lines = route.problem, route.problem.data.layout, []
    screened = route.screening.run(runtime) if route.screening else Screened(np.ones(layout.n_features, bool), {})
    surveyed = route.survey.run(runtime)
    if surveyed.sizes is not None:
        problem = _with_sizes(problem, surveyed)
    if route.problem.settings.normalize == "total":
        lines.append(("normalized", f"to the median total, {problem.settings.normalize:,g}"))
    if problem.settings.top_features:
        boxes = (whole(layout.feature_shape(field)) for field in layout.fields)
        unmasked = np.concatenate([problem.weights.kept(part, box) for part, box in enumerate(boxes)])
        screened = without(screened, ~surveyed.top(screened.kept & unmasked, problem.settings), "top_features")
        stored = surveyed.moments[2, screened.kept].sum()
        problem = replace(problem, picked=Picked.of(problem.data, np.flatnonzero(screened.kept), stored))
    if screened.removed:
        lines.append(("filters", removed_text(screened)))
        problem = replace(problem, weights=problem.weights.keeping(screened.kept, layout))
    if lines:
        log.info("%s", as_text(lines))
    if not (problem.picked or route.problem.picked):
        return replace(route, problem=problem), lines
    route = planner.again(route, problem, runtime.budget)
    runtime.threads = route.folds(runtime.budget)
    return route, lines


def _with_sizes(problem: Problem, surveyed: Surveyed) -> Problem:
    if not np.any(surveyed.sizes):
        raise InputError(f"Every value of {problem.data.source.name} is 0 or missing.")
    settings = problem.settings
    if settings.normalize == "total":
        settings = settings.model_copy(update={"normalize": surveyed.median})
    recipe = replace(Recipe.of(settings, problem.recipe.design), sizes=surveyed.sizes)
    return replace(problem, settings=settings, recipe=recipe)
