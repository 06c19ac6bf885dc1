"""`fit`: from an input to a result. `fit_data` reads as the whole of it."""

import json
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import xarray as xr

from pipeline.commands import doubts, history, moments, summary
from pipeline.commands.command import ResultCommand, Written
from pipeline.commands.filtering import filtered
from pipeline.commands.session import Session
from pipeline.core import memory
from pipeline.core.location import redact
from pipeline.core.memory import Budget
from pipeline.core.names import MODE, STATE, WEIGHT
from pipeline.core.progress import log
from pipeline.errors import InputError, SettingsError
from pipeline.labels.design import design_for, regressed_out
from pipeline.labels.layout import Data, arrange
from pipeline.labels.statement import as_text, statement
from pipeline.labels.weights import Weights
from pipeline.linalg import planner
from pipeline.linalg.decomposition import decompose
from pipeline.linalg.factors import write_factors
from pipeline.linalg.picking import Picked
from pipeline.linalg.routes import Problem
from pipeline.linalg.screening import Screening
from pipeline.linalg.solvers.solver import Target
from pipeline.prepare.recipe import Recipe
from pipeline.prepare.regression import warn_of_idle_labels
from pipeline.runtime import machine
from pipeline.runtime.datasets import Output, label_footprint
from pipeline.settings import Settings
from pipeline.sources import open_input
from pipeline.sources.source import Source
from pipeline.store.result import Result, check_names, labels_of
from pipeline.store.workspace import Workspace


@dataclass(frozen=True)
class Fit(ResultCommand):
    def source(self) -> Source:
        return open_input(self.settings)

    def write(self, session: Session) -> Output:
        return fit_data(session, arrange(session.source, self.settings), self.settings)

    def opened(self, written: Written) -> Result:
        result = super().opened(written)
        summary.warn_of_caveat(result)
        doubts.warn_of_dominance(result)
        return result


def problem_of(
    data: Data, settings: Settings, workspace: Workspace, budget: Budget, parent: Result | None = None
) -> Problem:
    if settings.missing == "project":
        raise SettingsError("missing: project is for transform, since it needs the modes. Fit with mean or iterate.")
    if settings.correct_shrinkage:
        raise SettingsError("correct_shrinkage is for transform, since only samples that were not fitted shrink.")
    if settings.top_features and isinstance(modes := settings.n_components, int) and modes > settings.top_features:
        raise SettingsError(f"n_components is {modes:,}, but top_features keeps only {settings.top_features:,}.")
    check_names(data)
    fitted = [parent.field(WEIGHT, variable) for variable in parent.variables] if parent else []
    # A cluster's workers share the client's temporary folder only by luck.
    has_scratch = bool(settings.output or settings.scratch or not budget.workers) and workspace.scratch_root.is_local
    return Problem(
        data=data,
        recipe=Recipe.of(settings, design_for(data, settings)),
        weights=Weights(data, settings.weights, [xr.Variable(field.dims, field.read()) for field in fitted]),
        target=Target(settings.n_components, settings.tolerance, settings.seed),
        solver=settings.solver,
        scores=settings.scores,
        updatable=settings.updatable,
        in_memory=not settings.output,
        scratch=workspace.spools / "input",
        labels=label_footprint(labels_of(data, settings.scores), in_memory=not settings.output),
        earlier=moments.moments_of(parent) if parent else None,
        cache_bytes=machine.memory_bytes() // 2 * has_scratch,
        scratch_fits=lambda size: workspace.shortage(size, 0) is None,
        screening=Screening.of(data, settings),
        settings=settings,
        picked=Picked.guessed(data, settings.top_features),
        spare_bytes=0 if budget.workers else machine.spare_bytes(),
        card=budget.card,
        solves_on_card=bool(budget.card and not budget.workers),
    )


def fit_data(session: Session, data: Data, settings: Settings, parent: Result | None = None) -> Output:
    """With a `parent`, this is an update: the new moments are added to the parent's."""
    runtime, workspace, layout = session.runtime, session.workspace, data.layout
    understood = statement(data, list(settings.select or ()))
    log.info("%s", as_text([line for line in understood if line[1] not in session.source.notes]))  # those were logged
    problem = problem_of(data, settings, workspace, runtime.budget, parent)
    if design := problem.recipe.design:
        warn_of_idle_labels(design, layout.sample_shape)
        understood += regressed_out(design)
    route, parent_id = planner.choose(problem, runtime.budget), parent.dataset.attrs["id"] if parent else ""
    if workspace.was_begun() and not workspace.was_begun(route.cut + parent_id):
        route = planner.resuming(route, runtime.budget, lambda other: workspace.was_begun(other.cut + parent_id))
    seen = history.seen_after(parent, data, session, settings) if settings.updatable else None
    cut = route.cut + parent_id
    output = session.start("This fit", route.footprints, problem.output_bytes(route.modes), route.scratch_bytes, cut)
    log.info("%s samples × %s features, through %s", f"{layout.n_samples:,}", f"{layout.n_features:,}", route.solver)

    route, found = filtered(route, runtime)
    route, understood = route.as_begun(runtime), understood + found
    matrix = route.matrix_of(route.stage(workspace.spools / "input", runtime))
    matrix.run_on(runtime, output, settings.updatable, problem.earlier)
    with machine.blas_for(matrix.panels.short):
        outcome = decompose(matrix, route)
    if parent is not None and matrix.facts.n_samples == parent.dataset.attrs["n_samples"]:
        raise InputError(
            f"Every sample of {data.source.name} is empty, or has gaps and is dropped, so there is nothing to add. "
            "Check that it has the fit's mask."
        )

    modes = summary.modes_of(outcome, matrix)
    footprints = replace(outcome.route, modes=modes.number).output_footprints  # only now is a fraction a count
    runtime.threads = memory.threads_or_refuse(footprints, runtime.budget, f"Writing {modes.number:,} modes")
    turn = partial(moments.follow, parent, output) if parent else None
    mixing_side = round((matrix.panels.short * modes.number**2) ** (1 / 3))  # of an eigenproblem that takes as long
    with machine.blas_for(0 if problem.card else mixing_side):
        write_factors(matrix, modes, settings.scores, output, turn)
    output.put(summary.mode_variables(outcome, modes, matrix))

    saved = parent.info("settings") | {"scores": settings.scores} if parent else settings.saved()
    saved |= {"mask": redact(saved["mask"])} if saved.get("mask") else {}  # its URL may hold a login
    attrs = summary.attributes(outcome, modes, matrix, saved, session.fingerprint)
    if settings.normalize == "total":
        attrs["median_total"] = route.problem.settings.normalize
    understood.append(("gaps", summary.gaps_found(matrix)))
    log.info("%s", as_text(understood[-1:]))
    attrs["understood"] = json.dumps(understood)
    attrs |= {"parent": parent_id} if parent else {}
    if seen is not None:
        output.put(
            moments.variables_of(matrix.known.moments) | {f"{STATE}/seen": xr.Variable("seen_label", seen.hashes)}
        )
        attrs["seen"] = json.dumps({"batches": seen.batches, "inputs": seen.inputs})
    labels = {MODE: xr.Variable(MODE, np.arange(1, modes.number + 1)), **labels_of(data, settings.scores)}
    output.describe(attrs, labels)
    return output
