"""What each mode means for each feature: its pattern in the input's units, and its correlation."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from pipeline.analysis.inputs import unchanged_input
from pipeline.analysis.modes import combined, score_covariance
from pipeline.core.names import MODE, RECENTRED_STD
from pipeline.runtime.lazy import as_dask
from pipeline.settings import Settings
from pipeline.store.result import Result, for_users
from pipeline.store.schema import suffixed


def patterns(result: Result) -> xr.DataArray | xr.Dataset:
    """What a score of one standard deviation adds to each feature."""
    spread = np.sqrt(result.dataset["explained_variance"].to_numpy())
    found = {}
    for variable in result.variables:
        units = _stored(result, "feature_std", variable).attrs  # none if the recipe has changed them
        found[variable] = _in_units(result, variable, np.diag(spread)).assign_attrs(units)
    return _by_variable(found, "pattern")


def correlations(result: Result, settings: Settings) -> xr.DataArray | xr.Dataset:
    """Pearson's r of each feature, after any anomalies and detrending, with each mode's scores.

    A centred feature's covariance with the scores follows from the eigenvalue equation, without the data.
    """
    if measured := settings.input is not None or not result.settings.center:
        regressions = _measured(result, settings)
    else:
        covariance = score_covariance(result)
        spread = np.sqrt(np.diag(covariance))
        matrix = covariance / np.where(spread > 0, spread, np.inf)
        regressions = {variable: _in_units(result, variable, matrix) for variable in result.variables}
    real = xr.DataArray(result.dataset["explained_variance"].to_numpy() > 0, dims=MODE)
    found = {}
    for variable, regression in regressions.items():
        std = _stored(result, "feature_std", variable)
        if result.holds(RECENTRED_STD, variable):  # the modes are of the features as a later step left them
            recentred = result.field(RECENTRED_STD, variable)
            std = std.copy(data=as_dask(recentred, recentred.chunks) if std.chunks else recentred.read())
            std = std if measured else std * _stored(result, "feature_scale", variable)
        found[variable] = (regression / std.where(std > 0)).clip(-1, 1).where(real).drop_attrs(deep=False)
    return _by_variable(found, "correlation")


def _stored(result: Result, name: str, variable: str) -> xr.DataArray:
    name = suffixed(name, variable, result.variables)
    return for_users(result.dataset[[name]])[name]


def _in_units(result: Result, variable: str, matrix: np.ndarray) -> xr.DataArray:
    """`components @ matrix`, with scale and weights undone. A feature of weight 0 left no trace, so it is NaN."""
    scale, weight = (_stored(result, name, variable) for name in ("feature_scale", "feature_weight"))
    values = combined(_stored(result, "components", variable), matrix) * (scale / weight.where(weight > 0))
    return values.drop_attrs(deep=False)


def _measured(result: Result, settings: Settings) -> dict[str, xr.DataArray]:
    """Each feature's covariance with the standardised scores, from the data."""
    from pipeline.analysis.fitted import Fitted
    from pipeline.analysis.replay import Replay

    fitted = Fitted(result, unchanged_input(result, settings))
    _, centred, matrix = Replay.of(fitted)
    count, directions = fitted.n_samples, fitted.components
    scores = fitted.projected(matrix, directions if result.unmixing is None else directions @ result.unmixing.T)
    scores = (scores - scores.sum(axis=0).compute() / count) * fitted.live_samples[:, None]
    spread = np.sqrt((scores**2).sum(axis=0).compute() / (count - 1))
    covariance = (scores / np.where(spread > 0, spread, np.nan)).T @ centred / (count - 1)
    return {
        variable: _stored(result, "components", variable).copy(data=values)
        for variable, values in fitted.blocks.by_variable(covariance).items()
    }


def _by_variable(found: Mapping[str, xr.DataArray], name: str) -> xr.DataArray | xr.Dataset:
    return xr.Dataset(found) if len(found) > 1 else next(iter(found.values())).rename(name)
