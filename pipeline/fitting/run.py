"""A fit, from settings to a result."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from pipeline.core import memory, records
from pipeline.core.location import storage_errors
from pipeline.core.memory import Budget
from pipeline.core.names import MODE, STATE
from pipeline.core.progress import log
from pipeline.errors import InputError, SettingsError, listing
from pipeline.fitting import summary, updates
from pipeline.fitting.decomposition import Outcome, decompose
from pipeline.fitting.finishing import Modes, finish_tall, finish_wide, rule_signs, tall_components
from pipeline.labels.conforming import conform, open_like
from pipeline.labels.layout import Data, arrange
from pipeline.labels.weights import digest_of
from pipeline.linalg import planner
from pipeline.linalg.operator import Matrix, Recipe
from pipeline.linalg.panels import restage
from pipeline.linalg.planner import Problem, Route
from pipeline.linalg.tall import TallMatrix
from pipeline.linalg.wide import WideMatrix
from pipeline.plans import Plan
from pipeline.runtime import budget_for, machine
from pipeline.runtime.datasets import MemoryOutput, Output, StoreOutput, label_phase
from pipeline.session import Session, open_session
from pipeline.settings import Settings
from pipeline.solvers.base import Target
from pipeline.sources import open_input
from pipeline.store.result import Result, check_names, labels_of, open_result
from pipeline.store.workspace import Workspace


def plan(settings: Settings) -> Plan:
    source, caveats = open_input(settings), []
    if source.stage and settings.select:  # the samples' labels are unread, so rules on them cannot be judged
        dims = source.sample_dims or ["sample"]
        kept = {key: rule for key, rule in settings.select.items() if not updates.is_over_samples(key, source, dims)}
        caveats = ["all rows are counted; select applies once they are read"] * (kept != settings.select)
        settings = settings.model_copy(update={"select": kept})
    with storage_errors():
        data, workspace = arrange(source, settings), Workspace(settings)
        route, made = _choose(data, settings, workspace, budget_for(settings))
    notes = (*source.notes, *data.extents(list(settings.select or ())), *caveats, *made.notes)
    if shortage := workspace.shortage(made.scratch_bytes, route.problem.output_bytes(route.modes)):
        notes = (*notes, shortage)
    return replace(made, estimate=source.stage is not None, notes=notes)


def _choose(
    data: Data, settings: Settings, workspace: Workspace, budget: Budget, parent: Result | None = None
) -> tuple[Route, Plan]:
    check_names(data)
    labels = label_phase(labels_of(data, settings.scores), in_memory=not settings.output)
    recipe = Recipe.of(data, settings, updates.weights_of(parent) if parent else None)
    # A cluster's workers share the client's temporary folder only by luck.
    has_scratch = bool(settings.output or settings.scratch or not budget.workers) and workspace.scratch_root.is_local
    problem = Problem(
        layout=data.layout,
        recipe=recipe,
        settings=settings,
        scratch=workspace.spools / "input",
        labels=labels,
        earlier_samples=parent.dataset.attrs["n_samples"] if parent else 0,
        cache_bytes=machine.memory_bytes() // 2 * has_scratch,
        scratch_fits=lambda size: workspace.shortage(size, 0) is None,
    )
    return planner.choose(problem, budget)


def fit(settings: Settings) -> Result:
    source = open_input(settings)
    with open_session(source, settings, _work(settings)) as session:
        if session.workspace.is_published:
            return published(session, settings)
        return run(session, arrange(session.source, settings), settings)


def _work(settings: Settings) -> str:
    """The mathematics, with the contents of whatever the settings only point to."""
    return records.digest(("fit", json.dumps(settings.saved()), digest_of(settings.weights)))


def update(parent: Result, given: Settings) -> Result:
    if "seen" not in parent.dataset.attrs:
        raise SettingsError("This result keeps no moments, so it cannot be updated. Fit it with updatable: true.")
    source = open_like(parent, given)
    work = json.dumps(["update", parent.dataset.attrs["id"], given.saved()])
    # The parent may be replaced in place, since it is read before anything is published.
    place = Workspace(given).output
    apart = (
        [parent.location]
        if parent.location and not (place and place.holds(parent.location) and parent.location.holds(place))
        else []
    )
    with open_session(source, given, work, apart) as session:
        given = updates.with_fitted_seasons(given, parent, session.source)
        settings = updates.settings_for(parent, given)
        if session.workspace.is_published:
            return published(session, settings)
        conformed = conform(session.source, parent, given)
        if conformed.present or conformed.flipped is not None:
            raise InputError("An update needs the fit's own features, all of them and coded alike.")
        if (dims := conformed.data.layout.sample_dims) != parent.sample_dims:
            raise InputError(
                f"An update needs the fit's sample dimensions ({listing(parent.sample_dims)}), and the new data has "
                f"({listing(dims)}). Give a single sample as a list of one, and select from any further dimension."
            )
        return run(session, updates.with_fitted_features(conformed.data, parent), settings, parent)


def published(session: Session, settings: Settings) -> Result:
    assert session.workspace.output is not None
    result = open_result(session.workspace.output)
    summary.warn_of_misses(result.dataset, settings.tolerance, "", None)
    return result


def run(session: Session, data: Data, settings: Settings, parent: Result | None = None) -> Result:
    """With a `parent`, the data's moments are merged into its."""
    runtime = session.runtime
    for line in data.extents(list(settings.select or ())):
        log.info("%s", line)
    route, made = _choose(data, settings, session.workspace, runtime.budget, parent)
    seen = updates.seen_after(parent, data, session) if settings.updatable else None
    cut = f"{route.solver} {route.stored.wide} {route.restaged} {data.source.selection}"
    output = session.start(cut, made.scratch_bytes, route.problem.output_bytes(route.modes))
    log.info("%s samples × %s features, through %s", f"{made.n_samples:,}", f"{made.n_features:,}", made.solver)

    runtime.threads = made.threads
    panels = restage(route.stored, session.workspace.spools / "input", runtime) if route.restaged else route.stored
    matrix: Matrix[Any] = (WideMatrix if panels.wide else TallMatrix)(data, panels, route.problem.recipe, runtime)
    if isinstance(matrix, TallMatrix):
        matrix.keeps_moments = settings.updatable
        if parent is not None:
            matrix.continue_from(updates.moments_of(parent))
    outcome = decompose(matrix, route, Target(settings.n_components, settings.tolerance, settings.seed))
    if parent is not None and matrix.n_samples == parent.dataset.attrs["n_samples"]:
        raise InputError(
            f"Every sample of {data.source.name} is empty, or has gaps and is dropped, so there is nothing to add. "
            "Check that it has the fit's mask."
        )
    modes = summary.modes_of(outcome, matrix)
    _finish(matrix, outcome, modes, output, parent)

    attrs = summary.attributes(outcome, modes, matrix, session.fingerprint)
    if parent is not None:
        attrs |= {
            "parent": parent.dataset.attrs["id"],
            "settings": json.dumps(parent.info("settings") | {"scores": settings.scores}),
        }
    if seen is not None and isinstance(matrix, TallMatrix):
        attrs |= updates.keep(output, matrix, seen)
    labels = {MODE: xr.Variable(MODE, np.arange(1, modes.number + 1)), **labels_of(data, settings.scores)}
    output.put(labels | summary.mode_variables(outcome, modes, matrix))
    session.check_input_unchanged()
    result = _close(output, attrs, labels)
    summary.warn_of_misses(result.dataset, settings.tolerance, outcome.remedy, matrix.max_rank)
    return result


def _finish(matrix: Matrix[Any], outcome: Outcome, modes: Modes, output: Output, parent: Result | None) -> None:
    problem, runtime = outcome.route.problem, matrix.runtime
    # Only now is a fraction a count.
    phases = replace(outcome.route, modes=modes.number).output_phases
    runtime.threads = memory.threads_or_refuse(phases, runtime.budget, f"Writing {modes.number:,} modes")
    if isinstance(matrix, WideMatrix):
        finish_wide(matrix, modes, problem, output)
    elif isinstance(matrix, TallMatrix):
        components = tall_components(matrix, modes)
        components *= rule_signs(problem.layout, components)
        if parent is not None:
            output.put({"mode_shift": updates.follow(parent, components)})
        finish_tall(matrix, components, problem, output)


def _close(output: MemoryOutput | StoreOutput, attrs: dict[str, Any], labels: Mapping[str, xr.Variable]) -> Result:
    attrs["labels"] = json.dumps(list(labels))
    if isinstance(output, MemoryOutput):
        return Result(output.dataset("", labels, attrs), output.dataset(STATE, (), {}))
    output.publish(attrs, labels, groups=[STATE])
    assert output.workspace.output is not None
    return open_result(output.workspace.output)
