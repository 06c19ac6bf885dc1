"""The small parts of a result: what it says of each mode, and its attributes."""

import json
import uuid
import warnings
from importlib import import_module
from typing import Any

import numpy as np
import xarray as xr

import pipeline
from pipeline.core.boxes import Array
from pipeline.core.names import MODE
from pipeline.errors import AccuracyWarning, PipelineWarning
from pipeline.labels import design
from pipeline.linalg.decomposition import Outcome
from pipeline.linalg.matrix import Matrix, Modes
from pipeline.linalg.planner import check_modes
from pipeline.linalg.solvers import MOST_PRECISE
from pipeline.prepare import filling
from pipeline.store.group import as_json
from pipeline.store.result import Result


def modes_of(outcome: Outcome, matrix: Matrix) -> Modes:
    """A count is honoured even beyond the rank. A default or a fraction stops there."""
    spectrum, asked = outcome.spectrum, outcome.route.problem.target.n_components
    real = min(spectrum.rank, len(spectrum.values))
    if isinstance(asked, int):
        check_modes(asked, matrix.facts.n_samples, matrix.facts.n_features)
    return Modes(spectrum.values[:real], spectrum.vectors[:, :real], asked if isinstance(asked, int) else real)


def mode_variables(outcome: Outcome, modes: Modes, matrix: Matrix) -> dict[str, xr.Variable]:
    def padded(values: Array, beyond_rank: float) -> xr.Variable:
        real = len(modes.values)
        return xr.Variable(MODE, np.append(values[:real], np.full(modes.number - real, beyond_rank)))

    divisor = matrix.facts.n_samples - 1
    return {
        "explained_variance": padded(modes.values / divisor, 0),
        "explained_variance_ratio": padded(modes.values / matrix.facts.total, 0),
        "singular_values": padded(np.sqrt(modes.values), 0),
        "error_estimate": padded(outcome.spectrum.errors, np.nan),
        "residual": padded(outcome.spectrum.residuals, np.nan),
        "total_variance": xr.Variable((), matrix.facts.total / divisor),
    }


def attributes(
    outcome: Outcome, modes: Modes, matrix: Matrix, settings: dict[str, Any], fingerprint: str | None
) -> dict[str, Any]:
    route, source = outcome.route, matrix.data.source
    layout, caveat = matrix.data.layout, _caveat(outcome, modes, matrix)
    structured = {
        "settings": settings,
        "input": [str(each) for each in source.origin],
        "variables": {f.name: {"dims": f.dims, "dtype": f.dtype.name, "attrs": dict(f.attrs)} for f in layout.fields},
        "sample_dims": layout.sample_dims,
        "multi_indexes": dict(source.multi_indexes),
        "regression": design.saved(matrix.recipe.design),
        "shrinkage": filling.shrinkage(modes.values, matrix.facts.total, matrix.max_rank),
        "versions": {"pca-pipeline": pipeline.__version__}
        | {each: import_module(each).__version__ for each in ("numpy", "xarray", "dask", "zarr")},
    }
    return {
        "format_version": 2 if settings.get("resample") else matrix.recipe.format_version,
        "id": uuid.uuid4().hex,
        "solver": route.solver,
        "precision": matrix.dtype.name,
        "passes": route.reads(matrix.known.passes),
        "scratch_passes": matrix.known.passes if route.restaged else (matrix.known.passes - 1) * route.stashes,
        "converged": int(outcome.spectrum.meets(route.problem.target.tolerance)),  # NetCDF has no booleans
        "rank": outcome.spectrum.rank,
        "n_samples": matrix.facts.n_samples,
        "n_features": matrix.facts.n_features,
        "kind": source.kind,
        **({"caveat": caveat} if caveat else {}),
        "fingerprint": fingerprint or "",
        **{name: json.dumps(as_json(value)) for name, value in structured.items()},
    }


def gaps_found(matrix: Matrix) -> str:
    census, layout, facts, missing = matrix.known.census, matrix.data.layout, matrix.facts, matrix.recipe.missing
    assert census is not None
    samples = int(census.live.sum()) if matrix.panels.wide else census.lines  # that have values
    features = sum(int(each.sum()) for each in matrix.weights.masks) or layout.n_features  # that no filter removed
    parts = [
        f"{count:,} {side}{'s' * (count > 1)} left out, having no values"
        + " but 0" * (side == "sample" and bool(matrix.recipe.normalize))
        for count, side in ((features - facts.n_features, "feature"), (layout.n_samples - samples, "sample"))
        if count > 0
    ]
    if census.gaps:
        fate = {"mean": "filled with the mean", "iterate": "filled from the modes"}
        parts.append(
            f"{census.gaps:,} scattered ({100 * census.gaps / (census.lines * census.live.sum()):.2g}% of the values), "
            + fate.get(missing, f"which drop {samples - facts.n_samples:,} samples")
        )
    return "; ".join(parts) or "none"


def _caveat(outcome: Outcome, modes: Modes, matrix: Matrix) -> str:
    spectrum, solver, tolerance = outcome.spectrum, outcome.route.solver, outcome.route.problem.target.tolerance
    sentences = []
    if not spectrum.meets(tolerance):
        worst = int(spectrum.errors[: len(modes.values)].argmax())
        error = spectrum.errors[worst]
        miss = f"mode {worst + 1} may be off by {error:.1e}" if np.isfinite(error) else "its error cannot be bounded"
        sentences += [f"The result misses the tolerance {tolerance:g}: {miss}.", outcome.remedy]
    if spectrum.rank < min(modes.number, matrix.max_rank) and solver != MOST_PRECISE:
        sentences.append(
            f"{solver} cannot tell the modes after the first {spectrum.rank} from rounding, and gives them no "
            f"variance. If they may be real, use solver: {MOST_PRECISE}."
        )
    return " ".join(filter(None, sentences))


def warn_of_caveat(result: Result) -> None:
    if caveat := (attrs := result.dataset.attrs).get("caveat"):
        warnings.warn(caveat, PipelineWarning if attrs["converged"] else AccuracyWarning, stacklevel=5)
