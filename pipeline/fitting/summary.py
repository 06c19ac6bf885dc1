"""The small parts of a result: what it says of each mode, and its attributes."""

import json
import uuid
import warnings
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray as xr

import pipeline
from pipeline.core.boxes import Array
from pipeline.core.names import MODE
from pipeline.errors import AccuracyWarning, PipelineWarning
from pipeline.fitting.decomposition import Outcome
from pipeline.fitting.finishing import Modes
from pipeline.labels import design
from pipeline.linalg.operator import Matrix
from pipeline.linalg.planner import check_modes
from pipeline.prepare import filling
from pipeline.store.group import as_json
from pipeline.store.result import FORMAT_VERSION


def modes_of(outcome: Outcome, matrix: Matrix[Any]) -> Modes:
    """A count is honoured even beyond the rank. A default or a fraction stops there."""
    spectrum, asked = outcome.spectrum, outcome.route.problem.settings.n_components
    real = min(spectrum.rank, len(spectrum.values))
    if isinstance(asked, int):
        check_modes(asked, matrix.n_samples, matrix.n_features)
    return Modes(spectrum.values[:real], spectrum.vectors[:, :real], asked if isinstance(asked, int) else real)


def mode_variables(outcome: Outcome, modes: Modes, matrix: Matrix[Any]) -> dict[str, xr.Variable]:
    def padded(values: Array, beyond_rank: float) -> xr.Variable:
        real = len(modes.values)
        return xr.Variable(MODE, np.append(values[:real], np.full(modes.number - real, beyond_rank)))

    divisor = matrix.n_samples - 1
    return {
        "explained_variance": padded(modes.values / divisor, 0),
        "explained_variance_ratio": padded(modes.values / matrix.total, 0),
        "singular_values": padded(np.sqrt(modes.values), 0),
        "error_estimate": padded(outcome.spectrum.errors, np.nan),
        "residual": padded(outcome.spectrum.residuals, np.nan),
        "total_variance": xr.Variable((), matrix.total / divisor),
    }


def attributes(outcome: Outcome, modes: Modes, matrix: Matrix[Any], fingerprint: str | None) -> dict[str, Any]:
    route, source = outcome.route, matrix.data.source
    settings, layout = route.problem.settings, route.problem.layout
    structured = {
        "settings": settings.saved(),
        "input": [str(each) for each in source.origin],
        "variables": {f.name: {"dims": f.dims, "dtype": f.dtype.name, "attrs": dict(f.attrs)} for f in layout.fields},
        "sample_dims": layout.sample_dims,
        "multi_indexes": dict(source.multi_indexes),
        "regression": design.saved(matrix.recipe.design),
        "shrinkage": filling.shrinkage(modes.values, matrix.total, matrix.max_rank),
        "versions": {"pca-pipeline": pipeline.__version__}
        | {each: version(each) for each in ("numpy", "xarray", "dask", "zarr")},
    }
    return {
        "format_version": FORMAT_VERSION,
        "id": uuid.uuid4().hex,
        "solver": route.solver,
        "precision": matrix.dtype.name,
        "passes": 1 if route.restaged else matrix.passes,
        "scratch_passes": matrix.passes if route.restaged else 0,
        "converged": outcome.spectrum.meets(settings.tolerance),
        "rank": outcome.spectrum.rank,
        "n_samples": matrix.n_samples,
        "n_features": matrix.n_features,
        "kind": source.kind,
        "fingerprint": fingerprint or "",
        **{name: json.dumps(as_json(value)) for name, value in structured.items()},
    }


def warn_of_misses(dataset: xr.Dataset, tolerance: float, remedy: str, max_rank: int | None) -> None:
    errors = dataset["error_estimate"].to_numpy()
    if not dataset.attrs["converged"]:
        worst = int(np.nanargmax(errors))
        message = f"The result misses the tolerance {tolerance:g}: mode {worst + 1} may be off by {errors[worst]:.1e}."
        warnings.warn(f"{message} {remedy}".strip(), AccuracyWarning, stacklevel=4)
    rank = dataset.attrs["rank"]
    if max_rank is not None and rank < min(len(errors), max_rank) and dataset.attrs["solver"] != "tsqr":
        warnings.warn(
            f"{dataset.attrs['solver']} cannot tell the modes after the first {rank} from rounding, and gives them "
            "no variance. If they may be real, use solver: tsqr.",
            PipelineWarning,
            stacklevel=4,
        )
